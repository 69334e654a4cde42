"""Training of a small network for 1 epoch on a rollout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from outrider.core.interfaces import Component
from outrider.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.networks.optimizer import FlatOptimizer, make_adam


class ModelTrainState(NamedTuple):
    params: Any
    optimizer_state: Any


class OptimizerConfig(Component):
    """Adam settings for 1 epoch per rollout. Each minibatch is strided across the whole rollout.

    Attributes:
        learning_rate: Adam learning rate.
        batch_size: Approximate minibatch size.
        weight_decay: Weight decay coefficient.
    """

    learning_rate: PositiveFloat = 1e-3
    batch_size: PositiveInt = 256
    weight_decay: NonNegativeFloat = 0.0

    @property
    def _optimizer(self) -> FlatOptimizer:
        return make_adam(self.learning_rate, weight_decay=self.weight_decay)

    def init(self, params: Any) -> ModelTrainState:
        return ModelTrainState(params, self._optimizer.init(params))

    def train_epoch(
        self, state: ModelTrainState, compute_loss: Callable[..., Array], *data: Any
    ) -> ModelTrainState:
        """Minimize the mean of `compute_loss(params, *batch)`. `data` are pytrees [rows, ...]."""

        def train_step(state: ModelTrainState, batch: Any) -> tuple[ModelTrainState, None]:
            params, optimizer_state, _ = self._optimizer.apply_gradient_step(
                lambda params: (compute_loss(params, *batch).mean(), None), *state
            )
            return ModelTrainState(params, optimizer_state), None

        row_count = len(jax.tree.leaves(data)[0])
        batch_count = max(1, row_count // self.batch_size)
        batch_size = row_count // batch_count

        def split_batches(array: Array) -> Array:
            rows = array[: batch_count * batch_size]
            return rows.reshape(batch_size, batch_count, *array.shape[1:]).swapaxes(0, 1)

        return jax.lax.scan(train_step, state, jax.tree.map(split_batches, data))[0]
