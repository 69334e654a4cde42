"""Import of the user's files and modules, and lookup of functions in them."""

import ast
import contextlib
import importlib
import inspect
import itertools
import runpy
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from outrider.core.errors import OutriderError, make_unknown_name_error


def load_file_function(name: str) -> Callable[..., Any] | None:
    """Return the function that `file.py:function` names, or None for any other kind of name."""
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        return None
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise OutriderError(f"There is no file {file!r}.")
    depth = _get_package_depth(path)
    # Make sibling modules importable, as for a script, and the enclosing package too.
    _extend_import_path(path.parent, path.parents[depth], Path.cwd())
    module_name = ".".join([*path.parts[-1 - depth : -1], "outrider_environment"])
    with _guard_import(file):
        namespace = runpy.run_path(str(path), run_name=module_name)
    functions = {key: value for key, value in namespace.items() if callable(value)}
    if attribute not in functions:
        raise make_unknown_name_error(f"function in {file}", attribute, functions)
    return functions[attribute]


def import_user_module(name: str, purpose: str) -> ModuleType:
    """Import `name`, adding the working directory to `sys.path`, which a console script lacks."""
    _extend_import_path(Path.cwd())
    try:
        with _guard_import(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise OutriderError(f"Cannot import {name!r} for {purpose}: {error}.") from None


def hash_source(env: Any) -> int | None:
    """Return a CRC-32 of the file that `env` names, or of a function's or class's source."""
    try:
        if not isinstance(env, str):
            return zlib.crc32(inspect.getsource(env).encode())
        file = env.rpartition(":")[0]
        return zlib.crc32(Path(file).expanduser().read_bytes()) if file.endswith(".py") else None
    except OSError, TypeError:
        return None


def _get_package_depth(path: Path) -> int:
    """Count the parent packages of `path`, from `__init__.py` files or relative import levels."""
    parents = path.parents[:-1]
    package_directories = itertools.takewhile(
        lambda parent: (parent / "__init__.py").exists(), parents
    )
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    levels = [node.level for node in nodes if isinstance(node, ast.ImportFrom)]
    return min(max([len([*package_directories]), *levels]), len(parents))


def _extend_import_path(*directories: Path) -> None:
    sys.path += [entry for entry in dict.fromkeys(map(str, directories)) if entry not in sys.path]


@contextlib.contextmanager
def _guard_import(name: str) -> Iterator[None]:
    """Hide `sys.argv` during an import, so that module-level argument parsing uses its defaults."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except SystemExit as error:
        raise OutriderError(
            f"{name} called sys.exit({error.code!r}) as it was imported. Move its argument parsing "
            'and its main program under `if __name__ == "__main__":`, and pass values to the '
            "environment with env_kwargs."
        ) from None
    finally:
        sys.argv = arguments
