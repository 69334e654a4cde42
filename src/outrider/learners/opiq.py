"""OPIQ: count-based optimism that is independent of the initial Q-values (Rashid et al., 2020)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.state_hash import StateHash, StateHashFunction
from outrider.core.errors import OutriderError
from outrider.core.interfaces import InitContext
from outrider.core.learner_interfaces import ReplayBatch, RewardStreamParams
from outrider.core.pytrees import merge_leading_axes, tree_take
from outrider.core.types import ACTION_MASK_KEY, ArrayLike, Observation, Rollout, TimeStep
from outrider.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.learners.exploration_strategies import ExplorationStrategy, sum_bonus_values
from outrider.networks.distributions import mask_scores

_MAX_PROBE_COUNT = 4  # rows searched by linear probing; part of the stored format


class StateActionTable(NamedTuple):
    """A hash table with one row per cell, because a shared row would hide unvisited actions."""

    hash_function: StateHashFunction
    cell_hashes: ArrayLike  # [table_size]: 0 for an empty row
    visit_counts: ArrayLike  # [table_size, actions]
    q_values: ArrayLike = None  # [table_size, actions], in `TabularOPIQ` only

    def find_rows(self, cell_hash: Array) -> Array:
        """Return the first probed row that is empty or matches `cell_hash`, else the first row."""
        offsets = np.arange(_MAX_PROBE_COUNT, dtype=np.uint32)
        rows = (cell_hash[..., None] + offsets) % len(self.cell_hashes)
        stored_hashes = self.cell_hashes[rows]
        probe_offset = ((stored_hashes == cell_hash[..., None]) | (stored_hashes == 0)).argmax(-1)
        return (cell_hash + probe_offset.astype(jnp.uint32)) % len(self.cell_hashes)

    def find_observation_rows(self, observation: Observation) -> Array:
        return self.find_rows(self.hash_function(observation))

    def record_visit(self, cell_hash: Array, action: Array) -> tuple[StateActionTable, Array]:
        """Increment the count of (`cell_hash`, `action`). Return (table, row)."""
        row = self.find_rows(cell_hash)
        cell_hashes = self.cell_hashes.at[row].set(cell_hash)
        visit_counts = self.visit_counts.at[row, action].add(1)
        return self._replace(cell_hashes=cell_hashes, visit_counts=visit_counts), row


class CountBasedStrategy(ExplorationStrategy):
    """Base of the OPIQ variants, which act on Q+ = Q + optimism / (N(s, a) + 1) ** power.

    `optimism` and `novelty` are in units of the task's scale.

    Attributes:
        encoder: Hashes observations to the cells that are counted.
        optimism: Coefficient of the optimism bonus in action selection.
        power: Exponent with which the optimism bonus decays in the visit count.
        novelty: The intrinsic reward novelty / sqrt(N(s, a)) is added to the task reward.
        table_size: Rows of the count table.
        tie_break_jitter: Relative noise on the optimism bonus, which breaks ties randomly.
    """

    encoder: StateHash = StateHash()
    optimism: NonNegativeFloat = 100.0
    power: PositiveFloat = 2.0
    novelty: NonNegativeFloat = 0.1
    table_size: PositiveInt = 2**18
    tie_break_jitter: NonNegativeFloat = 0.01

    @property
    def has_directed_exploration(self) -> bool:
        return True

    def check_supports_her(self) -> None:
        raise OutriderError(
            "her cannot be combined with opiq, which has no counts for relabeled goals."
        )

    def init(self, context: InitContext, stream_count: int) -> StateActionTable:
        visit_counts = np.zeros((self.table_size, context.spec.action_count), np.uint32)
        return StateActionTable(
            self.encoder.init(context), np.zeros(self.table_size, np.uint32), visit_counts
        )

    def _compute_count_decay(self, visit_counts: Array) -> Array:
        return (visit_counts + 1.0) ** -self.power

    def _compute_optimism_bonus(self, visit_counts: Array, key: Array) -> Array:
        jitter = 1 + self.tie_break_jitter * jax.random.uniform(key, visit_counts.shape)
        return self.optimism * self._compute_count_decay(visit_counts) * jitter

    def _compute_novelty_reward(self, visit_counts: Array) -> Array:
        return self.novelty * jnp.maximum(visit_counts, 1.0) ** -0.5


class OPIQ(CountBasedStrategy):
    """Deep OPIQ (Rashid et al., 2020). Q is an additional network head that bootstraps from Q+.

    The intrinsic reward of a replayed transition is computed from the current counts.

    Attributes:
        target_optimism: Replaces `optimism` in the Q+ of the bootstrap target.
    """

    target_optimism: NonNegativeFloat = 10.0

    @property
    def head_count(self) -> int:
        return 1

    def observe_transitions(
        self, state: StateActionTable, rollout: Rollout, reward: Array, streams: RewardStreamParams
    ) -> StateActionTable:
        observation, action = merge_leading_axes(
            (rollout.percept.observation, rollout.action.discrete[..., 0])
        )
        transitions = state.hash_function(observation), action
        return jax.lax.scan(
            lambda table, transition: table.record_visit(*transition), state, transitions
        )[0]

    def score_actions(
        self,
        state: StateActionTable,
        carry: Any,
        timestep: TimeStep,
        q_values: Array,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[Any, Array]:
        rows = state.find_observation_rows(timestep.observation)
        optimism_bonus = self._compute_optimism_bonus(state.visit_counts[rows], key)
        return carry, q_values[:, -1] + optimism_bonus + sum_bonus_values(q_values, streams)

    def compute_head_rewards(self, state: StateActionTable, batch: ReplayBatch) -> Array:
        observation = merge_leading_axes(tree_take(batch.observation, slice(-1)))
        rows = state.find_observation_rows(observation).reshape(batch.is_valid.shape)
        visit_counts = state.visit_counts[rows, batch.action.discrete[..., 0]]
        return self._compute_novelty_reward(visit_counts)[..., None]

    def compute_value_offsets(self, state: StateActionTable, observation: Observation) -> Array:
        visit_counts = state.visit_counts[state.find_observation_rows(observation)]
        return self.target_optimism * self._compute_count_decay(visit_counts)[:, None]


class TabularOPIQ(CountBasedStrategy):
    """Tabular OPIQ (Rashid et al., 2020).

    With H = 1 / (1 - discount), Q starts at 0 and moves with step size (H + 1) / (H + N) toward

        r + novelty / sqrt(N) + discount * min(H, max Q+(s'))

    Deviations from the paper: one discounted table replaces the table per time step, `novelty` is
    far below the value that the theorem requires, and each rollout is processed in reverse order.
    """

    power: PositiveFloat = 4.0

    @property
    def uses_network_values(self) -> bool:
        return False

    def init(self, context: InitContext, stream_count: int) -> StateActionTable:
        table = super().init(context, stream_count)
        return table._replace(q_values=np.zeros(table.visit_counts.shape, np.float32))

    def observe_transitions(
        self, state: StateActionTable, rollout: Rollout, reward: Array, streams: RewardStreamParams
    ) -> StateActionTable:
        discount = streams.discount[0]
        horizon = 1 / (1 - discount)

        def update_table(
            table: StateActionTable, transition: tuple[Any, ...]
        ) -> tuple[StateActionTable, None]:
            cell_hash, action, scaled_reward, terminated, next_cell_hash, mask = transition
            table, row = table.record_visit(cell_hash, action)
            visit_count = table.visit_counts[row, action]
            next_row = table.find_rows(next_cell_hash)
            count_decay = self._compute_count_decay(table.visit_counts[next_row])
            optimistic_q_values = table.q_values[next_row] + self.optimism * count_decay
            bootstrap_value = jnp.minimum(mask_scores(optimistic_q_values, mask).max(), horizon)
            total_reward = scaled_reward + self._compute_novelty_reward(visit_count)
            target = total_reward + discount * ~terminated * bootstrap_value
            step_size = (horizon + 1) / (horizon + visit_count)
            q_value_change = step_size * (target - table.q_values[row, action])
            return table._replace(q_values=table.q_values.at[row, action].add(q_value_change)), None

        timestep, action, _, outcome = merge_leading_axes(rollout)
        transitions = (
            state.hash_function(timestep.observation),
            action.discrete[:, 0],
            merge_leading_axes(reward / streams.scale) @ streams.weight,
            outcome.terminated,
            state.hash_function(outcome.observation),
            {name: array for name, array in outcome.observation.items() if name == ACTION_MASK_KEY},
        )
        return jax.lax.scan(update_table, state, transitions, reverse=True)[0]

    def score_actions(
        self,
        state: StateActionTable,
        carry: Any,
        timestep: TimeStep,
        q_values: Array,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[Any, Array]:
        rows = state.find_observation_rows(timestep.observation)
        optimism_bonus = self._compute_optimism_bonus(state.visit_counts[rows], key)
        return carry, state.q_values[rows] + optimism_bonus
