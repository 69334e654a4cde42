"""Hindsight experience replay: goal sampling, and recomputation of rewards and terminations."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component, GoalRewardFunction, InitContext
from outrider.core.learner_interfaces import ReplayBatch
from outrider.core.pytrees import merge_leading_axes, tree_take, tree_where
from outrider.core.types import (
    ACHIEVED_GOAL_KEY,
    DESIRED_GOAL_KEY,
    INFO_KEY_PREFIX,
    ArrayLike,
    Observation,
    StepResult,
)
from outrider.core.validation import Fraction
from outrider.replay.buffer import ReplayBuffer


class HER(Component):
    """Relabels sampled transitions with goals that their episode achieved.

    Hindsight experience replay (Andrychowicz et al., 2017), applied when a batch is sampled.

    Attributes:
        goal_selection_strategy: The new goal is a later state of the episode (`future`), its last
            state (`final`), or any of its states (`episode`).
        relabelled: Probability that a sample is relabeled.
    """

    goal_selection_strategy: Literal["future", "final", "episode"] = "future"
    relabelled: Fraction = 0.8

    def sample_goals(
        self, buffer: ReplayBuffer, env_index: Array, start_position: Array, key: Array
    ) -> tuple[Array, Observation]:
        """Return (is_relabeled [batch], the observations that achieved the new goals)."""
        relabel_sample, position_sample = jax.random.uniform(key, (2, len(start_position)))
        last_position = buffer.find_episode_end(env_index, start_position)
        first_position, candidate_count = self.get_candidate_range(
            buffer, env_index, start_position, last_position
        )
        position = first_position + (position_sample * candidate_count).astype(jnp.int32)
        goal_observation = buffer.get_observations(env_index, jnp.minimum(position, last_position))
        return relabel_sample < self.relabelled, goal_observation

    def get_candidate_range(
        self, buffer: ReplayBuffer, env_index: Array, start_position: Array, last_position: Array
    ) -> tuple[Array, Array | int]:
        """Return (first position, count) of the candidates. Callers clip to `last_position`."""
        if self.goal_selection_strategy == "future":
            first_position = jnp.minimum(start_position + 1, last_position)
        elif self.goal_selection_strategy == "final":
            first_position = last_position
        else:
            first_position = buffer.find_episode_start(env_index, start_position)
        return first_position, last_position + 1 - first_position


class GoalRelabeler(eqx.Module):
    """Recomputes rewards and terminations for new goals with the environment's reward function.

    Reaching a goal is assumed to terminate the episode, until training observes a counterexample.
    """

    is_continuing_task: ArrayLike
    reward_function: GoalRewardFunction = eqx.field(static=True)

    @classmethod
    def from_context(cls, context: InitContext) -> GoalRelabeler:
        if context.goal_reward_function is None:
            raise OutriderError(
                f"her requires observations with {ACHIEVED_GOAL_KEY!r} and {DESIRED_GOAL_KEY!r}, "
                "and an environment with compute_reward(achieved_goal, desired_goal, info). "
                "novelty-pursuit requires neither."
            )
        return cls(np.False_, context.goal_reward_function)

    def observe_outcome(self, outcome: StepResult) -> tuple[GoalRelabeler, Array, Array]:
        """Update `is_continuing_task` from `outcome`.

        Also returns each step's (reward, terminated) with its achieved goal as the desired goal.
        """
        next_observation, terminated = merge_leading_axes((outcome.observation, outcome.terminated))
        goals = [next_observation[DESIRED_GOAL_KEY], next_observation[ACHIEVED_GOAL_KEY]]
        rewards, goal_terminated = self._compute_rewards(
            next_observation, goals, [jnp.ones_like(terminated)] * 2
        )
        is_continuing_task = self.is_continuing_task | (goal_terminated[0] & ~terminated).any()
        relabeler = GoalRelabeler(is_continuing_task, self.reward_function)
        return relabeler, rewards[1], goal_terminated[1] & ~is_continuing_task

    def relabel_batch(
        self, batch: ReplayBatch, is_relabeled: Array, goal: Array
    ) -> tuple[ReplayBatch, Array]:
        """Return (the batch with new goals and terminations, new task rewards [length, batch])."""
        shape = batch.is_valid.shape
        desired_goal = batch.observation[DESIRED_GOAL_KEY]
        goals = jnp.broadcast_to(goal.astype(desired_goal.dtype), desired_goal.shape)
        next_observation = merge_leading_axes(tree_take(batch.observation, slice(1, None)))
        is_needed = batch.is_valid & is_relabeled
        # Remove terminations caused by the original goal. Keep the others, such as failures.
        rewards, goal_terminated = self._compute_rewards(
            next_observation,
            [merge_leading_axes(goals[1:]), merge_leading_axes(desired_goal[:-1])],
            [is_needed.ravel(), (is_needed & batch.terminated).ravel()],
        )
        goal_terminated = goal_terminated.reshape(2, *shape) & ~self.is_continuing_task
        terminated = jnp.where(
            is_relabeled,
            goal_terminated[0] | (batch.terminated & ~goal_terminated[1]),
            batch.terminated,
        )
        desired_goal = tree_where(
            jnp.broadcast_to(is_relabeled, desired_goal.shape[:2]), goals, desired_goal
        )
        observation = {**batch.observation, DESIRED_GOAL_KEY: desired_goal}
        batch = batch._replace(observation=observation, terminated=terminated)
        return batch, rewards[0].reshape(shape)

    def _compute_rewards(
        self, next_observation: Observation, goals: list[Array], is_needed: list[Array]
    ) -> tuple[Array, Array]:
        """Evaluate several goals per step in one call, since each call may be a host callback."""
        info = {
            name: jnp.concatenate([array] * len(goals))
            for name, array in next_observation.items()
            if name == ACHIEVED_GOAL_KEY or name.startswith(INFO_KEY_PREFIX)
        }
        achieved_goal = info.pop(ACHIEVED_GOAL_KEY)
        reward, goal_terminated = self.reward_function.compute_reward_and_termination(
            achieved_goal, jnp.concatenate(goals), info, jnp.concatenate(is_needed)
        )
        return reward.reshape(len(goals), -1), goal_terminated.reshape(len(goals), -1)
