"""Shaping rewards from the trajectories of the episodes with the most progress."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import InitContext, Measure
from outrider.core.pytrees import merge_leading_axes
from outrider.core.types import ArrayLike, Observation, Rollout
from outrider.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt

_UNVISITED_ROW = 1e6


class GridTransform(NamedTuple):
    """Maps a position to grid coordinates: (position - origin) / cell_size."""

    origin: ArrayLike
    cell_size: ArrayLike


class GridTrajectories(NamedTuple):
    entry_rows: ArrayLike  # [trajectories, columns]: the row at first entry to each column
    max_column: ArrayLike  # [trajectories]


class TrajectoryReplayState(NamedTuple):
    grid_transform: dict[str, GridTransform]  # 1 entry, keyed by the position field's name
    best_trajectories: GridTrajectories
    current_trajectories: GridTrajectories  # 1 per environment
    recent_cells: ArrayLike  # [num_envs, failure_history_length]
    failure_counts: ArrayLike  # per cell


class TrajectoryReplay(Measure):
    """A shaping reward reconstructed from the abstract of Chiang et al. (2019).

        reward = progress * (columns beyond the episode's previous maximum)
                 - straying * min(distance in cells to the best trajectories, max_deviation)
                 - caution * (failures in this cell) / (maximum failures in any cell)

    The second term applies only before the last column of the best trajectories. The position is
    the first 2 features of `goal=`, or else of the observation; the first measures progress.

    Attributes:
        progress: Reward per new column.
        straying: Penalty per cell of distance from the best trajectories.
        caution: Penalty in the cell with the most failures.
        trajectory_count: Number of best trajectories stored.
        cell: Side length of a cell. None uses the median nonzero step of the probe rollout.
        columns: Number of grid columns, of which 1/8 lie before the initial position.
        max_deviation: Distance in cells beyond which the deviation penalty is constant.
        failure_history_length: Final steps of a failed episode whose cells count as failures.
        failure_row_count: Number of rows of the failure table. Row indices wrap around.
    """

    progress: NonNegativeFloat = 0.1
    straying: NonNegativeFloat = 0.01
    caution: NonNegativeFloat = 0.1
    trajectory_count: PositiveInt = 10
    cell: PositiveFloat | None = None
    columns: PositiveInt = 1024
    max_deviation: PositiveInt = 5
    failure_history_length: PositiveInt = 5
    failure_row_count: PositiveInt = 64

    def init(self, context: InitContext) -> TrajectoryReplayState:
        if not context.spec.coordinate_fields:
            raise OutriderError(
                "trajectory-replay needs a position, but the observation has no coordinates. Pass "
                "goal=, a function from (observation, info) to (x, y), where x measures progress."
            )
        name = context.spec.coordinate_fields[0].name
        probe_rollout = merge_leading_axes(context.probe_rollout)
        position = _get_position(probe_rollout.percept.observation, name)
        next_position = _get_position(probe_rollout.outcome.observation, name)
        step_sizes = np.abs(np.asarray(next_position - position)).T
        median_steps = [np.median(sizes[sizes > 0]) if sizes.any() else 1 for sizes in step_sizes]
        cell_size = np.array([self.cell or step for step in median_steps], np.float32)
        origin = np.asarray(position[0]) - cell_size * np.array([self.columns // 8, 0], np.float32)
        recent_cells = np.zeros((context.num_envs, self.failure_history_length), np.int32)
        failure_counts = np.zeros(self.columns * self.failure_row_count, np.float32)
        best = self._create_empty_trajectories(self.trajectory_count)
        current = self._create_empty_trajectories(context.num_envs)
        return TrajectoryReplayState(
            {name: GridTransform(origin, cell_size)}, best, current, recent_cells, failure_counts
        )

    def score(
        self, state: TrajectoryReplayState, rollout: Rollout
    ) -> tuple[TrajectoryReplayState, Array]:
        ((name, transform),) = state.grid_transform.items()
        result = rollout.outcome

        def compute_cells(observation: Observation) -> Array:
            position = _get_position(merge_leading_axes(observation), name)
            grid_position = (position - transform.origin) / transform.cell_size
            return jnp.round(grid_position).astype(jnp.int32).reshape(*result.done.shape, 2)

        is_success = jnp.where(result.success < 0, result.reward > 0, result.success > 0)
        cells = compute_cells(rollout.percept.observation)
        next_cells = compute_cells(result.observation)
        has_failed = result.done & ~is_success
        transitions = rollout.percept.first, cells[..., 0], next_cells, result.done, has_failed
        return jax.lax.scan(lambda state, step: self._score_step(state, *step), state, transitions)

    def _score_step(
        self,
        state: TrajectoryReplayState,
        is_first: Array,
        previous_column: Array,
        next_position: Array,
        done: Array,
        has_failed: Array,
    ) -> tuple[TrajectoryReplayState, Array]:
        column, row = next_position[:, 0].clip(0, self.columns - 1), next_position[:, 1]
        cell = column * self.failure_row_count + row % self.failure_row_count
        best = state.best_trajectories
        previous_max_column = jnp.where(
            is_first, previous_column, state.current_trajectories.max_column
        )
        is_current_column = np.arange(self.columns) == column[:, None]
        is_new_column = (column > previous_max_column)[:, None] & is_current_column
        rows = jnp.where(is_first[:, None], _UNVISITED_ROW, state.current_trajectories.entry_rows)
        current = GridTrajectories(
            jnp.where(is_new_column, row[:, None], rows), jnp.maximum(previous_max_column, column)
        )

        column_offsets = np.arange(-self.max_deviation, self.max_deviation + 1)
        nearby_columns = (column[:, None] + column_offsets).clip(0, self.columns - 1)
        row_distances = best.entry_rows[:, nearby_columns] - row[:, None]
        squared_distances = row_distances**2 + (nearby_columns - column[:, None]) ** 2
        distance = jnp.sqrt(squared_distances.min((0, 2))).clip(max=self.max_deviation)
        deviation = distance * (column < best.max_column.max())
        failure_rate = state.failure_counts[cell] / jnp.maximum(state.failure_counts.max(), 1)
        progress_reward = self.progress * (current.max_column - previous_max_column)

        recent_cells = jnp.where(is_first[:, None], cell[:, None], state.recent_cells)
        recent_cells = jnp.concatenate([recent_cells[:, 1:], cell[:, None]], 1)
        failure_counts = state.failure_counts.at[recent_cells].add(has_failed[:, None])
        final_columns = jnp.where(done, current.max_column, -1)
        best_env, worst_index = final_columns.argmax(), best.max_column.argmin()
        is_better = final_columns[best_env] > best.max_column[worst_index]
        best = jax.tree.map(
            lambda old, new: old.at[worst_index].set(
                jnp.where(is_better, new[best_env], old[worst_index])
            ),
            best,
            current,
        )
        state = TrajectoryReplayState(
            state.grid_transform, best, current, recent_cells, failure_counts
        )
        return state, progress_reward - self.straying * deviation - self.caution * failure_rate

    def _create_empty_trajectories(self, trajectory_count: int) -> GridTrajectories:
        rows = np.full((trajectory_count, self.columns), _UNVISITED_ROW, np.float32)
        return GridTrajectories(rows, np.zeros(trajectory_count, np.int32))


def _get_position(observation: Observation, name: str) -> ArrayLike:
    """Return positions [batch, 2]. For 1-dimensional positions the second coordinate is 0."""
    coordinates = observation[name].reshape(len(observation[name]), -1)[:, :2].astype(np.float32)
    return coordinates @ np.eye(2, dtype=np.float32)[: coordinates.shape[1]]
