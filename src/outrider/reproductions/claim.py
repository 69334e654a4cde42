"""The definitions of a claim, its experiments and their results."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outrider.core.interfaces import Agent
from outrider.core.types import Observation, StepResult
from outrider.envs.observations import ObservationFunction

# A custom metric. It receives a dictionary of NumPy arrays that persists between calls and one
# rollout's `StepResult` [time, num_envs], and returns the metric's current value.
type MetricFunction = Callable[[dict[str, np.ndarray], StepResult], float]
# Runs an experiment without the standard training loop, and returns one result per seed.
type ExperimentFunction = Callable[[ExperimentConfig, list[int]], list[ExperimentResult]]

_METRIC_LABELS = {
    "return": "mean return",
    "area": "return, averaged over training",
    "success": "success rate",
    "steps": "steps to the target",
    "entropy": "entropy of visits (nats)",
    "arrivals": "fraction of goal attempts that succeed",
    "furthest": "furthest position",
}


@dataclass(frozen=True)
class ExperimentConfig:
    """One experimental condition of a claim.

    Attributes:
        name: Unique within the claim. Results are keyed by it.
        env: The environment id. An `ExperimentFunction` may ignore it.
        method: A method name, an agent, or a function that runs the experiment itself.
        steps: The budget of each seed.
        published_value: The paper's result, as text.
        seed_count: The number of seeds.
        settings: Overrides of the method's settings.
        env_kwargs: Arguments of the environment's constructor.
        goal_function: Maps an observation to goal coordinates.
        target_return: If set, the experiment is a `solve` call that stops at this return.
        series: The legend label. Experiments with the same `series` are drawn as one line.
        panel: The subplot of the figure, and the column of the table.
        tuning_trials: Experiments that run first. This one takes the settings of the trial with the
            best mean.
        should_train_separately: Train the seeds one at a time, as required by an agent that
            computes on the host.
    """

    name: str
    env: str
    method: str | Agent | ExperimentFunction
    steps: int
    published_value: str = ""
    seed_count: int = 5
    settings: dict[str, Any] = field(default_factory=dict)
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    goal_function: ObservationFunction | None = None
    target_return: float | None = None
    series: str = ""
    panel: str = ""
    tuning_trials: tuple[ExperimentConfig, ...] = ()
    should_train_separately: bool = False


@dataclass(frozen=True)
class Claim:
    """A published claim, with the experiments and the criterion that test it.

    Attributes:
        method: The name of the method that the claim is about.
        statement: The claim, including the criterion that `check_values` applies.
        metric: A key of `_METRIC_LABELS`, or the label of a custom metric.
        make_experiments: Returns the experiments at full size (True) or at the quick size (False).
        check_values: Returns whether the claim holds, given the final values [seed_count] of each
            experiment by name.
        seconds: The run time at the quick size, on 2 cores.
        caveat: Deviations from the paper.
        requires: The package extras that the experiments need.
        position_function: Maps observations to integer positions [..., 2] for visit maps.
        is_y_axis_up: Whether the second coordinate increases upward in the figure.
        metric_function: Computes a custom metric from the training rollouts.
        x_label: The unit of `ExperimentResult.steps`.
        is_lower_better: Whether tuning minimizes the metric.
    """

    method: str
    statement: str
    metric: str
    make_experiments: Callable[[bool], list[ExperimentConfig]]
    check_values: Callable[[dict[str, np.ndarray]], bool]
    seconds: int
    caveat: str = ""
    requires: tuple[str, ...] = ()
    position_function: Callable[[Observation], np.ndarray] | None = None
    is_y_axis_up: bool = False
    metric_function: MetricFunction | None = None
    x_label: str = "steps"
    is_lower_better: bool = False

    @property
    def metric_label(self) -> str:
        return _METRIC_LABELS.get(self.metric, self.metric)


@dataclass
class ExperimentResult:
    """The result of one experiment and seed. All fields are JSON-serializable.

    Attributes:
        arm: The name of the experiment.
        seed: The seed.
        steps: The step counts at which the metric was recorded.
        curve: The metric at each of `steps`.
        visits: Visit counts, indexed [x][y].
    """

    arm: str
    seed: int
    steps: list[int] = field(default_factory=list)
    curve: list[float] = field(default_factory=list)
    visits: list[list[int]] = field(default_factory=list)

    @property
    def final_value(self) -> float:
        return self.curve[-1]


def map_over_seeds(
    run_seed: Callable[[ExperimentConfig, int], list[tuple[int, float]]],
) -> ExperimentFunction:
    """Make an `ExperimentFunction` from `run_seed`, which returns (steps, value) points."""
    return functools.partial(_run_each_seed, run_seed)


def _run_each_seed(
    run_seed: Callable[[ExperimentConfig, int], Any], experiment: ExperimentConfig, seeds: list[int]
) -> list[ExperimentResult]:
    curves = {seed: np.array(run_seed(experiment, seed), float).T for seed in seeds}
    return [
        ExperimentResult(experiment.name, seed, steps.astype(int).tolist(), values.tolist())
        for seed, (steps, values) in curves.items()
    ]


def has_highest_mean(values: dict[str, np.ndarray], name: str, *baselines: str) -> bool:
    """Return whether `name` has a higher mean than each of `baselines` (default: all others)."""
    other_names = baselines or values.keys() - {name}
    return all(values[name].mean() > values[other_name].mean() for other_name in other_names)


def has_lowest_mean(values: dict[str, np.ndarray], name: str, *baselines: str) -> bool:
    return has_highest_mean(
        {key: -seed_values for key, seed_values in values.items()}, name, *baselines
    )


def compute_confidence_half_width(values: np.ndarray) -> float:
    """Return the half-width of the 95% Student's t interval of the mean, or NaN for one value."""
    from scipy import stats

    if len(values) < 2:
        return float("nan")
    return float(stats.sem(values) * stats.t.ppf(0.975, len(values) - 1))
