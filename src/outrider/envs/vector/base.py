"""The vector environment protocols and their in-process implementation. None of them autoresets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from outrider.core.errors import OutriderError, SnapshotError
from outrider.core.types import Action, Observation, StepResult
from outrider.envs.observations import (
    ObservationReader,
    get_final_observation,
    get_reported_success,
)
from outrider.envs.snapshots import EnvSnapshotter, reseed_env


class VectorEnv(Protocol):
    """A batch of environments, of which each call addresses a subset. Subclass it.

    `env_indices` is in ascending order. Every other array has one row for each of its entries. An
    environment never resets itself: after a step that ends its episode, `reset` is called for it.
    """

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        """Start one episode per seed, and return the initial observations."""

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        """Take one step. The result's observation at an episode's end is the final one."""

    def skip_episodes(self, episode_counts: np.ndarray) -> None:
        """Advance the RNG of environment i by `episode_counts[i]` resets, to resume a run.

        Override it only if `reset` ignores `seeds`.
        """
        return

    def close(self) -> None:
        """Release all resources."""
        return


class RestorePoint(NamedTuple):
    """A state to restore: `snapshot`, or a reset with `seed` if it is None, and then `actions`."""

    seed: int
    snapshot: Any
    actions: Action | None = None  # [steps, ...]
    observation: Observation | None = None  # at the restored state; initializes the frame stacks
    noise_seed: int | None = None  # reseeds the environment's RNGs after the restore


class RestorableVectorEnv(VectorEnv, Protocol):
    """A `VectorEnv` whose states can be saved and restored."""

    def save(self, env_indices: np.ndarray) -> list[Any]: ...

    def load(self, env_indices: np.ndarray, restore_points: list[RestorePoint]) -> None:
        """Restore one point in each environment, which must have been reset at least once."""


class SyncVectorEnv(RestorableVectorEnv):
    """Gymnasium environments in this process, each constructed on first use."""

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env[Any, Any]],
        reader: ObservationReader,
        use_state_hooks: bool = True,
    ) -> None:
        self._use_state_hooks = use_state_hooks
        self._make_env = make_env
        self._reader = reader
        self._envs: dict[int, gymnasium.Env[Any, Any]] = {}
        self._frame_stacks: dict[int, Observation] = {}
        self._snapshotters: dict[int, EnvSnapshotter] = {}

    def ensure_env(self, env_index: int) -> None:
        if env_index not in self._envs:
            self._envs[env_index] = self._make_env()

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        batch = self._reader.spec.make_zero_observation(len(env_indices))
        env_seeds = zip(env_indices.tolist(), seeds.tolist(), strict=True)
        for row, (env_index, seed) in enumerate(env_seeds):
            self.ensure_env(env_index)
            observation, info = self._envs[env_index].reset(seed=seed)
            self._frame_stacks[env_index] = self._reader.read_into(batch, row, observation, info)
        return batch

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        spec = self._reader.spec
        read_into = self._reader.read_into
        read_position = self._reader.position_reader
        batch = spec.make_zero_observation(len(env_indices))
        rows, positions = [], np.empty((len(env_indices), 2)) if read_position else None
        env_actions = zip(env_indices.tolist(), spec.to_env_actions(action), strict=True)
        for row, (env_index, env_action) in enumerate(env_actions):
            env = self._envs[env_index]
            observation, reward, terminated, truncated, info = env.step(env_action)
            if info:
                observation, info = get_final_observation(observation, info)
            self._frame_stacks[env_index] = read_into(
                batch, row, observation, info, self._frame_stacks[env_index]
            )
            rows.append((reward, terminated, truncated, get_reported_success(info)))
            if read_position and positions is not None:
                positions[row] = read_position(env, info)
        reward, terminated, truncated, success = _to_float_array(rows).T
        return StepResult(
            batch, reward, terminated > 0, truncated > 0, success.astype(np.int8), positions
        )

    def save(self, env_indices: np.ndarray) -> list[Any]:
        with _convert_to_snapshot_error():
            return [self._get_snapshotter(env_index).save() for env_index in env_indices.tolist()]

    def load(self, env_indices: np.ndarray, restore_points: list[RestorePoint]) -> None:
        for env_index, point in zip(env_indices.tolist(), restore_points, strict=True):
            env = self._envs[env_index]
            if point.snapshot is None:
                env.reset(seed=point.seed)
            else:
                with _convert_to_snapshot_error():
                    self._get_snapshotter(env_index).load(point.snapshot)
            if point.actions:
                for env_action in self._reader.spec.to_env_actions(point.actions):
                    env.step(env_action)
            if point.noise_seed is not None:
                reseed_env(env, point.noise_seed)
            self._frame_stacks[env_index] = point.observation or {}

    def close(self) -> None:
        for env in self._envs.values():
            env.close()
        self._envs.clear()

    def _get_snapshotter(self, env_index: int) -> EnvSnapshotter:
        if env_index not in self._snapshotters:
            self._snapshotters[env_index] = EnvSnapshotter(
                self._envs[env_index], self._use_state_hooks
            )
        return self._snapshotters[env_index]


@contextmanager
def _convert_to_snapshot_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickling runs the user's code, which may raise anything
        raise SnapshotError(f"the environment's state cannot be copied ({error})") from error


def _to_float_array(rows: list[tuple[Any, Any, Any, Any]]) -> np.ndarray:
    try:
        return np.array(rows, np.float64).reshape(len(rows), 4)
    except TypeError, ValueError:
        pass  # a reward computed from an action array is often an array of size 1
    try:
        return np.array([[np.asarray(value).item() for value in row] for row in rows], np.float64)
    except TypeError, ValueError:
        raise OutriderError(
            "A step's reward, terminated, truncated and success must each be one number, "
            f"not {rows[0]}."
        ) from None
