"""Environments whose instances share state. Workers import this module, so it avoids JAX."""

from pathlib import Path

import numpy as np
from fixture_envs import LineEnv

SHARED_STATE = {}


class SharedPositionEnv(LineEnv):
    position = property(lambda self: SHARED_STATE["x"], lambda self, x: SHARED_STATE.update(x=x))


class UnseededSharedEnv(SharedPositionEnv):
    def __init__(self):
        self.rng = np.random.default_rng()

    def step(self, action):
        return super().step(action if self.rng.random() > 0.3 else 1)


class SharedFileEnv(LineEnv):
    """Stores its position in a file, so instances also interfere across processes."""

    def __init__(self, path):
        self.path = Path(path)

    position = property(
        lambda self: int(self.path.read_text()), lambda self, x: self.path.write_text(str(x))
    )


class SharedFlagEnv(LineEnv):
    """Succeeds at step 30 only if another instance has stepped since this one's previous step."""

    def step(self, action):
        observation, *_ = super().step(1)
        is_last = self.step_count == 30
        is_success = is_last and SHARED_STATE.get("last_stepped") is not self
        SHARED_STATE["last_stepped"] = self
        return observation, float(is_success), is_last, False, {"is_success": is_success}


class GlobalGeneratorEnv(LineEnv):
    def step(self, action):
        return super().step(action if np.random.random() > 0.3 else 1)  # noqa: NPY002
