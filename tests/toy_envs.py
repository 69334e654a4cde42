"""Small Gymnasium environments with known solutions. Workers import this, so it avoids JAX."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """6 cells with a random start. The rightmost cell gives reward 1 and terminates."""

    observation_space = spaces.Box(0, 5, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, limit=12):
        self.limit, self.total_step_count = limit, 0
        self.position = np.zeros(1, np.float32)  # every step returns this same array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[0], self.step_count = self.np_random.integers(3), 0
        return self.position, {}

    def step(self, action):
        self.position[0] = max(0, self.position[0] + 2 * action - 1)
        self.step_count, self.total_step_count = self.step_count + 1, self.total_step_count + 1
        is_success = self.position[0] == 5
        return self.position, float(is_success), is_success, self.step_count >= self.limit, {}


class StepCounterEnv(gymnasium.Env):
    """Observes its step count. Terminates at step 3 if seed % 3 == 0, or truncates at step 5."""

    observation_space = spaces.Box(0, 5, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.observation, self.is_short_episode = np.zeros(1, np.float32), seed % 3 == 0
        return self.observation, {}

    def step(self, action):
        self.observation += 1
        return (
            self.observation,
            1.0,
            self.is_short_episode and self.observation[0] == 3,
            self.observation[0] == 5,
            {},
        )


class SameStepAutoreset(gymnasium.Wrapper):
    """Resets within `step`, like Gymnasium's same-step autoreset mode."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {"final_obs": observation.copy(), "final_info": info}
            observation, _ = self.env.reset(seed=0)
        return observation, reward, terminated, truncated, info


class ConstantEnv(gymnasium.Env):
    """A single state, with episodes that never end."""

    observation_space = spaces.Box(0, 5, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 0.0, False, False, {}


class DelayedCueEnv(gymnasium.Env):
    """Gives reward 1 if the action at step 4 equals a bit that only the first observation has."""

    observation_space = spaces.Box(-1, 3, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.step_count = self.np_random.integers(2), 0
        return np.float32([2 * self.bit - 1, 0]), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == 4
        return (
            np.float32([0, self.step_count % 4]),
            float(terminated and action == self.bit),
            terminated,
            False,
            {},
        )


class SpaceSampleEnv(gymnasium.Env):
    """Returns 4 fixed samples of any observation space, and asserts that actions are valid."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        self.samples = [observation_space.sample() for _ in range(4)]

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.samples[0], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.step_count += 1
        reward = [np.int64(1), 2.0, np.float32([3])][self.step_count - 1]
        return (
            self.samples[self.step_count],
            reward,
            self.step_count == 3,
            np.False_,
            {"success": None},
        )


class FaultyEnv(Corridor):
    """Injects `fault` when `total_step_count == fault_step`, except in process `exempt_pid`."""

    def __init__(self, fault, fault_step=50, exempt_pid=None):
        super().__init__()
        self.fault, self.fault_step, self.exempt_pid = fault, fault_step, exempt_pid

    def step(self, action):
        observation, reward, *rest = super().step(action)
        match (
            self.fault
            if self.total_step_count == self.fault_step and os.getpid() != self.exempt_pid
            else None
        ):
            case "observation":
                observation = observation * np.nan
            case "reward":
                reward = np.inf
            case "rewards":
                reward = np.zeros(2)
            case "shape":
                observation = np.zeros(3)
            case "raise":
                raise ZeroDivisionError("the user's own words")
            case "exit":
                os._exit(7)
            case "stall":
                time.sleep(60)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "terminate":
                os.kill(os.getpid(), signal.SIGTERM)
        return observation, reward, *rest


class LegacyStepEnv(Corridor):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or truncated, info


class LegacyResetEnv(Corridor):
    def reset(self):
        return super().reset()[0]


class NoResetInfoEnv(Corridor):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class SignalingEnv(Corridor):
    """Raises `pending_signal` in its own process once, at step 600, which is during training."""

    pending_signal = None

    def step(self, action):
        if self.total_step_count == 600 and SignalingEnv.pending_signal:
            signal_number, SignalingEnv.pending_signal = SignalingEnv.pending_signal, None
            signal.raise_signal(signal_number)
        return super().step(action)


def make_signaling_env_class(signal_number):
    SignalingEnv.pending_signal = signal_number
    return SignalingEnv


class GoalLineEnv(gymnasium.Env):
    """Reaching a goal on a line gives reward 1 and terminates. `compute_reward` is unbatched."""

    observation_space = spaces.Dict(
        {name: spaces.Box(-20, 20, (1,)) for name in ("achieved_goal", "desired_goal")}
    )

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = np.float32([[0], [self.np_random.choice([-6, -5, 5, 6])]])
        return {"achieved_goal": self.position, "desired_goal": self.goal}, {}

    def step(self, action):
        self.position = np.float32(self.position + (action if np.ndim(action) else 2 * action - 1))
        info = {"effort": np.ravel(action)[0] ** 2}
        reward = self.compute_reward(self.position, self.goal, info)
        observation = {"achieved_goal": self.position, "desired_goal": self.goal}
        is_success = reward > 0.5
        return observation, reward, is_success, False, {**info, "is_success": is_success}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) <= 0.5)


def make_goal_line(continuous=False, env_class=GoalLineEnv):
    return gymnasium.wrappers.TimeLimit(env_class(continuous), 12)


class AsymmetricGoalEnv(GoalLineEnv):
    """Its `compute_reward` is asymmetric in the two goals, and reads `info`."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[0] >= desired_goal[0]) - 0.25 * info["effort"]


class Lock(gymnasium.Env):
    """A combination lock: 1 of 3 actions advances, and the others move 2 cells back.

    The last cell gives reward 1. If `deceptive_reward` is nonzero, action 2 in the first cell
    terminates the episode with that reward.
    """

    action_space = spaces.Discrete(3)

    def __init__(self, length=24, slip_probability=0.0, deceptive_reward=0.0):
        self.length = length
        self.slip_probability = slip_probability
        self.deceptive_reward = deceptive_reward
        self.observation_space = spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        if self.deceptive_reward and (self.position, action) == (0, 2):
            return 0, self.deceptive_reward, True, False, {}
        is_correct = action == self.position * (self.position + 1) // 2 % 3
        if self.np_random.random() >= self.slip_probability:
            self.position = self.position + 1 if is_correct else max(self.position - 2, 0)
        is_success = self.position == self.length
        return self.position, float(is_success), is_success, False, {}


def make_lock(**kwargs):
    return gymnasium.wrappers.TimeLimit(Lock(**kwargs), 80)
