"""The definition of a domain-specific language, and an interpreter that memoizes operations."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from outrider.core.errors import OutriderError, make_unknown_name_error
from outrider.core.validation import parse_finite_array

ProgramState = tuple[int, ...]  # one value id per example

_MAX_ENCODED_SCALARS, _ENCODED_BIT_COUNT = 16, 7


def encode_value(value: Any) -> np.ndarray:
    """Encode the first 16 scalars or characters of `value` as a vector [16 * 9].

    Each is encoded as a presence flag, its asinh, and its 7 lowest bits.
    """
    scalars = [*_iterate_scalars(value)][:_MAX_ENCODED_SCALARS]
    rows = np.zeros((_MAX_ENCODED_SCALARS, 2 + _ENCODED_BIT_COUNT))
    for row, x in zip(rows, scalars, strict=False):
        row[:] = 1, math.asinh(x), *(int(x) >> bit & 1 for bit in range(_ENCODED_BIT_COUNT))
    return rows.ravel()


@dataclass(frozen=True)
class Language:
    """A language whose programs are lists of operation names, applied to a value in order.

    Attributes:
        operations: Maps each name to a function from a value to the next value. An operation that
            is not applicable returns None or raises ArithmeticError, LookupError or ValueError.
        sample: Draws a typical input from a NumPy random generator.
        describe: Maps a value to a fixed-size feature vector for the network.
    """

    operations: Mapping[str, Callable[[Any], Any]]
    sample: Callable[[np.random.Generator], Any]
    describe: Callable[[Any], Any] = encode_value

    def __post_init__(self) -> None:
        items = self.operations.items() if isinstance(self.operations, Mapping) else ()
        if not items or not all(
            isinstance(name, str) and callable(operation) for name, operation in items
        ):
            raise OutriderError("operations must be a dictionary from names to functions.")
        if not (callable(self.sample) and callable(self.describe)):
            raise OutriderError(
                "sample must be a function of a random generator, "
                "and describe must be a function of a value."
            )

    def run(self, program: Sequence[str], value: Any) -> Any:
        """Execute a program.

        Args:
            program: Operation names, in order of execution.
            value: The input. It is not modified.

        Returns:
            The output, or None if an operation is not applicable.
        """
        for name in program:
            if name not in self.operations:
                raise make_unknown_name_error("operation", name, self.operations)
            value = _try_operation(self.operations[name], copy.deepcopy(value))
        return value


class MemoizingInterpreter:
    """Interns equal values under one id, so that each operation runs at most once per value."""

    def __init__(self, language: Language) -> None:
        self.language, self._operations = language, [*language.operations.values()]
        self.values: list[Any] = []
        self._value_ids: dict[Hashable, int] = {}
        self._mutable_ids: set[int] = set()
        self._results: dict[tuple[int, int], int | None] = {}
        self._features: dict[int, np.ndarray] = {}
        self._feature_count: int | None = None

    def intern_value(self, value: Any) -> int:
        try:
            value_id = self._value_ids.setdefault(value, len(self.values))
        except TypeError:
            value_id = self._value_ids.setdefault(_to_hashable(value), len(self.values))
            self._mutable_ids.add(value_id)
        if value_id == len(self.values):
            self.values.append(value)
        return value_id

    def run_program(self, program: Sequence[int], value_id: int | None) -> int | None:
        for operation in program:
            if value_id is None:
                break
            if (key := (operation, value_id)) not in self._results:
                value = self.values[value_id]
                value = copy.deepcopy(value) if value_id in self._mutable_ids else value
                result = _try_operation(self._operations[operation], value)
                self._results[key] = None if result is None else self.intern_value(result)
            value_id = self._results[key]
        return value_id

    def apply_operation(self, operation: int, state: ProgramState) -> ProgramState | None:
        results = tuple(self.run_program((operation,), value_id) for value_id in state)
        return None if None in results else results  # type: ignore[return-value]

    def get_features(self, value_id: int) -> np.ndarray:
        if value_id not in self._features:
            raw_features = self.language.describe(self.values[value_id])
            name, size = "The return value of describe", self._feature_count
            features = parse_finite_array(name, raw_features, size).ravel().astype(np.float32)
            self._features[value_id], self._feature_count = features, len(features)
        return self._features[value_id]


def _try_operation(operation: Callable[[Any], Any], value: Any) -> Any:
    try:
        return None if value is None else operation(value)
    except ArithmeticError, LookupError, ValueError:
        return None


def _to_hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _to_hashable(item)) for key, item in value.items())
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(_to_hashable, value))
    if not isinstance(value, Hashable):
        raise OutriderError(f"Values must be hashable, lists or arrays, got {value!r:.60}.")
    return value


def _iterate_scalars(value: Any) -> Iterator[float]:
    if isinstance(value, str):
        yield from map(ord, value)
    elif np.iterable(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_scalars(item)
    elif isinstance(value, int | float | np.number | np.bool_):
        yield min(max(value, -(2**53)), 2**53)  # type: ignore[misc]
    else:
        raise OutriderError(
            f"The language needs a describe function for values such as {value!r:.60}."
        )
