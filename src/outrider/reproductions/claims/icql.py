"""A central critic with a bonus helps agents that never receive it (Boehmer et al., 2019)."""

import numpy as np

from outrider.reproductions.claim import Claim, ExperimentConfig, has_highest_mean, map_over_seeds
from outrider.tasks.mountain_hunt import MountainHunt
from outrider.teams import icql

_METHODS = {
    "ICQL": {},
    "IQL with the bonus": {"central": 0.0, "members_curious": True},
    "IQL": {"central": 0.0},
}


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    policy = icql(MountainHunt, steps=experiment.steps, seed=seed, settings=experiment.settings)
    steps, returns = np.array(policy.history).T
    return list(zip(steps, returns.cumsum() / np.arange(1, len(steps) + 1), strict=True))


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps, seed_count = (1_000_000, 8) if is_full_size else (120_000, 3)
    return [
        ExperimentConfig(
            name,
            "",
            map_over_seeds(_run_seed),
            steps,
            seed_count=seed_count,
            settings={"recurrent": is_full_size, **settings},
        )
        for name, settings in _METHODS.items()
    ]


CLAIM = Claim(
    method="icql",
    statement="With an intrinsically rewarded central critic, the hunters have a higher return "
    "over training than independent Q-learners, with or without the bonus.",
    metric="area",
    make_experiments=_make_experiments,
    check_values=lambda values: has_highest_mean(values, "ICQL"),
    seconds=120,
    caveat="3 hunters on a 7x4 grid replace the paper's 4 on a larger mountain, and the agents "
    "are recurrent only with --full.",
)
