"""Integer hashes, identical in NumPy and JAX. Their values are part of the stored format."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from outrider.core.types import ArrayLike

_DTYPES = {32: (np.int32, np.uint32), 64: (np.int64, np.uint64)}


def hash_rows(
    blocks: Sequence[ArrayLike], bit_width: Literal[32, 64] = 32, seed: int = 0
) -> ArrayLike:
    """Return sum(value * multiplier) modulo 2**bit_width of each row, as unsigned [batch].

    `blocks` are arrays [batch, columns] that together form the rows. Floats are truncated. `seed`
    determines one odd multiplier per column. The multipliers are constants, so the compiler can
    share a hash between its consumers. Apply `mix_bits` before using only the low bits.
    """
    signed, unsigned = _DTYPES[bit_width]
    column_counts = tuple(block.shape[1] for block in blocks)
    multipliers = _generate_multipliers(column_counts, bit_width, seed)
    hashes = unsigned(0)
    for block, block_multipliers in zip(blocks, multipliers, strict=True):
        integers = block.astype(signed)
        if isinstance(integers, np.ndarray):  # temporary arrays make wide rows 8 times slower
            hashes = hashes + integers.view(unsigned) @ block_multipliers
        else:
            hashes = hashes + (integers.astype(unsigned) * block_multipliers).sum(-1)
    return hashes


def mix_bits(values: ArrayLike) -> ArrayLike:
    """Mix uint32 values so that every input bit affects every output bit."""
    values = (values ^ values >> 16) * np.uint32(0x85EBCA6B)
    values = (values ^ values >> 13) * np.uint32(0xC2B2AE35)
    return values ^ values >> 16


@functools.cache
def _generate_multipliers(
    column_counts: tuple[int, ...], bit_width: int, seed: int
) -> list[np.ndarray]:
    rng, dtype = np.random.default_rng(seed), np.dtype(f"uint{bit_width}")
    return [rng.integers(2**bit_width, size=count, dtype=dtype) | 1 for count in column_counts]
