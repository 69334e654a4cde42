"""The cell archive of policy-based Go-Explore, with a shortest-path tree for subgoals."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.state_hash import StateHash, StateHashFunction
from outrider.core.errors import OutriderError
from outrider.core.interfaces import InitContext
from outrider.core.pytrees import tree_take, tree_where
from outrider.core.types import CELL_KEY, ArrayLike, Observation, TimeStep, get_batch_size
from outrider.core.validation import NonNegativeFloat, PositiveInt
from outrider.goals.goal_space import GoalMetric
from outrider.goals.samplers import GoalAssignment, GoalSampler, GoalSamplerInputs

_HASH_KEY = "@code"
_MAX_CELLS = 2**15  # so that depth * size + parent_index fits in an int32


class SubgoalTree(NamedTuple):
    """The shortest-path tree of the archive. Arrays are [cells, ...] unless noted."""

    hash_function: StateHashFunction | None
    states: Observation  # the first state seen in each cell
    visit_counts: ArrayLike  # 0 for an unused slot
    depth: ArrayLike  # number of edges from a root (an initial state)
    parent_index: ArrayLike  # a root is its own parent
    chains: ArrayLike  # [proposals, cells]: from each goal to its root, padded with the root


class SubgoalCarry(NamedTuple):
    """Subgoal tracking state. Arrays are [num_envs, ...]."""

    chain: ArrayLike
    cell_index: ArrayLike  # the archived cell that the agent was last in
    subgoal_index: ArrayLike
    has_joined_chain: ArrayLike  # whether the agent has reached a cell of `chain`


class SubgoalArchive(GoalSampler):
    """Samples rarely visited cells, and sets subgoals along the shortest known path to them.

    A cell has weight (1 + visit count / 2)^-count_exponent (Ecoffet et al., 2021). Cells are
    defined by the user's `cell=` function, or else by the goal radius around a state. A full
    archive evicts its most visited leaves.

    Deviations from the paper, which uses an exponent of 1 and a subgoal distance of 1: goal
    attempts may also start during an episode, and then follow the current cell's ancestors until
    they reach the goal's path.

    Attributes:
        subgoal_distance: Cells from the agent to its subgoal. None uses the final goal directly.
        count_exponent: Exponent of the sampling weight.
        size: Maximum number of cells, up to 32,768.
        encoder: Hashes states to cells with `cell=`, or if the goal space is learned and so
            non-stationary.
    """

    subgoal_distance: PositiveInt | None = 4
    count_exponent: NonNegativeFloat = 2.0
    size: PositiveInt = 1024
    encoder: StateHash = StateHash()

    def __check_init__(self) -> None:
        if self.size > _MAX_CELLS:
            raise OutriderError(
                f"SubgoalArchive.size must be at most {_MAX_CELLS}, not {self.size}."
            )

    def init(self, context: InitContext, goal_metric: GoalMetric) -> SubgoalTree:
        hash_function = None
        if context.spec.get_extra_field(CELL_KEY) or goal_metric.embedding is not None:
            spec = replace(context.spec, observations=goal_metric.fields)
            hash_function = self.encoder.init(context._replace(spec=spec))
        zero_observation = context.spec.make_zero_observation(self.size)
        states = {field.name: zero_observation[field.name] for field in goal_metric.fields}
        states[_HASH_KEY] = np.zeros(self.size, np.uint32)
        cell_indices = np.arange(self.size, dtype=np.int32)
        chains = np.zeros((self.proposal_count, self.size), np.int32)
        visit_counts, depth = np.zeros(self.size, np.float32), np.zeros(self.size, np.int32)
        return SubgoalTree(hash_function, states, visit_counts, depth, cell_indices, chains)

    def init_carry(self, context: InitContext) -> SubgoalCarry:
        zeros = np.zeros(context.num_envs, np.int32)
        return SubgoalCarry(
            np.zeros((context.num_envs, self.size), np.int32), zeros, zeros, zeros > 0
        )

    def propose_goals(
        self, state: SubgoalTree, inputs: GoalSamplerInputs, goal_count: int, key: Array
    ) -> tuple[SubgoalTree, Array]:
        tree = self._record_transitions(
            state, inputs.goal_metric, inputs.timestep, inputs.next_observation
        )
        weight = (tree.visit_counts > 0) * (1 + tree.visit_counts / 2) ** -self.count_exponent
        goal_indices = jax.random.choice(key, self.size, (goal_count,), p=weight)
        tree = tree._replace(chains=_get_ancestors(tree, goal_indices, self.size))
        return tree, inputs.goal_metric.compute_coordinates(tree_take(tree.states, goal_indices))

    def select_subgoal(
        self,
        state: SubgoalTree,
        goal_metric: GoalMetric,
        carry: SubgoalCarry,
        timestep: TimeStep,
        assignment: GoalAssignment,
    ) -> tuple[SubgoalCarry, Array]:
        if self.subgoal_distance is None:
            return carry, assignment.goal
        cell_index, is_in_cell = _find_cells(
            state, goal_metric, _extract_states(state, timestep.observation), carry.cell_index
        )
        chain = tree_where(
            assignment.is_attempt_start, state.chains[assignment.proposal_index], carry.chain
        )
        env_indices, chain_positions = np.arange(len(cell_index)), np.arange(self.size)
        chain_position = jnp.where(
            is_in_cell[env_indices[:, None], chain], chain_positions, self.size
        ).min(-1)
        ancestor = _get_ancestors(state, cell_index, self.subgoal_distance + 1)[:, -1]
        has_joined = carry.has_joined_chain & ~assignment.is_attempt_start
        # Under a different root no path leads to the chain, so the subgoal is the chain's root.
        should_restart_chain = ~has_joined & (timestep.first | (ancestor == cell_index))
        chain_subgoal = chain[env_indices, (chain_position - self.subgoal_distance).clip(0)]
        is_on_chain = chain_position < self.size
        subgoal = jnp.where(has_joined, carry.subgoal_index, ancestor)
        subgoal = jnp.where(
            is_on_chain, chain_subgoal, jnp.where(should_restart_chain, chain[:, -1], subgoal)
        )
        new_carry = SubgoalCarry(
            chain, cell_index, subgoal, has_joined | is_on_chain | should_restart_chain
        )
        return new_carry, goal_metric.compute_coordinates(tree_take(state.states, subgoal))

    def _record_transitions(
        self,
        tree: SubgoalTree,
        goal_metric: GoalMetric,
        timestep: TimeStep,
        next_observation: Observation,
    ) -> SubgoalTree:
        """Update the cells, visit counts and shortest paths from a batch of transitions."""
        states = (
            _extract_states(tree, timestep.observation),
            _extract_states(tree, next_observation),
        )
        tree, cell_indices = self._insert_states(
            tree, goal_metric, jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *states)
        )
        source_indices, next_cell_indices = cell_indices.reshape(2, -1)
        # A transition adds 0.5 at each end: some cells occur only as source or only as destination.
        tree = tree._replace(visit_counts=tree.visit_counts.at[cell_indices].add(0.5, mode="drop"))
        return self._relax_shortest_paths(tree, source_indices, next_cell_indices, timestep.first)

    def _insert_states(
        self, tree: SubgoalTree, goal_metric: GoalMetric, states: Observation
    ) -> tuple[SubgoalTree, Array]:
        """Insert new cells. Also returns each state's cell index, or `size` if no slot was free."""
        cell_indices, _ = _find_cells(tree, goal_metric, states, self.size)
        parent_indices = jnp.where(
            tree.parent_index == np.arange(self.size), self.size, tree.parent_index
        )
        eviction_priority = jnp.where(tree.visit_counts > 0, tree.visit_counts, jnp.inf)
        protected_indices = jnp.concatenate([parent_indices, cell_indices])
        eviction_priority = eviction_priority.at[protected_indices].set(0, mode="drop")

        def should_insert(carry: tuple[SubgoalTree, Array, Array]) -> Array:
            _, cell_indices, eviction_priority = carry
            return (cell_indices == self.size).any() & eviction_priority.any()

        def insert_state(
            carry: tuple[SubgoalTree, Array, Array],
        ) -> tuple[SubgoalTree, Array, Array]:
            tree, cell_indices, eviction_priority = carry
            new_state = tree_take(states, cell_indices.argmax()[None])
            slot = eviction_priority.argmax()
            distances = _compute_cell_distances(tree, goal_metric, states, new_state)[:, 0]
            is_in_cell = (distances <= 1).at[cell_indices.argmax()].set(True)
            tree = tree._replace(
                states=jax.tree.map(
                    lambda array, value: array.at[slot].set(value[0]), tree.states, new_state
                ),
                visit_counts=tree.visit_counts.at[slot].set(0),
                depth=tree.depth.at[slot].set(self.size),
                parent_index=tree.parent_index.at[slot].set(slot),
            )
            cell_indices = jnp.where(is_in_cell & (cell_indices == self.size), slot, cell_indices)
            return tree, cell_indices, eviction_priority.at[slot].set(0)

        return jax.lax.while_loop(
            should_insert, insert_state, (tree, cell_indices, eviction_priority)
        )[:2]

    def _relax_shortest_paths(
        self, tree: SubgoalTree, source_indices: Array, next_cell_indices: Array, is_first: Array
    ) -> SubgoalTree:
        """Run Bellman-Ford on these edges. Minimizing depth * size + parent_index updates both."""
        path_codes = tree.depth * self.size + tree.parent_index
        root_indices = jnp.where(is_first, source_indices, self.size)
        path_codes = path_codes.at[root_indices].set(source_indices, mode="drop")
        next_cell_indices = jnp.where(source_indices < self.size, next_cell_indices, self.size)

        def relax_edges(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            path_codes = carry[0]
            candidate_depths = path_codes[source_indices] // self.size + 1
            candidate_codes = candidate_depths * self.size + source_indices
            return path_codes.at[next_cell_indices].min(candidate_codes, mode="drop"), path_codes

        path_codes, _ = jax.lax.while_loop(
            lambda carry: (carry[0] != carry[1]).any(), relax_edges, (path_codes, path_codes + 1)
        )
        return tree._replace(depth=path_codes // self.size, parent_index=path_codes % self.size)


def _extract_states(tree: SubgoalTree, observation: Observation) -> Observation:
    """Return the archived fields of `observation`, and its hash."""
    states = {name: observation[name] for name in tree.states if name != _HASH_KEY}
    zero_hashes = jnp.zeros(get_batch_size(states), jnp.uint32)
    hashes = tree.hash_function(observation) if tree.hash_function else zero_hashes
    return {**states, _HASH_KEY: hashes}


def _find_cells(
    tree: SubgoalTree, goal_metric: GoalMetric, states: Observation, default_index: ArrayLike
) -> tuple[Array, Array]:
    """Return (nearest containing cell or `default_index` [states], membership [states, cells])."""
    distances = _compute_cell_distances(tree, goal_metric, states, tree.states)
    distances = jnp.where(tree.visit_counts > 0, distances, jnp.inf)
    return jnp.where(distances.min(-1) <= 1, distances.argmin(-1), default_index), distances <= 1


def _compute_cell_distances(
    tree: SubgoalTree, goal_metric: GoalMetric, states: Observation, other_states: Observation
) -> Array:
    """Return distances [states, other_states], which are at most 1 within a cell."""
    if tree.hash_function:
        return jnp.where(states[_HASH_KEY][:, None] == other_states[_HASH_KEY], 0.0, jnp.inf)
    points = goal_metric.compute_coordinates(states)
    other_points = goal_metric.compute_coordinates(other_states)
    return goal_metric.compute_distance(points[:, None], other_points) / goal_metric.radius


def _get_ancestors(tree: SubgoalTree, cell_indices: Array, ancestor_count: int) -> Array:
    """Return [cells, ancestor_count]: each cell, then its successive parents."""
    return jax.lax.scan(
        lambda cell_index, _: (tree.parent_index[cell_index], cell_index),
        cell_indices,
        length=ancestor_count,
    )[1].T
