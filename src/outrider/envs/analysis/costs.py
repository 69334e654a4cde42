"""Coarse simulator cost classes, the only route by which wall time affects training results."""

from typing import Literal, NamedTuple

type CostClass = Literal["fast", "medium", "slow", "very_slow"]
# Protection against interference: none, one process per instance, or a single instance.
type Isolation = Literal["none", "process", "single"]


class CostProfile(NamedTuple):
    """Thresholds and budgets of a cost class.

    A simulator belongs to the slowest class for which it reaches either `min_*` threshold.
    """

    min_setup_seconds: float  # construction plus the first reset
    min_step_seconds: float
    instance_limit: int | None  # keeps the total construction time under about 10 s
    probe_steps: int
    restore_check_starts: int
    restore_check_steps: int  # per episode


COST_CLASSES: dict[CostClass, CostProfile] = {
    "fast": CostProfile(0.0, 0.0, None, 512, 12, 96),
    "medium": CostProfile(0.05, 0.002, 16, 512, 4, 64),
    "slow": CostProfile(0.6, 0.015, 4, 128, 2, 24),
    "very_slow": CostProfile(3.0, 0.3, 1, 128, 2, 24),
}
ISOLATION_LIMITS: dict[Isolation, int | None] = {"none": None, "process": 8, "single": 1}


def classify_cost(setup_seconds: float, step_seconds: float) -> CostClass:
    return [
        name
        for name, profile in COST_CLASSES.items()
        if setup_seconds >= profile.min_setup_seconds or step_seconds >= profile.min_step_seconds
    ][-1]
