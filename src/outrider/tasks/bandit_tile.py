"""Bandit tile: a near goal and a better distant goal, both with noisy rewards."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.validation import NonNegativeFloat, PositiveInt
from outrider.tasks.grid_moves import MOVES

_GRID_SIZE = 15
_START, _SUBOPTIMAL_TILE, _OPTIMAL_TILE = (7, 4), (7, 1), (7, 14)  # (row, column)


class BanditTile(Env):
    """An open 15x15 grid with two terminal tiles (after Imagawa et al., 2019).

    One is 3 moves from the start and has mean reward 0.3. The other is 10 moves in the opposite
    direction, has mean reward 0.5, and alone counts as success. The layout is not the paper's.
    """

    variance: NonNegativeFloat = 0.5  # of either tile's Gaussian reward
    max_episode_steps: PositiveInt = 100

    @property
    def observation_space(self) -> spaces.Discrete:
        return spaces.Discrete(_GRID_SIZE**2)

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[Array, Array]:
        position = jnp.array(_START)
        return position, _to_cell_index(position)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        position = (state + jnp.asarray(MOVES)[action]).clip(0, _GRID_SIZE - 1)
        is_suboptimal, is_optimal = (
            (position == np.array(tile)).all() for tile in (_SUBOPTIMAL_TILE, _OPTIMAL_TILE)
        )
        reward = jnp.where(is_optimal, 0.5, 0.3) + self.variance**0.5 * jax.random.normal(key)
        terminated = is_suboptimal | is_optimal
        info = {"is_success": is_optimal}
        return position, _to_cell_index(position), terminated * reward, terminated, info


def _to_cell_index(position: Array) -> Array:
    return position[0] * _GRID_SIZE + position[1]
