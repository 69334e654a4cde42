"""Replay of an action sequence from a reset, which verifies a trajectory found by a search."""

from typing import Any, NamedTuple

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Observation
from outrider.envs import action_replay
from outrider.envs.vector.base import RestorableVectorEnv

_FIRST_ENV_INDICES = np.zeros(1, np.int64)


class ReplayedEpisode(NamedTuple):
    """The result of `replay_actions`.

    It has fewer steps than requested if the episode ended early or an action was masked.
    """

    seed: int
    actions: Action  # [steps, ...]
    rewards: np.ndarray
    terminated: bool
    is_success: bool
    observations: list[Observation]  # before each step
    snapshots: list[Any]  # before every `snapshot_interval`-th step

    @property
    def score(self) -> float:
        return float(sum(self.rewards.tolist()))  # same summation order as in the search

    @property
    def terminal_reward(self) -> float:
        return float(self.rewards[-1]) if self.terminated else 0.0


def replay_actions(
    envs: RestorableVectorEnv,
    spec: EnvironmentSpec,
    seed: int,
    actions: Action,
    should_record_observations: bool = False,
    snapshot_interval: int = 0,
) -> ReplayedEpisode:
    """Replay `actions` in environment 0, from a reset with `seed`."""
    observations: list[Observation] = []
    snapshots: list[Any] = []

    def record_state(step: int, observation: Observation) -> None:
        if should_record_observations:
            observations.append({name: values[0].copy() for name, values in observation.items()})
        if snapshot_interval and step % snapshot_interval == 0:
            snapshots.extend(envs.save(_FIRST_ENV_INDICES))

    seeds = np.array([seed], np.uint32)
    replay = action_replay.replay_actions(
        envs, _FIRST_ENV_INDICES, [actions], seeds, spec, record_state
    )
    (step_count,) = replay.step_counts
    return ReplayedEpisode(
        seed,
        Action(*(array[:step_count] for array in actions)),
        replay.rewards[0, :step_count],
        bool(replay.terminated[0]),
        bool(replay.is_success[0]),
        observations,
        snapshots,
    )
