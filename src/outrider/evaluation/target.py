"""`Target`: the criterion for solving a task."""

import math
from dataclasses import dataclass

from outrider.config.run_config import RunConfig
from outrider.evaluation.episodes import EvaluationResult

_RELATIVE_TOLERANCE = 1e-6  # float32 rewards can sum to 0.98999999 for a return of 0.99
_WIDENING_ERRORS = 1.5


@dataclass(frozen=True)
class Target:
    """Thresholds that must all be reached. A target with neither threshold is never met."""

    mean_return: float | None
    success_rate: float | None
    origin: str = "as asked"

    @classmethod
    def from_config(
        cls, config: RunConfig, reward_threshold: float | None, is_success_reported: bool
    ) -> Target:
        if user_target := cls(config.target_return, config.target_success):
            return user_target
        if reward_threshold is not None:
            return cls(float(reward_threshold), None, "the environment's reward threshold")
        if is_success_reported:
            return cls(None, 0.9, "as the environment reports success")
        return cls(None, None)

    def __bool__(self) -> bool:
        return self.mean_return is not None or self.success_rate is not None

    def __str__(self) -> str:
        if not self:
            return "none, so the whole budget is spent"
        parts = [f"a mean return of {self.mean_return:g}"] if self.mean_return is not None else []
        if self.success_rate is not None:
            parts.append(f"{100 * self.success_rate:g}% success")
        return f"{' and '.join(parts)} ({self.origin})"

    def is_met(
        self,
        evaluation: EvaluationResult,
        standard_errors: float = 0.0,
        episode_fraction: float = 1.0,
    ) -> bool:
        """Return whether `evaluation` exceeds the target by `standard_errors` standard errors.

        If it has only `episode_fraction` of the intended episodes, the margin widens by `1.5 * (1 -
        sqrt(episode_fraction))` standard errors: 1.5 times the part of the standard error that the
        missing episodes would have removed.
        """
        extra_errors = _WIDENING_ERRORS * (1 - math.sqrt(min(episode_fraction, 1.0)))
        mean_return = (
            evaluation.mean_return - (standard_errors + extra_errors) * evaluation.return_error
        )
        mean_return += _RELATIVE_TOLERANCE * abs(mean_return)
        success_rate = evaluation.success_rate - standard_errors * evaluation.success_error
        success_rate -= extra_errors * _get_smoothed_success_error(evaluation)
        return (
            bool(self)
            and (self.mean_return is None or mean_return >= self.mean_return)
            and (self.success_rate is None or success_rate >= self.success_rate)
        )

    def is_clearly_missed(
        self, evaluation: EvaluationResult, max_episode_return: float, standard_errors: float
    ) -> bool:
        """Return whether `evaluation` misses the target by `standard_errors` standard errors.

        Each standard error is at least the change that one more episode could cause.
        `max_episode_return` is the highest return observed in any episode.
        """
        if self.mean_return is not None:
            return_gap = max(max_episode_return, self.mean_return) - evaluation.mean_return
            error = max(evaluation.return_error, return_gap / evaluation.episodes)
            if evaluation.mean_return + standard_errors * error < self.mean_return:
                return True
        rate_margin = standard_errors * _get_smoothed_success_error(evaluation)
        return evaluation.success_rate + rate_margin < (self.success_rate or 0.0)

    def is_clearly_better(self, first: EvaluationResult, second: EvaluationResult) -> bool:
        """Return whether `first` exceeds `second` by 2 standard errors, in `get_sort_key` order."""
        first_rate, first_return = self.get_sort_key(first)
        second_rate, second_return = self.get_sort_key(second)
        rate_error = math.hypot(first.success_error, second.success_error)
        if abs(first_rate - second_rate) > 2 * rate_error:
            return first_rate > second_rate
        return_error = math.hypot(first.return_error, second.return_error)
        return first_return - second_return > 2 * return_error

    def get_sort_key(self, evaluation: EvaluationResult) -> tuple[float, float]:
        """Order policies by success rate, capped at the target's, and then by mean return."""
        return min(evaluation.success_rate, self.success_rate or 0.0), evaluation.mean_return

    def compute_progress(self, evaluation: EvaluationResult, min_return: float) -> float:
        """Return the progress toward the target in [0, 1]. A return of `min_return` gives 0."""
        fractions = []
        if self.success_rate:
            fractions.append(evaluation.success_rate / self.success_rate)
        if self.mean_return is not None:
            return_range = self.mean_return - min_return
            fractions.append(
                (evaluation.mean_return - min_return) / return_range if return_range > 0 else 1.0
            )
        return min(max(min(fractions, default=0.0), 0.0), 1.0)


def _get_smoothed_success_error(evaluation: EvaluationResult) -> float:
    """Return the standard error with Laplace smoothing, which is positive at rates 0 and 1."""
    episode_count = evaluation.episodes + 2
    rate = (evaluation.success_rate * evaluation.episodes + 1) / episode_count
    return math.sqrt(rate * (1 - rate) / episode_count)
