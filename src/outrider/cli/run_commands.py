"""The commands for one environment or run. Each declares its flags and calls `outrider.api`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from outrider import api
from outrider.cli.options import (
    BudgetOptions,
    CallbackOptions,
    Command,
    CommandResult,
    EnvOptions,
    EvalEpisodes,
    FunctionReference,
    OptionalFlag,
    RestoreOptions,
    RunOptions,
    SettingsOptions,
    SolveOptions,
    StepTimeoutOptions,
    create_output_directory,
    load_function,
    parse_pairs,
)
from outrider.runner.results import SearchResult


@dataclass(kw_only=True)
class Solve(RestoreOptions, SolveOptions):
    """Train until a policy meets the target or the budget is exhausted."""

    env: Positional[Annotated[OptionalFlag[str], arg(metavar="ENV")]] = None
    """A Gymnasium id, module:Id or file.py:function."""
    method: OptionalFlag[str] = None
    """A name from `outrider methods`, or a learner with modifiers: ppo+rnd. Default: auto."""
    config: Annotated[OptionalFlag[Path], arg(metavar="FILE")] = None
    """A file in the format of a run's settings.toml. Flags override it."""
    goal: FunctionReference = None
    """A function from (observation, info) to coordinates in the goal space."""
    copies: OptionalFlag[int] = None
    """Number of parallel environments. Sets the method's num_envs."""
    backend: OptionalFlag[Literal["auto", "compiled", "envpool", "gymnasium"]] = None
    """The vectorization backend. Default: the fastest one that supports the environment."""
    eval_episodes: EvalEpisodes = None
    """Episode count of the final evaluation. Default: 100, or as many as fit in --seconds."""

    def run(self) -> CommandResult:
        names = ("method", "config", "restore", "copies", "backend", "eval_episodes")
        arguments = self.get_values(*names) | self.get_arguments()
        with create_output_directory(self.out, self.env or "run") as out:
            return self.make_run_result(api.solve(self.env, out=out, **arguments))


@dataclass(kw_only=True)
class Search(SolveOptions):
    """Find a high-return trajectory by restoring states and exploring from them."""

    env: Positional[Annotated[str, arg(metavar="ENV")]]
    """A Gymnasium id, module:Id or file.py:function."""

    def run(self) -> CommandResult:
        with create_output_directory(self.out, self.env) as out:
            result = api.search(self.env, out=out, **self.get_arguments())
        return self.make_search_result(result, out)


@dataclass(kw_only=True)
class Check(EnvOptions):
    """Check an environment for errors, and show how `solve` would treat it."""

    env: Positional[Annotated[str, arg(metavar="ENV")]]
    """A Gymnasium id, module:Id or file.py:function."""

    def run(self) -> CommandResult:
        result = api.check(self.env, **self.get_env_arguments())
        return CommandResult(dataclasses.asdict(result), str(result), 0 if result.usable else 2)


@dataclass(kw_only=True)
class Resume(SettingsOptions, CallbackOptions, RunOptions, BudgetOptions):
    """Continue a run or a search. A new budget or target replaces the stored one."""

    goal: FunctionReference = None
    """The run's goal function, if it had one."""
    eval_episodes: EvalEpisodes = None
    """Replaces the stored episode count of the final evaluation."""

    def run(self) -> CommandResult:
        arguments = self.get_values("env", "eval_episodes") | self.get_budget_arguments()
        arguments |= self.load_callbacks() | {"settings": parse_pairs(self.settings)}
        result = api.resume(self.run_directory, **arguments)
        if isinstance(result, SearchResult):
            return self.make_search_result(result, self.run_directory)
        return self.make_run_result(result)


@dataclass(kw_only=True)
class Eval(RunOptions, StepTimeoutOptions):
    """Evaluate a run's policy on new episodes."""

    episodes: int = 100
    """Number of episodes."""
    seed: int = 0
    """Selects the episodes' seeds."""
    success: FunctionReference = None
    """The run's success predicate, if it had one."""

    def run(self) -> CommandResult:
        arguments = self.get_values("env", "episodes", "seed", "stall_seconds")
        result = api.evaluate(self.run_directory, success=load_function(self.success), **arguments)
        return CommandResult(dataclasses.asdict(result), f"{self.run_directory}: {result}")


@dataclass(kw_only=True)
class Report(Command):
    """Write an HTML report of the states that runs explored and where they plateaued."""

    run_directories: Positional[Annotated[list[Path], arg(metavar="RUN...")]]
    """Run or search directories, or the directory of one comparison."""
    out: Annotated[OptionalFlag[Path], arg(metavar="FILE")] = None
    """The output file. Default: report.html in the first directory."""
    env: OptionalFlag[str] = None
    """The environment for the animation, if it was user code."""
    animate: bool = True
    """Run one episode for an animation."""

    def run(self) -> CommandResult:
        path = api.report(*self.run_directories, out=self.out, env=self.env, animate=self.animate)
        return CommandResult({"out": str(path)}, str(path))


@dataclass(kw_only=True)
class Export(RunOptions):
    """Export a policy as ONNX, or episodes as a Minari dataset."""

    format: OptionalFlag[Literal["onnx", "minari"]] = None
    """Default: onnx for a run, minari for a search."""
    out: OptionalFlag[Path] = None
    """The output path. Default: policy.onnx or episodes-v0 in the run directory."""
    episodes: int = 10
    """Number of policy episodes in a Minari dataset."""

    def run(self) -> CommandResult:
        arguments = self.get_values("format", "out", "episodes", "env")
        path = api.export(self.run_directory, **arguments)
        return CommandResult({"out": str(path)}, str(path))
