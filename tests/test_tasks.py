import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from outrider.envs.factory import EnvFactory, get_time_limit
from outrider.tasks.deep_sea import DeepSea
from outrider.tasks.fetch_spheres import SPHERE_POSITIONS

TASK_IDS = [name for name in gymnasium.registry if name.startswith("outrider/")]


def run_actions(env, actions):
    env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    assert not any(step[2] or step[3] for step in steps[:-1])
    return sum(step[1] for step in steps), steps[-1]


@pytest.mark.parametrize("name", TASK_IDS)
def test_task_satisfies_gymnasium_api(name):
    if "Mario" in name:
        pytest.importorskip("gym_super_mario_bros")
    if "Fetch" in name:
        pytest.importorskip("gymnasium_robotics")
    env = gymnasium.make(name)
    check_env(env.unwrapped, skip_render_check=True)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(get_time_limit(env)):
        observation, _, terminated, truncated, info = env.step(env.action_space.sample())
        assert env.observation_space.contains(observation)
        if terminated:
            break
    assert terminated or truncated
    tasks_without_success = ("DiscoMaze", "/RiverSwim", "TwoLinkArm", "Line", "Breakout")
    assert ("is_success" in info) != any(fragment in name for fragment in tasks_without_success)


@pytest.mark.parametrize(("slip", "expected"), [(None, 0.99), (0, None), (9, -0.009)])
def test_deep_sea_has_positive_return_only_on_optimal_trajectory(slip, expected):
    right_actions = np.random.RandomState(DeepSea().mapping_seed).binomial(1, 0.5, (10, 10))
    actions = [right_actions[row, row] ^ (row == slip) for row in range(10)]
    episode_return, (_, _, terminated, _, info) = run_actions(
        gymnasium.make("outrider/DeepSea10-v0"), actions
    )
    assert terminated and info["is_success"] == (slip is None)
    assert (
        episode_return <= 0
        if expected is None
        else episode_return == pytest.approx(expected, abs=1e-6)
    )


@pytest.mark.parametrize(
    ("name", "moves", "path", "limit"),
    [
        ("EmptyRoom", "compass", [0] * 16 + [1] * 16, 190),
        ("EmptyRoom", "turning", [2] * 16 + [1] + [2] * 16, 190),
        ("FourRooms", "compass", [1] * 4 + [0] * 13 + [1] * 12 + [0] * 3, 500),
    ],
)
def test_rooms_shortest_path_gives_expected_return(name, moves, path, limit):
    episode_return, last_step = run_actions(
        gymnasium.make(f"outrider/{name}-v0", moves=moves), path
    )
    assert episode_return == pytest.approx(1 - len(path) / limit, abs=1e-5)
    assert last_step[2] and last_step[4]["is_success"]


def test_rooms_walls_block_movement_and_appear_in_view():
    _, (observation, *_) = run_actions(gymnasium.make("outrider/FourRooms-v0"), [0] * 12)
    assert observation["position"].tolist() == [8, 1]
    assert observation["view"][3, 5:].tolist() == [[2, 5, 0], [1, 0, 0]]


def test_slippery_maze_shortest_path_has_70_moves():
    corridors = [[0] * 10, [2] * 10] * 3
    path = [move for corridor in corridors for move in (*corridor, 1, 1)][:-2]
    episode_return, last_step = run_actions(
        gymnasium.make("outrider/SlipperyMaze-v0", slip=0.0), path
    )
    assert (len(path), episode_return, last_step[2]) == (70, 1, True)


def test_continuous_maze_walls_block_movement():
    _, (position, *_) = run_actions(gymnasium.make("outrider/ContinuousMaze-v0"), [np.ones(2)] * 8)
    assert 5 < position[0] < 6 and position[1] < 2


def test_bit_flipping_reaches_goal_after_flipping_mismatched_bits():
    env = gymnasium.make("outrider/BitFlipping-v0")
    observation, _ = env.reset(seed=0)
    mismatched_indices = np.flatnonzero(observation["achieved_goal"] != observation["desired_goal"])
    episode_return, last_step = run_actions(env, mismatched_indices)
    assert episode_return == 1 - len(mismatched_indices) and last_step[2]


def test_fetch_spheres_rewards_each_sphere_once():
    pytest.importorskip("gymnasium_robotics")
    env = gymnasium.make("outrider/FetchSpheres-v0")
    observation, rewards, terminated = env.reset(seed=0)[0], [], False
    while not terminated and len(rewards) < 50:
        offset = SPHERE_POSITIONS[observation["spheres"].argmax()] - observation["gripper"]
        observation, reward, terminated, _, _ = env.step(np.append((30 * offset).clip(-1, 1), 0))
        rewards.append(reward)
    assert terminated and sum(rewards) == pytest.approx(4 - (len(rewards) - 4) / 50)


@pytest.mark.parametrize(("name", "limit"), [("RiverSwim", 7), ("RiverSwim", 300), ("Chain", 7)])
def test_task_time_limit_can_be_lowered_or_raised(name, limit):
    env = EnvFactory.from_env(
        f"outrider/{name}-v0", {"max_episode_steps": limit}, 10_000
    ).make_env()
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(limit)] == [False] * (limit - 1) + [True]
