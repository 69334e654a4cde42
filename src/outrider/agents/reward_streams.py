"""The reward streams that a learner receives: the normalized task reward, and the bonuses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.agents.bonus_schedule import BonusScheduleState, BonusWeightSchedule
from outrider.bonuses.bonus import Bonus
from outrider.core.baseline_reward import compute_baseline_reward
from outrider.core.interfaces import Component, InitContext
from outrider.core.learner_interfaces import RewardStreamParams
from outrider.core.returns import compute_forward_discounted_sums
from outrider.core.types import ArrayLike, Metrics, Rollout
from outrider.core.validation import Discount

_MIN_SCALE = 1e-20
_REWARD_EMA_DECAY = 0.8  # smooths reported metrics only


class RewardStreamsState(NamedTuple):
    baseline_reward: ArrayLike  # the typical reward in the random-policy rollout
    running_return: ArrayLike  # [num_envs]: discounted reward sum of the current episode
    max_abs_return: ArrayLike  # maximum of |running_return| so far
    has_negative_reward: ArrayLike  # whether any centered task reward was negative
    bonuses: list[Any]
    bonus_schedule: BonusScheduleState
    mean_abs_rewards: ArrayLike  # [streams]: moving average of |reward|


class Rewards(Component):
    """Normalizes the task reward, as stream 0, and adds one stream per bonus.

    The baseline reward c is subtracted from every step, and c * discount / (1 - discount)
    additionally from a terminal step. This lowers every value by c / (1 - discount), so the optimal
    policy is unchanged. Values are then divided by the largest absolute discounted return so far.
    "-1 until the goal", "0 until the goal" and their positive multiples thus become the same
    problem.

    Attributes:
        discount: Discount factor of the task stream.
        bonuses: The intrinsic rewards, each with its own weight and discount.
        bonus_schedule: Raises the bonus weights while the task reward has plateaued.
        should_subtract_baseline: If False, c is 0. The terminal correction is large, and slows
            learning where rewards are dense and early episodes are short.
    """

    discount: Discount = 0.99
    bonuses: tuple[Bonus, ...] = ()
    bonus_schedule: BonusWeightSchedule = BonusWeightSchedule()
    should_subtract_baseline: bool = True

    @property
    def stream_count(self) -> int:
        return 1 + len(self.bonuses)

    def init(self, context: InitContext) -> RewardStreamsState:
        baseline_reward = compute_baseline_reward(context.probe_rollout)
        return RewardStreamsState(
            baseline_reward=np.float32(baseline_reward if self.should_subtract_baseline else 0),
            running_return=np.zeros(context.num_envs, np.float32),
            max_abs_return=np.float32(_MIN_SCALE),
            has_negative_reward=np.False_,
            bonuses=[bonus.init(context) for bonus in self.bonuses],
            bonus_schedule=self.bonus_schedule.init(),
            mean_abs_rewards=np.zeros(self.stream_count, np.float32),
        )

    def compute_rewards(
        self, state: RewardStreamsState, rollout: Rollout
    ) -> tuple[RewardStreamsState, Array]:
        """Return the updated state, and the rollout's rewards [time, num_envs, streams]."""
        outcome = rollout.outcome
        task_reward = self.center_task_reward(state, outcome.reward, outcome.terminated)
        returns = compute_forward_discounted_sums(
            state.running_return, task_reward, self.discount * ~rollout.percept.first
        )
        bonuses_and_states = zip(self.bonuses, state.bonuses, strict=True)
        bonus_outputs = [
            bonus.compute_reward(bonus_state, rollout) for bonus, bonus_state in bonuses_and_states
        ]
        reward = jnp.stack([task_reward, *(reward for _, reward in bonus_outputs)], -1)
        new_contribution = (1 - _REWARD_EMA_DECAY) * jnp.abs(reward).mean((0, 1))
        schedule_state = self.bonus_schedule.update(
            state.bonus_schedule, task_reward, returns.max()
        )
        state = _update_reward_range(state, task_reward, returns)._replace(
            running_return=returns[-1],
            bonuses=[bonus_state for bonus_state, _ in bonus_outputs],
            bonus_schedule=schedule_state,
            mean_abs_rewards=_REWARD_EMA_DECAY * state.mean_abs_rewards + new_contribution,
        )
        return state, reward

    def get_metrics(self, state: RewardStreamsState) -> Metrics:
        """Return the mean absolute task reward and bonus, weighted as in the behavior policy."""
        if not self.bonuses:
            return {}
        streams = self.get_stream_params(state)
        weighted_magnitudes = state.mean_abs_rewards * streams.weight / streams.scale
        return {"task_reward": weighted_magnitudes[0], "bonus": weighted_magnitudes[1:].sum()}

    def center_task_reward(
        self, state: RewardStreamsState, reward: Array, terminated: Array
    ) -> Array:
        """Subtract the baseline reward and, where `terminated`, the terminal correction."""
        terminal_correction = state.baseline_reward * self.discount / (1 - self.discount)
        return reward - state.baseline_reward - terminated * terminal_correction

    def update_scale_for_relabeling(
        self, state: RewardStreamsState, reward: Array, terminated: Array
    ) -> RewardStreamsState:
        """Raise the scale to cover relabeled rewards, repeated indefinitely unless terminal."""
        task_reward = self.center_task_reward(state, reward, terminated)
        returns = jnp.where(terminated, task_reward, task_reward / (1 - self.discount))
        return _update_reward_range(state, task_reward, returns)

    def has_reward_signal(self, state: RewardStreamsState) -> Array:
        """Return True if there is a bonus, or any centered task reward has been nonzero."""
        return jnp.asarray(state.max_abs_return > _MIN_SCALE) | bool(self.bonuses)

    def get_stream_params(self, state: RewardStreamsState) -> RewardStreamParams:
        """Return the current discount, scale, weight and value bound of each stream."""
        boost_factor = self.bonus_schedule.get_weight_factor(state.bonus_schedule)
        return RewardStreamParams(
            discount=jnp.array([self.discount, *(bonus.discount for bonus in self.bonuses)]),
            scale=jnp.array([state.max_abs_return, *(1.0 for _ in self.bonuses)]),
            weight=jnp.array([1.0, *(boost_factor * bonus.weight for bonus in self.bonuses)]),
            min_value=jnp.where(
                state.has_negative_reward | (np.arange(self.stream_count) > 0), -np.inf, 0.0
            ),
            is_reward_constant=state.max_abs_return <= _MIN_SCALE,
        )


def _update_reward_range(
    state: RewardStreamsState, task_reward: Array, returns: Array
) -> RewardStreamsState:
    return state._replace(
        max_abs_return=jnp.maximum(state.max_abs_return, jnp.abs(returns).max()),
        has_negative_reward=state.has_negative_reward | (task_reward < 0).any(),
    )
