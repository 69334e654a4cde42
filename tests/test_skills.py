"""Tests of Play-LMP, `journey` and HyPE."""

import equinox as eqx
import gymnasium
import jax
import numpy as np
import pytest
import support
import toy_envs
from gymnasium import spaces
from numpy.testing import assert_allclose

import outrider
from outrider.core.interfaces import InitContext
from outrider.skills import PlayPolicy, hype, journey, play_dataset, play_lmp
from outrider.skills.discriminator import SkillDiscriminator
from outrider.skills.hypotheses import (
    HypothesisTestConfig,
    ObjectTransitions,
    find_action_effects,
    find_contact_hypothesis,
)
from outrider.skills.latent_plans import compute_kl_divergence


def test_kl_divergence_matches_analytic_value():
    p, q = (np.array([1.0, 0]), np.zeros(2)), (np.zeros(2), np.log([2.0, 1]))
    assert compute_kl_divergence(p, q) == pytest.approx(np.log(2) + 2 / 8 - 0.5)


def test_play_dataset_indexes_episode_boundaries():
    spec, dataset = play_dataset.load_play_dataset([([0.0, 1, 2], [5, 7]), ([3.0, 4], [6, 6])])
    assert dataset.start_indices.tolist() == [0, 1, 3]
    assert dataset.episode_end_indices.tolist() == [2, 2, 2, 4, 4]
    assert spec.discrete_sizes == (3,)
    assert dataset.action.discrete[dataset.start_indices, 0].tolist() == [0, 2, 1]


@pytest.mark.slow
def test_play_lmp_policy_moves_toward_goal_after_save_and_load(tmp_path):
    actions = np.random.default_rng(0).choice([-1, 1], (200, 1)).repeat(10, 1)
    positions = (np.arange(200) % 20 - 10)[:, None] + actions.cumsum(1) - actions
    play_lmp(list(zip(positions, actions, strict=True)), window=8, width=16, updates=300).save(
        tmp_path / "p"
    )
    policy = PlayPolicy.load(tmp_path / "p")
    assert np.mean(np.multiply(policy.act([0] * 40, [6, -6] * 20), [1, -1] * 20)) > 0.8
    with pytest.raises(outrider.OutriderError, match="3 observations and 1 goals"):
        policy.act([0, 1, 2], [6])


def test_play_dataset_loads_from_minari(output_directory):
    pytest.importorskip("minari")
    with pytest.raises(outrider.OutriderError, match="neither a Minari dataset"):
        play_lmp("nowhere-v0")
    support.solve("CartPole-v1", out=output_directory)
    spec, dataset = play_dataset.load_play_dataset(
        outrider.export(output_directory, format="minari", episodes=3)
    )
    assert (
        spec.discrete_sizes == (2,)
        and len(dataset.episode_end_indices) - len(dataset.start_indices) == 3
    )


@pytest.mark.slow
def test_skill_discriminator_rewards_sum_to_episode_log_ratio():
    spec = support.make_spec(spaces.Dict(observation=spaces.Discrete(16), skill=spaces.Discrete(2)))
    rollout = support.make_rollout([[0], [1], [2], [3]], start_indices=[0, 2])
    rollout.outcome.observation["skill"] = np.int32([[0], [0], [1]])
    rollout = rollout._replace(
        outcome=rollout.outcome._replace(terminated=np.array([[0], [1], [1]], bool))
    )
    state = SkillDiscriminator().init(InitContext(spec, rollout, 1, np.random.default_rng(0)))
    # The head predicts the probabilities 3/4 and 1/4 for every input.
    constant_head = np.zeros((64, 2), np.float32), np.log(np.float32([3, 1]))
    state = eqx.tree_at(
        lambda x: (x.discriminator.params.head.weight, x.discriminator.params.head.bias),
        state,
        constant_head,
    )
    state, rewards = jax.jit(SkillDiscriminator().score)(state, rollout)
    assert_allclose(rewards[:, 0], np.log([1.5, 1, 0.5]), atol=1e-6)
    assert state.bits == pytest.approx(np.log2(0.75) / 2, abs=1e-6)


@pytest.mark.slow
def test_journey_learns_more_skills_than_final_states():
    result = journey(
        "outrider/Line-v0",
        skills=24,
        length=3,
        steps=40_000,
        settings={"rollout_size": 512, "num_envs": 32},
    )
    assert np.log2(4) < result.bits <= 3.1
    assert result.policy({"observation": np.zeros(1), "skill": 7}) in (0, 1)


def test_hypothesis_tests_identify_action_and_contact_effects():
    steps = np.arange(100)
    action, is_in_contact = steps % 2, steps < 4
    positions = np.stack([0 * steps, 9.0 * ~is_in_contact, 9.0 * (steps % 25 > 0)], 1)[..., None]
    next_velocities = np.stack([2 * action - 1.0, is_in_contact, steps % 3 == 0], 1)[..., None]
    transitions = ObjectTransitions(positions, 0 * next_velocities, next_velocities, action)
    config = HypothesisTestConfig()
    assert find_action_effects(transitions, 0, config) == {0: -1, 1: 1}
    assert not find_action_effects(transitions, 1, config)
    # Object 1's 4 velocity changes all occur in the 4% of steps with contact, and there are 2 bins.
    assert find_contact_hypothesis(transitions, 0, 1, config).p_value == pytest.approx(2 * 0.04**4)
    assert find_contact_hypothesis(transitions, 0, 2, config) is None


@pytest.mark.slow
def test_hype_discovers_breakout_chain_and_scores():
    chain = hype("outrider/Breakout-v0", effects=0, generations=1, patience=2)
    assert [link[:2] for link in chain.links] == [("actions", "paddle"), ("paddle", "ball")]
    assert chain.uncontrolled == ["fly"]
    env, total_reward = gymnasium.make("outrider/Breakout-v0"), 0
    observation, _ = env.reset(seed=0)
    for _ in range(600):
        observation, reward, *_ = env.step(chain(observation))
        total_reward += reward
    assert total_reward >= 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: play_lmp(np.zeros((9, 2))), "must be a pair"),
        (lambda: play_lmp((np.zeros((9, 2)), np.zeros((5, 1)))), "9 observations and 5 actions"),
        (lambda: play_lmp(([np.nan, 1], [0, 1])), "must be finite"),
        (lambda: journey(toy_envs.Corridor, skills=0), "skills must be"),
        (lambda: hype("CartPole-v1"), "Pass objects="),
        (lambda: hype("CartPole-v1", lambda x, info: x), "dictionary of positions"),
    ],
)
def test_skill_api_rejects_invalid_arguments(call, message):
    with pytest.raises(outrider.OutriderError, match=message):
        call()
