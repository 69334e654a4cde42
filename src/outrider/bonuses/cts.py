"""Pseudo-counts from context tree switching (CTS)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.quantization import (
    GRAY_LEVELS,
    ImageQuantizer,
    ImageQuantizerState,
    get_causal_neighbors,
)
from outrider.core.hashing import mix_bits
from outrider.core.interfaces import InitContext, Measure
from outrider.core.pytrees import merge_leading_axes
from outrider.core.types import ArrayLike, Rollout
from outrider.core.validation import PositiveInt

_MAX_DEPTH = 4  # the number of causal neighbors
_PIXEL_BATCH_SIZE = 32  # small enough that the trees fit in the CPU cache


class CTSLevel(NamedTuple):
    """The nodes at 1 depth. In `CTSState`, each array has a leading pixel axis."""

    counts: ArrayLike  # [nodes, GRAY_LEVELS]
    mixture_weights: ArrayLike  # [nodes]: weight of a node's estimate against its child's


class CTSState(NamedTuple):
    quantizer: ImageQuantizerState
    trees: list[CTSLevel]
    frame_count: ArrayLike


class CTS(Measure):
    """Pseudo-count novelty from the CTS density model (Bellemare et al., 2016).

    Each pixel has a tree that predicts it from its first 0 to 4 causal neighbors. A node mixes
    (count + 1/8) / (total + 1) with its child's prediction. The mixture weights follow Bayes' rule
    and switch at the rate 1 / (frame_count + 2). With the prediction gain log p'(s) - log p(s) of 1
    update on s:

        N = 1 / (exp(gain) - 1)
        novelty = (N + 0.01)^-1/2

    Deviations from the paper: all gains of a rollout use the model from before that rollout, which
    then trains on all its frames and switches once. Contexts may share nodes.

    Attributes:
        encoder: Converts observations to quantized images.
        max_nodes_per_depth: Node limit per depth, summed over all pixels. Additional contexts share
            nodes by hashing.
    """

    encoder: ImageQuantizer = ImageQuantizer()
    max_nodes_per_depth: PositiveInt = 2**17

    def init(self, context: InitContext) -> CTSState:
        quantizer = self.encoder.init(context)
        pixel_count = sum(quantizer.count_pixels(context.spec))
        node_counts = [
            min(GRAY_LEVELS**depth, max(GRAY_LEVELS, self.max_nodes_per_depth // pixel_count))
            for depth in range(_MAX_DEPTH + 1)
        ]
        trees = [
            CTSLevel(
                np.zeros((pixel_count, node_count, GRAY_LEVELS), np.uint32),
                np.full((pixel_count, node_count), 0.5, np.float32),
            )
            for node_count in node_counts
        ]
        return CTSState(quantizer, trees, np.float32(0))

    def score(self, state: CTSState, rollout: Rollout) -> tuple[CTSState, Array]:
        images = state.quantizer(merge_leading_axes(rollout.outcome.observation))
        codes = jnp.concatenate([_encode_contexts(image) for image in images], -1).T
        switch_rate = 1 / (state.frame_count + 2)
        trees, gains = jax.lax.map(
            lambda pixel: _update_tree(switch_rate, *pixel),
            (state.trees, codes),
            batch_size=_PIXEL_BATCH_SIZE,
        )
        novelty = compute_pseudo_count_novelty(gains.sum(0)).reshape(rollout.outcome.reward.shape)
        return CTSState(state.quantizer, trees, state.frame_count + novelty.size), novelty


def compute_pseudo_count_novelty(prediction_gain: Array) -> Array:
    """Return (N + 0.01)^-1/2, with the pseudo-count N = 1 / (exp(prediction_gain) - 1)."""
    return (1 / jnp.expm1(jnp.maximum(prediction_gain, 1e-20)) + 0.01) ** -0.5


def _encode_contexts(image: Array) -> Array:
    """Return codes [frames, pixels] in base 8: the pixel in digit 0, then its 4 neighbors."""
    digits = enumerate([image, *get_causal_neighbors(image)])
    code = sum(gray_level * GRAY_LEVELS**position for position, gray_level in digits)
    return jnp.asarray(code, jnp.uint16).reshape(len(image), -1)


def _update_tree(
    switch_rate: Array, tree: list[CTSLevel], code: Array
) -> tuple[list[CTSLevel], Array]:
    """Update 1 pixel's tree on `code` [frames]. Also returns each frame's individual gain."""
    context, gray_level = divmod(code.astype(jnp.uint32), GRAY_LEVELS)

    new_tree: list[CTSLevel] = []
    for depth, (counts, mixture_weights) in reversed(list(enumerate(tree))):
        node = context % GRAY_LEVELS**depth
        if len(mixture_weights) < GRAY_LEVELS**depth:
            node = (mix_bits(node) >> 16) * len(mixture_weights) >> 16
        entry = node * GRAY_LEVELS + gray_level
        count, total = counts.ravel()[entry] + 1 / GRAY_LEVELS, counts.sum(-1)[node] + 1.0
        estimate, updated_estimate = count / total, (count + 1) / (total + 1)
        if depth == _MAX_DEPTH:
            probability, updated_probability = estimate, updated_estimate
        else:
            likelihood_ratio, weight = probability / estimate, mixture_weights[node]
            probability += weight * (estimate - probability)
            updated_weight = _compute_posterior(weight, likelihood_ratio)
            updated_probability += updated_weight * (updated_estimate - updated_probability)
            log_ratio_sum = jnp.zeros_like(mixture_weights).at[node].add(jnp.log(likelihood_ratio))
            posterior = _compute_posterior(mixture_weights, jnp.exp(log_ratio_sum.clip(-30, 30)))
            mixture_weights = (switch_rate + (1 - 2 * switch_rate) * posterior).clip(max=1 - 1e-7)
        new_counts = counts.ravel().at[entry].add(1).reshape(counts.shape)
        new_tree.insert(0, CTSLevel(new_counts, mixture_weights))
    return new_tree, jnp.log(updated_probability / probability)


def _compute_posterior(mixture_weights: Array, likelihood_ratio: Array) -> Array:
    """Apply Bayes' rule, with `likelihood_ratio` = child's likelihood / node's likelihood."""
    return mixture_weights / (mixture_weights + (1 - mixture_weights) * likelihood_ratio)
