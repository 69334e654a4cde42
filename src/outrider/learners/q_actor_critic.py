"""DDPG, TD3 and SAC: actors trained by the gradient of a Q-function, for continuous actions."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import InitContext
from outrider.core.learner_interfaces import ReplayBatch, RewardStreamParams
from outrider.core.pytrees import tree_take
from outrider.core.returns import compute_n_step_return
from outrider.core.types import Action, ArrayLike, Observation, TimeStep
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.learners.base import QLearner
from outrider.networks.distributions import ActionDistribution
from outrider.networks.layers import Linear, Torso
from outrider.networks.policy_model import NetworkPolicyModel, PolicyNetwork
from outrider.networks.preprocessing import NetworkInputs


class Critic(NamedTuple):
    torso: Torso
    head: Linear

    def __call__(self, inputs: NetworkInputs, action: Array) -> Array:
        """Return Q-values [batch, streams]."""
        return self.head(self.torso(inputs, action))


class QActorCriticState(NamedTuple):
    policy_model: NetworkPolicyModel
    critics: list[Critic]
    target_params: tuple[PolicyNetwork, list[Critic]]
    log_temperature: ArrayLike
    optimizer_states: tuple[Any, Any]  # (actor, critics)
    update_count: ArrayLike


class QActorCritic(QLearner):
    """Base of DDPG, TD3 and SAC. Subclasses define the behavior action and the target action.

    Attributes:
        batch_size: Samples per update.
        window: The n of the n-step return.
        critic_count: Number of critics. The target uses their minimum.
        policy_delay: Critic updates per actor update.
        imitation: Weight of a regression loss toward replayed actions with a higher Q-value than
            the actor's. It reaches optima that the local gradient does not.
        saturation_penalty: Weight of an L2 penalty on the actions before tanh, whose gradient
            vanishes for large inputs.
    """

    batch_size: PositiveInt = 128
    window: PositiveInt = 1
    critic_count: PositiveInt = 2
    policy_delay: PositiveInt = 2
    imitation: NonNegativeFloat = 0.0
    saturation_penalty: NonNegativeFloat = 1e-4

    @abstractmethod
    def _sample_behavior_action(self, distribution: ActionDistribution, key: Array) -> Array: ...

    @abstractmethod
    def _get_target_action(
        self, state: QActorCriticState, observation: Observation, key: Array
    ) -> tuple[Array, Array]:
        """Return the action at which the next state is evaluated, and its entropy bonus."""

    def _get_policy_action(
        self, distribution: ActionDistribution, key: Array
    ) -> tuple[Array, Array]:
        """Return the differentiable action of the actor's loss, and its log density."""
        return jnp.tanh(distribution.mean), jnp.zeros(len(distribution.mean))

    def _update_temperature(
        self, log_temperature: Array, log_density: Array, action_size: int
    ) -> Array:
        return log_temperature

    @property
    def has_continuous_actions(self) -> bool:
        return True

    def with_her_defaults(self, has_long_horizon: bool, action_repeat: int) -> Self:
        if action_repeat > 1:
            return replace(self, learning_rate=2e-3, window=action_repeat, waves=True)
        return replace(self, learning_rate=3e-3, waves=has_long_horizon)

    def init(self, context: InitContext, stream_count: int) -> QActorCriticState:
        if context.spec.discrete_sizes:
            raise OutriderError(
                f"{type(self).__name__} differentiates the critic with respect to the action, so "
                "it requires continuous actions. Use dqn for discrete actions, or sac or ppo for "
                "any action space."
            )
        policy_model = self._build_policy_model(context, use_tanh_squashing=True)
        preprocessor, hidden_sizes = policy_model.preprocessor, policy_model.config.hidden_sizes
        critics = [
            Critic(
                Torso(preprocessor, hidden_sizes, context.rng, context.spec.continuous_size),
                Linear(self.width, stream_count, context.rng, gain=0.0),
            )
            for _ in range(self.critic_count)
        ]
        optimizer_states = self._optimizer.init(policy_model.network), self._optimizer.init(critics)
        target_params = (policy_model.network, critics)
        return QActorCriticState(
            policy_model, critics, target_params, np.float32(0), optimizer_states, np.uint32(0)
        )

    def act(
        self,
        state: QActorCriticState,
        carry: Any,
        timestep: TimeStep,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[Any, Action, Array]:
        _, distribution = state.policy_model.apply_feedforward(timestep.observation)
        continuous_action = self._sample_behavior_action(distribution, key)
        empty = continuous_action[:, :0]
        return carry, Action(empty.astype(jnp.int32), continuous_action), empty

    def compute_state_value(self, state: QActorCriticState, observation: Observation) -> Array:
        action = jnp.tanh(state.policy_model.apply_feedforward(observation)[1].mean)
        return state.critics[0](state.policy_model.preprocessor(observation), action)[:, 0]

    def update(
        self, state: QActorCriticState, batch: ReplayBatch, streams: RewardStreamParams, key: Array
    ) -> tuple[QActorCriticState, Array]:
        target_key, actor_key = jax.random.split(key)
        reward, bootstrap_discount, step_counts = compute_n_step_return(
            batch.reward, batch.terminated, batch.is_valid, streams.discount
        )
        next_observation = tree_take(batch.observation, (step_counts, np.arange(len(step_counts))))
        next_action, entropy_bonus = self._get_target_action(state, next_observation, target_key)
        next_inputs = state.policy_model.preprocessor(next_observation)
        next_q_values = [critic(next_inputs, next_action) for critic in state.target_params[1]]
        bootstrap_value = jnp.stack(next_q_values).min(0)
        bootstrap_value += entropy_bonus[:, None] * (np.arange(bootstrap_value.shape[1]) == 0)
        target = reward / streams.scale + bootstrap_discount * bootstrap_value
        target = target.clip(streams.min_value, streams.max_value)
        observation, action = tree_take((batch.observation, batch.action.continuous), 0)

        def compute_loss(critics: list[Critic]) -> tuple[Array, Array]:
            inputs = state.policy_model.preprocessor(observation)
            error = jnp.stack([critic(inputs, action) - target for critic in critics])
            error *= batch.is_valid[0, :, None]
            total_loss = (optax.huber_loss(error).sum((0, 2)) * batch.importance_weight).mean()
            return total_loss, jnp.abs(error[0]) @ streams.weight

        critics, optimizer_state, errors = self._optimizer.apply_gradient_step(
            compute_loss, state.critics, state.optimizer_states[1]
        )
        state = state._replace(
            critics=critics,
            optimizer_states=(state.optimizer_states[0], optimizer_state),
            update_count=state.update_count + 1,
        )
        state = jax.lax.cond(
            state.update_count % self.policy_delay == 0,
            lambda: self._update_actor(state, observation, action, streams, actor_key),
            lambda: state,
        )
        params = (state.policy_model.network, critics)
        target_params: Any = optax.incremental_update(params, state.target_params, self.tau)
        return state._replace(target_params=target_params), errors

    def _update_actor(
        self,
        state: QActorCriticState,
        observation: Observation,
        replayed_action: Array,
        streams: RewardStreamParams,
        key: Array,
    ) -> QActorCriticState:
        def compute_q_value(action: Array) -> Array:
            inputs = state.policy_model.preprocessor(observation)
            return state.critics[0](inputs, action) @ streams.weight

        def compute_loss(network: PolicyNetwork) -> tuple[Array, Array]:
            policy_model = state.policy_model.with_network(network)
            _, distribution = policy_model.apply_feedforward(observation)
            action, log_density = self._get_policy_action(distribution, key)
            q_value = compute_q_value(action)
            penalty = self._get_temperature(state) * log_density
            penalty += self.saturation_penalty * (distribution.mean**2).sum(-1)
            if self.imitation:
                replayed_advantage = jax.nn.relu(compute_q_value(replayed_action) - q_value)
                imitation_weight = self.imitation * jax.lax.stop_gradient(replayed_advantage)
                penalty += imitation_weight * ((action - replayed_action) ** 2).mean(-1)
            return (penalty - q_value).mean(), log_density.mean()

        network, optimizer_state, log_density = self._optimizer.apply_gradient_step(
            compute_loss, state.policy_model.network, state.optimizer_states[0]
        )
        action_size = state.policy_model.spec.continuous_size
        log_temperature = self._update_temperature(state.log_temperature, log_density, action_size)
        return state._replace(
            policy_model=state.policy_model.with_network(network),
            log_temperature=log_temperature,
            optimizer_states=(optimizer_state, state.optimizer_states[1]),
        )

    def _get_temperature(self, state: QActorCriticState) -> Array:
        return jnp.zeros(())


class DeterministicActorCritic(QActorCritic):
    """Base of DDPG and TD3: a deterministic actor with exploration noise.

    Attributes:
        noise: Standard deviation of the Gaussian action noise, for actions in [-1, 1].
        epsilon: Probability of a uniformly random action.
        target_policy_noise: Standard deviation of the noise on the target action, which is clipped
            at 2.5 standard deviations.
    """

    noise: NonNegativeFloat = 0.2
    epsilon: Fraction = 0.3
    target_policy_noise: NonNegativeFloat = 0.0

    def _sample_behavior_action(self, distribution: ActionDistribution, key: Array) -> Array:
        shape = distribution.mean.shape
        noise_key, epsilon_key, uniform_key = jax.random.split(key, 3)
        action = jnp.tanh(distribution.mean)
        noisy_action = action + self.noise * jax.random.normal(noise_key, shape)
        is_random = jax.random.uniform(epsilon_key, (shape[0], 1)) < self.epsilon
        uniform_action = 2 * jax.random.uniform(uniform_key, shape) - 1
        return jnp.where(is_random, uniform_action, noisy_action.clip(-1, 1))

    def _get_target_action(
        self, state: QActorCriticState, observation: Observation, key: Array
    ) -> tuple[Array, Array]:
        target_model = state.policy_model.with_network(state.target_params[0])
        action = jnp.tanh(target_model.apply_feedforward(observation)[1].mean)
        if self.target_policy_noise:
            noise = jax.random.normal(key, action.shape).clip(-2.5, 2.5)
            action += self.target_policy_noise * noise
        return action.clip(-1, 1), jnp.zeros(len(action))


class DDPG(DeterministicActorCritic):
    """DDPG (Lillicrap et al., 2016), with the exploration of Andrychowicz et al. (2017)."""

    critic_count: PositiveInt = 1
    policy_delay: PositiveInt = 1


class TD3(DeterministicActorCritic):
    """Twin critics, target policy smoothing and delayed actor updates (Fujimoto et al., 2018)."""

    noise: NonNegativeFloat = 0.1
    epsilon: Fraction = 0.0
    target_policy_noise: NonNegativeFloat = 0.2


class SAC(QActorCritic):
    """Soft actor-critic with automatic temperature tuning (Haarnoja et al., 2018).

    Deviations from the paper, for speed: the actor maximizes only the first critic, and is updated
    once per `policy_delay` critic updates.

    Attributes:
        temperature: Initial entropy coefficient. Normalized values are at most about 1.
        temperature_learning_rate: Step size of the log temperature.
        entropy_deficit: The target entropy is -entropy_deficit per action dimension.
    """

    temperature: PositiveFloat = 0.002
    temperature_learning_rate: NonNegativeFloat = 0.003
    entropy_deficit: NonNegativeFloat = 1.0

    def _sample_behavior_action(self, distribution: ActionDistribution, key: Array) -> Array:
        return self._get_policy_action(distribution, key)[0]

    def _get_target_action(
        self, state: QActorCriticState, observation: Observation, key: Array
    ) -> tuple[Array, Array]:
        _, distribution = state.policy_model.apply_feedforward(observation)
        action, log_density = self._get_policy_action(distribution, key)
        return action, -self._get_temperature(state) * log_density

    def _get_policy_action(
        self, distribution: ActionDistribution, key: Array
    ) -> tuple[Array, Array]:
        sampled_action = distribution.sample(key)
        pre_tanh = sampled_action.continuous
        log_jacobian = compute_tanh_log_jacobian(pre_tanh)
        log_density = distribution.log_probability(sampled_action) - log_jacobian.sum(-1)
        return jnp.tanh(pre_tanh), log_density

    def _get_temperature(self, state: QActorCriticState) -> Array:
        return self.temperature * jnp.exp(state.log_temperature)

    def _update_temperature(
        self, log_temperature: Array, log_density: Array, action_size: int
    ) -> Array:
        entropy_error = log_density / action_size - self.entropy_deficit
        change = self.temperature_learning_rate * entropy_error.clip(-1, 1)
        return (log_temperature + change).clip(-10, 10)


def compute_tanh_log_jacobian(pre_tanh: Array) -> Array:
    """Return log(1 - tanh(pre_tanh)^2), in a form that does not overflow."""
    return 2 * (math.log(2) - pre_tanh - jax.nn.softplus(-2 * pre_tanh))
