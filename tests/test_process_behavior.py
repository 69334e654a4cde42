"""The command as a process: output streams, exit codes, signals and user files."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import support
from fixture_envs import LineEnv

import outrider
from outrider.runner.signals import DeferredSignals

TESTS_DIRECTORY = Path(__file__).parent
SMALL_FLAGS = "--method", "ppo", "--steps", "1000", "--copies", "8", "--set", "rollout_size=128"
IMPORT_LINE = (
    f"import sys; sys.path.append({str(TESTS_DIRECTORY)!r}); from fixture_envs import LineEnv\n"
)

SIDE_EFFECT_ENV_SOURCE = """
import argparse, atexit, ctypes, os

argparse.ArgumentParser().parse_args()
os.chdir("assets")
atexit.register(print, "at exit")


class NoisyEnv(LineEnv):
    def __init__(self):
        argparse.ArgumentParser().parse_args()
        os.chdir("inner")

    def reset(self, **kwargs):
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")
        return super().reset(**kwargs)[0], None

    def step(self, action):
        return *super().step(action)[:4], None
"""


def run_cli_process(directory, *arguments, **environment_variables):
    command = [sys.executable, "-m", "outrider", *arguments]
    options = {"cwd": directory, "env": os.environ | environment_variables, "timeout": 300}
    return subprocess.run(command, capture_output=True, text=True, **options)


def wait_until(condition):
    end_time = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < end_time
        time.sleep(0.1)
    return result


@pytest.mark.slow
def test_command_tolerates_environment_that_prints_parses_argv_and_changes_directory(tmp_path):
    (tmp_path / "assets/inner").mkdir(parents=True)
    (tmp_path / "noisy.py").write_text(IMPORT_LINE + SIDE_EFFECT_ENV_SOURCE)
    arguments = (
        "solve",
        "noisy.py:NoisyEnv",
        *SMALL_FLAGS,
        "--workers",
        "2",
        "--out",
        "a:car:b",
        "--json",
    )
    result = run_cli_process(tmp_path, *arguments)
    assert json.loads(result.stdout)["out"] == "a:car:b" and "from C" in result.stderr
    assert "outrider eval a:car:b" in result.stderr
    assert (tmp_path / "a:car:b/policy.safetensors").exists()
    arguments = "eval", "a:car:b", "--env", "noisy.py:NoisyEnv", "--episodes", "2"
    result = run_cli_process(tmp_path, *arguments, PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and result.stdout.startswith("a:car:b: mean return")


def test_working_directory_is_restored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "assets").mkdir()
    run = support.solve(lambda: os.chdir("assets") or LineEnv(), out="run")
    assert Path.cwd() == tmp_path and (run.out / "policy.safetensors").exists()


def test_policy_path_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    support.solve(LineEnv).policy.save("~/policy.safetensors")
    assert outrider.load(tmp_path / "policy.safetensors")


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_sys_exit_in_environment_exits_with_2(method, run_command):
    text = f"class Quits(LineEnv):\n    def {method}(self, *_, **__): sys.exit()\n"
    Path("quits.py").write_text(IMPORT_LINE + text)
    exit_code, output, _ = run_command("solve quits.py:Quits --json")
    assert exit_code == 2 and "called sys.exit(None)" in json.loads(output)["error"]


def test_non_dictionary_info_raises():
    class ListInfoEnv(LineEnv):
        def step(self, action):
            return *super().step(action)[:4], [1]

    with pytest.raises(outrider.OutriderError, match="info must be a dictionary"):
        support.solve(ListInfoEnv)


@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("name", ["{}/envs/mine.py:Mine", "{}.envs.mine:Mine"])
def test_environment_in_a_package_may_import_relatively(name, has_init, run_command, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    package = Path(f"package_{has_init}_{len(name)}")
    (package / "envs").mkdir(parents=True)
    for directory in (package, package / "envs") if has_init else ():
        (directory / "__init__.py").touch()
    (package / "base.py").write_text(IMPORT_LINE)
    (package / "envs/mine.py").write_text("from ..base import LineEnv\nclass Mine(LineEnv): pass\n")
    assert run_command(f"solve {name.format(package)} {' '.join(SMALL_FLAGS)}")[0] == 0


def test_file_that_parses_arguments_on_import_gets_suggested_fix(run_command):
    text = "import argparse; p = argparse.ArgumentParser(); p.add_argument('x'); p.parse_args()"
    Path("script.py").write_text(text)
    exit_code, _, errors = run_command("check script.py:make")
    assert exit_code == 2 and 'under `if __name__ == "__main__":`' in errors


def test_vizdoom_scenario_may_be_relative(tmp_path, monkeypatch):
    vizdoom = pytest.importorskip("vizdoom")
    monkeypatch.chdir(tmp_path)
    for name in ("basic.cfg", "basic.wad"):
        Path(vizdoom.scenarios_path, name).copy(name)
    import gymnasium

    from outrider.envs.factory import EnvFactory

    entry_point = "vizdoom.gymnasium_wrapper.base_gymnasium_env:VizdoomEnv"
    gymnasium.register("RelativeDoom-v0", entry_point, kwargs={"config_file": "./basic.cfg"})
    with EnvFactory.from_env("RelativeDoom-v0", {}, None).make_env() as env:
        assert env.reset(seed=0)[0]["screen"].any()


def test_sigint_suppressed_in_finalizer_is_raised_again():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    iterations = []
    with pytest.raises(KeyboardInterrupt), DeferredSignals():
        Finalized()
        gc.collect()
        wait_until(lambda: iterations.append(1) or len(iterations) > 600)
    assert len(iterations) <= 600


def test_search_saves_result_before_reraising_sigint(output_directory):
    with pytest.raises(KeyboardInterrupt):
        outrider.search(
            LineEnv,
            target_return=2,
            out=output_directory,
            callback=lambda _: signal.raise_signal(signal.SIGINT),
        )
    search_result = json.loads((output_directory / "found.json").read_text())
    assert (search_result["stopped_by"], search_result["score"]) == ("signal", 1)


@pytest.mark.parametrize("keeps_failing", [False, True])
def test_search_saves_best_trajectory_when_environment_raises(keeps_failing, output_directory):
    class FailingEnv(LineEnv):
        total_steps = 0

        def step(self, action):
            FailingEnv.total_steps += 1
            if self.total_steps == 5000 or (keeps_failing and self.total_steps > 5000):
                raise ZeroDivisionError
            return super().step(action)

    with pytest.raises(ZeroDivisionError):
        outrider.search(FailingEnv, steps=10**5, out=output_directory, progress=False)
    search_result = json.loads((output_directory / "found.json").read_text())
    assert (search_result["stopped_by"], search_result["score"], bool(search_result["notes"])) == (
        "error",
        1,
        keeps_failing,
    )


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_reproduce_terminates_workers_on_signal(signal_number, output_directory):
    command = [sys.executable, "-m", "outrider", "reproduce", "entropy", "--out", output_directory]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: any(child.cpu_times().user > 0.5 for child in process.children()))
        children = process.children(recursive=True)
        process.send_signal(signal_number)
        assert process.wait(120) == -signal_number
    wait_until(
        lambda: not any(child.is_running() and child.status() != "zombie" for child in children)
    )
