"""GENE (Jiang and Lu, 2020): start episodes from states that are novel or of uncertain outcome."""

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from outrider.core.errors import SnapshotError
from outrider.core.pytrees import tree_take
from outrider.core.types import Action, Metrics, Observation, StepResult
from outrider.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.curricula.base import Curriculum, CurriculumContext
from outrider.envs.action_replay import replay_actions
from outrider.envs.vector.base import RestorePoint, VectorEnv


class GENE(Curriculum):
    """Starts episodes from stored states that are novel or of uncertain outcome.

    Recent states are ranked by ascending |f0 - f1|, where f0 and f1 are their densities among the
    states of failed and of successful episodes. A state is sampled with probability proportional to
    `rank ** -focus`.

    This follows the authors' later implementation, which selects stored states instead of decoding
    new ones. Deviation from the paper: the densities are Gaussian kernel estimates on the state's
    coordinates, not on the latent codes of a VAE.

    Attributes:
        focus: Exponent of the rank. 0 samples uniformly.
        bandwidth: Kernel bandwidth, in standard deviations of the stored states.
        buffer_size: Number of stored states.
        store_interval_steps: Steps between two stored states of one episode.
        deepest: Maximum steps from a reset to a stored state. It bounds the checkpoint size,
            because a checkpoint holds the actions that lead to each state.
        min_success_state_count: Number of states of successful episodes needed to estimate f1.
        max_unprojected_size: States with more coordinates are randomly projected.
        projected_state_size: Number of coordinates after that projection.
    """

    focus: NonNegativeFloat = 1.0
    bandwidth: PositiveFloat = 0.2
    buffer_size: PositiveInt = 512
    store_interval_steps: PositiveInt = 16
    deepest: PositiveInt = 1000
    min_success_state_count: PositiveInt = 10
    max_unprojected_size: PositiveInt = 32
    projected_state_size: PositiveInt = 4

    @property
    def uses_state_restoration(self) -> bool:
        return True

    def make_envs(self, context: CurriculumContext) -> _GENEVectorEnv:
        return _GENEVectorEnv(self, context)

    def compute_start_probabilities(
        self, points: np.ndarray, is_failure: np.ndarray, is_success: np.ndarray
    ) -> np.ndarray:
        """Return the probability of starting from each state.

        Args:
            points: State coordinates [states, dimensions].
            is_failure: Whether each state's episode ended without success [states].
            is_success: Whether each state's episode ended with success [states].

        Returns:
            Probabilities [states] that sum to 1.
        """
        points = (points - points.mean(0)) / (self.bandwidth * points.std(0) + 1e-12)
        half_squared_norms = (points**2).sum(-1) / 2
        kernel = np.exp(points @ points.T - half_squared_norms - half_squared_norms[:, None])
        # Too few for f1, so treat all other states, also of running episodes, as failures.
        if is_success.sum() < self.min_success_state_count:
            is_failure, is_success = ~is_success, is_success & False
        density_difference = np.abs(
            kernel @ (is_failure / max(is_failure.sum(), 1) - is_success / max(is_success.sum(), 1))
        )
        weights = (density_difference.argsort(kind="stable").argsort() + 1.0) ** -self.focus
        return weights / weights.sum()


class _StateBuffer(NamedTuple):
    """A ring buffer of states that does not overwrite the 1/8 with the highest probability."""

    observation: Observation
    active_env_index: np.ndarray  # the environment whose episode is still running, or -1
    is_success: np.ndarray
    start_probability: np.ndarray
    write_count: np.ndarray


class _GENECheckpoint(NamedTuple):
    """The buffer and the action sequences that reproduce its states.

    The sequences lead to the stored states first, then to the initial states of the running
    episodes.
    """

    buffer: _StateBuffer
    seeds: np.ndarray
    lengths: np.ndarray
    actions: Action


class _GENEVectorEnv(VectorEnv):
    def __init__(self, config: GENE, context: CurriculumContext) -> None:
        self._config, self._context = config, context
        backend, num_envs, buffer_size = context.backend, context.num_envs, config.buffer_size
        self._spec, self._time_limit = backend.metadata.reader.spec, backend.metadata.time_limit
        self._envs = backend.make_reference_envs(num_envs, context.restore_capability)
        self._uses_snapshots = context.restore_capability.restore_method == "snapshots"
        self._buffer = _StateBuffer(
            observation=self._spec.make_zero_observation(buffer_size),
            active_env_index=np.full(buffer_size, -1),
            is_success=np.zeros(buffer_size, bool),
            start_probability=np.zeros(buffer_size),
            write_count=np.zeros((), int),
        )
        empty_point = RestorePoint(0, None, self._spec.make_zero_action(0))
        self._stored_points = [empty_point] * buffer_size
        self._start_points = [empty_point] * num_envs
        # The last slot is scratch space for the actions beyond `deepest`.
        self._action_history = self._spec.make_zero_action(num_envs, config.deepest + 1)
        self._depths, self._elapsed_steps, self._store_phases = np.zeros((3, num_envs), int)
        self._is_success = np.zeros(num_envs, bool)
        self.is_replaying, self.replayed_step_count = False, 0

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        observation = self._envs.reset(env_indices, seeds)
        probabilities = self._buffer.start_probability
        if not self.is_replaying:
            slots = probabilities.cumsum().searchsorted(
                np.random.default_rng(seeds).random(len(env_indices))
            )
            for env_index, seed, slot in zip(env_indices, seeds.tolist(), slots, strict=True):
                default_start = RestorePoint(seed, None, self._spec.make_zero_action(0))
                uses_stored_state = (
                    env_index >= self._context.default_reset_env_count and slot < len(probabilities)
                )
                self._start_points[env_index] = (
                    self._stored_points[slot] if uses_stored_state else default_start
                )
        self._elapsed_steps[env_indices] = 0
        self._store_phases[env_indices] = seeds
        self._is_success[env_indices] = False
        for row, env_index in enumerate(env_indices):
            point = self._start_points[env_index]
            self._depths[env_index] = depth = _count_actions(point)
            for history, action_array in zip(
                self._action_history, point.actions or (), strict=True
            ):
                history[env_index, :depth] = action_array
            for name, value in (point.observation or {}).items():
                observation[name][row] = value
        if (restored_indices := env_indices[self._depths[env_indices] > 0]).size:
            points = [self._start_points[env_index] for env_index in restored_indices]
            self._envs.load(
                restored_indices,
                [point._replace(actions=None) if point.snapshot else point for point in points],
            )
            self.replayed_step_count += sum(
                _count_actions(point) for point in points if not point.snapshot
            )
        return observation

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        result, config = self._envs.step(env_indices, action), self._config
        for history, action_array in zip(self._action_history, action, strict=True):
            history[env_indices, self._depths[env_indices].clip(max=config.deepest)] = action_array
        self._depths[env_indices] += 1
        self._elapsed_steps[env_indices] += 1
        depth, elapsed = self._depths[env_indices], self._elapsed_steps[env_indices]
        if self._time_limit:  # an episode from a restored state gets the full time limit
            truncated = np.where(
                depth < self._time_limit, result.truncated, elapsed >= self._time_limit
            )
            result = result._replace(truncated=truncated)
        self._is_success[env_indices] |= self._context.is_rewarded(result)
        if not self.is_replaying:
            is_due = (elapsed + self._store_phases[env_indices]) % config.store_interval_steps == 0
            if (should_store := is_due & (depth <= config.deepest) & ~result.done).any():
                self._store_states(
                    env_indices[should_store], tree_take(result.observation, should_store)
                )
            for env_index in env_indices[result.done]:
                is_from_episode = self._buffer.active_env_index == env_index
                self._buffer.active_env_index[is_from_episode] = -1
                self._buffer.is_success[is_from_episode] = self._is_success[env_index]
        return result

    def update_curriculum(self) -> Metrics:
        observation, active_env_index, is_success, probabilities, write_count = self._buffer
        if state_count := min(int(write_count), len(probabilities)):
            fields = self._spec.coordinate_fields or self._spec.observations
            points = np.hstack(
                [observation[field.name][:state_count].reshape(state_count, -1) for field in fields]
            )
            if points.shape[1] > self._config.max_unprojected_size:
                shape = points.shape[1], self._config.projected_state_size
                points = points @ np.random.default_rng(0).standard_normal(shape, np.float32)
            is_failure = (active_env_index < 0) & ~is_success
            probabilities[:state_count] = self._config.compute_start_probabilities(
                points.astype(float), is_failure[:state_count], is_success[:state_count]
            )
        return {"stored_successes": is_success.mean()}

    def drop_snapshots(self) -> None:
        self._uses_snapshots = False
        self._stored_points = [point._replace(snapshot=None) for point in self._stored_points]

    def get_state(self) -> _GENECheckpoint:
        points = self._stored_points + self._start_points
        actions = Action(
            *map(np.concatenate, zip(*(point.actions for point in points), strict=True))
        )
        seeds = np.array([point.seed for point in points], np.uint32)
        return _GENECheckpoint(
            self._buffer, seeds, np.array([*map(_count_actions, points)]), actions
        )

    def load_state(self, state: _GENECheckpoint) -> None:
        """Rebuild every restore point by action replay, because snapshots are not serialized."""
        self._buffer, seeds, lengths, actions = state
        sequences = [
            tree_take(actions, slice(end - length, end))
            for end, length in zip(lengths.cumsum(), lengths, strict=True)
        ]
        points = []
        for rows in itertools.batched(range(len(seeds)), len(self._start_points), strict=False):
            env_indices, batch = np.arange(len(rows)), [sequences[row] for row in rows]
            replay = replay_actions(self._envs, env_indices, batch, seeds[list(rows)])
            snapshots = self._save_snapshots(env_indices)
            for env_index, (row, snapshot) in enumerate(zip(rows, snapshots, strict=True)):
                observation = tree_take(replay.observation, env_index)
                points.append(RestorePoint(int(seeds[row]), snapshot, sequences[row], observation))
        buffer_size = len(self._stored_points)
        self._stored_points, self._start_points = points[:buffer_size], points[buffer_size:]
        self.replayed_step_count += int(lengths.sum())

    def close(self) -> None:
        self._envs.close()

    def _store_states(self, env_indices: np.ndarray, observation: Observation) -> None:
        buffer, buffer_size = self._buffer, len(self._stored_points)
        rank = buffer_size * 7 // 8
        is_protected = buffer.start_probability > np.partition(buffer.start_probability, rank)[rank]
        snapshots = self._save_snapshots(env_indices)
        for row, (env_index, snapshot) in enumerate(zip(env_indices, snapshots, strict=True)):
            while (
                is_protected[slot := buffer.write_count % buffer_size]
                and buffer.write_count >= buffer_size
            ):
                buffer.write_count[...] += 1
            buffer.write_count[...] += 1
            depth = self._depths[env_index]
            path_actions = Action(
                *(array[env_index, :depth].copy() for array in self._action_history)
            )
            state_observation = {name: values[row] for name, values in observation.items()}
            self._stored_points[slot] = RestorePoint(
                self._start_points[env_index].seed, snapshot, path_actions, state_observation
            )
            buffer.active_env_index[slot], buffer.is_success[slot] = env_index, False
            for name, value in state_observation.items():
                buffer.observation[name][slot] = value

    def _save_snapshots(self, env_indices: np.ndarray) -> list[Any]:
        with contextlib.suppress(SnapshotError):  # fall back to action replay for these states
            if self._uses_snapshots:
                return self._envs.save(env_indices)
        return [None] * len(env_indices)


def _count_actions(point: RestorePoint) -> int:
    return len(point.actions.discrete) if point.actions else 0
