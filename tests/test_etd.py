"""The learned temporal distance of ETD."""

import jax
import numpy as np
import pytest
import support
from numpy.testing import assert_allclose

from outrider.bonuses.etd import ETD, sample_future_offsets
from outrider.bonuses.model_training import OptimizerConfig


@pytest.mark.slow
def test_etd_distance_is_asymmetric():
    points = np.float32([[3, 1, 0, 0], [1, 2, 3, 4]])
    distances = ETD(asymmetric_size=2, symmetric_size=2).compute_distance(points, points)
    assert_allclose(distances, [[0, 2 + 5], [1 + 5, 0]], atol=1e-5)


def test_future_offsets_are_geometric_and_stay_within_episode():
    done = np.zeros((4, 7000), bool)
    done[2] = True
    offsets = np.asarray(sample_future_offsets(done, 0.5, jax.random.key(0)))
    assert_allclose(np.bincount(offsets[0]) / 7000, [4 / 7, 2 / 7, 1 / 7], atol=0.02)
    assert (offsets[1].max(), offsets[2:].max()) == (1, 0)


@pytest.mark.slow
def test_etd_novelty_increases_with_distance_and_is_zero_on_revisit():
    measure = ETD(width=32, discount=0.7, capacity=8, optimizer=OptimizerConfig(3e-3, 64))
    context = support.make_init_context(4)
    moves = context.rng.choice([-1, 1], (150, 33, 4))
    random_walks = (context.rng.integers(16, size=(150, 1, 4)) + moves.cumsum(1)) % 16
    random_walks[-1, :3] = np.transpose([[0, 1, 0], [0, 8, 8], [4, 5, 4], [4, 12, 12]])
    rollouts = jax.tree.map(
        lambda *arrays: np.stack(arrays), *map(support.make_rollout, random_walks)
    )
    novelty = jax.lax.scan(lambda *args: measure.score(*args), measure.init(context), rollouts)[1]
    assert (novelty[-1, 0, 1::2] > 2 * novelty[-1, 0, ::2]).all()
    assert_allclose(novelty[-1, 1], 0, atol=1e-4)
