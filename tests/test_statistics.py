"""Comparison statistics: known values, and the simulated coverage of the intervals."""

import csv
import io

import numpy as np
import pytest
from scipy import stats

from outrider.comparison.results import Comparison, RunRecord
from outrider.comparison.statistics import (
    compute_censored_median,
    estimate_improvement_probability,
    estimate_interquartile_mean,
)

DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "bernoulli": lambda rng, size: (rng.random(size) < 0.7) * 1.0,
    "bimodal": lambda rng, size: (rng.random(size) < 0.4) + rng.normal(0, 0.05, size),
}


def test_interquartile_mean_trims_lowest_and_highest_quarter():
    assert (
        estimate_interquartile_mean([np.array([100, 1, 2, 3, 4, 5, 0, -50])], -50, 100).value == 2.5
    )
    assert estimate_interquartile_mean([np.array([0, 1, 2]), np.array([6, 90])], 0, 90).value == 3


def test_improvement_probability_halves_ties_and_weights_environments_equally():
    scores, baseline_scores = np.array([1, 2, 3]), np.array([2, 0])
    assert estimate_improvement_probability([scores], [baseline_scores]).value == pytest.approx(
        4.5 / 6
    )
    two_env_estimate = estimate_improvement_probability(
        [scores, np.array([0])], [baseline_scores, np.array([1])]
    )
    assert two_env_estimate.value == pytest.approx(4.5 / 12)


def test_identical_scores_give_nonzero_interval_width():
    """The pseudo-run's weight is Beta(1, 5), and only its excess over 0.25 affects the IQM."""
    low = 1 - 2 * (1 - 0.025 ** (1 / 5) - 0.25)
    assert estimate_interquartile_mean([np.ones(5)], 0, 1) == pytest.approx((1, low, 1), abs=0.05)


@pytest.mark.parametrize(
    ("solved", "expected"),
    [([1, 1, 1], (20, False)), ([1, 1, 0], (20, False)), ([1, 0, 0], (20, True))],
)
def test_censored_median_is_lower_bound_if_most_runs_are_unsolved(solved, expected):
    assert compute_censored_median(np.array([10, 20, 60]), np.array(solved, bool)) == expected


@pytest.mark.parametrize(("env_count", "seed_count"), [(1, 5), (1, 20), (4, 5)])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_intervals_have_95_percent_coverage(distribution, env_count, seed_count):
    rng, sample_scores, trial_count = np.random.default_rng(0), DISTRIBUTIONS[distribution], 300
    population, baseline_population = sample_scores(rng, 200_000), sample_scores(rng, 200_000)
    true_iqm = stats.trim_mean(population, 0.25)
    true_probability = np.mean((1 + np.sign(population - (baseline_population - 0.5))) / 2)
    coverage_counts = np.zeros(2)
    for _ in range(trial_count):
        scores = sample_scores(rng, (env_count, seed_count))
        baseline_scores = sample_scores(rng, (env_count, seed_count)) - 0.5
        score_range = (
            min(scores.min(), baseline_scores.min()),
            max(scores.max(), baseline_scores.max()),
        )
        estimates = (
            estimate_interquartile_mean(scores, *score_range, 400),
            estimate_improvement_probability(scores, baseline_scores, 400),
        )
        coverage_counts += [
            estimate.low <= true_value <= estimate.high
            for estimate, true_value in zip(estimates, (true_iqm, true_probability), strict=True)
        ]
    # The docs quote these; see them with pytest -s.
    print(distribution, env_count, seed_count, coverage_counts / trial_count)
    assert coverage_counts.min() >= stats.binom.ppf(0.01, trial_count, 0.95)


def make_run_record(method, seed, mean_return=None, seconds=None, error="", env="=1+1"):
    solved = None if error else mean_return >= 1
    steps = seconds and 100 * seconds
    return RunRecord(env, method, "ppo", seed, "", error, solved, mean_return, None, steps, seconds)


def test_summary_penalizes_unsolved_and_failed_runs():
    runs = [make_run_record("ppo", seed, 0.0, 60) for seed in range(3)]
    runs += [
        make_run_record("new", 0, 1.0, 10),
        make_run_record("new", 1, 2.0, 30),
        make_run_record("new", 2, error="Boom"),
    ]
    baseline, new = (comparison := Comparison(runs, None)).rows
    assert (baseline.solved, baseline.median_seconds, baseline.seconds_is_bound) == (0, 60, True)
    assert (new.solved, new.failed, new.median_seconds, new.seconds_is_bound) == (2, 1, 30, False)
    assert (new.iqm.value, new.improvement.value) == pytest.approx((1, 7.5 / 9))
    assert "> 60.0" in str(comparison)
    assert "seed 2: Boom" in str(comparison)


def test_names_are_escaped_in_csv_and_html():
    comparison = Comparison(
        [make_run_record("ppo", 0, -1.0, 5), make_run_record("<b>, x", 0, 1.0, 5)], None
    )
    rows = list(csv.DictReader(io.StringIO(comparison.to_csv()["runs.csv"])))
    assert [(row["env"], row["method"], row["mean_return"]) for row in rows] == [
        ("'=1+1", "ppo", "-1.0"),
        ("'=1+1", "<b>, x", "1.0"),
    ]
    assert "&lt;b&gt;, x" in comparison._repr_html_()
