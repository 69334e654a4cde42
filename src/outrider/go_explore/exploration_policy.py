"""The random policy of a search's exploration rollouts."""

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import ACTION_MASK_KEY, Action, Observation
from outrider.envs.random_actions import sample_random_actions
from outrider.go_explore.archive import CellArchive, Trajectory


class ExplorationPolicy:
    """Repeats random actions for heavy-tailed durations. See `SearchConfig` for the settings."""

    def __init__(
        self,
        spec: EnvironmentSpec,
        archive: CellArchive,
        num_envs: int,
        rng: np.random.Generator,
        action_repeat_scale: float,
        progress_action_probability: float,
    ) -> None:
        self._spec, self._archive, self._rng = spec, archive, rng
        self._action_repeat_scale = action_repeat_scale
        self._progress_action_probability = progress_action_probability
        has_masks = spec.get_extra_field(ACTION_MASK_KEY)
        mask_size = sum(spec.discrete_sizes) if has_masks else spec.action_count
        self._masks = np.ones((num_envs, mask_size), np.uint8)
        self._action = spec.make_zero_action(num_envs)
        self._repeat_counts = np.zeros(num_envs)

    def start_rollout(self, env_index: int, trajectory: Trajectory) -> None:
        self._masks[env_index] = 1 if trajectory.action_mask is None else trajectory.action_mask

    def update_masks(self, observation: Observation) -> None:
        self._masks = observation.get(ACTION_MASK_KEY, self._masks)

    def sample_actions(
        self, cell_indices: np.ndarray, is_rollout_start: np.ndarray, should_follow_progress: bool
    ) -> Action:
        """Return one action per environment.

        If `should_follow_progress`, every second environment prefers actions that made progress.
        """
        masks, is_single_discrete = self._masks, bool(self._spec.action_count)
        if is_single_discrete:
            masks = self._prefer_untried_actions(masks, cell_indices, is_rollout_start)
        samples = self._rng.random(len(cell_indices))
        should_repeat = samples * (self._action_repeat_scale + self._repeat_counts) >= 1
        should_repeat &= ~is_rollout_start
        if is_single_discrete and should_follow_progress:
            masks[::2] = self._prefer_progress_actions(masks[::2], cell_indices[::2])
            should_repeat[::2] = False
        self._repeat_counts = self._repeat_counts * should_repeat + 1
        observation = {ACTION_MASK_KEY: masks} if masks.size else {}
        self._action = sample_random_actions(
            self._spec, observation, self._rng, self._action, should_repeat
        )
        return self._action

    def _prefer_untried_actions(
        self, masks: np.ndarray, cell_indices: np.ndarray, is_rollout_start: np.ndarray
    ) -> np.ndarray:
        """Restrict the first step of a rollout to its cell's untried actions, if there are any."""
        self._archive.is_action_untried[cell_indices] &= masks > 0
        is_untried = self._archive.is_action_untried[cell_indices]
        return np.where((is_rollout_start & is_untried.any(-1))[:, None], is_untried, masks)

    def _prefer_progress_actions(self, masks: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
        """Restrict a random subset of the masks to the actions with the highest progress count."""
        votes = (1 + self._archive.progress_counts[cell_indices]) * masks
        is_guided = self._rng.random((len(cell_indices), 1)) < self._progress_action_probability
        return np.where(is_guided, votes == votes.max(-1, keepdims=True), masks)
