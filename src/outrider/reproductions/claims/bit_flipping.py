"""HER on bit flipping (Andrychowicz et al., 2017, figure 1)."""

from outrider.reproductions.claim import Claim, ExperimentConfig


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    env, steps = "outrider/BitFlipping-v0", 1_000_000 if is_full_size else 100_000
    return [
        ExperimentConfig("DQN with HER", env, "dqn+her", steps),
        ExperimentConfig("DQN", env, "dqn", steps),
    ]


CLAIM = Claim(
    method="her",
    statement="DQN matches 40 bits in at least 90% of episodes with HER, and in under 10% without "
    "it.",
    metric="success",
    make_experiments=_make_experiments,
    check_values=lambda values: values["DQN with HER"].mean() >= 0.9 and values["DQN"].mean() < 0.1,
    seconds=60,
    caveat="Both networks also receive the difference between the goal and the current bits.",
)
