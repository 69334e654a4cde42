"""Outrider's defaults in the mazes, with half the steps of Li and Chen, 2020, figure 4."""

from outrider.reproductions.claim import Claim, ExperimentConfig

_TASKS = {"Empty Room": ("EmptyRoom", 0.80, 77_000), "Four Rooms": ("FourRooms", 0.82, 500_000)}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return [
        ExperimentConfig(
            name,
            f"outrider/{task}-v0",
            "novelty-pursuit",
            steps // 2,
            f"{target_return:.2f} at {steps:,}",
            target_return=target_return,
        )
        for name, (task, target_return, steps) in _TASKS.items()
    ]


CLAIM = Claim(
    method="novelty-pursuit",
    statement="With its defaults, novelty-pursuit reaches the paper's returns in the mazes within "
    "half of the paper's steps, on every seed.",
    metric="return",
    make_experiments=_make_experiments,
    check_values=lambda values: all(values[name].min() >= task[1] for name, task in _TASKS.items()),
    seconds=60,
    caveat="Each run stops at the paper's return. The steps of both policies are counted.",
)
