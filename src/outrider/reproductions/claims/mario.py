"""Novelty-Pursuit on Super Mario Bros (Li and Chen, 2020, table 2 and its trajectories)."""

from dataclasses import replace

import numpy as np

from outrider.core.types import GOAL_KEY
from outrider.reproductions import novelty_pursuit_config
from outrider.reproductions.claim import Claim, ExperimentConfig
from outrider.tasks.mario import position

_EARLIER_LEVELS = (
    ("1-1", 1.0, ("return 36.02", "return 17.74", "return 8.43")),
    ("1-2", 0.1, ("return 33.30", "return 33.19", "return 29.64")),
)


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps = 18_000_000 if is_full_size else 5_000
    published_values = ("return 8.14", "return 0.20", "return -0.07")
    experiments = novelty_pursuit_config.make_mario_config(bonus_weight=1.0).make_experiments(
        "outrider/Mario1-3-v0", steps, published_values
    )
    for level, bonus_weight, returns in _EARLIER_LEVELS if is_full_size else ():
        level_experiments = novelty_pursuit_config.make_mario_config(bonus_weight).make_experiments(
            f"outrider/Mario{level}-v0", steps, returns
        )
        experiments += [
            replace(experiment, name=f"{experiment.name}, {level}")
            for experiment in level_experiments
        ]
    # The baselines do not observe the position. It is recorded only for the figure.
    return [
        replace(experiment, seed_count=3 if is_full_size else 1, goal_function=position)
        for experiment in experiments
    ]


CLAIM = Claim(
    method="novelty-pursuit",
    statement="On Super Mario Bros 1-3, from pixels and with reward shaping, Novelty-Pursuit gets "
    "further than the bonus baseline, and 10% further than the plain baseline.",
    metric="furthest",
    make_experiments=_make_experiments,
    check_values=lambda values: novelty_pursuit_config.outperforms_baselines(
        values, min_value=1.1 * values["plain"].mean()
    ),
    seconds=130,
    caveat="The paper ran 18M steps, so a shorter run is weak evidence about its result. "
    "Positions are in pixels. The reward and the frame size are reconstructions.",
    requires=("mario",),
    position_function=lambda observation: np.maximum(observation[GOAL_KEY], 0),
    is_y_axis_up=True,
)
