"""Gymnasium ids for the scoreboard's Meta-World, MinAtar and bsuite tasks."""

from typing import Any

import gymnasium
import numpy as np

_META_WORLD_NAMES = "button-press drawer-open window-open door-open push faucet-open"
_MINATAR_GAMES = "breakout asterix space_invaders freeway"
_BSUITE_SETTINGS: dict[str, dict[str, Any]] = {  # each is in the experiment's own sweep
    "deep_sea": {"size": 20, "mapping_seed": 42},
    "memory_len": {"memory_length": 30},
    "memory_size": {"num_bits": 8},
    "catch": {},
    "catch_noise": {"noise_scale": 0.1, "seed": None},
    "discounting_chain": {"mapping_seed": 4},  # the bonus arrives at step 100
    "catch_scale": {"reward_scale": 0.001, "seed": None},
    "cartpole_swingup": {"height_threshold": 0.5, "x_reward_threshold": 0.5},
    "cartpole_noise": {"noise_scale": 1.0, "seed": None},
}


class SuccessReward(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Replaces the reward with `info["success"]`."""

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, is_terminated, is_truncated, info = self.env.step(action)
        return observation, float(info["success"]), bool(is_terminated), is_truncated, info


class BsuiteEnv(gymnasium.Env[np.ndarray, int]):
    """One bsuite environment. Shimmy 2.1 has no adapter for them."""

    def __init__(self, experiment: str) -> None:
        import bsuite

        self._env = bsuite.load(experiment, _BSUITE_SETTINGS[experiment])
        shape = self._env.observation_spec().shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float32)
        self.action_space = gymnasium.spaces.Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # bsuite takes a seed only at construction, and a reward wrapper has its own generator.
        for env in (self._env, getattr(self._env, "raw_env", None)):
            if seed is not None and hasattr(env, "_rng"):
                env._rng.seed(self.np_random.integers(2**32))
        return self._env.reset().observation, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        timestep = self._env.step(int(action))
        return timestep.observation, float(timestep.reward), timestep.last(), False, {}


def make_meta_world_env(name: str) -> gymnasium.Env[Any, Any]:
    import metaworld

    # `seed` fixes the 50 goal positions. Each instance selects among them with its own generator.
    env = metaworld.make_mt_envs(f"{name}-v3", seed=0, terminate_on_success=True)
    env.unwrapped.seed(int(np.random.default_rng().integers(2**31)))
    return SuccessReward(env)


def _register_envs() -> None:
    for name in _META_WORLD_NAMES.split():
        entry_point = f"{__name__}:make_meta_world_env"
        gymnasium.register(f"MetaWorld-{name}-v0", entry_point, kwargs={"name": name})
    for game in _MINATAR_GAMES.split():
        kwargs = {"game": game, "use_minimal_action_set": True}
        entry_point = "minatar.gym:BaseEnv"
        gymnasium.register(f"MinAtar-{game}-v0", entry_point, max_episode_steps=2500, kwargs=kwargs)
    for experiment in _BSUITE_SETTINGS:
        entry_point = f"{__name__}:BsuiteEnv"
        gymnasium.register(
            f"bsuite-{experiment}-v0", entry_point, kwargs={"experiment": experiment}
        )


_register_envs()
