"""A policy model, learners and an agent that are written outside the package, on its public API."""

import json

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors

import outrider
from outrider import parts


class MLPPolicy(parts.PolicyModel):
    """Two dense layers, for one `Discrete` observation."""

    hidden: eqx.nn.Embedding
    head: eqx.nn.Linear

    def __init__(self, spec, width, seed=0):
        hidden_key, head_key = jax.random.split(jax.random.key(seed))
        self.spec = spec
        self.hidden = eqx.nn.Embedding(spec.observations[0].counts[0], width, key=hidden_key)
        self.head = eqx.nn.Linear(width, spec.action_count, key=head_key)

    def __call__(self, observation):
        embedding = jax.nn.gelu(jax.vmap(self.hidden)(observation["observation"]))
        logits = jax.vmap(self.head)(embedding)
        return parts.ActionDistribution.from_head(self.spec, logits, observation)

    def step(self, carry, timestep, is_greedy, sample_uniform):
        return carry, self(timestep.observation).sample_from_uniform(sample_uniform, is_greedy)

    def get_config(self):
        return {"width": self.head.in_features}

    @classmethod
    def make_template(cls, spec, config):
        return cls(spec, **config)


class Reinforce(parts.OnPolicyLearner):
    """The policy gradient, with returns that are truncated at the end of each rollout."""

    learning_rate: float = 0.03
    width: int = 8

    def init(self, context, stream_count):
        model = MLPPolicy(context.spec, self.width, context.rng.integers(2**31))
        return (model, optax.adam(self.learning_rate).init(model)), ()

    def act(self, state, carry, timestep, key):
        return carry, state[0](timestep.observation).sample(key), None

    def update(self, state, rollout, reward, streams, key):
        def add_step(next_return, step):
            discounted_return = step[0] + streams.discount * ~step[1][:, None] * next_return
            return discounted_return, discounted_return

        steps = (reward / streams.scale, rollout.outcome.done)
        returns = jax.lax.scan(add_step, 0 * reward[0], steps, reverse=True)[1] @ streams.weight

        def compute_loss(model):
            distribution = jax.vmap(model)(rollout.percept.observation)
            log_probability = distribution.log_probability(rollout.action)
            return -(log_probability * (returns - returns.mean())).mean()

        model, optimizer_state = state
        loss, gradient = jax.value_and_grad(compute_loss)(model)
        updates, optimizer_state = optax.adam(self.learning_rate).update(gradient, optimizer_state)
        return (optax.apply_updates(model, updates), optimizer_state), {"loss": loss}

    def get_policy_model(self, state):
        return state[0]


class TablePolicy(parts.PolicyModel):
    """Always selects the action with the highest score in the current state."""

    scores: jax.Array  # [states, actions]

    def step(self, carry, timestep, is_greedy, sample_uniform):
        index = self.scores[timestep.observation["observation"]].argmax(-1)
        return carry, parts.Action(index[:, None], jnp.zeros((len(index), 0)))

    @classmethod
    def make_template(cls, spec, config):
        shape = (spec.observations[0].counts[0], spec.action_count)
        return cls(spec, np.zeros(shape, np.float32))


class QLearning(parts.OffPolicyLearner):
    """One-step tabular Q-learning of the task reward, from uniformly random actions."""

    learning_rate: float = 0.5
    batch_size: int = 32
    window: int = 1

    def init(self, context, stream_count):
        return TablePolicy.make_template(context.spec, {})

    def act(self, state, carry, timestep, streams, key):
        logits = jnp.zeros((len(timestep.first), state.spec.action_count))
        distribution = parts.ActionDistribution.from_head(state.spec, logits, timestep.observation)
        return carry, distribution.sample(key), jnp.exp(distribution.log_probabilities[:, 0])

    def update(self, state, batch, streams, key):
        observation, next_observation = batch.observation["observation"]
        action = batch.action.discrete[0, :, 0]
        next_value = state.scores[next_observation].max(-1) * ~batch.terminated[0]
        target = batch.reward[0, :, 0] + streams.discount[0] * next_value
        value = state.scores[observation, action]
        error = (target - value) * batch.is_valid[0]
        scores = state.scores.at[observation, action].set(value + self.learning_rate * error)
        return TablePolicy(state.spec, scores), jnp.abs(error)

    def get_policy_model(self, state):
        return state


class RewardWeightedRegression(parts.Agent):
    """Imitates the actions of each environment in proportion to its reward in the rollout."""

    learning_rate: float = 3.0
    num_envs: int = 16
    steps_per_env: int = 8

    def init(self, context):
        config = parts.NetworkConfig(hidden_sizes=(16,))
        observations = context.probe_observations
        return parts.NetworkPolicyModel.build(context.spec, config, observations, context.rng), ()

    def act(self, state, carry, timestep, key):
        return carry, state.apply_feedforward(timestep.observation)[1].sample(key), None

    def learn(self, state, rollout, key):
        def compute_loss(network):
            apply_model = jax.vmap(state.with_network(network).apply_feedforward)
            _, distribution = apply_model(rollout.percept.observation)
            weight = rollout.outcome.reward.mean(0)
            return -(weight * distribution.log_probability(rollout.action)).mean()

        gradient = jax.grad(compute_loss)(state.network)
        network = jax.tree.map(lambda x, g: x - self.learning_rate * g, state.network, gradient)
        return state.with_network(network), {}

    def get_policy_model(self, state):
        return state


# A 2 x 2 lake without slipping. Its only safe path is right (2), then down (1).
TASK = {"env": "FrozenLake-v1", "env_kwargs": {"desc": ["SF", "HG"], "is_slippery": False}}
OPTIONS = {"target_return": 2.0, "eval_episodes": 10, "progress": False}
CASES = {
    "on-policy learner": (parts.OnPolicy(Reinforce(), num_envs=8, rollout_size=128), MLPPolicy),
    "off-policy learner": (parts.OffPolicy(QLearning(), capacity=4096), TablePolicy),
    "agent": (RewardWeightedRegression(), None),
}


def train(method, output_directory, steps=6000):
    return outrider.solve(**TASK, method=method, steps=steps, out=output_directory, **OPTIONS)


@pytest.fixture(scope="module")
def user_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("user") / "run"
    train(CASES["on-policy learner"][0], run_directory)
    return run_directory


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_extension_trains_loads_and_resumes(case, tmp_path):
    method, model_class = CASES[case]
    run = train(method, tmp_path / "whole")
    assert run.evaluation.mean_return == 1
    policy = outrider.load(tmp_path / "whole", model=model_class)
    assert eqx.tree_equal(policy.policy_model, run.policy.policy_model)
    policy.greedy = True
    assert [policy(0), policy(1)] == [2, 1]

    train(method, tmp_path / "resumed", steps=3000)
    with pytest.raises(outrider.OutriderError, match="method"):
        outrider.resume(tmp_path / "resumed", steps=6000)
    resumed = outrider.resume(tmp_path / "resumed", method=method, steps=6000, progress=False)
    assert (resumed.steps, resumed.evaluation.mean_return) == (run.steps, 1)
    whole_state, resumed_state = (
        read_training_state(tmp_path / name) for name in ("whole", "resumed")
    )
    np.testing.assert_equal(resumed_state, whole_state)


def read_training_state(run_directory):
    with safetensors.safe_open(run_directory / "checkpoint.safetensors", "numpy") as file:
        names = [name for name in file.offset_keys() if ".agent" in name]
        assert names
        return {name: file.get_tensor(name) for name in names}


@pytest.mark.slow
def test_user_model_is_evaluated_and_reported(user_run):
    evaluation = outrider.evaluate(user_run, episodes=10, model=MLPPolicy, progress=False)
    assert evaluation.mean_return == 1
    assert "model=MLPPolicy" in outrider.report(user_run).read_text()
    assert "model=MLPPolicy" not in outrider.report(user_run, model=MLPPolicy).read_text()


def test_user_model_is_exported(user_run):
    onnxruntime, minari = pytest.importorskip("onnxruntime"), pytest.importorskip("minari")
    session = onnxruntime.InferenceSession(outrider.export(user_run, model=MLPPolicy))
    inputs = {"observation": np.array([0, 1]), "step": np.array([0, 1]), "seed": np.zeros(2, int)}
    feed = {x.name: inputs[x.name] for x in session.get_inputs()}
    assert session.run(["action"], feed)[0].tolist() == [2, 1]
    path = outrider.export(user_run, format="minari", episodes=1, model=MLPPolicy)
    assert minari.MinariDataset(path / "data")[0].rewards.sum() == 1


@pytest.mark.parametrize("function", [outrider.load, outrider.evaluate])
@pytest.mark.parametrize("model_class", [None, TablePolicy])
def test_user_model_requires_its_class(user_run, function, model_class):
    with pytest.raises(outrider.OutriderError, match="model=MLPPolicy"):
        function(user_run, model=model_class)


def test_load_rejects_model_that_is_not_a_policy_model_class(user_run):
    with pytest.raises(outrider.OutriderError, match="subclass of PolicyModel"):
        outrider.load(user_run, model=gymnasium.Env)


def test_policy_file_names_no_module(user_run):
    with safetensors.safe_open(user_run / "policy.safetensors", "numpy") as file:
        description = json.loads(file.metadata()["outrider"])["model"]
    assert description == {"type": "user", "class_name": "MLPPolicy", "config": {"width": 8}}


class ActivationLeafPolicy(TablePolicy):
    activation: object = jnp.tanh


class WrongTemplatePolicy(TablePolicy):
    @classmethod
    def make_template(cls, spec, config):
        return cls(spec, np.zeros(1, np.float32))


class ArrayConfigPolicy(TablePolicy):
    def get_config(self):
        return {"scores": self.scores}


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (ActivationLeafPolicy, r"\.activation is a .* must be an array"),
        (WrongTemplatePolicy, "could not be loaded"),
        (ArrayConfigPolicy, "must return JSON data"),
    ],
)
def test_solve_rejects_model_that_cannot_be_saved_before_training(make_model, message):
    class Learner(QLearning):
        def get_policy_model(self, state):
            return make_model(state.spec, state.scores)

    records, method = [], parts.OffPolicy(Learner(), capacity=4096)
    with pytest.raises(outrider.OutriderError, match=message):
        outrider.solve(**TASK, method=method, steps=1000, callback=records.append, **OPTIONS)
    assert not records
