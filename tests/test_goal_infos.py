"""Tests that HER passes each step's own info to `compute_reward`."""

import jax.numpy as jnp
import numpy as np
import pytest
import support
from fixture_envs import GoalEnv, LineEnv
from numpy.testing import assert_equal

import outrider
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.goal_infos import InfoReader, make_json_field, restore_info


class ContactEnv(GoalEnv):
    """`info["contact"]` exists only at position 5, and is read only for a reached goal."""

    def step(self, action):
        observation, _, terminated, truncated, _ = LineEnv.step(self, action)
        info = (
            {"contact": {"force": np.float32([2, 3]), "kind": "wall"}} if self.position == 5 else {}
        )
        return (
            observation,
            self.compute_reward(*observation.values(), info),
            terminated,
            truncated,
            info,
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        is_reached = (achieved_goal == desired_goal).all(-1) & (achieved_goal[..., 0] > 4)
        if np.any(is_reached) and "contact" in info and info["contact"]["kind"] == "wall":
            return is_reached - info["contact"]["force"].sum()
        return 1.0 * is_reached


def test_relabeled_rewards_use_nested_and_intermittent_info_entries():
    metadata = inspect_env(EnvFactory.from_env(ContactEnv, {}, 100), {})
    env, batch = ContactEnv(), metadata.reader.spec.make_zero_observation(3)
    env.reset(seed=0)
    env.position = 3
    for row in range(3):
        observation, *_, info = env.step(2)
        metadata.reader.read_into(batch, row, observation, info)
    goals, infos = batch["achieved_goal"], {"@info:": batch["@info:"]}
    rewards, _ = metadata.goal_reward_function.compute_reward_and_termination(
        goals, goals, infos, np.ones(3, bool)
    )
    assert rewards.tolist() == [0, -4, 1]


@pytest.mark.slow
def test_her_trains_and_resumes_with_nested_infos(output_directory):
    support.solve(ContactEnv, "dqn+her", out=output_directory, settings={"capacity": 1024})
    assert (
        outrider.resume(output_directory, env=ContactEnv, steps=1500, progress=False).steps >= 1500
    )


def test_info_is_not_stored_if_compute_reward_ignores_it():
    class InfoIndependentEnv(GoalEnv):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return 0.0

    assert (
        inspect_env(EnvFactory.from_env(InfoIndependentEnv, {}, 100), {}).reader.spec.extras == ()
    )


def test_info_serialization_preserves_values_and_raises_for_omitted_entries():
    info = {"a": np.int16([[1, 2]]), "b": {"c": [0.1, None]}, "d": np.True_}
    field = make_json_field({}, set())
    stored = InfoReader(field)(None, {**info, "frame": np.zeros(10_000), "handle": object()})
    restored = restore_info((field,), {field.name: stored})
    assert_equal(dict(restored), info)
    assert restored["a"].dtype == np.int16 and restored.get("absent", 7) == 7
    for key in ("frame", "handle"):
        with pytest.raises(outrider.OutriderError, match=key):
            restored.get(key)


class JaxGoalEnv(outrider.Env):
    max_episode_steps: int = 8
    observation_space, action_space = GoalEnv.observation_space, GoalEnv.action_space

    def reset(self, key):
        return jnp.zeros(1), {"achieved_goal": jnp.zeros(1), "desired_goal": jnp.full(1, 6.0)}

    def step(self, state, action, key):
        position, info = jnp.clip(state + action - 1, 0, 6), {"cost": {"effort": 1.0 * action}}
        observation = {"achieved_goal": position, "desired_goal": jnp.full(1, 6.0)}
        reward = self.compute_reward(position, observation["desired_goal"], info)
        return position, observation, reward, position[0] == 6, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all() - info.get("cost", {"effort": 0})["effort"]


@pytest.mark.slow
def test_jax_compute_reward_receives_the_info(output_directory):
    assert support.solve(JaxGoalEnv(), "dqn+her", out=output_directory).backend == "compiled"
    state = support.load_training_state(output_directory)
    assert set(state["training.0.agent.buffer.observation.@info:cost/effort"].ravel()) == {0, 1, 2}
    goal_reward_function = inspect_env(
        EnvFactory.from_env(JaxGoalEnv(), {}, 8), {}
    ).goal_reward_function
    goals = np.ones((2, 1))
    rewards, _ = goal_reward_function.compute_reward_and_termination(
        goals, goals, {"@info:cost/effort": np.float32([0, 2])}, None
    )
    assert rewards.tolist() == [1, -1]
