"""Rules for fitting bins to the features of a probe rollout."""

import numpy as np

_MAX_INTEGER_RANGE = 1000  # part of the stored format: cell encoders are refitted on resuming


def detect_integer_features(values: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `values` [steps, features] that need no binning.

    These hold only integers, within a range of 1000.
    """
    is_integer = (values == values.round()).all(0)
    return np.asarray(is_integer & (np.ptp(values, axis=0) <= _MAX_INTEGER_RANGE))


def compute_constant_feature_scale(
    values: np.ndarray, is_integer: np.ndarray, magnitude_fraction: float = 0.1
) -> np.ndarray:
    """Return a scale for each column of `values` [steps, features], for use if it never changes.

    The scale is 1 where `is_integer`, and otherwise `magnitude_fraction` times the largest absolute
    value, so that it is independent of units.
    """
    return np.where(is_integer, 1.0, magnitude_fraction * np.abs(values).max(0))
