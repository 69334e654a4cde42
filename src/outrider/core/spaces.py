"""Nested Gymnasium spaces as flat, JSON-serializable tuples of array specifications."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from outrider.core import limits
from outrider.core.errors import OutriderError
from outrider.core.text import MAX_WORD_COUNT, TOKEN_COUNT
from outrider.core.types import (
    ACHIEVED_GOAL_KEY,
    DESIRED_GOAL_KEY,
    GOAL_KEY,
    Action,
    ArrayLike,
    Observation,
    Rollout,
    StepResult,
    TimeStep,
)

type KeyPath = tuple[str | int, ...]
type FieldKind = Literal["continuous", "discrete", "categorical_grid", "image", "text"]
# Where an environment provides its action mask. "info" is after every reset and step,
# "step_info" after every step, and "some_info" only after some of them.
type MaskSource = Literal["observation", "method", "info", "step_info", "some_info"]
type TorsoName = Literal["small", "nature"]

MIN_IMAGE_SIDE = 32  # below this, dense layers are several times faster than convolutions
# Ends the name of a field that holds an episode's most recent frames, oldest first.
FRAME_STACK_SUFFIX = "@stack"
_MAX_ACTION_BOUND = 1e30
_MAX_COORDINATE_COUNT = 32
_MIN_ORIGIN_MAGNITUDE = 2.0**20  # from this magnitude, the float32 spacing exceeds 0.1


@dataclass(frozen=True)
class ArraySpec:
    """The specification of one array of an observation or an action.

    Attributes:
        path: The keys that lead to the array in its nested space.
        shape: The shape that the agent receives.
        dtype: The dtype of the space.
        low: The lower bounds, flattened, or a single value for all elements.
        high: The upper bounds, in the same form.
        kind: Selects the encoder of the array. A `text` field holds the tokens of a string.
        symbol_slot_count: For a categorical grid, the number of one-hot inputs per cell.
        torso: For an image, the convolutional architecture.
        raw_shape: For a preprocessed frame stack, the shape of the environment's frames.
        noise_indices: The flat indices of features that are resampled independently at random.
        time_indices: The flat indices of features that only count steps.
        encoding_version: The version of the network input encoding. Version 1, which parameters
            saved in format 1 require, clips standardized values to [-5, 5] and reads grid symbols
            modulo 64.
        origin: A flattened offset, or empty. It is subtracted in 64 bits, so that small changes of
            a large feature are representable in float32.
        mask_source: For the field `ACTION_MASK_KEY`, where the environment provides the mask.
    """

    path: KeyPath
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    kind: FieldKind
    symbol_slot_count: int = 0
    torso: TorsoName = "small"
    raw_shape: tuple[int, ...] = ()
    noise_indices: tuple[int, ...] = ()
    time_indices: tuple[int, ...] = ()
    encoding_version: int = 2
    origin: tuple[float, ...] = ()
    mask_source: MaskSource = "some_info"

    @cached_property
    def name(self) -> str:
        keys = (str(key).replace("/", "//") for key in self.path)
        return ("/".join(keys) or "observation") + (FRAME_STACK_SUFFIX if self.raw_shape else "")

    @property
    def is_agent_input(self) -> bool:
        """Whether an agent added this field to the observation, as it does a goal."""
        return self.name.startswith("@")

    @property
    def env_shape(self) -> tuple[int, ...]:
        """The shape that the environment returns, before frame preprocessing."""
        return self.raw_shape or self.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def storage_dtype(self) -> np.dtype:
        """`dtype` narrowed to at most 32 bits, the precision that JAX computes in."""
        dtype = np.dtype(self.dtype)
        if dtype.kind == "f" or self.origin:
            return np.dtype(np.float32)
        if dtype.kind == "b":
            return np.dtype(np.uint8)
        if dtype.itemsize <= 4:
            return dtype
        # Integers beyond int32 are rounded to float32, so that they do not overflow.
        return np.dtype(np.int32 if max(map(abs, self.low + self.high)) < 2**31 else np.float32)

    @cached_property
    def flat_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.broadcast_to(self.low, self.size), np.broadcast_to(self.high, self.size)

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of categories of each element of a discrete field."""
        low, high = self.flat_bounds
        return tuple(int(count) for count in high - low + 1)

    @property
    def nuisance_indices(self) -> tuple[int, ...]:
        """The flat indices of features that are excluded from a bonus's input."""
        return self.noise_indices + self.time_indices

    def drop_features(self, batch: ArrayLike, indices: tuple[int, ...]) -> ArrayLike:
        """Flatten `batch` to [batch, size] and remove the columns at `indices`."""
        rows = batch.reshape(len(batch), -1)
        return rows[:, np.setdiff1d(np.arange(self.size), indices)] if indices else rows

    def with_origin(self, example: Any) -> ArraySpec:
        """Set `origin` to `example` where it is too large for float32 to resolve small changes."""
        is_wide_dtype = np.dtype(self.dtype).itemsize == 8 or self.dtype in ("int32", "uint32")
        # `compute_reward` needs the original goal values.
        is_goal = self.name in (ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY)
        is_small_vector = self.kind == "continuous" and self.size < MIN_IMAGE_SIDE**2
        if is_goal or not (is_wide_dtype and is_small_vector):
            return self
        values = np.asarray(example, np.float64).ravel()
        is_large = np.isfinite(values) & (np.abs(values) >= _MIN_ORIGIN_MAGNITUDE)
        origin = np.where(is_large, values, 0.0)
        return replace(self, origin=tuple(origin.tolist())) if origin.any() else self

    def subtract_origin(self, values: ArrayLike) -> ArrayLike:
        """Subtract `origin` from one observation or from a batch."""
        return values - np.reshape(self.origin, self.shape) if self.origin else values

    def get_value(self, nested: Any) -> Any:
        for key in self.path:
            nested = nested[key]
        return nested


@dataclass(frozen=True)
class EnvironmentSpec:
    """The properties of an environment that determine an agent's array shapes.

    Attributes:
        observations: The arrays of an observation.
        actions: The arrays of an action.
        extras: Auxiliary arrays: the action mask, and the outputs of user-supplied observation
            functions.
        texts: Text fields that policies read, but that are not part of the state for bonuses and
            cells, such as an episode's instruction.
    """

    observations: tuple[ArraySpec, ...]
    actions: tuple[ArraySpec, ...]
    extras: tuple[ArraySpec, ...] = ()
    texts: tuple[ArraySpec, ...] = ()

    @cached_property
    def policy_fields(self) -> tuple[ArraySpec, ...]:
        """The fields that are read from the environment's observation."""
        return self.observations + self.texts

    @cached_property
    def fields(self) -> tuple[ArraySpec, ...]:
        """The fields of a batch of observations."""
        return self.policy_fields + self.extras

    @cached_property
    def discrete_sizes(self) -> tuple[int, ...]:
        """The number of categories of each discrete action variable."""
        return sum((field.counts for field in self.actions if field.kind == "discrete"), ())

    @cached_property
    def continuous_size(self) -> int:
        return sum(field.size for field in self.actions if field.kind == "continuous")

    @property
    def action_count(self) -> int:
        """The number of actions if the action is a single discrete variable, otherwise 0."""
        is_single_discrete = len(self.discrete_sizes) == 1 and not self.continuous_size
        return self.discrete_sizes[0] if is_single_discrete else 0

    @property
    def encoding_version(self) -> int:
        return self.observations[0].encoding_version

    @property
    def has_images(self) -> bool:
        return any(field.kind == "image" for field in self.observations)

    @property
    def coordinate_fields(self) -> tuple[ArraySpec, ...]:
        """The position fields: `goal=`, `achieved_goal`, up to 32 features, or none."""
        fields_by_name = {field.name: field for field in self.observations + self.extras}
        if goal_field := fields_by_name.get(GOAL_KEY, fields_by_name.get(ACHIEVED_GOAL_KEY)):
            return (goal_field,) if goal_field.kind in ("continuous", "discrete") else ()
        # A single discrete value is a state index, but several are usually coordinates.
        small_fields = [
            field
            for field in self.observations
            if field.size <= _MAX_COORDINATE_COUNT
            and (field.kind == "continuous" or (field.kind == "discrete" and field.size > 1))
        ]
        size = sum(field.size for field in small_fields)
        is_sufficient = size > 1 or len(small_fields) == len(self.observations)
        return tuple(small_fields) if is_sufficient and size <= _MAX_COORDINATE_COUNT else ()

    @property
    def observation_bytes(self) -> int:
        return sum(field.size * field.storage_dtype.itemsize for field in self.fields)

    def check_limits(self) -> None:
        for role, fields in (("An observation", self.observations), ("An action", self.actions)):
            prefix = role + " has {} "
            limits.check_limit(
                limits.MAX_ARRAY_COUNT,
                len(fields),
                prefix + "arrays",
                "Concatenate them, as FlattenObservation does.",
            )
            feature_count = sum(field.size for field in fields)
            limits.check_limit(
                limits.MAX_FEATURE_COUNT,
                feature_count,
                prefix + "elements",
                "Reduce its size in a wrapper.",
            )
            category_count = sum(sum(field.counts) for field in fields if field.kind == "discrete")
            remedy = "Factorize it with MultiDiscrete, or use a Box."
            limits.check_limit(
                limits.MAX_CATEGORY_COUNT, category_count, prefix + "discrete categories", remedy
            )

    def check_matches(self, other: EnvironmentSpec) -> None:
        """Raise `OutriderError` unless parameters trained for this spec are valid for `other`."""
        if mismatch := self.describe_mismatch(other):
            raise OutriderError(
                "The run was made for {}, but this environment has {}.".format(*mismatch)
            )

    def describe_mismatch(
        self, other: EnvironmentSpec, should_compare_categories: bool = True
    ) -> tuple[str, str] | None:
        """Describe the fields that only this spec has and that only `other` has, if they differ.

        `should_compare_categories` also compares the bounds of discrete observations.
        """
        expected, actual = (
            spec._describe_spaces(should_compare_categories) for spec in (self, other)
        )
        if expected == actual:
            return None
        only_expected = ", ".join(text for text in expected if text not in actual)
        return only_expected, ", ".join(text for text in actual if text not in expected)

    def _describe_spaces(self, has_categories: bool) -> list[str]:
        def describe_field(field: ArraySpec, has_bounds: bool) -> str:
            text = f"{field.name if field.path else 'an array'} of shape {field.env_shape}"
            if not has_bounds:
                return text
            low, high = ([f"{x:.7g}" for x in bound] for bound in (field.low, field.high))
            kind = "discrete" if field.kind == "discrete" else "continuous"
            return f"{text}, {kind} from {' '.join(low)} to {' '.join(high)}"

        observations = (
            describe_field(field, has_categories and field.kind == "discrete")
            for field in self.observations
            if field.kind != "text"
        )
        return [
            *(f"observations with {text}" for text in observations),
            *(f"actions with {describe_field(field, True)}" for field in self.actions),
        ]

    def get_extra_field(self, name: str) -> ArraySpec | None:
        return next((field for field in self.extras if field.name == name), None)

    def make_zero_observation(self, *batch_shape: int) -> Observation:
        return {
            field.name: np.zeros(batch_shape + field.shape, field.storage_dtype)
            for field in self.fields
        }

    def make_zero_action(self, *batch_shape: int) -> Action:
        return Action(
            np.zeros((*batch_shape, len(self.discrete_sizes)), np.int32),
            np.zeros((*batch_shape, self.continuous_size), np.float32),
        )

    def make_zero_rollout(self, *batch_shape: int) -> Rollout:
        def make_zeros(dtype: type) -> np.ndarray:
            return np.zeros(batch_shape, dtype)

        percept = TimeStep(
            self.make_zero_observation(*batch_shape), make_zeros(np.float32), make_zeros(bool)
        )
        outcome = StepResult(
            self.make_zero_observation(*batch_shape),
            *map(make_zeros, (np.float32, bool, bool, np.int8)),
        )
        return Rollout(percept, self.make_zero_action(*batch_shape), None, outcome)

    def from_env_action(self, env_action: Any) -> Action:
        """Invert `to_action_arrays`, for a batch that is nested like the action space."""
        parts: dict[str, list[np.ndarray]] = {"discrete": [], "continuous": []}
        for field in self.actions:
            low, high = field.flat_bounds
            values = np.reshape(field.get_value(env_action), (-1, field.size))
            scaled = 2 * (values - low) / np.where(high > low, high - low, 1) - 1
            parts[field.kind].append(values - low if field.kind == "discrete" else scaled)
        discrete, continuous = (np.hstack([values[:, :0], *part]) for part in parts.values())
        return Action(discrete.astype(np.int32), continuous.astype(np.float32))

    def to_action_arrays(self, action: Action) -> list[ArrayLike]:
        """Convert a batch of actions to one array per field, in environment units and bounds."""
        arrays = []
        discrete, continuous = action
        for field in self.actions:
            low, high = field.flat_bounds
            if field.kind == "discrete":
                values, discrete = discrete[:, : field.size], discrete[:, field.size :]
                values = values + low.astype(np.int32)
            else:
                values, continuous = continuous[:, : field.size], continuous[:, field.size :]
                values = (values * ((high - low) / 2) + (high + low) / 2).clip(low, high)
            dtype = field.dtype if isinstance(values, np.ndarray) else field.storage_dtype
            arrays.append(values.astype(dtype).reshape(len(values), *field.shape))
        return arrays

    def nest_action(self, values: list[Any]) -> Any:
        """Arrange one value per action field in the structure of the action space."""
        paths = (field.path for field in self.actions)
        return unflatten_paths(list(zip(paths, values, strict=True)))

    def to_env_actions(self, action: Action) -> list[Any]:
        """Convert a batch of actions to one element of the action space per environment."""
        columns = [
            array.tolist() if array.ndim == 1 and field.kind == "discrete" else list(array)
            for field, array in zip(self.actions, self.to_action_arrays(action), strict=True)
        ]
        if not self.actions[0].path:
            return columns[0]
        return [self.nest_action(list(row)) for row in zip(*columns, strict=True)]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> EnvironmentSpec:
        def parse_field(entries: dict[str, Any]) -> ArraySpec:
            field_values: dict[str, Any] = {
                key: tuple(value) if isinstance(value, list) else value
                for key, value in entries.items()
            }
            return ArraySpec(**field_values)

        return cls(**{group: tuple(map(parse_field, fields)) for group, fields in data.items()})


def make_observation_fields(
    space: spaces.Space[Any], is_numeric_field_required: bool = True
) -> tuple[tuple[ArraySpec, ...], tuple[ArraySpec, ...]]:
    """Return the numeric fields of `space`, and its text fields at their maximum length."""
    fields, text_fields = [], []
    for path, leaf in _iterate_leaves(space):
        if isinstance(leaf, spaces.Text) or (leaf.dtype is not None and leaf.dtype.kind == "U"):
            bounds = (0.0,), (TOKEN_COUNT - 1.0,)
            text_fields.append(ArraySpec(path, (MAX_WORD_COUNT,), "int32", *bounds, "text"))
        else:
            fields.append(_make_field(path, leaf, "observation"))
    if not fields and (is_numeric_field_required or not text_fields):
        raise OutriderError(f"The observation space {space} contains no numeric arrays.")
    return tuple(fields), tuple(text_fields)


def make_action_fields(space: spaces.Space[Any]) -> tuple[ArraySpec, ...]:
    fields = tuple(_make_field(path, leaf, "action") for path, leaf in _iterate_leaves(space))
    if not fields:
        raise OutriderError(f"The action space {space} is empty.")
    for field in fields:
        if max(map(abs, field.low + field.high)) > _MAX_ACTION_BOUND:
            raise OutriderError(
                f"The action bounds {min(field.low):g} to {max(field.high):g} are too wide to "
                "scale exploration noise. Set the action space's bounds to the usable range."
            )
    return fields


def make_extra_field(name: str, example: np.ndarray, subpath: KeyPath = ()) -> ArraySpec:
    """Return an unbounded field with the shape and the dtype of `example`."""
    path = (name, *subpath)
    return ArraySpec(path, example.shape, str(example.dtype), (-np.inf,), (np.inf,), "continuous")


def _iterate_leaves(
    space: spaces.Space[Any], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, spaces.Space[Any]]]:
    limits.check_limit(
        limits.MAX_NESTING_DEPTH,
        len(path),
        "A space is nested at least {} levels deep",
        "Flatten it.",
    )
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            yield from _iterate_leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, subspace in enumerate(space.spaces):
            yield from _iterate_leaves(subspace, (*path, index))
    elif 0 not in (space.shape or ()):
        yield path, space


def _make_field(path: KeyPath, space: spaces.Space[Any], role: str) -> ArraySpec:
    low: Any
    high: Any
    kind: FieldKind = "discrete"
    if isinstance(space, spaces.Discrete):
        low, high = space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high, kind = 0, 1, "discrete" if role == "action" else "continuous"
    elif isinstance(space, spaces.Box):
        is_integer_action = role == "action" and np.dtype(space.dtype).kind != "f"
        low, high, kind = space.low, space.high, "discrete" if is_integer_action else "continuous"
    else:
        raise OutriderError(
            f"The {role} space {space} is not supported. Use Box, Discrete, MultiDiscrete or "
            "MultiBinary, or a Dict or Tuple of these. Observations may also be Text."
        )
    shape = tuple(int(side) for side in space.shape or ())
    return ArraySpec(
        path, shape, str(space.dtype), _compress_bound(low), _compress_bound(high), kind
    )


def _compress_bound(values: Any) -> tuple[float, ...]:
    flat = np.asarray(values, np.float64).ravel()
    return tuple((flat[:1] if (flat == flat[0]).all() else flat).tolist())


def unflatten_paths(entries: list[tuple[KeyPath, Any]]) -> Any:
    """Build nested dictionaries and tuples from (path, value) pairs. Gaps in a tuple are None."""
    if not entries[0][0]:
        return entries[0][1]
    groups: dict[str | int, list[tuple[KeyPath, Any]]] = {}
    for path, value in entries:
        groups.setdefault(path[0], []).append((path[1:], value))
    nested = {key: unflatten_paths(group) for key, group in groups.items()}
    if isinstance(entries[0][0][0], int):
        return tuple(nested.get(index) for index in range(max(map(int, nested)) + 1))
    return nested
