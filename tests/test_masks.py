"""Tests that training, search, evaluation and export obey every action mask format."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from fixture_envs import LineEnv
from gymnasium import spaces

import outrider
from outrider.envs.masks import flatten_mask
from outrider.skills import hype


class MaskedEnv(LineEnv):
    """Masks action 0 at even positions and action 1 at odd ones. Raises on a masked action."""

    def get_mask(self):
        return np.int8(np.arange(3) != self.position % 2)

    def get_info(self):
        return {"action_mask": self.get_mask()}

    def step(self, action):
        assert self.get_mask()[action], f"Action {action} is masked."
        return super().step(action)


class MethodMaskEnv(MaskedEnv):
    get_info = LineEnv.get_info

    def action_masks(self):
        return (self.get_mask() > 0).tolist()


class ObservationMaskEnv(MaskedEnv):
    observation_space = spaces.Dict(obs=LineEnv.observation_space, mask=spaces.MultiBinary(3))
    get_info = LineEnv.get_info

    def get_observation(self):
        return {"obs": super().get_observation(), "mask": self.get_mask()}


class StepMaskEnv(MaskedEnv):
    def get_mask(self):
        return super().get_mask() | (self.step_count == 0)

    def get_info(self):
        return super().get_info() if self.step_count else {}


class SparseMaskEnv(MaskedEnv):
    def get_mask(self):
        return np.int8([1, self.position != 3, 1])

    def get_info(self):
        return super().get_info() if self.position == 3 else {}


class TupleMaskEnv(MaskedEnv):
    action_space = spaces.MultiDiscrete([3, 2])

    def get_info(self):
        return {"action_mask": (self.get_mask(), np.int8([0, 1]))}

    def step(self, action):
        assert action[1] == 1
        return super().step(action[0])


class FlatMaskEnv(TupleMaskEnv):
    def get_info(self):
        return {"action_mask": np.concatenate(super().get_info()["action_mask"])}


class MixedActionMaskEnv(MaskedEnv):
    action_space = spaces.Dict(force=spaces.Box(-1, 1, (1,)), move=spaces.Discrete(3))

    def get_info(self):
        return {"action_mask": {"force": None, "move": self.get_mask()}}

    def step(self, action):
        return super().step(action["move"])


ENVS = [
    *(MethodMaskEnv, ObservationMaskEnv, StepMaskEnv, SparseMaskEnv),
    *(TupleMaskEnv, FlatMaskEnv, MixedActionMaskEnv),
]


def get_mask_arguments(env):
    return {"action_mask": env.action_masks()} if isinstance(env, MethodMaskEnv) else {}


@pytest.mark.slow
@pytest.mark.parametrize("env_class", ENVS)
def test_mask_is_obeyed_in_training_evaluation_and_inference(env_class, output_directory):
    support.solve(env_class, out=output_directory)
    assert outrider.evaluate(output_directory, env=env_class, episodes=8).episodes == 8
    env, policy = env_class(), outrider.load(output_directory)
    policy.greedy = False
    for seed in range(5):
        (observation, info), is_done = env.reset(seed=seed), False
        policy.reset(seed)
        while not is_done:
            action = policy(observation, info=info, **get_mask_arguments(env))
            observation, _, terminated, truncated, info = env.step(action)
            is_done = terminated or truncated


@pytest.mark.slow
@pytest.mark.parametrize("env_class", ENVS)
def test_mask_is_obeyed_in_search_and_check(env_class):
    assert outrider.search(env_class, steps=4000, target_return=1, progress=False).reached
    result = outrider.check(env_class)
    assert (result.usable, result.faults, result.restores) == (True, [], "snapshots")


def test_mask_is_obeyed_in_robustification():
    assert support.solve(TupleMaskEnv, "auto", 6000, target_return=2).evaluation.mean_return == 1


@pytest.mark.parametrize(
    ("env_class", "arguments"),
    [(MaskedEnv, {}), (MaskedEnv, {"info": {}}), (MethodMaskEnv, {"info": {}}), (StepMaskEnv, {})],
)
def test_policy_raises_without_its_mask(env_class, arguments):
    policy = support.solve(env_class).policy
    with pytest.raises(outrider.OutriderError, match="trained with action masks"):
        policy(np.zeros(1), **arguments)
    with pytest.raises(outrider.OutriderError, match="trained with action masks"):
        policy.step(policy.start([0]), np.zeros((1, 1)), **arguments)


@pytest.mark.slow
def test_batched_and_exported_policies_obey_a_multi_discrete_mask(output_directory):
    policy = support.solve(TupleMaskEnv, out=output_directory).policy
    masks = (np.eye(3, dtype=np.int8), np.int8([[0, 1], [1, 0], [0, 1]]))
    observations = np.ones((3, 1))
    expected = [[0, 1], [1, 0], [2, 1]]
    _, actions = jax.jit(policy.step)(policy.start([0, 1, 2]), observations, action_mask=masks)
    assert actions.tolist() == expected
    model = pytest.importorskip("onnxruntime").InferenceSession(outrider.export(output_directory))
    inputs = {"observation": np.float32(observations), "action_mask": np.hstack(masks)}
    inputs |= {"seed": [0, 1, 2], "step": [0, 0, 0]}
    assert (
        model.run(
            None, {model_input.name: inputs[model_input.name] for model_input in model.get_inputs()}
        )[0].tolist()
        == expected
    )


@pytest.mark.slow
def test_exported_policy_reads_its_mask_from_the_observation(output_directory):
    support.solve(ObservationMaskEnv, out=output_directory)
    model = pytest.importorskip("onnxruntime").InferenceSession(outrider.export(output_directory))
    inputs = {"observation/obs": np.ones((3, 1), np.float32), "seed": [0, 1, 2], "step": [0, 0, 0]}
    inputs["observation/mask"] = np.eye(3, dtype=np.int8)
    assert model.run(
        None, {model_input.name: inputs[model_input.name] for model_input in model.get_inputs()}
    )[0].tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (spaces.MultiBinary(2), [True, False, True, True], [1, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 2]), np.int8([[1, 0], [0, 1]]), [1, 0, 0, 1]),
        (spaces.MultiDiscrete([[2], [1]]), (([0, 1],), ([1],)), [0, 1, 1]),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (None, [0, 1]), [1, 1, 0, 1]),
        (spaces.Tuple([spaces.Discrete(2)] * 2), [1, 0, 0, 1], [1, 0, 0, 1]),
    ],
)
def test_flatten_mask_returns_one_flag_per_action_value(space, mask, expected):
    assert flatten_mask(support.make_spec(actions=space), mask).tolist() == expected


@pytest.mark.parametrize("mask", [[1], np.ones(4), "yes"])
def test_flatten_mask_raises_for_wrong_size(mask):
    with pytest.raises(outrider.OutriderError, match="should have 3 flags"):
        flatten_mask(support.make_spec(actions=spaces.Discrete(3)), mask)


class DeepMaskEnv(gymnasium.Env):
    """A corridor whose only mask is at position 12, which the probe does not reach."""

    observation_space, action_space = spaces.Discrete(16), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {}

    def step(self, action):
        assert (self.position, action) != (12, 0), "Action 0 is masked."
        self.position = self.position + 1 if action == 1 else 0
        info = {"action_mask": np.int8([0, 1, 1])} if self.position == 12 else {}
        return self.position, float(self.position == 15), self.position == 15, False, info


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_run_restarts_with_a_mask_that_first_appears_after_the_probe(workers, output_directory):
    arguments = {"episode_limit": 30, "target_return": 0.9, "progress": False, "workers": workers}
    run = outrider.solve(DeepMaskEnv, steps=100_000, out=output_directory, **arguments)
    assert run.solved and "the run restarted" in run.notes[0]
    assert outrider.search(
        DeepMaskEnv, steps=100_000, out=output_directory / "search", **arguments
    ).reached
    assert outrider.load(output_directory)(12, info={"action_mask": np.int8([0, 0, 1])}) == 2


class JaxMaskEnv(outrider.Env):
    """Gives reward -1 for a masked action, and 0 for any other."""

    max_episode_steps: int = 8
    observation_space = gymnasium.spaces.Dict(action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def reset(self, key):
        mask = jnp.arange(3) == jax.random.randint(key, (), 0, 3)
        return mask, {"action_mask": mask.astype(jnp.int8)}

    def step(self, state, action, key):
        return *self.reset(key), state[action] - 1.0, jnp.bool(False), {}


@pytest.mark.slow
def test_compiled_backend_obeys_a_mask():
    run = support.solve(JaxMaskEnv())
    assert run.backend == "compiled"
    assert {row["mean_return"] for row in run.history} == {run.evaluation.mean_return} == {0}


def test_hype_obeys_a_mask():
    chain = hype(MaskedEnv, objects=lambda position, info: {"walker": position}, steps=5000)
    assert chain.steps > 1000
