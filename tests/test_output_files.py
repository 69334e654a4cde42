"""Commands do not overwrite user files, and exported datasets match the episodes that ran."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import support
from fixture_envs import LineEnv
from gymnasium import spaces

import outrider

COMPARE_ARGUMENTS = {
    "seeds": 1,
    "steps": 700,
    "settings": support.SMALL_SETTINGS,
    "progress": False,
}


@pytest.mark.parametrize(
    "name", ["summary.csv", "runs.csv", "report.html", "plan.json", "comparison.json"]
)
def test_compare_does_not_overwrite_user_file(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(outrider.OutriderError, match=f"would overwrite {name}"):
        outrider.compare(["FrozenLake-v1"], ["ppo"], out=tmp_path, **COMPARE_ARGUMENTS)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


@pytest.mark.slow
def test_compare_does_not_reuse_results_of_changed_code(tmp_path, output_directory):
    path = tmp_path / "mine.py"
    path.write_text("import gymnasium\ndef make(): return gymnasium.make('FrozenLake-v1')\n")
    outrider.compare(
        [f"{path}:make"], ["ppo"], out=output_directory, stall_seconds=99, **COMPARE_ARGUMENTS
    )
    path.write_text(path.read_text().replace("')", "', is_slippery=False)"))
    with pytest.raises(outrider.OutriderError, match="an earlier version"):
        outrider.compare([f"{path}:make"], ["ppo"], out=output_directory, **COMPARE_ARGUMENTS)


@pytest.mark.slow
def test_report_and_reproduce_do_not_overwrite_user_file(run_command):
    support.solve(LineEnv, out="run")
    for name, command_line in {
        "report.html": "report run",
        "entropy.png": "reproduce entropy --out run",
    }.items():
        Path("run", name).write_text("mine")
        assert run_command(command_line)[0] == 2 and Path("run", name).read_text() == "mine"


@pytest.mark.parametrize(
    "command_line",
    [
        "compare --envs CartPole-v1 --methods ppo --set width=8 --set width=16",
        "solve CartPole-v1 --env-kwargs a=1 --env-kwargs a=2",
        "solve CartPole-v1 --copies 4 --set num_envs=8",
        "solve CartPole-v1 --method ppo --set width=8 --set learner.width=16",
    ],
)
def test_conflicting_flag_values_exit_with_2(command_line, run_command):
    exit_code, _, errors = run_command(command_line)
    assert exit_code == 2 and "is given twice" in errors


def export_dataset(env, run_directory, **arguments):
    minari = pytest.importorskip("minari")
    support.solve(env, out=run_directory, **arguments)
    user_env = None if isinstance(env, str) else env
    path = outrider.export(run_directory, format="minari", episodes=2, env=user_env)
    return minari.MinariDataset(path / "data")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "arguments", "expected"),
    [
        ("MountainCar-v0", {"env_kwargs": {"max_episode_steps": 30}}, 30),
        ("CliffWalking-v1", {"episode_limit": 20}, 20),
        ("Blackjack-v1", {}, None),
    ],
)
def test_minari_spec_has_the_time_limit_of_its_episodes(env, arguments, expected, output_directory):
    dataset = export_dataset(env, output_directory, **arguments)
    assert dataset.spec.env_spec.max_episode_steps == expected
    assert expected is None or len(dataset[0]) == expected


@pytest.mark.slow
def test_minari_stores_actions_before_step_mutates_them(output_directory):
    class ScalingEnv(LineEnv):
        action_space = spaces.Box(-1, 1, (1,), np.float32)

        def step(self, action):
            action *= 100
            return super().step(1 + np.sign(action[0]))

    assert 0 < np.abs(export_dataset(ScalingEnv, output_directory)[0].actions).max() <= 1


def test_minari_export_accepts_class_as_entry_point(output_directory):
    gymnasium.register("ClassEntryPoint-v0", entry_point=LineEnv)
    assert export_dataset("ClassEntryPoint-v0", output_directory).total_episodes == 2
