"""Budgets, signals and resuming of `icql`, `journey`, `curious_ilqr` and `hype`."""

import itertools
import json
import signal
import time

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_equal

import outrider
from outrider.core.deadline import get_deadline
from outrider.planning import curious_ilqr
from outrider.skills import hype, journey
from outrider.storage.run_directory import RunDirectory
from outrider.tasks.two_link_arm import compute_cost
from outrider.teams import icql

BREAKOUT, ARM = "outrider/Breakout-v0", "outrider/TwoLinkArm-v0"
HYPE_SETTINGS = {"effects": 1, "generations": 1, "patience": 2}
ICQL_SETTINGS = {"width": 8, "window": 2, "capacity": 2048}


def make_mountain_hunt():
    pytest.importorskip("pettingzoo")
    from outrider.tasks.mountain_hunt import MountainHunt

    return MountainHunt(rows=3, columns=3)


def run_icql(steps=2500, **kwargs):
    team = icql(make_mountain_hunt, steps=steps, settings=ICQL_SETTINGS, **kwargs)
    weights = [jax.tree.leaves(policy.policy_model) for policy in team.policies.values()]
    return team.steps, team.history, team.evaluation, weights


def run_journey(steps=2500, env="Pendulum-v1", **kwargs):
    settings = {"num_envs": 8, "rollout_size": 128}
    result = journey(env, skills=4, length=5, steps=steps, settings=settings, **kwargs)
    return result.steps, result.bits, jax.tree.leaves(result.policy.policy_model)


def run_ilqr(episodes=3, env=ARM, cost=compute_cost, **kwargs):
    settings = {"horizon": 8, "capacity": 16, "iterations": 2, "noise": 0.1}
    controller = curious_ilqr(env, cost, episodes=episodes, **settings, **kwargs)
    action = controller(controller.observations[0][0])
    return controller.costs, controller.observations, controller.actions, action


def run_hype(steps=20_000, env=BREAKOUT, **kwargs):
    chain = hype(env, steps=steps, **HYPE_SETTINGS | kwargs)
    env, actions = gymnasium.make(BREAKOUT), []
    for link in chain.links:
        for skill in [(link.effect, index) for index in range(len(link.motions))]:
            observation, _ = env.reset(seed=0)
            chain.reset()
            for _ in range(100):
                actions.append(chain(observation, skill=skill))
                observation, *_ = env.step(actions[-1])
    return chain.steps, [tuple(link) for link in chain.links], actions


def make_interrupt_callback(record_number):
    """Return a callback that sends SIGINT at the `record_number`-th metrics record."""
    record_numbers = itertools.count(1)
    return lambda _: next(record_numbers) == record_number and signal.raise_signal(signal.SIGINT)


def make_aborting_env(env_id, step_number):
    """Return a factory whose environments send SIGINT, without a grace period, at that step."""
    step_numbers = itertools.count(1)

    def count_step(reward):
        if next(step_numbers) == step_number:
            signal.raise_signal(signal.SIGINT)
            get_deadline().cancel(0.0)
        return reward

    return lambda: gymnasium.wrappers.TransformReward(gymnasium.make(env_id), count_step)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("run", [run_icql, run_journey, run_ilqr, run_hype])
def test_interrupted_and_resumed_call_equals_uninterrupted_call(run, output_directory, capsys):
    expected = run()
    for record_number in (2, 1):
        with pytest.raises(KeyboardInterrupt):
            run(out=output_directory, callback=make_interrupt_callback(record_number))
    assert_equal(run(out=output_directory), expected)
    records = []
    assert_equal(run(out=output_directory, callback=records.append), expected)
    assert not records, "a finished run must not train again"
    steps = [record["steps"] for record in RunDirectory(output_directory).read_metrics()]
    assert len(steps) > 2 and steps == sorted(set(steps))
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "budgets"),
    [(run_journey, [1200]), (run_ilqr, [1]), (run_hype, range(2000, 20_000, 4000))],
)
def test_larger_budget_extends_run(run, budgets, output_directory):
    for budget in budgets:
        run(budget, out=output_directory)
    assert_equal(run(out=output_directory), run())


@pytest.mark.slow
def test_icql_extension_keeps_evaluating(output_directory):
    _, history, *_ = run_icql(out=output_directory)
    steps, extended_history, *_ = run_icql(5000, out=output_directory)
    assert extended_history[: len(history)] == history
    assert len(extended_history) == len(history) + 5 and extended_history[-1][0] == steps >= 5000


@pytest.mark.slow
def test_ilqr_repeats_aborted_episode(output_directory):
    env = make_aborting_env(ARM, 20)
    with pytest.raises(KeyboardInterrupt):
        run_ilqr(env=env, out=output_directory)
    assert_equal(run_ilqr(env=env, out=output_directory), run_ilqr())


@pytest.mark.slow
def test_hype_repeats_aborted_round_and_counts_its_steps(output_directory):
    env = make_aborting_env(BREAKOUT, 3500)
    with pytest.raises(KeyboardInterrupt):
        run_hype(100_000, env, out=output_directory)
    steps, *result = run_hype(100_000, env, out=output_directory)
    expected_steps, *expected = run_hype(100_000, env)
    assert_equal(result, expected)
    assert 0 < steps - expected_steps < 2000


@pytest.mark.slow
def test_icql_seconds_budget_returns_evaluated_policies(output_directory, capsys):
    run_icql(1)  # fills the compilation cache
    start_time = time.perf_counter()
    steps, history, evaluation, _ = run_icql(10**9, seconds=6, out=output_directory, progress=True)
    assert time.perf_counter() - start_time < 10
    assert evaluation.episodes > 0 and [step for step, _ in history] in ([], [steps])
    assert "Budget: 1,000,000,000 steps or 6 s" in capsys.readouterr().err


def test_ilqr_controller_acts_if_seconds_end_before_first_episode():
    controller = curious_ilqr(ARM, compute_cost, horizon=2, seconds=1e-6)
    assert not controller.costs
    assert np.isfinite([controller(np.zeros(4)) for _ in range(5)]).all()


@pytest.fixture(scope="module")
def hype_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hype")
    run_hype(1, out=directory)
    return directory


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: run_hype(out=out, seed=1), "seed=0, not 1"),
        (lambda out: run_hype(out=out, effects=2), "effects=1, not 2"),
        (lambda out: run_hype(out=out, env="CartPole-v1"), "not 'CartPole-v1'"),
        (lambda out: run_hype(out=out, objects=lambda x, _: {"ball": x["ball"]}), "made for"),
        (lambda out: run_ilqr(out=out), r"holds a run of hype\(\)"),
        (lambda out: run_hype(out=out / "metrics.jsonl"), "is a file"),
        (lambda out: run_hype(out=out / "tensorboard"), "but no checkpoint"),
        (lambda out: outrider.solve("CartPole-v1", out=out), "would overwrite"),
        (outrider.resume, r"written by hype\(\)"),
        (outrider.report, r"written by hype\(\)"),
    ],
)
def test_mismatched_call_is_rejected_without_modifying_directory(call, message, hype_directory):
    files = read_files(hype_directory)
    with pytest.raises(outrider.OutriderError, match=message):
        call(hype_directory)
    assert read_files(hype_directory) == files


def test_ilqr_rejects_changed_cost_function(output_directory):
    run_ilqr(1, out=output_directory)
    with pytest.raises(outrider.OutriderError, match="another cost function"):
        run_ilqr(out=output_directory, cost=lambda *inputs: 2 * compute_cost(*inputs))


def test_output_directory_is_locked_during_run(output_directory):
    def start_second_call(record):
        with pytest.raises(outrider.OutriderError, match="Another process"):
            run_hype(out=output_directory)
        records.append(record)

    records = []
    run_hype(1, out=output_directory, callback=start_second_call)
    assert records == [json.loads((output_directory / "metrics.jsonl").read_text())]
