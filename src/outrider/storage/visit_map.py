"""`VisitMap`: the contents of `visits.safetensors`."""

from typing import NamedTuple

import numpy as np


class VisitMap(NamedTuple):
    """The visited bins of a 2D histogram of states.

    Attributes:
        bin_corners: Lower corner of each bin, [bins, 2].
        visit_counts: Number of visits, [bins].
        reward_counts: Number of rewarded visits, [bins].
        first_visit_steps: Environment step of the first visit, [bins].
        bin_size: Side lengths of a bin, [2].
        goals: The most recently selected goals, [goals, 2].
        axis_labels: Names of the x and y axes.
        is_y_inverted: Whether y increases downward.
        is_projected: Whether the axes are a projection, because no coordinates are known.
    """

    bin_corners: np.ndarray
    visit_counts: np.ndarray
    reward_counts: np.ndarray
    first_visit_steps: np.ndarray
    bin_size: np.ndarray
    goals: np.ndarray
    axis_labels: tuple[str, str]
    is_y_inverted: bool
    is_projected: bool
