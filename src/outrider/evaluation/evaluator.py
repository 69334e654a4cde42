"""Policy selection, and the decision whether the target is met.

A validation of a few greedy and sampled episodes selects among policies. A policy that appears to
meet the target is then tested on 100 episodes of the user's environment, with unused seeds. Under a
time budget, all evaluations share `budget_seconds`, part of which is reserved for the final one.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from outrider.core.deadline import get_deadline
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.early_stopping import MIN_TEST_EPISODES
from outrider.evaluation.episodes import NO_EVALUATION, EvaluationResult
from outrider.evaluation.rollouts import EVALUATION_BATCH_SIZE, BatchPolicy
from outrider.evaluation.schedule import EvaluationSchedule
from outrider.evaluation.scorer import (
    MIN_VALIDATION_EPISODES,
    TEST_EPISODE_COUNT,
    EvaluatorState,
    Scorer,
    ScoreResult,
)
from outrider.evaluation.target import Target

# A test stops early when it misses the target by this many standard errors.
_PERIODIC_STOPPING_ERRORS, _FINAL_STOPPING_ERRORS = 1.0, 3.0
_OVERHEAD_SECONDS = 0.3  # fixed cost of the final evaluation


class SelectedPolicy[Candidate](NamedTuple):
    candidate: Candidate
    is_greedy: bool
    evaluation: EvaluationResult
    is_valid: bool = True  # whether `evaluation` suffices to decide if the target is met


class Evaluator[Candidate: BatchPolicy]:
    """Runs evaluations within their time budget, and tracks the best policy.

    `episode_count` is the user's number of test episodes, and `budget_seconds` is the total time
    for all evaluations.
    """

    def __init__(
        self,
        backend: VectorEnvFactory,
        target: Target,
        seed: int,
        state: EvaluatorState,
        episode_count: int | None = None,
        budget_seconds: float = math.inf,
    ) -> None:
        self.target, self.state = target, state
        self.scorer = Scorer(backend, target, seed, state)
        self.schedule = EvaluationSchedule(target, state, self.scorer)
        self.best_policy: Candidate | None = None
        self._last_tested_policy: SelectedPolicy[Candidate] | None = None
        self._is_count_given = episode_count is not None
        self._episode_count = episode_count or TEST_EPISODE_COUNT
        self._min_test_episodes = min(self._episode_count, MIN_TEST_EPISODES)
        self._budget_seconds = self._remaining_seconds = budget_seconds
        self._min_episode_length = 1.0  # raised by a validation that ran out of time
        self._time_limit = backend.metadata.time_limit

    @property
    def reserved_seconds(self) -> float:
        """The part of the remaining time budget that is reserved for the final evaluation."""
        required_seconds = self.scorer.envs.predict_seconds(
            self._episode_count + 2 * EVALUATION_BATCH_SIZE
        )
        return max(min(required_seconds + _OVERHEAD_SECONDS, self._remaining_seconds), 0.0)

    def set_expected_episode_length(self, episode_length: float) -> None:
        """Set the cost model's episode length from training and from the best result so far."""
        best_length = self.state.best_result.mean_length if self.state.best_result else 0.0
        self.scorer.envs.cost_model.episode_length = max(
            episode_length, best_length, self._min_episode_length
        )

    def should_evaluate(self, training_steps: int) -> bool:
        """Return whether an evaluation is due, and the time budget allows it."""
        return self.schedule.is_due(training_steps) and (
            self._can_validate(training_steps, self._get_periodic_validation_seconds())
            or self._should_test(None)
        )

    def evaluate_candidate(self, candidate: Candidate, training_steps: int) -> None:
        """Validate `candidate`, and test it if it appears to meet the target and time permits."""
        state = self.state
        cost_before, test_episode_count = self.scorer.cost_steps, state.test_episode_count
        validation = self._run_periodic_validation(candidate, training_steps)
        is_greedy, evaluation = validation or (state.has_early_failures and state.is_greedy, None)
        if evaluation:
            self.scorer.envs.cost_model.episode_length = evaluation.mean_length
        test_result = None
        if self._should_test(evaluation):
            test_result = self._run_periodic_test(candidate, is_greedy)
        state.is_evaluation_pending = get_deadline().is_cancelled
        if state.is_evaluation_pending:
            state.test_episode_count = test_episode_count
            return
        state.is_target_confirmed = False
        if test_result and self._is_valid(test_result):
            evaluation = test_result.evaluation
            # Repeated tests inflate false positives, so require 1 standard error of margin.
            state.is_target_confirmed = self.is_target_met(evaluation, standard_errors=1.0)
        if cost_steps := self.scorer.cost_steps - cost_before:
            self.schedule.record_evaluation(training_steps, evaluation, cost_steps)
        if validation:
            state.last_validation_step = training_steps
        if evaluation is None:
            return
        state.validation_episode_count += EVALUATION_BATCH_SIZE
        if (
            state.is_target_confirmed
            or not state.best_result
            or self._is_at_least_as_good(evaluation, state.best_result)
        ):
            self.best_policy, state.best_result, state.is_greedy = candidate, evaluation, is_greedy

    def retest_best_policy(self) -> None:
        """Repeat the test that ended the run, because the environment may have changed since."""
        state = self.state
        assert self.best_policy and state.best_result
        test_episode_count = state.test_episode_count
        state.test_episode_count = max(test_episode_count - self._episode_count, 0)
        self.scorer.envs.cost_model.episode_length = state.best_result.mean_length
        with self._limit_time(self._remaining_seconds):
            test_result = self.scorer.run_test(
                self.best_policy, state.is_greedy, self._episode_count, _FINAL_STOPPING_ERRORS
            )
        if get_deadline().is_cancelled:
            state.test_episode_count = test_episode_count
            return
        if is_valid := self._is_valid(test_result):
            state.best_result = test_result.evaluation
        state.is_target_confirmed = is_valid and self.is_target_met(test_result.evaluation)

    def select_final_policy(
        self,
        latest_policy: Candidate,
        training_steps: int = 0,
        saved_policy: SelectedPolicy[Candidate] | None = None,
    ) -> SelectedPolicy[Candidate]:
        """Return the run's final policy with its test result.

        The selection is not stored in `state`, so a run that is resumed from here trains exactly
        like an uninterrupted one. `saved_policy`, from before a resume, is kept if it is clearly
        better.
        """
        state = self.state
        if state.is_target_confirmed and self.best_policy and state.best_result:
            return SelectedPolicy(self.best_policy, state.is_greedy, state.best_result)
        candidate, is_greedy = self._select_candidate(latest_policy, training_steps)
        test_episode_count = state.test_episode_count
        final_policy = self._run_final_test(
            candidate, is_greedy, training_steps, 0.5 if saved_policy else 1.0
        )
        if self._last_tested_policy and not final_policy.is_valid:
            final_policy = self._last_tested_policy
        if saved_policy and (
            not final_policy.is_valid or self._is_clearly_better(saved_policy, final_policy)
        ):
            state.test_episode_count = test_episode_count
            retested_policy = self._run_final_test(
                saved_policy.candidate, saved_policy.is_greedy, training_steps, 1.0
            )
            is_decided = retested_policy.is_valid and final_policy.is_valid
            if not is_decided or self._is_clearly_better(retested_policy, final_policy):
                final_policy = retested_policy
        state.test_episode_count = test_episode_count
        return final_policy

    def is_target_met(self, evaluation: EvaluationResult, standard_errors: float = 0.0) -> bool:
        """Apply `Target.is_met`, with a wider margin if `evaluation` has too few episodes."""
        episode_fraction = evaluation.episodes / self._episode_count
        return not evaluation.cut_episodes and self.target.is_met(
            evaluation, standard_errors, episode_fraction
        )

    def close(self) -> None:
        self.scorer.envs.close()

    def _get_periodic_validation_seconds(self) -> float:
        # A run that confirms its target needs no final evaluation.
        max_reserved_seconds = self._budget_seconds / (4 if self.target else 2)
        min_test_seconds = 1.25 * self.scorer.predict_test_seconds(self._min_test_episodes)
        reserved_seconds = min(self.reserved_seconds, max(max_reserved_seconds, min_test_seconds))
        return (self._remaining_seconds - reserved_seconds) / 2

    def _can_validate(self, training_steps: int, seconds: float) -> bool:
        envs, step_budget = self.scorer.envs, self.scorer.get_step_budget(training_steps)
        budget_fraction = step_budget / (MIN_VALIDATION_EPISODES * envs.cost_model.episode_length)
        return seconds >= envs.predict_seconds(MIN_VALIDATION_EPISODES) * min(1.0, budget_fraction)

    def _should_test(self, validation: EvaluationResult | None) -> bool:
        """Return whether a test fits the budget, and is justified.

        Without a `validation`, an aborted test or the training episodes justify it.
        """
        if self._remaining_seconds < self.scorer.predict_test_seconds(self._min_test_episodes):
            return False
        if validation:
            is_endless = validation.cut_episodes and self.state.has_endless_episodes
            return self.target.is_met(validation) and not is_endless
        training_result = self.schedule.training_result
        return self.state.has_early_failures or (
            training_result is not None
            and training_result.episodes >= self._min_test_episodes
            and self.target.is_met(training_result, standard_errors=2.0)
        )

    def _run_periodic_validation(
        self, candidate: Candidate, training_steps: int
    ) -> tuple[bool, EvaluationResult] | None:
        # A test that early failures abort is cheaper than a validation. One is still needed
        # occasionally, to update the best policy and its choice of greedy or sampled actions.
        if self.state.has_early_failures and training_steps < 2 * self.state.last_validation_step:
            return None
        expected_steps = self.scorer.get_validation_steps(training_steps)
        if self.target:  # far from the target, a rough estimate shows that no test is due
            expected_steps *= max(self.schedule.max_training_progress, 0.25)
        seconds = self._get_periodic_validation_seconds()
        return self._run_validation(candidate, training_steps, seconds, expected_steps)

    def _run_periodic_test(self, candidate: Candidate, is_greedy: bool) -> ScoreResult:
        """Run a test. If time is left for only one test, this is that test."""
        min_test_seconds = self.scorer.predict_test_seconds(self._min_test_episodes)
        is_last_test = self._remaining_seconds < 2 * min_test_seconds
        with self._limit_time(self._remaining_seconds - (0 if is_last_test else min_test_seconds)):
            test_result = self.scorer.run_test(
                candidate, is_greedy, self._episode_count, _PERIODIC_STOPPING_ERRORS, may_abort=True
            )
        if is_last_test and self._is_valid(test_result):
            self._last_tested_policy = SelectedPolicy(candidate, is_greedy, test_result.evaluation)
        return test_result

    def _select_candidate(
        self, latest_policy: Candidate, training_steps: int
    ) -> tuple[Candidate, bool]:
        state = self.state
        test_seconds = self.scorer.envs.predict_seconds(self._episode_count)
        min_test_seconds = 1.25 * self.scorer.predict_test_seconds(self._min_test_episodes)
        reserved_seconds = max(min(test_seconds, 0.6 * self._remaining_seconds), min_test_seconds)
        spare_seconds = self._remaining_seconds - reserved_seconds
        validation = self._run_validation(
            latest_policy, training_steps, spare_seconds / (2 if self.best_policy else 1)
        )
        if validation is None:
            is_best_recent = self.best_policy and 2 * state.last_evaluation_step >= training_steps
            candidate = self.best_policy if self.best_policy and is_best_recent else latest_policy
            # Default to sampling, which cannot get stuck in a cycle.
            return candidate, bool(self.best_policy) and state.is_greedy
        is_greedy, evaluation = validation
        # Selection biases the best result upward, so validate that policy again on new seeds.
        if (
            self.best_policy
            and state.best_result
            and not self._is_at_least_as_good(evaluation, state.best_result)
        ):
            state.validation_episode_count += EVALUATION_BATCH_SIZE
            best_validation = self._run_validation(
                self.best_policy, training_steps, spare_seconds / 2
            )
            state.validation_episode_count -= EVALUATION_BATCH_SIZE
            stored_validation = state.is_greedy, state.best_result
            is_best_greedy, best_evaluation = best_validation or stored_validation
            if not self._is_at_least_as_good(evaluation, best_evaluation):
                return self.best_policy, is_best_greedy
        return latest_policy, is_greedy

    def _run_validation(
        self,
        candidate: Candidate,
        training_steps: int,
        seconds: float,
        expected_steps: float = math.inf,
    ) -> tuple[bool, EvaluationResult] | None:
        if not self._can_validate(training_steps, seconds):
            return None
        cost_model = self.scorer.envs.cost_model
        steps_before = self.state.step_count
        with self._limit_time(seconds):
            validation = self.scorer.run_validation(candidate, training_steps, expected_steps)
        mean_step_count = (self.state.step_count - steps_before) / self.scorer.envs.num_envs
        if validation:
            self._min_episode_length = 1.0
        elif mean_step_count > 1:  # otherwise the time went to compilation or construction
            # Greedy episodes can be far longer than those of training. Assume the longest, so that
            # the next validation starts only as many as can end.
            self._min_episode_length = self._time_limit or max(
                self._min_episode_length, 2 * mean_step_count
            )
            cost_model.episode_length = max(cost_model.episode_length, self._min_episode_length)
        return validation

    def _run_final_test(
        self, candidate: Candidate, is_greedy: bool, training_steps: int, time_fraction: float
    ) -> SelectedPolicy[Candidate]:
        if self._remaining_seconds <= 0:
            return SelectedPolicy(candidate, is_greedy, NO_EVALUATION, is_valid=False)
        is_open_ended = not (
            self.target or self._is_count_given or self._remaining_seconds < math.inf
        )
        step_budget = self.scorer.get_step_budget(training_steps) if is_open_ended else math.inf
        stopping_errors = math.inf if self._is_count_given else _FINAL_STOPPING_ERRORS
        with self._limit_time(self._remaining_seconds * time_fraction):
            test_result = self.scorer.run_test(
                candidate, is_greedy, self._episode_count, stopping_errors, step_budget
            )
        is_valid = self._is_valid(test_result) or (is_open_ended and test_result.is_reliable)
        return SelectedPolicy(candidate, is_greedy, test_result.evaluation, is_valid)

    def _is_valid(self, test_result: ScoreResult) -> bool:
        return (
            test_result.is_reliable and test_result.evaluation.episodes >= self._min_test_episodes
        )

    @contextlib.contextmanager
    def _limit_time(self, seconds: float) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            with get_deadline().limit(start_time + seconds):
                yield
        finally:
            self._remaining_seconds -= time.perf_counter() - start_time

    def _is_clearly_better(
        self, first: SelectedPolicy[Candidate], second: SelectedPolicy[Candidate]
    ) -> bool:
        return self.target.is_clearly_better(first.evaluation, second.evaluation)

    def _is_at_least_as_good(self, first: EvaluationResult, second: EvaluationResult) -> bool:
        return self.target.get_sort_key(first) >= self.target.get_sort_key(second)
