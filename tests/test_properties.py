"""Property tests on seeded, randomly generated nested spaces."""

import dataclasses

import jax
import numpy as np
import pytest
import support
import toy_envs
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_equal

import outrider
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.spaces import EnvironmentSpec
from outrider.envs.observations import ObservationReader
from outrider.envs.random_actions import sample_random_actions
from outrider.evaluation.policy import Policy
from outrider.networks.policy_model import NetworkConfig, NetworkPolicyModel
from outrider.runner.context import create_context
from outrider.storage import checkpoint


def sample_space(rng, depth=2, max_integer=1e12):
    shape = tuple(rng.integers(1, 4, rng.integers(1, 3)).tolist())
    low = rng.integers(-5, 5, shape)
    match rng.integers(2 * (depth == 0), 8):
        case 0:
            names = rng.choice(["a", "b", "a b", "x.y", "0", "é"], rng.integers(1, 4), False)
            return spaces.Dict({str(x): sample_space(rng, depth - 1, max_integer) for x in names})
        case 1:
            return spaces.Tuple(
                [sample_space(rng, depth - 1, max_integer) for _ in range(shape[0])]
            )
        case 2:
            return spaces.Discrete(rng.integers(1, 6), start=low.flat[0])
        case 3:
            return spaces.MultiDiscrete(rng.integers(1, 4, shape), start=low)
        case 4:
            return spaces.MultiBinary(shape)
        case 5:
            return spaces.Box(0, int(max_integer), shape[1:], np.int64)
        case _:
            dtype = rng.choice([np.float32, np.float64])
            return spaces.Box(dtype(low), dtype(low + 10 ** rng.uniform(-2, 3, shape)), dtype=dtype)


def sample_env_spaces(seed):
    rng = np.random.default_rng(seed)
    observation_space, action_space = (
        spaces.Dict(one=sample_space(rng, 3, max_integer), other=sample_space(rng, 1, max_integer))
        for max_integer in (1e12, 3)
    )
    observation_space.seed(seed)
    return observation_space, action_space


@pytest.mark.parametrize("seed", range(40))
def test_observations_are_read_completely_and_actions_stay_in_their_space(seed):
    observation_space, action_space = sample_env_spaces(seed)
    spec = support.make_spec(observation_space, action_space)
    observation = observation_space.sample()
    batch = spec.make_zero_observation(5)
    ObservationReader(spec, {}).read_into(batch, 2, observation, {})
    actual = np.concatenate([values[2].ravel() for values in batch.values()], dtype=float)
    expected = np.concatenate(
        [np.ravel(leaf) for leaf in jax.tree.leaves(observation)], dtype=float
    )
    assert_allclose(actual, expected, rtol=1e-6)
    action = sample_random_actions(spec, batch, np.random.default_rng(seed))
    out_of_range_action = action._replace(continuous=100 * action.continuous)
    assert all(
        map(
            action_space.contains,
            spec.to_env_actions(action) + spec.to_env_actions(out_of_range_action),
        )
    )


@pytest.mark.parametrize("seed", range(20))
def test_policy_round_trips_through_file(seed, tmp_path):
    rng, spec = np.random.default_rng(seed), support.make_spec(*sample_env_spaces(seed))
    config = NetworkConfig((8,), is_recurrent=seed % 2 == 0, use_periodic_features=seed % 3 == 0)
    model = NetworkPolicyModel.build(spec, config, spec.make_zero_observation(3), rng)
    model = jax.tree.map(lambda x: (9 * rng.random(np.shape(x))).astype(x.dtype), model)
    Policy(model, greedy=False).save(tmp_path / "policy")
    loaded = outrider.load(tmp_path / "policy")
    assert (
        jax.tree.structure(loaded.policy_model) == jax.tree.structure(model) and not loaded.greedy
    )
    assert_equal(jax.tree.leaves(loaded.policy_model), jax.tree.leaves(model))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 102))
def test_solve_saves_usable_policy_for_random_spaces(seed, output_directory):
    def make_env():
        return toy_envs.SpaceSampleEnv(*sample_env_spaces(seed))

    support.solve(make_env, "ppo+counts", steps=700, out=output_directory)
    assert support.run_episode(make_env(), outrider.load(output_directory), 0) == 6


def test_checkpoint_omits_data_of_all_zero_arrays(tmp_path):
    state = {"empty": np.zeros((3, 2**20), np.float32), "used": np.zeros(2**23, np.uint8)}
    state["used"][-1] = 2
    checkpoint.save_arrays(tmp_path / "state", "checkpoint", state, {})
    assert (tmp_path / "state").stat().st_size < 2**23 + 1000
    loaded = checkpoint.CheckpointReader(tmp_path / "state", "checkpoint").read_like(state)
    assert all(np.array_equal(loaded[name], state[name]) for name in state)


@pytest.mark.parametrize("seed", range(10))
def test_agent_state_round_trips_through_checkpoint(seed, tmp_path):
    observation_space, rng = sample_env_spaces(seed)[0], np.random.default_rng(seed)
    method = ["ppo+rnd", "dqn+counts", "rainbow", "ngu", "etd"][seed % 5]
    runtime_arguments = RuntimeArguments(
        lambda: toy_envs.SpaceSampleEnv(observation_space, spaces.Discrete(3))
    )
    context = create_context(RunConfig("toy", method), runtime_arguments, {})
    template = context.agent.init(context.make_init_context())
    state = jax.tree.map(
        lambda x: rng.integers(9, size=x.shape, dtype=np.uint8).astype(x.dtype), template
    )
    checkpoint.save_arrays(
        tmp_path / "state", "checkpoint", state, {"spec": dataclasses.asdict(context.profile.spec)}
    )
    reader = checkpoint.CheckpointReader(tmp_path / "state", "checkpoint")
    assert all(
        map(
            np.array_equal,
            jax.tree.leaves(reader.read_like(template)),
            jax.tree.leaves(state),
            strict=False,
        )
    )
    assert EnvironmentSpec.from_json(reader.header["spec"]) == context.make_init_context().spec


def test_key_with_slash_does_not_collide_with_nested_key():
    space = spaces.Dict({"a/b": spaces.Discrete(3), "a": spaces.Dict(b=spaces.Discrete(3))})
    spec = support.make_spec(space)
    ObservationReader(spec, {}).read_into(
        batch := spec.make_zero_observation(1), 0, {"a/b": 1, "a": {"b": 2}}, {}
    )
    assert sorted(values.item() for values in batch.values()) == [1, 2]
