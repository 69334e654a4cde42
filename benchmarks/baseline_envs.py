"""Environments and wrappers for the baseline libraries."""

import functools
import re
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper
from tasks import BaselineInput

from outrider.core.types import StepResult
from outrider.envs.factory import EnvFactory
from outrider.envs.observations import get_reported_success
from outrider.envs.registry import make_registered_env
from outrider.training.episode_statistics import EpisodeStatistics

_CATEGORY_COUNTS = (11, 6, 3)  # MiniGrid's object types, colors and door states
_OFFSETS = np.cumsum((0, *_CATEGORY_COUNTS[:-1]))
# The words of MiniGrid's and BabyAI's missions, without articles and the like.
_MISSION_WORDS = (
    *("red", "green", "blue", "purple", "yellow", "grey", "key", "ball", "box", "door", "object"),
    *("left", "right", "front", "behind", "go", "get", "fetch", "pick", "open", "put", "next"),
)


class DeepSea(gymnasium.Env[np.ndarray, int]):
    """Outrider's deep sea in NumPy. Stepping the JAX version singly would slow a baseline."""

    def __init__(self, size: int = 30) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 1, (size * size,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self._right_actions = np.random.RandomState(42).binomial(1, 0.5, (size, size)).tolist()
        self._size, self._row, self._column = size, 0, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        is_right = int(action) == self._right_actions[self._row][self._column]
        is_success = is_right and self._column == self._size - 1
        self._row += 1
        self._column = min(max(self._column + 2 * is_right - 1, 0), self._size - 1)
        reward = is_success - is_right * 0.01 / self._size
        is_terminated = self._row == self._size
        return self._get_observation(), reward, is_terminated, False, {"is_success": is_success}

    def _get_observation(self) -> np.ndarray:
        cells = np.zeros(self._size**2, np.float32)
        if self._row < self._size:
            cells[self._row * self._size + self._column] = 1
        return cells


class MissionObservation(gymnasium.ObservationWrapper[np.ndarray, Any, Any]):
    """Concatenates MiniGrid's one-hot view and the count of each word in the mission."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        size = encode_one_hot(env.observation_space["image"].low).size + len(_MISSION_WORDS)
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (size,), np.float32)

    def observation(self, observation: dict[str, Any]) -> np.ndarray:
        word_counts = _count_words(observation["mission"])
        return np.concatenate([encode_one_hot(observation["image"]), word_counts])


class MaskMethod(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Provides `info["action_mask"]` as `action_masks()`, which maskable PPO calls."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, self._info = self.env.reset(seed=seed, options=options)
        return observation, self._info

    def step(self, action: Any) -> Any:
        *_, self._info = result = self.env.step(action)
        return result

    def action_masks(self) -> np.ndarray:
        return self._info["action_mask"].astype(bool)


def make_env_factory(env: str, baseline_input: BaselineInput = "original") -> EnvFactory:
    """Return the factory of a baseline's training and evaluation environments."""
    source: Any = DeepSea if env == "outrider/DeepSea30-v0" else env
    if baseline_input != "original":
        source = functools.partial(_make_converted_env, env, baseline_input)
    return EnvFactory.from_env(source, {}, episode_limit=10_000)


def _make_converted_env(env_id: str, baseline_input: BaselineInput) -> gymnasium.Env[Any, Any]:
    env = make_registered_env(env_id, {})
    if baseline_input == "mission":
        return MissionObservation(env)
    if baseline_input == "previous-action":
        from popgym.wrappers import PreviousAction

        env = PreviousAction(env)
    space, size = env.observation_space, gymnasium.spaces.flatdim(env.observation_space)
    env = gymnasium.wrappers.TransformObservation(
        env,
        lambda observation: gymnasium.spaces.flatten(space, observation).astype(np.float32),
        gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32),
    )
    return MaskMethod(env) if baseline_input == "mask" else env


@functools.cache
def _count_words(mission: str) -> np.ndarray:
    words = re.findall(r"\w+", mission)
    return np.array([words.count(word) for word in _MISSION_WORDS], np.float32)


def encode_one_hot(views: np.ndarray) -> np.ndarray:
    """Encode MiniGrid views [..., 7, 7, 3] as flat vectors, much faster than MiniGrid's wrapper."""
    encoded = np.zeros((*views.shape[:-1], sum(_CATEGORY_COUNTS)), np.float32)
    np.put_along_axis(encoded, views + _OFFSETS, 1, axis=-1)
    return encoded.reshape(*views.shape[:-3], -1)


class TrainingVecEnv(VecEnvWrapper):
    """The training environments. Records every step with its task reward, for any caller."""

    def __init__(self, env_factory: EnvFactory, num_envs: int) -> None:
        self.is_grid = env_factory.name.startswith("MiniGrid")
        make_env = (
            (lambda: _keep_image_only(env_factory.make_env()))
            if self.is_grid
            else env_factory.make_env
        )
        vector_env = DummyVecEnv([make_env] * num_envs)
        self._encode: Callable[[Any], Any] = (
            encode_one_hot if self.is_grid else lambda observation: observation
        )
        space = vector_env.observation_space
        if self.is_grid:
            space = gymnasium.spaces.Box(0, 1, encode_one_hot(space.low).shape, np.float32)
        super().__init__(vector_env, space)
        self._statistics = EpisodeStatistics(baseline_reward=0.0)
        self._pending_steps: list[tuple[np.ndarray, np.ndarray, list[int]]] = []

    def reset(self) -> Any:
        self.get_statistics().restart_episodes()
        return self._encode(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        self._pending_steps.append(
            (rewards.copy(), dones, [get_reported_success(info) for info in infos])
        )
        for info in (infos[env_index] for env_index in np.flatnonzero(dones)):
            info["terminal_observation"] = self._encode(info["terminal_observation"])
        return self._encode(observations), rewards, dones, infos

    def get_statistics(self) -> EpisodeStatistics:
        if self._pending_steps:
            reward, done, success = map(np.array, zip(*self._pending_steps, strict=True))
            self._statistics.add_steps(StepResult({}, reward, done, done, success.astype(np.int8)))
            self._pending_steps.clear()
        return self._statistics


def _keep_image_only(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(env)
