"""Run `outrider solve` for a fixed time, and report throughput and total process memory."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_ROW_COUNT = 10


def get_resident_megabytes(root_pid: int) -> float:
    """Sum the RSS of `root_pid` and its descendants. Shared pages count once per process."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,rss="], text=True)
    processes = [tuple(map(int, line.split())) for line in listing.splitlines()]
    tree_pids = [root_pid]
    for tree_pid in tree_pids:
        tree_pids += [pid for pid, parent_pid, _ in processes if parent_pid == tree_pid]
    return sum(kilobytes for pid, _, kilobytes in processes if pid in tree_pids) / 1024


def read_step_count(metrics_path: Path) -> int:
    rows = metrics_path.read_text().split("\n")[:-1] if metrics_path.exists() else []
    return json.loads(rows[-1])["steps"] if rows else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags are passed to `solve`.")
    parser.add_argument("env")
    parser.add_argument("method")
    parser.add_argument("--seconds", type=float, default=600.0)
    flags, solve_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as run_directory, tempfile.TemporaryFile("w+") as report:
        command = [sys.executable, "-m", "outrider", "solve", flags.env, f"--out={run_directory}"]
        command += [f"--method={flags.method}", f"--seconds={flags.seconds}", "--no-progress"]
        print("| Seconds | Steps | Steps/s | Median MB | Peak MB |\n|---|---|---|---|---|")
        with subprocess.Popen([*command, *solve_flags], stdout=report) as process:
            start_time, previous_steps, previous_seconds = time.perf_counter(), 0, 0.0
            while process.poll() is None:
                memory_samples, elapsed_seconds = [], previous_seconds
                while not memory_samples or (
                    elapsed_seconds < previous_seconds + flags.seconds / _ROW_COUNT
                    and process.poll() is None
                ):
                    memory_samples.append(get_resident_megabytes(process.pid))
                    time.sleep(0.5)
                    elapsed_seconds = time.perf_counter() - start_time
                steps = read_step_count(Path(run_directory, "metrics.jsonl"))
                throughput = (steps - previous_steps) / (elapsed_seconds - previous_seconds)
                median_memory = sorted(memory_samples)[len(memory_samples) // 2]
                row = elapsed_seconds, steps, throughput, median_memory, max(memory_samples)
                print(f"| {' | '.join(f'{value:,.0f}' for value in row)} |", flush=True)
                previous_steps, previous_seconds = steps, elapsed_seconds
        report.seek(0)
        print(f"\n{report.read()}", end="")
    return process.returncode


if __name__ == "__main__":
    sys.exit(main())
