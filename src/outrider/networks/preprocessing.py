"""Converts observations to network inputs. The encoders adapt to data without gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.running_statistics import RunningMeanStd
from outrider.core.spaces import ArraySpec, unflatten_paths
from outrider.core.types import ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY, ArrayLike, Observation
from outrider.networks.grid_inputs import CategoricalGridEncoder, ImageScaler
from outrider.networks.user_networks import UserCode
from outrider.networks.vector_inputs import (
    NuisanceFilter,
    PeriodicFeatures,
    RunningNormalizer,
    make_vector_encoder,
    should_clip,
)

_GOAL_OFFSET_KEY = "@goal offset"

type Activation = Literal["relu", "tanh"]


class OneHotEncoder(eqx.Module):
    """Concatenates the one-hot encodings of a discrete field's elements."""

    field: ArraySpec = eqx.field(static=True)

    @property
    def output_size(self) -> int:
        return sum(self.field.counts)

    def __call__(self, x: Array) -> Array:
        index = x.reshape(len(x), -1) - self.field.flat_bounds[0].astype(np.int32)
        element_indices = np.repeat(np.arange(self.field.size), self.field.counts)
        categories = np.concatenate([np.arange(count) for count in self.field.counts])
        index = index if self.field.size == 1 else index[:, element_indices]
        return (index == categories).astype(jnp.float32)

    def update(self, x: Array) -> OneHotEncoder:
        return self


class TokenInput(eqx.Module):
    """Passes a text field's tokens to the trainable `TextEncoder`."""

    word_count: int = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        return x

    def update(self, x: Array) -> TokenInput:
        return self


type FieldEncoder = (
    RunningNormalizer
    | PeriodicFeatures
    | NuisanceFilter
    | OneHotEncoder
    | CategoricalGridEncoder
    | ImageScaler
    | TokenInput
)


class NetworkInputs(NamedTuple):
    vectors: list[Array]  # each [batch, size]
    images: list[Array]  # in the storage dtype; `ConvTorso` converts them to float32 in chunks
    texts: list[Array]  # tokens, each [batch, words]
    grids: list[Array]  # each [batch, slots, cells]; without text, grids are among the vectors
    raw_observation: Any  # nested like the observation space, if there is a user's encoder


@dataclass(frozen=True)
class TorsoConfig:
    """The settings that every `Torso` of a preprocessor shares. See `NetworkLearner`."""

    text_size: int = 32
    grid_channels: int = 8
    encoder: UserCode | None = None
    torso: UserCode | None = None
    activation: Activation = "relu"


class ObservationPreprocessor(eqx.Module):
    """One encoder per observation field, and one for `desired_goal - achieved_goal`."""

    encoders: dict[str, FieldEncoder]
    torso_config: TorsoConfig = eqx.field(static=True, default=TorsoConfig())
    raw_fields: tuple[ArraySpec, ...] = eqx.field(static=True, default=())  # for a user's encoder

    @classmethod
    def build(
        cls,
        fields: Sequence[ArraySpec],
        sample_observations: Observation,
        use_periodic_features: bool = False,
        is_bonus_input: bool = False,
        torso_config: TorsoConfig = TorsoConfig(),
    ) -> ObservationPreprocessor:
        if not torso_config.text_size:
            fields = [field for field in fields if field.kind != "text"]
            if not fields:
                raise OutriderError("text_size cannot be 0, because the observation is only text.")
        raw_fields: tuple[ArraySpec, ...] = ()
        if torso_config.encoder:
            raw_fields = tuple(field for field in fields if not field.is_agent_input)
            fields = [field for field in fields if field.is_agent_input]
        encoders = {
            field.name: _make_encoder(
                field, sample_observations[field.name], use_periodic_features, is_bonus_input
            )
            for field in fields
        }
        shapes = {field.name: field.shape for field in fields if field.kind == "continuous"}
        goal_shape = shapes.get(ACHIEVED_GOAL_KEY)
        if goal_shape is not None and goal_shape == shapes.get(DESIRED_GOAL_KEY):
            offset = _get_encoder_input(sample_observations, _GOAL_OFFSET_KEY)
            statistics = RunningMeanStd.from_batch(offset.reshape(len(offset), -1))
            encoders[_GOAL_OFFSET_KEY] = RunningNormalizer(
                statistics, should_clip(fields[0], is_bonus_input)
            )
        return cls(encoders, torso_config, raw_fields)

    @property
    def vector_size(self) -> int:
        """The total size of `NetworkInputs.vectors`."""
        output_size = sum(
            encoder.output_size
            for encoder in self.encoders.values()
            if not isinstance(encoder, ImageScaler | TokenInput)
        )
        return output_size - sum(map(math.prod, self.grid_shapes))

    @property
    def word_counts(self) -> list[int]:
        """The length of each of `NetworkInputs.texts`."""
        return [encoder.word_count for encoder in self._get_encoders(TokenInput)]

    @property
    def grid_shapes(self) -> list[tuple[int, int]]:
        """The shape (slots, cells) of each of `NetworkInputs.grids`."""
        encoders = self._get_encoders(CategoricalGridEncoder) if self.word_counts else []
        return [(encoder.slot_count, encoder.cell_count) for encoder in encoders]

    @property
    def image_scalers(self) -> list[ImageScaler]:
        return self._get_encoders(ImageScaler)

    def __call__(self, observation: Observation) -> NetworkInputs:
        inputs = NetworkInputs([], [], [], [], self.nest_raw_fields(observation))
        for name, encoder in sorted(self.encoders.items()):
            if isinstance(encoder, ImageScaler):
                inputs.images.append(observation[name])
            elif isinstance(encoder, TokenInput):
                inputs.texts.append(observation[name])
            elif isinstance(encoder, CategoricalGridEncoder) and self.word_counts:
                shape = encoder.slot_count, encoder.cell_count
                symbols, quotients = jnp.split(encoder(observation[name]), [math.prod(shape)], -1)
                inputs.grids.append(symbols.reshape(-1, *shape))
                inputs.vectors.append(quotients)
            else:
                inputs.vectors.append(encoder(_get_encoder_input(observation, name)))
        return inputs

    def update(self, observation: Observation) -> ObservationPreprocessor:
        encoders = {
            name: encoder.update(_get_encoder_input(observation, name))
            for name, encoder in self.encoders.items()
        }
        return replace(self, encoders=encoders)

    def nest_raw_fields(self, observation: Observation) -> Any:
        """Return `raw_fields` in the structure of the observation space, or None without any."""
        entries = [(field.path, observation[field.name]) for field in self.raw_fields]
        return unflatten_paths(entries) if entries else None

    def _get_encoders[Encoder](self, encoder_class: type[Encoder]) -> list[Encoder]:
        encoders = (encoder for _, encoder in sorted(self.encoders.items()))
        return [encoder for encoder in encoders if isinstance(encoder, encoder_class)]


def _get_encoder_input(observation: Observation, name: str) -> ArrayLike:
    if name == _GOAL_OFFSET_KEY:
        offset = observation[DESIRED_GOAL_KEY].astype(np.float32) - observation[ACHIEVED_GOAL_KEY]
        array_module = np if isinstance(offset, np.ndarray) else jnp
        return array_module.concatenate([offset, abs(offset)], -1)
    return observation[name]


def _make_encoder(
    field: ArraySpec, sample: np.ndarray, use_periodic_features: bool, is_bonus_input: bool
) -> FieldEncoder:
    match field.kind:
        case "continuous" if field.nuisance_indices:
            return NuisanceFilter(field, sample, use_periodic_features, is_bonus_input)
        case "continuous":
            rows = sample.reshape(len(sample), -1)
            return make_vector_encoder(
                rows, use_periodic_features, should_clip(field, is_bonus_input)
            )
        case "discrete":
            return OneHotEncoder(field)
        case "categorical_grid":
            return CategoricalGridEncoder(field, sample)
        case "image":
            return ImageScaler(field)
        case "text":
            return TokenInput(field.size)
