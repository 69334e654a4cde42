"""A side-scrolling task whose only obstacles are pits."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.validation import PositiveInt

_JUMP = 3  # the jump's action index, and also its length in steps and columns


class Platformer(Env):
    """The actions are left, right, no-op and jump. Reaching the last column gives reward 1.

    Every 10th column and the next form a pit, which terminates the episode. The observation is the
    column and the remaining steps of the current jump.
    """

    columns: PositiveInt = 60
    max_episode_steps: int = 200

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, max(self.columns, _JUMP), (2,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros(2), jnp.zeros(2)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        column, jump_steps = state
        jump_steps = jnp.where((jump_steps == 0) & (action == _JUMP), _JUMP, jump_steps)
        displacement = jnp.where(jump_steps > 0, 1, jnp.array([-1, 1, 0, 0])[action])
        column = jnp.maximum(column + displacement, 0)
        state = jnp.stack([column, jnp.maximum(jump_steps - 1, 0)])
        is_success = column >= self.columns - 1
        has_fallen = (jump_steps <= 1) & (column >= 10) & (column % 10 < 2)
        return state, state, 1.0 * is_success, is_success | has_fallen, {"is_success": is_success}
