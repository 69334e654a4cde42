"""Conversion of Gymnasium observations and infos to flat, batched observations."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.frame_preprocessing import preprocess_frame
from outrider.core.spaces import ArraySpec, EnvironmentSpec, MaskSource
from outrider.core.text import tokenize_text
from outrider.core.types import Observation
from outrider.envs.masks import MaskReader, UndeclaredMaskError, find_mask, make_mask_field
from outrider.envs.positions import PositionReader

type ObservationFunction = Callable[[Any, dict[str, Any]], Any]

SUCCESS_UNREPORTED = -1  # success flag when the info has no success entry
CELL_VECTOR_SIZE = 9
_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")  # by priority


def get_reported_success(info: dict[str, Any]) -> Any:
    success = info.get("is_success", info.get("success"))
    return SUCCESS_UNREPORTED if success is None else success


def get_final_observation(observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the final observation and info, which an autoresetting `step` puts in `info`."""
    if info.keys().isdisjoint(_FINAL_OBSERVATION_KEYS):
        return observation, info
    final_observation = next(
        (info[key] for key in _FINAL_OBSERVATION_KEYS if info.get(key) is not None), observation
    )
    return final_observation, {**(info.get("final_info") or {}), **info}


def get_lives(observation: Any, info: dict[str, Any]) -> Any:
    return info.get("lives", 0)


@dataclass(frozen=True)
class HashedCellFunction:
    """Wraps the user's `cell=` function to return `CELL_VECTOR_SIZE` integers.

    The first is a hash of the whole result. The rest are its leading integer values, which indicate
    the distance between cells.
    """

    cell_function: ObservationFunction

    def __call__(self, observation: Any, info: dict[str, Any]) -> list[int]:
        value = self.cell_function(observation, info)
        parts = value if isinstance(value, tuple | list) else [value]
        arrays = [np.asarray(part) for part in parts]
        digest = zlib.crc32(repr([array.tolist() for array in arrays]).encode()) - 2**31
        values = (
            scalar for array in arrays for scalar in array.ravel()[:CELL_VECTOR_SIZE].tolist()
        )
        integers = [
            int(scalar)
            for scalar in values
            if isinstance(scalar, int | float) and scalar % 1 == 0 and abs(scalar) < 2**31
        ]
        return [digest, *integers, *[0] * CELL_VECTOR_SIZE][:CELL_VECTOR_SIZE]


@dataclass(frozen=True)
class FlatGoalFunction:
    """Wraps the user's `goal=` function to return one flat float32 vector."""

    goal_function: ObservationFunction

    def __call__(self, observation: Any, info: dict[str, Any]) -> np.ndarray:
        value = self.goal_function(observation, info)
        parts = value if isinstance(value, tuple | list) else [value]
        try:
            return np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)
        except TypeError, ValueError:
            raise OutriderError(f"goal= must return numbers, not {value!r}.") from None


@dataclass(frozen=True)
class ObservationReader:
    """Writes raw observations, and the extra fields computed from them, into batches."""

    spec: EnvironmentSpec
    extra_functions: dict[str, ObservationFunction]  # keyed by the field that each fills
    position_reader: PositionReader | None = None
    should_reject_masks: bool = False  # whether a mask in the info raises `UndeclaredMaskError`

    def with_extra(self, field: ArraySpec, function: ObservationFunction) -> ObservationReader:
        """Return a reader that fills `field` with `function`, replacing one of the same name."""
        fields = {extra.name: extra for extra in (*self.spec.extras, field)}
        spec = replace(self.spec, extras=tuple(fields.values()))
        return replace(
            self, spec=spec, extra_functions={**self.extra_functions, field.name: function}
        )

    def with_text_fields(self, text_fields: tuple[ArraySpec, ...]) -> ObservationReader:
        """Return a reader whose `spec.observations` ends with `text_fields`."""
        fields = tuple(field for field in self.spec.observations if field.kind != "text")
        return replace(self, spec=replace(self.spec, observations=fields + text_fields))

    def with_mask(self, source: MaskSource) -> ObservationReader:
        reader = self.with_extra(make_mask_field(self.spec, source), MaskReader(self.spec))
        return replace(reader, should_reject_masks=False)

    def read_into(
        self,
        batch: Observation,
        row: int,
        observation: Any,
        info: dict[str, Any],
        frame_stacks: Observation | None = None,
    ) -> Observation:
        """Copy `observation` into `row` of `batch`, since environments may reuse their arrays.

        Returns the `frame_stacks` to pass at the episode's next step.
        """
        next_frame_stacks = {}
        for field in self.spec.policy_fields:
            try:
                value = field.get_value(observation)
                if field.raw_shape:
                    value = next_frame_stacks[field.name] = _push_frame(field, value, frame_stacks)
                elif field.kind == "text":
                    value = tokenize_text(value, field.shape[0])
                elif getattr(value, "shape", ()) != field.shape and np.size(value) != field.size:
                    raise ValueError(f"got shape {np.shape(value)}")  # NumPy would broadcast it
                batch[field.name][row] = field.subtract_origin(value) if field.origin else value
            except (KeyError, IndexError, TypeError, ValueError) as error:
                array_description = f"{field.dtype} of shape {field.env_shape}"
                raise OutriderError(
                    f"The observation does not fit its space: {field.name!r} should be "
                    f"{'a string' if field.kind == 'text' else array_description} ({error!r})."
                ) from error
        if self.should_reject_masks and info and find_mask(None, info) is not None:
            raise UndeclaredMaskError
        for name, function in self.extra_functions.items():
            batch[name][row] = function(observation, info)
        return next_frame_stacks


def _push_frame(field: ArraySpec, raw_frame: Any, frame_stacks: Observation | None) -> np.ndarray:
    """Append `raw_frame` to the frame stack. An episode's first frame fills the whole stack."""
    frame = preprocess_frame(field, np.asarray(raw_frame))[None]
    if not frame_stacks:
        return frame.repeat(field.shape[0], 0)
    return np.concatenate([frame_stacks[field.name][1:], frame])


def check_finite(
    observation: Observation, reward: np.ndarray, step: int, message_suffix: str = ""
) -> None:
    """Raise on NaN or infinity before it reaches the parameters.

    Arrays are [time, num_envs, ...]. `step` is the number of steps taken before them, and
    `message_suffix` follows the step number in the error message.
    """
    labeled_arrays = {f"observation field {name!r}": values for name, values in observation.items()}
    for name, values in {**labeled_arrays, "reward": reward}.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            index = np.argwhere(~np.isfinite(values))[0]
            raise OutriderError(
                f"The environment returned {values[tuple(index)]} in its {name} at step "
                f"{step + index[0] * reward.shape[1] + index[1] + 1:,}{message_suffix}."
            )
