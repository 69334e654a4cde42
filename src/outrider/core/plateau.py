"""The rule for a plateau. It depends on counts of steps, never on wall-clock time."""

from dataclasses import dataclass
from typing import Any


def compute_plateau_timeout(
    base_timeout: Any, last_improvement_step: Any, growth_fraction: Any
) -> Any:
    """Return the number of steps without improvement that count as a plateau.

    Learning slows over time, so the timeout grows by `growth_fraction` of the steps up to the last
    improvement. The arguments may be numbers or traced arrays.
    """
    return base_timeout + last_improvement_step * growth_fraction


@dataclass
class PlateauTimer:
    step_count: float = 0
    last_improvement_step: float = 0

    def restart(self) -> None:
        self.last_improvement_step = self.step_count

    def has_expired(self, base_timeout: float, growth_fraction: float = 0.0) -> bool:
        timeout = compute_plateau_timeout(base_timeout, self.last_improvement_step, growth_fraction)
        return bool(self.step_count - self.last_improvement_step >= timeout)
