"""The command-line interface: errors, exit codes, output directories and progress."""

import io
import json
import math
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import toy_envs

from outrider.cli.experiment_commands import Compare, Methods
from outrider.cli.options import create_output_directory
from outrider.cli.run_commands import Solve
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.vector import envpool_env
from outrider.methods import factory
from outrider.runner.budget import Budget
from outrider.runner.progress import ProgressDisplay

TOY_ENVS_PATH = Path(toy_envs.__file__)
SMALL_FLAGS = "--method ppo --copies 8 --set rollout_size=128"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("solve MountanCar-v0", "Did you mean MountainCar-v0"),
        ("solve MountainCar-v9", "MountainCar-v0"),
        ("solve 'no such id'", "Unknown environment"),
        ("solve absent:Maze-v0", "Cannot import 'absent'"),
        ("solve absent.py:make", "no file"),
        (f"solve '{TOY_ENVS_PATH}:Coridor'", "Did you mean Corridor"),
        ("solve CartPole-v1 --method pop", "Did you mean ppo"),
        ("solve CartPole-v1 --method ppo+rmd", "Did you mean rnd"),
        ("solve CartPole-v1 --set learning_rat=1", "Did you mean learning_rate"),
        ("solve CartPole-v1 --set learning_rate=fast", "must be a number"),
        ("solve CartPole-v1 --set learning_rate", "NAME=VALUE"),
        ("solve CartPole-v1 --env-kwargs size=3", "does not take"),
        ("solve CartPole-v1 --steps 0.5", "an integer"),
        ("solve ALE/Pong-v5", "[atari]"),
        ("solve CartPole-v1 --backend envpool", "[envpool]"),
        ("solve", "Name an environment"),
        ("solve --config absent.toml", "Cannot read absent.toml"),
        ("check MountanCar-v0", "Did you mean MountainCar-v0"),
        ("resume nowhere", "not a run directory"),
        ("eval nowhere", "not a run directory"),
    ],
)
def test_invalid_input_prints_one_message_and_exits_with_2(
    command_line, message, run_command, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.setattr(envpool_env, "is_envpool_installed", lambda: False)
    exit_code, output, errors = run_command(f"{command_line} --json")
    assert exit_code == 2 and message in errors and errors.count("\n") == 1
    assert message in json.loads(output)["error"]
    assert not list(Path().glob("runs/*"))


def test_environment_exception_prints_traceback_and_exits_with_2(run_command):
    exit_code, output, errors = run_command(
        f"solve '{TOY_ENVS_PATH}:FaultyEnv' --env-kwargs fault=raise --json"
    )
    assert exit_code == 2 and "toy_envs.py" in errors and "the user's own words" in errors
    assert "ZeroDivisionError" in json.loads(output)["error"]


def test_concurrent_commands_get_different_output_directories(run_command):
    with (
        create_output_directory(None, "Maze-v0") as first_directory,
        create_output_directory(None, "Maze-v0") as second_directory,
    ):
        assert first_directory != second_directory


def test_unknown_flag_exits_with_2(run_command):
    with pytest.raises(SystemExit, match="2"):
        run_command("solve CartPole-v1 --stesp 5")


@pytest.mark.slow
def test_suggested_resume_and_eval_commands_work(run_command):
    solve_command = (
        f"solve '{TOY_ENVS_PATH}:Corridor' {SMALL_FLAGS} --steps 600 --target-return 2 --json"
    )
    exit_code, output, errors = run_command(solve_command)
    result = json.loads(output)
    assert exit_code == 1 and result["solved"] is False
    assert result.items() <= json.loads(Path(result["out"], "result.json").read_text()).items()
    resume_command, eval_command = (
        line.partition(" outrider ")[2] for line in errors.splitlines()[-3:-1]
    )
    exit_code, output, _ = run_command(f"{resume_command} --json")
    assert exit_code == 1 and 0 <= json.loads(output)["steps"] - 2 * result["steps"] < 128
    exit_code, output, _ = run_command(f"{eval_command} --episodes 7 --json")
    assert exit_code == 0 and json.loads(output)["episodes"] == 7
    assert json.loads(run_command(solve_command)[1])["out"] != result["out"]
    assert run_command(f"{solve_command} --out {result['out']}")[0] == 2


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (Solve(env="CartPole-v1", env_kwargs=["slip=0.2"], ray="head:6379"), False),
        (Solve(env="CartPole-v1", success="criteria.is_balanced"), True),
        (Solve(env="Ant-v5", env_kwargs=["xml_file=my/ant.xml"]), True),
        (Compare(envs=["CartPole-v1", "mazes.py:make"], methods=["ppo"]), True),
        (Methods(), False),
    ],
)
def test_runs_user_code_detects_code_references(command, expected):
    assert command.runs_user_code() is expected


def test_resume_prints_and_exits_like_search(run_command):
    flags = "--target-return 2 --no-progress"
    search_command = f"search FrozenLake-v1 --steps 2000 {flags} --out search"
    exit_code, output, _ = run_command(f"{search_command} --json")
    expected = json.loads(output)
    assert exit_code == 1 and expected["reached"] is False
    exit_code, output, _ = run_command("resume search --steps 6000 --json")
    result = json.loads(output)
    assert exit_code == 1 and result.keys() == expected.keys()
    assert result["steps"] > expected["steps"]
    exit_code, output, _ = run_command("resume search --steps 1e5 --target-return 1 --no-progress")
    assert exit_code == 0 and output.endswith(f"are in {Path('search', 'found.json')}.\n")


def test_no_progress_prints_only_the_result(run_command):
    command_line = (
        f"solve '{TOY_ENVS_PATH}:Corridor' {SMALL_FLAGS} --steps 2e4 --target-return 0.9 "
        "--no-progress"
    )
    exit_code, output, errors = run_command(command_line)
    assert (exit_code, errors) == (0, "") and output.startswith("Solved")


def test_every_listed_method_can_be_built(run_command):
    methods = json.loads(run_command("methods --json")[1])["methods"]
    assert {"auto", "ppo", "dqn", "ppo+rnd"} <= {method["name"] for method in methods}
    for method in methods:
        assert method["summary"] and method["source"]
        if method["tool"]:
            assert pkgutil.resolve_name(method["tool"])
            exit_code, _, errors = run_command(f"solve CartPole-v1 --method {method['name']}")
            assert exit_code == 2 and method["tool"] in errors
            continue
        is_continuous = method["name"].startswith(("sac", "ddpg", "td3"))
        metadata = inspect_env(
            EnvFactory.from_env(toy_envs.make_goal_line, {"continuous": is_continuous}, 100), {}
        )
        built_method = factory.build_method(method["name"], metadata)[0]
        assert (built_method.agent if method["name"] == "gene" else built_method).steps_per_env > 0


def test_listing_methods_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "outrider", "methods"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "ppo" in result.stdout and "icql" in result.stdout and "jaxlib" not in result.stderr
    packages = "bandits curricula planning programs skills tabular teams transfer"
    assert not any(f"outrider.{package}" in result.stderr for package in packages.split())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_redraws_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    metrics = dict.fromkeys(["mean_return", "best_return", "first_reward"])
    metrics |= {"steps": 12345, "seconds": 1.0, "steps_per_second": 9, "states_found": 3}
    progress = ProgressDisplay(True)
    progress.show_metrics(metrics, Budget(math.inf, metrics["seconds"] + 75, 0.0, ""))
    progress.close()
    assert all(text in stream.getvalue() for text in ("12,345", "not yet", "1:15"))
    assert ("\x1b[" in stream.getvalue()) == is_terminal
