"""Check for every method that N steps, a resume and N more give the same state as 2N steps."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import outrider
from outrider.methods.registry import METHODS, MODIFIERS

# By backend: tasks with discrete actions, continuous actions and goals. Each method uses the first
# task that it supports.
TASKS = {
    "compiled": [
        "outrider/SlipperyMaze-v0",
        "outrider/ContinuousMaze-v0",
        "outrider/BitFlipping-v0",
    ],
    "gymnasium": ["FrozenLake-v1", "Pendulum-v1", "PointMaze_UMaze-v3", "outrider/BitFlipping-v0"],
}
_PPO_MODIFIERS = [spec.name for spec in MODIFIERS.values() if "ppo" in spec.learners]
ALL_METHODS = [
    *METHODS,
    *("+".join(["ppo", *_PPO_MODIFIERS[offset::3]]) for offset in range(3)),
    *(
        f"{spec.learners[0]}+{spec.name}"
        for spec in MODIFIERS.values()
        if spec.name not in _PPO_MODIFIERS
    ),
]


def find_differing_arrays(first_directory: Path, second_directory: Path) -> list[str]:
    """Return the names of the arrays that are not identical in the two run directories."""
    first_arrays, second_arrays = (
        {
            f"{path.stem}: {name}": array
            for path in directory.glob("*.safetensors")
            for name, array in safetensors.numpy.load_file(path).items()
        }
        for directory in (first_directory, second_directory)
    )
    return [
        name
        for name in sorted(first_arrays.keys() | second_arrays.keys())
        if name not in first_arrays.keys() & second_arrays.keys()
        or not np.array_equal(first_arrays[name], second_arrays[name], equal_nan=True)
    ]


def compare_resumed_run(method: str, backend: str, steps: int, seed: int) -> tuple[str, list[str]]:
    solve_arguments = {"method": method, "backend": backend, "seed": seed, "target_return": 1e9}
    with tempfile.TemporaryDirectory() as directory:
        reference_directory = Path(directory, "reference")
        resumed_directory = Path(directory, "resumed")
        for env in TASKS[backend]:
            try:
                outrider.solve(
                    env, steps=steps, out=resumed_directory, progress=False, **solve_arguments
                )
            except outrider.OutriderError:
                if resumed_directory.exists() or env == TASKS[backend][-1]:
                    raise
                continue
            outrider.resume(resumed_directory, steps=2 * steps, progress=False)
            outrider.solve(
                env, steps=2 * steps, out=reference_directory, progress=False, **solve_arguments
            )
            break
        return env, find_differing_arrays(reference_directory, resumed_directory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=ALL_METHODS)
    parser.add_argument("--backends", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, default=4500, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    flags, failure_count = parser.parse_args(), 0
    for method in flags.methods:
        for backend in flags.backends:
            env, differing_arrays = compare_resumed_run(method, backend, flags.steps, flags.seed)
            print(
                f"{method} on {env}: {', '.join(differing_arrays[:3]) or 'identical'}", flush=True
            )
            failure_count += bool(differing_arrays)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
