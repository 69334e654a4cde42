"""Runs solvers on tasks, one process at a time, and stores each result with its provenance."""

import argparse
import functools
import importlib.metadata
import importlib.util
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from baselines import ROOT, BaselineRunner, BenchmarkProcessError, get_core_count, run_outrider
from run_results import Run, RunStore
from tasks import ALL_TASKS, OUTRIDER, Task

_ENV_PACKAGES = (
    "gymnasium envpool mujoco minigrid gymnasium-robotics popgym metaworld minatar bsuite"
)
_OUTRIDER_PACKAGES = f"jax numpy {_ENV_PACKAGES}"
_BASELINE_PACKAGES = f"stable-baselines3 sb3-contrib sbx-rl torch {_OUTRIDER_PACKAGES}"
_UNCOMMITTED_SUFFIX = "-modified"


def add_run_arguments(
    parser: argparse.ArgumentParser, tasks: dict[str, Task], seed_count: int
) -> None:
    solvers = sorted({OUTRIDER, *(name for task in tasks.values() for name in task.baselines)})
    add_argument = parser.add_argument
    add_argument("tasks", nargs="*", choices=tasks, metavar="TASK", help=", ".join(tasks))
    add_argument(
        "--seeds", type=parse_count, default=seed_count, metavar="N", help=f"({seed_count})"
    )
    add_argument("--first-seed", type=int, default=0, metavar="S")
    add_argument(
        "--solvers",
        nargs="+",
        choices=solvers,
        default=solvers,
        metavar="NAME",
        help=f"{', '.join(solvers)} (all that apply)",
    )
    add_argument(
        "--cap", type=parse_positive, metavar="SECONDS", help="time limit (the task's budget)"
    )
    add_argument("--rerun", action="store_true", help="replace stored runs of other commits")
    add_argument("--peers-venv", type=Path, default=ROOT / ".venv-peers", metavar="DIR")
    add_argument(
        "--peer-threads",
        type=parse_count,
        metavar="N",
        help="for PyTorch (the faster of 1 and all cores, from an untimed test)",
    )


def parse_positive(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be positive and finite, not {text}")
    return value


def parse_count(text: str) -> int:
    parse_positive(text)
    return int(text)


def parse_results_path(text: str) -> Path:
    if not (path := Path(text)).parent.is_dir():
        raise argparse.ArgumentTypeError(f"no such directory: {path.parent}")
    return path


def check_solvers(
    parser: argparse.ArgumentParser, task_names: Iterable[str], solvers: list[str]
) -> None:
    applicable = {name for task in task_names for name in (OUTRIDER, *ALL_TASKS[task].baselines)}
    if applicable.isdisjoint(solvers):
        parser.error("no value of --solvers applies to the selected tasks")


class TaskRunner:
    """Runs what `store` lacks. `flags` has the arguments of `add_run_arguments`."""

    def __init__(self, flags: argparse.Namespace, store: RunStore) -> None:
        self._flags, self._store = flags, store
        self._failure_count = 0

    def run_tasks(self, task_names: list[str], run_task: Callable[[str], None]) -> int:
        """Call `run_task` with each name until Ctrl-C, and return the exit status."""
        try:
            for name in task_names:
                run_task(name)
        except KeyboardInterrupt:
            print("Interrupted. The current run is not stored.", file=sys.stderr)
            return 130
        if self._failure_count:
            print(f"Runs that failed and are not stored: {self._failure_count}.", file=sys.stderr)
        return int(self._failure_count > 0)

    def run_solver(self, task_name: str, solver: str, seed: int, cap: float) -> None:
        """Run for at most `cap` seconds, unless a stored run already gives the result."""
        if solver not in self._flags.solvers or any(
            (run["library"], run["seed"]) == (solver, seed) and self._is_reusable(run, cap)
            for run in self._store.get_task_runs(task_name)
        ):
            return
        commit, is_outrider = get_commit(), solver == OUTRIDER
        try:
            if is_outrider:
                result = run_outrider(ALL_TASKS[task_name], seed, cap)
            else:
                result = self._baseline_runner.run(solver, task_name, seed, cap)
        except BenchmarkProcessError as error:  # a crash is not a measurement
            print(error, file=sys.stderr)
            self._failure_count += 1
            return
        versions = (
            get_versions(_OUTRIDER_PACKAGES, sys.path)
            if is_outrider
            else get_versions(_BASELINE_PACKAGES, [str(self._baseline_runner.site_packages)])
        )
        run = {"task": task_name, "library": solver, "seed": seed, "cap": round(cap, 2)}
        run |= _select_result_fields(result)
        run |= {"cores": get_core_count(), "cpu": get_cpu_model(), "commit": commit}
        self._store.add_run(run | {"versions": versions})
        status = "solved" if run["solved"] else "not solved"
        cost = f"{run['seconds']:.1f} s and {run['steps']:,} steps"
        print(f"{task_name}, {solver}, seed {seed}: {status} in {cost}", file=sys.stderr)

    def limit_to_fastest_baseline(
        self, task_name: str, solver: str, seed: int, cap: float
    ) -> float:
        """Return `cap`, or the time in which another baseline solved this seed if that is less."""
        solve_times = (
            run["seconds"]
            for run in self._store.get_task_runs(task_name)
            if run["solved"] and run["seed"] == seed and run["library"] not in (OUTRIDER, solver)
        )
        return min([cap, *solve_times])

    def _is_reusable(self, run: Run, cap: float) -> bool:
        if self._flags.rerun:
            commit = get_commit()
            if run["commit"] != commit or commit.endswith(_UNCOMMITTED_SUFFIX):
                return False
        return bool(run["solved"] or run["cap"] >= round(cap, 2))

    @functools.cached_property
    def _baseline_runner(self) -> BaselineRunner:
        return BaselineRunner(self._flags.peers_venv, self._flags.peer_threads)


def get_commit() -> str:
    """Return the commit of the imported `outrider`, with a suffix if its code has been modified."""

    def run_git(*arguments: str) -> str:
        spec = importlib.util.find_spec("outrider")
        command = ["git", "-C", str(Path(spec.origin).parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    commit = run_git("rev-parse", "--short", "HEAD") or "unknown"
    is_modified = bool(run_git("status", "--porcelain", "--", ":/src", ":/benchmarks"))
    return commit + _UNCOMMITTED_SUFFIX * is_modified


def get_cpu_model() -> str:
    path = Path("/proc/cpuinfo")
    match = path.exists() and re.search(r"model name\s*: (.+)", path.read_text())
    return match[1] if match else platform.processor() or platform.machine()


def get_versions(package_names: str, search_paths: list[str]) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in package_names.split():
        if distribution := next(
            iter(importlib.metadata.distributions(name=name, path=search_paths)), None
        ):
            versions[name] = distribution.version
    return versions


def _select_result_fields(result: dict[str, Any]) -> dict[str, Any]:
    fields = {
        "solved": bool(result["solved"]),
        "seconds": round(result["seconds"], 2),
        "steps": result["steps"],
    }
    for name in ("mean_return", "success_rate"):
        value = result.get("evaluation", {}).get(name)
        fields[name] = None if value is None else float(f"{value:.5g}")
    return fields
