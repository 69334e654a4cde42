"""Problems that exceed a size or memory limit raise an error before training starts."""

import functools

import numpy as np
import pytest
import support
import toy_envs
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.wrappers import TimeLimit

import outrider
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core import limits
from outrider.runner.context import create_context
from outrider.runner.run_warnings import get_setup_warnings

FRAME_STACK_SPACE = Box(0, 255, (4, 84, 84), np.uint8)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (Box(0, 1, (2**20 + 1,)), Discrete(2), "1,048,577 elements, and the limit is 1,048,576"),
        (Discrete(10**12), Discrete(2), "observation has 1,000,000,000,000 discrete categories"),
        (Discrete(2), Discrete(10**6), "action has 1,000,000 discrete categories"),
        (Tuple([Discrete(2)] * 65), Discrete(2), "65 arrays"),
        (
            functools.reduce(lambda x, _: Dict(a=x), range(33), Discrete(2)),
            Discrete(2),
            "33 levels",
        ),
    ],
    ids=["features", "states", "actions", "arrays", "nesting"],
)
def test_solve_rejects_spaces_that_exceed_a_limit(observation_space, action_space, message):
    with pytest.raises(outrider.OutriderError, match=message):
        support.solve(lambda: toy_envs.SpaceSampleEnv(observation_space, action_space))


def test_episode_limit_is_bounded_and_truncates_longer_episodes():
    with pytest.raises(outrider.OutriderError, match="episode_limit is 2,000,000"):
        support.solve(toy_envs.ConstantEnv, episode_limit=2e6)
    run = support.solve(lambda: TimeLimit(toy_envs.ConstantEnv(), 10**9), episode_limit=20)
    assert run.evaluation.mean_length == 20 and "truncated at 20 steps" in run.notes[0]


def test_replay_capacity_is_capped_by_memory_setting_with_warning():
    runtime_arguments = RuntimeArguments(
        lambda: toy_envs.SpaceSampleEnv(FRAME_STACK_SPACE, Discrete(2))
    )
    context = create_context(RunConfig("frames", "dqn"), runtime_arguments, {"capacity": 1e6})
    assert "Replay holds 76,087 steps and not 1,000,000" in " ".join(
        get_setup_warnings(context)
    )  # 2 GiB


def test_insufficient_memory_error_reports_required_and_available_size(
    monkeypatch, output_directory
):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 1.5e9)
    with pytest.raises(outrider.OutriderError, match=r"state of 2\.1\d GB.* 1\.50 GB is free"):
        support.solve(
            lambda: toy_envs.SpaceSampleEnv(FRAME_STACK_SPACE, Discrete(2)),
            "dqn",
            out=output_directory,
        )
    assert not output_directory.exists()


def test_available_memory_respects_cgroup_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "_CGROUP_LIMIT_PATHS", [limit_path := tmp_path / "memory.max"])
    limit_path.write_text("max\n")
    assert limits.get_available_memory() > 0
    limit_path.write_text("1000\n")
    assert limits.get_available_memory() < 1000
