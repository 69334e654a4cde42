"""Detection of plateaus in the return, the success rate and the state coverage."""

import math
from dataclasses import dataclass

from outrider.core.interfaces import Component
from outrider.core.plateau import PlateauTimer
from outrider.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.evaluation.episodes import EvaluationResult
from outrider.evaluation.target import Target


class PlateauCriteria(Component):
    """What counts as an improvement during training.

    Attributes:
        min_episodes: Recent training episodes that are needed before their score counts.
        min_gap_fraction: A score improves if it closes this fraction of the gap to the target.
            Without a target, the fraction is of the gain so far.
        min_growth_fraction: A score also improves if it adds this fraction of the gain so far.
        min_coverage_factor: Growth in the number of visited states that is an improvement.
        timeout_growth_fraction: The timeout grows by this fraction of the steps up to the last
            improvement.
    """

    min_episodes: PositiveInt = 16
    min_gap_fraction: NonNegativeFloat = 0.05
    min_growth_fraction: NonNegativeFloat = 0.5
    min_coverage_factor: PositiveFloat = 1.5
    timeout_growth_fraction: NonNegativeFloat = 0.3


@dataclass
class PlateauDetector(PlateauTimer):
    """Tracks the last improvement in score or coverage. All fields are numbers, for checkpoints."""

    plateau_count: float = 0
    initial_score: float = math.nan  # mean return, or success rate if that is the target
    best_score: float = -math.inf
    state_count: float = 0

    def update(
        self,
        step_count: int,
        recent_result: EvaluationResult | None,
        state_count: float,
        target: Target,
        criteria: PlateauCriteria = PlateauCriteria(),
    ) -> None:
        self.step_count += step_count
        if state_count > criteria.min_coverage_factor * self.state_count:
            self.state_count = state_count
            self.restart()
        if recent_result is None or recent_result.episodes < criteria.min_episodes:
            return
        score, standard_error = recent_result.mean_return, recent_result.return_error
        target_score = target.mean_return
        if target_score is None and target.success_rate is not None:
            score, standard_error = recent_result.success_rate, recent_result.success_error
            target_score = target.success_rate
        if math.isnan(self.initial_score):
            self.initial_score = self.best_score = score
        total_gain = self.best_score - self.initial_score
        score_gap = total_gain if target_score is None else target_score - self.best_score
        # Noise biases `best_score` upward, so an improvement must exceed it by a margin.
        min_gain = max(standard_error / 2, criteria.min_gap_fraction * score_gap)
        # With survival rewards, returns grow geometrically and long stay far below the target.
        min_growth = max(2 * standard_error, criteria.min_growth_fraction * total_gain)
        if score > self.best_score + min(min_gain, min_growth):
            self.best_score = score
            self.restart()

    def check_plateau(
        self, timeout_steps: int, criteria: PlateauCriteria = PlateauCriteria()
    ) -> bool:
        """Return whether the timer has expired. If so, restart it and double `timeout_steps`."""
        base_timeout = timeout_steps * 2**self.plateau_count
        if not self.has_expired(base_timeout, criteria.timeout_growth_fraction):
            return False
        self.plateau_count += 1
        self.restart()
        return True
