"""Goal-conditioned policies, which `ReturnThenExplore` uses to reach its goals."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.agents.replay_schedule import (
    ReplaySchedule,
    ReplayTrainState,
    act_without_carry,
    check_learner_is_stateless,
)
from outrider.core.interfaces import Component, InitContext
from outrider.core.learner_interfaces import OffPolicyLearner, ReplayBatch, RewardStreamParams
from outrider.core.pytrees import merge_leading_axes
from outrider.core.spaces import ArraySpec
from outrider.core.types import Action, Metrics, Observation, Rollout
from outrider.core.validation import Discount, NonNegativeFloat, PositiveInt
from outrider.goals.goal_space import GoalMetric
from outrider.replay.buffer import ReplayBuffer
from outrider.replay.her import HER
from outrider.replay.sampler import ReplaySampler, ReplaySamples, StoredRollout

_GOAL_INPUT_KEY, _OFFSET_INPUT_KEY = "@target", "@offset"


class GoalTrainingData(NamedTuple):
    """The inputs of `GoalReacher.learn`."""

    goal_metric: GoalMetric
    buffer: ReplayBuffer
    rollout: Rollout  # the latest rollout, which `buffer` already contains
    positions: Array  # of `rollout` in `buffer`
    proposed_goals: Array  # goals of the upcoming attempts
    reward_scale: Array  # scale of the stored task rewards


class GoalReacher(Component):
    """A policy that moves to a goal. `point` and `goal` are [batch, coordinates] throughout."""

    @abstractmethod
    def init(self, context: InitContext, goal_metric: GoalMetric, buffer: ReplayBuffer) -> Any: ...

    @abstractmethod
    def act(
        self, state: Any, observation: Observation, point: Array, goal: Array, key: Array
    ) -> tuple[Action, Array]:
        """Return (action, `BehaviorInfo.probabilities`). `point` locates `observation`."""

    @abstractmethod
    def estimate_steps_to_goal(
        self, state: Any, observation: Observation, point: Array, goal: Array
    ) -> Array: ...

    @abstractmethod
    def learn(
        self, state: Any, training_data: GoalTrainingData, key: Array
    ) -> tuple[Any, Metrics]: ...


class ShortHorizonHER(HER):
    """HER with nearby future goals, for a policy that only receives nearby subgoals.

    Attributes:
        goal_selection_strategy: Only `future` is supported.
        max_goal_offset: Maximum number of steps from a transition to its relabeled goal.
    """

    goal_selection_strategy: Literal["future"] = "future"
    max_goal_offset: PositiveInt = 12

    def get_candidate_range(
        self, buffer: ReplayBuffer, env_index: Array, start_position: Array, last_position: Array
    ) -> tuple[Array, int]:
        return start_position + 1, self.max_goal_offset


class GoalPolicy(GoalReacher):
    """An off-policy learner whose inputs include the goal and the offset to it.

    Reaching the goal terminates the learner's episode.

    Attributes:
        learner: The update rule. It must not keep per-episode state.
        reward: `arrival` gives 1 on reaching the goal, `shaping` the step's decrease in distance,
            and `distance` the negative remaining distance.
        hindsight: Goal relabeling, or None.
        replay_schedule: The number of updates per environment step.
        discount: Discount factor of the goal reward.
        task_weight: Weight of the normalized task reward, which is added to the goal reward.
        samplers: Samplers that replace some or all of the uniform samples, applied in order.
        use_proposed_goals: Whether samples that are not relabeled use the goals of the upcoming
            attempts instead of their stored goals. Leave it False if the policy receives subgoals,
            which are meaningful only in the state they were selected for.
    """

    learner: OffPolicyLearner
    reward: Literal["arrival", "shaping", "distance"] = "arrival"
    hindsight: HER | None = HER()
    replay_schedule: ReplaySchedule = ReplaySchedule()
    discount: Discount = 0.98
    task_weight: NonNegativeFloat = 0.0
    samplers: tuple[ReplaySampler, ...] = ()
    use_proposed_goals: bool = False

    def __check_init__(self) -> None:
        self.replay_schedule.check_samplers(self.samplers)

    @property
    def _stream_params(self) -> RewardStreamParams:
        streams = RewardStreamParams(jnp.array([self.discount]), jnp.ones(1), jnp.ones(1))
        is_bounded = self.reward == "arrival" and not self.task_weight
        return streams._replace(min_value=0.0, max_value=1.0) if is_bounded else streams

    def with_image_defaults(self) -> Self:
        return replace(self, replay_schedule=self.replay_schedule.with_image_ratio(self.learner))

    def init(
        self, context: InitContext, goal_metric: GoalMetric, buffer: ReplayBuffer
    ) -> ReplayTrainState:
        check_learner_is_stateless(self.learner, context)
        outcome = context.probe_rollout.outcome
        point = jax.jit(GoalMetric.compute_coordinates)(goal_metric, context.probe_observations)
        point = np.asarray(point).reshape(*outcome.reward.shape, -1)
        observation = _add_goal_inputs(outcome.observation, point, context.rng.permutation(point))
        goal_fields = tuple(
            ArraySpec((name,), (goal_metric.size,), "float32", (-np.inf,), (np.inf,), "continuous")
            for name in (_GOAL_INPUT_KEY, _OFFSET_INPUT_KEY)
        )
        spec = replace(context.spec, observations=context.spec.observations + goal_fields)
        rollout = context.probe_rollout._replace(outcome=outcome._replace(observation=observation))
        learner_state = self.learner.init(context._replace(spec=spec, probe_rollout=rollout), 1)
        return ReplayTrainState.from_learner_state(learner_state, self.samplers, buffer)

    def act(
        self,
        state: ReplayTrainState,
        observation: Observation,
        point: Array,
        goal: Array,
        key: Array,
    ) -> tuple[Action, Array]:
        goal_observation = _add_goal_inputs(observation, point, goal)
        return act_without_carry(
            self.learner, state.learner, goal_observation, self._stream_params, key
        )

    def estimate_steps_to_goal(
        self, state: ReplayTrainState, observation: Observation, point: Array, goal: Array
    ) -> Array:
        """Return the step counts [batch] that solve value = discount ** (steps - 1)."""
        goal_observation = _add_goal_inputs(observation, point, goal)
        value = self.learner.compute_state_value(state.learner, goal_observation)
        return 1 + jnp.log(value.clip(1e-3, 1)) / np.log(self.discount)

    def learn(
        self, state: ReplayTrainState, training_data: GoalTrainingData, key: Array
    ) -> tuple[ReplayTrainState, Metrics]:
        goal_metric, buffer, rollout, positions, proposed_goals, reward_scale = training_data

        def get_batch(samples: ReplaySamples, relabel_key: Array, goal_key: Array) -> ReplayBatch:
            env_index, start_position = samples.env_index, samples.position
            if not self.samplers:  # advance the key as 1 sampler would
                relabel_key = jax.random.split(relabel_key)[0]
            batch = buffer.get_windows(env_index, start_position, self.learner.window)
            goal = batch.behavior.goal[0]
            if self.use_proposed_goals:
                goal_index = jax.random.randint(goal_key, (len(goal),), 0, len(proposed_goals))
                goal = proposed_goals[goal_index]
            if self.hindsight:
                is_relabeled, achieved_observation = self.hindsight.sample_goals(
                    buffer, env_index, start_position, relabel_key
                )
                achieved_goal = goal_metric.compute_coordinates(achieved_observation)
                goal = jnp.where(is_relabeled[:, None], achieved_goal, goal)
            points = goal_metric.compute_coordinates(merge_leading_axes(batch.observation))
            points = points.reshape(-1, *goal.shape)
            reward = self.compute_goal_rewards(goal_metric, points, goal)
            reward += self.task_weight * batch.reward[..., 0] / reward_scale
            return batch._replace(
                observation=_add_goal_inputs(batch.observation, points, goal),
                reward=reward[..., None],
                terminated=batch.terminated | goal_metric.has_reached_goal(points[1:], goal),
            )

        observation, goals = merge_leading_axes((rollout.outcome.observation, rollout.extras.goal))
        points = goal_metric.compute_coordinates(observation)
        goal_observation = _add_goal_inputs(observation, points, goals)
        learner_state = self.learner.update_normalizers(state.learner, goal_observation)
        stored_rollout = StoredRollout(rollout, positions, self.discount, self.learner.window)
        state = state._replace(learner=learner_state)
        state = state.add_to_samplers(self.samplers, buffer, stored_rollout)
        return self.replay_schedule.run_updates(
            self.learner,
            self.samplers,
            state,
            buffer,
            len(positions),
            get_batch,
            self._stream_params,
            should_update=True,
            key=key,
        )

    def compute_goal_rewards(self, goal_metric: GoalMetric, points: Array, goal: Array) -> Array:
        """Return the rewards [steps, batch] along `points` [steps + 1, batch, coordinates]."""
        if self.reward == "arrival":
            return 1.0 * goal_metric.has_reached_goal(points[1:], goal)
        distance = goal_metric.compute_distance(points, goal)
        return distance[:-1] - distance[1:] if self.reward == "shaping" else -distance[1:]


def _add_goal_inputs(observation: Observation, point: Any, goal: Any) -> Observation:
    return {**observation, _GOAL_INPUT_KEY: goal + 0 * point, _OFFSET_INPUT_KEY: goal - point}
