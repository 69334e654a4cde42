"""Compare `auto` with the methods that it selects from, on varied tasks, one process per run."""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from baselines import get_core_count, run_outrider

BASELINE_METHODS = ("ppo", "ppo+episodic*counts", "etd", "go-explore")
BUDGET_SECONDS = 180.0


class Task(NamedTuple):
    env: str
    description: str
    target_return: float | None = None
    target_success: float | None = None


# `auto` was tuned on these tasks.
TUNING_TASKS = {
    "mountain-car": Task("MountainCar-v0", "varied starts, step penalty", -110),
    "car-continuous": Task("MountainCarContinuous-v0", "continuous, action penalty", 90),
    "deep-sea": Task("outrider/DeepSea50-v0", "1 penalized path in 2^50", 0.9899),
    "door-key": Task("MiniGrid-DoorKey-8x8-v0", "changing layouts", target_success=0.9),
    "key-corridor": Task("MiniGrid-KeyCorridorS3R3-v0", "changing layouts", target_success=0.9),
    "continuous-maze": Task("outrider/ContinuousMaze-v0", "continuous", target_success=0.9),
    "noisy-maze": Task("outrider/NoisyMaze-v0", "an action resamples noise", target_success=0.9),
    "cart-pole": Task("CartPole-v1", "dense", 475),
    "frozen-lake": Task("FrozenLake8x8-v1", "heavy slip, holes", 0.5),
    "slippery": Task("suite_envs:Slippery-v0", "slip, varied starts", target_success=0.9),
    "baited": Task("suite_envs:Baited-v0", "two deceptive rewards", 2.7),
    "odd-scales": Task(
        "suite_envs:OddScales-v0", "mixed scales, time feature, drift", target_success=0.9
    ),
    "unseeded": Task("suite_envs:Unseeded-v0", "nondeterministic", target_success=0.9),
    "detour": Task("suite_envs:Detour-v0", "dense and deceptive, continuous", 5),
    "balance": Task("InvertedDoublePendulum-v5", "dense, MuJoCo", 9100),
}
# These tasks were added after tuning.
HELD_OUT_TASKS = {
    "safe": Task("heldout_envs:Safe-v0", "2 dials, noise bits", target_success=0.9),
    "errands": Task("heldout_envs:Errands-v0", "images, slip, step penalty", target_success=0.9),
    "boat": Task("heldout_envs:Boat-v0", "continuous, noisy, deceptive", 9),
    "foraging": Task("heldout_envs:Foraging-v0", "changing layouts", target_success=0.9),
    "lava": Task(
        "MiniGrid-LavaCrossingS9N2-v0", "changing layouts, terminal failures", target_success=0.9
    ),
    "cliff": Task("CliffWalkingSlippery-v1", "heavy slip, large penalties, no time limit", -100),
    "swing": Task("Pendulum-v1", "dense, continuous, varied starts", -200),
}
# These run only when named, with a budget of 300 s and no baseline methods.
HARD_TASKS = {
    name: Task(f"MiniGrid-{name}-v0", "changing layouts", target_success=0.9)
    for name in (
        "DoorKey-16x16",
        "MultiRoom-N6",
        "KeyCorridorS4R3",
        "ObstructedMaze-2Dlh",
        "Unlock",
        "UnlockPickup",
        "BlockedUnlockPickup",
    )
} | {"DeepSea100": Task("outrider/DeepSea100-v0", "1 penalized path in 2^100", 0.9899)}
TASKS = TUNING_TASKS | HELD_OUT_TASKS | HARD_TASKS


def measure_task(name: str, seeds: range, baseline_budget: float | None) -> dict[str, Any]:
    """Run `auto` on every seed, and each baseline method on the first seed.

    `in_time` is true unless a baseline solves the task in under (t - 10) / 2 seconds, where t is
    the time of the slowest `auto` run. That threshold is also the default `baseline_budget`.
    """
    task, budget_seconds = TASKS[name], 300.0 if name in HARD_TASKS else BUDGET_SECONDS
    runs = [run_outrider(task, seed, budget_seconds) for seed in seeds]
    seconds = [run["seconds"] if run["solved"] else None for run in runs]
    slowest_seconds = max(budget_seconds if duration is None else duration for duration in seconds)
    threshold_seconds = (slowest_seconds - 10) / 2
    baseline_seconds: dict[str, float | None] = {}
    should_run_baselines = name not in HARD_TASKS and (baseline_budget or threshold_seconds > 1)
    for method in BASELINE_METHODS if should_run_baselines else ():
        baseline_seconds[method], timeout_seconds = None, baseline_budget or threshold_seconds
        with contextlib.suppress(subprocess.TimeoutExpired):
            run = run_outrider(task, seeds[0], timeout_seconds, method, timeout=timeout_seconds)
            baseline_seconds[method] = run["seconds"] if run["solved"] else None
    is_in_time = all(
        duration is None or duration >= threshold_seconds for duration in baseline_seconds.values()
    )
    steps = median(run["steps"] for run in runs)
    return {
        "task": name,
        "seconds": seconds,
        "steps": steps,
        "baseline_seconds": baseline_seconds,
        "in_time": is_in_time,
    }


def format_row(row: dict[str, Any]) -> str:
    times = ", ".join(
        "missed" if duration is None else f"{duration:.0f}" for duration in row["seconds"]
    )
    solve_times = {
        method: duration
        for method, duration in row["baseline_seconds"].items()
        if duration is not None
    }
    fastest_method = min(solve_times, key=solve_times.__getitem__, default=None)
    fastest_text = (
        f"`{fastest_method}` {solve_times[fastest_method]:.0f}" if fastest_method else "-"
    )
    cells = (
        row["task"],
        TASKS[row["task"]].description,
        times,
        f"{row['steps']:,.0f}",
        fastest_text,
    )
    return f"| {' | '.join(cells)} | {'yes' if row['in_time'] else 'no'} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    parser.add_argument("--first-seed", type=int, default=0, metavar="S")
    parser.add_argument("--rival-cap", type=float, metavar="SECONDS")
    parser.add_argument("--json", type=Path, metavar="FILE")
    flags = parser.parse_args()
    if unknown_tasks := [name for name in flags.tasks if name not in TASKS]:
        parser.error(f"unknown task {unknown_tasks[0]!r}")
    print("| Task | Kind | Seconds | Steps | Best baseline | In time |\n|---|---|---|---|---|---|")
    seeds, rows = range(flags.first_seed, flags.first_seed + flags.seeds), []
    for name in flags.tasks or [*TUNING_TASKS, *HELD_OUT_TASKS]:
        rows.append(measure_task(name, seeds, flags.rival_cap))
        print(format_row(rows[-1]), flush=True)
        if flags.json:
            flags.json.write_text(json.dumps({"cores": get_core_count(), "rows": rows}, indent=1))
    solved_count = sum(None not in row["seconds"] for row in rows)
    print(f"\nSolved on every seed: {solved_count} of {len(rows)}. Cores: {get_core_count()}.")
    return int(solved_count < 0.9 * len(rows) or not all(row["in_time"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
