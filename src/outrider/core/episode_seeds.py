"""Episode seeds, in disjoint ranges for training, probing, validation and testing."""

import enum

import numpy as np

from outrider.core.types import ArrayLike

_RANGE_SIZE = 2**29  # four ranges fit in a signed 32-bit seed, which some simulators require


class SeedRange(enum.IntEnum):
    TRAIN = 0
    PROBE = 1
    VALIDATION = 2
    TEST = 3


def get_first_seed(run_seed: int, seed_range: SeedRange) -> np.uint32:
    """Return the run's first episode seed in `seed_range`."""
    offset = np.random.default_rng([run_seed, seed_range]).integers(_RANGE_SIZE)
    return np.uint32(seed_range * _RANGE_SIZE + offset)


def advance_seed(seed: ArrayLike, episode_count: ArrayLike) -> ArrayLike:
    """Add `episode_count` to `seed`, wrapping within its range. Accepts NumPy and JAX arrays."""
    return seed - seed % _RANGE_SIZE + (seed + episode_count) % _RANGE_SIZE


def get_episode_seeds(
    run_seed: int, seed_range: SeedRange, count: int, *, skip: int = 0
) -> np.ndarray:
    episode_indices = np.arange(skip, skip + count, dtype=np.uint32)
    return np.asarray(advance_seed(get_first_seed(run_seed, seed_range), episode_indices))
