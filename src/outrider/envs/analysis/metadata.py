"""Environment metadata that is available from one instance, before the probe rollout."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.frame_preprocessing import FrameConfig
from outrider.core.spaces import (
    ArraySpec,
    EnvironmentSpec,
    make_action_fields,
    make_extra_field,
    make_observation_fields,
)
from outrider.core.types import ACTION_MASK_KEY, CELL_KEY, GOAL_KEY, INFO_KEY_PREFIX, LIVES_KEY
from outrider.envs.adapters.atari import get_atari_time_limit
from outrider.envs.analysis.costs import COST_CLASSES, ISOLATION_LIMITS, CostClass, Isolation
from outrider.envs.analysis.task_properties import TaskProperties
from outrider.envs.factory import STICKY_ACTIONS_KWARG, EnvFactory, get_jax_env, get_time_limit
from outrider.envs.goal_infos import InfoReader
from outrider.envs.goal_rewards import (
    HostGoalReward,
    JaxGoalReward,
    has_goals,
    make_info_fields,
    may_read_info,
)
from outrider.envs.masks import MaskMethodWrapper, find_mask, has_mask_method
from outrider.envs.observations import (
    CELL_VECTOR_SIZE,
    FlatGoalFunction,
    HashedCellFunction,
    ObservationFunction,
    ObservationReader,
    get_final_observation,
    get_lives,
)
from outrider.envs.positions import PositionReader
from outrider.envs.random_actions import get_allowed_action
from outrider.envs.snapshots import has_state_hooks


@dataclass(frozen=True)
class EnvMetadata:
    """Properties of an environment. The probe and the profiler fill in the later fields."""

    reader: ObservationReader
    jax_env: Any  # the underlying `outrider.Env`, or None
    time_limit: int | None
    reward_threshold: float | None
    sticky_action_probability: float
    text_fields: tuple[ArraySpec, ...]  # as declared; the probe selects those that are read
    setup_seconds: float  # construction of one instance plus its first reset
    goal_reward_function: JaxGoalReward | HostGoalReward | None
    step_count: int  # environment steps used to collect this metadata
    goal_distance_steps: float = 0.0  # see `ProbeResult.goal_distance_steps`
    has_positive_probe_reward: bool = False
    has_instructions: bool = False  # see `text_fields.has_instructions`
    has_terminations: bool = False  # whether an episode of the probe rollout terminated
    task_properties: TaskProperties = TaskProperties()
    native_time_limit: int | None = None  # in steps, enforced by the simulator itself
    has_state_hooks: bool = False  # `get_state` and `set_state`
    cost_class: CostClass = "fast"
    isolation: Isolation = "none"
    seconds_per_reset: float = 0.0

    @property
    def instance_limit(self) -> int | None:
        """The default maximum number of training instances, or None for no limit."""
        limits = COST_CLASSES[self.cost_class].instance_limit, ISOLATION_LIMITS[self.isolation]
        return min(filter(None, limits), default=None)

    @property
    def has_goals(self) -> bool:
        """Whether the environment sets goals, or the user gave a goal function."""
        return bool(self.goal_reward_function or self.reader.spec.get_extra_field(GOAL_KEY))

    def with_spec(self, spec: EnvironmentSpec) -> EnvMetadata:
        """Return a copy with the observation fields of `spec`, whose kinds the probe inferred."""
        new_spec = replace(self.reader.spec, observations=spec.observations, texts=spec.texts)
        return replace(self, reader=replace(self.reader, spec=new_spec))


def inspect_env(
    env_factory: EnvFactory,
    extra_functions: dict[str, ObservationFunction],
    frame_config: FrameConfig | None = None,
    saved_spec: EnvironmentSpec | None = None,
) -> EnvMetadata:
    """Construct and reset one instance, and return its metadata.

    `extra_functions` holds the user's functions, keyed by the field that each fills. If
    `saved_spec` of a run or policy is given, the spaces must match it, and the action mask and the
    infos for HER are read as it specifies.
    """
    start_time = time.perf_counter()
    with closing(env_factory.make_user_env()) as env:
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gymnasium.Space):
                raise OutriderError(f"The environment's {name} is not a Gymnasium space.")
        observation_fields, text_fields = make_observation_fields(
            env.observation_space, is_numeric_field_required=False
        )
        observation_fields = observation_fields or text_fields
        jax_env, unwrapped_jax_env = get_jax_env(env), get_jax_env(env.unwrapped)
        if not jax_env:  # a JAX environment's frames never reach the host for preprocessing
            observation_fields = tuple(
                map((frame_config or FrameConfig()).transform_field, observation_fields)
            )
        spec = EnvironmentSpec(observation_fields, make_action_fields(env.action_space))
        spec.check_limits()
        if saved_spec:
            saved_spec.check_matches(spec)
            check_text_fields(saved_spec, text_fields)
        masked_env = MaskMethodWrapper(env) if has_mask_method(env) else env
        observation, info = masked_env.reset(seed=0)
        setup_seconds = time.perf_counter() - start_time
        if not (saved_spec or jax_env):
            # Validate the observation's shape.
            ObservationReader(spec, {}).read_into(spec.make_zero_observation(1), 0, observation, {})
            fields = (
                field.with_origin(field.get_value(observation)) for field in observation_fields
            )
            spec = replace(spec, observations=tuple(fields))
        reader = ObservationReader(spec, {}, PositionReader.from_env(env, info))
        reader = _configure_mask(reader, saved_spec, find_mask(observation, info) is not None)
        if isinstance(info.get("lives"), int | np.integer) and not jax_env:
            field = make_extra_field(LIVES_KEY, np.zeros((), np.int32))
            reader = reader.with_extra(field, get_lives)
        if CELL_KEY in extra_functions:
            field = make_extra_field(CELL_KEY, np.zeros(CELL_VECTOR_SIZE, np.int32))
            reader = reader.with_extra(field, HashedCellFunction(extra_functions[CELL_KEY]))
        if GOAL_KEY in extra_functions:
            get_goal = FlatGoalFunction(extra_functions[GOAL_KEY])
            field = make_extra_field(GOAL_KEY, get_goal(observation, info))
            reader = reader.with_extra(field, get_goal)
        goal_reward_function: JaxGoalReward | HostGoalReward | None = None
        step_count = 0
        if has_goals(unwrapped_jax_env or env, spec):
            extras = saved_spec.extras if saved_spec else ()
            info_fields = [field for field in extras if field.name.startswith(INFO_KEY_PREFIX)]
            if not saved_spec and may_read_info(unwrapped_jax_env or env):
                step_count = 1
                observation, *_, info = masked_env.step(get_allowed_action(spec, observation, info))
                observation, info = get_final_observation(observation, info)
                info_fields = make_info_fields(env, bool(unwrapped_jax_env), observation, info)
            for field in info_fields:
                reader = reader.with_extra(field, InfoReader(field))
            goal_reward_function = (
                JaxGoalReward(unwrapped_jax_env, tuple(info_fields))
                if unwrapped_jax_env
                else HostGoalReward(env_factory.make_user_env, tuple(info_fields))
            )
        registration = env.unwrapped.spec
        kwargs = registration.kwargs if registration else {}
        reward_threshold = registration.reward_threshold if registration else None
        if reward_threshold is None and unwrapped_jax_env:
            reward_threshold = unwrapped_jax_env.reward_threshold
        return EnvMetadata(
            reader,
            jax_env,
            get_time_limit(env),
            reward_threshold,
            kwargs.get(STICKY_ACTIONS_KWARG, kwargs.get("sticky", 0.0)),
            text_fields,
            setup_seconds,
            goal_reward_function,
            step_count,
            native_time_limit=get_atari_time_limit(env),
            has_state_hooks=has_state_hooks(env),
        )


def check_text_fields(saved_spec: EnvironmentSpec, text_fields: tuple[ArraySpec, ...]) -> None:
    """Raise `OutriderError` unless `text_fields` include those that `saved_spec` reads."""
    paths = {field.path for field in text_fields}
    for field in saved_spec.policy_fields:
        if field.kind == "text" and field.path not in paths:
            raise OutriderError(
                f"The run was made for observations with the text field {field.name!r}, but this "
                "environment has none of that name."
            )


def _configure_mask(
    reader: ObservationReader, saved_spec: EnvironmentSpec | None, has_reset_mask: bool
) -> ObservationReader:
    """Return a reader that reads the action mask, ignores it, or rejects one that appears later."""
    if saved_spec and (mask_field := saved_spec.get_extra_field(ACTION_MASK_KEY)):
        return reader.with_mask(mask_field.mask_source)
    # Format 1 recognized fewer mask formats, and its policies' inputs are fixed.
    if not reader.spec.discrete_sizes or (saved_spec and saved_spec.encoding_version == 1):
        return reader
    if has_reset_mask:
        return reader.with_mask("some_info")
    return replace(reader, should_reject_masks=True)
