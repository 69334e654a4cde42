"""Invalid input, faulty environments and corrupt files."""

import contextlib
import pickle
import resource
import shutil

import numpy as np
import pytest
import support
import toy_envs
from gymnasium.vector import SyncVectorEnv

import outrider
from outrider import OutriderError
from outrider.storage.run_directory import RunDirectory


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return support.solve(toy_envs.Corridor, out=tmp_path_factory.mktemp("finished")).out


@pytest.fixture
def run_directory(finished_run, output_directory):
    return shutil.copytree(finished_run, output_directory)


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.rglob("[!.]*.*")}


def resume_run(directory, **arguments):
    return outrider.resume(directory, **{"env": toy_envs.Corridor, "progress": False, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": toy_envs.LegacyStepEnv}, "old `gym` interface: `step` returns four values"),
        ({"env": toy_envs.LegacyResetEnv}, "old `gym` interface"),
        ({"env": toy_envs.NoResetInfoEnv}, "old `gym` interface: `reset` returns no info"),
        ({"env": toy_envs.Corridor()}, "a function that makes"),
        ({"env": object}, "neither a gymnasium.Env"),
        ({"env": lambda: toy_envs.FaultyEnv("observation")}, "nan in its observation .* step 50"),
        ({"env": lambda: toy_envs.FaultyEnv("reward")}, "inf in its reward at step 50"),
        ({"env": lambda: toy_envs.FaultyEnv("rewards")}, "each be one number"),
        ({"env": lambda: toy_envs.FaultyEnv("shape")}, "does not fit its space"),
        (
            {"env": lambda: toy_envs.FaultyEnv("stall"), "stall_seconds": 0.2},
            r"(?s)timed out.*time\.sleep",
        ),
        ({"env": lambda: SyncVectorEnv([toy_envs.Corridor])}, "Return a single one"),
        ({"env_kwargs": {"length": 3}}, "cannot be called with env_kwargs.*length"),
        ({"env": toy_envs.FaultyEnv}, "missing a required argument"),
        ({"env_kwargs": {"limit": object()}}, "cannot be written"),
        ({"step": 5}, "Did you mean steps"),
        ({"steps": -1}, "steps must be"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"target_success": 90}, "from 0 to 1"),
        ({"method": 3}, "a name or an Agent"),
        ({"method": "rnd"}, r"ppo\+rnd"),
        ({"method": "dqn+recurrent"}, "added to ppo"),
        ({"method": "ngu+her"}, "added to dqn"),
        ({"backend": "compiled"}, "cannot run"),
    ],
)
def test_invalid_input_raises_and_creates_no_directory(arguments, message, output_directory):
    solve_arguments = {
        "env": toy_envs.Corridor,
        "steps": 1000,
        "progress": False,
        "out": output_directory,
        **arguments,
    }
    with pytest.raises(OutriderError, match=message):
        outrider.solve(**solve_arguments)
    assert not output_directory.exists()


@pytest.mark.slow
def test_nan_in_training_leaves_the_checkpoint_intact(output_directory):
    with pytest.raises(OutriderError, match=r"nan in its observation .* step 5,382"):
        support.solve(
            lambda: toy_envs.FaultyEnv("observation", fault_step=600),
            steps=6000,
            out=output_directory,
        )
    assert resume_run(output_directory, steps=1000).steps == support.SETUP_STEPS + 4 * 128


@pytest.mark.slow
def test_nan_in_evaluation_raises(run_directory):
    with pytest.raises(OutriderError, match=r"nan in its observation .* of an evaluation"):
        outrider.evaluate(
            run_directory, env=lambda: toy_envs.FaultyEnv("observation", fault_step=3)
        )


@pytest.mark.slow
def test_diverged_weights_are_not_saved(output_directory):
    with pytest.raises(OutriderError, match="Training diverged"):
        support.solve(toy_envs.Corridor, settings={"learning_rate": 1e38}, out=output_directory)
    assert not any(
        np.isnan(array).any() for array in support.load_training_state(output_directory).values()
    )


def test_solve_does_not_overwrite_existing_run(run_directory):
    original_contents = read_files(run_directory)
    with pytest.raises(OutriderError, match="already holds a run"):
        support.solve(toy_envs.Corridor, out=run_directory)
    assert read_files(run_directory) == original_contents


@pytest.mark.parametrize("name", ["", "result.json", "result.json/below"])
def test_solve_does_not_overwrite_unrelated_file(name, tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(OutriderError, match=r"would overwrite|Cannot write"):
        support.solve(toy_envs.Corridor, out=tmp_path / name)
    assert read_files(tmp_path) == {"result.json": b"mine"}


def test_resume_raises_while_run_directory_is_locked(run_directory):
    lock_holder = RunDirectory(run_directory)
    lock_holder.acquire_lock()
    with pytest.raises(OutriderError, match="Another process"):
        resume_run(run_directory)
    lock_holder.release_lock()


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Make writes fail once a file exceeds `max_bytes`."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.slow
def test_write_failure_keeps_previous_checkpoint(run_directory):
    original_contents = read_files(run_directory)["checkpoint.safetensors"]
    with (
        limit_file_size(len(original_contents) // 2),
        pytest.raises(OutriderError, match=r"write .*checkpoint"),
    ):
        resume_run(run_directory, steps=1200)
    assert read_files(run_directory)["checkpoint.safetensors"] == original_contents
    assert not list(run_directory.glob(".*.partial"))
    assert resume_run(run_directory).steps == support.SETUP_STEPS + 5 * 128


def test_resume_restarts_run_without_checkpoint(finished_run, output_directory):
    with limit_file_size(500_000), pytest.raises(OutriderError, match=r"write .*checkpoint"):
        support.solve(toy_envs.Corridor, out=output_directory)
    resume_run(output_directory)
    np.testing.assert_equal(
        support.load_training_state(output_directory), support.load_training_state(finished_run)
    )


@pytest.mark.parametrize(
    ("name", "function"),
    [("checkpoint", resume_run), ("policy", outrider.load)],
    ids=["resume", "load"],
)
@pytest.mark.parametrize("corruption", ["truncated", "empty", "pickle", "swapped", "missing"])
def test_corrupt_file_raises(name, function, corruption, run_directory):
    file = run_directory / f"{name}.safetensors"
    other_file = run_directory / (
        "policy.safetensors" if name == "checkpoint" else "checkpoint.safetensors"
    )
    replacement = {
        "truncated": file.read_bytes()[:-9],
        "empty": b"",
        "pickle": pickle.dumps({"weights": [1.0]}),
        "swapped": other_file.read_bytes(),
    }
    file.unlink()
    if corruption != "missing":
        file.write_bytes(replacement[corruption])
    with pytest.raises(OutriderError, match=file.name):
        function(run_directory)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 2", "format = 99", "has format 99"),
        ("format = 2", "format = ", "not valid TOML"),
        ("seed = ", "sead = ", "Did you mean seed"),
        ("seed = 0", "seed = -1", "seed must be"),
        ("seed = 0", "seed = 1", "seed is 0, and cannot become 1"),
        ('method = "ppo"', 'method = "dqn"', "method is ppo, and cannot become dqn"),
        ("own_code = [", "own_code = [3,", "own_code must be"),
        ('type = "ppo"', 'type = "Path"', "Unknown component"),
        ("width = ", "width = 1", "does not match these settings"),
    ],
)
def test_resume_rejects_invalid_settings_edit(old, new, message, run_directory):
    file = run_directory / "settings.toml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(OutriderError, match=message):
        resume_run(run_directory)


def solve_from_config(directory):
    return outrider.solve(config=directory / "settings.toml")


@pytest.mark.parametrize("function", [outrider.resume, outrider.evaluate, solve_from_config])
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("trap.py:make", ""),
        ("trap:Maze-v0", ""),
        ("Hopper-v5", 'xml_file = "trap.xml"'),
        ("GymV26Environment-v0", 'make_kwargs = {id = "trap:Maze-v0"}'),
    ],
)
def test_run_directory_cannot_reference_code(function, env, kwargs, run_directory, monkeypatch):
    monkeypatch.chdir(run_directory)
    (run_directory / "trap.py").write_text("raise SystemExit('it ran')")
    file = run_directory / "settings.toml"
    text = file.read_text().replace('"Corridor"', f'"{env}"').replace('"env",', "")
    file.write_text(text.replace("[env_kwargs]", f"[env_kwargs]\n{kwargs}"))
    with pytest.raises(OutriderError, match="your own code"):
        function(run_directory)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": None}, "Pass it again as env="),
        ({"env": "CartPole-v1"}, "The run was made for"),
        ({"method": "dqn"}, "cannot become dqn"),
    ],
)
def test_rejected_resume_modifies_no_file(arguments, message, run_directory):
    original_contents = read_files(run_directory)
    with pytest.raises(OutriderError, match=message):
        resume_run(run_directory, **arguments)
    assert read_files(run_directory) == original_contents
