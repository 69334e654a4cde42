"""`RunConfig`: the settings of a run, and their TOML file."""

import dataclasses
import json
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from outrider.core import limits
from outrider.core.errors import OutriderError, make_unknown_name_error
from outrider.core.validation import (
    FloatNotNaN,
    Fraction,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    check_fields,
)
from outrider.envs.analysis.costs import CostClass, Isolation
from outrider.envs.vector.backends import BackendName
from outrider.envs.vector.step_timeout import DEFAULT_STEP_TIMEOUT_SECONDS
from outrider.storage import files
from outrider.storage.migrations import infer_settings_version, migrate_settings
from outrider.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class RunConfig:
    """The settings of a run. The fields are the top-level keys of `settings.toml`.

    Attributes:
        env: Name of the environment.
        method: Name of the method.
        seed: Seed of the whole run.
        steps: Budget in environment steps.
        seconds: Budget in wall-clock seconds.
        target_return: Mean return at which the task counts as solved.
        target_success: Success rate at which the task counts as solved.
        restore: Whether state restoration is allowed.
        backend: Name of the backend, or "auto".
        episode_limit: Maximum episode length in steps. `limits.DEFAULT_EPISODE_LIMIT` if None.
        eval_episodes: Number of test episodes.
        simulator_cost: The simulator's cost class. Measured if None.
        isolation: How environment instances are isolated from each other. Measured if None.
        stall_seconds: Timeout for one call of the environment.
        own_code: Names of the arguments that were user code, and must be passed again.
        agent_from: The method from which `agent` was resolved.
        env_kwargs: The environment's constructor arguments.
        pixels: Fields of `FrameConfig`.
        agent: The resolved settings of every component.
    """

    env: str
    method: str = "auto"
    seed: NonNegativeInt = 0
    steps: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    target_return: FloatNotNaN | None = None
    target_success: Fraction | None = None
    restore: bool = True
    backend: BackendName = "auto"
    episode_limit: PositiveInt | None = None
    eval_episodes: PositiveInt | None = None
    simulator_cost: CostClass | None = None
    isolation: Isolation | None = None
    stall_seconds: PositiveFloat = DEFAULT_STEP_TIMEOUT_SECONDS
    own_code: tuple[str, ...] = ()
    agent_from: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    pixels: dict[str, Any] = field(default_factory=dict)
    agent: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # TOML and JSON accept only built-in number types
                object.__setattr__(self, name, value := value.item())
            if (
                name in ("steps", "episode_limit", "eval_episodes")
                and isinstance(value, float)
                and value % 1 == 0
            ):
                object.__setattr__(self, name, int(value))  # accept literals such as 1e6
        check_fields(self)
        episode_limit = self.episode_limit or 0
        limits.check_limit(
            limits.MAX_EPISODE_STEPS, episode_limit, "episode_limit is {}", "Decrease it."
        )

    def with_overrides(self, **overrides: Any) -> RunConfig:
        """Return a copy with those `overrides` that are not None."""
        return dataclasses.replace(
            self, **{name: value for name, value in overrides.items() if value is not None}
        )

    def check_serializable(self) -> None:
        try:
            tomli_w.dumps(self.env_kwargs)
        except TypeError:
            raise OutriderError(
                f"env_kwargs {self.env_kwargs} cannot be written to settings.toml. Construct the "
                "environment in a function instead, and pass that as env."
            ) from None

    def write_toml(self, path: Path) -> None:
        values = {
            name: value for name, value in dataclasses.asdict(self).items() if value is not None
        }
        with files.write_atomically(path) as temporary_path:
            temporary_path.write_text(
                tomli_w.dumps({"format": files.FORMAT_VERSION, **values}), "utf-8"
            )

    @classmethod
    def from_toml(cls, path: Path) -> RunConfig:
        """Read a settings file. Every key is optional, and a missing `env` becomes ""."""
        try:
            contents = path.read_bytes()
            data = tomllib.loads(contents.decode(json.detect_encoding(contents)))
        except OSError as error:
            raise OutriderError(f"Cannot read {path}: {error.strerror}.") from None
        except ValueError as error:
            raise OutriderError(f"{path} is not valid TOML or is not Unicode: {error}") from None
        files.check_format_version(
            version := data.pop("format", infer_settings_version(data)), path
        )
        if version == 1:
            data = migrate_settings(data)
        field_names = [field.name for field in dataclasses.fields(cls)]
        for name in data.keys() - field_names:
            raise make_unknown_name_error(f"key in {path}:", name, field_names)
        try:
            return cls.from_dict({"env": "", **data})
        except OutriderError as error:
            raise OutriderError(f"In {path}: {error}") from None

    @classmethod
    def from_run_directory(cls, run_directory: RunDirectory) -> RunConfig:
        if not run_directory.config_path.is_file():
            message = f"{run_directory.path} is not a run directory: it has no settings.toml."
            if (kind := run_directory.read_checkpoint_kind()) not in (None, "checkpoint"):
                message += f" It was written by {kind}(), and only a run of solve() has one."
            raise OutriderError(message)
        return cls.from_toml(run_directory.config_path)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> RunConfig:
        """Build from values of TOML or JSON, which have lists in place of tuples."""
        if isinstance(data.get("own_code"), list):
            data = data | {"own_code": tuple(data["own_code"])}
        return cls(**data)
