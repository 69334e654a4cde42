"""Tests of the off-policy learners, with and without HER."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
import toy_envs
from gymnasium import spaces
from numpy.testing import assert_allclose

import outrider
from outrider.core.learner_interfaces import ReplayBatch, RewardStreamParams
from outrider.core.returns import compute_retrace_targets
from outrider.core.types import Action, BehaviorInfo
from outrider.learners.acer import compute_bias_corrected_gradient, project_to_trust_region
from outrider.networks.distributions import ActionDistribution
from outrider.parts import ACER, DDPG, DQN, SAC, TD3

LEARNERS = [
    DQN(width=16, window=1, batch_size=32),
    ACER(width=16, window=1, batch_size=32, learning_rate=3e-3),
    DDPG(width=16, batch_size=32),
    TD3(width=16, batch_size=32),
    SAC(width=16, batch_size=32, temperature=1e-4),
]


def test_retrace_targets_match_reference():
    """TD errors are 1 + 1 - 1, 2 + 2 - 3 and 3 - 5. The last two have traces of 0.5 and 1."""
    inputs = [1, 2, 3], [1, 3, 5], [2, 4, 9], [9, 0.5, 2]
    terminated = np.array([False, False, True])
    targets = compute_retrace_targets(*np.float32(inputs), terminated, np.ones(3, bool), 0.5)
    assert_allclose(targets, [1 + 1 + 0.25 * (1 - 1), 3 + 1 - 1, 3])
    truncated_targets = compute_retrace_targets(
        *np.float32(inputs), terminated, np.array([True, True, False]), 0.5
    )
    assert_allclose(truncated_targets[:2], [1 + 1 + 0.25, 3 + 1])


def test_acer_gradient_corrects_truncation_bias():
    policy, ratio = np.float32([[0.8, 0.2], [4, 0.25]])
    gradient = compute_bias_corrected_gradient(
        policy, ratio, np.int32(0), np.float32(3), np.float32([1, -4]), 2
    )
    assert_allclose(gradient, [2 * 3 / 0.8 + (1 - 2 / 4) * 1, 0], rtol=1e-4)


@pytest.mark.parametrize(("delta", "expected"), [(2, [1, 5]), (10, [3, 5])])
def test_trust_region_projection_removes_only_the_excess(delta, expected):
    assert_allclose(
        project_to_trust_region(np.float32([3, 5]), np.float32([2, 0]), delta), expected, rtol=1e-5
    )


def test_sac_log_density_includes_tanh_correction():
    distribution = ActionDistribution(
        jnp.zeros((20_000, 0, 1)), jnp.full((20_000, 1), 0.5), jnp.zeros((20_000, 1))
    )
    action, log_density = SAC()._get_policy_action(distribution, jax.random.key(0))
    # The expectation of indicator / density equals the length of the interval.
    assert np.mean(np.exp(-log_density) * (np.abs(action[:, 0]) < 0.5)) == pytest.approx(
        1, rel=0.05
    )


@pytest.mark.parametrize("learner", LEARNERS, ids=lambda learner: type(learner).__name__)
@pytest.mark.parametrize(("terminated", "expected_value"), [(False, 1.0), (True, 0.5)])
def test_learner_converges_to_optimal_action_and_value(learner, terminated, expected_value):
    """One state. The optimal action gives reward 1, the discount is 0.5, and the scale is 2."""
    is_discrete, key = isinstance(learner, DQN | ACER), jax.random.key(0)
    action_space = spaces.Discrete(2) if is_discrete else spaces.Box(-1, 1, (1,))
    context = support.make_init_context(1)._replace(spec=support.make_spec(actions=action_space))
    streams = RewardStreamParams(*np.float32([[0.5], [2], [1]]))
    observation = {"observation": np.zeros((2, 32), "i")}
    continuous_action = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 32, 1)
    action = Action(np.int32(continuous_action > 0), continuous_action)
    reward = np.float32(continuous_action > 0) if is_discrete else (1 + continuous_action) / 2
    behavior = BehaviorInfo(np.full((1, 32, 2), 0.5, np.float32), None)
    all_true = np.ones((1, 32), bool)
    batch = jax.device_put(
        ReplayBatch(observation, action, behavior, reward, all_true & terminated, all_true)
    )

    def run_update(state, key):
        return learner.update(state, batch, streams, key)[0], None

    state, _ = jax.lax.scan(run_update, learner.init(context, 1), jax.random.split(key, 2500))
    assert learner.compute_state_value(state, {"observation": np.zeros(1, "i")}) == pytest.approx(
        expected_value, abs=0.07
    )
    assert outrider.Policy(learner.get_policy_model(state), greedy=True)(0) == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dqn+her", "acer+her", "sac+her", "td3+her"])
def test_her_solves_goal_dictionary_task(method):
    is_continuous = method[0] in "st"
    run = support.solve(lambda: toy_envs.make_goal_line(is_continuous), method, 20_000)
    assert run.solved


@pytest.mark.slow
def test_auto_selects_her_for_jax_goal_task(output_directory):
    run = outrider.solve(
        "outrider/BitFlipping-v0", env_kwargs={"size": 16}, steps=60_000, out=output_directory
    )
    assert run.solved and 'type = "her"' in (output_directory / "settings.toml").read_text()


@pytest.mark.parametrize(
    ("env", "method", "message"),
    [
        ("CartPole-v1", "td3", "continuous actions"),
        ("Pendulum-v1", "acer", "Discrete"),
        ("CartPole-v1", "dqn+her", "compute_reward"),
        ("CartPole-v1", "ppo+her", "replay"),
    ],
)
def test_incompatible_method_and_env_raise_error(env, method, message):
    with pytest.raises(outrider.OutriderError, match=message):
        support.solve(env, method)
