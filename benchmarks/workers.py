"""Measure search throughput with 1 and 2 workers, and the latency of a message to a worker."""

import argparse
import time
from contextlib import closing
from statistics import median

import numpy as np

import outrider
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.backend import WorkerConfig
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.envs.vector.ray_env import connect_ray


def measure_throughput(env: str, worker_config: WorkerConfig, seconds: float) -> float:
    """Return steps per second in the second half of a search, after the workers have started."""
    search_arguments = {"seconds": seconds, "target_return": 1e9, "progress": False}
    search_arguments |= {"workers": worker_config.worker_count, "ray": worker_config.ray_address}
    rows = outrider.search(env, **search_arguments).history
    middle_row, last_row = rows[len(rows) // 2], rows[-1]
    return (last_row["steps"] - middle_row["steps"]) / (last_row["seconds"] - middle_row["seconds"])


def measure_message_latency(ray_address: str | None) -> tuple[float, float]:
    """Return the wall-clock and driver CPU microseconds of a step that runs only in a worker."""
    env_factory = EnvFactory.from_env("FrozenLake-v1", {}, 100)
    metadata, worker_config = inspect_env(env_factory, {}), WorkerConfig(2, ray_address)
    backend = VectorEnvFactory(env_factory, metadata, "gymnasium", 0.0, worker_config)
    worker_env_indices = np.array([1])
    action = metadata.reader.spec.make_zero_action(1)
    timings = []
    with closing(backend.make_reference_envs(2)) as envs:
        for seed in range(20):
            envs.reset(worker_env_indices, np.array([seed]))
            start_times = np.array([time.perf_counter(), time.process_time()])
            for _ in range(50):
                envs.step(worker_env_indices, action)
            timings.append(([time.perf_counter(), time.process_time()] - start_times) / 50 * 1e6)
    wall_microseconds, cpu_microseconds = map(median, zip(*timings, strict=True))
    return wall_microseconds, cpu_microseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", nargs="?", default="ALE/MontezumaRevenge-v5")
    parser.add_argument("--seconds", type=float, default=20.0)
    flags = parser.parse_args()
    single_throughput = measure_throughput(flags.env, WorkerConfig(1), flags.seconds)
    print(f"One worker: {single_throughput:,.0f} steps/s")
    for ray_address in (None, "local"):
        with connect_ray(ray_address):
            throughput = measure_throughput(flags.env, WorkerConfig(2, ray_address), flags.seconds)
            wall_microseconds, cpu_microseconds = measure_message_latency(ray_address)
        print(
            f"Two {'on Ray' if ray_address else 'processes'}: {throughput:,.0f} steps/s, "
            f"{throughput / single_throughput:.2f}x. A message takes {wall_microseconds:.0f} µs, "
            f"and {cpu_microseconds:.0f} µs of driver CPU time."
        )


if __name__ == "__main__":
    main()
