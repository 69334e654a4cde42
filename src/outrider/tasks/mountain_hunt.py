"""Mountain predator-prey (Boehmer et al., 2019), with PettingZoo's parallel API."""

import random
from typing import Any

import numpy as np
from gymnasium import spaces

_MOVES = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))
_VIEW_RADIUS = 2
_HUNTER, _MOUNTAIN, _VALLEY, _OUTSIDE = range(4)
_CAPTURE_REWARDS = {_MOUNTAIN: 10.0, _VALLEY: 5.0}

Position = tuple[int, int]


class MountainHunt:
    """Hunters capture a prey by blocking all its neighboring cells, which terminates the episode.

    The mountain prey starts in the top row and gives reward 10. The valley prey starts in the
    bottom row and gives 5. A hunter's upward move fails with probability 0.5, as does a prey's move
    away from its start row.
    """

    def __init__(self, hunters: int = 3, rows: int = 7, columns: int = 4, limit: int = 50) -> None:
        self.possible_agents = [f"hunter_{index}" for index in range(hunters)]
        self.state_space = spaces.Box(0, 1, (rows * columns * 3,), np.float32)
        self._observation_space = spaces.Box(0, 1, (4 * (2 * _VIEW_RADIUS + 1) ** 2,), np.float32)
        self._rows = rows
        self._columns = columns
        self._max_episode_steps = limit
        self._rng = random.Random()

    def observation_space(self, agent: str) -> spaces.Box:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Discrete[Any]:
        return spaces.Discrete(len(_MOVES))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._rng.seed(seed)
        self.agents, self._step_count = list(self.possible_agents), 0
        columns = self._rng.sample(range(self._columns), len(self.agents))
        self._kinds = [_HUNTER] * len(columns) + [_MOUNTAIN, _VALLEY]
        self._positions = [(self._rows - 2, column) for column in columns]
        self._positions += [
            (row, self._rng.randrange(self._columns)) for row in (0, self._rows - 1)
        ]
        self._grid = np.zeros(
            (self._rows + 2 * _VIEW_RADIUS, self._columns + 2 * _VIEW_RADIUS, 4), np.float32
        )
        self._interior = self._grid[_VIEW_RADIUS:-_VIEW_RADIUS, _VIEW_RADIUS:-_VIEW_RADIUS]
        self._grid[..., _OUTSIDE], self._interior[..., _OUTSIDE] = 1, 0
        for position, kind in zip(self._positions, self._kinds, strict=True):
            self._interior[*position, kind] = 1
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        agents, reward = self.agents, 0.0
        for index in self._rng.sample(range(len(agents)), len(agents)):
            self._move(index, _MOVES[actions[agents[index]]], slippery_direction=-1)
        for index, slippery_direction in ((-2, 1), (-1, -1)):
            if free_moves := [move for move in _MOVES[1:] if self._get_free_position(index, move)]:
                self._move(index, self._rng.choice(free_moves), slippery_direction)
            else:
                reward = max(reward, _CAPTURE_REWARDS[self._kinds[index]])
        self._step_count += 1
        terminated = reward > 0
        truncated = self._step_count >= self._max_episode_steps
        observations = self._observe()
        self.agents = [] if terminated or truncated else agents
        shared_values = reward, terminated, truncated, dict[str, Any]()
        return observations, *(dict.fromkeys(agents, value) for value in shared_values)

    def state(self) -> np.ndarray:
        return self._interior[..., :_OUTSIDE].ravel()

    def close(self) -> None:
        pass

    def _get_free_position(self, index: int, move: Position) -> Position | None:
        row, column = self._positions[index]
        row, column = position = row + move[0], column + move[1]
        is_inside = 0 <= row < self._rows and 0 <= column < self._columns
        return position if is_inside and position not in self._positions else None

    def _move(self, index: int, move: Position, slippery_direction: int) -> None:
        position = self._get_free_position(index, move)
        if position and (move[0] != slippery_direction or self._rng.random() < 0.5):
            kind = self._kinds[index]
            self._interior[*self._positions[index], kind], self._interior[*position, kind] = 0, 1
            self._positions[index] = position

    def _observe(self) -> dict[str, np.ndarray]:
        side = 2 * _VIEW_RADIUS + 1
        return {
            agent: self._grid[row : row + side, column : column + side].flatten()
            for agent, (row, column) in zip(self.agents, self._positions, strict=False)
        }
