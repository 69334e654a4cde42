"""Detection of observation features that are noise or step counters.

Either kind makes every state appear novel. Noise has two tests: a feature is unpredictable in the
probe rollout, or it evolves identically under different actions from one seed. The first needs no
determinism, and only the second finds noise that drifts. All tests are conservative: a false
negative only slows learning, whereas a false positive hides a feature from the bonuses.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outrider.core.spaces import ArraySpec
from outrider.core.types import Observation, Rollout, stack_records

_MIN_STEP_COUNT = 20
_MIN_PAIRED_STEP_COUNT = 24
_QUANTILE_BIN_COUNT = 4
_MAX_FEATURE_COUNT = 2**14


def mark_nuisance_features(fields: list[ArraySpec], probe_rollout: Rollout) -> list[ArraySpec]:
    """Set `noise_indices` and `time_indices` of `fields`, unless that would mark every feature."""
    marked_fields = [_mark_field(field, probe_rollout) for field in fields]
    return marked_fields if _has_unmarked_features(marked_fields) else fields


def find_action_independent_indices(observation_pairs: list[Observation]) -> dict[str, list[int]]:
    """Return each field's flat indices of varying features that are equal in every pair.

    Each observation has 2 rows, from episodes with the same seed and different actions.
    """
    if len(observation_pairs) < _MIN_PAIRED_STEP_COUNT:
        return {}
    indices = {}
    for name, pairs in stack_records(observation_pairs).items():
        values, other_values = pairs.reshape(len(pairs), 2, -1).swapaxes(0, 1)
        is_independent = (values == other_values).all(0) & _is_varying(values[:-1], values[1:])
        indices[name] = np.flatnonzero(is_independent).tolist()
    return indices


def mark_action_independent_features(
    fields: tuple[ArraySpec, ...], action_independent_indices: dict[str, list[int]]
) -> tuple[ArraySpec, ...]:
    """Add `action_independent_indices` to each field's `noise_indices`, except `time_indices`.

    Returns `fields` unchanged if that would mark every feature.
    """

    def mark_field(field: ArraySpec) -> ArraySpec:
        indices = {*field.noise_indices, *action_independent_indices.get(field.name, [])}
        noise_indices = tuple(sorted(indices - {*field.time_indices}))
        return replace(field, noise_indices=noise_indices) if field.kind == "continuous" else field

    marked_fields = tuple(map(mark_field, fields))
    return marked_fields if _has_unmarked_features(marked_fields) else fields


def _has_unmarked_features(fields: Sequence[ArraySpec]) -> bool:
    return any(len(field.nuisance_indices) < field.size for field in fields)


def _is_varying(values: np.ndarray, next_values: np.ndarray) -> np.ndarray:
    """Return a mask [features] of those that change in over 25% of the steps."""
    return np.asarray((values != next_values).mean(0) > 0.25)


def _mark_field(field: ArraySpec, probe_rollout: Rollout) -> ArraySpec:
    if field.kind != "continuous" or field.size > _MAX_FEATURE_COUNT:
        return field
    is_active = ~probe_rollout.outcome.done.ravel()
    values, next_values = (
        record.observation[field.name].reshape(len(is_active), -1)[is_active].astype(np.float64)
        for record in (probe_rollout.percept, probe_rollout.outcome)
    )
    if len(values) < _MIN_STEP_COUNT:
        return field
    discrete, continuous = (part[:, 0][is_active] for part in probe_rollout.action)
    is_noise, overall_std = np.zeros(field.size, bool), next_values.std(0)
    action_groups = [np.ones(len(values), bool)] if not discrete.size else []
    action_groups += [
        column == action_value for column in discrete.T for action_value in np.unique(column)
    ]
    for step_mask in action_groups:
        if step_mask.sum() >= _MIN_STEP_COUNT:
            is_noise |= _find_resampled_features(
                values[step_mask], next_values[step_mask], continuous[step_mask], overall_std
            )
    delta = next_values - values
    is_time = (delta[0] != 0) & np.isclose(delta, delta[0], rtol=1e-2, atol=0).all(0)
    noise_indices, time_indices = (
        tuple(np.flatnonzero(mask).tolist()) for mask in (is_noise, is_time)
    )
    return replace(field, noise_indices=noise_indices, time_indices=time_indices)


def _find_resampled_features(
    values: np.ndarray, next_values: np.ndarray, action: np.ndarray, overall_std: np.ndarray
) -> np.ndarray:
    """Return a mask [features] of those that neither their previous value nor `action` predicts.

    `values` and `next_values` are [steps, features], `action` is [steps, continuous_size], and
    `overall_std` is each feature's standard deviation over all actions.
    """
    # Regress on quantile bins instead of linearly, since an angle that wraps around is nonlinear.
    bin_edges = np.quantile(values, np.arange(1, _QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT, 0)
    bin_indices = (values[:, None] > bin_edges).sum(1)
    residual = next_values.copy()
    for bin_index in range(_QUANTILE_BIN_COUNT):
        is_in_bin = bin_indices == bin_index
        residual -= is_in_bin * (next_values * is_in_bin).sum(0) / np.maximum(is_in_bin.sum(0), 1)
    residual -= action @ np.linalg.lstsq(action, residual)[0]
    parameter_count = _QUANTILE_BIN_COUNT + action.shape[1]
    residual_variance = (residual**2).sum(0) / max(len(residual) - parameter_count, 1)
    is_unpredictable = residual_variance > 0.8 * next_values.var(0, ddof=1)
    has_full_spread = next_values.std(0) > 0.5 * overall_std
    is_resampled = is_unpredictable & has_full_spread & _is_varying(values, next_values)
    # An egocentric view is equally unpredictable as the agent turns. Unlike noise, its values recur
    # and its features are correlated.
    candidates = next_values[:, is_resampled]
    has_repeats = len({row.tobytes() for row in candidates}) < 0.95 * len(candidates)
    if has_repeats or is_resampled.sum() <= 1:
        return is_resampled & (not has_repeats)
    correlations = np.corrcoef(candidates[:, :256], rowvar=False)
    correlations -= np.eye(len(correlations))
    return is_resampled & (np.median(np.abs(correlations).max(0)) < 4 / np.sqrt(len(candidates)))
