"""Empirical test of how an environment's state can be restored: snapshots, replay or neither."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from outrider.core.deadline import DeadlineExceeded, get_deadline, use_deadline
from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.errors import SnapshotError
from outrider.envs.analysis.costs import COST_CLASSES
from outrider.envs.analysis.determinism_check import DeterminismCheck, RecordedEpisode
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.envs.analysis.nuisance_features import find_action_independent_indices
from outrider.envs.analysis.snapshot_check import SnapshotCheck
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.base import RestorableVectorEnv, SyncVectorEnv
from outrider.envs.vector.subprocess_env import SubprocessVectorEnv

_FULL_EPISODE_COUNT = 2  # starts that are run as episodes; the others only compare resets


@dataclass(frozen=True)
class RestoreCapability:
    """The verified method of state restoration, and other findings of the determinism check."""

    restore_method: Literal["snapshots", "replay", "none"]
    fallback_reason: str = ""  # why `restore_method` is not "snapshots"
    step_count: int = 0  # environment steps used by the check
    snapshot_bytes: int = 0
    is_stochastic: bool = False  # whether anything is random after the reset
    is_picklable: bool = True  # whether a snapshot can be sent to another process
    use_state_hooks: bool = True  # whether to use `get_state` and `set_state`, if defined
    # For each field, the flat indices of features that evolve identically under different actions.
    action_independent_indices: dict[str, list[int]] = field(default_factory=dict)

    def with_replay_fallback(self) -> RestoreCapability:
        """Return a copy that uses replay, for when snapshots later prove incorrect."""
        return replace(self, restore_method="replay", snapshot_bytes=0)


def verify_restore(env_factory: EnvFactory, metadata: EnvMetadata, seed: int) -> RestoreCapability:
    """Check that equal seeds give equal episodes, then that snapshots reproduce those episodes.

    If the deadline passes first, the method is "replay". Trajectories found by replay are verified
    separately.
    """
    deadline = get_deadline()
    initial_step_count = deadline.step_count
    try:
        with use_deadline(deadline):  # it counts the steps, also if no deadline was set
            capability = _RestoreCheck(env_factory, metadata, seed).find_capability()
    except DeadlineExceeded:
        capability = RestoreCapability("replay", "there was no time to verify a snapshot")
    if capability.restore_method != "snapshots" and not env_factory.pool.is_single:
        env_factory.pool.close_instances()  # an incorrect snapshot may have corrupted one
    return replace(capability, step_count=deadline.step_count - initial_step_count)


class _RestoreCheck:
    def __init__(self, env_factory: EnvFactory, metadata: EnvMetadata, seed: int) -> None:
        self._env_factory, self._metadata, self._spec = env_factory, metadata, metadata.reader.spec
        profile = COST_CLASSES[metadata.cost_class]
        self._step_limit = profile.restore_check_steps
        self._seeds = get_episode_seeds(seed, SeedRange.PROBE, profile.restore_check_starts)
        self._rng = np.random.default_rng([seed, SeedRange.PROBE])
        self._num_envs = min(2 if self._spec.has_images else 3, metadata.instance_limit or 3)

    def find_capability(self) -> RestoreCapability:
        with closing(self._open_envs(use_state_hooks=True)) as envs:
            check, episodes = DeterminismCheck(envs, self._spec, self._num_envs, self._rng), []
            # With few initial states, two resets may match by chance.
            for index, seed in enumerate(self._seeds):
                step_limit = self._step_limit if index < _FULL_EPISODE_COUNT else 0
                if (episode := check.run_episode_twice(seed, step_limit)) is None:
                    reason = "the same seed and actions gave two different episodes"
                    return RestoreCapability("none", reason)
                episodes += [episode] if episode.transitions else []
            is_stochastic = any(map(check.is_stochastic, episodes))
            capability = RestoreCapability(
                "replay", "restoring copied attributes could corrupt the only instance"
            )
            if self._metadata.has_state_hooks:
                capability = self._try_snapshots(check, episodes)
        observation_pairs = check.observation_pairs
        if capability.restore_method != "snapshots" and self._metadata.isolation == "none":
            with closing(self._open_envs(use_state_hooks=False)) as envs:
                check = DeterminismCheck(envs, self._spec, self._num_envs, self._rng)
                capability = replace(self._try_snapshots(check, episodes), use_state_hooks=False)
            observation_pairs += check.observation_pairs
        return replace(
            capability,
            is_stochastic=is_stochastic,
            action_independent_indices=find_action_independent_indices(observation_pairs),
        )

    def _open_envs(self, use_state_hooks: bool) -> RestorableVectorEnv:
        env_arguments = self._env_factory.make_env, self._metadata.reader
        if self._metadata.isolation == "process":
            num_envs = self._num_envs
            return SubprocessVectorEnv(*env_arguments, num_envs, num_envs, is_isolated=True)
        return SyncVectorEnv(*env_arguments, use_state_hooks)

    def _try_snapshots(
        self, check: DeterminismCheck, episodes: list[RecordedEpisode]
    ) -> RestoreCapability:
        spare_seeds = self._seeds[_FULL_EPISODE_COUNT:]
        spare_episodes = (check.run_episode_twice(seed, self._step_limit) for seed in spare_seeds)
        try:
            properties = SnapshotCheck(check).verify_snapshots(
                episodes, filter(None, spare_episodes)
            )
        except SnapshotError as error:
            return RestoreCapability("replay", str(error))
        except Exception as error:
            # The episode ran without error before, so a snapshot caused this.
            reason = f"saving or loading a snapshot raised {error!r:.200}"
            return RestoreCapability("replay", reason)
        return RestoreCapability(
            "snapshots", snapshot_bytes=properties.size_bytes, is_picklable=properties.is_picklable
        )
