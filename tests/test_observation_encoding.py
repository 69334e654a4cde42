"""Distinct values of an observation space give distinct policy inputs."""

import gymnasium
import numpy as np
import pytest
import support
from fixture_envs import LineEnv
from gymnasium import spaces

import outrider
from outrider.networks.grid_inputs import infer_field_kind
from outrider.networks.preprocessing import ObservationPreprocessor


def count_distinct_inputs(space, sample, observations, update_count=0):
    field = infer_field_kind(support.make_spec(space).observations[0], sample)
    preprocessor = ObservationPreprocessor.build([field], {"observation": sample})
    for _ in range(update_count):
        preprocessor = preprocessor.update({"observation": observations})
    (inputs,) = preprocessor({"observation": observations}).vectors
    assert np.abs(inputs).max() < 30
    return len(np.unique(inputs, axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("update_count", [0, 20])
@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 2048), (-9, 9)])
def test_every_integer_in_a_grid_gives_a_distinct_input(low, high, update_count):
    sample = np.arange(4, dtype=np.int32).reshape(1, 2, 2).repeat(8, 0)
    observations = np.zeros((high - low + 1, 2, 2), np.int32)
    observations[:, 0, 0] = np.arange(low, high + 1)
    space = spaces.Box(low, high, (2, 2), np.int32)
    assert count_distinct_inputs(space, sample, observations, update_count) == len(observations)


@pytest.mark.parametrize("std", [0.0, 1.0])
def test_outliers_give_distinct_inputs(std):
    sample = np.float32(std * np.random.default_rng(0).normal(size=(64, 1)))
    observations = np.float32([[-1e6], [-100], [-10], [0], [10], [20], [100], [1e6]])
    assert count_distinct_inputs(spaces.Box(-np.inf, np.inf, (1,)), sample, observations) == 8


class ThermostatEnv(gymnasium.Env):
    """Gives reward 1 if action == (temperature > 25). Actions do not affect the temperature."""

    observation_space, action_space = spaces.Box(0, 40, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.temperature = 0, 0.0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        reward = float(action == (self.temperature > 25))
        self.step_count += 1
        self.temperature = 40 * (self.step_count / 300) ** 2
        return np.float32([self.temperature, action]), reward, False, self.step_count == 300, {}


@pytest.mark.slow
def test_auto_learns_from_action_independent_feature():
    assert outrider.solve(ThermostatEnv, target_return=280, steps=150_000, progress=False).solved


@pytest.mark.parametrize("observation", [np.zeros(1), 0.0, [0.0]])
def test_observation_shape_error_names_the_field(observation):
    class ShortEnv(LineEnv):
        observation_space = spaces.Dict(position=spaces.Box(0, 6, (2,)))

        def get_observation(self):
            return {"position": observation}

    with pytest.raises(outrider.OutriderError, match=r"'position' should be .* shape \(2,\)"):
        support.solve(ShortEnv)


@pytest.mark.slow
def test_policy_rejects_observation_of_wrong_shape():
    policy = support.solve("MountainCar-v0").policy
    with pytest.raises(outrider.OutriderError, match=r"shape \(2,\)"):
        policy(np.zeros(1))
    with pytest.raises(outrider.OutriderError, match=r"shape \(3, 2\)"):
        policy.step(policy.start([0, 1, 2]), np.zeros((3, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_policy_distinguishes_values_beyond_float32_precision(dtype, output_directory):
    class TimestampEnv(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 2e9, (2,), dtype), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.bit = int(self.np_random.integers(2))
            return np.array([1_700_000_000 + self.bit, 3], dtype), {}

        def step(self, action):
            return (
                np.array([1_700_000_000 + self.bit, 3], dtype),
                action == self.bit,
                True,
                False,
                {},
            )

    assert support.solve(
        TimestampEnv, steps=10_000, target_return=0.95, out=output_directory
    ).solved
    observations = np.array([[1_700_000_000, 3], [1_700_000_001, 3]], dtype)
    policy = outrider.load(output_directory)
    policy.greedy = True
    assert [policy(observation) for observation in observations] == [0, 1]
    assert policy.step(policy.start([0, 1]), observations)[1].tolist() == [0, 1]
    model = pytest.importorskip("onnxruntime").InferenceSession(outrider.export(output_directory))
    inputs = {"observation": observations, "seed": [0, 1], "step": [0, 0]}
    assert model.run(None, {x.name: inputs[x.name] for x in model.get_inputs()})[0].tolist() == [
        0,
        1,
    ]
