"""RiverSwim, with the transition probabilities of Osband, Russo and Van Roy (2013)."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.validation import PositiveInt

OPTIMAL_AVERAGE_REWARD = 0.4286  # per step, for size=6


class RiverSwim(Env):
    """A chain in which action 0 moves left, and action 1 moves right with a low probability.

    Action 0 gives reward 0.005 in the first state, and action 1 gives 1 in the last. No state is
    terminal.
    """

    size: PositiveInt = 6
    max_episode_steps: int = 100

    @property
    def observation_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(self.size)

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.int32(0), jnp.int32(0)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        sample = jax.random.uniform(key)
        is_right = action == 1
        is_first_state = state == 0
        last_state = self.size - 1
        moves_right = sample < jnp.where(is_first_state, 0.6, 0.35)
        moves_left = sample > jnp.where(state == last_state, 0.6, 0.95)
        reward = 1.0 * (is_right & (state == last_state)) + 0.005 * (~is_right & is_first_state)
        displacement = jnp.where(is_right, 1 * moves_right - moves_left, -1)
        state = jnp.clip(state + displacement, 0, last_state)
        return state, state, reward, jnp.bool_(False), {}
