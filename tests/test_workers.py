"""Tests of `SubprocessVectorEnv`: parity with in-process stepping, and worker failures."""

import os
import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import support
import toy_envs
from numpy.testing import assert_equal

from outrider import OutriderError
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.vector import subprocess_env
from outrider.envs.vector.backend import BackendContext, WorkerConfig
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.envs.vector.base import SyncVectorEnv


def make_envs(env, worker_count, **kwargs):
    env_factory = EnvFactory.from_env(env, {}, 100)
    return VectorEnvFactory(
        env_factory,
        inspect_env(env_factory, {}),
        "gymnasium",
        0.0,
        WorkerConfig(worker_count),
        **kwargs,
    ).make_reference_envs(4)


def collect_outputs(envs, step_count=60):
    """Step a different random subset of the environments each time, and return all outputs."""
    rng, spec = np.random.default_rng(0), support.make_spec()
    outputs = [envs.reset(np.arange(4), np.arange(4))]
    for step in range(step_count):
        env_indices = np.union1d(rng.integers(4, size=2), [3])
        action = spec.make_zero_action(len(env_indices))
        action.discrete[:] = rng.integers(2, size=action.discrete.shape)
        outputs.append(result := envs.step(env_indices, action))
        if (done_indices := env_indices[result.done]).size:
            outputs.append(envs.reset(done_indices, done_indices + step))
    return outputs


def test_workers_construct_id_registered_in_main_script(monkeypatch):
    class ScriptEnv(toy_envs.Corridor):
        pass

    monkeypatch.setattr("__main__.ScriptEnv", ScriptEnv, raising=False)
    gymnasium.register("InScript-v0", "__main__:ScriptEnv")
    with (
        closing(make_envs("InScript-v0", 2)) as parallel_envs,
        closing(make_envs(ScriptEnv, 1)) as sync_envs,
    ):
        assert isinstance(parallel_envs, subprocess_env.SubprocessVectorEnv)
        assert_equal(collect_outputs(parallel_envs), collect_outputs(sync_envs))


def test_subprocess_envs_match_sync_envs():
    with closing(make_envs(lambda: toy_envs.Corridor(), 3)) as parallel_envs:
        assert isinstance(parallel_envs, subprocess_env.SubprocessVectorEnv)
        assert_equal(
            collect_outputs(parallel_envs), collect_outputs(make_envs(toy_envs.Corridor, 1))
        )


@pytest.mark.slow
def test_training_state_is_independent_of_worker_count(tmp_path, monkeypatch):
    for worker_count in (1, 2):
        monkeypatch.setattr(
            BackendContext, "choose_worker_count", lambda *_, count=worker_count: count
        )
        support.solve(toy_envs.Corridor, out=tmp_path / str(worker_count))
    assert_equal(
        support.load_training_state(tmp_path / "1"), support.load_training_state(tmp_path / "2")
    )


def test_unpicklable_factory_falls_back_to_sync_envs():
    lock = threading.Lock()
    assert isinstance(make_envs(lambda: lock and toy_envs.Corridor(), 2), SyncVectorEnv)


def test_worker_survives_sigterm():
    parent_pid = os.getpid()
    with closing(
        make_envs(lambda: toy_envs.FaultyEnv("terminate", exempt_pid=parent_pid), 2)
    ) as envs:
        assert_equal(collect_outputs(envs), collect_outputs(make_envs(toy_envs.Corridor, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "(?s)toy_envs.py.*ZeroDivisionError: the user's own words"),
        ("exit", "exit code 7"),
        ("stall", r"(?s)step\(\) timed out.*time\.sleep"),
        ("freeze", "worker process timed out"),
    ],
)
def test_failing_worker_is_reported_and_terminated(fault, message):
    parent_pid = os.getpid()
    with closing(
        make_envs(
            lambda: toy_envs.FaultyEnv(fault, exempt_pid=parent_pid), 2, step_timeout_seconds=0.5
        )
    ) as envs:
        collect_outputs(envs, step_count=1)
        with pytest.raises(OutriderError, match=message):
            collect_outputs(envs)
    assert not any(worker._process.is_alive() for worker in envs._workers)


def test_shard_runs_locally_if_worker_construction_fails():
    parent_pid = os.getpid()
    with closing(make_envs(lambda: {parent_pid: toy_envs.Corridor}[os.getpid()](), 2)) as envs:
        assert_equal(collect_outputs(envs), collect_outputs(make_envs(toy_envs.Corridor, 1)))
