"""Mazes of one serpentine corridor, with a reward only at its end."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.validation import Fraction, PositiveFloat, PositiveInt
from outrider.tasks.grid_moves import HEADINGS

_CELL_PIXELS = 2  # per side of a cell


class SerpentineMaze(Env):
    """`lanes` parallel corridors of `length` cells, connected at alternating ends.

    The observation is the position. Reaching the last cell gives reward 1 and terminates the
    episode.
    """

    lanes: PositiveInt = 6
    length: PositiveInt = 11
    max_episode_steps: int = 300

    @property
    def walls(self) -> np.ndarray:
        """The wall mask, indexed by [x, y]."""
        walls = np.ones((self.length + 2, 2 * self.lanes + 1), bool)
        walls[1:-1, 1::2] = walls[-2, 2:-1:4] = walls[1, 4:-1:4] = False
        return walls

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, max(self.walls.shape), (2,), np.float32)

    def _move(self, position: Array, displacement: Array) -> Array:
        next_position = position + displacement
        cell = next_position.astype(jnp.int32)
        return jnp.where(jnp.asarray(self.walls)[cell[0], cell[1]], position, next_position)

    def _observe(self, position: Array) -> Array:
        return position

    def _make_transition(
        self, position: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        goal = np.array([self.length if self.lanes % 2 else 1, 2 * self.lanes - 1])
        is_success = (position.astype(jnp.int32) == goal).all()
        observation = self._observe(position)
        return position, observation, 1.0 * is_success, is_success, {"is_success": is_success}


class SlipperyMaze(SerpentineMaze):
    """Compass moves, 70 to the goal. With probability `slip`, the direction is random."""

    slip: Fraction = 0.2
    image: bool = False  # observe an image of the maze instead of the position

    @property
    def observation_space(self) -> spaces.Box:
        if self.image:
            return spaces.Box(
                0, 255, tuple(_CELL_PIXELS * side for side in self.walls.shape), np.uint8
            )
        return super().observation_space

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.ones(2), self._observe(jnp.ones(2))

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        slip_sample, heading_sample = jax.random.uniform(key, (2,))
        heading = jnp.where(slip_sample < self.slip, (4 * heading_sample).astype(jnp.int32), action)
        return self._make_transition(self._move(state, jnp.asarray(HEADINGS)[heading]))

    def _observe(self, position: Array) -> Array:
        if not self.image:
            return position
        x, y = np.indices(self.observation_space.shape) // _CELL_PIXELS
        is_agent = (x == position[0]) & (y == position[1])
        return jnp.where(is_agent, 255, 80 * self.walls[x, y]).astype(jnp.uint8)


class ContinuousMaze(SerpentineMaze):
    """The action is a velocity of up to `speed` cells per axis. The agent slides along walls."""

    lanes: PositiveInt = 5
    length: PositiveInt = 9
    speed: PositiveFloat = 0.5

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, key: Array) -> tuple[Array, Array]:
        position = 1.25 + 0.5 * jax.random.uniform(key, (2,))
        return position, position

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        for axis in np.eye(2, dtype=np.float32):
            state = self._move(state, self.speed * action.clip(-1, 1) * axis)
        return self._make_transition(state)


class NoisyMaze(SerpentineMaze):
    """Compass moves, 70 to the goal, and a fifth action that only resamples observation noise.

    The observation is the position followed by `noise` uniform random features.
    """

    noise: PositiveInt = 100

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, max(self.walls.shape), (2 + self.noise,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(5)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jnp.append(jnp.ones(2), jax.random.uniform(key, (self.noise,)))
        return state, state

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        displacement = jnp.asarray(np.pad(HEADINGS, [(0, 1), (0, 0)]))[action]
        position, _, reward, is_success, info = self._make_transition(
            self._move(state[:2], displacement)
        )
        noise = jnp.where(action == 4, jax.random.uniform(key, (self.noise,)), state[2:])
        state = jnp.append(position, noise)
        return state, state, reward, is_success, info
