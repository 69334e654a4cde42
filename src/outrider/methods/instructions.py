"""PPO for tasks that a text specifies, and its position in the schedule of `auto`."""

from dataclasses import replace

from outrider.agents.on_policy import OnPolicy
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.bonus import Bonus
from outrider.bonuses.counts import EpisodicCounts
from outrider.core.interfaces import Component, map_components
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.learners.base import NetworkLearner
from outrider.learners.ppo import PPO
from outrider.methods.schedule import MethodSchedule, Stage


def make_instruction_ppo(metadata: EnvMetadata) -> OnPolicy:
    """Feedforward PPO with a short horizon, which limits the variance of the advantages.

    Where random actions find no reward, an episodic bonus keeps the policy from collapsing before
    the first ones, and larger batches contain enough of them. Elsewhere both slow learning.
    """
    learner = PPO(learning_rate=3e-3, epochs=2, batch_size=256, gae_lambda=0.8)
    if metadata.has_positive_probe_reward:
        return OnPolicy(learner, Rewards(discount=0.95))
    learner = replace(learner, learning_rate=2e-3, batch_size=512, entropy_weight=0.005)
    bonus = Bonus(EpisodicCounts(), weight=0.01, discount=0.9)
    return OnPolicy(learner, Rewards(discount=0.97, bonuses=(bonus,)), rollout_size=4096)


def supports_instruction_ppo(metadata: EnvMetadata) -> bool:
    """Return whether the task has varying text, discrete actions, sparse rewards and no goals."""
    spec, has_dense_reward = metadata.reader.spec, metadata.task_properties.has_dense_reward
    return bool(spec.texts) and not (spec.continuous_size or has_dense_reward or metadata.has_goals)


def add_instruction_stage(schedule: MethodSchedule, metadata: EnvMetadata) -> MethodSchedule:
    """Insert instruction PPO as the first stage if the probe found instructions.

    Other varying text is probably irrelevant, and would slow learning. The other stages then ignore
    it, unless some text is part of the state, and instruction PPO is the last.
    """
    if not supports_instruction_ppo(metadata):
        return schedule
    stage = Stage(
        make_instruction_ppo(metadata),
        "PPO conditioned on text, as the text differs between episodes",
        plateau_timeout_steps=300_000 if metadata.has_positive_probe_reward else 1_000_000,
        first_reward_timeout_steps=150_000,
        coverage_counts_as_progress=False,
    )
    if metadata.has_instructions:
        return replace(schedule, stages=(stage, *schedule.stages))
    stages = schedule.stages
    if all(field.kind != "text" for field in metadata.reader.spec.observations):
        stages = map_components(_ignore_text, stages)
    return replace(schedule, stages=(*stages, stage))


def _ignore_text(component: Component) -> Component:
    return replace(component, text_size=0) if isinstance(component, NetworkLearner) else component
