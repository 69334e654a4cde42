"""When to evaluate during training. It depends only on step counts, never on timing."""

import math
from dataclasses import replace

from outrider.evaluation.episodes import EvaluationResult
from outrider.evaluation.rollouts import EVALUATION_BATCH_SIZE
from outrider.evaluation.scorer import EvaluatorState, Scorer
from outrider.evaluation.target import Target


class EvaluationSchedule:
    """Spaces evaluations by their cost, and more closely as the policy approaches the target."""

    def __init__(self, target: Target, state: EvaluatorState, scorer: Scorer) -> None:
        self._target, self._state, self._scorer = target, state, scorer
        self.training_result: EvaluationResult | None = None

    @property
    def max_training_progress(self) -> float:
        """The highest progress of training toward the target, now or at any evaluation."""
        progress = self._compute_progress(self.training_result) if self.training_result else 0.0
        return max(self._state.max_training_progress, progress)

    def observe_training(self, training_result: EvaluationResult | None) -> None:
        """Record the summary of the latest training episodes, or None if there are none."""
        self.training_result, state = training_result, self._state
        if training_result:
            state.min_mean_return = min(state.min_mean_return, training_result.mean_return)

    def is_due(self, training_steps: int) -> bool:
        """Return whether an evaluation is due.

        Evaluation has about 1/9 of the total cost, and more as training or the last evaluation
        approaches the target. It is also due when training's progress has doubled, and, once
        progress exceeds 0.2, when `training_steps` has doubled.
        """
        state, result = self._state, self.training_result
        if result is None:
            return False
        # Exploration noise can keep training's return far below the greedy policy's.
        mean_return = max(result.mean_return, state.last_mean_return)
        progress = self._compute_progress(replace(result, mean_return=mean_return))
        validation_steps = min(
            EVALUATION_BATCH_SIZE * result.mean_length,
            self._scorer.get_validation_steps(training_steps),
            self._scorer.get_step_budget(training_steps),
        )
        cost_steps = max(validation_steps, state.last_evaluation_cost / 2)
        interval_steps = max(
            (8 - 7 * progress**2) * max(cost_steps, training_steps / 50),
            # This interval balances the cost of evaluating against that of stopping late.
            math.sqrt(cost_steps * training_steps),
        )
        elapsed_steps = training_steps - state.last_evaluation_step
        has_progress_doubled = self._compute_progress(result) > 2 * state.max_training_progress
        return (
            elapsed_steps >= interval_steps
            or (has_progress_doubled and elapsed_steps >= 2 * cost_steps)
            or (
                progress > 0.2 and training_steps >= 2 * max(state.last_evaluation_step, cost_steps)
            )
        )

    def record_evaluation(
        self, training_steps: int, evaluation: EvaluationResult | None, cost_steps: int
    ) -> None:
        state = self._state
        state.max_training_progress = self.max_training_progress
        state.last_evaluation_step, state.last_evaluation_cost = training_steps, cost_steps
        if evaluation:
            state.last_mean_return = evaluation.mean_return

    def _compute_progress(self, result: EvaluationResult) -> float:
        return self._target.compute_progress(result, self._state.min_mean_return)
