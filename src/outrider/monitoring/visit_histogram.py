"""A 2-D histogram of visited states, whose bins grow to cover all points."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from outrider.core.types import SelectedGoals, StepResult, get_batch_size
from outrider.monitoring.state_projection import StateProjection
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.visit_map import VisitMap

_BINS_PER_AXIS = 128
_MAX_GOAL_COUNT = 256  # only the most recent goals are kept
_MIN_BIN_SIZE = 2.0**-30
_UNVISITED_STEP = np.iinfo(np.int64).max


class VisitHistogramState(NamedTuple):
    counts: np.ndarray  # [2, bin_count]: all visits, and rewarded visits
    first_visit_steps: np.ndarray  # [bin_count]
    origin: np.ndarray  # [2]: the lower corner of the grid, in bins
    bin_size: np.ndarray  # [2]: powers of 2, so that bins merge exactly
    goals: np.ndarray  # [goal_count, 2]


class VisitHistogram:
    def __init__(
        self, projection: StateProjection, get_rewarded_mask: Callable[[StepResult], np.ndarray]
    ) -> None:
        self._projection, self._get_rewarded_mask = projection, get_rewarded_mask
        self.state = _make_empty_state(np.zeros(2), np.full(2, _MIN_BIN_SIZE), np.zeros((0, 2)))
        self._pending_steps: list[tuple[np.ndarray, ...]] = []

    def add_steps(
        self, step_result: StepResult, selected_goals: SelectedGoals | None = None
    ) -> None:
        """Buffer steps with any leading axes. The next `flush` adds them to the histogram."""
        points = self._projection(step_result)
        goals = points[:0]
        if selected_goals and self._projection.can_project(selected_goals.goals):
            goals = self._projection.project_observations(
                selected_goals.goals, get_batch_size(selected_goals.goals)
            )
        elif selected_goals:
            goals = points[np.asarray(selected_goals.is_reached).ravel()]
        step_fields = (
            step_result.reward,
            step_result.terminated,
            step_result.truncated,
            step_result.success,
        )
        self._pending_steps.append((points, goals, *map(np.ravel, step_fields)))

    def flush(self, step_count: int) -> None:
        """Add the buffered steps, recording `step_count` as the first visit of each new bin."""
        if not self._pending_steps:
            return
        points, goals, *step_fields = map(np.concatenate, zip(*self._pending_steps, strict=True))
        self._pending_steps = []
        goals = np.concatenate([self.state.goals, goals[np.isfinite(goals).all(1)]])
        self.state = self.state._replace(goals=goals[-_MAX_GOAL_COUNT:])
        is_rewarded = self._get_rewarded_mask(StepResult({}, *step_fields))
        points = np.ascontiguousarray(points.T, float)
        if not (is_finite := np.isfinite(points).all(0)).all():
            points, is_rewarded = points[:, is_finite], is_rewarded[is_finite]
        if not points.size:
            return
        self._expand_bounds(points.min(1), points.max(1))
        bin_indices = _compute_bin_indices(self.state, points)
        np.add.at(self.state.counts[0], bin_indices, 1)
        np.add.at(self.state.counts[1], bin_indices[is_rewarded], 1)
        first_visit_steps = self.state.first_visit_steps[bin_indices]
        self.state.first_visit_steps[bin_indices] = np.minimum(first_visit_steps, step_count)

    def load_state(self, reader: CheckpointReader) -> None:
        self.state = reader.read_like(self.state)

    def get_visit_map(self) -> VisitMap:
        bin_indices, points = _get_visited_bins(self.state)
        counts, first_visit_steps, _, bin_size, goals = self.state
        projection = self._projection
        visit_counts, reward_counts = counts[:, bin_indices]
        return VisitMap(
            points.T,
            visit_counts,
            reward_counts,
            first_visit_steps[bin_indices],
            bin_size,
            goals,
            projection.axis_labels,
            projection.is_y_inverted,
            projection.kind == "projection",
        )

    def _expand_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        old_state = self.state
        grid_low = old_state.origin * old_state.bin_size
        grid_high = (old_state.origin + _BINS_PER_AXIS) * old_state.bin_size
        if ((low >= grid_low) & (high < grid_high)).all():
            return
        bin_indices, points = _get_visited_bins(old_state)
        low = np.minimum(low, points.min(1, initial=np.inf))
        high = np.maximum(high, points.max(1, initial=-np.inf))
        bin_size = np.maximum(
            old_state.bin_size, 2.0 ** np.ceil(np.log2(_MIN_BIN_SIZE * (abs(low) + _MIN_BIN_SIZE)))
        )
        while (is_too_small := high // bin_size - low // bin_size >= _BINS_PER_AXIS).any():
            bin_size = bin_size * (1 + is_too_small)
        unused_bins = _BINS_PER_AXIS - 1 - (high // bin_size - low // bin_size)
        self.state = new_state = _make_empty_state(
            low // bin_size - unused_bins // 2, bin_size, old_state.goals
        )
        new_indices = _compute_bin_indices(new_state, points)
        np.add.at(new_state.counts.T, new_indices, old_state.counts.T[bin_indices])
        np.minimum.at(
            new_state.first_visit_steps, new_indices, old_state.first_visit_steps[bin_indices]
        )


def _make_empty_state(
    origin: np.ndarray, bin_size: np.ndarray, goals: np.ndarray
) -> VisitHistogramState:
    return VisitHistogramState(
        np.zeros((2, _BINS_PER_AXIS**2), np.int64),
        np.full(_BINS_PER_AXIS**2, _UNVISITED_STEP),
        origin,
        bin_size,
        goals,
    )


def _compute_bin_indices(state: VisitHistogramState, points: np.ndarray) -> np.ndarray:
    """Return the flat bin index of each of `points` [2, count]."""
    scaled_points = points / state.bin_size[:, None]
    bin_coordinates = np.floor(scaled_points)
    x, y = (bin_coordinates - state.origin[:, None]).astype(np.intp)
    return np.asarray(x * _BINS_PER_AXIS + y)


def _get_visited_bins(state: VisitHistogramState) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the visited bins, and their lower corners [2, count]."""
    bin_indices = np.flatnonzero(state.counts[0])
    bin_coordinates = np.divmod(bin_indices, _BINS_PER_AXIS) + state.origin[:, None]
    return bin_indices, bin_coordinates * state.bin_size[:, None]
