"""The public `compare` function and its output files."""

from __future__ import annotations  # so that signatures can be read without importing JAX

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider import api
from outrider.comparison.results import Comparison, RunRecord
from outrider.core import validation
from outrider.core.errors import OutriderError
from outrider.envs.user_code import hash_source
from outrider.envs.vector.backend import WorkerConfig
from outrider.envs.vector.ray_env import connect_ray
from outrider.methods.registry import get_baseline_name

if TYPE_CHECKING:
    from outrider.comparison.jobs import Job

_PLAN_FILE_NAME = "plan.json"
_OUTPUT_FILE_NAMES = (_PLAN_FILE_NAME, "comparison.json", "summary.csv", "runs.csv", "report.html")


def compare(
    envs: Sequence[Any] | Mapping[str, Any],
    methods: Sequence[Any] | Mapping[str, Any],
    *,
    seeds: int = 5,
    seed: int = 0,
    steps: int | None = None,
    seconds: float | None = None,
    target_return: float | None = None,
    target_success: float | None = None,
    restore: bool | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
    settings: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    episode_limit: int | None = None,
    stall_seconds: float | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **unknown_arguments: Any,
) -> Comparison:
    """Run every method, and a baseline without a bonus, on every environment.

    A second call with the same `out` resumes the comparison, retries failed runs, and may add
    seeds, methods or environments.

    Args:
        envs: Values of `solve`'s `env`, as a list or as a dictionary keyed by display name.
        methods: Values of `solve`'s `method`, as a list or as a dictionary keyed by display name.
        seeds: Number of runs per method and environment.
        seed: The first seed. The runs use `seed` to `seed + seeds - 1`.
        steps: Budget of each run in training steps.
        seconds: Wall-clock budget of each run.
        target_return: Mean return at which a run counts as solved. The default is as in `solve`.
        target_success: Success rate at which a run counts as solved, from 0 to 1.
        restore: If False, snapshots and seed replay are disabled.
        out: The output directory. If None, the runs use a temporary directory.
        progress: Whether to print progress to standard error.
        settings: Overrides for every method, or for one, as in `{"ppo+rnd:weight": 0.01}`.
        env_kwargs: Keyword arguments for creating every environment.
        episode_limit: Step count at which episodes are truncated if an environment declares no time
            limit.
        stall_seconds: Timeout of one environment step, in seconds. Defaults to 60.
        workers: Number of concurrent runs. Defaults to the number of cores.
        ray: Address of a Ray cluster to distribute the runs over, or `local` to start one.
        **unknown_arguments: Raise `OutriderError`, which suggests the closest valid names.

    Returns:
        One record per run, and summary statistics per method.
    """
    api.reject_unknown_arguments(unknown_arguments, compare)
    from outrider.comparison import executors
    from outrider.comparison.jobs import create_jobs
    from outrider.runner.progress import ProgressDisplay
    from outrider.storage.run_directory import RunDirectory

    validation.check_value("seeds", seeds, validation.PositiveInt)
    validation.check_value("seed", seed, validation.NonNegativeInt)
    arguments = {
        "steps": steps,
        "seconds": seconds,
        "target_return": target_return,
        "target_success": target_success,
        "restore": restore,
        "episode_limit": episode_limit,
        "env_kwargs": dict(env_kwargs or {}),
        "settings": dict(settings or {}),
    }
    worker_config = WorkerConfig(workers, ray)
    log_message = ProgressDisplay(progress).log_message
    jobs = create_jobs(envs, methods, range(seed, seed + seeds), arguments, stall_seconds)
    with ExitStack() as stack:
        stack.enter_context(connect_ray(worker_config.ray_address))
        directory = RunDirectory(
            stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        )
        directory.check_unused()
        _check_outputs_unused(directory.path)
        directory.acquire_lock()
        stack.callback(directory.release_lock)
        _check_and_update_plan(
            directory.path / _PLAN_FILE_NAME,
            arguments,
            {job.env_name: hash_source(job.env) for job in jobs},
        )
        root, errors = directory.path, {}
        pending_jobs = [
            job
            for job in jobs
            if not RunDirectory(root / job.relative_directory).result_path.exists()
        ]
        log_message(f"{len(jobs)} runs, {len(pending_jobs)} pending.")
        is_exclusive = any(job.is_exclusive for job in pending_jobs)
        slot_count = worker_config.worker_count or (1 if is_exclusive else None)
        run_jobs = executors.run_jobs_on_ray if ray else executors.run_jobs_locally
        completions = stack.enter_context(closing(run_jobs(pending_jobs, root, slot_count)))
        for completed_count, (job, error) in enumerate(completions, 1):
            errors[job.relative_directory] = error
            outcome = _format_outcome(_read_run_record(job, root, error))
            log_message(f"[{completed_count}/{len(pending_jobs)}] {job}: {outcome}")
        records = [
            _read_run_record(job, root, errors.get(job.relative_directory, "")) for job in jobs
        ]
        comparison = Comparison(records, None if out is None else directory.given_path)
        if out is not None:
            _write_outputs(comparison, root)
    return comparison


def _check_outputs_unused(root: Path) -> None:
    """Raise if an output file exists in `root` and does not belong to an earlier comparison."""
    from outrider.storage import files

    with suppress(OutriderError):
        if {"steps", "seconds", "settings"} <= files.read_json(root / _PLAN_FILE_NAME).keys():
            return
    if existing := [name for name in _OUTPUT_FILE_NAMES if (root / name).exists()]:
        raise OutriderError(
            f"A comparison in {root} would overwrite {', '.join(existing)}. Choose another "
            "output directory."
        )


def _check_and_update_plan(
    path: Path, arguments: dict[str, Any], source_hashes: dict[str, int | None]
) -> None:
    """Raise if the plan at `path` conflicts with this call, and otherwise write the new plan.

    Runs with different budgets, settings or environment code must not be aggregated in one table.
    """
    from outrider.comparison.jobs import to_slug
    from outrider.storage import files
    from outrider.storage.migrations import migrate_setting_paths

    requested = json.loads(json.dumps(arguments, default=float))
    stored: dict[str, Any] = {}
    if path.exists() and any(path.parent.glob("*/*/*/*.toml")):
        stored, version = files.read_versioned_json(path)
        if version == 1:
            stored["settings"] = migrate_setting_paths(stored["settings"], requested["settings"])
    stored_hashes = stored.pop("source_hashes", {})
    for name, value in stored.items():
        if value != requested.get(name):
            raise OutriderError(
                f"{path.parent} contains a comparison with {name}={value}, and was not "
                "modified. Pass the same value, or choose another output directory."
            )
    for name, value in source_hashes.items():
        has_results = any((path.parent / to_slug(name)).glob("*/*/result.json"))
        if has_results and stored_hashes.get(name, value) != value:
            raise OutriderError(
                f"{path.parent} contains results for an earlier version of {name}, and was "
                "not modified. Choose another output directory."
            )
    files.write_json(path, {**requested, "source_hashes": stored_hashes | source_hashes})


def _read_run_record(job: Job, root: Path, error: str) -> RunRecord:
    from outrider.storage.run_directory import RunDirectory

    baseline = get_baseline_name(job.method_name)
    record = RunRecord(
        job.env_name, job.method_name, baseline, job.seed, job.relative_directory.as_posix()
    )
    if not (result := RunDirectory(root / job.relative_directory).read_result()):
        return replace(record, error=error or "The run wrote no result.json.")
    if not result["evaluation"]["episodes"]:
        return replace(record, error="The seconds budget left no time for an evaluation.")
    metrics = {
        key: result[key] for key in ("solved", "steps", "seconds", "first_reward", "states_found")
    }
    scores = {name: result["evaluation"][name] for name in ("mean_return", "success_rate")}
    return replace(record, **metrics, **scores)


def _format_outcome(record: RunRecord) -> str:
    if record.error:
        return f"failed. {record.error}"
    status = {True: "solved, ", False: "not solved, ", None: ""}[record.solved]
    return f"{status}return {record.mean_return:.4g} after {record.seconds:.1f} s"


def _write_outputs(comparison: Comparison, root: Path) -> None:
    from outrider.reporting.report import COMPARISON_FILE_NAME
    from outrider.storage import files

    files.write_json(
        root / COMPARISON_FILE_NAME, {**comparison.to_json(), "table": comparison.to_table()}
    )
    for name, text in comparison.to_csv().items():
        with files.write_atomically(root / name) as temporary_path:
            temporary_path.write_text(text, "utf-8", newline="")
    api.report(root)
