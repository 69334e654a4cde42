"""Resolve a `RunConfig` from the user's arguments and an optional settings file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider.config import serialization
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments, require_user_code
from outrider.config.serialization import TYPE_KEY
from outrider.core.errors import OutriderError
from outrider.envs.factory import get_display_name
from outrider.envs.registry import references_code
from outrider.methods.schedule import Method


def resolve_config(
    arguments: RuntimeArguments,
    config_path: Path | None,
    env_kwargs: Mapping[str, Any] | None,
    **overrides: Any,
) -> tuple[RunConfig, RuntimeArguments]:
    """Merge the file at `config_path` with the `overrides` that are not None."""
    if not isinstance(arguments.method, Method | None):
        raise OutriderError(f"method must be a name or an Agent, not {arguments.method!r}.")
    config = RunConfig.from_toml(config_path) if config_path else RunConfig("")
    if arguments.method:
        overrides["method"] = serialization.get_type_name(arguments.method)
    if arguments.backend:
        config = replace(config, backend="auto")
    is_method_replaced = overrides.get("method") not in (None, config.method)
    is_replaced = {"method": is_method_replaced, "backend": bool(overrides.get("backend"))}
    required_names = tuple(key for key in config.own_code if not is_replaced.get(key))
    arguments = require_user_code(config, required_names, arguments)
    if not arguments.env:
        raise OutriderError("Name an environment, or a settings file that names one.")
    env_name = get_display_name(arguments.env)
    if config.env not in ("", env_name) and "env" not in config.own_code:
        # These values applied to the file's environment only.
        config = replace(config, env_kwargs={}, backend="auto")
        config = replace(config, simulator_cost=None, isolation=None)
    # A method composed of built-in components is named after its outermost component.
    if not (arguments.method or is_method_replaced) and config.agent.get(TYPE_KEY) == config.method:
        arguments = replace(arguments, method=serialization.deserialize_component(config.agent))
    kwargs = {**config.env_kwargs, **(env_kwargs or {})}
    optional_names = ("success", "cell", "goal", "backend")
    is_user_code = {
        "env": not isinstance(arguments.env, str) or references_code(arguments.env, kwargs),
        "method": not serialization.is_built_in(arguments.method),
        **{name: getattr(arguments, name) is not None for name in optional_names},
    }
    user_code_names = tuple(key for key, is_user_defined in is_user_code.items() if is_user_defined)
    config = replace(config, agent_from=config.agent_from or config.method)
    overrides |= {"env": env_name, "env_kwargs": kwargs, "own_code": user_code_names}
    return config.with_overrides(**overrides), arguments
