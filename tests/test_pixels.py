"""Frame preprocessing, frame stacking and convolutional torsos."""

import sys
import tempfile
from contextlib import closing
from dataclasses import replace

import gymnasium
import jax
import numpy as np
import pytest
import support
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import outrider
from outrider.config.overrides import iter_settings
from outrider.core.frame_preprocessing import FrameConfig, preprocess_frame
from outrider.core.types import Action, BehaviorInfo, Rollout, TimeStep
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.envs.vector.base import SyncVectorEnv
from outrider.evaluation.evaluator import Evaluator
from outrider.evaluation.scorer import EvaluatorState
from outrider.evaluation.target import Target
from outrider.methods import factory
from outrider.methods.registry import METHODS
from outrider.networks.convolutions import ConvTorso
from outrider.networks.grid_inputs import ImageScaler, infer_field_kind
from outrider.replay.buffer import ReplayBuffer, StoredTransition

SCREEN_SPACE = Box(0, 255, (120, 100, 3), np.uint8)


def make_frame_field(space, **settings):
    return FrameConfig(**settings).transform_field(support.make_spec(space).observations[0])


class DelayedCueEnv(gymnasium.Env):
    """The first frame has one white half. The third action must identify that half."""

    observation_space, action_space = Dict(screen=SCREEN_SPACE, clock=Discrete(4)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.white_half, self.step_count = self.np_random.integers(2), 0
        screen = np.zeros(SCREEN_SPACE.shape, np.uint8)
        screen[60 * self.white_half : 60 * self.white_half + 60] = 255
        return {"screen": screen, "clock": 0}, {}

    def step(self, action):
        self.step_count += 1
        observation = {"screen": np.zeros(SCREEN_SPACE.shape, np.uint8), "clock": self.step_count}
        return (
            observation,
            float(self.step_count == 3 and action == self.white_half),
            self.step_count == 3,
            False,
            {},
        )


@pytest.mark.parametrize(
    ("shape", "settings", "expected_shape"),
    [
        ((210, 160, 3), {}, (84, 84, 4)),
        ((240, 320, 3), {"side": 42, "stack": 2, "colour": True}, (42, 42, 6)),
        ((96, 96, 3), {"above": 0}, (84, 84, 4)),
        ((210, 160, 3), {"above": 1000}, (105, 80, 3)),
        ((96, 96, 3), {}, (96, 96, 3)),
        ((4, 84, 84), {}, (84, 84, 4)),
        ((4, 210, 160), {}, (105, 80, 4)),
        ((4, 64, 64, 3), {}, (64, 64, 12)),
    ],
)
def test_only_large_rgb_frames_are_preprocessed(shape, settings, expected_shape):
    field = make_frame_field(Box(0, 255, shape, np.uint8), **settings)
    sample = np.full((1, *field.shape), 255, np.uint8)
    scaler = ImageScaler(infer_field_kind(field, sample))
    assert scaler.field.kind == "image"
    assert scaler.shape == jax.eval_shape(scaler, sample).shape[1:] == expected_shape


def test_preprocess_frame_averages_pixel_blocks():
    frame = np.zeros((128, 128, 3), np.uint8)
    frame[:2, :2], frame[0, 2], frame[2:4, :2, 0] = 255, 200, 255
    space = Box(0, 255, frame.shape, np.uint8)
    assert preprocess_frame(make_frame_field(space, side=64), frame)[:2, :2].tolist() == [
        [255, 50],
        [77, 0],
    ]
    rgb_frame = preprocess_frame(make_frame_field(space, side=64, colour=True), frame)
    assert rgb_frame[:2, :2].tolist() == [[[255] * 3, [50] * 3], [[255, 0, 0], [0] * 3]]


def test_preprocess_frame_covers_every_row_and_column_of_atari_screen():
    field = make_frame_field(Box(0, 255, (210, 160, 3), np.uint8))
    frames = np.zeros((210, *field.raw_shape), np.uint8)
    frames[np.arange(210), np.arange(210), np.arange(210) % 160] = 255
    assert preprocess_frame(field, frames).any((1, 2)).all()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (DelayedCueEnv, {"pixels.color": True}, "pixels.colour"),
        (DelayedCueEnv, {"pixels.side": 8}, "from 32 to 256"),
        (DelayedCueEnv, {"pixels.side": 32, "pixels.torso": "nature"}, "too small"),
        ("CartPole-v1", {"pixels.stack": 2}, "has no images"),
    ],
)
def test_invalid_pixel_settings_raise_error(env, settings, message):
    with pytest.raises(outrider.OutriderError, match=message):
        support.solve(env, settings=settings)


@pytest.mark.slow
@pytest.mark.parametrize(("torso", "shape"), [("small", (3, 33, 38)), ("nature", (4, 84, 84))])
def test_conv_torso_output_and_gradients_match_reference(torso, shape):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(20, *shape), dtype=np.uint8)  # several chunks for 84x84 images
    field = infer_field_kind(make_frame_field(Box(0, 255, shape, np.uint8)), images)
    conv_torso = ConvTorso(ImageScaler(replace(field, torso=torso)), rng)

    def apply_reference(model, images):
        x = images.transpose(0, 2, 3, 1) / 255
        for layer in model.layers:
            stride, tap_count, filters = layer.stride, len(layer.weight), len(layer.bias)
            plane_count = shape[0] if layer is model.layers[0] else 1
            kernel = layer.weight.reshape(
                tap_count, tap_count, plane_count, stride, stride, -1, filters
            )
            kernel = kernel.transpose(0, 3, 1, 4, 2, 5, 6).reshape(
                tap_count * stride, tap_count * stride, -1, filters
            )
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, kernel, (stride, stride), "VALID", dimension_numbers=layout
            )
            x = jax.nn.relu(x + layer.bias)
        return x.reshape(len(x), -1)

    results = [
        jax.jit(
            jax.value_and_grad(lambda model, x, forward=forward: (forward(model, x) ** 2).mean())
        )(conv_torso, images)
        for forward in (ConvTorso.__call__, apply_reference)
    ]
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        assert_allclose(actual, expected, rtol=1e-2, atol=1e-3 * abs(expected).max())


class FrameCounterEnv(gymnasium.Env):
    """Every frame has a unique gray level, and episode lengths are random."""

    observation_space, action_space, gray_level = SCREEN_SPACE, Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        self.gray_level += 1
        return (
            np.full(SCREEN_SPACE.shape, self.gray_level, np.uint8),
            0,
            self.np_random.random() < 0.2,
            0,
            {},
        )


def test_replay_buffer_stores_each_frame_once_and_reconstructs_stacks():
    reader = inspect_env(
        EnvFactory.from_env(FrameCounterEnv, {}, 100), {}, FrameConfig(side=32)
    ).reader
    spec, (name,) = reader.spec, reader.spec.make_zero_observation()
    transition = StoredTransition(
        spec.make_zero_action(), BehaviorInfo(*np.zeros((2, 0))), np.zeros(1), np.False_
    )
    buffer = jax.device_put(
        ReplayBuffer.create_empty(
            spec.make_zero_observation(), transition, num_envs=1, capacity_per_env=11
        )
    )
    assert buffer.observation[name].nbytes == (11 + 3) * 32 * 32
    add_rollout = jax.jit(ReplayBuffer.add_rollout)
    get_observations = jax.jit(ReplayBuffer.get_observations)
    vector_env = SyncVectorEnv(FrameCounterEnv, reader)
    env_indices = np.zeros(1, int)
    action = spec.make_zero_action(1)
    stacks, is_first = [], np.ones(1, bool)
    for step_index in range(60):
        if is_first[0]:
            stacks.append(vector_env.reset(env_indices, env_indices + step_index)[name])
            assert np.ptp(stacks[-1]) == 0
        outcome = vector_env.step(env_indices, action)
        percept = TimeStep({name: stacks[-1]}, outcome.reward, is_first)
        stacks.append(outcome.observation[name])
        assert_array_equal(stacks[-1][:, :-1], stacks[-2][:, 1:])
        assert stacks[-1][0, -1, 0, 0] == len(stacks)
        rollout = Rollout(percept, action, BehaviorInfo(*np.zeros((2, 1, 0))), outcome)
        buffer = add_rollout(buffer, jax.tree.map(lambda x: x[None], rollout), np.zeros((1, 1, 1)))
        is_first = outcome.done
        indices = np.arange(len(stacks) - 11, len(stacks)).clip(0)
        assert_array_equal(
            get_observations(buffer, 0, indices)[name], np.concatenate(stacks)[indices]
        )
    assert buffer.episode_count[0] > 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [("ppo", {"batch_size": 64}), ("dqn", {"pixels.colour": True, "capacity": 400})],
)
def test_loaded_policy_stacks_raw_frames_as_in_training(method, settings, output_directory):
    settings = {"pixels.side": 32, "pixels.stack": 3, **settings}
    run = support.solve(
        DelayedCueEnv, method, 6000, settings, target_return=1.0, out=output_directory
    )
    assert run.solved and run.evaluation.episodes == 100
    policy = outrider.load(output_directory)
    assert [support.run_episode(DelayedCueEnv(), policy, seed) for seed in range(8)] == [1] * 8
    envs, step = [DelayedCueEnv() for _ in range(8)], jax.jit(policy.step)
    observations = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    state = policy.start(range(8))
    for _ in range(3):
        state, actions = step(state, jax.tree.map(lambda *x: np.stack(x), *observations))
        observations, rewards, *_ = zip(
            *map(DelayedCueEnv.step, envs, np.asarray(actions), strict=True), strict=True
        )
    assert rewards == (1,) * 8
    if method == "ppo":
        assert outrider.evaluate(output_directory, env=DelayedCueEnv, episodes=10).mean_return == 1


def test_image_defaults_limit_num_envs_and_update_rate_for_every_method():
    metadata = inspect_env(EnvFactory.from_env(DelayedCueEnv, {}, 100), {})
    for name in METHODS:
        agent = factory.build_method(name, metadata)[0]
        settings = dict(iter_settings(agent))
        update_rates = [
            value for path, value in settings.items() if path.endswith("initial_updates_per_step")
        ]
        env_counts = [value for path, value in settings.items() if path.endswith("num_envs")]
        assert max(env_counts) <= 16 and max(update_rates, default=0) <= 1 / 8, name


@pytest.mark.parametrize("colour", [False, True])
def test_preprocess_frame_is_identical_in_jax_and_numpy(colour):
    field = make_frame_field(SCREEN_SPACE, colour=colour)
    frames = np.random.default_rng(0).integers(256, size=(2, *SCREEN_SPACE.shape), dtype=np.uint8)
    assert_array_equal(
        jax.jit(lambda x: preprocess_frame(field, x))(frames), preprocess_frame(field, frames)
    )


class LongEpisodeEnv(gymnasium.Env):
    """Never terminates under action 0, and terminates after 120 steps of action 1."""

    observation_space, action_space = Box(0, 255, (32, 32, 3), np.uint8), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.remaining_steps = 120
        return self.observation_space.low, {}

    def step(self, action):
        self.remaining_steps -= action
        return self.observation_space.low, 0.0, self.remaining_steps == 0, False, {}


class NonterminatingGreedyPolicy:
    def act(self, percept, seeds, elapsed_steps, is_greedy):
        return Action(1 - is_greedy[:, None], np.zeros((len(is_greedy), 0)))


@pytest.mark.parametrize(("target", "episodes"), [(None, 44), (1.0, 10), (0.0, 100)])
def test_evaluator_runs_all_long_episodes_only_if_target_is_attainable(target, episodes):
    env_factory = EnvFactory.from_env(LongEpisodeEnv, {}, 10_000)
    metadata = inspect_env(env_factory, {}, FrameConfig(above=0, side=32, stack=1))
    backend = VectorEnvFactory(env_factory, metadata, "gymnasium", 0.0)
    with closing(Evaluator(backend, Target(target, None), 0, EvaluatorState())) as evaluator:
        _, is_greedy, evaluation, _ = evaluator.select_final_policy(NonterminatingGreedyPolicy())
    assert (is_greedy, evaluation.episodes, evaluation.mean_length) == (False, episodes, 120)
    # Three more episodes are discarded by early stopping, or rerun in isolation to verify a pass.
    assert evaluator.state.step_count < 5_500 + 120 * (episodes + 3 * (target is not None))


def test_atari_needs_no_import_and_has_sticky_actions():
    pytest.importorskip("ale_py")
    metadata = inspect_env(EnvFactory.from_env("ALE/MontezumaRevenge-v5", {}, 100), {})
    assert (metadata.reader.spec.observations[0].shape, metadata.sticky_action_probability) == (
        (4, 84, 84),
        0.25,
    )


@pytest.mark.slow
def test_fast_seeded_reset_matches_reference_atari_env(monkeypatch):
    pytest.importorskip("ale_py")
    env_kwargs = {"max_episode_steps": 60}
    env = EnvFactory.from_env("ALE/MontezumaRevenge-v5", env_kwargs, 100).make_user_env()
    reference_env = gymnasium.make("ALE/MontezumaRevenge-v5", **env_kwargs)
    for seed in range(6):
        assert_equal(env.reset(seed=seed), reference_env.reset(seed=seed))
        monkeypatch.setattr(env.unwrapped, "load_game", None)
        for action in np.random.default_rng(0).integers(18, size=60):
            assert_equal(env.step(action), reference_env.step(action))


def test_vizdoom_truncates_on_timeout_and_removes_temporary_files(tmp_path, monkeypatch):
    pytest.importorskip("vizdoom")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    env_factory = EnvFactory.from_env(
        "VizdoomMyWayHome-v1", {"frame_skip": 4, "episode_timeout": 20}, 100
    )
    with closing(env_factory.make_env()) as env:
        env.reset(seed=0)
        while not any((result := env.step(0))[2:4]):
            pass
    assert result[2:4] == (False, True) and result[0]["screen"].any()
    assert not env.unwrapped.game.is_running() and not list(tmp_path.iterdir())


def test_missing_extra_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom.gymnasium_wrapper", None)
    with pytest.raises(outrider.OutriderError, match=r"pip install .*\[doom\]"):
        outrider.solve("VizdoomUnregistered-v1")
