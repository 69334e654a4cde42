"""Novelty-Pursuit in the Empty Room (Li and Chen, 2020, figure 4)."""

from outrider.reproductions import novelty_pursuit_config
from outrider.reproductions.claim import Claim, ExperimentConfig

PUBLISHED_VALUES = ("about 0.80", "about 0.73", "about -0.6")


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return novelty_pursuit_config.make_maze_config(200_000).make_experiments(
        "outrider/EmptyRoom-v0", 200_000, PUBLISHED_VALUES
    )


CLAIM = Claim(
    method="novelty-pursuit",
    statement="In the Empty Room, with the paper's ACER, Novelty-Pursuit's deployment policy has "
    "a higher return than the bonus and plain baselines, and at least 0.75.",
    metric="return",
    make_experiments=_make_experiments,
    check_values=lambda values: novelty_pursuit_config.outperforms_baselines(
        values, min_value=0.75
    ),
    seconds=200,
    caveat="The maze is reimplemented from the paper's description, with 4-directional moves.",
    position_function=novelty_pursuit_config.get_room_position,
)
