"""Teachers, GENE and trajectory replay."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
import support
from numpy.testing import assert_allclose, assert_array_equal

import outrider
from outrider.config import serialization
from outrider.core.interfaces import InitContext
from outrider.curricula import Teacher, curriculum
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.methods import factory
from outrider.parts import GENE, PPO, OnPolicy, TrajectoryReplay


class ChainEnv(gymnasium.Env):
    """Action 1 increments the position and action 0 resets it. Reward is 1 at `length`."""

    observation_space = gymnasium.spaces.Box(0, 99, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=14):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.position = (self.position + 1) * action
        return (
            np.float32([self.position]),
            1.0 * (self.position == self.length),
            self.position == self.length,
            False,
            {},
        )


def make_chain_env(length=14):
    return gymnasium.wrappers.TimeLimit(ChainEnv(length), length + 2)


def estimate_progress(kind, scores, **settings):
    teacher = Teacher(["task"], kind, **settings)
    for score in scores:
        teacher.observe("task", score)
    return teacher._state.learning_progress[0]


def test_learning_progress_estimates_match_expected_values():
    assert estimate_progress("online", [0, 1, 3], rate=0.5) == 0.5 + 0.5 * (2 - 0.5)
    assert estimate_progress("window", [9, 0, 1, 4], memory=3) == pytest.approx(2)
    assert estimate_progress("window", [9]) == 1
    # The first block of 3 rounds has slope 2, and the second block is incomplete.
    assert estimate_progress("naive", [0, 1, 4, 50, 90], memory=3, rate=0.5) == pytest.approx(1)
    assert {
        estimate_progress("sampling", [0, 9, 10, 8], memory=2, seed=seed) for seed in range(20)
    } == {1, -2}


def test_teacher_prefers_task_with_fastest_score_change():
    def get_probabilities(**settings):
        teacher = Teacher([{"difficulty": 0}, np.ones(2), "c"], epsilon=0.3, **settings)
        for step in range(3):
            teacher.observe_all([0.1 * step, -0.2 * step, 5])
        assert set(map(id, teacher.choose(9))) <= set(map(id, teacher.tasks))
        return teacher.probabilities

    assert_allclose(get_probabilities(), [0.1, 0.8, 0.1])
    assert_allclose(get_probabilities(absolute=False), [0.8, 0.1, 0.1])
    assert_allclose(get_probabilities(temperature=0.1 / np.log(2)), [0.3, 0.5, 0.2])


def test_gene_prefers_rare_states_then_uncertain_states():
    points = np.repeat([0.0, 1.0, 2.0], [20, 10, 20])[:, None]
    all_false, is_success = np.zeros(50, bool), np.arange(50) >= 25
    harmonic = np.cumsum(1 / np.arange(1, 51))
    assert GENE().compute_start_probabilities(points, ~all_false, all_false)[
        20:30
    ].sum() == pytest.approx(harmonic[9] / harmonic[49])
    # The middle point is now the most frequent, but its episodes fail as often as they succeed.
    points[10:40] = 1
    assert GENE().compute_start_probabilities(points, ~is_success, is_success)[
        10:40
    ].sum() == pytest.approx(harmonic[29] / harmonic[49])


def test_trajectory_replay_rewards_match_expected_values():
    spec = support.make_spec(gymnasium.spaces.Box(0, 99, (2,)))
    path = [(0, 0), (1, 0), (2, 0), (3, 0), (0, 0), (1, 2), (3, 0)]
    rollout = support.make_rollout(np.array(path)[:, None], start_indices=[0, 4])
    rollout = jax.tree.map(lambda array: np.delete(array, 3, 0), rollout)
    rollout.outcome.terminated[2] = True
    estimator = TrajectoryReplay(cell=1.0, columns=16)
    state = estimator.init(InitContext(spec, rollout, 1, np.random.default_rng(0)))
    # The second episode deviates by 2, then jumps to where the first one failed. The first cell of
    # that path receives 3 of the 5 failure counts.
    assert_allclose(
        jax.jit(estimator.score)(state, rollout)[1][:, 0],
        [0.1, 0.1, 0.1, 0.08, 0.2 - 0.1 / 3],
        atol=1e-6,
    )


SMALL_AGENT = OnPolicy(PPO(), num_envs=8, rollout_size=128)


@pytest.mark.slow
@pytest.mark.parametrize("uses_teacher", [False, True])
def test_curriculum_solves_chain_and_resumes_exactly(uses_teacher, tmp_path):
    method = (
        curriculum(
            [functools.partial(make_chain_env, length) for length in (3, 7)], agent=SMALL_AGENT
        )
        if uses_teacher
        else "gene"
    )
    arguments = {
        "target_return": 2,
        "settings": {} if uses_teacher else {"store_interval_steps": 2, "buffer_size": 64},
    }
    uninterrupted = support.solve(make_chain_env, method, 9000, out=tmp_path / "a", **arguments)
    assert uninterrupted.first_reward and uninterrupted.evaluation.mean_return == 1
    support.solve(make_chain_env, method, 4000, out=tmp_path / "b", **arguments)
    outrider.resume(tmp_path / "b", steps=9000, env=make_chain_env, method=method, progress=False)
    resumed_state = support.load_training_state(tmp_path / "b")
    for name, array in support.load_training_state(tmp_path / "a").items():
        assert_array_equal(array, resumed_state[name], name)


def test_modifier_applies_to_agent_inside_curriculum():
    metadata = inspect_env(EnvFactory.from_env(make_chain_env, {}, 100), {})
    method, reason = factory.build_method("gene+rnd", metadata)
    assert isinstance(method.curriculum, GENE) and len(method.agent.rewards.bonuses) == 1
    assert reason == "gene+rnd (without the paper's VAE)"
    assert factory.may_restore_states("gene+rnd", metadata) and not factory.may_restore_states(
        "ppo+rnd", metadata
    )


def test_settings_file_cannot_reference_task_code():
    serialized = serialization.serialize_component(curriculum(["evil.py:make"]))
    assert "evil" not in str(serialized) and not serialization.is_built_in(
        curriculum(["CartPole-v1"])
    )
    serialized["curriculum"]["tasks"] = ["evil.py:make"]
    with pytest.raises(outrider.OutriderError, match="of type TaskEnv"):
        serialization.deserialize_component(serialized)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Teacher([]), "non-empty list"),
        (lambda: Teacher([1], "widow"), "Did you mean window"),
        (lambda: Teacher([1], epsilom=0.1), "Did you mean epsilon"),
        (lambda: Teacher([1]).observe(2, 0.5), "not one of the teacher's tasks"),
        (lambda: Teacher([1]).observe(1, np.nan), "must be finite"),
        (lambda: Teacher([1, 2]).observe_all([0.5]), "2 numbers, not 1"),
        (
            lambda: support.solve(make_chain_env, curriculum(["CartPole-v1"])),
            "differ in their observations",
        ),
        (lambda: support.solve(make_chain_env, "gene", restore=False), "restore=False is set"),
    ],
)
def test_invalid_curriculum_arguments_raise(call, message):
    with pytest.raises(outrider.OutriderError, match=message):
        call()
