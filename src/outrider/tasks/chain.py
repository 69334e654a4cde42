"""A chain MDP with a small reward near the start and a large reward at the far end."""

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Env
from outrider.core.validation import NonNegativeInt, PositiveInt

_EXTRA_STEPS = 9


class Chain(Env):
    """The randomized chain of Rashid et al. (2020). Episodes start in state 1, for size + 9 steps.

    Moving left in the first state gives reward 0.001, and moving right in the last gives 1, so the
    optimal return is 11. Which action moves right is fixed at random for each state. Element i of
    the observation is 1 if i <= position.
    """

    size: PositiveInt = 100
    mapping_seed: NonNegativeInt = 0

    def __check_init__(self) -> None:
        if self.size < 2:
            raise OutriderError(f"size must be at least 2, not {self.size}.")

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (self.size,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(2)

    @property
    def max_episode_steps(self) -> int:
        return self.size + _EXTRA_STEPS

    @property
    def reward_threshold(self) -> float:
        return _EXTRA_STEPS + 2.0

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.int32(1), self._observe(jnp.int32(1))

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        right_actions = np.random.default_rng(self.mapping_seed).integers(2, size=self.size)
        is_right = action == jnp.asarray(right_actions)[state]
        is_success = is_right & (state == self.size - 1)
        reward = is_success + 0.001 * (~is_right & (state == 0))
        state = jnp.clip(state + 2 * is_right - 1, 0, self.size - 1)
        return state, self._observe(state), reward, jnp.bool_(False), {"is_success": is_success}

    def _observe(self, position: Array) -> Array:
        return jnp.asarray(np.arange(self.size) <= position, jnp.float32)
