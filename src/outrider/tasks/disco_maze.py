"""The Random Disco Maze of Never Give Up (Badia et al., 2020), rebuilt from its description."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Env
from outrider.core.validation import PositiveInt
from outrider.tasks.grid_moves import HEADINGS

_AGENT = np.array((0, 255, 0), np.uint8)
_COLOURS = np.array(
    [(255, 0, 0), (0, 0, 255), (255, 0, 255), (255, 128, 0), (128, 0, 255)], np.uint8
)
_LAYOUTS = 2048


class DiscoMazeState(NamedTuple):
    walls: Array
    position: Array


class DiscoMaze(Env):
    """A maze seen from above, whose walls take new colours at every step. Nothing pays.

    The agent is green and the paths are black. Walking into a wall ends the episode. Each episode
    has a random start in one of 2,048 depth-first mazes.
    """

    size: PositiveInt = 21
    max_episode_steps: int = 500

    def __check_init__(self) -> None:
        if self.size < 5 or self.size % 2 == 0:
            raise OutriderError(f"size must be odd and at least 5, not {self.size}.")

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, 255, (self.size, self.size, 3), np.uint8)

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[DiscoMazeState, Array]:
        dice, lights = jax.random.split(key)
        rooms = self.size // 2
        drawn = jax.random.randint(dice, (3,), 0, np.array([_LAYOUTS, rooms, rooms]))
        state = DiscoMazeState(jnp.asarray(_mazes(self.size))[drawn[0]], 2 * drawn[1:] + 1)
        return state, self._observe(state, lights)

    def step(
        self, state: DiscoMazeState, action: Array, key: Array
    ) -> tuple[DiscoMazeState, Array, Array, Array, dict[str, Array]]:
        ahead = state.position + jnp.asarray(HEADINGS)[action]
        crashed = state.walls[ahead[0], ahead[1]]
        state = DiscoMazeState(state.walls, jnp.where(crashed, state.position, ahead))
        return state, self._observe(state, key), jnp.float32(0), crashed, {}

    def _observe(self, state: DiscoMazeState, key: Array) -> Array:
        colours = jnp.asarray(_COLOURS)[jax.random.bits(key, state.walls.shape, "uint8") % 5]
        x, y = np.indices(state.walls.shape)
        here = (x == state.position[0]) & (y == state.position[1])
        return jnp.where(here[..., None], _AGENT, colours * state.walls[..., None])


def find_agent_cell(observation: np.ndarray) -> np.ndarray:
    """Where the agent is in pictures [..., size, size, 3], as a flat index."""
    green = observation[..., 1]
    return green.reshape(*green.shape[:-2], -1).argmax(-1)


@functools.cache
def _mazes(size: int) -> np.ndarray:
    """[layouts, size, size], all carved at once: each goes on to a new room, or else back."""
    rng, which = np.random.default_rng(0), np.arange(_LAYOUTS)
    rooms = size // 2
    # A margin of open cells keeps the carving inside.
    walls = np.pad(np.ones((_LAYOUTS, size, size), bool), [(0, 0), (1, 1), (1, 1)])
    trail, depth = np.zeros((_LAYOUTS, rooms**2 + 1, 2), int), np.zeros(_LAYOUTS, int)
    trail[:, 0] = 2 * rng.integers(rooms, size=(_LAYOUTS, 2)) + 2
    for _ in range(2 * rooms**2):
        here = trail[which, depth]
        walls[which, *here.T] = False
        new = walls[which[:, None], *(here[:, None] + 2 * HEADINGS).transpose(2, 0, 1)]
        heading = HEADINGS[(new + rng.random(new.shape)).argmax(-1)] * new.any(-1)[:, None]
        walls[which, *(here + heading).T] = False
        trail[which, depth + 1] = here + 2 * heading
        depth = np.where(new.any(-1), depth + 1, (depth - 1).clip(0))
    return walls[:, 1:-1, 1:-1]
