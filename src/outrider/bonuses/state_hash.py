"""State hashing: nearby observations map to the same cell."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.feature_scales import compute_constant_feature_scale, detect_integer_features
from outrider.core.hashing import hash_rows, mix_bits
from outrider.core.interfaces import Component, InitContext
from outrider.core.spaces import ArraySpec
from outrider.core.types import CELL_KEY, ArrayLike, Observation
from outrider.core.validation import PositiveFloat, PositiveInt
from outrider.networks.grid_inputs import ImageScaler, average_pool

_FINGERPRINT_SIZE = 4  # number of sums with 8-bit multipliers, which are exact in float32


class HashProjection(NamedTuple):
    """An affine map of continuous features to bins, and of integer features to a fingerprint."""

    matrix: ArrayLike  # [features, dimensions + _FINGERPRINT_SIZE]
    offset: ArrayLike


class StateHashFunction(eqx.Module):
    projection: HashProjection | None
    fields: tuple[ArraySpec, ...] = eqx.field(static=True)
    image_side: int = eqx.field(static=True)
    image_gray_levels: int = eqx.field(static=True)

    def __call__(self, observation: Observation) -> Array:
        """Return a uint32 hash [batch] of each observation."""
        codes = [
            self._discretize_field(field, observation[field.name])
            for field in self.fields
            if not _is_continuous(field)
        ]
        if self.projection is not None:
            values = jnp.concatenate(_get_continuous_features(self.fields, observation), -1)
            codes.append(jnp.round(values @ self.projection.matrix - self.projection.offset))
        return jnp.asarray(mix_bits(hash_rows(codes)))

    def _discretize_field(self, field: ArraySpec, values: Array) -> Array:
        if field.kind == "image":
            if field.raw_shape:  # use the newest frame of the stack
                field, values = replace(field, shape=(1, *field.shape[1:])), values[:, -1:]
            grayscale = ImageScaler(field)(values).mean(-1, keepdims=True)
            block_shape = (side // self.image_side for side in grayscale.shape[1:3])
            values = average_pool(grayscale, *block_shape) * self.image_gray_levels
        return field.drop_features(values, field.nuisance_indices)


class StateHash(Component):
    """Hashes integer features exactly, continuous ones by bin, and images as coarse grayscale.

    Noise and time features are excluded. A user-supplied `cell=` function replaces the observation.

    Attributes:
        resolution: Bin width, in standard deviations of the probe rollout, so that the hash is
            independent of units.
        dimensions: Maximum number of binned dimensions. More continuous features are randomly
            projected to this size, as in locality-sensitive hashing.
        image_side: Approximate height and width to which an image is downsampled.
        image_gray_levels: Number of gray levels of a downsampled image.
    """

    resolution: PositiveFloat = 1.0
    dimensions: PositiveInt = 6
    image_side: PositiveInt = 10
    image_gray_levels: PositiveInt = 8

    def init(self, context: InitContext) -> StateHashFunction:
        user_cell_field = context.spec.get_extra_field(CELL_KEY)
        fields = (user_cell_field,) if user_cell_field else context.spec.observations
        arrays = _get_continuous_features(fields, context.probe_observations)
        projection = (
            self._fit_projection(np.concatenate(arrays, -1), context.rng) if arrays else None
        )
        return StateHashFunction(projection, fields, self.image_side, self.image_gray_levels)

    def _fit_projection(self, values: np.ndarray, rng: np.random.Generator) -> HashProjection:
        values = values.astype(np.float64)
        is_integer = detect_integer_features(values)
        binned_indices = np.flatnonzero(~is_integer)
        projection = np.zeros((values.shape[1], min(values.shape[1], self.dimensions)))
        if len(binned_indices) <= self.dimensions:
            projection[binned_indices, np.arange(len(binned_indices))] = 1
        else:
            directions = rng.normal(size=(len(binned_indices), projection.shape[1]))
            projection[binned_indices] = directions / len(binned_indices) ** 0.5
        constant_scale = compute_constant_feature_scale(values, is_integer)
        scale = np.where(np.ptp(values, axis=0) > 0, values.std(0), constant_scale)
        multipliers = rng.integers(256, size=(values.shape[1], _FINGERPRINT_SIZE))
        fingerprint = is_integer[:, None] * multipliers
        matrix = np.hstack([projection / (self.resolution * scale[:, None]), fingerprint])
        offset = np.median(values, axis=0).astype(np.float32) @ matrix
        return HashProjection(matrix.astype(np.float32), offset.round().astype(np.float32))


def _is_continuous(field: ArraySpec) -> bool:
    return field.storage_dtype.kind == "f" and field.kind != "image"


def _get_continuous_features(
    fields: tuple[ArraySpec, ...], observation: Observation
) -> list[ArrayLike]:
    arrays = [
        field.drop_features(observation[field.name], field.nuisance_indices)
        for field in fields
        if _is_continuous(field)
    ]
    return [values for values in arrays if values.size]
