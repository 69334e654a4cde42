"""Copy docs/ to build/docs/, and append the generated sections to the reference pages there."""

import dataclasses
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docstring_parser

from outrider.config.component_ids import COMPONENT_PATHS, get_component_class, get_component_id
from outrider.config.run_config import RunConfig
from outrider.core.frame_preprocessing import FrameConfig
from outrider.core.interfaces import Component

ROOT = Path(__file__).resolve().parent.parent
STANDALONE_PACKAGES = tuple(
    f"outrider.{name}"
    for name in ("bandits", "curricula", "planning", "programs", "skills", "teams", "transfer")
)
PUBLIC_MODULES = ("outrider", "outrider.parts", *STANDALONE_PACKAGES, "outrider.wrappers")


def get_public_objects(module_name: str) -> dict[str, Any]:
    """Return the module's exported functions, then its exported classes, by name."""
    module = importlib.import_module(module_name)
    exports = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {
        name: value
        for has_kind in (inspect.isfunction, inspect.isclass)
        for name, value in exports.items()
        if has_kind(value)
    }


def get_settings_classes() -> dict[str, dict[str, type]]:
    """Return each class that holds settings, by section title and then by heading."""
    components = [get_component_class(name) for name in COMPONENT_PATHS]
    for package in STANDALONE_PACKAGES:
        importlib.import_module(package)
    standalone_classes = {
        cls.__name__: cls
        for cls in _iter_subclasses(Component)
        if cls.__module__.startswith(STANDALONE_PACKAGES)
        and cls not in components
        and dataclasses.fields(cls)
    }
    sections = {"Run settings": {"Top level": RunConfig, "pixels": FrameConfig}}
    for cls in components:
        sections.setdefault(cls.__module__.split(".")[1], {})[cls.__name__] = cls
    return sections | {"Standalone APIs": dict(sorted(standalone_classes.items()))}


def get_descriptions(documented: Any) -> dict[str, str]:
    """Return the `Args:` and `Attributes:` entries of a function, or of a class and its bases."""
    owners = reversed(documented.__mro__) if inspect.isclass(documented) else [documented]
    return {
        name.strip("* "): " ".join(entry.description.split())
        for owner in owners
        if owner.__module__.startswith("outrider")
        for entry in _parse_docstring(owner).params
        for name in entry.arg_name.split(",")
        if entry.description
    }


def render_settings() -> Iterator[str]:
    for title, classes in get_settings_classes().items():
        yield f"## {title[0].upper()}{title[1:].replace('_', '-')}"
        for heading, cls in classes.items():
            yield f"### {heading}"
            yield _parse_docstring(cls).short_description or ""
            if component_id := get_component_id(cls):
                yield f'`type = "{component_id}"`'
            yield _render_settings_table(cls) if dataclasses.fields(cls) else "It has no settings."


def render_api() -> Iterator[str]:
    for module_name in PUBLIC_MODULES:
        yield f"## {module_name}"
        for name, value in get_public_objects(module_name).items():
            # A built-in component's methods are those of its interface.
            has_members = module_name != "outrider.parts" or not get_component_id(value)
            yield _render_directive(f"{value.__module__}.{value.__qualname__}", name, has_members)
    yield _render_directive("outrider.wrappers.sb3.VecBonus", "sb3.VecBonus", False)


def render_commands() -> Iterator[str]:
    from outrider.cli.main import _COMMANDS

    for name in _COMMANDS:
        command = [sys.executable, "-m", "outrider", name, "--help"]
        environment = os.environ | {"COLUMNS": "88"}
        help_text = subprocess.check_output(command, encoding="utf-8", env=environment)
        # Remove the box-drawing characters, which not every font aligns.
        help_text = re.sub(r"(?m)^╭─ (.*?) ─*╮$", r"\1:", help_text)
        help_text = re.sub(r"(?m)^╰─*╯$| *│$", "", help_text).replace("│", " ")
        yield f"## outrider {name}\n\n```text\n{help_text.strip()}\n```"


def _render_directive(path: str, heading: str, has_members: bool) -> str:
    options = {"heading": heading, "toc_label": heading}
    options |= {} if has_members else {"members": "false"}
    lines = (f"      {name}: {value}" for name, value in options.items())
    return "\n".join([f"::: {path}", "    options:", *lines])


def _render_settings_table(cls: type) -> str:
    descriptions = get_descriptions(cls)
    hints = typing.get_type_hints(cls, include_extras=True)
    rows = ["| Setting | Type | Default | Description |", "|---|---|---|---|"]
    for field in dataclasses.fields(cls):
        type_text = _format_type(hints[field.name])
        description = descriptions[field.name].replace("|", r"\|")
        rows.append(f"| `{field.name}` | {type_text} | {_format_default(field)} | {description} |")
    return "\n".join(rows)


def _format_type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, typing.TypeAliasType):
        return _format_type(hint.__value__)
    if origin is typing.Annotated:
        return str(arguments[1].description)
    if origin is typing.Literal:
        return " or ".join(f"`{value!r}`" for value in arguments)
    if origin is typing.Union:
        return " or ".join(map(_format_type, arguments))
    if origin is tuple:
        return f"a tuple of {_format_type(arguments[0])}"
    return "`None`" if hint is type(None) else f"`{hint.__name__}`"


def _format_default(field: dataclasses.Field[Any]) -> str:
    default = field.default_factory() if callable(field.default_factory) else field.default
    return "Required" if default is dataclasses.MISSING else f"`{' '.join(repr(default).split())}`"


def _parse_docstring(documented: Any) -> docstring_parser.Docstring:
    return docstring_parser.parse(documented.__doc__ or "", docstring_parser.Style.GOOGLE)


def _iter_subclasses(cls: type) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def main() -> None:
    output_directory = ROOT / "build/docs"
    shutil.rmtree(output_directory, ignore_errors=True)
    shutil.copytree(ROOT / "docs", output_directory)
    pages = {"api": render_api, "cli": render_commands, "settings": render_settings}
    for name, render_sections in pages.items():
        path = output_directory / f"reference/{name}.md"
        path.write_text("\n\n".join([path.read_text("utf-8"), *render_sections()]) + "\n", "utf-8")


if __name__ == "__main__":
    main()
