"""Cell representations: the mapping from observations to archive keys."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider.core.feature_scales import compute_constant_feature_scale, detect_integer_features
from outrider.core.hashing import hash_rows
from outrider.core.interfaces import Component
from outrider.core.spaces import ArraySpec, EnvironmentSpec
from outrider.core.types import CELL_KEY, Observation, Rollout, get_batch_size
from outrider.core.validation import Discount, Fraction, NonNegativeInt, PositiveFloat, PositiveInt
from outrider.go_explore.image_cells import FrameClusters, ImageDownsampler


class CellKeys(NamedTuple):
    cell_keys: np.ndarray  # [batch] uint64
    region_keys: np.ndarray  # [batch] uint64, shared by neighboring cells


class Bins(NamedTuple):
    """Quantizes selected columns of [batch, features], and hashes each row to a uint64."""

    column_indices: np.ndarray
    origin: np.ndarray
    bin_width: np.ndarray

    def __call__(self, rows: np.ndarray, level: int = 0) -> np.ndarray:
        offset = rows[:, self.column_indices] - self.origin
        return _hash_to_key(np.floor(offset / self.bin_width * 2.0**level + 0.5))


@dataclass(frozen=True)
class CellEncoder:
    """Maps a batch of observations to cell and region keys at a refinement `level`.

    Each level halves the bin width. An image is keyed by its frame cluster and rarest block at
    level 0, by all coarse blocks at level 1, and by all fine blocks from level 2 on.
    """

    fields: tuple[ArraySpec, ...]  # the non-image fields
    fingerprint_matrix: np.ndarray  # [features, 4]: projects the integer features
    cell_bins: Bins
    region_bins: Bins
    time_bins: Bins  # used from level 1 on: the correct action may depend only on time
    downsamplers: tuple[ImageDownsampler, ...]  # (coarse, fine), or empty without images
    new_cluster_fraction: float

    def create_frame_clusters(self) -> FrameClusters:
        return FrameClusters.create_empty(
            len(self.downsamplers[0].median_brightness) if self.downsamplers else 0
        )

    def __call__(
        self, observation: Observation, frame_clusters: FrameClusters, level: int = 0
    ) -> CellKeys:
        # Only the bins can become coarser than at level 0.
        level = level if self.cell_bins.column_indices.size else max(level, 0)
        rows = _flatten_fields(self.fields, observation)
        key_parts = [*(np.rint(rows) @ self.fingerprint_matrix).astype(np.int64).view(np.uint64).T]
        key_parts.append(self.cell_bins(rows, level))
        key_parts += [self.time_bins(rows)] if level > 0 else []
        region_keys = self.region_bins(rows)
        if self.downsamplers:
            gray_levels = self.downsamplers[0](observation)
            cluster, rarest_entry = frame_clusters.assign_clusters(
                gray_levels, self.new_cluster_fraction
            )
            frame_levels = self.downsamplers[1](observation) if level > 1 else gray_levels
            key_parts += [_hash_to_key(frame_levels)] if level > 0 else [cluster, rarest_entry]
            region_keys += cluster
        return CellKeys(
            _hash_to_key(np.column_stack(key_parts)) + np.uint64(level % 2**32), region_keys
        )

    @property
    def can_refine(self) -> bool:
        return bool(
            self.cell_bins.column_indices.size
            or self.time_bins.column_indices.size
            or self.downsamplers
        )


class CellConfig(Component):
    """Settings of the automatic cell representation.

    Integer features are used exactly, and continuous features are binned. Noise and time features
    are excluded. For images see `image_cells`. A user-supplied `cell=` function replaces the
    observation.

    Attributes:
        steps: Bin width, in multiples of a feature's typical change per step.
        dimensions: Maximum number of binned features. The slowest-changing ones are used.
        blocks: Number of blocks along each side of an image.
        fine_block_factor: Multiplier of `blocks` at the finest refinement level.
        new_cluster_fraction: A frame starts a new cluster if, in every cluster, more than this
            fraction of its blocks have an unseen gray level.
        region_steps: Width of a region, in multiples of a feature's mean change per step.
        rare_change_rate: An integer feature that changes in a smaller fraction of the steps, such
            as a room number, has 1 region per value.
        max_region_features: With more features than this, all cells share 1 region.
    """

    steps: PositiveFloat = 3.0
    dimensions: PositiveInt = 4
    blocks: PositiveInt = 14
    fine_block_factor: PositiveInt = 6
    new_cluster_fraction: Discount = 0.04
    region_steps: PositiveFloat = 128.0
    rare_change_rate: Fraction = 1 / 32
    max_region_features: NonNegativeInt = 16

    def fit_encoder(
        self,
        spec: EnvironmentSpec,
        probe_rollout: Rollout,
        action_independent_indices: dict[str, list[int]],
    ) -> CellEncoder:
        """Fit an encoder to a random-policy rollout.

        `action_independent_indices` lists, by field name, the features that no action changes.
        """
        user_cell_field = spec.get_extra_field(CELL_KEY)
        source_fields = (user_cell_field,) if user_cell_field else spec.observations
        fields = tuple(field for field in source_fields if field.kind != "image")
        image_fields = tuple(field for field in source_fields if field.kind == "image")
        block_counts = (self.blocks, self.fine_block_factor * self.blocks) if image_fields else ()
        features, next_features = (
            _flatten_fields(
                fields, {name: values[:, 0] for name, values in endpoint.observation.items()}
            ).astype(float)
            for endpoint in (probe_rollout.percept, probe_rollout.outcome)
        )
        feature_classes = (
            _classify_features(field, probe_rollout, action_independent_indices) for field in fields
        )
        is_informative, is_integer = np.hstack([np.zeros((2, 0), bool), *feature_classes])
        if not (is_informative.any() or image_fields):
            is_informative[:] = True
        abs_change = np.abs(next_features - features)
        step_size = abs_change.sum(0) / np.maximum((abs_change > 0).sum(0), 1)
        constant_scale = compute_constant_feature_scale(next_features, is_integer, 0.01)
        step_size = np.where(step_size > 0, step_size, constant_scale)
        # A feature with few distinct values lies on a lattice: use 1 bin per lattice point.
        distinct_count = 1 + (np.diff(np.sort(next_features, 0), axis=0) > 1e-3 * step_size).sum(0)
        bin_width = np.where(
            distinct_count < len(next_features) / 8, step_size, self.steps * step_size
        )
        binned_indices = np.flatnonzero(is_informative & ~is_integer)
        binned_std = np.maximum(next_features.std(0)[binned_indices], 1e-30)
        change_rate = abs_change.mean(0)[binned_indices] / binned_std
        order = np.argsort(np.where(change_rate > 0, change_rate, np.inf), kind="stable")
        binned_indices = binned_indices[order[: self.dimensions]]
        region_indices = np.concatenate(
            [np.flatnonzero(is_informative & is_integer), binned_indices]
        )
        if len(region_indices) > self.max_region_features:
            region_indices = region_indices[:0]
        changes_rarely = is_integer & ((abs_change > 0).mean(0) < self.rare_change_rate)
        region_width = np.where(
            changes_rarely,
            1,
            self.region_steps * np.maximum(abs_change.mean(0), self.rare_change_rate * step_size),
        )
        offsets = np.cumsum([0, *(field.size for field in fields)])
        time_indices = np.array(
            [
                offsets[i] + time_index
                for i, field in enumerate(fields)
                for time_index in field.time_indices
            ],
            int,
        )
        rng = np.random.default_rng(0)
        # Sums of integers times 8-bit multipliers are exact in float32 unless the integers are
        # large.
        fits_float32 = np.abs(next_features).sum(1).max() < 2**13
        multipliers = rng.integers(256, size=(len(is_informative), 4))
        fingerprint = (is_informative & is_integer)[:, None] * multipliers
        return CellEncoder(
            fields,
            fingerprint.astype(np.float32 if fits_float32 else np.float64),
            Bins(binned_indices, next_features[0, binned_indices], bin_width[binned_indices]),
            Bins(region_indices, next_features[0, region_indices], region_width[region_indices]),
            Bins(time_indices, next_features[0, time_indices], step_size[time_indices]),
            tuple(
                ImageDownsampler.from_rollout(image_fields, blocks_per_side, probe_rollout)
                for blocks_per_side in block_counts
            ),
            self.new_cluster_fraction,
        )


def _classify_features(
    field: ArraySpec, probe_rollout: Rollout, action_independent_indices: dict[str, list[int]]
) -> tuple[np.ndarray, ...]:
    """Return the masks (is_informative, is_integer) over the features of `field`."""
    values = _flatten_fields(
        (field,), {field.name: probe_rollout.outcome.observation[field.name][:, 0]}
    )
    is_informative = np.ones(values.shape[1], bool)
    if field.kind == "continuous" and field.name != CELL_KEY:
        excluded_indices = [
            *field.nuisance_indices,
            *action_independent_indices.get(field.name, []),
        ]
        is_informative[excluded_indices] = False
        return is_informative, detect_integer_features(values)
    return is_informative, is_informative.copy()


def _flatten_fields(fields: tuple[ArraySpec, ...], observation: Observation) -> np.ndarray:
    batch_size = get_batch_size(observation)
    rows = [observation[field.name].reshape(batch_size, -1) for field in fields]
    rows = [row if row.itemsize > 2 else row.astype(np.float32) for row in rows]
    return rows[0] if len(rows) == 1 else np.hstack([np.zeros((batch_size, 0), np.float32), *rows])


def _hash_to_key(rows: np.ndarray) -> np.ndarray:
    return np.asarray(hash_rows([rows], bit_width=64, seed=rows.shape[1]))
