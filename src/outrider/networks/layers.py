"""Trainable layers for batched inputs. Parameters are initialized in NumPy, without compiling."""

import math
from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.types import ArrayLike
from outrider.networks.convolutions import ConvTorso
from outrider.networks.preprocessing import Activation, NetworkInputs, ObservationPreprocessor
from outrider.networks.text_conditioning import TextConditioning
from outrider.networks.user_networks import UserNetwork, build_user_torso


class Linear(eqx.Module):
    weight: ArrayLike
    bias: ArrayLike

    def __init__(
        self,
        input_size: int,
        output_size: int,
        rng: np.random.Generator,
        gain: float = math.sqrt(2),
    ) -> None:
        weight = rng.standard_normal((input_size, output_size), np.float32)
        self.weight = weight * np.float32(gain / math.sqrt(input_size))
        self.bias = np.zeros(output_size, np.float32)

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


def combine_dueling_outputs(flat_values: Array, advantages: Array) -> Array:
    """Add `flat_values` [batch, heads * atoms] to centered `advantages` (Wang et al., 2016).

    `advantages` and the result are [batch, heads, actions, atoms].
    """
    values = flat_values.reshape(*advantages.shape[:2], 1, -1)
    return values + advantages - advantages.mean(2, keepdims=True)


class Torso(eqx.Module):
    """Encodes each input, concatenates the results, and applies dense layers.

    Text conditions the grids, the images and the first dense layer. The preprocessor's
    `torso_config` may replace the encoders or the dense layers by the user's modules.
    """

    conv_torsos: list[ConvTorso]
    layers: list[Linear]
    text_conditioning: TextConditioning | None
    user_encoder: UserNetwork | None
    user_torso: UserNetwork | None
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        preprocessor: ObservationPreprocessor,
        hidden_sizes: Sequence[int],
        rng: np.random.Generator,
        extra_input_size: int = 0,
    ) -> None:
        """`extra_input_size` is the size of additional inputs, such as a critic's action."""
        config = preprocessor.torso_config
        self.activation = config.activation
        self.conv_torsos = [ConvTorso(scaler, rng) for scaler in preprocessor.image_scalers]
        self.text_conditioning = self.user_encoder = self.user_torso = None
        if preprocessor.word_counts:
            image_channels = [len(conv_torso.layers[-1].bias) for conv_torso in self.conv_torsos]
            self.text_conditioning = TextConditioning(
                preprocessor, image_channels, 0 if config.torso else hidden_sizes[0], rng
            )
        if config.encoder:
            example = {x.name: np.zeros(x.shape, x.storage_dtype) for x in preprocessor.raw_fields}
            self.user_encoder = UserNetwork(
                "encoder", config.encoder.value, preprocessor.nest_raw_fields(example)
            )
        encoders = *self.conv_torsos, self.text_conditioning, self.user_encoder
        input_size = (
            preprocessor.vector_size
            + extra_input_size
            + sum(encoder.output_size for encoder in encoders if encoder)
        )
        if config.torso:
            self.user_torso = build_user_torso(
                config.torso.value, input_size, hidden_sizes[-1], rng
            )
            hidden_sizes = ()
        self.layers = [
            Linear(fan_in, fan_out, rng)
            for fan_in, fan_out in pairwise([input_size, *hidden_sizes])
        ]

    def __call__(self, inputs: NetworkInputs, *extra_inputs: Array) -> Array:
        images = zip(self.conv_torsos, inputs.images, strict=True)
        features = [encode(image) for encode, image in images]
        if conditioning := self.text_conditioning:
            text, features = conditioning(inputs, features)
        if self.user_encoder:
            features.append(self.user_encoder(inputs.raw_observation))
        x = jnp.concatenate([*inputs.vectors, *extra_inputs, *features], -1)
        if self.user_torso:
            return self.user_torso(x)
        activate = jnp.tanh if self.activation == "tanh" else jax.nn.relu
        for index, layer in enumerate(self.layers):
            x = layer(x)
            x = activate(conditioning.dense_film(x, text) if conditioning and not index else x)
        return x


class GRU(eqx.Module):
    """A gated recurrent unit (Cho et al., 2014) whose state is zeroed at each episode start."""

    input_projection: Linear
    hidden_projection: Linear

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.input_projection = Linear(size, 3 * size, rng, gain=1.0)
        self.hidden_projection = Linear(size, 3 * size, rng, gain=1.0)

    def __call__(self, hidden: Array, x: Array, is_first: Array) -> Array:
        """Unroll from `hidden` [batch, size] over `x` [time, batch, size], returning all states."""

        def step(hidden: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            projected_x, should_reset = inputs
            hidden = jnp.where(should_reset[:, None], 0.0, hidden)
            reset_x, update_x, candidate_x = jnp.split(projected_x, 3, -1)
            reset_h, update_h, candidate_h = jnp.split(self.hidden_projection(hidden), 3, -1)
            update_gate = jax.nn.sigmoid(update_x + update_h)
            candidate = jnp.tanh(candidate_x + jax.nn.sigmoid(reset_x + reset_h) * candidate_h)
            hidden = update_gate * hidden + (1 - update_gate) * candidate
            return hidden, hidden

        return jax.lax.scan(step, hidden, (self.input_projection(x), is_first))[1]
