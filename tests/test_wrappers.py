"""Bonus wrappers for other RL libraries."""

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

import outrider
from outrider.bonuses.normalizers import DifferenceNormalizer, Normalizer
from outrider.methods.registry import BONUSES
from outrider.parts import Bonus, Measure
from outrider.wrappers import AddBonus


@pytest.fixture(autouse=True)
def use_short_rollouts(monkeypatch):
    monkeypatch.setattr("outrider.wrappers.online_bonus._ROLLOUT_SIZE", 512)


class TransitionDigits(Measure):
    """Encodes (is_first, observation, next_observation) as the decimal digits of the novelty."""

    def init(self, context):
        return np.zeros(())

    def score(self, state, rollout):
        observation, next_observation = (
            endpoint.observation["observation"][..., 0] for endpoint in rollout[::3]
        )
        return state, 100 * rollout.percept.first + 10 * observation + next_observation


class IdentityNormalizer(Normalizer):
    def init(self, context):
        return np.zeros(())

    def normalize_novelty(self, state, novelty, is_first, discount):
        return state, novelty


class ThreeStepEnv(toy_envs.StepCounterEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=0)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_add_bonus_uses_true_transitions_in_every_autoreset_mode(mode):
    env = AddBonus(
        SyncVectorEnv([ThreeStepEnv] * 16, autoreset_mode=mode),
        Bonus(TransitionDigits(), IdentityNormalizer()),
        weight=1,
    )
    env.reset(seed=0)
    rewards = []
    for _ in range(48):
        _, reward, terminated, _, info = env.step(np.zeros(16, int))
        rewards.append((reward[0], info["bonus"][0]))
        if mode == AutoresetMode.DISABLED and terminated.any():
            env.reset(options={"reset_mask": terminated})
    expected = [(102, 101), (13, 12), (24, 23)] + [(0, 0)] * (mode == AutoresetMode.NEXT_STEP)
    assert rewards[-len(expected) :] == expected


def test_difference_normalizer_subtracts_previous_novelty_within_episode():
    bonus = Bonus(
        TransitionDigits(),
        DifferenceNormalizer(IdentityNormalizer(), previous_novelty_weight=0.5),
        weight=1,
    )
    env = AddBonus(
        SyncVectorEnv([ThreeStepEnv] * 16, autoreset_mode=AutoresetMode.SAME_STEP), bonus
    )
    env.reset(seed=0)
    rewards = [env.step(np.zeros(16, int))[4]["bonus"][0] for _ in range(36)]
    assert rewards[-3:] == [101 / 2, 12 - 101 / 2, 23 - 12 / 2]


def collect_bonuses(env, step_count, seed):
    rng = np.random.default_rng(seed)
    env.reset(seed=seed)
    return np.array([env.step(rng.integers(2, size=16))[4]["bonus"] for _ in range(step_count)])


def assert_equal_after_reload(name, path, make_env=toy_envs.Corridor):
    original, loaded = (AddBonus(SyncVectorEnv([make_env] * 16), name) for _ in range(2))
    collect_bonuses(original, 70, 0)
    original.save(path)
    loaded.load(path)
    expected = collect_bonuses(original, 40, 1)
    assert np.isfinite(expected).all()
    assert expected.std() > 0
    np.testing.assert_array_equal(collect_bonuses(loaded, 40, 1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["episodic*counts", "rnd"])
def test_loaded_bonus_continues_identically(name, tmp_path):
    assert_equal_after_reload(name, tmp_path / "bonus")
    with pytest.raises(outrider.OutriderError, match="another bonus"):
        AddBonus(SyncVectorEnv([toy_envs.Corridor] * 16), "icm").load(tmp_path / "bonus")


@pytest.mark.extras
@pytest.mark.parametrize("name", BONUSES)
def test_every_bonus_saves_and_loads_in_wrapper(name, tmp_path):
    def make_image_env():
        image_space = gymnasium.spaces.Box(0, 255, (48, 48, 1), np.uint8)
        return TransformObservation(
            toy_envs.Corridor(),
            lambda observation: image_space.low + np.uint8(50 * observation),
            image_space,
        )

    make_env = make_image_env if name in ("cts", "pixelcnn") else toy_envs.Corridor
    assert_equal_after_reload(name, tmp_path / "bonus", make_env)
