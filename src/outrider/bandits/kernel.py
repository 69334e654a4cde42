"""Contextual bandits whose mean rewards are smooth functions of the context."""

from typing import Any

import numpy as np

from outrider.bandits.selection_rules import ArmEstimate, ArmSelector, SelectionRule
from outrider.core.errors import OutriderError
from outrider.core.validation import (
    PositiveFloat,
    PositiveInt,
    check_value,
    parse_finite_array,
    parse_float,
    parse_index,
)

_CAPACITY_INCREMENT = 32  # pulls per arm by which the arrays grow


class KernelBandit:
    """A contextual bandit with Gaussian-kernel ridge regression for each arm.

    Rewards are standardized over all arms. A step costs O(arms * n^2), where n is the pull count of
    the most pulled arm.

    Args:
        arms: The number of arms.
        lengthscale: The kernel's length scale: a scalar, or one value per context feature.
        rule: The arm selection rule: "ucb", "thompson" or "epsilon".
        level: The exploration level of `rule`, as for `Bandit`. None selects the default.
        ridge: The noise variance, as a fraction of the variance of all rewards.
        seed: The seed for arm selection.
    """

    def __init__(
        self,
        arms: int,
        lengthscale: Any,
        rule: SelectionRule = "ucb",
        level: float | None = None,
        *,
        ridge: float = 0.1,
        seed: int = 0,
    ) -> None:
        check_value("arms", arms, PositiveInt)
        check_value("ridge", ridge, PositiveFloat)
        self._lengthscale = parse_finite_array("lengthscale", lengthscale).ravel()
        self._ridge = ridge
        check_value("lengthscale", float(self._lengthscale.min(initial=np.inf)), PositiveFloat)
        self._selector, self._pull_counts = ArmSelector(rule, level, seed), np.zeros(arms, int)
        self._context_size = len(self._lengthscale) if len(self._lengthscale) > 1 else None
        self._contexts = np.zeros((arms, 0, 1))
        # Per arm, the inverse of the Cholesky factor of K + ridge * I.
        self._inverse_cholesky = np.zeros((arms, 0, 0))
        self._rewards = np.zeros((arms, 0))

    @property
    def step_count(self) -> int:
        """The number of observed pulls."""
        return int(self._pull_counts.sum())

    def choose(self, context: Any) -> int:
        """Return the index of the arm to pull for `context`, a scalar or [features]."""
        return self._selector(self.estimate(context), self.step_count)

    def observe(self, arm: int, reward: float, context: Any) -> None:
        """Update the model with one pull.

        Args:
            arm: The index of the pulled arm.
            reward: The observed reward.
            context: The context of the pull, a scalar or [features].
        """
        arm, reward = parse_index("arm", arm, len(self._pull_counts)), parse_float("reward", reward)
        scaled_context, row = self._parse_context(context), self._pull_counts[arm]
        if row == self._rewards.shape[1]:
            no_padding, padding = (0, 0), (0, _CAPACITY_INCREMENT)
            self._contexts = np.pad(
                self._contexts + 0 * scaled_context, (no_padding, padding, no_padding)
            )
            self._inverse_cholesky = np.pad(self._inverse_cholesky, (no_padding, padding, padding))
            self._rewards = np.pad(self._rewards, (no_padding, padding))
        whitened_kernel = self._compute_whitened_kernel(scaled_context, arm)
        unit_row = np.eye(1, len(whitened_kernel), row)[0]
        new_row = unit_row - whitened_kernel @ self._inverse_cholesky[arm]
        variance = self._ridge + max(1 - whitened_kernel @ whitened_kernel, 0)
        self._inverse_cholesky[arm, row] = new_row / np.sqrt(variance)
        self._contexts[arm, row], self._rewards[arm, row] = scaled_context, reward
        self._pull_counts[arm] += 1

    def recommend(self, context: Any) -> int:
        """Return the arm with the highest estimated mean reward for `context`."""
        return int(self.estimate(context).mean.argmax())

    def estimate(self, context: Any) -> ArmEstimate:
        """Return each arm's posterior mean and standard deviation for `context`."""
        whitened_kernel = self._compute_whitened_kernel(self._parse_context(context), slice(None))
        rewards = self._rewards[np.arange(self._rewards.shape[1]) < self._pull_counts[:, None]]
        reward_mean, reward_std = (
            (rewards.mean(), rewards.std() or 1.0) if rewards.size else (0.0, 1.0)
        )
        centered_rewards = (self._rewards - reward_mean)[..., None]
        whitened_rewards = (self._inverse_cholesky @ centered_rewards)[..., 0]
        deviation = reward_std * np.sqrt(np.maximum(1 - (whitened_kernel**2).sum(-1), 0))
        mean = reward_mean + (whitened_kernel * whitened_rewards).sum(-1)
        return ArmEstimate(mean, deviation, self._pull_counts > 0)

    def _compute_whitened_kernel(self, scaled_context: np.ndarray, arms: int | slice) -> np.ndarray:
        kernel = np.exp(-((self._contexts[arms] - scaled_context) ** 2).sum(-1, keepdims=True) / 2)
        return (self._inverse_cholesky[arms] @ kernel)[..., 0]

    def _parse_context(self, context: Any) -> np.ndarray:
        if context is None:
            raise OutriderError(
                "A kernel bandit requires a context, not None. Otherwise use Bandit."
            )
        scaled_context = parse_finite_array("context", context, self._context_size).ravel()
        self._context_size = len(scaled_context)
        return scaled_context / self._lengthscale


class ContextualGap(KernelBandit):
    """Best-arm identification that minimizes simple regret (Deshmukh et al., 2019).

    It ignores the rewards that it forgoes while exploring.

    Args:
        arms: The number of arms.
        lengthscale: The kernel's length scale: a scalar, or one value per context feature.
        width: The half-width of each arm's confidence interval, in standard deviations.
        ridge: The noise variance, as a fraction of the variance of all rewards.
        seed: The seed for the order of the initial pulls.
    """

    def __init__(
        self, arms: int, lengthscale: Any, width: float = 1.0, *, ridge: float = 0.1, seed: int = 0
    ) -> None:
        check_value("width", width, PositiveFloat)
        super().__init__(arms, lengthscale, ridge=ridge, seed=seed)
        self._width = width

    def choose(self, context: Any) -> int:
        """Return an unpulled arm, or else the more uncertain of the two `select_gap_arms`."""
        mean, deviation, is_pulled = estimate = self.estimate(context)
        if not is_pulled.all():
            return self._selector(estimate, self.step_count)
        return max(select_gap_arms(mean, self._width * deviation), key=lambda arm: deviation[arm])

    def recommend(self, context: Any) -> int:
        """Return the arm with the smallest gap for `context`."""
        mean, deviation, _ = self.estimate(context)
        return select_gap_arms(mean, self._width * deviation)[0]


def select_gap_arms(mean: np.ndarray, margin: np.ndarray) -> tuple[int, int]:
    """Return the arm with the smallest gap, and the other arm with the highest upper bound.

    An arm's gap is the highest upper bound among the other arms, minus its own lower bound. The
    bounds are `mean` +- `margin`, both [arms].
    """
    upper_bounds = mean + margin
    first, second = np.resize(np.argsort(-upper_bounds, kind="stable"), 2)
    challengers = np.where(np.arange(len(mean)) == first, second, first)
    best_arm = (upper_bounds[challengers] - (mean - margin)).argmin()
    return int(best_arm), int(challengers[best_arm])
