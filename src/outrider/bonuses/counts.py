"""Count-based novelty over hashed states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.state_hash import StateHash, StateHashFunction
from outrider.core.hashing import mix_bits
from outrider.core.interfaces import InitContext, Measure
from outrider.core.pytrees import merge_leading_axes
from outrider.core.types import ArrayLike, Observation, Rollout
from outrider.core.validation import PositiveFloat, PositiveInt


class CountTable(NamedTuple):
    hash_function: StateHashFunction
    visit_counts: ArrayLike


class Counts(Measure):
    """Lifelong count-based novelty, N(s')^-count_exponent, in a hash table (Tang et al., 2017).

    A rollout is counted before it is scored, so environments that reach the same state share its
    bonus. Deviation from the paper: cells are bins instead of SimHash signs, which discard
    distance.

    Attributes:
        encoder: Hashes observations to cells.
        count_exponent: Exponent of the visit count.
        table_size: Number of slots in the hash table.
    """

    encoder: StateHash = StateHash()
    count_exponent: PositiveFloat = 0.5
    table_size: PositiveInt = 2**20

    def init(self, context: InitContext) -> CountTable:
        return CountTable(self.encoder.init(context), np.zeros(self.table_size, np.uint32))

    def score(self, state: CountTable, rollout: Rollout) -> tuple[CountTable, Array]:
        cells = _hash_observations(state.hash_function, rollout.outcome.observation)
        slot = cells % self.table_size
        visit_counts = jnp.asarray(state.visit_counts).at[slot].add(1)
        novelty = visit_counts[slot].astype(jnp.float32) ** -self.count_exponent
        return CountTable(state.hash_function, visit_counts), novelty


class EpisodicCountTable(NamedTuple):
    hash_function: StateHashFunction
    entries: ArrayLike  # [num_envs, slots_per_env, 2]: (cell and episode tag, visit count)
    episode_index: ArrayLike  # [num_envs]


class EpisodicCounts(Measure):
    """Count-based novelty within the current episode.

    Entries are tagged with their episode index, so the table is never cleared. If 2 cells of an
    episode collide, the newer one overwrites the older.

    Attributes:
        encoder: Hashes observations to cells.
        is_first_visit_only: If True, novelty is 1 at a cell's first visit and 0 afterwards.
            Otherwise it is N(s')^-1/2.
        slots_per_env: Number of slots in each environment's hash table.
    """

    encoder: StateHash = StateHash()
    is_first_visit_only: bool = True
    slots_per_env: PositiveInt = 4096

    def init(self, context: InitContext) -> EpisodicCountTable:
        entries = np.zeros((context.num_envs, self.slots_per_env, 2), np.uint32)
        return EpisodicCountTable(
            self.encoder.init(context), entries, np.zeros(context.num_envs, np.uint32)
        )

    def score(
        self, state: EpisodicCountTable, rollout: Rollout
    ) -> tuple[EpisodicCountTable, Array]:
        is_first = rollout.percept.first
        episode_index = state.episode_index + jnp.cumsum(is_first, 0, jnp.uint32)
        env_indices = np.arange(is_first.shape[1])

        def count_visit(entries: Array, visit: tuple[Array, ...]) -> tuple[Array, Array]:
            cell, episode_index, is_counted = visit
            slot, tag = cell % self.slots_per_env, cell ^ mix_bits(episode_index)
            entry = entries[env_indices, slot]
            visit_counts = jnp.where(entry[:, 0] == tag, entry[:, 1], 0) + is_counted
            entries = entries.at[env_indices, slot].set(jnp.stack([tag, visit_counts], -1))
            return entries, visit_counts

        # Every step counts its next state; an episode's first step also counts the initial state.
        cells = _hash_observations(state.hash_function, rollout.percept.observation)
        next_cells = _hash_observations(state.hash_function, rollout.outcome.observation)
        pairs = (
            (cells, next_cells),
            (episode_index, episode_index),
            (is_first, jnp.ones_like(is_first)),
        )
        visits = tuple(merge_leading_axes(jnp.stack(pair, 1)) for pair in pairs)
        entries, visit_counts = jax.lax.scan(count_visit, state.entries, visits)
        visit_counts = visit_counts[1::2].astype(jnp.float32)
        is_first_visit = (visit_counts == 1).astype(jnp.float32)
        novelty = is_first_visit if self.is_first_visit_only else visit_counts**-0.5
        return EpisodicCountTable(state.hash_function, entries, episode_index[-1]), novelty


def _hash_observations(hash_function: StateHashFunction, observation: Observation) -> Array:
    """Return the hashes [time, num_envs] of a rollout's observations."""
    shape = next(iter(observation.values())).shape[:2]
    return hash_function(merge_leading_axes(observation)).reshape(shape)
