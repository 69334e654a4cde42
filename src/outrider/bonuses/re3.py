"""Random encoders for efficient exploration (RE3): a k-nearest-neighbor state entropy bonus."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.encoders import Encoder, RandomEncoder
from outrider.bonuses.episodic_memory import compute_squared_distances, find_nearest_distances
from outrider.core.hashing import mix_bits
from outrider.core.interfaces import InitContext, Measure
from outrider.core.pytrees import merge_leading_axes, tree_where
from outrider.core.types import ArrayLike, Rollout
from outrider.core.validation import PositiveInt


class RE3State(NamedTuple):
    encoder: Any
    reservoir: ArrayLike  # [capacity, dimensions]
    rollout_count: ArrayLike


class RE3(Measure):
    """log(1 + distance to the k-th nearest earlier state), as in Seo et al. (2021).

    Deviation from the paper: neighbors come from a uniform sample of the earlier rollouts, so the
    cost is constant. The first rollout has no neighbors, and its novelty is 0.

    Attributes:
        encoder: The embedding in which distances are measured.
        neighbor_count: The rank k.
        capacity: Number of embeddings in the sample.
    """

    encoder: Encoder = RandomEncoder()
    neighbor_count: PositiveInt = 3
    capacity: PositiveInt = 1024

    def init(self, context: InitContext) -> RE3State:
        reservoir = np.zeros((self.capacity, self.encoder.dimensions), np.float32)
        return RE3State(self.encoder.init(context), reservoir, np.uint32(0))

    def score(self, state: RE3State, rollout: Rollout) -> tuple[RE3State, Array]:
        encoder_state, _, next_embedding = self.encoder.encode_rollout(state.encoder, rollout)
        queries = merge_leading_axes(next_embedding)
        distances = find_nearest_distances(
            compute_squared_distances(state.reservoir, queries),
            min(self.neighbor_count, self.capacity),
        )
        novelty = jnp.where(state.rollout_count > 0, jnp.log1p(jnp.sqrt(distances[-1])), 0.0)
        # Reservoir sampling: rollout n replaces each slot with probability 1 / n.
        rollout_count = state.rollout_count + 1
        random_bits = mix_bits(mix_bits(rollout_count) + np.arange(self.capacity, dtype=np.uint32))
        reservoir = tree_where(
            random_bits % rollout_count == 0,
            queries[mix_bits(random_bits) % len(queries)],
            state.reservoir,
        )
        state = RE3State(encoder_state, reservoir, rollout_count)
        return state, novelty.reshape(next_embedding.shape[:2])
