"""The `empty-room` experiments with a lower entropy weight, which explains their shortfall."""

from dataclasses import replace

from outrider.reproductions import novelty_pursuit_config
from outrider.reproductions.claim import ExperimentConfig
from outrider.reproductions.claims import empty_room


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    config = novelty_pursuit_config.make_maze_config(200_000, entropy_weight=0.001)
    return config.make_experiments("outrider/EmptyRoom-v0", 200_000, empty_room.PUBLISHED_VALUES)


CLAIM = replace(
    empty_room.CLAIM,
    statement="In the Empty Room, with the paper's ACER at an entropy weight of 0.001 instead of "
    "0.1, Novelty-Pursuit's deployment policy reaches the paper's return of 0.80.",
    make_experiments=_make_experiments,
    check_values=lambda values: bool(values["Novelty-Pursuit"].mean() >= 0.8),
    seconds=130,
    caveat="This claim does not test an advantage over the baselines, which are shown with the "
    "same entropy weight.",
)
