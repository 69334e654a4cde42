"""Tests of the replay buffer, its samplers and HER."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
import toy_envs
from numpy.testing import assert_allclose, assert_array_equal

from outrider.core.errors import OutriderError
from outrider.core.learner_interfaces import ReplayBatch
from outrider.core.types import BehaviorInfo, Rollout, StepResult, TimeStep
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.parts import DQN, GoalPolicy, OffPolicy, ReplaySchedule
from outrider.replay.buffer import ReplayBuffer, StoredTransition
from outrider.replay.cell_table import CellTable
from outrider.replay.cell_uniform import CellUniformSampler
from outrider.replay.her import HER, GoalRelabeler
from outrider.replay.prioritized import Priorities, SumTree
from outrider.replay.sampler import ReplaySamples, StoredRollout, UniformSampler
from outrider.replay.top_return import TopReturnSampler
from outrider.storage import migrations

KEY = jax.random.key(0)


def make_filled_buffer(
    seed,
    capacity_per_env=50,
    num_envs=3,
    steps_per_env=7,
    on_rollout=lambda buffer, positions: None,
):
    """Return (buffer, final observation by episode). Observations are 1000 * episode + step."""
    rng, spec = np.random.default_rng(seed), support.make_spec()
    behavior = BehaviorInfo(np.zeros(0), np.zeros(0))
    transition = StoredTransition(
        spec.make_zero_action(), behavior, np.zeros(1, np.float32), np.False_
    )
    buffer = jax.device_put(
        ReplayBuffer.create_empty({"x": np.int32(0)}, transition, num_envs, capacity_per_env)
    )
    current, final_observations = 1000 * np.arange(1, num_envs + 1), {}
    for _ in range(rng.integers(1, 20)):
        done, observations = rng.random((steps_per_env, num_envs)) < 0.2, []
        for step_done in done:
            observations.append(current)
            final_observations |= {
                int(observation // 1000): int(observation + 1) for observation in current
            }
            current = np.where(step_done, (current // 1000 + num_envs) * 1000, current + 1)
        observation, zeros = np.int32(observations), np.zeros(done.shape, np.float32)
        outcome = StepResult({"x": observation + 1}, zeros, done, done, done)
        extras = BehaviorInfo(*np.zeros((2, *done.shape, 0), np.float32))
        rollout = Rollout(
            TimeStep({"x": observation}, zeros, done),
            spec.make_zero_action(*done.shape),
            extras,
            outcome,
        )
        positions = buffer.get_write_positions(done)
        buffer = add_rollout(buffer, rollout, np.float32(observation[..., None]))
        on_rollout(buffer, positions)
    return buffer, final_observations


add_rollout = jax.jit(ReplayBuffer.add_rollout)


def make_invalid_samples(sample_count):
    return ReplaySamples.from_positions(*jnp.full((2, sample_count), -1))


@pytest.mark.parametrize("seed", range(8))
def test_valid_transition_is_followed_by_its_next_observation(seed):
    rng = np.random.default_rng(seed)
    steps_per_env = rng.integers(1, 10)
    buffer, _ = make_filled_buffer(
        seed, 2 * steps_per_env + rng.integers(5, 60), rng.integers(1, 5), steps_per_env
    )
    batch = buffer.get_windows(*buffer.sample_positions(KEY, 200), 4)
    observation, is_valid = np.asarray(batch.observation["x"]), np.asarray(batch.is_valid)
    assert is_valid.any()
    assert_array_equal(observation[1:][is_valid], observation[:-1][is_valid] + 1)
    assert_array_equal(batch.reward[..., 0][is_valid], observation[:-1][is_valid])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_her_samples_goals_from_same_episode(strategy, seed):
    buffer, final_observations = make_filled_buffer(seed)
    env_index, start_position = buffer.sample_positions(KEY, 400)
    is_relabeled, goal = HER(strategy).sample_goals(
        buffer, env_index, start_position, jax.random.key(1)
    )
    batch = buffer.get_windows(env_index, start_position, 1)
    is_valid = np.asarray(batch.is_valid[0])
    observation = np.asarray(batch.observation["x"][0])[is_valid]
    goal = np.asarray(goal["x"])[is_valid]
    final_observation = np.array([final_observations[episode] for episode in observation // 1000])
    assert is_relabeled.mean() == pytest.approx(0.8, abs=0.07)
    assert_array_equal(goal // 1000, observation // 1000)
    assert (goal == final_observation).any() and (goal == final_observation).all() == (
        strategy == "final"
    )
    assert (goal > observation).all() == (strategy != "episode")


def relabel_transitions(
    env_class, is_continuing_task, achieved_goal, desired_goal, terminated, goal, effort=0.0
):
    metadata = inspect_env(
        EnvFactory.from_env(lambda: toy_envs.make_goal_line(env_class=env_class), {}, 100), {}
    )
    observation = {
        "achieved_goal": np.float32([[[0]] * len(goal), np.reshape(achieved_goal, (-1, 1))]),
        "desired_goal": np.float32([np.reshape(desired_goal, (-1, 1))] * 2),
        **{
            name: np.tile(read_field(None, {"effort": effort}), (2, len(goal), 1))
            for name, read_field in metadata.reader.extra_functions.items()
        },
    }
    all_true = np.ones(len(goal), bool)
    batch = ReplayBatch(observation, None, None, None, np.array([terminated]), all_true[None])
    relabeler = GoalRelabeler(np.bool_(is_continuing_task), metadata.goal_reward_function)
    batch, reward = relabeler.relabel_batch(batch, all_true, jnp.float32(goal)[:, None])
    assert_array_equal(batch.observation["desired_goal"][..., 0], [goal, goal])
    return reward[0], batch.terminated[0]


@pytest.mark.parametrize(
    ("is_continuing_task", "expected"), [(False, [1, 0, 0, 1]), (True, [0, 0, 1, 1])], ids=str
)
def test_relabeling_recomputes_termination(is_continuing_task, expected):
    """Cases: new goal reached; missed; missed where the old goal was reached; missed on failure."""
    original_terminated = [False, False, True, True]
    reward, terminated = relabel_transitions(
        toy_envs.GoalLineEnv,
        is_continuing_task,
        [1, 1, 5, 1],
        [5] * 4,
        original_terminated,
        [1, 2, 2, 2],
    )
    assert_array_equal(reward, [1, 0, 0, 0])
    assert_array_equal(terminated, expected)


def test_relabeling_supports_asymmetric_reward_that_reads_info():
    reward, terminated = relabel_transitions(
        toy_envs.AsymmetricGoalEnv, False, [3, 1], [5, 5], [False] * 2, [1, 3], effort=0.5
    )
    assert_allclose(reward, [0.875, -0.125])
    assert_array_equal(terminated, [True, False])


@pytest.mark.slow
def test_cell_uniform_sampler_samples_rare_and_common_cells_equally():
    buffer, _ = make_filled_buffer(0, capacity_per_env=5000)
    positions = np.arange(4000).reshape(-1, 2)
    cell_keys = np.uint32(np.where(positions < 200, 100, 900))
    table = CellTable.create_empty(2**14).add_transitions(
        jnp.asarray(positions), cell_keys, buffer.oldest_position, 16, KEY
    )
    buffer = buffer._replace(cell_table=table)
    env_index, position, _ = CellUniformSampler(0.5).sample(
        None, buffer, make_invalid_samples(4000), KEY
    )
    is_replaced = position >= 0
    assert (
        float(is_replaced.mean()),
        float((position[is_replaced] < 200).mean()),
    ) == pytest.approx((0.5, 0.5), abs=0.04)
    assert_array_equal(env_index[is_replaced], position[is_replaced] % 2)


@pytest.mark.slow
def test_top_return_sampler_samples_best_prefix_per_deadline():
    buffer, _ = make_filled_buffer(0, capacity_per_env=500)
    rollout = support.make_rollout(np.zeros((8, 3)), start_indices=[])
    positions = jnp.tile(jnp.arange(10, 17)[:, None], 3)
    reward = np.zeros((3, 500, 1), np.float32)
    reward[0, 12], reward[2, [11, 14]] = 1.5, 1
    buffer = buffer._replace(transition=buffer.transition._replace(reward=jnp.asarray(reward)))
    sampler, invalid_samples = TopReturnSampler(1.0), make_invalid_samples(300)
    state = jax.device_put(sampler.init(buffer))
    assert_array_equal(sampler.sample(state, buffer, invalid_samples, KEY), invalid_samples)
    state = sampler.add(state, buffer, StoredRollout(rollout, positions, 0.8, 1))
    env_index, position, _ = map(np.asarray, sampler.sample(state, buffer, invalid_samples, KEY))
    # No episode starts in the rollout, so step t has an elapsed step count of t + 1.
    expected_returns = {(2, 11): 0.8**2, (0, 12): 1.5 * 0.8**3, (2, 14): 0.8**2 + 0.8**5}
    stored_returns = {
        (int(entry_env), int(entry_position)): entry_return
        for entry_env, entry_position, entry_return in zip(*state[:3], strict=True)
        if entry_return > 0
    }
    assert stored_returns == pytest.approx(expected_returns)
    for expected_env_index, last_position in ((0, 12), (2, 14)):
        first_position = buffer.find_episode_start(expected_env_index, jnp.int32(last_position))
        assert set(position[env_index == expected_env_index]) == set(
            range(first_position, last_position + 1)
        )


@pytest.mark.parametrize("stride", [1, 4])
def test_priorities_sample_exactly_the_complete_windows(stride):
    priorities, sum_tree = Priorities(stride=stride), [SumTree.create_empty(150)]
    add_windows = jax.jit(
        lambda sum_tree, buffer, positions: priorities.add(
            sum_tree, buffer, StoredRollout(None, positions, 0.9, 5)
        )
    )
    buffer, _ = make_filled_buffer(
        0, on_rollout=lambda *arguments: sum_tree.append(add_windows(sum_tree[-1], *arguments))
    )
    assert buffer.write_position.min() > 2 * buffer.capacity_per_env
    env_index, position, _ = jax.jit(
        lambda: priorities.sample(sum_tree[-1], buffer, make_invalid_samples(3000), KEY)
    )()
    is_valid = np.asarray(buffer.is_valid)
    assert set(zip(env_index.tolist(), position.tolist(), strict=True)) == {
        (row, slot)
        for row, write_position in enumerate(buffer.write_position.tolist())
        for slot in range(write_position - 49, write_position - 4)
        if (is_valid[row, slot % 50] if stride == 1 else slot % 4 == 0)
    }


def test_priorities_and_importance_weights_match_reference():
    """Errors of 1 and 16 are sampled in the ratio 1:4, and weighted 2:1 with a mean of 1."""
    buffer = make_filled_buffer(0, capacity_per_env=500)[0]
    priorities = Priorities(priority_exponent=0.5, importance_exponent=0.5)

    @jax.jit
    def update_and_sample(sum_tree):
        sum_tree = sum_tree.set_priorities(jnp.array([3, 1002]), jnp.ones(2))
        windows = jnp.array([[0, 2, 1], [3, 2, 7]])  # the last is not a window start
        sum_tree = priorities.update_priorities(
            sum_tree, buffer, ReplaySamples.from_positions(*windows), jnp.array([1.0, 16.0, 9.0])
        )
        return sum_tree.max_priority, *priorities.sample(
            sum_tree, buffer, make_invalid_samples(10_000), KEY
        )

    max_priority, env_index, position, weight = map(
        np.asarray, update_and_sample(SumTree.create_empty(1500))
    )
    assert (max_priority, (env_index == 2).mean()) == pytest.approx((4, 0.8), abs=0.015)
    assert_array_equal(position, np.where(env_index == 2, 2, 3))
    assert_allclose(weight, np.where(env_index == 2, 1, 2) / 1.2, rtol=0.02)


def test_uniform_sampler_draws_recent_fraction_from_newest_slots():
    buffer, _ = make_filled_buffer(0)
    samples = UniformSampler(0.5, 7).sample(None, buffer, make_invalid_samples(4000), KEY)
    age = np.asarray(buffer.write_position[samples.env_index] - samples.position)
    assert set(age) == set(range(1, 50))
    assert (age <= 7).mean() == pytest.approx(0.5 + 0.5 * 7 / 49, abs=0.03)


@pytest.mark.parametrize(
    ("component_class", "settings"),
    [
        (OffPolicy, {"priorities": Priorities(), "samplers": (TopReturnSampler(),)}),
        (
            OffPolicy,
            {
                "priorities": Priorities(),
                "replay_schedule": ReplaySchedule(recent_sample_fraction=0.2),
            },
        ),
        (GoalPolicy, {"samplers": (CellUniformSampler(), Priorities())}),
    ],
)
def test_exclusive_sampler_raises_error_with_other_sampling(component_class, settings):
    with pytest.raises(OutriderError, match="Priorities selects every sample"):
        component_class(DQN(), **settings)


@pytest.mark.parametrize("use_subgoals", [False, True])
def test_format_1_sampling_fractions_migrate_to_samplers(use_subgoals):
    agent = {
        "part": "ReturnThenExplore",
        "travel": {"part": "GoalPolicy", "spread": 0.75, "subgoals": use_subgoals},
        "exploit": {"part": "OffPolicy", "highlights": 0.15, "spread": 0.5},
    }
    agent = migrations.migrate_settings({"agent": agent})["agent"]
    assert agent["travel"]["use_proposed_goals"] == (not use_subgoals)
    assert agent["exploit"]["samplers"] == [
        {"type": "cell_uniform_sampler", "cell_uniform_fraction": 0.5},
        {"type": "top_return_sampler", "top_return_fraction": 0.15},
    ]


def test_sampler_states_are_read_from_their_format_1_names():
    agent = OffPolicy(DQN(width=8), samplers=(TopReturnSampler(),), capacity=100)
    state, _ = agent.init(support.make_init_context(2))
    names = {
        migrations.get_format_1_name(state, path) for path, _ in jax.tree.leaves_with_path(state)
    }
    assert {"highlights.copy", "highlights.score", "highlights.elapsed"} <= names
