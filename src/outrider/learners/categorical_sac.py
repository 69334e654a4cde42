"""Soft actor-critic with batch-normalized categorical critics, for every action space."""

import math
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
from outrider.core.pytrees import merge_leading_axes, optimization_barrier, tree_take, tree_where
from outrider.core.returns import compute_n_step_return
from outrider.core.types import Action, ArrayLike, Observation, TimeStep
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.learners.base import QLearner
from outrider.learners.c51 import Atoms
from outrider.learners.q_actor_critic import compute_tanh_log_jacobian
from outrider.networks.categorical_critic import (
    BatchStatistics,
    CategoricalCritics,
    compute_cross_entropy,
    compute_expected_values,
    compute_probabilities,
    encode_actions,
    project_onto_support,
)
from outrider.networks.distributions import (
    ActionDistribution,
    select_by_index,
)
from outrider.networks.optimizer import FlatOptimizer
from outrider.networks.policy_model import NetworkPolicyModel, PolicyNetwork

_MAX_LOG_TEMPERATURE = 10.0


class CategoricalSACState(NamedTuple):
    policy_model: NetworkPolicyModel
    critics: CategoricalCritics
    target_critics: CategoricalCritics | None
    statistics: list[BatchStatistics]  # of the latest batch
    log_temperatures: ArrayLike  # of the (continuous, discrete) variables
    optimizer_states: tuple[Any, Any]  # (actor, critics)
    update_count: ArrayLike
    average_network: PolicyNetwork  # a moving average of the actor's parameters


class HeldNoise(NamedTuple):
    """The noise that each environment reuses to sample its actions."""

    gumbel: ArrayLike  # [num_envs, variables, max_size]
    normal: ArrayLike  # [num_envs, continuous_size]
    remaining_steps: ArrayLike


class CategoricalSAC(QLearner):
    """SAC with batch-normalized critics that predict a categorical distribution of the return.

    A reconstruction, at a size for a CPU, from the descriptions of FlashSAC, XQC and CrossQ. The
    support is in units of the stream's scale, so no reward scale has to be set. The entropy is in
    the actor's loss only, which keeps the values within the support. Continuous variables are
    trained by the critics' gradient, and discrete ones by a score-function estimate.

    Attributes:
        learning_rate: Initial learning rate of the actor and the critics.
        tau: Polyak averaging rate of the target critics. At 1 there are no target critics.
        batch_size: Samples per update, at least 2.
        window: The n of the n-step return.
        learning_rate_decay_updates: After n updates of the critics, the learning rate is divided by
            sqrt(1 + n / learning_rate_decay_updates).
        momentum: Adam's decay rate of the first moment.
        critic_width: Units per hidden layer of a critic. `width` is the actor's.
        critic_count: Number of critics. The target uses the one with the lowest value.
        atom_count: Number of atoms of each distribution, at least 2.
        value_max: The task stream's support is [-value_max, value_max].
        bonus_value_max: The same bound for the bonus streams.
        policy_delay: Critic updates per actor update.
        temperature: Initial entropy coefficient. Normalized values are at most about 1.
        temperature_learning_rate: Step size of the log temperatures.
        entropy_deficit: The target entropy is -entropy_deficit per continuous variable.
        discrete_entropy_fraction: The target entropy of the discrete variables, as a fraction of
            the entropy of a uniform choice among the unmasked actions.
        discrete_sample_count: Discrete actions that the actor compares in each state, at least 2.
        max_noise_steps: Each draw of exploration noise is reused for k steps, with a probability
            proportional to 1 / k^2 for k up to this limit.
        policy_average_rate: The returned policy is a moving average of the actor, which moves by
            this fraction per critic update, and by more during the first updates. 1 disables it.
    """

    learning_rate: PositiveFloat = 2e-3
    tau: Fraction = 1.0
    batch_size: PositiveInt = 128
    window: PositiveInt = 1
    learning_rate_decay_updates: PositiveInt = 10_000
    momentum: Fraction = 0.5
    critic_width: PositiveInt = 96
    critic_count: PositiveInt = 1
    atom_count: PositiveInt = 31
    value_max: PositiveFloat = 1.5
    bonus_value_max: PositiveFloat = 10.0
    policy_delay: PositiveInt = 2
    temperature: PositiveFloat = 0.01
    temperature_learning_rate: NonNegativeFloat = 0.002
    entropy_deficit: NonNegativeFloat = 0.5
    discrete_entropy_fraction: Fraction = 0.3
    discrete_sample_count: PositiveInt = 4
    max_noise_steps: PositiveInt = 16
    policy_average_rate: Fraction = 0.0015

    def __check_init__(self) -> None:
        for name in ("batch_size", "atom_count", "discrete_sample_count"):
            if (value := getattr(self, name)) < 2:
                raise OutriderError(f"CategoricalSAC.{name} must be at least 2, got {value}.")
        if self.momentum == 1:
            raise OutriderError("CategoricalSAC.momentum must be below 1, got 1.")

    @property
    def has_continuous_actions(self) -> bool:
        return True

    def with_her_defaults(self, has_long_horizon: bool, action_repeat: int) -> Self:
        return replace(self, window=action_repeat, waves=has_long_horizon or action_repeat > 1)

    def init(self, context: InitContext, stream_count: int) -> CategoricalSACState:
        policy_model = self._build_policy_model(context, use_tanh_squashing=True)
        critics = CategoricalCritics.build(
            context.spec,
            policy_model.preprocessor,
            (self.critic_width,) * self.depth,
            (self.critic_count, stream_count, self.atom_count),
            context.rng,
        )
        optimizer = self._make_optimizer(1)
        return CategoricalSACState(
            policy_model,
            critics,
            critics if self.tau < 1 else None,
            critics.init_statistics(),
            np.zeros(2, np.float32),
            (optimizer.init(policy_model.network), optimizer.init(critics)),
            np.uint32(0),
            policy_model.network,
        )

    def get_policy_model(self, state: CategoricalSACState) -> NetworkPolicyModel:
        return state.policy_model.with_network(state.average_network)

    def init_carry(self, context: InitContext) -> HeldNoise | tuple[()]:
        if self.max_noise_steps == 1:
            return ()
        num_envs, sizes = context.num_envs, context.spec.discrete_sizes
        return HeldNoise(
            np.zeros((num_envs, len(sizes), max(sizes, default=1)), np.float32),
            np.zeros((num_envs, context.spec.continuous_size), np.float32),
            np.zeros(num_envs, np.int32),
        )

    def act(
        self,
        state: CategoricalSACState,
        carry: Any,
        timestep: TimeStep,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[Any, Action, Array]:
        _, distribution = state.policy_model.apply_feedforward(timestep.observation)
        noise_key, duration_key = jax.random.split(key)
        gumbel, normal = _sample_noise(distribution, noise_key)
        if self.max_noise_steps > 1:
            weights = np.cumsum(np.arange(1.0, self.max_noise_steps + 1) ** -2)
            uniform = jax.random.uniform(duration_key, (len(normal), 1))
            carry = tree_where(
                (carry.remaining_steps > 0) & ~timestep.first,
                carry._replace(remaining_steps=carry.remaining_steps - 1),
                HeldNoise(gumbel, normal, (uniform > weights[:-1] / weights[-1]).sum(-1)),
            )
            gumbel, normal, _ = carry
        probabilities = jnp.exp(distribution.log_probabilities).reshape(len(normal), -1)
        action = _squash_action(distribution.reparameterize(gumbel, normal))
        return carry, action, probabilities[:, : state.policy_model.spec.action_count]

    def compute_state_value(self, state: CategoricalSACState, observation: Observation) -> Array:
        _, distribution = state.policy_model.apply_feedforward(observation)
        mode = Action(distribution.log_probabilities.argmax(-1), jnp.tanh(distribution.mean))
        features = state.critics.encode_observations(state.policy_model.preprocessor(observation))
        return self._compute_q_values(state, features, mode)[0]

    def update(
        self,
        state: CategoricalSACState,
        batch: ReplayBatch,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[CategoricalSACState, Array]:
        target_key, actor_key = jax.random.split(key)
        model, target_critics = state.policy_model, state.target_critics
        reward, bootstrap_discount, step_counts = compute_n_step_return(
            batch.reward, batch.terminated, batch.is_valid, streams.discount
        )
        observation, action = tree_take((batch.observation, batch.action), 0)
        next_index = (step_counts, np.arange(len(step_counts))) if self.window > 1 else 1
        next_observation = tree_take(batch.observation, next_index)
        _, distribution = model.apply_feedforward(next_observation)
        next_action = distribution.reparameterize(*_sample_noise(distribution, target_key))
        inputs, actions = model.preprocessor(observation), encode_actions(model.spec, action)
        support = self._get_support(len(streams.discount))

        def compute_next_logits(statistics: list[BatchStatistics]) -> Array:
            # Both sides of the Bellman equation are normalized with statistics of the same
            # samples, so that the sampling error of the statistics cancels.
            critics = target_critics or state.critics
            if target_critics:
                _, statistics = critics.compute_hidden(critics.encode_observations(inputs), actions)
            hidden, _ = critics.compute_hidden(
                critics.encode_observations(model.preprocessor(next_observation)),
                encode_actions(model.spec, _squash_action(next_action)),
                statistics,
            )
            return critics.compute_logits(hidden)

        def compute_loss(critics: CategoricalCritics) -> tuple[Array, Any]:
            features = critics.encode_observations(inputs)
            hidden, statistics = critics.compute_hidden(features, actions)
            logits = critics.compute_logits(hidden)
            next_logits = compute_next_logits(jax.lax.stop_gradient(statistics))
            target, target_value = compute_target_distribution(
                next_logits, reward, bootstrap_discount, streams, support
            )
            losses = compute_cross_entropy(logits, target).sum((0, 1)) * batch.is_valid[0]
            error = jnp.abs(compute_expected_values(logits, support)[0] - target_value)
            priority = streams.weight @ error * batch.is_valid[0]
            return (losses * batch.importance_weight).mean(), (features, statistics, priority)

        critics, critic_optimizer_state, (features, statistics, priority) = self._make_optimizer(
            1
        ).apply_gradient_step(compute_loss, state.critics, state.optimizer_states[1])
        # The actor uses the critics from before their update, to which `statistics` belong.
        state = state._replace(statistics=statistics)
        network, actor_optimizer_state, log_temperatures = jax.lax.cond(
            state.update_count % self.policy_delay == 0,
            lambda: self._update_actor(state, observation, features, streams, actor_key),
            lambda: (model.network, state.optimizer_states[0], state.log_temperatures),
        )
        critics = critics.with_unit_weights()
        new_target_critics: Any = target_critics and optax.incremental_update(
            critics, target_critics, self.tau
        )
        # Early on, the average spans about a tenth of the updates so far.
        average_rate = jnp.maximum(self.policy_average_rate, 10 / (10 + state.update_count))
        average_network: Any = optax.incremental_update(
            network, state.average_network, average_rate
        )
        state = CategoricalSACState(
            model.with_network(network),
            critics,
            new_target_critics,
            statistics,
            log_temperatures,
            (actor_optimizer_state, critic_optimizer_state),
            state.update_count + 1,
            average_network,
        )
        return state, priority

    def _update_actor(
        self,
        state: CategoricalSACState,
        observation: Observation,
        features: Array,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[PolicyNetwork, Any, Array]:
        """Return (actor parameters, their optimizer state, log temperatures)."""
        spec, batch_size = state.policy_model.spec, features.shape[1]
        sample_count = self.discrete_sample_count if spec.discrete_sizes else 1
        temperatures = self.temperature * jnp.exp(state.log_temperatures)

        def compute_loss(network: PolicyNetwork) -> tuple[Array, Array]:
            _, distribution = state.policy_model.with_network(network).apply_feedforward(
                observation
            )
            # The samples of a state share one continuous action, so only discrete choices differ.
            discrete, pre_tanh = distribution.reparameterize(
                *_sample_noise(distribution, key, sample_count)
            )
            continuous = jnp.broadcast_to(jnp.tanh(pre_tanh), (sample_count, *pre_tanh.shape))
            q_values = self._compute_q_values(
                state,
                jnp.tile(features, sample_count),
                merge_leading_axes(Action(discrete, continuous)),
            )
            objective = (streams.weight @ q_values).reshape(sample_count, batch_size)
            if spec.discrete_sizes:  # REINFORCE, with the other samples' mean as the baseline
                advantage = (objective - objective.mean(0)) * sample_count / (sample_count - 1)
                log_probability = select_by_index(distribution.log_probabilities, discrete).sum(-1)
                objective += jax.lax.stop_gradient(advantage) * log_probability
            log_derivative = distribution.log_std + compute_tanh_log_jacobian(pre_tanh)
            entropies = jnp.stack(
                [
                    (log_derivative + 0.5 * math.log(math.tau * math.e)).sum(-1).mean(),
                    _compute_discrete_entropy(distribution),
                ]
            )
            return -objective.mean() - temperatures @ entropies, entropies

        network, optimizer_state, entropies = self._make_optimizer(
            self.policy_delay
        ).apply_gradient_step(compute_loss, state.policy_model.network, state.optimizer_states[0])
        zero_head = jnp.zeros((batch_size, ActionDistribution.get_head_size(spec)))
        max_entropy = _compute_discrete_entropy(
            ActionDistribution.from_head(spec, zero_head, observation)
        )
        entropy_scales = jnp.stack([spec.continuous_size, max_entropy])
        targets = entropy_scales * np.float32(
            [-self.entropy_deficit, self.discrete_entropy_fraction]
        )
        entropy_errors = (targets - entropies) / jnp.maximum(entropy_scales, 1e-6)
        change = self.temperature_learning_rate * entropy_errors.clip(-1, 1)
        log_temperatures = state.log_temperatures + change
        return (
            network,
            optimizer_state,
            log_temperatures.clip(-_MAX_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE),
        )

    def _compute_q_values(
        self, state: CategoricalSACState, features: Array, action: Action
    ) -> Array:
        """Return the lowest value among the critics, [streams, batch]."""
        actions = encode_actions(state.policy_model.spec, action)
        hidden, _ = state.critics.compute_hidden(features, actions, state.statistics)
        logits = state.critics.compute_logits(hidden)
        return compute_expected_values(logits, self._get_support(logits.shape[1])).min(0)

    def _get_support(self, stream_count: int) -> np.ndarray:
        """Return the atom values [streams, atoms, 1]."""
        atoms = Atoms(self.atom_count, self.value_max, self.bonus_value_max)
        return atoms.get_support(stream_count)[..., None]

    def _make_optimizer(self, update_interval: int) -> FlatOptimizer:
        """Return the optimizer of a network that is trained once per `update_interval` updates."""

        def compute_learning_rate(step_count: Any) -> Array:
            progress = step_count * (update_interval / self.learning_rate_decay_updates)
            return self.learning_rate * jax.lax.rsqrt(1 + progress)

        return FlatOptimizer(
            optax.adamw(compute_learning_rate, self.momentum, 0.99, weight_decay=self.weight_decay)
        )


def compute_target_distribution(
    next_logits: Array,
    reward: Array,
    bootstrap_discount: Array,
    streams: RewardStreamParams,
    support: np.ndarray,
) -> tuple[Array, Array]:
    """Return the distribution of reward / scale + bootstrap_discount * (the next state's return).

    The next return is that of the critic with the lowest mean. If the result's mean is outside the
    stream's bounds, the whole distribution is shifted, since clipping each atom would bias it.

    Args:
        next_logits: [critics, streams, atoms, batch].
        reward: The n-step reward, [batch, streams].
        bootstrap_discount: [batch, streams].
        streams: The scales and value bounds of the streams.
        support: The atom values, [streams, atoms, 1].

    Returns:
        (probabilities [streams, atoms, batch], their mean before projection [streams, batch]).
    """
    next_values = compute_expected_values(next_logits, support)
    logits, next_value = next_logits[0], next_values[0]
    for index in range(1, len(next_logits)):
        is_lower = next_values[index] < next_value
        logits = jnp.where(is_lower[:, None], next_logits[index], logits)
        next_value = jnp.minimum(next_value, next_values[index])
    target_value = reward / streams.scale + bootstrap_discount * next_value.T
    target_value = target_value.clip(streams.min_value, streams.max_value).T
    values = target_value[:, None] + bootstrap_discount.T[:, None] * (support - next_value[:, None])
    return project_onto_support(compute_probabilities(logits), values, support), target_value


def _sample_noise(
    distribution: ActionDistribution, key: Array, *gumbel_axes: int
) -> tuple[Array, Array]:
    """Return (Gumbel, normal) noise. The former has the extra leading axes `gumbel_axes`."""
    gumbel_key, normal_key = jax.random.split(key)
    gumbel = jax.random.gumbel(gumbel_key, (*gumbel_axes, *distribution.log_probabilities.shape))
    # Sampled flat, because XLA does not vectorize over a short last axis.
    normal = optimization_barrier(jax.random.normal(normal_key, (distribution.mean.size,)))
    return gumbel, normal.reshape(distribution.mean.shape)


def _squash_action(action: Action) -> Action:
    return action._replace(continuous=jnp.tanh(action.continuous))


def _compute_discrete_entropy(distribution: ActionDistribution) -> Array:
    """Return the batch's mean entropy of the discrete variables."""
    return distribution._replace(log_std=distribution.log_std[:, :0]).entropy().mean()
