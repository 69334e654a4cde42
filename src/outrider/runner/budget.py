"""The step and time budget of a run."""

import math
import time
from dataclasses import dataclass

from outrider.config.run_config import RunConfig

_DEFAULT_SECONDS = 600.0
EVALUATION_FRACTION = 0.23  # of `max_seconds`; below 0.25 to allow for a step that overruns
_SETUP_FRACTION = 0.5
_OVERRUN_FRACTION, _OVERRUN_SECONDS = 0.05, 3.0
_MIN_SETUP_SECONDS = 1.0


@dataclass(frozen=True)
class Budget:
    """Limits on steps and seconds. All times are `time.perf_counter` values."""

    max_steps: float
    max_seconds: float
    start_time: float  # the start of this call, minus `previous_seconds`
    description: str
    previous_seconds: float = 0.0  # elapsed before the checkpoint, in a resumed run

    @classmethod
    def from_config(
        cls, config: RunConfig, start_time: float, previous_seconds: float = 0.0
    ) -> Budget:
        steps, seconds = config.steps, config.seconds
        parts = [f"{steps:,} steps"] if steps else []
        parts += [f"{seconds:g} s"] if seconds else []
        description = " or ".join(parts)
        if not parts:
            seconds, description = previous_seconds + _DEFAULT_SECONDS, "600 s (the default)"
        start_time -= previous_seconds
        return cls(
            steps or math.inf, seconds or math.inf, start_time, description, previous_seconds
        )

    def __str__(self) -> str:
        return self.description

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    @property
    def end_time(self) -> float:
        return self.start_time + self.max_seconds

    @property
    def evaluation_seconds(self) -> float:
        """The total for all evaluations.

        It grows with `elapsed_seconds`, because imports and compilation may exceed a very short
        budget.
        """
        return EVALUATION_FRACTION * max(self.max_seconds, self.elapsed_seconds)

    @property
    def hard_end_time(self) -> float:
        """The time at which all work is aborted. A resumed run always has time to evaluate."""
        call_seconds = max(self.max_seconds - self.previous_seconds, self.max_seconds / 4)
        call_start_time = self.start_time + self.previous_seconds
        return call_start_time + (1 + _OVERRUN_FRACTION) * call_seconds + _OVERRUN_SECONDS

    def get_stop_reason(self, step_count: int, reserved_seconds: float = 0.0) -> str | None:
        """Return "steps" or "seconds" if that limit is reached, else None."""
        if step_count >= self.max_steps:
            return "steps"
        return "seconds" if self.elapsed_seconds + reserved_seconds >= self.max_seconds else None


def get_setup_end_time(budget: Budget | None) -> float:
    """Return the deadline for probing the environment, which may use half of the budget."""
    if budget is None:
        return math.inf
    earliest_end_time = time.perf_counter() + _MIN_SETUP_SECONDS
    return max(budget.start_time + _SETUP_FRACTION * budget.max_seconds, earliest_end_time)
