"""Task properties inferred from the probe rollout."""

from typing import NamedTuple

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Rollout
from outrider.envs.analysis.hidden_state import (
    has_ambiguous_rewards,
    has_hidden_velocities,
    has_observed_rewards,
)

# If at most this many features differ between starts, they are a position or a goal.
_LAYOUT_FEATURE_THRESHOLD = 12


class TaskProperties(NamedTuple):
    has_dense_reward: bool = False
    has_varied_starts: bool = False
    has_procedural_layouts: bool = False
    has_hidden_state: bool = False
    has_reward_feedback: bool = False  # rewards are ambiguous, and the next observation shows them

    @classmethod
    def from_rollout(cls, spec: EnvironmentSpec, probe_rollout: Rollout) -> TaskProperties:
        return cls(
            _has_dense_reward(probe_rollout),
            _has_varied_starts(spec, probe_rollout),
            _has_procedural_layouts(spec, probe_rollout),
            _has_hidden_state(spec, probe_rollout),
            _has_reward_feedback(spec, probe_rollout),
        )


def _has_dense_reward(probe_rollout: Rollout) -> bool:
    """Return whether nearly all rewards are positive, or the 4 modal values cover under 50%."""
    reward, terminated = probe_rollout.outcome.reward, probe_rollout.outcome.terminated
    counts = np.sort(np.unique(reward, return_counts=True)[1])
    # A reward for survival is absent from terminal steps, which are frequent with random actions.
    is_positive = (reward > 0).mean() > 0.5 and ((reward > 0) | terminated).mean() > 0.9
    return bool(is_positive or counts[-4:].sum() < reward.size / 2)


def _has_varied_starts(spec: EnvironmentSpec, probe_rollout: Rollout) -> bool:
    """Return whether a continuous feature's std at episode starts exceeds 0.5x its overall std."""
    features = _flatten_observations(spec, probe_rollout)
    is_first = probe_rollout.percept.first[:, 0]
    is_continuous = (np.diff(np.sort(features, 0), axis=0) > 0).mean(0) > 0.5
    return bool((is_continuous & (features[is_first].std(0) > 0.5 * features.std(0))).any())


def _has_procedural_layouts(spec: EnvironmentSpec, probe_rollout: Rollout) -> bool:
    """Return whether initial observations differ in layout, and not only in position."""
    initial_features = _flatten_observations(spec, probe_rollout)[probe_rollout.percept.first[:, 0]]
    has_grid = any(field.kind in ("categorical_grid", "image") for field in spec.observations)
    is_discrete = has_grid or (initial_features == initial_features.round()).all()
    varying_feature_count = (initial_features != initial_features[0]).any(0).sum()
    return bool(is_discrete and varying_feature_count > _LAYOUT_FEATURE_THRESHOLD)


def _has_hidden_state(spec: EnvironmentSpec, probe_rollout: Rollout) -> bool:
    """Return whether rewards are frequent, and the probe shows that they depend on history."""
    if spec.has_images:
        return False  # stacked frames show velocities, and never repeat
    features = _flatten_observations(spec, probe_rollout)
    return has_ambiguous_rewards(features, probe_rollout) or (
        _has_dense_reward(probe_rollout) and has_hidden_velocities(features, probe_rollout)
    )


def _has_reward_feedback(spec: EnvironmentSpec, probe_rollout: Rollout) -> bool:
    if spec.has_images:
        return False
    features = _flatten_observations(spec, probe_rollout)
    return has_ambiguous_rewards(features, probe_rollout) and has_observed_rewards(
        features, probe_rollout
    )


def _flatten_observations(spec: EnvironmentSpec, probe_rollout: Rollout) -> np.ndarray:
    observation = probe_rollout.percept.observation
    return np.hstack(
        [
            field.drop_features(observation[field.name][:, 0], field.nuisance_indices)
            for field in spec.observations
        ]
    )
