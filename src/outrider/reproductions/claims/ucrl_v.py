"""Variance-aware confidence bounds reduce regret (Tossou et al., 2019)."""

import numpy as np

from outrider.core.types import StepResult
from outrider.reproductions.claim import Claim, ExperimentConfig, has_lowest_mean
from outrider.reproductions.metrics import update_running_mean
from outrider.tasks.river_swim import OPTIMAL_AVERAGE_REWARD

_METHODS = {"UCRL-V": "ucrl-v", "UCRL2": "ucrl2", "PSRL": "psrl"}


def _update_regret(metric_state: dict[str, np.ndarray], step_result: StepResult) -> float:
    mean_regret = update_running_mean(metric_state, OPTIMAL_AVERAGE_REWARD - step_result.reward)
    _, step_count = metric_state["sums"]
    return float(mean_regret * step_count)


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps, seed_count = (1_000_000, 20) if is_full_size else (200_000, 5)
    return [
        ExperimentConfig(
            name,
            "outrider/RiverSwim-v0",
            method,
            steps,
            seed_count=seed_count,
            settings={"discount": 1.0, "num_envs": 1, "rollout_size": 200},
            env_kwargs={"max_episode_steps": 1_000_000},
            should_train_separately=True,
        )
        for name, method in _METHODS.items()
    ]


CLAIM = Claim(
    method="ucrl-v",
    statement="On RiverSwim without resets, UCRL-V has lower regret than UCRL2.",
    metric="regret",
    make_experiments=_make_experiments,
    check_values=lambda values: has_lowest_mean(values, "UCRL-V", "UCRL2"),
    seconds=30,
    caveat="The bounds are reimplemented from memory of the papers, and replanning happens only "
    "at the end of a 200-step rollout. PSRL is shown for reference and does not affect the "
    "result.",
    metric_function=_update_regret,
    is_lower_better=True,
)
