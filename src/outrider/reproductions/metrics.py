"""The metrics of claims, and their learning curves."""

import dataclasses
from typing import Any

import numpy as np

from outrider.core.deadline import DeadlineExceeded, get_deadline
from outrider.core.types import Metrics, StepResult
from outrider.evaluation.evaluator import Evaluator
from outrider.evaluation.policy import EvaluationPolicy
from outrider.evaluation.target import Target
from outrider.reproductions.claim import Claim, ExperimentConfig, ExperimentResult
from outrider.runner.context import RunContext


class MetricRecorder:
    """Records the learning curve and the visit counts of one seed."""

    def __init__(self, claim: Claim, experiment: ExperimentConfig, context: RunContext) -> None:
        self._claim, seed = claim, context.config.seed
        self._evaluator = Evaluator[EvaluationPolicy](
            context.backend, Target(None, None), seed, context.state.evaluator
        )
        self._visits = np.zeros((0, 0), np.int64)
        self._goal_counts = np.zeros(2)  # goals reached, and goal attempts
        self._metric_state: dict[str, np.ndarray] = {}
        self._custom_metric = 0.0
        self.result = ExperimentResult(experiment.name, seed)

    def add_rollout(self, step_result: StepResult, metrics: Metrics) -> None:
        self._goal_counts += metrics.get("arrivals", 0), metrics.get("trips", 0)
        if self._claim.metric_function:
            self._custom_metric = self._claim.metric_function(self._metric_state, step_result)
        if self._claim.position_function:
            positions = self._claim.position_function(step_result.observation)
            cells = positions.reshape(-1, 2).astype(int)
            if (paddings := (cells.max(0) + 1 - self._visits.shape).clip(0)).any():
                self._visits = np.pad(self._visits, [(0, padding) for padding in paddings])
            np.add.at(self._visits, tuple(cells.T), 1)

    def record_point(self, step_count: int, policy: EvaluationPolicy, is_final: bool) -> None:
        match self._claim.metric:
            case _ if self._claim.metric_function:
                value = self._custom_metric
            case "entropy":
                value = compute_entropy(self._visits)
            case "furthest":
                value = len(self._visits) - 1
            case "arrivals":
                value = self._goal_counts[0] / max(self._goal_counts[1], 1)
                self._goal_counts = np.zeros(2)
            case metric:
                if is_final:
                    evaluation = self._evaluator.select_final_policy(policy).evaluation
                else:
                    validation = self._evaluator.scorer.run_validation(policy, 0)
                    if validation is None:
                        raise DeadlineExceeded
                    evaluation = validation[1]
                get_deadline().check()  # a signal may have truncated the evaluation
                value = evaluation.success_rate if metric == "success" else evaluation.mean_return
                if metric == "area" and (curve := self.result.curve):
                    value = curve[-1] + (value - curve[-1]) / (len(curve) + 1)
        self.result.steps.append(step_count)
        self.result.curve.append(float(value))

    def get_result(self) -> ExperimentResult:
        return dataclasses.replace(self.result, visits=self._visits.tolist())

    def get_state(self) -> dict[str, Any]:
        metric_state = {
            name: (array.tolist(), array.dtype.name) for name, array in self._metric_state.items()
        }
        result = dataclasses.asdict(self.get_result())
        return {
            "result": result,
            "goal_counts": self._goal_counts.tolist(),
            "metric_state": metric_state,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.result = ExperimentResult(**state["result"])
        self._goal_counts = np.array(state["goal_counts"])
        if self.result.visits:
            self._visits = np.array(self.result.visits, np.int64)
        self._metric_state = {
            name: np.array(*values_and_dtype)
            for name, values_and_dtype in state["metric_state"].items()
        }

    def close(self) -> None:
        self._evaluator.close()


def compute_entropy(visits: np.ndarray) -> float:
    """Return the entropy, in nats, of the distribution given by the counts in `visits`."""
    probabilities = visits[visits > 0] / visits.sum()
    return float(-(probabilities * np.log(probabilities)).sum())


def update_running_mean(metric_state: dict[str, np.ndarray], values: np.ndarray) -> float:
    """Add `values` to the sum and count in `metric_state`, and return the mean so far."""
    sums = metric_state.get("sums", 0) + np.array([values.sum(dtype=float), values.size])
    metric_state["sums"] = sums
    return float(sums[0] / sums[1])
