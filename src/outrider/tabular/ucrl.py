"""Optimistic planners for finite MDPs: UCRL2 and UCRL-V."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from outrider.core.validation import Fraction, PositiveFloat, PositiveInt
from outrider.tabular.mdp_statistics import (
    MDPStatistics,
    append_terminal_value,
    compute_greedy_policy,
    run_value_iteration,
)
from outrider.tabular.planner import Planner, PlanningProblem


class ProblemSize(NamedTuple):
    state_count: int
    action_count: int
    step_count: int


class ExtendedValueIteration(Planner):
    """Plans in the most optimistic MDP within the confidence bounds.

    Reward bounds are computed with the reward range normalized to [0, 1]. Next states are ranked by
    value, and the top j together receive their empirical probability plus the transition bound.

    Attributes:
        delta: Failure probability of the confidence bounds.
        width: Multiplier of all bounds. 1 gives the paper's bounds, which are very wide.
        max_sweeps: Limit on the sweeps of one plan. The next plan continues from its values.
    """

    delta: Fraction = 0.05
    width: PositiveFloat = 1.0
    max_sweeps: PositiveInt = 200

    @abstractmethod
    def compute_reward_bound(
        self, variance: np.ndarray, visit_counts: np.ndarray, problem_size: ProblemSize
    ) -> np.ndarray: ...

    @abstractmethod
    def compute_transition_bound(
        self, mass: np.ndarray, visit_counts: np.ndarray, problem_size: ProblemSize
    ) -> np.ndarray: ...

    def compute_plan(self, problem: PlanningProblem) -> tuple[np.ndarray, np.ndarray]:
        statistics, discount, values, _ = problem
        problem_size = _get_problem_size(statistics)
        min_reward, max_reward = statistics.reward_range.astype(float)
        visit_counts = np.maximum(statistics.visit_counts, 1.0)
        reward_span = max_reward - min_reward
        variance = statistics.reward_squared_deviations / visit_counts / reward_span**2
        normalized_bound = self.compute_reward_bound(variance, visit_counts, problem_size)
        reward_bound = self.width * reward_span * normalized_bound
        optimistic_reward = np.where(
            statistics.visit_counts > 0,
            np.minimum(statistics.reward_mean + reward_bound, max_reward),
            max_reward,
        )
        compute_expectation = self.make_optimistic_expectation(statistics)

        def sweep(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            q_values = optimistic_reward + discount * compute_expectation(values)
            return q_values, np.where(statistics.action_mask, q_values, -np.inf).max(-1)

        tolerance = reward_span / problem_size.step_count**0.5
        q_values, values = run_value_iteration(
            sweep, values, statistics.has_terminal_transitions, tolerance, self.max_sweeps
        )
        return compute_greedy_policy(q_values, statistics), values

    def make_optimistic_expectation(
        self, statistics: MDPStatistics
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a map from values [states] to optimistic next-state values [states, actions]."""
        pair_index, next_state, transition_count = statistics.transition_counts.T
        visit_counts = statistics.visit_counts.ravel().astype(float)
        problem_size = _get_problem_size(statistics)
        pair_visit_counts = visit_counts[pair_index]
        has_terminal_transitions = statistics.has_terminal_transitions
        cumulative_offset = (visit_counts.cumsum() - visit_counts)[pair_index]
        is_same_pair = np.diff(pair_index, prepend=-1) == 0

        def add_bound(mass: np.ndarray, pair_visit_counts: np.ndarray) -> np.ndarray:
            bound = self.compute_transition_bound(mass, pair_visit_counts, problem_size)
            return np.minimum(mass + self.width * bound, 1)

        best_state_mass = np.where(
            visit_counts > 0, add_bound(0 * visit_counts, np.maximum(visit_counts, 1)), 1
        )

        def compute_expectation(values: np.ndarray) -> np.ndarray:
            next_values = append_terminal_value(values)[next_state]
            order = np.lexsort((-next_values, pair_index)) if is_same_pair.any() else slice(None)
            cumulative_count = transition_count[order].cumsum() - cumulative_offset
            cumulative_mass = add_bound(cumulative_count / pair_visit_counts, pair_visit_counts)
            previous_mass, initial_mass = np.roll(cumulative_mass, 1), best_state_mass[pair_index]
            probability = cumulative_mass - np.where(is_same_pair, previous_mass, initial_mass)
            max_value = max(values.max(), 0) if has_terminal_transitions else values.max()
            weighted_values = probability * next_values[order]
            observed_value = np.bincount(pair_index, weighted_values, len(visit_counts))
            expectation = best_state_mass * max_value + observed_value
            return expectation.reshape(statistics.visit_counts.shape)

        return compute_expectation


class UCRL2(ExtendedValueIteration):
    """Extended value iteration with Hoeffding bounds (Jaksch, Ortner and Auer, 2010)."""

    def compute_reward_bound(
        self, variance: np.ndarray, visit_counts: np.ndarray, problem_size: ProblemSize
    ) -> np.ndarray:
        state_count, action_count, step_count = problem_size
        log_term = np.log(2 * state_count * action_count * step_count / self.delta)
        return np.sqrt(7 * log_term / (2 * visit_counts))

    def compute_transition_bound(
        self, mass: np.ndarray, visit_counts: np.ndarray, problem_size: ProblemSize
    ) -> np.ndarray:
        state_count, action_count, step_count = problem_size
        log_term = np.log(2 * action_count * step_count / self.delta)
        return np.sqrt(14 * state_count * log_term / visit_counts) / 2


class UCRLV(ExtendedValueIteration):
    """Extended value iteration with empirical Bernstein bounds.

    The bound is sqrt(2 v L / n) + 7 L / (3 n), for variance v, visit count n and log term L. It
    replans once the visit counts have doubled on average (Tossou, Basu and Dimitrakakis, 2019).
    """

    def should_replan(
        self, counts_at_plan: np.ndarray, new_counts: np.ndarray, has_episode_ended: bool
    ) -> bool:
        return bool((new_counts / np.maximum(counts_at_plan, 1)).sum() >= 1)

    def compute_reward_bound(
        self, variance: np.ndarray, visit_counts: np.ndarray, problem_size: ProblemSize
    ) -> np.ndarray:
        return self._compute_bernstein_bound(variance, visit_counts, 4, problem_size)

    def compute_transition_bound(
        self, mass: np.ndarray, visit_counts: np.ndarray, problem_size: ProblemSize
    ) -> np.ndarray:
        state_count, _, _ = problem_size
        variance = mass * (1 - mass)
        return self._compute_bernstein_bound(variance, visit_counts, 8 * state_count, problem_size)

    def _compute_bernstein_bound(
        self,
        variance: np.ndarray,
        visit_counts: np.ndarray,
        union_bound_factor: int,
        problem_size: ProblemSize,
    ) -> np.ndarray:
        state_count, action_count, step_count = problem_size
        event_count = 2 * union_bound_factor * state_count * action_count
        log_term = np.log(event_count * np.log(2 * step_count) / self.delta)
        return np.sqrt(2 * variance * log_term / visit_counts) + 7 * log_term / (3 * visit_counts)


def _get_problem_size(statistics: MDPStatistics) -> ProblemSize:
    state_count, action_count = statistics.visit_counts.shape
    return ProblemSize(state_count, action_count, max(int(statistics.visit_counts.sum()), 2))
