"""The workloads of `throughput.py`: the same environment, networks and updates for each library."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np


class MovingSquareEnv(gymnasium.Env[np.ndarray, int]):
    """A square that moves across Atari-sized frames, with negligible simulation cost."""

    observation_space = gymnasium.spaces.Box(0, 255, (210, 160, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._step_count = [0, 0], 0
        return self._render_frame(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        axis, is_forward = divmod(action, 2)
        self._position[axis] = min(max(self._position[axis] + 20 * is_forward - 10, 0), 150)
        self._step_count += 1
        is_success = self._position == [150, 150]
        return self._render_frame(), float(is_success), is_success, self._step_count == 500, {}

    def _render_frame(self) -> np.ndarray:
        frame, (row, column) = np.zeros((210, 160, 3), np.uint8), self._position
        frame[row : row + 10, column : column + 10] = 255
        return frame


@dataclass(frozen=True)
class Workload:
    env: Any
    method: str
    baselines: tuple[str, ...] = ()  # if empty, Outrider uses its default settings
    num_envs: int = 16
    steps_per_env: int = 128  # between two update phases
    hidden_size: int = 64  # of both hidden layers
    batch_size: int = 256
    update_count: int = 4  # per update phase; for PPO, the number of epochs
    outrider_overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def learner(self) -> str:
        return self.method.partition("+")[0]

    @property
    def bonus(self) -> str:
        return self.method.partition("+")[2]

    @property
    def settings(self) -> dict[str, Any]:
        """Outrider's settings for this workload."""
        if not self.baselines:
            return self.outrider_overrides
        rollout_size = self.num_envs * self.steps_per_env
        replay_settings = {
            "updates_per_step": self.update_count / rollout_size,
            "initial_updates_per_step": 0.0,
        }
        sizes = {"learner.width": self.hidden_size, "learner.batch_size": self.batch_size}
        update_settings = (
            {"epochs": self.update_count} if self.learner == "ppo" else replay_settings
        )
        return {
            "num_envs": self.num_envs,
            "rollout_size": rollout_size,
            **sizes,
            **update_settings,
            **self.outrider_overrides,
        }


MONTEZUMA, GRID = "ALE/MontezumaRevenge-v5", "MiniGrid-DoorKey-8x8-v0"
# A baseline's PPO has two 64x64 networks. Outrider's has one shared network, with a width that
# gives the same number of multiplications.
_BONUS_ENVS = {"vectors": ("CartPole-v1", 90), "grids": (GRID, 144)}
_ENCODER_SETTINGS = {"encoder.width": 256, "encoder.dimensions": 128}
_BONUS_SETTINGS = {  # RLeXplore's sizes
    "rnd": {"measure.width": 256, "measure.depth": 1, "measure.output_size": 128},
    "icm": {**_ENCODER_SETTINGS, "measure.width": 256},
    "e3b": _ENCODER_SETTINGS,
    "ride": {"factors.0.encoder.width": 256, "factors.0.encoder.dimensions": 128},
    "ngu": {
        **_ENCODER_SETTINGS,
        "encoder.dimensions": 32,
        "lifelong.width": 256,
        "lifelong.depth": 1,
    },
    "re3": {**_ENCODER_SETTINGS, "neighbor_count": 5},
    "disagreement": {
        **_ENCODER_SETTINGS,
        "measure.width": 256,
        "ensemble_size": 4,
        "sample_fraction": 0.25,
    },
}
_LEARNER_ARGUMENTS: dict[str, dict[str, Any]] = {  # the baselines' default sizes, except for PPO
    "ppo": {"outrider_overrides": {"learner.width": 90}},
    "dqn": {
        "batch_size": 32,
        "outrider_overrides": {"window": 1, "use_double_q": False, "use_dueling": False},
    },
    "sac": {
        "hidden_size": 256,
        "update_count": 16,
        "outrider_overrides": {
            "policy_delay": 1,
            "critic_width": 256,
            "critic_count": 2,
            "tau": 0.02,
            "warmup_steps": 0,
        },
    },
    "td3": {"hidden_size": 256, "update_count": 16},
    "ddpg": {"hidden_size": 256, "update_count": 16},
}
_NATURE_CNN_SETTINGS = {
    "pixels.torso": "nature",
    "learner.width": 512,
    "measure.width": 128,
    "output_size": 128,
}


def _make_learner_workload(name: str, env_prefix: str, baselines: tuple[str, ...]) -> Workload:
    env = env_prefix + ("CartPole-v1" if name in ("ppo", "dqn") else "Pendulum-v1")
    rollout_arguments = {} if name == "ppo" else {"num_envs": 4, "steps_per_env": 4}
    # rejax's TD3 supports no other hidden size.
    size_override = {"hidden_size": 64} if name == "td3" and "rejax" in baselines else {}
    return Workload(
        env, name, baselines, **rollout_arguments, **_LEARNER_ARGUMENTS[name] | size_override
    )


WORKLOADS = {
    **{name: _make_learner_workload(name, "", ("sb3", "sbx")) for name in _LEARNER_ARGUMENTS},
    **{
        f"{name}-compiled": _make_learner_workload(name, "gymnax/", ("rejax",))
        for name in [*_LEARNER_ARGUMENTS][:4]
    },
    **{
        f"{name}-{observation_kind}": Workload(
            env, f"ppo+{name}", ("sb3",), outrider_overrides={"learner.width": width, **sizes}
        )
        for observation_kind, (env, width) in _BONUS_ENVS.items()
        for name, sizes in _BONUS_SETTINGS.items()
    },
    "rnd-pixels": Workload(
        MONTEZUMA, "ppo+rnd", ("sb3",), num_envs=8, outrider_overrides=_NATURE_CNN_SETTINGS
    ),
    "montezuma": Workload(MONTEZUMA, "ppo+rnd"),
    "canvas": Workload(MovingSquareEnv, "ppo+rnd"),
    "canvas-nature": Workload(MovingSquareEnv, "ppo+rnd", outrider_overrides=_NATURE_CNN_SETTINGS),
    "four-rooms": Workload("outrider/FourRooms-v0", "ppo+rnd"),
    "four-rooms-wide": Workload(
        "outrider/FourRooms-v0",
        "ppo+rnd",
        outrider_overrides={
            "num_envs": 4096,
            "learner.batch_size": 16384,
            "measure.batch_size": 8192,
        },
    ),
}
