"""Breakout with position observations, reconstructed from HyPE's paper (Chuck et al., 2019)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from outrider.core.interfaces import Env

_ROWS, _COLUMNS = 5, 20  # of bricks, each 2 high and 3 wide
_TOP, _LEFT, _RIGHT, _CEILING, _PADDLE_ROW, _FLOOR = 22, 12, 71, 8, 71, 80
_BOUNCE_VELOCITIES = np.array([(-1, -1), (-2, -1), (-2, 1), (-1, 1)])  # by paddle zone


class BreakoutState(NamedTuple):
    ball: Array  # (row, column)
    ball_velocity: Array
    paddle: Array  # the column of its center
    distractor: Array
    bricks: Array
    lives: Array


class Breakout(Env):
    """Breakout with 5 lives and reward 1 per brick. Two actions are no-ops, two move the paddle.

    The observation is the positions of the paddle, the ball and `fly`, a distractor that follows a
    random walk and interacts with nothing.
    """

    max_episode_steps: int = 2000

    @property
    def observation_space(self) -> spaces.Dict:
        position = spaces.Box(0, 84, (2,), np.float32)
        return spaces.Dict(paddle=position, ball=position, fly=position)

    @property
    def action_space(self) -> spaces.Discrete[Any]:
        return spaces.Discrete(4)

    def reset(self, key: Array) -> tuple[BreakoutState, dict[str, Array]]:
        bricks = jnp.ones(_ROWS * _COLUMNS, bool)
        state = BreakoutState(
            *_sample_serve(key), jnp.int32(42), jnp.array([66, 42]), bricks, jnp.int32(5)
        )
        return state, _make_observation(state)

    def step(
        self, state: BreakoutState, action: Array, key: Array
    ) -> tuple[BreakoutState, dict[str, Array], Array, Array, dict[str, Array]]:
        paddle = jnp.clip(state.paddle + jnp.array([0, 0, -2, 2])[action], _LEFT + 3, _RIGHT - 3)
        row, column = state.ball + state.ball_velocity
        brick_index = (row - _TOP) // 2 * _COLUMNS + (column.clip(_LEFT, _RIGHT) - _LEFT) // 3
        is_hit = state.bricks & (np.arange(len(state.bricks)) == brick_index)
        is_reflected = jnp.stack(
            [is_hit.any() | (row < _CEILING), (column < _LEFT) | (column > _RIGHT)]
        )
        velocity = jnp.where(is_reflected, -state.ball_velocity, state.ball_velocity)
        is_caught = (
            (row >= _PADDLE_ROW - 1)
            & (state.ball[0] < _PADDLE_ROW - 1)
            & (abs(column - paddle) <= 4)
        )
        paddle_zone = (column - paddle + 4) * 4 // 9
        velocity = jnp.where(is_caught, jnp.asarray(_BOUNCE_VELOCITIES)[paddle_zone], velocity)
        is_lost, (serve_key, distractor_key) = row >= _FLOOR, jax.random.split(key)
        ball, velocity = jnp.where(
            is_lost,
            jnp.stack(_sample_serve(serve_key)),
            jnp.stack([state.ball + velocity, velocity]),
        )
        distractor_move = jax.random.randint(distractor_key, (2,), -2, 3)
        distractor = (state.distractor + distractor_move).clip(_LEFT, _RIGHT)
        next_state = BreakoutState(
            ball, velocity, paddle, distractor, state.bricks & ~is_hit, state.lives - is_lost
        )
        terminated = (next_state.lives == 0) | ~next_state.bricks.any()
        return next_state, _make_observation(next_state), 1.0 * is_hit.any(), terminated, {}


def _sample_serve(key: Array) -> tuple[Array, Array]:
    sample = jax.random.randint(key, (), 0, 32)
    return jnp.array([46, 20 + sample // 2]), jnp.array([1, sample % 2 * 2 - 1])


def _make_observation(state: BreakoutState) -> dict[str, Array]:
    positions = {
        "paddle": jnp.array([_PADDLE_ROW, state.paddle]),
        "ball": state.ball,
        "fly": state.distractor,
    }
    return {name: position.astype(jnp.float32) for name, position in positions.items()}
