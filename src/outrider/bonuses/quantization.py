"""Quantization of observations to small images with 8 gray levels, for density models."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.feature_scales import compute_constant_feature_scale, detect_integer_features
from outrider.core.interfaces import Component, InitContext
from outrider.core.spaces import ArraySpec, EnvironmentSpec
from outrider.core.types import ArrayLike, Observation
from outrider.core.validation import PositiveInt
from outrider.networks.grid_inputs import ImageScaler, average_pool

GRAY_LEVELS = 8  # part of the stored format: it fixes the shapes of the density models
_BIN_COUNT = GRAY_LEVELS**2
_MASKING_BIN_WIDTH = 1e30  # maps every value to bin 0


class ImageQuantizerState(eqx.Module):
    origin: ArrayLike  # [features]: the value of bin 0
    bin_width: ArrayLike
    fields: tuple[ArraySpec, ...] = eqx.field(static=True)
    max_side: int = eqx.field(static=True)

    def __call__(self, observation: Observation) -> list[Array]:
        """Return images [batch, rows, columns]: 1 per image field, and 1 for all other fields."""
        image_fields = [field for field in self.fields if field.kind == "image"]
        other_fields = [field for field in self.fields if field.kind != "image"]
        images = [self._quantize_image(field, observation[field.name]) for field in image_fields]
        if other_fields:
            values = jnp.concatenate(
                [observation[field.name].reshape(-1, field.size) for field in other_fields], -1
            )
            discrete_fields = (field for field in other_fields if field.kind == "discrete")
            bin_count = max([_BIN_COUNT, *(max(field.counts) for field in discrete_fields)])
            digit_count = math.ceil(math.log2(bin_count) / math.log2(GRAY_LEVELS))
            bins = jnp.round((values - self.origin) / self.bin_width)
            bins = bins.clip(0, bin_count - 1).astype(jnp.int32)
            digit_weights = GRAY_LEVELS ** np.arange(digit_count)[::-1, None]
            images.append(bins[:, None] // digit_weights % GRAY_LEVELS)
        return images

    def count_pixels(self, spec: EnvironmentSpec) -> list[int]:
        """Return the size of each quantized image."""
        images = jax.eval_shape(lambda batch: self(batch), spec.make_zero_observation(1))
        return [image.size for image in images]

    def _quantize_image(self, field: ArraySpec, values: Array) -> Array:
        image = ImageScaler(field)(values)
        # 3 channels are RGB, unless they are frames stacked by Outrider.
        is_rgb = field.shape[-1] == 3 or (image.shape[-1] == 3 and not field.raw_shape)
        grayscale = image[..., -3 if is_rgb else -1 :].mean(-1, keepdims=True)
        block_shape = (math.ceil(side / self.max_side) for side in grayscale.shape[1:3])
        pooled = average_pool(grayscale, *block_shape)[..., 0]
        return (pooled * GRAY_LEVELS).astype(jnp.int32).clip(0, GRAY_LEVELS - 1)


class ImageQuantizer(Component):
    """Converts observations to small images with 8 gray levels.

    An image field is converted to grayscale and downsampled; of stacked frames, the newest is used.
    All other features form 1 more image, with a column of base-8 digits per feature. Discrete and
    categorical features are encoded exactly. Continuous features use 64 bins that are fitted to the
    probe rollout, so units have no effect. Noise and time features are set to 0.

    Attributes:
        max_side: Maximum height and width of a downsampled image.
        max_probe_bins: Maximum number of bins that a feature's range in the probe rollout spans.
    """

    max_side: PositiveInt = 42
    max_probe_bins: PositiveInt = 16

    def init(self, context: InitContext) -> ImageQuantizerState:
        fields, probe_observations = context.spec.observations, context.probe_observations
        bins = [
            self._fit_bins(field, probe_observations[field.name])
            for field in fields
            if field.kind != "image"
        ]
        origin, bin_width = np.hstack([np.zeros((2, 0)), *bins]).astype(np.float32)
        return ImageQuantizerState(origin, bin_width, fields, self.max_side)

    def _fit_bins(self, field: ArraySpec, probe_values: np.ndarray) -> np.ndarray:
        """Return the origin and bin width of each feature, as [2, features]."""
        if field.kind != "continuous":
            lowest = field.flat_bounds[0] * (field.kind == "discrete")
            return np.stack([lowest, np.ones(field.size)])
        values = np.sort(probe_values.reshape(len(probe_values), -1).astype(np.float64), 0)
        gaps, median = np.diff(values, axis=0), values[len(values) // 2]
        bin_width = np.maximum(
            gaps.min(0, where=gaps > 0, initial=np.inf), np.ptp(values, 0) / self.max_probe_bins
        )
        fallback_width = compute_constant_feature_scale(values, detect_integer_features(values))
        bin_width = np.where(np.isfinite(bin_width), bin_width, fallback_width)
        origin = median - bin_width * _BIN_COUNT / 2
        bin_width[list(field.nuisance_indices)] = _MASKING_BIN_WIDTH
        return np.stack([origin, bin_width])


def get_causal_neighbors(image: Array) -> list[Array]:
    """Return the left, upper, upper-left and upper-right neighbor of each pixel, zero-padded."""
    row_count, column_count = image.shape[-2:]
    padded = jnp.pad(image, [(0, 0)] * (image.ndim - 2) + [(1, 0), (1, 1)])
    offsets = (1, 0), (0, 1), (0, 0), (0, 2)
    return [padded[..., i : i + row_count, j : j + column_count] for i, j in offsets]
