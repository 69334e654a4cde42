"""Measurement of an environment's cost class and of the isolation that its instances need."""

import contextlib
import itertools
import time
from dataclasses import replace

import numpy as np

from outrider.core.deadline import DeadlineExceeded, get_deadline
from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.garbage_collection import pause_garbage_collection
from outrider.envs.analysis.costs import COST_CLASSES, CostClass, Isolation, classify_cost
from outrider.envs.analysis.interference import (
    TRACE_STEPS,
    has_interference,
    make_sticky_rollout,
    preserve_global_generators,
)
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.backends import get_known_cost_class
from outrider.envs.vector.base import RestorableVectorEnv, SyncVectorEnv
from outrider.envs.vector.subprocess_env import SubprocessVectorEnv

_TIMED_STEP_COUNT = 5
_SEED_OFFSET = 2**20  # beyond the probe's seeds
_LOCK_TIMEOUT_SECONDS = 5.0  # the second construction times out after this + 3x the first's time


def profile_simulator(
    env_factory: EnvFactory,
    metadata: EnvMetadata,
    seed: int,
    cost_class: CostClass | None,
    isolation: Isolation | None,
    can_reuse_seeds: bool,
    needs_multiple_instances: bool,
) -> EnvMetadata:
    """Return `metadata` with `cost_class` and `isolation`, measuring each one that is None.

    Independent instances are tested even if both are given, so that a run from a settings file
    takes the same steps as the run that wrote it. A "very_slow" simulator gets a single instance
    unless `needs_multiple_instances`.
    """
    if metadata.jax_env:
        return replace(metadata, cost_class=cost_class or "fast", isolation=isolation or "none")
    cost_class = cost_class or get_known_cost_class(env_factory)
    deadline = get_deadline()
    initial_step_count = deadline.step_count
    profiler = _Profiler(env_factory, metadata, seed, cost_class, can_reuse_seeds)
    try:
        with preserve_global_generators(), pause_garbage_collection():
            measured_isolation = profiler.measure_isolation(
                isolation in (None, "none"), needs_multiple_instances
            )
    except DeadlineExceeded:
        measured_isolation = "none" if profiler.has_second_instance else "single"
    step_count = metadata.step_count + deadline.step_count - initial_step_count
    isolation, cost_class = isolation or measured_isolation, profiler.cost_class
    return replace(
        profiler.metadata, step_count=step_count, cost_class=cost_class, isolation=isolation
    )


def configure_pool(env_factory: EnvFactory, metadata: EnvMetadata) -> None:
    """Enable instance reuse only if construction is slow or may fail."""
    env_factory.pool.is_single = metadata.isolation != "none"
    if (metadata.cost_class, metadata.isolation) == ("fast", "none"):
        env_factory.pool.should_keep_instances = False
        env_factory.pool.close_instances()


class _Profiler:
    def __init__(
        self,
        env_factory: EnvFactory,
        metadata: EnvMetadata,
        seed: int,
        cost_class: CostClass | None,
        can_reuse_seeds: bool,
    ) -> None:
        self._requested_cost_class = cost_class
        self.metadata = metadata
        self._env_factory = env_factory
        self._can_reuse_seeds = can_reuse_seeds
        self._seed = int(get_episode_seeds(seed, SeedRange.PROBE, 1, skip=_SEED_OFFSET)[0])
        self._unused_seeds = itertools.count(self._seed + TRACE_STEPS)
        self._reader = metadata.reader
        if self._reader.spec.discrete_sizes:  # a mask may first appear at any step
            self._reader = self._reader.with_mask("some_info")
        self._step_seconds: list[float] = []
        self.has_second_instance = False

    @property
    def cost_class(self) -> CostClass:
        step_seconds = float(np.median(self._step_seconds or 0))
        return self._requested_cost_class or classify_cost(
            self.metadata.setup_seconds, step_seconds
        )

    def measure_isolation(self, can_open_second: bool, needs_multiple_instances: bool) -> Isolation:
        """Return the required isolation. `can_open_second` permits a second instance."""
        with contextlib.closing(SyncVectorEnv(self._env_factory.make_env, self._reader)) as envs:
            self._time_first_instance(envs)
            if not (can_open_second and self._open_second_instance(envs, needs_multiple_instances)):
                return "single"
            if self.cost_class == "very_slow" and not needs_multiple_instances:
                return "single"
            self.has_second_instance = True
            if not self._has_interference(envs):
                return "none"
            self._env_factory.pool.close_instances()  # closing only one may break the other
        try:
            subprocess_envs = SubprocessVectorEnv(
                self._env_factory.make_env, self._reader, 2, 2, is_isolated=True
            )
        except Exception:  # the environment factory is not picklable
            return "single"
        # Separate processes do not help if the instances share a server or a file.
        with contextlib.closing(subprocess_envs):
            return "single" if self._has_interference(subprocess_envs) else "process"

    def _time_first_instance(self, envs: SyncVectorEnv) -> None:
        rollout = make_sticky_rollout(envs, self._reader.spec, 0, self._unused_seeds, self._seed)
        start_time = time.perf_counter()
        rollout.ensure_running()
        self.metadata = replace(self.metadata, seconds_per_reset=time.perf_counter() - start_time)
        while len(self._step_seconds) < _TIMED_STEP_COUNT:
            rollout.step()
            self._step_seconds.append(rollout.last_step_seconds)

    def _open_second_instance(self, envs: SyncVectorEnv, is_needed: bool) -> bool:
        """Return False if construction raises, blocks, or would exceed the remaining time."""
        deadline, first_setup_seconds = get_deadline(), self.metadata.setup_seconds
        is_slow = first_setup_seconds >= COST_CLASSES["very_slow"].min_setup_seconds
        if is_slow and not is_needed and first_setup_seconds > deadline.remaining_seconds:
            return False
        start_time = time.perf_counter()
        try:
            with deadline.limit(start_time + 3 * first_setup_seconds + _LOCK_TIMEOUT_SECONDS, True):
                envs.reset(np.ones(1, np.int64), np.array([next(self._unused_seeds)]))
        except Exception, DeadlineExceeded:
            # Close neither instance, since they may share a connection.
            self._env_factory.pool.is_single = True
            return False
        # The first construction includes imports.
        setup_seconds = min(first_setup_seconds, time.perf_counter() - start_time)
        self.metadata = replace(self.metadata, setup_seconds=setup_seconds)
        return True

    def _has_interference(self, envs: RestorableVectorEnv) -> bool:
        replay_seed = self._seed if self._can_reuse_seeds else None
        is_slow = self.cost_class == "slow"
        return has_interference(envs, self._reader.spec, self._unused_seeds, replay_seed, is_slow)
