"""Successor feature control (SFC)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from outrider.bonuses.encoders import Encoder, RandomEncoder
from outrider.bonuses.model_training import ModelTrainState, OptimizerConfig
from outrider.bonuses.networks import MLP
from outrider.core.interfaces import InitContext, Measure
from outrider.core.pytrees import merge_leading_axes
from outrider.core.returns import compute_reverse_discounted_sums
from outrider.core.types import Rollout
from outrider.core.validation import Discount, Fraction, PositiveInt


class SuccessorFeatureState(NamedTuple):
    encoder: Any
    successor_network: ModelTrainState


class SuccessorFeatureControl(Measure):
    """The change of the successor features, which peaks at bottlenecks (Zhang et al., 2019).

        novelty = |psi(s') - psi(s)|^2
        psi(s) = (1 - discount) f(s) + discount * E psi(s')

    The expectation is under the behavior policy. The novelty does not decay with visits. The
    equations were reconstructed from memory of the paper. Deviations from it: the input of psi is
    the embedding f, and psi is trained on lambda-returns of the rollout.

    Attributes:
        encoder: The embedding f.
        discount: Discount factor of psi.
        td_lambda: Lambda of the training targets.
        width: Hidden units of psi.
        optimizer: Training settings of psi.
    """

    encoder: Encoder = RandomEncoder()
    discount: Discount = 0.98
    td_lambda: Fraction = 0.9
    width: PositiveInt = 64
    optimizer: OptimizerConfig = OptimizerConfig()

    def init(self, context: InitContext) -> SuccessorFeatureState:
        embedding_size = self.encoder.dimensions
        network = MLP(embedding_size, self.width, embedding_size, context.rng)
        return SuccessorFeatureState(self.encoder.init(context), self.optimizer.init(network))

    def score(
        self, state: SuccessorFeatureState, rollout: Rollout
    ) -> tuple[SuccessorFeatureState, Array]:
        encoder_state, embedding, next_embedding = self.encoder.encode_rollout(
            state.encoder, rollout
        )
        psi, next_psi = map(state.successor_network.params, (embedding, next_embedding))
        # A terminal state is absorbing, so its successor features equal its embedding.
        bootstrap_value = jnp.where(rollout.outcome.terminated[..., None], next_embedding, next_psi)
        td_error = (1 - self.discount) * embedding + self.discount * bootstrap_value - psi
        trace_decay = self.discount * self.td_lambda * ~rollout.outcome.done[..., None]
        target = psi + compute_reverse_discounted_sums(td_error, trace_decay)
        dataset = merge_leading_axes((embedding, target))
        network = self.optimizer.train_epoch(state.successor_network, _compute_loss, *dataset)
        return SuccessorFeatureState(encoder_state, network), ((next_psi - psi) ** 2).sum(-1)


def _compute_loss(network: MLP, embedding: Array, target: Array) -> Array:
    return (network(embedding) - target) ** 2
