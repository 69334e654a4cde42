"""Time Outrider and the baseline libraries on public tasks, and write the manual's scoreboard.

Each run is stored when it ends. Repeat a command to continue it after an interruption.
"""

import argparse
import sys

from run_results import Comparison, RunStore
from scoreboard_page import PAGE_PATH, RESULTS_PATH, render_page, render_task_table
from task_runner import (
    TaskRunner,
    add_run_arguments,
    check_solvers,
    parse_count,
    parse_positive,
    parse_results_path,
)
from tasks import FAMILIES, HELD_OUT_NAMES, OUTRIDER, SCOREBOARD_TASKS

# In this range, another seed could move a ratio across 1 or across the project's requirement of 3.
CLOSE_RATIO_RANGE = (0.5, 4.0)


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_arguments(parser, SCOREBOARD_TASKS, seed_count=3)
    add_argument = parser.add_argument
    add_argument("--families", nargs="+", choices=FAMILIES, default=[], help="add their tasks")
    add_argument("--held-out", action="store_true", help="allow the held-out tasks")
    add_argument(
        "--baseline-count", type=parse_count, metavar="N", help="run each task's first N baselines"
    )
    add_argument(
        "--baseline-seeds",
        type=parse_count,
        metavar="N",
        help="seeds of the fastest baseline (1, or --seeds if the ratio is close)",
    )
    add_argument(
        "--max-ratio",
        type=parse_positive,
        metavar="R",
        help="where Outrider solved the task, limit a baseline to R times its median time",
    )
    add_argument(
        "--json",
        type=parse_results_path,
        default=RESULTS_PATH,
        metavar="FILE",
        help="store runs here instead, and leave the page unchanged",
    )
    add_argument("--page-only", action="store_true", help="write the page and run nothing")
    flags = parser.parse_args(arguments)
    if not flags.held_out and (names := HELD_OUT_NAMES.intersection(flags.tasks)):
        parser.error(f"{min(names)} is held out from development; pass --held-out to run it")
    family_names = flags.families or ([] if flags.tasks else FAMILIES)
    task_names = [*flags.tasks, *(name for key in family_names for name in FAMILIES[key].tasks)]
    flags.tasks = [
        name for name in dict.fromkeys(task_names) if flags.held_out or name not in HELD_OUT_NAMES
    ]
    check_solvers(parser, flags.tasks, flags.solvers)
    return flags


def run_task(runner: TaskRunner, store: RunStore, flags: argparse.Namespace, name: str) -> None:
    """Run Outrider on all seeds, the baselines on the first, and the fastest on more if needed."""
    task, first_seed = SCOREBOARD_TASKS[name], flags.first_seed
    cap = flags.cap or task.budget_seconds
    for seed in range(first_seed, first_seed + flags.seeds):
        runner.run_solver(name, OUTRIDER, seed, cap)
    outrider_seconds = Comparison.from_runs(store.get_task_runs(name)).outrider_seconds
    if flags.max_ratio and outrider_seconds and not outrider_seconds.may_be_higher:
        cap = min(flags.max_ratio * outrider_seconds.value, flags.cap or float("inf"))
    baselines = [baseline for baseline in task.baselines if baseline in flags.solvers]
    for baseline in baselines[: flags.baseline_count]:
        baseline_cap = runner.limit_to_fastest_baseline(name, baseline, first_seed, cap)
        runner.run_solver(name, baseline, first_seed, baseline_cap)
    # Later seeds of a baseline are excluded, so that a resumed command makes the same decision.
    comparison = Comparison.from_runs(
        [
            run
            for run in store.get_task_runs(name)
            if run["library"] == OUTRIDER or run["seed"] == first_seed
        ]
    )
    min_ratio, max_ratio = CLOSE_RATIO_RANGE
    is_close = comparison.ratio and min_ratio <= comparison.ratio.value <= max_ratio
    seed_count = flags.baseline_seeds or (flags.seeds if is_close else 1)
    for baseline in comparison.fastest_names:
        for seed in range(first_seed + 1, first_seed + seed_count):
            runner.run_solver(name, baseline, seed, cap)


def main(arguments: list[str] | None = None) -> int:
    flags = parse_arguments(arguments)
    store, status = RunStore(flags.json), 0
    if not flags.page_only:
        runner = TaskRunner(flags, store)
        status = runner.run_tasks(flags.tasks, lambda name: run_task(runner, store, flags, name))
        print(render_task_table(store, flags.tasks))
    if flags.json.resolve() == RESULTS_PATH:
        PAGE_PATH.write_text(render_page(RunStore(RESULTS_PATH)), "utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main())
