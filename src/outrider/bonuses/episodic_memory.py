"""An episodic memory of embeddings, and nearest-neighbor distances."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.types import ArrayLike

_RELATIVE_TOLERANCE = 1e-5  # float32 error of a squared distance, relative to the squared norms


def compute_squared_distances(references: Array, queries: Array) -> Array:
    """Return [..., m, n] for `references` [..., m, dimensions] and `queries` [..., n, dimensions].

    The result is exactly 0 for equal rows.
    """
    squared_norms = (references**2).sum(-1)[..., :, None] + (queries**2).sum(-1)[..., None, :]
    distances = squared_norms - 2 * jnp.einsum("...md,...nd->...mn", references, queries)
    return jnp.where(distances > _RELATIVE_TOLERANCE * squared_norms, distances, 0.0)


def find_nearest_distances(distances: Array, neighbor_count: int) -> Array:
    """Return the smallest `distances` [..., m, n] along m, as [neighbor_count, ..., n].

    Missing neighbors are infinite. Repeated minima are much faster than a sort. Non-negative floats
    have the same order as their bit patterns, and the row index in the lowest bits breaks ties, at
    a relative error of m / 2^22.
    """
    if neighbor_count == 1:
        return distances.min(-2)[None]
    row_indices = np.arange(distances.shape[-2], dtype=np.uint32)[:, None]
    value_mask = ~np.uint32(2 ** (len(row_indices) - 1).bit_length() - 1)
    keys = distances.view(jnp.uint32) & value_mask | row_indices
    infinity = np.float32(np.inf).view(np.uint32)

    def find_next_minimum(lower_bound: Array, _: None) -> tuple[Array, Array]:
        candidates = jnp.where(keys >= lower_bound[..., None, :], keys, infinity)
        smallest = jnp.minimum(candidates.min(-2), infinity)
        return smallest + 1, smallest

    nearest_keys = jax.lax.scan(
        find_next_minimum, jnp.zeros_like(keys[..., 0, :]), length=neighbor_count
    )[1]
    return (nearest_keys & value_mask).view(jnp.float32)


class EpisodicMemory(NamedTuple):
    """The most recent embeddings of each environment's episode.

    A query for a step's next state always finds at least that step's starting state.
    """

    embeddings: ArrayLike  # [num_envs, capacity, dimensions], newest last
    valid_count: ArrayLike  # [num_envs]: entries from the current episode; may exceed capacity

    @classmethod
    def create_empty(cls, num_envs: int, capacity: int, dimensions: int) -> EpisodicMemory:
        return cls(
            np.zeros((num_envs, capacity, dimensions), np.float32), np.zeros(num_envs, np.int32)
        )

    def store_and_query(
        self,
        embedding: Array,
        next_embedding: Array,
        is_first: Array,
        neighbor_count: int = 1,
        distance_function: Callable[[Array, Array], Array] = compute_squared_distances,
    ) -> tuple[EpisodicMemory, Array]:
        """Store a rollout, and find each next state's nearest earlier states in its episode.

        Args:
            embedding: Embeddings before each step [time, num_envs, dimensions].
            next_embedding: Embeddings after each step, of the same shape.
            is_first: Whether each step starts an episode [time, num_envs].
            neighbor_count: Number of neighbors to return.
            distance_function: Non-negative, with the shapes of `compute_squared_distances`.

        Returns:
            The new memory, and distances [neighbor_count, time, num_envs] in increasing order. They
            are infinite where the episode has too few states.
        """
        capacity, step_indices = self.embeddings.shape[1], np.arange(len(is_first))[:, None]
        # The start of each step's episode, relative to the first step of this rollout.
        episode_start = jax.lax.cummax(jnp.where(is_first, step_indices, -self.valid_count), 0)
        oldest_step = jnp.maximum(episode_start, step_indices + 1 - capacity)
        entry_steps = np.arange(-capacity, len(is_first))[:, None]
        is_valid = (entry_steps >= oldest_step.T[:, None]) & (entry_steps <= step_indices.T)
        references = jnp.concatenate([self.embeddings, embedding.swapaxes(0, 1)], 1)
        distances = jnp.where(
            is_valid, distance_function(references, next_embedding.swapaxes(0, 1)), jnp.inf
        )
        memory = EpisodicMemory(references[:, -capacity:], len(is_first) - oldest_step[-1])
        return memory, find_nearest_distances(distances, neighbor_count).swapaxes(1, 2)
