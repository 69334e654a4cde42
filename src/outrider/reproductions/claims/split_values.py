"""Separate value networks are robust to a large bonus weight (Agent57, Badia et al., 2020)."""

from outrider.reproductions.claim import Claim, ExperimentConfig

_BONUS_WEIGHTS = {"small": 0.3, "large": 30.0}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return [
        ExperimentConfig(
            f"{networks}, {size} bonus",
            "outrider/RandomCoin-v0",
            "ngu",
            2_000_000 if is_full_size else 200_000,
            seed_count=3,
            settings={"use_split_networks": use_split_networks, "weight": weight, "waves": False},
        )
        for networks, use_split_networks in (("two networks", True), ("one network", False))
        for size, weight in _BONUS_WEIGHTS.items()
    ]


CLAIM = Claim(
    method="agent57",
    statement="With separate networks for the task and the bonus, the exploitation policy "
    "collects the coin in at least 80% of episodes when the bonus is large. With one shared "
    "network, its success rate is at least 20 percentage points lower.",
    metric="success",
    make_experiments=_make_experiments,
    check_values=lambda values: bool(
        values["two networks, large bonus"].mean()
        >= max(0.8, values["one network, large bonus"].mean() + 0.2)
    ),
    seconds=140,
    caveat="The room is reimplemented from notes on the paper, and observed as coordinates. No "
    "experiment uses the bandit meta-controller.",
)
