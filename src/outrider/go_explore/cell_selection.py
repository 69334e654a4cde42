"""Selection weights for the cells that exploration rollouts start from."""

import math
from typing import Literal

import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component
from outrider.core.validation import Discount, Fraction, NonNegativeFloat, PositiveFloat
from outrider.go_explore.archive import HIGHEST_RETURN, SHORTEST, CellArchive


class CellSelector(Component):
    """Settings of the distribution over the cells to restore.

    With `by="counts"`, a cell has weight (visits * (1 + selections))^-count_exponent. The
    Go-Explore paper uses (1 + visits)^-1/2.

    With `by="novelty"`, a region has weight (region_prior_steps + steps)^-focus, where `steps`
    counts exploration steps from the region and is halved at each new cell. The region's weight is
    divided among its cells by their count weights. When no cell is rare, the term exp(depth * d) /
    (1 + selections)^2 dominates, where d is 0 at the region's shortest trajectory and 1 at its
    longest: the cell before a bottleneck has many visits, but is still the best start.

    Greedy selections use separate counts, which reset when a cell's score increases. Resetting all
    counts would re-explore the known cells after each small reward, and leave no steps for new
    ones.

    Attributes:
        by: Weighting scheme, `"novelty"` or `"counts"`.
        count_exponent: Exponent of the count weight.
        focus: Exponent of the preference for regions with few exploration steps.
        depth: Strength of the preference for a region's most distant cells.
        greed: Fraction of the selections that prefer high scores.
        score_temperature: Greedy weights are multiplied by exp((score / best_score - 1) /
            score_temperature).
        all_tried_visit_factor: Multiplier of the visit count of a cell with no untried action.
        region_prior_steps: Added to the step count of every region.
        depth_weight: Total weight of the depth term in a region. A cell with 1 visit has weight 1.
        novelty_split: Relative weights of a cell's shortest, highest-return and most recent
            trajectories in the selections that are not greedy.
        greedy_split: The same weights for the greedy selections.
        eviction_fraction: Fraction of the cells, those with the lowest weights, that a full archive
            evicts.
    """

    by: Literal["novelty", "counts"] = "novelty"
    count_exponent: NonNegativeFloat = 1.5
    focus: NonNegativeFloat = 3.0
    depth: NonNegativeFloat = 4.0
    greed: Fraction = 0.5
    score_temperature: PositiveFloat = 0.1
    all_tried_visit_factor: PositiveFloat = 30.0
    region_prior_steps: PositiveFloat = 100.0
    depth_weight: NonNegativeFloat = 0.03
    novelty_split: tuple[NonNegativeFloat, ...] = (0.3, 0.2, 0.5)
    greedy_split: tuple[NonNegativeFloat, ...] = (0.0, 0.35, 0.65)
    eviction_fraction: Discount = 0.25

    def __check_init__(self) -> None:
        for name in ("novelty_split", "greedy_split"):
            if len(split := getattr(self, name)) != 3 or not any(split):
                raise OutriderError(f"{name} must be 3 weights that are not all 0, not {split}.")

    def compute_weights(self, archive: CellArchive) -> np.ndarray:
        """Return selection probabilities [cells, 3], one per stored trajectory, that sum to 1."""
        novelty_weights = self._compute_cell_weights(archive, SHORTEST)
        greedy_weights = self._compute_cell_weights(archive, HIGHEST_RETURN)
        scores = archive.scores[: len(archive)]
        if (best_score := scores.max()) > 0:
            greedy_weights *= np.exp((scores / best_score - 1) / self.score_temperature)
        mixture = [
            fraction / weights.sum() * np.array(split) / math.fsum(split)
            for fraction, weights, split in (
                (1 - self.greed, novelty_weights, self.novelty_split),
                (self.greed, greedy_weights, self.greedy_split),
            )
        ]
        return np.column_stack([novelty_weights, greedy_weights]) @ mixture

    def _compute_cell_weights(self, archive: CellArchive, trajectory_kind: int) -> np.ndarray:
        cell_count = len(archive)
        visit_counts = archive.visit_counts[:cell_count, trajectory_kind]
        selection_counts = 1 + archive.selection_counts[:cell_count, trajectory_kind]
        visit_factor = np.where(
            archive.is_action_untried[:cell_count].any(-1), 1, self.all_tried_visit_factor
        )
        effective_counts = visit_counts * visit_factor * selection_counts
        weights: np.ndarray = effective_counts**-self.count_exponent
        if self.by == "counts":
            return weights
        region_indices = archive.region_indices[:cell_count]
        region_count = len(archive.region_index_by_key)
        region_step_counts = archive.region_step_counts[:region_count, trajectory_kind]
        relative_depths = _rescale_by_group(
            archive.lengths[:cell_count, trajectory_kind], region_indices
        )
        depth_weights = np.exp(self.depth * relative_depths) / selection_counts**2
        weights += self.depth_weight * _normalize_by_group(depth_weights, region_indices)
        region_weights = (self.region_prior_steps + region_step_counts) ** -self.focus
        fractions = _normalize_by_group(weights, region_indices)
        return fractions * region_weights[region_indices]


def _normalize_by_group(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.asarray(weights / np.bincount(groups, weights)[groups])


def _rescale_by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Rescale `values` to 0 at each group's minimum and 1 at its maximum."""
    group_min, group_max = np.full(groups.max() + 1, np.inf), np.full(groups.max() + 1, -np.inf)
    np.minimum.at(group_min, groups, values)
    np.maximum.at(group_max, groups, values)
    return np.asarray((values - group_min[groups]) / np.maximum(group_max - group_min, 1)[groups])
