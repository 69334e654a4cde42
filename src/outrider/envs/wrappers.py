"""The `Episode` record, and the wrapper that applies a user's `success=` function to it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from outrider.envs.observations import get_final_observation


@dataclass
class Episode:
    """A finished episode, as passed to a `success=` function.

    Attributes:
        observations: The environment's own observations, from the reset to the final one. There is
            one more than there are actions.
        infos: The info returned with each observation.
        actions: The action of each step, as the environment received it.
        rewards: The reward of each step.
        terminated: True if the episode terminated, False if it was only truncated.
    """

    observations: list[Any]
    infos: list[dict[str, Any]]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False

    @property
    def total_reward(self) -> float:
        """The undiscounted return."""
        return sum(self.rewards)


class SuccessWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Reports the result of `success_function` as `info["is_success"]`."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], success_function: Callable[[Episode], bool]
    ) -> None:
        super().__init__(env)
        self._success_function = success_function

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._episode = Episode([copy.deepcopy(observation)], [dict(info)])
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._episode.actions.append(copy.deepcopy(action))  # `step` may change it in place
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = get_final_observation(observation, info)
        episode, reward = self._episode, float(np.asarray(reward).item())
        episode.observations.append(copy.deepcopy(observation))
        episode.infos.append(dict(info))
        episode.rewards.append(reward)
        episode.terminated = bool(terminated)
        is_success = bool((terminated or truncated) and self._success_function(episode))
        return observation, reward, terminated, truncated, {**info, "is_success": is_success}
