"""A cache that counts evaluations of costly features."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from outrider.core.validation import parse_finite_array

# Maps (example indices [n], feature index) to the feature's values [n].
ReadFunction = Callable[[np.ndarray, int], Any]


class FeatureCache:
    """Reads each (example, feature) value at most once."""

    def __init__(self, read: ReadFunction, example_count: int) -> None:
        self.all_example_indices, self.read_count = np.arange(example_count), 0
        self._read, self._columns = read, dict[int, np.ndarray]()

    def __call__(self, example_indices: np.ndarray, feature_indices: Iterable[int]) -> np.ndarray:
        """Return the values [len(example_indices), len(feature_indices)]."""
        columns = [
            self._read_column(example_indices, int(feature_index))
            for feature_index in feature_indices
        ]
        return np.array(columns).reshape(len(columns), len(example_indices)).T

    def _read_column(self, example_indices: np.ndarray, feature_index: int) -> np.ndarray:
        if feature_index not in self._columns:
            self._columns[feature_index] = np.full(len(self.all_example_indices), np.nan)
        column = self._columns[feature_index]
        is_missing = np.isnan(column[example_indices])
        if (missing_indices := example_indices[is_missing]).size:
            name = (
                f"The result of read for {len(missing_indices)} examples of feature {feature_index}"
            )
            column[missing_indices] = parse_finite_array(
                name, self._read(missing_indices, feature_index), len(missing_indices)
            )
            self.read_count += len(missing_indices)
        return column[example_indices]
