"""Four tasks that each isolate one difficulty (Yasui et al., 2019), with added time limits."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env

Transition = tuple[Array, Array, Array, Array, dict[str, Array]]


class UnitIntervalEnv(Env):
    """A position in [0, 1]. Action 0 decreases it, and action 1 increases it."""

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (1,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        x = jax.random.uniform(key, minval=0.45, maxval=0.55)
        return x, x[None]

    def _make_transition(
        self, x: Array, reward: Array, terminated: Array, is_success: Array
    ) -> Transition:
        x = x.clip(0, 1)
        return x, x[None], reward, terminated, {"is_success": is_success}


class VarianceWorld(UnitIntervalEnv):
    """Noisy rewards. Exiting below 0 gives 0.02, and above 1 a random reward with mean 0.2."""

    max_episode_steps: int = 200

    def step(self, state: Array, action: Array, key: Array) -> Transition:
        noise_key, reward_key = jax.random.split(key)
        x = state + 0.05 * (2 * action - 1) + 0.01 * jax.random.normal(noise_key)
        random_reward = jax.random.choice(reward_key, jnp.array([2, -2, 0.1, -0.1, 1]))
        return self._make_transition(
            x, 0.02 * (x < 0) + random_reward * (x > 1), (x < 0) | (x > 1), x > 1
        )


class Antishaping(UnitIntervalEnv):
    """Misleading rewards. The step reward peaks at the start. Exiting, 100 steps away, gives 1."""

    max_episode_steps: int = 200

    def step(self, state: Array, action: Array, key: Array) -> Transition:
        x = state + 0.005 * (2 * action - 1) + 0.001 * jax.random.normal(key)
        has_exited = (x < 0) | (x > 1)
        return self._make_transition(
            x, 0.00364 * jnp.exp(-((x - 0.5) ** 2) / 0.045) + has_exited, has_exited, has_exited
        )


class ContinuousRiverSwim(UnitIntervalEnv):
    """Opposing dynamics. Passing 1 gives reward 1, and passing 0 gives 0.0005.

    Action 0 moves by -0.2. Action 1 moves by 0.03 on average, with a standard deviation of 0.12.
    """

    max_episode_steps: int = 200

    def reset(self, key: Array) -> tuple[Array, Array]:
        x = jax.random.uniform(key, minval=0.2, maxval=0.4)
        return x, x[None]

    def step(self, state: Array, action: Array, key: Array) -> Transition:
        normal, shape = jax.random.normal(key), 342.8
        # The Wilson-Hilferty approximation of a gamma variable, nearly exact for this shape.
        gamma = 0.01 * shape * (1 - 1 / (9 * shape) + normal / (9 * shape) ** 0.5) ** 3
        x = state + jnp.where(action == 1, (gamma - 3.378) / 1.6, 0.02 * normal - 0.2)
        return self._make_transition(x, (x > 1) + 0.0005 * (x < 0), jnp.bool_(False), x > 1)


class Hypercube(Env):
    """A large state space: [-10, 10]^5. From the origin, each action moves one axis by about 1.

    Touching k walls gives reward 0.009^(5 - k) per step. A corner gives 49.86 and terminates the
    episode.
    """

    max_episode_steps: int = 200

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(-10, 10, (5,), np.float32)

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(10)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros(5), jnp.zeros(5)

    def step(self, state: Array, action: Array, key: Array) -> Transition:
        displacement = 2 * (action % 2) - 1 + 0.15 * jax.random.normal(key)
        x = (state + displacement * (np.arange(5) == action // 2)).clip(-10, 10)
        wall_count = (jnp.abs(x) == 10).sum()
        reward = jnp.array([0, *(0.009 ** (5 - k) for k in range(1, 5)), 49.86])[wall_count]
        return x, x, reward, wall_count == 5, {"is_success": wall_count == 5}
