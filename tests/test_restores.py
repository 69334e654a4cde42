"""Tests of each state restoration method, and of environments whose snapshots are incorrect."""

import threading
from contextlib import closing
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium.utils import EzPickle
from gymnasium.wrappers import FrameStackObservation, TimeLimit

import outrider
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.analysis.restore_check import verify_restore
from outrider.envs.factory import EnvFactory
from outrider.envs.random_actions import sample_random_actions
from outrider.envs.vector.base import RestorePoint, SyncVectorEnv
from outrider.envs.vector.subprocess_env import SubprocessVectorEnv

FIRST_ENV, SECOND_ENV = np.array([0]), np.array([1])


def get_restore_capability(env, **kwargs):
    env_factory = EnvFactory.from_env(env, kwargs, 1000).without_sticky_actions()
    return verify_restore(env_factory, inspect_env(env_factory, {}), seed=0)


class Engine(EzPickle):
    """Mimics a native simulator: a pickled copy is reinitialized."""

    def __init__(self):
        super().__init__()
        self.position = 0


class NativeEngineEnv(toy_envs.Lock):
    def __init__(self):
        super().__init__()
        self.engine = Engine()

    position = property(
        lambda self: self.engine.position,
        lambda self, value: setattr(self.engine, "position", value),
    )


class UnpicklableEnv(toy_envs.Lock):
    def __init__(self):
        super().__init__()
        self.handle = threading.Lock()


class StateHookEnv(UnpicklableEnv):
    def get_state(self):
        return self.position

    def set_state(self, state):
        self.position = state


class IncompleteStateHookEnv(StateHookEnv):
    def set_state(self, state):
        pass


class GlobalRngEnv(toy_envs.Lock):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002 - shared by all instances
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action if np.random.random() > 0.2 else 0)  # noqa: NPY002


class UnseededEnv(toy_envs.Lock):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None)


@pytest.mark.parametrize(
    ("env", "expected_method"),
    [
        (toy_envs.Lock, "snapshots"),
        (lambda: toy_envs.Lock(slip_probability=0.25), "snapshots"),
        (StateHookEnv, "snapshots"),
        (IncompleteStateHookEnv, "replay"),
        (NativeEngineEnv, "replay"),
        (UnpicklableEnv, "replay"),
        (GlobalRngEnv, "none"),
        (lambda: UnseededEnv(slip_probability=0.25), "none"),
    ],
)
def test_verify_restore_selects_expected_restore_method(env, expected_method):
    assert get_restore_capability(env).restore_method == expected_method


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "package"),
    [
        ("outrider/SlipperyMaze-v0", "jax"),
        ("MiniGrid-DoorKey-8x8-v0", "minigrid"),
        ("ALE/Pong-v5", "ale_py"),
        ("PointMaze_UMaze-v3", "gymnasium_robotics"),
        ("FetchPush-v4", "gymnasium_robotics"),
        ("outrider/Mario1-1-v0", "gym_super_mario_bros"),
    ],
)
def test_known_simulators_support_snapshots(env, package):
    pytest.importorskip(package)
    capability = get_restore_capability(env)
    assert (capability.restore_method, capability.fallback_reason) == ("snapshots", "")


def make_frame_stack_env():
    return TimeLimit(FrameStackObservation(gymnasium.make("Pendulum-v1").unwrapped, 3), 130)


@pytest.mark.parametrize("use_workers", [False, True])
def test_snapshot_restores_frame_stack_and_time_limit(use_workers):
    reader = inspect_env(EnvFactory.from_env(make_frame_stack_env, {}, 1000), {}).reader
    rng = np.random.default_rng(0)
    envs = (
        SubprocessVectorEnv(make_frame_stack_env, reader, 2, 2)
        if use_workers
        else SyncVectorEnv(make_frame_stack_env, reader)
    )
    with closing(envs):
        observation = envs.reset(np.arange(2), np.array([1, 2]))
        first_observation = {name: values[:1] for name, values in observation.items()}
        actions = [sample_random_actions(reader.spec, first_observation, rng) for _ in range(130)]
        for action in actions[:30]:
            envs.step(FIRST_ENV, action)
        (snapshot,) = envs.save(FIRST_ENV)
        expected = [envs.step(FIRST_ENV, action) for action in actions[30:]]
        assert [bool(result.truncated) for result in expected] == [False] * 99 + [True]
        for env_indices in (FIRST_ENV, SECOND_ENV):
            envs.load(env_indices, [RestorePoint(1, snapshot)])
            for action, result in zip(actions[30:], expected, strict=True):
                np.testing.assert_equal(envs.step(env_indices, action), result)


def test_noise_seed_changes_only_subsequent_randomness():
    def make_env():
        return toy_envs.Lock(slip_probability=0.5)

    reader = inspect_env(EnvFactory.from_env(make_env, {}, 1000), {}).reader
    envs = SyncVectorEnv(make_env, reader)
    envs.reset(FIRST_ENV, FIRST_ENV)
    (snapshot,) = envs.save(FIRST_ENV)

    def collect_observations(noise_seed):
        envs.load(FIRST_ENV, [RestorePoint(0, snapshot, noise_seed=noise_seed)])
        steps = [envs.step(FIRST_ENV, reader.spec.make_zero_action(1)) for _ in range(20)]
        return [step.observation["observation"].item() for step in steps]

    assert (
        collect_observations(None)
        == collect_observations(None)
        != collect_observations(1)
        == collect_observations(1)
        != collect_observations(2)
    )


def test_search_raises_for_nondeterministic_env():
    with pytest.raises(outrider.OutriderError, match="two different episodes"):
        outrider.search(GlobalRngEnv, steps=100, progress=False)


class UnpicklableHandle:
    def __reduce__(self):
        raise RuntimeError("Instances of this class cannot be pickled.")


class UnloadableHandle:
    def __reduce__(self):
        return int, ("not a number",)


def make_lock_with_handle(handle_class, from_position=0):
    """Return a factory of locks that hold a `handle_class` instance from `from_position` on."""

    class HandleLock(toy_envs.Lock):
        def step(self, action):
            result = super().step(action)
            self.handle = handle_class() if self.position >= from_position else None
            return result

    return lambda: TimeLimit(HandleLock(), 80)


class TwoArgumentSetState(toy_envs.Lock):
    def get_state(self):
        return self.position, 0

    def set_state(self, qpos, qvel):
        self.position = qpos


class FailingSetState(toy_envs.Lock):
    def get_state(self):
        return self.position

    def set_state(self, state):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("env", "expected_method"),
    [
        (make_lock_with_handle(UnpicklableHandle), "replay"),
        (make_lock_with_handle(UnloadableHandle), "replay"),
        (TwoArgumentSetState, "snapshots"),
        (FailingSetState, "snapshots"),
    ],
)
def test_any_snapshot_failure_falls_back_to_the_next_method(env, expected_method):
    assert get_restore_capability(env).restore_method == expected_method
    assert outrider.search(env, target_return=1, steps=10**5, progress=False).reached


@pytest.mark.slow
@pytest.mark.parametrize("handle_class", [UnpicklableHandle, UnloadableHandle])
def test_snapshot_failure_in_a_late_state_falls_back_to_replay(handle_class):
    env = make_lock_with_handle(handle_class, from_position=15)
    for workers in (1, 2):
        search_result = outrider.search(
            env, target_return=1, steps=10**6, workers=workers, progress=False
        )
        assert search_result.reached and search_result.allowed["restores"] == "replay"
    run = outrider.solve(env, target_return=0.9, steps=10**6, progress=False)
    assert run.solved and "Restoring states by replay" in run.notes[0]


@pytest.mark.parametrize("seed", range(20))
def test_verify_restore_rejects_incorrect_snapshots(seed):
    env_factory = EnvFactory.from_env(lambda: TimeLimit(NativeEngineEnv(), 20), {}, None)
    assert (
        verify_restore(env_factory, inspect_env(env_factory, {}), seed).restore_method == "replay"
    )


def test_verify_restore_rejects_snapshots_if_state_never_changes():
    assert get_restore_capability(toy_envs.ConstantEnv).restore_method == "replay"


@pytest.mark.parametrize(("has_engine", "expected"), [(False, "snapshots"), (True, "replay")])
def test_verify_restore_uses_rewards_for_unobserved_state(has_engine, expected):
    class HiddenCounterEnv(toy_envs.ConstantEnv):
        def reset(self, *, seed=None, options=None):
            self.state = Engine() if has_engine else SimpleNamespace(position=0)
            return super().reset()

        def step(self, action):
            self.state.position += 1
            return super().step(action)[0], float(self.state.position > 5), False, False, {}

    assert get_restore_capability(HiddenCounterEnv).restore_method == expected
