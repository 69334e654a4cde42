"""Bit flipping: the goal is one of 2^size states, and is resampled for each episode."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env
from outrider.core.types import ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY
from outrider.core.validation import PositiveInt


class BitFlipping(Env):
    """Transform a random bit vector into the goal, one flip per step (Andrychowicz et al., 2017).

    The reward is -1 per step, and 0 on reaching the goal, which terminates the episode.
    """

    size: PositiveInt = 40

    @property
    def observation_space(self) -> spaces.Dict:
        return spaces.Dict(
            {name: spaces.MultiBinary(self.size) for name in (ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY)}
        )

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(self.size)

    @property
    def max_episode_steps(self) -> int:
        return self.size

    def reset(self, key: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        bits, goal = jax.random.bernoulli(key, shape=(2, self.size)).astype(jnp.int8)
        state = {ACHIEVED_GOAL_KEY: bits, DESIRED_GOAL_KEY: goal}
        return state, state

    def step(
        self, state: dict[str, Array], action: Array, key: Array
    ) -> tuple[dict[str, Array], dict[str, Array], Array, Array, dict[str, Array]]:
        bits = state[ACHIEVED_GOAL_KEY] ^ (np.arange(self.size) == action)
        goal = state[DESIRED_GOAL_KEY]
        state = {ACHIEVED_GOAL_KEY: bits, DESIRED_GOAL_KEY: goal}
        reward = self.compute_reward(bits, goal, {})
        return state, state, reward, reward == 0, {"is_success": reward == 0}

    def compute_reward(
        self, achieved_goal: Array, desired_goal: Array, info: dict[str, Array]
    ) -> Array:
        return (achieved_goal == desired_goal).all(-1) - 1.0
