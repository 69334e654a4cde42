"""Tests of user-defined environments and components."""

import jax.numpy as jnp
import pytest
import support
import toy_envs
from gymnasium import spaces
from numpy.testing import assert_equal

import outrider
from outrider.agents.on_policy import OnPolicy
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.bonus import Bonus
from outrider.core.interfaces import Measure
from outrider.learners.ppo import PPO


class LooseDtypeEnv(outrider.Env):
    """Uses loose dtypes: a Python float as its initial state, and an integer reward."""

    observation_space = spaces.Box(-9, 9, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps: int = 9

    def reset(self, key):
        return 0.0, jnp.zeros(1)

    def step(self, state, action, key):
        state = state + action[0]
        return state, state[None], (state > 4).astype(int), state > 4, {}


class DistanceNovelty(Measure):
    def init(self, context):
        return ()

    def score(self, state, rollout):
        return state, jnp.abs(rollout.outcome.observation["observation"][..., 0])


@pytest.mark.slow
def test_custom_jax_env_and_component_train_and_resume_exactly(tmp_path):
    agent = OnPolicy(PPO(), Rewards(bonuses=(Bonus(DistanceNovelty()),)))
    uninterrupted = support.solve(LooseDtypeEnv(), agent, 2000, out=tmp_path / "uninterrupted")
    resumed = support.solve(LooseDtypeEnv(), agent, 1000, out=tmp_path / "resumed")
    assert uninterrupted.backend == "compiled"
    with pytest.raises(outrider.OutriderError, match="Pass it again as method="):
        outrider.resume(resumed.out, env=LooseDtypeEnv())
    outrider.resume(resumed.out, env=LooseDtypeEnv(), method=agent, steps=2000, progress=False)
    assert_equal(
        support.load_training_state(resumed.out), support.load_training_state(uninterrupted.out)
    )
    assert outrider.evaluate(resumed.out, env=LooseDtypeEnv(), episodes=5).episodes == 5


def test_resume_rebuilds_builtin_components(output_directory):
    support.solve(toy_envs.Corridor, OnPolicy(PPO()), out=output_directory)
    run = outrider.resume(output_directory, env=toy_envs.Corridor, steps=1200, progress=False)
    assert run.steps == support.SETUP_STEPS + 5 * 128


def test_module_prefix_registers_env_id(tmp_path, monkeypatch):
    module_source = "import gymnasium; gymnasium.register('Custom-v0', 'toy_envs:Corridor', 0.25)"
    (tmp_path / "custom_tasks.py").write_text(module_source)
    monkeypatch.syspath_prepend(tmp_path)
    run = support.solve("custom_tasks:Custom-v0", env_kwargs={"limit": 5})
    assert "0.25 (the environment's reward threshold)" in run.target
    assert run.evaluation.mean_length <= 5
