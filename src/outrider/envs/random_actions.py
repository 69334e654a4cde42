"""Uniformly random actions that obey the action mask, and rollouts of that policy."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import ACTION_MASK_KEY, Action, Observation, StepResult, get_batch_size
from outrider.envs.masks import MaskReader, is_allowed
from outrider.envs.vector.base import VectorEnv


class RandomRollout:
    """Steps one environment with random actions, and starts each episode from the next of `seeds`.

    An action is repeated with `repeat_probability`, also across a reset.
    """

    def __init__(
        self,
        envs: VectorEnv,
        spec: EnvironmentSpec,
        seeds: Iterator[int],
        rng: np.random.Generator,
        env_index: int = 0,
        repeat_probability: float = 0.0,
    ) -> None:
        self._envs, self._spec, self._seeds, self._rng = envs, spec, seeds, rng
        self._env_indices, self._repeat_probability = np.array([env_index]), repeat_probability
        self._previous_action: Action | None = None
        self.observation: Observation = {}  # empty between episodes
        self.last_step_seconds = 0.0

    def ensure_running(self) -> Observation:
        """Reset if no episode is running, and return the current observation."""
        if not self.observation:
            self.observation = self._envs.reset(self._env_indices, np.array([next(self._seeds)]))
        return self.observation

    def end_episode(self) -> None:
        self.observation = {}

    def step(self) -> tuple[Action, StepResult]:
        observation = self.ensure_running()
        action = sample_random_actions(
            self._spec, observation, self._rng, self._previous_action, self._repeat_probability
        )
        self._previous_action = action if self._repeat_probability else None
        start_time = time.perf_counter()
        result = self._envs.step(self._env_indices, action)
        self.last_step_seconds = time.perf_counter() - start_time
        self.observation = {} if result.done[0] else result.observation
        return action, result


def sample_random_actions(
    spec: EnvironmentSpec,
    observation: Observation,
    rng: np.random.Generator,
    previous_action: Action | None = None,
    repeat_probability: np.ndarray | float = 0.0,
) -> Action:
    """Sample an allowed action per row, repeating `previous_action` with `repeat_probability`."""
    row_count = len(previous_action.discrete) if previous_action else get_batch_size(observation)
    mask = observation.get(ACTION_MASK_KEY)
    if mask is None:
        discrete = rng.random((row_count, len(spec.discrete_sizes))) * spec.discrete_sizes
    else:
        parts = np.split(mask + rng.random(mask.shape), np.cumsum(spec.discrete_sizes)[:-1], -1)
        discrete = np.column_stack([scores.argmax(-1) for scores in parts])
    continuous = rng.uniform(-1, 1, (row_count, spec.continuous_size))
    action = Action(discrete.astype(np.int32), continuous.astype(np.float32))
    if previous_action is None:
        return action
    is_selected = rng.random(row_count) < repeat_probability
    should_repeat = (is_selected & is_allowed(spec, observation, previous_action))[:, None]
    return Action(
        *(np.where(should_repeat, *pair) for pair in zip(previous_action, action, strict=True))
    )


def get_allowed_action(spec: EnvironmentSpec, observation: Any, info: dict[str, Any]) -> Any:
    """Return an action-space value that the mask allows. Equal masks give equal actions."""
    batch = {ACTION_MASK_KEY: np.ones((1, sum(spec.discrete_sizes)))}
    if spec.discrete_sizes:
        batch[ACTION_MASK_KEY][0] = MaskReader(spec)(observation, info)
    rng, previous_action = np.random.default_rng(0), spec.make_zero_action(1)
    action = sample_random_actions(spec, batch if spec.discrete_sizes else {}, rng, previous_action)
    return spec.to_env_actions(action)[0]
