"""Uncertainty-seeking iLQR reaches a target in fewer episodes (Bechtle et al., 2019)."""

import dataclasses

import numpy as np

from outrider.planning import curious_ilqr
from outrider.reproductions.claim import Claim, ExperimentConfig, has_lowest_mean, map_over_seeds
from outrider.tasks.two_link_arm import TARGET_ANGLES, compute_cost

_TUNING_VALUES = {"curiosity": (0.05, 1.0, 20.0), "noise": (0.05, 0.2, 0.5)}


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    settings = {
        "curiosity": 0.0,
        "attempts": 1,
        "follow": 1.0,
        "horizon": 40,
        **experiment.settings,
    }
    observations = curious_ilqr(
        experiment.env, compute_cost, episodes=experiment.steps, seed=seed, **settings
    ).observations
    distances = [np.linalg.norm(episode[-1, :2] - TARGET_ANGLES) for episode in observations[1:]]
    return [
        (episode_count, np.mean(distances[:episode_count]))
        for episode_count in range(1, len(distances) + 1)
    ]


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    baseline = ExperimentConfig(
        "iLQR",
        "outrider/TwoLinkArm-v0",
        map_over_seeds(_run_seed),
        5,
        seed_count=50 if is_full_size else 12,
    )

    def make_tuned_experiment(name: str, setting: str) -> ExperimentConfig:
        trials = tuple(
            dataclasses.replace(
                baseline,
                name=f"{setting} {value}",
                seed_count=baseline.seed_count // 3,
                settings={setting: value},
            )
            for value in _TUNING_VALUES[setting]
        )
        return dataclasses.replace(baseline, name=name, tuning_trials=trials)

    return [
        make_tuned_experiment("curious iLQR", "curiosity"),
        make_tuned_experiment("iLQR with noise", "noise"),
        baseline,
    ]


CLAIM = Claim(
    method="curious-ilqr",
    statement="Over its first 5 plans, curious iLQR ends closer to a robot arm's target than iLQR "
    "does, with or without action noise.",
    metric="mean final distance (radians)",
    make_experiments=_make_experiments,
    check_values=lambda values: has_lowest_mean(values, "curious iLQR"),
    seconds=30,
    caveat="A 2-link arm replaces the paper's 7-link arm. The curiosity and noise settings are "
    "each the best of 3 values, selected on separate seeds.",
    x_label="episodes",
    is_lower_better=True,
)
