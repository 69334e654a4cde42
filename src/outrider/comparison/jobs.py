"""Validation of a comparison's arguments, and their expansion into one job per run."""

import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider import api
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments, measure_simulator
from outrider.core.errors import OutriderError, make_unknown_name_error
from outrider.envs.factory import get_display_name
from outrider.methods import registry
from outrider.methods.schedule import Method
from outrider.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class Job:
    env_name: str
    method_name: str
    seed: int
    env: Any
    method: Any
    arguments: dict[str, Any]  # keyword arguments of `solve`
    is_exclusive: bool  # whether the simulator may not support concurrent runs

    @property
    def relative_directory(self) -> Path:
        return Path(to_slug(self.env_name), to_slug(self.method_name), f"seed-{self.seed}")

    def run(self, path: Path, core_count: int) -> None:
        common_arguments = {
            "env": self.env,
            "method": self.method,
            "workers": core_count,
            "progress": False,
        }
        if RunDirectory(path).config_path.exists():
            api.resume(path, stall_seconds=self.arguments["stall_seconds"], **common_arguments)
        else:
            api.solve(seed=self.seed, out=path, **common_arguments, **self.arguments)

    def __str__(self) -> str:
        return f"{self.method_name} on {self.env_name}, seed {self.seed}"


def create_jobs(
    envs: Any, methods: Any, seeds: range, arguments: dict[str, Any], stall_seconds: float | None
) -> list[Job]:
    """Validate the arguments and return one job per seed, environment and method.

    Jobs are ordered by seed, so that every method has results early.
    """
    envs, methods = _index_by_name("envs", envs), _index_by_name("methods", methods)
    for name, method in methods.items():
        if isinstance(method, str):
            registry.parse_method_name(method)
        elif not isinstance(method, Method):
            raise OutriderError(f"A method must be a name or an Agent, not {method!r}.")
        if name == registry.get_baseline_name(name) and method != name:
            raise OutriderError(
                f"The method name {name!r} is reserved for a baseline. Choose another name."
            )
    methods = {name: name for name in map(registry.get_baseline_name, methods)} | methods
    shared_arguments = {name: value for name, value in arguments.items() if name != "settings"}
    # `stall_seconds` does not affect results, so it is not in the plan and may differ on resuming.
    shared_arguments["stall_seconds"] = stall_seconds
    config = RunConfig("").with_overrides(**shared_arguments)
    config.check_serializable()
    is_exclusive = {env_name: _is_exclusive(env, config) for env_name, env in envs.items()}
    overrides = {name: dict[str, Any]() for name in methods}
    # Per-method values are sorted last, so that they override the values for all methods.
    for key, value in sorted(arguments["settings"].items(), key=lambda item: ":" in item[0]):
        method_name, _, setting = key.rpartition(":")
        if method_name and method_name not in methods:
            raise make_unknown_name_error(f"method in the setting {key}:", method_name, methods)
        for name in [method_name] if method_name else methods:
            overrides[name][setting] = value
    return [
        Job(
            env_name,
            name,
            seed,
            env,
            method,
            {**shared_arguments, "settings": overrides[name]},
            is_exclusive[env_name],
        )
        for seed in seeds
        for env_name, env in envs.items()
        for name, method in methods.items()
    ]


def _is_exclusive(env: Any, config: RunConfig) -> bool:
    """Return whether the simulator supports only one instance at a time.

    Raises if the environment cannot be created. Later errors are reported by its runs.
    """
    with RuntimeArguments(env) as runtime_arguments:
        env_factory = runtime_arguments.make_env_factory(config)
        env_factory.make_user_env().close()
        with suppress(Exception):
            _, metadata = runtime_arguments.inspect_environment(config, env_factory=env_factory)
            return measure_simulator(config, env_factory, metadata, True).isolation == "single"
    return False


def _index_by_name(argument_name: str, values: Any) -> dict[str, Any]:
    if isinstance(values, Mapping):
        values_by_name = {str(name): value for name, value in values.items()}
    else:
        items = values if isinstance(values, Sequence) and not isinstance(values, str) else [values]
        values_by_name = {}
        for item in items:
            name = get_display_name(item)
            if values_by_name.setdefault(name, item) is not item and not isinstance(item, str):
                raise OutriderError(
                    f"Two {argument_name} are named {name}. Pass a dictionary with distinct names."
                )
    if not values_by_name:
        raise OutriderError(f"{argument_name} must not be empty.")
    return values_by_name


def to_slug(name: str) -> str:
    """Return a safe directory name. A checksum suffix keeps different names distinct."""
    slug = re.sub(r"[^A-Za-z0-9+-]+", "-", name).strip("-")[-60:]
    return slug if slug == name != "" else f"{slug}-{zlib.crc32(name.encode()):08x}".lstrip("-")
