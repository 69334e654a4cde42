"""Replay of recorded action sequences in a vector environment."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Observation
from outrider.envs.masks import is_allowed
from outrider.envs.vector.base import VectorEnv


class ReplayResult(NamedTuple):
    """The state after `replay_actions`. Each array has one row per sequence."""

    observation: Observation
    step_counts: np.ndarray  # actions executed
    rewards: np.ndarray  # [sequences, length of the longest], 0 beyond `step_counts`
    is_done: np.ndarray  # whether the last executed action ended the episode
    terminated: np.ndarray
    is_success: np.ndarray


def replay_actions(
    envs: VectorEnv,
    env_indices: np.ndarray,
    sequences: Sequence[Action],
    seeds: np.ndarray | None = None,
    spec: EnvironmentSpec | None = None,
    before_step: Callable[[int, Observation], None] = lambda *_: None,
) -> ReplayResult:
    """Execute one action sequence in each environment, in parallel.

    Args:
        envs: The vector environment.
        env_indices: The environment of each sequence, in ascending order.
        sequences: Actions [steps, ...]. Their lengths may differ.
        seeds: Seeds of a reset before the first action. None continues from the current states,
            and the result's `observation` is then empty.
        spec: If given, a sequence stops at its episode's end or before an action that the mask
            forbids. Otherwise every action is executed.
        before_step: Called with the step index and the observations before each step. The
            arrays are overwritten by that step.
    """
    observation = {} if seeds is None else envs.reset(env_indices, seeds)
    lengths = np.array([len(sequence.discrete) for sequence in sequences])
    offsets = lengths.cumsum() - lengths
    all_actions = Action(*map(np.concatenate, zip(*sequences, strict=True)))
    step_counts = np.zeros(len(lengths), int)
    rewards = np.zeros((len(lengths), lengths.max()))
    is_done, terminated, is_success = np.zeros((3, len(lengths)), bool)
    is_active = lengths > 0
    for step in range(lengths.max()):
        is_active &= lengths > step
        # Inactive rows get an arbitrary action, which is not executed.
        action = Action(*(array[(offsets + step) * is_active] for array in all_actions))
        if spec:
            is_active &= ~is_done & is_allowed(spec, observation, action)
        if not (rows := np.flatnonzero(is_active)).size:
            break
        before_step(step, observation)
        result = envs.step(env_indices[rows], Action(*(array[rows] for array in action)))
        for name, values in observation.items():
            values[rows] = result.observation[name]
        step_counts[rows], rewards[rows, step] = step + 1, result.reward
        is_done[rows], terminated[rows] = result.done, result.terminated
        is_success[rows] = result.success > 0
    return ReplayResult(
        observation, step_counts, rewards, is_done, terminated, is_success & is_done
    )
