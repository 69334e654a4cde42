"""Runs all experiments and seeds of a claim in parallel, and reports whether the claim holds."""

import dataclasses
import json
import os
import re
from collections.abc import Callable
from concurrent.futures import as_completed
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loky
import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.subprocess_call import SINGLE_THREAD_BLAS_VARIABLES, exit_with_parent
from outrider.envs.factory import get_jax_env
from outrider.envs.registry import make_registered_env
from outrider.reproductions import claims, figure
from outrider.reproductions.claim import (
    Claim,
    ExperimentConfig,
    ExperimentResult,
    compute_confidence_half_width,
)
from outrider.reproductions.experiment import run_experiment
from outrider.storage.files import write_atomically
from outrider.storage.run_directory import RunDirectory

# Tuning trials use other seeds, so that no experiment is scored on the seeds it was tuned on.
_TUNING_SEED_OFFSET = 1000


@dataclass(frozen=True)
class ClaimResult:
    """The results of a claim's experiments. `str()` formats them as a table."""

    name: str
    claim: Claim
    experiments: list[ExperimentConfig]
    results: list[ExperimentResult]
    figure_path: Path

    @property
    def final_values(self) -> dict[str, np.ndarray]:
        return {
            experiment.name: np.array(
                [result.final_value for result in self.results if result.arm == experiment.name]
            )
            for experiment in self.experiments
        }

    @property
    def is_confirmed(self) -> bool:
        return bool(self.claim.check_values(self.final_values))

    def to_json(self) -> dict[str, Any]:
        rows = [
            {
                "arm": result.arm,
                "seed": result.seed,
                "value": result.final_value,
                "steps": result.steps[-1],
            }
            for result in self.results
        ]
        return {
            "claim": self.name,
            "statement": self.claim.statement,
            "metric": self.claim.metric_label,
            "holds": self.is_confirmed,
            "rows": rows,
            "published": {
                experiment.name: experiment.published_value
                for experiment in self.experiments
                if experiment.published_value
            },
            "caveat": self.claim.caveat,
            "figure": str(self.figure_path),
        }

    def __str__(self) -> str:
        table = (
            self._make_panel_table()
            if any(experiment.panel for experiment in self.experiments)
            else self._make_experiment_table()
        )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = ["   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]
        status = "The claim holds." if self.is_confirmed else "The claim does not hold."
        conclusion = f"{status} {self.claim.caveat}".strip()
        return "\n".join(
            [self.claim.statement, "", *rows, "", conclusion, f"Figure: {self.figure_path}"]
        )

    def _make_experiment_table(self) -> list[tuple[str, ...]]:
        x_label = self.claim.x_label
        table: list[tuple[str, ...]] = [
            ("", f"{self.claim.metric_label}, 95% interval", "seeds", x_label, "published")
        ]
        for experiment, values in zip(self.experiments, self.final_values.values(), strict=True):
            steps = np.median(
                [result.steps[-1] for result in self.results if result.arm == experiment.name]
            )
            cells = _format_mean(values), str(len(values)), f"{steps:,.0f}"
            table.append((experiment.name, *cells, experiment.published_value or "-"))
        return table

    def _make_panel_table(self) -> list[tuple[str, ...]]:
        """Return a table with one row per series and one column per panel."""
        cells = {
            (experiment.series, experiment.panel): _format_mean(self.final_values[experiment.name])
            for experiment in self.experiments
        }
        series_names, panels = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
        rows = [
            (series, *(cells.get((series, panel), "-") for panel in panels))
            for series in series_names
        ]
        return [(f"{self.claim.metric_label}, 95% interval", *panels), *rows]


def reproduce_claim(
    name: str,
    seed: int,
    is_full_size: bool,
    steps: int | None,
    output_directory: Path,
    log_message: Callable[[str], None],
) -> ClaimResult:
    """Run the experiments of claim `name`, and write its JSON report and figure.

    Seeds count up from `seed`. `steps`, if set, replaces every experiment's budget. Results that
    `output_directory` already holds for the same experiment, steps and seeds are reused.
    """
    claim = claims.get_claim(name)
    experiments = claim.make_experiments(is_full_size)
    trials_by_name = {
        trial.name: trial for experiment in experiments for trial in experiment.tuning_trials
    }
    trials = list(trials_by_name.values())
    for experiment in experiments + trials:
        _group_seeds(experiment, seed)  # raises for a missing extra before any run starts
    result_path, figure_path = output_directory / f"{name}.json", output_directory / f"{name}.png"
    _check_output_paths(result_path, figure_path)
    run_directory = RunDirectory(output_directory)
    run_directory.acquire_lock()
    worker_count = min(loky.cpu_count(), sum(experiment.seed_count for experiment in experiments))
    pool = loky.ProcessPoolExecutor(
        worker_count,
        initializer=exit_with_parent,
        initargs=(os.getpid(),),
        env=SINGLE_THREAD_BLAS_VARIABLES,
    )

    def run_experiments(experiments: list[ExperimentConfig], seed: int) -> list[ExperimentResult]:
        experiments = [
            dataclasses.replace(experiment, steps=steps or experiment.steps)
            for experiment in experiments
        ]
        jobs = [
            (experiment, seeds)
            for experiment in experiments
            for seeds in _group_seeds(experiment, seed)
        ]
        futures = {
            pool.submit(_run_job, name, experiment, seeds, output_directory): experiment
            for experiment, seeds in jobs
        }
        for completed_count, future in enumerate(as_completed(futures), 1):
            values = np.array([result.final_value for result in future.result()])
            log_message(
                f"[{completed_count}/{len(jobs)}] {futures[future].name}: {_format_mean(values)}"
            )
        return [result for future in futures for result in future.result()]

    try:
        trial_results = run_experiments(trials, seed + _TUNING_SEED_OFFSET)
        experiments = [
            apply_best_trial(experiment, trial_results, claim.is_lower_better)
            for experiment in experiments
        ]
        results = run_experiments(experiments, seed)
    finally:
        pool.shutdown(kill_workers=True)
        run_directory.release_lock()
    claim_result = ClaimResult(name, claim, experiments, results, figure_path)
    result_path.write_text(json.dumps(claim_result.to_json(), indent=2), "utf-8")
    figure.draw_figure(claim, experiments, results).savefig(figure_path, dpi=110)
    return claim_result


def apply_best_trial(
    experiment: ExperimentConfig,
    trial_results: list[ExperimentResult],
    is_lower_better: bool = False,
) -> ExperimentConfig:
    """Return `experiment` with the settings of the tuning trial that has the best mean."""

    def compute_mean(trial: ExperimentConfig) -> float:
        return float(
            np.mean([result.final_value for result in trial_results if result.arm == trial.name])
        )

    if not experiment.tuning_trials:
        return experiment
    best_trial = (min if is_lower_better else max)(experiment.tuning_trials, key=compute_mean)
    return dataclasses.replace(
        experiment, settings=best_trial.settings, series=best_trial.series or experiment.series
    )


def _check_output_paths(result_path: Path, figure_path: Path) -> None:
    """Raise `OutriderError` if an output path exists and is not from an earlier reproduction."""
    if result_path.exists() and result_path.read_bytes().startswith(b'{\n  "claim":'):
        return
    for path in filter(Path.exists, (result_path, figure_path)):
        raise OutriderError(f"This would overwrite {path}. Choose another output directory.")


def _format_mean(values: np.ndarray) -> str:
    interval = f" ± {compute_confidence_half_width(values):.3f}" if len(values) > 1 else ""
    return f"{values.mean():.3f}{interval}"


def _group_seeds(experiment: ExperimentConfig, first_seed: int) -> list[list[int]]:
    """Split the experiment's seeds into groups that each run as one job."""
    seeds = list(range(first_seed, first_seed + experiment.seed_count))
    if callable(experiment.method):
        return [seeds]
    with closing(make_registered_env(experiment.env, experiment.env_kwargs)) as env:
        use_multi_seed = (
            get_jax_env(env) is not None
            and experiment.target_return is None
            and not experiment.should_train_separately
        )
    return [seeds] if use_multi_seed else [[seed] for seed in seeds]


def _run_job(
    name: str, experiment: ExperimentConfig, seeds: list[int], output_directory: Path
) -> list[ExperimentResult]:
    """Run one group of seeds, unless its results are already in `output_directory`."""
    job_name = f"{name} {experiment.name} {experiment.steps} steps seeds {seeds[0]} {seeds[-1]}"
    stem = re.sub(r"\W+", "-", job_name)
    result_path = output_directory / f"{stem}.json"
    checkpoint_path = output_directory / f"{stem}.safetensors"
    if not result_path.exists():
        results = run_experiment(claims.get_claim(name), experiment, seeds, checkpoint_path)
        with write_atomically(result_path) as temporary_path:
            temporary_path.write_text(
                json.dumps([dataclasses.asdict(result) for result in results]), "utf-8"
            )
        checkpoint_path.unlink(missing_ok=True)
    return [ExperimentResult(**result) for result in json.loads(result_path.read_text("utf-8"))]
