"""Files of each released format load without loss in every later release."""

import collections
import json
import shutil
import tomllib

import fixtures
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import outrider
from outrider.config.run_config import RunConfig
from outrider.parts import PPO, OnPolicy

FORMAT_1 = fixtures.FIXTURE_ROOT / "format-1"
FROZEN_LAKE_RUNS = ["auto", "dqn+counts"]
FAST_RUNS = ["tabular", "curriculum"]


def read_json(path):
    return json.loads(path.read_text())


def count_array_values(run_directory):
    """Count a checkpoint's arrays by their contents, as their names depend on the format."""
    arrays = safetensors.numpy.load_file(run_directory / "checkpoint.safetensors").values()
    return collections.Counter((array.shape, array.dtype, array.tobytes()) for array in arrays)


def get_scalars(array_counts):
    arrays = [np.frombuffer(data, dtype) for _, dtype, data in array_counts.elements()]
    assert all(array.size <= 6 for array in arrays)
    return sorted(str(float(value)) for array in arrays for value in array)


@pytest.mark.parametrize("name", FROZEN_LAKE_RUNS)
def test_format_1_frozen_lake_policy_gives_recorded_actions(name):
    policy = outrider.load(FORMAT_1 / name)
    policy.reset(seed=0)
    assert [policy(state) for state in range(16)] == read_json(FORMAT_1 / name / "actions.json")


@pytest.mark.parametrize("name", fixtures.RUNS)
def test_format_1_policy_gives_recorded_actions(name):
    if name == "minigrid":
        pytest.importorskip("minigrid")
    expected = read_json(FORMAT_1 / name / "actions.json")
    assert_allclose(fixtures.get_policy_actions(FORMAT_1 / name, name), expected, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in FAST_RUNS else pytest.mark.slow)
        for name in [*FROZEN_LAKE_RUNS, *fixtures.RUNS]
    ],
)
def test_format_1_run_resumes_with_all_its_state(name, output_directory):
    stored_directory = FORMAT_1 / name
    result, env = read_json(stored_directory / "result.json"), fixtures.RUNS.get(name, [None])[0]
    if result["backend"] == "envpool":
        pytest.importorskip("envpool")
    shutil.copytree(stored_directory, output_directory)
    # The budget is exhausted, so resuming writes back exactly the state that it loaded.
    run = outrider.resume(output_directory, env=env)
    written, stored = count_array_values(output_directory), count_array_values(stored_directory)
    if name == "tabular":
        # Format 1 wraps the table in a network, once in the state and once as the best policy.
        bias, head_weight = np.zeros(2, np.float32), -np.eye(2, dtype=np.float32)
        stored.subtract((x.shape, x.dtype, x.tobytes()) for x in 2 * [bias, bias, head_weight])
    # Format 1 stores some groups of scalars as one array.
    assert get_scalars(written - stored) == get_scalars(stored - written)
    assert run.to_json().keys() >= result.keys() - {"format"}
    for key in ("steps", "first_reward", "states_found", "reason", "target", "allowed"):
        assert getattr(run, key) == result[key]
    assert outrider.resume(output_directory, env=env, steps=run.steps + 1).steps > run.steps
    assert (
        (output_directory / "metrics.jsonl")
        .read_text()
        .startswith((stored_directory / "metrics.jsonl").read_text())
    )


def test_format_1_search_is_reported_and_exported(output_directory):
    minari = pytest.importorskip("minari")
    shutil.copytree(FORMAT_1 / "search", output_directory)
    assert "Search score" in outrider.report(output_directory, animate=False).read_text()
    episode = minari.MinariDataset(outrider.export(output_directory) / "data")[0]
    assert episode.actions.tolist() == read_json(output_directory / "found.json")["actions"]
    assert episode.rewards.sum() == 1


@pytest.mark.slow
def test_format_1_comparison_is_reported_and_extended(output_directory):
    shutil.copytree(FORMAT_1 / "comparison", output_directory)
    (stored_run,) = read_json(output_directory / "comparison.json")["runs"]
    assert "FrozenLake-v1" in outrider.report(output_directory).read_text()
    comparison = outrider.compare(
        **fixtures.COMPARISON | {"seeds": 2}, out=output_directory, progress=False
    )
    assert [run.error for run in comparison.runs] == ["", ""]
    assert comparison.runs[0].seconds == stored_run["seconds"]


@pytest.mark.slow
def test_format_1_tool_files_give_recorded_outputs():
    outputs = fixtures.get_tool_outputs(FORMAT_1 / "tools")
    expected = read_json(FORMAT_1 / "tools" / "outputs.json")
    assert outputs.pop("synthesizer") == expected.pop("synthesizer")
    for name, values in expected.items():
        assert_allclose(outputs[name], values, atol=1e-4, err_msg=name)


def test_format_1_run_of_user_subclass_resumes_with_renamed_settings(output_directory):
    class CustomPPO(PPO):
        pass

    shutil.copytree(FORMAT_1 / "continuous-ppo", output_directory)
    path = output_directory / "settings.toml"
    text = path.read_text().replace('part = "PPO"', 'part = "CustomPPO"')
    path.write_text(text.replace("clip = 0.2", "clip = 0.3"))
    outrider.resume(output_directory, method=OnPolicy(CustomPPO()))
    learner = tomllib.loads(path.read_text())["agent"]["learner"]
    assert (learner["type"], learner["clip_range"], learner["width"]) == ("CustomPPO", 0.3, 16)


def test_edited_format_1_settings_without_version_are_migrated(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text('env = "a"\nmethod = "dqn"\n[agent]\npart = "OffPolicy"\ncopies = 2')
    assert RunConfig.from_toml(path).agent == {"type": "off_policy", "num_envs": 2}
