"""Encoders for continuous observation fields."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.running_statistics import RunningMeanStd
from outrider.core.spaces import ArraySpec
from outrider.core.types import ArrayLike

_LINEAR_RANGE = 5.0  # standard deviations
_TAIL_SLOPE = 0.5
_WAVELENGTHS = (1.1, 2.3, 4.7, 9.5, 19.0)  # in standard deviations of the probe rollout
_MAX_SAME_UNIT_STD_RATIO = 30  # a feature with a smaller multiple of another's std shares its units
_MAX_PERIODIC_FEATURE_COUNT = 8  # features per field
_NOISE_NORM = 0.3  # of all noise features of a field, where one signal feature has norm 1
_MAX_UPDATE_SIZE = 2**18  # elements per update of the statistics


class RunningNormalizer(eqx.Module):
    """Maps z = (x - mean) / std to z for |z| <= 5, and to sign(z) (5 + log(|z| - 4) / 2) beyond.

    Outliers thus remain small but distinct. With `is_clipped`, z is clipped to [-5, 5] instead.
    """

    statistics: RunningMeanStd
    is_clipped: bool = eqx.field(static=True)

    @property
    def output_size(self) -> int:
        return int(self.statistics.mean.size)

    def __call__(self, x: Array) -> Array:
        z = (x.reshape(len(x), -1) - self.statistics.mean) * (1 / self.statistics.std)
        if self.is_clipped:
            return jnp.clip(z, -_LINEAR_RANGE, _LINEAR_RANGE)
        excess = jnp.clip(jnp.abs(z) - _LINEAR_RANGE, 0, np.finfo(np.float32).max)
        tail = jnp.sign(z) * (_LINEAR_RANGE + _TAIL_SLOPE * jnp.log(1 + excess))
        return jnp.where(excess > 0, tail, z)

    def update(self, x: Array) -> RunningNormalizer:
        x = x[:: 1 + x.size // _MAX_UPDATE_SIZE | 1]  # an odd stride samples every environment
        return RunningNormalizer(self.statistics.update(x.reshape(len(x), -1)), self.is_clipped)


class PeriodicFeatures(eqx.Module):
    """Concatenates standardized features with triangle waves of them, at 5 wavelengths.

    A small network learns sharp boundaries, such as walls, slowly from raw coordinates (Tancik et
    al., 2020). The wavelengths are fixed from the probe rollout, so the waves are stationary.
    """

    normalizer: RunningNormalizer
    origin: ArrayLike
    frequency: ArrayLike

    def __init__(self, sample: np.ndarray, is_clipped: bool) -> None:
        self.normalizer = RunningNormalizer(RunningMeanStd.from_batch(sample), is_clipped)
        scale = sample.std(0, np.float64)
        # A feature that barely varies in `sample` gets at least 1/4 of the largest std among the
        # features in the same units.
        has_same_units = (scale < _MAX_SAME_UNIT_STD_RATIO * scale[:, None]) | (scale == 0)[:, None]
        scale = np.maximum(scale, (has_same_units * scale).max(1) / 4) + (not scale.any())
        # A step counter covers its whole range, and the best action can differ at every step, so
        # its scale is twice its increment.
        increments = np.diff(sample.astype(np.float64), axis=0, prepend=0)
        median_increment = np.median(increments, 0)
        is_regular = np.isclose(increments, median_increment, rtol=1e-2, atol=0).mean(0) > 0.8
        is_step_counter = (median_increment != 0) & is_regular
        scale = np.where(is_step_counter, 2 * np.abs(median_increment), scale)
        self.origin, self.frequency = self.normalizer.statistics.mean, np.float32(1 / scale)

    @property
    def output_size(self) -> int:
        return self.normalizer.output_size * (1 + 2 * len(_WAVELENGTHS))

    def __call__(self, x: Array) -> Array:
        scaled = (x.reshape(len(x), -1) - self.origin) * self.frequency
        feature_count = scaled.shape[1]
        wavelengths = np.repeat(np.tile(_WAVELENGTHS, 2), feature_count).astype(np.float32)
        phases = np.repeat(np.array([0, 0.25], np.float32), feature_count * len(_WAVELENGTHS))
        tiled = jnp.concatenate([scaled] * (2 * len(_WAVELENGTHS)), -1)
        cycles = tiled * (1 / wavelengths) + phases
        triangle_waves = 4 * jnp.abs(cycles - jnp.floor(cycles) - 0.5) - 1
        return jnp.concatenate([self.normalizer(x), triangle_waves], -1)

    def update(self, x: Array) -> PeriodicFeatures:
        return eqx.tree_at(lambda encoder: encoder.normalizer, self, self.normalizer.update(x))


class NuisanceFilter(eqx.Module):
    """Encodes a field with noise or step-counter features. A bonus's input excludes both.

    A policy's input includes both, because they may be relevant, but its noise features are scaled
    down to a total norm of about `_NOISE_NORM`.
    """

    signal_encoder: RunningNormalizer | PeriodicFeatures
    noise_normalizer: RunningNormalizer | None
    field: ArraySpec = eqx.field(static=True)
    excluded_indices: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        field: ArraySpec,
        sample: np.ndarray,
        use_periodic_features: bool,
        is_bonus_input: bool,
    ) -> None:
        self.field = field
        self.excluded_indices = field.nuisance_indices if is_bonus_input else field.noise_indices
        is_clipped = should_clip(field, is_bonus_input)
        self.signal_encoder = make_vector_encoder(
            field.drop_features(sample, self.excluded_indices), use_periodic_features, is_clipped
        )
        if is_bonus_input:
            self.noise_normalizer = None
        else:
            noise_statistics = RunningMeanStd.from_batch(self._select_noise(sample))
            self.noise_normalizer = RunningNormalizer(noise_statistics, is_clipped)

    @property
    def output_size(self) -> int:
        noise_size = self.noise_normalizer.output_size if self.noise_normalizer else 0
        return self.signal_encoder.output_size + noise_size

    def __call__(self, x: Array) -> Array:
        parts = [self.signal_encoder(self.field.drop_features(x, self.excluded_indices))]
        if self.noise_normalizer and self.noise_normalizer.output_size:
            noise_scale = _NOISE_NORM / self.noise_normalizer.output_size**0.5
            parts.append(self.noise_normalizer(self._select_noise(x)) * noise_scale)
        return jnp.concatenate(parts, -1)

    def update(self, x: Array) -> NuisanceFilter:
        signal = self.field.drop_features(x, self.excluded_indices)
        signal_encoder = self.signal_encoder.update(signal)
        updated = eqx.tree_at(lambda encoder: encoder.signal_encoder, self, signal_encoder)
        if not (self.noise_normalizer and self.noise_normalizer.output_size):
            return updated
        noise_normalizer = self.noise_normalizer.update(self._select_noise(x))
        return eqx.tree_at(lambda encoder: encoder.noise_normalizer, updated, noise_normalizer)

    def _select_noise(self, x: ArrayLike) -> ArrayLike:
        return x.reshape(len(x), -1)[:, np.array(self.field.noise_indices, int)]


def should_clip(field: ArraySpec, is_bonus_input: bool) -> bool:
    """Bonus inputs are clipped (Burda et al., 2019), so that no outlier sets the bonus scale."""
    return is_bonus_input or field.encoding_version == 1


def make_vector_encoder(
    sample: np.ndarray, use_periodic_features: bool, is_clipped: bool
) -> RunningNormalizer | PeriodicFeatures:
    if use_periodic_features and 0 < sample.shape[1] <= _MAX_PERIODIC_FEATURE_COUNT:
        return PeriodicFeatures(sample, is_clipped)
    return RunningNormalizer(RunningMeanStd.from_batch(sample), is_clipped)
