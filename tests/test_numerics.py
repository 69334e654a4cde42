"""Numerical functions, compared with analytically derived values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from support import make_spec

from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.prng import make_key
from outrider.core.pytrees import recompute_where
from outrider.core.returns import (
    compute_forward_discounted_sums,
    compute_gae,
    compute_n_step_return,
    compute_reverse_discounted_sums,
)
from outrider.core.running_statistics import RunningMeanStd
from outrider.core.types import ACTION_MASK_KEY, Action
from outrider.learners.ppo import compute_clipped_objective
from outrider.networks.distributions import ActionDistribution


def test_discounted_sums_match_expected_values():
    values, discounts = jnp.array([1.0, 2, 4]), jnp.array([0.5, 0, 0.5])
    assert_allclose(compute_reverse_discounted_sums(values, discounts), [2, 2, 4])
    assert_allclose(compute_forward_discounted_sums(jnp.float32(8), values, discounts), [5, 2, 5])


@pytest.mark.parametrize(
    ("terminated", "done", "expected"),
    [(False, False, [5.75, 7]), (False, True, [4, 7]), (True, True, [0, 7])],
    ids=["continuing", "truncated", "terminated"],
)
def test_gae_bootstraps_unless_terminated(terminated, done, expected):
    reward, value, next_value = jnp.array([1.0, 4]), jnp.array([1.0, 2]), jnp.array([8.0, 10])
    flags = jnp.array([terminated, False]), jnp.array([done, False])
    assert_allclose(compute_gae(reward, value, next_value, *flags, 0.5, 0.5), expected)


def test_n_step_return_stops_at_termination_and_truncation():
    # Three sequences: complete, terminated at step 2, and truncated after step 1.
    reward = jnp.tile(jnp.array([1.0, 2, 4])[:, None, None], (1, 3, 1))
    terminated = jnp.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]], bool)
    is_valid = jnp.array([[1, 1, 1], [1, 1, 0], [1, 1, 1]], bool)
    discounted_reward, bootstrap_discount, step_count = compute_n_step_return(
        reward, terminated, is_valid, jnp.array([0.5])
    )
    assert_allclose(discounted_reward[:, 0], [3, 2, 1])
    assert_allclose(bootstrap_discount[:, 0], [0.125, 0, 0.5])
    assert step_count.tolist() == [3, 2, 1]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e6, 0), (1, 1000)])
def test_running_mean_std_update_equals_single_batch_statistics(scale, offset):
    data = np.float32([1, 3, 5, 7, 9]) * scale + offset
    merged = RunningMeanStd.from_batch(data[:2]).update(jnp.asarray(data[2:]))
    assert_allclose(merged, [5 * scale + offset, 8 * scale**2, 5], rtol=1e-5)


def test_running_mean_std_caps_past_weight_at_max_sample_count():
    statistics = (
        RunningMeanStd.make_empty()
        .update(jnp.zeros(100), max_sample_count=2)
        .update(jnp.ones(2), max_sample_count=2)
    )
    assert statistics.mean == 0.5


def test_running_mean_std_has_positive_std_for_constant_data():
    assert RunningMeanStd.from_batch(np.zeros(4)).std > 0


def test_mixed_action_distribution_has_expected_density_entropy_and_samples():
    distribution = ActionDistribution(
        jnp.log(jnp.array([[0.25, 0.75]])), jnp.array([1.0]), jnp.log(2.0)[None]
    )
    density = math.exp(-0.5) / (2 * math.sqrt(math.tau))
    entropy = 0.25 * math.log(4) + 0.75 * math.log(4 / 3) + 0.5 * math.log(math.tau * math.e * 4)
    action = Action(jnp.array([1]), jnp.array([3.0]))
    assert distribution.log_probability(action) == pytest.approx(math.log(0.75 * density))
    assert distribution.entropy() == pytest.approx(entropy)
    samples = jax.jit(jax.vmap(distribution.sample))(jax.random.split(jax.random.key(0), 4000))
    assert_allclose([samples.discrete.mean(), samples.continuous.std()], [0.75, 2], rtol=0.05)
    batched = jax.tree.map(lambda value: jnp.repeat(value[None], 4000, 0), distribution)
    sample_uniform = np.random.default_rng(0).random
    samples, greedy_actions = (
        batched.sample_from_uniform(lambda n: sample_uniform((4000, n)), np.full(4000, value))
        for value in (False, True)
    )
    assert_allclose([samples.discrete.mean(), samples.continuous.std()], [0.75, 2], rtol=0.05)
    assert [np.unique(part).tolist() for part in greedy_actions] == [[1], [1.0]]


def test_masked_action_has_zero_probability():
    spec, mask = make_spec(actions=spaces.Discrete(3)), {ACTION_MASK_KEY: jnp.array([1, 0, 1])}
    masked = ActionDistribution.from_head(spec, jnp.array([0.0, 50, 0]), mask)
    assert_allclose(jnp.exp(masked.log_probabilities[0]), [0.5, 0, 0.5])
    assert masked.entropy() == pytest.approx(math.log(2))


def test_discrete_variables_of_unequal_size_are_independent():
    spec = make_spec(actions=spaces.MultiDiscrete([2, 4]))
    distribution = ActionDistribution.from_head(
        spec, jnp.log(jnp.array([[1, 3, 1, 1, 1, 1]] * 500)), {}
    )
    action = Action(np.int32([[1, 3]]), np.zeros((1, 0)))
    assert_allclose(jnp.exp(distribution.log_probability(action)), 0.75 / 4, rtol=1e-5)
    assert_allclose(
        distribution.entropy(), np.log(4) + np.log(4) / 4 + 0.75 * np.log(4 / 3), rtol=1e-5
    )
    assert_allclose(
        distribution.compute_min_probability_penalty(1.0), np.log(0.5 / 0.25) / 2, rtol=1e-5
    )
    assert distribution.sample(jax.random.key(0)).discrete.max(0).tolist() == [1, 3]


def test_recompute_where_replaces_only_stale_steps():
    cached = np.float32([[1, 2], [3, 4], [5, 6]])
    inputs = {"x": np.float32([[7, 8], [9, 0], [1, 2]])}
    result = recompute_where(
        cached, np.array([False, True, False]), lambda step_inputs: -step_inputs["x"], inputs
    )
    assert result.tolist() == [[1, 2], [-9, 0], [5, 6]]


def test_make_key_samples_match_philox():
    def sample_uniform(key):
        return jax.random.uniform(jax.random.fold_in(jax.random.split(key, 3)[2], 5), (4,))

    philox = jax.random.wrap_key_data(np.uint32([7, 9]), impl="philox4x32")
    assert (
        jax.jit(sample_uniform)(make_key(7, 9)).tolist() == jax.jit(sample_uniform)(philox).tolist()
    )


def test_clipped_objective_limits_gains_but_not_losses():
    ratio, advantage = jnp.array([2, 2, 0.5, 0.5]), jnp.array([1, -1, 1, -1])
    assert_allclose(compute_clipped_objective(ratio, advantage, 0.2), [1.2, -2, 0.5, -0.8])


def test_episode_seeds_stay_in_their_range_after_wraparound():
    for seed_range in SeedRange:
        for skip in (0, 2**28, 2**29 - 5):
            assert set(get_episode_seeds(3, seed_range, 10, skip=skip) // 2**29) == {seed_range}
