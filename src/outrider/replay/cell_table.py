"""An index of the replay buffer by the cells of a goal space."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.types import ArrayLike


class CellTable(NamedTuple):
    """A hash table with a few recent transitions of each cell. Arrays are [size]."""

    env_index: ArrayLike
    position: ArrayLike  # -1 for an empty entry
    cumulative_valid_count: ArrayLike  # cumulative count of the entries still in the buffer

    @classmethod
    def create_empty(cls, size: int) -> CellTable:
        zeros = np.zeros(size, np.int32)
        return cls(zeros, zeros - 1, zeros)

    def add_transitions(
        self,
        positions: Array,
        cell_keys: Array,
        oldest_positions: Array,
        entries_per_cell: int,
        key: Array,
    ) -> CellTable:
        """Insert transitions by `positions` and uint32 `cell_keys`, both [time, num_envs].

        Entries before `oldest_positions` [num_envs] are no longer valid.
        """
        size, num_envs = len(self.position), cell_keys.shape[1]
        entry_offsets = jax.random.randint(key, cell_keys.shape, 0, entries_per_cell)
        entry_indices = (cell_keys + entry_offsets.astype(jnp.uint32)) % size
        # Resolve collisions by the highest step index, independently of the scatter order.
        step_indices = np.arange(cell_keys.size).reshape(cell_keys.shape)
        last_step_index = jnp.full(size, -1).at[entry_indices].max(step_indices)
        is_unchanged = last_step_index < 0
        env_index = jnp.where(is_unchanged, self.env_index, last_step_index % num_envs)
        position = jnp.where(is_unchanged, self.position, positions.ravel()[last_step_index])
        is_stored = position >= oldest_positions[env_index]
        return CellTable(env_index, position, jnp.cumsum(is_stored, dtype=jnp.int32))
