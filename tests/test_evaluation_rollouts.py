"""How many evaluation episodes run, and whether an aborted batch is unbiased."""

from types import SimpleNamespace

import numpy as np
import pytest
import support
from gymnasium import spaces

from outrider.core.deadline import DeadlineExceeded
from outrider.core.types import StepResult
from outrider.evaluation.rollouts import EpisodeCostModel, EvaluationLimits, run_episodes

SPEC = support.make_spec(spaces.Box(0, 1, (1,)), spaces.Discrete(2))


class SeedLengthEnvs:
    """A vector environment in which an episode's seed is its length."""

    def __init__(self, max_call_count):
        self.remaining_steps, self.remaining_calls = np.zeros(32, int), max_call_count

    def reset(self, env_indices, seeds):
        self.remaining_steps[env_indices] = seeds
        return SPEC.make_zero_observation(len(env_indices))

    def step(self, env_indices, action):
        if not self.remaining_calls:
            raise DeadlineExceeded
        self.remaining_calls -= 1
        self.remaining_steps[env_indices] -= 1
        is_done, zeros = self.remaining_steps[env_indices] == 0, np.zeros(len(env_indices))
        observation = SPEC.make_zero_observation(len(env_indices))
        return StepResult(observation, zeros, is_done, zeros > 0, zeros.astype(np.int8))


def make_stop_rule(ended_count, result_count):
    return lambda _, has_ended, __: result_count if has_ended.sum() == ended_count else None


def run_batch(lengths, limits=EvaluationLimits(), batch_size=32, max_call_count=1000):
    policy = SimpleNamespace(act=lambda *_: SPEC.make_zero_action(32))
    seeds, is_greedy = np.array(lengths), np.ones(len(lengths), bool)
    envs, cost_model = SeedLengthEnvs(max_call_count), EpisodeCostModel(0.0, 0.0)
    return run_episodes(
        envs, SPEC, policy, seeds, is_greedy, limits, batch_size, cost_model, lambda *_: None
    )


@pytest.mark.parametrize(("length", "expected_count"), [(2, 32), (10, 10), (50, 4)])
def test_first_batch_determines_the_episode_count(length, expected_count):
    result = run_batch([length] * 32, EvaluationLimits(first_batch_size=4, expected_steps=100))
    assert len(result.episodes.lengths) == expected_count
    assert result.step_count == expected_count * length


def test_stopping_after_the_first_batch_wastes_no_steps():
    limits = EvaluationLimits(stop_rule=make_stop_rule(10, 10), first_batch_size=10)
    assert run_batch([5] * 100, limits).step_count == 50


@pytest.mark.parametrize(("max_call_count", "expected"), [(14, True), (15, False)])
def test_aborted_episode_biases_the_result_only_once_it_is_long(max_call_count, expected):
    result = run_batch([5, 5, 20], batch_size=1, max_call_count=max_call_count)
    assert result.episodes.lengths.tolist() == [5, 5]
    assert result.is_unbiased == expected


def test_completed_first_batch_survives_an_abort():
    limits = EvaluationLimits(first_batch_size=2)
    result = run_batch([5, 5, 5, 20], limits, max_call_count=15)
    assert result.episodes.lengths.tolist() == [5, 5] and result.is_unbiased
    assert not run_batch([5, 20, 5, 5], limits, max_call_count=15).is_unbiased


def test_cost_model_separates_fixed_cost_from_cost_per_instance():
    cost_model = EpisodeCostModel(seconds_per_step=1e-4, seconds_per_reset=0.0)
    for num_envs in [2, 32] * 1000:
        cost_model.update_estimates(1e-3 + 2e-4 * num_envs, num_envs)
    assert cost_model.seconds_per_action == pytest.approx(1e-3, rel=0.01)
    assert cost_model.seconds_per_step == pytest.approx(2e-4, rel=0.01)


def test_aborting_does_not_wait_for_longer_episodes():
    limits = EvaluationLimits(stop_rule=make_stop_rule(2, 0))
    result = run_batch([100, 3, 100, 5], limits)
    assert not result.episodes.lengths.size
    assert (result.call_count, result.step_count) == (5, 18)
