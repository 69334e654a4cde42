"""Components as plain data, as the `[agent]` table of `settings.toml` holds them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from outrider.config.component_ids import get_component_class, get_component_id
from outrider.core.errors import OutriderError, make_unknown_name_error
from outrider.core.interfaces import Component

TYPE_KEY = "type"
_NONE = "none"  # TOML has no null


def serialize_component(value: Any) -> Any:
    """A user's component, and any value that is not plain data, is named after its class."""
    if isinstance(value, Component):
        settings = {name: serialize_component(x) for name, x in get_settings(value).items()}
        return {TYPE_KEY: get_type_name(value), **settings}
    if isinstance(value, tuple):
        return [serialize_component(item) for item in value]
    if value is None:
        return _NONE
    if isinstance(value, bool | int | float | str):
        return value
    return value.item() if is_plain_value(value) else type(value).__name__


def deserialize_component(data: Any) -> Any:
    """Only registered ids are resolved, so a file cannot name code to run."""
    if isinstance(data, list):
        return tuple(map(deserialize_component, data))
    if not isinstance(data, dict):
        return parse_none(data)
    component_class = get_component_class(str(data.get(TYPE_KEY)))
    names = [field.name for field in dataclasses.fields(component_class)]
    for name in data.keys() - {TYPE_KEY, *names}:
        raise make_unknown_name_error(f"setting of {component_class.__name__}", name, names)
    settings = {name: deserialize_component(x) for name, x in data.items() if name != TYPE_KEY}
    try:
        return component_class(**settings)
    except TypeError as error:
        raise OutriderError(f"{component_class.__name__} cannot be built: {error}.") from None


def is_built_in(value: Any) -> bool:
    """Return whether `deserialize_component` can rebuild `value` without the user's code."""
    if isinstance(value, Component) and not get_component_id(type(value)):
        return False
    if isinstance(value, Component | tuple):
        return all(map(is_built_in, get_settings(value).values()))
    return is_plain_value(value)


def iter_components(value: Any) -> Iterator[Component]:
    """Yield `value`, if it is a component, and every component nested in it."""
    if isinstance(value, Component):
        yield value
    if isinstance(value, Component | tuple):
        for child in get_settings(value).values():
            yield from iter_components(child)


def matches_structure(data: Any, value: Any) -> bool:
    """Return whether `data`, which may omit settings, names only the components of `value`."""
    if isinstance(data, list):
        is_same_length = isinstance(value, tuple) and len(data) == len(value)
        return is_same_length and all(map(matches_structure, data, value, strict=True))
    if not isinstance(value, Component):
        return not (isinstance(data, dict) and TYPE_KEY in data)
    if not isinstance(data, dict) or data.get(TYPE_KEY) not in (None, get_type_name(value)):
        return False
    settings = get_settings(value)
    return all(matches_structure(data[name], settings[name]) for name in settings.keys() & data)


def get_settings(value: Any) -> dict[str, Any]:
    """Return a component's fields, or a tuple's items by index."""
    if isinstance(value, tuple):
        return {str(index): item for index, item in enumerate(value)}
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def parse_none(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == _NONE else value


def is_plain_value(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | None) or getattr(value, "shape", 0) == ()


def get_type_name(component: Component) -> str:
    return get_component_id(type(component)) or type(component).__name__
