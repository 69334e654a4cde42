"""PPO with a self-imitation loss on demonstrations, and behavior cloning."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import InitContext, PolicyModel
from outrider.core.learner_interfaces import OnPolicyLearner, RewardStreamParams
from outrider.core.pytrees import tree_take
from outrider.core.types import Action, ArrayLike, Metrics, Observation, Rollout, TimeStep
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveInt
from outrider.learners.ppo import PPO, PPOState, compute_value
from outrider.networks.distributions import select_by_index


class DemonstrationBatch(NamedTuple):
    """Demonstrated transitions. The stored batch is repeated or subsampled to a fixed size."""

    observation: Observation
    action: Action
    discounted_return: ArrayLike  # from this transition onward
    weight: ArrayLike  # reliability of the action


class SelfImitationState(NamedTuple):
    ppo: PPOState
    demonstrations: DemonstrationBatch


class _ImitationErrors(NamedTuple):
    """Errors per demonstrated transition. All fields are [batch]."""

    advantage: Array  # R - V
    loss: Array  # weighted imitation loss
    is_matched: Array  # whether the greedy action matches the demonstration


class SelfImitationPPO(OnPolicyLearner):
    """PPO with self-imitation (Oh et al., 2018) of transitions whose return R exceeds the value V.

    The additional loss is

        relu(R - V) / |R| * relu(log(confidence) - log pi(a | s))

    Deviations from the paper: the advantage is relative to |R|, so that the first and last steps of
    a long trajectory have equal weight. The loss is 0 above `confidence`, and is weighted by the
    action's reliability.

    Attributes:
        ppo: The underlying learner. It must not be recurrent.
        demonstration_buffer_size: Number of stored transitions.
        demonstration_batch_size: Transitions per gradient update.
        imitation: Coefficient of the imitation loss.
        confidence: Action probability above which a transition has no imitation loss.
        cloning_update_count: Gradient updates per round of behavior cloning.
        action_tolerance: A continuous action within this distance matches the demonstration.
        min_reliable_weight: Transitions with a lower reliability always count as matched.
    """

    ppo: PPO = PPO(entropy_weight=0.003, waves=True)
    demonstration_buffer_size: PositiveInt = 1024
    demonstration_batch_size: PositiveInt = 64
    imitation: NonNegativeFloat = 0.5
    confidence: Fraction = 0.8
    cloning_update_count: PositiveInt = 50
    action_tolerance: NonNegativeFloat = 0.3
    min_reliable_weight: Fraction = 0.25

    def init(self, context: InitContext, stream_count: int) -> tuple[SelfImitationState, Any]:
        if self.ppo.recurrent:
            raise OutriderError(
                "SelfImitationPPO imitates individual transitions, so ppo.recurrent must be False."
            )
        ppo_state, carry = self.ppo.init(context, stream_count)
        spec, size = context.spec, self.demonstration_buffer_size
        zeros = np.zeros(size, np.float32)
        demonstrations = DemonstrationBatch(
            spec.make_zero_observation(size), spec.make_zero_action(size), zeros, zeros
        )
        return SelfImitationState(ppo_state, demonstrations), carry

    def act(
        self, state: SelfImitationState, carry: Any, timestep: TimeStep, key: Array
    ) -> tuple[Any, Action, Any]:
        return self.ppo.act(state.ppo, carry, timestep, key)

    def update(
        self,
        state: SelfImitationState,
        rollout: Rollout,
        reward: Array,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[SelfImitationState, Metrics]:
        task_scale = streams.scale[0]

        def compute_imitation_loss(ppo_state: PPOState, update_index: Array) -> Array:
            batch = self._sample_batch(state.demonstrations, update_index, key)
            errors = self._compute_errors(ppo_state, batch, task_scale)
            return_magnitude = jnp.abs(batch.discounted_return) / task_scale
            relative_advantage = jnp.clip(errors.advantage / (return_magnitude + 1e-6), 0, 1)
            return self.imitation * (jax.lax.stop_gradient(relative_advantage) * errors.loss).mean()

        ppo_state, metrics = self.ppo.update(
            state.ppo, rollout, reward, streams, key, compute_imitation_loss
        )
        return state._replace(ppo=ppo_state), metrics

    def get_policy_model(self, state: SelfImitationState) -> PolicyModel:
        return self.ppo.get_policy_model(state.ppo)

    def set_demonstrations(
        self, state: SelfImitationState, transitions: list[DemonstrationBatch]
    ) -> SelfImitationState:
        """Replace the stored demonstrations with unbatched `transitions`. Runs on the host."""
        buffer_size = self.demonstration_buffer_size
        indices = np.linspace(0, len(transitions), buffer_size, endpoint=False).astype(int)
        demonstrations = jax.tree.map(
            lambda template, *leaves: np.array(leaves, template.dtype),
            state.demonstrations,
            *(transitions[index] for index in indices),
        )
        return state._replace(demonstrations=demonstrations)

    def run_behavior_cloning(
        self, state: SelfImitationState, streams: RewardStreamParams, key: Array
    ) -> tuple[SelfImitationState, Array]:
        """Run supervised updates. Return (state, fraction of demonstrated actions matched)."""
        ppo_state: PPOState = self.ppo.update_normalizers(
            state.ppo, state.demonstrations.observation
        )
        task_scale = streams.scale[0]

        def compute_loss(batch: DemonstrationBatch, params: Any) -> tuple[Array, None]:
            errors = self._compute_errors(ppo_state.with_params(params), batch, task_scale)
            return (errors.loss + errors.advantage**2).mean(), None

        def run_update(carry: Any, update_index: Array) -> tuple[Any, None]:
            batch = self._sample_batch(state.demonstrations, update_index, key)
            loss = functools.partial(compute_loss, batch)
            return self.ppo.optimizer.apply_gradient_step(loss, *carry)[:2], None

        initial_carry = ppo_state.params, ppo_state.optimizer_state
        (params, optimizer_state), _ = jax.lax.scan(
            run_update, initial_carry, jnp.arange(self.cloning_update_count)
        )
        ppo_state = ppo_state.with_params(params)
        ppo_state = ppo_state._replace(value_scale=streams.scale, optimizer_state=optimizer_state)
        errors = self._compute_errors(ppo_state, state.demonstrations, task_scale)
        return state._replace(ppo=ppo_state), errors.is_matched.mean()

    def _sample_batch(
        self, demonstrations: DemonstrationBatch, update_index: Array, key: Array
    ) -> DemonstrationBatch:
        """Return evenly spaced transitions, from an offset that advances with `update_index`."""
        stride = max(self.demonstration_buffer_size // self.demonstration_batch_size, 1)
        offset = jax.random.randint(key, (), 0, self.demonstration_buffer_size) + 7 * update_index
        indices = offset + stride * np.arange(self.demonstration_batch_size)
        return tree_take(demonstrations, indices % self.demonstration_buffer_size)

    def _compute_errors(
        self,
        state: PPOState,
        batch: DemonstrationBatch,
        task_scale: Array,
    ) -> _ImitationErrors:
        embedding, distribution = state.policy_model.apply_feedforward(batch.observation)
        action_error = distribution.mean - batch.action.continuous
        loss = (action_error**2).sum(-1)
        is_matched = (jnp.abs(action_error) < self.action_tolerance).all(-1)
        log_probabilities, target_action = distribution.log_probabilities, batch.action.discrete
        target_log_probability = select_by_index(log_probabilities, target_action)
        loss += jax.nn.relu(math.log(self.confidence) - target_log_probability).sum(-1)
        is_matched &= (log_probabilities.argmax(-1) == target_action).all(-1)
        value = compute_value(state, embedding, batch.observation)[:, 0]
        advantage = batch.discounted_return / task_scale - value
        is_matched |= batch.weight < self.min_reliable_weight
        return _ImitationErrors(advantage, batch.weight * loss, is_matched)
