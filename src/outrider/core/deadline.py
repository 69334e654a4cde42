"""The deadline for environment work, set by a time budget or by a signal.

Every construction, reset and step of an environment checks the current deadline, as does waiting
for compilation. Times are `time.perf_counter` values.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class DeadlineExceeded(BaseException):
    """Derives from `BaseException`, so an environment's `except Exception` does not catch it."""


class Deadline:
    def __init__(self, hard_time: float = math.inf) -> None:
        self.hard_time = hard_time  # after this, a running environment call is interrupted
        self.step_count = 0  # summed over environments, so that aborted work is counted
        self._limit_time = self._cancel_time = math.inf

    @property
    def remaining_seconds(self) -> float:
        return min(self._limit_time, self._cancel_time, self.hard_time) - time.perf_counter()

    @property
    def is_cancelled(self) -> bool:
        return self._cancel_time < math.inf

    def check(self) -> None:
        now = time.perf_counter()
        if now > self._limit_time or now > self._cancel_time or now > self.hard_time:
            raise DeadlineExceeded

    def cancel(self, grace_seconds: float) -> None:
        self._cancel_time = time.perf_counter() + grace_seconds

    @contextmanager
    def limit(self, end_time: float, is_hard: bool = False) -> Iterator[None]:
        """Lower the deadline to at most `end_time` within the block."""
        previous = self._limit_time, self.hard_time
        self._limit_time = min(self._limit_time, end_time)
        self.hard_time = min(self.hard_time, end_time if is_hard else math.inf)
        try:
            yield
        finally:
            self._limit_time, self.hard_time = previous


_CURRENT: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def get_deadline() -> Deadline:
    """Return the current deadline. Outside `use_deadline`, it never expires."""
    return _CURRENT.get() or Deadline()


@contextmanager
def use_deadline(deadline: Deadline) -> Iterator[Deadline]:
    with _CURRENT.set(deadline):
        yield deadline
