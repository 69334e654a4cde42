"""Sliding-window UCB, for non-stationary rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import Component
from outrider.core.types import ArrayLike
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveInt


class SlidingWindowState(NamedTuple):
    """The recent pulls of independent bandits, as [bandit_count, window_size], newest last."""

    arm: ArrayLike  # -1 in unused slots
    reward: ArrayLike


class SlidingWindowUCB(Component):
    """Sliding-window UCB (Garivier and Moulines, 2008), in Agent57's simplified form.

    It selects an arm that has no pull in the window, if there is one. Otherwise it selects a random
    arm with probability `epsilon`, or else the arm that maximizes
    mean reward + ucb_coefficient / sqrt(pull count).

    Attributes:
        window_size: The number of most recent pulls from which means and counts are computed.
        epsilon: The probability of selecting a random arm.
        ucb_coefficient: The weight of the confidence term.
    """

    window_size: PositiveInt = 90
    epsilon: Fraction = 0.5
    ucb_coefficient: NonNegativeFloat = 1.0

    def init(self, bandit_count: int) -> SlidingWindowState:
        shape = (bandit_count, self.window_size)
        return SlidingWindowState(np.full(shape, -1, np.int32), np.zeros(shape, np.float32))

    def record_reward(
        self, state: SlidingWindowState, arm: Array, reward: Array
    ) -> SlidingWindowState:
        pairs = zip(state, (arm, reward), strict=True)
        return SlidingWindowState(
            *(jnp.concatenate([old[:, 1:], new[:, None]], 1) for old, new in pairs)
        )

    def compute_upper_bounds(self, state: SlidingWindowState, arm_count: int) -> Array:
        """Return the bounds [bandit_count, arm_count], infinite for arms absent from the window."""
        is_pulled = state.arm[:, None] == np.arange(arm_count)[:, None]
        pull_counts, reward_sums = is_pulled.sum(-1), (is_pulled * state.reward[:, None]).sum(-1)
        bounds = reward_sums / pull_counts + self.ucb_coefficient / jnp.sqrt(pull_counts)
        return jnp.where(pull_counts > 0, bounds, jnp.inf)

    def select_arm(self, state: SlidingWindowState, arm_count: int, key: Array) -> Array:
        bounds = self.compute_upper_bounds(state, arm_count)
        samples = jax.random.uniform(key, (len(bounds), arm_count + 1))
        max_bound = bounds.max(-1, keepdims=True)
        should_explore = (samples[:, -1:] < self.epsilon) & (max_bound < jnp.inf)
        return jnp.where(should_explore | (bounds == max_bound), samples[:, :-1], -1.0).argmax(-1)
