"""Tests of `outrider check`."""

import json
import random

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

import outrider
from outrider.runner import env_check


@pytest.fixture(autouse=True)
def shorten_random_rollout(monkeypatch):
    monkeypatch.setattr(env_check, "_ROLLOUT_SECONDS", 0.3)


class GlobalRngEnv(toy_envs.Corridor):
    def step(self, action):
        return super().step(random.randrange(2))


class TerminatedAtTimeLimitEnv(toy_envs.ConstantEnv):
    def reset(self, **kwargs):
        self.elapsed_steps = 0
        return super().reset(**kwargs)

    def step(self, action):
        self.elapsed_steps += 1
        return np.float32([action]), 0.0, self.elapsed_steps == 7, False, {}


class EmptyMaskEnv(toy_envs.Corridor):
    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.zeros(2)}


def make_transformed_env(transform, space):
    return lambda: TransformObservation(toy_envs.Corridor(), transform, space)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "is_usable", "expected_fault"),
    [
        (toy_envs.LegacyStepEnv, False, "old `gym` interface"),
        (lambda: toy_envs.FaultyEnv("observation"), False, "nan in its observation"),
        (lambda: toy_envs.FaultyEnv("raise"), False, "the user's own words"),
        (GlobalRngEnv, True, "not deterministic given the seed"),
        (TerminatedAtTimeLimitEnv, True, "`terminated` at step 7"),
        (toy_envs.ConstantEnv, True, "never changed"),
        (toy_envs.ConstantEnv, True, "Gymnasium's checker"),
        (EmptyMaskEnv, True, "allowed no action"),
        (make_transformed_env(np.copy, spaces.Box(0, 3, (1,))), True, "held 4 at index 0"),
        (
            make_transformed_env(lambda observation: observation / 2, spaces.Box(0, 5, (1,), int)),
            True,
            "declared as int64",
        ),
        (
            make_transformed_env(
                lambda observation: np.float64(observation) / 500 + 1e6,
                spaces.Box(0, 3e9, (1,), float),
            ),
            True,
            "32 bits",
        ),
    ],
)
def test_check_reports_fault(env, is_usable, expected_fault):
    result = outrider.check(env, episode_limit=100)
    assert result.usable == is_usable and expected_fault in " ".join(result.faults)
    assert "none found" not in str(result)


@pytest.mark.parametrize("env", [toy_envs.make_lock, "CartPole-v1", "outrider/DeepSea10-v0"])
def test_check_reports_no_fault_for_valid_env(env):
    result = outrider.check(env)
    assert (result.faults, result.repeatable, result.restores) == ([], True, "snapshots")


def test_check_counts_rewarded_episodes():
    def get_rollout_statistics(transform_reward):
        return outrider.check(
            lambda: gymnasium.wrappers.TransformReward(toy_envs.StepCounterEnv(), transform_reward)
        ).play

    rewarded = get_rollout_statistics(lambda reward: reward)
    unrewarded = get_rollout_statistics(lambda reward: 0.0)
    assert rewarded.rewarded_episodes == rewarded.episodes > 0 and 3 < rewarded.mean_return < 5
    assert (unrewarded.rewarded_episodes, unrewarded.first_reward) == (0, None)


def test_check_command_prints_report_and_sets_exit_status(run_command):
    status, output, _ = run_command(f"check '{toy_envs.__file__}:make_lock' --json")
    report = json.loads(output)
    assert (status, report["time_limit"], report["action_space"]) == (0, 80, "Discrete(3)")
    assert report["auto"][0].startswith("search and distillation")
    status, output, _ = run_command(f"check '{toy_envs.__file__}:LegacyStepEnv'")
    assert status == 2 and "cannot be trained on" in output
