"""Builders of Never Give Up and Agent57."""

from dataclasses import replace

from outrider.agents.bonus_schedule import BonusWeightSchedule
from outrider.agents.meta_controller import MetaControllerAgent
from outrider.agents.off_policy import OffPolicy
from outrider.agents.replay_schedule import ReplaySchedule
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.bonus import Bonus
from outrider.bonuses.encoders import InverseDynamics
from outrider.bonuses.model_training import OptimizerConfig
from outrider.bonuses.ngu import NeverGiveUp
from outrider.bonuses.normalizers import ReturnNormaliser
from outrider.core.interfaces import Measure
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.learners.r2d2 import R2D2
from outrider.methods.off_policy import select_discount
from outrider.replay.prioritized import Priorities

NGU_ENCODER = InverseDynamics(
    stillness=0.1, optimizer=OptimizerConfig(learning_rate=2e-3, batch_size=64)
)
_DEFAULT_LEARNER, _DEFAULT_NOVELTY = R2D2(waves=True), NeverGiveUp(NGU_ENCODER, kernel_epsilon=0.01)


def make_ngu(
    discount: float = 0.99, learner: R2D2 = _DEFAULT_LEARNER, novelty: Measure = _DEFAULT_NOVELTY
) -> OffPolicy:
    """A policy family with graded weights of an episodic novelty bonus (Badia et al., 2020)."""
    # The returned policy has bonus weight 0, so an uncentered bonus, which rewards survival, cannot
    # make it delay termination.
    bonus = Bonus(novelty, ReturnNormaliser(should_center=False), 0.3, min(discount, 0.95))
    return OffPolicy(
        learner,
        Rewards(discount, (bonus,), BonusWeightSchedule(boost_factor=1.0)),
        replay_schedule=ReplaySchedule(updates_per_step=0.02, initial_updates_per_step=0.1),
        priorities=Priorities(
            priority_exponent=0.9, importance_exponent=0.6, stride=learner.window // 2
        ),
        num_envs=32,
        rollout_size=512,
    )


def make_default_ngu(metadata: EnvMetadata) -> OffPolicy:
    return make_ngu(select_discount(metadata))


def make_agent57(metadata: EnvMetadata) -> MetaControllerAgent:
    learner = replace(_DEFAULT_LEARNER, use_split_networks=True)
    return MetaControllerAgent(make_ngu(select_discount(metadata), learner))
