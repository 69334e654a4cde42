"""Construction, reuse and cleanup of environment instances."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import gymnasium

from outrider.core.deadline import get_deadline
from outrider.core.errors import OutriderError

type GymnasiumEnv = gymnasium.Env[Any, Any]

_OLD_GYM_MESSAGE = (
    "The environment follows the old `gym` interface: {}. In Gymnasium, `reset(seed=..., "
    "options=...)` returns (observation, info) and `step` returns (observation, reward, "
    "terminated, truncated, info)."
)


class InstancePool:
    """Provides instances. By default `acquire` constructs one and `release` closes it."""

    def __init__(
        self, construct: Callable[[], GymnasiumEnv], directory: Path | None = None
    ) -> None:
        self.should_keep_instances = False  # whether released instances are kept for reuse
        self.is_single = False  # whether every caller gets the same instance
        self.reset_count = 0  # lets a holder of the single instance detect use by another
        self._construct = construct
        self._directory = directory or Path.cwd()
        self._open_envs: list[GymnasiumEnv] = []
        self._idle_envs: list[GymnasiumEnv] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the instances, since another process constructs its own."""
        return InstancePool, (self._construct, self._directory)

    def count_missing_instances(self, count: int) -> int:
        """Return the number of constructions that `count` more calls of `acquire` would need."""
        return 0 if self.is_single else max(count - len(self._idle_envs), 0)

    def acquire(self) -> SupervisedEnv:
        """Return an instance. Closing the returned wrapper releases it."""
        if self.is_single and self._open_envs:
            return SupervisedEnv(self._open_envs[0], self)
        if self._idle_envs:
            return SupervisedEnv(self._idle_envs.pop(), self)
        get_deadline().check()
        env = self.construct()
        if any(env.unwrapped is other.unwrapped for other in self._open_envs):
            raise OutriderError("The environment factory returned the same instance twice.")
        self._open_envs.append(env)
        return SupervisedEnv(env, self)

    def construct(self) -> GymnasiumEnv:
        # An earlier instance may have changed the working directory, breaking relative paths.
        with contextlib.suppress(FileNotFoundError):  # the directory may not exist on a remote node
            os.chdir(self._directory)
        try:
            return self._construct()
        except SystemExit as error:
            _raise_exit_error(error, "during construction")

    def release(self, env: GymnasiumEnv) -> None:
        other_envs = [other for other in self._open_envs if other is not env]
        if self.is_single or len(other_envs) == len(self._open_envs):
            return
        if self.should_keep_instances:
            self._idle_envs.append(env)
        else:
            self._open_envs = other_envs
            env.close()

    def close_instances(self) -> None:
        """Close all open instances, newest first. Later calls of `acquire` construct new ones."""
        envs, self._open_envs, self._idle_envs = self._open_envs, [], []
        for env in reversed(envs):
            # If instances share a simulator, the first `close` may make the others raise.
            with contextlib.suppress(*([Exception] if len(envs) > 1 else [])):
                env.close()


class SupervisedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A pooled instance. Each call checks the deadline and conformance to the Gymnasium API."""

    def __init__(self, env: GymnasiumEnv, pool: InstancePool) -> None:
        super().__init__(env)
        self._pool, self._deadline, self._is_released = pool, get_deadline(), False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._deadline.check()
        self._pool.reset_count += 1
        try:
            result = self.env.reset(seed=seed, options=options)
        except SystemExit as error:
            _raise_exit_error(error, "in reset()")
        except TypeError as error:
            if "unexpected keyword" not in str(error):
                raise
            raise OutriderError(_OLD_GYM_MESSAGE.format(error)) from None
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and isinstance(result[1], dict | None)):
            raise OutriderError(_OLD_GYM_MESSAGE.format("`reset` returns no info"))
        return result[0], _normalize_info(result[1])

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._deadline.check()
        self._deadline.step_count += 1
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except SystemExit as error:
            _raise_exit_error(error, "in step()")
        except ValueError as error:
            if "expected 5, got 4" not in str(error):
                raise
            raise OutriderError(_OLD_GYM_MESSAGE.format("`step` returns four values")) from None
        return observation, reward, terminated, truncated, _normalize_info(info)

    def mark_restored(self) -> None:
        """Record a snapshot load, which replaces the current episode as a reset does."""
        self._pool.reset_count += 1

    def close(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._pool.release(self.env)


def _normalize_info(info: Any) -> dict[str, Any]:
    """Return the info of a reset or step as a dict. None becomes an empty dict."""
    if type(info) is dict:
        return info
    if not isinstance(info, Mapping | None):
        raise OutriderError(f"The environment's info must be a dictionary, not {info!r:.80}.")
    return dict(info or {})


def _raise_exit_error(error: SystemExit, call_site: str) -> NoReturn:
    raise OutriderError(f"The environment called sys.exit({error.code!r}) {call_site}.") from error
