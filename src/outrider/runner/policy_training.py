"""`PolicyTraining`: the `Trainable` of `solve`, which trains, evaluates and selects a policy."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from outrider.core.deadline import DeadlineExceeded
from outrider.core.interfaces import PolicyModel
from outrider.evaluation.evaluator import Evaluator, SelectedPolicy
from outrider.evaluation.policy import EvaluationPolicy, Policy
from outrider.monitoring.metrics_logger import MetricsRecord
from outrider.runner.context import RunContext
from outrider.runner.policy_file import read_evaluated_policy, write_policy
from outrider.runner.scheduler import MethodScheduler
from outrider.runner.training_loop import Trainable
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.policy_models import describe_policy_model, read_policy_model
from outrider.storage.run_directory import RunDirectory
from outrider.training.episode_statistics import IterationResult
from outrider.training.trainer import check_divergence


class PolicyTraining(Trainable):
    checkpoint_kind = "checkpoint"

    def __init__(
        self, context: RunContext, evaluation_seconds: float, log_message: Callable[[str], None]
    ) -> None:
        config, state = context.config, context.state
        self._context, self._statistics = context, state.statistics
        self._visit_histogram = context.training.visit_histogram
        self.evaluator = Evaluator[EvaluationPolicy](
            context.backend,
            context.training.target,
            config.seed,
            state.evaluator,
            config.eval_episodes,
            evaluation_seconds,
        )
        self.scheduler = MethodScheduler(
            context.schedule, context.training, state.scheduler, state.statistics, log_message
        )
        self._evaluation_policy = EvaluationPolicy(self.scheduler.trainer.get_policy_model())
        self._last_result = IterationResult({})
        # The contents of the policy file from before a resume.
        self._saved_policy: SelectedPolicy[EvaluationPolicy] | None = None
        self._final_policy: SelectedPolicy[EvaluationPolicy] | None = None
        self._observe_training()

    @property
    def step_count(self) -> int:
        return self._statistics.step_count

    @property
    def reserved_seconds(self) -> float:
        return self.evaluator.reserved_seconds

    def get_stop_reason(self) -> str | None:
        return "target" if self.evaluator.state.is_target_confirmed else None

    def train_iteration(self) -> None:
        self._last_result = self.scheduler.train_iteration()

    def evaluate(self) -> None:
        evaluator, step_count = self.evaluator, self.step_count
        evaluator.state.update_success_rule(self._statistics.success_rule)
        self._observe_training()
        if self._last_result.should_evaluate or evaluator.should_evaluate(step_count):
            evaluator.evaluate_candidate(self._get_evaluation_policy(), step_count)

    def resume_evaluation(self) -> None:
        """Retest a policy that had met the target, or run the evaluation that was interrupted."""
        evaluator, state = self.evaluator, self.evaluator.state
        if state.is_target_confirmed:
            evaluator.retest_best_policy()
            # The saved policy is the best policy, so the new test result applies to it.
            if self._saved_policy and state.best_result:
                self._saved_policy = self._saved_policy._replace(evaluation=state.best_result)
        elif state.is_evaluation_pending:
            evaluator.evaluate_candidate(self._get_evaluation_policy(), self.step_count)

    def select_final_policy(self) -> SelectedPolicy[EvaluationPolicy]:
        self._final_policy = self.evaluator.select_final_policy(
            self._get_evaluation_policy(), self.step_count, self._saved_policy
        )
        return self._final_policy

    def add_aborted_steps(self, step_count: int) -> None:
        self._statistics.add_iteration(IterationResult({}, step_count))

    def drop_snapshots(self) -> None:
        self.scheduler.drop_snapshots()

    def get_metrics(self) -> MetricsRecord:
        statistics, best_result = self._statistics, self.evaluator.state.best_result
        recent_result = statistics.summarize_recent_episodes()
        return {
            "episodes": statistics.episode_count,
            "mean_return": recent_result and recent_result.mean_return,
            "success_rate": recent_result and recent_result.success_rate,
            "best_return": best_result and best_result.mean_return,
            "states_found": self.scheduler.count_visited_states(),
            "first_reward": statistics.first_reward_step,
            **{name: float(value) for name, value in self._last_result.metrics.items()},
        }

    def get_state(self) -> tuple[Any, dict[str, Any]]:
        latest_model, best_policy = self._get_policy_model(), self.evaluator.best_policy
        best_model = best_policy.policy_model if best_policy else latest_model
        arrays = {
            "training": self.scheduler.get_trainer_states(),
            "best_policy": best_model,
            "probe_rollout": self._context.probe_rollout,
            "visit_histogram": self._visit_histogram.state,
        }
        header = {
            "environment": dataclasses.asdict(self._context.profile),
            "run": dataclasses.asdict(self._context.state),
            "best_policy": describe_policy_model(best_model),
        }
        return arrays, header

    def load_state(self, reader: CheckpointReader, run_directory: RunDirectory | None) -> int:
        """Load the checkpoint's arrays. Return the number of episodes that had to restart."""
        replayed_steps, restarted_count = self.scheduler.load_trainer_states(
            reader.get_subtree("training"), self._context.config.restore
        )
        self._context.state.replayed_steps += replayed_steps
        self._visit_histogram.load_state(reader.get_subtree("visit_histogram"))
        user_code = self.scheduler.get_user_code()
        if self.evaluator.state.best_result:
            spec = self._evaluation_policy.policy_model.spec
            subtree, description = reader.get_subtree("best_policy"), reader.header["best_policy"]
            best_model = read_policy_model(subtree, spec, description, user_code)
            self.evaluator.best_policy = self._evaluation_policy.with_model(best_model)
        if run_directory and (saved_policy := read_evaluated_policy(run_directory, user_code)):
            policy, evaluation = saved_policy
            candidate = self._evaluation_policy.with_model(policy.policy_model)
            self._saved_policy = SelectedPolicy(candidate, policy.greedy, evaluation)
        return restarted_count

    def write_outputs(self, run_directory: RunDirectory) -> None:
        """Write the visit map, and the final policy or else the best so far."""
        run_directory.write_visit_map(self._visit_histogram.get_visit_map())
        final = self._final_policy
        if final and (final.is_valid or not self._saved_policy):
            policy = Policy(final.candidate.policy_model, final.is_greedy)
            write_policy(run_directory, policy, final.evaluation)
        elif self.evaluator.best_policy:
            self.write_best_policy(run_directory)
        elif not self._saved_policy:
            policy = Policy(self._get_policy_model(), self.evaluator.state.is_greedy)
            write_policy(run_directory, policy, None)

    def write_best_policy(self, run_directory: RunDirectory) -> None:
        """Only a clearly better policy replaces the one from before a resume."""
        best_policy, result = self.evaluator.best_policy, self.evaluator.state.best_result
        if not (best_policy and result):
            return
        saved = self._saved_policy
        if not saved or self.evaluator.target.is_clearly_better(result, saved.evaluation):
            policy = Policy(best_policy.policy_model, self.evaluator.state.is_greedy)
            write_policy(run_directory, policy, result)
            self._saved_policy = None

    def close(self) -> None:
        self.evaluator.close()
        self.scheduler.close()

    def _get_evaluation_policy(self) -> EvaluationPolicy:
        """Return the latest policy, compiled outside the evaluation time budget."""
        self._evaluation_policy = self._evaluation_policy.with_model(self._get_policy_model())
        with suppress(DeadlineExceeded):
            self._evaluation_policy.wait_until_compiled()
        return self._evaluation_policy

    def _get_policy_model(self) -> PolicyModel:
        policy_model = self.scheduler.trainer.get_policy_model()
        check_divergence((policy_model, self._last_result.metrics), self.step_count)
        return policy_model

    def _observe_training(self) -> None:
        recent_result = self._statistics.summarize_recent_episodes()
        probe_length = self._context.profile.episode_length or self._context.backend.episode_limit
        length = recent_result.mean_length if recent_result else probe_length
        self.evaluator.set_expected_episode_length(length)
        self.evaluator.schedule.observe_training(recent_result)
