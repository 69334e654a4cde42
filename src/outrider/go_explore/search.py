"""Go-Explore's first phase: restore a cell, explore from it, and archive the new cells."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from outrider.core.errors import WorkerLostError
from outrider.core.interfaces import Component
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import (
    ACTION_MASK_KEY,
    LIVES_KEY,
    Action,
    Observation,
    SelectedGoals,
    StepResult,
    get_batch_size,
)
from outrider.core.validation import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.observations import check_finite
from outrider.envs.vector.base import RestorableVectorEnv, RestorePoint
from outrider.go_explore import action_tree
from outrider.go_explore.action_replay import ReplayedEpisode, replay_actions
from outrider.go_explore.archive import SHORTEST, CellArchive, Trajectory
from outrider.go_explore.cell_selection import CellSelector
from outrider.go_explore.cells import CellConfig, CellEncoder
from outrider.go_explore.exploration_policy import ExplorationPolicy
from outrider.go_explore.image_cells import FrameClusters
from outrider.go_explore.search_checkpoint import (
    SearchCheckpoint,
    SearchCounters,
    rebuild_snapshots,
)

_CELLS_WEIGHTED_PER_STEP = 10_000  # on average: a larger archive is reweighted less often
_MAX_WORKER_LOSSES = 5  # consecutive; beyond this the environment is the likely cause


class SearchConfig(Component):
    """Settings of Go-Explore's exploration phase (Ecoffet et al., 2021).

    Deviations from the paper: each cell stores 3 trajectories, and an exploration rollout continues
    while it improves the archive and loses no life. Action durations are heavy-tailed, as in Dabney
    et al. (2021), because a jump needs a short duration and a timed gate a long one.

    Attributes:
        cells: The cell representation.
        frontier: The distribution over the cells to restore.
        env_count: Number of parallel environments.
        steps_per_round: Steps per environment in 1 round.
        exploration_timeout_steps: Maximum steps without an archive improvement in the first rollout
            from a cell. Later rollouts get up to 1.5 times as many.
        action_repeat_scale: An action is repeated for n more steps with probability
            action_repeat_scale / (action_repeat_scale + n).
        capacity: Maximum number of cells.
        megabytes: Memory limit for snapshots, in MiB.
        max_image_env_count: Upper bound on `env_count` with image observations, because emulators
            are slow to construct.
        max_refinement_level: Maximum number of times that an exhausted search refines its cells.
        progress_action_probability: Probability of choosing among a cell's actions with the most
            recorded progress. It applies to every second environment, in a stochastic environment
            in which the last round found no cell.
        length_slack_fraction: `CellArchive.length_slack_steps` in a stochastic environment, as a
            fraction of the episode time limit.
    """

    cells: CellConfig = CellConfig()
    frontier: CellSelector = CellSelector()
    env_count: PositiveInt = 32
    steps_per_round: PositiveInt = 64
    exploration_timeout_steps: PositiveInt = 32
    action_repeat_scale: PositiveFloat = 3.0
    capacity: PositiveInt = 50_000
    megabytes: PositiveInt = 1024
    max_image_env_count: PositiveInt = 16
    max_refinement_level: NonNegativeInt = 4
    progress_action_probability: Fraction = 0.9
    length_slack_fraction: NonNegativeFloat = 0.01

    def get_num_envs(self, spec: EnvironmentSpec) -> int:
        return min(self.env_count, self.max_image_env_count) if spec.has_images else self.env_count


class SearchEnvironment(NamedTuple):
    """The vector environment of a search, and the properties that the search depends on."""

    envs: RestorableVectorEnv
    num_envs: int
    spec: EnvironmentSpec
    restore_capability: RestoreCapability
    cell_encoder: CellEncoder
    max_episode_steps: int
    # If steps have negative reward, only complete episodes are comparable.
    has_negative_reward: bool


class ArchiveSearch:
    """Searches the episode of 1 reset seed. Results do not depend on the number of workers."""

    def __init__(self, config: SearchConfig, environment: SearchEnvironment, seed: int) -> None:
        self.config, self.environment, self.seed = config, environment, seed
        self.step_count = self.round_count = self.refinement_level = 0
        self.last_new_cell_step = self.last_improvement_step = 0
        self.best_trajectory: Trajectory | None = None
        self._env_indices = np.arange(config.get_num_envs(environment.spec))
        self._round_steps = len(self._env_indices) * config.steps_per_round
        self._are_envs_reset = False  # an env must be reset once before it loads a snapshot
        observation = environment.envs.reset(self._env_indices[:1], np.array([seed]))
        observation = {
            name: values.repeat(len(self._env_indices), 0) for name, values in observation.items()
        }
        self._frame_clusters = environment.cell_encoder.create_frame_clusters()
        cell_keys, region_keys = environment.cell_encoder(observation, self._frame_clusters)
        memory_capacity = (
            config.megabytes * 2**20 // max(3 * environment.restore_capability.snapshot_bytes, 1)
        )
        capacity = max(min(config.capacity, memory_capacity), 8 * len(self._env_indices))
        length_slack_steps = (
            config.length_slack_fraction * environment.max_episode_steps
            if environment.restore_capability.is_stochastic
            else math.inf
        )
        self.archive = CellArchive(capacity, environment.spec.action_count, length_slack_steps)
        root = Trajectory(lives=_get_lives(observation)[0])
        self.archive.record_visit(int(cell_keys[0]), int(region_keys[0]), root)
        self._attach_restore_data([root], self._env_indices[:1], observation)

    @property
    def is_exhausted(self) -> bool:
        """Whether the steps since the last new cell exceed those before it by more than 1 round."""
        return self.step_count > 2 * self.last_new_cell_step + self._round_steps

    def run_round(
        self, on_step: Callable[[StepResult, SelectedGoals], None] = lambda *_: None
    ) -> None:
        """Run 1 round, and call `on_step` after each step.

        All exploration rollouts end with the round, so only the archive persists, and a lost worker
        discards only the rollouts in progress.
        """
        for loss_count in itertools.count():
            try:
                if loss_count or not self._are_envs_reset:
                    self.environment.envs.reset(
                        self._env_indices, np.full(len(self._env_indices), self.seed)
                    )
                    self._are_envs_reset = True
                self._explore_round(on_step)
                break
            except WorkerLostError:
                if loss_count == _MAX_WORKER_LOSSES:
                    raise

    def _explore_round(self, on_step: Callable[[StepResult, SelectedGoals], None]) -> None:
        config, spec, env_indices = self.config, self.environment.spec, self._env_indices
        rng = np.random.default_rng([self.seed, self.round_count])
        num_envs = len(env_indices)
        is_stochastic = self.environment.restore_capability.is_stochastic
        policy_settings = config.action_repeat_scale, config.progress_action_probability
        policy = ExplorationPolicy(spec, self.archive, num_envs, rng, *policy_settings)
        trajectories = [Trajectory()] * num_envs
        timeouts, remaining_steps = np.zeros((2, num_envs))
        cell_indices, start_regions = np.zeros((2, num_envs), int)
        steps_until_reweight = 0
        for _ in range(config.steps_per_round):
            if len(self.archive) + num_envs > self.archive.capacity:
                cell_weights = config.frontier.compute_weights(self.archive).sum(-1)
                fraction = config.frontier.eviction_fraction
                self.archive.evict_cells(cell_weights, fraction, min_count=len(env_indices))
                self.refinement_level -= self.environment.cell_encoder.can_refine
                remaining_steps[:] = steps_until_reweight = 0  # eviction renumbered the cells
            steps_until_reweight -= 1
            if (is_rollout_start := remaining_steps <= 0).any():
                if steps_until_reweight <= 0:
                    cumulative_weights = config.frontier.compute_weights(self.archive).cumsum()
                    steps_until_reweight = math.ceil(len(self.archive) / _CELLS_WEIGHTED_PER_STEP)
                idle_envs = np.flatnonzero(is_rollout_start)
                cell_indices[idle_envs], selected = self._restore_sampled_cells(
                    idle_envs, cumulative_weights, rng
                )
                start_regions[idle_envs] = self.archive.region_indices[cell_indices[idle_envs]]
                for env_index, trajectory in zip(idle_envs.tolist(), selected, strict=True):
                    trajectories[env_index] = trajectory
                    policy.start_rollout(env_index, trajectory)
                    timeouts[env_index] = self._compute_exploration_timeout(
                        trajectory, cell_indices[env_index], rng.random()
                    )
                remaining_steps[idle_envs] = timeouts[idle_envs]
            # A snapshot retains its unfavorable random outcomes, so known actions are needed to
            # recover the lost progress.
            has_plateaued = self.step_count > self.last_new_cell_step + self._round_steps
            action = policy.sample_actions(
                cell_indices, is_rollout_start, has_plateaued and is_stochastic
            )
            result = self.environment.envs.step(env_indices, action)
            np.add.at(self.archive.region_step_counts, start_regions, 1)
            is_improvement, has_ended, next_cell_indices = self._record_step(
                trajectories, action, result, remaining_steps <= 1
            )
            if spec.action_count:
                self.archive.record_actions(cell_indices, action.discrete[:, 0], next_cell_indices)
            on_step(result, SelectedGoals({}, is_rollout_start))
            cell_indices = next_cell_indices
            remaining_steps = np.where(is_improvement, timeouts, remaining_steps - 1) * ~has_ended
            policy.update_masks(result.observation)
        self.round_count += 1
        can_refine = self.environment.cell_encoder.can_refine
        if self.is_exhausted and can_refine and self.refinement_level < config.max_refinement_level:
            self.refinement_level += 1

    def drop_snapshots(self) -> None:
        """Discard all snapshots, and restore cells by action replay from now on."""
        self.environment = self.environment._replace(
            restore_capability=self.environment.restore_capability.with_replay_fallback()
        )
        self._are_envs_reset = False
        for trajectory in itertools.chain.from_iterable(self.archive.trajectories):
            trajectory.snapshot = None

    def get_actions(self, trajectory: Trajectory) -> Action:
        return action_tree.unpack_actions(self.environment.spec, trajectory.action_path)

    def is_reproduced(self, trajectory: Trajectory, replayed: ReplayedEpisode) -> bool:
        has_same_ending = (
            trajectory.length == len(replayed.rewards)
            and trajectory.is_success == replayed.is_success
        )
        return has_same_ending and math.isclose(trajectory.score, replayed.score, rel_tol=1e-5)

    def get_state(self) -> SearchCheckpoint:
        counters = SearchCounters(*(getattr(self, name) for name in SearchCounters._fields))
        return SearchCheckpoint.from_archive(
            self.archive, self.best_trajectory, self._frame_clusters.level_counts, counters
        )

    def load_state(self, checkpoint: SearchCheckpoint) -> int:
        """Load `checkpoint` and rebuild the snapshots, which files omit. Returns the steps used."""
        envs, spec = self.environment.envs, self.environment.spec
        self.best_trajectory = best = checkpoint.fill_archive(self.archive)
        self._frame_clusters = FrameClusters(checkpoint.frame_cluster_counts.copy())
        for name, value in checkpoint.counters._asdict().items():
            setattr(self, name, int(value))
        step_count = 0
        if self._has_snapshots:
            step_count += rebuild_snapshots(self.archive, envs, spec, self.seed)
        if best:  # the checkpoint also omits `terminal_reward`
            episode = replay_actions(envs, spec, self.seed, self.get_actions(best))
            best.terminal_reward = episode.terminal_reward
            step_count += len(episode.rewards)
        return step_count

    @property
    def _has_snapshots(self) -> bool:
        return self.environment.restore_capability.restore_method == "snapshots"

    def _compute_exploration_timeout(
        self, trajectory: Trajectory, cell_index: int, uniform_sample: float
    ) -> float:
        # Restoring by replay is expensive, so the timeout grows with the replayed length.
        min_steps = 2 if self._has_snapshots else 2 + trajectory.length / 4
        # A frequently selected cell gets longer rollouts: progress from it may require waiting.
        timeout_steps = self.config.exploration_timeout_steps
        selection_count = self.archive.selection_counts[cell_index, SHORTEST]
        extra_steps = min(4 * (selection_count - 1), timeout_steps / 2)
        return min_steps + extra_steps + math.pow(timeout_steps, uniform_sample)

    def _restore_sampled_cells(
        self, env_indices: np.ndarray, cumulative_weights: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, list[Trajectory]]:
        samples = rng.random(len(env_indices)) * cumulative_weights[-1]
        cell_indices, kinds = np.divmod(cumulative_weights.searchsorted(samples), 3)
        np.add.at(self.archive.selection_counts, cell_indices, 1)
        trajectories = [
            self.archive.trajectories[cell_index][kind]
            for cell_index, kind in zip(cell_indices, kinds, strict=True)
        ]
        # A snapshot is also missing if the worker that should have saved it was lost.
        replay_prefixes = [
            self.get_actions(trajectory) if trajectory.snapshot is None else None
            for trajectory in trajectories
        ]
        pairs = zip(trajectories, replay_prefixes, strict=True)
        self.environment.envs.load(
            env_indices,
            [RestorePoint(self.seed, trajectory.snapshot, prefix) for trajectory, prefix in pairs],
        )
        self.step_count += sum(
            trajectory.length for trajectory in trajectories if trajectory.snapshot is None
        )
        return cell_indices, trajectories

    def _record_step(
        self,
        trajectories: list[Trajectory],
        action: Action,
        result: StepResult,
        is_rollout_end: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Extend each trajectory by 1 step. Returns (is_improvement, has_ended, cell_indices)."""
        observation = result.observation
        archive = self.archive
        previous_cell_count = len(self.archive)
        check_finite(
            {name: values[None] for name, values in observation.items()},
            result.reward[None],
            self.step_count,
        )
        self.step_count += len(trajectories)
        # Some games require losing a life, so an exhausted search continues past one.
        should_stop_on_life_loss = not self.is_exhausted
        keys = self.environment.cell_encoder(
            observation, self._frame_clusters, self.refinement_level
        )
        columns = (*keys, result.reward, result.done, result.success, is_rollout_end)
        rows = zip(
            action_tree.pack_actions(action),
            _get_lives(observation),
            *(column.tolist() for column in columns),
            strict=True,
        )
        is_improvement, has_ended, is_stored = np.zeros((3, len(trajectories)), bool)
        cell_indices = np.zeros(len(trajectories), int)
        for env_index, row in enumerate(rows):
            packed_action, lives, cell_key, region_key, reward, done, success, is_last_step = row
            previous = trajectories[env_index]
            path, is_success = (previous.action_path, packed_action), done and success > 0
            trajectory = trajectories[env_index] = Trajectory(
                path, previous.score + reward, previous.length + 1, is_success, lives=lives
            )
            if done:
                trajectory.terminal_reward = reward * bool(result.terminated[env_index])
            if done or (reward > 0 and not self.environment.has_negative_reward):
                self._update_best_trajectory(trajectory)
            if done or (should_stop_on_life_loss and lives < previous.lives):
                has_ended[env_index] = True
            else:
                cell_index, is_improvement[env_index] = archive.record_visit(
                    cell_key, region_key, trajectory, is_last_step
                )
                cell_indices[env_index] = cell_index
                is_stored[env_index] = trajectory in archive.trajectories[cell_index]
        if (stored_envs := np.flatnonzero(is_stored)).size:
            self._attach_restore_data(
                [trajectories[env_index] for env_index in stored_envs], stored_envs, observation
            )
        if len(archive) > previous_cell_count:
            self.last_new_cell_step = self.step_count
        return is_improvement, has_ended, cell_indices

    def _update_best_trajectory(self, trajectory: Trajectory) -> None:
        best = self.best_trajectory
        rank = trajectory.is_success, trajectory.score
        if best is None or rank > (best.is_success, best.score):
            self.best_trajectory, self.last_improvement_step = trajectory, self.step_count
        elif rank == (best.is_success, best.score) and trajectory.length < best.length:
            self.best_trajectory = trajectory

    def _attach_restore_data(
        self, trajectories: list[Trajectory], env_indices: np.ndarray, observation: Observation
    ) -> None:
        """Store the action masks and snapshots of `env_indices` in `trajectories`."""
        if ACTION_MASK_KEY in observation:
            masks = observation[ACTION_MASK_KEY][env_indices]
            for trajectory, mask in zip(trajectories, masks, strict=True):
                trajectory.action_mask = mask
        if self._has_snapshots:
            snapshots = self.environment.envs.save(env_indices)
            for trajectory, snapshot in zip(trajectories, snapshots, strict=True):
                trajectory.snapshot = snapshot


def _get_lives(observation: Observation) -> list[int]:
    batch_size = get_batch_size(observation)
    return observation[LIVES_KEY].tolist() if LIVES_KEY in observation else [0] * batch_size
