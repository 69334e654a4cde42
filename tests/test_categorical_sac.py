"""Tests of `CategoricalSAC`, the learner of the method `sac`."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
import support
from gymnasium import spaces
from numpy.testing import assert_allclose

import outrider
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.learner_interfaces import ReplayBatch, RewardStreamParams
from outrider.core.types import Action, TimeStep
from outrider.learners.categorical_sac import compute_target_distribution
from outrider.networks.categorical_critic import (
    CategoricalCritics,
    NormalizedLayer,
    project_onto_support,
)
from outrider.parts import CategoricalSAC
from outrider.runner.context import create_context

SUPPORT = np.float32([-1, 0, 1])[None, :, None]
SMALL_LEARNER = {"width": 16, "critic_width": 16, "batch_size": 32, "atom_count": 15}
BOX = spaces.Box(-2, 4, (1,))


class CuedActionEnv(gymnasium.Env):
    """One-step episodes. The reward is 1000 if every action variable matches the observed cue."""

    observation_space = spaces.Discrete(2)

    def __init__(self, action_space, expected_actions):
        self.action_space = action_space
        self.expected_actions = [spaces.flatten(action_space, x) for x in expected_actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        assert self.action_space.contains(action)
        error = np.abs(spaces.flatten(self.action_space, action) - self.expected_actions[self.cue])
        return self.cue, 1000.0 * max(0, 1 - error.max() ** 2), True, False, {}


class MaskedChoiceEnv(gymnasium.Env):
    """Pays the chosen index of 4. One index, which is not observed, is masked in each episode."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.int8(np.arange(4) != self.np_random.integers(2, 4))
        return 0, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action], f"Action {action} is masked."
        return 0, float(action), True, False, {"action_mask": self.mask}


def test_projection_splits_probability_and_clips_to_the_support():
    probabilities, values = np.float32([[0.5, 0.3, 0.2], [-7, 0.25, 1]])[:, None, :, None]
    projected = project_onto_support(probabilities, values, SUPPORT)
    assert_allclose(projected.ravel(), [0.5, 0.3 * 0.75, 0.3 * 0.25 + 0.2], rtol=1e-6)


@pytest.mark.parametrize(("max_value", "expected_value"), [(np.inf, 0.35), (0.1, 0.1)])
def test_target_uses_the_lowest_critic_and_obeys_bounds(max_value, expected_value):
    """The critics' means are 0.6 and 0.2. The scaled reward is 0.25, and the discount 0.5."""
    logits = np.log(np.float32([[0.1, 0.2, 0.7], [0.2, 0.4, 0.4]]))[:, None, :, None]
    streams = RewardStreamParams(*np.float32([[0.5], [4], [1]]), max_value=max_value)
    probabilities, value = compute_target_distribution(
        logits, np.float32([[1]]), np.float32([[0.5]]), streams, SUPPORT
    )
    assert_allclose([value.item(), (probabilities * SUPPORT).sum()], expected_value, rtol=1e-5)


@pytest.mark.parametrize(("max_noise_steps", "expected_fraction"), [(1, 0), (2, 1 / 6)])
def test_noise_is_held_for_the_expected_fraction_of_steps(max_noise_steps, expected_fraction):
    """Durations 1 and 2 have probabilities 0.8 and 0.2, so 0.2 of every 1.2 steps are repeats."""
    learner = CategoricalSAC(**SMALL_LEARNER, max_noise_steps=max_noise_steps)
    context = support.make_init_context(100)._replace(spec=support.make_spec(actions=BOX))
    state, is_first = learner.init(context, 1), np.zeros(100, bool)
    timestep = TimeStep({"observation": np.zeros(100, np.int32)}, np.zeros(100), is_first)

    def sample_action(carry, key):
        return learner.act(state, carry, timestep, None, key)[:2]

    keys = jax.random.split(jax.random.key(0), 100)
    actions = np.asarray(jax.lax.scan(sample_action, learner.init_carry(context), keys)[1][1])
    assert np.mean(actions[1:] == actions[:-1]) == pytest.approx(expected_fraction, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"tau": 0.05, "critic_count": 2}])
def test_value_converges_and_actor_maximizes_the_weighted_streams(settings):
    """One state, with discount 0.5. The task pays 0.5 - a / 4, and the bonus pays 1 + a."""
    learner = CategoricalSAC(**SMALL_LEARNER, **settings, bonus_value_max=5, entropy_deficit=3)
    context = support.make_init_context(1)._replace(spec=support.make_spec(actions=BOX))
    streams = RewardStreamParams(*np.float32([[0.5, 0.5], [2, 1], [1, 0.5]]))
    continuous = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 32, 1)
    reward = np.concatenate([1 - continuous / 2, 1 + continuous], -1)
    action, is_valid = Action(np.zeros((1, 32, 0), np.int32), continuous), np.ones((1, 32), bool)
    observation = {"observation": np.zeros((2, 32), np.int32)}
    batch = ReplayBatch(observation, action, None, reward, ~is_valid, is_valid)

    def run_update(state, key):
        return learner.update(state, batch, streams, key)[0], None

    keys = jax.random.split(jax.random.key(0), 2000)
    state, _ = jax.lax.scan(run_update, learner.init(context, 2), keys)
    value = jax.jit(learner.compute_state_value)(state, {"observation": np.zeros(1, np.int32)})
    assert value == pytest.approx(0.25 / (1 - 0.5), abs=0.07)
    assert outrider.Policy(learner.get_policy_model(state), greedy=True)(0) > 3.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action_space", "expected_actions"),
    [
        (BOX, [[-0.5], [2.5]]),
        (spaces.Discrete(3, start=-1), [-1, 1]),
        (spaces.MultiDiscrete([2, 3]), [[0, 2], [1, 0]]),
        (spaces.MultiBinary(3), [[1, 0, 1], [0, 1, 1]]),
        (spaces.Tuple([spaces.Discrete(3), BOX]), [(0, [0.5]), (2, [2])]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_sac_learns_in_every_kind_of_action_space(action_space, expected_actions):
    env = functools.partial(CuedActionEnv, action_space, expected_actions)
    run = support.solve(env, "sac", 4000, SMALL_LEARNER, target_return=900)
    assert run.solved


@pytest.mark.slow
def test_sac_selects_the_best_unmasked_action():
    """The best policy has a mean return of 2.5, and a uniform one has 7 / 6."""
    assert support.solve(MaskedChoiceEnv, "sac", 4000, SMALL_LEARNER, target_return=2.2).solved


@pytest.mark.parametrize(
    "settings",
    [{"batch_size": 1}, {"atom_count": 1}, {"discrete_sample_count": 1}, {"momentum": 1}],
)
def test_invalid_setting_raises_error(settings):
    with pytest.raises(outrider.OutriderError, match=next(iter(settings))):
        CategoricalSAC(**settings)


@pytest.mark.parametrize(("feature_size", "expected_std"), [(3, 1), (24, 1), (48, 2), (500, 4)])
def test_actions_are_scaled_up_for_a_large_observation(feature_size, expected_std):
    ones = np.ones((1, 1, 1), np.float32)
    layer = NormalizedLayer(np.ones((1, 1, feature_size + 1), np.float32), ones, ones)
    critics = CategoricalCritics(None, [layer], ones, ones[None])
    _, statistics = critics.compute_hidden(np.zeros((feature_size, 2)), np.float32([[-1, 1]]))
    assert 1 / statistics[0].inverse_std.item() == pytest.approx(expected_std, rel=1e-3)


@pytest.mark.parametrize(
    ("reward_offset", "time_limit", "expected"),
    [(5, 900, True), (0, 900, False), (5, 200, False)],
)
def test_auto_tries_a_long_horizon_if_long_episodes_have_positive_rewards(
    reward_offset, time_limit, expected
):
    def make_env():
        env = gymnasium.make("Pendulum-v1", max_episode_steps=time_limit)
        return gymnasium.wrappers.TransformReward(env, lambda reward: reward + reward_offset)

    context = create_context(RunConfig("task"), RuntimeArguments(make_env), {})
    agents = [stage.training_method.agent for stage in context.schedule.stages]
    assert (agents[1].rewards.discount == 0.997) == expected
