"""An ensemble of batch-normalized critics that output categorical return distributions.

The batch is the last axis of every array here. XLA vectorizes along the last axis on a CPU, and the
numbers of inputs and of atoms are too small for that.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.pytrees import optimization_barrier
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, ArrayLike
from outrider.networks.layers import Torso
from outrider.networks.preprocessing import NetworkInputs, ObservationPreprocessor

_VARIANCE_EPSILON = 1e-4
_ACTION_SCALE = 1.5  # gives actions in [-1, 1] about the variance of a normalized observation
# Beyond this many features, actions are scaled up, or else the features would hide their effect.
_MAX_UNSCALED_FEATURE_SIZE, _MAX_ACTION_GAIN = 24, 4.0
_MAX_LOGIT = 60.0  # exp stays finite without a reduction to find the largest logit


class BatchStatistics(NamedTuple):
    """The statistics that normalize one layer, each [critics, width, 1]."""

    mean: ArrayLike
    inverse_std: ArrayLike


class NormalizedLayer(NamedTuple):
    weight: ArrayLike  # [critics, width, inputs]
    gain: ArrayLike  # [critics, width, 1]
    bias: ArrayLike


class CategoricalCritics(NamedTuple):
    """Dense layers with batch normalization and ReLU, and a linear head of logits.

    Attributes:
        torso: The trainable encoder that all critics share, or None if the inputs are only vectors.
        layers: The hidden layers. The first takes the observation's features, then the action.
        head_weight: [critics, streams * atoms, width].
        head_bias: [critics, streams, atoms, 1].
    """

    torso: Torso | None
    layers: list[NormalizedLayer]
    head_weight: ArrayLike
    head_bias: ArrayLike

    @classmethod
    def build(
        cls,
        spec: EnvironmentSpec,
        preprocessor: ObservationPreprocessor,
        hidden_sizes: Sequence[int],
        output_shape: tuple[int, int, int],
        rng: np.random.Generator,
    ) -> Self:
        """Create untrained critics. `output_shape` is (critics, streams, atoms)."""
        critic_count, stream_count, atom_count = output_shape
        torso = Torso(preprocessor, hidden_sizes[:1], rng)
        is_only_dense = torso.layers and len(torso.layers[0].weight) == preprocessor.vector_size
        feature_size = preprocessor.vector_size if is_only_dense else hidden_sizes[0]
        input_size = feature_size + sum(spec.discrete_sizes) + spec.continuous_size
        layers = [
            NormalizedLayer(
                rng.standard_normal((critic_count, fan_out, fan_in), np.float32) / fan_in**0.5,
                np.ones((critic_count, fan_out, 1), np.float32),
                np.zeros((critic_count, fan_out, 1), np.float32),
            )
            for fan_in, fan_out in pairwise([input_size, *hidden_sizes])
        ]
        return cls(
            None if is_only_dense else torso,
            layers,
            np.zeros((critic_count, stream_count * atom_count, hidden_sizes[-1]), np.float32),
            np.zeros((*output_shape, 1), np.float32),
        )

    def init_statistics(self) -> list[BatchStatistics]:
        return [
            BatchStatistics(np.zeros_like(layer.bias), np.ones_like(layer.bias))
            for layer in self.layers
        ]

    def encode_observations(self, inputs: NetworkInputs) -> Array:
        """Return features [size, batch]."""
        return _concatenate_transposed([self.torso(inputs)] if self.torso else inputs.vectors)

    def compute_hidden(
        self, features: Array, actions: Array, statistics: list[BatchStatistics] | None = None
    ) -> tuple[Array, list[BatchStatistics]]:
        """Return (the last hidden layer [critics, width, batch], the statistics that were used).

        Args:
            features: The result of `encode_observations`.
            actions: The result of `encode_actions`.
            statistics: The statistics of each layer, or None to compute them from this batch.
        """
        action_gain = min(max(len(features) / _MAX_UNSCALED_FEATURE_SIZE, 1.0), _MAX_ACTION_GAIN)
        x = jnp.concatenate([features, action_gain * actions])
        x, used_statistics = jnp.broadcast_to(x, (len(self.head_bias), *x.shape)), []
        for index, layer in enumerate(self.layers):
            x = jnp.matmul(layer.weight, x)
            mean, inverse_std = statistics[index] if statistics else _compute_statistics(x)
            used_statistics.append(BatchStatistics(mean, inverse_std))
            x = jax.nn.relu((x - mean) * (inverse_std * layer.gain) + layer.bias)
        return x, used_statistics

    def compute_logits(self, hidden: Array) -> Array:
        """Return logits [critics, streams, atoms, batch]."""
        logits = optimization_barrier(jnp.matmul(self.head_weight, hidden))
        logits = logits.reshape(*self.head_bias.shape[:-1], -1) + self.head_bias
        return logits.clip(-_MAX_LOGIT, _MAX_LOGIT)

    def with_unit_weights(self) -> Self:
        """Rescale each unit's weights to norm 1, so their growth does not shrink later updates."""
        layers = [
            layer._replace(
                weight=layer.weight * jax.lax.rsqrt((layer.weight**2).sum(-1, keepdims=True))
            )
            for layer in self.layers
        ]
        return self._replace(layers=layers)


def encode_actions(spec: EnvironmentSpec, action: Action) -> Array:
    """Return [size, batch]: the continuous variables, then each discrete one as a one-hot."""
    parts = [_ACTION_SCALE * action.continuous] if spec.continuous_size else []
    if sizes := spec.discrete_sizes:
        categories = np.concatenate([np.arange(size) for size in sizes])
        indices = action.discrete[:, np.repeat(np.arange(len(sizes)), sizes)]
        parts.append((indices == categories).astype(jnp.float32))
    return _concatenate_transposed(parts)


def compute_probabilities(logits: Array) -> Array:
    """Return the softmax of `logits` [..., atoms, batch], a result of `compute_logits`."""
    weights = optimization_barrier(jnp.exp(logits))
    return weights / weights.sum(-2, keepdims=True)


def compute_expected_values(logits: Array, support: np.ndarray) -> Array:
    """Return the means [critics, streams, batch] on `support` [streams, atoms, 1]."""
    weights = optimization_barrier(jnp.exp(logits))
    return (weights * support).sum(-2) / weights.sum(-2)


def compute_cross_entropy(logits: Array, target_probabilities: Array) -> Array:
    """Return the cross-entropies [critics, streams, batch]."""
    normalizer = optimization_barrier(jnp.exp(logits)).sum(-2)
    return jnp.log(normalizer) - (target_probabilities * logits).sum(-2)


def project_onto_support(probabilities: Array, values: Array, support: np.ndarray) -> Array:
    """Split the probability of each value between its 2 nearest atoms (Bellemare et al., 2017).

    `probabilities`, `values` and the result are [streams, atoms, batch]. `support` is [streams,
    atoms, 1] and evenly spaced. Values beyond it go to its ends.
    """
    atom_count = support.shape[1]
    position = (values - support[:, :1]) / (support[:, 1:2] - support[:, :1])
    probabilities, position = optimization_barrier(
        (probabilities, position.clip(0, atom_count - 1))
    )
    atom_indices = np.arange(atom_count, dtype=np.float32)[:, None]
    # An unrolled sum compiles to one kernel, without an array [atoms, atoms, batch].
    terms = [
        probabilities[:, index, None]
        * jnp.maximum(1 - jnp.abs(position[:, index, None] - atom_indices), 0)
        for index in range(atom_count)
    ]
    return optimization_barrier(sum(terms[1:], terms[0]))


def _compute_statistics(x: Array) -> BatchStatistics:
    mean = x.mean(-1, keepdims=True)
    variance = ((x - mean) ** 2).mean(-1, keepdims=True)
    return BatchStatistics(mean, jax.lax.rsqrt(variance + _VARIANCE_EPSILON))


def _concatenate_transposed(arrays: list[Array]) -> Array:
    """Join arrays [batch, size] into [total size, batch].

    XLA does not vectorize a computation that it fuses into a transpose or a concatenation.
    """
    return jnp.concatenate(optimization_barrier([x.T for x in optimization_barrier(arrays)]))
