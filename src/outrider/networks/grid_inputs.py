"""Encoders for categorical grids and images, and the detection of these field kinds."""

import itertools
import math
from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.spaces import MIN_IMAGE_SIDE, ArraySpec
from outrider.core.types import ArrayLike

_MAX_IMAGE_SIDE = 110  # larger images are average-pooled
_MAX_GRID_SIDE = 32
_MAX_SLOT_COUNT = 32  # the bits of a uint32
_SYMBOL_VALUE_BOUND = 64  # a grid with values from this bound upward holds intensities, not symbols
_TABLE_SIZES = {1: 64, 2: 256}  # codes per channel, by `ArraySpec.encoding_version`
_MODULUS = 251  # a prime below the table size, so that powers of 2 remain distinct symbols


def infer_field_kind(field: ArraySpec, sample: np.ndarray) -> ArraySpec:
    """Reclassify a continuous `field` as a categorical grid or an image, by shape and values."""
    has_grid_shape = len(field.shape) in (2, 3) or field.shape[3:] in ((1,), (3,))
    if field.kind != "continuous" or not has_grid_shape:
        return field
    grid = to_channels_last(sample)
    sides, is_integer = grid.shape[1:3], np.dtype(field.dtype).kind in "iub"
    if (
        is_integer
        and max(sides) <= _MAX_GRID_SIDE
        and sample.min() >= 0
        and 1 < sample.max() < _SYMBOL_VALUE_BOUND
    ):
        observed_count = int(_find_observed_symbols(grid, _SYMBOL_VALUE_BOUND).sum())
        upper_bounds = to_channels_last(field.flat_bounds[1].reshape(1, *field.shape))
        possible_count = math.inf if _has_wide_bounds(field) else upper_bounds.max((0, 1, 2)).sum()
        # A short probe rollout can miss symbols, so reserve additional slots.
        slot_count = int(min(possible_count, max(16, observed_count + 4)))
        if slot_count <= _MAX_SLOT_COUNT:
            return replace(field, kind="categorical_grid", symbol_slot_count=slot_count)
    is_bounded = math.isfinite(max(field.high) - min(field.low))
    is_image = max(field.high) == 255 or (len(field.shape) == 3 and is_bounded)
    return replace(field, kind="image") if is_image and min(sides) >= MIN_IMAGE_SIDE else field


class CategoricalGridEncoder(eqx.Module):
    """Encodes each grid cell as one-hot over the symbols observed so far. Symbol 0 is all zeros.

    Spaces rarely declare their symbols (MiniGrid's declares 0 to 255), so a symbol is assigned an
    input slot when it is first observed. A symbol without a slot sets its own combination of 3
    inputs. In encoding version 1 it sets none, and symbols share slots once all are assigned.

    If the bounds exceed [0, 255], the symbol is the value modulo 251, and the signed logarithm of
    the quotient is an additional input.
    """

    symbol_codes: ArrayLike  # [channels, table_size]: bit masks of each symbol's inputs
    should_share_slots: bool = eqx.field(static=True)
    has_quotients: bool = eqx.field(static=True)
    slot_count: int = eqx.field(static=True)
    cell_count: int = eqx.field(static=True)
    output_size: int = eqx.field(static=True)

    def __init__(self, field: ArraySpec, sample: np.ndarray) -> None:
        grid = to_channels_last(sample)
        is_observed = _find_observed_symbols(grid, _TABLE_SIZES[field.encoding_version])
        symbol_ranks = is_observed.cumsum().reshape(is_observed.shape) - 1
        self.should_share_slots = field.encoding_version == 1
        self.slot_count = slot_count = field.symbol_slot_count
        fallback = (
            0 if self.should_share_slots else _make_fallback_codes(is_observed.shape, slot_count)
        )
        codes = np.where(is_observed, 1 << symbol_ranks % slot_count, fallback)
        self.symbol_codes = codes.astype(np.uint32)
        self.has_quotients = _has_wide_bounds(field)
        self.cell_count = cell_count = grid.shape[1] * grid.shape[2]
        self.output_size = cell_count * slot_count + self.has_quotients * field.size

    def __call__(self, x: Array) -> Array:
        codes = self._look_up_codes(x)[1]
        cell_codes = codes[0]
        for channel_codes in codes[1:]:
            cell_codes |= channel_codes
        # XLA vectorizes this flat layout, but not a broadcast followed by a reshape.
        cell_codes = cell_codes.reshape(len(x), -1)
        slot_masks = np.repeat(1 << np.arange(self.slot_count), cell_codes.shape[1])
        tiled_codes = jnp.concatenate([cell_codes] * self.slot_count, -1)
        inputs = (tiled_codes & slot_masks.astype(np.uint32) > 0).astype(jnp.float32)
        if not self.has_quotients:
            return inputs
        quotients = _compute_quotients(x.reshape(len(x), -1))
        return jnp.concatenate([inputs, jnp.sign(quotients) * jnp.log(1 + jnp.abs(quotients))], -1)

    def update(self, x: Array) -> CategoricalGridEncoder:
        """Assign a slot to at most one new symbol per channel."""
        values, codes = self._look_up_codes(x)
        pairs = zip(values, codes, strict=True)
        new_symbols = jnp.stack(
            [jnp.where(_is_one_hot(code), 0, value).max() for value, code in pairs]
        )
        slot = _is_one_hot(self.symbol_codes).sum() + jnp.cumsum(new_symbols > 0) - 1
        has_slot = (new_symbols > 0) & (self.should_share_slots | (slot < self.slot_count))
        is_new_symbol = np.arange(self.symbol_codes.shape[1]) == new_symbols[:, None]
        is_assigned = is_new_symbol & has_slot[:, None]
        code = jnp.uint32(1) << (slot % self.slot_count).astype(jnp.uint32)
        symbol_codes = jnp.where(is_assigned, code[:, None], self.symbol_codes)
        return eqx.tree_at(lambda encoder: encoder.symbol_codes, self, symbol_codes)

    def _look_up_codes(self, x: Array) -> tuple[list[Array], list[Array]]:
        if self.has_quotients:
            x = x - _MODULUS * _compute_quotients(x)
        grid = to_channels_last(x).astype(jnp.int32) & (self.symbol_codes.shape[1] - 1)
        values = [grid[..., channel] for channel in range(grid.shape[-1])]
        rows = zip(jnp.asarray(self.symbol_codes), values, strict=True)
        return values, [jnp.take(row, value, mode="clip") for row, value in rows]


class ImageScaler(eqx.Module):
    """Converts images to channels-last float32 in [0, 1]."""

    field: ArraySpec = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        height, width, channels = to_channels_last(np.empty((1, *self.field.shape), bool)).shape[1:]
        block_height, block_width = self._get_block_sizes(height, width)
        return height // block_height, width // block_width, channels

    def __call__(self, x: Array) -> Array:
        return self.scale(self._downsample(x))

    def to_planes(self, x: Array) -> Array:
        """Return unscaled [batch, planes, height, width, channels], if possible by a reshape."""
        channels_last = to_channels_last(x)
        if channels_last.shape[1:] != self.shape or channels_last is x or x.ndim == 3:
            return self._downsample(x)[:, None]
        return x.reshape(*x.shape[:4], -1)

    def scale(self, x: Array) -> Array:
        low, high = min(self.field.low), max(self.field.high)
        return (x.astype(jnp.float32) - low) * (1 / (high - low))

    def update(self, x: Array) -> ImageScaler:
        return self

    def _downsample(self, x: Array) -> Array:
        image = to_channels_last(x)
        return average_pool(image, *self._get_block_sizes(*image.shape[1:3]))

    def _get_block_sizes(self, *sides: int) -> list[int]:
        return [1 if self.field.raw_shape else -(-side // _MAX_IMAGE_SIDE) for side in sides]


def average_pool(image: ArrayLike, block_height: int, block_width: int) -> ArrayLike:
    """Average [batch, height, width, channels] over blocks of `block_height` x `block_width`."""
    if block_height == block_width == 1:
        return image
    rows, columns = image.shape[1] // block_height, image.shape[2] // block_width
    cropped = image[:, : rows * block_height, : columns * block_width].astype(np.float32)
    # Sum slices, because XLA's reduction over short axes is 10 times slower.
    row_sums: ArrayLike = sum(cropped[:, i::block_height] for i in range(block_height))
    block_sums: ArrayLike = sum(row_sums[:, :, j::block_width] for j in range(block_width))
    return block_sums * (1 / (block_height * block_width))


def to_channels_last(batch: ArrayLike) -> ArrayLike:
    if batch.ndim == 3:
        return batch[..., None]
    if batch.ndim == 5:  # a stack of RGB frames
        return batch.transpose(0, 2, 3, 1, 4).reshape(len(batch), *batch.shape[2:4], -1)
    first, middle, last = batch.shape[1:]
    return batch.transpose(0, 2, 3, 1) if first < min(middle, last) else batch


def _find_observed_symbols(grid: np.ndarray, table_size: int) -> np.ndarray:
    """Return a mask [channels, table_size] of the nonzero symbols that occur in `grid`."""
    channels = grid.reshape(-1, grid.shape[-1]).T.astype(np.int64) % table_size
    is_observed = np.stack([np.bincount(values, minlength=table_size) > 0 for values in channels])
    is_observed[:, 0] = False
    return is_observed


def _has_wide_bounds(field: ArraySpec) -> bool:
    return field.encoding_version > 1 and (min(field.low) < 0 or max(field.high) > 255)


def _compute_quotients(x: Array) -> Array:
    """Return floor(x / _MODULUS). Adding 0.5 prevents exact multiples from rounding down."""
    return jnp.floor((x.astype(jnp.float32) + 0.5) * (1 / _MODULUS))


def _make_fallback_codes(shape: tuple[int, ...], slot_count: int) -> np.ndarray:
    """Return bit masks [channels, table_size] with 3 bits set each. Symbol 0 has mask 0."""
    triples = itertools.combinations(range(slot_count), 3)
    codes = np.array([sum(1 << slot for slot in triple) for triple in triples] or [0])
    # A prime stride is coprime to len(codes), so any len(codes) consecutive symbols differ.
    table = codes[211 * np.arange(math.prod(shape)).reshape(shape) % len(codes)]
    table[:, 0] = 0
    return table


def _is_one_hot(bits: ArrayLike) -> ArrayLike:
    return (bits > 0) & (bits & (bits - 1) == 0)
