"""Checks for common bugs in user-written environments."""

import re
import time
import warnings
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import check_env

from outrider.core.spaces import ArraySpec, EnvironmentSpec, make_observation_fields
from outrider.core.types import ACTION_MASK_KEY
from outrider.envs.factory import EnvFactory
from outrider.envs.masks import MaskMethodWrapper, find_mask, flatten_mask, has_mask_method
from outrider.envs.random_actions import get_allowed_action

# Gymnasium warnings that do not affect Outrider, or that `EnvCheckWrapper` reports in more detail.
_IGNORED_MESSAGES = re.compile(
    "is different from the unwrapped|infinity|symmetric and normalized|unconventional shape|"
    "maximum and minimum values are equal|not within the observation space|share an object|"
    "expecting (a )?numpy array dtype|was expecting a numpy array|should be an int or"
)
_MIN_EPISODE_COUNT = 5


def run_gymnasium_checker(env_factory: EnvFactory, spec: EnvironmentSpec) -> list[str]:
    """Return the messages of Gymnasium's `check_env`, which stops at the first failed assertion."""
    with (
        closing(env_factory.make_user_env()) as unwrapped_env,
        warnings.catch_warnings(record=True) as caught_warnings,
    ):
        warnings.simplefilter("always", UserWarning)
        has_mask = spec.get_extra_field(ACTION_MASK_KEY)
        env = _AllowedActionWrapper(unwrapped_env, spec) if has_mask else unwrapped_env
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # a failed assertion, or an error raised by the environment
            warnings.warn(str(error) or repr(error), stacklevel=1)
    messages = (
        re.sub(r"\x1b\[\d+m|WARN: ", "", str(message.message))
        for message in caught_warnings
        if message.category is UserWarning
    )
    return [
        f"Gymnasium's checker: {message}"
        for message in dict.fromkeys(messages)
        if not _IGNORED_MESSAGES.search(message)
    ]


class _AllowedActionWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Replaces each action with an allowed one, because Gymnasium's checker ignores masks."""

    def __init__(self, env: gymnasium.Env[Any, Any], spec: EnvironmentSpec) -> None:
        super().__init__(MaskMethodWrapper(env) if has_mask_method(env) else env)
        self._action_spec = spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._observation_and_info = self.env.reset(seed=seed, options=options)
        return self._observation_and_info

    def step(self, action: Any) -> Any:
        result = self.env.step(get_allowed_action(self._action_spec, *self._observation_and_info))
        self._observation_and_info = result[0], result[-1]
        return result


class EnvCheckWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Times `step` and validates raw observations and masks before any conversion."""

    def __init__(self, env: gymnasium.Env[Any, Any], spec: EnvironmentSpec) -> None:
        super().__init__(env)
        self.total_step_seconds = 0.0
        numeric_fields, _ = make_observation_fields(
            env.observation_space, is_numeric_field_required=False
        )
        self._text_fields = [field for field in spec.policy_fields if field.kind == "text"]
        fields = zip(numeric_fields, spec.observations[: len(numeric_fields)], strict=True)
        declared_fields = tuple(
            replace(field, origin=run_field.origin) for field, run_field in fields
        )
        self._spec = replace(spec, observations=declared_fields)
        self._faults: dict[tuple[str, str], str] = {}
        self._last_values: dict[str, np.ndarray] = {}
        self._episode_ends: list[tuple[int, bool]] = []  # (episode length, terminated)
        self._final_hashes: set[int] = set()
        self._nonfinal_hashes: list[int] = []
        self._elapsed_steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._elapsed_steps = 0
        self._nonfinal_hashes.append(self._check_observation(observation, info))
        return observation, info

    def step(self, action: Any) -> Any:
        start_time = time.perf_counter()
        observation, _, terminated, truncated, info = result = self.env.step(action)
        self.total_step_seconds += time.perf_counter() - start_time
        self._elapsed_steps += 1
        if terminated or truncated:
            self._episode_ends.append((self._elapsed_steps, bool(terminated)))
            self._final_hashes.add(self._check_observation(observation, None))
        else:
            self._nonfinal_hashes.append(self._check_observation(observation, info))
        return result

    @property
    def faults(self) -> list[str]:
        faults, distinct_hashes = list(self._faults.values()), set(self._nonfinal_hashes)
        if len(distinct_hashes | self._final_hashes) == 1:
            faults.append("The observation never changed, so it gives a policy no information.")
        # If the observation predicts the episode's end, termination is part of the task.
        is_mostly_distinct = len(distinct_hashes) > 0.9 * len(self._nonfinal_hashes)
        is_end_unobservable = bool(self._final_hashes & distinct_hashes) or is_mostly_distinct
        has_fixed_length = len(set(self._episode_ends)) == 1
        has_enough_episodes = len(self._episode_ends) >= _MIN_EPISODE_COUNT
        if has_enough_episodes and has_fixed_length and is_end_unobservable:
            length, terminated = self._episode_ends[0]
            if terminated and length > 1:
                faults.append(
                    f"Every episode was `terminated` at step {length:,}. If that is a time limit, "
                    "return `truncated` instead: values are not bootstrapped after `terminated`."
                )
        return faults

    def _check_observation(self, observation: Any, info: dict[str, Any] | None) -> int:
        """Record any faults and return the observation's hash. `info` is None at a final step."""
        for field in self._spec.observations:
            self._check_field(field, np.array(field.get_value(observation)).ravel())
        if info is not None and self._spec.discrete_sizes:
            self._check_mask(find_mask(observation, info))
        texts = (str(field.get_value(observation)) for field in self._text_fields)
        return hash((*texts, *(values.tobytes() for values in self._last_values.values())))

    def _check_mask(self, mask: Any) -> None:
        if mask is None:
            return
        parts = np.split(flatten_mask(self._spec, mask), np.cumsum(self._spec.discrete_sizes)[:-1])
        if not all(part.any() for part in parts):
            self._faults["mask", ""] = "An action mask allowed no action before the episode's end."

    def _check_field(self, field: ArraySpec, values: np.ndarray) -> None:
        name, (low, high) = field.name, field.flat_bounds
        previous_values, self._last_values[name] = self._last_values.get(name, values), values
        if values.size != field.size:
            return  # `ObservationReader` raises for this
        cast_values = values.astype(field.dtype)
        if (out_of_bounds := np.flatnonzero((cast_values < low) | (cast_values > high))).size:
            index = out_of_bounds[0]
            self._faults.setdefault(
                ("bounds", name),
                f"The observation field {name!r} held {values[index]:g} at index {index}, outside "
                f"its space's bounds of {low[index]:g} to {high[index]:g}.",
            )
        if field.storage_dtype.kind != "f" and (values != cast_values).any():
            self._faults["dtype", name] = (
                f"The observation field {name!r} is declared as {field.dtype}, but held "
                f"{values[values != cast_values][0]:g}, which that dtype cannot represent."
            )
        # Ignore rounding error in a feature that should be constant.
        has_changed = np.abs(values.astype(float) - previous_values) > 1e-3
        stored, previous_stored = (
            np.float32(array - np.array(field.origin or 0)) for array in (values, previous_values)
        )
        if field.storage_dtype.kind == "f" and (has_changed & (stored == previous_stored)).any():
            self._faults["precision", name] = (
                f"The observation field {name!r} changes too little for its magnitude "
                "to be resolved in 32 bits. Subtract its offset."
            )
