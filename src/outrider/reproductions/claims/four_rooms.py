"""Novelty-Pursuit in the Four Rooms (Li and Chen, 2020, figure 4)."""

from outrider.reproductions import novelty_pursuit_config
from outrider.reproductions.claim import Claim, ExperimentConfig


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    published_values = ("about 0.82", "about 0.1", "about -0.95")
    return novelty_pursuit_config.make_maze_config(500_000).make_experiments(
        "outrider/FourRooms-v0", 500_000 if is_full_size else 200_000, published_values
    )


CLAIM = Claim(
    method="novelty-pursuit",
    statement="In the Four Rooms, with the paper's ACER, Novelty-Pursuit's deployment policy has "
    "a higher return than the bonus and plain baselines, and at least 0.77.",
    metric="return",
    make_experiments=_make_experiments,
    check_values=lambda values: novelty_pursuit_config.outperforms_baselines(
        values, min_value=0.77
    ),
    seconds=200,
    caveat="The maze is reimplemented from the paper's description, with 4-directional moves. The "
    "published values are for 500k steps.",
    position_function=novelty_pursuit_config.get_room_position,
)
