"""Evidence that an observation does not determine what happens next."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from outrider.core.types import Rollout

_MAX_REWARD_VALUES = 8  # with more, differences are taken for reward noise
# Ambiguity at fewer steps, and at fewer distinct inputs, suggests items that are collected once.
_MIN_AMBIGUOUS_FRACTION, _MIN_AMBIGUOUS_INPUTS = 0.1, 10
_MIN_EXPLAINED_VARIANCE_GAIN = 0.25
_MIN_SAMPLES_PER_COEFFICIENT = 4
_MIN_TERMINATION_COUNT, _MAX_TERMINATION_COUNT = 64, 256


@dataclass
class TerminationHistory:
    """The latest terminations of training. All fields are JSON-serializable, for checkpoints."""

    transition_hashes: list[int] = field(default_factory=list)
    is_rewarded: list[bool] = field(default_factory=list)

    def add_rollout(self, rollout: Rollout) -> None:
        outcome, count = rollout.outcome, _MAX_TERMINATION_COUNT
        indices = tuple(x[-count:] for x in np.nonzero(np.asarray(outcome.terminated)))
        observations = rollout.percept.observation, outcome.observation
        leaves = [*rollout.action, *(x[name] for x in observations for name in sorted(x))]
        rows = zip(*(np.asarray(leaf)[indices] for leaf in leaves), strict=True)
        hashes = [zlib.crc32(b"".join(value.tobytes() for value in row)) for row in rows]
        is_rewarded = (np.asarray(outcome.reward)[indices] > 0).tolist()
        self.transition_hashes = (self.transition_hashes + hashes)[-count:]
        self.is_rewarded = (self.is_rewarded + is_rewarded)[-count:]

    def has_ambiguous_rewards(self) -> bool:
        """Return whether the same final transition often has a positive reward, but not always."""
        if (count := len(self.is_rewarded)) < _MIN_TERMINATION_COUNT:
            return False
        error_counts = _count_errors(np.array(self.transition_hashes), np.array(self.is_rewarded))
        return bool(error_counts.sum() > _MIN_AMBIGUOUS_FRACTION * count)


def has_ambiguous_rewards(features: np.ndarray, rollout: Rollout) -> bool:
    """Return whether the same observation and action often give a positive reward, but not always.

    `features` [time, size] are the observations on which the actions of `rollout` were taken.
    Penalties are not evidence, since a slippery task with a rare goal has ambiguous ones too.
    """
    reward = rollout.outcome.reward[:, 0]
    # Check the counts first, so that sparse rewards need no sort of the rows.
    if (reward > 0).sum() < _MIN_AMBIGUOUS_INPUTS or len(np.unique(reward)) > _MAX_REWARD_VALUES:
        return False
    error_counts = _count_errors(np.hstack([features, _encode_actions(rollout)]), reward > 0)
    is_frequent = error_counts.sum() > _MIN_AMBIGUOUS_FRACTION * len(reward)
    return bool(is_frequent or np.count_nonzero(error_counts) >= _MIN_AMBIGUOUS_INPUTS)


def has_observed_rewards(features: np.ndarray, rollout: Rollout) -> bool:
    """Return whether each observation shows if the step before it had a positive reward."""
    is_continued = ~rollout.percept.first[1:, 0]
    next_features = features[1:][is_continued]
    is_rewarded = rollout.outcome.reward[:-1, 0][is_continued] > 0
    error_counts = _count_errors(next_features, is_rewarded)
    # Observations that rarely recur would fit any rewards.
    do_observations_recur = _MIN_SAMPLES_PER_COEFFICIENT * len(error_counts) <= len(is_rewarded)
    return do_observations_recur and not error_counts.any()


def has_hidden_velocities(features: np.ndarray, rollout: Rollout) -> bool:
    """Return whether a feature's previous change predicts its next one, and the observation not.

    Two least-squares fits predict each feature's change: one from the observation, the products of
    its features and the action, and one also from the previous change. The products let the first
    fit rotations. The test is on the median feature's gain in explained variance.
    """
    is_first = rollout.percept.first[:, 0]
    steps = 1 + np.flatnonzero(~is_first[1:-1] & ~is_first[2:])
    features = features[:, features.std(0) > 0].astype(np.float64)
    features = (features - features.mean(0)) / features.std(0)
    size, current = features.shape[1], features[steps]
    if not size or _MIN_SAMPLES_PER_COEFFICIENT * size * (size + 5) // 2 > len(steps):
        return False  # the probe is too short to fit this many features
    rows, columns = np.triu_indices(size)
    products = current[:, rows] * current[:, columns]
    inputs = np.hstack([current, products, _encode_actions(rollout)[steps]])
    change, previous_change = features[steps + 1] - current, current - features[steps - 1]
    error = _compute_unexplained_variance(inputs, change)
    history_error = _compute_unexplained_variance(np.hstack([inputs, previous_change]), change)
    return bool(np.median(error - history_error) > _MIN_EXPLAINED_VARIANCE_GAIN)


def _count_errors(inputs: np.ndarray, is_rewarded: np.ndarray) -> np.ndarray:
    """Return the errors of the best prediction of `is_rewarded`, per distinct row of `inputs`."""
    input_indices = np.unique(inputs, axis=0, return_inverse=True)[1]
    rewarded, unrewarded = (np.bincount(input_indices, x) for x in (is_rewarded, ~is_rewarded))
    return np.minimum(rewarded, unrewarded)


def _encode_actions(rollout: Rollout) -> np.ndarray:
    discrete, continuous = rollout.action.discrete[:, 0], rollout.action.continuous[:, 0]
    one_hot_actions = [column[:, None] == np.unique(column) for column in discrete.T]
    return np.hstack([*one_hot_actions, continuous])


def _compute_unexplained_variance(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return, for each column of `targets`, the fraction that a linear fit leaves."""
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    residuals = targets - inputs @ np.linalg.lstsq(inputs, targets)[0]
    return np.asarray(residuals.var(0) / (targets.var(0) + 1e-12))
