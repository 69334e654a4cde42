"""Batched action replay, and the choice of an autoresetting step's final observation."""

from contextlib import closing

import numpy as np
import pytest

from outrider.core.types import Action
from outrider.envs.action_replay import replay_actions
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.observations import get_final_observation
from outrider.envs.vector.base import SyncVectorEnv


@pytest.mark.parametrize(("should_stop", "step_counts"), [(True, [3, 0, 2]), (False, [5, 0, 2])])
def test_replay_actions_stops_at_episode_end_only_with_spec(should_stop, step_counts):
    env_kwargs = {"desc": ["SFFG"], "is_slippery": False}
    env_factory = EnvFactory.from_env("FrozenLake-v1", env_kwargs, None)
    reader = inspect_env(env_factory, {}).reader
    move_right = Action(np.full((5, 1), 2, np.int32), np.zeros((5, 0), np.float32))
    sequences = [Action(*(array[:length] for array in move_right)) for length in (5, 0, 2)]
    spec = reader.spec if should_stop else None
    with closing(SyncVectorEnv(env_factory.make_env, reader)) as envs:
        replay = replay_actions(envs, np.arange(3), sequences, np.arange(3), spec)
    assert replay.step_counts.tolist() == step_counts
    assert replay.observation["observation"].tolist() == [3, 0, 2]
    assert replay.rewards.sum(1).tolist() == [1, 0, 0]
    assert replay.is_done.tolist() == [True, False, False]


def test_get_final_observation_prefers_keys_in_fixed_order():
    info = {"terminal_observation": 3, "final_observation": 2, "final_obs": 1}
    assert get_final_observation(0, info)[0] == 1
    assert get_final_observation(0, info | {"final_obs": None})[0] == 2
