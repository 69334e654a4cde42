"""Separate task and bonus values are robust to hyperparameters (Beyer et al., 2019)."""

import dataclasses

import numpy as np

from outrider.reproductions.claim import Claim, ExperimentConfig, ExperimentResult
from outrider.reproductions.experiment import run_without_checkpoint

_METHODS = {"MuleX": "mulex", "bonus added to the reward": "dqn+counts", "epsilon-greedy": "dqn"}


def _run_with_random_settings(
    experiment: ExperimentConfig, seeds: list[int]
) -> list[ExperimentResult]:
    """Run each seed with hyperparameters sampled from that seed, the same for every method."""
    method, results = _METHODS[experiment.name], []
    for seed in seeds:
        low, high = (np.log(1e-3), np.log(0.01), 0.5), (np.log(0.5), np.log(100), 0.9)
        log_epsilon, log_weight, task_probability = (
            np.random.default_rng(seed).uniform(low, high).tolist()
        )
        method_settings = {
            "mulex": {"task_probability": task_probability},
            "dqn+counts": {"weight": np.exp(log_weight), "boost_factor": 1},
        }
        settings = {"epsilon": np.exp(log_epsilon), **method_settings.get(method, {})}
        sampled_experiment = dataclasses.replace(experiment, method=method, settings=settings)
        results += run_without_checkpoint(CLAIM, sampled_experiment, [seed])
    return results


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps, seed_count = (300_000, 20) if is_full_size else (100_000, 8)
    env = "outrider/KeyRooms-v0"
    return [
        ExperimentConfig(name, env, _run_with_random_settings, steps, seed_count=seed_count)
        for name in _METHODS
    ]


CLAIM = Claim(
    method="mulex",
    statement="Over randomly sampled hyperparameters, MuleX has a higher median return over "
    "training than a count bonus added to the reward, and than epsilon-greedy.",
    metric="area",
    make_experiments=_make_experiments,
    check_values=lambda values: all(
        np.median(values["MuleX"]) > np.median(values[baseline]) for baseline in list(_METHODS)[1:]
    ),
    seconds=90,
    caveat="KeyRooms replaces the paper's maze, and the hyperparameter ranges are ours.",
)
