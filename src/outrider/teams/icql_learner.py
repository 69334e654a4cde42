"""ICQL: independent centrally-assisted Q-learning (Boehmer, Rashid and Whiteson, 2019)."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from outrider.bonuses.networks import MLP
from outrider.core.interfaces import InitContext
from outrider.core.learner_interfaces import OffPolicyLearner, ReplayBatch, RewardStreamParams
from outrider.core.pytrees import merge_leading_axes, tree_take, tree_where
from outrider.core.returns import compute_reverse_discounted_sums
from outrider.core.types import Action, ArrayLike, Observation, Rollout, TimeStep
from outrider.core.validation import (
    Discount,
    Fraction,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)
from outrider.networks.distributions import select_by_index
from outrider.networks.layers import Torso
from outrider.networks.optimizer import FlatOptimizer, make_adam
from outrider.networks.policy_model import PolicyNetwork
from outrider.networks.preprocessing import ObservationPreprocessor
from outrider.teams.agent_networks import AgentQNetworks, apply_action_mask
from outrider.teams.pettingzoo_adapter import GLOBAL_STATE_KEY, JOINT_MASK_KEY


class CentralCritic(NamedTuple):
    torso: Torso
    head: MLP

    def embed_state(self, preprocessor: ObservationPreprocessor, observation: Observation) -> Array:
        shape = observation[JOINT_MASK_KEY].shape[:2]
        return self.torso(preprocessor(merge_leading_axes(observation))).reshape(*shape, -1)

    def compute_q_values(self, state_embedding: Array, actions: Array) -> Array:
        """Return Q-values [..., agents, actions], with the other agents' `actions` held fixed."""
        agent_count, identity = actions.shape[-1], np.eye(actions.shape[-1], dtype=np.float32)
        one_hot_actions = jax.nn.one_hot(actions, len(self.head.head.bias))[..., None, :, :]
        other_actions = (one_hot_actions * (1 - identity)[..., None]).reshape(*actions.shape, -1)
        agent_ids = jnp.broadcast_to(identity, (*actions.shape, agent_count))
        return self.head(
            state_embedding[..., None, :].repeat(agent_count, -2), other_actions, agent_ids
        )


ICQLParams = tuple[list[PolicyNetwork], CentralCritic]


class ICQLState(NamedTuple):
    agent_networks: AgentQNetworks
    critic_preprocessor: ObservationPreprocessor
    critic: CentralCritic
    target_params: ICQLParams
    optimizer_state: Any
    covariance: ArrayLike  # [width, width]: decayed sum of h h^T over the agents' embeddings
    inverse_covariance: ArrayLike
    step_count: ArrayLike


class ICQLCarry(NamedTuple):
    previous_hidden: ArrayLike  # [num_envs, agents, hidden_size]: input of the latest step
    hidden: ArrayLike
    is_critic_episode: ArrayLike  # [num_envs]: whether the critic controls this episode


class ICQL(OffPolicyLearner):
    """Independent double Q-learners, with a central critic that explores for them.

    Each agent sees only its own observation and learns from the task reward. The critic sees the
    global state and also receives the bonus

        bonus_weight * max(0, max over agents of sqrt(h^T C^-1 h) - bonus_offset),

    where h is an agent's L2-normalized embedding and C is a decayed sum of h h^T. In the episodes
    that the critic controls, it starts from the agents' greedy actions and replaces each in turn
    with its best response.

    Attributes:
        central: Fraction of episodes that the critic controls. 0 is independent Q-learning.
        bonus_weight: Scale of the bonus, in units of the highest return so far.
        bonus_offset: Uncertainty below which the bonus is 0.
        covariance_decay: Decay of C per environment step.
        covariance_ridge: Added to the diagonal of C before it is inverted.
        members_curious: Whether the independent learners also receive the bonus.
        recurrent: Whether the agents' networks have a GRU.
        td_lambda: Lambda of the critic's TD(lambda) targets.
        epsilon: Final probability of a random action. The initial probability is 1.
        epsilon_steps: Environment steps in which the linear epsilon schedule would reach 0.
        width: Hidden layer size.
        learning_rate: Adam's learning rate.
        tau: Polyak averaging coefficient of the target networks.
        batch_size: Sequences per gradient step.
        window: Steps per replayed sequence.
    """

    central: Fraction = 0.5
    bonus_weight: NonNegativeFloat = 0.1
    bonus_offset: NonNegativeFloat = 0.01
    covariance_decay: Discount = 0.9998
    covariance_ridge: PositiveFloat = 0.01
    members_curious: bool = False
    recurrent: bool = True
    td_lambda: Fraction = 0.8
    epsilon: Fraction = 0.05
    epsilon_steps: PositiveInt = 20_000
    width: PositiveInt = 64
    learning_rate: PositiveFloat = 1e-3
    tau: Fraction = 0.02
    batch_size: PositiveInt = 16
    window: PositiveInt = 8

    @property
    def has_directed_exploration(self) -> bool:
        return True

    @property
    def _optimizer(self) -> FlatOptimizer:
        return make_adam(self.learning_rate)

    def init(self, context: InitContext, stream_count: int) -> ICQLState:
        spec, rng, width = context.spec, context.rng, self.width
        probe_observations = context.probe_rollout.outcome.observation
        agent_networks = AgentQNetworks(spec, probe_observations, rng, width, self.recurrent)
        agent_count, max_action_count = len(spec.discrete_sizes), max(spec.discrete_sizes)
        fields = [field for field in spec.observations if field.path[0] == GLOBAL_STATE_KEY]
        preprocessor = ObservationPreprocessor.build(
            fields or spec.observations, context.probe_observations
        )
        head = MLP(width + agent_count * (max_action_count + 1), width, max_action_count, rng)
        head = eqx.tree_at(lambda x: x.head.weight, head, 0.01 * head.head.weight)
        critic = CentralCritic(Torso(preprocessor, (width,), rng), head)
        params = agent_networks.networks, critic
        return ICQLState(
            agent_networks,
            preprocessor,
            critic,
            target_params=params,
            optimizer_state=self._optimizer.init(params),
            covariance=np.zeros((width, width), np.float32),
            inverse_covariance=np.zeros((width, width), np.float32),
            step_count=np.float32(0),
        )

    def init_carry(self, context: InitContext) -> ICQLCarry:
        shape = context.num_envs, len(context.spec.discrete_sizes), self.width * self.recurrent
        return ICQLCarry(
            np.zeros(shape, np.float32),
            np.zeros(shape, np.float32),
            np.zeros(context.num_envs, bool),
        )

    def get_stored_carry(self, carry: ICQLCarry) -> ArrayLike:
        return carry.previous_hidden

    def act(
        self,
        state: ICQLState,
        carry: ICQLCarry,
        timestep: TimeStep,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[ICQLCarry, Action, Array]:
        observation, agent_networks = timestep.observation, state.agent_networks
        sequence = tree_take(observation, None)
        previous_hidden = tree_where(timestep.first, 0 * carry.hidden, carry.hidden)
        q_values, _, hidden = agent_networks.compute_q_values(
            agent_networks.networks, previous_hidden, sequence
        )
        actions = apply_action_mask(q_values[0], observation).argmax(-1)
        uniform_samples = jax.random.uniform(key, (*actions.shape, q_values.shape[-1] + 2))
        is_critic_episode = jnp.where(
            timestep.first, uniform_samples[:, 0, 0] < self.central, carry.is_critic_episode
        )
        if self.central:
            state_embedding = state.critic.embed_state(state.critic_preprocessor, sequence)[0]
            agent_count = actions.shape[1]

            def apply_best_response(agent_index: Array, actions: Array) -> Array:
                critic_q_values = state.critic.compute_q_values(state_embedding, actions)
                greedy_actions = apply_action_mask(critic_q_values, observation).argmax(-1)
                is_replaced = is_critic_episode[:, None] & (np.arange(agent_count) == agent_index)
                return jnp.where(is_replaced, greedy_actions, actions)

            actions = jax.lax.fori_loop(0, agent_count, apply_best_response, actions)
        epsilon = jnp.maximum(1 - state.step_count / self.epsilon_steps, self.epsilon)
        random_actions = apply_action_mask(uniform_samples[..., 2:], observation).argmax(-1)
        action = Action(
            jnp.where(uniform_samples[..., 1] < epsilon, random_actions, actions),
            uniform_samples[:, :0, 0],
        )
        return (
            ICQLCarry(previous_hidden, hidden, is_critic_episode),
            action,
            jnp.zeros((len(is_critic_episode), agent_networks.spec.action_count)),
        )

    def update_normalizers(self, state: ICQLState, observation: Observation) -> ICQLState:
        agent_networks = state.agent_networks.update_normalizers(observation)
        preprocessor = state.critic_preprocessor.update(observation)
        return state._replace(agent_networks=agent_networks, critic_preprocessor=preprocessor)

    def observe_transitions(
        self, state: ICQLState, rollout: Rollout, reward: Array, streams: RewardStreamParams
    ) -> ICQLState:
        observation, hidden = merge_leading_axes(
            (rollout.percept.observation, rollout.extras.carry)
        )
        _, embedding, _ = state.agent_networks.compute_q_values(
            state.agent_networks.networks, hidden, tree_take(observation, None)
        )
        unit_embeddings = _l2_normalize(embedding).reshape(-1, self.width)
        step_count = reward[..., 0].size
        covariance = (
            self.covariance_decay**step_count * state.covariance
            + unit_embeddings.T @ unit_embeddings
        )
        inverse_covariance = jnp.linalg.inv(covariance + self.covariance_ridge * np.eye(self.width))
        return state._replace(
            covariance=covariance,
            inverse_covariance=inverse_covariance,
            step_count=state.step_count + step_count,
        )

    def compute_bonus(self, inverse_covariance: Array, embedding: Array) -> Array:
        """Return the bonus [...] for the agents' `embedding` [..., agents, width]."""
        unit_embedding = _l2_normalize(embedding)
        uncertainty = ((unit_embedding @ inverse_covariance) * unit_embedding).sum(-1).max(-1)
        return self.bonus_weight * jax.nn.relu(jnp.sqrt(uncertainty.clip(0, 1)) - self.bonus_offset)

    def update(
        self, state: ICQLState, batch: ReplayBatch, streams: RewardStreamParams, key: Array
    ) -> tuple[ICQLState, Array]:
        observations = batch.observation
        actions = batch.action.discrete
        hidden = batch.behavior.carry[0]
        is_valid = jnp.cumprod(batch.is_valid, 0)[..., None]
        continuation_discount = (streams.discount[0] * ~batch.terminated)[..., None]
        task_reward = batch.reward[..., :1]
        target_q_values, _, _ = state.agent_networks.compute_q_values(
            state.target_params[0], hidden, observations
        )

        def compute_loss(params: ICQLParams) -> tuple[Array, Array]:
            q_values, embedding, _ = state.agent_networks.compute_q_values(
                params[0], hidden, observations
            )
            greedy_actions = apply_action_mask(q_values, observations).argmax(-1)[1:]
            scaled_reward = task_reward / streams.scale[0]
            bonus = self.compute_bonus(
                state.inverse_covariance, jax.lax.stop_gradient(embedding[1:])
            )[..., None]
            target = (
                scaled_reward
                + self.members_curious * bonus
                + continuation_discount * select_by_index(target_q_values[1:], greedy_actions)
            )
            errors = [select_by_index(q_values[:-1], actions) - target]
            if self.central:
                critic, target_critic = params[1], state.target_params[1]
                next_embedding = target_critic.embed_state(
                    state.critic_preprocessor, tree_take(observations, np.s_[1:])
                )
                next_q_values = target_critic.compute_q_values(next_embedding, greedy_actions)
                bootstrap_value = select_by_index(next_q_values, greedy_actions)
                target = compute_lambda_returns(
                    scaled_reward + bonus,
                    bootstrap_value,
                    continuation_discount,
                    is_valid,
                    self.td_lambda,
                )
                state_embedding = critic.embed_state(
                    state.critic_preprocessor, tree_take(observations, np.s_[:-1])
                )
                critic_q_values = critic.compute_q_values(state_embedding, actions)
                errors.append(select_by_index(critic_q_values, actions) - target)
            error = is_valid * jnp.concatenate(errors, -1)
            return optax.huber_loss(error).mean(), jnp.abs(error).mean((0, 2))

        params = state.agent_networks.networks, state.critic
        params, optimizer_state, errors = self._optimizer.apply_gradient_step(
            compute_loss, params, state.optimizer_state
        )
        target_params: Any = optax.incremental_update(params, state.target_params, self.tau)
        agent_networks = eqx.tree_at(
            lambda agent_networks: agent_networks.networks, state.agent_networks, params[0]
        )
        state = state._replace(agent_networks=agent_networks, critic=params[1])
        return state._replace(target_params=target_params, optimizer_state=optimizer_state), errors

    def get_policy_model(self, state: ICQLState) -> AgentQNetworks:
        return state.agent_networks


def compute_lambda_returns(
    reward: Array,
    bootstrap_value: Array,
    continuation_discount: Array,
    is_valid: Array,
    td_lambda: float,
) -> Array:
    """Compute TD(lambda) returns along the leading time axis.

    G[t] = reward[t] + continuation_discount[t] * ((1 - l) * bootstrap_value[t] + l * G[t + 1]),
    where l is `td_lambda` if step t + 1 is valid, and 0 otherwise.
    """
    trace_weight = (
        td_lambda * jnp.concatenate([is_valid[1:], 0 * is_valid[:1]]) + 0 * bootstrap_value
    )
    return compute_reverse_discounted_sums(
        reward + continuation_discount * (1 - trace_weight) * bootstrap_value,
        continuation_discount * trace_weight,
    )


def _l2_normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-12)
