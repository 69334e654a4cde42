"""Deep sea: one of 2^size trajectories reaches the goal, and each of its steps is penalized."""

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.validation import NonNegativeInt, PositiveInt


class DeepSea(Env):
    """Descend a square grid from its top left corner, moving left or right (Osband et al., 2020).

    Moving right gives reward -0.01 / size, plus 1 in the last column, so the optimal return is
    0.99. Which action moves right is fixed at random for each cell.
    """

    size: PositiveInt = 10
    mapping_seed: NonNegativeInt = 42

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (self.size, self.size), np.float32)

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(2)

    @property
    def max_episode_steps(self) -> int:
        return self.size

    @property
    def reward_threshold(self) -> float:
        return 0.9899  # the optimal return, minus a tolerance for rounding

    def reset(self, key: Array) -> tuple[Array, Array]:
        position = jnp.zeros(2, jnp.int32)
        return position, self._observe(position)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        row, column = state
        rng = np.random.RandomState(self.mapping_seed)
        right_actions = rng.binomial(1, 0.5, (self.size, self.size))
        is_right = action == jnp.asarray(right_actions)[row, column]
        is_success = is_right & (column == self.size - 1)
        reward = is_success - is_right * (0.01 / self.size)
        state = jnp.stack([row + 1, jnp.clip(column + 2 * is_right - 1, 0, self.size - 1)])
        return state, self._observe(state), reward, row + 1 == self.size, {"is_success": is_success}

    def _observe(self, position: Array) -> Array:
        cells = np.arange(self.size**2).reshape(self.size, self.size)
        return jnp.asarray(cells == position[0] * self.size + position[1], jnp.float32)
