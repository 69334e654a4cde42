"""Changing a component's settings by dotted path."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from outrider.config.serialization import (
    TYPE_KEY,
    get_settings,
    is_plain_value,
    parse_none,
    serialize_component,
)
from outrider.core.errors import OutriderError, make_conflict_error, make_unknown_name_error
from outrider.core.interfaces import Component

_STAGES = "stages"  # the setting of a schedule that holds its methods


def apply_overrides(component: Any, overrides: Mapping[str, Any]) -> Any:
    """Return `component` with settings changed, each named by its path or by a suffix of it.

    Of several matches the outermost is changed: `discount` is the task's and `learning_rate` the
    learner's. A tie goes to every learner. In a schedule, each stage is matched separately.
    """
    _check_conflicts(component, overrides)
    for name, value in overrides.items():
        for path in _resolve_in_stages(component, name) or _resolve_name(component, name):
            component = _replace_setting(component, path.split("."), value)
    return component


def apply_serialized_settings(component: Any, data: Any) -> Any:
    """Return `component` with the values in `data`, a possibly partial `serialize_component`."""
    current = dict(flatten_settings(serialize_component(component)))
    objects = {path for path, value in iter_settings(component) if not is_plain_value(value)}
    overrides = {
        path: value
        for path, value in flatten_settings(data)
        if path not in objects and (path not in current or repr(current[path]) != repr(value))
    }
    return apply_overrides(component, overrides)


def iter_settings(component: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of every setting that is not itself a component."""
    for name, value in get_settings(component).items():
        if isinstance(value, Component | tuple):
            yield from iter_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def flatten_settings(data: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of every setting in serialized `data`."""
    for name, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, dict | list):
            yield from flatten_settings(value, f"{prefix}{name}.")
        elif name != TYPE_KEY:
            yield f"{prefix}{name}", value


def _resolve_in_stages(component: Any, name: str) -> list[str]:
    if name.startswith(f"{_STAGES}."):
        return []
    return [
        f"{_STAGES}.{index}.method.{path}"
        for index, stage in enumerate(getattr(component, _STAGES, ()))
        if _find_matches(stage.method, name)
        for path in _resolve_name(stage.method, name)
    ]


def _resolve_name(component: Any, name: str) -> list[str]:
    if not (matches := _find_matches(component, name)):
        paths = [path for path, _ in iter_settings(component)]
        known_names = {*paths, *(path.rpartition(".")[2] for path in paths)}
        raise make_unknown_name_error("setting", name, known_names)
    depth = min(path.count(".") for path in matches)
    outermost = [path for path in matches if path.count(".") == depth]
    learner_paths = [path for path in outermost if path.endswith(f"learner.{name}")]
    if len(outermost) > 1 and not learner_paths:
        raise OutriderError(f"The setting {name!r} could be {' or '.join(outermost)}.")
    return learner_paths or outermost


def _check_conflicts(component: Any, overrides: Mapping[str, Any]) -> None:
    """Reject two names of one setting, such as `width` and `learner.width`, that disagree."""
    for (name, value), (suffix, other_value) in itertools.permutations(overrides.items(), 2):
        if value == other_value or not name.endswith(f".{suffix}"):
            continue
        paths = _find_matches(component, name)
        if paths and paths == _find_matches(component, suffix):
            raise make_conflict_error(name, value, other_value)


def _find_matches(component: Any, name: str) -> list[str]:
    paths = [path for path, _ in iter_settings(component)]
    return [name] if name in paths else [path for path in paths if path.endswith(f".{name}")]


def _replace_setting(node: Any, path: list[str], value: Any) -> Any:
    if not path:
        is_integral = type(node) is int and isinstance(value, float) and value.is_integer()
        return int(value) if is_integral else parse_none(value)  # 1e6 is a valid count
    settings = get_settings(node)
    settings[path[0]] = _replace_setting(settings[path[0]], path[1:], value)
    return tuple(settings.values()) if isinstance(node, tuple) else type(node)(**settings)
