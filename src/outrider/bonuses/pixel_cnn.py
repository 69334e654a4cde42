"""Pseudo-counts from a PixelCNN density model."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from outrider.bonuses.cts import compute_pseudo_count_novelty
from outrider.bonuses.networks import MLP
from outrider.bonuses.quantization import (
    GRAY_LEVELS,
    ImageQuantizer,
    ImageQuantizerState,
    get_causal_neighbors,
)
from outrider.core.interfaces import InitContext, Measure
from outrider.core.types import ArrayLike, Observation, Rollout
from outrider.core.validation import Discount, PositiveFloat, PositiveInt
from outrider.networks.distributions import select_by_index
from outrider.networks.layers import Linear


class PixelCNNNetwork(eqx.Module):
    """A masked 3x3 convolution with a per-position bias, followed by two 1x1 convolutions."""

    masked_convolution: Linear
    position_bias: ArrayLike  # [pixel_count, hidden_size]
    head: MLP

    def __init__(self, pixel_count: int, hidden_size: int, rng: np.random.Generator) -> None:
        self.masked_convolution = Linear(4 * GRAY_LEVELS, hidden_size, rng)
        self.position_bias = np.zeros((pixel_count, hidden_size), np.float32)
        self.head = MLP(hidden_size, hidden_size, GRAY_LEVELS, rng)

    def compute_log_probability(self, image: Array) -> Array:
        """Return the log-probability of 1 image [rows, columns]."""
        neighbors = [
            jax.nn.one_hot(gray_level.ravel(), GRAY_LEVELS)
            for gray_level in get_causal_neighbors(image)
        ]
        hidden = self.masked_convolution(jnp.concatenate(neighbors, -1)) + self.position_bias
        logits = self.head(jax.nn.relu(hidden))
        return select_by_index(jax.nn.log_softmax(logits), image.ravel()).sum()


class PixelCNNTrainState(NamedTuple):
    models: list[PixelCNNNetwork]  # 1 per quantized image
    mean_squared_gradient: ArrayLike  # [parameters]: moving average over frames
    update_count: ArrayLike


class PixelCNNState(NamedTuple):
    quantizer: ImageQuantizerState
    train_state: PixelCNNTrainState


class PixelCNN(Measure):
    """Pseudo-count novelty from a small PixelCNN (Ostrovski et al., 2017).

        gain = 0.1 / sqrt(update_count) * (log p'(s) - log p(s))

    p' is the model after 1 RMSProp step on s. The gain is converted to novelty as in `CTS`.

    Deviations from the paper, which trains once per frame: the frames of all environments at 1 time
    step share an update, in time order, and each frame's gain is a first-order estimate (its
    gradient times the step that it alone would cause). The network is smaller and has no gates.

    Attributes:
        encoder: Converts observations to quantized images.
        width: Hidden channels.
        learning_rate: RMSProp learning rate.
        rmsprop_decay: Decay of the moving average of squared gradients.
        rmsprop_epsilon: Added to that average before its square root.
    """

    encoder: ImageQuantizer = ImageQuantizer()
    width: PositiveInt = 16
    learning_rate: PositiveFloat = 1e-3
    rmsprop_decay: Discount = 0.95
    rmsprop_epsilon: PositiveFloat = 1e-4

    def init(self, context: InitContext) -> PixelCNNState:
        quantizer = self.encoder.init(context)
        pixel_counts = quantizer.count_pixels(context.spec)
        models = [PixelCNNNetwork(count, self.width, context.rng) for count in pixel_counts]
        mean_square = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(models)), np.float32)
        return PixelCNNState(quantizer, PixelCNNTrainState(models, mean_square, np.float32(0)))

    def score(self, state: PixelCNNState, rollout: Rollout) -> tuple[PixelCNNState, Array]:
        def train_step(
            train_state: PixelCNNTrainState, observation: Observation
        ) -> tuple[PixelCNNTrainState, Array]:
            params, unravel = ravel_pytree(train_state.models)
            gradients = jax.vmap(_compute_gradient, (None, 0))(
                train_state.models, state.quantizer(observation)
            )
            update_count = train_state.update_count + 1
            average_rate = jnp.maximum(1 - self.rmsprop_decay, 1 / update_count)
            previous_mean = train_state.mean_squared_gradient
            mean_square = previous_mean + average_rate * ((gradients**2).mean(0) - previous_mean)
            step_sizes = self.learning_rate * jax.lax.rsqrt(mean_square + self.rmsprop_epsilon)
            # Dividing by sqrt(num_envs) gives the norm of a sum of independent steps.
            params += step_sizes * gradients.sum(0) / len(gradients) ** 0.5
            gain = 0.1 * jax.lax.rsqrt(update_count) * (gradients**2 @ step_sizes)
            train_state = PixelCNNTrainState(unravel(params), mean_square, update_count)
            return train_state, compute_pseudo_count_novelty(gain)

        train_state, novelty = jax.lax.scan(
            train_step, state.train_state, rollout.outcome.observation
        )
        return PixelCNNState(state.quantizer, train_state), novelty


def _compute_gradient(models: list[PixelCNNNetwork], images: list[Array]) -> Array:
    """Return the gradient of 1 frame's log-probability, as a flat vector."""
    gradients = map(jax.grad(PixelCNNNetwork.compute_log_probability), models, images, strict=True)
    return ravel_pytree(list(gradients))[0]
