"""Novelty from embedding dynamics: ICM, ensemble disagreement and RIDE's impact term."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.encoders import Encoder, InverseDynamics, RandomEncoder
from outrider.bonuses.model_training import ModelTrainState, OptimizerConfig
from outrider.bonuses.networks import ForwardModel
from outrider.core.interfaces import InitContext, Measure
from outrider.core.pytrees import merge_leading_axes, tree_take
from outrider.core.types import Rollout
from outrider.core.validation import Fraction, PositiveInt

_ICM_ENCODER = InverseDynamics(forward_loss_weight=0.2)


class ForwardDynamicsState(NamedTuple):
    encoder: Any
    models: ModelTrainState


class ICM(Measure):
    """The forward model's error in embedding space (Pathak et al., 2017).

        novelty = mean (F(f(s), a) - f(s'))^2

    Noise that the agent's actions trigger remains novel indefinitely. Deviation from the paper: F
    is separate from the forward model that trains the encoder, so any encoder can be used.

    Attributes:
        encoder: The embedding f.
        width: Hidden units of F.
        optimizer: Training settings of F.
    """

    encoder: Encoder = _ICM_ENCODER
    width: PositiveInt = 64
    optimizer: OptimizerConfig = OptimizerConfig()

    def init(self, context: InitContext) -> ForwardDynamicsState:
        model = ForwardModel(context, self.encoder.dimensions, self.width)
        return ForwardDynamicsState(self.encoder.init(context), self.optimizer.init(model))

    def score(
        self, state: ForwardDynamicsState, rollout: Rollout
    ) -> tuple[ForwardDynamicsState, Array]:
        encoder_state, embedding, next_embedding = self.encoder.encode_rollout(
            state.encoder, rollout
        )
        transitions = embedding, rollout.action, next_embedding
        model = self.optimizer.train_epoch(
            state.models, ForwardModel.compute_error, *merge_leading_axes(transitions)
        )
        novelty = state.models.params.compute_error(*transitions)
        return ForwardDynamicsState(encoder_state, model), novelty


class Disagreement(Measure):
    """The variance of an ensemble's predictions of the next embedding (Pathak et al., 2019).

    For a stochastic transition, the independently initialized models converge to its mean, so the
    novelty of noise decays.

    Attributes:
        encoder: The embedding.
        ensemble_size: Number of forward models.
        sample_fraction: Fraction of each minibatch that each model trains on.
        width: Hidden units per model.
        optimizer: Training settings of the models.
    """

    encoder: Encoder = RandomEncoder()
    ensemble_size: PositiveInt = 5
    sample_fraction: Fraction = 0.5
    width: PositiveInt = 64
    optimizer: OptimizerConfig = OptimizerConfig()

    def init(self, context: InitContext) -> ForwardDynamicsState:
        embedding_size = self.encoder.dimensions
        models = [
            ForwardModel(context, embedding_size, self.width) for _ in range(self.ensemble_size)
        ]
        return ForwardDynamicsState(self.encoder.init(context), self.optimizer.init(models))

    def score(
        self, state: ForwardDynamicsState, rollout: Rollout
    ) -> tuple[ForwardDynamicsState, Array]:
        encoder_state, embedding, next_embedding = self.encoder.encode_rollout(
            state.encoder, rollout
        )
        transitions = merge_leading_axes((embedding, rollout.action, next_embedding))

        def compute_loss(models: list[ForwardModel], *batch: Any) -> Array:
            # Each model uses fixed row indices, which hold different transitions in every batch.
            rng, row_count = np.random.default_rng(0), len(batch[0])
            sample_count = max(1, round(self.sample_fraction * row_count))
            subsets = [tree_take(batch, rng.permutation(row_count)[:sample_count]) for _ in models]
            pairs = zip(models, subsets, strict=True)
            return jnp.stack([model.compute_error(*subset) for model, subset in pairs])

        predictions = jnp.stack([model(embedding, rollout.action) for model in state.models.params])
        models = self.optimizer.train_epoch(state.models, compute_loss, *transitions)
        return ForwardDynamicsState(encoder_state, models), predictions.var(0).mean(-1)


class RIDEImpact(Measure):
    """The change of the embedding, |f(s') - f(s)|.

    Divided by the square root of the episodic visit count of s', this is RIDE (Raileanu and
    Rocktäschel, 2020).

    Attributes:
        encoder: The embedding f.
    """

    encoder: Encoder = _ICM_ENCODER

    def init(self, context: InitContext) -> Any:
        return self.encoder.init(context)

    def score(self, state: Any, rollout: Rollout) -> tuple[Any, Array]:
        state, embedding, next_embedding = self.encoder.encode_rollout(state, rollout)
        return state, jnp.linalg.norm(next_embedding - embedding, axis=-1)
