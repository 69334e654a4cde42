"""Adapters from gymnax, Craftax and Navix to `Env`. Each library is imported only on demand."""

import contextlib
import functools
import importlib
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.errors import OutriderError, make_missing_extra_error, make_unknown_name_error
from outrider.core.interfaces import Env
from outrider.core.prng import make_key


class GymnaxAdapter(Env):
    """Adapts a gymnax environment, or a Craftax one, which has the same interface."""

    env: Any
    params: Any

    @property
    def observation_space(self) -> spaces.Space[Any]:
        space = _to_gymnasium_space(self.env.observation_space(self.params))
        observation = jax.eval_shape(lambda: self.reset(make_key(0, 0)))[1]
        # Some environments declare the wrong shape.
        if isinstance(space, spaces.Box) and space.shape != observation.shape:
            return spaces.Box(space.low.min(), space.high.max(), observation.shape, space.dtype)
        return space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return _to_gymnasium_space(self.env.action_space(self.params))

    @property
    def max_episode_steps(self) -> int:
        return int(getattr(self.params, "max_timesteps", None) or self.params.max_steps_in_episode)

    def reset(self, key: Array) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(self._convert_key(key), self.params)
        return jax.tree.map(jnp.asarray, state), observation

    def step(self, state: Any, action: Any, key: Array) -> tuple[Any, Any, Array, Array, Any]:
        observation, state, reward, terminated, _ = self.env.step_env(
            self._convert_key(key), state, action, self.params
        )
        if hasattr(self.params, "max_timesteps"):  # Craftax reports truncation as termination
            terminated &= state.timestep < self.params.max_timesteps
        return state, observation, jnp.reshape(reward, ()), jnp.reshape(terminated, ()), {}

    def _convert_key(self, key: Array) -> Array:
        """Keep Outrider's key type, which compiles much faster, for gymnax's built-in tasks.

        Those store no key in their state. Other environments get a legacy key.
        """
        is_builtin = type(self.env).__module__.startswith("gymnax.environments.")
        return key if is_builtin else _to_legacy_key(key)


class NavixAdapter(Env):
    """Adapts a Navix environment."""

    env: Any

    @property
    def observation_space(self) -> spaces.Box:
        space = self.env.observation_space
        # Categorical grids declare a maximum below the values that they contain.
        bounds = space.minimum, 255 if space.dtype == np.uint8 else space.maximum
        low, high = (np.broadcast_to(bound, space.shape).astype(space.dtype) for bound in bounds)
        return spaces.Box(low, high, dtype=space.dtype)

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(int(self.env.action_space.maximum) + 1)

    @property
    def max_episode_steps(self) -> int:
        return int(self.env.max_steps)

    def reset(self, key: Array) -> tuple[Any, Any]:
        timestep = self.env.reset(_to_legacy_key(key))
        return self._drop_render_cache(timestep), timestep.observation

    def step(self, state: Any, action: Any, key: Array) -> tuple[Any, Any, Array, Array, Any]:
        # The public `step` autoresets, which under vmap computes a reset at every call.
        timestep = self.env._step(state, action)
        return timestep, timestep.observation, timestep.reward, timestep.is_termination(), {}

    def _drop_render_cache(self, timestep: Any) -> Any:
        """Remove the cached rendering of the walls, which only RGB observations need."""
        if "rgb" in getattr(self.env.observation_fn, "__name__", "rgb"):
            return timestep
        return timestep.replace(state=timestep.state.replace(cache=None))


def adapt_env(candidate: Any) -> Any:
    """Wrap what `gymnax.make`, `navix.make` or Craftax returns as an `Env`; return others as is."""
    env, params = (
        candidate if isinstance(candidate, tuple) and len(candidate) == 2 else (candidate, None)
    )
    if hasattr(env, "step_env") and hasattr(env, "reset_env"):
        return GymnaxAdapter(env, env.default_params if params is None else params)
    navix = sys.modules.get("navix")
    return NavixAdapter(env) if navix and isinstance(env, navix.Environment) else candidate


def make_library_env(package: str, name: str, kwargs: dict[str, Any]) -> Env:
    return _make_cached_env(package, name, json.dumps(kwargs, sort_keys=True))


@functools.lru_cache(4)  # so that instances share their jitted functions
def _make_cached_env(package: str, name: str, kwargs_json: str) -> Env:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            library = importlib.import_module(package + ".craftax_env" * (package == "craftax"))
    except ModuleNotFoundError:
        raise make_missing_extra_error(package, name) from None
    kwargs = json.loads(kwargs_json)
    try:
        if package == "navix":
            if name not in (registered_names := library.environments.registry.registry()):
                raise make_unknown_name_error("environment", name, registered_names)
            if isinstance(function_name := kwargs.get("observation_fn"), str):
                kwargs["observation_fn"] = getattr(library.observations, function_name)
            return NavixAdapter(library.make(name, **kwargs))
        if package == "craftax":
            env = library.make_craftax_env_from_name(name, auto_reset=False)
            return GymnaxAdapter(env, env.default_params.replace(**kwargs))
        if name not in library.registered_envs:
            valid_ids = (f"gymnax/{env_name}" for env_name in library.registered_envs)
            raise make_unknown_name_error("environment", f"gymnax/{name}", valid_ids)
        # A keyword that names a field of the params sets it. The others go to the constructor.
        param_fields = vars(library.make(name)[1])
        param_overrides = {key: kwargs.pop(key) for key in list(kwargs) if key in param_fields}
        env, params = library.make(name, **kwargs)
        return GymnaxAdapter(env, params.replace(**param_overrides))
    except (AttributeError, TypeError, ValueError) as error:
        raise OutriderError(f"{name} cannot be constructed: {error}") from None


def _to_legacy_key(key: Array) -> Array:
    """Return a legacy uint32[2] key, the form that these libraries store in their states."""
    return jax.random.bits(key, (2,), jnp.uint32)


def _to_gymnasium_space(space: Any) -> spaces.Space[Any]:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if isinstance(subspaces := getattr(space, "spaces", None), dict):
        return spaces.Dict(
            {key: _to_gymnasium_space(subspace) for key, subspace in subspaces.items()}
        )
    if subspaces is not None:
        return spaces.Tuple(map(_to_gymnasium_space, subspaces))
    dtype = np.float32 if np.dtype(space.dtype).kind == "f" else np.dtype(space.dtype).type
    low, high = (
        np.broadcast_to(bound, space.shape).astype(dtype) for bound in (space.low, space.high)
    )
    return spaces.Box(low, high, dtype=dtype)
