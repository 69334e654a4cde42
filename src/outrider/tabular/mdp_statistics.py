"""Sparse visit statistics of a finite MDP, and value iteration on them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.pytrees import merge_leading_axes
from outrider.core.types import ACTION_MASK_KEY, Rollout
from outrider.networks.table_policy import hash_observation

TERMINAL_STATE = -1  # next state of a terminal step; indexes the 0 of `append_terminal_value`


class MDPStatistics(NamedTuple):
    """Counts and reward moments. Only observed transitions are stored.

    States are indexed in order of discovery. A pair index is state * action_count + action.
    """

    visit_counts: np.ndarray  # [states, actions]
    reward_mean: np.ndarray  # [states, actions]
    reward_squared_deviations: np.ndarray  # [states, actions]: sum of (reward - reward_mean)^2
    action_mask: np.ndarray  # [states, actions]
    initial_state_counts: np.ndarray  # [states]: episodes that started in each state
    transition_counts: np.ndarray  # rows of (pair index, next state, count), sorted by pair index
    reward_range: np.ndarray  # (minimum, maximum)

    @property
    def has_terminal_transitions(self) -> bool:
        return bool((self.transition_counts[:, 1] == TERMINAL_STATE).any())


class PaddedMDPStatistics(NamedTuple):
    """`MDPStatistics` in fixed-size arrays, as checkpoints require. Updated in place."""

    state_hashes: np.ndarray  # [max_state_count]: see `hash_observation`
    used_counts: np.ndarray  # rows in use: (states, transitions)
    padded: MDPStatistics

    @classmethod
    def create_empty(cls, max_state_count: int, action_count: int) -> PaddedMDPStatistics:
        pair_shape, pair_count = (max_state_count, action_count), max_state_count * action_count
        max_transition_count = min(pair_count * (max_state_count + 1), pair_count * 4 + 2**16)
        statistics = MDPStatistics(
            np.zeros(pair_shape, np.uint32),
            np.zeros(pair_shape, np.float32),
            np.zeros(pair_shape, np.float32),
            np.ones(pair_shape, bool),
            np.zeros(max_state_count, np.uint32),
            np.zeros((max_transition_count, 3), np.int32),
            np.zeros(2, np.float32),
        )
        return cls(np.zeros(max_state_count, np.uint32), np.zeros(2, np.int32), statistics)

    def get_statistics(self, state_count: int) -> MDPStatistics:
        """Return the first `state_count` states, which may include unvisited ones."""
        *per_state_arrays, transition_counts, reward_range = self.padded
        return MDPStatistics(  # type: ignore[call-arg]
            *(array[:state_count] for array in per_state_arrays),
            transition_counts[: self.used_counts[1]],
            reward_range,
        )

    def add_rollout(self, rollout: Rollout) -> None:
        timestep, action, _, outcome = merge_leading_axes(rollout)
        is_nonterminal, statistics = ~outcome.terminated, self.padded
        state = self._get_or_add_states(hash_observation(timestep.observation))
        next_state = np.full(len(is_nonterminal), TERMINAL_STATE)
        next_state[is_nonterminal] = self._get_or_add_states(
            hash_observation(outcome.observation)[is_nonterminal]
        )
        if ACTION_MASK_KEY in timestep.observation:
            action_mask = timestep.observation[ACTION_MASK_KEY] > 0
            statistics.action_mask[state] = action_mask | ~action_mask.any(-1, keepdims=True)
        np.add.at(statistics.initial_state_counts, state[timestep.first], 1)
        pair_index = state * statistics.visit_counts.shape[1] + action.discrete[:, 0]
        self._add_rewards(pair_index, outcome.reward.astype(np.float64))
        self._add_transitions(np.column_stack([pair_index, next_state, np.ones_like(pair_index)]))

    def _get_or_add_states(self, state_hashes: np.ndarray) -> np.ndarray:
        known_hashes = self.state_hashes[: self.used_counts[0]]
        known_hashes = np.concatenate([known_hashes, np.setdiff1d(state_hashes, known_hashes)])
        self._write_rows(0, self.state_hashes, known_hashes)
        order = known_hashes.argsort()
        return order[np.searchsorted(known_hashes, state_hashes, sorter=order)]

    def _add_rewards(self, pair_index: np.ndarray, reward: np.ndarray) -> None:
        visit_counts, mean, squared_deviations = (array.reshape(-1) for array in self.padded[:3])
        unique_pairs, inverse_indices, new_counts = np.unique(
            pair_index, return_inverse=True, return_counts=True
        )
        error = reward - mean[pair_index]
        error_sum = np.bincount(inverse_indices, error)
        visit_counts[unique_pairs] += new_counts.astype(np.uint32)
        mean[unique_pairs] += error_sum / visit_counts[unique_pairs]
        new_squared_deviations = (
            np.bincount(inverse_indices, error**2) - error_sum**2 / visit_counts[unique_pairs]
        )
        squared_deviations[unique_pairs] += np.maximum(new_squared_deviations, 0)
        all_rewards = np.append(reward, self.padded.reward_range)
        self.padded.reward_range[:] = all_rewards.min(), all_rewards.max()

    def _add_transitions(self, new_transitions: np.ndarray) -> None:
        old_transitions = self.padded.transition_counts[: int(self.used_counts[1])]
        transitions = np.concatenate([old_transitions, new_transitions])
        keys = transitions[:, 0] * (len(self.state_hashes) + 1) + transitions[:, 1]
        _, first_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
        counts = np.bincount(inverse_indices, transitions[:, 2])
        merged = np.column_stack([transitions[first_indices, :2], counts])
        self._write_rows(1, self.padded.transition_counts, merged)

    def _write_rows(self, table_index: int, table: np.ndarray, rows: np.ndarray) -> None:
        if len(rows) > len(table):
            raise OutriderError(
                f"The table is full at {len(table):,} {('states', 'transitions')[table_index]}. "
                "Increase the setting states, or use a method with a network, such as auto."
            )
        table[: len(rows)], self.used_counts[table_index] = rows, len(rows)


def append_terminal_value(values: np.ndarray) -> np.ndarray:
    """Append the terminal state's value of 0 to `values` [..., states]."""
    return np.concatenate([values, np.zeros((*values.shape[:-1], 1))], -1)


def run_value_iteration(
    sweep: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    values: np.ndarray,
    has_terminal_transitions: bool,
    tolerance: float,
    max_sweeps: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Repeat `sweep`, values -> (Q-values, values), until the change's span is below `tolerance`.

    Without terminal transitions only value differences matter, so the returned values are shifted
    to a minimum of 0. This also supports a discount of 1.
    """
    for _ in range(max_sweeps):
        previous_values, (q_values, values) = values, sweep(values)
        change = values - previous_values
        if has_terminal_transitions:
            change = append_terminal_value(change)
        if np.ptp(change, axis=-1).max() < tolerance:
            break
    return q_values, values if has_terminal_transitions else values - values.min(-1, keepdims=True)


def compute_greedy_policy(q_values: np.ndarray, statistics: MDPStatistics) -> np.ndarray:
    """Return probabilities [states, actions]. Ties are weighted by 1 / (visit_count + 1)^2."""
    q_values = np.where(statistics.action_mask, q_values, -np.inf)
    max_q_value = q_values.max(-1, keepdims=True)
    is_greedy = q_values >= max_q_value - 1e-9 * np.abs(max_q_value)
    weights = is_greedy / (statistics.visit_counts + 1.0) ** 2
    return weights / weights.sum(-1, keepdims=True)


def solve_empirical_mdp(statistics: MDPStatistics, discount: float) -> np.ndarray:
    """Return the optimal policy of the maximum-likelihood MDP, restricted to visited actions."""
    pair_index, next_state, transition_count = statistics.transition_counts.T
    visit_counts = statistics.visit_counts
    discounted_probability = discount * transition_count / visit_counts.ravel()[pair_index]
    # An unvisited pair has the value of receiving the minimum reward indefinitely.
    is_visited, min_value = visit_counts > 0, statistics.reward_range[0] / max(1 - discount, 1e-3)

    def sweep(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weighted_values = discounted_probability * append_terminal_value(values)[next_state]
        bootstrap_value = np.bincount(pair_index, weighted_values, visit_counts.size)
        q_values = statistics.reward_mean + bootstrap_value.reshape(visit_counts.shape)
        q_values = np.where(is_visited, q_values, min_value)
        return q_values, q_values.max(-1)

    tolerance = 1e-5 * (np.ptp(statistics.reward_range) or 1)
    q_values, _ = run_value_iteration(
        sweep, np.zeros(len(visit_counts)), True, tolerance, max_sweeps=1000
    )
    is_eligible = is_visited | ~is_visited.any(-1, keepdims=True)
    return compute_greedy_policy(np.where(is_eligible, q_values, -np.inf), statistics)
