"""Starting and resuming a training run or a search."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import (
    RuntimeArguments,
    require_user_code,
    restart_on_late_mask,
)
from outrider.core.errors import OutriderError
from outrider.monitoring.metrics_logger import MetricsCallback
from outrider.runner.budget import Budget
from outrider.runner.context import change_settings, create_context, load_context
from outrider.runner.results import RunResult, SearchResult
from outrider.runner.search import Search
from outrider.runner.search_run import create_search, load_search, run_search
from outrider.runner.signals import DeferredSignals
from outrider.runner.supervision import supervise_environments
from outrider.runner.training_loop import TrainingLoop
from outrider.runner.training_run import run_training
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.run_directory import RunDirectory

type OutputPath = str | PathLike[str]


@dataclass(frozen=True)
class Launcher:
    """The arguments of one call that are not settings of the run."""

    start_time: float  # `time.perf_counter()` at the start of the call
    signals: DeferredSignals
    should_show_progress: bool
    callback: MetricsCallback | None

    def start_training(
        self,
        config: RunConfig,
        arguments: RuntimeArguments,
        overrides: dict[str, Any],
        output_directory: OutputPath | None,
    ) -> RunResult:
        def run(arguments: RuntimeArguments, loop: TrainingLoop) -> RunResult:
            return run_training(create_context(config, arguments, overrides, loop.budget), loop)

        if output_directory is not None:
            config.check_serializable()
        return self._start(run, config, arguments, output_directory)

    def start_search(
        self,
        config: RunConfig,
        arguments: RuntimeArguments,
        overrides: dict[str, Any],
        output_directory: OutputPath | None,
    ) -> SearchResult:
        def run(arguments: RuntimeArguments, loop: TrainingLoop) -> SearchResult:
            return run_search(create_search(config, arguments, overrides, loop), loop)

        return self._start(run, config, arguments, output_directory)

    def resume(
        self,
        path: OutputPath,
        arguments: RuntimeArguments,
        method_name: str | None,
        changes: dict[str, Any],
        overrides: dict[str, Any],
    ) -> RunResult | SearchResult:
        """Continue from the checkpoint.

        `changes` are fields of `RunConfig`, None if not given. `overrides` are the method's
        settings.
        """
        run_directory = RunDirectory(path)
        saved_config, kind = _read_saved_config(run_directory)
        if method_name not in (None, saved_config.method):
            raise OutriderError(
                f"This run's method is {saved_config.method}, and cannot become {method_name}. "
                "Omit method, or start a new run."
            )
        if overrides and kind == Search.checkpoint_kind:
            raise OutriderError("A search's settings cannot change. Omit them, or start a new one.")
        if arguments.backend and "backend" not in saved_config.own_code:
            raise OutriderError("This run has no custom backend. Omit backend, or start a new run.")
        arguments = require_user_code(saved_config, saved_config.own_code, arguments)
        config = _apply_changes(saved_config, changes)
        with ExitStack() as stack:
            run_directory.acquire_lock()
            stack.callback(run_directory.release_lock)
            checkpoint = None
            if not run_directory.has_no_outputs:
                checkpoint = CheckpointReader(run_directory.checkpoint_path, kind)
                stack.enter_context(closing(checkpoint))
            previous_seconds = checkpoint.header["seconds"] if checkpoint else 0.0
            budget = Budget.from_config(config, self.start_time, previous_seconds)
            stack.enter_context(supervise_environments(config, arguments, budget))
            loop = self._make_loop(budget, run_directory)
            if checkpoint is None:
                return run_training(create_context(config, arguments, overrides, budget), loop)
            if kind == Search.checkpoint_kind:
                search = load_search(config, arguments, checkpoint, loop)
                return run_search(search, loop, checkpoint)
            has_new_target = _get_target(config) != _get_target(saved_config)
            context = load_context(config, arguments, checkpoint, has_new_target)
            return run_training(change_settings(context, overrides), loop, checkpoint)

    def _start[Result](
        self,
        run: Callable[[RuntimeArguments, TrainingLoop], Result],
        config: RunConfig,
        arguments: RuntimeArguments,
        output_directory: OutputPath | None,
    ) -> Result:
        budget = Budget.from_config(config, self.start_time)
        run_directory = None if output_directory is None else RunDirectory(output_directory)
        with ExitStack() as stack:
            if run_directory:
                run_directory.check_unused()
                stack.callback(run_directory.release_lock)
            stack.enter_context(supervise_environments(config, arguments, budget))
            return restart_on_late_mask(
                lambda arguments: run(arguments, self._make_loop(budget, run_directory)), arguments
            )

    def _make_loop(self, budget: Budget, run_directory: RunDirectory | None) -> TrainingLoop:
        return TrainingLoop(
            budget, self.signals, run_directory, self.should_show_progress, self.callback
        )


def _read_saved_config(run_directory: RunDirectory) -> tuple[RunConfig, str]:
    """Return the configuration and the checkpoint's kind. A search stores both in that file."""
    has_checkpoint = run_directory.checkpoint_path.exists()
    if run_directory.search_result_path.exists() and not has_checkpoint:
        raise OutriderError(f"{run_directory.path} holds a search without a checkpoint to resume.")
    if run_directory.config_path.exists() or not has_checkpoint:
        return RunConfig.from_run_directory(run_directory), "checkpoint"
    with closing(CheckpointReader(run_directory.checkpoint_path)) as checkpoint:
        kind = checkpoint.header["kind"]
        if kind == Search.checkpoint_kind:
            return RunConfig.from_dict(checkpoint.header["config"]), kind
    if kind == "checkpoint":
        return RunConfig.from_run_directory(run_directory), kind
    raise OutriderError(
        f"{run_directory.path} was written by {kind}(). To continue, call that function again "
        "with the same out=."
    )


def _apply_changes(config: RunConfig, changes: dict[str, Any]) -> RunConfig:
    """Either budget replaces the whole budget, and either target the whole target."""
    for names in (("steps", "seconds"), ("target_return", "target_success")):
        if any(changes[name] is not None for name in names):
            config = replace(config, **{name: changes[name] for name in names})
    return config.with_overrides(**changes)


def _get_target(config: RunConfig) -> tuple[float | None, float | None]:
    return config.target_return, config.target_success
