"""Scheduled intrinsic drive with successor feature control (Zhang et al., 2019)."""

from outrider.reproductions.claim import Claim, ExperimentConfig, has_highest_mean

_METHODS = {"SID with SFC": "sid", "SFC added to the reward": "dqn+sfc", "epsilon-greedy": "dqn"}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps, seed_count = (500_000, 10) if is_full_size else (150_000, 5)
    return [
        ExperimentConfig(name, "outrider/OpenRooms-v0", method, steps, seed_count=seed_count)
        for name, method in _METHODS.items()
    ]


CLAIM = Claim(
    method="sid",
    statement="In a four-room maze, switching between the task policy and successor feature "
    "control gives a higher return over training than adding SFC to the reward, and than "
    "epsilon-greedy.",
    metric="area",
    make_experiments=_make_experiments,
    check_values=lambda values: has_highest_mean(values, "SID with SFC"),
    seconds=60,
    caveat="The rooms replace ViZDoom. No method is tuned.",
)
