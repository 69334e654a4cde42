"""Cells for images: the frame cluster, and the rarest (block, gray level) pair in it.

Hashing a whole frame multiplies the player's positions by those of every other moving object.
Keying on 1 block only adds them, as in width-based planning (Lipovetzky et al., 2015).
"""

from typing import NamedTuple

import numpy as np

from outrider.core.spaces import ArraySpec
from outrider.core.types import Observation, Rollout
from outrider.networks.grid_inputs import average_pool, to_channels_last

_GRAY_LEVELS = 16  # part of the stored format: it fixes the shape of `level_counts`
_SLOTS_PER_BLOCK = 2 * _GRAY_LEVELS  # a block may be darker or brighter than its median
_MAX_CLUSTERS = 512
_MIN_NOISE_TEST_STEPS = 20


class ImageDownsampler(NamedTuple):
    """Maps images to one gray level per block, relative to the block's median brightness."""

    fields: tuple[ArraySpec, ...]
    blocks_per_side: int  # approximate
    median_brightness: np.ndarray
    level_width: np.ndarray  # brightness range of 1 gray level, per block

    @classmethod
    def from_rollout(
        cls, fields: tuple[ArraySpec, ...], blocks_per_side: int, probe_rollout: Rollout
    ) -> ImageDownsampler:
        """Fit to `probe_rollout`. A noisy block gets levels 8 standard deviations wide."""
        brightness, next_brightness = (
            _compute_block_brightness(
                fields,
                blocks_per_side,
                {name: values[:, 0] for name, values in endpoint.observation.items()},
            )
            for endpoint in (probe_rollout.percept, probe_rollout.outcome)
        )
        is_noise = _detect_noise_blocks(
            brightness, next_brightness, probe_rollout.action.discrete[:, 0]
        )
        noise_width = 8 * next_brightness.std(0) * is_noise
        # An egocentric view that rotates with the agent looks like noise in most blocks, but is the
        # only signal, so its levels are not widened.
        level_width = np.maximum(noise_width * (np.median(noise_width) < 0.5), 1 / _GRAY_LEVELS)
        return cls(fields, blocks_per_side, np.median(next_brightness, 0), level_width)

    def __call__(self, observation: Observation) -> np.ndarray:
        """Return gray levels [batch, blocks], each in [0, `_SLOTS_PER_BLOCK`)."""
        offset = (
            _compute_block_brightness(self.fields, self.blocks_per_side, observation)
            - self.median_brightness
        )
        return np.rint(offset / self.level_width).astype(np.int64) % _SLOTS_PER_BLOCK


class FrameClusters:
    """Clusters frames online, and counts each block's gray levels per cluster."""

    def __init__(self, level_counts: np.ndarray) -> None:
        self.level_counts = level_counts  # [blocks * _SLOTS_PER_BLOCK, clusters]

    @classmethod
    def create_empty(cls, block_count: int) -> FrameClusters:
        return cls(np.zeros((block_count * _SLOTS_PER_BLOCK, 0), np.uint32))

    def assign_clusters(self, gray_levels: np.ndarray, new_cluster_fraction: float) -> np.ndarray:
        """Count the frames, and return [2, batch]: cluster and rarest (block, level) entry."""
        assignments = []
        for entries in gray_levels + _SLOTS_PER_BLOCK * np.arange(gray_levels.shape[1]):
            unseen_counts = (self.level_counts[entries] == 0).sum(0)
            is_new = unseen_counts.min(initial=len(entries)) > new_cluster_fraction * len(entries)
            if is_new and self._has_capacity:
                cluster = len(unseen_counts)
                self.level_counts = np.pad(self.level_counts, [(0, 0), (0, 1)])
            else:
                cluster = int(unseen_counts.argmin())
            self.level_counts[entries, cluster] += 1
            assignments.append((cluster, entries[self.level_counts[entries, cluster].argmin()]))
        return np.array(assignments, np.uint64).T

    @property
    def _has_capacity(self) -> bool:
        return bool(self.level_counts.shape[1] < _MAX_CLUSTERS)


def _compute_block_brightness(
    fields: tuple[ArraySpec, ...], blocks_per_side: int, observation: Observation
) -> np.ndarray:
    """Return mean brightness [batch, blocks], as a fraction of the field's value range."""
    rows = []
    for field in fields:
        images = observation[field.name]
        images = to_channels_last(images[:, -1:] if field.raw_shape else images)
        pooled = average_pool(
            images, *(max(round(side / blocks_per_side), 1) for side in images.shape[1:3])
        )
        # Unequal channel weights distinguish pure colors, and favor the newest stacked frame.
        weights = np.arange(1, images.shape[-1] + 1, dtype=np.float32)
        weights /= weights.sum() * (max(field.high) - min(field.low))
        rows.append((pooled * weights).sum(-1).reshape(len(images), -1))
    return np.hstack(rows)


def _detect_noise_blocks(
    brightness: np.ndarray, next_brightness: np.ndarray, discrete_actions: np.ndarray
) -> np.ndarray:
    """Return a mask of the blocks that change in 1 step as much as between unrelated frames.

    The test runs on all steps, and on the steps of each discrete action.
    """
    abs_change = np.abs(next_brightness - brightness)
    shuffled_change = np.abs(
        next_brightness - np.random.default_rng(0).permutation(next_brightness)
    ).mean(0)
    action_groups = [
        column == action for column in discrete_actions.T for action in np.unique(column)
    ]
    is_noise = np.zeros(next_brightness.shape[1], bool)
    for step_mask in [np.ones(len(next_brightness), bool), *action_groups]:
        if step_mask.sum() >= _MIN_NOISE_TEST_STEPS:
            change = abs_change[step_mask]
            is_resampled = ((change > 0).mean(0) > 0.4) & (change.mean(0) > 0.7 * shuffled_change)
            # Autonomous motion repeats earlier values, and noise does not.
            distinct_rows = {row.tobytes() for row in next_brightness[step_mask][:, is_resampled]}
            if len(distinct_rows) > 0.9 * step_mask.sum():
                is_noise |= is_resampled
    return is_noise
