"""Validation of user input: array arguments, and setting types annotated with valid ranges."""

import math
import numbers
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from outrider.core.errors import OutriderError, make_unknown_name_error


def parse_finite_array(name: str, value: Any, size: int | None = None) -> np.ndarray:
    """Convert `value` to a finite float64 array, or raise an `OutriderError` naming `name`.

    If `size` is given, the array must have `size` elements, and is flattened.
    """
    try:
        array = np.asarray(value, np.float64)
    except TypeError, ValueError:
        raise OutriderError(
            f"{name} must be numbers that form an array, not {value!r:.80}."
        ) from None
    if not np.isfinite(array).all():
        raise OutriderError(f"{name} must be finite, but contains {array[~np.isfinite(array)][0]}.")
    if size is not None and array.size != size:
        expected = "one number" if size == 1 else f"{size} numbers"
        raise OutriderError(f"{name} must be {expected}, not {array.size}.")
    return array if size is None else array.ravel()


def parse_float(name: str, value: Any) -> float:
    if value is None:
        raise OutriderError(f"{name} must be a number, not None.")
    return float(parse_finite_array(name, value, 1)[0])


def parse_index(name: str, value: Any, count: int) -> int:
    """Convert `value` to an integer in [0, count), or raise an `OutriderError`."""
    if (index := parse_float(name, value)) % 1 or not 0 <= index < count:
        raise OutriderError(f"{name} must be an integer from 0 to {count - 1}, not {value!r}.")
    return int(index)


class _Constraint(NamedTuple):
    description: str
    predicate: Callable[[Any], bool]


PositiveInt = Annotated[int, _Constraint("an integer of at least 1", lambda x: x >= 1)]
NonNegativeInt = Annotated[int, _Constraint("an integer of at least 0", lambda x: x >= 0)]
FloatNotNaN = Annotated[float, _Constraint("a number", lambda x: not math.isnan(x))]
PositiveFloat = Annotated[float, _Constraint("a number above 0", lambda x: 0 < x < math.inf)]
NonNegativeFloat = Annotated[
    float, _Constraint("a number of at least 0", lambda x: 0 <= x < math.inf)
]
Fraction = Annotated[float, _Constraint("a number from 0 to 1", lambda x: 0 <= x <= 1)]
Discount = Annotated[float, _Constraint("a number from 0 to below 1", lambda x: 0 <= x < 1)]


def check_fields(settings: Any) -> None:
    """Raise `OutriderError` for the first dataclass field that violates its annotation."""
    for name, hint in typing.get_type_hints(type(settings), include_extras=True).items():
        if name in settings.__dataclass_fields__:
            check_value(name, getattr(settings, name), hint)


def check_value(name: str, value: Any, hint: Any) -> None:
    hint = hint.__value__ if isinstance(hint, typing.TypeAliasType) else hint
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Union:
        if value is not None and len(arguments) == 2 and arguments[1] is type(None):
            check_value(name, value, arguments[0])
    elif origin is Annotated:
        base_type, constraint = arguments
        is_number = isinstance(value, numbers.Integral if base_type is int else numbers.Real)
        if isinstance(value, bool) or not is_number or not constraint.predicate(value):
            raise OutriderError(f"{name} must be {constraint.description}, not {value!r}.")
    elif origin is Literal:
        if value not in arguments:
            raise make_unknown_name_error(name, str(value), arguments)
    elif origin is tuple:
        check_value(name, value, tuple)
        for item in value:
            check_value(name, item, arguments[0])
    elif origin is dict:
        check_value(name, value, dict)
    elif hint is not Any and isinstance(hint, type) and not isinstance(value, hint):
        raise OutriderError(f"{name} must be of type {hint.__name__}, not {value!r}.")
