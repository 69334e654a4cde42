"""Time Outrider and the baseline libraries on the tasks that its defaults were developed on."""

import argparse
import sys
from statistics import median

from baselines import get_core_count
from run_results import (
    Comparison,
    Run,
    RunStore,
    compute_mean_ratio,
    compute_median_seconds,
    format_markdown_table,
    get_censored_seconds,
)
from task_runner import TaskRunner, add_run_arguments, check_solvers, parse_results_path
from tasks import ALL_TASKS, OUTRIDER, RACE_TASKS, SMOKE_TEST_TASKS

_MIN_BASELINE_SECONDS = 30  # in a shorter run, startup time dominates the ratio
_LEGEND = """Medians over seeds. Ratio: seconds / Outrider's seconds. Steps/s: whole process.
An unsolved run is counted at its time budget; > marks a lower bound that depends on such a run."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_arguments(parser, RACE_TASKS | SMOKE_TEST_TASKS, seed_count=5)
    parser.add_argument(
        "--race", action="store_true", help="limit a baseline to the best baseline time on its seed"
    )
    parser.add_argument(
        "--json",
        type=parse_results_path,
        metavar="FILE",
        help="store runs here, and resume from it",
    )
    flags = parser.parse_args()
    flags.tasks = list(dict.fromkeys(flags.tasks or RACE_TASKS))
    check_solvers(parser, flags.tasks, flags.solvers)
    return flags


def format_solver_table(runs: list[Run]) -> str:
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        groups.setdefault((run["task"], run["library"]), []).append(run)
    rows = []
    for (task, name), group in groups.items():
        ratio = Comparison.from_runs(group + groups.get((task, OUTRIDER), [])).ratio
        extremes = (select(group, key=get_censored_seconds) for select in (min, max))
        time_range = " to ".join(str(compute_median_seconds([run])) for run in extremes)
        solved = f"{sum(run['solved'] for run in group)}/{len(group)}"
        seconds = f"{compute_median_seconds(group)} ({time_range})"
        steps = f"{median(run['steps'] for run in group):,.0f}"
        throughput = f"{median(run['steps'] / run['seconds'] for run in group):,.0f}"
        rows.append((task, name, solved, seconds, steps, throughput, f"{ratio}x" if ratio else "-"))
    header = ("Task", "Implementation", "Solved", "Seconds (range)", "Steps", "Steps/s", "Ratio")
    return format_markdown_table(header, rows)


def format_summary(store: RunStore, task_names: list[str]) -> str:
    """Return a table that compares Outrider with the fastest baseline on each seed."""
    rows, ratios = [], []
    for task in task_names:
        comparison = Comparison.from_runs(store.get_task_runs(task))
        outrider_seconds, baseline_seconds, fastest_runs = comparison
        if not (outrider_seconds and baseline_seconds):
            continue
        names, ratio = ", ".join(comparison.fastest_names) or "none", comparison.ratio
        ratio_text = f"{ratio}x" if ratio else "-"
        rows.append(
            (task, len(fastest_runs), outrider_seconds, baseline_seconds, names, ratio_text)
        )
        if ratio and baseline_seconds.value >= _MIN_BASELINE_SECONDS:
            ratios.append(ratio)
    header = ("Task", "Seeds", "Outrider", "Fastest baseline", "Name", "Ratio")
    summary = format_markdown_table(header, rows)
    if ratios:
        summary += (
            f"\n\nOver the {len(ratios)} tasks where the fastest baseline needs at least "
            f"{_MIN_BASELINE_SECONDS} s, the geometric mean is {compute_mean_ratio(ratios)}x "
            f"and the minimum is {min(ratios)}x."
        )
    return summary


def run_task(runner: TaskRunner, flags: argparse.Namespace, task_name: str) -> None:
    # Implementations alternate within a seed, so that drift in machine speed affects all of them.
    for seed in range(flags.first_seed, flags.first_seed + flags.seeds):
        for name in (OUTRIDER, *ALL_TASKS[task_name].baselines):
            cap = flags.cap or ALL_TASKS[task_name].budget_seconds
            if flags.race and name != OUTRIDER:
                cap = runner.limit_to_fastest_baseline(task_name, name, seed, cap)
            runner.run_solver(task_name, name, seed, cap)


def main() -> int:
    flags = parse_arguments()
    store = RunStore(flags.json)
    runner = TaskRunner(flags, store)
    status = runner.run_tasks(flags.tasks, lambda name: run_task(runner, flags, name))
    runs = [run for name in flags.tasks for run in store.get_task_runs(name)]
    print(f"{format_solver_table(runs)}\n\n{format_summary(store, flags.tasks)}")
    print(f"\nCores: {get_core_count()}. {_LEGEND}")
    return status


if __name__ == "__main__":
    sys.exit(main())
