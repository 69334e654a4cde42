"""Contextual-Gap exploration minimizes simple regret (Deshmukh et al., 2019)."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from outrider.bandits import ContextualGap, KernelBandit
from outrider.reproductions.claim import Claim, ExperimentConfig, has_lowest_mean, map_over_seeds

_FREQUENCIES = np.arange(1, 21)
_RULES: dict[str, dict[str, Any]] = {
    "uniform": {"rule": "epsilon", "level": 1.0},
    "epsilon-greedy": {"rule": "epsilon", "level": 0.1},
    "Kernel-UCB": {"rule": "ucb", "level": 1.0},
    "Kernel-UCB, recommending by the mean": {"rule": "ucb", "level": 1.0},
    "kernel Thompson": {"rule": "thompson", "level": 1.0},
}


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    rng, name, curve = np.random.default_rng([seed, 1]), experiment.name.partition(" with")[0], []
    bandit_class = KernelBandit if name in _RULES else ContextualGap
    bandit = bandit_class(
        len(_FREQUENCIES), **_RULES.get(name, {}), **experiment.settings, seed=seed
    )
    recommend = bandit.choose if name == "Kernel-UCB" else bandit.recommend
    test_contexts = np.linspace(0, 2 * np.pi, 400)
    for step, context in enumerate(rng.uniform(0, 2 * np.pi, experiment.steps), 1):
        chosen_arm = bandit.choose(context)
        bandit.observe(chosen_arm, np.sin(_FREQUENCIES[chosen_arm] * context), context)
        if step in (experiment.steps // 2, experiment.steps):
            rewards = np.sin(_FREQUENCIES[[*map(recommend, test_contexts)]] * test_contexts)
            best_rewards = np.sin(np.outer(test_contexts, _FREQUENCIES)).max(1)
            curve.append((step, np.mean(best_rewards - rewards)))
    return curve


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    experiments = []
    for name in ("Contextual-Gap", *_RULES):
        experiment = ExperimentConfig(
            name,
            "",
            map_over_seeds(_run_seed),
            2000 if is_full_size else 1000,
            seed_count=20 if is_full_size else 8,
        )
        trials = tuple(
            dataclasses.replace(
                experiment,
                name=f"{name} with lengthscale {lengthscale} and ridge {ridge}",
                seed_count=5 if is_full_size else 2,
                settings={"lengthscale": lengthscale, "ridge": ridge},
            )
            for lengthscale, ridge in itertools.product((0.05, 0.1, 0.2), (0.001, 0.1))
        )
        experiments.append(dataclasses.replace(experiment, tuning_trials=trials))
    return experiments


CLAIM = Claim(
    method="contextual-gap",
    statement="After exploring 20 arms with reward sin(a x), Contextual-Gap has lower simple "
    "regret than 5 other exploration rules.",
    metric="simple regret",
    make_experiments=_make_experiments,
    check_values=lambda values: has_lowest_mean(values, "Contextual-Gap"),
    seconds=30,
    caveat="Each method uses the best of 6 kernels, selected on separate seeds.",
    x_label="pulls",
    is_lower_better=True,
)
