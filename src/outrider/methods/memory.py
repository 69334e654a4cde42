"""PPO for tasks with hidden state, and its positions in the schedule of `auto`."""

from dataclasses import replace

from outrider.agents.on_policy import OnPolicy
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.bonus import Bonus
from outrider.bonuses.counts import EpisodicCounts
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.learners.ppo import PPO
from outrider.methods.schedule import MethodSchedule, Stage

_MAX_HISTORY_SIZE = 512  # inputs
# Symbols must be recalled exactly. Continuous features are correlated over time, and a long history
# of them slows learning.
_SYMBOL_HISTORY_LENGTH, _CONTINUOUS_HISTORY_LENGTH = 64, 8


def make_memory_ppo(metadata: EnvMetadata) -> OnPolicy:
    """Recurrent PPO for frequent rewards, with gradients that reach 256 steps back."""
    learner = _make_learner(metadata)
    if not metadata.task_properties.has_dense_reward:
        # Rewards that grade single actions are only noise in the advantages of earlier ones.
        learner = replace(learner, gae_lambda=0.6)
    return OnPolicy(learner, Rewards(discount=0.98), num_envs=8)


def make_noisy_reward_memory_ppo(metadata: EnvMetadata) -> OnPolicy:
    """Recurrent PPO for rewards that are random, and must be averaged over an episode.

    Each update covers many episodes. It has no input history, which would be mostly noise.
    """
    learner = replace(
        _make_learner(metadata),
        gae_lambda=0.6,
        entropy_weight=0.003,
        use_previous_reward=not metadata.task_properties.has_reward_feedback,
        history_length=0,
    )
    return OnPolicy(learner, Rewards(discount=0.9), num_envs=64, rollout_size=4096)


def make_sparse_memory_ppo(metadata: EnvMetadata) -> OnPolicy:
    """Recurrent PPO for a final reward. Its episodic bonus makes it look for the cue."""
    learner = replace(_make_learner(metadata), use_episode_maximum=True, entropy_weight=0.02)
    bonus = Bonus(EpisodicCounts(), weight=0.03, discount=0.9)
    return OnPolicy(learner, Rewards(discount=0.98, bonuses=(bonus,)), num_envs=64)


def add_memory_stages(schedule: MethodSchedule, metadata: EnvMetadata) -> MethodSchedule:
    """Start with memory if the probe shows hidden state, or else add it for when training does."""
    properties = metadata.task_properties
    if properties.has_hidden_state:
        reason = "recurrent PPO, as the current observation does not determine what follows"
        stages = [_make_stage(make_memory_ppo(metadata), reason)]
        if properties.has_reward_feedback:
            reason = "recurrent PPO, as observations report rewards that it cannot predict"
            stages.insert(0, _make_stage(make_noisy_reward_memory_ppo(metadata), reason))
        elif not properties.has_dense_reward:
            # Not the first stage, because the user must pass this policy each reward.
            reason = "recurrent PPO that also observes the previous reward"
            stages.append(_make_stage(make_noisy_reward_memory_ppo(metadata), reason))
        return replace(schedule, stages=(*stages, *schedule.stages))
    if metadata.has_instructions or metadata.reader.spec.has_images:
        return schedule
    if properties.has_dense_reward:
        # Noise can hide the evidence from the probe. A plateau with terminations suggests missing
        # information more than missing exploration.
        reason = "recurrent PPO, in case the current observation is not sufficient"
        stages = list(schedule.stages)
        stage_index = 1 if metadata.has_terminations else len(stages)
        stages.insert(stage_index, _make_stage(make_memory_ppo(metadata), reason))
        return replace(schedule, stages=tuple(stages))
    stage = Stage(
        make_sparse_memory_ppo(metadata),
        "recurrent PPO, as the same last step is rewarded only sometimes",
        plateau_timeout_steps=1_000_000,
        coverage_counts_as_progress=False,
        requires_hidden_state=True,
    )
    return replace(schedule, stages=(*schedule.stages, stage))


def _make_stage(agent: OnPolicy, reason: str) -> Stage:
    return Stage(agent, reason, near_target_timeout_factor=8)


def _make_learner(metadata: EnvMetadata) -> PPO:
    fields = metadata.reader.spec.observations
    input_size = sum(sum(x.counts) if x.kind == "discrete" else x.size for x in fields)
    history_length = 0
    if all(field.kind in ("discrete", "continuous") for field in fields):
        is_symbolic = all(field.kind == "discrete" for field in fields)
        max_length = _SYMBOL_HISTORY_LENGTH if is_symbolic else _CONTINUOUS_HISTORY_LENGTH
        history_length = min(max_length, _MAX_HISTORY_SIZE // input_size)
    return PPO(
        depth=1,
        gae_lambda=0.9,
        recurrent=True,
        recurrent_layer="linear",
        max_sequence_length=256,
        use_previous_action=True,
        history_length=history_length,
    )
