"""The code must match the stored format's manifest, and the names of each released format."""

import json

import fixtures
import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import schema

import outrider
from outrider.config.component_ids import get_component_id
from outrider.config.serialization import deserialize_component, iter_components
from outrider.core.interfaces import Component
from outrider.storage.migrations import get_format_1_name, migrate_settings

MANIFEST = json.loads(schema.MANIFEST_PATH.read_text())
# Written by the release of format 1: each method's settings, and the arrays of its initial state.
FORMAT_1_METHODS = json.loads((fixtures.FIXTURE_ROOT / "format-1" / "schema.json").read_text())


def test_component_settings_match_manifest():
    assert schema.describe_components() == MANIFEST["components"]


@pytest.mark.parametrize("name", sorted({*schema.METHOD_NAMES, *MANIFEST["methods"]}))
def test_method_arrays_match_manifest(name):
    assert schema.describe_method(name) == MANIFEST["methods"][name]


@pytest.mark.slow
@pytest.mark.parametrize("name", MANIFEST["directories"])
def test_directory_keys_match_manifest(name, output_directory):
    schema.write_directory(name, output_directory)
    assert schema.describe_directory(output_directory) == MANIFEST["directories"][name]


def test_every_exported_component_has_an_id():
    exported = [getattr(outrider.parts, name) for name in outrider.parts.__all__]
    classes = {x for x in exported if isinstance(x, type) and issubclass(x, Component)}
    concrete = {x for x in classes if not (x.__abstractmethods__ or x.__subclasses__())}
    assert len(concrete) > 50
    assert [x for x in concrete if not get_component_id(x)] == []


@pytest.mark.parametrize("name", FORMAT_1_METHODS)
def test_format_1_method_migrates_to_stored_array_names(name):
    stored = FORMAT_1_METHODS[name]
    method = deserialize_component(migrate_settings({"agent": stored["agent"]})["agent"])
    assert all(get_component_id(type(component)) for component in iter_components(method))
    _, states = schema.init_agents(method, stored["env"])
    arrays = {
        get_format_1_name(states, path): f"{np.asarray(leaf).dtype}{list(np.shape(leaf))}"
        for path, leaf in jax.tree.leaves_with_path(states)
    }
    # The arrays of a step's info follow the run's stored spec, which the "goals" fixture covers.
    expected, actual = (
        {name: layout for name, layout in layouts.items() if "@info" not in name}
        for layouts in (stored["arrays"], arrays)
    )
    if stored["agent"]["part"] == "Tabular":  # its table was a layer between constant ones
        for name in ("head.bias", "head.weight", "torso.layers.0.bias"):
            del expected[f"0.0.actor.network.{name}"]
    assert actual == expected


@pytest.mark.parametrize("file_name", ["policy.safetensors", "checkpoint.safetensors"])
def test_changed_weights_fail_checksum(file_name, output_directory):
    schema.write_directory("curriculum", output_directory)
    path = output_directory / file_name
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load_file(path)
    zeroed = {name: 0 * x if name.endswith("head.weight") else x for name, x in arrays.items()}
    safetensors.numpy.save_file(zeroed, path, metadata)
    with pytest.raises(outrider.OutriderError, match=r"damaged.*head\.weight.*checksum"):
        outrider.load(output_directory)
        outrider.resume(output_directory, env=fixtures.RUNS["curriculum"][0])
