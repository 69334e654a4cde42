"""The outer loop of every method and search: budget, signals, metrics and checkpoints."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outrider.core.deadline import DeadlineExceeded, get_deadline
from outrider.core.errors import SnapshotError
from outrider.monitoring.metrics_logger import MetricsCallback, MetricsLogger, MetricsRecord
from outrider.runner.budget import Budget
from outrider.runner.progress import ProgressDisplay
from outrider.runner.signals import DeferredSignals
from outrider.storage.checkpoint import CheckpointReader, save_arrays
from outrider.storage.run_directory import RunDirectory

_REPORT_SECONDS = 0.25
_REPORT_STEP_FACTOR = 1.2  # also report when steps grow by this, so short runs have a curve
_SAVE_SECONDS = 60.0
_MIN_SAVE_INTERVAL_FACTOR = 20  # times the duration of a save, which limits saving to 5% of a run
_OVERRUN_SECONDS = 0.5  # by which the last iteration may overrun before it is aborted


class Trainable(ABC):
    """Work that `TrainingLoop` advances in short iterations."""

    checkpoint_kind: str  # the `kind` of its checkpoint file

    @property
    @abstractmethod
    def step_count(self) -> int:
        """Environment steps so far, over all instances."""

    @property
    def reserved_seconds(self) -> float:
        """Time that is needed after the loop, which therefore ends earlier."""
        return 0.0

    def get_stop_reason(self) -> str | None:
        """Return a reason to stop regardless of the budget, such as "target"."""
        return None

    @abstractmethod
    def train_iteration(self) -> None:
        """Do one short unit of work. If a deadline aborts it, `get_state` must remain valid."""

    def evaluate(self) -> None:  # noqa: B027
        """Run after each completed iteration, outside its deadline."""

    @abstractmethod
    def add_aborted_steps(self, step_count: int) -> None:
        """Add steps that an aborted iteration took and `step_count` does not yet include."""

    def drop_snapshots(self) -> None:  # noqa: B027
        """Switch to state restoration by replay, after a snapshot has failed."""

    @abstractmethod
    def get_metrics(self) -> MetricsRecord: ...

    @abstractmethod
    def get_state(self) -> tuple[Any, dict[str, Any]]:
        """Return the checkpoint's pytree of arrays and its JSON header."""

    def write_outputs(self, run_directory: RunDirectory) -> None:  # noqa: B027
        """Write the files that accompany a checkpoint, such as the best policy so far."""


class TrainingLoop:
    """Runs a `Trainable` until it stops, the budget is exhausted or a signal arrives.

    Without `run_directory` no files are written, except for a checkpoint at `checkpoint_path`.
    """

    def __init__(
        self,
        budget: Budget,
        signals: DeferredSignals,
        run_directory: RunDirectory | None = None,
        should_show_progress: bool = False,
        callback: MetricsCallback | None = None,
        checkpoint_path: Path | None = None,
    ) -> None:
        self.budget, self.run_directory, self._signals = budget, run_directory, signals
        self.progress = ProgressDisplay(should_show_progress)
        self.metrics_logger = MetricsLogger(run_directory, callback)
        self.warnings: list[str] = []
        self._checkpoint_path = run_directory.checkpoint_path if run_directory else checkpoint_path
        self._last_report_seconds, self._last_report_steps = 0.0, 0
        self._next_save_seconds = math.inf
        self._is_out_of_time = False  # a deadline aborted work, so the run can only be saved

    def start(self, checkpoint: CheckpointReader | None) -> None:
        """Defer signals from now on, and rewind the metrics to `checkpoint`, if resuming from one.

        Call this after the environments are open, so that invalid input writes no files.
        """
        self._signals.defer()
        self._next_save_seconds = self.budget.elapsed_seconds + _SAVE_SECONDS
        if self.run_directory:
            self.run_directory.lock_for_new_run()
            self.metrics_logger.truncate_log(checkpoint.header["metrics_size"] if checkpoint else 0)

    def run(self, trainable: Trainable) -> str:
        """Return the stop reason: the trainable's own, "steps", "seconds" or "signal"."""
        self._last_report_seconds = self.budget.elapsed_seconds
        self._last_report_steps = trainable.step_count
        while not (stop_reason := self._get_stop_reason(trainable)):
            if not self.run_within_budget(trainable, trainable.train_iteration):
                continue
            trainable.evaluate()
            if (
                self.budget.elapsed_seconds - self._last_report_seconds >= _REPORT_SECONDS
                or trainable.step_count >= _REPORT_STEP_FACTOR * self._last_report_steps
            ):
                self._report_metrics(trainable)
            if self.budget.elapsed_seconds >= self._next_save_seconds:
                self.save_checkpoint(trainable)
        self._report_metrics(trainable)
        self.metrics_logger.flush()
        return stop_reason

    def run_within_budget(self, trainable: Trainable, function: Callable[[], None]) -> bool:
        """Call `function`, and return whether it completed. Its steps count even if it did not."""
        deadline = get_deadline()
        step_offset = trainable.step_count - deadline.step_count

        def add_aborted_steps() -> None:
            uncounted_steps = step_offset + deadline.step_count - trainable.step_count
            trainable.add_aborted_steps(max(0, uncounted_steps))

        end_time = self.budget.end_time - trainable.reserved_seconds + _OVERRUN_SECONDS
        try:
            with deadline.limit(end_time):
                try:
                    function()
                    return True
                except SnapshotError as error:
                    # Count first: the next iteration reports what `drop_snapshots` replays.
                    add_aborted_steps()
                    self.add_warning(
                        f"Restoring states by replay from step {trainable.step_count:,}: {error}."
                    )
                    trainable.drop_snapshots()
        except DeadlineExceeded:
            self._is_out_of_time = True
            add_aborted_steps()
        return False

    def save_checkpoint(self, trainable: Trainable) -> None:
        if self._checkpoint_path is None:
            return
        start_seconds, run_directory = self.budget.elapsed_seconds, self.run_directory
        arrays, header = trainable.get_state()
        metrics_size = run_directory.get_metrics_size() if run_directory else 0
        header = {**header, "seconds": start_seconds, "metrics_size": metrics_size}
        save_arrays(self._checkpoint_path, trainable.checkpoint_kind, arrays, header)
        if run_directory:
            trainable.write_outputs(run_directory)
        end_seconds = self.budget.elapsed_seconds
        min_interval = _MIN_SAVE_INTERVAL_FACTOR * (end_seconds - start_seconds)
        self._next_save_seconds = end_seconds + max(_SAVE_SECONDS, min_interval)

    @property
    def is_signaled(self) -> bool:
        return self._signals.pending_signal is not None

    def raise_if_signaled(self, resume_instruction: str) -> None:
        """Raise `KeyboardInterrupt` if a signal is pending. Call `save_checkpoint` first."""
        if not self.is_signaled:
            return
        self.progress.close()
        if self.run_directory:
            self.progress.log_message(f"Saved. {resume_instruction}")
        raise KeyboardInterrupt

    def add_warning(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            self.progress.log_message(warning)

    def close(self) -> None:
        self.progress.close()
        self.metrics_logger.close()

    def _get_stop_reason(self, trainable: Trainable) -> str | None:
        if self.is_signaled:
            return "signal"
        if stop_reason := trainable.get_stop_reason():
            return stop_reason
        if self._is_out_of_time:
            return "seconds"
        return self.budget.get_stop_reason(trainable.step_count, trainable.reserved_seconds)

    def _report_metrics(self, trainable: Trainable) -> None:
        seconds, step_count = self.budget.elapsed_seconds, trainable.step_count
        if step_count == self._last_report_steps:
            return  # some iterations, such as behavior cloning, take no environment steps
        throughput = (step_count - self._last_report_steps) / (seconds - self._last_report_seconds)
        self._last_report_seconds, self._last_report_steps = seconds, step_count
        record = {
            "steps": step_count,
            "seconds": round(seconds, 3),
            "steps_per_second": round(throughput, 1),
            **trainable.get_metrics(),
        }
        self.progress.show_metrics(record, self.budget)
        self.metrics_logger.log_record(record)
