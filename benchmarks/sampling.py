"""Subprocesses that train on request, so that implementations can be timed alternately.

Alternating spreads any drift in machine speed over all of them.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack

from baselines import BenchmarkProcessError

type TrainFunction = Callable[[], int]  # trains briefly and returns the number of steps taken


def serve_requests(prepare: Callable[[str, ExitStack], dict[str, TrainFunction]]) -> None:
    """Answer each request on stdin with the steps per second of every variant of its workload."""
    current_name, variants = None, {}
    with ExitStack() as stack:
        for name, seconds in map(json.loads, sys.stdin):
            if name != current_name:
                stack.close()
                current_name, variants = name, prepare(name, stack)
                next(iter(variants.values()))()  # triggers compilation
            throughputs = {
                variant: _measure_throughput(train_once, seconds)
                for variant, train_once in variants.items()
            }
            print(f"\n{json.dumps(throughputs)}", flush=True)


class BenchmarkProcess:
    """A subprocess that runs `serve_requests`."""

    def __init__(self, stack: ExitStack, *command: str) -> None:
        self._stderr = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._stderr}
        self._process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

    def sample_throughput(self, name: str, seconds: float) -> dict[str, float]:
        print(json.dumps([name, seconds]), file=self._process.stdin, flush=True)
        for line in self._process.stdout or ():
            if line.startswith("{"):  # imports may also print
                return json.loads(line)
        self._stderr.seek(0)
        raise BenchmarkProcessError(f"{name} failed:\n{self._stderr.read()[-2000:]}")


def _measure_throughput(train_once: TrainFunction, seconds: float) -> float:
    start_time, step_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < seconds:
        step_count += train_once()
    return step_count / (time.perf_counter() - start_time)
