"""Goal spaces, goal samplers, and end-to-end runs of Novelty-Pursuit."""

import dataclasses
import tomllib

import jax
import numpy as np
import pytest
import support
import tomli_w
import toy_envs
from gymnasium import spaces
from numpy.testing import assert_allclose

import outrider
from outrider.config.overrides import apply_overrides
from outrider.config.serialization import (
    deserialize_component,
    serialize_component,
)
from outrider.core.types import BehaviorInfo, Rollout, StepResult, TimeStep
from outrider.goals.goal_space import GoalMetric
from outrider.goals.samplers import GoalSamplerInputs
from outrider.parts import (
    DQN,
    MEGA,
    GoalPolicy,
    GoalSpace,
    NoveltyQueue,
    OffPolicy,
    RepeatedRandomPolicy,
    ReturnThenExplore,
    SkewFit,
)
from outrider.replay.buffer import ReplayBuffer, StoredTransition
from outrider.reproductions import claims
from outrider.reproductions.experiment import run_experiment

KEY = jax.random.key(0)


def make_context_and_buffer(states, space):
    """Return an `InitContext` and a replay buffer that contain 1 trajectory through `states`."""
    spec, step_count = support.make_spec(space), len(states) - 1
    observations = np.asarray(states, spec.observations[0].storage_dtype)[:, None]
    zeros, false_flags = np.zeros((step_count, 1), np.float32), np.zeros((step_count, 1), bool)
    rollout = Rollout(
        TimeStep({"observation": observations[:-1]}, zeros, false_flags),
        spec.make_zero_action(step_count, 1),
        BehaviorInfo(*np.zeros((2, step_count, 1, 0), np.float32)),
        StepResult({"observation": observations[1:]}, zeros, false_flags, false_flags, false_flags),
    )
    transition = StoredTransition(
        spec.make_zero_action(), BehaviorInfo(zeros[0, :0], zeros[0, :0]), zeros[0], np.False_
    )
    buffer = jax.device_put(
        ReplayBuffer.create_empty(spec.make_zero_observation(), transition, 1, step_count + 2)
    )
    context = support.make_init_context(1)._replace(spec=spec, probe_rollout=rollout)
    return context, buffer.add_rollout(rollout, zeros[..., None])


def fit_goal_metric(context, buffer, update_count, space=GoalSpace()):
    def update(goal_metric, key):
        return space.update(goal_metric, buffer, key), None

    return jax.lax.scan(update, space.init(context), jax.random.split(KEY, update_count))[0]


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_goal_test_is_independent_of_units(unit):
    states = unit * np.abs(np.arange(200) % 40 - 20.0)[:, None]
    goal_metric = fit_goal_metric(
        *make_context_and_buffer(states, spaces.Box(-np.inf, np.inf, (1,))), 20
    )
    points = unit * np.float32([[7], [7.5], [8], [12]])
    assert goal_metric.has_reached_goal(points, points[0]).tolist() == [True, True, False, False]
    assert_allclose(goal_metric.compute_distance(points[3], points[0]), 5, rtol=1e-3)


def test_learned_goal_distance_correlates_with_step_count():
    state_ids = np.random.default_rng(0).permutation(16)
    context, buffer = make_context_and_buffer(
        state_ids[np.abs(np.arange(300) % 30 - 15)], spaces.Discrete(16)
    )
    goal_metric = fit_goal_metric(context, buffer, 1500)
    points = goal_metric.compute_coordinates({"observation": state_ids})
    steps = np.abs(np.arange(16)[:, None] - np.arange(16))
    distance = goal_metric.compute_distance(points[:, None], points)
    assert np.corrcoef(steps.ravel(), distance.ravel())[0, 1] > 0.8


@pytest.mark.parametrize(
    ("reward", "expected"), [("arrival", [0, 1]), ("shaping", [-1, 6]), ("distance", [-6, 0])]
)
def test_goal_rewards_match_reference_values(reward, expected):
    goal_metric = GoalMetric(None, np.ones(2), 0.5, 0, (), use_raw_units=True)
    points = np.float32([[[3, 4]], [[0, 6]], [[0, 0]]])
    assert_allclose(
        GoalPolicy(DQN(), reward).compute_goal_rewards(goal_metric, points, np.zeros((1, 2)))[:, 0],
        expected,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "steps", "min_fraction", "max_fraction"),
    [
        (NoveltyQueue(size=8), 1, 0.8, 1),
        (SkewFit(), 1, 0.35, 0.65),
        (SkewFit(skew=0.0), 1, 0, 0.1),
        (MEGA(), 1, 0.9, 1),
        (MEGA(), 50, 0, 0),
    ],
    ids=["queue", "skewed", "uniform", "reachable", "unreachable"],
)
def test_goal_sampler_selects_rare_state_at_expected_frequency(
    sampler, steps, min_fraction, max_fraction
):
    states = 9.0 * (np.arange(513) % 20 == 0)[:, None]
    context, buffer = make_context_and_buffer(states, spaces.Box(0, 9, (1,)))
    goal_metric = GoalSpace(radius=0.5).init(context)
    common_observation = {"observation": np.zeros((64, 1), np.float32)}

    def propose_goals(state, next_observation):
        inputs = GoalSamplerInputs(
            goal_metric,
            buffer,
            None,
            next_observation,
            lambda points: 1 + steps * points[:, 0] / 9,
            0,
            0,
        )
        return sampler.propose_goals(state, inputs, 500, KEY)

    state, step = sampler.init(context, goal_metric), jax.jit(propose_goals)
    for next_observation in [{"observation": np.float32(states[:64])}] + [common_observation] * 30:
        state, goals = step(state, next_observation)
    assert min_fraction <= np.mean(goals == 9) <= max_fraction


def test_repeated_random_policy_matches_its_probabilities_and_respects_mask():
    spec, num_envs = support.make_spec(actions=spaces.Discrete(4)), 4000
    previous_action, observation = jax.device_put(
        (spec.make_zero_action(num_envs), spec.make_zero_observation(num_envs))
    )
    action, probabilities = RepeatedRandomPolicy().act(spec, observation, previous_action, KEY)
    assert np.mean(action.discrete == 0) == pytest.approx(
        float(probabilities[:, 0].mean()), abs=0.03
    )
    assert probabilities[:, 0].mean() > 0.6
    masked = {**observation, "@mask": np.tile(np.uint8([0, 1, 1, 0]), (num_envs, 1))}
    assert set(
        np.ravel(RepeatedRandomPolicy().act(spec, masked, previous_action, KEY)[0].discrete)
    ) == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [
        ("SlipperyMaze", {"lanes": 4}),
        pytest.param("ContinuousMaze", {"lanes": 3, "length": 7}, marks=pytest.mark.extras),
    ],
)
def test_novelty_pursuit_solves_serpentine_maze(env, env_kwargs):
    name = f"outrider/{env}-v0"
    assert outrider.solve(
        name, method="novelty-pursuit", env_kwargs=env_kwargs, steps=200_000
    ).solved


@pytest.mark.extras
def test_mega_explores_with_image_observations():
    env_kwargs = {"lanes": 4, "length": 7, "image": True}
    run = support.solve("outrider/SlipperyMaze-v0", "mega", 3000, env_kwargs=env_kwargs)
    assert run.states_found >= 10


@pytest.mark.slow
def test_goal_function_overrides_goal_space_and_is_required_to_resume(output_directory):
    def get_goal(observation, info):
        return observation[0], 0, 0

    run = support.solve(
        toy_envs.Corridor, "auto", 10_000, goal=get_goal, target_success=0.9, out=output_directory
    )
    assert run.solved and run.allowed["domain_goals"]
    assert (
        support.load_training_state(output_directory)["training.0.agent.proposed_goals"].shape[1]
        == 3
    )
    assert support.run_episode(toy_envs.Corridor(), outrider.load(output_directory), seed=0) == 1
    with pytest.raises(outrider.OutriderError, match="goal="):
        outrider.resume(output_directory, env=toy_envs.Corridor)
    with pytest.raises(outrider.OutriderError, match="must return numbers"):
        support.solve(toy_envs.Corridor, "auto", goal=lambda observation, info: "left")


@pytest.mark.slow
def test_task_policy_solves_goal_env_with_her():
    assert support.solve(toy_envs.make_goal_line, "novelty-pursuit", 20_000).solved


def test_ambiguous_override_applies_to_all_learners_and_otherwise_raises():
    agent = ReturnThenExplore(MEGA(), GoalPolicy(DQN()), OffPolicy(DQN()))
    overridden = apply_overrides(agent, {"learning_rate": 0.5})
    assert overridden.travel.learner == overridden.exploit.learner == DQN(learning_rate=0.5)
    assert overridden.goal_space == agent.goal_space
    with pytest.raises(
        outrider.OutriderError, match=r"travel\.replay_schedule\.recent_sample_fraction or exploit"
    ):
        apply_overrides(agent, {"recent_sample_fraction": 0.5})


def test_none_setting_is_preserved_in_toml():
    agent = ReturnThenExplore(MEGA(), GoalPolicy(DQN(), hindsight=None), OffPolicy(DQN()))
    agent = apply_overrides(agent, {"goal_timeout_steps": "none"})
    assert agent.goal_timeout_steps is None
    assert deserialize_component(tomllib.loads(tomli_w.dumps(serialize_component(agent)))) == agent


@pytest.mark.parametrize(
    "level",
    [
        *(pytest.param(observations, marks=pytest.mark.extras) for observations in ("1-1", "1-2")),
        "1-3",
    ],
)
def test_shaping_reward_advances_mario_from_pixels(level, tmp_path):
    pytest.importorskip("gym_super_mario_bros")
    claim = claims.get_claim("mario")
    experiment = dataclasses.replace(
        claim.make_experiments(False)[0], env=f"outrider/Mario{level}-v0", steps=2000
    )
    (result,) = run_experiment(claim, experiment, [0], tmp_path / "study.safetensors")
    assert experiment.method.travel.reward == "shaping" and result.final_value > 200
