"""Tests of DQN's exploration components, and of the tasks and claims that compare them."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
import toy_envs
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from test_tasks import run_actions

import outrider
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.compilation import jit
from outrider.core.learner_interfaces import ReplayBatch, RewardStreamParams
from outrider.core.prng import make_key
from outrider.core.pytrees import tree_take
from outrider.core.types import ACTION_MASK_KEY, Action, TimeStep
from outrider.learners.c51 import Atoms
from outrider.learners.exploration_strategies import Bootstrap, ExplorationStrategy, StreamSwitching
from outrider.learners.opiq import OPIQ, StateActionTable, TabularOPIQ
from outrider.learners.weight_noise import NoisyLinear, NoisyNets, ParameterNoise
from outrider.networks.layers import Linear
from outrider.parts import DQN, GoalPolicy, NoveltyQueue, OffPolicy, ReturnThenExplore
from outrider.replay.cell_uniform import CellUniformSampler
from outrider.replay.prioritized import Priorities
from outrider.reproductions import claims
from outrider.reproductions.claim import ExperimentConfig, ExperimentResult
from outrider.reproductions.claims.deep_sea import find_solving_episode
from outrider.reproductions.reproduce import apply_best_trial
from outrider.runner.context import create_context
from outrider.tasks.diagnostics import Antishaping, ContinuousRiverSwim, VarianceWorld

KEY = make_key(0, 0)
TASK_STREAM = RewardStreamParams(*np.float32([[0.5], [2], [1]]))
TASK_AND_BONUS_STREAMS = RewardStreamParams(*np.float32([[0.5, 0.5], [2, 1], [1, 0.1]]))


class MaskedImageEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (32, 32, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.full((32, 32, 1), 200, np.uint8), {"action_mask": np.int8([1, 0, 1])}

    def step(self, action):
        observation, info = self.reset()
        return observation, 0.0, True, False, info


def collect_actions(
    learner,
    streams=TASK_STREAM,
    step_count=400,
    num_envs=32,
    modify_state=lambda state: state,
    mask=None,
):
    """Return (carries, actions, probabilities) for a constant observation and 20-step episodes."""
    context = support.make_init_context(num_envs)
    state = modify_state(learner.init(context, len(streams.weight)))
    observation = {
        "observation": np.zeros(num_envs, np.int32),
        **({ACTION_MASK_KEY: mask} if mask is not None else {}),
    }

    def step(carry, step_index):
        timestep = TimeStep(
            observation, np.zeros(num_envs), jnp.full(num_envs, step_index % 20 == 0)
        )
        carry, action, probabilities = learner.act(
            state, carry, timestep, streams, make_key(0, step_index)
        )
        return carry, (carry, action.discrete[:, 0], probabilities)

    run_steps = jit(lambda carry: jax.lax.scan(step, carry, np.arange(step_count))[1])
    return jax.tree.map(np.asarray, run_steps(learner.init_carry(context)))


def make_single_state_batch(reward, terminated=False):
    """Return a batch that alternates actions 0 and 1. `reward` is [actions, streams]."""
    action, all_true = np.arange(16).reshape(1, 16, 1) % 2, np.ones((1, 16), bool)
    observation = {"observation": np.zeros((2, 16), np.int32)}
    reward = np.float32(reward)[action[..., 0]]
    return jax.device_put(
        ReplayBatch(
            observation, Action(action, None), None, reward, all_true & terminated, all_true
        )
    )


def train_learner(learner, state, batch, streams, update_count):
    def run_update(state, step_index):
        return learner.update(state, batch, streams, make_key(0, step_index))

    return jit(lambda state: jax.lax.scan(run_update, state, np.arange(update_count))[0])(state)


def test_noisy_linear_matches_explicit_perturbed_weights():
    layer = Linear(2, 2, np.random.default_rng(0), gain=0.0)
    sigma, x = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[1, 10]] * 2)
    noisy_layer = NoisyLinear(
        layer, sigma, np.float32([[1, -1], [0, 2]]), np.float32([[1, 2], [-1, 0]])
    )
    assert_allclose(noisy_layer(x), [[1 - 30 + 5, 2 * (2 - 40 + 6)], [-(60 + 5), 0]])


def test_noisy_nets_resample_noise_per_step_and_env():
    _, noiseless_actions, _ = collect_actions(DQN(width=16, epsilon=0.0), step_count=20)
    _, actions, probabilities = collect_actions(DQN(width=16, epsilon=0.0, noise=NoisyNets()))
    assert np.ptp(noiseless_actions) == 0 and set(probabilities.ravel()) == {0, 1}
    for axis in (0, 1):
        assert np.mean(np.diff(actions, axis=axis) != 0) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("components", "expected_fraction"),
    [
        ({"noise": ParameterNoise(adaptation_rate=0.2)}, 0.2),
        ({"explorer": Bootstrap(ensemble_size=200)}, 0.5),
    ],
    ids=["parameter noise", "bootstrap"],
)
def test_parameter_noise_and_ensemble_member_are_fixed_per_episode(components, expected_fraction):
    episodes = collect_actions(DQN(width=16, epsilon=0.0, **components), step_count=600)[1].reshape(
        -1, 20, 32
    )[10:]
    assert not np.ptp(episodes, axis=1).any() and np.ptp(episodes, axis=0).mean() > 0.9
    assert min(episodes.mean(), 1 - episodes.mean()) == pytest.approx(expected_fraction, abs=0.08)


def test_boltzmann_probabilities_match_reference():
    """Q-values 0 and log 3, at temperatures 1 and 0.01. Environment 1 has one legal action."""

    def set_q_values(state):
        head = state.policy_model.network.head
        head.weight[:], head.bias[1] = 0, np.log(3)
        return state

    learner, mask = DQN(width=16, epsilon=0.0, temperature=1.0), np.int8([[1, 1], [1, 0], [1, 1]])
    probabilities = collect_actions(
        learner, step_count=1, num_envs=3, modify_state=set_q_values, mask=mask
    )[2]
    assert_allclose(probabilities[0], [[0.25, 0.75], [1, 0], [0, 1]], atol=1e-6)


@pytest.mark.parametrize("use_fixed_duration", [False, True])
def test_stream_switching_matches_task_probability_and_duration(use_fixed_duration):
    def set_opposite_preferences(state):
        state.policy_model.network.head.bias[0], state.heads.advantage.bias[1] = 1, 1
        return state

    learner = DQN(width=16, epsilon=0.0, explorer=StreamSwitching(0.7, 5, use_fixed_duration))
    (switching_carry, _), actions, _ = collect_actions(
        learner, TASK_AND_BONUS_STREAMS, modify_state=set_opposite_preferences
    )
    assert_array_equal(actions, switching_carry.stream_index)
    switch_frequency = (switching_carry.elapsed_steps == 1).reshape(-1, 20, 32).mean((0, 2))
    assert actions.mean() == pytest.approx(0.3, abs=0.04)
    assert_allclose(
        switch_frequency,
        np.arange(20) % 5 == 0 if use_fixed_duration else [1] + [0.2] * 19,
        atol=0.06,
    )


def test_stream_switching_acts_randomly_while_task_reward_is_constant():
    learner = DQN(width=16, epsilon=0.0, explorer=StreamSwitching(task_probability=1.0))
    actions = collect_actions(
        learner, TASK_AND_BONUS_STREAMS._replace(is_reward_constant=True), step_count=40
    )[1]
    assert actions.mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("explorer", "expected_bonus_values"),
    [(ExplorationStrategy(), [1, 0]), (StreamSwitching(), [2, 1])],
    ids=repr,
)
def test_bonus_stream_is_evaluated_under_strategy_target_policy(explorer, expected_bonus_values):
    """The task rewards action 1 and the bonus action 0. Their weighted sum prefers action 1."""
    learner = DQN(width=16, window=1, tau=0.1, explorer=explorer)
    state = learner.init(support.make_init_context(1), 2)
    batch = make_single_state_batch([[0, 1], [1, 0]])
    state = train_learner(learner, state, batch, TASK_AND_BONUS_STREAMS, 1000)
    q_values = learner._compute_q_outputs(
        state, state.online_params, {"observation": np.zeros(1, "i")}
    ).q_values
    assert_allclose(q_values[0], [[0.5, 1], expected_bonus_values], atol=0.03)


@pytest.mark.slow
def test_bootstrap_cancels_priors_only_in_trained_states():
    learner = DQN(width=16, window=1, learning_rate=1e-2, explorer=Bootstrap(ensemble_size=3))
    state = train_learner(
        learner,
        learner.init(support.make_init_context(1), 1),
        make_single_state_batch([[0], [1]]),
        TASK_STREAM,
        1500,
    )
    observation = {"observation": np.int32([0, 5])}
    member_q_values = learner._compute_q_outputs(state, state.online_params, observation).q_values[
        :, 1:
    ]
    member_q_values += learner.explorer.compute_value_offsets(state.explorer_state, observation)
    assert_allclose(member_q_values[0], [[0.5, 1]] * 3, atol=0.05)
    assert member_q_values[1].std(0).mean() > 0.5


def test_c51_projection_matches_reference():
    """Masses of 0.5 at -1 and 1 shift to 0.25 and 1.25, or both to -0.5 on termination."""
    logits = np.log(np.float32([[[0.5, 1e-9, 0.5]]] * 2))
    projected = Atoms(3, 1.0).project_distribution(
        logits, np.float32([[0.75], [-0.5]]), np.float32([[0.5], [0]])
    )
    assert_allclose(projected[:, 0], [[0, 0.375, 0.625], [0.5, 0.5, 0]], atol=1e-6)


@pytest.mark.slow
def test_rainbow_learns_q_values_and_auxiliary_task():
    learner = DQN(width=16, window=1, learning_rate=3e-3, noise=NoisyNets(), atoms=Atoms(21))
    state = train_learner(
        learner,
        learner.init(support.make_init_context(1), 1),
        make_single_state_batch([[0], [1]]),
        TASK_STREAM,
        2000,
    )
    outputs = learner._compute_q_outputs(
        state, state.online_params, {"observation": np.zeros(1, "i")}
    )
    assert_allclose(outputs.q_values[0, 0], [0.5, 1], atol=0.05)
    assert jax.nn.softmax(outputs.advantages[0])[1] > 0.99
    assert np.abs(state.heads.noise_params[-1][-1]).mean() != pytest.approx(0.5 / 4, rel=0.05)


def test_tabular_opiq_update_matches_reference():
    """States 0, 1, 1, 2 under action 0, updated in reverse, with H = 2 and scaled reward 0.5."""
    opiq = TabularOPIQ(optimism=1.0, power=1.0, novelty=0.25, table_size=64)
    state = jax.device_put(opiq.init(support.make_init_context(1), 1))
    rollout = support.make_rollout([[0], [1], [1], [2]])
    table = jit(opiq.observe_transitions)(
        state, rollout, np.ones((3, 1, 1), np.float32), TASK_STREAM
    )
    first_q_value = 0.5 + 0.25 + 0.5 * 1
    second_q_value = first_q_value + 3 / 4 * (
        0.5 + 0.25 / 2**0.5 + 0.5 * (first_q_value + 1 / 3) - first_q_value
    )
    rows = table.find_observation_rows({"observation": np.arange(3)})
    assert_array_equal(table.visit_counts[rows], [[1, 0], [2, 0], [0, 0]])
    assert_allclose(
        table.q_values[rows, 0],
        [0.75 + 0.5 * (second_q_value + 1 / 3), second_q_value, 0],
        rtol=1e-6,
    )


@pytest.mark.slow
def test_opiq_rewards_and_offsets_match_reference():
    opiq = OPIQ(novelty=0.3, target_optimism=8.0, table_size=64)
    rollout = support.make_rollout([[0] * 3] * 4)
    table = jit(opiq.observe_transitions)(
        opiq.init(support.make_init_context(3), 1), rollout, None, None
    )
    assert_allclose(
        opiq.compute_head_rewards(table, make_single_state_batch([[0], [0]]))[0, :2, 0],
        [0.3 / 3, 0.3],
        rtol=1e-6,
    )
    assert_allclose(
        opiq.compute_value_offsets(table, {"observation": np.zeros(1, "i")}), [[[8 / 100, 8]]]
    )


def test_state_action_table_resolves_hash_collisions():
    table = StateActionTable(None, jnp.zeros(8, jnp.uint32), jnp.zeros((8, 1), jnp.uint32))
    cell_hashes = np.uint32([7, 15, 7, 23])
    table, rows = jax.lax.scan(
        lambda table, cell_hash: table.record_visit(cell_hash, 0), table, cell_hashes
    )
    assert rows.tolist() == [7, 0, 7, 1] and table.visit_counts[7, 0] == 2


@pytest.mark.slow
def test_dqn_with_all_components_resumes_exactly(tmp_path):
    components = {"explorer": OPIQ(table_size=256), "noise": ParameterNoise(), "atoms": Atoms(5)}
    agent = OffPolicy(
        DQN(width=8, batch_size=8, **components), priorities=Priorities(), capacity=1000
    )
    for name, step_count in (("whole", 1500), ("halves", 1000)):
        support.solve(toy_envs.Corridor, agent, step_count, out=tmp_path / name, target_return=1e9)
    outrider.resume(tmp_path / "halves", env=toy_envs.Corridor, steps=1500, progress=False)
    assert_equal(*(support.load_training_state(tmp_path / name) for name in ("whole", "halves")))


@pytest.mark.parametrize(
    "method",
    [
        "rainbow+cts",
        "bootstrapped-dqn+noisy",
        "opiq+boltzmann",
        "tabular-opiq+counts",
        "sid",
    ],
)
def test_method_supports_images_with_action_masks(method):
    run_context = create_context(
        RunConfig("masked", method, 0), RuntimeArguments(MaskedImageEnv), {"capacity": 100}
    )
    agent, context = run_context.agent, run_context.make_init_context()
    state, carry = agent.init(context)
    shape = agent.steps_per_env, agent.num_envs
    rollout = jax.tree.map(
        lambda x: np.broadcast_to(x[0], (*shape, *x.shape[2:])), context.probe_rollout
    )

    def act_and_learn(state, carry, rollout):
        carry, _, extras = agent.act(state, carry, tree_take(rollout.percept, 0), KEY)
        extras = jax.tree.map(lambda x: jnp.stack([x] * agent.steps_per_env), extras)
        return agent.learn(state, rollout._replace(extras=extras), KEY)[0], carry

    output_shapes = jax.eval_shape(act_and_learn, state, carry, rollout)
    assert ACTION_MASK_KEY in rollout.percept.observation
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(output_shapes)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves((state, carry))
    ]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("ppo+noisy", "as in dqn"),
        ("rainbow+parameter-noise", "noisy already"),
        ("tabular-opiq+noisy", "by a table"),
        ("opiq+her", "no counts"),
        (OffPolicy(DQN(explorer=StreamSwitching())), "add a bonus"),
        (OffPolicy(DQN(), samplers=(CellUniformSampler(),)), "goal space"),
        (
            ReturnThenExplore(
                NoveltyQueue(), GoalPolicy(DQN()), OffPolicy(DQN(explorer=Bootstrap()))
            ),
            "cannot share episodes",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "components",
)
def test_incompatible_components_raise_error(method, message):
    with pytest.raises(outrider.OutriderError, match=message):
        support.solve(toy_envs.Corridor, method)


def test_chain_optimal_return_is_11():
    correct_actions = np.random.default_rng(0).integers(2, size=12)
    env = gymnasium.make("outrider/Chain-v0", size=12)
    assert run_actions(env, correct_actions[np.arange(1, 22).clip(max=11)])[0] == 11
    assert run_actions(env, 1 - correct_actions[[1] + [0] * 20])[0] == pytest.approx(0.02)


def test_key_rooms_doors_require_their_keys():
    env, east, south, west, north = gymnasium.make("outrider/KeyRooms-v0"), [0], [1], [2], [3]
    assert run_actions(env, 2 * south + 10 * east)[1][0].tolist() == [3, 5, 0]
    path = 4 * south + 2 * north + 10 * east + 2 * north + 2 * west + 10 * south + 2 * east
    episode_return, final_step = run_actions(env, path + 2 * north + 10 * west + 2 * south)
    assert episode_return == 4 and final_step[2]


@pytest.mark.parametrize(
    ("env", "start", "action", "expected_reward", "expected_displacement"),
    [
        (VarianceWorld(), 1.0, 1, 0.2, 0),
        (VarianceWorld(), 0.0, 0, 0.02, 0),
        (Antishaping(), 0.495, 1, 0.00364, 0.005),
        (ContinuousRiverSwim(), 0.5, 1, 0, 0.03125),
        (ContinuousRiverSwim(), 0.1, 0, 0.0005, -0.1),
    ],
)
def test_diagnostic_envs_have_expected_mean_reward_and_displacement(
    env, start, action, expected_reward, expected_displacement
):
    step = jit(
        jax.vmap(lambda step_index: env.step(jnp.float32(start), action, make_key(0, step_index)))
    )
    next_state, _, rewards, *_ = map(np.asarray, step(np.arange(100_000)))
    assert (rewards.mean(), next_state.mean() - start) == pytest.approx(
        (expected_reward, expected_displacement), rel=0.05, abs=1e-4
    )


def test_deep_sea_claim_requires_success_fraction_above_10_percent():
    assert [
        find_solving_episode(np.arange(1000) >= failure_count) for failure_count in (269, 270, 900)
    ] == [
        300,
        400,
        None,
    ]
    claim = claims.get_claim("deep-sea")
    values = {experiment.name: np.full(3, 1100) for experiment in claim.make_experiments(False)}
    assert claim.check_values(values)
    for name, episodes in (("size 10", 1200), ("size 50", 10_001)):
        assert not claim.check_values({**values, name: np.array([100, episodes])})


def test_experiment_uses_settings_of_best_trial():
    trials = tuple(
        ExperimentConfig(str(width), "", "dqn", 1, settings={"width": width}) for width in (1, 2, 3)
    )
    curves = {"1": [4, 1], "2": [0, 3], "3": [0, 0]}
    trial_results = [ExperimentResult(name, 0, [1, 2], curve) for name, curve in curves.items()]
    experiment = dataclasses.replace(trials[0], name="test", tuning_trials=trials)
    assert apply_best_trial(experiment, trial_results).settings == {"width": 2}
