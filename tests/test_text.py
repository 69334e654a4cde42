"""Tests of text observations: tokens, their selection by the probe, and policies that read them."""

import dataclasses
import re
import zlib
from contextlib import closing

import gymnasium
import jax
import numpy as np
import pytest
import support
from gymnasium import spaces

import outrider
from outrider.config.overrides import iter_settings
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.text import tokenize_text
from outrider.core.types import Action
from outrider.envs.vector.backend import WorkerConfig
from outrider.evaluation.policy import Policy
from outrider.methods.instructions import make_instruction_ppo
from outrider.networks.grid_inputs import infer_field_kind
from outrider.networks.policy_model import NetworkConfig, NetworkPolicyModel
from outrider.runner.config_resolution import resolve_config
from outrider.runner.context import create_context

TEXT_SPACE = spaces.Text(80, charset="".join(map(chr, range(32, 127))))
# The same words in both orders, so that a bag of words succeeds in only 50% of the episodes.
INSTRUCTIONS = ("choose left and not right", "choose right and not left")


class ChoiceEnv(gymnasium.Env):
    """Pays 1 on the second step for the action that the instruction names."""

    action_space = spaces.Discrete(2)

    def __init__(self, mode="instruction"):
        self.mode = mode
        fields = {"clock": spaces.Discrete(3), "note": TEXT_SPACE}
        if mode == "none":
            del fields["note"]
        self.observation_space = TEXT_SPACE if mode == "only" else spaces.Dict(fields)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.target, self.clock = int(self.np_random.integers(2)), 0
        return self.get_observation(), {}

    def step(self, action):
        self.clock += 1
        is_final = self.clock == 2
        reward = float(is_final and action == self.target)
        return self.get_observation(), reward, is_final, False, {}

    def get_observation(self):
        if self.mode in ("only", "none"):
            return INSTRUCTIONS[self.target] if self.mode == "only" else {"clock": self.clock}
        notes = {
            "constant": "good luck",
            "state": f"room {self.clock}",
            "noise": f"message {self.np_random.integers(10**9) if self.mode == 'noise' else 0}",
            "instruction": INSTRUCTIONS[self.target],
            "invalid": 7,
        }
        return {"clock": self.clock, "note": notes[self.mode]}


def make_context(env, env_kwargs=None, method="ppo", **arguments):
    config, arguments = resolve_config(
        RuntimeArguments(env, **arguments), None, env_kwargs, method=method
    )
    return create_context(config, arguments, {})


def get_initial_weights(context):
    state, _ = context.agent.init(context.make_init_context())
    return jax.tree.leaves(state)


@pytest.fixture(scope="module")
def choice_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("text") / "run"
    support.solve(ChoiceEnv, steps=4000, out=run_directory)
    return run_directory


def test_tokens_follow_documented_formula():
    text = "Put the RED ball, naïvely!"
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    expected = [zlib.crc32(word.encode()) % 65535 + 1 for word in words]
    assert tokenize_text(text, 9).tolist() == [*expected, 0, 0]
    assert tokenize_text(text, 3).tolist() == expected[:3]
    assert not tokenize_text("", 3).any()


@pytest.mark.parametrize(
    ("mode", "state_names", "text_names"),
    [
        ("constant", ["clock"], []),
        ("instruction", ["clock"], ["note"]),
        ("noise", ["clock"], ["note"]),
        ("state", ["clock", "note"], []),
        ("only", ["observation"], []),
    ],
)
def test_probe_selects_role_of_text(mode, state_names, text_names):
    context = make_context(ChoiceEnv, {"mode": mode})
    spec = context.profile.spec
    assert [field.name for field in spec.observations] == state_names
    assert [field.name for field in spec.texts] == text_names
    shapes = {name: x.shape[2:] for name, x in context.probe_rollout.percept.observation.items()}
    assert shapes == {field.name: field.shape for field in spec.fields}


def test_constant_or_ignored_text_changes_no_weights():
    expected = get_initial_weights(make_context(ChoiceEnv, {"mode": "none"}, "ppo+rnd"))
    constant_context = make_context(ChoiceEnv, {"mode": "constant"}, "ppo+rnd")
    np.testing.assert_equal(get_initial_weights(constant_context), expected)
    context = make_context(ChoiceEnv, method="ppo+rnd")
    learner = dataclasses.replace(context.method.learner, text_size=0)
    method = dataclasses.replace(context.method, learner=learner)
    np.testing.assert_equal(
        get_initial_weights(dataclasses.replace(context, method=method)), expected
    )


@pytest.mark.parametrize(
    ("mode", "text_sizes", "instruction_index"),
    [("instruction", {32}, 0), ("noise", {0}, -1), ("constant", {32}, None)],
)
def test_auto_starts_with_instruction_stage_only_for_instructions(
    mode, text_sizes, instruction_index
):
    stages = [*make_context(ChoiceEnv, {"mode": mode}, "auto").schedule.stages]
    if instruction_index is not None:
        assert "text" in stages.pop(instruction_index).reason
    assert not any("text" in stage.reason for stage in stages)
    settings = iter_settings(tuple(stages))
    assert {value for path, value in settings if path.endswith(".text_size")} == text_sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "expected"), [("MiniGrid-KeyCorridorS3R3-v0", False), ("BabyAI-PutNextLocal-v0", True)]
)
def test_instruction_detection_requires_two_varying_words_or_reward(env, expected):
    pytest.importorskip("minigrid")
    metadata = make_context(env).backend.metadata
    assert metadata.reader.spec.texts and metadata.has_instructions == expected
    assert make_instruction_ppo(metadata).rewards.bonuses


def test_text_that_is_not_a_string_is_rejected():
    with pytest.raises(outrider.OutriderError, match="'note' should be a string"):
        make_context(ChoiceEnv, {"mode": "invalid"})


@pytest.mark.slow
def test_saved_policy_reads_word_order_and_unseen_words(choice_run):
    policy = outrider.load(choice_run)
    policy.greedy = True
    assert [policy({"clock": 1, "note": note}) for note in INSTRUCTIONS] == [0, 1]
    assert policy({"clock": 1, "note": "wähle 左 " * 100}) in (0, 1)
    batch = {"clock": np.ones(2, int), "note": INSTRUCTIONS}
    assert policy.step(policy.start([0, 1]), batch)[1].tolist() == [0, 1]
    assert jax.jit(policy.step)(policy.start([0, 1]), policy.tokenize(batch))[1].tolist() == [0, 1]
    assert outrider.evaluate(choice_run, env=ChoiceEnv, progress=False).mean_return > 0.9
    with pytest.raises(outrider.OutriderError, match="text field 'note'"):
        outrider.evaluate(choice_run, env=lambda: ChoiceEnv("none"), progress=False)


@pytest.mark.slow
def test_run_with_text_resumes_exactly(choice_run, output_directory):
    support.solve(ChoiceEnv, steps=2000, out=output_directory)
    outrider.resume(output_directory, env=ChoiceEnv, steps=4000, progress=False)
    states = map(support.load_training_state, (output_directory, choice_run))
    np.testing.assert_equal(*states)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "mode"), [("dqn", "instruction"), ("ppo+counts", "only")])
def test_other_methods_read_text(method, mode):
    run = support.solve(ChoiceEnv, method, 4000, env_kwargs={"mode": mode})
    assert run.evaluation.mean_return > 0.9


@pytest.mark.slow
def test_policy_that_ignores_text_does_not_require_it():
    policy = support.solve(ChoiceEnv, steps=700, settings={"text_size": 0}).policy
    assert policy({"clock": 1}) in (0, 1)


@pytest.mark.slow
def test_workers_tokenize_text():
    context = make_context(ChoiceEnv, worker_config=WorkerConfig(2))
    with closing(context.backend.make_training_envs(4, 0)) as envs:
        envs.reset(np.arange(4), np.arange(4))
        result = envs.step(np.arange(4), Action(np.zeros((4, 1), np.int32), np.zeros((4, 0))))
    expected = [tokenize_text(ChoiceEnv().reset(seed)[0]["note"], 10) for seed in range(4)]
    np.testing.assert_equal(result.observation["note"], expected)


@pytest.mark.slow
def test_onnx_policy_conditions_grids_and_images_on_tokens(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    rng = np.random.default_rng(0)
    space = spaces.Dict(
        grid=spaces.Box(0, 5, (5, 5, 2), np.uint8), image=spaces.Box(0, 255, (32, 32, 3), np.uint8)
    )
    spec = support.make_spec(space, spaces.Box(-9, 9, (2,)))
    batch = {
        x.name: rng.integers(x.high[0], size=(2, *x.shape), dtype=np.uint8) for x in spec.fields
    }
    fields = tuple(infer_field_kind(field, batch[field.name]) for field in spec.observations)
    texts = make_context(ChoiceEnv).profile.spec.texts
    spec = dataclasses.replace(spec, observations=fields, texts=texts)
    model = NetworkPolicyModel.build(spec, NetworkConfig((16,)), batch | {"note": None}, rng)
    network = jax.tree.map(lambda x: x + np.float32(rng.normal(0, 0.02, x.shape)), model.network)
    policy = Policy(model.with_network(network), greedy=True)
    policy.save(tmp_path / "policy")
    session = onnxruntime.InferenceSession(outrider.export(tmp_path / "policy"))
    batch = {name: values[[0, 0]] for name, values in batch.items()} | {"note": INSTRUCTIONS}
    inputs = {f"observation/{name}": values for name, values in policy.tokenize(batch).items()}
    inputs |= {"seed": np.zeros(2, int), "step": np.zeros(2, int)}
    (actions,) = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
    np.testing.assert_allclose(actions, policy.step(policy.start([0, 0]), batch)[1], atol=1e-4)
    assert np.abs(actions[0] - actions[1]).max() > 1e-3


@pytest.mark.slow
def test_tabular_agent_has_states_for_each_text():
    assert outrider.solve(ChoiceEnv, method="psrl", steps=3000).evaluation.mean_return > 0.9
