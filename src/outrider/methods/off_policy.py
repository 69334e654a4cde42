"""Builders of off-policy agents, with defaults derived from the environment's metadata."""

import math
from dataclasses import replace

from outrider.agents.off_policy import OffPolicy
from outrider.agents.replay_schedule import ReplaySchedule
from outrider.agents.reward_streams import Rewards
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Agent
from outrider.core.learner_interfaces import OffPolicyLearner
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.learners.acer import ACER
from outrider.learners.categorical_sac import CategoricalSAC
from outrider.learners.dqn import DQN
from outrider.learners.q_actor_critic import DDPG, SAC, TD3
from outrider.replay.her import HER
from outrider.replay.prioritized import Priorities


def make_off_policy_agent(learner: OffPolicyLearner, metadata: EnvMetadata) -> OffPolicy:
    return OffPolicy(learner, Rewards(select_discount(metadata)))


def select_discount(metadata: EnvMetadata) -> float:
    """Return `1 - 1 / horizon`, with `horizon = time_limit / 2.5` clipped to [10, 100].

    The horizon is shorter than an episode, because values with a short horizon converge faster.
    """
    horizon = min(max((metadata.time_limit or 1000) / 2.5, 10), 100)
    return round(1 - 1 / horizon, 3)


def has_long_horizon(agent: OffPolicy) -> bool:
    return agent.rewards.discount > 0.97


def make_acer(metadata: EnvMetadata) -> OffPolicy:
    schedule = ReplaySchedule(recent_sample_fraction=0.2)
    return replace(make_off_policy_agent(ACER(), metadata), replay_schedule=schedule)


def make_ddpg(metadata: EnvMetadata) -> OffPolicy:
    return make_off_policy_agent(DDPG(), metadata)


def make_td3(metadata: EnvMetadata) -> OffPolicy:
    return make_off_policy_agent(TD3(), metadata)


def make_sac(metadata: EnvMetadata) -> OffPolicy:
    """Return `CategoricalSAC` with 1 update per step, for tasks whose steps are expensive."""
    agent = _make_categorical_sac_agent(CategoricalSAC(width=96, critic_width=128), 1.0, metadata)
    return replace(agent, num_envs=4, rollout_size=64)


def make_dense_control_agent(metadata: EnvMetadata) -> OffPolicy:
    """Return `CategoricalSAC` with the size and update ratio that suit a fast simulator."""
    if not metadata.has_terminations:
        return _make_categorical_sac_agent(CategoricalSAC(), 0.25, metadata)
    agent = _make_categorical_sac_agent(CategoricalSAC(learning_rate=4e-3), 0.25, metadata)
    # Random episodes are short here, so fewer steps give enough of them.
    schedule = agent.replay_schedule
    schedule = replace(schedule, warmup_steps=round(0.3 * schedule.warmup_steps))
    # Terminations become rare as the policy improves, so uniform replay is slow to eliminate them.
    return replace(agent, replay_schedule=schedule, priorities=Priorities())


def make_long_horizon_agent(metadata: EnvMetadata) -> OffPolicy:
    """Return `CategoricalSAC` with a horizon of 1/3 of an episode, for delayed effects of actions.

    The n-step window and the number of atoms grow with the horizon, so that a backup still spans a
    useful part of it.
    """
    horizon = min(metadata.time_limit or 1000, 1000) / 3
    agent = _make_categorical_sac_agent(CategoricalSAC(), 0.125, metadata)
    learner = CategoricalSAC(window=math.ceil(horizon / 8), atom_count=101)
    rewards = replace(agent.rewards, discount=round(1 - 1 / horizon, 3))
    return replace(agent, learner=learner, rewards=rewards)


def _make_categorical_sac_agent(
    learner: CategoricalSAC, updates_per_step: float, metadata: EnvMetadata
) -> OffPolicy:
    discount, has_dense_reward = (
        select_discount(metadata),
        metadata.task_properties.has_dense_reward,
    )
    if metadata.has_terminations:
        # The cause of a termination precedes it by many steps, which n-step returns bridge sooner.
        learner = replace(learner, window=5)
    if has_dense_reward and metadata.has_terminations:
        # Finer atoms separate surviving from making progress, and less noise ends fewer episodes.
        learner = replace(learner, atom_count=51, value_max=1.25, entropy_deficit=0.7)
    elif has_dense_reward:
        discount = min(discount, 0.98)
    # A policy that exploits its first few episodes often settles in a local optimum.
    warmup_steps = 5 * min(metadata.time_limit or 200, 1000)
    schedule = ReplaySchedule(updates_per_step, 0.0, warmup_steps=warmup_steps)
    should_subtract_baseline = not (has_dense_reward and metadata.has_terminations)
    rewards = Rewards(discount, should_subtract_baseline=should_subtract_baseline)
    return OffPolicy(learner, rewards, replay_schedule=schedule, should_overlap_learning=True)


def make_her(metadata: EnvMetadata) -> OffPolicy:
    learner = DQN() if metadata.reader.spec.action_count else SAC()
    return add_her(make_off_policy_agent(learner, metadata), metadata.goal_distance_steps)


def apply_her(agent: Agent, metadata: EnvMetadata) -> Agent:
    if not isinstance(agent, OffPolicy):
        raise OutriderError(
            "her relabels a replay buffer, so it can only be added to dqn, acer, ddpg, td3 or sac."
        )
    is_continuous = not metadata.reader.spec.discrete_sizes
    return add_her(agent, metadata.goal_distance_steps if is_continuous else 0.0)


def add_her(agent: OffPolicy, goal_distance_steps: float = 0.0) -> OffPolicy:
    """Add HER, and retune the learner for the dense learning signal that relabeling provides.

    Continuous actions are repeated if `goal_distance_steps`, the mean distance to a goal, is large.
    """
    is_continuous, action_repeat = agent.learner.has_continuous_actions, 1
    if is_continuous:
        # 25 repeated actions should reach a goal, and each lasts at most a tenth of the horizon.
        duration = round(min(goal_distance_steps / 25, 0.1 / (1 - agent.rewards.discount)))
        action_repeat = duration if duration >= 3 else 1
    learner = agent.learner.with_her_defaults(has_long_horizon(agent), action_repeat)
    agent = replace(agent, learner=learner, hindsight=HER())
    if action_repeat > 1:
        # With such small steps, covering the (start, goal) pairs takes many samples.
        schedule = ReplaySchedule(0.15 / action_repeat, initial_updates_per_step=0.3)
        agent = replace(agent, replay_schedule=schedule, action_repeat=action_repeat)
        return replace(agent, num_envs=64, rollout_size=1024)
    if is_continuous:
        schedule = ReplaySchedule(initial_updates_per_step=1.5, decay_steps=2000)
        return replace(agent, replay_schedule=schedule)
    return agent
