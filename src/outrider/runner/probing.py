"""Measuring an environment before training, and reopening it from those measurements."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments, measure_simulator
from outrider.core.baseline_reward import compute_baseline_reward
from outrider.core.deadline import get_deadline
from outrider.core.errors import OutriderError
from outrider.core.frame_preprocessing import FrameConfig
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Rollout
from outrider.envs.analysis.costs import COST_CLASSES
from outrider.envs.analysis.isolation import configure_pool
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.envs.analysis.nuisance_features import mark_nuisance_features
from outrider.envs.analysis.probe import PROBE_ROLLOUT_STEPS, ProbeResult, run_probe
from outrider.envs.analysis.restore_check import RestoreCapability, verify_restore
from outrider.envs.analysis.text_fields import has_instructions, select_text_fields
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.episodes import SuccessRule
from outrider.evaluation.target import Target
from outrider.monitoring.state_projection import StateProjection
from outrider.monitoring.visit_histogram import VisitHistogram
from outrider.networks.grid_inputs import infer_field_kind
from outrider.runner.budget import Budget, get_setup_end_time
from outrider.storage.checkpoint import CheckpointReader
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import compute_rewarded_mask

_PIXELS_PREFIX = "pixels."  # overrides with this prefix configure frames, not the method
_SIMULATOR_SETTINGS = ("simulator_cost", "isolation")  # overrides that configure the run
_ENV_COUNT_SETTINGS = ("num_envs", "env_count")


@dataclass(frozen=True)
class EnvironmentProfile:
    """The measurements that a checkpoint stores, so that a resumed run does not repeat them."""

    spec: EnvironmentSpec
    restore_capability: RestoreCapability
    is_success_reported: bool
    has_episode_ends: bool  # whether an episode of the probe ended
    episode_length: float  # the probe's mean, or 0 if it is unknown
    seconds_per_step: float
    timings: dict[str, float]  # fields of `EnvMetadata`

    @classmethod
    def from_probe(
        cls, metadata: EnvMetadata, probe_result: ProbeResult, restore_capability: RestoreCapability
    ) -> EnvironmentProfile:
        return cls(
            metadata.reader.spec,
            restore_capability,
            SuccessRule.from_step_result(probe_result.probe_rollout.outcome).is_reported,
            probe_result.episode_length > 0,
            probe_result.episode_length,
            probe_result.seconds_per_step,
            {
                "seconds_per_reset": metadata.seconds_per_reset,
                "setup_seconds": metadata.setup_seconds,
            },
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> EnvironmentProfile:
        spec = EnvironmentSpec.from_json(data["spec"])
        restore_capability = RestoreCapability(**data["restore_capability"])
        return replace(cls(**data), spec=spec, restore_capability=restore_capability)


class ProbedEnvironment(NamedTuple):
    config: RunConfig  # with the measured simulator class and the resolved frame settings
    backend: VectorEnvFactory
    probe_rollout: Rollout
    profile: EnvironmentProfile

    def make_training_context(self) -> TrainingContext:
        config, backend, probe_rollout, profile = self
        reader, threshold = backend.metadata.reader, backend.metadata.reward_threshold
        baseline_reward = compute_baseline_reward(probe_rollout)
        visit_histogram = VisitHistogram(
            StateProjection.from_probe(reader.spec, probe_rollout, reader.position_reader),
            lambda step_result: compute_rewarded_mask(step_result, baseline_reward),
        )
        return TrainingContext(
            backend,
            profile.spec,
            probe_rollout,
            baseline_reward,
            profile.restore_capability,
            Target.from_config(config, threshold, profile.is_success_reported),
            config.seed,
            visit_histogram,
        )


def probe_environment(
    config: RunConfig,
    arguments: RuntimeArguments,
    overrides: dict[str, Any],
    budget: Budget | None = None,
    env_factory: EnvFactory | None = None,
    should_keep_texts: bool = False,
    **pixel_defaults: Any,
) -> tuple[RunConfig, VectorEnvFactory, ProbeResult, dict[str, Any]]:
    """Measure the simulator, and run a random policy on it.

    Returns the updated configuration, the backend, the probe result, and those `overrides` that
    apply to the method. `should_keep_texts` fills `EnvironmentSpec.texts`, for policies.
    """
    overrides = dict(overrides)
    config = config.with_overrides(
        **{name: overrides.pop(name, None) for name in _SIMULATOR_SETTINGS}
    )
    pixel_names = [name for name in overrides if name.startswith(_PIXELS_PREFIX)]
    pixel_settings = {
        name.removeprefix(_PIXELS_PREFIX): overrides.pop(name) for name in pixel_names
    }
    frame_config = FrameConfig.from_settings(pixel_defaults | config.pixels | pixel_settings)
    config = replace(config, pixels=dataclasses.asdict(frame_config))
    env_factory, metadata = arguments.inspect_environment(config, env_factory=env_factory)
    needs_multiple_envs = any(
        value != 1
        for name, value in overrides.items()
        if name.rpartition(".")[2] in _ENV_COUNT_SETTINGS
    )
    with get_deadline().limit(get_setup_end_time(budget)):
        metadata = measure_simulator(config, env_factory, metadata, needs_multiple_envs)
    config = replace(config, simulator_cost=metadata.cost_class, isolation=metadata.isolation)
    step_count = COST_CLASSES[metadata.cost_class].probe_steps
    reader = metadata.reader
    if arguments.backend is None or arguments.backend.can_read_text:
        reader = reader.with_text_fields(metadata.text_fields)
    probe_result = run_probe(
        env_factory, reader, config.seed, step_count, get_setup_end_time(budget)
    )
    probe_result = select_text_fields(probe_result, should_keep_texts)
    spec = _infer_spec(probe_result, frame_config)
    metadata = replace(
        metadata,
        reader=probe_result.reader,
        has_terminations=bool(probe_result.probe_rollout.outcome.terminated.any()),
        goal_distance_steps=probe_result.goal_distance_steps,
        has_positive_probe_reward=probe_result.has_positive_reward,
        has_instructions=has_instructions(probe_result),
    ).with_spec(spec)
    if not spec.has_images:
        if pixel_names:
            raise OutriderError(
                f"{', '.join(pixel_names)} cannot be set: {env_factory.name} has no images."
            )
        config = replace(config, pixels={})
    backend = _make_backend(config, arguments, env_factory, metadata, probe_result.seconds_per_step)
    return config, backend, probe_result, overrides


def detect_restore_capability(
    config: RunConfig, backend: VectorEnvFactory, budget: Budget | None
) -> RestoreCapability:
    if not config.restore:
        return RestoreCapability("none", "restore=False is set")
    env_factory = backend.env_factory.without_sticky_actions()
    with get_deadline().limit(get_setup_end_time(budget)):
        return verify_restore(env_factory, backend.metadata, config.seed)


def reopen_environment(
    config: RunConfig, arguments: RuntimeArguments, checkpoint: CheckpointReader
) -> ProbedEnvironment:
    """Open the environment with the measurements that `checkpoint` stores."""
    profile = EnvironmentProfile.from_json(checkpoint.header["environment"])
    # Format 1 stores neither value. It behaved as these, and tests still check for interference.
    cost_class, isolation = config.simulator_cost or "fast", config.isolation or "none"
    config = replace(config, simulator_cost=cost_class, isolation=isolation)
    env_factory, metadata = arguments.inspect_environment(config, profile.spec)
    measurements: dict[str, Any] = profile.timings
    metadata = replace(metadata, cost_class=cost_class, isolation=isolation, **measurements)
    configure_pool(env_factory, metadata)
    _check_extra_fields(profile.spec, metadata.reader.spec)
    backend = _make_backend(config, arguments, env_factory, metadata, profile.seconds_per_step)
    template = profile.spec.make_zero_rollout(PROBE_ROLLOUT_STEPS, 1)
    probe_rollout = checkpoint.get_subtree("probe_rollout").read_like(template)
    return ProbedEnvironment(config, backend, probe_rollout, profile)


def _infer_spec(probe_result: ProbeResult, frame_config: FrameConfig) -> EnvironmentSpec:
    """Return the spec with the field kinds and nuisance features that the probe shows."""
    spec, rollout = probe_result.reader.spec, probe_result.probe_rollout
    observation = rollout.outcome.observation
    fields = [infer_field_kind(field, observation[field.name][:, 0]) for field in spec.observations]
    fields = mark_nuisance_features(fields, rollout)
    return replace(spec, observations=tuple(replace(x, torso=frame_config.torso) for x in fields))


def _make_backend(
    config: RunConfig,
    arguments: RuntimeArguments,
    env_factory: EnvFactory,
    metadata: EnvMetadata,
    seconds_per_step: float,
) -> VectorEnvFactory:
    return VectorEnvFactory(
        env_factory,
        metadata,
        arguments.backend or config.backend,
        seconds_per_step,
        arguments.worker_config,
        config.stall_seconds,
        config.restore,
    )


def _check_extra_fields(saved_spec: EnvironmentSpec, env_spec: EnvironmentSpec) -> None:
    expected, actual = (
        sorted(f"{field.name} {field.shape}" for field in spec.extras)
        for spec in (saved_spec, env_spec)
    )
    if expected != actual:
        raise OutriderError(
            f"The run was made for observations with {', '.join(expected) or 'no extras'}, "
            f"but this environment has {', '.join(actual) or 'none'}."
        )
