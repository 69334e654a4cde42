"""Restarts from unskilled states outperform uniform restarts (Jiang and Lu, 2020)."""

import dataclasses

from outrider.reproductions.claim import Claim, ExperimentConfig, has_lowest_mean

_SETTINGS = {"GENE": {}, "restarts from any stored state": {"focus": 0.0}}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    baseline = ExperimentConfig(
        "no restarts",
        "outrider/SquareMaze-v0",
        "ppo",
        200_000,
        seed_count=20 if is_full_size else 5,
    )
    baseline = dataclasses.replace(baseline, settings={"num_envs": 64}, target_return=9.0)
    restart_experiments = [
        dataclasses.replace(baseline, name=name, method="gene", settings=settings)
        for name, settings in _SETTINGS.items()
    ]
    return [*restart_experiments, baseline]


CLAIM = Claim(
    method="gene",
    statement="GENE reaches 90% success from the true start state in fewer steps than restarting "
    "from any stored state, and than not restarting.",
    metric="steps",
    make_experiments=_make_experiments,
    check_values=lambda values: has_lowest_mean(values, "GENE"),
    seconds=30,
    caveat="Kernel density estimates of positions replace the VAE, and the learner is PPO. A run "
    "that misses the target is counted at its step budget.",
    is_lower_better=True,
)
