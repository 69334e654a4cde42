"""Run complete episodes with a fixed policy.

This module does not import JAX, so the benchmarks also evaluate baseline libraries with it.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from outrider.core.deadline import DeadlineExceeded, get_deadline
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Observation, StepResult, TimeStep
from outrider.envs.observations import check_finite
from outrider.envs.vector.base import VectorEnv
from outrider.evaluation.episodes import EpisodeResults, SuccessRule

EVALUATION_BATCH_SIZE = 32  # episodes run in parallel
_IMAGE_BATCH_SIZE = 4  # smaller, because idle instances still cost convolutions
_FIXED_COST_INSTANCES = 6  # the batch size at which both estimates absorb equal errors
_MIN_PARALLEL_SECONDS = 1e-3  # a faster batch is not worth a round trip to a worker
_TIME_MARGIN = 1.2  # multiplies the predicted duration of episodes


def get_max_num_envs(spec: EnvironmentSpec) -> int:
    return _IMAGE_BATCH_SIZE if spec.has_images else EVALUATION_BATCH_SIZE


class BatchPolicy(Protocol):
    def act(
        self, percept: TimeStep, seeds: np.ndarray, elapsed_steps: np.ndarray, is_greedy: np.ndarray
    ) -> Action:
        """Return one action per instance. Every argument has the leading axis [num_envs]."""


@dataclass
class EpisodeCostModel:
    """Running estimates from which the duration of episodes is predicted."""

    seconds_per_step: float  # per instance
    seconds_per_reset: float
    seconds_per_action: float = 3e-4  # per batch of any size, mostly the policy call
    episode_length: float = 1.0

    def predict_seconds(self, episode_count: float, num_envs: int) -> float:
        episode_seconds = self.seconds_per_reset + self.episode_length * self.seconds_per_step
        call_count = self.episode_length * math.ceil(episode_count / num_envs)
        return _TIME_MARGIN * (
            episode_count * episode_seconds + call_count * self.seconds_per_action
        )

    def update_estimates(self, seconds: float, num_envs: int) -> None:
        """Fit the `seconds` of one policy call and one step of `num_envs` instances.

        A batched step also has a fixed cost, such as a round trip to a worker. Normalized least
        mean squares attributes a small batch's excess time mostly to that, and a large batch's to
        its instances. Outliers, such as a first call's compilation, are clipped.
        """
        predicted_seconds = self.seconds_per_action + num_envs * self.seconds_per_step
        error = min(seconds - predicted_seconds, 10 * predicted_seconds + 1e-4)
        instance_fraction = num_envs**2 / (num_envs**2 + _FIXED_COST_INSTANCES**2)
        self.seconds_per_action = max(
            self.seconds_per_action + 0.02 * error * (1 - instance_fraction), 0.0
        )
        self.seconds_per_step = max(
            self.seconds_per_step + 0.02 * error * instance_fraction / num_envs, 0.0
        )


class EvaluationLimits(NamedTuple):
    step_budget: float = math.inf  # total steps after which no new episode starts
    max_episode_length: float = math.inf  # steps after which an episode is truncated
    # Called whenever an episode ends, with the started episodes and a mask of the completed ones.
    # It returns None to continue, or else how many of the first episodes form the result.
    stop_rule: Callable[[EpisodeResults, np.ndarray, SuccessRule], int | None] = lambda *_: None
    first_batch_size: float = math.inf  # episodes that must end before any other starts
    # After the first batch, only as many episodes run as would total this at its mean length.
    expected_steps: float = math.inf

    def count_allowed_episodes(self, completed_lengths: np.ndarray) -> float:
        """Return how many episodes may have started, given the prefix of completed ones."""
        if len(completed_lengths) < self.first_batch_size:
            return self.first_batch_size
        mean_length = float(completed_lengths[: int(self.first_batch_size)].mean())
        return max(self.first_batch_size, np.floor(self.expected_steps / mean_length))


class EpisodeBatchResult(NamedTuple):
    episodes: EpisodeResults  # for a prefix of the seeds
    is_truncated: np.ndarray  # [episode_count]: at `EvaluationLimits.max_episode_length`
    success_rule: SuccessRule
    step_count: int  # includes aborted episodes
    call_count: int  # of the policy
    # False if a long episode was aborted, which biases the result toward shorter ones.
    is_unbiased: bool


def run_episodes(
    envs: VectorEnv,
    spec: EnvironmentSpec,
    policy: BatchPolicy,
    seeds: np.ndarray,
    is_greedy: np.ndarray,
    limits: EvaluationLimits,
    batch_size: int,
    cost_model: EpisodeCostModel,
    progress_callback: Callable[[int, int, int], None],
) -> EpisodeBatchResult:
    """Run one episode per seed to completion, so that short episodes are not overrepresented.

    After the first, an episode starts only if it is predicted to end before the deadline.
    `progress_callback` receives the completed episode count, `len(seeds)` and the step count.
    """
    batch, deadline = _EpisodeBatch(spec, len(seeds), limits.max_episode_length), get_deadline()
    # `completed_count` is the length of the prefix of episodes that have all ended.
    completed_count = 0
    try:
        while True:
            if deadline.is_cancelled or deadline.remaining_seconds < cost_model.seconds_per_step:
                raise DeadlineExceeded
            idle_indices = np.flatnonzero(~batch.is_active[:batch_size])
            allowed_count = limits.count_allowed_episodes(batch.results.lengths[:completed_count])
            waiting_count = min(len(seeds), allowed_count) - batch.started_count
            if idle_indices.size and waiting_count and batch.step_count < limits.step_budget:
                startable_count = batch.count_startable_episodes(
                    cost_model, deadline.remaining_seconds
                )
                start_count = int(min(idle_indices.size, waiting_count, startable_count))
                if start_count > 0:
                    rows = np.arange(start_count)
                    # Space the episodes evenly over the instances, and so over the workers.
                    if start_count * cost_model.seconds_per_step > _MIN_PARALLEL_SECONDS:
                        rows = rows * idle_indices.size // start_count
                    start_indices = idle_indices[rows]
                    start_seeds = seeds[batch.started_count :][:start_count]
                    batch.start_episodes(start_indices, envs.reset(start_indices, start_seeds))
            if not (env_indices := np.flatnonzero(batch.is_active)).size:
                break
            episode_indices, action_time = batch.episode_indices, time.perf_counter()
            elapsed_steps = batch.results.lengths[episode_indices]
            action = policy.act(
                batch.percept, seeds[episode_indices], elapsed_steps, is_greedy[episode_indices]
            )
            step_result = envs.step(
                env_indices, Action(action.discrete[env_indices], action.continuous[env_indices])
            )
            previous_ended_count = batch.ended_count
            batch.record_step(env_indices, step_result)
            cost_model.update_estimates(time.perf_counter() - action_time, env_indices.size)
            progress_callback(batch.ended_count, len(seeds), batch.step_count)
            while completed_count < batch.started_count and batch.has_ended[completed_count]:
                completed_count += 1
            if batch.ended_count > previous_ended_count:
                started = slice(batch.started_count)
                result_count = limits.stop_rule(
                    batch.results.select(started), batch.has_ended[started], batch.success_rule
                )
                if result_count is not None:
                    return batch.get_result(result_count, True)
    except DeadlineExceeded:
        return batch.get_aborted_result(completed_count, limits.first_batch_size)
    return batch.get_result(completed_count, True)


class _EpisodeBatch:
    def __init__(
        self, spec: EnvironmentSpec, episode_count: int, max_episode_length: float
    ) -> None:
        num_envs, self._max_episode_length = get_max_num_envs(spec), max_episode_length
        lengths = np.zeros(episode_count, np.uint32)
        success_flags = np.zeros(episode_count, np.int8)
        self.results = EpisodeResults(
            np.zeros(episode_count), lengths, success_flags, np.zeros(episode_count)
        )
        self.has_ended, self._is_truncated = np.zeros((2, episode_count), bool)
        self.percept = TimeStep(
            spec.make_zero_observation(num_envs),
            np.zeros(num_envs, np.float32),
            np.ones(num_envs, bool),
        )
        self.episode_indices = np.zeros(num_envs, np.int64)  # the episode of each instance
        self.is_active = np.zeros(num_envs, bool)
        self.started_count = self.ended_count = self.step_count = self.call_count = 0
        self.success_rule = SuccessRule()

    def count_startable_episodes(self, cost_model: EpisodeCostModel, seconds: float) -> float:
        """Return how many episodes, besides the active ones, can finish within `seconds`."""
        if seconds == math.inf:
            return math.inf
        lengths = self.results.lengths[: self.started_count]
        # Short episodes end first, so divide the steps of all episodes by the completed count.
        mean_length = (float(lengths.sum()) + cost_model.episode_length) / (self.ended_count + 1)
        if not self.has_ended[0]:  # there is no result without it, so keep time for a long one
            mean_length = max(mean_length, cost_model.episode_length)
        expected_length = min(mean_length, float(self._max_episode_length))
        expected_remainders = expected_length - lengths[~self.has_ended[: self.started_count]]
        remaining_steps = float(expected_remainders.clip(min=expected_length / 4).sum())
        seconds = seconds / _TIME_MARGIN - expected_length * cost_model.seconds_per_action
        seconds -= remaining_steps * cost_model.seconds_per_step
        startable_count = seconds // (
            cost_model.seconds_per_reset + expected_length * cost_model.seconds_per_step + 1e-9
        )
        return max(startable_count, self.started_count == 0)

    def start_episodes(self, env_indices: np.ndarray, observation: Observation) -> None:
        self.episode_indices[env_indices] = self.started_count + np.arange(env_indices.size)
        self.started_count += env_indices.size
        for name, values in observation.items():
            self.percept.observation[name][env_indices] = values
        self.percept.reward[env_indices] = 0
        self.percept.first[env_indices] = True
        self.is_active[env_indices] = True

    def record_step(self, env_indices: np.ndarray, step_result: StepResult) -> None:
        observation = {name: values[None] for name, values in step_result.observation.items()}
        check_finite(observation, step_result.reward[None], self.step_count, " of an evaluation")
        for name, values in step_result.observation.items():
            self.percept.observation[name][env_indices] = values
        self.percept.reward[env_indices] = step_result.reward
        self.percept.first[env_indices] = False
        results, episode_indices = self.results, self.episode_indices[env_indices]
        results.returns[episode_indices] += step_result.reward
        results.lengths[episode_indices] += 1
        self.success_rule = self.success_rule.merge(SuccessRule.from_step_result(step_result))
        self.step_count += env_indices.size
        self.call_count += 1
        is_at_limit = results.lengths[episode_indices] >= self._max_episode_length
        if (is_done := step_result.done | is_at_limit).any():
            results.success_flags[episode_indices] = step_result.success
            results.terminal_rewards[episode_indices] = step_result.reward * step_result.terminated
            self.has_ended[episode_indices] = is_done
            self._is_truncated[episode_indices] = is_done & ~step_result.done
            self.is_active[env_indices] = ~is_done
            self.ended_count += int(is_done.sum())

    def get_aborted_result(
        self, completed_count: int, first_batch_size: float
    ) -> EpisodeBatchResult:
        """Return the completed prefix, which is biased if it ends because an episode was long.

        A completed first batch is unbiased regardless, so it replaces a biased prefix that scored
        no lower.
        """
        lengths, returns = self.results.lengths, self.results.returns
        if completed_count == self.started_count or (
            completed_count and lengths[completed_count] < lengths[:completed_count].min()
        ):
            return self.get_result(completed_count, True)
        if completed_count < first_batch_size:
            return self.get_result(completed_count, False)
        episode_counts = int(first_batch_size), completed_count
        return self.get_result(min(episode_counts, key=lambda n: returns[:n].mean()), True)

    def get_result(self, episode_count: int, is_unbiased: bool) -> EpisodeBatchResult:
        episodes = self.results.select(slice(episode_count))
        return EpisodeBatchResult(
            episodes,
            self._is_truncated[:episode_count],
            self.success_rule,
            self.step_count,
            self.call_count,
            is_unbiased,
        )
