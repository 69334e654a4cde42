"""The environments of the stored fixtures. Their behavior is frozen, as the fixtures are."""

import gymnasium
import numpy as np
from gymnasium import spaces


class LineEnv(gymnasium.Env):
    """Positions 0 to 6. Actions move left, stay and move right. Position 6 gives reward 1."""

    observation_space = spaces.Box(0, 6, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def get_observation(self):
        return np.float32([self.position])

    def get_info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = int(self.np_random.integers(2)), 0
        return self.get_observation(), self.get_info()

    def step(self, action):
        self.position = int(np.clip(self.position + int(action) - 1, 0, 6))
        self.step_count += 1
        is_goal, is_timeout = self.position == 6, self.step_count >= 40
        return self.get_observation(), float(is_goal), is_goal, is_timeout, self.get_info()


class GridEnv(LineEnv):
    """An integer grid whose bounds are far above the values that occur."""

    observation_space = spaces.Box(0, 2048, (3, 3), np.int32)

    def get_observation(self):
        return np.int32(np.arange(9) == self.position).reshape(3, 3) * (2 + self.position)


class ImageEnv(LineEnv):
    observation_space = spaces.Box(0, 255, (120, 120, 3), np.uint8)

    def get_observation(self):
        frame = np.zeros((120, 120, 3), np.uint8)
        frame[:, 16 * self.position : 16 * self.position + 16] = 200
        return frame


class WeatherEnv(LineEnv):
    """The second feature does not depend on the actions, and the third is noise."""

    observation_space = spaces.Box(-20, 20, (3,), np.float32)

    def get_observation(self):
        noise = self.np_random.uniform(-1, 1)
        return np.float32([self.position, np.sin(self.step_count / 7), noise])


class MaskMethodEnv(LineEnv):
    """Has a mask in a form that format 1 did not record."""

    def action_masks(self):
        return np.array([True, False, True])


class GoalEnv(LineEnv):
    """`compute_reward` reads the info."""

    observation_space = spaces.Dict(
        {name: spaces.Box(0, 6, (1,), np.float32) for name in ("achieved_goal", "desired_goal")}
    )

    def get_observation(self):
        return {"achieved_goal": np.float32([self.position]), "desired_goal": np.float32([6])}

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        info = {"effort": 0.5 * abs(int(action) - 1)}
        reward = self.compute_reward(observation["achieved_goal"], np.float32([6]), info)
        return observation, reward, terminated, truncated, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[0] == desired_goal[0]) - 0.1 * info["effort"]
