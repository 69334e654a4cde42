"""The small networks used by encoders and novelty estimators."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import InitContext
from outrider.core.pytrees import merge_leading_axes, recompute_where
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Observation, Rollout
from outrider.networks.distributions import ActionDistribution
from outrider.networks.layers import Linear, Torso
from outrider.networks.preprocessing import NetworkInputs, ObservationPreprocessor


def create_bonus_preprocessor(
    context: InitContext, use_periodic_features: bool = False
) -> ObservationPreprocessor:
    return ObservationPreprocessor.build(
        context.spec.observations,
        context.probe_observations,
        use_periodic_features,
        is_bonus_input=True,
    )


class EmbeddingNetwork(eqx.Module):
    """Maps preprocessed observations to embedding vectors."""

    torso: Torso
    head: Linear

    def __init__(
        self,
        preprocessor: ObservationPreprocessor,
        hidden_sizes: tuple[int, ...],
        output_size: int,
        rng: np.random.Generator,
    ) -> None:
        self.torso = Torso(preprocessor, hidden_sizes, rng)
        self.head = Linear(hidden_sizes[-1], output_size, rng, gain=1.0)

    def __call__(self, inputs: NetworkInputs) -> Array:
        return self.head(self.torso(inputs))

    def embed_pair(
        self,
        preprocessor: ObservationPreprocessor,
        first_batch: Observation,
        second_batch: Observation,
    ) -> list[Array]:
        """Embed 2 batches in 1 forward pass, which halves the kernel count of the gradient."""
        joined = {
            name: jnp.concatenate([first_batch[name], second_batch[name]]) for name in first_batch
        }
        return jnp.split(self(preprocessor(joined)), 2)

    def embed_transitions(
        self, preprocessor: ObservationPreprocessor, rollout: Rollout
    ) -> tuple[Array, Array]:
        """Return (embedding, next_embedding) of each step, both [time, num_envs, output_size]."""
        observation, _, is_first = rollout.percept
        next_inputs = preprocessor(merge_leading_axes(rollout.outcome.observation))
        next_embedding = self(next_inputs).reshape(*is_first.shape, -1)
        should_recompute = is_first.any(1) | (np.arange(len(is_first)) == 0)
        embedding = recompute_where(
            jnp.roll(next_embedding, 1, 0),
            should_recompute,
            lambda batch: self(preprocessor(batch)),
            observation,
        )
        return embedding, next_embedding


class MLP(eqx.Module):
    """A network with 1 hidden layer, applied to the concatenation of its arguments."""

    hidden: Linear
    head: Linear

    def __init__(
        self, input_size: int, hidden_size: int, output_size: int, rng: np.random.Generator
    ) -> None:
        self.hidden = Linear(input_size, hidden_size, rng)
        self.head = Linear(hidden_size, output_size, rng, gain=1.0)

    def __call__(self, *vectors: Array) -> Array:
        return self.head(jax.nn.relu(self.hidden(jnp.concatenate(vectors, -1))))


class InverseModel(eqx.Module):
    """Predicts the action from 2 embeddings: categorical if discrete, Gaussian if continuous."""

    network: MLP
    spec: EnvironmentSpec = eqx.field(static=True)

    def __init__(self, context: InitContext, dimensions: int, hidden_size: int) -> None:
        head_size = ActionDistribution.get_head_size(context.spec)
        self.network = MLP(2 * dimensions, hidden_size, head_size, context.rng)
        self.spec = context.spec

    def compute_error(self, embedding: Array, action: Action, next_embedding: Array) -> Array:
        """Return -log p(action | embedding, next_embedding)."""
        head_output = self.network(embedding, next_embedding - embedding)
        distribution = ActionDistribution.from_head(self.spec, head_output, {})
        return -distribution.log_probability(_clip_action(action))


class ForwardModel(eqx.Module):
    """Predicts the next embedding from an embedding and an action."""

    network: MLP
    discrete_sizes: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, context: InitContext, dimensions: int, hidden_size: int) -> None:
        self.discrete_sizes = context.spec.discrete_sizes
        input_size = dimensions + sum(self.discrete_sizes) + context.spec.continuous_size
        self.network = MLP(input_size, hidden_size, dimensions, context.rng)

    def __call__(self, embedding: Array, action: Action) -> Array:
        discrete, continuous = _clip_action(action)
        one_hots = [
            jax.nn.one_hot(discrete[..., i], size) for i, size in enumerate(self.discrete_sizes)
        ]
        return embedding + self.network(embedding, *one_hots, continuous)

    def compute_error(self, embedding: Array, action: Action, next_embedding: Array) -> Array:
        """Return the mean squared error. The target has no gradient, to avoid encoder collapse."""
        return ((self(embedding, action) - jax.lax.stop_gradient(next_embedding)) ** 2).mean(-1)


def _clip_action(action: Action) -> Action:
    return action._replace(continuous=action.continuous.clip(-1, 1))
