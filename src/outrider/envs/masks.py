"""Action masks, in the formats of Gymnasium, sb3-contrib, RLlib and Tianshou."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.spaces import ArraySpec, EnvironmentSpec, MaskSource
from outrider.core.types import ACTION_MASK_KEY, Action, ArrayLike, Observation

_MASK_KEYS = ("action_mask", "action_masks")


class UndeclaredMaskError(OutriderError):
    """An info contains an action mask, but the run was configured without one."""

    def __str__(self) -> str:
        return (
            "info['action_mask'] appeared, but the run was set up without masks. Start a new "
            "run, with a mask from reset() too: all ones if every action is allowed."
        )


def find_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    """Return the mask in `info` or in a dictionary observation, or None."""
    for key in _MASK_KEYS:
        if (mask := info.get(key)) is not None:
            return mask
    if isinstance(observation, dict):
        for key in (*_MASK_KEYS, "mask") if "obs" in observation else _MASK_KEYS:
            if key in observation:
                return observation[key]
    return None


def make_mask_field(spec: EnvironmentSpec, source: MaskSource) -> ArraySpec:
    shape = (sum(spec.discrete_sizes),)
    return ArraySpec(
        (ACTION_MASK_KEY,), shape, "uint8", (0,), (1,), "continuous", mask_source=source
    )


@dataclass(frozen=True)
class MaskReader:
    """Reads the field `ACTION_MASK_KEY`. Without a mask, every action is allowed."""

    spec: EnvironmentSpec

    def __call__(self, observation: Any, info: dict[str, Any]) -> Any:
        mask = find_mask(observation, info)
        return 1 if mask is None else flatten_mask(self.spec, mask)


def flatten_mask(
    spec: EnvironmentSpec, mask: Any, batch_shape: tuple[int, ...] = (), xp: ModuleType = np
) -> ArrayLike:
    """Return flags [*batch_shape, sum(spec.discrete_sizes)], one per discrete action value.

    `mask` is flat, or nested as for `action_space.sample(mask=...)`. `xp` is NumPy or jax.numpy.
    """
    flag_count = sum(spec.discrete_sizes)
    if getattr(mask, "shape", None) == (*batch_shape, flag_count):
        return mask > 0

    def concatenate_leaves(nested: Any) -> ArrayLike:
        parts = [xp.asarray(leaf).reshape(*batch_shape, -1) for leaf in _get_leaves(nested)]
        return xp.concatenate(parts, -1)

    def flatten_field(field: ArraySpec, nested: Any) -> ArrayLike:
        if nested is None:
            return xp.ones((*batch_shape, sum(field.counts)), bool)
        flags = concatenate_leaves(nested)
        if field.shape and set(field.counts) == {2} and flags.shape[-1] == field.size:
            # Gymnasium's MultiBinary format: 0 and 1 force the bit, and 2 allows both values.
            return xp.stack([flags != 1, flags != 0], -1).reshape(*batch_shape, -1)
        if flags.shape[-1] != sum(field.counts):
            raise ValueError(f"got {flags.shape[-1]} flags")
        return flags > 0

    try:
        is_nested = isinstance(mask, Mapping) or _is_sequence_of_arrays(mask)
        if spec.actions[0].path and not is_nested:
            return concatenate_leaves(mask).reshape(*batch_shape, flag_count) > 0
        fields = [field for field in spec.actions if field.kind == "discrete"]
        return xp.concatenate([flatten_field(field, field.get_value(mask)) for field in fields], -1)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise OutriderError(
            f"The action mask does not fit the action space, whose discrete sizes are "
            f"{spec.discrete_sizes}: it should have {flag_count} flags ({error!r})."
        ) from None


def is_allowed(spec: EnvironmentSpec, observation: Observation, action: Action) -> np.ndarray:
    """Return [batch]: whether each row's mask allows every discrete component of its action."""
    if ACTION_MASK_KEY not in observation:
        return np.ones(len(action.discrete), bool)
    indices = action.discrete + np.cumsum([0, *spec.discrete_sizes[:-1]])
    return np.asarray(np.take_along_axis(observation[ACTION_MASK_KEY], indices, -1).all(-1))


def has_mask_method(env: gymnasium.Env[Any, Any]) -> bool:
    return env.has_wrapper_attr("action_masks")


class MaskMethodWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds the result of `env.action_masks()` to the info, except at an episode's final step."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._add_mask(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            info = self._add_mask(info)
        return observation, reward, terminated, truncated, info

    def _add_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        method = self.env.get_wrapper_attr("action_masks")
        return {**info, "action_mask": method() if callable(method) else method}


class MaskSourceDetector(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records where the environment provides a mask, and hence when a policy can require one."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.source: MaskSource = "method" if has_mask_method(env) else "info"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if find_mask(observation, {}) is not None:
            self.source = "observation"
        elif self.source == "info" and find_mask(None, info) is None:
            self.source = "step_info"
        return observation, info

    def step(self, action: Any) -> Any:
        _, _, terminated, truncated, info = result = self.env.step(action)
        is_missing = not (terminated or truncated) and find_mask(None, info) is None
        if is_missing and self.source in ("info", "step_info"):
            self.source = "some_info"
        return result


def _get_leaves(nested: Any) -> Iterator[Any]:
    if _is_sequence_of_arrays(nested):
        for child in nested:
            yield from _get_leaves(child)
    else:
        yield nested


def _is_sequence_of_arrays(value: Any) -> bool:
    return isinstance(value, tuple | list) and not all(map(np.isscalar, value))
