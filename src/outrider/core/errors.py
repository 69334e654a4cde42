"""Exception classes, and constructors for common error messages."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class OutriderError(Exception):
    """Invalid input. The message states the cause and the fix."""


class WorkerLostError(OutriderError):
    """A cluster worker died. The environments of its replacement must be reset."""


class SnapshotError(OutriderError):
    """A snapshot could not be saved or loaded. The state can still be reached by replay."""


def format_error(error: BaseException) -> str:
    """Return an `OutriderError`'s message, or the traceback of any other exception.

    Other exceptions usually come from the environment, whose author needs the traceback.
    """
    if isinstance(error, OutriderError):
        return str(error)
    return "".join(traceback.format_exception(error))


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> OutriderError:
    """Build the error for an unknown `name`, suggesting the closest of `valid_names`."""
    names_by_lowercase = {option.lower(): option for option in valid_names}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=3, cutoff=0.6)
    if matches:
        hint = f" Did you mean {' or '.join(names_by_lowercase[option] for option in matches)}?"
    elif len(names_by_lowercase) <= 40:
        hint = f" Choose from: {', '.join(sorted(names_by_lowercase.values()))}."
    else:
        hint = ""
    return OutriderError(f"Unknown {kind} {name!r}.{hint}")


def make_missing_extra_error(extra: str, purpose: str) -> OutriderError:
    return OutriderError(
        f"{purpose} needs the '{extra}' extra. "
        f'In a clone of Outrider, run: pip install ".[{extra}]"'
    )


def make_conflict_error(name: str, first: object, second: object) -> OutriderError:
    return OutriderError(
        f"{name} is given twice, as {first!r} and as {second!r}. Pass one value. To compare "
        "values, run the command once for each."
    )
