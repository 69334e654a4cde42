"""Storage of timed runs, and the comparison of Outrider's times with the baselines'."""

import hashlib
import json
import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from filelock import FileLock
from tasks import OUTRIDER

from outrider.storage.files import write_atomically

# Has at least `task`, `library` (the solver), `seed`, `cap`, `solved`, `seconds` and `steps`.
type Run = dict[str, Any]


class RunStore:
    """One run per task, solver and seed. Several processes may add to the same `path`."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.runs: list[Run] = []
        self._load_runs()

    def get_task_runs(self, task_name: str) -> list[Run]:
        return [run for run in self.runs if run["task"] == task_name]

    def add_run(self, run: Run) -> None:
        """Store `run` at once, replacing any with the same task, solver and seed."""
        digest = hashlib.sha256(str(self._path and self._path.resolve()).encode()).hexdigest()
        with FileLock(Path(tempfile.gettempdir(), f"outrider-runs-{digest[:16]}.lock")):
            self._load_runs()
            self.runs = [*(old for old in self.runs if _get_key(old) != _get_key(run)), run]
            if self._path:
                lines = ",\n".join(map(json.dumps, sorted(self.runs, key=_get_key)))
                with write_atomically(self._path) as temporary_path:
                    temporary_path.write_text(f'{{"runs": [\n{lines}\n]}}\n', "utf-8")

    def _load_runs(self) -> None:
        if self._path and self._path.exists():
            self.runs = json.loads(self._path.read_text("utf-8"))["runs"]


class Estimate(NamedTuple):
    """A time or a ratio that may depend on runs that ended before they met the target."""

    value: float
    may_be_higher: bool = False
    may_be_lower: bool = False

    def divide(self, other: Estimate) -> Estimate:
        """Return the ratio of two times."""
        return Estimate(self.value / other.value, self.may_be_higher, other.may_be_higher)

    @property
    def is_bounded(self) -> bool:
        return not (self.may_be_higher and self.may_be_lower)

    def __str__(self) -> str:
        prefix = ">" * self.may_be_higher + "<" * self.may_be_lower if self.is_bounded else "~"
        return f"{prefix}{self.value:.1f}"


class Comparison(NamedTuple):
    """The median times on one task. A side without runs is None."""

    outrider_seconds: Estimate | None
    baseline_seconds: Estimate | None
    fastest_runs: list[Run]  # the fastest baseline's run on each seed

    @classmethod
    def from_runs(cls, task_runs: list[Run]) -> Comparison:
        outrider_runs = [run for run in task_runs if run["library"] == OUTRIDER]
        baseline_runs = [run for run in task_runs if run["library"] != OUTRIDER]
        # A baseline that was stopped early may be the fastest, so it counts at its cap.
        fastest_runs = [
            min(
                (run for run in baseline_runs if run["seed"] == seed),
                key=lambda run: (get_censored_seconds(run), not run["solved"]),
            )
            for seed in sorted({run["seed"] for run in baseline_runs})
        ]
        outrider_seconds, baseline_seconds = (
            compute_median_seconds(runs) if runs else None for runs in (outrider_runs, fastest_runs)
        )
        return cls(outrider_seconds, baseline_seconds, fastest_runs)

    @property
    def ratio(self) -> Estimate | None:
        """Baseline seconds / Outrider's seconds. None unless both ran and one met the target."""
        if not (self.outrider_seconds and self.baseline_seconds):
            return None
        ratio = self.baseline_seconds.divide(self.outrider_seconds)
        return ratio if ratio.is_bounded else None

    @property
    def fastest_names(self) -> list[str]:
        return sorted({run["library"] for run in self.fastest_runs if run["solved"]})


def get_censored_seconds(run: Run) -> float:
    """Return the run's seconds if it solved the task, and its time budget otherwise."""
    return float(run["seconds"] if run["solved"] else run["cap"])


def compute_median_seconds(runs: list[Run]) -> Estimate:
    seconds = median(map(get_censored_seconds, runs))
    upper_bound = median(run["seconds"] if run["solved"] else 1e99 for run in runs)
    return Estimate(seconds, may_be_higher=seconds != upper_bound)


def compute_mean_ratio(ratios: list[Estimate]) -> Estimate:
    """Return the geometric mean."""
    values, may_be_higher, may_be_lower = zip(*ratios, strict=True)
    return Estimate(geometric_mean(values), any(may_be_higher), any(may_be_lower))


def format_markdown_table(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _get_key(run: Run) -> tuple[str, str, int]:
    return run["task"], run["library"], run["seed"]
