"""Episodic novelty through temporal distance (ETD)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.episodic_memory import EpisodicMemory, compute_squared_distances
from outrider.bonuses.model_training import ModelTrainState, OptimizerConfig
from outrider.bonuses.networks import EmbeddingNetwork, create_bonus_preprocessor
from outrider.core.interfaces import InitContext, Measure
from outrider.core.prng import make_key
from outrider.core.pytrees import merge_leading_axes, tree_take
from outrider.core.returns import compute_reverse_discounted_sums
from outrider.core.types import ArrayLike, Observation, Rollout
from outrider.core.validation import Discount, PositiveInt
from outrider.networks.preprocessing import ObservationPreprocessor


class ETDState(NamedTuple):
    preprocessor: ObservationPreprocessor
    embedding: ModelTrainState
    memory: EpisodicMemory
    rollout_count: ArrayLike


class ETD(Measure):
    """The minimum learned temporal distance from the episode's earlier states (Jiang et al., 2025).

        d(x, y) = max relu(u(x) - u(y)) + |v(x) - v(y)|

    A contrastive loss with logits c(y) - d(x, y) matches each state to one a few steps later. The
    quasimetric d therefore learns step counts, which may differ by direction. Deviations from the
    paper: pairs come from 1 rollout, and 1 network outputs u, v and c.

    Attributes:
        width: Units per hidden layer.
        asymmetric_size: Dimensions of u.
        symmetric_size: Dimensions of v.
        discount: Parameter of the geometric distribution of the offset within a pair.
        capacity: Number of recent states stored per episode.
        optimizer: Training settings of the network.
    """

    width: PositiveInt = 64
    asymmetric_size: PositiveInt = 8
    symmetric_size: PositiveInt = 24
    discount: Discount = 0.99
    capacity: PositiveInt = 256
    optimizer: OptimizerConfig = OptimizerConfig(batch_size=128)

    def init(self, context: InitContext) -> ETDState:
        preprocessor = create_bonus_preprocessor(context)
        embedding_size = self.asymmetric_size + self.symmetric_size
        network = EmbeddingNetwork(preprocessor, (self.width,) * 2, embedding_size + 1, context.rng)
        memory = EpisodicMemory.create_empty(context.num_envs, self.capacity, embedding_size)
        return ETDState(preprocessor, self.optimizer.init(network), memory, np.uint32(0))

    def score(self, state: ETDState, rollout: Rollout) -> tuple[ETDState, Array]:
        observation, next_observation = merge_leading_axes(
            (rollout.percept.observation, rollout.outcome.observation)
        )
        preprocessor, is_first = state.preprocessor.update(next_observation), rollout.percept.first
        # Output 0 is c, and the others are (u, v).
        outputs, next_outputs = state.embedding.params.embed_transitions(preprocessor, rollout)
        memory, nearest_distances = state.memory.store_and_query(
            outputs[..., 1:], next_outputs[..., 1:], is_first, 1, self.compute_distance
        )

        def compute_loss(
            network: EmbeddingNetwork, anchor: Observation, future: Observation
        ) -> Array:
            outputs, future_outputs = network.embed_pair(preprocessor, anchor, future)
            distances = self.compute_distance(outputs[:, 1:], future_outputs[:, 1:])
            logits = future_outputs[:, 0] - distances
            log_normalizers = jax.nn.logsumexp(logits, 0) + jax.nn.logsumexp(logits, 1)
            return log_normalizers / 2 - (logits * np.eye(len(outputs))).sum(1)

        future_offsets = sample_future_offsets(
            rollout.outcome.done, self.discount, make_key(0, state.rollout_count)
        )
        future_indices = np.arange(is_first.size) + future_offsets.ravel() * is_first.shape[1]
        future = tree_take(next_observation, future_indices)
        order = np.random.default_rng(0).permutation(is_first.size)
        network = self.optimizer.train_epoch(
            state.embedding, compute_loss, tree_take(observation, order), tree_take(future, order)
        )
        state = ETDState(preprocessor, network, memory, state.rollout_count + 1)
        return state, nearest_distances[0]

    def compute_distance(self, start: Array, end: Array) -> Array:
        """Return d [..., m, n] for `start` [..., m, dimensions] and `end` [..., n, dimensions]."""
        squared_distances = compute_squared_distances(
            start[..., self.asymmetric_size :], end[..., self.asymmetric_size :]
        )
        asymmetric_distance = jnp.zeros_like(squared_distances)
        for i in range(self.asymmetric_size):
            difference = start[..., :, None, i] - end[..., None, :, i]
            asymmetric_distance = jnp.maximum(asymmetric_distance, difference)
        return asymmetric_distance + jnp.sqrt(squared_distances + 1e-12)


def sample_future_offsets(done: Array, discount: float, key: Array) -> Array:
    """Sample geometric offsets [time, num_envs], truncated at the end of the episode or rollout."""
    remaining_steps = compute_reverse_discounted_sums(jnp.ones(done.shape), 1.0 * ~done)
    quantile = jax.random.uniform(key, done.shape) * (1 - discount**remaining_steps)
    offsets = jnp.log1p(-quantile) / np.log(discount)
    return jnp.minimum(offsets, remaining_steps - 1).astype(jnp.int32)
