"""Running statistics of training episodes."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from outrider.core.types import Metrics, Rollout, StepResult
from outrider.envs.observations import SUCCESS_UNREPORTED
from outrider.evaluation.episodes import EpisodeResults, EvaluationResult, SuccessRule

_RECENT_EPISODE_COUNT = 64


class IterationResult(NamedTuple):
    """What one iteration of a trainer did."""

    metrics: Metrics
    step_count: int = 0  # over all instances, including search and replayed actions
    step_result: StepResult | None = None  # [time, envs], of the instances with default resets
    # Of a search: steps from the start of the iteration to its reward. Negative if it was earlier.
    first_reward_offset: int | None = None
    has_restarted_episodes: bool = False
    is_new_policy: bool = False  # earlier episodes no longer measure the policy
    should_evaluate: bool = False  # the policy should be evaluated immediately
    should_switch_stage: bool = False  # the method appears unsuited to the task
    rollout: Rollout | None = None  # of all instances


@dataclass
class StageEpisodes:
    """The training episodes of one stage of a schedule."""

    active: list[list[float]] = field(default_factory=list)  # [envs, 2]: return and length so far
    recent: list[list[float]] = field(default_factory=list)  # rows of `EpisodeResults`' fields

    def restart_where(self, is_restarted: np.ndarray) -> None:
        for env_index in np.flatnonzero(is_restarted) if self.active else ():
            self.active[env_index] = [0.0, 0.0]

    def add_steps(self, step_result: StepResult) -> np.ndarray:
        """Add steps [time, envs], and return the rows of the episodes that they complete."""
        reward, done = step_result.reward, step_result.done
        increments = np.stack([reward, np.ones_like(reward)], -1)
        totals = np.array(self.active or 0.0) + increments.cumsum(0, np.float64)
        # Subtract the totals at the end of each instance's previous episode.
        end_indices = np.maximum.accumulate(np.where(done, np.arange(1, len(done) + 1)[:, None], 0))
        zeros = np.zeros_like(totals[:1])
        totals_at_end = np.concatenate([zeros, totals])[end_indices, np.arange(done.shape[1])]
        episode_totals = totals - np.concatenate([zeros, totals_at_end[:-1]])
        terminal_rewards = (reward * step_result.terminated)[done]
        rows = np.column_stack([episode_totals[done], step_result.success[done], terminal_rewards])
        self.active = (totals[-1] - totals_at_end[-1]).tolist()
        recent = self.recent + rows[-_RECENT_EPISODE_COUNT:].tolist()
        self.recent = recent[-_RECENT_EPISODE_COUNT:]
        return rows


@dataclass
class EpisodeStatistics:
    """Counters and recent episodes. All fields are JSON-serializable, for checkpoints."""

    baseline_reward: float
    step_count: int = 0
    episode_count: int = 0
    first_reward_step: int | None = None
    is_success_reported: bool = False
    max_episode_length: int = 0  # over completed episodes
    max_nonterminal_reward: float = 0.0
    episodes: StageEpisodes = field(default_factory=StageEpisodes)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> EpisodeStatistics:
        return replace(cls(**data), episodes=StageEpisodes(**data["episodes"]))

    @property
    def success_rule(self) -> SuccessRule:
        return SuccessRule(self.is_success_reported, self.max_nonterminal_reward)

    def add_iteration(self, result: IterationResult) -> None:
        start_step = self.step_count
        if result.is_new_policy:
            self.episodes.recent = []
        if result.has_restarted_episodes:
            self.restart_episodes()
        if result.first_reward_offset is not None:
            self.first_reward_step = (
                self.first_reward_step or start_step + result.first_reward_offset
            )
        if result.step_result is not None:
            self.add_steps(result.step_result)
        self.step_count = start_step + result.step_count

    def add_steps(self, step_result: StepResult) -> None:
        """Add a rollout's step results, with leading axes [time, num_envs]."""
        if self.first_reward_step is None:
            is_rewarded = compute_rewarded_mask(step_result, self.baseline_reward)
            if is_rewarded.any():
                self.first_reward_step = self.step_count + int(is_rewarded.argmax()) + 1
        completed = self.episodes.add_steps(step_result)
        success_rule = self.success_rule.merge(SuccessRule.from_step_result(step_result))
        self.is_success_reported, self.max_nonterminal_reward = success_rule
        self.max_episode_length = int(completed[:, 1].max(initial=self.max_episode_length))
        self.episode_count += len(completed)
        self.step_count += step_result.reward.size

    def restart_episodes(self) -> None:
        self.episodes.active = []

    def swap_episodes(self, episodes: StageEpisodes) -> StageEpisodes:
        """Continue with another stage's `episodes`, and return the current ones."""
        previous, self.episodes = self.episodes, episodes
        return previous

    def summarize_recent_episodes(self) -> EvaluationResult | None:
        """Summarize the last 64 training episodes, which include exploratory actions."""
        if not self.episodes.recent:
            return None
        return EpisodeResults(*np.array(self.episodes.recent).T).summarize(self.success_rule)


def compute_rewarded_mask(step_result: StepResult, baseline_reward: float) -> np.ndarray:
    reward = step_result.reward
    is_rewarded: np.ndarray = (reward > 0) | (step_result.success > 0)
    # If every step has negative reward and success is unreported, early termination is the reward.
    if baseline_reward < 0 and (reward[~step_result.terminated] < 0).all():
        is_early_termination = (
            step_result.terminated
            & ~step_result.truncated
            & (step_result.success == SUCCESS_UNREPORTED)
        )
        is_rewarded |= is_early_termination & (reward >= baseline_reward)
    return is_rewarded
