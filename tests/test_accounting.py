"""Step and episode accounting, target selection and run notes."""

import numpy as np
import pytest
import support
import toy_envs

import outrider
from outrider.config.run_config import RunConfig
from outrider.core.types import StepResult
from outrider.evaluation.episodes import EvaluationResult
from outrider.evaluation.target import Target
from outrider.training.episode_statistics import EpisodeStatistics


def make_step_results(reward, terminated, truncated=0, success=-1):
    """Return a `StepResult` [time, 1] for one environment."""
    reward = np.float32(reward)[:, None]
    flags = [
        np.broadcast_to(flag, len(reward))[:, None] for flag in (terminated, truncated, success)
    ]
    return StepResult({}, reward, flags[0] > 0, flags[1] > 0, flags[2])


@pytest.mark.parametrize(
    ("baseline_reward", "results", "expected_step"),
    [
        (0, make_step_results([0, 0, 1], 0), 3),
        (-1, make_step_results([-1, -1, -1], [0, 1, 0]), 2),
        (-1, make_step_results([-1, -1, -1], 0, success=[0, 0, 1]), 3),
        (-1, make_step_results([-1, -100, -1], [0, 1, 0]), None),
        (-1, make_step_results([-1, -1, -1], 0, truncated=[0, 1, 0]), None),
        (-0.001, make_step_results([-0.001, -0.001, 0], [0, 0, 1], success=0), None),
        (-0.001, make_step_results([-0.001, 0, 0], [0, 0, 1]), None),
    ],
    ids=[
        "reward",
        "early termination",
        "success",
        "penalty",
        "truncation",
        "failure",
        "zero reward",
    ],
)
def test_first_reward_step_is_detected(baseline_reward, results, expected_step):
    statistics = EpisodeStatistics(baseline_reward)
    statistics.add_steps(results)
    assert statistics.first_reward_step == expected_step


def test_episode_returns_accumulate_across_rollouts():
    statistics = EpisodeStatistics(0.0)
    statistics.add_steps(make_step_results([1, 2, 3], [0, 1, 0]))
    statistics.add_steps(make_step_results([4, 5, 6], [0, 1, 0]))
    recent = statistics.summarize_recent_episodes()
    assert (statistics.step_count, statistics.episode_count, statistics.max_episode_length) == (
        6,
        2,
        3,
    )
    assert (recent.mean_return, recent.mean_length) == (7.5, 2.5)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.0, None, 9, True), (0, None)),
        ((None, 0.5, 9, True), (None, 0.5)),
        ((None, None, 9, True), (9, None)),
        ((None, None, None, True), (None, 0.9)),
        ((None, None, None, False), (None, None)),
    ],
)
def test_target_follows_order_of_precedence(arguments, expected):
    mean_return, success, *env_properties = arguments
    target = Target.from_config(
        RunConfig("", target_return=mean_return, target_success=success), *env_properties
    )
    assert (target.mean_return, target.success_rate) == expected


def test_target_is_met_only_with_requested_margin():
    evaluation = EvaluationResult(10.0, 1.0, 0.8, 5.0, 100)
    assert Target(9.5, 0.8).is_met(evaluation)
    assert not Target(9.5, None).is_met(evaluation, standard_errors=1.0)
    assert not Target(9.5, 0.9).is_met(evaluation)


def test_solve_counts_every_environment_step():
    actions = []

    class StepCountingEnv(toy_envs.Corridor):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    run = support.solve(StepCountingEnv, steps=3000)
    assert run.steps + run.evaluation_steps == len(actions)
    assert 3000 <= run.steps < 3000 + support.SMALL_SETTINGS["rollout_size"]
    assert (run.solved, run.stopped_by, run.evaluation.episodes) == (None, "steps", 100)
    assert run.notes == [] and "success" not in str(run)


@pytest.mark.slow
def test_solve_returns_policy_when_seconds_budget_is_exhausted():
    run = support.solve(toy_envs.Corridor, steps=None, seconds=1e-3, target_success=1.0)
    assert run.stopped_by == "seconds" and run.policy(np.zeros(1)) in (0, 1)
    assert run.solved is False and any("not reported success" in note for note in run.notes)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "limit"), [(toy_envs.ConstantEnv, 20), (toy_envs.Corridor, 8)])
def test_episode_limit_truncation_is_reported(env, limit):
    run = support.solve(env, episode_limit=limit)
    assert run.evaluation.mean_length <= limit
    assert run.notes == [f"Episodes that do not end are truncated at {limit} steps."]


@pytest.mark.slow
def test_solve_uses_user_success_and_cell_functions(output_directory):
    user_code = {
        "env": toy_envs.Corridor,
        "success": lambda episode: episode.observations[0][0] == 0,
    }
    run = support.solve(
        method="ppo+counts",
        cell=lambda observation, _: observation[0] > 2,
        out=output_directory,
        **user_code,
    )
    assert run.states_found == 2 and run.allowed["domain_cells"]
    assert run.solved is False
    for evaluation in (run.evaluation, outrider.evaluate(output_directory, **user_code)):
        assert evaluation.success_rate == pytest.approx(1 / 3, abs=0.15)
    assert support.run_episode(toy_envs.Corridor(), outrider.load(output_directory), 0) in (0, 1)
