import numpy as np
import pytest
from numpy.testing import assert_allclose

from outrider import OutriderError
from outrider.bandits import (
    Bandit,
    Bernoulli,
    ContextualGap,
    FiniteMDP,
    KernelBandit,
    Normal,
    ParameterizedExploration,
)
from outrider.bandits.kernel import select_gap_arms
from outrider.bandits.parametric import compute_exploration_level
from outrider.bandits.selection_rules import ArmEstimate, select_arm


def test_select_arm_returns_expected_arm_for_each_rule():
    estimate = ArmEstimate(np.array([1.0, 0.5, 0.0]), np.array([0.1, 0.5, 1.0]), np.ones(3, bool))
    noise = np.array([-1.0, 0.0, 0.7])
    assert [select_arm("ucb", level, estimate, 0.5, noise) for level in (1.0, 2.0)] == [0, 2]
    assert [select_arm("thompson", level, estimate, 0.5, noise) for level in (1.0, 2.0)] == [0, 2]
    assert [
        select_arm("epsilon", 0.3, estimate, uniform_sample, noise) for uniform_sample in (0.4, 0.2)
    ] == [0, 2]
    assert (
        select_arm("ucb", 0.0, estimate._replace(is_pulled=np.array([1, 0, 1], bool)), 0.5, noise)
        == 1
    )


def test_exploration_level_matches_expected_values():
    assert compute_exploration_level("epsilon", np.float32([0.8, 10, 0.5]), 10.0) == pytest.approx(
        0.4
    )
    assert compute_exploration_level(
        "epsilon", np.float32([0.8, 10, np.log(3)]), 11.0
    ) == pytest.approx(0.6)
    assert compute_exploration_level("ucb", np.float32([0.95, 0, 9]), 10.0) == pytest.approx(
        1.96, abs=1e-2
    )


@pytest.mark.parametrize("offset", [0, 1000])
def test_normal_posterior_matches_expected_values(offset):
    bandit = Bandit(Normal(2))
    for arm, reward in [(0, 1), (0, 3), (1, 5)]:
        bandit.observe(arm, reward + offset)
    # The variance of all rewards is 4, and arm 0's squared residuals sum to 2.
    assert_allclose(bandit.estimate().mean - offset, [2, 5], atol=1e-2)
    assert_allclose(bandit.estimate().deviation, [(6 / 2 / 2) ** 0.5, 2], atol=1e-2)


def test_bernoulli_posterior_matches_expected_values():
    bandit = Bandit(Bernoulli(2))
    for reward in (True, 1, 0):
        bandit.observe(0, reward)
    assert_allclose(bandit.estimate()[:2], [[0.6, 0.5], [0.2, 12**-0.5]], atol=1e-6)


def test_kernel_ridge_matches_the_closed_form():
    rng, bandit = np.random.default_rng(0), KernelBandit(1, [0.5, 2.0], ridge=0.3)
    x, y = rng.normal(size=(41, 2)), rng.normal(5, 3, 40)
    for context, reward in zip(x, y, strict=False):
        bandit.observe(0, reward, context)
    kernel = np.exp(-(((x[:, None] - x) / [0.5, 2.0]) ** 2).sum(-1) / 2)
    weights = np.linalg.solve(kernel[:40, :40] + 0.3 * np.eye(40), kernel[40, :40])
    expected = y.mean() + weights @ (y - y.mean()), y.std() * (1 - weights @ kernel[40, :40]) ** 0.5
    assert_allclose(np.ravel(bandit.estimate(x[40])[:2]), expected)


def test_select_gap_arms_returns_smallest_gap_arm_and_challenger():
    # The highest upper bounds of the other arms are 1.6, 1.1 and 1.6. The lower bounds are 0.9, 0
    # and 0.4.
    assert select_gap_arms(np.array([1.0, 0.8, 0.5]), np.array([0.1, 0.8, 0.1])) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_bandit",
    [
        lambda: ContextualGap(3, 0.5),
        lambda: ParameterizedExploration(Normal(3, 1), 80, "ucb", schedules=4, simulations=4),
    ],
)
def test_contextual_bandit_recommends_optimal_arm_for_each_context(make_bandit):
    bandit, rng = make_bandit(), np.random.default_rng(0)
    for context in rng.uniform(-2, 2, 80):
        arm = bandit.choose(context)
        bandit.observe(arm, [-context, 0.5, context][arm] + rng.normal(0, 0.1), context)
    assert [bandit.recommend(context) for context in (-1.5, 0, 1.5)] == [0, 1, 2]


def test_parameterized_exploration_explores_only_with_long_remaining_horizon():
    def measure_exploration_rate(horizon):
        bandit = ParameterizedExploration(Bernoulli(2), horizon, "thompson", simulations=1024)
        for arm, reward in [(1, 0), *[(0, 1), (0, 0)] * 20]:
            bandit.observe(arm, reward)
        return np.mean([bandit.choose() for _ in range(200)])

    assert measure_exploration_rate(42) == 0 and measure_exploration_rate(300) > 0.05


@pytest.mark.slow
def test_finite_mdp_prefers_larger_delayed_reward():
    model = FiniteMDP(states=2, arms=2)
    bandit, state = ParameterizedExploration(model, 60, schedules=4, simulations=4), 0
    for _ in range(60):
        action = bandit.choose(state)
        reward, next_state = (1.0, 0) if state else [(0.1, 0), (0.0, 1)][action]
        bandit.observe(action, reward, state, next_state)
        state = next_state
    assert bandit.recommend(0) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Bandit(Normal(2), "ubc"), "Did you mean ucb"),
        (lambda: Bandit(Normal(2), "epsilon", 2.0), "from 0 to 1"),
        (lambda: Bandit(2), "model must be"),
        (lambda: Bandit(Normal(2)).observe(2, 1.0), "from 0 to 1, not 2"),
        (lambda: Bandit(Normal(2)).observe(0, np.nan), "reward must be finite"),
        (lambda: Bandit(Normal(2)).choose([1.0]), "takes no context"),
        (lambda: Bandit(Normal(2, 3)).choose([1.0]), "3 numbers, not 1"),
        (lambda: Bandit(Bernoulli(2)).observe(0, 0.5), "integer from 0 to 1"),
        (lambda: Bandit(FiniteMDP(3, 2)).observe(0, 1.0, 0), "next state"),
        (lambda: ContextualGap(2, 0.0), "above 0"),
        (lambda: ContextualGap(2, [1, 1]).choose("red"), "must be numbers"),
    ],
)
def test_bandit_rejects_invalid_arguments(call, message):
    with pytest.raises(OutriderError, match=message):
        call()
