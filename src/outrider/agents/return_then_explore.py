"""The agent that selects a frontier goal, returns to it, and explores from there."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.agents.goal_conditioned import GoalReacher, GoalTrainingData
from outrider.agents.off_policy import OffPolicy, OffPolicyState
from outrider.core.interfaces import Agent, Component, InitContext, PolicyModel
from outrider.core.pytrees import merge_leading_axes, tree_take, tree_where
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import (
    ACTION_MASK_KEY,
    Action,
    ArrayLike,
    BehaviorInfo,
    Metrics,
    Observation,
    Rollout,
    SelectedGoals,
    TimeStep,
)
from outrider.core.validation import Discount, Fraction, NonNegativeFloat, PositiveInt
from outrider.goals.goal_space import GoalMetric, GoalSpace
from outrider.goals.samplers import GoalAssignment, GoalSampler, GoalSamplerInputs
from outrider.networks.distributions import sample_random_action, select_by_index
from outrider.replay.cell_table import CellTable

_UNLIMITED_STEPS = 2**30


class RepeatedRandomPolicy(Component):
    """Random actions that repeat the previous action with a per-environment probability.

    Repetition produces sustained motion, for example along a corridor, where independent random
    actions mostly cancel.

    Attributes:
        max_repeat_probability: Upper end of the repeat probabilities, which range from 0 across the
            environments.
        duration_steps: Exploration steps before the next goal is assigned. None explores until the
            episode ends.
    """

    max_repeat_probability: Discount = 0.9
    duration_steps: PositiveInt | None = 15

    def act(
        self, spec: EnvironmentSpec, observation: Observation, previous_action: Action, key: Array
    ) -> tuple[Action, Array]:
        """Return (action, `BehaviorInfo.probabilities`). A masked action is never repeated."""
        action_key, repeat_key = jax.random.split(key)
        action, probabilities = sample_random_action(spec, observation, action_key)
        num_envs = len(probabilities)
        # The golden-ratio sequence covers the range evenly for any subset of the environments.
        exponent = 1 - np.arange(num_envs) * 0.618 % 1
        repeat_probability = jnp.asarray(1 - (1 - self.max_repeat_probability) ** exponent)
        if ACTION_MASK_KEY in observation:
            mask_indices = previous_action.discrete + np.cumsum([0, *spec.discrete_sizes[:-1]])
            is_unmasked = select_by_index(observation[ACTION_MASK_KEY][:, None], mask_indices)
            repeat_probability *= is_unmasked.prod(-1)
        if spec.action_count:
            previous_one_hot = jax.nn.one_hot(previous_action.discrete[:, 0], spec.action_count)
            probabilities += repeat_probability[:, None] * (previous_one_hot - probabilities)
        should_repeat = jax.random.uniform(repeat_key, (num_envs,)) < repeat_probability
        return tree_where(should_repeat, previous_action, action), probabilities


class ReturnThenExploreState(NamedTuple):
    task_policy: OffPolicyState
    goal_policy: Any
    goal_sampler: Any
    goal_metric: GoalMetric
    proposed_goals: ArrayLike  # [proposal_count, coordinates]
    initial_observation: Observation  # first observation of a recent episode


class GoalAttemptCarry(NamedTuple):
    """The current goal attempt of each environment. The leading axis is [num_envs]."""

    goal: ArrayLike
    is_pursuing_goal: ArrayLike
    last_progress_point: ArrayLike  # goal coordinates at the last progress
    elapsed_steps: ArrayLike  # steps since the last progress, or since exploration started
    previous_action: Action
    task_policy_interval: ArrayLike  # [num_envs, 2]: steps until the task policy starts, and stops
    sampler_carry: Any  # see `GoalSampler.init_carry`


class GoalAttemptExtras(NamedTuple):
    behavior: BehaviorInfo
    ended_attempt_count: Array  # attempts that ended at this step, successful or not
    is_goal_reached: Array


class ReturnThenExplore(Agent):
    """Selects a goal at the frontier, pursues it, and explores with random actions from there.

    The task policy `exploit` is trained on all transitions, and is the returned policy.

    Attributes:
        frontier: Selects the goals, such as `MEGA`.
        travel: The goal-conditioned policy that pursues them.
        exploit: The agent that learns the task. It owns the replay buffer.
        exploration_policy: Acts after a goal is reached or the attempt times out.
        goal_space: The coordinates and the distance metric of goals.
        task_policy_fraction: Fraction of the environments in which only `exploit` acts.
        should_wait_for_reward: Whether all environments explore until there is a reward signal.
        mixed_episode_fraction: Fraction of exploration episodes that `exploit` either starts or
            finishes.
        should_learn_task: If False, `exploit` stores transitions but neither acts nor is updated.
        goal_timeout_steps: Steps without movement after which an attempt ends and exploration
            starts. None disables the timeout.
        min_progress_radii: The displacement, in goal radii, above which a step counts as movement.
        cell_table_size: Number of transitions in the table that `CellUniformSampler` reads.
        entries_per_cell: Maximum number of transitions of one cell in that table.
    """

    frontier: GoalSampler
    travel: GoalReacher
    exploit: OffPolicy
    exploration_policy: RepeatedRandomPolicy = RepeatedRandomPolicy()
    goal_space: GoalSpace = GoalSpace()
    task_policy_fraction: Fraction = 0.5
    should_wait_for_reward: bool = True
    mixed_episode_fraction: Fraction = 0.6
    should_learn_task: bool = True
    goal_timeout_steps: PositiveInt | None = 8
    min_progress_radii: NonNegativeFloat = 2.0
    cell_table_size: PositiveInt = 2**14
    entries_per_cell: PositiveInt = 16

    @property
    def num_envs(self) -> int:
        return self.exploit.num_envs

    @property
    def steps_per_env(self) -> int:
        return self.exploit.steps_per_env

    def init(self, context: InitContext) -> tuple[ReturnThenExploreState, GoalAttemptCarry]:
        goal_metric = self.goal_space.init(context)
        cell_table = CellTable.create_empty(self.cell_table_size)
        task_policy_state, _ = self.exploit.init(context, goal_metric.size, cell_table)
        state = ReturnThenExploreState(
            task_policy_state,
            self.travel.init(context, goal_metric, task_policy_state.buffer),
            self.frontier.init(context, goal_metric),
            goal_metric,
            np.full((self.frontier.proposal_count, goal_metric.size), np.nan, np.float32),
            tree_take(context.probe_rollout.percept.observation, (0, 0)),
        )
        zero_points = np.zeros((context.num_envs, goal_metric.size), np.float32)
        return state, GoalAttemptCarry(
            goal=zero_points,
            is_pursuing_goal=np.zeros(context.num_envs, bool),
            last_progress_point=zero_points,
            elapsed_steps=np.zeros(context.num_envs, np.int32),
            previous_action=context.spec.make_zero_action(context.num_envs),
            task_policy_interval=np.zeros((context.num_envs, 2), np.int32),
            sampler_carry=self.frontier.init_carry(context),
        )

    def act(
        self, state: ReturnThenExploreState, carry: GoalAttemptCarry, timestep: TimeStep, key: Array
    ) -> tuple[GoalAttemptCarry, Action, GoalAttemptExtras]:
        keys = jax.random.split(key, 4)
        observation, spec = timestep.observation, self.get_policy_model(state).spec
        point = state.goal_metric.compute_coordinates(observation)
        attempt, assignment, ended_attempt_count, is_goal_reached = self._advance_attempt(
            state, carry, timestep.first, point, keys[0]
        )
        sampler_carry, subgoal = self.frontier.select_subgoal(
            state.goal_sampler, state.goal_metric, attempt.sampler_carry, timestep, assignment
        )
        choice = tree_where(
            attempt.is_pursuing_goal,
            self.travel.act(state.goal_policy, observation, point, subgoal, keys[1]),
            self.exploration_policy.act(spec, observation, attempt.previous_action, keys[2]),
        )
        if self.should_learn_task:
            task_policy_choice = self.exploit.act_stateless(state.task_policy, observation, keys[3])
            is_task_policy_active = _is_task_policy_active(attempt.task_policy_interval)
            choice = tree_where(is_task_policy_active, task_policy_choice, choice)
        action, probabilities = choice
        extras = GoalAttemptExtras(
            BehaviorInfo(probabilities, subgoal), ended_attempt_count, is_goal_reached
        )
        return attempt._replace(previous_action=action, sampler_carry=sampler_carry), action, extras

    def learn(
        self, state: ReturnThenExploreState, rollout: Rollout, key: Array
    ) -> tuple[ReturnThenExploreState, Metrics]:
        keys = jax.random.split(key, 5)
        extras: GoalAttemptExtras = rollout.extras
        rollout = rollout._replace(extras=extras.behavior)
        positions = state.task_policy.buffer.get_write_positions(rollout.outcome.done)
        task_policy_state = self.exploit.store_rollout(state.task_policy, rollout)
        buffer = task_policy_state.buffer
        next_observation = merge_leading_axes(rollout.outcome.observation)
        goal_metric = self.goal_space.update(state.goal_metric, buffer, keys[0])
        next_points = goal_metric.compute_coordinates(next_observation)
        cell_keys = goal_metric.compute_cell_key(next_points).reshape(positions.shape)
        assert buffer.cell_table is not None
        cell_table = buffer.cell_table.add_transitions(
            positions, cell_keys, buffer.oldest_position, self.entries_per_cell, keys[1]
        )
        buffer = buffer._replace(cell_table=cell_table)
        task_policy_state = task_policy_state._replace(buffer=buffer)
        timestep = merge_leading_axes(rollout.percept)
        initial_observation = tree_take(timestep.observation, timestep.first.argmax())
        initial_observation = tree_where(
            timestep.first.any(), initial_observation, state.initial_observation
        )

        def estimate_steps(goals: Array) -> Array:
            initial_observations = jax.tree.map(
                lambda x: jnp.broadcast_to(x, (len(goals), *x.shape)), initial_observation
            )
            return self.travel.estimate_steps_to_goal(
                state.goal_policy,
                initial_observations,
                goal_metric.compute_coordinates(initial_observations),
                goals,
            )

        attempt_count = extras.ended_attempt_count.sum()
        success_count = extras.is_goal_reached.sum()
        sampler_inputs = GoalSamplerInputs(
            goal_metric,
            buffer,
            timestep,
            next_observation,
            estimate_steps,
            attempt_count,
            success_count,
        )
        sampler_state, goals = self.frontier.propose_goals(
            state.goal_sampler, sampler_inputs, self.frontier.proposal_count, keys[2]
        )
        reward_scale = task_policy_state.rewards.max_abs_return
        training_data = GoalTrainingData(
            goal_metric, buffer, rollout, positions, goals, reward_scale
        )
        goal_policy_state, update_metrics = self.travel.learn(
            state.goal_policy, training_data, keys[3]
        )
        metrics = {f"travel_{name}": value for name, value in update_metrics.items()}
        metrics |= {
            "trips": attempt_count,
            "arrivals": success_count,
            "arrival_radius": goal_metric.radius,
        }
        if self.should_learn_task:
            task_policy_state, update_metrics = self.exploit.run_updates(task_policy_state, keys[4])
            metrics |= update_metrics
        state = ReturnThenExploreState(
            task_policy_state,
            goal_policy_state,
            sampler_state,
            goal_metric,
            goals,
            initial_observation,
        )
        return state, metrics

    def get_policy_model(self, state: ReturnThenExploreState) -> PolicyModel:
        return self.exploit.get_policy_model(state.task_policy)

    def get_selected_goals(self, state: ReturnThenExploreState, rollout: Rollout) -> SelectedGoals:
        extras, goal_metric = rollout.extras, state.goal_metric
        fields = goal_metric.fields if goal_metric.embedding is None else ()
        split_indices = np.cumsum([field.size for field in fields], dtype=int)
        field_goals = np.split(np.asarray(extras.behavior.goal)[-1], split_indices, -1)
        goals = {field.name: goal for field, goal in zip(fields, field_goals, strict=False)}
        return SelectedGoals(goals, extras.is_goal_reached)

    def _advance_attempt(
        self,
        state: ReturnThenExploreState,
        attempt: GoalAttemptCarry,
        is_first: Array,
        point: Array,
        key: Array,
    ) -> tuple[GoalAttemptCarry, GoalAssignment, Array, Array]:
        """Return (attempt, assignment, ended_attempt_count, is_goal_reached) for this step."""
        goal_metric, num_envs = state.goal_metric, len(is_first)
        key, interval_key = jax.random.split(key)
        task_policy_interval = tree_where(
            is_first,
            self._sample_task_policy_interval(state, num_envs, interval_key),
            jnp.maximum(attempt.task_policy_interval - 1, 0),
        )
        is_task_policy_active = _is_task_policy_active(task_policy_interval)
        was_task_policy_active = _is_task_policy_active(attempt.task_policy_interval)
        exploration_steps = self.exploration_policy.duration_steps or np.inf
        is_exploration_done = attempt.elapsed_steps >= exploration_steps
        is_attempt_start = is_first | jnp.where(
            was_task_policy_active,
            ~is_task_policy_active,
            ~attempt.is_pursuing_goal & is_exploration_done,
        )
        proposal_index = jax.random.randint(key, (num_envs,), 0, self.frontier.proposal_count)
        proposed_goal = state.proposed_goals[proposal_index]
        # Proposals are NaN until the first update, and the current point is the goal.
        proposed_goal = jnp.where(jnp.isnan(proposed_goal), point, proposed_goal)
        goal = tree_where(is_attempt_start, proposed_goal, attempt.goal)
        is_pursuing_goal = is_attempt_start | attempt.is_pursuing_goal
        displacement = goal_metric.compute_distance(point, attempt.last_progress_point)
        has_moved = is_pursuing_goal & (displacement > self.min_progress_radii * goal_metric.radius)
        has_progressed = is_attempt_start | has_moved
        elapsed_steps = jnp.where(has_progressed, 0, attempt.elapsed_steps + 1)
        is_goal_reached = is_pursuing_goal & goal_metric.has_reached_goal(point, goal)
        has_timed_out = is_pursuing_goal & (elapsed_steps >= (self.goal_timeout_steps or np.inf))
        should_stop = is_goal_reached | has_timed_out
        is_interrupted = is_attempt_start & attempt.is_pursuing_goal & ~was_task_policy_active
        attempt = attempt._replace(
            goal=goal,
            is_pursuing_goal=is_pursuing_goal & ~should_stop,
            last_progress_point=tree_where(has_progressed, point, attempt.last_progress_point),
            elapsed_steps=elapsed_steps * ~should_stop,
            task_policy_interval=task_policy_interval,
        )
        assignment = GoalAssignment(is_attempt_start, proposal_index, goal)
        ended_attempt_count = 1 * is_interrupted + (should_stop & ~is_task_policy_active)
        return attempt, assignment, ended_attempt_count, is_goal_reached & ~is_task_policy_active

    def _sample_task_policy_interval(
        self, state: ReturnThenExploreState, num_envs: int, key: Array
    ) -> Array:
        """Return the task policy's (start, end) steps [num_envs, 2] for a new episode.

        With sequential rewards, the next reward can only be found after collecting the known ones,
        so `exploit` starts some episodes. A better order can only be found by completing an episode
        that exploration started, so `exploit` finishes others.
        """
        rewards = self.exploit.rewards
        mode_sample, length_sample = jax.random.uniform(key, (2, num_envs))
        interval_length = (length_sample * 1.5 / (1 - rewards.discount)).astype(jnp.int32)
        is_task_env = np.diff(np.floor(np.arange(num_envs + 1) * self.task_policy_fraction)) > 0
        is_task_first = mode_sample < self.mixed_episode_fraction / 2
        is_task_last = mode_sample >= 1 - self.mixed_episode_fraction / 2
        start_step = interval_length // 2 * (is_task_last & ~is_task_env)
        end_step = jnp.where(
            is_task_env | is_task_last, _UNLIMITED_STEPS, interval_length * is_task_first
        )
        has_reward_signal = rewards.has_reward_signal(state.task_policy.rewards)
        is_ready = has_reward_signal | (not self.should_wait_for_reward)
        return jnp.stack([start_step, end_step * is_ready * self.should_learn_task], -1)


def _is_task_policy_active(task_policy_interval: Array) -> Array:
    return (task_policy_interval[:, 0] == 0) & (task_policy_interval[:, 1] > 0)
