"""Episode results and the rule for success. This module does not import JAX."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from outrider.core.types import StepResult
from outrider.envs.observations import SUCCESS_UNREPORTED

_GOAL_REWARD_FACTOR = 2.0


@dataclass(frozen=True)
class EvaluationResult:
    """Summary statistics of evaluation episodes. The means are NaN if `episodes` is 0.

    Attributes:
        mean_return: Mean undiscounted return.
        return_error: Standard error of `mean_return`.
        success_rate: Fraction of successful episodes.
        mean_length: Mean episode length in steps.
        episodes: Number of episodes.
        success_defined: Whether the environment, the `success` function or the target defines
            success.
        cut_episodes: Number of episodes truncated at a default limit, which neither the user nor
            the environment set.
    """

    mean_return: float
    return_error: float
    success_rate: float
    mean_length: float
    episodes: int
    success_defined: bool = True
    cut_episodes: int = 0

    @property
    def success_error(self) -> float:
        """The binomial standard error of `success_rate`."""
        return math.sqrt(self.success_rate * (1 - self.success_rate) / max(self.episodes, 1))

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a dictionary, with None in place of NaN."""
        return {name: None if math.isnan(value) else value for name, value in vars(self).items()}

    def __str__(self) -> str:
        if not self.episodes:
            return "no time for an evaluation"
        success_text = f", {self.success_rate:.0%} success" if self.success_defined else ""
        truncation_text = f" ({self.cut_episodes} truncated)" if self.cut_episodes else ""
        return (
            f"mean return {self.mean_return:.4g} ± {self.return_error:.2g}{success_text} "
            f"over {self.episodes} episodes{truncation_text}"
        )


NO_EVALUATION = EvaluationResult(math.nan, math.nan, math.nan, math.nan, 0, success_defined=False)


class SuccessRule(NamedTuple):
    """The definition of success, inferred from the steps observed so far.

    If the environment has reported success, its reports are used. Otherwise an episode succeeds if
    it terminates with a positive reward above `2 * max_nonterminal_reward`.
    """

    is_reported: bool = False
    max_nonterminal_reward: float = 0.0

    def merge(self, other: SuccessRule) -> SuccessRule:
        reward = max(self.max_nonterminal_reward, other.max_nonterminal_reward)
        return SuccessRule(self.is_reported or other.is_reported, reward)

    @classmethod
    def from_step_result(cls, step_result: StepResult) -> SuccessRule:
        reward = step_result.reward.max(initial=0.0, where=~step_result.terminated)
        return cls(bool((step_result.success != SUCCESS_UNREPORTED).any()), float(reward))


class EpisodeResults(NamedTuple):
    """Per-episode results. Each field has shape [episode_count]."""

    returns: np.ndarray
    lengths: np.ndarray
    success_flags: np.ndarray  # 1, 0 or SUCCESS_UNREPORTED
    terminal_rewards: np.ndarray  # the last step's reward if it terminated, else 0

    def select(self, indices: np.ndarray | slice) -> EpisodeResults:
        return EpisodeResults(*(values[indices] for values in self))

    def summarize(self, success_rule: SuccessRule) -> EvaluationResult:
        if not (episode_count := len(self.returns)):
            return NO_EVALUATION
        is_reported = success_rule.is_reported or bool(
            (self.success_flags != SUCCESS_UNREPORTED).any()
        )
        goal_threshold = _GOAL_REWARD_FACTOR * success_rule.max_nonterminal_reward
        is_success = (
            self.success_flags > 0 if is_reported else self.terminal_rewards > goal_threshold
        )
        return EvaluationResult(
            mean_return=float(self.returns.mean()),
            return_error=float(self.returns.std() / math.sqrt(max(episode_count - 1, 1))),
            success_rate=float(is_success.mean()),
            mean_length=float(self.lengths.mean()),
            episodes=episode_count,
            success_defined=is_reported,
        )
