"""Interrupting, resuming and loading runs."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
import support
import toy_envs
from numpy.testing import assert_equal

import outrider
from outrider.evaluation.evaluator import Evaluator
from outrider.evaluation.scorer import Scorer

TESTS_DIRECTORY = Path(__file__).parent
UNREACHABLE_TARGET = {"target_return": 1e9}


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=TESTS_DIRECTORY, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("env", "backend", "method"),
    [
        ("outrider/DeepSea10-v0", "compiled", "ppo+episodic*counts"),
        pytest.param("outrider/DeepSea10-v0", "compiled", "dqn", marks=pytest.mark.slow),
        pytest.param("CartPole-v1", "gymnasium", "ppo+rnd+recurrent", marks=pytest.mark.slow),
        pytest.param("CartPole-v1", "gymnasium", "dqn", marks=pytest.mark.slow),
        pytest.param(
            "outrider/SlipperyMaze-v0", "compiled", "novelty-pursuit", marks=pytest.mark.slow
        ),
        pytest.param("PointMaze_UMaze-v3", "gymnasium", "auto", marks=pytest.mark.extras),
        pytest.param("CartPole-v1", "envpool", "dqn", marks=pytest.mark.slow),
        ("MiniGrid-LavaGapS5-v0", "envpool", "auto"),
    ],
)
def test_resumed_run_matches_uninterrupted_run(env, backend, method, tmp_path):
    if backend == "envpool":
        pytest.importorskip("envpool")
    uninterrupted = support.solve(
        env, method, 4000, backend=backend, out=tmp_path / "uninterrupted", **UNREACHABLE_TARGET
    )
    support.solve(
        env, method, 2000, backend=backend, out=tmp_path / "resumed", **UNREACHABLE_TARGET
    )
    resumed = outrider.resume(tmp_path / "resumed", steps=4000, progress=False)
    assert_equal(
        support.load_training_state(resumed.out), support.load_training_state(uninterrupted.out)
    )
    for name in ("steps", "evaluation", "first_reward", "states_found", "notes", "backend"):
        assert getattr(resumed, name) == getattr(uninterrupted, name)
    assert (resumed.replayed_steps > 0) == (backend != "compiled")
    records = [
        json.loads(line) for line in (resumed.out / "metrics.jsonl").read_text().splitlines()
    ]
    steps = [record["steps"] for record in records]
    assert steps == sorted(set(steps)) and steps[-1] == uninterrupted.steps


@pytest.mark.slow
def test_overlapped_learning_lags_and_resumes_exactly(tmp_path):
    arguments = {"backend": "gymnasium", **UNREACHABLE_TARGET}

    def run_dqn(name, steps, should_overlap_learning=True):
        settings = {"should_overlap_learning": should_overlap_learning}
        support.solve("CartPole-v1", "dqn", steps, settings, out=tmp_path / name, **arguments)
        return support.load_training_state(tmp_path / name)

    expected_state = run_dqn("uninterrupted", 4000)
    run_dqn("resumed", 2500)
    outrider.resume(tmp_path / "resumed", steps=4000, progress=False)
    assert_equal(support.load_training_state(tmp_path / "resumed"), expected_state)
    sequential_state = run_dqn("sequential", 4000, should_overlap_learning=False)
    assert any(not np.array_equal(x, expected_state[key]) for key, x in sequential_state.items())


@pytest.mark.slow
def test_training_depends_on_seed_and_not_on_evaluation(tmp_path, monkeypatch):
    def run_training(name, seed):
        support.solve(toy_envs.Corridor, steps=3000, seed=seed, out=tmp_path / name)
        return support.load_training_state(tmp_path / name)

    first_state, other_seed_state = run_training("first", 0), run_training("other", 1)
    monkeypatch.setattr(Evaluator, "should_evaluate", lambda *_: True)
    assert_equal(run_training("evaluated", 0), first_state)
    assert any(
        not np.array_equal(first_state[name], other_seed_state[name]) for name in first_state
    )


class SeedIgnoringEnv(toy_envs.Corridor):
    reset_count = 0

    def reset(self, *, seed=None, options=None):
        SeedIgnoringEnv.reset_count += 1
        return super().reset(seed=SeedIgnoringEnv.reset_count)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "restore"), [(SeedIgnoringEnv, True), (toy_envs.Corridor, False)])
def test_resume_restarts_episodes_when_replay_fails_or_is_disabled(env, restore, output_directory):
    support.solve(env, restore=restore, out=output_directory)
    run = outrider.resume(output_directory, env=env, steps=1500, progress=False)
    assert run.steps >= 1500 and "restarted" in run.notes[-1]
    assert (run.replayed_steps > 0) == restore


@pytest.mark.slow
def test_solved_run_resumes_training_only_for_new_target(output_directory):
    original = support.solve(
        toy_envs.Corridor, steps=20_000, target_return=0.5, out=output_directory
    )
    resumed = outrider.resume(output_directory, env=toy_envs.Corridor, progress=False)
    assert resumed.solved and (resumed.steps, resumed.evaluation) == (
        original.steps,
        original.evaluation,
    )
    retargeted = outrider.resume(
        output_directory,
        env=toy_envs.Corridor,
        steps=original.steps + 1,
        target_return=2,
        progress=False,
    )
    assert retargeted.solved is False and retargeted.steps > original.steps


@pytest.mark.slow
def test_sigint_saves_checkpoint_that_resumes_exactly(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        support.solve(
            toy_envs.make_signaling_env_class(signal.SIGINT),
            steps=6000,
            out=tmp_path / "interrupted",
        )
    assert (
        support.load_training_state(tmp_path / "interrupted")["training.0.rng_counter.step"] == 608
    )
    outrider.resume(tmp_path / "interrupted", env=toy_envs.Corridor, progress=False)
    support.solve(toy_envs.Corridor, steps=6000, out=tmp_path / "uninterrupted")
    assert_equal(
        *(support.load_training_state(tmp_path / name) for name in ("interrupted", "uninterrupted"))
    )


SIGTERM_SCRIPT = """
import signal, sys, support, toy_envs

class PreemptedEnv(toy_envs.Corridor):
    def step(self, action):
        if self.total_step_count == 600:  # in every environment, because signals often repeat
            signal.raise_signal(signal.SIGTERM)
        return super().step(action)

support.solve(lambda: PreemptedEnv(), steps=6000, out=sys.argv[1])
"""


@pytest.mark.slow
def test_sigterm_saves_checkpoint_before_exit(output_directory):
    assert run_python(SIGTERM_SCRIPT, output_directory).returncode == -signal.SIGTERM
    assert support.load_training_state(output_directory)["training.0.rng_counter.step"] == 608


@pytest.mark.slow
def test_interrupted_evaluation_is_repeated_on_resume(tmp_path, monkeypatch):
    def run_solve(name):
        return support.solve(
            toy_envs.Corridor, steps=20_000, target_return=0.5, out=tmp_path / name
        )

    def interrupt_test(self, *arguments, run_test=Scorer.run_test, **kwargs):
        signal.raise_signal(signal.SIGINT)
        return run_test(self, *arguments, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Scorer, "run_test", interrupt_test)
        run_solve("interrupted")
    resumed = outrider.resume(tmp_path / "interrupted", env=toy_envs.Corridor)
    uninterrupted = run_solve("uninterrupted")
    assert resumed.solved and (resumed.steps, resumed.evaluation) == (
        uninterrupted.steps,
        uninterrupted.evaluation,
    )


LOAD_AND_RUN_SCRIPT = """
import sys, gymnasium, minigrid, outrider, support
policy, env = outrider.load(sys.argv[1]), gymnasium.make(sys.argv[2])
print([float(support.run_episode(env, policy, int(seed))) for seed in sys.argv[3:]])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "backend", "target"),
    [("CartPole-v1", "gymnasium", 40), ("MiniGrid-Empty-Random-5x5-v0", "envpool", 0.8)],
)
def test_loaded_policy_reproduces_return_on_plain_gymnasium(
    env, backend, target, output_directory, monkeypatch
):
    if backend == "envpool":
        pytest.importorskip("envpool")
    test_seeds, run_episodes = [], Scorer._run_episodes

    def record_seeds(self, batch_policy, seeds, *rest):
        test_seeds[:] = seeds if len(seeds) == 100 else test_seeds
        return run_episodes(self, batch_policy, seeds, *rest)

    monkeypatch.setattr(Scorer, "_run_episodes", record_seeds)
    run = support.solve(
        env, steps=100_000, target_return=target, backend=backend, out=output_directory
    )
    assert run.solved and len(test_seeds) >= 100
    result = run_python(LOAD_AND_RUN_SCRIPT, output_directory, env, *test_seeds)
    assert result.returncode == 0, result.stderr
    returns = json.loads(result.stdout.splitlines()[-1])
    assert np.mean(returns) == pytest.approx(run.evaluation.mean_return, rel=1e-3)
    assert not any("truncated" in note for note in run.notes)


@pytest.mark.slow
def test_policy_step_matches_stateful_call(tmp_path):
    support.solve(toy_envs.DelayedCueEnv, "ppo+recurrent").policy.save(
        tmp_path / "policy.safetensors"
    )
    policy = outrider.load(tmp_path / "policy.safetensors")
    policy.greedy = False
    observations = gymnasium.spaces.Box(-1, 1, (10, 3, 2), seed=0).sample()
    step, state, batched_actions = jax.jit(policy.step), policy.start([4, 5, 6]), []
    for observation in observations:
        state, action = step(state, observation)
        batched_actions.append(int(action[1]))
    policy.reset(seed=5)
    assert [policy(observation) for observation in observations[:, 1]] == batched_actions
