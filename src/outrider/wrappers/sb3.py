"""A bonus wrapper for Stable-Baselines3."""

from os import PathLike
from typing import Any

import numpy as np

from outrider.bonuses.bonus import Bonus
from outrider.core.errors import OutriderError, make_missing_extra_error
from outrider.core.interfaces import Measure
from outrider.wrappers.online_bonus import OnlineBonus

try:
    from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
except ModuleNotFoundError:
    raise make_missing_extra_error("sb3", "VecBonus") from None


class VecBonus(VecEnvWrapper):  # type: ignore[misc]
    """The equivalent of `AddBonus` for a Stable-Baselines3 `VecEnv`.

    Apply it outside `Monitor`, which then logs the task's own returns, and inside `VecNormalize`.

    Args:
        venv: The environments to wrap.
        bonus: A name from `outrider methods`, a product such as `episodic*counts`, a `Measure` or a
            `Bonus`.
        weight: Approximate standard deviation of the bonus's returns. None uses the weight of a
            `Bonus`, and otherwise 0.3, which suits a task reward of 1.
        seed: Seed for initializing the bonus.
    """

    def __init__(
        self,
        venv: VecEnv,
        bonus: str | Measure | Bonus = "episodic*counts",
        weight: float | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise OutriderError("VecBonus requires venv to be a VecEnv, as from `make_vec_env`.")
        super().__init__(venv)
        spaces = venv.observation_space, venv.action_space
        self._online_bonus = OnlineBonus(bonus, weight, seed, spaces, venv.num_envs)

    def reset(self) -> Any:
        observation = self.venv.reset()
        self._online_bonus.start_episodes(observation, np.ones(self.num_envs, bool))
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observation, reward, done, infos = self.venv.step_wait()
        is_truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos])
        final_observations = {i: infos[i]["terminal_observation"] for i in np.flatnonzero(done)}
        terminated, truncated = done & ~is_truncated, done & is_truncated
        bonus = self._online_bonus(
            self._actions, observation, reward, terminated, truncated, final_observations
        )
        for info, env_bonus in zip(infos, bonus.tolist(), strict=True):
            info["bonus"] = env_bonus
        return observation, reward + bonus, done, infos

    def save(self, path: str | PathLike[str]) -> None:
        """Write the bonus's state to the file `path`."""
        self._online_bonus.save(path)

    def load(self, path: str | PathLike[str]) -> None:
        """Load the file `path`, which must have the same bonus, spaces and `num_envs`."""
        self._online_bonus.load(path)
