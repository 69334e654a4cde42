"""Related tasks can be learned with few feature reads (Balcan et al., 2017)."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from outrider.reproductions.claim import Claim, ExperimentConfig, map_over_seeds
from outrider.transfer import CostlyFeatures

_FEATURE_COUNT, _EXAMPLE_COUNT, _METAFEATURE_COUNT = 100, 2000, 4
_FAMILIES = ("monomials", "polynomials", "trees")
_SERIES = ("lifelong", "each task alone", "lifelong, on unrelated tasks")


def _generate_targets(
    family: str, is_related: bool, rng: np.random.Generator
) -> Iterator[Callable[..., Any]]:
    """Yield target functions, each composed of 2 of the 4 metafeatures.

    A metafeature has 3 features, of which a polynomial uses 2. Unless `is_related`, each target has
    its own random metafeatures.
    """
    metafeatures = rng.permutation(_FEATURE_COUNT)[: 3 * _METAFEATURE_COUNT].reshape(-1, 3)
    while True:
        if not is_related:
            metafeatures = rng.permutation(_FEATURE_COUNT)[:6].reshape(2, 3)
        first, second = rng.permutation(metafeatures)[:2]
        if family == "monomials":
            yield lambda x, a=first, b=second: x[:, a].prod(-1) * x[:, b].prod(-1)
        elif family == "polynomials":
            yield (
                lambda x, a=first[:2], b=second[:2]: (
                    x[:, a].prod(-1) * (2 + x[:, b[0]]) - x[:, b].prod(-1)
                )
            )
        else:  # the second metafeature's tests are below one leaf of the first's
            yield lambda x, a=first, b=second: np.select(
                [x[:, j] > 0 for j in (*a, *b)], [*a, *b], -1
            )


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    """Return the fraction of feature values read after each task.

    A task with test accuracy below 0.99 is also charged for reading all of its training values.
    """
    rng, family, read_count, curve = np.random.default_rng(seed), experiment.panel, 0, []
    targets, learner = _generate_targets(family, "unrelated" not in experiment.series, rng), None
    shape = 2 * _EXAMPLE_COUNT, _FEATURE_COUNT
    for task_count in range(1, experiment.steps + 1):
        inputs = (
            1.0 * rng.integers(2, size=shape) if family == "trees" else rng.uniform(1, 2, shape)
        )
        if learner is None or experiment.series == "each task alone":
            learner = CostlyFeatures(_FEATURE_COUNT, family)  # type: ignore[arg-type]
        (train_inputs, test_inputs), target = np.split(inputs, 2), next(targets)
        fit_result = learner.learn(
            lambda rows, j, x=train_inputs: x[rows, j],  # type: ignore[misc]
            target(train_inputs),
        )
        predictions = fit_result.predict(
            lambda rows, j, x=test_inputs: x[rows, j],  # type: ignore[misc]
            len(test_inputs),
        )
        is_inaccurate = np.isclose(predictions, target(test_inputs)).mean() < 0.99
        read_count += fit_result.reads + train_inputs.size * is_inaccurate
        curve.append((task_count, read_count / (task_count * train_inputs.size)))
    return curve


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    task_count, seed_count = (100, 10) if is_full_size else (50, 3)
    return [
        ExperimentConfig(
            f"{series}, {family}",
            "",
            map_over_seeds(_run_seed),
            task_count,
            seed_count=seed_count,
            series=series,
            panel=family,
        )
        for family in _FAMILIES
        for series in _SERIES
    ]


CLAIM = Claim(
    method="costly-features",
    statement="In each family, tasks composed of the same 4 metafeatures are learned correctly "
    "with under 25% of the feature reads that learning each task separately needs.",
    metric="fraction of feature values read",
    make_experiments=_make_experiments,
    check_values=lambda values: all(
        4 * values[f"lifelong, {family}"].mean() < values[f"each task alone, {family}"].mean()
        for family in _FAMILIES
    ),
    seconds=20,
    caveat="The paper is theoretical, so the tasks and the polynomial learner are ours.",
    x_label="tasks",
    is_lower_better=True,
)
