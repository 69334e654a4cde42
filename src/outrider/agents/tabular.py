"""The model-based agent for finite MDPs, which replans from visit statistics."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from outrider.agents.rollout_agent import RolloutAgent
from outrider.core.errors import OutriderError
from outrider.core.interfaces import InitContext
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, ArrayLike, Metrics, Rollout, TimeStep
from outrider.core.validation import FloatNotNaN, Fraction, PositiveInt
from outrider.networks.table_policy import TablePolicyModel, hash_observation
from outrider.tabular.mdp_statistics import MDPStatistics, PaddedMDPStatistics, solve_empirical_mdp
from outrider.tabular.planner import Planner, PlanningProblem

_MAX_UNIQUE_FRACTION = 0.9  # limit on distinct real-valued observations in the probe rollout


class TabularAgentState(NamedTuple):
    policy_model: TablePolicyModel  # executes the current plan
    statistics: PaddedMDPStatistics
    visit_counts_at_plan: ArrayLike  # when the current plan was computed
    values: ArrayLike
    seed: ArrayLike


class TabularAgent(RolloutAgent):
    """Counts transitions and replans on the host, between rollouts.

    The returned policy is optimal for the empirical MDP and does not explore. A risk-averse planner
    returns its own plan instead.

    Attributes:
        planner: Computes the behavior policy, such as `PSRL` or `UCRLV`.
        discount: Discount factor. 1 maximizes the average reward of a task that never terminates.
        best_reward: Assumed maximum reward per step, until a higher reward is observed.
        states: Maximum number of distinct states.
        num_envs: Number of parallel environments.
        rollout_size: Steps per rollout, summed over all environments.
    """

    planner: Planner
    discount: Fraction = 0.99
    best_reward: FloatNotNaN = 1.0
    states: PositiveInt = 8192
    num_envs: PositiveInt = 8
    rollout_size: PositiveInt = 128

    def init(self, context: InitContext) -> tuple[TabularAgentState, tuple[()]]:
        spec, probe_observations = context.spec, context.probe_observations
        if not spec.action_count:
            raise OutriderError("Tabular methods require a single Discrete action space.")
        has_non_integers = any(
            (probe_observations[field.name] % 1).any() for field in spec.observations
        )
        state_hashes = hash_observation(probe_observations)
        unique_count = len(np.unique(state_hashes))
        if has_non_integers and unique_count > _MAX_UNIQUE_FRACTION * len(state_hashes):
            raise OutriderError(
                "Tabular methods require finitely many states, but the observations are "
                "real-valued and rarely repeat. Discretize them in a wrapper, or use a method "
                "with a network."
            )
        max_state_count = min(self.states, _count_possible_states(spec))
        padded_statistics = PaddedMDPStatistics.create_empty(max_state_count, spec.action_count)
        padded_statistics.padded.reward_range[:] = min(self.best_reward - 1, 0), self.best_reward
        policy_model = TablePolicyModel.make_template(spec, {"table_size": max_state_count})
        # Discarding these samples keeps the results of each seed equal to those of format 1 runs.
        context.rng.standard_normal(
            (max_state_count + spec.action_count, spec.action_count), np.float32
        )
        visit_counts = padded_statistics.padded.visit_counts.copy()
        seed = np.uint32(context.rng.integers(2**32))
        values = np.zeros(max_state_count, np.float32)
        return TabularAgentState(policy_model, padded_statistics, visit_counts, values, seed), ()

    def act(
        self, state: TabularAgentState, carry: Any, timestep: TimeStep, key: Array
    ) -> tuple[Any, Action, Any]:
        distribution = state.policy_model.compute_distribution(timestep.observation)
        return carry, distribution.sample(key), None

    def update_on_host(self, state: TabularAgentState, rollout: Rollout) -> TabularAgentState:
        state, rollout = jax.tree.map(np.array, (state, rollout))
        if self.discount == 1 and rollout.outcome.terminated.any():
            raise OutriderError("discount must be below 1, because the task's episodes terminate.")
        state.statistics.add_rollout(rollout)
        visit_counts = state.statistics.padded.visit_counts
        statistics = _get_planning_statistics(state)
        if not self.planner.should_replan(
            state.visit_counts_at_plan,
            visit_counts - state.visit_counts_at_plan,
            rollout.outcome.done.any(),
        ):
            return state
        values = state.values[: len(statistics.visit_counts)]
        rng = np.random.default_rng([int(state.seed), int(visit_counts.sum())])
        policy, values[:] = self.planner.compute_plan(
            PlanningProblem(statistics, self.discount, values, rng)
        )
        policy_model = _make_policy_model(state, policy)
        return state._replace(policy_model=policy_model, visit_counts_at_plan=visit_counts.copy())

    def learn(
        self, state: TabularAgentState, rollout: Rollout, key: Array
    ) -> tuple[TabularAgentState, Metrics]:
        return state, {}

    def get_policy_model(self, state: TabularAgentState) -> TablePolicyModel:
        state = jax.tree.map(np.asarray, state)
        if self.planner.is_plan_deployable:
            return state.policy_model
        policy = solve_empirical_mdp(_get_planning_statistics(state), self.discount)
        return _make_policy_model(state, policy)


def _count_possible_states(spec: EnvironmentSpec) -> Any:
    """Return the number of states in the observation space, which may be `math.inf`."""
    if any(field.kind != "discrete" for field in spec.policy_fields):
        return math.inf
    return math.prod(count for field in spec.observations for count in field.counts)


def _get_planning_statistics(state: TabularAgentState) -> MDPStatistics:
    """Return statistics of all states if enumerable, else of the visited ones plus 1 unvisited."""
    statistics, table_size = state.statistics, len(state.statistics.state_hashes)
    is_enumerable = _count_possible_states(state.policy_model.spec) == table_size
    return statistics.get_statistics(table_size if is_enumerable else statistics.used_counts[0] + 1)


def _make_policy_model(state: TabularAgentState, policy: np.ndarray) -> TablePolicyModel:
    """Return the table of `policy` [states, actions], restricted to the visited states."""
    state_hashes, (visited_state_count, _), _ = state.statistics
    return TablePolicyModel.from_probabilities(
        state.policy_model.spec, state_hashes, policy[:visited_state_count]
    )
