"""The intrinsic reward of Never Give Up (NGU)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from outrider.bonuses.encoders import Encoder, InverseDynamics
from outrider.bonuses.episodic_memory import EpisodicMemory
from outrider.bonuses.rnd import RND
from outrider.core.interfaces import InitContext, Measure
from outrider.core.running_statistics import RunningMeanStd
from outrider.core.types import Rollout
from outrider.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt


class NeverGiveUpState(NamedTuple):
    encoder: Any
    memory: EpisodicMemory
    distance_statistics: RunningMeanStd
    lifelong: Any
    error_statistics: RunningMeanStd


class NeverGiveUp(Measure):
    """Episodic novelty multiplied by a lifelong novelty factor (Badia et al., 2020).

    With D the squared distances to the episode's nearest states, and m their running mean:

        kernel = kernel_epsilon / (max(D / m - cluster_distance, 0) + kernel_epsilon)
        episodic = 1 / (similarity_offset + sqrt(sum kernel))
        novelty = episodic * clip(1 + (error - mean(error)) / std(error), 1, max_reward_scale)

    Deviations from the paper: the memory is smaller, and starts with the episode's first state, so
    it is never empty; the running means update once per rollout; and the encoder trains during an
    episode.

    Attributes:
        encoder: The embedding in which distances are measured.
        lifelong: The estimator of `error`. None gives episodic novelty only.
        neighbor_count: Number of nearest states in the kernel sum.
        capacity: Number of recent states stored per episode.
        kernel_epsilon: Width of the inverse kernel.
        cluster_distance: Normalized squared distances below this count as 0.
        max_reward_scale: Upper bound of the lifelong factor. 1 gives episodic novelty only.
        similarity_offset: The constant c of the paper, which bounds the episodic novelty.
        max_similarity: The episodic novelty is 0 where its denominator exceeds this.
        statistics_window_size: Steps that the running means cover. Embeddings and errors change
            scale during training.
    """

    encoder: Encoder = InverseDynamics()
    lifelong: Measure | None = RND()
    neighbor_count: PositiveInt = 10
    capacity: PositiveInt = 256
    kernel_epsilon: PositiveFloat = 1e-3
    cluster_distance: NonNegativeFloat = 0.008
    max_reward_scale: PositiveFloat = 5.0
    similarity_offset: PositiveFloat = 1e-3
    max_similarity: PositiveFloat = 8.0
    statistics_window_size: PositiveInt = 50_000

    def init(self, context: InitContext) -> NeverGiveUpState:
        memory = EpisodicMemory.create_empty(
            context.num_envs, self.capacity, self.encoder.dimensions
        )
        encoder_state = self.encoder.init(context)
        lifelong_state = self.lifelong.init(context) if self.lifelong else None
        return NeverGiveUpState(
            encoder_state,
            memory,
            RunningMeanStd.make_empty(),
            lifelong_state,
            RunningMeanStd.make_empty(),
        )

    def score(self, state: NeverGiveUpState, rollout: Rollout) -> tuple[NeverGiveUpState, Array]:
        encoder_state, embedding, next_embedding = self.encoder.encode_rollout(
            state.encoder, rollout
        )
        memory, distances = state.memory.store_and_query(
            embedding, next_embedding, rollout.percept.first, self.neighbor_count
        )
        distance_statistics = state.distance_statistics.update(
            distances.mean(0, where=distances < jnp.inf).ravel(), self.statistics_window_size
        )
        scaled_distances = jnp.maximum(
            distances / (distance_statistics.mean + 1e-30) - self.cluster_distance, 0
        )
        kernel = self.kernel_epsilon / (scaled_distances + self.kernel_epsilon)
        similarity = jnp.sqrt(kernel.sum(0)) + self.similarity_offset
        episodic = jnp.where(similarity > self.max_similarity, 0.0, 1 / similarity)
        state = state._replace(
            encoder=encoder_state, memory=memory, distance_statistics=distance_statistics
        )
        if self.lifelong is None:
            return state, episodic
        lifelong_state, error = self.lifelong.score(state.lifelong, rollout)
        error_statistics = state.error_statistics.update(error.ravel(), self.statistics_window_size)
        alpha = 1 + (error - error_statistics.mean) / error_statistics.std
        state = state._replace(lifelong=lifelong_state, error_statistics=error_statistics)
        return state, episodic * alpha.clip(1, self.max_reward_scale)
