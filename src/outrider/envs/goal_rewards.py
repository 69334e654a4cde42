"""An environment's `compute_reward` and `compute_terminated`, made callable from jitted code.

Without `compute_terminated`, a goal counts as reached if its reward is at least
`compute_reward(desired_goal, desired_goal, info)`.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from outrider.core.spaces import ArraySpec, EnvironmentSpec
from outrider.core.types import ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY
from outrider.envs.goal_infos import make_array_fields, make_json_field, restore_info


def has_goals(env: Any, spec: EnvironmentSpec) -> bool:
    """Return whether `env`, a Gymnasium or JAX environment, implements the goal-env API."""
    field_names = {field.name for field in spec.observations}
    has_goal_fields = {ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY} <= field_names
    return has_goal_fields and _find_method(env, "compute_reward") is not None


def may_read_info(env: Any) -> bool:
    """Return False only if neither goal function's bytecode references its `info` parameter."""
    return any(map(_refers_to_info, _get_goal_functions(env)))


def make_info_fields(
    env: gymnasium.Env[Any, Any], is_jax_env: bool, observation: Any, info: dict[str, Any]
) -> list[ArraySpec]:
    """Return the replay fields that store infos like `info`, which `step` returned."""
    if is_jax_env:
        return [*make_array_fields(info)]
    tracked_info = _AccessTrackingDict(info)
    for function in _get_goal_functions(env):
        for goal_key in (DESIRED_GOAL_KEY, ACHIEVED_GOAL_KEY):
            function(observation[ACHIEVED_GOAL_KEY], observation[goal_key], tracked_info)
    return [make_json_field(info, tracked_info.read_keys)]


@dataclass(frozen=True, eq=False)
class JaxGoalReward:
    """The `GoalRewardFunction` of a JAX environment, batched with `vmap`."""

    env: Any
    info_fields: tuple[ArraySpec, ...]

    def compute_reward_and_termination(
        self, achieved_goal: Any, desired_goal: Any, info: Any, is_needed: Any
    ) -> tuple[Any, Any]:
        import jax

        compute_reward, compute_terminated = (
            function and jax.vmap(function)
            for function in (self.env.compute_reward, _find_method(self.env, "compute_terminated"))
        )
        info = restore_info(self.info_fields, info)
        reward = compute_reward(achieved_goal, desired_goal, info).astype(np.float32)
        if compute_terminated:
            return reward, compute_terminated(achieved_goal, desired_goal, info)
        return reward, reward >= compute_reward(desired_goal, desired_goal, info)


@dataclass(frozen=True, eq=False)
class HostGoalReward:
    """The `GoalRewardFunction` of a Gymnasium environment, called through `pure_callback`."""

    make_env: Callable[[], gymnasium.Env[Any, Any]]
    info_fields: tuple[ArraySpec, ...]

    def compute_reward_and_termination(
        self, achieved_goal: Any, desired_goal: Any, info: Any, is_needed: Any
    ) -> tuple[Any, Any]:
        import jax

        shapes = tuple(np.empty(is_needed.shape, dtype) for dtype in (np.float32, bool))
        callback = functools.partial(_compute_on_host, self._batched_functions, self.info_fields)
        return jax.pure_callback(callback, shapes, achieved_goal, desired_goal, info, is_needed)

    @functools.cached_property
    def _batched_functions(self) -> _BatchedGoalFunctions:
        env = self.make_env()
        initial_observations = [env.reset(seed=seed)[0] for seed in range(2)]
        # Use both reached and missed goals, to detect a function that accepts a batch but computes
        # the wrong result.
        pairs = [
            (first[ACHIEVED_GOAL_KEY], second[goal_key])
            for first in initial_observations
            for second in initial_observations
            for goal_key in (ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY)
        ]
        achieved_goal, desired_goal = (np.stack(column) for column in zip(*pairs[:7], strict=True))
        compute_reward = _find_method(env, "compute_reward")
        compute_terminated = _find_method(env, "compute_terminated")
        return _BatchedGoalFunctions(
            _vectorize_goal_function(compute_reward, achieved_goal, desired_goal),
            compute_terminated
            and _vectorize_goal_function(compute_terminated, achieved_goal, desired_goal),
            achieved_goal.dtype,
        )


class _BatchedGoalFunctions(NamedTuple):
    compute_reward: Any
    compute_terminated: Any
    dtype: np.dtype


def _compute_on_host(
    functions: _BatchedGoalFunctions,
    info_fields: tuple[ArraySpec, ...],
    achieved_goal: Any,
    desired_goal: Any,
    info: dict[str, Any],
    is_needed: Any,
) -> tuple[np.ndarray, np.ndarray]:
    rewards, terminated = np.zeros(len(is_needed), np.float32), np.zeros(len(is_needed), bool)
    if (rows := np.flatnonzero(np.asarray(is_needed))).size:
        achieved_goal, desired_goal = (
            np.asarray(goals)[rows].astype(functions.dtype)
            for goals in (achieved_goal, desired_goal)
        )

        @functools.cache
        def get_infos() -> list[dict[str, Any]]:
            arrays = {name: np.asarray(values) for name, values in info.items()}
            return [
                restore_info(info_fields, {name: values[row] for name, values in arrays.items()})
                for row in rows
            ]

        rewards[rows] = reward = functions.compute_reward(achieved_goal, desired_goal, get_infos)
        if functions.compute_terminated:
            terminated[rows] = functions.compute_terminated(achieved_goal, desired_goal, get_infos)
        else:
            success_reward = functions.compute_reward(desired_goal, desired_goal, get_infos)
            terminated[rows] = reward >= success_reward
    return rewards, terminated


def _vectorize_goal_function(
    function: Any, achieved_goal: np.ndarray, desired_goal: np.ndarray
) -> Any:
    """Return `function` as f(achieved_goal, desired_goal, get_infos) on batches.

    It is called once per batch if that matches per-row calls on the given goals and it does not
    read the info. Otherwise it is called once per row.
    """

    def call_by_row(achieved_goal: np.ndarray, desired_goal: np.ndarray, get_infos: Any) -> Any:
        return np.ravel(list(map(function, achieved_goal, desired_goal, get_infos(), strict=True)))

    def call_on_batch(achieved_goal: np.ndarray, desired_goal: np.ndarray, get_infos: Any) -> Any:
        tracked_info = _AccessTrackingDict({})
        try:
            result = function(achieved_goal, desired_goal, tracked_info)
        except Exception:
            if not tracked_info.was_read:
                raise
        if tracked_info.was_read:
            return call_by_row(achieved_goal, desired_goal, get_infos)
        return result

    tracked_info = _AccessTrackingDict({})
    try:
        batch_result = function(achieved_goal, desired_goal, tracked_info)
        row_results = call_by_row(achieved_goal, desired_goal, lambda: [{}] * len(achieved_goal))
    except Exception:  # user code may raise anything on a batch or an empty info
        return call_by_row
    # A scalar False is valid for a `compute_terminated` that never terminates.
    has_valid_shape = np.shape(batch_result) == row_results.shape or (
        batch_result is False and not row_results.any()
    )
    supports_batches = (
        has_valid_shape and not tracked_info.was_read and np.allclose(batch_result, row_results)
    )
    return call_on_batch if supports_batches else call_by_row


def _get_goal_functions(env: Any) -> list[Any]:
    functions = (_find_method(env, name) for name in ("compute_reward", "compute_terminated"))
    return [function for function in functions if function]


def _refers_to_info(goal_function: Any) -> bool:
    function = getattr(goal_function, "__func__", goal_function)
    index = 2 if function is goal_function else 3  # after `self`
    if not inspect.isfunction(function) or function.__code__.co_argcount <= index:
        return True
    name = function.__code__.co_varnames[index]
    operands = (instruction.argval for instruction in dis.get_instructions(function))
    return any(
        name in (operand if isinstance(operand, tuple) else (operand,)) for operand in operands
    )


def _find_method(env: Any, name: str) -> Any:
    if isinstance(env, gymnasium.Env):
        method = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
        return None if getattr(method, "__isabstractmethod__", False) else method
    return getattr(env, name, None)


class _AccessTrackingDict(dict[str, Any]):
    """Records reads. It subclasses `dict` to pass type checks, but uses `Mapping`'s accessors."""

    get, keys, items, values = Mapping.get, Mapping.keys, Mapping.items, Mapping.values  # type: ignore[assignment]
    __contains__ = Mapping.__contains__

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries, self.read_keys, self.was_read = entries, set[str](), False

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        self.read_keys.add(key)
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return iter(self._entries)

    def __len__(self) -> int:
        self.was_read = True
        return len(self._entries)
