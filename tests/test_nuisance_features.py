"""Tests of the detection of noise and step counters in observations."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
import support
import toy_envs
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from outrider.bonuses.networks import create_bonus_preprocessor
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.methods import bonuses, registry
from outrider.runner.context import create_context


class NoisyTvEnv(gymnasium.Env):
    """A corridor where a wrong move returns to the start, and action 2 resamples the noise."""

    action_space = spaces.Discrete(3)

    def __init__(self, sample_noise=lambda rng: rng.random(100), length=14):
        self.sample_noise, self.length = sample_noise, length
        size = 3 + len(sample_noise(np.random.default_rng(0)))
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.elapsed_steps, self.heading, self.noise = (
            0,
            0,
            0,
            self.sample_noise(self.np_random),
        )
        return self.get_observation(), {}

    def step(self, action):
        self.elapsed_steps += 1
        if action == 2:
            self.noise, self.heading = self.sample_noise(self.np_random), (self.heading + 1) % 4
        else:
            self.position = self.position + 1 if action == 1 else 0
        is_success = self.position == self.length
        return (
            self.get_observation(),
            float(is_success),
            is_success,
            self.elapsed_steps >= 30,
            {"is_success": is_success},
        )

    def get_observation(self):
        return np.array([self.position, self.heading, 1 - self.elapsed_steps / 30, *self.noise])


def make_init_context(env, seed=0):
    return create_context(
        RunConfig("toy", "ppo", seed), RuntimeArguments(env), {}
    ).make_init_context()


VIEWS = np.random.default_rng(0).random((12, 30))
NOISE_SAMPLERS = {
    "normal": (lambda rng: 1000 + 1e-2 * rng.normal(size=50), True),
    "bits": (lambda rng: rng.integers(2, size=50), True),
    "single": (lambda rng: rng.random(1), True),
    "recurring views": (lambda rng: VIEWS[rng.integers(12)], False),
    "correlated rays": (lambda rng: np.sin(7 * rng.random() + np.arange(20) / 5), False),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", NOISE_SAMPLERS)
def test_probe_marks_noise_and_time_features_but_not_structured_ones(kind, seed):
    sample_noise, is_noise = NOISE_SAMPLERS[kind]
    (field,) = make_init_context(lambda: NoisyTvEnv(sample_noise), seed).spec.observations
    assert field.time_indices == (2,)
    assert field.noise_indices == tuple(range(3, field.size) if is_noise else ())


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", toy_envs.StepCounterEnv]
)
def test_probe_marks_neither_physical_state_nor_the_only_feature(env):
    assert not any(
        field.noise_indices + field.time_indices
        for field in make_init_context(env).spec.observations
    )


def test_bonus_preprocessor_drops_noise_and_time_features():
    preprocessor = create_bonus_preprocessor(make_init_context(NoisyTvEnv))
    rows = np.random.default_rng(0).random((2, 103), np.float32)
    rows[:, :2] = 1
    (vectors,) = preprocessor({"observation": rows}).vectors
    assert vectors.shape == (2, 2) and (vectors[0] == vectors[1]).all()


@pytest.mark.slow
def test_estimators_accept_a_field_that_is_entirely_noise():
    def make_dict_env():
        space = spaces.Dict(signal=spaces.Box(-99, 99, (2,)), noise=spaces.Box(0, 1, (100,)))
        return TransformObservation(
            NoisyTvEnv(),
            lambda observation: {"signal": observation[:2], "noise": observation[3:]},
            space,
        )

    context = make_init_context(make_dict_env)
    for name in registry.BONUSES:
        estimator = bonuses.parse_novelty_estimator(name)
        state = estimator.init(context._replace(num_envs=1))
        _, novelty = jax.eval_shape(
            functools.partial(estimator.score), state, context.probe_rollout
        )
        assert novelty.shape == (512, 1), name
    assert create_bonus_preprocessor(context).vector_size == 2


def test_auto_solves_noisy_tv_env():
    assert support.solve(NoisyTvEnv, "auto", 40_000).solved
