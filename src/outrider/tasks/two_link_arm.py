"""A planar two-link arm without gravity."""

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env

TARGET_ANGLES = np.array([1.5, -1.0], np.float32)
_STEP_SECONDS, _SUBSTEP_COUNT, _DAMPING = 0.05, 5, 0.1


def compute_cost(observation: Array, torque: Array) -> Array:
    angle_error, velocity = observation[:2] - TARGET_ANGLES, observation[2:]
    return 5 * angle_error @ angle_error + 0.1 * velocity @ velocity + 0.001 * torque @ torque


class TwoLinkArm(Env):
    """Unit masses on unit links, starting at rest. It observes both angles and their velocities."""

    max_episode_steps: int = 40

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (4,), np.float32)

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(-5, 5, (2,), np.float32)

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros(4), jnp.zeros(4)

    def step(
        self, state: Array, action: Array, key: Array
    ) -> tuple[Array, Array, Array, Array, dict[str, Array]]:
        angle, velocity = state[:2], state[2:]
        for _ in range(_SUBSTEP_COUNT):
            cos, sin = jnp.cos(angle[1]), jnp.sin(angle[1])
            coriolis = sin * jnp.stack(
                [-velocity[1] * (2 * velocity[0] + velocity[1]), velocity[0] ** 2]
            )
            inverse_inertia = jnp.array([[1, -1 - cos], [-1 - cos, 3 + 2 * cos]]) / (2 - cos**2)
            net_torque = action.clip(-5, 5) - coriolis - _DAMPING * velocity
            velocity += _STEP_SECONDS / _SUBSTEP_COUNT * inverse_inertia @ net_torque
            angle += _STEP_SECONDS / _SUBSTEP_COUNT * velocity
        next_state = jnp.concatenate([angle, velocity])
        return next_state, next_state, -compute_cost(state, action), jnp.bool_(False), {}
