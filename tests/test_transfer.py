"""Tests of latent exploration and of lifelong learning with costly features."""

import functools

import jax
import numpy as np
import pytest
import support
from gymnasium import spaces
from numpy.testing import assert_allclose

from outrider import OutriderError
from outrider.config import serialization
from outrider.core.interfaces import InitContext
from outrider.methods import registry
from outrider.transfer import CostlyFeatures, LatentEncoder, latent_encoder
from outrider.transfer.trees import compute_split_entropy

RNG = np.random.default_rng(0)
STATES = RNG.uniform(0, 9, (2000, 3))


@pytest.fixture(scope="module")
def encoder():
    tasks = [(STATES, -scale * abs(STATES[:, 1] - goal)) for goal, scale in ((2, 1), (7, 1e4))]
    return latent_encoder(tasks, dimensions=1, updates=600)


@pytest.mark.slow
def test_latent_encoder_keeps_only_reward_relevant_features(encoder, tmp_path):
    encoder.save(tmp_path / "encoder")
    embeddings = LatentEncoder.load(tmp_path / "encoder")(STATES)
    assert embeddings.std() == pytest.approx(1, abs=1e-3)
    assert np.abs(encoder(STATES * [0, 1, 0] + STATES[::-1] * [1, 0, 1]) - embeddings).mean() < 0.03
    assert not serialization.is_built_in(encoder.method())


def test_latent_count_bonus_ignores_irrelevant_features(encoder):
    rollout = support.make_rollout(
        np.array([[0, 1, 0], [0, 1, 0], [3, 1, 2], [9, 1, 5], [5, 1, 9], [0, 8, 0]])[:, None]
    )
    context = InitContext(
        support.make_spec(spaces.Box(0, 9, (3,))), rollout, 1, np.random.default_rng(0)
    )
    estimator = encoder.bonus("counts").measure
    novelty = jax.jit(lambda state: estimator.score(state, rollout)[1])(estimator.init(context))
    assert_allclose(novelty[:, 0], [0.5] * 4 + [1])
    for name in registry.BONUSES:
        estimator = encoder.bonus(name).measure
        assert jax.eval_shape(functools.partial(estimator.score), estimator.init(context), rollout)[
            1
        ].shape == (5, 1)


def fit_and_check(learner, x, labels):
    requests = []

    def read_feature(examples, feature):
        requests.extend((example, feature) for example in examples)
        return x[examples, feature]

    result = learner.learn(read_feature, labels)
    assert result.reads == len(requests) == len(set(requests))
    assert_allclose(result.predict(read_feature, len(x)), labels, atol=1e-4)
    return result


def test_monomial_learner_reuses_exponent_basis():
    x = RNG.uniform(1, 2, (1000, 20)) * RNG.choice([-1, 1], (1000, 20))
    learner = CostlyFeatures(20, "monomials")
    first_monomial, second_monomial = x[:, 0] * x[:, 1], x[:, 2] ** 2 * x[:, 3]
    assert [
        fit_and_check(learner, x, y).reads
        for y in (first_monomial, first_monomial * second_monomial)
    ] == [20_000] * 2
    result = fit_and_check(learner, x, -3 * second_monomial)
    # It reads 2 features of all 1000 examples, and the other 2 of at most 9 examples (8 for
    # validation and 1 for the coefficient).
    assert result.reused and 2000 <= result.reads <= 2018
    assert result.model.exponents[0, :4].tolist() == [0, 0, 2, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_polynomial_learner_reuses_known_features(dtype):
    x, learner = RNG.normal(size=(600, 20)).astype(dtype), CostlyFeatures(20, "polynomials")
    model = fit_and_check(learner, x, 2 * x[:, 3] * x[:, 5] * x[:, 8] - x[:, 9] ** 2).model
    assert_allclose(sorted(model.coefficients), [-1, 2], atol=1e-4)
    assert fit_and_check(learner, x, x[:, 3] * x[:, 9] + 1)[1:] == (4 * 600, True)
    assert not fit_and_check(learner, x, x[:, 0] * x[:, 9]).reused


def test_tree_learner_reuses_subtrees():
    binary_features = np.array([[0, 0, 1], [0, 1, 1], [1, 1, 1], [1, 0, 1]])
    assert_allclose(
        compute_split_entropy(binary_features, np.array([0, 0, 1, 1])), [0, np.log(2), np.inf]
    )
    x, learner = RNG.integers(2, size=(400, 20)), CostlyFeatures(20, "trees")
    labels = np.where(x[:, 4], 2, x[:, 7])
    assert fit_and_check(learner, x, labels).reads == 8000
    # It reads the root's feature for all examples, and the child's for those that reach it.
    assert fit_and_check(learner, x, 5 - labels).reads == 400 + (x[:, 4] == 0).sum()
    assert [fit_and_check(learner, x, x[:, 7]).reused for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: latent_encoder((STATES, STATES[:, 0])), "a pair"),
        (lambda: latent_encoder([(STATES, [1, 2])]), "2 rewards"),
        (lambda: latent_encoder([(STATES, 0 * STATES[:, 0])]), "rewards are constant"),
        (lambda: CostlyFeatures(3, "tree"), "Did you mean trees"),
        (lambda: fit_and_check(CostlyFeatures(3, "trees"), STATES, STATES[:, 0] > 1), "0 or 1"),
        (
            lambda: fit_and_check(CostlyFeatures(3, "monomials"), STATES, STATES.sum(1)),
            "fits these labels",
        ),
        (lambda: CostlyFeatures(3, "monomials").learn(lambda *_: 1, STATES[:, 0]), "2000 numbers"),
    ],
)
def test_transfer_api_rejects_invalid_arguments(call, message):
    with pytest.raises(OutriderError, match=message):
        call()
