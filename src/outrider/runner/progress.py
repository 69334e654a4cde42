"""Progress output on standard error."""

import math
import shlex
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from outrider.runner.budget import Budget
from outrider.runner.results import RunResult
from outrider.storage.run_directory import RunDirectory

_PLAIN_INTERVAL_SECONDS = 5.0
_EVALUATION_SECONDS = 2.0


class ProgressDisplay:
    """Shows a live table on a terminal, and otherwise a plain line every 5 seconds."""

    def __init__(self, is_enabled: bool) -> None:
        self._console = Console(
            stderr=True, quiet=not is_enabled, markup=False, emoji=False, highlight=False
        )
        self._live: Live | None = None
        self._last_print_time, self._last_render_time = -math.inf, time.monotonic()

    def log_message(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def show_metrics(self, record: dict[str, Any], budget: Budget) -> None:
        """Show one metrics record, with the remaining time under `budget`."""
        elapsed_seconds, step_count = record["seconds"], record["steps"]
        throughput = max(record["steps_per_second"], 0.05)  # a lower one was rounded to 0
        step_limit_seconds = (budget.max_steps - step_count) / throughput
        remaining_seconds = max(min(budget.max_seconds - elapsed_seconds, step_limit_seconds), 0)
        budget_fraction = max(elapsed_seconds / budget.max_seconds, step_count / budget.max_steps)
        cells = {
            title: format_value(record[key])
            for key, (title, format_value) in _COLUMNS.items()
            if key in record
        }
        if math.isfinite(remaining_seconds):
            cells["time left"] = "{}:{:02}".format(*divmod(int(remaining_seconds), 60))
        self._render(cells, budget_fraction)

    def show_evaluation(self, ended_count: int, episode_count: int, step_count: int) -> None:
        """Show evaluation progress if nothing was rendered for 2 seconds. Called at every step."""
        if time.monotonic() - self._last_render_time >= _EVALUATION_SECONDS:
            cells = {"evaluating: episodes": f"{ended_count} of {episode_count}"}
            self._render(cells | {"steps": f"{step_count:,}"}, ended_count / episode_count)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _render(self, cells: dict[str, str], fraction: float) -> None:
        self._last_render_time = time.monotonic()
        if self._console.is_terminal:
            table = Table(*cells, box=None, pad_edge=False, header_style="dim")
            table.add_row(*map(Text, cells.values()))
            if self._live is None:
                self._live = Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
            self._live.update(Group(table, ProgressBar(1.0, fraction, width=72)), refresh=True)
        elif self._last_render_time - self._last_print_time >= _PLAIN_INTERVAL_SECONDS:
            self._last_print_time = self._last_render_time
            self.log_message(", ".join(f"{name} {value}" for name, value in cells.items()))


def format_env_flag(env: Any, user_code_names: tuple[str, ...]) -> str:
    """Return the `--env` flag that suggested commands need if the environment is user code."""
    return f" --env {shlex.quote(env)}" if isinstance(env, str) and "env" in user_code_names else ""


def format_resume_instruction(run_directory: RunDirectory | None, user_code_flags: str) -> str:
    quoted_path = shlex.quote(str(run_directory.given_path)) if run_directory else ""
    return f"Continue with: outrider resume {quoted_path}{user_code_flags}"


def format_next_steps(run: RunResult, user_code_flags: str) -> str:
    """Return suggested commands. `user_code_flags` holds the flags that reference user code."""
    if run.out is None:
        return "The policy is `run.policy`. Pass `out=` to save the run so that it can resume."
    quoted_path = shlex.quote(str(run.out))
    lines = [f"Evaluate:  outrider eval {quoted_path}{user_code_flags}"]
    if not run.solved:
        steps_flag = f"--steps {2 * run.steps}"
        lines.insert(0, f"Continue:  outrider resume {quoted_path}{user_code_flags} {steps_flag}")
    return "\n".join([*lines, f"Load:      policy = outrider.load({str(run.out)!r})"])


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}" if abs(value) >= 1e4 else f"{value:.4g}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "steps": ("steps", "{:,}".format),
    "steps_per_second": ("steps/s", "{:,.0f}".format),
    "search_score": ("search score", _format_number),
    "mean_return": ("return", _format_number),
    "best_return": ("best", _format_number),
    "bits": ("bits", _format_number),
    "cost": ("cost", _format_number),
    "links": ("links", str),
    "states_found": ("states found", "{:,}".format),
    "first_reward": ("first reward", lambda step: "not yet" if step is None else f"step {step:,}"),
}
