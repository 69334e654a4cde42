"""Executors that run each job in a new process, locally or on Ray.

Both yield `(job, error)` in order of completion. `error` is empty if the job succeeded.
"""

import functools
import os
import tempfile
from collections.abc import Generator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import jax
import loky

from outrider.comparison.jobs import Job
from outrider.core.errors import OutriderError, format_error
from outrider.core.subprocess_call import SINGLE_THREAD_BLAS_VARIABLES, SubprocessCall
from outrider.envs.vector import ray_env
from outrider.storage.files import write_atomically, write_json
from outrider.storage.run_directory import RunDirectory

type JobCompletions = Generator[tuple[Job, str]]

_SHUTDOWN_TIMEOUT_SECONDS = 120.0  # time for an interrupted run to save its checkpoint
# With preallocation, the first run would reserve the accelerator's memory.
_SHARED_DEVICE_VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def run_jobs_locally(jobs: list[Job], root: Path, workers: int | None) -> JobCompletions:
    slot_count = min(workers or loky.cpu_count(), len(jobs))
    pending, running = jobs[::-1], dict[int, tuple[Job, SubprocessCall]]()
    try:
        while pending or running:
            for slot in sorted(set(range(slot_count)) - running.keys())[: len(pending)]:
                job, core_count = pending.pop(), max(1, loky.cpu_count() // slot_count)
                task = functools.partial(
                    _run_on_device, slot, job, root / job.relative_directory, core_count
                )
                variables = _SHARED_DEVICE_VARIABLES | SINGLE_THREAD_BLAS_VARIABLES
                running[slot] = job, SubprocessCall(task, variables)
            ready_pipes = wait([call.pipe for _, call in running.values()])
            for slot in [slot for slot, (_, call) in running.items() if call.pipe in ready_pipes]:
                (job, call), error = running.pop(slot), ""
                try:
                    call.get_result()
                except OutriderError as exception:
                    error = str(exception)
                call.close()
                yield job, error
    finally:
        for _, call in running.values():
            call.pipe.close()  # interrupt all runs first, so that they save concurrently
        for _, call in running.values():
            call.close(_SHUTDOWN_TIMEOUT_SECONDS)


def run_jobs_on_ray(jobs: list[Job], root: Path, workers: int | None) -> JobCompletions:
    """Run `jobs` as Ray tasks, at most `workers` at a time.

    A run's files are sent with the task and returned with its result, so nodes need no shared file
    system. Ray retries a task whose node dies, and the result is identical because a run is
    deterministic given its seed.
    """
    import ray

    gpu_count, cpu_count = map(ray_env.get_cluster_resource, ("GPU", "CPU"))
    gpu_fraction = min(1.0, gpu_count / max(cpu_count, 1))
    make_remote = ray.remote(num_gpus=gpu_fraction, max_calls=1, scheduling_strategy="SPREAD")
    remote_function = make_remote(_run_on_node)
    pending, running = jobs[::-1], dict[Any, Job]()
    try:
        while pending or running:
            while pending and len(running) < (workers or len(jobs)):
                job = pending.pop()
                files = _read_files(root / job.relative_directory)
                running[remote_function.remote(ray_env.serialize_with_paths(job), files)] = job
            for finished_task in ray.wait(list(running))[0]:
                job = running.pop(finished_task)
                try:
                    files, error = ray.get(finished_task)
                    _write_files(files, root / job.relative_directory)
                except ray.exceptions.RayError as exception:
                    error = str(exception)
                yield job, error
    finally:
        for task in running:
            ray.cancel(task, force=True)


def _run_on_device(slot: int, job: Job, path: Path, core_count: int) -> None:
    devices = jax.local_devices()
    jax.config.update("jax_default_device", devices[slot % len(devices)])  # type: ignore[no-untyped-call]
    job.run(path, core_count)


def _run_on_node(serialized_job: bytes, files: dict[str, bytes]) -> tuple[dict[str, bytes], str]:
    os.environ.update(_SHARED_DEVICE_VARIABLES)
    with tempfile.TemporaryDirectory() as directory:
        _write_files(files, path := Path(directory))
        try:
            ray_env.deserialize_with_paths(serialized_job).run(path, 1)
        except Exception as error:
            return _read_files(path), format_error(error)
        return _read_files(path), ""


def _read_files(path: Path) -> dict[str, bytes]:
    file_paths = (file for file in path.rglob("*") if file.is_file())
    paths_by_name = {file.relative_to(path).as_posix(): file for file in file_paths}
    return {
        name: file.read_bytes() for name, file in paths_by_name.items() if not name.startswith(".")
    }


def _write_files(files: dict[str, bytes], path: Path) -> None:
    """Write `files` to `path` in an order that leaves a valid run directory after every write."""
    run_directory = RunDirectory(path)
    write_order = {
        run_directory.config_path: -2,
        run_directory.checkpoint_path: -1,
        run_directory.result_path: 1,
    }
    for name in sorted(files, key=lambda name: write_order.get(path / name, 0)):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path / name) as temporary_path:
            temporary_path.write_bytes(files[name])
    if result := run_directory.read_result():
        write_json(run_directory.result_path, {**result, "out": str(path)})
