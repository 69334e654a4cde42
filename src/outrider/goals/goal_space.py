"""Goal spaces: the coordinates of a state, the distance metric and the goal test."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.hashing import hash_rows, mix_bits
from outrider.core.interfaces import Component, InitContext
from outrider.core.pytrees import tree_take
from outrider.core.spaces import ArraySpec
from outrider.core.types import ArrayLike, Observation
from outrider.core.validation import Fraction, PositiveFloat, PositiveInt
from outrider.goals.embedding import TemporalEmbedding, TemporalEmbeddingState
from outrider.replay.buffer import ReplayBuffer
from outrider.replay.cell_uniform import CellUniformSampler
from outrider.replay.sampler import ReplaySamples

_MIN_SQUARED_STEP = 1e-24  # dividing by a smaller value would overflow


class GoalMetric(eqx.Module):
    """Maps observations to goal coordinates, and computes distances between them."""

    embedding: TemporalEmbeddingState | None
    mean_squared_step: ArrayLike  # [coordinates]: mean squared change per step
    radius: ArrayLike
    update_count: ArrayLike
    fields: tuple[ArraySpec, ...] = eqx.field(static=True)
    use_raw_units: bool = eqx.field(static=True)  # Euclidean distance without rescaling

    @property
    def size(self) -> int:
        return len(self.mean_squared_step)

    def compute_coordinates(self, observation: Observation) -> Array:
        """Return the goal coordinates [batch, coordinates] of `observation`."""
        if self.embedding is not None:
            return self.embedding(observation)
        arrays = [observation[field.name].reshape(-1, field.size) for field in self.fields]
        return jnp.concatenate(arrays, -1).astype(jnp.float32)

    def compute_distance(self, point: Array, other_point: Array) -> Array:
        """Return the distance in units of each coordinate's RMS step, unless `use_raw_units`.

        This is independent of units, and reduces the weight of rapidly fluctuating coordinates.
        """
        squared_differences = (point - other_point) ** 2
        if self.use_raw_units:
            return jnp.sqrt(squared_differences.sum(-1))
        is_varying = self.mean_squared_step > _MIN_SQUARED_STEP
        inverse_squared_step = jnp.where(is_varying, 1 / self.mean_squared_step, 0.0)
        weight = inverse_squared_step / jnp.maximum(is_varying.sum(), 1)
        return jnp.sqrt((squared_differences * weight).sum(-1))

    def compute_cell_key(self, point: Array) -> Array:
        """Hash `point` to a uint32, on a grid whose spacing is about the goal radius."""
        varying_count = (self.mean_squared_step > _MIN_SQUARED_STEP).sum()
        unit = (
            1.0 if self.use_raw_units else jnp.sqrt(self.mean_squared_step * varying_count) + 1e-20
        )
        return jnp.asarray(mix_bits(hash_rows([jnp.floor(point / (unit * self.radius))])))

    def has_reached_goal(self, point: Array, goal: Array) -> Array:
        return self.compute_distance(point, goal) <= self.radius


class GoalSpace(Component):
    """Defines the goal coordinates, and when a goal is reached.

    The coordinates are the first available of: the user's `goal=` function, a dictionary's
    `achieved_goal`, a low-dimensional observation, and a learned embedding of the observation.

    Attributes:
        radius: Euclidean goal radius in the coordinates' own units. If None, the radius adapts: it
            is about 1 typical step, or larger as `neighbor_fraction` requires.
        neighbor_fraction: Minimum fraction of replay state pairs within the adaptive radius.
        sample_count: Number of replay transitions per update.
        embedding: Settings of the learned embedding.
        step_average_updates: Number of updates that the moving average of each coordinate's squared
            step covers.
    """

    radius: PositiveFloat | None = None
    neighbor_fraction: Fraction = 0.005
    sample_count: PositiveInt = 128
    embedding: TemporalEmbedding = TemporalEmbedding()
    step_average_updates: PositiveInt = 50

    def init(self, context: InitContext) -> GoalMetric:
        fields, embedding = context.spec.coordinate_fields, None
        size = sum(field.size for field in fields)
        if not fields:
            fields, size = context.spec.observations, self.embedding.dimensions
            embedding = self.embedding.init(fields, context.probe_observations, context.rng)
        mean_squared_step, radius = np.zeros(size, np.float32), np.float32(self.radius or 1.0)
        return GoalMetric(
            embedding, mean_squared_step, radius, np.float32(0), fields, self.radius is not None
        )

    def update(self, goal_metric: GoalMetric, buffer: ReplayBuffer, key: Array) -> GoalMetric:
        if goal_metric.use_raw_units and goal_metric.embedding is None:
            return goal_metric
        samples = ReplaySamples.from_positions(*buffer.sample_positions(key, self.sample_count))
        if goal_metric.embedding is not None and self.embedding.cell_uniform_fraction:
            sampler = CellUniformSampler(self.embedding.cell_uniform_fraction)
            samples = sampler.sample(None, buffer, samples, jax.random.fold_in(key, 1))
        batch = buffer.get_windows(samples.env_index, samples.position, 1)
        observation = tree_take(batch.observation, 0)
        next_observation = tree_take(batch.observation, 1)
        is_valid = batch.is_valid[0]
        if goal_metric.embedding is not None:
            embedding = self.embedding.update(
                goal_metric.embedding, observation, next_observation, is_valid
            )
            goal_metric = replace(goal_metric, embedding=embedding)
        points = goal_metric.compute_coordinates(observation)
        next_points = goal_metric.compute_coordinates(next_observation)
        squared_steps = (next_points - points) ** 2 * is_valid[:, None]
        squared_step = squared_steps.sum(0) / jnp.maximum(is_valid.sum(), 1)
        update_count = jnp.minimum(goal_metric.update_count + 1, self.step_average_updates)
        previous_mean = goal_metric.mean_squared_step
        mean_squared_step = previous_mean + (squared_step - previous_mean) / update_count
        goal_metric = replace(
            goal_metric, mean_squared_step=mean_squared_step, update_count=update_count
        )
        if goal_metric.use_raw_units:
            return goal_metric
        pair_count = goal_metric.has_reached_goal(points[:, None], points).sum() - self.sample_count
        min_pair_count = self.neighbor_fraction * self.sample_count * (self.sample_count - 1)
        should_grow = pair_count < min_pair_count
        radius = jnp.maximum(goal_metric.radius * jax.lax.select(should_grow, 1.05, 1 / 1.05), 0.9)
        return replace(goal_metric, radius=radius)
