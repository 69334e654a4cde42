"""Kill and resume a run repeatedly. Every second kill is timed to occur during a file write.

The final state must equal that of an uninterrupted run.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

from resume_equivalence import find_differing_arrays

import outrider
from outrider.runner import training_loop
from outrider.storage.checkpoint import CheckpointReader

SOLVE_ARGUMENTS = {"env": "FrozenLake-v1", "method": "dqn", "target_return": 2, "progress": False}
UNLIMITED_STEPS = 10**9


def train_or_resume(run_directory: Path) -> None:
    # Checkpoint as often as the limit of 5% of the run time allows.
    training_loop._SAVE_SECONDS = 0.0
    if (run_directory / "settings.toml").exists():
        outrider.resume(run_directory, progress=False)
    else:
        outrider.solve(**SOLVE_ARGUMENTS, steps=UNLIMITED_STEPS, out=run_directory)


def read_checkpoint_steps(run_directory: Path) -> int:
    if not (checkpoint_path := run_directory / "checkpoint.safetensors").exists():
        return 0
    outrider.load(run_directory)  # raises if the kill corrupted the policy file
    header = CheckpointReader(checkpoint_path, "checkpoint").header
    return int(header["run"]["statistics"]["step_count"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng, context = random.Random(flags.seed), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["outrider.runner.launch"])
    with tempfile.TemporaryDirectory() as root:
        killed_directory, reference_directory = Path(root, "killed"), Path(root, "reference")
        write_kill_count, steps, seconds_to_write = 0, 0, 3.0
        for kill_index in range(flags.kills):
            start_time, start_timestamp = time.perf_counter(), time.time()
            (child := context.Process(target=train_or_resume, args=(killed_directory,))).start()
            if kill_index % 2:
                time.sleep(rng.uniform(0, 1.3 * seconds_to_write))
            else:
                name = rng.choice(
                    ["settings.toml", "policy.safetensors", *["checkpoint.safetensors"] * 4]
                )
                while child.is_alive() and not _is_modified_since(
                    killed_directory / f".{name}.partial", start_timestamp
                ):
                    time.sleep(0.0002)
                if name != "settings.toml":
                    seconds_to_write = time.perf_counter() - start_time
                time.sleep(rng.uniform(0, 0.02) * name.startswith("checkpoint"))
            if not child.is_alive():
                sys.exit(
                    f"Resume {kill_index} exited before it was killed, "
                    f"with exit code {child.exitcode}."
                )
            child.kill()
            child.join()
            write_kill_count += any(
                _is_modified_since(path, start_timestamp)
                for path in killed_directory.glob(".*.partial")
            )
            previous_steps, steps = steps, read_checkpoint_steps(killed_directory)
            if steps < previous_steps:
                sys.exit(
                    f"Kill {kill_index} reverted the checkpoint "
                    f"from step {previous_steps} to {steps}."
                )
        outrider.resume(killed_directory, steps=steps + 1000, progress=False)
        outrider.solve(**SOLVE_ARGUMENTS, steps=steps + 1000, out=reference_directory)
        differing_arrays = find_differing_arrays(killed_directory, reference_directory)
        leftover_files = sorted(
            {path.name for path in killed_directory.iterdir()}
            - {path.name for path in reference_directory.iterdir()}
        )
    print(
        f"{flags.kills} kills, {write_kill_count} during a write, "
        f"and then resumed from step {steps:,}."
    )
    print(
        f"Arrays that differ: {differing_arrays or 'none'}. "
        f"Leftover files: {leftover_files or 'none'}."
    )
    return int(bool(differing_arrays or leftover_files))


def _is_modified_since(path: Path, start_timestamp: float) -> bool:
    try:
        return path.stat().st_mtime > start_timestamp
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    sys.exit(main())
