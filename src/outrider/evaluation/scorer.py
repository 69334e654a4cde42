"""Validation and test of a policy on complete episodes, with a check for interference."""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from outrider.core.deadline import get_deadline
from outrider.core.episode_seeds import SeedRange, advance_seed, get_episode_seeds
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.early_stopping import MIN_TEST_EPISODES, EarlyStopping
from outrider.evaluation.env_pool import EvaluationEnvPool
from outrider.evaluation.episodes import EvaluationResult, SuccessRule
from outrider.evaluation.rollouts import (
    EVALUATION_BATCH_SIZE,
    BatchPolicy,
    EpisodeBatchResult,
    EvaluationLimits,
    get_max_num_envs,
)
from outrider.evaluation.target import Target

TEST_EPISODE_COUNT = 100
MAX_UNDECLARED_EPISODE_LENGTH = 120_000  # steps for which one episode is extended to find its end
MIN_VALIDATION_EPISODES = 2
# With long episodes, a periodic validation has only as many as fit in the larger of these.
_MIN_VALIDATION_STEPS, _VALIDATION_STEP_FRACTION = 2048, 0.02
_MIN_IMAGE_STEP_BUDGET = 5_000  # applies until 0.1 * training_steps exceeds it
_BATCHED_CALL_STEPS = 16  # training steps of a batched backend that cost as much as one policy call
_SINGLE_ENV_EPISODES, _SINGLE_ENV_SEED_OFFSET = 24, 2**27


@dataclass
class EvaluatorState:
    """The persistent state of evaluation. All fields are JSON-serializable, for checkpoints."""

    step_count: int = 0
    validation_episode_count: int = 0
    test_episode_count: int = 0
    last_evaluation_step: int = 0  # in training steps
    last_validation_step: int = 0
    last_evaluation_cost: int = 0  # see `Scorer.cost_steps`
    last_mean_return: float = -math.inf  # of the latest periodic evaluation
    max_training_progress: float = 0.025  # toward the target, at any periodic evaluation
    max_episode_length: int = 0  # over all evaluation episodes
    min_mean_return: float = math.inf
    max_episode_return: float = -math.inf  # over all evaluation episodes
    is_success_reported: bool = False
    max_nonterminal_reward: float = 0.0
    length_limit: int = 0  # the extended episode limit, once an episode ends beyond the default
    has_endless_episodes: bool = False
    has_interference: bool = False  # if True, tests run on a single instance
    best_result: EvaluationResult | None = None
    is_greedy: bool = True
    is_target_confirmed: bool = False  # `best_result` is a valid test that meets the target
    has_early_failures: bool = False  # they aborted the latest periodic test
    # An evaluation was interrupted, and is repeated first on resuming.
    is_evaluation_pending: bool = False

    @property
    def success_rule(self) -> SuccessRule:
        return SuccessRule(self.is_success_reported, self.max_nonterminal_reward)

    def update_success_rule(self, success_rule: SuccessRule) -> None:
        self.is_success_reported, self.max_nonterminal_reward = self.success_rule.merge(
            success_rule
        )


class ScoreResult(NamedTuple):
    evaluation: EvaluationResult
    is_reliable: bool  # False if time ran out during the episodes or before the interference check


class Scorer:
    """Runs validations and tests. It runs fewer episodes if needed to meet the current deadline."""

    def __init__(
        self, backend: VectorEnvFactory, target: Target, seed: int, state: EvaluatorState
    ) -> None:
        self.envs = EvaluationEnvPool(backend, seed)
        self._backend, self._target, self._seed, self._state = backend, target, seed, state
        self._spec = backend.metadata.reader.spec
        self._is_batched = backend.is_compiled or not backend.selected_backend.is_reference
        # The cost of all episodes so far, in training steps. It does not depend on timing.
        self.cost_steps = 0

    def get_step_budget(self, training_steps: int) -> float:
        """Return the step limit for an evaluation that does not decide the target.

        It is finite only for image observations, where one episode can take minutes.
        """
        return (
            max(_MIN_IMAGE_STEP_BUDGET, training_steps / 10) if self._spec.has_images else math.inf
        )

    def get_validation_steps(self, training_steps: int) -> float:
        """Return the steps that a periodic validation aims not to exceed."""
        if self._is_batched:
            return math.inf  # all episodes run in one cheap batch
        return max(_MIN_VALIDATION_STEPS, _VALIDATION_STEP_FRACTION * training_steps)

    def predict_test_seconds(self, episode_count: int) -> float:
        """Predict the duration of a test, including its check for interference."""
        return self.envs.predict_seconds(episode_count) + self._predict_check_seconds(episode_count)

    def run_validation(
        self, policy: BatchPolicy, training_steps: int, expected_steps: float = math.inf
    ) -> tuple[bool, EvaluationResult] | None:
        """Return whether greedy actions outperform sampled ones, and the better mode's result.

        If 32 episodes could exceed `expected_steps`, the first 2 determine how many run. Returns
        None if the deadline left either mode without an episode.
        """
        state, is_greedy = self._state, np.arange(EVALUATION_BATCH_SIZE) % 2 == 0
        step_budget = self.get_step_budget(training_steps)
        max_length = min(step_budget / get_max_num_envs(self._spec), self._get_length_limit())
        limits = EvaluationLimits(step_budget, max_length)
        if EVALUATION_BATCH_SIZE * self._backend.episode_limit > expected_steps:
            limits = limits._replace(
                first_batch_size=MIN_VALIDATION_EPISODES, expected_steps=expected_steps
            )
        validation_index = state.validation_episode_count // EVALUATION_BATCH_SIZE
        result = self.envs.run_validation_episodes(policy, is_greedy, limits, validation_index)
        self._record_episodes(result)
        if (episode_count := len(result.is_truncated)) < 2:
            return None
        greedy_result, sampled_result = (
            self._summarize(result, mask[:episode_count]) for mask in (is_greedy, ~is_greedy)
        )
        self.envs.cost_model.episode_length = float(result.episodes.lengths.mean())
        # Endless episodes are the most expensive to test, and meet no target once truncated.
        is_greedy_endless = greedy_result.cut_episodes > sampled_result.cut_episodes
        if is_greedy_endless and self._target.is_met(sampled_result):
            return False, sampled_result
        # A greedy policy with longer episodes and no higher return is probably stuck in a cycle.
        is_stuck = self._spec.has_images and greedy_result.mean_length > sampled_result.mean_length
        greedy_key, sampled_key = map(self._target.get_sort_key, (greedy_result, sampled_result))
        is_greedy_better = greedy_key > sampled_key if is_stuck else greedy_key >= sampled_key
        return (True, greedy_result) if is_greedy_better else (False, sampled_result)

    def run_test(
        self,
        policy: BatchPolicy,
        is_greedy: bool,
        episode_count: int,
        stopping_errors: float = math.inf,
        step_budget: float = math.inf,
        may_abort: bool = False,
    ) -> ScoreResult:
        """Run `episode_count` episodes on unused test seeds.

        If `stopping_errors` is finite, the test stops early after a truncated episode, or when it
        misses the target by that many standard errors. With `may_abort`, a test of long episodes
        also stops, without a result, once those that have ended make it miss the target.
        """
        state = self._state
        seeds = get_episode_seeds(
            self._seed, SeedRange.TEST, episode_count, skip=state.test_episode_count
        )
        state.test_episode_count += episode_count
        greedy_mask = np.full(episode_count, is_greedy)
        expected_steps = EVALUATION_BATCH_SIZE * self.envs.cost_model.episode_length
        is_expensive = bool(self._target) and expected_steps > self.get_validation_steps(0)
        early_stopping = EarlyStopping(
            self._target,
            stopping_errors,
            self._get_length_limit(),
            state.success_rule,
            state.max_episode_return,
            may_abort and is_expensive,
        )

        def run_test_episodes() -> EpisodeBatchResult:
            limits = EvaluationLimits(step_budget, self._get_length_limit())
            if stopping_errors < math.inf:
                limits = limits._replace(stop_rule=early_stopping)
                # Long episodes that start before the first chance to stop would often be wasted.
                # If failures end early, though, a full batch reveals them at little cost.
                if is_expensive and not (may_abort and state.has_early_failures):
                    limits = limits._replace(first_batch_size=MIN_TEST_EPISODES)
            return self._run_episodes(
                policy, seeds, greedy_mask, limits, 1 if state.has_interference else None
            )

        # Reserve time to verify the result on a single instance.
        deadline = get_deadline()
        check_seconds = min(
            self._predict_check_seconds(episode_count), deadline.remaining_seconds / 3
        )
        with deadline.limit(time.perf_counter() + deadline.remaining_seconds - check_seconds):
            result = run_test_episodes()
        while result.is_truncated.any() and self._extend_length_limit(
            policy, is_greedy, seeds, result
        ):
            early_stopping.max_episode_length = self._get_length_limit()
            rerun_result = run_test_episodes()
            if not rerun_result.is_truncated.size:  # the deadline has passed
                break
            result = rerun_result
        if may_abort and not deadline.is_cancelled:
            state.has_early_failures = early_stopping.is_aborted
        if early_stopping.is_aborted:
            return ScoreResult(self._summarize(result), is_reliable=False)
        is_met = not result.is_truncated.any() and self._target.is_met(self._summarize(result))
        if (
            is_met
            and self._may_interfere
            and not self._verify_on_single_env(policy, is_greedy, seeds, result)
        ):
            if get_deadline().remaining_seconds < self.envs.predict_seconds(MIN_TEST_EPISODES, 1):
                return ScoreResult(self._summarize(result), is_reliable=False)
            state.has_interference = True
            result = run_test_episodes()
        return ScoreResult(self._summarize(result), result.is_unbiased)

    @property
    def _may_interfere(self) -> bool:
        """Whether a test uses several instances that are not known to be independent."""
        is_independent = self._backend.has_independent_instances
        is_single_env = self._state.has_interference or self.envs.num_envs == 1
        return bool(self._target) and not (is_independent or is_single_env)

    def _predict_check_seconds(self, episode_count: int) -> float:
        if not self._may_interfere:
            return 0.0
        return self.envs.cost_model.predict_seconds(_count_replays(episode_count) + 1, 1)

    def _get_length_limit(self) -> float:
        if not self._backend.has_default_episode_limit:
            return math.inf
        known_limits = self._state.length_limit, self._backend.metadata.native_time_limit or 0
        return max(self._backend.episode_limit, *known_limits)

    def _extend_length_limit(
        self, policy: BatchPolicy, is_greedy: bool, seeds: np.ndarray, result: EpisodeBatchResult
    ) -> bool:
        """Rerun one truncated episode alone. If it ends, raise the limit and return True."""
        state, old_limit = self._state, self._get_length_limit()
        if state.has_endless_episodes or old_limit >= MAX_UNDECLARED_EPISODE_LENGTH:
            return False
        seed = seeds[result.is_truncated.argmax()][None]
        limits = EvaluationLimits(max_episode_length=MAX_UNDECLARED_EPISODE_LENGTH)
        extended_result = self._run_episodes(policy, seed, np.array([is_greedy]), limits, 1)
        state.has_endless_episodes = bool(extended_result.is_truncated.any())
        if state.has_endless_episodes or not extended_result.is_truncated.size:
            return False
        self.envs.cost_model.episode_length = length = int(extended_result.episodes.lengths[0])
        state.length_limit = int(2 * max(length, old_limit))
        return True

    def _verify_on_single_env(
        self, policy: BatchPolicy, is_greedy: bool, seeds: np.ndarray, result: EpisodeBatchResult
    ) -> bool:
        """Return whether a single instance confirms a `result` from parallel instances.

        It does if the best episodes reproduce exactly. Otherwise, as when seeds do not determine
        episodes, it does if up to 24 new episodes also meet the target.
        """
        episodes = result.episodes
        limits = EvaluationLimits(max_episode_length=self._get_length_limit())
        if self._backend.can_reuse_seeds:
            ranking = np.lexsort((-episodes.returns, -episodes.success_flags))
            best_indices = ranking[: _count_replays(len(ranking))]
            replay_result = self._run_episodes(
                policy, seeds[best_indices], np.full(len(best_indices), is_greedy), limits, 1
            )
            best_episodes = episodes.select(best_indices)
            if all(map(np.array_equal, replay_result.episodes, best_episodes, strict=True)):
                return True
        episode_count = min(len(result.is_truncated), _SINGLE_ENV_EPISODES)
        new_seeds = advance_seed(seeds[:episode_count], _SINGLE_ENV_SEED_OFFSET)
        evaluation = self._summarize(
            self._run_episodes(policy, new_seeds, np.full(episode_count, is_greedy), limits, 1)
        )
        return evaluation.episodes == episode_count and self._target.is_met(evaluation)

    def _run_episodes(
        self,
        policy: BatchPolicy,
        seeds: np.ndarray,
        is_greedy: np.ndarray,
        limits: EvaluationLimits,
        num_envs: int | None = None,
    ) -> EpisodeBatchResult:
        return self._record_episodes(
            self.envs.run_episodes(policy, seeds, is_greedy, limits, num_envs)
        )

    def _record_episodes(self, result: EpisodeBatchResult) -> EpisodeBatchResult:
        state, episodes = self._state, result.episodes
        state.step_count += result.step_count
        self.cost_steps += result.step_count
        if self._is_batched and not self._spec.has_images:  # the policy calls dominate
            self.cost_steps += _BATCHED_CALL_STEPS * result.call_count
        state.max_episode_length = int(episodes.lengths.max(initial=state.max_episode_length))
        state.max_episode_return = float(episodes.returns.max(initial=state.max_episode_return))
        state.update_success_rule(result.success_rule)
        return result

    def _summarize(
        self, result: EpisodeBatchResult, indices: np.ndarray | slice = slice(None)
    ) -> EvaluationResult:
        evaluation = result.episodes.select(indices).summarize(self._state.success_rule)
        has_success_target = self._target.success_rate is not None and evaluation.episodes > 0
        return replace(
            evaluation,
            success_defined=evaluation.success_defined or has_success_target,
            cut_episodes=int(result.is_truncated[indices].sum()),
        )


def _count_replays(episode_count: int) -> int:
    """Return how many of a test's best episodes the check for interference repeats."""
    return 1 + episode_count // 50
