"""Adapters of a JAX environment: batched for `scan`, as a `VectorEnv`, and as a Gymnasium env."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.compilation import jit
from outrider.core.deadline import get_deadline
from outrider.core.interfaces import Env
from outrider.core.prng import make_key
from outrider.core.pytrees import tree_where
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import ACTION_MASK_KEY, Action, Observation, StepResult, get_batch_size
from outrider.envs.action_replay import replay_actions
from outrider.envs.goal_infos import InfoReader
from outrider.envs.masks import find_mask, flatten_mask
from outrider.envs.observations import get_reported_success
from outrider.envs.vector.base import RestorableVectorEnv, RestorePoint


class JaxEnvState(NamedTuple):
    """The state of one episode. `seed` determines all its randomness, on every backend."""

    state: Any
    seed: Array
    elapsed_steps: Array


def reset_env(env: Env, seed: Array) -> tuple[JaxEnvState, Any]:
    state, observation = env.reset(make_key(seed, 0))
    return JaxEnvState(state, seed, jnp.uint32(0)), observation


def step_env(env: Env, env_state: JaxEnvState, action: Any) -> tuple[JaxEnvState, tuple[Any, ...]]:
    """Return the next state, and the five values of Gymnasium's `step`."""
    elapsed_steps = env_state.elapsed_steps + 1
    key = make_key(env_state.seed, elapsed_steps)
    state, observation, reward, terminated, info = env.step(env_state.state, action, key)
    truncated = elapsed_steps >= env.max_episode_steps
    # `where` and `scan` require stable dtypes, which user-written environments rarely keep.
    state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, env_state.state)
    result = observation, reward, terminated, truncated, info
    return JaxEnvState(state, env_state.seed, elapsed_steps), result


@dataclass(frozen=True)
class VmapEnv:
    """Pure batched `reset` and `step` functions with flat observations and actions."""

    env: Env
    spec: EnvironmentSpec

    def reset(self, seeds: Array) -> tuple[JaxEnvState, Observation]:
        env_states, observation = jax.vmap(functools.partial(reset_env, self.env))(seeds)
        return env_states, self._read_observation(observation, {})

    def step(self, env_states: JaxEnvState, action: Action) -> tuple[JaxEnvState, StepResult]:
        env_action = self.spec.nest_action(self.spec.to_action_arrays(action))
        env_states, result = jax.vmap(functools.partial(step_env, self.env))(env_states, env_action)
        observation, reward, terminated, truncated, info = result
        return env_states, StepResult(
            self._read_observation(observation, info),
            reward.astype(jnp.float32),
            terminated.astype(bool),
            truncated,
            jnp.full(reward.shape, get_reported_success(info), jnp.int8),
        )

    def _read_observation(self, observation: Any, info: dict[str, Any]) -> Observation:
        batch = {
            field.name: field.get_value(observation).astype(field.storage_dtype)
            for field in self.spec.observations
        }
        num_envs = get_batch_size(batch)
        for field in self.spec.extras:
            if field.name == ACTION_MASK_KEY:
                mask = find_mask(observation, info)
                values = 1 if mask is None else flatten_mask(self.spec, mask, (num_envs,), jnp)
            else:
                values = InfoReader(field)(observation, info)
            batch[field.name] = jnp.full((num_envs, *field.shape), values, field.storage_dtype)
        return batch


class JaxVectorEnv(RestorableVectorEnv):
    """A `RestorableVectorEnv` for a JAX environment.

    Each call computes all environments, and discards the updates outside `env_indices`.
    """

    def __init__(self, env: Env, spec: EnvironmentSpec, num_envs: int) -> None:
        vmap_env = VmapEnv(env, spec)

        def reset(
            env_states: JaxEnvState, is_selected: Array, seeds: Array
        ) -> tuple[JaxEnvState, Observation]:
            initial_states, observation = vmap_env.reset(seeds)
            return tree_where(is_selected, initial_states, env_states), observation

        def step(
            env_states: JaxEnvState, is_selected: Array, action: Action
        ) -> tuple[JaxEnvState, StepResult]:
            next_states, result = vmap_env.step(env_states, action)
            return tree_where(is_selected, next_states, env_states), result

        shapes = jax.eval_shape(vmap_env.reset, np.zeros(num_envs, np.uint32))[0]
        self._env_states = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        self._num_envs, self._jitted_reset, self._jitted_step = num_envs, jit(reset), jit(step)

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        observation: Observation = self._call_masked(
            self._jitted_reset, env_indices, seeds.astype(np.uint32)
        )
        return observation

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        get_deadline().step_count += len(env_indices)
        result: StepResult = self._call_masked(self._jitted_step, env_indices, action)
        return result

    def save(self, env_indices: np.ndarray) -> list[Any]:
        leaves = [np.asarray(leaf)[env_indices] for leaf in jax.tree.leaves(self._env_states)]
        return list(zip(*leaves, strict=True))

    def load(self, env_indices: np.ndarray, restore_points: list[RestorePoint]) -> None:
        indexed_points = list(enumerate(restore_points))
        if reset_rows := [row for row, point in indexed_points if point.snapshot is None]:
            seeds = np.array([restore_points[row].seed for row in reset_rows])
            self.reset(env_indices[reset_rows], seeds)
        self._env_states = jax.tree.map(np.array, self._env_states)
        leaves = jax.tree.leaves(self._env_states)
        for env_index, point in zip(env_indices, restore_points, strict=True):
            for leaf, value in zip(leaves, point.snapshot or (), strict=False):
                leaf[env_index] = value
        if replay_rows := [row for row, point in indexed_points if point.actions]:
            sequences = [point.actions for point in restore_points if point.actions]
            replay_actions(self, env_indices[replay_rows], sequences)
        if reseed_rows := [row for row, point in indexed_points if point.noise_seed is not None]:
            noise_seeds = [restore_points[row].noise_seed for row in reseed_rows]
            self._env_states = self._env_states._replace(seed=np.array(self._env_states.seed))
            self._env_states.seed[env_indices[reseed_rows]] = noise_seeds

    def _call_masked(self, function: Any, env_indices: np.ndarray, argument: Any) -> Any:
        def scatter_rows(rows: np.ndarray) -> np.ndarray:
            full = np.zeros((self._num_envs, *rows.shape[1:]), rows.dtype)
            full[env_indices] = rows
            return full

        padded = jax.tree.map(scatter_rows, (np.ones(len(env_indices), bool), argument))
        self._env_states, result = function(self._env_states, *padded)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[env_indices], result)


class JaxToGymnasium(gymnasium.Env[Any, Any]):
    """One instance of a JAX environment behind the Gymnasium API."""

    def __init__(self, jax_env: Env) -> None:
        self.jax_env = jax_env
        self.observation_space = jax_env.observation_space
        self.action_space = jax_env.action_space
        self._jitted_reset, self._jitted_step = _get_jitted_functions(jax_env)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**32)) if seed is None else seed
        self._env_state, observation = self._jitted_reset(np.uint32(seed % 2**32))
        return jax.tree.map(_to_numpy, observation), {}

    def get_state(self) -> JaxEnvState:
        env_state: JaxEnvState = jax.tree.map(np.asarray, self._env_state)
        return env_state

    def set_state(self, env_state: JaxEnvState) -> None:
        self._env_state = env_state

    def reseed(self, seed: int) -> None:
        self._env_state = self._env_state._replace(seed=np.uint32(seed))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._env_state, result = self._jitted_step(
            self._env_state, jax.tree.map(np.asarray, action)
        )
        observation, reward, terminated, truncated, info = jax.tree.map(_to_numpy, result)
        return observation, float(reward), bool(terminated), bool(truncated), info


_JIT_CACHE: list[tuple[Env, tuple[Any, Any]]] = []


def _get_jitted_functions(env: Env) -> tuple[Any, Any]:
    """Return jitted (reset, step), shared between equal environments.

    The cache is a list, because environments may hold arrays and so are not hashable.
    """
    for cached_env, functions in _JIT_CACHE:
        if cached_env is env or (type(cached_env) is type(env) and cached_env == env):
            return functions
    functions = jit(functools.partial(reset_env, env)), jit(functools.partial(step_env, env))
    _JIT_CACHE[:] = [(env, functions), *_JIT_CACHE[:7]]
    return functions


def _to_numpy(array: Array) -> Any:
    return np.array(array)[()]
