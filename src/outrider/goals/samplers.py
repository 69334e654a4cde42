"""Goal samplers, which select the next goals among the visited states."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.rnd import RND, RNDState
from outrider.core.interfaces import Component, InitContext
from outrider.core.pytrees import tree_take
from outrider.core.types import ArrayLike, Observation, TimeStep
from outrider.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.goals.goal_space import GoalMetric
from outrider.replay.buffer import ReplayBuffer


class GoalSamplerInputs(NamedTuple):
    """The data available to `GoalSampler.propose_goals`."""

    goal_metric: GoalMetric
    buffer: ReplayBuffer
    timestep: TimeStep  # before each step of the latest rollout
    next_observation: Observation  # after each of those steps
    # The goal policy's estimate of the steps from an initial state to each point.
    estimate_steps: Callable[[Array], Array]
    attempt_count: Array  # goal attempts that ended in the latest rollout
    success_count: Array  # of those, the attempts that reached their goal


class GoalAssignment(NamedTuple):
    """The current goal of each environment. Arrays are [num_envs, ...]."""

    is_attempt_start: Array  # whether a goal attempt starts at this step
    proposal_index: Array  # the proposed goal that a starting attempt uses
    goal: Array


class GoalSampler(Component):
    """Proposes goals after each rollout, and optionally sets subgoals at each step.

    Attributes:
        proposal_count: Number of goals proposed after each rollout.
    """

    proposal_count: PositiveInt = eqx.field(default=32, kw_only=True)

    @abstractmethod
    def init(self, context: InitContext, goal_metric: GoalMetric) -> Any: ...

    @abstractmethod
    def propose_goals(
        self, state: Any, inputs: GoalSamplerInputs, goal_count: int, key: Array
    ) -> tuple[Any, Array]:
        """Return (state, goals [goal_count, coordinates]). Each attempt samples 1 of the goals."""

    def init_carry(self, context: InitContext) -> Any:
        """Return the initial per-environment carry of `select_subgoal`."""
        return ()

    def select_subgoal(
        self,
        state: Any,
        goal_metric: GoalMetric,
        carry: Any,
        timestep: TimeStep,
        assignment: GoalAssignment,
    ) -> tuple[Any, Array]:
        """Return (carry, each environment's current subgoal [num_envs, coordinates])."""
        return carry, assignment.goal


class NoveltyQueueState(NamedTuple):
    rnd_state: RNDState
    states: Observation
    is_filled: ArrayLike


class NoveltyQueue(GoalSampler):
    """Samples from the states with the largest RND error, by a softmax (Li and Chen, 2020).

    Choices that the paper leaves open: the queue is rescored after every rollout; among states
    within the goal radius of each other, only the most novel is kept; and errors are divided by
    their maximum.

    Attributes:
        rnd: The novelty estimator.
        size: Number of states in the queue.
        temperature: Softmax temperature of the normalized errors.
        use_full_observation: Whether RND reads the whole observation, or only the fields of the
            goal space.
    """

    rnd: RND = RND(waves=True)
    size: PositiveInt = 100
    temperature: PositiveFloat = 0.2
    use_full_observation: bool = False

    def init(self, context: InitContext, goal_metric: GoalMetric) -> NoveltyQueueState:
        fields = context.spec.observations if self.use_full_observation else goal_metric.fields
        rnd_state = self.rnd.init(context._replace(spec=replace(context.spec, observations=fields)))
        probe_observations = context.probe_observations
        indices = context.rng.integers(context.probe_rollout.outcome.reward.size, size=self.size)
        states = {
            field.name: probe_observations[field.name][indices]
            for field in fields + goal_metric.fields
        }
        return NoveltyQueueState(rnd_state, states, np.ones(self.size, bool))

    def propose_goals(
        self, state: NoveltyQueueState, inputs: GoalSamplerInputs, goal_count: int, key: Array
    ) -> tuple[NoveltyQueueState, Array]:
        next_observation = {name: inputs.next_observation[name] for name in state.states}
        queue_errors = jnp.where(
            state.is_filled, self.rnd.compute_error(state.rnd_state, state.states), -1.0
        )
        rnd_state, new_errors = self.rnd.train_predictor(state.rnd_state, next_observation)
        states = jax.tree.map(
            lambda *arrays: jnp.concatenate(arrays), state.states, next_observation
        )
        error = jnp.concatenate([queue_errors, new_errors])
        points = inputs.goal_metric.compute_coordinates(states)
        is_earlier = np.tri(len(error), k=-1, dtype=bool)
        is_outranked = (error > error[:, None]) | ((error == error[:, None]) & is_earlier)
        is_nearby = inputs.goal_metric.has_reached_goal(points[:, None], points)
        is_duplicate = (is_nearby & is_outranked).any(-1)
        error, kept_indices = jax.lax.top_k(jnp.where(is_duplicate, -1.0, error), self.size)
        logits = jnp.where(error < 0, -jnp.inf, error / (self.temperature * error[0] + 1e-20))
        goals = points[kept_indices][jax.random.categorical(key, logits, shape=(goal_count,))]
        return NoveltyQueueState(rnd_state, tree_take(states, kept_indices), error >= 0), goals


class SkewFit(GoalSampler):
    """Samples replay states in proportion to density^-skew (Pong et al., 2020).

    Deviation from the paper: the density is a kernel estimate in the goal space, not that of a
    variational autoencoder.

    Attributes:
        skew: Exponent of the inverse density. 0 samples uniformly.
        sample_count: Number of replay states in the density estimate.
    """

    skew: NonNegativeFloat = 1.0
    sample_count: PositiveInt = 512

    def init(self, context: InitContext, goal_metric: GoalMetric) -> None:
        return None

    def propose_goals(
        self, state: None, inputs: GoalSamplerInputs, goal_count: int, key: Array
    ) -> tuple[None, Array]:
        sample_key, choice_key = jax.random.split(key)
        points, density = sample_goals_with_density(inputs, self.sample_count, sample_key)
        logits = -self.skew * jnp.log(density)
        return None, points[jax.random.categorical(choice_key, logits, shape=(goal_count,))]


class MEGAState(NamedTuple):
    cutoff_steps: ArrayLike
    attempt_count: ArrayLike
    success_count: ArrayLike


class MEGA(GoalSampler):
    """Selects the lowest-density candidate among those estimated reachable (Pitis et al., 2020).

    A candidate is reachable if its estimated step count is at most a cutoff. Per 10 goal attempts,
    the cutoff increases by 1 step if at least 70% succeeded, and decreases by 1 if at most 30% did.

    Attributes:
        candidate_count: Number of candidates per proposed goal.
        sample_count: Number of replay states in the density estimate.
    """

    candidate_count: PositiveInt = 100
    sample_count: PositiveInt = 512

    def init(self, context: InitContext, goal_metric: GoalMetric) -> MEGAState:
        return MEGAState(np.float32(3), np.float32(0), np.float32(0))

    def propose_goals(
        self, state: MEGAState, inputs: GoalSamplerInputs, goal_count: int, key: Array
    ) -> tuple[MEGAState, Array]:
        sample_key, choice_key = jax.random.split(key)
        points, density = sample_goals_with_density(inputs, self.sample_count, sample_key)
        estimated_steps = inputs.estimate_steps(points)
        attempt_count = state.attempt_count + inputs.attempt_count
        success_count = state.success_count + inputs.success_count
        should_adjust = attempt_count >= 10
        should_increase = success_count >= 0.7 * attempt_count
        change = 1.0 * should_increase - (success_count <= 0.3 * attempt_count)
        cutoff_steps = jnp.clip(
            state.cutoff_steps + should_adjust * change * attempt_count / 10,
            estimated_steps.min(),
            estimated_steps.max(),
        )
        # Densities are at most 1, so if all candidates exceed the cutoff, the nearest is chosen.
        cost = jnp.where(estimated_steps <= cutoff_steps, density, 1 + estimated_steps)
        candidates = jax.random.randint(
            choice_key, (goal_count, self.candidate_count), 0, self.sample_count
        )
        best_indices = candidates[np.arange(goal_count), cost[candidates].argmin(-1)]
        state = MEGAState(
            cutoff_steps, attempt_count * ~should_adjust, success_count * ~should_adjust
        )
        return state, points[best_indices]


def sample_goals_with_density(
    inputs: GoalSamplerInputs, sample_count: int, key: Array
) -> tuple[Array, Array]:
    """Sample replay states, and return their coordinates and Gaussian kernel densities.

    The kernel bandwidth is the goal radius.
    """
    goal_metric, buffer = inputs.goal_metric, inputs.buffer
    observations = buffer.get_observations(*buffer.sample_positions(key, sample_count))
    points = goal_metric.compute_coordinates(observations)
    scaled_distances = goal_metric.compute_distance(points[:, None], points) / goal_metric.radius
    return points, jnp.exp(-0.5 * scaled_distances**2).mean(-1)
