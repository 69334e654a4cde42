"""OPIQ on the randomized chain (Rashid et al., 2020)."""

from outrider.reproductions.claim import Claim, ExperimentConfig, has_highest_mean

_CHAIN_SETTINGS = {"power": 0.5, "optimism": 1.0, "target_optimism": 1.0}
_METHODS = {
    "OPIQ": ("opiq", _CHAIN_SETTINGS),
    "OPIQ, no optimism in targets": ("opiq", {**_CHAIN_SETTINGS, "target_optimism": 0.0}),
    "count rewards alone": ("opiq", {"optimism": 0.0, "target_optimism": 0.0}),
    "epsilon-greedy": ("dqn", {}),
    "tabular OPIQ": ("tabular-opiq", {}),
}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    size, steps, seed_count = (100, 100_000, 20) if is_full_size else (30, 20_000, 5)
    return [
        ExperimentConfig(
            name,
            "outrider/Chain-v0",
            method,
            steps,
            seed_count=seed_count,
            settings=settings,
            env_kwargs={"size": size},
        )
        for name, (method, settings) in _METHODS.items()
    ]


CLAIM = Claim(
    method="opiq",
    statement="On a chain with a small reward at the start, OPIQ has a higher return over "
    "training than DQN with count rewards alone or with epsilon-greedy.",
    metric="area",
    make_experiments=_make_experiments,
    check_values=lambda values: has_highest_mean(
        values, "OPIQ", "count rewards alone", "epsilon-greedy"
    ),
    seconds=60,
    caveat="The chain has 30 states at the quick size, and 100 in the paper. The optimal return "
    "is 11.",
)
