"""Two mazes, reconstructed from the Novelty-Pursuit paper (Li and Chen, 2020)."""

from abc import abstractmethod
from typing import Literal

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.tasks.grid_moves import HEADINGS

GRID_SIZE = 19
_VIEW_SIZE = 7
_FLOOR, _WALL, _EXIT = (1, 0, 0), (2, 5, 0), (8, 1, 0)  # MiniGrid's (object, color, state)


class Rooms(Env):
    """Navigate from (1, 1) to (17, 17). The reward is -1 / max_episode_steps, plus 1 at the exit.

    The observation is the position and MiniGrid's 7x7 egocentric view, without occlusion by walls.
    With `moves="turning"`, the actions are turn left, turn right, forward and backward, as the
    paper states. With `"compass"`, they move east, south, west and north, and the agent faces the
    direction of its last move. Only `"compass"` reproduces the paper's random-policy entropy.
    """

    moves: Literal["compass", "turning"] = "compass"
    pays: bool = True  # if False, all rewards are 0, to measure pure exploration

    @property
    @abstractmethod
    def walls(self) -> np.ndarray:
        """The wall mask, indexed by [x, y]."""

    @property
    def observation_space(self) -> spaces.Dict:
        high = np.broadcast_to(
            np.max([_FLOOR, _WALL, _EXIT], 0).clip(1), (_VIEW_SIZE, _VIEW_SIZE, 3)
        )
        return spaces.Dict(
            position=spaces.Box(0, GRID_SIZE - 1, (2,), np.float32),
            view=spaces.Box(0, high.astype(np.uint8), dtype=np.uint8),
        )

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[Array, dict[str, Array]]:
        return self.observe_state(jnp.array([1, 1, 0]))

    def observe_state(self, state: Array) -> tuple[Array, dict[str, Array]]:
        """Return (state, observation) for `state` = (x, y, heading)."""
        view = jnp.asarray(self._compute_views())[state[0], state[1], state[2]]
        return state, {"position": state[:2].astype(jnp.float32), "view": view}

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, dict[str, Array], Array, Array, dict[str, Array]]:
        if self.moves == "compass":
            heading, stride = action, jnp.int32(1)
        else:
            heading = (state[2] + jnp.array([-1, 1, 0, 0])[action]) % 4
            stride = jnp.array([0, 0, 1, -1])[action]
        next_position = state[:2] + stride * jnp.asarray(HEADINGS)[heading]
        is_blocked = jnp.asarray(self.walls)[next_position[0], next_position[1]]
        position = jnp.where(is_blocked, state[:2], next_position)
        is_success = (position == GRID_SIZE - 2).all()
        state, observation = self.observe_state(jnp.append(position, heading))
        reward = self.pays * (is_success - 1 / self.max_episode_steps)
        return state, observation, reward, is_success, {"is_success": is_success}

    def _compute_views(self) -> np.ndarray:
        """Return all views [x, y, heading, 7, 7, 3], with the agent centered in the last row."""
        tiles = np.where(self.walls[..., None], _WALL, _FLOOR).astype(np.uint8)
        tiles[-2, -2] = _EXIT
        x, y, heading, view_column, view_row = np.ogrid[
            :GRID_SIZE, :GRID_SIZE, :4, :_VIEW_SIZE, :_VIEW_SIZE
        ]
        forward, right = HEADINGS[heading], HEADINGS[(heading + 1) % 4]
        offset = (
            forward * (_VIEW_SIZE - 1 - view_row)[..., None]
            + right * (view_column - _VIEW_SIZE // 2)[..., None]
        )
        return tiles[
            (x + offset[..., 0]).clip(0, GRID_SIZE - 1), (y + offset[..., 1]).clip(0, GRID_SIZE - 1)
        ]


class EmptyRoom(Rooms):
    max_episode_steps: int = 190

    @property
    def walls(self) -> np.ndarray:
        return _make_border_walls()


class FourRooms(Rooms):
    max_episode_steps: int = 500

    @property
    def walls(self) -> np.ndarray:
        walls = _make_border_walls()
        walls[9, :] = walls[:, 9] = True
        walls[[9, 9, 5, 14], [5, 14, 9, 9]] = False
        return walls


def _make_border_walls() -> np.ndarray:
    return np.pad(np.zeros((GRID_SIZE - 2, GRID_SIZE - 2), bool), 1, constant_values=True)
