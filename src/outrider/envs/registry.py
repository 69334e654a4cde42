"""Resolution of environment names: registered ids, and functions in files or modules."""

import contextlib
import dataclasses
import importlib
import io
import re
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from outrider.core.errors import OutriderError, make_missing_extra_error, make_unknown_name_error
from outrider.envs.adapters.atari import FastSeededReset
from outrider.envs.adapters.vizdoom import VizDoomWrapper
from outrider.envs.user_code import import_user_module, load_file_function

# (id prefix pattern, module that registers the ids, extra that installs the module)
_ENV_FAMILIES = (
    (r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    (r"ALE/|\w+NoFrameskip-v", "ale_py", "atari"),
    (r"Fetch|PointMaze|AntMaze|Hand|Adroit|FrankaKitchen", "gymnasium_robotics", "robotics"),
    (r"SuperMarioBros", "gym_super_mario_bros", "mario"),
    (r"Vizdoom", "vizdoom.gymnasium_wrapper", "doom"),
)
_JAX_LIBRARY_ID_PATTERN = r"gymnax/(?P<gymnax>.+)|(?P<navix>Navix-.+)|(?P<craftax>Craftax-.+)"
# Keyed by the environment's package. Neither wrapper changes a policy's inputs or rewards.
_WRAPPERS = {"ale_py": FastSeededReset, "vizdoom": VizDoomWrapper}


def references_code(name: str, kwargs: dict[str, Any]) -> bool:
    """Return whether `name` triggers an import, or `kwargs` may name a module or a file."""
    return ":" in name or _contains_path(kwargs)


def _contains_path(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_contains_path, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(re.search(r"[:/\\]|\w\.\w", value))


def get_registration(name: str) -> EnvSpec | None:
    """Return the registration to send to workers, which do not run the registering script."""
    spec = gymnasium.registry.get(name.rpartition(":")[2])
    if spec and isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def make_registered_env(
    name: str, kwargs: dict[str, Any], registration: EnvSpec | None = None
) -> Any:
    if match := re.fullmatch(_JAX_LIBRARY_ID_PATTERN, name):
        from outrider.envs.adapters import jax_libraries

        package = str(match.lastgroup)
        return jax_libraries.make_library_env(package, match[package], kwargs)
    module_name, _, env_id = name.rpartition(":")
    _ensure_registered(module_name, env_id)
    if registration:
        gymnasium.registry[env_id] = registration
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            env = gymnasium.make(
                _apply_time_limit(env_id, kwargs), disable_env_checker=True, **kwargs
            )
    except gymnasium.error.DeprecatedEnv as error:
        raise OutriderError(str(error)) from None
    except gymnasium.error.DependencyNotInstalled as error:
        raise OutriderError(f"{env_id} cannot be constructed: {error}") from None
    except gymnasium.error.Error:
        if env_id in gymnasium.registry:
            raise
        raise make_unknown_name_error("environment", env_id, gymnasium.registry) from None
    except TypeError as error:
        if not kwargs:
            raise
        raise OutriderError(f"{env_id} does not take the arguments {kwargs}: {error}") from None
    wrapper = _WRAPPERS.get(type(env.unwrapped).__module__.partition(".")[0])
    return wrapper(env) if wrapper else env


def _apply_time_limit(env_id: str, kwargs: dict[str, Any]) -> str | EnvSpec:
    """Pass `max_episode_steps` to built-in tasks too; Gymnasium gives it only to `TimeLimit`."""
    spec, limit = gymnasium.registry.get(env_id), kwargs.get("max_episode_steps")
    if not (spec and limit and spec.namespace == "outrider"):
        return env_id
    return dataclasses.replace(spec, kwargs={**spec.kwargs, "max_episode_steps": limit})


def find_factory(name: str) -> Callable[..., Any] | None:
    """Return the callable that `file.py:name` or `module:name` refers to, or None for an id."""
    module_name, _, attribute = name.rpartition(":")
    if not module_name or module_name.endswith(".py"):
        return load_file_function(name)
    factory = getattr(import_user_module(module_name, attribute), attribute, None)
    return factory if callable(factory) and attribute not in gymnasium.registry else None


def _ensure_registered(module_name: str, env_id: str) -> None:
    if module_name:
        import_user_module(module_name, env_id)
    if env_id in gymnasium.registry:
        return
    for pattern, package, extra in _ENV_FAMILIES:
        if re.match(pattern, env_id, re.IGNORECASE):
            try:
                # These packages print notices on import, which each worker would repeat.
                with contextlib.redirect_stderr(io.StringIO()):
                    importlib.import_module(package)
            except ModuleNotFoundError:
                raise make_missing_extra_error(extra, env_id) from None
