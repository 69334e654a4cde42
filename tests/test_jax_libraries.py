"""Tests of third-party JAX environments, SB3 with Outrider's bonuses, and multi-device seeds."""

import os
import subprocess
import sys

import gymnasium
import pytest

import outrider

pytestmark = pytest.mark.extras


@pytest.mark.parametrize(
    ("library", "name", "target"),
    [
        ("gymnax", "gymnax/CartPole-v1", 400),
        ("gymnax", "gymnax/DeepSea-bsuite", 0.9),
        ("navix", "Navix-DoorKey-5x5-v0", 0.8),
    ],
)
def test_library_env_is_solved_on_compiled_backend(library, name, target, output_directory):
    pytest.importorskip(library)
    arguments = {"target_return": target, "steps": 1e6, "backend": "compiled", "progress": False}
    assert outrider.solve(name, out=output_directory, **arguments).solved
    assert outrider.evaluate(output_directory, episodes=20).mean_return >= 0.9 * target


def test_craftax_trains_on_compiled_backend():
    pytest.importorskip("craftax")
    arguments = {"steps": 10_000, "backend": "compiled", "method": "ppo", "progress": False}
    assert outrider.solve("Craftax-Classic-Symbolic-v1", **arguments).first_reward


def test_sb3_ppo_solves_deep_sea_20_with_a_bonus():
    pytest.importorskip("stable_baselines3")
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    from outrider.wrappers.sb3 import VecBonus

    torch.set_num_threads(1)  # rounding, and so the whole run, depends on the thread count
    name = "outrider/DeepSea20-v0"
    model = PPO("MlpPolicy", VecBonus(make_vec_env(name, 4)), seed=0)
    # The greedy policy can lose the solution for an update, so evaluate after each one.
    greedy_return = 0.0
    while greedy_return <= 0.98 and model.num_timesteps < 130_000:
        model.learn(1, reset_num_timesteps=False)
        greedy_return = evaluate_policy(model, gymnasium.make(name), 1, warn=False)[0]
    assert greedy_return > 0.98


def test_multi_seed_training_is_independent_of_device_count():
    script = """
import jax, outrider
from outrider.runner.config_resolution import resolve_config
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.runner.context import create_context
from outrider.training.multi_seed import MultiSeedTrainer
resolved = [
    resolve_config(RuntimeArguments("outrider/FourRooms-v0"), None, None, method="ppo", seed=seed)
    for seed in range(3)
]
settings = {"num_envs": 8, "rollout_size": 128}
contexts = [create_context(*arguments, {**settings}) for arguments in resolved]
trainer = MultiSeedTrainer(contexts[0].agent, [context.training for context in contexts])
positions = trainer.train_iteration(0)[0].observation["position"]
print(len({shard.rng_counter.step.device for shard in trainer._shards}), positions.sum((1, 2, 3)))
"""

    def run_script(device_count):
        environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(device_count)}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    assert run_script(2) == run_script(1).replace("1", "2", 1)
