"""A bonus wrapper for Gymnasium vector environments."""

from os import PathLike
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from outrider.bonuses.bonus import Bonus
from outrider.core.interfaces import Measure
from outrider.wrappers.online_bonus import OnlineBonus


class AddBonus(VectorWrapper):
    """Adds a bonus to the rewards under any autoreset mode, and reports it as `info["bonus"]`.

    Args:
        env: The environments to wrap.
        bonus: A name from `outrider methods`, a product such as `episodic*counts`, a `Measure` or a
            `Bonus`.
        weight: Approximate standard deviation of the bonus's returns. None uses the weight of a
            `Bonus`, and otherwise 0.3, which suits a task reward of 1.
        seed: Seed for initializing the bonus.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        bonus: str | Measure | Bonus = "episodic*counts",
        weight: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(env)
        spaces = env.single_observation_space, env.single_action_space
        self._online_bonus = OnlineBonus(bonus, weight, seed, spaces, env.num_envs)
        self._autoreset_mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._is_resetting = np.zeros(env.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        reset_mask = np.array((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        observation, info = self.env.reset(seed=seed, options=options)
        self._online_bonus.start_episodes(observation, reset_mask)
        self._is_resetting &= ~reset_mask
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        done, is_resetting = terminated | truncated, self._is_resetting
        is_same_step = self._autoreset_mode == AutoresetMode.SAME_STEP
        final_observations = (
            {i: info["final_obs"][i] for i in np.flatnonzero(done)} if is_same_step else {}
        )
        # A step that only resets an environment is recorded as a self-transition at the initial
        # state.
        self._online_bonus.start_episodes(observation, is_resetting)
        step = actions, observation, reward, terminated, truncated, final_observations
        bonus = self._online_bonus(*step) * ~is_resetting
        self._online_bonus.start_episodes(observation, is_resetting)
        self._is_resetting = done & (self._autoreset_mode == AutoresetMode.NEXT_STEP)
        info = {**info, "bonus": bonus, "_bonus": np.ones(self.num_envs, bool)}
        return observation, reward + bonus, terminated, truncated, info

    def save(self, path: str | PathLike[str]) -> None:
        """Write the bonus's state to the file `path`."""
        self._online_bonus.save(path)

    def load(self, path: str | PathLike[str]) -> None:
        """Load the file `path`, which must have the same bonus, spaces and `num_envs`."""
        self._online_bonus.load(path)
