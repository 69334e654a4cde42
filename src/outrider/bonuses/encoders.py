"""Encoders, which map observations to the embeddings that novelty estimators use."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
from jax import Array

from outrider.bonuses.model_training import ModelTrainState, OptimizerConfig
from outrider.bonuses.networks import (
    EmbeddingNetwork,
    ForwardModel,
    InverseModel,
    create_bonus_preprocessor,
)
from outrider.core.interfaces import Component, InitContext
from outrider.core.pytrees import merge_leading_axes
from outrider.core.types import Action, Observation, Rollout
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveInt
from outrider.networks.preprocessing import ObservationPreprocessor


class Encoder(Component):
    """Embeds the observation and the next observation of each transition."""

    if TYPE_CHECKING:

        @property
        def dimensions(self) -> int: ...

    else:
        dimensions: eqx.AbstractVar[int]

    @abstractmethod
    def init(self, context: InitContext) -> Any: ...

    @abstractmethod
    def encode_rollout(self, state: Any, rollout: Rollout) -> tuple[Any, Array, Array]:
        """Embed `rollout` with the current parameters, then train on it.

        Returns:
            (state, embedding, next_embedding), with arrays [time, num_envs, dimensions].
        """


class RandomEncoderState(NamedTuple):
    preprocessor: ObservationPreprocessor
    embedding: EmbeddingNetwork


class RandomEncoder(Encoder):
    """A frozen random network. It retains every varying feature, including noise.

    Attributes:
        dimensions: Size of the embedding.
        width: Hidden units.
    """

    dimensions: PositiveInt = 32
    width: PositiveInt = 64

    def init(self, context: InitContext) -> RandomEncoderState:
        preprocessor = create_bonus_preprocessor(context)
        network = EmbeddingNetwork(preprocessor, (self.width,), self.dimensions, context.rng)
        return RandomEncoderState(preprocessor, network)

    def encode_rollout(
        self, state: RandomEncoderState, rollout: Rollout
    ) -> tuple[RandomEncoderState, Array, Array]:
        preprocessor = state.preprocessor.update(merge_leading_axes(rollout.outcome.observation))
        embedding, next_embedding = state.embedding.embed_transitions(preprocessor, rollout)
        return RandomEncoderState(preprocessor, state.embedding), embedding, next_embedding


class DynamicsModels(NamedTuple):
    embedding: EmbeddingNetwork
    inverse_model: InverseModel
    forward_model: ForwardModel | None


class InverseDynamicsState(NamedTuple):
    preprocessor: ObservationPreprocessor
    models: ModelTrainState


class InverseDynamics(Encoder):
    """An embedding f trained to predict the action, so that it retains controllable features.

        loss = (1 - forward_loss_weight) * -log p(a | f(s), f(s'))
               + forward_loss_weight * mean (F(f(s), a) - f(s'))^2
               + stillness * |f(s') - f(s)|^2

    The first 2 terms are from Pathak et al. (2017). They retain the controllable features but do
    not remove the others, which the third term does.

    Attributes:
        dimensions: Size of the embedding.
        width: Hidden units of each network.
        forward_loss_weight: Weight of the forward loss. At 0 there is no forward model F.
        stillness: Weight of the temporal smoothness penalty.
        optimizer: Training settings of the networks.
    """

    dimensions: PositiveInt = 32
    width: PositiveInt = 64
    forward_loss_weight: Fraction = 0.0
    stillness: NonNegativeFloat = 0.0
    optimizer: OptimizerConfig = OptimizerConfig()

    def init(self, context: InitContext) -> InverseDynamicsState:
        preprocessor = create_bonus_preprocessor(context)
        embedding = EmbeddingNetwork(preprocessor, (self.width,), self.dimensions, context.rng)
        inverse_model = InverseModel(context, self.dimensions, self.width)
        forward_model = None
        if self.forward_loss_weight:
            forward_model = ForwardModel(context, self.dimensions, self.width)
        models = DynamicsModels(embedding, inverse_model, forward_model)
        return InverseDynamicsState(preprocessor, self.optimizer.init(models))

    def encode_rollout(
        self, state: InverseDynamicsState, rollout: Rollout
    ) -> tuple[InverseDynamicsState, Array, Array]:
        transitions = merge_leading_axes(
            (rollout.percept.observation, rollout.action, rollout.outcome.observation)
        )
        preprocessor = state.preprocessor.update(transitions[-1])

        def compute_loss(
            models: DynamicsModels,
            observation: Observation,
            action: Action,
            next_observation: Observation,
        ) -> Array:
            embedding, next_embedding = models.embedding.embed_pair(
                preprocessor, observation, next_observation
            )
            transition = embedding, action, next_embedding
            forward_loss = (
                models.forward_model.compute_error(*transition) if models.forward_model else 0.0
            )
            forward_weight = self.forward_loss_weight
            smoothness_loss = self.stillness * ((next_embedding - embedding) ** 2).sum(-1)
            return (
                (1 - forward_weight) * models.inverse_model.compute_error(*transition)
                + forward_weight * forward_loss
                + smoothness_loss
            )

        models = self.optimizer.train_epoch(state.models, compute_loss, *transitions)
        network = state.models.params.embedding
        embedding, next_embedding = network.embed_transitions(preprocessor, rollout)
        return InverseDynamicsState(preprocessor, models), embedding, next_embedding
