"""Changing a run's settings on resuming."""

import shutil
import tomllib

import pytest
import support
from numpy.testing import assert_equal

import outrider
from outrider.cli.main import main

ENV = "outrider/DeepSea10-v0"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def read_agent_settings(run_directory):
    return tomllib.loads((run_directory / "settings.toml").read_text("utf-8"))["agent"]


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    return support.solve(ENV, out=tmp_path_factory.mktemp("saved") / "run", target_return=1e9)


@pytest.fixture
def run_directory(saved_run, tmp_path):
    return shutil.copytree(saved_run.out, tmp_path / "run")


def test_changed_setting_applies_and_persists(run_directory):
    def load_head_weight():
        state = support.load_training_state(run_directory)
        return state["training.0.agent.learner.policy_model.network.head.weight"]

    weight = load_head_weight()
    settings = {"learning_rate": 1e-30}  # too small to change a float32 weight
    run = outrider.resume(run_directory, steps=1500, settings=settings, progress=False)
    assert any("learning_rate=1e-30" in note for note in run.notes)
    assert outrider.resume(run_directory, steps=2000, progress=False).steps > run.steps >= 1500
    assert_equal(load_head_weight(), weight)
    outrider.resume(run_directory, steps=2500, settings={"learning_rate": 1e-3}, progress=False)
    assert (load_head_weight() != weight).any()


def test_command_stores_changed_setting(run_directory):
    main(["resume", str(run_directory), "--set", "entropy_weight=0.5", "--no-progress"])
    assert read_agent_settings(run_directory)["learner"]["entropy_weight"] == 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [("width", 32), ("depth", 1), ("activation", "tanh"), ("num_envs", 4), ("leaning_rate", 0.1)],
)
def test_invalid_change_raises_error_and_keeps_the_run(run_directory, name, value):
    files = read_files(run_directory)
    with pytest.raises(outrider.OutriderError, match=name):
        outrider.resume(run_directory, steps=2000, settings={name: value}, progress=False)
    assert read_files(run_directory) == files


def test_only_a_stage_that_has_not_started_may_change_shapes(tmp_path):
    outrider.solve(ENV, steps=1000, target_return=1e9, out=tmp_path, progress=False)
    for name in ("width", "stages.0.method.search.capacity"):
        with pytest.raises(outrider.OutriderError, match="does not fit"):
            outrider.resume(tmp_path, settings={name: 32}, progress=False)
    settings = {"stages.1.method.learner.width": 32, "learning_rate": 1e-4}
    outrider.resume(tmp_path, settings=settings, progress=False)
    assert read_agent_settings(tmp_path)["stages"][1]["method"]["learner"]["width"] == 32


def test_search_accepts_no_settings(tmp_path):
    outrider.search(ENV, steps=1000, out=tmp_path, progress=False)
    with pytest.raises(outrider.OutriderError, match="search's settings cannot change"):
        outrider.resume(tmp_path, settings={"capacity": 100}, progress=False)
