"""Installs the baseline libraries, and times one run of any implementation as a subprocess."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

_PIP_INSTALL_ARGUMENTS = (
    "torch stable-baselines3 sb3-contrib termcolor minigrid gymnasium-robotics mujoco<3.12",
    "cloudpickle loky envpool psutil safetensors tomli-w",  # for Outrider's evaluator
    "ale-py opencv-python-headless sbx-rl rejax",
    "bsuite metaworld minatar popgym mujoco<3.12",
    "--no-deps rllte-core pynvml==11.5.0",  # its pins would downgrade Gymnasium
)


class BenchmarkProcessError(Exception):
    """A benchmark subprocess printed no result."""


def run_outrider(
    task: Any, seed: int, budget_seconds: float, method: str = "auto", timeout: float | None = None
) -> dict[str, Any]:
    """Time `outrider solve` on `task`, which has `env`, `target_return` and `target_success`."""
    targets = {"target-return": task.target_return, "target-success": task.target_success}
    flags = [f"--{name}={value}" for name, value in targets.items() if value is not None]
    with tempfile.TemporaryDirectory() as directory:
        # On Linux this redirects Outrider's own cache, so the time includes filling a cold cache.
        cache_variable = (
            "XDG_CACHE_HOME" if sys.platform == "linux" else "JAX_COMPILATION_CACHE_DIR"
        )
        environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
        python_paths = (str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH"))  # for `task.env`
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, python_paths))
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        environment[cache_variable] = f"{directory}/cache"
        flags += [f"--method={method}", f"--seed={seed}", f"--seconds={budget_seconds}"]
        flags += [f"--out={directory}/run", "--json"]
        return run_timed_process(
            [sys.executable, "-m", "outrider", "solve", task.env, *flags], environment, timeout
        )


class BaselineRunner:
    """Runs baselines in a separate virtual environment, created if it is missing or outdated."""

    def __init__(self, venv: Path, thread_count: int | None) -> None:
        self.python_path = str(venv.absolute() / "bin" / "python")
        self._requested_thread_count = thread_count
        self._best_thread_counts: dict[tuple[str, str], int] = {}
        self.site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv.absolute()}))
        self._install_libraries(venv)
        # The baselines import Outrider's evaluator from this checkout.
        (self.site_packages / "outrider.pth").write_text(str(ROOT / "src"))

    def run(
        self, baseline: str, task_name: str, seed: int, budget_seconds: float
    ) -> dict[str, Any]:
        flags = [f"--seed={seed}", f"--seconds={budget_seconds}"]
        if baseline.startswith("rejax"):
            script_path = ROOT / "benchmarks/baseline_jax_run.py"
            return run_timed_process([self.python_path, str(script_path), task_name, *flags])
        command = [self.python_path, str(ROOT / "benchmarks/baseline_run.py"), baseline, task_name]
        thread_count = self._requested_thread_count or get_core_count()
        if not self._requested_thread_count and thread_count > 1 and not baseline.startswith("sbx"):
            if (baseline, task_name) not in self._best_thread_counts:
                calibration = run_timed_process(
                    [*command, "--calibrate", f"--threads={thread_count}"]
                )
                self._best_thread_counts[baseline, task_name] = calibration["threads"]
            thread_count = self._best_thread_counts[baseline, task_name]
        return run_timed_process([*command, *flags, f"--threads={thread_count}"])

    def _install_libraries(self, venv: Path) -> None:
        stamp_path, expected_stamp = venv / "installed.txt", "\n".join(_PIP_INSTALL_ARGUMENTS)
        if stamp_path.is_file() and stamp_path.read_text() == expected_stamp:
            return
        print(f"Installing the baseline libraries in {venv}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for packages in _PIP_INSTALL_ARGUMENTS:
            pip_command = [self.python_path, "-m", "pip", "install", "--quiet", *packages.split()]
            subprocess.run(pip_command, check=True, stdout=sys.stderr)
        stamp_path.write_text(expected_stamp)


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_timed_process(
    command: list[str], environment: dict[str, str] | None = None, timeout: float | None = None
) -> dict[str, Any]:
    """Run `command`, and return the last JSON object it prints plus its wall-clock `seconds`."""
    start_time = time.perf_counter()
    process = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=timeout
    )
    seconds = time.perf_counter() - start_time
    _, separator, json_tail = f"\n{process.stdout}".rpartition("\n{")  # imports may print before it
    if not separator:
        raise BenchmarkProcessError(
            f"{' '.join(command)} exited with status {process.returncode}:\n"
            f"{process.stderr[-2000:]}"
        )
    return {**json.loads("{" + json_tail), "seconds": seconds}
