"""Option groups shared by the commands, and the parsers of their values."""

import contextlib
import itertools
import pkgutil
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from tyro.conf import FlagCreatePairsOff, Positional, UseAppendAction, arg

from outrider.core.errors import OutriderError, make_conflict_error
from outrider.envs.registry import references_code
from outrider.envs.user_code import import_user_module, load_file_function
from outrider.runner.results import RunResult, SearchResult

KeyValuePairs = Annotated[
    list[str], UseAppendAction, arg(metavar="NAME=VALUE", help_behavior_hint="(repeatable)")
]
# Hides `default: None` in --help, because each help text states the effective default.
type OptionalFlag[Value] = Annotated[Value | None, arg(help_behavior_hint="")]
EvalEpisodes = Annotated[OptionalFlag[int], arg(metavar="N")]
FunctionReference = Annotated[OptionalFlag[str], arg(metavar="FILE.py:FUNCTION")]

_FUNCTION_FLAGS = ("success", "cell", "goal")  # the flags whose value references a function


class CommandResult(NamedTuple):
    data: dict[str, Any]  # printed instead of `text` with --json
    text: str
    exit_code: int = 0


@dataclass(kw_only=True)
class Command:
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object on standard output."""

    def get_values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def runs_user_code(self) -> bool:
        flags = vars(self)
        env_kwargs = parse_pairs(flags.get("env_kwargs", []))
        envs = flags.get("envs", [flags.get("env") or ""])
        return any(map(flags.get, _FUNCTION_FLAGS)) or any(
            references_code(env, env_kwargs) for env in envs
        )


@dataclass(kw_only=True)
class StepTimeoutOptions(Command):
    stall_seconds: OptionalFlag[float] = None
    """Timeout of one environment step, in seconds. Default: 60."""


@dataclass(kw_only=True)
class BudgetOptions(StepTimeoutOptions):
    steps: Annotated[OptionalFlag[float], arg(metavar="N")] = None
    """Total budget in training steps."""
    seconds: OptionalFlag[float] = None
    """Total wall-clock budget in seconds. Default without --steps: 600."""
    target_return: OptionalFlag[float] = None
    """Mean return to reach. Default target: the environment's reward threshold, or else a success
    rate of 0.9."""
    target_success: OptionalFlag[float] = None
    """Success rate to reach, from 0 to 1."""
    progress: bool = True
    """Print progress to standard error."""
    workers: Annotated[OptionalFlag[int], arg(metavar="N")] = None
    """Number of worker processes. Default: as many as increase throughput."""
    ray: Annotated[OptionalFlag[str], arg(metavar="ADDRESS")] = None
    """Run the workers on Ray: `local` starts a cluster, and an address joins one."""

    def get_budget_arguments(self) -> dict[str, Any]:
        names = [flag.name for flag in fields(BudgetOptions) if flag.name != "json"]
        return self.get_values(*names)

    def make_run_result(self, run: RunResult) -> CommandResult:
        text = "" if self.progress else str(run)
        return CommandResult(run.to_json(), text, int(run.solved is False))

    def make_search_result(self, search: SearchResult, output_directory: Path) -> CommandResult:
        text = f"The actions are in {output_directory / 'found.json'}."
        text = text if self.progress else f"{search} {text}"
        return CommandResult(search.to_json(), text, int(search.reached is False))


@dataclass(kw_only=True)
class CallbackOptions(Command):
    success: FunctionReference = None
    """A predicate that returns whether an outrider.Episode succeeded."""
    cell: FunctionReference = None
    """A function from (observation, info) to a cell. Equal cells count as one state."""

    def load_callbacks(self) -> dict[str, Any]:
        names = (name for name in _FUNCTION_FLAGS if hasattr(self, name))
        return {name: load_function(getattr(self, name)) for name in names}


@dataclass(kw_only=True)
class EnvOptions(StepTimeoutOptions):
    seed: OptionalFlag[int] = None
    """Seed of all randomness in the run. Default: 0."""
    env_kwargs: KeyValuePairs = field(default_factory=list)
    """A keyword argument of the environment: --env-kwargs size=30."""
    episode_limit: OptionalFlag[int] = None
    """Step count at which episodes are truncated if the environment declares no time limit.
    Default: 10,000 in training, and more in evaluation."""

    def get_env_arguments(self) -> dict[str, Any]:
        arguments = self.get_values("seed", "episode_limit", "stall_seconds")
        return {**arguments, "env_kwargs": parse_pairs(self.env_kwargs)}


@dataclass(kw_only=True)
class RestoreOptions(Command):
    restore: OptionalFlag[bool] = None
    """Allow snapshots and seed replay. Default: allowed."""


@dataclass(kw_only=True)
class SettingsOptions(Command):
    settings: Annotated[KeyValuePairs, arg(aliases=["--set"])] = field(default_factory=list)
    """Override a setting of the method: --set learning_rate=1e-3."""


@dataclass(kw_only=True)
class NewRunOptions(SettingsOptions, EnvOptions, BudgetOptions):
    out: OptionalFlag[Path] = None
    """The output directory. Default: a directory under runs/."""

    def get_arguments(self) -> dict[str, Any]:
        settings = parse_pairs(self.settings)
        return {"settings": settings, **self.get_env_arguments(), **self.get_budget_arguments()}


@dataclass(kw_only=True)
class SolveOptions(CallbackOptions, NewRunOptions):
    def get_arguments(self) -> dict[str, Any]:
        return super().get_arguments() | self.load_callbacks()


@dataclass(kw_only=True)
class RunOptions(Command):
    run_directory: Positional[Annotated[Path, arg(metavar="RUN")]]
    """The run directory."""
    env: OptionalFlag[str] = None
    """The run's environment, if it was user code."""


def parse_pairs(pairs: list[str]) -> dict[str, Any]:
    """Parse `NAME=VALUE` pairs. A value is a TOML literal, or else a plain string."""
    parsed: dict[str, Any] = {}
    for pair in pairs:
        name, separator, text = (token.strip() for token in pair.partition("="))
        if not separator:
            raise OutriderError(f"{pair!r} must have the form NAME=VALUE.")
        with_leading_zero = re.sub(r"^(-?)\.", r"\g<1>0.", text)
        toml_literal = {"True": "true", "False": "false"}.get(text, with_leading_zero)
        try:
            value = tomllib.loads(f"value = {toml_literal}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        if name in parsed and parsed[name] != value:
            raise make_conflict_error(name, parsed[name], value)
        parsed[name] = value
    return parsed


def load_function(name: str | None) -> Any:
    if name is None:
        return None
    with contextlib.chdir("."):  # an import may change the working directory
        return load_file_function(name) or _load_module_function(name)


def _load_module_function(name: str) -> Any:
    try:
        import_user_module(name.partition(":" if ":" in name else ".")[0], name)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise OutriderError(
            f"Cannot load {name!r} as file.py:function or module:function: {error}"
        ) from None


@contextlib.contextmanager
def create_output_directory(output_directory: Path | None, name: str) -> Iterator[Path]:
    """Yield `output_directory`, or if it is None a new directory `runs/<name>-<suffix>`.

    The new directory is created immediately, so that concurrent commands get different ones.
    """
    if output_directory:
        yield output_directory
        return
    stem = re.sub(r"[^\w-]+", "-", name).strip("-")[-60:]
    for suffix in itertools.count(1):
        try:
            (directory := Path("runs", f"{stem}-{suffix}")).mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise OutriderError(f"Cannot write to {directory}: {error}") from None
    try:
        yield directory
    finally:
        with contextlib.suppress(OSError):
            directory.rmdir()  # succeeds only if the directory is still empty
