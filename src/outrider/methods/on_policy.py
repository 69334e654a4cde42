"""Builders of the PPO-based methods, and the modifier that makes PPO recurrent."""

from dataclasses import replace

from outrider.agents.bonus_schedule import BonusWeightSchedule
from outrider.agents.on_policy import OnPolicy
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.bonus import Bonus, NoveltyProduct
from outrider.bonuses.counts import Counts, EpisodicCounts
from outrider.bonuses.etd import ETD
from outrider.bonuses.normalizers import OptimisticPPONormalizer, ReturnNormaliser
from outrider.bonuses.trajectory_replay import TrajectoryReplay
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Agent
from outrider.curricula.base import CurriculumAgent
from outrider.curricula.gene import GENE
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.learners.ppo import PPO


def make_ppo(metadata: EnvMetadata) -> OnPolicy:
    return make_control_ppo(metadata) if is_dense_control(metadata) else OnPolicy(PPO())


def is_dense_control(metadata: EnvMetadata) -> bool:
    """Return whether the task has dense rewards, continuous actions and no images."""
    spec = metadata.reader.spec
    has_dense_reward = metadata.task_properties.has_dense_reward
    return has_dense_reward and bool(spec.continuous_size) and not spec.has_images


def make_control_ppo(metadata: EnvMetadata) -> OnPolicy:
    """PPO with the usual architecture for continuous control, and long rollouts."""
    learner = PPO(
        learning_rate=5e-4,
        epochs=10,
        batch_size=256,
        entropy_weight=0.0,
        activation="tanh",
        has_separate_critic=True,
    )
    rewards = Rewards(should_subtract_baseline=not metadata.has_terminations)
    return OnPolicy(learner, rewards, num_envs=16)


def make_etd(metadata: EnvMetadata) -> OnPolicy:
    """Recurrent PPO that rewards first visits by temporal distance from the episode's states."""
    novelty = NoveltyProduct((ETD(), EpisodicCounts()))
    # Distances are learned within a rollout, so use few environments and many steps in each.
    learner = PPO(learning_rate=1e-3, recurrent=True, entropy_weight=0.003)
    return OnPolicy(learner, Rewards(bonuses=(Bonus(novelty, weight=0.03),)), 32, rollout_size=4096)


def make_optimistic_ppo(
    metadata: EnvMetadata, discount: float = 0.99, beta: float = 1 / 3
) -> OnPolicy:
    """Maximize `return + 2 * beta * sqrt(uncertainty)` (Imagawa et al., 2019).

    `beta` is the standard deviation of the reward of one visit. Returns are scaled by the largest
    return so far, which for a noisy reward is about 3 standard deviations.
    """
    uncertainty = Bonus(
        Counts(count_exponent=1.0), OptimisticPPONormalizer(), weight=beta, discount=discount**2
    )
    return OnPolicy(PPO(), Rewards(discount, (uncertainty,), BonusWeightSchedule(boost_factor=1.0)))


def make_trajectory_replay(estimator: TrajectoryReplay = TrajectoryReplay()) -> OnPolicy:
    """PPO with trajectory-replay rewards, which are not centered because their sign matters."""
    bonus = Bonus(estimator, ReturnNormaliser(should_center=False))
    return OnPolicy(PPO(waves=True), Rewards(bonuses=(bonus,)), num_envs=64)


def make_default_trajectory_replay(metadata: EnvMetadata) -> OnPolicy:
    return make_trajectory_replay()


def make_gene(metadata: EnvMetadata) -> CurriculumAgent:
    return CurriculumAgent(GENE(), OnPolicy(PPO(), num_envs=64))


def apply_recurrence(agent: Agent, metadata: EnvMetadata) -> Agent:
    if not (isinstance(agent, OnPolicy) and isinstance(agent.learner, PPO)):
        raise OutriderError(
            "recurrent can only be added to ppo. The recurrent off-policy methods are ngu "
            "and agent57."
        )
    return replace(agent, learner=replace(agent.learner, recurrent=True))
