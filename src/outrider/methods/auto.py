"""The default method. It depends on the spaces and the probe, never on the environment's id."""

import math
from dataclasses import replace

from outrider.agents.on_policy import OnPolicy
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.bonus import Bonus, NoveltyProduct
from outrider.bonuses.counts import Counts, EpisodicCounts
from outrider.core.interfaces import Agent
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import GOAL_KEY
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.go_explore.method import GoExplore
from outrider.learners.ppo import PPO
from outrider.methods.instructions import add_instruction_stage
from outrider.methods.memory import add_memory_stages
from outrider.methods.novelty_pursuit import make_novelty_pursuit, make_policy_based_go_explore
from outrider.methods.off_policy import make_dense_control_agent, make_her, make_long_horizon_agent
from outrider.methods.on_policy import is_dense_control, make_etd
from outrider.methods.schedule import MethodSchedule, Stage

# PPO needs more steps as actions have more dimensions, and is slow to eliminate rare terminations.
# Otherwise its cheaper steps solve a task, or reveal a deceptive reward, sooner than SAC's.
_MIN_SAC_ACTION_SIZE = 3
_MAX_SHORT_EPISODE_LENGTH = 300  # up to this, the default horizon is at least 1/6 of an episode


def make_auto_schedule(
    metadata: EnvMetadata, restore_capability: RestoreCapability
) -> MethodSchedule:
    """Return the method most likely to solve the task, followed by its fallbacks."""
    schedule = _select_stages(metadata, restore_capability)
    if not _has_goals(metadata):
        schedule = add_memory_stages(schedule, metadata)
    return add_instruction_stage(schedule, metadata)


def _select_stages(metadata: EnvMetadata, restore_capability: RestoreCapability) -> MethodSchedule:
    spec, properties = metadata.reader.spec, metadata.task_properties
    if _has_goals(metadata) and spec.get_extra_field(GOAL_KEY):
        reason = "Novelty-Pursuit, as a goal space was given"
        return MethodSchedule((Stage(make_novelty_pursuit(metadata), reason),))
    if _has_goals(metadata):
        agent = make_her(metadata)
        reason = f"{type(agent.learner).__name__} with HER, as the environment sets goals"
        return MethodSchedule((Stage(agent, reason),))

    count_stage = Stage(_make_count_based_ppo(), "PPO with a count-based bonus")
    etd_stage = Stage(make_etd(metadata), "recurrent PPO with an episodic temporal-distance bonus")
    if properties.has_procedural_layouts and not properties.has_dense_reward:
        # Counts compile and run faster than ETD, and suffice if the first reward is found early.
        first_stage = replace(
            _append_reason(count_stage, "each episode has a new layout"),
            first_reward_timeout_steps=150_000,
        )
        layout_stages = first_stage, replace(etd_stage, plateau_timeout_steps=10_000_000)
        return MethodSchedule(
            tuple(replace(stage, coverage_counts_as_progress=False) for stage in layout_stages)
        )
    go_explore_stages = _make_go_explore_stages(metadata, restore_capability)
    if properties.has_dense_reward:
        dense_stages = _make_dense_reward_stage(metadata), *_make_long_horizon_stages(metadata)
        return MethodSchedule((*dense_stages, *go_explore_stages, count_stage))
    if properties.has_varied_starts:
        first_stage = _append_reason(
            count_stage, "initial states vary widely and dynamics are smooth", 150_000
        )
        return MethodSchedule((first_stage, *go_explore_stages, etd_stage))
    stages = [*go_explore_stages, count_stage, etd_stage]
    can_restore = restore_capability.restore_method != "none"
    cause = "states can be restored" if can_restore else restore_capability.fallback_reason
    first_stage = _append_reason(stages[0], f"rewards are sparse and {cause}")
    return MethodSchedule((first_stage, *stages[1:]))


def _has_goals(metadata: EnvMetadata) -> bool:
    return metadata.has_goals and _supports_off_policy(metadata.reader.spec)


def _make_count_based_ppo() -> OnPolicy:
    """PPO with the product of an episodic and a lifelong count bonus.

    The episodic factor suits procedural layouts, and the lifelong factor suits a fixed layout.
    """
    novelty = NoveltyProduct((EpisodicCounts(), Counts(count_exponent=0.5)))
    return OnPolicy(PPO(), Rewards(bonuses=(Bonus(novelty),)))


def _make_dense_reward_stage(metadata: EnvMetadata) -> Stage:
    agent: Agent
    reason = "plain PPO, as rewards are dense"
    has_many_dimensions = metadata.reader.spec.continuous_size >= _MIN_SAC_ACTION_SIZE
    if is_dense_control(metadata) and (has_many_dimensions or metadata.has_terminations):
        agent = make_dense_control_agent(metadata)
        cause = "actions have many dimensions" if has_many_dimensions else "episodes terminate"
        reason = f"SAC, as rewards are dense and {cause}"
    else:
        # A short horizon and more epochs outperform exploration.
        learner = PPO(learning_rate=1e-3, epochs=8, gae_lambda=0.9, entropy_weight=0.001)
        agent = OnPolicy(learner, Rewards(discount=0.98), num_envs=32)
    return Stage(agent, reason, 100_000, near_target_timeout_factor=8)


def _make_long_horizon_stages(metadata: EnvMetadata) -> list[Stage]:
    """If random actions earn only penalties, a plateau more likely means an undiscovered reward."""
    has_long_episodes = (metadata.time_limit or math.inf) > _MAX_SHORT_EPISODE_LENGTH
    if not (
        is_dense_control(metadata) and has_long_episodes and metadata.has_positive_probe_reward
    ):
        return []
    reason = "SAC with a long horizon, in case actions pay off late"
    return [Stage(make_long_horizon_agent(metadata), reason, 100_000, near_target_timeout_factor=8)]


def _make_go_explore_stages(
    metadata: EnvMetadata, restore_capability: RestoreCapability
) -> list[Stage]:
    if restore_capability.restore_method != "none":
        return [Stage(GoExplore(), "search and distillation", 150_000)]
    if not _supports_off_policy(metadata.reader.spec):
        return []
    reason = "a goal policy that returns to rare states"
    return [Stage(make_policy_based_go_explore(metadata), reason, 200_000)]


def _supports_off_policy(spec: EnvironmentSpec) -> bool:
    """Return whether the action space is a single `Discrete` or is continuous."""
    return bool(spec.action_count or not spec.discrete_sizes)


def _append_reason(stage: Stage, cause: str, timeout_steps: int | None = None) -> Stage:
    return replace(
        stage,
        reason=f"{stage.reason}, as {cause}",
        plateau_timeout_steps=timeout_steps or stage.plateau_timeout_steps,
    )
