"""Time each operation on a run, through the CLI and through the Python API."""

import argparse
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

import outrider
from outrider.envs.factory import EnvFactory

ENVS = ("Acrobot-v1", "ALE/Qbert-v5")
_STEPS = 10_000


def make_jobs(env: str, directory: Path) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Return the positional argument and the flags of each command."""
    run_directory, unreachable_target = directory / "run", {"target_return": 1e9}
    return {
        "solve": (
            env,
            {"method": "ppo", "steps": _STEPS, "out": run_directory, **unreachable_target},
        ),
        "resume": (run_directory, {"steps": 2 * _STEPS}),
        "search": (env, {"steps": _STEPS, "out": directory / "search", **unreachable_target}),
        "report": (run_directory, {}),
        "export": (run_directory, {}),
    }


def time_cli_command(name: str, argument: Any, flags: dict[str, Any]) -> tuple[float, float]:
    """Return the command's seconds and peak resident megabytes, excluding child processes."""
    options = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
    command = [sys.executable, "-m", "outrider", name, str(argument), *options]
    start_time, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        if process.returncode not in (0, 1):
            sys.exit(process.stderr.read().decode())
    return time.perf_counter() - start_time, peak_bytes / 1e6


def time_python_call(name: str, argument: Any, flags: dict[str, Any]) -> float:
    progress_kwargs = {"progress": False} if "steps" in flags else {}
    return timeit.timeit(
        lambda: getattr(outrider, name)(argument, **flags, **progress_kwargs), number=1
    )


def time_single_steps(env: str, run_directory: Path) -> tuple[float, float]:
    """Return the median seconds of one policy call and of one unwrapped environment step."""
    policy, action_seconds, step_seconds = outrider.load(run_directory), [], []
    with closing(EnvFactory.from_env(env, {}, 10_000).make_user_env()) as unwrapped_env:
        observation, _ = unwrapped_env.reset(seed=0)
        for _ in range(300):
            start_time = time.perf_counter()
            action = policy(observation)
            action_end_time = time.perf_counter()
            observation, _, *done_flags, _ = unwrapped_env.step(action)
            step_seconds.append(time.perf_counter() - action_end_time)
            action_seconds.append(action_end_time - start_time)
            if any(done_flags):
                observation, _ = unwrapped_env.reset()
    return sorted(action_seconds)[150], sorted(step_seconds)[150]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=ENVS)
    print("| Environment | | Command | Python | Peak MB |\n" + "|---" * 5 + "|")
    for env in parser.parse_args().envs:
        with tempfile.TemporaryDirectory() as directory:
            # The Python calls run first, and so fill the compilation cache for the CLI.
            python_seconds = {
                name: time_python_call(name, *job)
                for name, job in make_jobs(env, Path(directory, "a")).items()
            }
            for name, job in make_jobs(env, Path(directory, "b")).items():
                seconds, megabytes = time_cli_command(name, *job)
                print(
                    f"| {env} | `{name}` | {seconds:.1f} | {python_seconds[name]:.1f} "
                    f"| {megabytes:,.0f} |"
                )
            action_seconds, step_seconds = time_single_steps(env, Path(directory, "a", "run"))
        print(f"| {env} | one action | | {action_seconds * 1e6:,.0f} µs | |")
        print(f"| {env} | one unwrapped step | | {step_seconds * 1e6:,.0f} µs | |")


if __name__ == "__main__":
    main()
