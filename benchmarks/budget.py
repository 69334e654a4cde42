"""Measure how closely `outrider solve --seconds` meets its budget on slow simulators."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium

# Name: time budget in seconds, and arguments of `CostlyCartPole`.
CASES = {
    "fast": (5, {}),
    "construction 0.5 s": (30, {"construction_seconds": 0.5, "step_seconds": 0.002}),
    "construction 2 s": (30, {"construction_seconds": 2}),
    "construction 12 s": (20, {"construction_seconds": 12}),
    "reset 1 s": (30, {"reset_seconds": 1}),
    "step 5 ms": (30, {"step_seconds": 0.005}),
    "step 50 ms": (30, {"step_seconds": 0.05}),
    "step 2 s": (20, {"step_seconds": 2}),
    "episodes of 100,000 steps": (10, {"episode_steps": 100_000}),
}
_FIRST_EVALUATION_SEED = 2**30  # validation and test episodes use seeds from here up


class CostlyCartPole(gymnasium.Wrapper):
    """Sleeps for the given durations, and logs the start and end time of evaluation steps."""

    def __init__(
        self,
        log_path: str,
        construction_seconds: float = 0.0,
        reset_seconds: float = 0.0,
        step_seconds: float = 0.0,
        episode_steps: int = 0,
    ) -> None:
        time.sleep(construction_seconds)
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=episode_steps or 500))
        self._reset_seconds, self._step_seconds = reset_seconds, step_seconds
        self._should_ignore_termination, self._log_path = bool(episode_steps), log_path
        self._last_log_time, self._is_evaluating = 0.0, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._is_evaluating = (seed or 0) >= _FIRST_EVALUATION_SEED
        self._sleep(self._reset_seconds)
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        self._sleep(self._step_seconds)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated and self._should_ignore_termination:
            observation, terminated = self.env.unwrapped.reset()[0], False
        return observation, reward, terminated, truncated, info

    def _sleep(self, seconds: float) -> None:
        start_time = time.time()
        if seconds:
            time.sleep(seconds)
        if self._is_evaluating and time.time() - self._last_log_time > 0.01:
            self._last_log_time = time.time()
            with Path(self._log_path).open("a") as log:
                log.write(f"{start_time} {self._last_log_time}\n")


def measure_evaluation_seconds(log_path: Path) -> float:
    """Return the length of the union of the logged intervals, merging gaps under 0.05 s."""
    lines = log_path.read_text().splitlines() if log_path.exists() else []
    total, covered_until = 0.0, 0.0
    for start, end in sorted(tuple(map(float, line.split())) for line in lines):
        start = covered_until if start < covered_until + 0.05 else start
        total, covered_until = total + max(end - start, 0.0), max(end, covered_until)
    return total


def run_case(name: str, method: str, seed: int) -> str:
    seconds, env_kwargs = CASES[name]
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "evaluation.log")
        env_flags = [
            f"--env-kwargs={key}={value}"
            for key, value in {**env_kwargs, "log_path": log_path}.items()
        ]
        flags = [f"--seconds={seconds}", f"--method={method}", f"--seed={seed}", "--json"]
        env = f"{Path(__file__).absolute()}:CostlyCartPole"
        command = [sys.executable, "-m", "outrider", "solve", env]
        start_time = time.perf_counter()
        output = subprocess.run(
            [*command, *env_flags, *flags, "--target-return=1e9"],
            cwd=directory,
            capture_output=True,
        ).stdout
        elapsed_seconds, result = time.perf_counter() - start_time, json.loads(output)
        evaluation_fraction = measure_evaluation_seconds(log_path) / elapsed_seconds
    if "error" in result:
        return f"| {name} | {seconds} | {elapsed_seconds:.1f} | {result['error']} |"
    episode_count = result["evaluation"]["episodes"]
    return (
        f"| {name} | {seconds} | {elapsed_seconds:.1f} | {result['steps']:,} "
        f"| {evaluation_fraction:.0%} | {episode_count} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Cost | Budget | Seconds | Steps | Evaluating | Episodes scored |\n" + "|---" * 6 + "|")
    for name in arguments.cases:
        print(run_case(name, arguments.method, arguments.seed), flush=True)


if __name__ == "__main__":
    main()
