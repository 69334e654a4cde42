"""The lifecycle of a training run, from its `RunContext` to its `RunResult`."""

from contextlib import closing, suppress
from dataclasses import replace

from outrider.core.errors import OutriderError
from outrider.evaluation.evaluator import SelectedPolicy
from outrider.evaluation.policy import EvaluationPolicy, Policy
from outrider.runner.context import RunContext
from outrider.runner.policy_training import PolicyTraining
from outrider.runner.progress import format_env_flag, format_next_steps, format_resume_instruction
from outrider.runner.results import RunResult
from outrider.runner.run_warnings import (
    UNREPORTED_SUCCESS_WARNING,
    get_result_warnings,
    get_setup_warnings,
)
from outrider.runner.training_loop import TrainingLoop
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.files import write_json


def run_training(
    context: RunContext, loop: TrainingLoop, checkpoint: CheckpointReader | None = None
) -> RunResult:
    run_directory, progress = loop.run_directory, loop.progress
    env_flag = format_env_flag(context.arguments.env, context.config.own_code)
    training = PolicyTraining(context, loop.budget.evaluation_seconds, loop.add_warning)
    with closing(training), closing(loop):
        training.evaluator.scorer.envs.progress_callback = progress.show_evaluation
        _start_training(context, training, loop, checkpoint)
        resume_instruction = format_resume_instruction(run_directory, env_flag)
        try:
            training.resume_evaluation()
            stopped_by = loop.run(training)
            if stopped_by != "target" or loop.is_signaled:
                loop.save_checkpoint(training)  # before the final evaluation, which may be long
            loop.raise_if_signaled(resume_instruction)
            final_policy = training.select_final_policy()
            if stopped_by != "target":
                loop.raise_if_signaled(resume_instruction)
        except Exception:
            with suppress(OutriderError):  # do not mask the original error
                if run_directory:
                    training.write_best_policy(run_directory)
            raise
        progress.close()
        result = _make_result(context, training, loop, final_policy, stopped_by)
        loop.save_checkpoint(training)
        if run_directory and (final_policy.is_valid or not run_directory.result_path.exists()):
            write_json(run_directory.result_path, result.to_json())
    progress.log_message(str(result))
    progress.log_message(format_next_steps(result, env_flag))
    return result


def _start_training(
    context: RunContext,
    training: PolicyTraining,
    loop: TrainingLoop,
    checkpoint: CheckpointReader | None,
) -> None:
    config, backend_name = context.config, context.backend.name
    loop.progress.log_message(f"{config.env} ({backend_name}): {context.state.reason}.")
    loop.progress.log_message(f"Target: {context.training.target}. Budget: {loop.budget}.")
    for warning in get_setup_warnings(context):
        loop.add_warning(warning)
    if checkpoint is None:
        loop.run_within_budget(training, training.scheduler.trainer.start)
    else:
        with closing(checkpoint):
            if restarted_count := training.load_state(checkpoint, loop.run_directory):
                loop.add_warning(f"On resuming, {restarted_count} active episodes restarted.")
    loop.start(checkpoint)
    if loop.run_directory:
        # Write the settings first: they alone let `resume` restart the run.
        config = replace(config, backend=context.backend.stored_name)
        config.write_toml(loop.run_directory.config_path)
    if checkpoint is None:
        loop.save_checkpoint(training)


def _make_result(
    context: RunContext,
    training: PolicyTraining,
    loop: TrainingLoop,
    final_policy: SelectedPolicy[EvaluationPolicy],
    stopped_by: str,
) -> RunResult:
    config, state, evaluator = context.config, context.state, training.evaluator
    metadata = context.backend.metadata
    candidate, is_greedy, evaluation, is_valid = final_policy
    if state.evaluator.is_success_reported and UNREPORTED_SUCCESS_WARNING in loop.warnings:
        loop.warnings.remove(UNREPORTED_SUCCESS_WARNING)
    for warning in get_result_warnings(context, evaluation, is_valid):
        loop.add_warning(warning)
    has_time_limit = bool(metadata.time_limit or metadata.native_time_limit)
    return RunResult(
        solved=is_valid and evaluator.is_target_met(evaluation) if evaluator.target else None,
        evaluation=evaluation,
        steps=state.statistics.step_count,
        evaluation_steps=state.evaluator.step_count,
        replayed_steps=state.replayed_steps,
        seconds=loop.budget.elapsed_seconds,
        env=config.env,
        method=config.method,
        reason=state.reason,
        seed=config.seed,
        target=str(evaluator.target),
        stopped_by=stopped_by,
        backend=context.backend.name,
        greedy=is_greedy,
        first_reward=state.statistics.first_reward_step,
        states_found=training.scheduler.count_visited_states(),
        episodes_end=has_time_limit or context.profile.has_episode_ends,
        allowed={
            "restores": config.restore,
            "domain_cells": context.arguments.cell is not None,
            "domain_goals": context.arguments.goal is not None,
            "sticky_actions": metadata.sticky_action_probability,
        },
        notes=loop.warnings,
        out=loop.run_directory.given_path if loop.run_directory else None,
        policy=Policy(candidate.policy_model, is_greedy),
        history=loop.metrics_logger.records,
        visits=context.training.visit_histogram.get_visit_map(),
    )
