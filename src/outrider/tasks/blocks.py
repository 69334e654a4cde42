"""A block-pushing task with one relevant block and two distractors."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.validation import NonNegativeInt, PositiveInt
from outrider.tasks.grid_moves import HEADINGS

_START_POSITIONS = np.array([(0, 0), (2, 2), (0, 1), (1, 0)])  # the agent, then the blocks


class Blocks(Env):
    """A toroidal grid in which moving into a block pushes it, unless another block is behind it.

    Pushing the first block to (`x`, `y`) gives reward 1. The observation is the positions of the
    agent and the blocks.
    """

    size: PositiveInt = 7
    x: NonNegativeInt = 5
    y: NonNegativeInt = 4
    max_episode_steps: int = 50

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, self.size - 1, (_START_POSITIONS.size,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.asarray(_START_POSITIONS), jnp.asarray(_START_POSITIONS.ravel(), jnp.float32)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        displacement = jnp.asarray(HEADINGS)[action]
        is_adjacent, is_behind = (
            ((state[0] + n * displacement) % self.size == state).all(-1) for n in (1, 2)
        )
        is_blocked = is_adjacent.any() & is_behind.any()
        is_moved = (is_adjacent | (np.arange(len(state)) == 0)) & ~is_blocked
        state = (state + is_moved[:, None] * displacement) % self.size
        is_success = (state[1] == np.array([self.x, self.y])).all()
        observation = state.ravel().astype(jnp.float32)
        return state, observation, 1.0 * is_success, is_success, {"is_success": is_success}
