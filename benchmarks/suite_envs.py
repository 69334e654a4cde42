"""Environments of the benchmark suite, written against the Gymnasium API only, as a user's are."""

import random
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

StepReturn = tuple[Any, float, bool, bool, dict[str, Any]]
MOVES = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])


def generate_maze(
    rooms_per_side: int, rng: np.random.Generator
) -> tuple[np.ndarray, dict[tuple[int, int], int]]:
    """Return the walls of a depth-first maze, and each room's distance in steps from the corner."""
    walls, distances, stack = np.ones((2 * rooms_per_side + 1,) * 2, bool), {(1, 1): 0}, [(1, 1)]
    walls[1, 1] = False
    while stack:
        x, y = stack[-1]
        neighbors = [(x + 2 * dx, y + 2 * dy) for dx, dy in MOVES.tolist()]
        unvisited = [
            neighbor
            for neighbor in neighbors
            if 0 < min(neighbor) <= max(neighbor) < 2 * rooms_per_side and neighbor not in distances
        ]
        if not unvisited:
            stack.pop()
            continue
        stack.append(room := unvisited[rng.integers(len(unvisited))])
        walls[room] = walls[(room[0] + x) // 2, (room[1] + y) // 2] = False
        distances[room] = distances[x, y] + 2
    return walls, distances


class Maze(gymnasium.Env[Any, Any]):
    """A fixed maze, observed as coordinates.

    The goal is the room closest to `goal_distance` steps from the corner. It gives reward 1 and
    terminates the episode.
    """

    def __init__(
        self,
        layout_seed: int = 0,
        goal_distance: int = 70,
        slip_probability: float = 0.0,
        max_start_distance: int = 0,
    ) -> None:
        self.walls, distances = generate_maze(9, np.random.default_rng(layout_seed))
        self.goal = min(distances, key=lambda room: abs(distances[room] - goal_distance))
        self.start_positions = [room for room in distances if distances[room] <= max_start_distance]
        self.slip_probability = slip_probability
        self.action_space: spaces.Space[Any] = spaces.Discrete(4)
        self.observation_space: spaces.Space[Any] = spaces.Box(0, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.start_positions[self.np_random.integers(len(self.start_positions))]
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action: Any) -> StepReturn:
        is_slip = self.np_random.random() < self.slip_probability
        self.move_agent(self.np_random.integers(4) if is_slip else action)
        is_success = self.position == self.goal
        info = {"is_success": is_success}
        return self.get_observation(), float(is_success), is_success, False, info

    def move_agent(self, direction: int) -> None:
        x, y = (self.position + MOVES[direction]).tolist()
        self.position = self.position if self.walls[x, y] else (x, y)
        self.step_count += 1

    def get_observation(self) -> Any:
        return np.float32(self.position) / len(self.walls)


class DeceptiveRewardMaze(Maze):
    """Rewards: 0.002 per step in the corner, 0.2 for terminating (action 4), and 3 at the goal."""

    def __init__(self) -> None:
        super().__init__(layout_seed=1, goal_distance=80, slip_probability=0.1)
        self.action_space = spaces.Discrete(5)

    def step(self, action: Any) -> StepReturn:
        if action == 4:
            return self.get_observation(), 0.2, True, False, {}
        observation, reward, is_success, *_ = super().step(action)
        return observation, 3 * reward + 0.002 * (self.position == (1, 1)), is_success, False, {}


class MixedScaleMaze(Maze):
    """Observes coordinates scaled by 1e6 and 1e-2, a constant, time and 4 drifting features.

    The goal gives reward 0.01.
    """

    def __init__(self) -> None:
        super().__init__(layout_seed=2, goal_distance=60, slip_probability=0.1)
        self.observation_space = spaces.Box(-np.inf, np.inf, (8,), np.float64)

    def step(self, action: Any) -> StepReturn:
        observation, reward, *rest = super().step(action)
        return observation, 0.01 * reward, *rest

    def get_observation(self) -> Any:
        noise = self.np_random.normal(size=4)
        self.drift: np.ndarray = 0.95 * self.drift + noise if self.step_count else noise
        x, y = self.position
        return np.array([1e6 * x, 1000 + 1e-2 * y, 7, self.step_count, *self.drift])


class UnseededMaze(Maze):
    """Samples slips from Python's global generator, so a seed does not determine the episode."""

    def step(self, action: Any) -> StepReturn:
        return super().step(random.randrange(4) if random.random() < 0.2 else action)


class Detour(gymnasium.Env[Any, Any]):
    """A point on a plane, penalized by its distance from a goal behind a U-shaped wall."""

    observation_space = spaces.Box(-10, 10, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.5, 0.5, 2).astype(np.float32)
        return self.position, {}

    def step(self, action: Any) -> StepReturn:
        x, y = next_position = (self.position + 0.4 * np.clip(action, -1, 1)).clip(-10, 10)
        if not (abs(x) < 5 and -3 < y < 4 and (abs(x) > 4 or y > 3)):
            self.position = next_position.astype(np.float32)
        distance = float(np.hypot(self.position[0], self.position[1] - 6))
        return self.position, -0.01 * distance + 10 * (distance < 0.7), distance < 0.7, False, {}


def register_env(name: str, env_class: Any, max_episode_steps: int, **kwargs: Any) -> None:
    gymnasium.register(f"{name}-v0", env_class, max_episode_steps=max_episode_steps, kwargs=kwargs)


register_env("Slippery", Maze, 250, slip_probability=0.3, max_start_distance=30, goal_distance=80)
register_env("Baited", DeceptiveRewardMaze, 200)
register_env("OddScales", MixedScaleMaze, 200)
register_env("Unseeded", UnseededMaze, 250, layout_seed=3, goal_distance=50)
register_env("Detour", Detour, 150)
