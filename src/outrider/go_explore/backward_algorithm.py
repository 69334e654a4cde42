"""The backward algorithm: episodes start near a demonstration's end, and earlier after success."""

from typing import NamedTuple

import numpy as np

from outrider.core.interfaces import Component
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Metrics, Observation, StepResult
from outrider.core.validation import Fraction, PositiveFloat, PositiveInt
from outrider.curricula.trainer import count_default_reset_envs
from outrider.envs.vector.base import RestorableVectorEnv, RestorePoint, VectorEnv
from outrider.go_explore.demonstrations import Demonstration


class BackwardAlgorithm(Component):
    """Settings of the backward algorithm (Salimans and Chen, 2018).

    Deviations from the paper: a single success moves the earliest start back, by a factor instead
    of a fixed number of steps, because the policy has already been cloned from the whole
    demonstration. Later starts remain in use.

    Attributes:
        ordinary: Fraction of the environments that always use the default reset.
        final_default_reset_probability: Probability of a default reset in the other environments,
            once the earliest start has reached step 0 of every demonstration.
        initial_start_distance: Steps from the initial earliest start to a demonstration's end.
        distance_growth_factor: After a success from `d` steps before the end, the earliest start is
            at least `distance_growth_factor * d` steps before the end.
        time_limit_factor: An episode is truncated after this multiple of the demonstration's
            remaining steps, plus `initial_start_distance`.
        success_reward_fraction: An episode succeeds if it receives this fraction of the
            demonstration's remaining positive reward.
    """

    ordinary: Fraction = 0.25
    final_default_reset_probability: Fraction = 0.75
    initial_start_distance: PositiveInt = 16
    distance_growth_factor: PositiveFloat = 1.5
    time_limit_factor: PositiveFloat = 2.0
    success_reward_fraction: Fraction = 0.8


class BackwardState(NamedTuple):
    max_start_distances: np.ndarray  # [demonstrations]: steps from the earliest start to the end
    episode_starts: np.ndarray  # [num_envs, 2]: demonstration index (or -1) and start step


class BackwardVectorEnv(VectorEnv):
    """A `CurriculumVectorEnv` that resets to states of demonstrations.

    The first `default_reset_env_count` environments always use the default reset.
    """

    def __init__(
        self,
        config: BackwardAlgorithm,
        envs: RestorableVectorEnv,
        spec: EnvironmentSpec,
        num_envs: int,
    ) -> None:
        self._config, self._envs, self._spec = config, envs, spec
        self.default_reset_env_count = count_default_reset_envs(config.ordinary, num_envs)
        self.demonstrations: list[Demonstration] = []
        self.state = BackwardState(np.zeros(0), np.zeros((num_envs, 2), np.int64))
        self.replayed_step_count = 0  # steps replayed to reach starts without a snapshot
        self.is_replaying = False
        # Per episode: steps until truncation, reward still required for success, and whether
        # success requires termination.
        self._remaining_steps, self._remaining_reward, self._must_terminate = np.full(
            (3, num_envs), np.inf
        )
        envs.reset(np.arange(num_envs), np.zeros(num_envs, np.uint32))

    @property
    def progress_fraction(self) -> float:
        """The fraction of demonstration steps that lie at or after the earliest start."""
        lengths = [len(demonstration.episode.rewards) for demonstration in self.demonstrations]
        return float(np.minimum(self.state.max_start_distances, lengths).sum() / sum(lengths))

    def set_demonstrations(self, demonstrations: list[Demonstration]) -> None:
        distance_by_id = dict(
            zip(map(id, self.demonstrations), self.state.max_start_distances, strict=True)
        )
        initial_distance = self._config.initial_start_distance
        distances = [distance_by_id.get(key, initial_distance) for key in map(id, demonstrations)]
        self.demonstrations = list(demonstrations)
        self.state = self.state._replace(max_start_distances=np.array(distances, float))

    def update_curriculum(self) -> Metrics:
        return {"curriculum": self.progress_fraction}

    def drop_snapshots(self) -> None:
        pass  # the demonstrations hold the snapshots, and `set_demonstrations` replaces them

    def get_state(self) -> BackwardState:
        return self.state

    def load_state(self, state: BackwardState) -> None:
        self.state = state

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        if not self.is_replaying:
            self.state.episode_starts[env_indices] = self._sample_starts(env_indices, seeds)
        observation = self._spec.make_zero_observation(len(env_indices))
        is_default_reset = self.state.episode_starts[env_indices, 0] < 0
        self._remaining_steps[env_indices] = self._remaining_reward[env_indices] = np.inf
        if is_default_reset.any():
            defaults = self._envs.reset(env_indices[is_default_reset], seeds[is_default_reset])
            for name, values in defaults.items():
                observation[name][is_default_reset] = values
        rows = np.flatnonzero(~is_default_reset)
        restore_points = [self._start_episode(env_indices[row], int(seeds[row])) for row in rows]
        if restore_points:
            self._envs.load(env_indices[rows], restore_points)
        for row, restore_point in zip(rows, restore_points, strict=True):
            for name, value in (restore_point.observation or {}).items():
                observation[name][row] = value
        return observation

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        result = self._envs.step(env_indices, action)
        self._remaining_steps[env_indices] -= 1
        self._remaining_reward[env_indices] -= np.maximum(result.reward, 0)
        result = result._replace(
            truncated=result.truncated | (self._remaining_steps[env_indices] <= 0)
        )
        has_ended = result.done & (result.terminated >= self._must_terminate[env_indices])
        max_start_distances, episode_starts = self.state
        has_succeeded = has_ended & (self._remaining_reward[env_indices] <= 0)
        for demonstration_index, start_step in episode_starts[env_indices[has_succeeded]]:
            distance = len(self.demonstrations[demonstration_index].episode.rewards) - start_step
            max_start_distances[demonstration_index] = max(
                max_start_distances[demonstration_index],
                self._config.distance_growth_factor * distance,
            )
        return result

    def close(self) -> None:
        self._envs.close()

    def _sample_starts(self, env_indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(seeds)
        reset_sample, demonstration_sample, distance_sample = rng.random((3, len(env_indices)))
        demonstration_index = (demonstration_sample * len(self.demonstrations)).astype(int)
        sizes = np.array(
            [
                (len(demonstration.episode.rewards), demonstration.start_interval)
                for demonstration in self.demonstrations
            ]
        )
        length, start_interval = sizes[demonstration_index].T
        # The square root concentrates starts near the earliest one, where the policy is weakest.
        max_distance = np.minimum(self.state.max_start_distances[demonstration_index], length)
        start_step = length - 1 - (max_distance * distance_sample**0.5).astype(int)
        start_step -= start_step % start_interval
        is_default_reset = env_indices < self.default_reset_env_count
        if self.progress_fraction == 1:
            is_default_reset |= reset_sample < self._config.final_default_reset_probability
        return np.column_stack([np.where(is_default_reset, -1, demonstration_index), start_step])

    def _start_episode(self, env_index: int, seed: int) -> RestorePoint:
        demonstration_index, start_step = self.state.episode_starts[env_index]
        episode, _, start_interval, *_ = self.demonstrations[demonstration_index]
        future_rewards = episode.rewards[start_step:]
        self._remaining_steps[env_index] = (
            self._config.time_limit_factor * len(future_rewards)
            + self._config.initial_start_distance
        )
        self._remaining_reward[env_index] = (
            self._config.success_reward_fraction * future_rewards[future_rewards > 0].sum()
        )
        self._must_terminate[env_index] = episode.terminated
        restore_point = RestorePoint(
            episode.seed, None, None, episode.observations[start_step], noise_seed=seed
        )
        if episode.snapshots:
            return restore_point._replace(snapshot=episode.snapshots[start_step // start_interval])
        self.replayed_step_count += int(start_step)
        return restore_point._replace(
            actions=Action(*(array[:start_step] for array in episode.actions))
        )
