"""Writers of the stored fixtures, and the outputs that are recorded with them.

`python tests/fixtures.py` writes the fixtures that the current format lacks. The fixtures of a
released format never change.
"""

import contextlib
import json
from pathlib import Path

import fixture_envs
import gymnasium
import numpy as np
from gymnasium import spaces

import outrider
from outrider import programs, skills, transfer
from outrider.storage.files import FORMAT_VERSION
from outrider.wrappers import AddBonus

FIXTURE_ROOT = Path(__file__).parent / "stored"

_ON_POLICY = {"num_envs": 4, "rollout_size": 128, "width": 16}
_OFF_POLICY = {"num_envs": 4, "capacity": 1024, "width": 16}
_AUTO = {
    **_ON_POLICY,
    "allowance": 1000,
    "demonstration_buffer_size": 64,
    "env_count": 8,
    "table_size": 256,
}
# Name: environment, method, steps and settings.
RUNS = {
    "continuous-ppo": ("Pendulum-v1", "ppo", 1000, _ON_POLICY),
    "continuous-sac": ("Pendulum-v1", "sac", 1000, _OFF_POLICY),
    "recurrent": ("CartPole-v1", "ppo+recurrent", 1000, _ON_POLICY),
    "minigrid": ("MiniGrid-DoorKey-5x5-v0", "ppo", 1000, _ON_POLICY),
    "grid": (fixture_envs.GridEnv, "ppo", 1000, _ON_POLICY),
    "image": (
        fixture_envs.ImageEnv,
        "ppo",
        800,
        {**_ON_POLICY, "pixels.side": 32, "pixels.stack": 2},
    ),
    "weather": (fixture_envs.WeatherEnv, "auto", 4000, _AUTO),
    "info-mask": ("Taxi-v4", "dqn", 1000, _OFF_POLICY),
    "method-mask": (fixture_envs.MaskMethodEnv, "dqn", 1000, _OFF_POLICY),
    "goals": (fixture_envs.GoalEnv, "dqn+her", 1000, _OFF_POLICY),
    "goal-policy": (fixture_envs.LineEnv, "novelty-pursuit", 1000, _OFF_POLICY),
    "tabular": ("outrider/RiverSwim-v0", "psrl", 1000, {}),
    "curriculum": (fixture_envs.LineEnv, "gene", 1500, {**_ON_POLICY, "buffer_size": 32}),
    "second-stage": (
        fixture_envs.LineEnv,
        "auto",
        26_000,
        {**_AUTO, "stages.0.plateau_timeout_steps": 1},
    ),
}
SEARCH = {"env": "FrozenLake-v1", "steps": 3000, "env_kwargs": {"is_slippery": False}}
COMPARISON = {
    "envs": ["FrozenLake-v1"],
    "methods": ["ppo"],
    "seeds": 1,
    "steps": 700,
    "settings": _ON_POLICY,
}
LANGUAGE = programs.Language(
    operations={"increment": lambda x: x + 1, "double": lambda x: 2 * x, "negate": lambda x: -x},
    sample=lambda rng: int(rng.integers(1, 9)),
)


def make_observation(space, step):
    """Return a deterministic value from anywhere in `space`, usually outside the training data."""
    if isinstance(space, spaces.Dict):
        return {key: make_observation(subspace, step) for key, subspace in space.items()}
    if isinstance(space, spaces.Discrete):
        return 7 * step % int(space.n)
    if not isinstance(space, spaces.Box):
        return ""
    fractions = (np.arange(space.low.size) * 7919 + step * 104_729) % 1009 / 1009
    low, high = (np.clip(bound, -3000, 3000).astype(float) for bound in (space.low, space.high))
    return (low + fractions.reshape(space.shape) * (high - low)).astype(space.dtype)


def get_policy_actions(run_directory, name):
    """Return greedy and sampled actions, along one episode and on synthetic observations."""
    policy, actions = outrider.load(run_directory), []
    env = RUNS[name][0]
    if name == "minigrid":
        env = f"minigrid:{env}"
    env = gymnasium.make(env) if isinstance(env, str) else env()
    for policy.greedy in (True, False):
        observation, info = env.reset(seed=0)
        policy.reset(seed=0)
        for _ in range(16):
            actions.append(policy(observation, 0.0, info))
            observation, _, terminated, truncated, info = env.step(actions[-1])
            if terminated or truncated:
                break
        observations = (make_observation(env.observation_space, step) for step in range(48))
        actions += [policy(observation, 0.0, info) for observation in observations]
    return np.array(actions).tolist()


def make_bonus_wrappers():
    grid_envs = gymnasium.vector.SyncVectorEnv([fixture_envs.GridEnv] * 8)
    return {
        "vector-bonus": AddBonus(gymnasium.make_vec("MountainCar-v0", 8, "sync"), "rnd"),
        "grid-bonus": AddBonus(grid_envs, "rnd"),
    }


def get_bonuses(wrapper, step_count):
    wrapper.reset(seed=0)
    actions = ((np.arange(8) + step // 9) % 3 for step in range(step_count))
    return [wrapper.step(action)[4]["bonus"].tolist() for action in actions]


def get_tool_outputs(directory):
    """Load each standalone API's file from `directory`, and return its outputs on fixed inputs."""
    wrappers = make_bonus_wrappers()
    for name, wrapper in wrappers.items():
        wrapper.load(directory / f"{name}.safetensors")
    play_policy = skills.PlayPolicy.load(directory / "play-policy.safetensors")
    synthesizer = programs.Synthesiser.load(directory / "synthesizer.safetensors", LANGUAGE)
    encoder = transfer.LatentEncoder.load(directory / "encoder.safetensors")
    points = np.linspace(-30, 30, 24).reshape(12, 2)
    return {
        **{name: get_bonuses(wrapper, 4) for name, wrapper in wrappers.items()},
        "play_policy": [play_policy(point, np.zeros(2)).tolist() for point in points],
        "synthesizer": synthesizer.solve([(1, -4), (3, -8)]),
        "encoder": encoder(points).tolist(),
    }


def write_tools(directory):
    directory.mkdir()
    for name, wrapper in make_bonus_wrappers().items():
        get_bonuses(wrapper, 520)
        wrapper.save(directory / f"{name}.safetensors")
    rng = np.random.default_rng(0)
    episodes = [
        (actions.cumsum(0) - actions, actions) for actions in rng.uniform(-0.1, 0.1, (8, 20, 2))
    ]
    play_policy = skills.play_lmp(episodes, window=4, updates=20, width=16)
    play_policy.save(directory / "play-policy.safetensors")
    synthesizer = programs.train(LANGUAGE, length=3, programs=50, updates=20)
    synthesizer.save(directory / "synthesizer.safetensors")
    states = rng.uniform(-1, 1, (200, 2))
    encoder = transfer.latent_encoder([(states, states[:, 0])], dimensions=1, updates=20)
    encoder.save(directory / "encoder.safetensors")
    (directory / "outputs.json").write_text(json.dumps(get_tool_outputs(directory)))


def write_run(directory):
    env, method, steps, settings = RUNS[directory.name]
    outrider.solve(
        env, method=method, steps=steps, settings=settings, target_return=1e9, out=directory
    )
    actions = get_policy_actions(directory, directory.name)
    (directory / "actions.json").write_text(json.dumps(actions))


def write_missing_fixtures():
    writers = dict.fromkeys(RUNS, write_run) | {
        "search": lambda directory: outrider.search(**SEARCH, out=directory),
        "comparison": lambda directory: outrider.compare(**COMPARISON, out=directory),
        "tools": write_tools,
    }
    (root := FIXTURE_ROOT / f"format-{FORMAT_VERSION}").mkdir(exist_ok=True)
    with contextlib.chdir(root):
        for name, write in writers.items():
            if not Path(name).exists():
                write(Path(name))
    for lock_path in root.rglob(".lock"):
        lock_path.unlink()


if __name__ == "__main__":
    write_missing_fixtures()
