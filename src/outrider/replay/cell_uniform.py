"""Replay sampling that is uniform over visited cells instead of over time."""

import jax
import jax.numpy as jnp
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.validation import Fraction
from outrider.replay.buffer import ReplayBuffer
from outrider.replay.sampler import ReplaySampler, ReplaySamples


class CellUniformSampler(ReplaySampler):
    """Samples uniformly over the visited cells of the goal space of `ReturnThenExplore`.

    Under uniform replay, transitions near the initial state outnumber those at the frontier by a
    factor of thousands. All instances read the buffer's `cell_table`, and have no state.

    Attributes:
        cell_uniform_fraction: Fraction of the samples to replace.
    """

    cell_uniform_fraction: Fraction = 0.5

    def init(self, buffer: ReplayBuffer) -> None:
        if buffer.cell_table is None:
            raise OutriderError(
                "CellUniformSampler requires a goal space, which only ReturnThenExplore provides."
            )

    def sample(
        self, state: None, buffer: ReplayBuffer, samples: ReplaySamples, key: Array
    ) -> ReplaySamples:
        table = buffer.cell_table
        assert table is not None
        replace_sample, entry_sample = jax.random.uniform(key, (2, len(samples.position)))
        valid_count = table.cumulative_valid_count[-1]
        entry_rank = (entry_sample * valid_count).astype(jnp.int32)
        entry_index = jnp.searchsorted(table.cumulative_valid_count, entry_rank, "right")
        should_replace = (replace_sample < self.cell_uniform_fraction) & (valid_count > 0)
        return samples.replace_where(
            should_replace, table.env_index[entry_index], table.position[entry_index]
        )
