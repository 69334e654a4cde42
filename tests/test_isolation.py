"""Tests of simulators that are shared between instances, or allow only one instance."""

import threading
import tomllib

import psutil
import pytest
import shared_envs
import support
from fixture_envs import GoalEnv, LineEnv

import outrider
from outrider.comparison.jobs import create_jobs

QUIET = {"progress": False}


def read_isolation(run_directory):
    return tomllib.loads((run_directory / "settings.toml").read_text())["isolation"]


def get_success_rate(env, policy):
    return sum(support.run_episode(env, policy, seed) for seed in range(20)) / 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_class", [shared_envs.SharedPositionEnv, shared_envs.UnseededSharedEnv]
)
def test_shared_simulator_trains_with_one_instance_per_process(env_class, output_directory):
    run = outrider.solve(env_class, steps=30_000, target_success=0.9, out=output_directory, **QUIET)
    assert run.solved and read_isolation(output_directory) == "process"
    assert get_success_rate(env_class(), run.policy) >= 0.9
    assert outrider.evaluate(output_directory, env=env_class, episodes=20).success_rate >= 0.9
    assert not [
        child for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())
    ]


@pytest.mark.slow
def test_shared_simulator_is_detected_without_replaying_a_seed(output_directory):
    outrider.solve(
        shared_envs.SharedPositionEnv, method="ppo", steps=1, restore=False, out=output_directory
    )
    assert read_isolation(output_directory) == "process"


@pytest.mark.slow
def test_simulator_shared_across_processes_gets_a_single_instance(output_directory, tmp_path):
    kwargs = {"path": str(tmp_path / "world")}
    outrider.solve(
        shared_envs.SharedFileEnv, env_kwargs=kwargs, steps=1500, out=output_directory, **QUIET
    )
    assert read_isolation(output_directory) == "single"


def test_sharing_only_the_global_generator_needs_no_isolation(output_directory):
    assert support.solve(
        shared_envs.GlobalGeneratorEnv, steps=20_000, target_return=0.9, out=output_directory
    ).solved
    assert read_isolation(output_directory) == "none"


def test_undetected_interference_is_not_reported_as_solved(output_directory):
    run = support.solve(
        shared_envs.SharedFlagEnv, steps=3000, target_success=0.9, out=output_directory
    )
    assert read_isolation(output_directory) == "none"
    assert (run.solved, run.evaluation.success_rate) == (False, 0)


def make_exclusive_env_class(base_class, connect_in="construction"):
    class ExclusiveEnv(base_class):
        owner = None

        def __init__(self):
            if connect_in == "construction":
                self.connect()

        def connect(self):
            if ExclusiveEnv.owner not in (None, self):
                raise RuntimeError("Already connected.")
            ExclusiveEnv.owner = self

        def reset(self, **kwargs):
            self.connect()
            self.is_running = True
            return super().reset(**kwargs)

        def step(self, action):
            assert self.is_running, "step() was called after another holder ended the episode."
            result = super().step(action)
            self.is_running = not (result[2] or result[3])
            return result

        def close(self):
            if ExclusiveEnv.owner is self:
                ExclusiveEnv.owner = None

    return ExclusiveEnv


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "connect_in"), [("auto", "construction"), ("ppo", "reset"), ("gene", "construction")]
)
def test_exclusive_simulator_trains_and_evaluates_on_one_instance(
    method, connect_in, output_directory
):
    env = make_exclusive_env_class(LineEnv, connect_in)
    outrider.solve(env, method=method, steps=6000, target_return=2, out=output_directory, **QUIET)
    assert read_isolation(output_directory) == "single" and env.owner is None
    assert outrider.resume(
        output_directory, env=env, steps=20_000, target_return=0.9, **QUIET
    ).solved
    assert outrider.evaluate(output_directory, env=env, episodes=20).mean_return >= 0.8


@pytest.mark.slow
def test_exclusive_simulator_supports_check_search_and_her():
    env = make_exclusive_env_class(LineEnv)
    assert outrider.check(env).faults == []
    assert outrider.search(env, target_return=1, steps=5000, **QUIET).reached
    assert outrider.solve(make_exclusive_env_class(GoalEnv), steps=1500, **QUIET).steps >= 1500


def test_factory_that_returns_one_instance_gets_single_isolation(output_directory):
    env = LineEnv()
    outrider.solve(lambda: env, method="ppo", steps=1000, out=output_directory, **QUIET)
    assert read_isolation(output_directory) == "single"


@pytest.mark.slow
def test_second_construction_that_blocks_on_a_lock_times_out(output_directory, monkeypatch):
    monkeypatch.setattr("outrider.envs.analysis.isolation._LOCK_TIMEOUT_SECONDS", 0.1)
    lock = threading.Lock()
    outrider.solve(
        lambda: lock.acquire() and LineEnv(),
        method="ppo",
        steps=1000,
        out=output_directory,
        **QUIET,
    )
    assert read_isolation(output_directory) == "single"


def test_exclusive_simulator_raises_for_multiple_envs():
    with pytest.raises(outrider.OutriderError, match="must be 1, not 8"):
        support.solve(make_exclusive_env_class(LineEnv))


def test_create_jobs_marks_exclusive_simulator_jobs():
    envs = {"exclusive": make_exclusive_env_class(LineEnv), "plain": LineEnv}
    jobs = create_jobs(envs, ["ppo"], range(1), {"settings": {}}, None)
    assert [job.is_exclusive for job in jobs] == [True, False]
