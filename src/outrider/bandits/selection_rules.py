"""Epsilon-greedy, UCB and Thompson arm selection, for NumPy and JAX arrays."""

import math
from typing import Literal, NamedTuple

import numpy as np

from outrider.core.types import ArrayLike
from outrider.core.validation import Fraction, NonNegativeFloat, NonNegativeInt, check_value

SelectionRule = Literal["epsilon", "ucb", "thompson"]


class ArmEstimate(NamedTuple):
    """Estimates of the arms' mean rewards.

    Attributes:
        mean: The posterior mean, [..., arms].
        deviation: The posterior standard deviation of the mean, [..., arms].
        is_pulled: Whether the arm has been pulled, [..., arms].
    """

    mean: ArrayLike
    deviation: ArrayLike
    is_pulled: ArrayLike


def select_arm(
    rule: SelectionRule,
    level: ArrayLike,
    estimate: ArmEstimate,
    uniform_sample: ArrayLike,
    noise: ArrayLike,
) -> ArrayLike:
    """Return an unpulled arm if there is one, and otherwise the arm that `rule` selects.

    `uniform_sample` is a scalar in [0, 1), and `noise` is standard normal, [arms].
    """
    mean, deviation, is_pulled = estimate
    if rule == "epsilon":
        scores = (uniform_sample < level) * noise + (uniform_sample >= level) * mean
    else:
        scores = mean + level * deviation * (noise if rule == "thompson" else 1)
    # Break ties by `noise`, because a fixed order would never select the last of equal arms.
    is_candidate = (scores == scores.max()) & is_pulled.all() | ~is_pulled
    return (noise + 100 * is_candidate).argmax()


class ArmSelector:
    """Applies `rule` at `level`, by default 0.1 (epsilon), sqrt(2 ln t) (UCB) or 1 (Thompson)."""

    def __init__(self, rule: SelectionRule, level: float | None, seed: int) -> None:
        check_value("rule", rule, SelectionRule)
        check_value(
            "level", level, Fraction | None if rule == "epsilon" else NonNegativeFloat | None
        )
        check_value("seed", seed, NonNegativeInt)
        self.rule, self.level, self._rng = rule, level, np.random.default_rng(seed)

    def __call__(self, estimate: ArmEstimate, step_count: int) -> int:
        default_levels = {
            "epsilon": 0.1,
            "ucb": math.sqrt(2 * math.log(step_count + 1)),
            "thompson": 1.0,
        }
        level = default_levels[self.rule] if self.level is None else self.level
        samples = self._rng.random(), self._rng.standard_normal(len(estimate.mean))
        return int(select_arm(self.rule, level, estimate, *samples))
