"""The state of a search as arrays, and the reconstruction of its archive from them."""

import itertools
from typing import NamedTuple

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.envs.vector.base import RestorableVectorEnv, RestorePoint
from outrider.go_explore import action_tree
from outrider.go_explore.archive import CellArchive, Trajectory


class CellArrays(NamedTuple):
    """The arrays of a `CellArchive` with these names, which are indexed by cell."""

    region_indices: np.ndarray
    scores: np.ndarray
    lengths: np.ndarray
    visit_counts: np.ndarray
    selection_counts: np.ndarray
    is_action_untried: np.ndarray
    progress_counts: np.ndarray


class SearchCounters(NamedTuple):
    """The attributes of an `ArchiveSearch` with these names."""

    step_count: int
    round_count: int
    refinement_level: int
    last_new_cell_step: int
    last_improvement_step: int


class SearchCheckpoint(NamedTuple):
    """An `ArchiveSearch` as arrays: 3 trajectories per cell, then the best trajectory, if any."""

    action_tree: action_tree.ActionTree
    end_node_indices: np.ndarray
    trajectories: np.ndarray  # [trajectories, 4]: score, length, is_success, lives
    action_masks: np.ndarray
    cell_keys: np.ndarray
    cell_arrays: CellArrays
    region_keys: np.ndarray
    region_step_counts: np.ndarray
    frame_cluster_counts: np.ndarray
    counters: SearchCounters

    @classmethod
    def from_archive(
        cls,
        archive: CellArchive,
        best_trajectory: Trajectory | None,
        frame_cluster_counts: np.ndarray,
        counters: SearchCounters,
    ) -> SearchCheckpoint:
        cell_trajectories = [*itertools.chain.from_iterable(archive.trajectories)]
        trajectories = cell_trajectories + ([best_trajectory] if best_trajectory else [])
        rows = [(x.score, x.length, x.is_success, x.lives) for x in trajectories]
        masks = [x.action_mask for x in cell_trajectories if x.action_mask is not None]
        return cls(
            *action_tree.serialize_paths(trajectory.action_path for trajectory in trajectories),
            np.array(rows, np.float64),
            np.array(masks, np.uint8),
            np.array(list(archive.cell_index_by_key), np.uint64),
            CellArrays(*(getattr(archive, name)[: len(archive)] for name in CellArrays._fields)),
            np.array(list(archive.region_index_by_key), np.uint64),
            archive.region_step_counts[: len(archive.region_index_by_key)],
            frame_cluster_counts,
            counters,
        )

    def fill_archive(self, archive: CellArchive) -> Trajectory | None:
        """Replace the contents of `archive`, without snapshots. Returns the best trajectory."""
        cell_count = len(self.cell_keys)
        paths = action_tree.deserialize_paths(self.action_tree, self.end_node_indices)
        rows = zip(paths, self.trajectories.tolist(), strict=True)
        trajectories = [
            Trajectory(path, score, int(length), bool(is_success), lives=int(lives))
            for path, (score, length, is_success, lives) in rows
        ]
        for trajectory, mask in zip(trajectories, self.action_masks, strict=False):
            trajectory.action_mask = mask
        archive.trajectories = [trajectories[row : row + 3] for row in range(0, 3 * cell_count, 3)]
        archive.cell_index_by_key = _index_keys(self.cell_keys)
        archive.region_index_by_key = _index_keys(self.region_keys)
        for name, values in self.cell_arrays._asdict().items():
            getattr(archive, name)[:cell_count] = values
        archive.region_step_counts[: len(self.region_step_counts)] = self.region_step_counts
        return trajectories[-1] if len(trajectories) > 3 * cell_count else None


def rebuild_snapshots(
    archive: CellArchive, envs: RestorableVectorEnv, spec: EnvironmentSpec, seed: int
) -> int:
    """Recreate each snapshot by replay from its nearest ancestor. Returns the steps used."""
    first_env, step_count = np.zeros(1, np.int64), 0
    snapshots_by_path = {id(None): None}
    trajectories = itertools.chain.from_iterable(archive.trajectories)
    for trajectory in sorted(trajectories, key=lambda trajectory: trajectory.length):
        ancestor = path = trajectory.action_path
        while ancestor and id(ancestor) not in snapshots_by_path:
            ancestor = ancestor[0]
        actions = action_tree.unpack_actions(spec, path, ancestor)
        envs.load(first_env, [RestorePoint(seed, snapshots_by_path[id(ancestor)], actions)])
        trajectory.snapshot = snapshots_by_path[id(path)] = envs.save(first_env)[0]
        step_count += len(actions.discrete)
    return step_count


def _index_keys(keys: np.ndarray) -> dict[int, int]:
    return {key: index for index, key in enumerate(keys.tolist())}
