"""Builders of the methods that plan in a finite MDP."""

from outrider.agents.tabular import TabularAgent
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.tabular.posterior import PSRL, EpistemicRisk
from outrider.tabular.ucrl import UCRL2, UCRLV


def make_ucrl_v(metadata: EnvMetadata) -> TabularAgent:
    return TabularAgent(UCRLV())


def make_ucrl2(metadata: EnvMetadata) -> TabularAgent:
    return TabularAgent(UCRL2())


def make_psrl(metadata: EnvMetadata) -> TabularAgent:
    return TabularAgent(PSRL())


def make_epistemic_risk(metadata: EnvMetadata) -> TabularAgent:
    return TabularAgent(EpistemicRisk())
