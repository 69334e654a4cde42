"""Warnings about behavior of a run that the user may not expect."""

from collections.abc import Iterator

from outrider.agents.off_policy import OffPolicy
from outrider.agents.return_then_explore import ReturnThenExplore
from outrider.bonuses.trajectory_replay import TrajectoryReplay
from outrider.config import serialization
from outrider.curricula.gene import GENE
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.early_stopping import MIN_TEST_EPISODES
from outrider.evaluation.episodes import EvaluationResult
from outrider.runner.context import RunContext

UNREPORTED_SUCCESS_WARNING = (
    "The environment has not reported success, and a positive return is not sufficient: an "
    "episode succeeds if it terminates with a positive reward above 2x every non-terminal reward. "
    "For another rule, return info['is_success'] or pass success=."
)
_ISOLATION_WARNINGS = {
    "process": "Instances of the environment interfere, so each runs in a separate process.",
    "single": "Training and evaluation share a single instance of the environment.",
}


def get_setup_warnings(context: RunContext) -> Iterator[str]:
    """Yield warnings about how the environment and the settings are handled."""
    metadata = context.backend.metadata
    components = [*serialization.iter_components(context.method)]
    spec = metadata.reader.spec
    yield from context.warnings
    if step_count := context.arguments.steps_before_mask:
        yield f"The first action mask appeared after {step_count:,} steps, so the run restarted."
    yield from _get_text_warnings(context)
    for field in spec.observations:
        if field.raw_shape:
            stack_size, side, _, *channels = field.shape
            color_text = "in color" if channels else "grayscale (pixels.colour=true keeps color)"
            yield f"Frames are resized to {side}x{side}, {color_text}, in stacks of {stack_size}."
    for component in components:
        if (
            isinstance(component, OffPolicy)
            and component.get_replay_capacity(spec) < component.capacity
        ):
            yield (
                f"Replay holds {component.get_replay_capacity(spec):,} steps and not "
                f"{component.capacity:,}, to stay within megabytes={component.megabytes}."
            )
    has_success_target = context.training.target.success_rate is not None
    if has_success_target and not context.state.evaluator.is_success_reported:
        yield UNREPORTED_SUCCESS_WARNING
    if metadata.isolation != "none":
        yield _ISOLATION_WARNINGS[metadata.isolation]
    elif metadata.cost_class in ("slow", "very_slow"):
        yield f"The environment is slow, so num_envs defaults to at most {metadata.instance_limit}."
    goal_methods = ReturnThenExplore | GENE | TrajectoryReplay
    uses_goals = any(isinstance(component, goal_methods) for component in components)
    if context.arguments.goal and not uses_goals:
        yield "goal= is not used, because this method does not select goals."
    if context.arguments.worker_config.ray_address and not context.backend.can_use_ray:
        yield f"Ray is not used: the {context.backend.name} backend runs in one process."
    if not context.profile.has_episode_ends and metadata.time_limit is None:
        yield _describe_episode_limit(context.backend)


def get_result_warnings(
    context: RunContext, evaluation: EvaluationResult, is_valid: bool
) -> Iterator[str]:
    """Yield warnings about the final `evaluation`, which decides the target only if `is_valid`."""
    backend = context.backend
    max_episode_length = max(
        context.state.statistics.max_episode_length, context.state.evaluator.max_episode_length
    )
    if backend.metadata.time_limit is None and max_episode_length >= backend.episode_limit:
        yield _describe_episode_limit(backend)
    if evaluation.cut_episodes:
        yield (
            f"{evaluation.cut_episodes} test episodes did not end and were truncated, so the "
            "result meets no target. Wrap the environment in TimeLimit, or set episode_limit."
        )
    if not is_valid:
        min_episodes = min(context.config.eval_episodes or MIN_TEST_EPISODES, MIN_TEST_EPISODES)
        yield (
            f"25% of the budget left no time for an evaluation of at least {min_episodes} complete "
            "episodes, so no target counts as met. Increase seconds, or run `outrider eval`."
        )


def _get_text_warnings(context: RunContext) -> Iterator[str]:
    metadata, custom_backend = context.backend.metadata, context.arguments.backend
    read_names = {field.name for field in metadata.reader.spec.policy_fields}
    cause = "it was constant in the probe"
    if custom_backend and not custom_backend.can_read_text:
        cause = f"{custom_backend.name}.can_read_text is False"
    elif metadata.reader.spec.encoding_version == 1:
        cause = "the run was saved without it"
    for field in metadata.text_fields:
        if field.name not in read_names:
            yield f"The observation's text field {field.name!r} is not used: {cause}."


def _describe_episode_limit(backend: VectorEnvFactory) -> str:
    limit_text = f"truncated at {backend.episode_limit:,} steps"
    if backend.has_default_episode_limit:
        return (
            f"In training, episodes that do not end are {limit_text}. "
            "Test episodes continue past this limit."
        )
    return f"Episodes that do not end are {limit_text}."
