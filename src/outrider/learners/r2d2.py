"""R2D2: recurrent Q-learning from replayed sequences, for a family of policies."""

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
from outrider.core.returns import compute_retrace_targets, signed_hyperbolic, signed_parabolic
from outrider.core.types import Action, ArrayLike, Observation, TimeStep
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.learners.base import QLearner, get_discrete_action_count
from outrider.learners.policy_family import PolicyFamily
from outrider.networks.distributions import compute_uniform_probabilities, select_by_index
from outrider.networks.layers import Linear
from outrider.networks.policy_model import NetworkPolicyModel, PolicyNetwork


class RecurrentQNetwork(NamedTuple):
    network: PolicyNetwork  # its head outputs the advantages of policy 0
    other_advantages: Linear  # of policies 1 and above
    state_values: Linear


class R2D2State(NamedTuple):
    policy_model: NetworkPolicyModel  # only its preprocessor is updated
    online_params: list[RecurrentQNetwork]  # 1 network, or (task, bonus) networks
    target_params: list[RecurrentQNetwork]
    optimizer_state: Any


class RecurrentInputs(NamedTuple):
    """The inputs of one step, other than the observation."""

    hidden: ArrayLike  # [..., networks, width]
    previous_action: ArrayLike  # -1 at the start of an episode
    policy_index: ArrayLike  # the acting policy of the family


class R2D2Carry(NamedTuple):
    last_inputs: RecurrentInputs  # used by the latest step
    next_inputs: RecurrentInputs

    def switch_policy(self, env_mask: Array, policy_index: Array) -> R2D2Carry:
        """Set the next step's `policy_index` in the environments where `env_mask` is True."""
        policy_index = jnp.where(env_mask, policy_index, self.next_inputs.policy_index)
        return self._replace(next_inputs=self.next_inputs._replace(policy_index=policy_index))


class R2D2(QLearner):
    """Recurrent dueling double Q-learning with stored hidden states (Kapturowski et al., 2019).

    Uses the transformed Retrace targets and the policy family of Never Give Up (Badia et al.,
    2020). The network receives the previous action, and learns the value of r + beta * bonus for
    each policy's beta. Policy 0 is the returned policy.

    Deviations from the papers: policies are output heads instead of an input, so that each is
    trained on the transitions of all. Rewards are not inputs, so the returned policy needs no
    bonus. The recurrent layer is a GRU, and the target network uses Polyak averaging.

    Attributes:
        family: The policies' bonus weights and discounts.
        use_split_networks: Whether the task and the bonuses have separate networks, as in Agent57.
        learning_rate: Learning rate of Adam.
        batch_size: Sequences per update.
        window: Steps per sequence.
        retrace_lambda: The lambda of Retrace.
        epsilon: Probability of a random action in the first environment.
        min_epsilon: The same in the last environment. The others are spaced geometrically.
        target_epsilon: Probability of a random action in the target policies.
        max_error_weight: Weight of a sequence's maximum error in its priority. The mean error has
            the remaining weight.
        policy_temperature: Softmax temperature of the returned policy, when it samples.
    """

    family: PolicyFamily = PolicyFamily()
    use_split_networks: bool = False
    learning_rate: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.1
    batch_size: PositiveInt = 16
    window: PositiveInt = 16
    retrace_lambda: Fraction = 0.95
    epsilon: Fraction = 0.4
    min_epsilon: Fraction = 0.01
    target_epsilon: Fraction = 0.01
    max_error_weight: Fraction = 0.9
    policy_temperature: PositiveFloat = 0.002

    @property
    def trained_steps_per_sequence(self) -> int:
        return self.window

    def with_her_defaults(self, has_long_horizon: bool, action_repeat: int) -> Self:
        raise OutriderError(
            "her cannot relabel the stored recurrent states of R2D2, so it can only be added to "
            "dqn, acer, ddpg, td3 or sac."
        )

    def init(self, context: InitContext, stream_count: int) -> R2D2State:
        action_count = get_discrete_action_count(context.spec, "R2D2")
        family_size = self.family.size
        policy_models = [
            self._build_policy_model(
                context,
                is_recurrent=True,
                temperature=self.policy_temperature,
                previous_action_size=action_count,
            )
            for _ in range(1 + self.use_split_networks)
        ]
        online_params = [
            RecurrentQNetwork(
                policy_model.network,
                Linear(self.width, (family_size - 1) * action_count, context.rng, gain=0.01),
                Linear(self.width, family_size, context.rng, gain=0.0),
            )
            for policy_model in policy_models
        ]
        optimizer_state = self._optimizer.init(online_params)
        return R2D2State(policy_models[0], online_params, online_params, optimizer_state)

    def init_carry(self, context: InitContext) -> R2D2Carry:
        env_indices = np.arange(context.num_envs, dtype=np.int32)
        hidden = np.zeros((context.num_envs, 1 + self.use_split_networks, self.width), np.float32)
        inputs = RecurrentInputs(hidden, 0 * env_indices, env_indices % self.family.size)
        return R2D2Carry(inputs, inputs)

    def get_stored_carry(self, carry: R2D2Carry) -> RecurrentInputs:
        return carry.last_inputs

    def act(
        self,
        state: R2D2State,
        carry: R2D2Carry,
        timestep: TimeStep,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[R2D2Carry, Action, Array]:
        hidden, previous_action, policy_index = carry.next_inputs
        previous_action = jnp.where(timestep.first, -1, previous_action)
        current_inputs = RecurrentInputs(hidden, previous_action, policy_index)
        sequence_inputs = tree_take((timestep, previous_action), None)
        sequence_outputs = self._compute_q_values(
            state.policy_model, state.online_params, hidden, *sequence_inputs
        )
        q_values, hidden = tree_take(sequence_outputs, 0)
        env_fraction = np.linspace(0, 1, len(policy_index))[:, None]
        epsilon = self.epsilon ** (1 - env_fraction) * self.min_epsilon**env_fraction
        policies = self._compute_policies(
            state.policy_model, q_values, timestep.observation, epsilon[..., None]
        )
        probabilities = select_by_index(policies.swapaxes(1, 2), policy_index[:, None])
        action_index = jax.random.categorical(key, jnp.log(probabilities))
        carry = R2D2Carry(current_inputs, RecurrentInputs(hidden, action_index, policy_index))
        action = Action(action_index[:, None], jnp.zeros((len(policy_index), 0)))
        return carry, action, probabilities

    def update(
        self, state: R2D2State, batch: ReplayBatch, streams: RewardStreamParams, key: Array
    ) -> tuple[R2D2State, Array]:
        stored_inputs: RecurrentInputs = batch.behavior.carry
        is_valid, action = batch.is_valid, batch.action.discrete
        is_first = jnp.concatenate([stored_inputs.previous_action[:1] < 0, ~is_valid])
        previous_action = jnp.concatenate([stored_inputs.previous_action[:1], action[..., 0]])
        timestep = TimeStep(batch.observation, None, is_first)
        inputs = stored_inputs.hidden[0], timestep, jnp.where(is_first, -1, previous_action)
        target_q_values = signed_parabolic(
            self._compute_q_values(state.policy_model, state.target_params, *inputs)[0]
        )
        reward = self._mix_rewards(batch.reward / streams.scale, streams.weight)
        discount = self.family.compute_discounts(streams.discount[0], streams.discount[-1])

        def compute_loss(online_params: list[RecurrentQNetwork]) -> tuple[Array, Array]:
            q_values = self._compute_q_values(state.policy_model, online_params, *inputs)[0]
            policy = self._compute_policies(
                state.policy_model,
                jax.lax.stop_gradient(q_values),
                batch.observation,
                self.target_epsilon,
            )
            behavior_probability = select_by_index(batch.behavior.probabilities, action[..., 0])
            ratio = select_by_index(policy[:-1], action) / (behavior_probability[..., None] + 1e-9)
            retrace_target = compute_retrace_targets(
                reward,
                select_by_index(target_q_values[:-1], action[..., None]),
                (policy[1:, :, None] * target_q_values[1:]).sum(-1),
                self.retrace_lambda * jnp.minimum(ratio, 1.0)[:, :, None],
                batch.terminated[..., None, None],
                is_valid[..., None, None],
                discount,
            )
            taken_q_values = select_by_index(q_values[:-1], action[..., None])
            error = (taken_q_values - signed_hyperbolic(retrace_target)) * is_valid[..., None, None]
            abs_error = jnp.abs(error).sum((2, 3))
            max_weight = self.max_error_weight
            priority = max_weight * abs_error.max(0) + (1 - max_weight) * abs_error.mean(0)
            return ((error**2).sum((2, 3)) * batch.importance_weight).mean(), priority

        online_params, optimizer_state, priority = self._optimizer.apply_gradient_step(
            compute_loss, state.online_params, state.optimizer_state
        )
        target_params: Any = optax.incremental_update(online_params, state.target_params, self.tau)
        state = R2D2State(state.policy_model, online_params, target_params, optimizer_state)
        return state, priority

    def get_policy_model(self, state: R2D2State) -> NetworkPolicyModel:
        return state.policy_model.with_network(state.online_params[0].network)

    def _compute_q_values(
        self,
        policy_model: NetworkPolicyModel,
        networks: list[RecurrentQNetwork],
        hidden: Array,
        timestep: TimeStep,
        previous_action: Array,
    ) -> tuple[Array, Array]:
        """Return transformed Q-values [time, batch, networks, policies, actions] and GRU states."""
        previous_one_hot = jax.nn.one_hot(previous_action, policy_model.spec.action_count)
        q_values, hidden_states = [], []
        for index, (network, other_advantages, state_values) in enumerate(networks):
            embedding, next_hidden = network.embed(
                policy_model.preprocessor, hidden[:, index], timestep, previous_one_hot
            )
            flat_advantages = jnp.concatenate(
                [network.head(embedding), other_advantages(embedding)], -1
            )
            advantages = flat_advantages.reshape(*previous_action.shape, self.family.size, -1)
            centered_advantages = advantages - advantages.mean(-1, keepdims=True)
            q_values.append(state_values(embedding)[..., None] + centered_advantages)
            hidden_states.append(next_hidden)
        return jnp.stack(q_values, 2), jnp.stack(hidden_states, 2)

    def _mix_rewards(self, reward: Array, weight: Array) -> Array:
        """Map `reward` [..., streams] to [..., networks, policies]."""
        task_reward, bonus = reward[..., :1], reward[..., 1:] @ weight[1:, None]
        if self.use_split_networks:
            return jnp.stack([task_reward, bonus], -2)
        return (task_reward + self.family.bonus_weights * bonus)[..., None, :]

    def _compute_policies(
        self,
        policy_model: NetworkPolicyModel,
        q_values: Array,
        observation: Observation,
        epsilon: ArrayLike,
    ) -> Array:
        """Return each policy's epsilon-greedy probabilities, [..., policies, actions]."""
        mixed_q_values = q_values[..., 0, :, :]
        if self.use_split_networks:
            bonus_weights = self.family.bonus_weights[:, None]
            task_values = signed_parabolic(mixed_q_values)
            mixed_q_values = task_values + bonus_weights * signed_parabolic(q_values[..., 1, :, :])
        uniform_policy = compute_uniform_probabilities(policy_model.spec, observation, 1)
        uniform_policy = uniform_policy[..., None, :]
        greedy_action = jnp.where(uniform_policy > 0, mixed_q_values, -jnp.inf).argmax(-1)
        greedy_policy = jax.nn.one_hot(greedy_action, mixed_q_values.shape[-1])
        return greedy_policy + epsilon * (uniform_policy - greedy_policy)
