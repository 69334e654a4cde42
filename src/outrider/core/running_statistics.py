"""Running mean and variance."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from outrider.core.types import ArrayLike


class RunningMeanStd(NamedTuple):
    mean: ArrayLike
    variance: ArrayLike
    sample_count: ArrayLike

    @classmethod
    def from_batch(cls, batch: np.ndarray) -> RunningMeanStd:
        mean, variance = batch.mean(0, np.float64), batch.var(0, np.float64)
        return cls(np.float32(mean), np.float32(variance), np.float32(len(batch)))

    @classmethod
    def make_empty(cls) -> RunningMeanStd:
        return cls(np.float32(0), np.float32(0), np.float32(0))

    def update(self, batch: ArrayLike, max_sample_count: float = 2.0**22) -> RunningMeanStd:
        """Merge a `batch` [n, ...]. Past data weighs at most `max_sample_count` samples."""
        # Center first, so that a large offset does not lose precision in float32.
        centered = batch - self.mean
        mean_delta = centered.mean(0)
        batch_weight = len(batch) / (self.sample_count + len(batch))
        variance = (1 - batch_weight) * (self.variance + batch_weight * mean_delta**2)
        variance += batch_weight * ((centered - mean_delta) ** 2).mean(0)
        sample_count = jnp.minimum(self.sample_count + len(batch), max_sample_count)
        return RunningMeanStd(self.mean + batch_weight * mean_delta, variance, sample_count)

    @property
    def std(self) -> ArrayLike:
        """The standard deviation plus a positive epsilon above the mean's rounding error."""
        return jnp.sqrt(self.variance) + 1e-6 * jnp.abs(self.mean) + 1e-12
