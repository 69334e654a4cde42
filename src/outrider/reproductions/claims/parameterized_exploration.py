"""A tuned exploration schedule outperforms a fixed level (Clifton et al., 2019)."""

import numpy as np

from outrider.bandits import Bandit, Normal, ParameterizedExploration
from outrider.reproductions.claim import Claim, ExperimentConfig, map_over_seeds

_ARM_MEANS = np.array([0.3, 0.6])
# Name: selection rule, fixed exploration level (None if tuned), and the regret by noise level in an
# early draft of the paper.
_METHODS = {
    "tuned epsilon": ("epsilon", None, {1.0: "2.35", 0.1: "0.09"}),
    "epsilon 0.05": ("epsilon", 0.05, {1.0: "4.51", 0.1: "0.40"}),
    "epsilon 0.1": ("epsilon", 0.1, {1.0: "5.13", 0.1: "0.74"}),
    "tuned Thompson": ("thompson", None, {1.0: "5.17", 0.1: "0.08"}),
    "Thompson": ("thompson", 1.0, {1.0: "5.20", 0.1: "0.27"}),
    "tuned UCB": ("ucb", None, {}),
    "UCB": ("ucb", 1.645, {}),  # 95% confidence
}
_BASELINES = {"tuned epsilon": ("epsilon 0.05", "epsilon 0.1"), "tuned Thompson": ("Thompson",)}


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    rule, level, noise_std = experiment.settings.values()
    model, rng, horizon = Normal(2), np.random.default_rng([seed, 2]), experiment.steps + 2
    if level is None:
        bandit: Bandit = ParameterizedExploration(model, horizon, rule, seed=seed)
    else:
        bandit = Bandit(model, rule, level, seed=seed)
    chosen_arms = []
    for reward_noise in rng.normal(0, noise_std, horizon):
        chosen_arms.append(bandit.choose())
        bandit.observe(chosen_arms[-1], _ARM_MEANS[chosen_arms[-1]] + reward_noise)
    return list(enumerate(np.cumsum(_ARM_MEANS.max() - _ARM_MEANS[chosen_arms[2:]]), 1))


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return [
        ExperimentConfig(
            f"{series}, noise {noise_std}",
            "",
            map_over_seeds(_run_seed),
            50,
            published_values.get(noise_std, ""),
            seed_count=384 if is_full_size else 96,
            settings={"rule": rule, "level": level, "noise": noise_std},
            series=series,
            panel=f"noise {noise_std}",
        )
        for noise_std in (0.1, 1.0)
        for series, (rule, level, published_values) in _METHODS.items()
    ]


CLAIM = Claim(
    method="parameterized-exploration",
    statement="On 2 arms with noise 0.1, tuned epsilon-greedy and tuned Thompson sampling have "
    "lower regret than their fixed-level versions.",
    metric="regret",
    make_experiments=_make_experiments,
    check_values=lambda values: all(
        values[f"{tuned_name}, noise 0.1"].mean() < values[f"{fixed_name}, noise 0.1"].mean()
        for tuned_name, baselines in _BASELINES.items()
        for fixed_name in baselines
    ),
    seconds=70,
    caveat="Schedules are sampled at random, and the prior is ours. The first pull of each arm is "
    "not counted. The published values are from an early draft.",
    x_label="pulls",
    is_lower_better=True,
)
