"""The agent that trains an off-policy learner from a replay buffer."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.agents.replay_schedule import (
    ReplaySchedule,
    ReplayTrainState,
    act_without_carry,
    check_learner_is_stateless,
)
from outrider.agents.reward_streams import Rewards, RewardStreamsState
from outrider.agents.rollout_agent import RolloutAgent
from outrider.core.interfaces import InitContext, PolicyModel
from outrider.core.learner_interfaces import OffPolicyLearner, ReplayBatch
from outrider.core.pytrees import merge_leading_axes, tree_take, tree_where
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import (
    ACHIEVED_GOAL_KEY,
    ACTION_MASK_KEY,
    Action,
    ArrayLike,
    BehaviorInfo,
    Metrics,
    Observation,
    Rollout,
    TimeStep,
)
from outrider.core.validation import PositiveInt
from outrider.networks.distributions import sample_random_action
from outrider.replay.buffer import ReplayBuffer, StoredTransition, get_bytes_per_observation
from outrider.replay.cell_table import CellTable
from outrider.replay.her import HER, GoalRelabeler
from outrider.replay.prioritized import Priorities
from outrider.replay.sampler import ReplaySampler, ReplaySamples, StoredRollout


class OffPolicyState(NamedTuple):
    train_state: ReplayTrainState
    rewards: RewardStreamsState
    buffer: ReplayBuffer
    relabeler: GoalRelabeler | None


class ActionRepeatState(NamedTuple):
    """The action that each environment is repeating."""

    action: Action
    probabilities: ArrayLike
    remaining_steps: ArrayLike


class OffPolicyCarry(NamedTuple):
    learner: Any
    action_repeat: ActionRepeatState


class OffPolicy(RolloutAgent):
    """Stores each rollout in a replay buffer and trains `learner` on samples from it.

    Bonuses are computed once, when a transition is stored. While the task reward has been constant,
    the agent takes random actions and makes no updates, unless it has a bonus or a learner with
    directed exploration.

    Attributes:
        learner: The update rule, such as `DQN` or `SAC`.
        rewards: The discount and the bonuses.
        hindsight: Goal relabeling for goal dictionaries, or None.
        replay_schedule: The number of updates per environment step.
        priorities: Prioritized replay instead of uniform sampling, or None.
        samplers: Samplers that replace some or all of the uniform samples, applied in order.
        action_repeat: Steps for which each action is repeated during training. If one step changes
            the state little, this and a learner `window` of the same length make an action's effect
            large enough to learn. The returned policy selects an action at every step.
        num_envs: Number of parallel environments.
        rollout_size: Steps per rollout, summed over all environments.
        capacity: Maximum number of transitions in the replay buffer.
        megabytes: Memory limit for the stored observations, in MiB. It reduces `capacity` if
            necessary.
        should_overlap_learning: Whether the next rollout is collected during the updates, on
            another core. The acting policy then lags by one rollout.
    """

    learner: OffPolicyLearner
    rewards: Rewards = Rewards()
    hindsight: HER | None = None
    replay_schedule: ReplaySchedule = ReplaySchedule()
    priorities: Priorities | None = None
    samplers: tuple[ReplaySampler, ...] = ()
    action_repeat: PositiveInt = 1
    num_envs: PositiveInt = 16
    rollout_size: PositiveInt = 256
    capacity: PositiveInt = 500_000
    megabytes: PositiveInt = 2048
    should_overlap_learning: bool = False

    def __check_init__(self) -> None:
        self.replay_schedule.check_samplers(self._all_samplers)

    @property
    def _all_samplers(self) -> tuple[ReplaySampler, ...]:
        return self.samplers if self.priorities is None else (self.priorities, *self.samplers)

    def get_replay_capacity(self, spec: EnvironmentSpec) -> int:
        """Return the number of transitions that both `capacity` and `megabytes` allow."""
        observation_bytes = get_bytes_per_observation(spec.make_zero_observation())
        return min(self.capacity, self.megabytes * 2**20 // observation_bytes)

    def with_image_defaults(self) -> Self:
        # 100,000 grayscale frames take 0.7 GB.
        agent = self.with_upper_bounds(num_envs=16, rollout_size=256, capacity=100_000)
        return replace(agent, replay_schedule=self.replay_schedule.with_image_ratio(self.learner))

    def init(
        self, context: InitContext, goal_size: int = 0, cell_table: CellTable | None = None
    ) -> tuple[OffPolicyState, OffPolicyCarry]:
        """Return (state, carry). The buffer holds `cell_table`, and goals of `goal_size`."""
        if goal_size:
            check_learner_is_stateless(self.learner, context)
        spec, stream_count = context.spec, self.rewards.stream_count
        relabeler = GoalRelabeler.from_context(context) if self.hindsight else None
        learner_state = self.learner.init(context, stream_count)
        learner_carry = self.learner.init_carry(context)
        behavior = BehaviorInfo(
            np.zeros(spec.action_count, np.float32),
            np.zeros(goal_size, np.float32),
            tree_take(self.learner.get_stored_carry(learner_carry), 0),
        )
        transition = StoredTransition(
            spec.make_zero_action(), behavior, np.zeros(stream_count, np.float32), np.False_
        )
        # A rollout of one-step episodes uses 2 slots per step, and must not overwrite itself.
        capacity_per_env = max(
            self.get_replay_capacity(spec) // context.num_envs,
            2 * self.steps_per_env + self.learner.window + 1,
        )
        buffer = ReplayBuffer.create_empty(
            spec.make_zero_observation(), transition, context.num_envs, capacity_per_env
        )._replace(cell_table=cell_table)
        repeat_state = ActionRepeatState(
            spec.make_zero_action(context.num_envs),
            np.zeros((context.num_envs, spec.action_count), np.float32),
            np.zeros(context.num_envs, np.int32),
        )
        train_state = ReplayTrainState.from_learner_state(learner_state, self._all_samplers, buffer)
        state = OffPolicyState(train_state, self.rewards.init(context), buffer, relabeler)
        return state, OffPolicyCarry(learner_carry, repeat_state)

    def act(
        self, state: OffPolicyState, carry: OffPolicyCarry, timestep: TimeStep, key: Array
    ) -> tuple[OffPolicyCarry, Action, BehaviorInfo]:
        learner_state = state.train_state.learner
        streams = self.rewards.get_stream_params(state.rewards)
        learner_carry, action, learner_probabilities = self.learner.act(
            learner_state, carry.learner, timestep, streams, key
        )
        action, probabilities = self._randomize_until_active(
            state, (action, learner_probabilities), timestep.observation, key
        )
        remaining_steps = carry.action_repeat.remaining_steps
        repeat_state = ActionRepeatState(
            action, probabilities, jnp.full_like(remaining_steps, self.action_repeat - 1)
        )
        if self.action_repeat > 1 and ACTION_MASK_KEY not in timestep.observation:
            repeat_state = tree_where(
                (remaining_steps > 0) & ~timestep.first,
                carry.action_repeat._replace(remaining_steps=remaining_steps - 1),
                repeat_state,
            )
        behavior = BehaviorInfo(
            repeat_state.probabilities,
            probabilities[:, :0],
            self.learner.get_stored_carry(learner_carry),
        )
        return OffPolicyCarry(learner_carry, repeat_state), repeat_state.action, behavior

    def act_stateless(
        self, state: OffPolicyState, observation: Observation, key: Array
    ) -> tuple[Action, Array]:
        """Return (action, `BehaviorInfo.probabilities`), when sharing episodes among policies."""
        streams = self.rewards.get_stream_params(state.rewards)
        learner_choice = act_without_carry(
            self.learner, state.train_state.learner, observation, streams, key
        )
        return self._randomize_until_active(state, learner_choice, observation, key)

    def learn(
        self, state: OffPolicyState, rollout: Rollout, key: Array
    ) -> tuple[OffPolicyState, Metrics]:
        return self.run_updates(self.store_rollout(state, rollout), key)

    def store_rollout(self, state: OffPolicyState, rollout: Rollout) -> OffPolicyState:
        """Compute the reward streams, store the rollout, and update statistics and samplers."""
        rewards_state, reward = self.rewards.compute_rewards(state.rewards, rollout)
        positions = state.buffer.get_write_positions(rollout.outcome.done)
        buffer, relabeler = state.buffer.add_rollout(rollout, reward), state.relabeler
        if relabeler is not None:
            relabeler, goal_reward, goal_terminated = relabeler.observe_outcome(rollout.outcome)
            rewards_state = self.rewards.update_scale_for_relabeling(
                rewards_state, goal_reward, goal_terminated
            )
        next_observation = merge_leading_axes(rollout.outcome.observation)
        learner_state = self.learner.update_normalizers(state.train_state.learner, next_observation)
        learner_state = self.learner.observe_transitions(
            learner_state, rollout, reward, self.rewards.get_stream_params(rewards_state)
        )
        stored_rollout = StoredRollout(
            rollout, positions, self.rewards.discount, self.learner.window
        )
        train_state = state.train_state._replace(learner=learner_state)
        train_state = train_state.add_to_samplers(self._all_samplers, buffer, stored_rollout)
        return OffPolicyState(train_state, rewards_state, buffer, relabeler)

    def run_updates(self, state: OffPolicyState, key: Array) -> tuple[OffPolicyState, Metrics]:
        """Run the updates that `replay_schedule` assigns to one rollout."""
        train_state, rewards_state, buffer, relabeler = state

        def get_batch(samples: ReplaySamples, relabel_key: Array, _: Array) -> ReplayBatch:
            env_index, start_position = samples.env_index, samples.position
            batch = buffer.get_windows(env_index, start_position, self.learner.window)
            if self.hindsight is None or relabeler is None:
                return batch
            is_relabeled, goal_observation = self.hindsight.sample_goals(
                buffer, env_index, start_position, relabel_key
            )
            batch, goal_reward = relabeler.relabel_batch(
                batch, is_relabeled, goal_observation[ACHIEVED_GOAL_KEY]
            )
            task_reward = self.rewards.center_task_reward(
                rewards_state, goal_reward, batch.terminated
            )
            relabel_mask = is_relabeled[:, None] & (np.arange(self.rewards.stream_count) == 0)
            reward = jnp.where(relabel_mask, task_reward[..., None], batch.reward)
            return batch._replace(reward=reward)

        streams = self.rewards.get_stream_params(rewards_state)
        should_update = self._is_learning_active(state)
        if relabeler is not None:  # the scale is the value of staying at the goal, the maximum
            max_value = jnp.array([1.0] + [np.inf] * len(rewards_state.bonuses))
            streams = streams._replace(max_value=max_value)
        train_state, metrics = self.replay_schedule.run_updates(
            self.learner,
            self._all_samplers,
            train_state,
            buffer,
            self.steps_per_env,
            get_batch,
            streams,
            should_update,
            key,
        )
        metrics |= self.rewards.get_metrics(rewards_state)
        return state._replace(train_state=train_state), metrics

    def get_lagged_state(self, state: Any) -> Any:
        if not self.should_overlap_learning:
            return None
        train_state = state.train_state._replace(sampler_states=[])
        return state._replace(train_state=train_state, buffer=None, relabeler=None)

    def get_policy_model(self, state: OffPolicyState) -> PolicyModel:
        return self.learner.get_policy_model(state.train_state.learner)

    def _randomize_until_active(
        self,
        state: OffPolicyState,
        choice: tuple[Action, Array],
        observation: Observation,
        key: Array,
    ) -> tuple[Action, Array]:
        random_choice = sample_random_action(self.get_policy_model(state).spec, observation, key)
        is_warmup_complete = self.replay_schedule.is_warmup_complete(state.train_state)
        return tree_where(
            self._is_learning_active(state) & is_warmup_complete, choice, random_choice
        )

    def _is_learning_active(self, state: OffPolicyState) -> Array:
        return self.rewards.has_reward_signal(state.rewards) | self.learner.has_directed_exploration
