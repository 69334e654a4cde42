"""Preprocessing of large RGB frames: downsampling, grayscale conversion and stack shapes.

The arithmetic is integer and identical in NumPy and JAX, so a policy receives the same bytes in
training, in `Policy.__call__` and in `Policy.step`.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from outrider.core.errors import OutriderError, make_unknown_name_error
from outrider.core.spaces import MIN_IMAGE_SIDE, ArraySpec, TorsoName
from outrider.core.types import ArrayLike
from outrider.core.validation import NonNegativeInt, PositiveInt, check_fields

_LUMA_WEIGHTS = (77, 150, 29)  # red, green and blue weights, in units of 1/256


@dataclass(frozen=True)
class FrameConfig:
    """The preprocessing of Mnih et al. (2015), for large uint8 frames [height, width, 3].

    Other arrays are assumed to be preprocessed already, and are unchanged. Unlike the paper, it
    takes no maximum over two frames, because an environment that skips frames returns only the
    last.

    Attributes:
        above: A frame is preprocessed if its height or width exceeds this.
        side: The height and width of a preprocessed frame, from 32 to 256.
        stack: The number of most recent frames in an observation, at most 16.
        colour: Whether to keep the RGB channels instead of converting to grayscale.
        torso: The convolutional architecture for every image, whether preprocessed or not.
    """

    above: NonNegativeInt = 110
    side: PositiveInt = 84
    stack: PositiveInt = 4
    colour: bool = False
    torso: TorsoName = "small"

    def __post_init__(self) -> None:
        check_fields(self)
        if not MIN_IMAGE_SIDE <= self.side <= 256 or self.stack > 16:
            raise OutriderError(
                f"pixels.side must be from {MIN_IMAGE_SIDE} to 256, and pixels.stack at most 16, "
                f"not {self.side} and {self.stack}."
            )

    @classmethod
    def from_settings(cls, overrides: Mapping[str, Any]) -> FrameConfig:
        names = [field.name for field in fields(cls)]
        for name in overrides.keys() - names:
            raise make_unknown_name_error(
                "setting", f"pixels.{name}", (f"pixels.{valid_name}" for valid_name in names)
            )
        return cls(**overrides)

    def transform_field(self, field: ArraySpec) -> ArraySpec:
        is_frame = field.dtype == "uint8" and len(field.shape) == 3 and field.shape[2] == 3
        if not is_frame or max(field.shape) <= self.above or min(field.shape[:2]) < MIN_IMAGE_SIDE:
            return field
        shape = (self.stack, self.side, self.side, *([3] if self.colour else []))
        return replace(
            field, shape=shape, low=(0.0,), high=(255.0,), kind="image", raw_shape=field.shape
        )


def preprocess_frame(field: ArraySpec, frame: ArrayLike) -> ArrayLike:
    """Convert a uint8 `frame` [..., height, width, 3] to one frame of `field`'s stack."""
    if frame.shape[-3:] != field.raw_shape:
        raise ValueError(f"got a frame of shape {frame.shape}")
    side, (height, width, _) = field.shape[1], field.raw_shape
    row_taps, column_taps = _compute_tap_indices(height, side), _compute_tap_indices(width, side)
    # Reduce over rows first, because they are contiguous in memory.
    rows: ArrayLike = sum(frame.take(tap, -3).astype(np.uint16) for tap in row_taps)
    divisor = len(row_taps) * len(column_taps)
    if len(field.shape) == 4:
        pixels, axis = rows.astype(np.uint32), -2
    else:
        pixels = sum(rows[..., i] * np.uint32(weight) for i, weight in enumerate(_LUMA_WEIGHTS))
        axis, divisor = -1, 256 * divisor
    total: ArrayLike = sum(pixels.take(tap, axis) for tap in column_taps)
    return ((total + divisor // 2) // divisor).astype(np.uint8)


@functools.cache
def _compute_tap_indices(length: int, side: int) -> np.ndarray:
    """Return the source indices [tap_count, side] to average. They cover all `length` pixels."""
    tap_count = -(-length // side)
    centers = (2 * np.arange(side * tap_count) + 1) * length // (2 * side * tap_count)
    return centers.reshape(side, tap_count).T
