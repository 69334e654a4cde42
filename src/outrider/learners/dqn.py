"""Deep Q-learning (DQN), with optional weight noise, exploration strategies and C51."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from outrider.core.interfaces import InitContext, PolicyModel
from outrider.core.learner_interfaces import ReplayBatch, RewardStreamParams
from outrider.core.pytrees import tree_take
from outrider.core.returns import compute_n_step_return
from outrider.core.types import Action, Observation, Rollout, TimeStep
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.learners.base import QLearner, get_discrete_action_count
from outrider.learners.c51 import Atoms
from outrider.learners.exploration_strategies import ExplorationStrategy
from outrider.learners.weight_noise import Layer, WeightNoise
from outrider.networks.distributional_policy import DistributionalPolicyModel
from outrider.networks.distributions import (
    compute_uniform_probabilities,
    mask_scores,
    select_by_index,
)
from outrider.networks.layers import Linear, combine_dueling_outputs
from outrider.networks.policy_model import NetworkPolicyModel, PolicyNetwork


class DuelingHeads(NamedTuple):
    """The output layers other than the policy head, which holds the task's advantages.

    With `atoms`, the policy head serves only their auxiliary loss.
    """

    value: Linear
    advantage: Linear  # of the non-task heads; with `atoms`, of all heads
    noise_params: list[Any]


DQNParams = tuple[PolicyNetwork, DuelingHeads]


class DQNState(NamedTuple):
    policy_model: NetworkPolicyModel
    heads: DuelingHeads
    target_params: DQNParams
    optimizer_state: Any
    explorer_state: Any

    @property
    def online_params(self) -> DQNParams:
        return self.policy_model.network, self.heads


class QOutputs(NamedTuple):
    q_values: Array  # [batch, heads, actions]
    logits: Array  # [batch, heads, actions, atoms]
    advantages: Array  # [batch, actions]: output of the policy head


class DQN(QLearner):
    """Double, dueling, n-step DQN (Mnih et al., 2015; van Hasselt et al., 2016; Wang et al., 2016).

    The task stream is evaluated under its own greedy policy, which is the returned policy, so
    exploration does not bias it. The exploration mechanisms compose: `noise` perturbs the weights,
    `explorer` maps Q-values to action scores, and `temperature` and `epsilon` randomize the
    selection.

    Attributes:
        batch_size: Samples per update.
        window: The n of the n-step return.
        epsilon: Probability of a random action in the first environment.
        temperature: Softmax temperature over the action scores in the first environment. 0
            selects the highest score.
        min_exploration_scale: Factor on `epsilon` and `temperature` in the last environment. It is
            1 in the first, and the others are spaced geometrically.
        policy_temperature: Softmax temperature of the returned policy, when it samples.
        use_double_q: Whether the online network selects the bootstrap action.
        use_dueling: Whether Q-values are the sum of a state value and centered advantages.
        explorer: The exploration strategy, such as `Bootstrap` or `OPIQ`.
        noise: Weight noise, such as `NoisyNets`, or None.
        atoms: C51 return distributions, or None.
    """

    width: PositiveInt = 128
    batch_size: PositiveInt = 128
    window: PositiveInt = 3
    epsilon: Fraction = 0.3
    temperature: NonNegativeFloat = 0.0
    min_exploration_scale: PositiveFloat = 0.01
    policy_temperature: PositiveFloat = 0.002
    use_double_q: bool = True
    use_dueling: bool = True
    explorer: ExplorationStrategy = ExplorationStrategy()
    noise: WeightNoise | None = None
    atoms: Atoms | None = None

    @property
    def has_directed_exploration(self) -> bool:
        return self.explorer.has_directed_exploration

    @property
    def _atom_count(self) -> int:
        return self.atoms.count if self.atoms else 1

    def with_her_defaults(self, has_long_horizon: bool, action_repeat: int) -> Self:
        self.explorer.check_supports_her()
        # With a short horizon, n-step returns are biased by the random actions. The high epsilon is
        # needed because a greedy policy that cycles reaches no goals to learn from.
        return replace(self, window=3 if has_long_horizon else 1, epsilon=1.0, weight_decay=0.3)

    def init(self, context: InitContext, stream_count: int) -> DQNState:
        action_count = get_discrete_action_count(context.spec, "DQN")
        policy_model = self._build_policy_model(context, temperature=self.policy_temperature)
        output_size = (stream_count + self.explorer.head_count) * self._atom_count
        # Without `atoms`, the policy head outputs the task's advantages.
        advantage_size = (output_size - (not self.atoms)) * action_count
        heads = DuelingHeads(
            Linear(self.width, output_size, context.rng, gain=0.0),
            Linear(self.width, advantage_size, context.rng, gain=0.01),
            [],
        )
        if self.noise:
            noisy_layers = self._get_noisy_layers((policy_model.network, heads))
            heads = heads._replace(noise_params=self.noise.init(noisy_layers))
        params = (policy_model.network, heads)
        explorer_state = self.explorer.init(context, stream_count)
        return DQNState(policy_model, heads, params, self._optimizer.init(params), explorer_state)

    def init_carry(self, context: InitContext) -> tuple[Any, ...]:
        carry = (
            self.explorer.init_carry(context),
            self.noise.init_carry(context) if self.noise else (),
        )
        return carry if jax.tree.leaves(carry) else ()

    def act(
        self,
        state: DQNState,
        carry: Any,
        timestep: TimeStep,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[Any, Action, Array]:
        observation, num_envs = timestep.observation, len(timestep.first)
        explorer_carry, noise_carry = carry or ((), ())
        layers = self._get_noisy_layers(state.online_params)

        def score_actions(layers: list[Layer]) -> tuple[Any, Array]:
            params = eqx.tree_at(self._get_noisy_layers, state.online_params, layers)
            q_values = self._compute_q_outputs(state, params, observation).q_values
            next_explorer_carry, scores = self.explorer.score_actions(
                state.explorer_state,
                explorer_carry,
                timestep,
                q_values,
                streams,
                jax.random.fold_in(key, 1),
            )
            return next_explorer_carry, mask_scores(scores, observation)

        if self.noise:
            noise_carry, layers = self.noise.perturb_for_acting(
                layers,
                state.heads.noise_params,
                noise_carry,
                timestep.first,
                lambda layers: score_actions(layers)[1].argmax(-1),
                jax.random.fold_in(key, 2),
            )
        next_explorer_carry, scores = score_actions(layers)
        # Fixed per-environment rates (Horgan et al., 2018) need no schedule, and so no budget.
        env_fraction = np.arange(num_envs) / max(num_envs - 1, 1)
        exploration_scale = self.min_exploration_scale ** env_fraction[:, None]
        if self.temperature:
            probabilities = jax.nn.softmax(scores / (self.temperature * exploration_scale))
        else:
            probabilities = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1])
        uniform_probabilities = compute_uniform_probabilities(
            state.policy_model.spec, observation, num_envs
        )
        probabilities += self.epsilon * exploration_scale * (uniform_probabilities - probabilities)
        action_index = jax.random.categorical(key, jnp.log(probabilities))
        action = Action(action_index[:, None], jnp.zeros((num_envs, 0)))
        return carry and (next_explorer_carry, noise_carry), action, probabilities

    def compute_state_value(self, state: DQNState, observation: Observation) -> Array:
        q_values = self._compute_q_outputs(state, state.online_params, observation).q_values
        return mask_scores(q_values[:, 0], observation).max(-1)

    def observe_transitions(
        self, state: DQNState, rollout: Rollout, reward: Array, streams: RewardStreamParams
    ) -> DQNState:
        explorer_state = self.explorer.observe_transitions(
            state.explorer_state, rollout, reward, streams
        )
        return state._replace(explorer_state=explorer_state)

    def update(
        self, state: DQNState, batch: ReplayBatch, streams: RewardStreamParams, key: Array
    ) -> tuple[DQNState, Array]:
        keys, stream_count = jax.random.split(key, 3), len(streams.weight)
        reward, bootstrap_discount, bootstrap_logits = self._compute_targets(
            state, batch, streams, keys[1:]
        )
        observation, action = tree_take((batch.observation, batch.action.discrete), 0)
        is_valid = batch.is_valid[0, :, None]

        def compute_loss(params: DQNParams) -> tuple[Array, Array]:
            noisy_params = self._add_weight_noise(params, keys[0])
            outputs = self._compute_q_outputs(state, noisy_params, observation)
            if self.atoms:
                target = self.atoms.project_distribution(
                    bootstrap_logits, reward, bootstrap_discount
                )
                action_logits = _select_action_logits(outputs.logits, action)
                errors = optax.kl_divergence(jax.nn.log_softmax(action_logits), target) * is_valid
                auxiliary_loss = self.atoms.compute_auxiliary_loss(
                    outputs.advantages, outputs.q_values[:, 0], observation
                )
                losses = errors.sum(-1) + auxiliary_loss
            else:
                target = reward + bootstrap_discount * bootstrap_logits[..., 0]
                target = target.at[:, :stream_count].set(
                    target[:, :stream_count].clip(streams.min_value, streams.max_value)
                )
                errors = (select_by_index(outputs.q_values, action) - target) * is_valid
                losses = optax.huber_loss(errors).sum(-1)
            return (losses * batch.importance_weight).mean(), jnp.abs(errors).mean(-1)

        params, optimizer_state, errors = self._optimizer.apply_gradient_step(
            compute_loss, state.online_params, state.optimizer_state
        )
        target_params: Any = optax.incremental_update(params, state.target_params, self.tau)
        network, heads = params
        policy_model = state.policy_model.with_network(network)
        state = DQNState(policy_model, heads, target_params, optimizer_state, state.explorer_state)
        return state, errors

    def get_policy_model(self, state: DQNState) -> PolicyModel:
        model = state.policy_model
        if not self.atoms:
            return model
        return DistributionalPolicyModel(
            model.spec,
            model.preprocessor,
            model.network.torso,
            state.heads.value if self.use_dueling else None,
            state.heads.advantage,
            self.atoms.get_support(1)[0],
            model.config,
        )

    def _compute_targets(
        self, state: DQNState, batch: ReplayBatch, streams: RewardStreamParams, keys: Array
    ) -> tuple[Array, Array, Array]:
        """Return (reward, bootstrap_discount, bootstrap_logits [batch, heads, atoms]).

        Without `atoms`, the last axis holds one Q-value, and each head's target is
        reward + bootstrap_discount * Q-value.
        """
        stream_count, explorer = len(streams.weight), self.explorer
        stream_index = np.pad(np.arange(stream_count), (0, explorer.head_count))  # of each head
        head_rewards = explorer.compute_head_rewards(state.explorer_state, batch)
        head_rewards = jnp.pad(head_rewards, ((0, 0), (0, 0), (stream_count, 0)))
        reward = batch.reward[..., stream_index] + head_rewards * streams.scale[0]
        reward, bootstrap_discount, step_counts = compute_n_step_return(
            reward, batch.terminated, batch.is_valid, streams.discount[stream_index]
        )
        next_observation = tree_take(batch.observation, (step_counts, np.arange(len(step_counts))))
        target_outputs = selector_outputs = self._compute_q_outputs(
            state, self._add_weight_noise(state.target_params, keys[0]), next_observation
        )
        if self.use_double_q:
            selector_outputs = self._compute_q_outputs(
                state, self._add_weight_noise(state.online_params, keys[1]), next_observation
            )
        value_offsets = jnp.zeros_like(selector_outputs.q_values)
        value_offsets = value_offsets.at[:, stream_count:].set(
            explorer.compute_value_offsets(state.explorer_state, next_observation)
        )
        stream_weights = explorer.get_target_policy_weights(streams)[..., None]
        mixed_q_values = (stream_weights * selector_outputs.q_values[:, None, :stream_count]).sum(2)
        scores = selector_outputs.q_values.at[:, :stream_count].set(mixed_q_values) + value_offsets
        greedy_action = mask_scores(scores.swapaxes(0, 1), next_observation).argmax(-1).T
        bootstrap_offset = bootstrap_discount * select_by_index(value_offsets, greedy_action)
        reward = reward / streams.scale[stream_index] + bootstrap_offset
        bootstrap_logits = _select_action_logits(target_outputs.logits, greedy_action)
        return reward, bootstrap_discount, bootstrap_logits

    def _compute_q_outputs(
        self, state: DQNState, params: DQNParams, observation: Observation
    ) -> QOutputs:
        network, heads = params
        embedding = network.torso(state.policy_model.preprocessor(observation))
        policy_advantages, flat_advantages = network.head(embedding), heads.advantage(embedding)
        if not self.atoms:
            flat_advantages = jnp.concatenate([policy_advantages, flat_advantages], -1)
        action_count = policy_advantages.shape[1]
        logits = flat_advantages.reshape(len(embedding), -1, action_count, self._atom_count)
        if self.use_dueling:
            logits = combine_dueling_outputs(heads.value(embedding), logits)
        q_values = self.atoms.compute_mean(logits) if self.atoms else logits[..., 0]
        return QOutputs(q_values, logits, policy_advantages)

    def _get_noisy_layers(self, params: DQNParams) -> list[Any]:
        """Return the layers after the first dense layer, which encodes the observation."""
        network, heads = params
        policy_head = [] if self.atoms else [network.head]
        return [*network.torso.layers[1:], *policy_head, heads.value, heads.advantage]

    def _add_weight_noise(self, params: DQNParams, key: Array) -> DQNParams:
        if not self.noise:
            return params
        layers = self.noise.perturb_for_update(
            self._get_noisy_layers(params), params[1].noise_params, key
        )
        return eqx.tree_at(self._get_noisy_layers, params, layers)


def _select_action_logits(logits: Array, action: Array) -> Array:
    return select_by_index(logits.swapaxes(2, 3), action[..., None])
