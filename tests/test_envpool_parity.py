"""Parity tests between EnvPool's environments and the Gymnasium originals.

EnvPool samples its own initial states, so each original is set to EnvPool's state and both then
take the same actions. Initial state distributions are compared by mean and mean absolute deviation.
"""

import dataclasses
import re
from contextlib import closing

import gymnasium
import minigrid  # noqa: F401 - registers its ids
import numpy as np
import pytest
from minigrid.core.constants import COLOR_NAMES, IDX_TO_COLOR, IDX_TO_OBJECT
from minigrid.core.grid import Grid
from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core import verifier
from minigrid.utils.baby_ai_bot import BabyAIBot
from numpy.testing import assert_allclose
from scipy import ndimage

from outrider.core.types import Action
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.vector import envpool_env
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.envs.vector.base import SyncVectorEnv

envpool = pytest.importorskip("envpool")

WALL = 2
FIRST_ENV = np.zeros(1, np.int64)
CLASSIC_CONTROL_IDS = ["CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"]
SUPPORTED_IDS = [*filter(envpool_env.is_envpool_candidate, envpool.list_all_envs())]
MINIGRID_IDS = [name for name in SUPPORTED_IDS if name.startswith("MiniGrid")]
MISSION_IDS = [name for name in MINIGRID_IDS if re.search("Fetch|GoTo|PutNear", name)]
BABYAI_IDS = [name for name in SUPPORTED_IDS if name.startswith("BabyAI")]


def make_backend(name, **kwargs):
    env_factory = EnvFactory.from_env(name, kwargs, 10_000)
    metadata = inspect_env(env_factory, {})
    spec = dataclasses.replace(metadata.reader.spec, texts=metadata.text_fields)
    return VectorEnvFactory(env_factory, metadata.with_spec(spec), "auto", 0.0)


def test_goal_on_last_allowed_step_terminates_episode():
    backend = make_backend("MiniGrid-Empty-5x5-v0")
    with closing(backend.make_training_envs(1, 0)) as pool_envs:
        pool_envs.reset(FIRST_ENV, FIRST_ENV)
        for action in [6] * 95 + [2, 2, 1, 2, 2]:  # no-ops, then the path to the goal
            result = pool_envs.step(FIRST_ENV, Action(np.int32([[action]]), np.zeros((1, 0))))
    assert result.terminated and result.truncated and result.reward == pytest.approx(0.1)


def test_envpool_preserves_time_limit_and_env_order():
    with closing(make_backend("MountainCar-v0").make_training_envs(3, 0)) as pool_envs:
        env_indices = np.array([0, 2])
        noop_action = Action(np.ones((2, 1), np.int32), np.zeros((2, 0)))
        initial_observation = pool_envs.reset(np.arange(3), np.arange(3))["observation"]
        results = [pool_envs.step(env_indices, noop_action) for _ in range(200)]
    assert_allclose(
        results[0].observation["observation"], initial_observation[env_indices], atol=1e-3
    )
    assert [result.truncated.all() for result in results] == [False] * 199 + [True]
    assert not results[-1].terminated.any()


def assert_parity(name, align_state, episodes=2, tolerance=1e-4, steps=10_000, make_expert=None):
    """Return the number of rewards. Actions are random, or from `make_expert(env)`."""
    reward_count = 0
    backend, rng = make_backend(name), np.random.default_rng(0)
    assert backend.name == "envpool"
    env, reader = backend.env_factory.make_env(), backend.metadata.reader
    spec, reference_envs = reader.spec, SyncVectorEnv(lambda: env, reader)
    with closing(backend.make_training_envs(1, 0)) as pool_envs, closing(reference_envs):
        for _ in range(episodes):
            initial_observation = pool_envs.reset(FIRST_ENV, FIRST_ENV)
            reference_envs.reset(FIRST_ENV, FIRST_ENV)
            align_state(
                env.unwrapped,
                {key: value[0] for key, value in initial_observation.items()},
                pool_envs,
            )
            expert = make_expert and make_expert(env)
            for step in range(steps):
                if expert:
                    action = Action(np.int32([[expert()]]), np.zeros((1, 0), np.float32))
                elif step % 3 == 0 or name.startswith(("MiniGrid", "BabyAI")):
                    discrete = np.int32(
                        rng.random((1, len(spec.discrete_sizes))) * spec.discrete_sizes
                    )
                    action = Action(
                        discrete, np.float32(rng.uniform(-1, 1, (1, spec.continuous_size)))
                    )
                expected = reference_envs.step(FIRST_ENV, action)
                actual = pool_envs.step(FIRST_ENV, action)
                for key, value in expected.observation.items():
                    assert_allclose(actual.observation[key], value, atol=tolerance, err_msg=key)
                assert_allclose(actual.reward, expected.reward, atol=tolerance)
                assert (actual.done, actual.success) == (expected.done, expected.success)
                assert actual.terminated == expected.terminated
                reward_count += expected.reward[0] > 0
                if expected.done:
                    break
    return reward_count


def align_classic(env, initial_observation, pool_envs):
    features = initial_observation["observation"].astype(np.float64)
    angle_count = 2 if type(env).__name__ == "AcrobotEnv" else 0
    cosines, sines = features[: 2 * angle_count].reshape(-1, 2).T
    env.state = np.concatenate([np.arctan2(sines, cosines), features[2 * angle_count :]])


def align_maze(env, initial_observation, pool_envs):
    env.point_env.set_state(*initial_observation["observation"].astype(np.float64).reshape(2, 2))
    env.goal = initial_observation["desired_goal"].astype(np.float64)


def get_layout(pool_envs, env):
    """Return EnvPool's state, cells and box contents, cropping the unused rooms of small mazes."""
    state = pool_envs._pool.debug_states()[0]
    assert np.less(state.agent_pos, (env.width, env.height)).all()
    grids = np.reshape([state.grid, state.grid_contains], (2, state.width, state.height, 3))
    return state, *grids[:, : env.width, : env.height]


def count_objects(grid, agent_position):
    kinds, components = 3 * grid[..., 0] + grid[..., 2], ndimage.label(grid[..., 0] != WALL)[0]
    reachable = kinds[components == components[tuple(agent_position)]]
    return [*np.bincount(kinds.ravel(), None, 33), *np.bincount(reachable, None, 33)]


def align_minigrid(env, initial_observation, pool_envs):
    state, cells, box_contents = get_layout(pool_envs, env)
    env.grid = Grid.decode(cells)[0]
    env.agent_pos, env.agent_dir = state.agent_pos, state.agent_dir
    for x, y in np.argwhere(box_contents[..., 0] > 1):
        env.grid.get(x, y).contains = WorldObj.decode(*box_contents[x, y])
    if min(state.target_pos) >= 0:
        env.obj = env.door = env.grid.get(*state.target_pos)
    doors = {cell.color: cell for cell in env.grid.grid if cell and cell.type == "door"}
    env.red_door, env.blue_door = doors.get("red"), doors.get("blue")
    env.success_pos, env.failure_pos = state.success_pos, state.failure_pos
    env.mission, env.target_pos = state.mission, state.target_pos
    env.targetType, env.targetColor = (
        IDX_TO_OBJECT[state.target_type],
        IDX_TO_COLOR[state.target_color],
    )
    env.move_type, env.moveColor = IDX_TO_OBJECT[state.move_type], IDX_TO_COLOR[state.move_color]


def align_babyai(env, initial_observation, pool_envs):
    align_minigrid(env, initial_observation, pool_envs)
    for x, y in np.ndindex(env.width, env.height):
        if cell := env.grid.get(x, y):
            cell.cur_pos = x, y
    first_instruction = getattr(env.instrs, "instr_a", env.instrs)
    env.instrs = parse_instruction(env.mission, getattr(first_instruction, "strict", False))
    assert env.instrs.surface(env) == env.mission
    env.instrs.reset_verifier(env)
    if not env.fixed_max_steps:
        room_count = env.num_rows * env.num_cols
        env.max_steps = env.num_navs_needed(env.instrs) * env.room_size**2 * room_count
    assert get_layout(pool_envs, env)[0].max_steps == env.max_steps


def parse_instruction(mission, is_strict):
    """Invert the `surface` method of BabyAI's instructions."""
    for separator, instruction_class in (
        (", then ", verifier.BeforeInstr),
        (" after you ", verifier.AfterInstr),
        (" and ", verifier.AndInstr),
    ):
        if separator in mission:
            parts = mission.split(separator)
            return instruction_class(*(parse_instruction(part, is_strict) for part in parts))
    objects = []
    for phrase in mission.split(" next to "):
        vocabularies = verifier.OBJ_TYPES, COLOR_NAMES, verifier.LOC_NAMES
        attributes = (
            next((x for x in phrase.split() if x in words), None) for words in vocabularies
        )
        objects.append(verifier.ObjDesc(*attributes))
    if mission.startswith("go"):
        return verifier.GoToInstr(*objects)
    classes = {
        "open": verifier.OpenInstr,
        "pick": verifier.PickupInstr,
        "put": verifier.PutNextInstr,
    }
    return classes[mission.split()[0]](*objects, strict=is_strict)


@pytest.mark.parametrize("name", CLASSIC_CONTROL_IDS)
def test_classic_control_dynamics_match(name):
    # Acrobot is chaotic, so rounding error in the initial state grows quickly.
    assert_parity(name, align_classic, tolerance=1e-3, steps=50 if name == "Acrobot-v1" else 10_000)


@pytest.mark.parametrize(
    "size, steps", [("UMaze", 10_000), ("MediumDense", 200), ("Large_Diverse_GR", 200)]
)
def test_point_maze_dynamics_match(size, steps):
    assert_parity(f"PointMaze_{size}-v3", align_maze, tolerance=1e-3, steps=steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", MINIGRID_IDS)
def test_minigrid_dynamics_match(name):
    assert_parity(name, align_minigrid, episodes=1, steps=300)


@pytest.mark.slow
@pytest.mark.parametrize("name", MISSION_IDS)
def test_minigrid_mission_rewards_match(name):
    episode_count = 250 if "PutNear" in name else 50 if "GoTo" in name else 15
    assert assert_parity(name, align_minigrid, episodes=episode_count) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", BABYAI_IDS)
def test_babyai_dynamics_match(name):
    """Random actions test failures and truncation. MiniGrid's planner tests the rewards."""
    assert_parity(name, align_babyai, episodes=2, steps=130)
    assert assert_parity(name, align_babyai, 3, make_expert=lambda env: BabyAIBot(env).replan) > 0


def describe_episode(grid, agent_position, mission, max_steps):
    words = *COLOR_NAMES, *verifier.OBJ_TYPES, *verifier.LOC_NAMES, "a", "put", "then", "and"
    word_counts = [mission.split().count(word) for word in words]
    return [*count_objects(grid, agent_position), *word_counts, max_steps]


@pytest.mark.parametrize(
    "name", [*MINIGRID_IDS, *(pytest.param(name, marks=pytest.mark.slow) for name in BABYAI_IDS)]
)
def test_minigrid_layout_statistics_match(name):
    """The means match of the time limit, and of the counts of words and of (reachable) objects."""
    env, reference_counts, envpool_counts = gymnasium.make(name).unwrapped, [], []
    with closing(make_backend(name).make_training_envs(1, 0)) as pool_envs:
        for seed in range(20):
            env.reset(seed=seed)
            pool_envs.reset(FIRST_ENV, FIRST_ENV)
            state, cells, _ = get_layout(pool_envs, env)
            reference_counts.append(
                describe_episode(env.grid.encode(), env.agent_pos, env.mission, env.max_steps)
            )
            envpool_counts.append(
                describe_episode(cells, state.agent_pos, state.mission, state.max_steps)
            )
    assert_means_close(reference_counts, envpool_counts)


@pytest.mark.parametrize("name", [*CLASSIC_CONTROL_IDS, "PointMaze_Medium-v3"])
def test_initial_state_distributions_match(name):
    backend, samples = make_backend(name), []
    for envs in (backend.make_reference_envs(1), backend.make_training_envs(1, 0)):
        with closing(envs):
            initial_observations = [envs.reset(FIRST_ENV, FIRST_ENV + seed) for seed in range(100)]
        samples.append(
            np.array(
                [
                    np.concatenate([*initial_observation.values()], -1)[0]
                    for initial_observation in initial_observations
                ]
            )
        )
    assert_means_close(*samples)
    assert_means_close(*(np.abs(sample - sample.mean(0)) for sample in samples))


def assert_means_close(first, second):
    standard_error = np.sqrt((np.var(first, 0) + np.var(second, 0)) / len(first))
    np.testing.assert_array_less(
        np.abs(np.mean(first, 0) - np.mean(second, 0)), 4.5 * standard_error + 1e-3
    )


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("MiniGrid-MultiRoom-N6-v0", {}),
        ("BabyAI-ActionObjDoor-v0", {}),
        ("MountainCar-v0", {"goal_velocity": 0.1}),
        ("Pendulum-v1", {}),
        ("FetchPush-v4", {}),
    ],
)
def test_env_without_parity_uses_gymnasium_backend(name, kwargs):
    assert make_backend(name, **kwargs).name == "gymnasium"


@pytest.mark.parametrize("change", [{"kwargs": {"goal_velocity": 0.06}}, {"max_episode_steps": 9}])
def test_envpool_requires_unmodified_registration(change, monkeypatch):
    assert make_backend("MountainCar-v0").name == "envpool"
    changed = dataclasses.replace(gymnasium.spec("MountainCar-v0"), **change)
    monkeypatch.setitem(gymnasium.registry, "MountainCar-v0", changed)
    assert not envpool_env.is_envpool_candidate("MountainCar-v0")
