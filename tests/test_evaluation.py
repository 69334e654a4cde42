"""The conditions for `solved`: success detection, complete episodes, and evaluation on resume."""

import json
import os
import signal

import gymnasium
import pytest
import support
import toy_envs
from fixture_envs import LineEnv
from gymnasium import spaces

import outrider
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.evaluation import scorer
from outrider.runner.policy_training import PolicyTraining


def make_scripted_env(rewards, terminates, final_info=None):
    """Return an environment class that gives `rewards` in order, regardless of the actions."""

    class ScriptedEnv(toy_envs.ConstantEnv):
        def reset(self, *, seed=None, options=None):
            self.step_count = 0
            return super().reset()

        def step(self, action):
            self.step_count += 1
            is_last = self.step_count == len(rewards)
            done_flags = is_last and terminates, is_last and not terminates
            info = (is_last and final_info) or {}
            return super().step(action)[0], rewards[self.step_count - 1], *done_flags, info

    return ScriptedEnv


@pytest.mark.parametrize(
    ("rewards", "terminates", "expected"),
    [
        ([0, 0, 0.3], True, True),
        ([-1, -1, -1, 2], True, True),
        ([0.01, 0.01, 1], True, True),
        ([0.01, 0.01, 0.01], False, False),
        ([1, 1, 1], True, False),
        ([1, 2, 3], True, False),
        ([0, 0, 1], False, False),
        ([1, 0, 0], True, False),
    ],
    ids=str,
)
def test_success_without_info_key_requires_terminal_goal_reward(rewards, terminates, expected):
    env = make_scripted_env(rewards, terminates)
    assert support.solve(env, target_success=0.9).solved is expected
    assert outrider.search(env, target_success=1, steps=2000, progress=False).reached is expected


@pytest.mark.slow
def test_minigrid_success_is_detected_without_info_key():
    pytest.importorskip("minigrid")
    assert support.solve("MiniGrid-Empty-5x5-v0", steps=60_000, target_success=0.9).solved


@pytest.fixture
def short_limits(monkeypatch):
    """Reduce the default episode limit to 100 steps, and the evaluation limit to 1,000."""
    monkeypatch.setattr("outrider.core.limits.DEFAULT_EPISODE_LIMIT", 100)
    monkeypatch.setattr(scorer, "MAX_UNDECLARED_EPISODE_LENGTH", 1000)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "expected"), [(-200, False), (-400, True)])
def test_evaluation_continues_episode_beyond_default_limit(
    target, expected, short_limits, output_directory
):
    env = make_scripted_env([-1] * 350, terminates=False)
    run = support.solve(env, target_return=target, out=output_directory)
    assert (run.solved, run.evaluation.mean_return) == (expected, -350)
    assert outrider.evaluate(output_directory, env=env, episodes=2).mean_length == 350


@pytest.mark.slow
def test_episodes_truncated_by_default_limit_never_meet_target(short_limits):
    run = support.solve(toy_envs.ConstantEnv, steps=3000, target_return=0)
    assert run.solved is False and run.evaluation.cut_episodes == run.evaluation.episodes
    assert "did not end and were truncated" in run.notes[-1]
    assert support.solve(toy_envs.ConstantEnv, target_return=0, episode_limit=100).solved


def test_sampling_is_chosen_where_greedy_episodes_never_end(short_limits):
    class ToggleEnv(toy_envs.ConstantEnv):
        """Terminates once two different actions have been taken."""

        def reset(self, *, seed=None, options=None):
            self.actions = set()
            return super().reset()

        def step(self, action):
            self.actions.add(int(action))
            return super().step(action)[0], 0.0, len(self.actions) > 1, False, {}

    run = support.solve(ToggleEnv, target_return=0)
    assert run.solved and run.evaluation.cut_episodes == 0


def test_search_does_not_meet_target_with_truncated_return(short_limits):
    env = make_scripted_env([-1] * 350, terminates=False)
    assert not outrider.search(env, target_return=-200, steps=30_000, progress=False).reached


def test_atari_native_time_limit_is_detected():
    pytest.importorskip("ale_py")
    assert inspect_env(EnvFactory.from_env("ALE/Pong-v5", {}, None), {}).native_time_limit == 27_000


def make_choice_env(rewarded_action, state_count=2):
    class ChoiceEnv(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(state_count), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            is_success = action == rewarded_action
            return 1, float(is_success), True, False, {"is_success": is_success}

    return ChoiceEnv


@pytest.mark.slow
def test_resume_reevaluates_solved(output_directory):
    original = support.solve(make_choice_env(0), steps=5000, out=output_directory)
    resumed = outrider.resume(
        output_directory, env=make_choice_env(1), steps=original.steps, progress=False
    )
    assert original.solved and resumed.solved is False and resumed.evaluation.success_rate < 0.5


def test_resume_and_evaluate_reject_different_discrete_size(output_directory):
    support.solve(make_choice_env(0), out=output_directory)
    for function in (outrider.resume, outrider.evaluate):
        with pytest.raises(outrider.OutriderError, match=r"from 0 to 1, but .* from 0 to 2"):
            function(output_directory, env=make_choice_env(0, state_count=3))


@pytest.fixture
def trained_files(output_directory):
    run = support.solve(LineEnv, steps=6000, target_return=2, out=output_directory)
    assert run.evaluation.mean_return == 1
    return {
        name: (output_directory / name).read_bytes()
        for name in ("policy.safetensors", "result.json")
    }


@pytest.mark.slow
def test_interrupted_resume_keeps_the_policy_and_the_result(trained_files, output_directory):
    with pytest.raises(KeyboardInterrupt):
        outrider.resume(
            output_directory,
            env=LineEnv,
            steps=10**6,
            callback=lambda _: os.kill(os.getpid(), signal.SIGINT),
        )
    assert {name: (output_directory / name).read_bytes() for name in trained_files} == trained_files
    assert "Unfinished" in outrider.report(output_directory, animate=False).read_text()


@pytest.mark.slow
def test_resume_returns_earlier_policy_after_regression(
    trained_files, output_directory, monkeypatch
):
    class NegatedTrainingRewardEnv(LineEnv):
        def reset(self, *, seed=None, options=None):
            self.sign = -1 if seed < 2**29 else 1  # the range of training seeds
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, self.sign * reward, *rest

    # The policy file is then the only copy of the good policy.
    load_checkpoint = PolicyTraining.load_state

    def load_without_best_result(training, *arguments):
        training.evaluator.state.best_result = None
        return load_checkpoint(training, *arguments)

    monkeypatch.setattr(PolicyTraining, "load_state", load_without_best_result)
    monkeypatch.setattr(
        outrider.evaluation.evaluator.Evaluator, "should_evaluate", lambda *_: False
    )
    run = outrider.resume(
        output_directory, env=NegatedTrainingRewardEnv, steps=20_000, progress=False
    )
    assert run.history[-1]["mean_return"] > -0.1 and run.evaluation.mean_return == 1
    assert outrider.evaluate(output_directory, env=LineEnv).mean_return == 1


def test_directory_without_its_checkpoint_is_not_overwritten(trained_files, output_directory):
    for name in ("checkpoint.safetensors", "metrics.jsonl"):
        (output_directory / name).unlink()
    with pytest.raises(outrider.OutriderError, match=r"checkpoint\.safetensors does not exist"):
        outrider.resume(output_directory, env=LineEnv, steps=600)
    assert {name: (output_directory / name).read_bytes() for name in trained_files} == trained_files


def test_best_policy_is_saved_when_the_environment_raises(output_directory):
    class FailingEnv(LineEnv):
        should_fail = False

        def step(self, action):
            if FailingEnv.should_fail:
                raise ZeroDivisionError
            return super().step(action)

    def fail_once_trained(metrics):
        FailingEnv.should_fail = metrics.get("best_return") == 1

    with pytest.raises(ZeroDivisionError):
        support.solve(
            FailingEnv,
            steps=10**5,
            target_return=2,
            out=output_directory,
            callback=fail_once_trained,
        )
    assert outrider.evaluate(output_directory, env=LineEnv).mean_return == 1


@pytest.mark.slow
def test_resume_accepts_stall_seconds(trained_files, output_directory, run_command):
    env = f"{toy_envs.__file__.replace('toy_envs', 'fixture_envs')}:LineEnv"
    assert json.loads(
        run_command(f"resume {output_directory} --env {env} --stall-seconds 99 --json")[1]
    )["steps"]
    assert "stall_seconds = 99" in (output_directory / "settings.toml").read_text()
