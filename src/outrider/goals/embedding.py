"""A learned goal space for observations without coordinates, such as images."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import Component
from outrider.core.spaces import ArraySpec
from outrider.core.types import Observation
from outrider.core.validation import Fraction, PositiveFloat, PositiveInt
from outrider.networks.layers import Linear, Torso
from outrider.networks.optimizer import make_adam
from outrider.networks.preprocessing import ObservationPreprocessor


class TemporalEmbeddingState(NamedTuple):
    preprocessor: ObservationPreprocessor
    torso: Torso
    head: Linear
    optimizer_state: Any

    def __call__(self, observation: Observation) -> Array:
        return self.head(self.torso(self.preprocessor(observation)))


class TemporalEmbedding(Component):
    """Maximizes the distances between states while penalizing steps longer than 1.

    Distance then approximates the number of steps between 2 states (compare Wang et al., 2023).

    Attributes:
        dimensions: Size of the embedding.
        width: Units per hidden layer.
        learning_rate: Adam learning rate.
        cell_uniform_fraction: Fraction of the training samples drawn uniformly over goal cells.
    """

    dimensions: PositiveInt = 4
    width: PositiveInt = 64
    learning_rate: PositiveFloat = 3e-3
    cell_uniform_fraction: Fraction = 0.0

    def init(
        self,
        fields: tuple[ArraySpec, ...],
        probe_observations: Observation,
        rng: np.random.Generator,
    ) -> TemporalEmbeddingState:
        preprocessor = ObservationPreprocessor.build(fields, probe_observations)
        torso = Torso(preprocessor, (self.width, self.width), rng)
        head = Linear(self.width, self.dimensions, rng, gain=1.0)
        return TemporalEmbeddingState(
            preprocessor, torso, head, make_adam(self.learning_rate).init((torso, head))
        )

    def update(
        self,
        state: TemporalEmbeddingState,
        observation: Observation,
        next_observation: Observation,
        is_valid: Array,
    ) -> TemporalEmbeddingState:
        preprocessor = state.preprocessor.update(next_observation)

        def compute_loss(params: tuple[Torso, Linear]) -> tuple[Array, None]:
            embed = TemporalEmbeddingState(preprocessor, *params, None)
            points, next_points = embed(observation), embed(next_observation)
            step_penalty = jax.nn.relu(_compute_norm(next_points - points) - 1) ** 2
            log_distances = jnp.log(0.1 + _compute_norm(points[:, None] - next_points))
            return (step_penalty * is_valid).mean() - log_distances.mean(), None

        params, optimizer_state, _ = make_adam(self.learning_rate).apply_gradient_step(
            compute_loss, (state.torso, state.head), state.optimizer_state
        )
        return TemporalEmbeddingState(preprocessor, *params, optimizer_state)


def _compute_norm(vectors: Array) -> Array:
    return jnp.sqrt((vectors**2).sum(-1) + 1e-8)
