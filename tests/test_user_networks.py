"""Tests of the user's Equinox modules as the encoder or the torso of a built-in learner."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
import toy_envs

import outrider
from outrider import parts


class MLPEncoder(eqx.Module):
    mlp: eqx.nn.MLP  # has a function among its leaves

    def __init__(self, input_size, seed=0, width=8):
        self.mlp = eqx.nn.MLP(input_size, 6, width, 1, jnp.tanh, key=jax.random.key(seed))

    def __call__(self, observation):
        return self.mlp(observation)


class GoalEncoder(eqx.Module):
    """Reads a dictionary observation."""

    def __call__(self, observation):
        return jnp.float32(observation["desired_goal"] - observation["achieved_goal"])


def make_torso(input_size, output_size, key):
    return eqx.nn.MLP(input_size, output_size, 8, 1, key=key)


def make_agent(learner):
    is_on_policy = isinstance(learner, parts.OnPolicyLearner)
    return (parts.OnPolicy if is_on_policy else parts.OffPolicy)(learner)


def init_learner(learner):
    return learner.init(support.make_init_context(1), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "input_size", "learner_class", "settings"),
    [
        ("CartPole-v1", 4, parts.PPO, {"torso": make_torso}),
        ("CartPole-v1", 4, parts.DQN, {"atoms": parts.Atoms(), "noise": parts.NoisyNets()}),
        ("Pendulum-v1", 3, parts.SAC, {}),
    ],
    ids=["ppo", "distributional-dqn", "sac"],
)
def test_user_network_trains_loads_and_exports(
    env, input_size, learner_class, settings, output_directory
):
    encoder = MLPEncoder(input_size)
    method = make_agent(learner_class(encoder=encoder, **settings))
    run = support.solve(
        env, method, 2000, out=output_directory, backend="gymnasium", eval_episodes=10
    )
    model = MLPEncoder(input_size, seed=1), make_torso
    policy = outrider.load(output_directory, model=model)
    leaves = jax.tree.leaves(policy.policy_model)
    np.testing.assert_equal(leaves, jax.tree.leaves(run.policy.policy_model))
    initial_weight = encoder.mlp.layers[0].weight
    trained_weight = next(x for x in leaves if x.shape == initial_weight.shape)
    assert 0 < np.abs(trained_weight - initial_weight).mean() < np.abs(initial_weight).mean()
    with pytest.raises(outrider.OutriderError, match="contains MLPEncoder"):
        outrider.load(output_directory)
    with pytest.raises(outrider.OutriderError, match="does not match"):
        outrider.load(output_directory, model=(MLPEncoder(input_size, width=9), make_torso))

    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(outrider.export(output_directory, model=model))
    observations = np.float32(np.random.default_rng(0).normal(size=(16, input_size)))
    inputs = {"observation": observations, "seed": np.arange(16), "step": np.zeros(16, int)}
    (actions,) = session.run(["action"], {x.name: inputs[x.name] for x in session.get_inputs()})
    expected = policy.step(policy.start(np.arange(16)), observations)[1]
    np.testing.assert_allclose(actions, expected, atol=1e-4)


@pytest.mark.slow
def test_user_network_resumes_exactly_and_evaluates(tmp_path):
    def make_method():
        return make_agent(parts.PPO(encoder=MLPEncoder(4), torso=make_torso))

    for name, step_count in (("whole", 3000), ("resumed", 1500)):
        support.solve(
            "CartPole-v1", make_method(), step_count, out=tmp_path / name, backend="gymnasium"
        )
    with pytest.raises(outrider.OutriderError, match="method"):
        outrider.resume(tmp_path / "resumed", steps=3000)
    outrider.resume(tmp_path / "resumed", method=make_method(), steps=3000, progress=False)
    np.testing.assert_equal(
        *(support.load_training_state(tmp_path / name) for name in ("whole", "resumed"))
    )
    model = MLPEncoder(4), make_torso
    assert outrider.evaluate(tmp_path / "whole", episodes=10, model=model).episodes == 10


@pytest.mark.slow
def test_encoder_receives_dictionary_observation():
    run = support.solve(toy_envs.make_goal_line, "her", 700, {"encoder": GoalEncoder()})
    assert run.evaluation.episodes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"encoder": MLPEncoder}, "encoder must be of type Module"),
        (lambda: {"encoder": GoalEncoder()}, r"GoalEncoder failed on one unbatched input, int32\["),
        (lambda: {"encoder": eqx.nn.Identity()}, "must return one float32 vector"),
        (lambda: {"torso": GoalEncoder()}, "Pass a module instance as encoder"),
        (lambda: {"torso": lambda: None}, "input_size, output_size, key"),
        (lambda: {"torso": lambda *arguments: eqx.nn.Identity()}, "output_size=64"),
    ],
)
def test_invalid_user_network_is_rejected(settings, message):
    with pytest.raises(outrider.OutriderError, match=message):
        init_learner(parts.PPO(**settings()))
