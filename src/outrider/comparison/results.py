"""The result of a comparison, and its formatting as a table, CSV and JSON."""

import csv
import dataclasses
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from outrider.comparison.statistics import (
    IntervalEstimate,
    compute_censored_median,
    estimate_improvement_probability,
    estimate_interquartile_mean,
)
from outrider.reporting.report_data import format_count

ALL_ENVS_LABEL = "all (normalised)"


@dataclass(frozen=True)
class RunRecord:
    """One run of a comparison. The metrics of a failed run are None.

    Attributes:
        env: Display name of the environment.
        method: Display name of the method.
        baseline: Name of the method's baseline.
        seed: The run's seed.
        folder: The run directory, relative to the comparison's directory.
        error: The error message, or an empty string if the run completed.
        solved: Whether the target was met. None if there was no target.
        mean_return: Mean return of the final evaluation.
        success_rate: Success rate of the final evaluation.
        steps: Number of training steps.
        seconds: Wall-clock duration.
        first_reward: Training step of the first reward, or None if there was none.
        states_found: Number of distinct states visited.
    """

    env: str
    method: str
    baseline: str
    seed: int
    folder: str
    error: str = ""
    solved: bool | None = None
    mean_return: float | None = None
    success_rate: float | None = None
    steps: int | None = None
    seconds: float | None = None
    first_reward: int | None = None
    states_found: int | None = None


@dataclass(frozen=True)
class MethodSummary:
    """Statistics of one method's runs on one environment or on all environments.

    Attributes:
        env: Display name of the environment, or `ALL_ENVS_LABEL`.
        method: Display name of the method.
        baseline: Name of the method's baseline.
        runs: Number of runs.
        failed: Number of runs that ended with an error.
        solved: Number of runs that met the target. None if there was no target.
        iqm: Interquartile mean of the policies' mean returns.
        improvement: Probability that a run's return exceeds that of a baseline run.
        median_seconds: Median wall-clock time to solve.
        median_steps: Median training steps to solve.
        seconds_is_bound: Whether unsolved runs make `median_seconds` only a lower bound.
        steps_is_bound: Whether unsolved runs make `median_steps` only a lower bound.
    """

    env: str
    method: str
    baseline: str
    runs: int
    failed: int
    solved: int | None
    iqm: IntervalEstimate | None
    improvement: IntervalEstimate | None
    median_seconds: float | None = None
    median_steps: float | None = None
    seconds_is_bound: bool = False
    steps_is_bound: bool = False

    def format_table_row(self) -> list[str]:
        failed = f", {self.failed} failed" if self.failed else ""
        solved = f"{self.runs} runs" if self.solved is None else f"{self.solved} of {self.runs}"
        improvement = f"{self.improvement} over {self.baseline}" if self.improvement else "-"
        costs = ["-", "-"]
        if self.median_seconds is not None and self.median_steps is not None:
            costs[0] = f"{'> ' * self.seconds_is_bound}{self.median_seconds:.1f}"
            costs[1] = f"{'> ' * self.steps_is_bound}{format_count(self.median_steps)}"
        return [self.env, self.method, str(self.iqm or "-"), improvement, solved + failed, *costs]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        runs: One record per run.
        out: The output directory, or None if no files were kept.
    """

    runs: list[RunRecord]
    out: Path | None

    @property
    def rows(self) -> list[MethodSummary]:
        """One summary per environment and method, then one per method over all environments."""
        envs = list(dict.fromkeys(run.env for run in self.runs))
        methods = list(dict.fromkeys(run.method for run in self.runs))
        groups = [[env] for env in envs] + [envs] * (len(envs) > 1)
        return [self._summarize_method(group, method) for group in groups for method in methods]

    def to_table(self) -> dict[str, Any]:
        header = ["Environment", "Method", "IQM return", "P(improvement)", "Solved"]
        notes = [
            "Parentheses show 95% intervals. Seconds and Steps are medians to solve, and > "
            "marks a lower bound due to unsolved runs."
        ]
        if failed := [run for run in self.runs if run.error]:
            notes.append("A failed run counts as unsolved, with the lowest return of any run.")
        for run in failed:
            error_summary = run.error.strip().splitlines()[-1]
            notes.append(f"{run.method} on {run.env}, seed {run.seed}: {error_summary}")
        rows = [[*header, "Seconds", "Steps"], *(row.format_table_row() for row in self.rows)]
        return {"rows": rows, "notes": notes}

    def to_json(self) -> dict[str, Any]:
        rows = [vars(row) for row in self.rows]
        json_rows = [
            {
                name: value._asdict() if isinstance(value, IntervalEstimate) else value
                for name, value in row.items()
            }
            for row in rows
        ]
        runs = [dataclasses.asdict(run) for run in self.runs]
        return {"rows": json_rows, "runs": runs, "out": self.out and str(self.out)}

    def to_csv(self) -> dict[str, str]:
        """Return the contents of `summary.csv` and `runs.csv`, keyed by file name."""
        rows = []
        for summary in self.rows:
            rows.append(row := dict(vars(summary)))
            for name in ("iqm", "improvement"):
                interval = row.pop(name) or [None] * 3
                row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        return {
            "summary.csv": _format_csv(rows),
            "runs.csv": _format_csv([vars(run) for run in self.runs]),
        }

    def __str__(self) -> str:
        rows, notes = self.to_table().values()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
        return "\n".join([*lines, "", *notes])

    def _repr_html_(self) -> str:
        from outrider.reporting import html

        return html.render_card(table=html.ComparisonTable(**self.to_table()))

    def _summarize_method(self, envs: list[str], method: str) -> MethodSummary:
        runs = [run for run in self.runs if run.method == method and run.env in envs]
        completed_runs, baseline = [run for run in runs if not run.error], runs[0].baseline
        return_ranges = {
            env: return_range for env in envs if (return_range := self._get_return_range(env))
        }
        min_returns = {env: low for env, (low, _) in return_ranges.items()}
        method_returns = [self._get_returns(env, method, low) for env, low in min_returns.items()]
        iqm = None
        if completed_runs and len(envs) == 1:
            iqm = estimate_interquartile_mean(method_returns, *return_ranges[envs[0]])
        elif completed_runs:
            pairs = zip(method_returns, return_ranges.values(), strict=True)
            iqm = estimate_interquartile_mean(
                [(returns - low) / (high - low or 1) for returns, (low, high) in pairs], 0, 1
            )
        has_baseline_runs = any(
            run.method == baseline and run.env in envs and not run.error for run in self.runs
        )
        improvement = None
        if completed_runs and has_baseline_runs and method != baseline:
            baseline_returns = [
                self._get_returns(env, baseline, low) for env, low in min_returns.items()
            ]
            improvement = estimate_improvement_probability(method_returns, baseline_returns)
        has_target = any(run.solved is not None for run in completed_runs)
        solved = np.array([bool(run.solved) for run in runs])
        row = MethodSummary(
            envs[0] if len(envs) == 1 else ALL_ENVS_LABEL,
            method,
            baseline,
            len(runs),
            len(runs) - len(completed_runs),
            int(solved.sum()) if has_target else None,
            iqm,
            improvement,
        )
        for name in ("seconds", "steps") if has_target and len(envs) == 1 else ():
            max_cost = max(getattr(run, name) for run in completed_runs)
            costs = np.array([getattr(run, name) or max_cost for run in runs])
            median, is_bound = compute_censored_median(costs, solved)
            changes: dict[str, Any] = {f"median_{name}": median, f"{name}_is_bound": is_bound}
            row = dataclasses.replace(row, **changes)
        return row

    def _get_return_range(self, env: str) -> tuple[float, float] | None:
        returns = [
            run.mean_return for run in self.runs if run.env == env and run.mean_return is not None
        ]
        return (min(returns), max(returns)) if returns else None

    def _get_returns(self, env: str, method: str, min_return: float) -> np.ndarray:
        runs = (run for run in self.runs if (run.env, run.method) == (env, method))
        return np.array([min_return if run.error else run.mean_return for run in runs])


def _format_csv(rows: list[dict[str, Any]]) -> str:
    def escape_formula(value: Any) -> Any:
        """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    writer = csv.writer(buffer := io.StringIO())
    writer.writerows([list(rows[0]), *([*map(escape_formula, row.values())] for row in rows)])
    return buffer.getvalue()
