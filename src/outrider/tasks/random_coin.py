"""Agent57's diagnostic task (Badia et al., 2020), reconstructed from the paper."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.validation import PositiveInt
from outrider.tasks.grid_moves import HEADINGS


class RandomCoin(Env):
    """An empty room with the agent and a coin at random positions, both of which are observed.

    The coin gives reward 1 and terminates the episode, so a policy that maximizes intrinsic reward
    avoids it.
    """

    size: PositiveInt = 15
    max_episode_steps: int = 200

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, self.size - 1, (4,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[Array, Array]:
        cell_count = self.size**2
        agent, coin_offset = jax.random.randint(key, (2,), np.array([0, 1]), cell_count)
        state = jnp.stack(
            [*divmod(agent, self.size), *divmod((agent + coin_offset) % cell_count, self.size)]
        )
        return state, state.astype(jnp.float32)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        agent = (state[:2] + jnp.asarray(HEADINGS)[action]).clip(0, self.size - 1)
        state, is_success = state.at[:2].set(agent), (agent == state[2:]).all()
        observation = state.astype(jnp.float32)
        return state, observation, 1.0 * is_success, is_success, {"is_success": is_success}
