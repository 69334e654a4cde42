"""An adapter that applies any novelty estimator to an encoder's embeddings."""

from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from outrider.bonuses.encoders import Encoder
from outrider.core.interfaces import InitContext, Measure
from outrider.core.spaces import ArraySpec
from outrider.core.types import ArrayLike, Rollout
from outrider.core.validation import PositiveFloat


class EncodedNovelty(Measure):
    """Applies `measure` to embeddings instead of observations.

    `measure` is initialized on synthetic embeddings, because the probe rollout may never vary the
    features that the encoder retains.

    Attributes:
        encoder: The embedding. Its outputs should have a standard deviation of about 1.
        measure: The estimator to apply.
        probe_std: Standard deviation of the synthetic embeddings. It sets the distance between
            distinct states.
    """

    encoder: Encoder
    measure: Measure
    probe_std: PositiveFloat = 0.3

    def init(self, context: InitContext) -> tuple[Any, Any]:
        embedding_size = self.encoder.dimensions
        field = ArraySpec((), (embedding_size,), "float32", (-np.inf,), (np.inf,), "continuous")
        spec = replace(context.spec, observations=(field,), extras=())
        shape = (2, *context.probe_rollout.outcome.reward.shape, embedding_size)
        probe_rollout = _replace_observations(
            context.probe_rollout, *context.rng.normal(0, self.probe_std, shape).astype(np.float32)
        )
        embedding_context = context._replace(spec=spec, probe_rollout=probe_rollout)
        return self.encoder.init(context), self.measure.init(embedding_context)

    def score(self, state: tuple[Any, Any], rollout: Rollout) -> tuple[tuple[Any, Any], Array]:
        encoder_state, embedding, next_embedding = self.encoder.encode_rollout(state[0], rollout)
        measure_state, novelty = self.measure.score(
            state[1], _replace_observations(rollout, embedding, next_embedding)
        )
        return (encoder_state, measure_state), novelty


def _replace_observations(
    rollout: Rollout, embedding: ArrayLike, next_embedding: ArrayLike
) -> Rollout:
    return rollout._replace(
        percept=rollout.percept._replace(observation={"observation": embedding}),
        outcome=rollout.outcome._replace(observation={"observation": next_embedding}),
    )
