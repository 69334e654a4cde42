"""Measure the overhead of logging and state coverage, and the cost of a long run's report."""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax

import outrider
from outrider.core.compilation import jit
from outrider.monitoring.visit_histogram import VisitHistogram
from outrider.runner.training_loop import TrainingLoop
from outrider.training.trainer import Trainer

# Fast simulators, on which the overhead fraction is largest with the cheapest learner (PPO).
ENVS = ("outrider/FourRooms-v0", "MountainCar-v0", "MiniGrid-DoorKey-8x8-v0", "FrozenLake8x8-v1")


def measure_logging_overhead(env: str, seconds: float) -> tuple[float, float]:
    """Return steps per second, and the fraction of time spent on logging and state coverage.

    The coverage update is compiled into the training step, so it is timed by running it again.
    """
    rows, seconds_spent, latest = [], {"logging": 0.0, "coverage": 0.0}, {}
    update_coverage = jit(
        lambda coverage, step_result: coverage.add_steps(step_result), donate_argnums=(0,)
    )

    def patch_with_timer(owner: type, name: str) -> Any:
        def call_timed(*arguments: Any) -> Any:
            jax.block_until_ready(
                [argument for argument in arguments if isinstance(argument, tuple)]
            )
            start_time = time.perf_counter()
            result = original(*arguments)
            seconds_spent["logging"] += time.perf_counter() - start_time
            return result

        original = getattr(owner, name)
        return patch.object(owner, name, call_timed)

    def train_iteration(
        trainer: Trainer, *arguments: Any, original: Any = Trainer.train_iteration
    ) -> Any:
        result = jax.block_until_ready(original(trainer, *arguments))
        coverage = latest.get("coverage") or jax.tree.map(jax.numpy.array, trainer._coverage)
        start_time = time.perf_counter()
        latest["coverage"] = jax.block_until_ready(update_coverage(coverage, result[0]))
        seconds_spent["coverage"] += time.perf_counter() - start_time
        rows.append((time.perf_counter(), *seconds_spent.values(), result[0].reward.size))
        return result

    solve = functools.partial(outrider.solve, env, method="ppo", target_return=1e9, progress=False)
    with (
        patch_with_timer(VisitHistogram, "add_steps"),
        patch_with_timer(VisitHistogram, "flush"),
        patch_with_timer(TrainingLoop, "_report_metrics"),
        patch.object(Trainer, "train_iteration", train_iteration),
        tempfile.TemporaryDirectory() as output_directory,
    ):
        solve(seconds=seconds, out=output_directory)
    first_row, last_row = rows[len(rows) // 4], rows[-1]
    total_seconds, logging_seconds, coverage_seconds = (
        end - start for start, end in zip(first_row[:3], last_row[:3], strict=True)
    )
    total_seconds -= coverage_seconds
    steps_per_second = 0.75 * len(rows) * last_row[3] / total_seconds
    return steps_per_second, (logging_seconds + coverage_seconds) / total_seconds


def measure_report_cost(steps: int) -> tuple[float, float]:
    """Return the seconds and the megabytes of the report of a run with `steps` steps."""
    with tempfile.TemporaryDirectory() as output_directory:
        solve_arguments = {"method": "ppo", "target_return": 1e9, "progress": False}
        outrider.solve("MountainCar-v0", steps=steps, out=output_directory, **solve_arguments)
        start_time = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "outrider", "report", output_directory])
        seconds = time.perf_counter() - start_time
        return seconds, Path(output_directory, "report.html").stat().st_size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=ENVS)
    parser.add_argument("--seconds", type=float, default=12.0)
    parser.add_argument("--report-steps", type=int, default=10_000_000)
    flags = parser.parse_args()
    for env in flags.envs:
        steps_per_second, overhead_fraction = measure_logging_overhead(env, flags.seconds)
        print(f"{env}: {steps_per_second:,.0f} steps/s, {overhead_fraction:.1%}", flush=True)
    if flags.report_steps:
        seconds, megabytes = measure_report_cost(flags.report_steps)
        print(f"The report takes {seconds:.1f} s and {megabytes:.2f} MB")


if __name__ == "__main__":
    main()
