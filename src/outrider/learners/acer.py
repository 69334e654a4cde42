"""Actor-critic with experience replay (ACER)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from outrider.core.interfaces import InitContext
from outrider.core.learner_interfaces import OffPolicyLearner, ReplayBatch, RewardStreamParams
from outrider.core.pytrees import merge_leading_axes
from outrider.core.returns import compute_retrace_targets
from outrider.core.types import Action, Observation, TimeStep
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.learners.base import NetworkLearner, get_discrete_action_count
from outrider.networks.distributions import select_by_index
from outrider.networks.layers import Linear
from outrider.networks.optimizer import FlatOptimizer, make_rmsprop
from outrider.networks.policy_model import NetworkPolicyModel, PolicyNetwork

_EPSILON = 1e-6


class ACERState(NamedTuple):
    policy_model: NetworkPolicyModel
    critic: Linear  # Q-values per stream and action, from the policy's embedding
    average_network: PolicyNetwork
    optimizer_state: Any


class ACER(NetworkLearner, OffPolicyLearner):
    """ACER for discrete actions (Wang et al., 2017).

    Combines Retrace targets, truncated importance weights with bias correction, and a trust region
    around an average of past policies.

    Attributes:
        learning_rate: Learning rate of RMSprop.
        decay_updates: Updates over which the learning rate decays linearly to 0. None keeps it
            constant.
        batch_size: Sequences per update.
        window: Steps per sequence.
        entropy_weight: Coefficient of the entropy bonus.
        value_weight: Coefficient of the critic's loss.
        importance_weight_clip: The truncation threshold c of the importance weights.
        trust_region_delta: Bound on the linearized KL divergence from the average policy.
        tau: Polyak averaging rate of the average policy.
    """

    learning_rate: PositiveFloat = 7e-4
    decay_updates: PositiveInt | None = None
    batch_size: PositiveInt = 4
    window: PositiveInt = 20
    entropy_weight: NonNegativeFloat = 0.01
    value_weight: NonNegativeFloat = 0.5
    importance_weight_clip: PositiveFloat = 10.0
    trust_region_delta: PositiveFloat = 1.0
    tau: Fraction = 0.01

    @property
    def _optimizer(self) -> FlatOptimizer:
        if self.decay_updates is None:
            return make_rmsprop(self.learning_rate)
        return make_rmsprop(optax.linear_schedule(self.learning_rate, 0.0, self.decay_updates))

    @property
    def trained_steps_per_sequence(self) -> int:
        return self.window

    def init(self, context: InitContext, stream_count: int) -> ACERState:
        action_count = get_discrete_action_count(context.spec, "ACER")
        policy_model = self._build_policy_model(context)
        critic = Linear(self.width, stream_count * action_count, context.rng, gain=0.0)
        optimizer_state = self._optimizer.init((policy_model.network, critic))
        return ACERState(policy_model, critic, policy_model.network, optimizer_state)

    def act(
        self,
        state: ACERState,
        carry: Any,
        timestep: TimeStep,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[Any, Action, Array]:
        _, distribution = state.policy_model.apply_feedforward(timestep.observation)
        return carry, distribution.sample(key), jnp.exp(distribution.log_probabilities[..., 0, :])

    def compute_state_value(self, state: ACERState, observation: Observation) -> Array:
        policy, q_values = _compute_policy_and_q_values(
            state.policy_model, state.critic, observation
        )
        return (policy * q_values[:, 0]).sum(-1)

    def update(
        self, state: ACERState, batch: ReplayBatch, streams: RewardStreamParams, key: Array
    ) -> tuple[ACERState, Array]:
        def evaluate_windows(network: PolicyNetwork, critic: Linear) -> tuple[Array, Array]:
            flat_outputs = _compute_policy_and_q_values(
                state.policy_model.with_network(network),
                critic,
                merge_leading_axes(batch.observation),
            )
            return jax.tree.map(
                lambda x: x.reshape(self.window + 1, -1, *x.shape[1:]), flat_outputs
            )

        average_policy = evaluate_windows(state.average_network, state.critic)[0][:-1]
        action = batch.action.discrete

        def compute_loss(params: tuple[PolicyNetwork, Linear]) -> tuple[Array, Array]:
            online_policy, online_q_values = evaluate_windows(*params)
            policy, q_values = jax.lax.stop_gradient((online_policy, online_q_values))
            state_values = (policy[:, :, None] * q_values).sum(-1)
            policy, q_values = policy[:-1], q_values[:-1]
            ratio = policy / (batch.behavior.probabilities + _EPSILON)
            target = compute_retrace_targets(
                batch.reward / streams.scale,
                select_by_index(q_values, action),
                state_values[1:],
                select_by_index(ratio, action[..., 0])[..., None],
                batch.terminated[..., None],
                batch.is_valid[..., None],
                streams.discount,
            ).clip(streams.min_value, streams.max_value)
            direction = compute_bias_corrected_gradient(
                policy,
                ratio,
                action[..., 0],
                ((target - state_values[:-1]) * streams.weight).sum(-1),
                ((q_values - state_values[:-1, ..., None]) * streams.weight[:, None]).sum(-2),
                self.importance_weight_clip,
            )
            direction -= self.entropy_weight * jnp.log(policy + _EPSILON)
            direction = project_to_trust_region(
                direction, -average_policy / (policy + _EPSILON), self.trust_region_delta
            )
            surrogate_objective = (direction * online_policy[:-1]).sum(-1)
            value_error = select_by_index(online_q_values[:-1], action) - target
            value_loss = 0.5 * (value_error**2).sum(-1)
            losses = self.value_weight * value_loss - surrogate_objective
            total_loss = (losses * batch.is_valid * batch.importance_weight).mean()
            return total_loss, jnp.sqrt(2 * (value_loss * batch.is_valid).mean(0))

        params = (state.policy_model.network, state.critic)
        (network, critic), optimizer_state, errors = self._optimizer.apply_gradient_step(
            compute_loss, params, state.optimizer_state
        )
        average_network: Any = optax.incremental_update(network, state.average_network, self.tau)
        policy_model = state.policy_model.with_network(network)
        return ACERState(policy_model, critic, average_network, optimizer_state), errors


def compute_bias_corrected_gradient(
    policy: Array,
    ratio: Array,
    action: Array,
    advantage: Array,
    advantages: Array,
    importance_weight_clip: float,
) -> Array:
    """Return the policy gradient with respect to the probabilities `policy` [..., actions].

    With c = `importance_weight_clip`, the taken action's `advantage` is weighted by min(ratio, c).
    The critic's `advantages` of all actions, weighted by max(0, 1 - c / ratio), correct the bias.
    """
    is_taken = jax.nn.one_hot(action, policy.shape[-1])
    truncated_weight = is_taken * jnp.minimum(ratio, importance_weight_clip)
    correction_weight = jax.nn.relu(1 - importance_weight_clip / (ratio + _EPSILON))
    return (
        truncated_weight * advantage[..., None] / (policy + _EPSILON)
        + correction_weight * advantages
    )


def project_to_trust_region(direction: Array, kl_gradient: Array, delta: float) -> Array:
    """Project `direction` onto the half-space where dot(kl_gradient, direction) <= `delta`."""
    excess = jax.nn.relu((kl_gradient * direction).sum(-1, keepdims=True) - delta)
    return direction - excess * kl_gradient / ((kl_gradient**2).sum(-1, keepdims=True) + _EPSILON)


def _compute_policy_and_q_values(
    policy_model: NetworkPolicyModel, critic: Linear, observation: Observation
) -> tuple[Array, Array]:
    """Return probabilities [batch, actions] and Q-values [batch, streams, actions]."""
    embedding, distribution = policy_model.apply_feedforward(observation)
    q_values = critic(embedding).reshape(len(embedding), -1, policy_model.spec.action_count)
    return jnp.exp(distribution.log_probabilities[..., 0, :]), q_values
