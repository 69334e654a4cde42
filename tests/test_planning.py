import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import check_grad

from outrider import OutriderError
from outrider.planning import curious_ilqr
from outrider.planning.dynamics import (
    DynamicsConfig,
    GaussianProcessDynamics,
    compute_negative_log_likelihood,
)
from outrider.planning.ilqr import LocalExpansion, compute_backward_step
from outrider.tasks import two_link_arm


@pytest.mark.slow
@pytest.mark.parametrize(
    ("curiosity", "action", "expected"),
    [
        (0.0, 0.0, [1 / 3, 1 + 2 / 3, -1 / 3, -2 / 3]),
        (1.0, 0.0, [1 / 4, 1 + 1 / 2, -1 / 4, -1 / 2]),  # the next value is halved
        (0.0, -1.0, [1, 3, 0, 0]),  # the action is clamped at its bound
    ],
)
def test_backward_step_matches_analytic_values(curiosity, action, expected):
    """Dynamics x' = x + u with variance 1/2, cost (x^2 + u^2) / 2, and next value x' + x'^2."""
    expansion = LocalExpansion(
        np.ones((1, 2)), np.array([0.5]), np.zeros(2), np.eye(2), np.array([action])
    )
    value, control = compute_backward_step(
        (np.ones(1), np.array([[2.0]])), expansion, curiosity, 0.0
    )
    assert_allclose([x.item() for x in (*value, *control)], expected, atol=1e-6)


def test_negative_log_likelihood_matches_analytic_value_and_numerical_gradient():
    # For one sample at x = 0, K = 1 (RBF) + 1 (linear) + 2 (noise).
    assert compute_negative_log_likelihood(np.log([1, 1, 1, 2]), np.zeros((1, 1)), np.array([2.0]))[
        0
    ] == pytest.approx(0.5 + np.log(2))
    x, y, initial = (np.random.default_rng(0).normal(size=shape) for shape in ((9, 2), 9, 5))
    assert (
        check_grad(
            lambda params: compute_negative_log_likelihood(params, x, y)[0],
            lambda params: compute_negative_log_likelihood(params, x, y)[1],
            initial,
        )
        < 1e-4
    )


@pytest.mark.slow
def test_dynamics_model_is_accurate_in_distribution_and_uncertain_outside():
    inputs = np.random.default_rng(0).uniform(-2, 2, (60, 2))
    model = GaussianProcessDynamics.fit(
        inputs, np.sin(inputs[:, :1]) + inputs[:, 1:], 64, DynamicsConfig()
    )
    assert model.step(np.ones(1), np.ones(1)) == pytest.approx(2 + np.sin(1), abs=0.02)
    in_distribution_variance, out_of_distribution_variance = model.predict_variance(
        np.array([[0.0], [9.0]]), np.zeros((2, 1))
    )
    assert out_of_distribution_variance > 100 * in_distribution_variance


@pytest.mark.slow
def test_curious_ilqr_reaches_arm_target_in_five_episodes():
    observations = curious_ilqr(
        "outrider/TwoLinkArm-v0", two_link_arm.compute_cost, horizon=40, episodes=5
    ).observations
    initial_distance, final_distance = (
        np.linalg.norm(episode[-1, :2] - two_link_arm.TARGET_ANGLES)
        for episode in observations[::5]
    )
    assert initial_distance > 1 and final_distance < 0.2


@pytest.mark.parametrize(
    ("env", "cost", "message"),
    [
        ("CartPole-v1", two_link_arm.compute_cost, "continuous actions"),
        ("FrozenLake-v1", two_link_arm.compute_cost, "1D Box observation space"),
        ("Pendulum-v1", lambda x, u: float(np.sum(x)), "written with jax.numpy"),
        ("Pendulum-v1", lambda x, u: jnp.square(x), "floating-point scalar"),
    ],
)
def test_curious_ilqr_rejects_invalid_arguments(env, cost, message):
    with pytest.raises(OutriderError, match=message):
        curious_ilqr(env, cost)
