"""The circular replay buffer. Each observation is stored once, in its own dtype."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.learner_interfaces import ReplayBatch
from outrider.core.pytrees import tree_take
from outrider.core.spaces import FRAME_STACK_SUFFIX
from outrider.core.types import Action, ArrayLike, BehaviorInfo, Observation, Rollout
from outrider.replay.cell_table import CellTable


class StoredTransition(NamedTuple):
    action: Action
    behavior: BehaviorInfo
    reward: ArrayLike  # [streams]
    terminated: ArrayLike


class ReplayBuffer(NamedTuple):
    """One circular row of slots per environment. Arrays are [num_envs, capacity_per_env, ...].

    A position counts slots without wrapping: its slot is position % capacity_per_env. A
    transition's next observation is in the following slot. The final observation of an episode and
    the newest observation therefore occupy a slot where `is_valid` is False.

    For a frame stack, a slot stores only the newest frame, and the stack is rebuilt on reading.
    Those rows have stack size - 1 extra slots, so that the oldest stack remains complete.

    Attributes:
        observation: The stored observations. Read them with `get_observations`.
        transition: The stored actions, rewards and terminations. Read them with `get_windows`.
        is_valid: Whether a transition starts at the slot.
        episode_id: The slot's episode, numbered from 1 in each row.
        episode_count: The number of completed episodes, [num_envs].
        write_position: The position of the newest observation, [num_envs].
        is_first_frame: For each frame stack, whether a frame starts an episode.
        cell_table: An index of the transitions by goal cell, or None without a goal space.
    """

    observation: Observation
    transition: StoredTransition
    is_valid: ArrayLike
    episode_id: ArrayLike
    episode_count: ArrayLike
    write_position: ArrayLike
    is_first_frame: dict[str, ArrayLike]
    cell_table: CellTable | None = None

    @classmethod
    def create_empty(
        cls,
        observation: Observation,
        transition: StoredTransition,
        num_envs: int,
        capacity_per_env: int,
    ) -> ReplayBuffer:
        """Allocate slots with the shapes and dtypes of `observation` and `transition`."""

        def allocate(array: ArrayLike, extra_slot_count: int = 0) -> np.ndarray:
            slot_count = capacity_per_env + extra_slot_count
            return np.zeros((num_envs, slot_count, *array.shape), array.dtype)

        frame_stacks = _select_frame_stacks(observation)
        observation_storage = {
            name: allocate(array[-1], len(array) - 1) if name in frame_stacks else allocate(array)
            for name, array in observation.items()
        }
        is_first_frame = {
            name: allocate(np.False_, len(array) - 1) for name, array in frame_stacks.items()
        }
        return cls(
            observation_storage,
            jax.tree.map(allocate, transition),
            is_valid=allocate(np.False_),
            episode_id=allocate(np.int32(0)),
            episode_count=np.zeros(num_envs, np.int32),
            write_position=np.zeros(num_envs, np.int32),
            is_first_frame=is_first_frame,
        )

    @property
    def num_envs(self) -> int:
        """The number of rows."""
        return int(self.is_valid.shape[0])

    @property
    def capacity_per_env(self) -> int:
        """The number of slots in each row."""
        return int(self.is_valid.shape[1])

    @property
    def oldest_position(self) -> Array:
        """The position of the oldest slot that has not been overwritten, [num_envs]."""
        return jnp.maximum(self.write_position - self.capacity_per_env + 1, 0)

    def get_write_positions(self, done: Array) -> Array:
        """Return the positions [time, num_envs] at which the next rollout will be stored."""
        return self.write_position + jnp.cumsum(1 + done, 0) - (1 + done)

    def add_rollout(self, rollout: Rollout, reward: Array) -> ReplayBuffer:
        """Store `rollout` with its `reward` [time, num_envs, streams]."""
        done = rollout.outcome.done
        positions = self.get_write_positions(done)
        episode_id = self.episode_count + jnp.cumsum(done, 0) - done + 1
        env_indices = np.arange(done.shape[1])

        def write_slots(storage: Any, values: Any, offset: int = 0) -> Any:
            index = env_indices, (positions + offset) % storage.shape[1]
            return storage.at[index].set(values, unique_indices=True)

        def write_current_and_next(storage: Any, current_values: Any, next_values: Any) -> Any:
            return write_slots(write_slots(storage, next_values, offset=1), current_values)

        def select_newest_frames(observation: Observation) -> Observation:
            return {
                name: array[:, :, -1] if name in self.is_first_frame else array
                for name, array in observation.items()
            }

        timestep, outcome = rollout.percept, rollout.outcome
        transition = StoredTransition(rollout.action, rollout.extras, reward, outcome.terminated)
        observations = (
            select_newest_frames(timestep.observation),
            select_newest_frames(outcome.observation),
        )
        return ReplayBuffer(
            jax.tree.map(write_current_and_next, self.observation, *observations),
            jax.tree.map(write_slots, self.transition, transition),
            write_current_and_next(self.is_valid, True, False),
            write_current_and_next(self.episode_id, episode_id, episode_id),
            self.episode_count + done.sum(0),
            positions[-1] + 1 + done[-1],
            {
                name: write_current_and_next(flags, timestep.first, False)
                for name, flags in self.is_first_frame.items()
            },
            self.cell_table,
        )

    def sample_positions(
        self, key: Array, sample_count: int, max_age: Any = None
    ) -> tuple[Array, Array]:
        """Sample stored slots uniformly.

        Args:
            key: A PRNG key.
            sample_count: The number of samples.
            max_age: Limits sampling to this number of newest slots in each row. A scalar,
                [sample_count], or None for no limit.

        Returns:
            (env_index, position), both [sample_count].
        """
        env_sample, position_sample = jax.random.uniform(key, (2, sample_count))
        env_index = (env_sample * self.num_envs).astype(jnp.int32)
        stored_count = jnp.minimum(self.write_position[env_index], self.capacity_per_env - 1)
        stored_count = stored_count if max_age is None else jnp.minimum(stored_count, max_age)
        age = (position_sample * stored_count).astype(jnp.int32)
        return env_index, self.write_position[env_index] - 1 - age

    def get_rewards(self, env_index: Array, position: Array) -> Array:
        """Return the rewards [..., streams] at `env_index` and `position`.

        Stream 0 is the task reward minus the baseline reward. The others are the bonuses.
        """
        return self.transition.reward[env_index, position % self.capacity_per_env]

    def get_observations(self, env_index: Array, position: Array) -> Observation:
        """Return the observations at `env_index` and `position`, by field name."""
        return {
            name: self._get_frame_stack(name, env_index, position)
            if name in self.is_first_frame
            else storage[env_index, position % self.capacity_per_env]
            for name, storage in self.observation.items()
        }

    def find_episode_start(self, env_index: Array, position: Array) -> Array:
        """Return the oldest stored position in the episode of each `position`."""
        oldest_position = self.oldest_position[env_index]
        return self._find_episode_boundary(
            env_index, position, -1, lambda candidate: candidate >= oldest_position
        )

    def find_episode_end(self, env_index: Array, position: Array) -> Array:
        """Return the position of the newest observation in the episode of each `position`."""
        return self._find_episode_boundary(
            env_index, position, 1, lambda candidate: candidate <= self.write_position[env_index]
        )

    def get_windows(self, env_index: Array, start_position: Array, length: int) -> ReplayBatch:
        """Return `length` consecutive transitions from each `start_position`."""
        positions = start_position + np.arange(length + 1)[:, None]
        slots = positions % self.capacity_per_env
        transition = tree_take(self.transition, (env_index, slots[:-1]))
        is_written = positions[:-1] < self.write_position[env_index]
        is_valid = self.is_valid[env_index, slots[:-1]] & is_written
        return ReplayBatch(self.get_observations(env_index, positions), *transition, is_valid)

    def _get_frame_stack(self, name: str, env_index: Array, position: Array) -> Array:
        """Rebuild the stack that ends at `position`, padding with the episode's first frame."""
        is_first_frame = self.is_first_frame[name]
        length = is_first_frame.shape[1]
        slots = [position % length]
        for _ in range(length - self.capacity_per_env):
            slots.insert(0, (slots[0] - 1 + is_first_frame[env_index, slots[0]]) % length)
        index = jnp.stack(jnp.broadcast_arrays(*slots), -1)
        return self.observation[name][jnp.expand_dims(env_index, -1), index]

    def _find_episode_boundary(
        self, env_index: Array, position: Array, direction: int, is_stored: Callable[[Array], Array]
    ) -> Array:
        """Binary-search in `direction`, which avoids maintaining episode bounds for each slot."""
        episode_id = self.episode_id[env_index, position % self.capacity_per_env]

        def is_in_episode(candidate: Array) -> Array:
            candidate_episode_id = self.episode_id[env_index, candidate % self.capacity_per_env]
            return is_stored(candidate) & (candidate_episode_id == episode_id)

        def apply_search_step(index: Array, boundary: Array) -> Array:
            candidate = boundary + direction * (1 << bit_count - 1 - index)
            return jnp.where(is_in_episode(candidate), candidate, boundary)

        # Limit the step size to the order of the episode length, for cache locality.
        bit_count = jax.lax.while_loop(
            lambda bit_count: is_in_episode(position + direction * (1 << bit_count)).any(),
            lambda bit_count: bit_count + 2,
            4,
        )
        return jax.lax.fori_loop(0, bit_count, apply_search_step, position)


def get_bytes_per_observation(observation: Observation) -> int:
    """Return the bytes that one slot uses for `observation`."""
    frame_stacks = _select_frame_stacks(observation)
    return sum(
        (array[-1] if name in frame_stacks else array).nbytes for name, array in observation.items()
    )


def _select_frame_stacks(observation: Observation) -> Observation:
    return {name: array for name, array in observation.items() if name.endswith(FRAME_STACK_SUFFIX)}
