"""Test of whether snapshots reproduce recorded episodes."""

import itertools
import math
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from outrider.core.errors import SnapshotError
from outrider.core.types import Action, Observation
from outrider.envs.action_replay import replay_actions
from outrider.envs.analysis.determinism_check import (
    FIRST_ENV_INDICES,
    DeterminismCheck,
    RecordedEpisode,
    select_rows,
)
from outrider.envs.masks import is_allowed
from outrider.envs.snapshots import EnvSnapshot
from outrider.envs.vector.base import RestorePoint

_SNAPSHOTS_PER_EPISODE = 12  # snapshots tested in each recorded episode
_CONTINUATION_STEPS = 2  # compared after each load; the middle snapshot runs to the end
_MAX_SNAPSHOT_BYTES = 2**19  # above this, replay is usually faster
_ASSUMED_EMULATOR_BYTES = 2**18  # size of a simulator state that cannot be pickled


class SnapshotProperties(NamedTuple):
    size_bytes: int
    is_picklable: bool


class SnapshotCheck:
    """Saves and loads snapshots in the environments of a `DeterminismCheck`."""

    def __init__(self, determinism_check: DeterminismCheck) -> None:
        self._determinism_check = determinism_check
        self._envs, self._spec = determinism_check.envs, determinism_check.spec

    def verify_snapshots(
        self, episodes: list[RecordedEpisode], spare_episodes: Iterable[RecordedEpisode]
    ) -> SnapshotProperties:
        """Raise `SnapshotError` unless snapshots restore a state that differs from the initial one.

        `spare_episodes` are used until the observations reveal such a state. If they reveal none,
        or only noise, the rewards are used to find one.
        """
        is_informative = False
        for index, episode in enumerate(itertools.chain(episodes, spare_episodes)):
            snapshots = self._take_snapshots(episode, self._choose_snapshot_steps(episode))
            properties = _measure_snapshot(snapshots[max(snapshots)])
            is_informative |= self._test_snapshots(episode, snapshots)
            if is_informative and index >= len(episodes) - 1:
                return properties
        for episode in episodes:
            if steps := self._find_state_dependent_rewards(episode):
                self._test_snapshots(episode, self._take_snapshots(episode, steps))
                return properties
        raise SnapshotError("the random policy reached no state on which to verify a snapshot")

    def _choose_snapshot_steps(self, episode: RecordedEpisode) -> set[int]:
        """Return step 0 and evenly spaced first visits of distinct observations."""
        first_visits = dict[bytes, int]()
        for step, (_, result) in enumerate(episode.transitions[:-1], 1):
            first_visits.setdefault(self._get_state_key(result.observation), step)
        stride = max(1, math.ceil(len(first_visits) / _SNAPSHOTS_PER_EPISODE))
        return {0, *[*first_visits.values()][::stride]}

    def _take_snapshots(self, episode: RecordedEpisode, snapshot_steps: set[int]) -> dict[int, Any]:
        snapshots = {}

        def save_snapshot(step: int, observation: Observation) -> None:
            if step in snapshot_steps:
                (snapshots[step],) = self._envs.save(FIRST_ENV_INDICES)
                _measure_snapshot(snapshots[step])  # fail at the first oversized snapshot

        actions = (action for action, _ in episode.transitions[: max(snapshot_steps) + 1])
        sequence = Action(*map(np.concatenate, zip(*actions, strict=True)))
        seeds = np.array([episode.seed])
        replay_actions(self._envs, FIRST_ENV_INDICES, [sequence], seeds, before_step=save_snapshot)
        return snapshots

    def _test_snapshots(self, episode: RecordedEpisode, snapshots: dict[int, Any]) -> bool:
        """Load each snapshot, alternately into the env that saved it and one in another episode.

        Returns whether any snapshot held a state on which the next transition depends. Raises
        `SnapshotError` if a continuation differs from `episode`.
        """
        env_indices = np.arange(min(2, self._determinism_check.num_envs))[:, None]
        is_informative = False
        self._envs.reset(env_indices[-1], np.array([episode.seed + 1]))
        observations = [
            episode.initial_observation,
            *(result.observation for _, result in episode.transitions),
        ]

        for index, step in enumerate(snapshots):
            target_env = env_indices[(index + 1) % len(env_indices)]
            if not is_informative and step and self._depends_on_state(target_env, episode, step):
                is_informative = True
                self._envs.reset(target_env, np.array([episode.seed]))
            restore_point = RestorePoint(
                int(episode.seed), snapshots[step], None, select_rows(observations[step], 0)
            )
            self._envs.load(target_env, [restore_point])
            end = None if index == len(snapshots) // 2 else step + _CONTINUATION_STEPS
            if not self._determinism_check.is_reproduced(target_env, episode.transitions[step:end]):
                raise SnapshotError("loading a snapshot did not restore the state")
        return is_informative

    def _depends_on_state(
        self, target_env: np.ndarray, episode: RecordedEpisode, step: int
    ) -> bool:
        """Return whether the transition at `step` differs when taken from the initial state.

        If so, a snapshot that restores nothing would be detected there.
        """
        (_, previous_result), (action, result) = episode.transitions[step - 1 : step + 1]
        get_key = self._get_state_key
        if get_key(previous_result.observation) == get_key(episode.initial_observation):
            return False
        if not is_allowed(self._spec, episode.initial_observation, action)[0]:
            return True
        self._envs.reset(target_env, np.array([episode.seed]))
        observation_from_start = self._envs.step(target_env, action).observation
        return get_key(observation_from_start) != get_key(result.observation)

    def _find_state_dependent_rewards(self, episode: RecordedEpisode) -> set[int]:
        """Return the early steps whose action gives a different reward from the initial state."""
        steps = set()
        for step, (action, result) in enumerate(episode.transitions[1:_SNAPSHOTS_PER_EPISODE], 1):
            if is_allowed(self._spec, episode.initial_observation, action)[0]:
                self._envs.reset(FIRST_ENV_INDICES, np.array([episode.seed]))
                if self._envs.step(FIRST_ENV_INDICES, action).reward[0] != result.reward[0]:
                    steps.add(step)
        return steps

    def _get_state_key(self, observation: Observation) -> bytes:
        """Return row 0 as bytes, without the nuisance features, which vary in any state."""
        rows = (
            field.drop_features(observation[field.name][:1], field.nuisance_indices)
            for field in self._spec.observations
        )
        return b"".join(row.tobytes() for row in rows)


def _measure_snapshot(snapshot: EnvSnapshot) -> SnapshotProperties:
    size_bytes = len(pickle.dumps(snapshot._replace(simulator_states=[])))
    # Pickled objects are weighted more, as they are slower to copy than arrays.
    if size_bytes + 16 * len(snapshot.pickled_attributes) > _MAX_SNAPSHOT_BYTES:
        raise SnapshotError("the environment's state is too large to copy")
    try:
        return SnapshotProperties(len(pickle.dumps(snapshot)), is_picklable=True)
    except Exception:  # pickling a native simulator state may raise anything
        return SnapshotProperties(size_bytes + _ASSUMED_EMULATOR_BYTES, is_picklable=False)
