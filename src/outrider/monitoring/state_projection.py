"""Mapping of steps to 2-D points: by true coordinates if available, else by a linear projection."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from outrider.core.spaces import ArraySpec, EnvironmentSpec
from outrider.core.types import (
    ACHIEVED_GOAL_KEY,
    CELL_KEY,
    GOAL_KEY,
    Observation,
    Rollout,
    StepResult,
)
from outrider.envs.positions import PositionReader

_POSITION_FIELD_NAMES = (ACHIEVED_GOAL_KEY, "position", "pos", "agent_pos", "agent", "xy")
_MAX_PROJECTED_FEATURES = 256


@dataclass(frozen=True)
class StateProjection:
    kind: Literal["position", "coordinates", "one-hot", "state", "projection"]
    axis_labels: tuple[str, str]
    is_y_inverted: bool = False  # whether y increases downward, like the row index of a grid
    columns: tuple[tuple[str, np.ndarray], ...] = ()  # (field name, flat feature indices)
    matrix: np.ndarray | None = None  # [feature_count, 2]
    grid_width: int = 1  # row length, for the kinds that map one index to a grid position

    @classmethod
    def from_probe(
        cls, spec: EnvironmentSpec, probe_rollout: Rollout, position_reader: PositionReader | None
    ) -> StateProjection:
        """Choose a projection for `spec`, using the random-policy `probe_rollout`."""
        observations = {
            name: values.reshape(len(values), -1)
            for name, values in probe_rollout.outcome.observation.items()
        }
        if goal_field := spec.get_extra_field(GOAL_KEY):
            return _make_coordinate_projection(
                [(goal_field, index) for index in range(min(goal_field.size, 2))]
            )
        if position_reader:
            x_label, y_label = position_reader.info_keys or ("x", "y")
            return cls("position", (x_label, y_label), is_y_inverted=not position_reader.info_keys)
        for field in spec.observations:
            if field.name.rpartition("/")[2] in _POSITION_FIELD_NAMES and field.size in (2, 3):
                return _make_coordinate_projection([(field, 0), (field, 1)])
        cell_field = spec.get_extra_field(CELL_KEY)
        fields = (cell_field,) if cell_field else spec.observations
        if len(fields) == 1 and (
            projection := _make_index_projection(fields[0], observations[fields[0].name])
        ):
            return projection
        # Skip a cell's first feature, which is a hash of the others.
        feature_indices = {
            field: np.setdiff1d(range(field is cell_field, field.size), field.nuisance_indices)
            for field in fields
        }
        if sum(map(len, feature_indices.values())) <= 2:
            return _make_coordinate_projection(
                [(field, int(index)) for field in fields for index in feature_indices[field]]
            )
        return _make_pca_projection(feature_indices, observations)

    def __call__(self, step_result: StepResult) -> np.ndarray:
        """Return points [step_count, 2] for any leading axes, with NaN where there is no point."""
        if self.kind == "position":
            return np.reshape(step_result.position, (-1, 2))
        return self.project_observations(step_result.observation, step_result.reward.size)

    def can_project(self, observation: Observation) -> bool:
        return bool(self.columns) and all(name in observation for name, _ in self.columns)

    def project_observations(self, observation: Observation, batch_size: int) -> np.ndarray:
        if self.kind == "one-hot":
            rows = observation[self.columns[0][0]].reshape(batch_size, -1)
            hot_index = rows.argmax(1)
            index = np.where(rows[np.arange(batch_size), hot_index] > 0, hot_index, np.nan)
        else:
            rows = _gather_features(observation, self.columns, batch_size)
            if self.matrix is not None:
                return np.asarray(rows @ self.matrix)
            index = rows[:, 0]
        return np.column_stack([index % self.grid_width, index // self.grid_width])


def _make_coordinate_projection(features: list[tuple[ArraySpec, int]]) -> StateProjection:
    names = [
        field.name.lstrip("@") + (f"[{index}]" if field.size > 1 else "")
        for field, index in features
    ]
    columns = tuple((field.name, np.array([index])) for field, index in features)
    return StateProjection(
        "coordinates", (names[0], [*names, ""][1]), False, columns, np.eye(len(features), 2)
    )


def _make_index_projection(field: ArraySpec, rows: np.ndarray) -> StateProjection | None:
    """Return a projection for a scalar state index or a one-hot grid, else None."""
    columns = ((field.name, np.zeros(1, int)),)
    if field.kind == "discrete" and field.size == 1:
        width = math.isqrt(field.counts[0] - 1) + 1
        return StateProjection(
            "state", (f"state % {width}", f"state // {width}"), True, columns, grid_width=width
        )
    if len(field.shape) == 2 and np.count_nonzero(rows, 1).max() == 1:
        return StateProjection(
            "one-hot", ("column", "row"), True, columns, grid_width=field.shape[1]
        )
    return None


def _make_pca_projection(
    feature_indices: dict[ArraySpec, np.ndarray], observations: Observation
) -> StateProjection:
    """Project onto the first 2 principal components of the probe's `observations`.

    A feature that is constant in the probe, such as a has-key flag, gets a random direction, so
    that states where it differs map to separate points.
    """
    rng = np.random.default_rng(0)
    columns = []
    max_per_field = _MAX_PROJECTED_FEATURES // len(feature_indices)
    for field, indices in feature_indices.items():
        is_constant = np.ptp(observations[field.name][::4, indices].astype(float), axis=0) == 0
        order = np.argsort(rng.random(len(indices)) + 0.75 * is_constant)
        selected_indices = indices[order[:max_per_field]]
        columns.append((field.name, np.sort(selected_indices)))
    step_count = len(observations[columns[0][0]])
    rows = _gather_features(observations, tuple(columns), step_count).astype(float)
    std = rows.std(0)
    is_varying = std > 0
    scale = np.where(is_varying, std, std[is_varying].mean() if is_varying.any() else 1)
    matrix = rng.standard_normal((len(scale), 2))
    standardized = (rows - rows.mean(0)) / scale
    components = np.linalg.svd(standardized[:, is_varying], full_matrices=False)[2][:2].T
    matrix[is_varying] = np.pad(components, [(0, 0), (0, 2 - components.shape[1])])
    axis_labels = "projection, first direction", "second direction"
    return StateProjection(
        "projection", axis_labels, False, tuple(columns), matrix / scale[:, None]
    )


def _gather_features(
    observation: Observation, columns: tuple[tuple[str, np.ndarray], ...], batch_size: int
) -> np.ndarray:
    return np.hstack(
        [observation[name].reshape(batch_size, -1).take(indices, 1) for name, indices in columns]
    )
