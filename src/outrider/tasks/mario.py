"""Super Mario Bros, reconstructed from the Novelty-Pursuit paper (Li and Chen, 2020)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from outrider.envs.registry import make_registered_env

_STACK_SIZE, _FRAME_SKIP = 4, 4
_FLAG_REWARD = 50.0
_BLOCK_SIZE = 5  # side of a square block, in pixels
_ROWS, _COLUMNS = 41, 51  # blocks in the screen below the status bar
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class Mario(gymnasium.Env[Any, Any]):
    """One life in one level, with 7 actions and a stack of 4 grayscale frames.

    Each frame repeats the previous action with probability `sticky`. A step that increases the game
    score gives reward 1, and reaching the flag gives 50. Moving right gives no reward.
    """

    def __init__(self, level: str = "1-1", sticky: float = 0.25) -> None:
        game = make_registered_env(f"SuperMarioBros-{level}-v0", {})
        from gym_super_mario_bros.actions import SIMPLE_MOVEMENT
        from nes_py.wrappers import JoypadSpace

        self._game = JoypadSpace(game, SIMPLE_MOVEMENT)
        self._sticky = sticky
        self.action_space = self._game.action_space
        self.observation_space = spaces.Box(0, 255, (_ROWS, _COLUMNS, _STACK_SIZE), np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        screen, info = self._game.reset(seed=seed)
        self._frames = [_downsample_screen(screen)] * _STACK_SIZE
        self._action, self._score = 0, info["score"]
        return np.stack(self._frames, -1), _make_info(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        for _ in range(_FRAME_SKIP):
            if self.np_random.random() >= self._sticky:
                self._action = int(action)
            screen, _, terminated, _, info = self._game.step(self._action)
            if terminated:
                break
        reward = _FLAG_REWARD if info["flag_get"] else float(np.sign(info["score"] - self._score))
        self._frames = [*self._frames[1:], _downsample_screen(screen)]
        self._score = info["score"]
        return np.stack(self._frames, -1), reward, terminated, False, _make_info(info)

    def close(self) -> None:
        self._game.close()


def position(observation: Any, info: dict[str, Any]) -> tuple[int, int]:
    """Return Mario's position: the paper's goal space, for `goal=`.

    Args:
        observation: The step's observation. Unused.
        info: The step's info dictionary.

    Returns:
        (x, y) in pixels, from the start of the level and from the bottom of the screen.
    """
    return info["x"], info["y"]


def _make_info(info: dict[str, Any]) -> dict[str, Any]:
    # The game's y coordinate wraps around below the screen.
    height = 0 if info["y_viewport"] > 1 else int(info["y_pos"])
    return {"x": int(info["x_pos"]), "y": height, "is_success": bool(info["flag_get"])}


def _downsample_screen(screen: np.ndarray) -> np.ndarray:
    gray = screen[-_ROWS * _BLOCK_SIZE :, : _COLUMNS * _BLOCK_SIZE] @ _LUMA_WEIGHTS
    sums = gray.reshape(_ROWS, _BLOCK_SIZE, _COLUMNS, _BLOCK_SIZE).sum(1).sum(-1)
    return (sums / _BLOCK_SIZE**2).astype(np.uint8)
