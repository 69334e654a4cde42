"""The two oracles of the Novelty-Pursuit paper. They are specific to the Empty Room."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.agents.goal_conditioned import GoalReacher, GoalTrainingData
from outrider.core.interfaces import InitContext
from outrider.core.types import Action, Metrics, Observation
from outrider.goals.goal_space import GoalMetric
from outrider.goals.samplers import GoalSampler, GoalSamplerInputs
from outrider.replay.buffer import ReplayBuffer
from outrider.tasks.rooms import GRID_SIZE


class ExactCounts(GoalSampler):
    """Proposes the cells with the lowest nonzero visit counts as goals."""

    def init(self, context: InitContext, goal_metric: GoalMetric) -> np.ndarray:
        return np.zeros((GRID_SIZE, GRID_SIZE), np.int32)

    def propose_goals(
        self, state: Array, inputs: GoalSamplerInputs, goal_count: int, key: Array
    ) -> tuple[Array, Array]:
        x, y = inputs.next_observation["position"].astype(jnp.int32).T
        visits = state.at[x, y].add(1)
        # Noise in [0, 1) breaks ties without reordering different counts.
        scores = jnp.where(visits > 0, jax.random.uniform(key, visits.shape) - visits, -jnp.inf)
        top_scores, cells = jax.lax.top_k(scores.ravel(), goal_count)
        cells = jnp.where(top_scores > -jnp.inf, cells, cells[0])
        return visits, jnp.stack(jnp.divmod(cells, GRID_SIZE), -1).astype(jnp.float32)


class ShortestPathOracle(GoalReacher):
    """Follows a shortest path through the Empty Room, sampled uniformly among all shortest paths.

    It takes 4-directional moves, each of which counts as an environment step.
    """

    def init(self, context: InitContext, goal_metric: GoalMetric, buffer: ReplayBuffer) -> None:
        return None

    def act(
        self, state: None, observation: Observation, point: Array, goal: Array, key: Array
    ) -> tuple[Action, Array]:
        offset = goal - point
        remaining_steps = jnp.concatenate([offset, -offset], -1).clip(0)  # east, south, west, north
        action = jax.random.categorical(key, jnp.log(remaining_steps + 1e-9))
        return Action(action[:, None], offset[:, :0]), jax.nn.one_hot(action, 4)

    def estimate_steps_to_goal(
        self, state: None, observation: Observation, point: Array, goal: Array
    ) -> Array:
        return jnp.abs(goal - point).sum(-1)

    def learn(self, state: None, data: GoalTrainingData, key: Array) -> tuple[Any, Metrics]:
        return None, {}
