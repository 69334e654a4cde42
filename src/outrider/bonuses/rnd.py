"""Random network distillation (RND), and the novelty difference of NovelD."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from outrider.bonuses.model_training import ModelTrainState, OptimizerConfig
from outrider.bonuses.networks import EmbeddingNetwork, create_bonus_preprocessor
from outrider.core.interfaces import InitContext, Measure
from outrider.core.pytrees import merge_leading_axes
from outrider.core.types import Observation, Rollout
from outrider.core.validation import Fraction, PositiveFloat, PositiveInt
from outrider.networks.preprocessing import ObservationPreprocessor


class RNDState(NamedTuple):
    preprocessor: ObservationPreprocessor
    target: EmbeddingNetwork
    predictor: ModelTrainState


class RND(Measure):
    """The error of a trained network in predicting a frozen random network (Burda et al., 2019).

        novelty = mean (predictor(s') - target(s'))^2

    Each rollout is scored first, and then used for 1 training epoch.

    Attributes:
        width: Units per hidden layer.
        depth: Hidden layers of the target network. The predictor has 1 more.
        output_size: Outputs of both networks.
        learning_rate: Adam learning rate of the predictor.
        batch_size: Minibatch size.
        waves: Whether to add periodic features of low-dimensional inputs.
    """

    width: PositiveInt = 64
    depth: PositiveInt = 2
    output_size: PositiveInt = 32
    learning_rate: PositiveFloat = 1e-3
    batch_size: PositiveInt = 256
    waves: bool = False

    @property
    def _optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(self.learning_rate, self.batch_size)

    def init(self, context: InitContext) -> RNDState:
        preprocessor = create_bonus_preprocessor(context, self.waves)
        target, predictor = (
            EmbeddingNetwork(preprocessor, (self.width,) * depth, self.output_size, context.rng)
            for depth in (self.depth, self.depth + 1)
        )
        return RNDState(preprocessor, target, self._optimizer.init(predictor))

    def score(self, state: RNDState, rollout: Rollout) -> tuple[RNDState, Array]:
        state, novelty = self.train_predictor(
            state, merge_leading_axes(rollout.outcome.observation)
        )
        return state, novelty.reshape(rollout.outcome.reward.shape)

    def compute_error(self, state: RNDState, observation: Observation) -> Array:
        inputs = state.preprocessor(observation)
        return _compute_mse(state.predictor.params(inputs), state.target(inputs))

    def train_predictor(self, state: RNDState, observation: Observation) -> tuple[RNDState, Array]:
        """Train on a batch, and return (state, errors [batch] from before the update)."""
        preprocessor = state.preprocessor.update(observation)
        target_output = state.target(preprocessor(observation))

        def compute_loss(
            predictor: EmbeddingNetwork, observation: Observation, target_output: Array
        ) -> Array:
            return _compute_mse(predictor(preprocessor(observation)), target_output)

        predictor_state = self._optimizer.train_epoch(
            state.predictor, compute_loss, observation, target_output
        )
        novelty = compute_loss(state.predictor.params, observation, target_output)
        return RNDState(preprocessor, state.target, predictor_state), novelty


class NoveltyDifference(Measure):
    """max(n(s') - previous_novelty_weight * n(s), 0), where n is the square root of the RND error.

    Multiplied by an episodic first-visit indicator, this is NovelD (Zhang et al., 2021).

    Attributes:
        rnd: The underlying estimator.
        previous_novelty_weight: Weight of n(s), the paper's alpha.
    """

    rnd: RND = RND()
    previous_novelty_weight: Fraction = 0.5

    def init(self, context: InitContext) -> RNDState:
        return self.rnd.init(context)

    def score(self, state: RNDState, rollout: Rollout) -> tuple[RNDState, Array]:
        new_state, next_error = self.rnd.score(state, rollout)
        observation = merge_leading_axes(rollout.percept.observation)
        error = self.rnd.compute_error(
            state._replace(preprocessor=new_state.preprocessor), observation
        )
        previous_novelty = jnp.sqrt(error).reshape(next_error.shape)
        difference = jnp.sqrt(next_error) - self.previous_novelty_weight * previous_novelty
        return new_state, jnp.maximum(difference, 0)


def _compute_mse(prediction: Array, target_output: Array) -> Array:
    return ((prediction - target_output) ** 2).mean(-1)
