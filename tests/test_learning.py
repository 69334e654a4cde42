"""Short end-to-end training runs."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
import toy_envs

import outrider
from outrider.core.learner_interfaces import RewardStreamParams
from outrider.core.types import Rollout, StepResult, TimeStep
from outrider.learners.ppo import PPO


@pytest.mark.slow
@pytest.mark.parametrize("bonus", ["", "+counts", "+episodic", "+rnd"])
@pytest.mark.parametrize("learner", ["ppo", "dqn"])
def test_each_learner_solves_corridor_with_each_bonus(learner, bonus):
    run = support.solve(toy_envs.Corridor, learner + bonus, steps=20_000, target_return=0.99)
    assert run.solved and run.stopped_by == "target"


def test_auto_solves_deep_sea():
    run = outrider.solve("outrider/DeepSea10-v0", steps=1e6, progress=False)
    assert run.solved and run.backend == "compiled"
    assert run.evaluation.mean_return == pytest.approx(0.99)


class ContinuousCorridor(toy_envs.Corridor):
    action_space = gymnasium.spaces.Box(0, 4, (1,))

    def step(self, action):
        return super().step(int(action[0] > 3))


def test_auto_learns_continuous_actions():
    assert support.solve(ContinuousCorridor, "auto", steps=40_000, target_return=0.99).solved


@pytest.mark.parametrize(("method", "is_solvable"), [("ppo+recurrent", True), ("ppo", False)])
def test_delayed_cue_requires_recurrent_policy(method, is_solvable):
    run = support.solve(
        toy_envs.DelayedCueEnv, method, steps=30_000 if is_solvable else 5000, target_return=0.95
    )
    assert run.solved == is_solvable
    returns = [
        support.run_episode(toy_envs.DelayedCueEnv(), run.policy, seed) for seed in range(40)
    ]
    assert (np.mean(returns) > 0.85) == is_solvable


@pytest.mark.parametrize(("scale", "offset", "reward_scale"), [(1e6, 0, 0.01), (1, 1000, 1000)])
def test_learning_is_invariant_to_observation_and_reward_scale(scale, offset, reward_scale):
    def make_env():
        env = gymnasium.wrappers.TransformReward(
            toy_envs.Corridor(), lambda reward: reward_scale * reward
        )
        return gymnasium.wrappers.TransformObservation(
            env, lambda observation: scale * observation + offset, None
        )

    assert support.solve(make_env, steps=20_000, target_return=0.99 * reward_scale).solved


@pytest.mark.slow
def test_bonus_changes_weights_without_task_reward(tmp_path):
    weights = []
    for weight in (0.0, 1.0):
        run = support.solve(
            lambda: gymnasium.wrappers.TransformReward(toy_envs.Corridor(), lambda _: 0.0),
            "ppo+counts",
            settings={"bonuses.0.weight": weight},
        )
        weights.append(run.policy.policy_model.network.head.weight)
    assert not np.allclose(*weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terminated", "truncated", "expected_value"),
    [(False, True, 10), (True, False, 1), (True, True, 1)],
    ids=["time limit", "termination", "both at once"],
)
def test_ppo_value_bootstraps_on_truncation_only(terminated, truncated, expected_value):
    learner, key = PPO(learning_rate=1e-2, width=8, epochs=4), jax.random.key(0)
    state, carry = learner.init(support.make_init_context(16), 1)
    ones = np.ones(16, np.float32)
    timestep = TimeStep({"observation": np.zeros(16, np.int32)}, 0 * ones, ones > 0)
    outcome = StepResult(
        timestep.observation, ones, ones == terminated, ones == truncated, 0 * ones
    )
    streams = RewardStreamParams(*np.float32([[0.9], [10], [1]]))

    @jax.jit
    def run_iteration(state, timestep):
        _, action, extras = learner.act(state, carry, timestep, key)
        rollout = jax.tree.map(
            lambda leaf: jnp.asarray(leaf)[None], Rollout(timestep, action, extras, outcome)
        )
        return learner.update(state, rollout, ones[None, :, None], streams, key)[0], extras.value

    for _ in range(400):
        state, estimate = run_iteration(state, timestep)
    assert 10 * estimate.mean() == pytest.approx(expected_value, rel=0.05)


class TruncateOrTerminateEnv(toy_envs.ConstantEnv):
    """Action 0 gives reward 1 and truncates, so it bootstraps. Action 1 gives 3 and terminates."""

    def step(self, action):
        return np.ones(1, np.float32), 1.0 + 2 * action, action == 1, action == 0, {}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "dqn"])
@pytest.mark.parametrize(("discount", "expected_action"), [(0.9, 0), (0.3, 1)])
def test_policy_bootstraps_on_truncation_but_not_termination(
    method, discount, expected_action, output_directory
):
    """Uses the latest parameters, because evaluation would select a policy that takes action 1."""
    run = support.solve(
        TruncateOrTerminateEnv, method, 10_000, {"discount": discount}, out=output_directory
    )
    latest_params = {
        name.partition("learner.policy_model.")[2]: array
        for name, array in support.load_training_state(output_directory).items()
    }
    policy_model = jax.tree.map_with_path(
        lambda path, _: latest_params[jax.tree_util.keystr(path, simple=True, separator=".")],
        run.policy.policy_model,
    )
    assert outrider.Policy(policy_model, greedy=True)(np.ones(1)) == expected_action
