"""Tests of ONNX policy export and Minari dataset export."""

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
import toy_envs
from fixture_envs import GridEnv
from gymnasium import spaces

import outrider
from outrider.evaluation.policy import Policy
from outrider.networks.table_policy import TablePolicyModel, hash_observation
from outrider.parts import PPO, Action, OnPolicy, PolicyModel

minari, onnxruntime = pytest.importorskip("minari"), pytest.importorskip("onnxruntime")

BOX = spaces.Box(-100, 300, (3,), np.float64)
GRID = spaces.Box(0, 5, (5, 5, 2), np.uint8)
CASES = {
    "vectors": ("ppo", BOX, spaces.Discrete(4, start=-1)),
    "values": ("dqn", spaces.Discrete(9), spaces.Discrete(3)),
    "distributions": ("rainbow", BOX, spaces.Discrete(3)),
    "squashed": ("sac", BOX, spaces.Box(-2, 5, (2,))),
    "frames": ("ppo", spaces.Box(0, 255, (120, 160, 3), np.uint8), spaces.Discrete(5)),
    "memory": (
        OnPolicy(PPO(recurrent=True, recurrent_layer="linear", use_previous_action=True)),
        BOX,
        spaces.Dict(push=spaces.Box(-1, 3, (2,)), pick=spaces.Discrete(3)),
    ),
    "history": (OnPolicy(PPO(history_length=3, use_episode_maximum=True)), BOX, spaces.Discrete(3)),
    "nested": (
        "ppo+recurrent",
        spaces.Dict(grid=GRID, more=spaces.Tuple([BOX, spaces.MultiBinary(2)])),
        spaces.Dict(push=spaces.Box(-1, 3, (2,)), pick=spaces.MultiDiscrete([2, 3])),
    ),
}


def flatten_named_arrays(prefix, value):
    """Flatten an observation or action into arrays keyed by their ONNX tensor names."""
    if not isinstance(value, dict | tuple):
        return {prefix: np.asarray(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, x in items for k, v in flatten_named_arrays(f"{prefix}/{key}", x).items()}


def assert_same_actions(policy, path, episodes):
    """Compare `policy` with its ONNX export, and return the distinct actions.

    Each of `episodes` is a list of (observation, info).
    """
    policy.save(path)
    session = onnxruntime.InferenceSession(outrider.export(path))
    inputs, outputs = session.get_inputs(), [x.name for x in session.get_outputs()]
    input_dtypes = {x.name: x.type[7:-1].replace("float", "float32") for x in inputs}
    distinct_actions = set()
    for seed, episode in enumerate(episodes):
        policy.reset(seed=seed)
        feed = {x.name: np.zeros(x.shape[1:]) for x in inputs}
        for step, (observation, info) in enumerate(episode):
            feed |= {
                "step": step,
                "seed": seed,
                **flatten_named_arrays("observation", observation),
                **info,
            }
            batch = {
                name: np.array([feed[name]] * 2, dtype) for name, dtype in input_dtypes.items()
            }
            results = dict(zip(outputs, session.run(None, batch), strict=True))
            feed |= {name.removeprefix("next_"): x[1] for name, x in results.items()}
            for name, action in flatten_named_arrays(
                "action", policy(observation, 0.0, info)
            ).items():
                np.testing.assert_allclose(results[name][1], action, atol=1e-4)
                distinct_actions.add(action.tobytes())
    return distinct_actions


def perturb_weights(policy_model):
    """Add noise to the weights, because a barely trained policy ignores its observation."""
    rng = np.random.default_rng(0)

    def add_noise(x):
        is_weight_matrix = x.ndim == 2 and x.dtype == np.float32
        return x + np.float32(rng.normal(0, 2 / len(x) ** 0.5, x.shape)) if is_weight_matrix else x

    return jax.tree.map(add_noise, policy_model)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_onnx_export_matches_policy_actions(case, tmp_path):
    method, observation_space, action_space = CASES[case]
    options = {"method": method, "steps": 64, "progress": False, "restore": False}
    policy_model = perturb_weights(
        outrider.solve(
            lambda: toy_envs.SpaceSampleEnv(observation_space, action_space), **options
        ).policy.policy_model
    )
    episodes = [[(observation_space.sample(), {}) for _ in range(6)] for _ in range(4)]
    if case == "frames":  # vary the brightness: downsampling averages uniform noise to a constant
        episodes = [
            [(x // (1 + i * j), {}) for j, (x, _) in enumerate(episodes[i])] for i in range(4)
        ]
    for greedy in (True, False):
        assert (
            len(assert_same_actions(Policy(policy_model, greedy), tmp_path / "policy", episodes))
            > 1
        )


@pytest.mark.slow
def test_onnx_export_matches_policy_on_grid_with_wide_bounds(tmp_path):
    policy_model = perturb_weights(support.solve(GridEnv, steps=64).policy.policy_model)
    episode = [(GridEnv.observation_space.sample(), {}) for _ in range(40)]
    assert len(assert_same_actions(Policy(policy_model, True), tmp_path / "policy", [episode])) > 1


@pytest.mark.parametrize("greedy", [True, False])
def test_onnx_export_matches_table_policy(greedy, tmp_path):
    """States 10 to 15 are not in the table."""
    state_hashes = hash_observation({"observation": np.arange(10, dtype=np.int32)[::-1]})
    probabilities = np.random.default_rng(0).dirichlet([1, 1], 10)
    model = TablePolicyModel.from_probabilities(support.make_spec(), state_hashes, probabilities)
    episode = [(state, {}) for state in range(16)]
    assert len(assert_same_actions(Policy(model, greedy), tmp_path / "policy", [episode])) == 2


@pytest.mark.slow
def test_onnx_export_respects_action_mask(tmp_path):
    policy_model = support.solve("Taxi-v4", steps=64).policy.policy_model
    episode = [(state, {"action_mask": np.int8([0, 1, 0, 0, 1, 0])}) for state in range(40)]
    distinct_actions = assert_same_actions(
        Policy(policy_model, False), tmp_path / "policy", [episode]
    )
    assert {action[0] for action in distinct_actions} == {1, 4}


class FunctionPolicyModel(PolicyModel):
    """Maps one observation and the reward to 2 continuous actions."""

    function: object = eqx.field(static=True)

    def step(self, carry, timestep, is_greedy, sample_uniform):
        output = jax.vmap(self.function)(timestep.observation["observation"]).reshape(1, -1)
        output = output @ np.cos(np.arange(2 * output.size, dtype=np.float32)).reshape(-1, 2)
        action = jnp.tanh(output / 10 + timestep.reward[:, None])
        return carry, Action(jnp.zeros((1, 0), int), action)

    @classmethod
    def make_template(cls, spec, config):
        raise NotImplementedError


def export_function(function, path):
    from outrider.exporting.onnx_policy import write_onnx_policy

    spec = support.make_spec(spaces.Box(-1, 1, (4, 6)), spaces.Box(-1, 1, (2,)))
    policy = Policy(FunctionPolicyModel(spec, lambda x: function(x)), greedy=True)
    write_onnx_policy(policy, path)
    return policy


def bind_inputs(layer, *indices):
    return lambda x: layer(*(x[index] for index in indices))


LAYERS = {
    "mlp": lambda key: jax.vmap(eqx.nn.MLP(6, 3, 8, 1, jax.nn.elu, key=key)),
    "layer norm": lambda key: jax.vmap(eqx.nn.LayerNorm(6)),
    "convolution": lambda key: eqx.nn.Conv1d(4, 2, 3, 2, ((2, 1),), groups=2, key=key),
    "attention": lambda key: bind_inputs(eqx.nn.MultiheadAttention(2, 6, key=key), ..., ..., ...),
    "gru": lambda key: bind_inputs(eqx.nn.GRUCell(6, 6, key=key), 0, 1),
    "activations": lambda key: lambda x: jax.nn.softplus(jax.nn.gelu(x, False)) + jax.nn.silu(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_onnx_export_matches_equinox_layer(layer, tmp_path):
    policy = export_function(LAYERS[layer](jax.random.key(0)), tmp_path / "policy.onnx")
    observations = np.random.default_rng(0).uniform(-1, 1, (3, 4, 6)).astype(np.float32)
    feed = {"observation": observations, "reward": np.float32([0, 0.5, -0.5])}
    actions = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], feed)[0]
    np.testing.assert_allclose(actions, [*map(policy, *feed.values(), strict=True)], atol=1e-5)


def test_onnx_export_names_unsupported_primitive(tmp_path):
    with pytest.raises(outrider.OutriderError, match="unsupported primitive sort"):
        export_function(jnp.sort, tmp_path / "policy.onnx")


def assert_replays(path, env):
    dataset = minari.MinariDataset(path / "data")
    seeds = [x["seed"] for x in dataset.storage.get_episode_metadata(dataset.episode_indices)]
    for seed, episode in zip(seeds, dataset, strict=True):
        env.reset(seed=int(seed))
        steps = [env.step(action) for action in episode.actions]
        assert [step[1] for step in steps] == episode.rewards.tolist()
        assert episode.terminations[-1] or episode.truncations[-1]
    return dataset, episode, steps[-1][0]


@pytest.mark.slow
def test_minari_export_stores_search_trajectory(run_command, tmp_path):
    env_id = "MiniGrid-Empty-5x5-v0"
    search_result = outrider.search(env_id, target_return=0.5, out="found", progress=False)
    assert run_command("export found")[0] == 0
    dataset, episode, final_observation = assert_replays(
        tmp_path / "found/episodes-v0", gymnasium.make(env_id)
    )
    assert (len(dataset), episode.rewards.sum()) == (1, pytest.approx(search_result.score))
    np.testing.assert_equal(episode.observations["image"][-1], final_observation["image"])
    assert dataset.recover_environment().spec.id == env_id
    status, _, stderr = run_command("export found")
    assert (status, "already exists" in stderr) == (2, True)


@pytest.mark.slow
def test_minari_export_stores_policy_episodes_for_user_env(output_directory):
    support.solve(toy_envs.Corridor, out=output_directory)
    with pytest.raises(outrider.OutriderError, match="env"):
        outrider.export(output_directory, format="minari")
    path = outrider.export(output_directory, format="minari", episodes=3, env=toy_envs.Corridor)
    dataset, episode, final_observation = assert_replays(path, toy_envs.Corridor())
    assert (len(dataset), episode.observations[-1]) == (3, final_observation)
    assert len(np.unique(episode.observations)) > 1  # although the environment mutates one array
