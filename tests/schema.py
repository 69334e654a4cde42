"""The schema of the current stored format: setting keys, array names and JSON keys.

`python tests/schema.py` rewrites the manifest. That is allowed only while the format is
unreleased. After a release, a change other than an addition needs a new format and a migration.
"""

import dataclasses
import functools
import json
import shutil
import tempfile
import tomllib
from contextlib import closing
from pathlib import Path

import fixture_envs
import fixtures
import numpy as np
import safetensors.numpy

import outrider
from outrider.config.component_ids import COMPONENT_PATHS, get_component_class
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.methods import registry
from outrider.methods.factory import build_method
from outrider.methods.schedule import MethodSchedule
from outrider.runner.config_resolution import resolve_config
from outrider.runner.context import create_context
from outrider.storage.checkpoint import CheckpointReader, get_named_leaves
from outrider.storage.files import FORMAT_VERSION

MANIFEST_PATH = fixtures.FIXTURE_ROOT / f"format-{FORMAT_VERSION}" / "schema.json"
ENVS = {"CartPole-v1": "CartPole-v1", "Pendulum-v1": "Pendulum-v1", "GoalEnv": fixture_envs.GoalEnv}
METHOD_NAMES = [
    *registry.METHODS,
    *(f"{spec.learners[0]}+{name}" for name, spec in registry.MODIFIERS.items()),
]
# Format-1 runs that, once resumed, hold every kind of trainer and collector.
RUN_NAMES = ["second-stage", "curriculum", "tabular"]


@functools.cache
def get_context(env_name):
    arguments = RuntimeArguments(ENVS[env_name])
    return create_context(*resolve_config(arguments, None, None, method="ppo"), {})


def init_agents(method, env_name):
    """Return the agent of each stage, and its (state, carry)."""
    agents = [stage.training_method.agent for stage in MethodSchedule.from_method(method).stages]
    context = get_context(env_name).training
    return agents, [agent.init(context.make_init_context(agent)) for agent in agents]


def describe_components():
    return {
        component_id: [
            field.name for field in dataclasses.fields(get_component_class(component_id))
        ]
        for component_id in COMPONENT_PATHS
    }


def describe_method(name):
    """Return each array's name and dtype in leaf order, on the first environment that fits."""
    for env_name in ENVS:
        try:
            metadata = get_context(env_name).backend.metadata
            method, _ = build_method(name, metadata, RestoreCapability("snapshots"))
            agents, states = init_agents(method, env_name)
        except outrider.OutriderError:
            continue
        tree = {"agents": states, "policy": agents[0].get_policy_model(states[0][0])}
        return [f"{key} {np.asarray(leaf).dtype}" for key, leaf in get_named_leaves(tree).items()]
    raise AssertionError(f"{name} supports none of {[*ENVS]}")


def describe_directory(directory):
    """Return the keys of each file in a run or search directory."""
    description = {}
    for path in sorted(directory.glob("*.safetensors")):
        arrays = safetensors.numpy.load_file(path)
        with closing(CheckpointReader(path)) as reader:
            description[f"{path.name} header"] = get_key_paths(reader.header)
        # `describe_method` covers the learners' arrays.
        description[path.name] = sorted(
            f"{name} {array.dtype}" for name, array in arrays.items() if ".learner." not in name
        )
    for path in [*directory.glob("result.json"), *directory.glob("found.json")]:
        description[path.name] = get_key_paths(json.loads(path.read_text()))
    for path in directory.glob("settings.toml"):
        description[path.name] = sorted(tomllib.loads(path.read_text()))
    return description


def get_key_paths(data, prefix=""):
    if isinstance(data, list):
        return sorted({path for item in data for path in get_key_paths(item, prefix)})
    if not isinstance(data, dict):
        return []
    nested = (
        path for key, value in data.items() for path in get_key_paths(value, f"{prefix}{key}.")
    )
    return sorted([*(prefix + key for key in data), *nested])


def write_directory(name, directory):
    """Write the run or the search `name` in the current format."""
    if name == "search":
        outrider.search(**fixtures.SEARCH, out=directory, progress=False)
    else:
        shutil.copytree(fixtures.FIXTURE_ROOT / "format-1" / name, directory)
        outrider.resume(directory, env=fixtures.RUNS[name][0], progress=False)
    return directory


def write_manifest():
    with tempfile.TemporaryDirectory() as root:
        directories = {
            name: describe_directory(write_directory(name, Path(root, name)))
            for name in [*RUN_NAMES, "search"]
        }
    manifest = {
        "components": describe_components(),
        "methods": {name: describe_method(name) for name in METHOD_NAMES},
        "directories": directories,
    }
    MANIFEST_PATH.parent.mkdir(exist_ok=True)
    MANIFEST_PATH.write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    write_manifest()
