"""Construction of bonuses from their names."""

from dataclasses import replace

from outrider.agents.off_policy import OffPolicy
from outrider.agents.on_policy import OnPolicy
from outrider.bonuses.bonus import Bonus, NoveltyProduct
from outrider.bonuses.counts import EpisodicCounts
from outrider.bonuses.dynamics import RIDEImpact
from outrider.bonuses.normalizers import Standardiser
from outrider.bonuses.rnd import NoveltyDifference
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Agent, Measure
from outrider.methods.registry import parse_bonus_name


def parse_novelty_estimator(name: str) -> Measure:
    """Return the estimator for a name such as `rnd`, or for a product such as `e3b*rnd`."""
    factors: tuple[Measure, ...] = tuple(spec.load_builder()() for spec in parse_bonus_name(name))
    return NoveltyProduct(factors) if len(factors) > 1 else factors[0]


def make_bonus(name: str) -> Bonus:
    """Return the named bonus, standardized unless every factor has a stable scale."""
    estimator = parse_novelty_estimator(name)
    has_stable_scale = all(spec.has_stable_scale for spec in parse_bonus_name(name))
    return Bonus(estimator) if has_stable_scale else Bonus(estimator, Standardiser())


def add_bonus(agent: Agent, name: str) -> Agent:
    if not isinstance(agent, OnPolicy | OffPolicy):
        raise OutriderError(f"The bonus {name!r} requires a learner, as in ppo+rnd.")
    bonuses = (*agent.rewards.bonuses, make_bonus(name))
    return replace(agent, rewards=replace(agent.rewards, bonuses=bonuses))


def make_ride() -> Measure:
    return NoveltyProduct((RIDEImpact(), EpisodicCounts(is_first_visit_only=False)))


def make_noveld() -> Measure:
    return NoveltyProduct((NoveltyDifference(), EpisodicCounts()))
