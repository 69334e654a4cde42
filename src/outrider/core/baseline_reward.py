"""The reward of an ordinary step, against which other rewards are measured."""

import numpy as np

from outrider.core.types import Rollout


def compute_baseline_reward(probe_rollout: Rollout) -> float:
    """Return the median reward of `probe_rollout`, or 0 if over 25% of its rewards are 0."""
    reward = probe_rollout.outcome.reward
    return 0.0 if (reward == 0).mean() > 0.25 else float(np.median(reward))
