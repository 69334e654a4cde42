"""Multi-armed and contextual bandit algorithms, for use in the caller's own loop."""

from outrider.bandits.kernel import ContextualGap, KernelBandit
from outrider.bandits.parametric import Bandit, ParameterizedExploration
from outrider.bandits.posteriors import Bernoulli, FiniteMDP, Normal

__all__ = [
    "Bandit",
    "Bernoulli",
    "ContextualGap",
    "FiniteMDP",
    "KernelBandit",
    "Normal",
    "ParameterizedExploration",
]
