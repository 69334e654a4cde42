"""Replay sampling from the highest-return episodes, so that rare rewards are replayed often."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.returns import compute_forward_discounted_sums
from outrider.core.types import ArrayLike
from outrider.core.validation import Fraction, PositiveFloat, PositiveInt
from outrider.replay.buffer import ReplayBuffer
from outrider.replay.sampler import ReplaySampler, ReplaySamples, StoredRollout


class TopReturnState(NamedTuple):
    env_index: ArrayLike  # [deadline_count]
    position: ArrayLike  # [deadline_count]: the last step of the prefix
    discounted_return: ArrayLike  # [deadline_count]: from the episode's start up to `position`
    running_return: ArrayLike  # [num_envs]
    elapsed_steps: ArrayLike  # [num_envs]


class TopReturnSampler(ReplaySampler):
    """Samples from the episode prefix with the highest task return within each deadline.

    With sequential rewards, keeping only the best complete episodes would bias the learner to the
    first reward order that it found. A faster prefix is kept here even before any episode extends
    it.

    Attributes:
        top_return_fraction: Fraction of the samples to replace, once a reward has been positive.
        deadline_count: Number of deadlines, which are spaced geometrically.
        min_deadline: The first deadline, in multiples of 1 / (1 - discount) steps.
        max_deadline: The last deadline, in the same unit.
    """

    top_return_fraction: Fraction = 0.15
    deadline_count: PositiveInt = 16
    min_deadline: PositiveFloat = 0.2
    max_deadline: PositiveFloat = 5.0

    def init(self, buffer: ReplayBuffer) -> TopReturnState:
        zero_indices = np.zeros(self.deadline_count, np.int32)
        initial_returns = np.full(self.deadline_count, -np.inf, np.float32)
        running_totals = np.zeros((2, buffer.num_envs), np.float32)
        return TopReturnState(zero_indices, zero_indices, initial_returns, *running_totals)

    def add(
        self, state: TopReturnState, buffer: ReplayBuffer, stored_rollout: StoredRollout
    ) -> TopReturnState:
        rollout, positions, discount, _ = stored_rollout
        reward = buffer.get_rewards(jnp.arange(buffer.num_envs), positions)[..., 0]
        is_continuing = ~rollout.percept.first
        elapsed_steps = compute_forward_discounted_sums(
            state.elapsed_steps, 1.0 * is_continuing, is_continuing
        )
        returns = compute_forward_discounted_sums(
            state.running_return, reward * discount**elapsed_steps, is_continuing
        )
        deadlines = np.geomspace(self.min_deadline, self.max_deadline, self.deadline_count)
        is_within_deadline = elapsed_steps.ravel() <= deadlines[:, None] / (1 - discount)
        is_candidate = is_within_deadline & (reward.ravel() > 0)
        candidate_returns = jnp.where(is_candidate, returns.ravel(), -jnp.inf)
        time_index, env_index = jnp.divmod(candidate_returns.argmax(-1), buffer.num_envs)
        # A rollout writes at most 2 slots per step.
        last_written_position = positions[0, state.env_index] + 2 * len(positions)
        is_overwritten = state.position < last_written_position - buffer.capacity_per_env
        stored_return = jnp.where(is_overwritten, -jnp.inf, state.discounted_return)
        should_replace = candidate_returns.max(-1) >= stored_return
        return TopReturnState(
            jnp.where(should_replace, env_index, state.env_index),
            jnp.where(should_replace, positions[time_index, env_index], state.position),
            jnp.where(should_replace, candidate_returns.max(-1), stored_return),
            returns[-1],
            elapsed_steps[-1],
        )

    def sample(
        self, state: TopReturnState, buffer: ReplayBuffer, samples: ReplaySamples, key: Array
    ) -> ReplaySamples:
        cumulative_valid_count = jnp.cumsum(state.discounted_return > -jnp.inf)
        valid_count = cumulative_valid_count[-1]
        replace_sample, entry_sample, offset_sample = jax.random.uniform(
            key, (3, len(samples.position))
        )
        entry_index = (entry_sample[:, None] * valid_count >= cumulative_valid_count[:-1]).sum(-1)
        first_position = buffer.find_episode_start(state.env_index, state.position)[entry_index]
        last_position = state.position[entry_index]
        offset = (offset_sample * (last_position + 1 - first_position)).astype(jnp.int32)
        should_replace = (replace_sample < self.top_return_fraction) & (valid_count > 0)
        return samples.replace_where(
            should_replace, state.env_index[entry_index], last_position - offset
        )
