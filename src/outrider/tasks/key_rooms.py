"""Four sequential rooms in a 2x2 layout: a small substitute for first-person and Atari mazes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.validation import Fraction
from outrider.tasks.grid_moves import MOVES

_LAYOUT = """
#############
#S....#....b#
#.....#.....#
#.....A.....#
#.....#.....#
#a....#.....#
#########B###
#.....#.....#
#.....#.....#
#.....C.....#
#.....#.....#
#d....#....c#
#############
"""
_TILES = np.array([list(row) for row in _LAYOUT.split()])
_KEY_COUNT = 3
# The number of keys required to enter each tile.
_REQUIRED_KEY_COUNT = np.select([tile == _TILES for tile in "ABC#"], [1, 2, 3, 9])
# The key count at which each tile gives a reward, or -1.
_REWARDED_KEY_COUNT = np.select([tile == _TILES for tile in "abcd"], [0, 1, 2, 3], -1)


class KeyRoomsState(NamedTuple):
    observation: Array  # row, column, key count
    previous_action: Array  # -1 at the start of an episode


class KeyRooms(Env):
    """Each of three keys unlocks the next room. Each key and the exit give reward 1.

    With probability `sticky`, a step repeats the previous action.
    """

    sticky: Fraction = 0.0
    max_episode_steps: int = 500

    @property
    def observation_space(self) -> spaces.MultiDiscrete:
        return spaces.MultiDiscrete([*_TILES.shape, _KEY_COUNT + 1])

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[KeyRoomsState, Array]:
        return _make_initial_state(key_count=0)

    def step(
        self, state: KeyRoomsState, action: Array, key: Array
    ) -> tuple[KeyRoomsState, Array, Array, Array, dict[str, Array]]:
        if self.sticky:
            should_repeat = (jax.random.uniform(key) < self.sticky) & (state.previous_action >= 0)
            action = jnp.where(should_repeat, state.previous_action, action)
        position, key_count = state.observation[:2], state.observation[2]
        next_position = position + jnp.asarray(MOVES)[action]
        is_unlocked = jnp.asarray(_REQUIRED_KEY_COUNT)[*next_position] <= key_count
        position = jnp.where(is_unlocked, next_position, position)
        is_collected = jnp.asarray(_REWARDED_KEY_COUNT)[*position] == key_count
        is_success = is_collected & (key_count == _KEY_COUNT)
        observation = jnp.append(position, jnp.minimum(key_count + is_collected, _KEY_COUNT))
        state = KeyRoomsState(observation, action)
        return state, observation, 1.0 * is_collected, is_success, {"is_success": is_success}


class OpenRooms(KeyRooms):
    """`KeyRooms` with every door unlocked. Only the exit gives a reward."""

    max_episode_steps: int = 200

    def reset(self, key: Array) -> tuple[KeyRoomsState, Array]:
        return _make_initial_state(key_count=_KEY_COUNT)


def _make_initial_state(key_count: int) -> tuple[KeyRoomsState, Array]:
    observation = jnp.array([1, 1, key_count], jnp.int32)
    return KeyRoomsState(observation, jnp.int32(-1)), observation
