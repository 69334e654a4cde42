"""Builders of Novelty-Pursuit and the methods that differ from it only in the goal sampler."""

from dataclasses import replace

from outrider.agents.goal_conditioned import GoalPolicy, ShortHorizonHER
from outrider.agents.replay_schedule import ReplaySchedule
from outrider.agents.return_then_explore import RepeatedRandomPolicy, ReturnThenExplore
from outrider.core.errors import OutriderError
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import CELL_KEY
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.goals.embedding import TemporalEmbedding
from outrider.goals.goal_space import GoalSpace
from outrider.goals.samplers import MEGA, GoalSampler, NoveltyQueue, SkewFit
from outrider.goals.subgoal_archive import SubgoalArchive
from outrider.learners.dqn import DQN
from outrider.learners.q_actor_critic import DDPG
from outrider.methods.off_policy import add_her, has_long_horizon, make_off_policy_agent
from outrider.replay.cell_uniform import CellUniformSampler
from outrider.replay.her import HER
from outrider.replay.top_return import TopReturnSampler

_DEFAULT_GOAL_SAMPLER = NoveltyQueue()


def make_novelty_pursuit(
    metadata: EnvMetadata, goal_sampler: GoalSampler = _DEFAULT_GOAL_SAMPLER
) -> ReturnThenExplore:
    """Reach the most novel visited state, then take random actions (Li and Chen, 2020)."""
    learner = _make_learner(metadata.reader.spec)
    task_agent = make_off_policy_agent(learner, metadata)
    if has_long_horizon(task_agent):
        learner = replace(learner, weight_decay=0.2)
        goal_policy = GoalPolicy(
            learner,
            hindsight=HER(relabelled=0.5),
            samplers=(CellUniformSampler(0.75),),
            use_proposed_goals=True,
        )
        task_agent = replace(task_agent, samplers=(CellUniformSampler(0.5),))
        agent = ReturnThenExplore(goal_sampler, goal_policy, task_agent)
    else:
        # A short horizon needs no periodic features, and leaves time for more updates and more goal
        # attempts.
        learner = replace(learner, waves=False, learning_rate=2e-3)
        task_learner = replace(learner, imitation=3.0) if isinstance(learner, DDPG) else learner
        task_agent = replace(
            task_agent,
            learner=replace(task_learner, window=1),
            replay_schedule=ReplaySchedule(0.25),
            samplers=(TopReturnSampler(0.15),),
        )
        goal_policy = GoalPolicy(learner, discount=task_agent.rewards.discount)
        agent = ReturnThenExplore(
            goal_sampler,
            goal_policy,
            task_agent,
            RepeatedRandomPolicy(duration_steps=8),
            goal_timeout_steps=5,
        )
    if metadata.goal_reward_function:
        # No action repeat: the task policy alternates with other policies.
        return replace(agent, exploit=add_her(task_agent))
    return agent


def make_skew_fit(metadata: EnvMetadata) -> ReturnThenExplore:
    return make_novelty_pursuit(metadata, SkewFit())


def make_mega(metadata: EnvMetadata) -> ReturnThenExplore:
    return make_novelty_pursuit(metadata, MEGA())


def make_policy_based_go_explore(metadata: EnvMetadata) -> ReturnThenExplore:
    """Return to a rare cell through a sequence of subgoals, then explore (Ecoffet et al., 2021)."""
    # User-defined cells may be many steps wide, so the next cell is a sufficient subgoal.
    subgoal_distance, max_goal_offset, discount = (
        (1, 24, 0.9) if metadata.reader.spec.get_extra_field(CELL_KEY) else (4, 12, 0.8)
    )
    agent = make_novelty_pursuit(metadata, SubgoalArchive(subgoal_distance))
    assert isinstance(agent.travel, GoalPolicy)
    relabeler = ShortHorizonHER(relabelled=0.7, max_goal_offset=max_goal_offset)
    goal_policy = replace(
        agent.travel, hindsight=relabeler, discount=discount, use_proposed_goals=False
    )
    # A learned goal space must distinguish subgoals, especially recently discovered ones.
    embedding = TemporalEmbedding(dimensions=12, learning_rate=1e-3, cell_uniform_fraction=0.9)
    return replace(agent, travel=goal_policy, goal_space=GoalSpace(embedding=embedding))


def _make_learner(spec: EnvironmentSpec) -> DQN | DDPG:
    if spec.action_count:
        return DQN(width=64, waves=True)
    if spec.discrete_sizes:
        raise OutriderError(
            "A goal policy is trained off-policy, which requires a single Discrete action "
            "space or continuous actions. Use method auto, which supports any action space."
        )
    return DDPG(window=3, policy_delay=2, waves=True)
