"""Exploration strategies for one learner on 4 diagnostic tasks (Yasui et al., 2019)."""

from outrider.reproductions.claim import Claim, ExperimentConfig

_TASKS = ("Antishaping", "VarianceWorld", "ContinuousRiverSwim", "Hypercube")
_METHODS = {
    "epsilon-greedy": "dqn",
    "Boltzmann": "dqn+boltzmann",
    "NoisyNets": "noisy",
    "bootstrapping": "bootstrapped-dqn",
    "count bonus": "dqn+counts",
    "optimism": "opiq",
}
# Shared by all experiments.
_SETTINGS = {"width": 64, "window": 1, "discount": 0.99, "num_envs": 8, "rollout_size": 32}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return [
        ExperimentConfig(
            f"{series}, {task}",
            f"outrider/{task}-v0",
            method,
            100_000 if is_full_size else 30_000,
            seed_count=10 if is_full_size else 4,
            settings=_SETTINGS,
            series=series,
            panel=task,
        )
        for task in _TASKS
        for series, method in _METHODS.items()
    ]


CLAIM = Claim(
    method="value-exploration",
    statement="Optimism outperforms epsilon-greedy on ContinuousRiverSwim, where the dynamics "
    "oppose exploration, but not in the large state space of Hypercube.",
    metric="area",
    make_experiments=_make_experiments,
    check_values=lambda values: (
        values["optimism, ContinuousRiverSwim"].mean()
        > values["epsilon-greedy, ContinuousRiverSwim"].mean()
        and values["optimism, Hypercube"].mean() <= values["epsilon-greedy, Hypercube"].mean()
    ),
    seconds=120,
    caveat="A small network replaces the paper's tile coding, and OPIQ replaces its optimistic "
    "initialization. No method is tuned.",
)
