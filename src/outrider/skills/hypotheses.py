"""Statistical tests of what controls an object, based on its observed motion."""

from typing import NamedTuple

import numpy as np

from outrider.core.interfaces import Component
from outrider.core.validation import Fraction, PositiveFloat, PositiveInt


class HypothesisTestConfig(Component):
    """Settings of HyPE's hypothesis tests.

    Attributes:
        reach: Contact radius. None means `contact_radius_factor` times the median speed of the
            causing object.
        contact_radius_factor: The default contact radius, in units of that speed.
        min_probability_margin: P(motion | action) - P(motion | other actions) above which an action
            determines a motion.
        min_action_samples: Transitions that are needed to test an action.
        min_contact_fraction: Fraction of an effect's occurrences that must be in contact.
        significance_level: Of the contact test, after a Bonferroni correction for the number of the
            object's velocity change bins.
    """

    reach: PositiveFloat | None = None
    contact_radius_factor: PositiveFloat = 3.0
    min_probability_margin: Fraction = 0.4
    min_action_samples: PositiveInt = 20
    min_contact_fraction: Fraction = 0.75
    significance_level: Fraction = 1e-3


class ObjectTransitions(NamedTuple):
    """A batch of transitions. Positions and velocities are [steps, objects, dimensions]."""

    position: np.ndarray  # before the step
    velocity: np.ndarray
    next_velocity: np.ndarray
    action: np.ndarray  # [steps]

    def compute_median_speed(self, object_index: int) -> float:
        """Return the median of the object's nonzero speeds, or 1 if it never moves."""
        speeds = np.linalg.norm(self.next_velocity[:, object_index], axis=-1)
        return float(np.median(speeds[speeds > 0])) if speeds.any() else 1.0


class ContactHypothesis(NamedTuple):
    """The hypothesis that one object changes another's velocity within `contact_radius`."""

    cause_index: int
    object_index: int
    contact_radius: float
    median_speed: float  # of the affected object
    effects: np.ndarray  # [effects, dimensions]: binned velocity changes, most frequent first
    p_value: float

    def compute_velocity_changes(self, transitions: ObjectTransitions) -> np.ndarray:
        """Return changes [steps, dimensions] in bins of `median_speed` / 2; 0 without contact."""
        changes = _discretize_velocity_changes(transitions, self.object_index, self.median_speed)
        return np.asarray(self.is_in_contact(transitions)[:, None] * changes)

    def is_in_contact(self, transitions: ObjectTransitions) -> np.ndarray:
        relative_position = (
            transitions.position[:, self.object_index] - transitions.position[:, self.cause_index]
        )
        return np.linalg.norm(relative_position, axis=-1) <= self.contact_radius


def find_action_effects(
    transitions: ObjectTransitions, object_index: int, config: HypothesisTestConfig
) -> dict[int, np.ndarray]:
    """Map each action that determines the object's velocity, or else its change, to that value.

    Returns an empty dictionary unless at least 2 actions do so.
    """
    next_velocity = transitions.next_velocity[:, object_index]
    median_speed = transitions.compute_median_speed(object_index)
    action_masks = transitions.action == (actions := np.unique(transitions.action))[:, None]
    for motion in (next_velocity, next_velocity - transitions.velocity[:, object_index]):
        bins, bin_indices = np.unique(
            np.round(2 * motion / median_speed), axis=0, return_inverse=True
        )
        bin_counts = np.array(
            [np.bincount(bin_indices[mask], minlength=len(bins)) for mask in action_masks]
        )
        action_counts = action_masks.sum(-1, keepdims=True)
        other_action_counts = np.maximum(action_counts.sum() - action_counts, 1)
        other_action_probabilities = (bin_counts.sum(0) - bin_counts) / other_action_counts
        margins = bin_counts / action_counts - other_action_probabilities
        margins *= action_counts >= config.min_action_samples
        controlled_bins = np.flatnonzero(margins.max(0) > config.min_probability_margin)
        effects = {
            int(actions[margins[:, bin_index].argmax()]): bins[bin_index] * median_speed / 2
            for bin_index in controlled_bins
        }
        if len(effects) > 1:
            return effects
    return {}


def find_contact_hypothesis(
    transitions: ObjectTransitions,
    cause_index: int,
    object_index: int,
    config: HypothesisTestConfig,
) -> ContactHypothesis | None:
    """Return the hypothesis that the cause changes the object's velocity, or None if rejected.

    Its effects are the velocity changes that occur in contact for at least `min_contact_fraction`
    of their occurrences. At least one must be significant in a Bonferroni-corrected binomial test.
    """
    from scipy.special import bdtrc

    cause_speed = transitions.compute_median_speed(cause_index)
    contact_radius = float(config.reach or config.contact_radius_factor * cause_speed)
    median_speed = transitions.compute_median_speed(object_index)
    hypothesis = ContactHypothesis(
        cause_index, object_index, contact_radius, median_speed, np.zeros(0), 1.0
    )
    is_in_contact = hypothesis.is_in_contact(transitions)
    changes = _discretize_velocity_changes(transitions, object_index, median_speed)
    bins, bin_indices = np.unique(changes, axis=0, return_inverse=True)
    bin_counts = np.bincount(bin_indices)
    contact_counts = np.bincount(bin_indices[is_in_contact], minlength=len(bins))
    effect_bins = np.flatnonzero(
        bins.any(-1) & (contact_counts >= config.min_contact_fraction * bin_counts)
    )
    p_values = bdtrc(contact_counts - 1, bin_counts, is_in_contact.mean())[effect_bins] * len(bins)
    if not effect_bins.size or p_values.min() > config.significance_level:
        return None
    return hypothesis._replace(
        effects=bins[effect_bins[np.argsort(-bin_counts[effect_bins])]], p_value=p_values.min()
    )


def _discretize_velocity_changes(
    transitions: ObjectTransitions, object_index: int, median_speed: float
) -> np.ndarray:
    changes = transitions.next_velocity[:, object_index] - transitions.velocity[:, object_index]
    return np.asarray(np.round(2 * changes / median_speed))
