"""Go-Explore's robustification, and the method switching of `auto`."""

import gymnasium
import numpy as np
import pytest
import support
import toy_envs
from numpy.testing import assert_equal
from test_restores import GlobalRngEnv, UnpicklableEnv

import outrider
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.types import Action
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.base import SyncVectorEnv
from outrider.evaluation.episodes import EvaluationResult
from outrider.evaluation.target import Target
from outrider.go_explore.action_replay import ReplayedEpisode
from outrider.go_explore.backward_algorithm import BackwardAlgorithm, BackwardVectorEnv
from outrider.go_explore.demonstrations import Demonstration, find_loop_free_indices
from outrider.parts import PPO, GoExplore, MethodSchedule, OnPolicy, Stage
from outrider.runner.context import create_context
from outrider.training.plateau import PlateauDetector

COMMON_ARGUMENTS = {"progress": False, "target_return": 0.9}


@pytest.mark.parametrize(
    ("states", "rewards", "expected_indices"),
    [
        ("abcbd", [0, 0, 0, 0, 1], [0, 3, 4]),
        ("abcbd", [0, 0, 1, 0, 1], [0, 1, 2, 3, 4]),  # the loop has a positive reward
        ("aaab", [-1, -1, -1, -1], [2, 3]),
    ],
)
def test_find_loop_free_indices_removes_unrewarded_loops(states, rewards, expected_indices):
    assert find_loop_free_indices(states, np.array(rewards)) == expected_indices


def test_backward_algorithm_moves_start_back_only_on_success():
    reader = inspect_env(EnvFactory.from_env(toy_envs.Lock, {}, 80), {}).reader
    correct_actions = np.int32([step * (step + 1) // 2 % 3 for step in range(24)])[:, None]
    observations = [{"observation": np.int32(step)} for step in range(24)]
    actions = Action(correct_actions, np.zeros((24, 0), np.float32))
    episode = ReplayedEpisode(0, actions, np.eye(24)[-1], True, False, observations, [])
    backward = BackwardAlgorithm(
        initial_start_distance=4, distance_growth_factor=10, time_limit_factor=1
    )
    env_indices = np.arange(2)
    envs = BackwardVectorEnv(backward, SyncVectorEnv(toy_envs.Lock, reader), reader.spec, 2)
    envs.set_demonstrations([Demonstration(episode, list(range(24)), 1, actions, np.ones(24))])

    def run_episode(action_offset):
        default_start, start = envs.reset(env_indices, np.uint32([1, 2]))["observation"]
        assert default_start == 0 and start >= 20
        position, done, steps = start, False, 0
        while not done:
            action = (correct_actions[[position]] + action_offset) % 3
            result = envs.step(env_indices[1:], Action(action, np.zeros((1, 0))))
            position, done, steps = result.observation["observation"][0], result.done, steps + 1
        return 24 - start, steps

    distance, steps = run_episode(action_offset=True)
    assert (steps, envs.state.max_start_distances[0]) == (distance + 4, 4)
    distance, steps = run_episode(action_offset=False)
    assert (steps, envs.state.max_start_distances[0]) == (distance, 10 * distance)


def test_plateau_detector_times_out_at_expected_steps():
    detector, target = PlateauDetector(), Target(10.0, None)

    def has_plateaued_after(steps, mean_return):
        detector.update(steps, EvaluationResult(mean_return, 0.0, 0.0, 1.0, 64), 0, target)
        return detector.check_plateau(100)

    assert not has_plateaued_after(10, 0.0)
    # An improvement at step 100, which extends the timeout by 30.
    assert not has_plateaued_after(90, 1.0)
    # Less than 0.05 of the remaining distance to the target.
    assert not has_plateaued_after(129, 1.4)
    assert has_plateaued_after(1, 1.4)
    assert not has_plateaued_after(200 + 68, 1.4)
    assert has_plateaued_after(1, 1.4)
    detector, target = PlateauDetector(), Target(1000.0, None)
    # Small relative to the target, but growing geometrically.
    assert not any(has_plateaued_after(99, mean_return) for mean_return in (1, 2, 3, 5))
    assert has_plateaued_after(300, 6)


@pytest.mark.parametrize(
    "env",
    [
        lambda: toy_envs.make_lock(slip_probability=0.25),
        lambda: toy_envs.make_lock(deceptive_reward=0.5),
        lambda: gymnasium.wrappers.TimeLimit(UnpicklableEnv(), 80),
    ],
    ids=["slip", "deceptive reward", "replay"],
)
def test_auto_solves_lock_from_default_reset(env):
    run = outrider.solve(env, steps=150_000, **COMMON_ARGUMENTS)
    assert run.solved and "search" in run.reason
    assert np.mean([support.run_episode(env(), run.policy, seed) for seed in range(20)]) > 0.7


@pytest.mark.slow
def test_robustification_solves_lock_without_imitation():
    """With negligible behavior cloning, only training from restored states can solve the lock."""
    settings = {"demonstration_buffer_size": 1, "imitation": 0.0}
    run = outrider.solve(
        toy_envs.make_lock, method="go-explore", settings=settings, steps=10**6, **COMMON_ARGUMENTS
    )
    assert run.solved and run.steps > 20_000


def test_auto_selects_goal_policy_for_nondeterministic_environment():
    reason = create_context(
        RunConfig("toy", episode_limit=80), RuntimeArguments(GlobalRngEnv), {}
    ).state.reason
    assert "goal policy" in reason and "two different episodes" in reason


class RestoreRecordingEnv(toy_envs.Lock):
    """Records every reset seed and every call of `get_state` or `set_state`."""

    seeds, restore_calls = [], []

    def reset(self, *, seed=None, options=None):
        self.unused_seed, self.steps = seed, 0
        return super().reset(seed=seed)

    def step(self, action):
        if self.unused_seed is not None:  # an episode counts from its first step
            RestoreRecordingEnv.seeds.append(self.unused_seed)
            self.unused_seed = None
        return super().step(action)

    def get_state(self):
        RestoreRecordingEnv.restore_calls.append("save")
        return self.position

    def set_state(self, state):
        RestoreRecordingEnv.restore_calls.append("load")
        self.position = state


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "go-explore"])
@pytest.mark.parametrize("restore", [False, True])
def test_restore_false_disables_snapshots_and_seed_replay(method, restore):
    RestoreRecordingEnv.seeds.clear()
    RestoreRecordingEnv.restore_calls.clear()
    outrider.solve(
        RestoreRecordingEnv,
        method=method,
        restore=restore,
        steps=6000,
        episode_limit=40,
        **COMMON_ARGUMENTS,
    )
    assert len(RestoreRecordingEnv.seeds) > 100
    assert bool(RestoreRecordingEnv.restore_calls) == restore
    assert (len(set(RestoreRecordingEnv.seeds)) < len(RestoreRecordingEnv.seeds)) == restore


def test_go_explore_component_raises_when_restore_is_false():
    with pytest.raises(outrider.OutriderError, match="restore=False is set"):
        outrider.solve(toy_envs.make_lock, method=GoExplore(), restore=False, **COMMON_ARGUMENTS)


FAST_SWITCHING_SCHEDULE = MethodSchedule(
    (
        Stage(
            GoExplore(allowance=3000, plateau_timeout_steps=4000), "search", plateau_timeout_steps=1
        ),
        Stage(OnPolicy(PPO(width=32), num_envs=8), "plain", plateau_timeout_steps=1),
    )
)


@pytest.mark.slow
@pytest.mark.parametrize("interruption_step", [2000, 35_000])
def test_method_schedule_resumes_exactly(interruption_step, tmp_path):
    def run_solve(steps, name):
        arguments = {"target_return": 2, "progress": False, "out": tmp_path / name}
        return outrider.solve(
            lambda: toy_envs.make_lock(slip_probability=0.25),
            method=FAST_SWITCHING_SCHEDULE,
            steps=steps,
            **arguments,
        )

    uninterrupted, _ = run_solve(60_000, "uninterrupted"), run_solve(interruption_step, "resumed")
    resume_arguments = {"env": lambda: toy_envs.make_lock(slip_probability=0.25), "progress": False}
    resumed = outrider.resume(tmp_path / "resumed", steps=60_000, **resume_arguments)
    assert [note.rpartition(" ")[2] for note in uninterrupted.notes[:2]] == ["plain.", "search."]
    assert_equal(
        support.load_training_state(resumed.out), support.load_training_state(uninterrupted.out)
    )
    assert (resumed.steps, resumed.evaluation) == (uninterrupted.steps, uninterrupted.evaluation)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "keeps_stage"), [("outrider/Line-v0", False), ("CartPole-v1", True)]
)
def test_first_reward_timeout_switches_stage_only_without_reward(env, keeps_stage):
    agent = OnPolicy(PPO(width=16, epochs=1))
    schedule = MethodSchedule(
        (
            Stage(agent, "first", first_reward_timeout_steps=1, coverage_counts_as_progress=False),
            Stage(agent, "second"),
        )
    )
    run = outrider.solve(env, method=schedule, steps=16_000, target_return=1e9, progress=False)
    assert any("second" in note for note in run.notes) != keeps_stage
