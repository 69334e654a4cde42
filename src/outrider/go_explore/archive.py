"""The cell archive of a search, with the best trajectories into each cell."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from outrider.go_explore.action_tree import ActionPath

SHORTEST, HIGHEST_RETURN, MOST_RECENT = 0, 1, 2


@dataclass(slots=True, eq=False)
class Trajectory:
    """A prefix of an episode, and the data needed to continue from its final state."""

    action_path: ActionPath = None
    score: float = 0.0
    length: int = 0
    is_success: bool = False
    snapshot: Any = None
    action_mask: np.ndarray | None = None  # at the final state
    lives: int = 0
    terminal_reward: float = 0.0  # of the last step, if that step terminated the episode


class CellArchive:
    """Stores 3 trajectories per cell, which are often the same object.

    `SHORTEST` leaves the most time to reach a large reward, whereas `HIGHEST_RETURN` may have spent
    steps on small ones. `MOST_RECENT` has the same return as `HIGHEST_RETURN`, and is the last
    exploration rollout that ended in the cell without losing a life. State that the cell key omits,
    such as the phase of a timed gate, therefore varies between selections. `MOST_RECENT` may exceed
    the length of `HIGHEST_RETURN` by `length_slack_steps`, plus 1 step per selection; without this
    bound it would grow to the episode time limit.
    """

    def __init__(
        self, capacity: int, action_count: int, length_slack_steps: float = np.inf
    ) -> None:
        self.capacity, self.length_slack_steps = capacity, length_slack_steps
        self.cell_index_by_key: dict[int, int] = {}
        self.region_index_by_key: dict[int, int] = {}
        self.trajectories: list[list[Trajectory]] = []
        # Arrays indexed by cell. Rows from `len(self)` on are unused. Where the second axis has
        # size 2, it is indexed by SHORTEST and HIGHEST_RETURN.
        self.region_indices = np.zeros(capacity, np.int64)
        self.scores = np.zeros(capacity)  # of the highest-return trajectory
        self.lengths = np.zeros((capacity, 2))
        self.visit_counts = np.zeros((capacity, 2))  # total, and since the score last increased
        # Total, and since the highest-return trajectory was found.
        self.selection_counts = np.zeros((capacity, 2))
        self.is_action_untried = np.zeros((capacity, action_count), bool)
        # How often each action led to a cell with a longer shortest trajectory.
        self.progress_counts = np.zeros((capacity, action_count))
        # Indexed by region: steps of the exploration rollouts that started there. A new cell halves
        # both columns; a higher score also halves the HIGHEST_RETURN column.
        self.region_step_counts = np.zeros((capacity, 2))

    def __len__(self) -> int:
        return len(self.trajectories)

    @property
    def cell_arrays(self) -> tuple[np.ndarray, ...]:
        counts = (
            self.visit_counts,
            self.selection_counts,
            self.is_action_untried,
            self.progress_counts,
        )
        return self.region_indices, self.scores, self.lengths, *counts

    def record_visit(
        self, cell_key: int, region_key: int, trajectory: Trajectory, is_rollout_end: bool = False
    ) -> tuple[int, bool]:
        """Count a visit, and store `trajectory` in each slot of the cell that it improves.

        Returns the cell index, and whether the cell is new or its `SHORTEST` or `HIGHEST_RETURN`
        trajectory was replaced.
        """
        cell_index = self.cell_index_by_key.get(cell_key)
        if cell_index is None:
            return self._add_cell(cell_key, region_key, trajectory), True
        self.visit_counts[cell_index] += 1
        shortest, highest_return, _ = trajectories = self.trajectories[cell_index]
        if (trajectory.length, -trajectory.score) < (shortest.length, -shortest.score):
            trajectories[SHORTEST] = trajectory
            self.lengths[cell_index, SHORTEST] = trajectory.length
        if (-trajectory.score, trajectory.length) < (-highest_return.score, highest_return.length):
            trajectories[HIGHEST_RETURN] = trajectory
            self.lengths[cell_index, HIGHEST_RETURN] = trajectory.length
            self.selection_counts[cell_index, HIGHEST_RETURN] = 0
        is_improvement = trajectory in trajectories
        if trajectory.score > highest_return.score:
            trajectories[MOST_RECENT] = trajectory
            self.scores[cell_index] = trajectory.score
            self.visit_counts[cell_index, HIGHEST_RETURN] = 1
            self.region_step_counts[self.region_indices[cell_index], HIGHEST_RETURN] /= 2
        elif is_rollout_end and trajectory.score == highest_return.score:
            trajectories[MOST_RECENT] = trajectory
        max_length = trajectories[HIGHEST_RETURN].length + self.length_slack_steps
        max_length += self.selection_counts[cell_index, SHORTEST]
        if trajectories[MOST_RECENT].length > max_length:
            trajectories[MOST_RECENT] = trajectories[HIGHEST_RETURN]
        return cell_index, is_improvement

    def record_actions(
        self, cell_indices: np.ndarray, actions: np.ndarray, next_cell_indices: np.ndarray
    ) -> None:
        """Mark `actions` as tried in `cell_indices`, and update `progress_counts`."""
        self.is_action_untried[cell_indices, actions] = False
        is_progress = (
            self.lengths[next_cell_indices, SHORTEST] > self.lengths[cell_indices, SHORTEST]
        )
        np.add.at(self.progress_counts, (cell_indices, actions), is_progress)

    def evict_cells(self, cell_weights: np.ndarray, fraction: float, min_count: int = 1) -> None:
        """Remove the `fraction` of cells with the lowest `cell_weights`, and renumber the rest.

        At least `min_count` cells are removed.
        """
        eviction_count = max(min_count, int(fraction * len(self)))
        kept_indices = np.sort(np.argsort(cell_weights, kind="stable")[eviction_count:])
        self.cell_index_by_key = _reindex(self.cell_index_by_key, kept_indices)
        self.trajectories = [self.trajectories[old_index] for old_index in kept_indices]
        for cell_array in self.cell_arrays:
            cell_array[: len(kept_indices)] = cell_array[kept_indices]
        kept_regions, self.region_indices[: len(kept_indices)] = np.unique(
            self.region_indices[: len(kept_indices)], return_inverse=True
        )
        self.region_index_by_key = _reindex(self.region_index_by_key, kept_regions)
        self.region_step_counts[: len(kept_regions)] = self.region_step_counts[kept_regions]
        self.region_step_counts[len(kept_regions) :] = 0

    def _add_cell(self, cell_key: int, region_key: int, trajectory: Trajectory) -> int:
        cell_index = self.cell_index_by_key[cell_key] = len(self.trajectories)
        self.trajectories.append([trajectory] * 3)
        self.region_indices[cell_index] = self.region_index_by_key.setdefault(
            region_key, len(self.region_index_by_key)
        )
        self.scores[cell_index], self.lengths[cell_index] = trajectory.score, trajectory.length
        self.visit_counts[cell_index] = 1
        self.selection_counts[cell_index] = 0
        self.is_action_untried[cell_index] = True
        self.progress_counts[cell_index] = 0
        self.region_step_counts[self.region_indices[cell_index]] /= 2
        return cell_index


def _reindex(index_by_key: dict[int, int], kept_indices: np.ndarray) -> dict[int, int]:
    keys = list(index_by_key)
    return {keys[old_index]: new_index for new_index, old_index in enumerate(kept_indices)}
