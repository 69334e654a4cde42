"""The policy model of a neural network that outputs an action distribution."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import PolicyModel, UniformNoiseFunction
from outrider.core.pytrees import merge_leading_axes
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Observation, TimeStep
from outrider.networks.distributions import ActionDistribution
from outrider.networks.layers import GRU, Linear, Torso
from outrider.networks.memory import GatedLinearMemory, InputHistory
from outrider.networks.preprocessing import ObservationPreprocessor, TorsoConfig

type RecurrentLayer = Literal["gru", "linear"]

_REWARD_GAIN = 100.0  # rewards from 0.01 to 100 become inputs from 0.2 to 2.3


@dataclass(frozen=True)
class NetworkConfig:
    """The architecture of a `NetworkPolicyModel`.

    Attributes:
        hidden_sizes: The output size of each dense layer.
        is_recurrent: Whether a recurrent layer follows the dense layers.
        use_tanh_squashing: Whether continuous actions pass through tanh.
        use_periodic_features: Whether small continuous fields are encoded by `PeriodicFeatures`.
        temperature: Divides the head's outputs, to convert action values to logits for sampling.
        previous_action_size: The size of a recurrent policy's previous-action input, or 0. It is
            one-hot for each discrete variable, followed by the continuous ones.
        recurrent_layer: The kind of recurrent layer.
        use_previous_reward: Whether the signed logarithm of the previous reward is an input.
        torso_config: The activation, the encoding of text, and the user's modules.
        history_length: The number of previous vector observations that are inputs. If positive,
            the episode's first one is also an input.
        use_episode_maximum: Whether their elementwise maximum over the episode is an input.
    """

    hidden_sizes: tuple[int, ...]
    is_recurrent: bool = False
    use_tanh_squashing: bool = False
    use_periodic_features: bool = False
    temperature: float = 1.0
    previous_action_size: int = 0
    recurrent_layer: RecurrentLayer = "gru"
    use_previous_reward: bool = False
    torso_config: TorsoConfig = TorsoConfig()
    history_length: int = 0
    use_episode_maximum: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> NetworkConfig:
        """Invert `dataclasses.asdict` followed by JSON serialization.

        Args:
            fields: Field values by field name.

        Returns:
            The configuration.
        """
        fields = {**fields, "torso_config": TorsoConfig(**fields.get("torso_config", {}))}
        return cls(**{**fields, "hidden_sizes": tuple(fields["hidden_sizes"])})


class PolicyNetwork(eqx.Module):
    """The trainable parameters of a `NetworkPolicyModel`."""

    torso: Torso
    gru: GRU | None
    head: Linear
    memory: GatedLinearMemory | None = None

    def embed(
        self,
        preprocessor: ObservationPreprocessor,
        hidden: Array,
        timestep: TimeStep,
        *extra_inputs: Array,
    ) -> tuple[Array, Array]:
        """Return (embeddings, hidden states) for `timestep` with leading axes [time, batch]."""
        x = self.torso(
            preprocessor(merge_leading_axes(timestep.observation)),
            *merge_leading_axes(extra_inputs),
        )
        x = x.reshape(*timestep.first.shape, -1)
        if self.memory is not None:
            return self.memory(hidden, x, timestep.first)
        if self.gru is None:
            return x, x[..., :0]
        hidden = self.gru(hidden, x, timestep.first)
        # The residual connection keeps the GRU from slowing tasks that need no memory.
        return x + hidden, hidden


class NetworkPolicyModel(PolicyModel):
    """An observation preprocessor and a network that outputs an action distribution.

    It supports every observation and action space, and action masks.

    Attributes:
        preprocessor: Encodes observations. `update_normalizers` adapts it without gradients.
        network: The trainable parameters, a pytree of float32 arrays.
        config: The architecture.
    """

    preprocessor: ObservationPreprocessor
    network: PolicyNetwork
    config: NetworkConfig = eqx.field(static=True)

    @classmethod
    def build(
        cls,
        spec: EnvironmentSpec,
        config: NetworkConfig,
        sample_observations: Observation,
        rng: np.random.Generator,
    ) -> Self:
        """Create an untrained model.

        Args:
            spec: The environment's specification.
            config: The architecture.
            sample_observations: A batch that initializes the input normalizers, such as
                `InitContext.probe_observations`.
            rng: The generator for the initial parameters.

        Returns:
            A model of NumPy arrays.
        """
        preprocessor = ObservationPreprocessor.build(
            spec.policy_fields,
            sample_observations,
            config.use_periodic_features,
            torso_config=config.torso_config,
        )
        hidden_size = config.hidden_sizes[-1]
        extra_input_size = config.previous_action_size + config.use_previous_reward
        extra_input_size += _get_input_history(config, preprocessor).size
        recurrent_layer = config.recurrent_layer if config.is_recurrent else None
        network = PolicyNetwork(
            Torso(preprocessor, config.hidden_sizes, rng, extra_input_size),
            GRU(hidden_size, rng) if recurrent_layer == "gru" else None,
            Linear(hidden_size, ActionDistribution.get_head_size(spec), rng, gain=0.01),
            GatedLinearMemory(hidden_size, rng) if recurrent_layer == "linear" else None,
        )
        return cls(spec, preprocessor, network, config)

    @classmethod
    def make_template(cls, spec: EnvironmentSpec, config: dict[str, Any]) -> Self:
        observations, rng = spec.make_zero_observation(1), np.random.default_rng(0)
        return cls.build(spec, NetworkConfig.from_json(config), observations, rng)

    def get_config(self) -> dict[str, Any]:
        return asdict(self.config)

    @property
    def carry_size(self) -> int:
        history = _get_input_history(self.config, self.preprocessor)
        return self._hidden_size + history.size + self.config.previous_action_size

    @property
    def _hidden_size(self) -> int:
        return self.config.hidden_sizes[-1] if self.config.is_recurrent else 0

    @property
    def requires_reward(self) -> bool:
        return self.config.use_previous_reward

    def with_network(self, network: PolicyNetwork) -> Self:
        """Replace the trainable parameters.

        Args:
            network: A pytree with the structure of `self.network`.

        Returns:
            A copy of the model.
        """
        return type(self)(self.spec, self.preprocessor, network, self.config)

    def update_normalizers(self, observation: Observation) -> Self:
        """Update the statistics that normalize the inputs.

        Args:
            observation: Observations with the leading axis [batch].

        Returns:
            A copy of the model.
        """
        preprocessor = self.preprocessor.update(observation)
        return type(self)(self.spec, preprocessor, self.network, self.config)

    def embed(self, hidden: Array, timestep: TimeStep) -> tuple[Array, Array]:
        """Apply the hidden layers to one step of a batch.

        Args:
            hidden: The previous carry, [batch, carry_size]. It is ignored at an episode's start.
            timestep: The current time step, with the leading axis [batch].

        Returns:
            (embedding [batch, hidden_sizes[-1]], the next carry without the action).
        """
        embeddings, hidden_states = self.embed_sequence(
            *jax.tree.map(lambda x: x[None], (hidden, timestep))
        )
        history = _get_input_history(self.config, self.preprocessor)
        if not history.size:
            return embeddings[0], hidden_states[0]
        history_state = history.add_input(
            *self._get_history_arguments(hidden, timestep), timestep.first
        )
        return embeddings[0], jnp.concatenate([hidden_states[0], history_state], -1)

    def embed_sequence(self, carries: Array, timestep: TimeStep) -> tuple[Array, Array]:
        """Apply the hidden layers to sequences.

        Args:
            carries: The carry before each step, [time, batch, carry_size]. The recurrent state is
                read only at the first step, and the input history and previous action at every
                step.
            timestep: The time steps, with the leading axes [time, batch].

        Returns:
            (embeddings, the recurrent layer's states), with those axes.
        """
        hidden, is_continued, extra_inputs = carries[0], ~timestep.first[..., None], []
        if self._hidden_size < self.carry_size:
            hidden = hidden[:, : self._hidden_size]
        if (history := _get_input_history(self.config, self.preprocessor)).size:
            arguments = self._get_history_arguments(*merge_leading_axes((carries, timestep)))
            features = history.compute_features(*arguments)
            extra_inputs.append(features.reshape(*timestep.first.shape, -1))
        if size := self.config.previous_action_size:
            extra_inputs.append(carries[..., -size:] * is_continued)
        if self.config.use_previous_reward:
            reward = timestep.reward[..., None] * is_continued
            extra_inputs.append(jnp.sign(reward) * jnp.log(1 + _REWARD_GAIN * jnp.abs(reward)) / 4)
        return self.network.embed(self.preprocessor, hidden, timestep, *extra_inputs)

    def make_carry(self, hidden: Array, action: Action) -> Array:
        """Combine a step's results into the next step's carry.

        Args:
            hidden: The second result of `embed`.
            action: The action that was taken, with the leading axis [batch].

        Returns:
            The carry, [batch, carry_size].
        """
        if not self.config.previous_action_size:
            return hidden
        sizes = enumerate(self.spec.discrete_sizes)
        one_hot_actions = [jax.nn.one_hot(action.discrete[:, index], size) for index, size in sizes]
        continuous = [action.continuous.clip(-1, 1)] if self.spec.continuous_size else []
        return jnp.concatenate([hidden, *one_hot_actions, *continuous], -1)

    def compute_distribution(
        self, embedding: Array, observation: Observation
    ) -> ActionDistribution:
        """Apply the output layer.

        Args:
            embedding: The first result of `embed`.
            observation: The embedded observations, which may hold an action mask.

        Returns:
            The action distribution, before any tanh squashing.
        """
        head = self.network.head(embedding) / self.config.temperature
        return ActionDistribution.from_head(self.spec, head, observation)

    def apply_feedforward(self, observation: Observation) -> tuple[Array, ActionDistribution]:
        """Apply a model that is not recurrent.

        Args:
            observation: Observations with the leading axis [batch].

        Returns:
            (embedding [batch, hidden_sizes[-1]], action distribution).
        """
        embedding = self.network.torso(self.preprocessor(observation))
        return embedding, self.compute_distribution(embedding, observation)

    def step(
        self,
        carry: Array,
        timestep: TimeStep,
        is_greedy: Array,
        sample_uniform: UniformNoiseFunction,
    ) -> tuple[Array, Action]:
        embedding, carry = self.embed(carry, timestep)
        distribution = self.compute_distribution(embedding, timestep.observation)
        action = distribution.sample_from_uniform(sample_uniform, is_greedy)
        if self.config.use_tanh_squashing:
            action = action._replace(continuous=jnp.tanh(action.continuous))
        return self.make_carry(carry, action), action

    def _get_history_arguments(self, carry: Array, timestep: TimeStep) -> tuple[Array, Array]:
        """Return the state and the input of `InputHistory`, each [batch, size]."""
        state = carry[:, self._hidden_size : self.carry_size - self.config.previous_action_size]
        vectors = self.preprocessor(timestep.observation).vectors
        return state * ~timestep.first[:, None], jnp.concatenate(vectors, -1)


def _get_input_history(
    config: NetworkConfig, preprocessor: ObservationPreprocessor
) -> InputHistory:
    return InputHistory(preprocessor.vector_size, config.history_length, config.use_episode_maximum)
