"""The aggregates of Agarwal et al. (2021), with intervals that are valid for few seeds.

A percentile bootstrap of 5 runs has far less than its nominal coverage, and has zero width if the
runs agree. These intervals use the Dirichlet weights of a Bayesian bootstrap with one extra
pseudo-run, which has the worst score for the lower bound and the best score for the upper bound.
For scores in {0, 1}, this gives the Clopper-Pearson interval of the mean.

Environments have equal weight and are resampled independently. The pseudo-run's concentration
scales with `1 / sqrt(environment count)`, as the standard error does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_DRAW_COUNT = 4000
_TAIL_PROBABILITY = 0.025


class IntervalEstimate(NamedTuple):
    """A point estimate `value` and its 95% interval from `low` to `high`."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{:.3g} ({:.3g} to {:.3g})".format(*self).replace("e+0", "e")


def estimate_interquartile_mean(
    scores: Sequence[np.ndarray], worst: float, best: float, draw_count: int = _DRAW_COUNT
) -> IntervalEstimate:
    """Return the mean of the n pooled scores without the n // 4 lowest and the n // 4 highest.

    `scores` has one array [runs] per environment. `worst` and `best` are the pseudo-run's scores.
    """
    sorted_scores = np.sort(pooled := np.concatenate(scores))
    trim_count = len(pooled) // 4
    value = sorted_scores[trim_count : len(pooled) - trim_count].mean()
    rng = np.random.default_rng(0)
    weights = [
        _sample_weights(len(runs), len(scores) ** -0.5, draw_count, rng) / len(scores)
        for runs in scores
    ]
    run_weights = np.hstack([env_weights[:, :-1] for env_weights in weights])
    pseudo_run_weight = sum(env_weights[:, -1] for env_weights in weights)
    all_weights = np.column_stack([run_weights, pseudo_run_weight])
    low, high = (
        _compute_weighted_iqm(np.append(pooled, extreme), all_weights) for extreme in (worst, best)
    )
    return _make_interval(value, low, high)


def estimate_improvement_probability(
    scores: Sequence[np.ndarray], baseline: Sequence[np.ndarray], draw_count: int = _DRAW_COUNT
) -> IntervalEstimate:
    """Return P(score > baseline) + 0.5 * P(score == baseline), averaged over environments.

    `scores` and `baseline` each have one array [runs] per environment.
    """
    rng, values, low_samples, high_samples = np.random.default_rng(0), [], [], []
    for method_scores, baseline_scores in zip(scores, baseline, strict=True):
        wins = (1 + np.sign(method_scores[:, None] - baseline_scores)) / 2
        pseudo_run_concentration = 0.5 * len(scores) ** -0.5
        method_weights, baseline_weights = (
            _sample_weights(len(runs), pseudo_run_concentration, draw_count, rng)[:, :-1]
            for runs in (method_scores, baseline_scores)
        )
        values.append(wins.mean())
        low_samples.append(((method_weights @ wins) * baseline_weights).sum(1))
        high_samples.append(1 - ((method_weights @ (1 - wins)) * baseline_weights).sum(1))
    return _make_interval(np.mean(values), np.mean(low_samples, 0), np.mean(high_samples, 0))


def compute_censored_median(costs: np.ndarray, solved: np.ndarray) -> tuple[float, bool]:
    """Return the median of `costs` [runs], and whether it is only a lower bound.

    The cost of a run that is not `solved` is right-censored: its true cost to solve is higher.
    """
    bound = float(np.median(costs))
    return bound, bool(np.median(np.where(solved, costs, np.inf)) > bound)


def _sample_weights(
    run_count: int, pseudo_run_concentration: float, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return Dirichlet weights [draw_count, run_count + 1]. The last column is the pseudo-run's."""
    return rng.dirichlet(np.append(np.ones(run_count), pseudo_run_concentration), draw_count)


def _compute_weighted_iqm(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(values)
    edges = weights[:, order].cumsum(1).clip(0.25, 0.75)
    return np.asarray(2 * np.diff(edges, prepend=0.25) @ values[order])


def _make_interval(
    value: float, low_samples: np.ndarray, high_samples: np.ndarray
) -> IntervalEstimate:
    low = np.quantile(low_samples, _TAIL_PROBABILITY)
    high = np.quantile(high_samples, 1 - _TAIL_PROBABILITY)
    estimates = value, min(low, value), max(high, value)
    # Round, because the weights sum to 1 only up to floating-point error. `+ 0` maps -0.0 to 0.0.
    return IntervalEstimate(*(round(float(estimate), 12) + 0 for estimate in estimates))
