"""Tests of the hashes and feature scales, whose values are part of the stored format."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from outrider.core.feature_scales import compute_constant_feature_scale, detect_integer_features
from outrider.core.hashing import hash_rows, mix_bits

ROWS = np.array([[1, -2, 3], [0, 0, 0], [2**31 - 1, 5, -7]], np.int32)


@pytest.mark.parametrize(
    ("bit_width", "seed", "expected"),
    [(32, 0, [472920100, 0, 1100494533]), (64, 3, [292409478100869044, 0, 7290787456825092943])],
)
def test_hash_rows_gives_recorded_values(bit_width, seed, expected):
    hashes = hash_rows([ROWS], bit_width, seed)
    assert (hashes.dtype, hashes.tolist()) == (f"uint{bit_width}", expected)


def test_hash_rows_is_independent_of_block_boundaries_and_array_library():
    expected = mix_bits(hash_rows([ROWS]))
    blocks = [ROWS[:, :1], ROWS[:, 1:].astype(np.float32)]
    assert_array_equal(mix_bits(hash_rows(blocks)), expected)
    assert_array_equal(jax.jit(lambda blocks: mix_bits(hash_rows(blocks)))(blocks), expected)


def test_constant_feature_scale_is_1_for_integers_and_otherwise_relative():
    values = np.array([[0, 7, -2.5, 0], [0, 7, -2.5, 2000]])
    is_integer = detect_integer_features(values)
    assert is_integer.tolist() == [True, True, False, False]
    assert compute_constant_feature_scale(values, is_integer).tolist() == [1, 1, 0.25, 200]
