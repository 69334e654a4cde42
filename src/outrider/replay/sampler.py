"""The interface of replay samplers, and uniform sampling."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from outrider.core.interfaces import Component
from outrider.core.pytrees import tree_where
from outrider.core.types import Rollout
from outrider.core.validation import Fraction, PositiveInt
from outrider.replay.buffer import ReplayBuffer


class ReplaySamples(NamedTuple):
    """The locations of the windows that a learner trains on. Arrays are [sample_count].

    A window is a run of consecutive slots. Learners ignore the slots that start no transition.

    Attributes:
        env_index: The row of the replay buffer, int32.
        position: The position of the window's first slot, int32. It must still be stored.
        importance_weight: The weight of the window's loss, float32.
    """

    env_index: Array
    position: Array
    importance_weight: Array

    @classmethod
    def from_positions(cls, env_index: Array, position: Array) -> ReplaySamples:
        """Return the samples at `env_index` and `position`, with importance weights of 1."""
        return cls(env_index, position, jnp.ones(len(position)))

    def replace_where(self, condition: Array, env_index: Array, position: Array) -> ReplaySamples:
        """Replace some of the samples.

        Args:
            condition: Boolean mask of the samples to replace, [sample_count].
            env_index: The rows of the replacements, [sample_count].
            position: The positions of the replacements, [sample_count].

        Returns:
            The samples. Each replacement has an importance weight of 1.
        """
        return tree_where(condition, self.from_positions(env_index, position), self)


class StoredRollout(NamedTuple):
    """A rollout that was just added to the replay buffer.

    Attributes:
        rollout: The transitions, with the leading axes [time, num_envs].
        positions: The position of each transition in its environment's row, [time, num_envs].
        discount: The discount factor of the learner's task reward.
        window: The number of consecutive slots that the learner reads for each sample.
    """

    rollout: Rollout
    positions: Array
    discount: float
    window: int


class ReplaySampler(Component):
    """Selects the windows of the replay buffer that an off-policy learner trains on.

    Each batch starts as uniform samples. An agent's `samplers` then apply in order, and each may
    replace any of them. Only `sample` is required. The state is saved in checkpoints. Every method
    except `init` runs in compiled code, and must keep the shapes and dtypes of the state.
    """

    @property
    def is_exclusive(self) -> bool:
        """Whether `sample` replaces every sample, so that combining samplers is an error."""
        return False

    def init(self, buffer: ReplayBuffer) -> Any:
        """Create the initial state.

        Args:
            buffer: The empty replay buffer, as NumPy arrays.

        Returns:
            A pytree of NumPy arrays, or None if the sampler has no state.
        """
        return None

    def add(self, state: Any, buffer: ReplayBuffer, stored_rollout: StoredRollout) -> Any:
        """Record a new rollout, before any of its transitions is sampled.

        Args:
            state: The sampler's state.
            buffer: The replay buffer, which already contains the rollout.
            stored_rollout: The rollout and its positions in `buffer`.

        Returns:
            The updated state.
        """
        return state

    @abstractmethod
    def sample(
        self, state: Any, buffer: ReplayBuffer, samples: ReplaySamples, key: Array
    ) -> ReplaySamples:
        """Select the windows of the next few batches.

        Args:
            state: The sampler's state.
            buffer: The replay buffer.
            samples: The samples of the preceding sampler, or uniform samples for the first one.
            key: A PRNG key.

        Returns:
            As many samples as `samples` has.
        """

    def update_priorities(
        self, state: Any, buffer: ReplayBuffer, samples: ReplaySamples, error: Array
    ) -> Any:
        """Record the learner's errors on the windows that it trained on.

        Args:
            state: The sampler's state.
            buffer: The replay buffer.
            samples: The result of the last sampler. It may contain duplicates.
            error: The magnitude of each window's error, [sample_count].

        Returns:
            The updated state.
        """
        return state


class UniformSampler(ReplaySampler):
    """Samples uniformly from the whole buffer, or from its newest slots.

    Attributes:
        recent_fraction: Fraction of the samples drawn from the newest slots.
        recent_slot_count: Number of newest slots of each environment that count as recent.
    """

    recent_fraction: Fraction = 0.0
    recent_slot_count: PositiveInt = 16

    def sample(
        self, state: None, buffer: ReplayBuffer, samples: ReplaySamples, key: Array
    ) -> ReplaySamples:
        recent_key, position_key = jax.random.split(key)
        is_recent = jax.random.uniform(recent_key, samples.position.shape) < self.recent_fraction
        max_age = jnp.where(is_recent, self.recent_slot_count, buffer.capacity_per_env)
        env_index, position = buffer.sample_positions(position_key, len(max_age), max_age)
        return ReplaySamples.from_positions(env_index, position)
