"""Prioritized experience replay and its sum tree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.types import ArrayLike
from outrider.core.validation import Fraction, PositiveInt
from outrider.replay.buffer import ReplayBuffer
from outrider.replay.sampler import ReplaySampler, ReplaySamples, StoredRollout

_BRANCHING_FACTOR = 16
_EPSILON = 1e-4  # added to each error, so that every window keeps a nonzero priority


class SumTree(NamedTuple):
    """A tree whose nodes sum `_BRANCHING_FACTOR` children. The last level holds the priorities.

    Sums are recomputed from their children, never incremented, so rounding errors do not
    accumulate.
    """

    levels: list[ArrayLike]
    max_priority: ArrayLike  # over all updates so far

    @classmethod
    def create_empty(cls, size: int) -> SumTree:
        levels: list[ArrayLike] = []
        while size > 1 or not levels:
            size = -(-size // _BRANCHING_FACTOR)
            levels.insert(0, np.zeros((size, _BRANCHING_FACTOR), np.float32))
        return cls(levels, np.float32(_EPSILON))

    def get_priorities(self, index: Array) -> Array:
        return self.levels[-1][index // _BRANCHING_FACTOR, index % _BRANCHING_FACTOR]

    def set_priorities(self, index: Array, priority: Array) -> SumTree:
        levels, max_priority = [], jnp.maximum(self.max_priority, priority.max())
        for level in reversed(self.levels):
            index, column = jnp.divmod(index, _BRANCHING_FACTOR)
            levels.append(level.at[index, column].set(priority))
            priority = levels[-1][index].sum(-1)
        return SumTree(levels[::-1], max_priority)

    def sample_indices(self, key: Array, sample_count: int) -> Array:
        """Sample leaf indices in proportion to their priorities.

        Each level has its own uniform sample, so rounding cannot select a leaf of priority 0.
        """
        index = jnp.zeros(sample_count, jnp.int32)
        uniform_samples = jax.random.uniform(key, (len(self.levels), sample_count))
        for level, uniform_sample in zip(self.levels, uniform_samples, strict=True):
            # The matrix product is faster than cumsum.
            prefix_sums = level[index] @ np.tri(_BRANCHING_FACTOR, dtype=np.float32).T
            threshold = uniform_sample[:, None] * prefix_sums[:, -1:]
            index = index * _BRANCHING_FACTOR + (prefix_sums[:, :-1] <= threshold).sum(-1)
        return index


class Priorities(ReplaySampler):
    """Prioritized experience replay (Schaul et al., 2016).

    New windows get the maximum priority so far. Deviation from the paper: importance weights are
    normalized to a mean of 1, not a maximum of 1.

    Attributes:
        priority_exponent: The paper's alpha. A window's sampling probability p is proportional to
            error ** priority_exponent.
        importance_exponent: The paper's beta. A window's loss is weighted by
            p ** -importance_exponent.
        stride: Windows start only at multiples of `stride`, so longer windows overlap (Kapturowski
            et al., 2019).
    """

    priority_exponent: Fraction = 0.5
    importance_exponent: Fraction = 0.5
    stride: PositiveInt = 1

    @property
    def is_exclusive(self) -> bool:
        return True

    def init(self, buffer: ReplayBuffer) -> SumTree:
        return SumTree.create_empty(buffer.is_valid.size)

    def add(self, state: SumTree, buffer: ReplayBuffer, stored_rollout: StoredRollout) -> SumTree:
        """Assign the maximum priority to the windows that the rollout completed."""
        positions, window = stored_rollout.positions, stored_rollout.window
        position = positions[0] + np.arange(1 - window, 2 * len(positions) + 1)[:, None]
        env_index = np.arange(buffer.num_envs)
        if self.stride == 1:
            is_window_start = buffer.is_valid[env_index, position % buffer.capacity_per_env]
        else:
            is_window_start = position % self.stride == 0
        is_complete = (position >= 0) & (position + window <= buffer.write_position)
        index = _to_leaf_index(buffer, env_index, position)
        priority = jnp.where(
            position <= buffer.write_position,
            (is_window_start & is_complete) * state.max_priority,
            state.get_priorities(index),
        )
        return state.set_priorities(index.ravel(), priority.ravel())

    def sample(
        self, state: SumTree, buffer: ReplayBuffer, samples: ReplaySamples, key: Array
    ) -> ReplaySamples:
        """Sample in proportion to priority. Importance weights are 0 if no window exists."""
        index = state.sample_indices(key, len(samples.position))
        index = jnp.minimum(index, buffer.is_valid.size - 1)
        env_index, slot = jnp.divmod(index, buffer.capacity_per_env)
        priority = state.get_priorities(index)
        weight = jnp.where(priority > 0, priority**-self.importance_exponent, 0.0)
        write_position = buffer.write_position[env_index]
        position = write_position - (write_position - slot) % buffer.capacity_per_env
        return ReplaySamples(env_index, position, weight / jnp.maximum(weight.mean(), _EPSILON))

    def update_priorities(
        self, state: SumTree, buffer: ReplayBuffer, samples: ReplaySamples, error: Array
    ) -> SumTree:
        """Set the priorities of the sampled windows from `error`. A priority of 0 stays 0."""
        index = _to_leaf_index(buffer, samples.env_index, samples.position)
        priority = (error + _EPSILON) ** self.priority_exponent
        return state.set_priorities(index, (state.get_priorities(index) > 0) * priority)


def _to_leaf_index(buffer: ReplayBuffer, env_index: ArrayLike, position: Array) -> Array:
    return env_index * buffer.capacity_per_env + position % buffer.capacity_per_env
