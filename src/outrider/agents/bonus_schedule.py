"""The schedule that raises the bonus weights while the task reward has plateaued."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import Component
from outrider.core.plateau import compute_plateau_timeout
from outrider.core.types import ArrayLike
from outrider.core.validation import Fraction, PositiveFloat, PositiveInt


class BonusScheduleState(NamedTuple):
    iteration_count: ArrayLike
    plateau_iterations: ArrayLike  # since the last progress or boost timeout
    failed_boost_count: ArrayLike  # boosts that timed out without progress
    mean_reward: ArrayLike  # moving average of the task reward per step
    best_mean_reward: ArrayLike
    max_return: ArrayLike  # highest discounted return so far


class BonusWeightSchedule(Component):
    """Multiplies the bonus weights by `boost_factor` while the task reward has plateaued.

    No fixed weight suits a whole run: small negative rewards suppress exploration before the task
    reward is found, and bonuses slow exploitation afterwards. A boost ends immediately at a
    discovery, or if the mean reward improves by 2%. Otherwise it times out. A run starts boosted,
    until the first positive return or for `2 * boost_duration` iterations. An iteration is one call
    of `Agent.learn`.

    Attributes:
        boost_factor: Multiplier of the bonus weights during a boost.
        plateau_timeout_iterations: Iterations without progress before a boost starts. The timeout
            is extended by the number of iterations before the plateau, times 0.2 until a return has
            been positive.
        boost_duration: Iterations before the first boost times out. It doubles after each timeout,
            and is divided by 4 once a return has been positive.
        reward_average_rate: Weight of the latest iteration in the moving average of the reward.
        discovery_return_factor: A return above this multiple of the best so far is a discovery.
    """

    boost_factor: PositiveFloat = 100.0
    plateau_timeout_iterations: PositiveInt = 15
    boost_duration: PositiveInt = 100
    reward_average_rate: Fraction = 0.2
    discovery_return_factor: PositiveFloat = 1.5

    def init(self) -> BonusScheduleState:
        zero = np.float32(0)
        return BonusScheduleState(zero, zero, zero, zero, np.finfo(np.float32).min, zero)

    def update(
        self, state: BonusScheduleState, reward: Array, max_return: Array
    ) -> BonusScheduleState:
        """Advance the schedule by one iteration.

        Args:
            state: The current state.
            reward: The rollout's centered task rewards, [time, num_envs].
            max_return: The highest discounted return that an episode reached in the rollout.
        """
        iteration_count = state.iteration_count + 1
        ema_rate = jnp.maximum(self.reward_average_rate, 1 / iteration_count)
        mean_reward = state.mean_reward + ema_rate * (reward.mean() - state.mean_reward)
        is_discovery = max_return > self.discovery_return_factor * state.max_return
        has_improved = mean_reward > state.best_mean_reward + 0.02 * jnp.abs(mean_reward)
        has_progressed = is_discovery | has_improved
        duration = jnp.where(state.max_return > 0, self.boost_duration / 4, self.boost_duration)
        boost_timeout = duration * 2**state.failed_boost_count
        has_timed_out = state.plateau_iterations > self._get_plateau_timeout(state) + boost_timeout
        return BonusScheduleState(
            iteration_count,
            jnp.where(has_progressed | has_timed_out, 0.0, state.plateau_iterations + 1),
            state.failed_boost_count + has_timed_out,
            mean_reward,
            # After a timeout, recovering the reward lost during the boost counts as progress.
            jnp.where(has_progressed | has_timed_out, mean_reward, state.best_mean_reward),
            jnp.maximum(state.max_return, max_return),
        )

    def get_weight_factor(self, state: BonusScheduleState) -> Array:
        """Return `boost_factor` during a boost, and 1 otherwise."""
        is_early = state.iteration_count < 2 * self.boost_duration
        is_initial_boost = (state.max_return <= 0) & is_early
        has_plateaued = state.plateau_iterations > self._get_plateau_timeout(state)
        return jnp.where(is_initial_boost | has_plateaued, self.boost_factor, 1.0)

    def _get_plateau_timeout(self, state: BonusScheduleState) -> ArrayLike:
        # Fine-tuning a policy with a positive return is slow, and a boost degrades it.
        growth_fraction = jnp.where(state.max_return > 0, 1.0, 0.2)
        last_improvement = state.iteration_count - state.plateau_iterations
        return compute_plateau_timeout(
            self.plateau_timeout_iterations, last_improvement, growth_fraction
        )
