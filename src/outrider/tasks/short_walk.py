"""A walk on the integers, in which many trajectories reach the same state."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env


class ShortWalk(Env):
    """Step left or right from 0, and observe the position. The reward is always 0."""

    max_episode_steps: int = 6

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(-self.max_episode_steps, self.max_episode_steps, (1,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros(1), jnp.zeros(1)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        state = state + 2 * action - 1
        return state, state, jnp.float32(0), jnp.bool_(False), {}
