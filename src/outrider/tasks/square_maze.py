"""The maze of Jiang and Lu (2020)."""

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env

_WALLS = np.array([[(0.2, 0.0), (0.4, 0.8)], [(0.6, 0.2), (0.8, 1.0)]])  # (min corner, max corner)


class SquareMaze(Env):
    """Cross the unit square diagonally, around two walls. Reaching the goal gives reward 10."""

    max_episode_steps: int = 60

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (2,), np.float32)

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.full(2, 0.1), jnp.full(2, 0.1)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        next_position = (state + 0.2 * action.clip(-1, 1)).clip(0, 1)
        is_in_wall = ((next_position >= _WALLS[:, 0]) & (next_position <= _WALLS[:, 1])).all(-1)
        state = jnp.where(is_in_wall.any(), state, next_position)
        is_success = ((state - 0.9) ** 2).sum() < 0.02
        return state, state, 10.0 * is_success, is_success, {"is_success": is_success}
