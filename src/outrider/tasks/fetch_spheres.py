"""The Fetch task, reconstructed from the Novelty-Pursuit paper (Li and Chen, 2020)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from outrider.core.types import ACHIEVED_GOAL_KEY
from outrider.envs.registry import make_registered_env

SPHERE_POSITIONS = np.array(
    [(1.2, 0.9, 0.65), (1.1, 0.72, 0.45), (1.2, 0.5, 0.6), (1.45, 0.5, 0.55)]
)
_RADIUS = 0.05  # FetchReach's distance threshold; the paper does not specify one
_STEP_PENALTY = 1 / 50


class FetchSpheres(gymnasium.Env[Any, Any]):
    """FetchReach's arm, with four spheres to collect in 50 steps.

    Touching a sphere gives reward 1 and removes it, and any other step gives -1 / 50. Collecting
    the last sphere terminates the episode. The observation is the gripper's state and a mask of the
    remaining spheres.
    """

    def __init__(self) -> None:
        self._arm = make_registered_env("FetchReach-v4", {}).unwrapped
        self.action_space = self._arm.action_space
        self.observation_space = spaces.Dict(
            gripper=spaces.Box(-np.inf, np.inf, (3,)),
            motion=spaces.Box(-np.inf, np.inf, (3,)),
            spheres=spaces.Box(0, 1, (len(SPHERE_POSITIONS),)),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._is_remaining = np.ones(len(SPHERE_POSITIONS), bool)
        return self._observe(self._arm.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        arm_observation = self._arm.step(action)[0]
        distances = np.linalg.norm(SPHERE_POSITIONS - arm_observation[ACHIEVED_GOAL_KEY], axis=-1)
        is_collected = self._is_remaining & (distances < _RADIUS)
        self._is_remaining &= ~is_collected
        reward = 1.0 if is_collected.any() else -_STEP_PENALTY
        terminated = not self._is_remaining.any()
        return self._observe(arm_observation), reward, terminated, False, {"is_success": terminated}

    def close(self) -> None:
        self._arm.close()

    def _observe(self, arm_observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        fields = {
            "gripper": arm_observation[ACHIEVED_GOAL_KEY],
            "motion": arm_observation["observation"][5:8],
            "spheres": self._is_remaining,
        }
        return {name: values.astype(np.float32) for name, values in fields.items()}
