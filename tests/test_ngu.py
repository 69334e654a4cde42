"""Tests of Never Give Up and Agent57: value transform, policy family, bandit, R2D2 and tasks."""

from dataclasses import replace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import outrider
from outrider.bandits.sliding_window_ucb import SlidingWindowUCB
from outrider.core.learner_interfaces import ReplayBatch, RewardStreamParams
from outrider.core.returns import signed_hyperbolic, signed_parabolic
from outrider.core.types import Action, BehaviorInfo, TimeStep
from outrider.learners.policy_family import PolicyFamily
from outrider.learners.r2d2 import R2D2, RecurrentInputs
from outrider.tasks.disco_maze import find_agent_cell

KEY = jax.random.key(0)
STREAMS = RewardStreamParams(np.float32([0.5, 0.75]), np.ones(2, np.float32), np.float32([1, 0.5]))


def test_signed_hyperbolic_matches_reference_and_is_invertible():
    assert_allclose(signed_hyperbolic(np.float32([-8, 0, 3])), [-2.008, 0, 1.003], rtol=1e-6)
    values = np.float32([1e-7, -1e-3, 0.5, -40, 1e6])
    assert_allclose(signed_parabolic(signed_hyperbolic(values)), values, rtol=1e-5)


def test_policy_family_interpolates_bonus_weights_and_discounts():
    assert_allclose(
        PolicyFamily(size=4).bonus_weights, [0, 0.5, 1 / (1 + np.exp(-10)), 1], rtol=1e-6
    )
    assert_allclose(
        PolicyFamily(size=3).compute_discounts(0.99, 0.75), [0.99, 0.95, 0.75], rtol=1e-6
    )
    assert (
        PolicyFamily(size=1).bonus_weights,
        PolicyFamily(size=1).compute_discounts(0.99, 0.75),
    ) == (1, 0.75)


@pytest.mark.slow
def test_sliding_window_ucb_drops_old_rewards_and_favors_unpulled_arms():
    bandit = SlidingWindowUCB(window_size=5, epsilon=0.0, ucb_coefficient=2.0)
    bandit_state = bandit.init(1)
    for arm, reward in [(2, 9.0), (0, 1.0), (0, 2.0), (0, 3.0), (0, 6.0), (1, 1.5)]:
        bandit_state = bandit.record_reward(bandit_state, np.array([arm]), np.float32([reward]))
    assert_allclose(bandit.compute_upper_bounds(bandit_state, 3), [[3 + 2 / 2, 1.5 + 2, np.inf]])
    assert (
        bandit.select_arm(bandit_state, 2, KEY),
        replace(bandit, epsilon=1.0).select_arm(bandit_state, 3, KEY),
    ) == (
        0,
        2,
    )


@pytest.mark.slow
@pytest.mark.parametrize("use_split_networks", [False, True])
def test_r2d2_learns_each_policy_with_its_bonus_weight_and_discount(use_split_networks):
    """Every action gives reward 1 and bonus 2, and slot 3 is the end of a truncated episode.

    The expected values are 1 / 0.5 for policy 0, and (1 + 0.5 * 2) / 0.25 for policy 1.
    """
    learner = R2D2(
        family=PolicyFamily(size=2),
        use_split_networks=use_split_networks,
        learning_rate=1e-2,
        weight_decay=0.0,
        width=16,
        depth=1,
        window=6,
        tau=0.2,
    )
    shape = (6, 2)
    action = np.broadcast_to(np.arange(2, dtype=np.int32), shape)[..., None]
    is_valid = np.broadcast_to(np.arange(6)[:, None] != 3, shape)
    stored_inputs = RecurrentInputs(
        np.zeros((*shape, 1 + use_split_networks, 16), np.float32), np.full(shape, -1), None
    )
    batch = ReplayBatch(
        {"observation": np.zeros((7, 2), np.int32)},
        Action(action, None),
        BehaviorInfo(np.full((*shape, 2), 0.5, np.float32), None, stored_inputs),
        np.where(is_valid[..., None], np.float32([1, 2]), 1000),
        np.zeros(shape, bool),
        is_valid,
    )

    @jax.jit
    def train_and_evaluate(state):
        state = jax.lax.fori_loop(
            0,
            600,
            lambda _, current_state: learner.update(current_state, batch, STREAMS, KEY)[0],
            state,
        )
        first_timestep = TimeStep(
            {"observation": jnp.zeros((1, 1), int)}, None, jnp.ones((1, 1), bool)
        )
        hidden = stored_inputs.hidden[0, :1]
        return learner._compute_q_values(
            state.policy_model, state.online_params, hidden, first_timestep, jnp.full((1, 1), -1)
        )[0]

    q_values = signed_parabolic(train_and_evaluate(learner.init(support.make_init_context(2), 2)))[
        0, 0
    ].mean(-1)
    assert_allclose(q_values, [[2, 4], [2, 4]] if use_split_networks else [[2, 8]], rtol=0.15)


@pytest.mark.slow
def test_r2d2_returned_policy_matches_policy_zero():
    learner = R2D2(width=16, epsilon=0.0, min_epsilon=0.0)
    context = support.make_init_context(1)
    state, learner_carry = learner.init(context, 2), learner.init_carry(context)
    state = jax.tree.map(lambda x: x + context.rng.normal(size=x.shape).astype(x.dtype), state)
    policy_model = learner.get_policy_model(state)

    def step_both_policies(carry, timestep):
        learner_carry, learner_action, _ = learner.act(state, carry[0], timestep, STREAMS, KEY)
        hidden, policy_action = policy_model.step(
            carry[1], timestep, jnp.ones(1, bool), lambda n: jnp.full((1, n), 0.5)
        )
        return (learner_carry, hidden), (learner_action.discrete, policy_action.discrete)

    timesteps = support.make_rollout(
        context.rng.integers(16, size=(41, 1)), start_indices=[0, 9, 10, 25]
    ).percept
    hidden = np.zeros((1, policy_model.carry_size), np.float32)
    learner_action, policy_action = jax.lax.scan(
        step_both_policies, (learner_carry, hidden), timesteps
    )[1]
    assert_array_equal(learner_action, policy_action)
    assert 0 < learner_action.mean() < 1


@pytest.mark.extras
def test_agent57_solves_noisy_maze(tmp_path):
    env_id, env_kwargs = "outrider/NoisyMaze-v0", {"lanes": 3, "length": 5, "max_episode_steps": 40}
    run = outrider.solve(
        env_id, method="agent57", env_kwargs=env_kwargs, steps=60_000, out=tmp_path, progress=False
    )
    assert run.solved and run.backend == "compiled"
    env, policy = gymnasium.make(env_id, **env_kwargs), outrider.load(tmp_path)
    assert np.mean([support.run_episode(env, policy, seed) for seed in range(10)]) >= 0.7


def test_disco_maze_has_random_layouts_and_recolored_terminal_walls():
    env = gymnasium.make("outrider/DiscoMaze-v0", size=9)
    layouts, terminations = set(), set()
    for seed in range(12):
        observation, _ = env.reset(seed=seed)
        position = np.array(divmod(find_agent_cell(observation), 9))
        walls = observation[..., [0, 2]].any(-1)
        assert (~walls).sum() == 31 and ndimage.label(~walls)[1] == 1
        next_observation, reward, terminated, *_ = env.step(0)
        assert (reward, terminated) == (0, walls[position[0] + 1, position[1]])
        assert find_agent_cell(next_observation) == find_agent_cell(observation) + 9 * (
            not terminated
        )
        assert (next_observation != observation).any(-1)[walls].mean() > 0.5
        layouts.add(walls.tobytes())
        terminations.add(terminated)
    assert len(layouts) > 8 and len(terminations) == 2
