"""Held-out environments of the benchmark suite, written after `auto` was tuned."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from suite_envs import MOVES, Maze, StepReturn, register_env


class Safe(gymnasium.Env[Any, Any]):
    """A combination lock with 2 dials per action, which opens after 20 correct actions.

    A wrong action reduces the count by 3. The observation is the one-hot count and 30 random bits.
    """

    action_space = spaces.MultiDiscrete([3, 2])
    observation_space = spaces.Dict(
        {"count": spaces.Box(0, 1, (21,)), "lamps": spaces.MultiBinary(30)}
    )
    code = np.random.default_rng(11).integers([3, 2], size=(20, 2))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.correct_count = 0
        return self.get_observation(), {}

    def step(self, action: Any) -> StepReturn:
        is_correct = (action == self.code[self.correct_count]).all()
        self.correct_count = (
            self.correct_count + 1 if is_correct else max(self.correct_count - 3, 0)
        )
        is_open = self.correct_count == 20
        return self.get_observation(), 1000.0 * is_open, is_open, False, {}

    def get_observation(self) -> Any:
        noise_bits = self.np_random.integers(2, size=30, dtype=np.int8)
        return {"count": np.eye(21, dtype=np.float32)[self.correct_count], "lamps": noise_bits}


class Errands(Maze):
    """Visit 2 rooms in order, from top-down images, with reward -1 per step and random slips."""

    def __init__(self) -> None:
        super().__init__(layout_seed=12, goal_distance=44, slip_probability=0.15)
        self.subgoal = Maze(layout_seed=12, goal_distance=20).goal
        self.observation_space = spaces.Box(0, 255, (38, 38, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.has_reached_subgoal = False
        return super().reset(seed=seed)

    def step(self, action: Any) -> StepReturn:
        super().step(action)
        self.has_reached_subgoal |= self.position == self.subgoal
        is_success = self.has_reached_subgoal and self.position == self.goal
        return self.get_observation(), -1.0, is_success, False, {"success": is_success}

    def get_observation(self) -> Any:
        image = self.walls[..., None] * np.full(3, 100, np.uint8)
        image[self.subgoal] = 0, 200 * (not self.has_reached_subgoal), 0
        image[self.position] = 255, 255, 0
        return image.repeat(2, 0).repeat(2, 1)


class Boat(gymnasium.Env[Any, Any]):
    """Steer a boat upstream through 3 gaps, against a noisy current. Positions are in meters.

    Leaving at the downstream end gives reward 0.5 and terminates the episode.
    """

    action_space = spaces.Box(np.float32([0, -0.6]), np.float32([5, 0.6]))
    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    gaps = ((60, 30), (120, -30), (180, 10))  # (y, x) of each gap's center

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.heading = np.array([self.np_random.uniform(-5, 5), 10.0]), 0.0
        return self.get_observation(), {}

    def step(self, action: Any) -> StepReturn:
        self.heading = float(np.clip(self.heading + action[1], -1.5, 1.5))
        direction = np.array([np.sin(self.heading), np.cos(self.heading)])
        x, y = next_position = (
            self.position + action[0] * direction + self.np_random.normal((0, -1), 0.3)
        )
        crossed_gaps = [
            gap_x for gap_y, gap_x in self.gaps if (self.position[1] < gap_y) != (y < gap_y)
        ]
        if abs(x) < 50 and all(abs(x - gap_x) < 6 for gap_x in crossed_gaps):
            self.position = next_position
        is_upstream, is_downstream = self.position[1] > 220, self.position[1] < 0
        reward = 10.0 * is_upstream + 0.5 * is_downstream
        return self.get_observation(), reward, bool(is_upstream or is_downstream), False, {}

    def get_observation(self) -> Any:
        return np.float32([*self.position, np.sin(self.heading), np.cos(self.heading)])


class Foraging(gymnasium.Env[Any, Any]):
    """Collect an item, then reach the goal, with a 5x5 view and new obstacles in each episode."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Box(0, 3, (5, 5), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        grid = np.uint8(self.np_random.random((9, 9)) < 0.12)
        start_index, item_index, goal_index = self.np_random.choice(81, 3, replace=False)
        grid.flat[[start_index, item_index, goal_index]] = 0, 2, 3
        self.grid = np.pad(grid, 2, constant_values=1)
        self.position = np.array(divmod(start_index, 9)) + 2
        return self.get_observation(), {}

    def step(self, action: Any) -> StepReturn:
        next_position = tuple(self.position + MOVES[action])
        is_success = bool(self.grid[next_position] == 3 and not (self.grid == 2).any())
        if self.grid[next_position] in (0, 2):
            self.position, self.grid[next_position] = np.array(next_position), 0
        info = {"is_success": is_success}
        return self.get_observation(), float(is_success), is_success, False, info

    def get_observation(self) -> Any:
        x, y = self.position
        return self.grid[x - 2 : x + 3, y - 2 : y + 3].copy()


register_env("Safe", Safe, 60)
register_env("Errands", Errands, 220)
register_env("Boat", Boat, 200)
register_env("Foraging", Foraging, 150)
