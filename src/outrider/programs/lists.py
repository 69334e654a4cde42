"""The list-to-list subset of the DeepCoder language (Balog et al., 2017)."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from outrider.programs.language import Language

IntSequence = Sequence[int]

_SQUARES = {root**2 for root in range(16)}


def _make_map_operation(
    function: Callable[[int], int],
) -> Callable[[IntSequence], IntSequence | None]:
    def apply_map(values: IntSequence) -> IntSequence | None:
        results = tuple(map(function, values))
        return results if not results or (min(results) >= -256 and max(results) <= 255) else None

    return apply_map


def _make_filter_operation(
    predicate: Callable[[int], bool],
) -> Callable[[IntSequence], IntSequence]:
    return lambda values: tuple(filter(predicate, values))


def _compute_features(values: IntSequence) -> list[float]:
    length, values = len(values), values or (0,)
    class_fractions = [0.0] * 11
    for x in values:
        for class_index in (x % 3, 3 + x % 4, 7 + (x > 0) + (x >= 0)):
            class_fractions[class_index] += 1 / len(values)
        class_fractions[10] += (abs(x) in _SQUARES) / len(values)
    comparisons = [(a < b) - (a > b) for a, b in pairwise(values)]
    low, high = min(values), max(values)
    statistics = low, high, high - low, sum(values) / len(values), values[0], values[-1]
    return [
        length,
        1 in comparisons,
        -1 in comparisons,
        *class_fractions,
        *map(math.asinh, statistics),
    ]


def _sample_list(rng: np.random.Generator) -> IntSequence:
    return tuple(rng.integers(-15, 16, rng.integers(6, 13)).tolist())


LISTS = Language(
    {
        "sort": lambda values: tuple(sorted(values)),
        "reverse": lambda values: tuple(values[::-1]),
        "add 1": _make_map_operation(lambda x: x + 1),
        "subtract 1": _make_map_operation(lambda x: x - 1),
        "double": _make_map_operation(lambda x: 2 * x),
        "triple": _make_map_operation(lambda x: 3 * x),
        "halve": _make_map_operation(lambda x: int(x / 2)),
        "negate": _make_map_operation(lambda x: -x),
        "square": _make_map_operation(lambda x: x * x),
        "keep positive": _make_filter_operation(lambda x: x > 0),
        "keep negative": _make_filter_operation(lambda x: x < 0),
        "keep even": _make_filter_operation(lambda x: x % 2 == 0),
        "keep odd": _make_filter_operation(lambda x: x % 2 == 1),
    },
    _sample_list,
    _compute_features,
)
