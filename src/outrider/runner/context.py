"""Construction of a `RunContext`, from a configuration or from a checkpoint."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from outrider.config import serialization
from outrider.config.overrides import (
    apply_overrides,
    apply_serialized_settings,
    flatten_settings,
    iter_settings,
)
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.baseline_reward import compute_baseline_reward
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Agent, InitContext
from outrider.core.types import Rollout
from outrider.envs.analysis.nuisance_features import mark_action_independent_features
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.analysis.task_properties import TaskProperties
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.episodes import EvaluationResult, SuccessRule
from outrider.evaluation.scorer import EvaluatorState
from outrider.methods import factory
from outrider.methods.few_env_defaults import limit_instances
from outrider.methods.schedule import Method, MethodSchedule
from outrider.runner.budget import Budget
from outrider.runner.probing import (
    EnvironmentProfile,
    ProbedEnvironment,
    detect_restore_capability,
    probe_environment,
    reopen_environment,
)
from outrider.runner.scheduler import SchedulerState
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.migrations import migrate_setting_paths
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import EpisodeStatistics


@dataclass
class RunState:
    """The state of a run other than its arrays. A checkpoint stores it as JSON."""

    seed: int
    reason: str  # why the method was selected
    statistics: EpisodeStatistics
    evaluator: EvaluatorState
    scheduler: SchedulerState = field(default_factory=SchedulerState)
    replayed_steps: int = 0  # taken on resuming, to re-enter the active episodes

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> RunState:
        best_result = data["evaluator"]["best_result"]
        evaluator = data["evaluator"] | {
            "best_result": best_result and EvaluationResult(**best_result)
        }
        return cls(
            data["seed"],
            data["reason"],
            EpisodeStatistics.from_json(data["statistics"]),
            EvaluatorState(**evaluator),
            SchedulerState.from_json(data["scheduler"]),
            data["replayed_steps"],
        )


@dataclass(frozen=True)
class RunContext:
    """A run before its next step. Trainers receive only `training`."""

    config: RunConfig
    backend: VectorEnvFactory
    probe_rollout: Rollout
    profile: EnvironmentProfile
    arguments: RuntimeArguments
    method: Method
    state: RunState
    warnings: tuple[str, ...] = ()

    @cached_property
    def training(self) -> TrainingContext:
        environment = ProbedEnvironment(self.config, self.backend, self.probe_rollout, self.profile)
        return environment.make_training_context()

    @property
    def schedule(self) -> MethodSchedule:
        return MethodSchedule.from_method(self.method)

    @property
    def agent(self) -> Agent:
        """The agent of the first stage."""
        return self.schedule.stages[0].training_method.agent

    def make_init_context(self) -> InitContext:
        return self.training.make_init_context(self.agent)


def create_context(
    config: RunConfig,
    arguments: RuntimeArguments,
    overrides: dict[str, Any],
    budget: Budget | None = None,
    env_factory: EnvFactory | None = None,
) -> RunContext:
    """Probe the environment, and build the method from `config.agent` and then `overrides`."""
    config, backend, probe_result, overrides = probe_environment(
        config, arguments, overrides, budget, env_factory, should_keep_texts=True
    )
    probe_rollout, restore_capability = probe_result.probe_rollout, RestoreCapability("none")
    if arguments.method:
        may_restore = MethodSchedule.from_method(arguments.method).uses_state_restoration
    else:
        may_restore = factory.may_restore_states(config.method, backend.metadata)
    if may_restore:
        restore_capability = detect_restore_capability(config, backend, budget)
    backend = _add_task_properties(backend, probe_rollout, restore_capability)
    metadata = backend.metadata
    method: Method
    if arguments.method:
        method, reason = arguments.method, type(arguments.method).__name__
    else:
        method, reason = factory.build_method(config.method, metadata, restore_capability)
    needs_restoration = MethodSchedule.from_method(method).uses_state_restoration
    if needs_restoration and restore_capability.restore_method == "none":
        raise OutriderError(
            f"{reason} requires state restoration, but {restore_capability.fallback_reason}."
        )
    method, warnings = _apply_agent_table(limit_instances(method, metadata.instance_limit), config)
    if not probe_result.is_complete:
        warnings += (
            f"The probe stopped after {probe_result.step_count:,} steps, at half of the budget.",
        )
    method = apply_overrides(method, overrides)
    config = replace(
        config, agent=serialization.serialize_component(method), agent_from=config.method
    )
    is_reported, max_nonterminal_reward = SuccessRule.from_step_result(probe_rollout.outcome)
    statistics = EpisodeStatistics(
        compute_baseline_reward(probe_rollout),
        metadata.step_count + probe_result.step_count + restore_capability.step_count,
        is_success_reported=is_reported,
        max_nonterminal_reward=max_nonterminal_reward,
    )
    evaluator_state = EvaluatorState()
    evaluator_state.update_success_rule(statistics.success_rule)
    state = RunState(config.seed, reason, statistics, evaluator_state)
    profile = EnvironmentProfile.from_probe(metadata, probe_result, restore_capability)
    return RunContext(config, backend, probe_rollout, profile, arguments, method, state, warnings)


def load_context(
    config: RunConfig,
    arguments: RuntimeArguments,
    checkpoint: CheckpointReader,
    has_new_target: bool,
) -> RunContext:
    state = RunState.from_json(checkpoint.header["run"])
    for name, saved_value in (("seed", state.seed), ("method", config.agent_from)):
        if (value := getattr(config, name)) != saved_value:
            raise OutriderError(f"This run's {name} is {saved_value}, and cannot become {value}.")
    state.evaluator.is_target_confirmed &= not has_new_target
    if arguments.method:
        settings = dict(flatten_settings(config.agent))
        if checkpoint.header["format"] == 1:  # a user's subclass inherits renamed settings
            settings = migrate_setting_paths(settings, dict(iter_settings(arguments.method)))
        method = apply_serialized_settings(arguments.method, settings)
    else:
        method = serialization.deserialize_component(config.agent)
    config = replace(config, agent=serialization.serialize_component(method))
    return RunContext(*reopen_environment(config, arguments, checkpoint), arguments, method, state)


def change_settings(context: RunContext, overrides: dict[str, Any]) -> RunContext:
    """Apply `overrides` to a loaded run, unless they invalidate the state of a started stage."""
    if not overrides:
        return context
    method = apply_overrides(context.method, overrides)
    changes = ", ".join(f"{name}={value}" for name, value in overrides.items())
    old_stages, new_stages = context.schedule.stages, MethodSchedule.from_method(method).stages
    for stage_index, stage_state in enumerate(context.state.scheduler.stages):
        old, new = (stages[stage_index].training_method for stages in (old_stages, new_stages))
        if stage_state and not new.can_load_state_of(old, context.training):
            raise OutriderError(
                f"This run's saved state does not fit the settings {changes}. On resuming, a "
                "setting cannot change a network, an array's size, a search or a curriculum."
            )
    config = replace(context.config, agent=serialization.serialize_component(method))
    warning = f"Changed at step {context.state.statistics.step_count:,}: {changes}."
    return replace(context, config=config, method=method, warnings=(*context.warnings, warning))


def _add_task_properties(
    backend: VectorEnvFactory, probe_rollout: Rollout, restore_capability: RestoreCapability
) -> VectorEnvFactory:
    spec = backend.metadata.reader.spec
    indices = restore_capability.action_independent_indices
    spec = replace(spec, observations=mark_action_independent_features(spec.observations, indices))
    metadata = backend.metadata.with_spec(spec)
    task_properties = TaskProperties.from_rollout(metadata.reader.spec, probe_rollout)
    return replace(backend, metadata=replace(metadata, task_properties=task_properties))


def _apply_agent_table(method: Method, config: RunConfig) -> tuple[Method, tuple[str, ...]]:
    """Apply the settings file's [agent] table, or return a warning that says why it is ignored."""
    table, table_method = config.agent, config.agent_from or config.method
    if not table:
        return method, ()
    if table_method != config.method:
        return method, (f"The file's [agent] table is for method {table_method}, and is not used.",)
    if serialization.matches_structure(table, method):
        return apply_serialized_settings(method, table), ()
    table_agent = serialization.deserialize_component(table)
    if factory.depends_on_restore_capability(config.method):
        return method, (
            f"The file's [agent] table is not used: {table_method} uses other components here.",
        )
    return table_agent, ()
