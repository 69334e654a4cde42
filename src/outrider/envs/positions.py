"""The agent's position as reported by the environment. Only visit maps use it, never a method."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import gymnasium
import numpy as np

_INFO_KEYS = (("x", "y"), ("x_pos", "y_pos"), ("x_position", "y_position"))


@dataclass(frozen=True)
class PositionReader:
    info_keys: tuple[str, ...]  # if empty, MiniGrid's attribute `agent_pos` is read instead

    @classmethod
    def from_env(cls, env: gymnasium.Env[Any, Any], info: dict[str, Any]) -> PositionReader | None:
        """Return a reader for `env`, which has just been reset, or None if it has no position."""
        for keys in _INFO_KEYS:
            if all(isinstance(info.get(key), Real) for key in keys):
                return cls(keys)
        return cls(()) if np.shape(getattr(env.unwrapped, "agent_pos", ())) == (2,) else None

    def __call__(self, env: gymnasium.Env[Any, Any], info: dict[str, Any]) -> Any:
        if self.info_keys:
            return [info.get(key) for key in self.info_keys]
        return env.unwrapped.agent_pos  # type: ignore[attr-defined]
