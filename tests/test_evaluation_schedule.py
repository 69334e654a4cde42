"""When periodic evaluations are due, and which of them run a test."""

from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from outrider.core.types import Action
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.episodes import EvaluationResult
from outrider.evaluation.evaluator import Evaluator
from outrider.evaluation.scorer import EvaluatorState
from outrider.evaluation.target import Target

EPISODE_LENGTH = 100


class SurvivalEnv(gymnasium.Env):
    """Gives 1 per step. Action 1 terminates the episode."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        return np.zeros(1, np.float32), 1.0, bool(action), self.step_count == EPISODE_LENGTH, {}


def make_policy(failure_period=None):
    """Return a policy that fails at once in each episode whose seed is a multiple of the period."""

    def act(timestep, seeds, elapsed_steps, is_greedy):
        is_failure = seeds % failure_period == 0 if failure_period else np.zeros(len(seeds))
        return Action(is_failure.astype(np.int32)[:, None], np.zeros((len(seeds), 0), np.float32))

    return SimpleNamespace(act=act)


def make_training_result(mean_return):
    return EvaluationResult(mean_return, 0.0, 0.0, mean_return, 64, success_defined=False)


@pytest.fixture
def evaluator():
    env_factory = EnvFactory.from_env(SurvivalEnv, {}, None)
    backend = VectorEnvFactory(env_factory, inspect_env(env_factory, {}), "auto", 1e-6)
    with closing(Evaluator(backend, Target(95, None), 0, EvaluatorState())) as evaluator:
        yield evaluator


@pytest.mark.parametrize(("training_steps", "expected_validation_count"), [(1999, 1), (2000, 2)])
def test_aborted_test_replaces_validations_until_the_steps_double(
    evaluator, monkeypatch, training_steps, expected_validation_count
):
    state = evaluator.state
    run_validation = Mock(return_value=(True, make_training_result(EPISODE_LENGTH)))
    monkeypatch.setattr(evaluator.scorer, "run_validation", run_validation)
    evaluator.evaluate_candidate(make_policy(failure_period=3), 1000)
    assert not state.is_target_confirmed and 0 < state.step_count < EPISODE_LENGTH
    evaluator.evaluate_candidate(make_policy(), training_steps)
    assert state.is_target_confirmed and state.best_result.episodes == 100
    assert run_validation.call_count == expected_validation_count


def test_failures_that_the_target_allows_do_not_abort_the_test(evaluator):
    evaluator.set_expected_episode_length(EPISODE_LENGTH)
    scorer = evaluator.scorer
    result = scorer.run_test(make_policy(), True, 100, 0.5, may_abort=True)
    assert result.is_reliable and result.evaluation.mean_return == EPISODE_LENGTH
    evaluator.state.has_early_failures = True
    result = scorer.run_test(make_policy(failure_period=50), True, 100, 0.5, may_abort=True)
    assert result.is_reliable and 95 < result.evaluation.mean_return < EPISODE_LENGTH


@pytest.mark.parametrize(("training_return", "expected"), [(100, True), (90, False)])
def test_without_a_validation_only_successful_training_starts_a_test(
    evaluator, monkeypatch, training_return, expected
):
    monkeypatch.setattr(evaluator.scorer, "run_validation", lambda *_: None)
    evaluator.schedule.observe_training(make_training_result(training_return))
    evaluator.evaluate_candidate(make_policy(), 1000)
    assert evaluator.state.is_target_confirmed == expected
    assert (evaluator.state.step_count > 0) == expected


def test_interval_near_the_target_grows_with_the_square_root_of_the_steps(evaluator):
    schedule, result = evaluator.schedule, make_training_result(EPISODE_LENGTH)
    schedule.observe_training(result)
    schedule.record_evaluation(80_000, result, cost_steps=8000)
    # Half of the cost is 4,000 steps, and sqrt(4,000 * 100,000) is 20,000.
    assert not schedule.is_due(99_000) and schedule.is_due(101_000)
