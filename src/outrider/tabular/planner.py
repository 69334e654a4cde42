"""The interface of planners for finite MDPs."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from outrider.core.interfaces import Component
from outrider.tabular.mdp_statistics import MDPStatistics


class PlanningProblem(NamedTuple):
    statistics: MDPStatistics
    discount: float
    values: np.ndarray  # [states]: from the previous plan, as a warm start
    rng: np.random.Generator


class Planner(Component):
    @property
    def is_plan_deployable(self) -> bool:
        """Whether the plan is also the returned policy. False for a plan that explores."""
        return False

    def should_replan(
        self, counts_at_plan: np.ndarray, new_counts: np.ndarray, has_episode_ended: bool
    ) -> bool:
        """Return True if any state-action visit count has doubled since the last plan.

        Args:
            counts_at_plan: Visit counts [states, actions] when the last plan was computed.
            new_counts: Visits [states, actions] since then.
            has_episode_ended: Whether an episode ended in the latest rollout.
        """
        return bool((new_counts >= np.maximum(counts_at_plan, 1)).any())

    @abstractmethod
    def compute_plan(self, problem: PlanningProblem) -> tuple[np.ndarray, np.ndarray]:
        """Return (policy [states, actions], values [states])."""
