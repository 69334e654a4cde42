"""Tests of `BonusWeightSchedule`."""

import jax
import numpy as np
import pytest

from outrider.parts import BonusWeightSchedule


def compute_boost_flags(rewards, max_returns):
    schedule = BonusWeightSchedule(plateau_timeout_iterations=2, boost_duration=8)

    def update_schedule(state, inputs):
        state = schedule.update(state, *inputs)
        return state, schedule.get_weight_factor(state) > 1

    return np.asarray(
        jax.lax.scan(update_schedule, schedule.init(), np.float32([rewards, max_returns]).T)[1]
    )


def test_schedule_boosts_until_first_positive_return():
    rewards = [0] * 5 + [1] * 3
    assert compute_boost_flags(rewards, rewards).tolist() == [True] * 5 + [False] * 3


@pytest.mark.parametrize(("growth", "expected"), [(1.0, True), (1.1, False)])
def test_schedule_boosts_only_on_plateau_and_times_out(growth, expected):
    is_boosted = compute_boost_flags(growth ** np.arange(40), np.ones(40))
    assert is_boosted.any() == expected and is_boosted.mean() < 0.6
