"""Normalizers, which convert novelty into intrinsic rewards."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import Component, InitContext
from outrider.core.returns import compute_forward_discounted_sums
from outrider.core.running_statistics import RunningMeanStd
from outrider.core.types import ArrayLike
from outrider.core.validation import Discount, PositiveFloat, PositiveInt


class Normalizer(Component):
    """Converts novelty into intrinsic rewards."""

    @abstractmethod
    def init(self, context: InitContext) -> Any: ...

    @abstractmethod
    def normalize_novelty(
        self, state: Any, novelty: Array, is_first: Array, discount: float
    ) -> tuple[Any, Array]:
        """Update the statistics, and convert the novelty of 1 rollout.

        Args:
            state: The state from `init` or from the previous call.
            novelty: Novelty [time, num_envs].
            is_first: Whether each step starts an episode [time, num_envs].
            discount: Discount factor of the reward stream.

        Returns:
            The new state, and the rewards [time, num_envs].
        """


class NormalizerState(NamedTuple):
    novelty_statistics: RunningMeanStd
    return_statistics: RunningMeanStd
    running_return: ArrayLike  # [num_envs]: the forward discounted sum of rewards

    @classmethod
    def create_empty(cls, num_envs: int) -> NormalizerState:
        return cls(
            RunningMeanStd.make_empty(), RunningMeanStd.make_empty(), np.zeros(num_envs, np.float32)
        )

    def update_returns(self, reward: Array, discount: float, window_size: int) -> NormalizerState:
        returns = compute_forward_discounted_sums(
            self.running_return, reward, jnp.full_like(reward, discount)
        )
        statistics = self.return_statistics.update(returns.ravel(), window_size)
        return NormalizerState(self.novelty_statistics, statistics, returns[-1])


class ReturnNormaliser(Normalizer):
    """Divides novelty by the running standard deviation of its forward discounted sum.

    Attributes:
        should_center: Whether to subtract the mean novelty first. An always positive bonus rewards
            survival, and therefore avoiding a goal that terminates the episode.
        window_size: Number of recent steps that the statistics cover.
    """

    should_center: bool = True
    window_size: PositiveInt = 50_000

    def init(self, context: InitContext) -> NormalizerState:
        return NormalizerState.create_empty(context.num_envs)

    def normalize_novelty(
        self, state: NormalizerState, novelty: Array, is_first: Array, discount: float
    ) -> tuple[NormalizerState, Array]:
        statistics = state.novelty_statistics.update(novelty.ravel(), self.window_size)
        if self.should_center:
            novelty = novelty - statistics.mean
        state = state._replace(novelty_statistics=statistics)
        state = state.update_returns(novelty, discount, self.window_size)
        # The second term prevents amplifying the rounding error of a constant novelty.
        return state, novelty / (state.return_statistics.std + 1e-3 * jnp.abs(statistics.mean))


class Standardiser(Normalizer):
    """Converts novelty to z-scores over a short window, then scales their discounted sum.

    A learned estimator's mean can decrease 1000-fold within a few rollouts. Subtracting a long-run
    mean would give all later steps nearly the same negative reward, which hides the differences
    between states.

    Attributes:
        novelty_window_size: Steps before the current rollout that the z-score statistics cover.
        window_size: Steps that the statistics of the discounted sum cover.
    """

    novelty_window_size: PositiveInt = 512
    window_size: PositiveInt = 50_000

    def init(self, context: InitContext) -> NormalizerState:
        return NormalizerState.create_empty(context.num_envs)

    def normalize_novelty(
        self, state: NormalizerState, novelty: Array, is_first: Array, discount: float
    ) -> tuple[NormalizerState, Array]:
        statistics = state.novelty_statistics.update(novelty.ravel(), self.novelty_window_size)
        novelty = (novelty - statistics.mean) / (statistics.std + 1e-3 * jnp.abs(statistics.mean))
        state = state._replace(novelty_statistics=statistics)
        state = state.update_returns(novelty, discount, self.window_size)
        return state, novelty / jnp.maximum(state.return_statistics.std, 1)


class DifferenceNormalizer(Normalizer):
    """Normalizes novelty[t] - previous_novelty_weight * novelty[t - 1].

    This moves the reward for a novel region to the step that enters it. A critic has no estimate
    for a new state. If much novelty followed that state, the first action tried would get a
    positive advantage, and a policy without an entropy bonus would try no other.

    Attributes:
        inner_normalizer: The normalizer applied to the difference.
        previous_novelty_weight: Weight of the previous step's novelty.
    """

    inner_normalizer: Normalizer = Standardiser()
    previous_novelty_weight: Discount = 0.6

    def init(self, context: InitContext) -> tuple[Any, ArrayLike]:
        return self.inner_normalizer.init(context), np.zeros(context.num_envs, np.float32)

    def normalize_novelty(
        self, state: tuple[Any, Array], novelty: Array, is_first: Array, discount: float
    ) -> tuple[tuple[Any, Array], Array]:
        shifted_novelty = jnp.concatenate([state[1][None], novelty[:-1]])
        previous_novelty = jnp.where(is_first, novelty, shifted_novelty)
        inner_state, reward = self.inner_normalizer.normalize_novelty(
            state[0], novelty - self.previous_novelty_weight * previous_novelty, is_first, discount
        )
        return (inner_state, novelty[-1]), reward


class OptimisticPPOState(NamedTuple):
    discounted_novelty_sum: ArrayLike  # over recent episodes, exponentially decayed
    episode_count: ArrayLike
    cumulative_discount: ArrayLike  # [num_envs]: discount^t at episode step t


class OptimisticPPONormalizer(Normalizer):
    """Divides novelty by sqrt(eta + c), where eta is its discounted sum over an episode.

    The stream's advantage is then the gradient of 2 sqrt(eta + c), as Optimistic PPO requires.
    Deviation from the paper: eta is a mean over recent episodes, not a critic's estimate.

    Attributes:
        uncertainty_offset: The constant c.
        uncertainty_decay: Decay per rollout of the earlier episodes' weight in eta.
    """

    uncertainty_offset: PositiveFloat = 0.01
    uncertainty_decay: Discount = 0.9

    def init(self, context: InitContext) -> OptimisticPPOState:
        return OptimisticPPOState(
            np.float32(0), np.float32(0), np.zeros(context.num_envs, np.float32)
        )

    def normalize_novelty(
        self, state: OptimisticPPOState, novelty: Array, is_first: Array, discount: float
    ) -> tuple[OptimisticPPOState, Array]:
        cumulative_discount = compute_forward_discounted_sums(
            state.cumulative_discount, is_first.astype(jnp.float32), discount * ~is_first
        )
        rollout_sum = (cumulative_discount * novelty).sum()
        novelty_sum = self.uncertainty_decay * state.discounted_novelty_sum + rollout_sum
        episode_count = self.uncertainty_decay * state.episode_count + is_first.sum()
        eta = novelty_sum / jnp.maximum(episode_count, 1)
        state = OptimisticPPOState(novelty_sum, episode_count, cumulative_discount[-1])
        return state, novelty / jnp.sqrt(eta + self.uncertainty_offset)
