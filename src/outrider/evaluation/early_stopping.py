"""The rule that ends a test before all of its episodes have run."""

from dataclasses import dataclass, replace

import numpy as np

from outrider.evaluation.episodes import EpisodeResults, SuccessRule
from outrider.evaluation.target import Target

MIN_TEST_EPISODES = 10
_CHECK_EPISODE_COUNTS = (MIN_TEST_EPISODES, 20, 40, 60)


@dataclass
class EarlyStopping:
    """An `EvaluationLimits.stop_rule` for one test.

    The test stops with the first 10, 20, 40 or 60 episodes, if they miss `target` by
    `standard_errors` or one of them has `max_episode_length`. With `may_abort`, it also stops with
    no episodes, and sets `is_aborted`, once the completed ones decide a miss. Those are the
    shortest, so they would be a biased result.

    `success_rule` and `max_episode_return` are those of earlier evaluations.
    """

    target: Target
    standard_errors: float
    max_episode_length: float
    success_rule: SuccessRule
    max_episode_return: float
    may_abort: bool = False
    is_aborted: bool = False

    def __call__(
        self, episodes: EpisodeResults, has_ended: np.ndarray, success_rule: SuccessRule
    ) -> int | None:
        self.success_rule = self.success_rule.merge(success_rule)
        prefix_length = int(np.logical_and.accumulate(has_ended).sum())
        for count in _CHECK_EPISODE_COUNTS:
            if count <= prefix_length and self._is_clearly_missed(episodes.select(slice(count))):
                return count
        self.is_aborted = self.may_abort and self._is_missed_in_best_case(episodes, has_ended)
        return 0 if self.is_aborted else None

    def _is_clearly_missed(self, episodes: EpisodeResults) -> bool:
        max_return = max(self.max_episode_return, episodes.returns.max())
        return episodes.lengths.max() >= self.max_episode_length or self.target.is_clearly_missed(
            episodes.summarize(self.success_rule), max_return, self.standard_errors
        )

    def _is_missed_in_best_case(self, episodes: EpisodeResults, has_ended: np.ndarray) -> bool:
        """Return whether the target is missed even if all active episodes end like the best yet."""
        active_fraction = 1 - has_ended.mean()
        # Once most episodes have ended, aborting saves too little to risk rejecting a good policy.
        if len(has_ended) < MIN_TEST_EPISODES or active_fraction < 0.5:
            return False
        completed = episodes.select(has_ended)
        evaluation = completed.summarize(self.success_rule)
        return_gap = max(self.max_episode_return, completed.returns.max()) - evaluation.mean_return
        best_case = replace(
            evaluation,
            mean_return=evaluation.mean_return + active_fraction * return_gap,
            success_rate=1 - (1 - evaluation.success_rate) * (1 - active_fraction),
        )
        return not self.target.is_met(best_case)
