"""Silent failure modes of exploration bonuses."""

import numpy as np
import pytest
import support
import toy_envs
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation, TransformReward


@pytest.mark.slow
def test_steps_to_solve_are_independent_of_reward_scale():
    def count_steps_to_solve(reward_scale):
        def make_env():
            return TransformReward(toy_envs.Corridor(), lambda reward: reward_scale * reward)

        run = support.solve(make_env, "ppo+rnd", steps=20_000, target_return=0.99 * reward_scale)
        assert run.solved
        return run.steps

    step_counts = [count_steps_to_solve(reward_scale) for reward_scale in (0.01, 1, 1000)]
    assert max(step_counts) <= 1.5 * min(step_counts)


@pytest.mark.slow
def test_rnd_solves_task_with_large_constant_feature():
    def make_env():
        space = spaces.Box(0, 1e6, (2,))
        return TransformObservation(
            toy_envs.Corridor(), lambda observation: np.float32([*observation, 1e6]), space
        )

    assert support.solve(make_env, "ppo+rnd", steps=20_000, target_return=0.99).solved


class LavaCorridor(toy_envs.Corridor):
    """Starts in cell 1, 4 steps from the goal. Cell 0 terminates the episode with reward 0."""

    def __init__(self):
        super().__init__(limit=50)
        self.episodes = []

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.position[0] = 1
        return self.position, {}

    def step(self, action):
        position, reward, is_success, truncated, info = super().step(action)
        has_failed = position[0] == 0
        if is_success or has_failed or truncated:
            self.episodes.append((has_failed, self.step_count))
        return position, reward, is_success or has_failed, truncated, info


@pytest.mark.parametrize("bonus", ["counts", "episodic", "rnd"])
def test_bonus_rewards_neither_early_termination_nor_goal_delay(bonus):
    """Checks the last training episodes, because evaluation selects the run's best policy."""
    envs = []

    def make_env():
        envs.append(LavaCorridor())
        return envs[-1]

    support.solve(make_env, f"ppo+{bonus}", steps=6000, target_return=2)
    training_envs = sorted(envs, key=lambda env: env.total_step_count)[
        -support.SMALL_SETTINGS["num_envs"] :
    ]
    failure_rate, mean_length = np.mean([env.episodes[-20:] for env in training_envs], (0, 1))
    assert failure_rate < 0.1 and mean_length < 4.5  # a random policy has a failure rate of 0.8


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [1, 64])
def test_same_step_budget_solves_task_for_any_num_envs(num_envs):
    settings = {"num_envs": num_envs}
    assert support.solve(
        toy_envs.Corridor, "ppo+counts", 20_000, settings, target_return=0.99
    ).solved
