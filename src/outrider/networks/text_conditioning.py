"""Trainable layers that encode text, and condition the other inputs on it."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.text import TOKEN_COUNT
from outrider.core.types import ArrayLike
from outrider.networks.preprocessing import NetworkInputs, ObservationPreprocessor

_DIGIT_BASE = math.isqrt(TOKEN_COUNT)
_DIGIT_BITS = _DIGIT_BASE.bit_length() - 1


class TextEncoder(eqx.Module):
    """Maps tokens [batch, words] to [batch, size]: the sum of word times position embeddings.

    A word's embedding is the sum of one table row for each of its token's 2 digits in base 256.
    Half of each position embedding is initialized to 1, which generalizes across positions. The
    other half is random, which preserves word order.
    """

    digit_embeddings: ArrayLike  # [2 * _DIGIT_BASE, size]
    position_embeddings: ArrayLike  # [words, size]

    def __init__(self, word_count: int, size: int, rng: np.random.Generator) -> None:
        embeddings = rng.standard_normal((2 * _DIGIT_BASE, size), np.float32)
        self.digit_embeddings = embeddings * np.float32(0.1)
        position_embeddings = np.ones((word_count, size), np.float32)
        position_embeddings[:, size // 2 :] = rng.choice([-1, 1], (word_count, size - size // 2))
        self.position_embeddings = position_embeddings

    def __call__(self, tokens: Array) -> Array:
        unsigned_tokens = tokens.astype(jnp.uint32)
        digits = unsigned_tokens & (_DIGIT_BASE - 1), (unsigned_tokens >> _DIGIT_BITS) + _DIGIT_BASE
        table = jnp.asarray(self.digit_embeddings)
        words = sum(jnp.take(table, digit.astype(jnp.int32), 0, mode="clip") for digit in digits)
        is_word = (tokens > 0).astype(jnp.float32)
        weights = is_word * jax.lax.rsqrt(is_word.sum(-1, keepdims=True) + 1e-6)
        return (words * self.position_embeddings * weights[..., None]).sum(1)


class FiLM(eqx.Module):
    """Scales and shifts each channel by a linear function of the text (Perez et al., 2018)."""

    weight: ArrayLike  # [text_size, 2 * channels]

    def __init__(self, text_size: int, channel_count: int) -> None:
        self.weight = np.zeros((text_size, 2 * channel_count), np.float32)

    def __call__(self, x: Array, text: Array) -> Array:
        """`x` is [batch, positions * channels], with the channels innermost."""
        scale, shift = jnp.split((text @ self.weight)[:, None], 2, -1)
        return (x.reshape(len(x), -1, scale.shape[-1]) * (1 + scale) + shift).reshape(x.shape)


class GridMatcher(eqx.Module):
    """Scores each cell of a categorical grid by a 1x1 convolution that the text generates.

    All cells share the kernel, so a word's relation to a symbol is learned once for all positions.
    The first half of the channels are attention maps: a softmax over the cells and the bias, which
    represents "no cell matches". The others pass through a ReLU, and append their maximum.
    """

    weight: ArrayLike  # [text_size, channels * (1 + slots)]
    bias: ArrayLike
    channel_count: int = eqx.field(static=True)
    output_size: int = eqx.field(static=True)

    def __init__(
        self, shape: tuple[int, int], text_size: int, channel_count: int, rng: np.random.Generator
    ) -> None:
        slot_count, cell_count = shape
        kernel_size = channel_count * (1 + slot_count)
        weight = rng.standard_normal((text_size, kernel_size), np.float32)
        self.weight = weight * np.float32(0.5 / math.sqrt(text_size))
        self.bias = rng.standard_normal(kernel_size, np.float32) * np.float32(0.3)
        self.channel_count, self.output_size = channel_count, channel_count * (cell_count + 1)

    def __call__(self, cells: Array, text: Array) -> Array:
        """Map `cells` [batch, slots, cells] and `text` [batch, size] to [batch, output_size]."""
        kernel = (2 * text @ self.weight + self.bias).reshape(len(text), self.channel_count, -1)
        offsets, scores = kernel[..., :1], jnp.einsum("bks,bsc->bkc", kernel[..., 1:], cells)
        head_count = self.channel_count // 2
        maps = jax.nn.relu(scores[:, head_count:] + offsets[:, head_count:])
        features = [maps, maps.max(-1)]
        if head_count:
            logits = jnp.concatenate([scores[:, :head_count], offsets[:, :head_count]], -1)
            features.append(2 * jax.nn.softmax(logits))
        return jnp.concatenate([x.reshape(len(text), -1) for x in features], -1)


class TextConditioning(eqx.Module):
    """The layers of a `Torso` that depend on text."""

    text_encoders: list[TextEncoder]
    grid_matchers: list[GridMatcher]
    image_films: list[FiLM]
    dense_film: FiLM  # the `Torso` applies it to its first dense layer
    output_size: int = eqx.field(static=True)  # without the image features

    def __init__(
        self,
        preprocessor: ObservationPreprocessor,
        image_channels: Sequence[int],
        dense_size: int,
        rng: np.random.Generator,
    ) -> None:
        config = preprocessor.torso_config
        self.text_encoders = [
            TextEncoder(word_count, config.text_size, rng)
            for word_count in preprocessor.word_counts
        ]
        text_size = config.text_size * len(self.text_encoders)
        self.grid_matchers = [
            GridMatcher(shape, text_size, config.grid_channels, rng)
            for shape in preprocessor.grid_shapes
        ]
        self.image_films = [FiLM(text_size, channel_count) for channel_count in image_channels]
        self.dense_film = FiLM(text_size, dense_size)
        self.output_size = text_size + sum(matcher.output_size for matcher in self.grid_matchers)

    def __call__(
        self, inputs: NetworkInputs, image_features: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Return the text embedding, and the features of the text, the grids and the images."""
        texts = zip(self.text_encoders, inputs.texts, strict=True)
        text = jnp.concatenate([encode(tokens) for encode, tokens in texts], -1)
        grids = zip(self.grid_matchers, inputs.grids, strict=True)
        images = zip(self.image_films, image_features, strict=True)
        return text, [
            text,
            *(match(cells, text) for match, cells in grids),
            *(jax.nn.relu(film(x, text)) for film, x in images),
        ]
