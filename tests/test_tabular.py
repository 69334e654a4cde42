"""Tests of finite-MDP statistics, planners and training runs."""

import gymnasium
import numpy as np
import pytest
import support
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import outrider
from outrider.tabular.mdp_statistics import (
    TERMINAL_STATE,
    MDPStatistics,
    PaddedMDPStatistics,
    solve_empirical_mdp,
)
from outrider.tabular.posterior import EpistemicRisk, SampledMDPs, compute_entropic_utility
from outrider.tabular.ucrl import UCRL2, UCRLV


def make_statistics(transition_counts, state_count, action_count=1, reward_mean=0.0):
    transition_counts = np.array(transition_counts).reshape(-1, 3)
    visit_counts = np.bincount(
        transition_counts[:, 0], transition_counts[:, 2], state_count * action_count
    ).reshape(state_count, action_count)
    zeros, initial_state_counts = np.zeros(visit_counts.shape), np.eye(state_count)[0]
    return MDPStatistics(
        visit_counts,
        zeros + reward_mean,
        zeros,
        zeros == 0,
        initial_state_counts,
        transition_counts,
        np.array([0.0, 1.0]),
    )


def test_statistics_accumulate_transitions_and_reward_moments():
    padded_statistics = PaddedMDPStatistics.create_empty(4, 2)
    rollout = support.make_rollout([[7], [7], [7], [9]])
    for rewards in ([1, 2, 3], [4, 5, 9]):
        outcome = rollout.outcome._replace(reward=np.float32(rewards)[:, None])
        padded_statistics.add_rollout(rollout._replace(outcome=outcome))
    statistics = padded_statistics.get_statistics(2)
    assert statistics.transition_counts.tolist() == [
        [0, 0, 4],
        [0, 1, 2],
    ] and statistics.initial_state_counts.tolist() == [2, 0]
    assert (
        statistics.visit_counts[0, 0],
        statistics.reward_mean[0, 0],
        statistics.reward_squared_deviations[0, 0],
    ) == (6, 4, 40)
    with pytest.raises(outrider.OutriderError, match="full at 4 states"):
        padded_statistics.add_rollout(support.make_rollout([[1], [2], [3]]))


def test_confidence_bounds_match_reference():
    problem_size, visit_count = (6, 2, 1000), np.array(100.0)
    assert UCRL2().compute_reward_bound(0, visit_count, problem_size) == pytest.approx(
        (7 * np.log(480_000) / 200) ** 0.5
    )
    assert UCRL2().compute_transition_bound(0, visit_count, problem_size) == pytest.approx(
        (0.84 * np.log(80_000)) ** 0.5 / 2
    )
    log_term = np.log(2 * 8 * 36 * 2 * np.log(2000) / 0.05)  # 12.07
    assert UCRLV().compute_transition_bound(0.2, visit_count, problem_size) == pytest.approx(
        (0.0032 * log_term) ** 0.5 + log_term * 7 / 300
    )


def test_optimistic_expectation_shifts_mass_to_highest_value_state():
    class ConstantBoundPlanner(UCRL2):
        def compute_transition_bound(self, mass, visit_counts, problem_size):
            return 0 * visit_counts + 0.25

    compute_expectation = ConstantBoundPlanner().make_optimistic_expectation(
        make_statistics([[0, TERMINAL_STATE, 2], [0, 0, 3], [0, 1, 5]], state_count=3)
    )
    # Probabilities are 0.25 for the unvisited best state, 0.5 for the next best, then the
    # remainder. An unvisited pair assigns probability 1 to the best state.
    assert_allclose(compute_expectation(np.array([1.0, 2.0, 8.0])), [[2 + 1 + 0.25], [8], [8]])


def test_should_replan_follows_doubling_criterion():
    counts_at_plan, new_counts = np.array([4, 4]), np.array([2, 2])
    assert UCRLV().should_replan(counts_at_plan, new_counts, False) and not UCRL2().should_replan(
        counts_at_plan, new_counts, False
    )
    assert UCRL2().should_replan(counts_at_plan, np.array([4, 0]), False)


def test_empirical_mdp_policy_depends_on_discount():
    statistics = make_statistics(
        [[0, TERMINAL_STATE, 1], [1, 1, 1], [2, TERMINAL_STATE, 1]],
        2,
        2,
        reward_mean=[[0.6, 0], [1, 0]],
    )
    assert solve_empirical_mdp(statistics, 0.7).tolist() == [[0, 1], [1, 0]]
    assert solve_empirical_mdp(statistics, 0.5)[0].tolist() == [1, 0]


def test_sampled_mdps_match_posterior_moments():
    statistics = make_statistics([[0, 1, 3]], state_count=2, reward_mean=0.8)
    models = SampledMDPs.from_posterior(statistics, 1.0, 20_000, 3, np.random.default_rng(0))
    probability = (models.compute_q_values(np.tile([0.0, 1.0], (20_000, 1))) - models.reward)[
        ..., 0
    ]
    assert_allclose(probability.mean(0), [3.5 / 4, 0.5], atol=0.01)
    assert_allclose([models.reward[:, 0].mean(), models.reward[:, 0].std()], [0.6, 0.25], atol=0.01)


def test_entropic_utility_matches_reference():
    assert compute_entropic_utility(np.array([0, 1.2]), -1.0) == pytest.approx(0.430, abs=1e-3)
    assert compute_entropic_utility(np.array([0, 1.2]), 0.0) == 0.6
    assert compute_entropic_utility(np.array([0, 1e4]), 1.0) == pytest.approx(1e4 - np.log(2))


@pytest.mark.parametrize(
    ("settings", "risky_rewards", "expected_probability"),
    [
        ({"beta": 0.0}, [0, 1.2], 1),
        ({"beta": -1.0}, [0, 1.2], 0),
        ({"beta": -1.0}, [0.6, 0.6], 1),  # no model uncertainty, so no risk
        ({"beta": -1.0, "solver": "policy-gradient"}, [0, 1.2], np.log(1.4) / 1.2),
        ({"alpha": 0.5, "solver": "cvar"}, [0, 1.2], 0),
        ({"alpha": 1.0, "solver": "cvar"}, [0, 1.2], 1),
    ],
)
def test_epistemic_risk_selects_risky_arm_with_expected_probability(
    settings, risky_rewards, expected_probability
):
    models = SampledMDPs(
        np.array([[[0.5, risky_reward]] for risky_reward in risky_rewards]),
        sparse.csr_array((4, 4)),
    )
    policy, _ = EpistemicRisk(**settings).solve_models(
        models, make_statistics([0, TERMINAL_STATE, 1], 1, 2), np.zeros(1)
    )
    assert policy[0, 1] == pytest.approx(expected_probability, abs=0.03)


@pytest.mark.parametrize("method", ["ucrl-v", "psrl", "epistemic-risk"])
def test_saved_tabular_policy_solves_frozen_lake(method, output_directory):
    kwargs = {"env_kwargs": {"is_slippery": False}, "target_return": 1, "out": output_directory}
    assert support.solve("FrozenLake-v1", method, 30_000, **kwargs).solved
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    assert support.run_episode(env, outrider.load(output_directory), 0) == 1


@pytest.mark.slow
def test_non_enumerable_states_are_discovered_and_resume_exactly(tmp_path):
    kwargs = {"settings": {"states": 64}, "target_return": 2}
    uninterrupted_run = support.solve(
        "outrider/DeepSea10-v0", "psrl", 6000, out=tmp_path / "a", **kwargs
    )
    support.solve("outrider/DeepSea10-v0", "psrl", 3000, out=tmp_path / "b", **kwargs)
    outrider.resume(tmp_path / "b", steps=6000, progress=False)
    assert uninterrupted_run.evaluation.success_rate == 1
    for name, array in support.load_training_state(tmp_path / "a").items():
        assert_array_equal(array, support.load_training_state(tmp_path / "b")[name], name)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "finitely many states"),
        ("Pendulum-v1", {}, "single Discrete action"),
        ("FrozenLake-v1", {"discount": 1.0}, "discount must be below 1"),
    ],
)
def test_unsupported_task_raises_error(env, settings, message):
    with pytest.raises(outrider.OutriderError, match=message):
        support.solve(env, "ucrl-v", settings=settings)
