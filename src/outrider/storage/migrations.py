"""Upgrades of format 1 to the current format. They run in memory, when a file is read.

`format_1.toml` holds the renames.
"""

import functools
import itertools
import re
import tomllib
from collections.abc import Collection, Iterable
from importlib import resources
from typing import Any, NamedTuple

from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from outrider.storage.files import FORMAT_VERSION


class ArrayElement(NamedTuple):
    """A scalar that format 1 stored at a position in an array."""

    array_name: str
    position: int


def infer_settings_version(settings: dict[str, Any]) -> int:
    """Return the format of a `settings.toml` without a `format` key. Only format 1 has `part`."""
    agent = settings.get("agent")
    return 1 if isinstance(agent, dict) and "part" in agent else FORMAT_VERSION


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the contents of a `settings.toml`."""
    if settings.get("episode_limit") == 10_000:  # format 1 wrote the default too
        del settings["episode_limit"]
    # A method that is built from components is named after the outermost one.
    for key in settings.keys() & {"method", "agent_from"}:
        if renames := _load_renames()["components"].get(str(settings[key])):
            settings[key] = renames["type"]
    return settings | {"agent": _migrate_component(settings.get("agent", {}))}


def migrate_setting_paths(
    settings: dict[str, Any], current_paths: Collection[str]
) -> dict[str, Any]:
    """Upgrade overrides by dotted path. `current_paths` resolves a name with several successors."""
    migrated = {}
    for path, value in settings.items():
        tokens = (_get_successors(token) or {token} for token in re.split(r"([.:])", path))
        candidates = ("".join(parts) for parts in itertools.product(*tokens))
        migrated[next((x for x in candidates if x in current_paths), path)] = value
    return migrated


def migrate_header(header: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the JSON header of a safetensors file."""
    for fields in header.get("spec", {}).values():
        fields[:] = [_rename_fields("ArraySpec", field) for field in fields]
        for field in fields:
            field["kind"] = _load_renames()["field_kinds"].get(field["kind"], field["kind"])
    for field in header.get("spec", {}).get("observations", ()):
        field["encoding_version"] = 1  # the weights were trained on it
    match header["kind"]:
        case "policy":
            header["model"] = _migrate_policy_model(header.pop("architecture"))
        case "bonus":
            header |= {"encoding": 1, "measure": _migrate_component(header["measure"])}
        case "study":
            header["encoding_version"] = 1
            header["recorders"] = [
                _rename_fields("MetricRecorder", x) for x in header.pop("meters")
            ]
        case "map":
            return _rename_fields("VisitMap", header)
        case "checkpoint":
            return _migrate_checkpoint_header(header)
    return header


def migrate_array_names(header: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Map names with upgraded dictionary keys to the stored array, or to an `ArrayElement`.

    Field names are not upgraded here, because they depend on the class: see `get_format_1_name`.
    """
    if header["kind"] == "map":
        return _rename_fields("VisitMap", {name: name for name in names})
    rules = _load_renames()["arrays"].get(header["kind"], {})
    migrated: dict[str, Any] = {}
    for stored_name in names:
        name = stored_name
        for pattern, replacement in rules.get("prefixes", ()):
            name = re.sub(rf"^{pattern}(?=\.|$)", replacement, name)
        migrated[name] = stored_name
        for pattern, field_names in rules.get("positional", ()):
            if re.fullmatch(pattern, name):
                for position, field_name in enumerate(field_names):
                    migrated[f"{name}.{field_name}"] = ArrayElement(stored_name, position)
    return migrated


def get_format_1_name(template: Any, key_path: Any) -> str:
    """Return the name of the leaf at `key_path` in `template`, with format 1's field names."""
    node = template
    names: list[str] = []
    for key in key_path:
        if move := _get_class_entry("moved_states", type(node)):
            names[-move["depth"] :] = [move["name"]]
        match key:
            case GetAttrKey(name):
                renames = _get_class_entry("fields", type(node))
                names.append(next((old for old, new in renames.items() if new == name), name))
                node = getattr(node, name)
            case DictKey(index) | SequenceKey(index):
                names.append(str(index))
                node = node[index]
    return ".".join(names)


def _migrate_checkpoint_header(header: dict[str, Any]) -> dict[str, Any]:
    stages = [
        {
            "plateau_detector": _rename_fields("PlateauDetector", stage["pace"]),
            "unchecked_steps": stage["unpaced"],
            "episodes": _migrate_episodes(stage)["episodes"],
        }
        for stage in header["relay"]["records"]
    ]
    environment = {
        "spec": header["spec"],
        "restore_capability": _rename_fields("RestoreCapability", header["restores"]),
        "is_success_reported": header["reports_success"],
        "has_episode_ends": header["ends_episodes"],
        "episode_length": 0,
        "seconds_per_step": header["seconds_per_step"],
        "timings": {},
    }
    run = {
        **{key: header[key] for key in ("seed", "reason", "replayed_steps")},
        "statistics": _migrate_episodes(_rename_fields("EpisodeStatistics", header["tally"])),
        "evaluator": _rename_fields("EvaluatorState", header["record"]),
        "scheduler": {"stage_index": header["relay"]["turn"], "stages": stages},
    }
    return {
        **{key: header[key] for key in ("format", "kind", "seconds", "metrics_size")},
        "environment": environment,
        "run": run,
        "best_policy": _migrate_policy_model(header["best"]),
    }


def _migrate_episodes(record: dict[str, Any]) -> dict[str, Any]:
    record = dict(record)
    # Format 1 lacks an episode's terminal reward. Where rewards are sparse, it is the return.
    recent = [[*episode, episode[0]] for episode in record.pop("latest")]
    episodes = {"active": record.pop("running"), "recent": recent}
    return record | {"episodes": episodes}


def _migrate_policy_model(architecture: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored only networks. One with `rows` held a table in its first layer."""
    config = _rename_fields("NetworkConfig", architecture)
    if table_size := config.pop("table_size", 0):
        return {"type": "table", "config": {"table_size": table_size}}
    return {"type": "network", "config": config}


def _migrate_component(data: Any) -> Any:
    if isinstance(data, list):
        return [_migrate_component(item) for item in data]
    if not isinstance(data, dict):
        return data
    settings = {name: _migrate_component(value) for name, value in data.items() if name != "part"}
    if "part" not in data:  # an edited file may omit it
        renames = {name: min(x) for name in settings if len(x := _get_successors(name)) == 1}
        return {renames.get(name, name): value for name, value in settings.items()}
    renames = _load_renames()["components"].get(str(data["part"]), {})
    component_id = renames.get("type", data["part"])
    settings = {renames.get(name, name): value for name, value in settings.items()}
    if component_id in ("off_policy", "goal_policy"):
        settings = _migrate_samplers(settings)
    return {"type": component_id} | settings


def _migrate_samplers(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace each nonzero sampling fraction of an agent by a sampler component."""
    if "use_subgoals" in settings:
        use_subgoals = settings.pop("use_subgoals")
        is_cell_uniform = bool(settings.get("cell_uniform_fraction"))
        settings["use_proposed_goals"] = is_cell_uniform and not use_subgoals
    if not settings.keys() & {"cell_uniform_fraction", "top_return_fraction"}:
        return settings  # an edited file omits them, so the method keeps its samplers
    samplers = [
        {"type": f"{name}_sampler", f"{name}_fraction": fraction}
        for name in ("cell_uniform", "top_return")
        if (fraction := settings.pop(f"{name}_fraction", 0))
    ]
    return settings | {"samplers": samplers}


def _get_successors(setting_name: str) -> set[str]:
    """Return the current names of the settings that format 1 called `setting_name`."""
    components = _load_renames()["components"].values()
    successors = {renames[setting_name] for renames in components if setting_name in renames}
    return successors | ({setting_name} & set(_load_renames()["partly_renamed_settings"]))


def _get_class_entry(table_name: str, node_class: type) -> dict[str, Any]:
    is_built_in = node_class.__module__.startswith("outrider.")
    return _load_renames()[table_name].get(node_class.__name__, {}) if is_built_in else {}


def _rename_fields(class_name: str, data: dict[str, Any]) -> dict[str, Any]:
    renames = _load_renames()["fields"][class_name]
    return {renames.get(name, name): value for name, value in data.items()}


@functools.cache
def _load_renames() -> dict[str, Any]:
    return tomllib.loads(resources.read_text(__package__, "format_1.toml"))
