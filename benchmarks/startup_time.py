"""Measure each method's startup time, throughput and memory through the CLI."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from statistics import median

import psutil

from outrider.methods.registry import METHODS

ENVS = {
    "sac td3 ddpg": "Pendulum-v1",
    "her": "FetchReach-v4",
    "ucrl-v ucrl2 psrl epistemic-risk": "Taxi-v4",
}
_PROGRESS_PATTERN = re.compile(r"steps ([\d,]+),")


def measure_startup(
    env: str, method: str, seed: int, cache_directory: str, line_count: int
) -> tuple[list[tuple[float, int]], float]:
    """Run `outrider solve` until it has printed `line_count` progress lines.

    Returns (seconds, steps) of each line, and the total resident megabytes of its processes at the
    last. The first line follows the first update, and later lines come every 5 s.
    """
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "outrider", "solve", env, "--method", method]
        command += ["--target-return=1e9", "--seconds=120", f"--seed={seed}"]
        command += [f"--out={directory}/run"]
        start_time, progress, stderr_text = time.perf_counter(), [], ""
        environment = {**os.environ, "XDG_CACHE_HOME": cache_directory}
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=environment
        ) as process:
            for line in process.stderr or ():
                stderr_text += line
                if match := _PROGRESS_PATTERN.match(line):
                    steps = int(match[1].replace(",", ""))
                    progress.append((time.perf_counter() - start_time, steps))
                if len(progress) == line_count:
                    root = psutil.Process(process.pid)
                    process_tree = [root, *root.children(recursive=True)]
                    resident_bytes = sum(node.memory_info().rss for node in process_tree)
                    for node in process_tree:
                        node.kill()
                    return progress, resident_bytes / 1e6
    sys.exit(f"{method} exited early on {env}:\n{stderr_text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--env", help="default: Acrobot, or a task that the method supports")
    parser.add_argument(
        "--seeds", type=int, default=1, help="seeds for the median startup time (1)"
    )
    flags = parser.parse_args()
    method_envs = {method: env for methods, env in ENVS.items() for method in methods.split()}
    print("| Method | Environment | Cold start | Warm start | Steps/s | MB |\n" + "|---" * 6 + "|")
    for method in flags.methods:
        env, cold_times, warm_times = flags.env or method_envs.get(method, "Acrobot-v1"), [], []
        for seed in reversed(range(flags.seeds)):
            with tempfile.TemporaryDirectory() as cache_directory:
                ((cold_seconds, _),), _ = measure_startup(
                    env, method, seed, cache_directory, line_count=1
                )
                progress, megabytes = measure_startup(
                    env, method, seed, cache_directory, line_count=1 if seed else 2
                )
            cold_times.append(cold_seconds)
            warm_times.append(progress[0][0])
        (first_seconds, first_steps), (last_seconds, last_steps) = progress
        startup_text = f"{median(cold_times):.1f} | {median(warm_times):.1f}"
        throughput = (last_steps - first_steps) / (last_seconds - first_seconds)
        print(
            f"| `{method}` | {env} | {startup_text} | {throughput:,.0f} | {megabytes:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
