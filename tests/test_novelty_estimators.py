"""Each novelty estimator against analytically computed values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from support import make_init_context, make_rollout, make_spec

from outrider.bonuses.bonus import NoveltyProduct
from outrider.bonuses.counts import EpisodicCounts
from outrider.bonuses.cts import CTS, compute_pseudo_count_novelty
from outrider.bonuses.dynamics import ICM, Disagreement, RIDEImpact
from outrider.bonuses.e3b import Elliptical
from outrider.bonuses.encoders import Encoder, InverseDynamics
from outrider.bonuses.episodic_memory import EpisodicMemory
from outrider.bonuses.model_training import OptimizerConfig
from outrider.bonuses.networks import EmbeddingNetwork, create_bonus_preprocessor
from outrider.bonuses.ngu import NeverGiveUp
from outrider.bonuses.normalizers import OptimisticPPONormalizer
from outrider.bonuses.pixel_cnn import PixelCNN, PixelCNNNetwork
from outrider.bonuses.quantization import ImageQuantizer
from outrider.bonuses.re3 import RE3
from outrider.bonuses.rnd import NoveltyDifference
from outrider.bonuses.successor_features import SuccessorFeatureControl
from outrider.core.interfaces import Measure
from outrider.core.types import Action


def test_embed_transitions_uses_reset_observation_at_episode_start():
    context = make_init_context(1)
    rollout = make_rollout(np.arange(5)[:, None], start_indices=[0, 2])
    observation = {"observation": np.int32([[0], [1], [9], [3]])}
    rollout = rollout._replace(percept=rollout.percept._replace(observation=observation))
    preprocessor = create_bonus_preprocessor(context)
    network = EmbeddingNetwork(preprocessor, (4,), 3, context.rng)
    embeddings, next_embeddings = jax.jit(EmbeddingNetwork.embed_transitions)(
        network, preprocessor, rollout
    )
    for actual, states in (embeddings, [0, 1, 9, 3]), (next_embeddings, [1, 2, 3, 4]):
        assert_allclose(
            actual[:, 0], network(preprocessor({"observation": np.int32(states)})), 1e-5
        )


class IdentityEncoder(Encoder):
    """Embeds a discrete state as its index."""

    dimensions: int = 1

    def init(self, context):
        return ()

    def encode_rollout(self, state, rollout):
        endpoints = rollout.percept, rollout.outcome
        return state, *(self.embed(endpoint.observation["observation"]) for endpoint in endpoints)

    def embed(self, values):
        return jnp.float32(values)[..., None]


class OneHotStateEncoder(IdentityEncoder):
    dimensions: int = 3

    def embed(self, values):
        return jax.nn.one_hot(values, self.dimensions)


class StateIndexNovelty(Measure):
    """Uses the index of the next state as its novelty."""

    def init(self, context):
        return ()

    def score(self, state, rollout):
        return state, jnp.float32(rollout.outcome.observation["observation"])


def make_path_rollout(*states, start_indices=None):
    return make_rollout(np.array(states)[:, None], start_indices)


def score_rollouts(measure, *rollouts, state=None):
    """Return the novelty of environment 0 in each rollout."""
    state = state or measure.init(make_init_context(rollouts[0].percept.first.shape[1]))
    score, results = jax.jit(lambda *args: measure.score(*args)), []
    for rollout in rollouts:
        state, novelty = score(state, rollout)
        results.append(np.asarray(novelty)[:, 0])
    return results


def set_constant_output(network, value):
    """Set the output bias, the only array with the shape of `value`, and zero all others."""
    value = np.float32(value)
    return jax.tree.map(
        lambda values: value if values.shape == value.shape else 0 * values, network
    )


def test_episodic_memory_matches_list_reference():
    rng = np.random.default_rng(0)
    # Many ties.
    embeddings, next_embeddings = rng.integers(3, size=(2, 3, 6, 4, 2)).astype(np.float32)
    is_first = rng.random((3, 6, 4)) < 0.15
    is_first[0, 0] = True
    memory, reference_memories = EpisodicMemory.create_empty(4, 5, 2), [[] for _ in range(4)]
    store_and_query = jax.jit(
        lambda memory, *rollout: memory.store_and_query(*rollout, neighbor_count=3)
    )
    for embedding, next_embedding, starts in zip(
        embeddings, next_embeddings, is_first, strict=True
    ):
        memory, nearest_distances = jax.device_get(
            store_and_query(memory, embedding, next_embedding, starts)
        )
        for t, env_index in np.ndindex(6, 4):
            reference_memories[env_index] = [
                *([] if starts[t, env_index] else reference_memories[env_index]),
                embedding[t, env_index],
            ][-5:]
            distances = sorted(
                ((values - next_embedding[t, env_index]) ** 2).sum()
                for values in reference_memories[env_index]
            )
            assert nearest_distances[:, t, env_index].tolist() == [*distances, np.inf, np.inf][:3]


def test_ngu_novelty_matches_reference_values():
    measure = NeverGiveUp(
        IdentityEncoder(),
        StateIndexNovelty(),
        neighbor_count=2,
        kernel_epsilon=1.0,
        cluster_distance=0.25,
        max_reward_scale=2.0,
    )
    # The nearest squared distances are (1), (4, 9) and (0, 1), so m = (1 + 6.5 + 0.5) / 3.
    kernels = np.array([1 / 1.125, 1 / 2.25 + 1 / 4.125, 1 + 1 / 1.125])
    # The errors 1, 3 and 0 give alpha = 0.73, 2.34 and -0.07.
    assert_allclose(
        score_rollouts(measure, make_path_rollout(0, 1, 3, 0))[0],
        [1, 2, 1] / (kernels**0.5 + 0.001),
        1e-5,
    )


def test_ngu_novelty_is_finite_for_constant_state():
    (novelty,) = score_rollouts(
        NeverGiveUp(IdentityEncoder(), lifelong=None), make_path_rollout(7, 7, 7, 7)
    )
    assert_allclose(novelty, 1 / (np.sqrt([1, 2, 3]) + 0.001), 1e-5)


def test_e3b_counts_one_hot_states_within_the_episode():
    rollouts = make_path_rollout(0, 1, 0, 1, 0), make_path_rollout(0, 1, 0, 1, 1, start_indices=[2])
    visit_counts = np.array([[0, 1, 1, 2], [2, 3, 0, 1]])
    assert_allclose(
        score_rollouts(Elliptical(OneHotStateEncoder()), *rollouts), 1 / (visit_counts + 0.1), 1e-4
    )


def test_ride_novelty_matches_reference_values():
    measure = NoveltyProduct(
        (RIDEImpact(IdentityEncoder()), EpisodicCounts(is_first_visit_only=False))
    )
    assert_allclose(
        score_rollouts(measure, make_path_rollout(0, 3, 1, 3, 3))[0], [3, 2, 2 / 2**0.5, 0], 1e-6
    )


def test_re3_uses_uniform_sample_of_earlier_rollouts():
    measure = RE3(IdentityEncoder(), neighbor_count=3, capacity=4)
    reservoir = np.float32([[0], [1], [1], [5]])
    state = measure.init(make_init_context(1))._replace(
        reservoir=reservoir, rollout_count=np.uint32(1)
    )
    assert_allclose(
        score_rollouts(measure, make_path_rollout(0, 1, 5, 9), state=state)[0],
        np.log([2, 5, 9]),
        1e-5,
    )

    measure = RE3(IdentityEncoder(), capacity=1000)
    state, score = measure.init(make_init_context(1)), jax.jit(lambda *args: measure.score(*args))
    for state_index in range(4):
        state, _ = score(state, make_path_rollout(0, state_index))
    assert_allclose(np.bincount(np.int32(state.reservoir[:, 0])), 250, atol=50)


def test_noveld_novelty_matches_rnd_difference():
    measure = NoveltyDifference()
    state = measure.init(make_init_context(1))
    root_errors = np.sqrt(
        jax.jit(lambda state: measure.rnd.compute_error(state, {"observation": np.arange(16)}))(
            state
        )
    )
    low, high = root_errors.argmin(), root_errors.argmax()
    (novelty,) = score_rollouts(
        NoveltyDifference(previous_novelty_weight=0.9),
        make_path_rollout(low, high, high, low),
        state=state,
    )
    assert_allclose(
        novelty, [root_errors[high] - 0.9 * root_errors[low], 0.1 * root_errors[high], 0], 1e-4
    )


def test_icm_novelty_decays_as_transition_is_learned():
    measure = ICM(IdentityEncoder(), optimizer=OptimizerConfig(learning_rate=0.03))
    state = measure.init(make_init_context(1))
    state = state._replace(
        models=measure.optimizer.init(set_constant_output(state.models.params, [1]))
    )
    history = score_rollouts(
        measure, make_path_rollout(0, 1, 4, 2), *[make_path_rollout(0, 3, 6, 9)] * 200, state=state
    )
    assert_allclose(history[0], [0, 4, 9])
    assert history[-1].max() < 1e-3


def test_disagreement_decays_for_stochastic_transitions():
    measure = Disagreement(
        IdentityEncoder(), ensemble_size=2, optimizer=OptimizerConfig(learning_rate=0.03)
    )
    state = measure.init(make_init_context(64))
    models = [
        set_constant_output(model, [step])
        for model, step in zip(state.models.params, (1, 5), strict=True)
    ]
    random_states = np.random.default_rng(0).choice([0, 4], (300, 1, 64))
    rollouts = [
        make_rollout(np.concatenate([0 * next_states, next_states]))
        for next_states in random_states
    ]
    history = score_rollouts(
        measure, *rollouts, state=state._replace(models=measure.optimizer.init(models))
    )
    assert history[0] == 4 and history[-1] < 0.05


def test_sfc_learns_successor_features_of_cycle():
    # For a cycle of 2 states and discount=0.5, psi = (2/3, 1/3) and (1/3, 2/3).
    measure = SuccessorFeatureControl(
        OneHotStateEncoder(), discount=0.5, optimizer=OptimizerConfig(learning_rate=0.01)
    )
    assert_allclose(score_rollouts(measure, *[make_path_rollout(0, 1, 0)] * 400)[-1], 2 / 9, 1e-3)


@pytest.mark.parametrize(("count", "novelty"), [(0.99, 1), (99.99, 0.1), (1e-30, 10), (np.inf, 0)])
def test_pseudo_count_novelty_inverts_prediction_gain(count, novelty):
    assert compute_pseudo_count_novelty(np.log1p(1 / count)) == pytest.approx(
        novelty, rel=1e-4, abs=1e-6
    )


def test_cts_matches_reference_on_single_frames():
    """A state is an image of 2 pixels: `state // 8` above `state % 8`."""
    counts, mixture_weights = {}, {}

    def predict(node, context, gray_level, should_update=False):
        node_counts = counts.setdefault(node, np.zeros(8))
        estimate = mixed = (node_counts[gray_level] + 1 / 8) / (node_counts.sum() + 1)
        if context:
            weight = mixture_weights.get(node, 0.5)
            child_probability = predict((*node, context[0]), context[1:], gray_level, should_update)
            mixed = weight * estimate + (1 - weight) * child_probability
            if should_update:
                mixture_weights[node] = weight * estimate / mixed
        node_counts[gray_level] += should_update
        return mixed

    states, expected = [9, 9, 1, 10, 9, 1, 1, 15, 9], []
    for frame_count, state in enumerate(states):
        pixels = [((0,), (0, 0, 0, 0), state // 8), ((1,), (0, state // 8, 0, 0), state % 8)]
        probability = np.prod([predict(*pixel, should_update=True) for pixel in pixels])
        updated_probability = np.prod([predict(*pixel) for pixel in pixels])
        mixture_weights |= {
            node: weight + (1 - 2 * weight) / (frame_count + 2)
            for node, weight in mixture_weights.items()
        }
        expected.append([(1 / (updated_probability / probability - 1) + 0.01) ** -0.5])
    # The first update raises each pixel's probability from 1/8 to 9/16.
    assert expected[0] == pytest.approx([(1 / (4.5**2 - 1) + 0.01) ** -0.5])
    assert_allclose(
        score_rollouts(CTS(), *(make_path_rollout(0, state) for state in states)), expected, 1e-4
    )


def test_pixelcnn_probabilities_sum_to_one():
    """This holds only if no pixel's prediction depends on itself or on a later pixel."""
    model = PixelCNNNetwork(4, 16, np.random.default_rng(0))
    images = np.indices((8,) * 4).reshape(2, 2, -1).T
    log_probabilities = jax.jit(jax.vmap(PixelCNNNetwork.compute_log_probability, (None, 0)))(
        model, images
    )
    assert np.exp(log_probabilities).sum() == pytest.approx(1, rel=1e-4)


def test_pixelcnn_novelty_matches_first_order_gain():
    measure = PixelCNN()
    state = measure.init(make_init_context(1))
    zero_state = state._replace(train_state=jax.tree.map(np.zeros_like, state.train_state))
    # Only the output bias has a gradient: 2 * (7/8, -1/8, ...) for 2 pixels of equal gray level.
    gradient = np.array([7 / 4, *[1 / 4] * 7])
    gain = 0.1 * 1e-3 * (gradient**2 / np.sqrt(gradient**2 + 1e-4)).sum()
    assert_allclose(
        score_rollouts(measure, make_path_rollout(0, 0), state=zero_state), [[gain**0.5]], 1e-3
    )


def test_image_quantizer_is_invariant_to_scale_and_offset():
    for scale, offset in (1, 0), (1e6, 0), (0.5, 1000):
        probe_rollout = make_rollout(np.arange(5)[:, None])
        probe_observation = {"observation": np.float32([[0], [1], [1], [2]]) * scale + offset}
        context = make_init_context(1)._replace(
            spec=make_spec(spaces.Box(-np.inf, np.inf, ())),
            probe_rollout=probe_rollout._replace(
                outcome=probe_rollout.outcome._replace(observation=probe_observation)
            ),
        )
        observation = {"observation": np.float32([1, 11, -100]) * scale + offset}
        (image,) = jax.jit(lambda quantizer, observation: quantizer(observation))(
            ImageQuantizer().init(context), observation
        )
        assert np.asarray(image)[..., 0].tolist() == [[4, 0], [5, 2], [0, 0]]


def test_inverse_dynamics_suppresses_uncontrollable_features():
    """Feature 0 follows a continuous action, and feature 1 is noise."""
    rng, encoder = np.random.default_rng(0), InverseDynamics(dimensions=4, width=16)
    actions = rng.uniform(-1, 1, (1, 4096, 1)).astype(np.float32)
    observation, next_observation = rng.normal(size=(2, 1, 4096, 2)).astype(np.float32)
    next_observation[..., :1] = observation[..., :1] + actions

    def make_transitions(observation, next_observation):
        timestep, _, _, result = make_rollout(np.zeros((2, 4096)))
        return make_rollout([[0], [0]])._replace(
            percept=timestep._replace(observation={"observation": observation}),
            action=Action(np.zeros((1, 4096, 0), np.int32), actions),
            outcome=result._replace(observation={"observation": next_observation}),
        )

    def compute_sensitivity(direction):
        _, embeddings, next_embeddings = encode(
            state, make_transitions(observation, observation + np.float32(direction))
        )
        return np.square(np.subtract(next_embeddings, embeddings)).mean()

    spec = make_spec(spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)))
    state = encoder.init(
        make_init_context(1)._replace(
            spec=spec, probe_rollout=make_transitions(observation, next_observation)
        )
    )
    encode = jax.jit(lambda *args: encoder.encode_rollout(*args))
    initial_ratio = compute_sensitivity([0, 1]) / compute_sensitivity([1, 0])
    for _ in range(100):
        state, *_ = encode(state, make_transitions(observation, next_observation))
    assert compute_sensitivity([0, 1]) / compute_sensitivity([1, 0]) < initial_ratio / 5


def test_optimistic_ppo_normalizer_divides_by_sqrt_of_episode_uncertainty():
    normalizer = OptimisticPPONormalizer(uncertainty_offset=1.0)
    is_first = np.array([[True], [False], [True], [False]])
    novelty = np.float32([[1], [2], [3], [2]])  # discounted sums of 2 and 4
    _, reward = jax.jit(lambda state: normalizer.normalize_novelty(state, novelty, is_first, 0.5))(
        normalizer.init(make_init_context(1))
    )
    assert_allclose(reward, novelty / 2)
