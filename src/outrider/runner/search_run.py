"""The lifecycle of a standalone search, from the environment probe to a verified trajectory."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from outrider.config.overrides import apply_overrides
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.config.serialization import deserialize_component, serialize_component
from outrider.core.deadline import DeadlineExceeded
from outrider.core.errors import OutriderError
from outrider.go_explore.search import SearchConfig
from outrider.methods.few_env_defaults import limit_instances
from outrider.runner.probing import (
    EnvironmentProfile,
    ProbedEnvironment,
    detect_restore_capability,
    probe_environment,
    reopen_environment,
)
from outrider.runner.progress import format_env_flag, format_resume_instruction
from outrider.runner.results import SearchResult
from outrider.runner.search import Search, SearchState
from outrider.runner.training_loop import TrainingLoop
from outrider.storage.checkpoint import CheckpointReader


def create_search(
    config: RunConfig, arguments: RuntimeArguments, overrides: dict[str, Any], loop: TrainingLoop
) -> Search:
    config, backend, probe_result, overrides = probe_environment(
        config, arguments, overrides, loop.budget, stack=1
    )
    metadata = backend.metadata
    search_config = limit_instances(SearchConfig(), metadata.instance_limit)
    search_config = apply_overrides(search_config, overrides)
    restore_capability = detect_restore_capability(config, backend, loop.budget)
    if restore_capability.restore_method == "none":
        raise OutriderError(
            f"{backend.env_factory.name} cannot be searched: {restore_capability.fallback_reason}. "
            "The environment must be deterministic given reset(seed=...). "
            "`solve` does not require this."
        )
    config = replace(config, method="search", agent=serialize_component(search_config))
    profile = EnvironmentProfile.from_probe(metadata, probe_result, restore_capability)
    environment = ProbedEnvironment(config, backend, probe_result.probe_rollout, profile)
    setup_steps = metadata.step_count + probe_result.step_count + restore_capability.step_count
    return Search(search_config, environment, arguments, SearchState(setup_steps), loop)


def load_search(
    config: RunConfig, arguments: RuntimeArguments, checkpoint: CheckpointReader, loop: TrainingLoop
) -> Search:
    environment = reopen_environment(config, arguments, checkpoint)
    state = SearchState(**checkpoint.header["search"])
    return Search(deserialize_component(config.agent), environment, arguments, state, loop)


def run_search(
    search: Search, loop: TrainingLoop, checkpoint: CheckpointReader | None = None
) -> SearchResult:
    config, run_directory, progress = search.config, loop.run_directory, loop.progress
    with closing(search), closing(loop):
        capability = search.restore_capability
        progress.log_message(f"{config.env}: searching, restoring by {capability.restore_method}.")
        progress.log_message(f"Target: {search.target}. Budget: {loop.budget}.")
        if capability.fallback_reason:
            loop.add_warning(f"Restoring states by replay: {capability.fallback_reason}.")
        if checkpoint:
            with closing(checkpoint):
                search.load_state(checkpoint)
        loop.start(checkpoint)
        try:
            result = _search_until_verified(search, loop)
            loop.save_checkpoint(search)  # if this fails, the trajectory is still written below
        except (Exception, KeyboardInterrupt, DeadlineExceeded) as error:
            if run_directory:
                is_signal = isinstance(error, KeyboardInterrupt)
                search.recover_result("signal" if is_signal else "error")
                search.write_outputs(run_directory)
                progress.log_message(
                    f"The best trajectory so far is in {run_directory.given_path}."
                )
            raise
        progress.close()
        progress.log_message(str(result))
        env_flag = format_env_flag(search.arguments.env, config.own_code)
        loop.raise_if_signaled(format_resume_instruction(run_directory, env_flag))
    return result


def _search_until_verified(search: Search, loop: TrainingLoop) -> SearchResult:
    """If snapshots gave a trajectory that does not reproduce, search again by replay."""
    while True:
        stopped_by = loop.run(search)
        result, is_reproduced = search.verify_trajectory(stopped_by)
        if is_reproduced or stopped_by == "signal" or not search.restart_with_replay():
            return result
