"""Training and acting with nested, offset, image and masked spaces."""

import gymnasium
import numpy as np
import pytest
import support
import toy_envs
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

import outrider
from outrider.core.types import Action
from outrider.networks.grid_inputs import infer_field_kind
from outrider.networks.preprocessing import ObservationPreprocessor

ASYMMETRIC_BOX = Box(np.float32([0, -0.8]), np.float32([5, 0.8]))
MIXED_SPACE = Dict(a=Tuple([Discrete(3, start=-1), ASYMMETRIC_BOX]), b=MultiDiscrete([[2], [3]]))
NESTED_SPACE = Dict(
    inner=Dict(flags=MultiBinary([2, 3]), mission=Text(5), wide=Box(-1e6, 1e6, (2,), np.float64)),
    pair=Tuple([Discrete(19, start=2), MultiDiscrete([[2], [3]])]),
    scalar=Box(0, 9, (), np.int64),
)
IMAGE_SPACE = Dict(
    first=Box(0, 255, (3, 20, 20), np.uint8),
    flat=Box(0, 255, (20, 24), np.uint8),
    grid=Box(0, 3, (5, 5, 2), np.uint8),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("observation_space", "action_space", "method"),
    [
        (NESTED_SPACE, MIXED_SPACE, "auto"),
        (Discrete(19, start=2), Discrete(3, start=-1), "dqn"),
        (IMAGE_SPACE, MultiBinary([2, 3]), "ppo+counts+rnd"),
    ],
    ids=["nested", "offset", "images"],
)
def test_solve_saves_usable_policy_for_each_space(
    observation_space, action_space, method, output_directory
):
    def make_env():
        return toy_envs.SpaceSampleEnv(observation_space, action_space)

    run = support.solve(make_env, method, steps=700, out=output_directory)
    assert (
        run.evaluation.mean_return
        == support.run_episode(make_env(), outrider.load(output_directory), 0)
        == 6
    )
    assert not run.evaluation.success_defined
    assert all(
        np.isfinite(array).all() for array in support.load_training_state(output_directory).values()
    )
    policy_fields = run.policy.policy_model.spec.policy_fields
    text_names = [field.name for field in policy_fields if field.kind == "text"]
    assert text_names == ["inner/mission"] * (observation_space is NESTED_SPACE)


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        MultiDiscrete([[2], [3]], start=[[5], [-1]]),
        MultiBinary([2, 3]),
        ASYMMETRIC_BOX,
        Box(-0.1, 0.3, (2, 2), np.float64),
        Box(-2, 2, (2,), np.int64),
        MIXED_SPACE,
    ],
    ids=str,
)
def test_extreme_actions_stay_in_their_space(space):
    spec = support.make_spec(actions=space)
    discrete = np.int32(
        [[0] * len(spec.discrete_sizes), [count - 1 for count in spec.discrete_sizes]]
    )
    continuous = np.float32([[-9] * spec.continuous_size, [9] * spec.continuous_size])
    min_action, max_action = spec.to_env_actions(Action(discrete, continuous))
    assert space.contains(min_action) and space.contains(max_action)
    assert str(min_action) != str(max_action)


@pytest.mark.parametrize(
    ("shape", "max_value", "kind", "expected_shapes"),
    [
        ((3, 64, 64), 255, "image", [(64, 64, 3)]),
        ((64, 64, 3), 255, "image", [(64, 64, 3)]),
        ((64, 64), 255, "image", [(64, 64, 1)]),
        ((4, 84, 84), 255, "image", [(84, 84, 4)]),
        ((210, 160, 3), 255, "image", [(105, 80, 3)]),
        ((7, 7, 3), 5, "categorical_grid", []),
        ((7, 7, 20), 1, "continuous", []),
    ],
)
def test_infer_field_kind_selects_encoder_for_each_layout(shape, max_value, kind, expected_shapes):
    sample = np.random.default_rng(0).integers(max_value + 1, size=(4, *shape), dtype=np.uint8)
    field = infer_field_kind(
        support.make_spec(Box(0, 255, shape, np.uint8)).observations[0], sample
    )
    assert field.kind == kind
    scalers = ObservationPreprocessor.build([field], {field.name: sample}).image_scalers
    assert [scaler.shape for scaler in scalers] == expected_shapes


@pytest.mark.parametrize(
    ("observation_space", "action_space", "method", "message"),
    [
        (Discrete(2), Box(-np.inf, np.inf), "ppo", "bounds -inf to inf"),
        (Discrete(2), Box(0, np.finfo(np.float32).max), "ppo", "bounds 0 to 3.4"),
        (Sequence(Discrete(2)), Discrete(2), "ppo", "not supported"),
        (Dict(), Discrete(2), "ppo", "no numeric arrays"),
        (Discrete(2), ASYMMETRIC_BOX, "dqn", "or ppo"),
    ],
)
def test_solve_rejects_unsupported_spaces(
    observation_space, action_space, method, message, output_directory
):
    with pytest.raises(outrider.OutriderError, match=message):
        support.solve(
            lambda: toy_envs.SpaceSampleEnv(observation_space, action_space),
            method,
            out=output_directory,
        )
    assert not output_directory.exists()


class ActionMaskAssertion(gymnasium.Wrapper):
    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action]
        return super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "dqn"])
def test_no_masked_action_is_taken(method, output_directory):
    env_id = max(name for name in gymnasium.registry if name.startswith("Taxi-"))

    def make_env():
        return ActionMaskAssertion(gymnasium.make(env_id, max_episode_steps=10))

    support.solve(make_env, method, out=output_directory)
    # Only a masked pickup or drop-off gives a reward below -1.
    assert support.run_episode(make_env(), outrider.load(output_directory), 0) >= -10
