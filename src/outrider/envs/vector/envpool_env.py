"""The EnvPool backend, used for the ids on which it matches Gymnasium's behavior."""

import functools
import importlib.util
import runpy
import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from outrider.core.deadline import get_deadline
from outrider.core.garbage_collection import pause_garbage_collection
from outrider.core.spaces import EnvironmentSpec
from outrider.core.text import tokenize_text
from outrider.core.types import Action, Observation, StepResult
from outrider.envs.observations import get_reported_success
from outrider.envs.vector.base import VectorEnv

# Entry points whose EnvPool implementations are tested for parity with the originals. Excluded:
# - Pendulum (at maximum speed) and Fetch, whose dynamics differ;
# - MultiRoom, where most EnvPool layouts have no path to the goal;
# - BabyAI's ActionObjDoor, where a different fraction of the doors is locked;
# - MiniGrid tasks with moving obstacles, and BabyAI's KeyInBox, which are not tested.
_MINIGRID_FAMILIES = (
    "BlockedUnlockPickup Crossing DistShift DoorKey Empty FourRooms KeyCorridor LavaGap "
    "LockedRoom Memory ObstructedMaze Playground RedBlueDoor Unlock Fetch GoTo PutNear"
)
_SUPPORTED_ENTRY_POINTS = (
    "gymnasium.envs.classic_control.acrobot:",
    "gymnasium.envs.classic_control.cartpole:",
    "gymnasium.envs.classic_control.continuous_mountain_car:",
    "gymnasium.envs.classic_control.mountain_car:",
    "gymnasium_robotics.envs.maze.point_maze:",
    *(f"minigrid.envs:{family}" for family in _MINIGRID_FAMILIES.split()),
    "minigrid.envs.babyai:",
)
_EXCLUDED_ENTRY_POINTS = ("minigrid.envs.babyai:ActionObjDoor", "minigrid.envs.babyai:KeyInBox")


def is_envpool_installed() -> bool:
    return importlib.util.find_spec("envpool") is not None


def is_envpool_candidate(env_id: str) -> bool:
    """Check `env_id` without importing EnvPool, which takes about 1 s."""
    registration = gymnasium.registry.get(env_id)
    entry_point = str(registration.entry_point) if registration else ""
    is_supported = (
        entry_point.startswith(_SUPPORTED_ENTRY_POINTS)
        and entry_point not in _EXCLUDED_ENTRY_POINTS
    )
    return is_supported and is_envpool_installed() and _is_stock_registration(env_id)


def _is_stock_registration(env_id: str) -> bool:
    """Return whether `env_id` has its package's default registration, which EnvPool implements."""
    registration = gymnasium.registry[env_id]
    package = str(registration.entry_point).partition(".")[0]
    stock_registration = _get_stock_registry(package).get(env_id)
    names = ("entry_point", "kwargs", "max_episode_steps", "additional_wrappers")
    return stock_registration is not None and all(
        repr(getattr(registration, name)) == repr(getattr(stock_registration, name))
        for name in names
    )


@functools.cache
def _get_stock_registry(package: str) -> dict[str, EnvSpec]:
    """Register the ids of `package` in an empty registry, then restore the user's registry."""
    module = importlib.import_module(package)
    user_registry = dict(gymnasium.registry)
    gymnasium.registry.clear()
    try:
        runpy.run_path(gymnasium.envs.__file__)  # other packages override some of these ids
        if package != "gymnasium":
            getattr(module, f"register_{package.removeprefix('gymnasium_')}_envs")()
        return dict(gymnasium.registry)
    finally:
        gymnasium.registry.clear()
        gymnasium.registry.update(user_registry)


def has_envpool_equivalent(env_id: str, spec: EnvironmentSpec, time_limit: int | None) -> bool:
    """Return whether EnvPool has `env_id` with the same field shapes and `time_limit`."""
    with pause_garbage_collection():
        import envpool

    if env_id not in envpool.list_all_envs():
        return False
    envpool_spec = envpool.make_spec(env_id)
    with warnings.catch_warnings(action="ignore"):  # about the precision of EnvPool's bounds
        observation_space = envpool_spec.gymnasium_observation_space
        action_space = envpool_spec.gymnasium_action_space
    try:
        shapes = [field.get_value(observation_space).shape for field in spec.observations]
    except KeyError, TypeError:
        return False
    return (
        shapes == [field.shape for field in spec.observations]
        and action_space.shape == spec.actions[0].shape
        and time_limit in (None, envpool_spec.config.max_episode_steps)
    )


class EnvPoolVectorEnv(VectorEnv):
    """A `VectorEnv` on EnvPool. Episodes depend on `seed`, not on the `seeds` passed to `reset`.

    EnvPool seeds each environment only once. It reports any episode end on the last allowed step as
    truncation, so its limit is raised by 1 and this class truncates instead. MiniGrid's rewards
    depend on the limit, so there it is unchanged and a positive reward implies termination.
    """

    def __init__(
        self, env_id: str, spec: EnvironmentSpec, num_envs: int, seed: int, thread_count: int
    ) -> None:
        import envpool

        self._spec, self._time_limit = spec, envpool.make_spec(env_id).config.max_episode_steps
        self._is_minigrid = str(gymnasium.spec(env_id).entry_point).startswith("minigrid.")
        pool_time_limit = self._time_limit + (not self._is_minigrid)
        with warnings.catch_warnings(action="ignore"):
            self._pool: Any = envpool.make_gymnasium(
                env_id,
                num_envs=num_envs,
                seed=seed,
                num_threads=thread_count,
                max_episode_steps=pool_time_limit,
            )
            self._pool.observation_space  # noqa: B018 - built on first use, with a warning
        # Text is constant within an episode of every supported environment.
        self._tokens = {
            field.name: np.zeros((num_envs, field.size), field.storage_dtype)
            for field in spec.texts
        }

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        observation = self._pool.reset(env_indices.astype(np.int32))[0]
        for field in self._spec.texts:
            self._tokens[field.name][env_indices] = [
                tokenize_text(padded_bytes.tobytes().rstrip(b"\0").decode(), field.size)
                for padded_bytes in field.get_value(observation)
            ]
        return self._read_observation(env_indices, observation)

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        get_deadline().step_count += len(env_indices)
        (env_action,) = self._spec.to_action_arrays(action)
        observation, reward, terminated, truncated, info = self._pool.step(env_action, env_indices)
        if self._time_limit:  # 0 where the limit depends on the episode's mission
            truncated = truncated | (info["elapsed_step"] >= self._time_limit)
        if self._is_minigrid:
            terminated = terminated | (reward > 0)
        success = np.full(len(env_indices), get_reported_success(info), np.int8)
        position = info.get("agent_pos")
        return StepResult(
            self._read_observation(env_indices, observation),
            reward,
            terminated,
            truncated,
            success,
            position,
        )

    def skip_episodes(self, episode_counts: np.ndarray) -> None:
        for reset_count in range(episode_counts.max()):
            self._pool.reset(np.flatnonzero(episode_counts > reset_count).astype(np.int32))

    def close(self) -> None:
        self._pool.close()

    def _read_observation(self, env_indices: np.ndarray, observation: Any) -> Observation:
        arrays = {
            field.name: np.array(field.get_value(observation), field.storage_dtype)
            for field in self._spec.observations
        }
        return arrays | {name: tokens[env_indices] for name, tokens in self._tokens.items()}
