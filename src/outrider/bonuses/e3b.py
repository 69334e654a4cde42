"""Exploration via elliptical episodic bonuses (E3B)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.encoders import Encoder, InverseDynamics
from outrider.core.interfaces import InitContext, Measure
from outrider.core.types import ArrayLike, Rollout
from outrider.core.validation import PositiveFloat


class EllipticalState(NamedTuple):
    encoder: Any
    inverse_covariance: ArrayLike  # [num_envs, dimensions, dimensions]: C^-1 per episode


class Elliptical(Measure):
    """The elliptical episodic bonus of E3B (Henaff et al., 2022).

        novelty = f(s')^T C^-1 f(s')

    The matrix C is ridge * I plus the sum of f f^T over the episode's earlier states. For one-hot
    embeddings, novelty is 1 / (visit count + ridge).

    Attributes:
        encoder: The embedding f.
        ridge: Regularization of C.
    """

    encoder: Encoder = InverseDynamics()
    ridge: PositiveFloat = 0.1

    @property
    def _initial_inverse_covariance(self) -> np.ndarray:
        return np.eye(self.encoder.dimensions, dtype=np.float32) / np.float32(self.ridge)

    def init(self, context: InitContext) -> EllipticalState:
        return EllipticalState(
            self.encoder.init(context),
            np.tile(self._initial_inverse_covariance, (context.num_envs, 1, 1)),
        )

    def score(self, state: EllipticalState, rollout: Rollout) -> tuple[EllipticalState, Array]:
        encoder_state, embeddings, next_embeddings = self.encoder.encode_rollout(
            state.encoder, rollout
        )

        def score_step(inverse: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            is_first, embedding, next_embedding = inputs
            inverse = jnp.where(is_first, self._initial_inverse_covariance, inverse)
            projected = inverse @ embedding  # Sherman-Morrison update
            inverse -= jnp.outer(projected, projected) / (1 + jnp.maximum(embedding @ projected, 0))
            return inverse, jnp.maximum(next_embedding @ inverse @ next_embedding, 0)

        transitions = rollout.percept.first, embeddings, next_embeddings
        inverse, novelty = jax.lax.scan(jax.vmap(score_step), state.inverse_covariance, transitions)
        return EllipticalState(encoder_state, inverse), novelty
