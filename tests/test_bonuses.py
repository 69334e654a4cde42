"""The contract of novelty estimators, the normalizers, and bonus names."""

import jax
import jax.numpy as jnp
import numpy as np
import pairings
import pytest
import toy_envs
from numpy.testing import assert_allclose
from support import make_init_context, make_rollout

from outrider.bonuses.bonus import NoveltyProduct
from outrider.bonuses.counts import Counts, EpisodicCounts
from outrider.bonuses.normalizers import ReturnNormaliser, Standardiser
from outrider.bonuses.rnd import RND
from outrider.config import serialization
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Measure
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.methods import bonuses, factory, registry

IS_FIRST = make_rollout(np.zeros((8, 3))).percept.first
MEASURES = [Counts(), EpisodicCounts(), RND(), NoveltyProduct((Counts(), EpisodicCounts()))]


def score_rollouts(measure, *rollouts):
    state = measure.init(make_init_context(rollouts[0].percept.first.shape[1]))
    score, results = jax.jit(lambda *args: measure.score(*args)), []
    for rollout in rollouts:
        state, novelty = score(state, rollout)
        results.append(np.asarray(novelty))
    return results


@pytest.mark.parametrize("measure", MEASURES, ids=lambda measure: type(measure).__name__)
class TestMeasureContract:
    def test_score_preserves_state_structure_shapes_and_dtypes(self, measure):
        state = measure.init(make_init_context(3))
        new_state, novelty = jax.eval_shape(
            lambda state: measure.score(state, make_rollout(np.ones((8, 3)))), state
        )
        assert (novelty.shape, novelty.dtype) == ((7, 3), np.float32)
        assert jax.tree.structure(new_state) == jax.tree.structure(state)
        for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True):
            assert (old.shape, old.dtype) == (new.shape, new.dtype)

    def test_novelty_decreases_only_for_visited_states(self, measure):
        first_rollout = make_rollout([[0], [1], [2]])
        repeated_rollout = make_rollout([[2], [1], [2]], start_indices=[])
        history = score_rollouts(
            measure,
            first_rollout,
            *[repeated_rollout] * 100,
            make_rollout([[2], [1], [9]], start_indices=[]),
        )
        visited_novelty, unvisited_novelty = history[-1][:, 0]
        assert np.isfinite(history).all() and np.min(history) >= 0
        assert visited_novelty < history[0][0, 0] / 5
        assert visited_novelty < unvisited_novelty / 5


def test_counts_are_shared_between_envs():
    rollout = make_rollout([[0, 0], [1, 1], [2, 1]])
    first_novelty, second_novelty = score_rollouts(Counts(count_exponent=1.0), rollout, rollout)
    assert_allclose(first_novelty, [[1 / 3, 1 / 3], [1, 1 / 3]], rtol=1e-6)
    assert_allclose(second_novelty, first_novelty / 2, rtol=1e-6)


@pytest.mark.parametrize("is_first_visit_only", [True, False])
def test_episodic_counts_are_separate_per_env_and_episode(is_first_visit_only):
    rollout = make_rollout(
        np.transpose([[0, 1, 0, 1, 0, 2], [5, 1, 1, 1, 5, 5]]), start_indices=[0, 3]
    )
    visit_counts = np.transpose([[1, 2, 2, 1, 1], [1, 2, 3, 1, 2]])
    (novelty,) = score_rollouts(EpisodicCounts(is_first_visit_only=is_first_visit_only), rollout)
    assert_allclose(
        novelty, visit_counts == 1 if is_first_visit_only else visit_counts**-0.5, rtol=1e-6
    )


@pytest.mark.parametrize("should_center", [False, True])
def test_return_normalizer_discounts_along_time_axis(should_center):
    novelty = np.zeros((7, 3), np.float32)
    novelty[0] = [7, 14, 0]  # the overall mean is 1
    discounts = 0.5 ** np.arange(7)[:, None]
    sums = novelty[0] * discounts - should_center * (2 - discounts)
    normalizer = ReturnNormaliser(should_center=should_center)
    state = normalizer.init(make_init_context(3))
    state, reward = normalizer.normalize_novelty(state, jnp.asarray(novelty), IS_FIRST, 0.5)
    assert_allclose(reward, (novelty - should_center) / sums.std(), rtol=1e-3)
    assert_allclose(state.running_return, sums[-1], rtol=1e-5)


def test_standardiser_tracks_decreasing_novelty_scale():
    normalizer, signs = Standardiser(novelty_window_size=1), np.tile(np.float32([1, -1]), (1000, 1))
    normalize = jax.jit(
        lambda state, novelty: normalizer.normalize_novelty(state, novelty, signs > 1, 0.5)
    )
    state, reward = normalize(normalizer.init(make_init_context(2)), 1000 * (1 + signs))
    assert_allclose(reward, signs / 2, rtol=1e-2)  # the discounted sums converge to 2 and -2
    for level in (30, 1, 1):
        state, reward = normalize(state, level * (1 + signs))
    assert_allclose(reward, signs / 2, rtol=0.25)


@pytest.mark.parametrize("normalizer", [ReturnNormaliser(), Standardiser()], ids=type)
@pytest.mark.parametrize("constant", [0.0, 0.3, 1e6])
def test_normalizer_maps_constant_novelty_to_zero_reward(normalizer, constant):
    state = normalizer.init(make_init_context(3))
    _, reward = normalizer.normalize_novelty(state, jnp.full((7, 3), constant), IS_FIRST, 0.99)
    assert_allclose(reward, 0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("observation_kind", pairings.OBSERVATION_SPACES)
@pytest.mark.parametrize("learner", pairings.ACTION_SPACES)
def test_every_bonus_supports_learner_and_observation_space(learner, observation_kind):
    space = pairings.OBSERVATION_SPACES[observation_kind]
    assert pairings.get_supported_bonuses(learner, space) == set(registry.BONUSES)


def test_documented_pairings_table_is_up_to_date():
    documented = pairings.PAGE_PATH.read_text().split(pairings.TABLE_MARKER)[1]
    assert documented.strip() == pairings.render_table().strip(), "Run: python tests/pairings.py"


def test_every_estimator_is_registered_by_name():
    built_in_types = {
        estimator_type
        for estimator_type in Measure.__subclasses__()
        if estimator_type.__module__.startswith("outrider.")
    }
    built_in_types -= {
        estimator_type
        for estimator_type in built_in_types
        if estimator_type.__name__ in ("SkillDiscriminator", "EncodedNovelty", "TrajectoryReplay")
    }
    assert built_in_types == pairings.collect_estimator_types(
        tuple(map(bonuses.parse_novelty_estimator, registry.BONUSES))
    )
    assert registry.BONUSES.keys() <= registry.MODIFIERS.keys()


def build_agent(name):
    return factory.build_method(
        name, inspect_env(EnvFactory.from_env(toy_envs.Corridor, {}, 100), {})
    )[0]


@pytest.mark.parametrize("name", ["ppo+" + "*".join(registry.BONUSES), "optimistic-ppo"])
def test_agent_with_bonuses_is_equal_after_serialization(name):
    agent = build_agent(name)
    assert serialization.deserialize_component(serialization.serialize_component(agent)) == agent


def test_method_name_star_multiplies_estimators_and_plus_adds_stream():
    product, counts = build_agent("ppo + e3b * rnd + counts").rewards.bonuses
    assert product.measure == NoveltyProduct((bonuses.parse_novelty_estimator("e3b"), RND()))
    assert counts.measure == Counts()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ppo+e3b*rdn", "Did you mean rnd"),
        ("ppo+e3b*", "Unknown bonus ''"),
        ("ppo+e3b*recurrent", "Unknown bonus 'recurrent'"),
        ("e3b*rnd", "added to a learner"),
        ("ppo*rnd", r"as in ppo\+e3b\*rnd"),
    ],
)
def test_invalid_bonus_product_raises_error(name, message):
    with pytest.raises(OutriderError, match=message):
        build_agent(name)
