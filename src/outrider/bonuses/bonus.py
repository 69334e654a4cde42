"""`Bonus`, which combines a novelty estimator with a normalizer, and products of estimators."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from outrider.bonuses.normalizers import Normalizer, ReturnNormaliser
from outrider.core.interfaces import Component, InitContext, Measure
from outrider.core.types import Rollout
from outrider.core.validation import Discount, NonNegativeFloat


class NoveltyProduct(Measure):
    """The product of several novelty estimates, such as an episodic and a lifelong one.

    Attributes:
        factors: The estimators to multiply.
    """

    factors: tuple[Measure, ...]

    def init(self, context: InitContext) -> list[Any]:
        return [factor.init(context) for factor in self.factors]

    def score(self, state: list[Any], rollout: Rollout) -> tuple[list[Any], Array]:
        pairs = zip(self.factors, state, strict=True)
        results = [factor.score(factor_state, rollout) for factor, factor_state in pairs]
        states, scores = zip(*results, strict=True)
        return list(states), jnp.stack(scores).prod(0)


class Bonus(Component):
    """An intrinsic reward stream.

    Attributes:
        measure: The novelty estimator.
        normalizer: Converts novelty into rewards.
        weight: Weight of the stream. At 1, the standard deviation of its returns is about the
            magnitude of the task's best return.
        discount: Discount factor of the stream.
    """

    measure: Measure
    normalizer: Normalizer = ReturnNormaliser()
    weight: NonNegativeFloat = 0.1
    discount: Discount = 0.99

    def init(self, context: InitContext) -> tuple[Any, Any]:
        return self.measure.init(context), self.normalizer.init(context)

    def compute_reward(
        self, state: tuple[Any, Any], rollout: Rollout
    ) -> tuple[tuple[Any, Any], Array]:
        """Update on `rollout`, and return (state, unweighted rewards [time, num_envs])."""
        measure_state, novelty = self.measure.score(state[0], rollout)
        is_first = rollout.percept.first
        normalizer_state, reward = self.normalizer.normalize_novelty(
            state[1], novelty, is_first, self.discount
        )
        return (measure_state, normalizer_state), reward
