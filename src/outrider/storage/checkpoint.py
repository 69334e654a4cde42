"""Pytrees as safetensors files, with a JSON header and checksums. Nothing is ever unpickled."""

import copy
import dataclasses
import json
import os
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
import safetensors
import safetensors.numpy

from outrider.core.errors import OutriderError
from outrider.storage import migrations
from outrider.storage.files import (
    FORMAT_VERSION,
    check_format_version,
    make_damaged_file_error,
    write_atomically,
)

# A larger array of zeros, such as an empty replay buffer, is stored as its shape and dtype.
_MAX_STORED_ZERO_BYTES = 2**22


def get_named_leaves(tree: Any) -> dict[str, Any]:
    """Return the leaves of `tree` in order, under the names that they have in a file."""
    return {_format_key_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def save_arrays(path: str | os.PathLike[str], kind: str, tree: Any, header: dict[str, Any]) -> None:
    arrays, zeros = {}, {}
    for name, leaf in get_named_leaves(tree).items():
        array = np.require(leaf, requirements="C")
        if array.nbytes > _MAX_STORED_ZERO_BYTES and not array.view(bool).any():
            zeros[name] = array.shape, array.dtype.name
        else:
            arrays[name] = array
    checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
    header = {**header, "format": FORMAT_VERSION, "kind": kind}
    metadata = {"outrider": json.dumps({**header, "zeros": zeros, "checksums": checksums})}
    with write_atomically(Path(path).expanduser()) as temporary_path:
        safetensors.numpy.save_file(arrays, temporary_path, metadata)


class CheckpointReader:
    """Reads a file that `save_arrays` wrote, in any released format.

    Arrays are read and verified on demand, until `close` is called.
    """

    def __init__(self, path: str | os.PathLike[str], kind: str | None = None) -> None:
        self._path = path = Path(path).expanduser()
        self._prefix, self._exit_stack = "", ExitStack()
        try:
            self._file = self._exit_stack.enter_context(safetensors.safe_open(path, "numpy"))
            header = dict(json.loads(self._file.metadata()["outrider"]))
            check_format_version(header.get("format"), path)
            self._is_format_1 = header["format"] == 1
            self._zeros = dict(header.pop("zeros", {}))
            self._checksums = None if self._is_format_1 else dict(header.pop("checksums"))
            self._stored_names = {name: name for name in (*self._file.keys(), *self._zeros)}
            if self._is_format_1:
                header = migrations.migrate_header(header)
                self._stored_names = migrations.migrate_array_names(header, self._stored_names)
        except FileNotFoundError:
            raise OutriderError(f"{path} does not exist.") from None
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise make_damaged_file_error(path, error) from None
        if kind not in (None, header.get("kind")):
            raise OutriderError(f"{path} is a {header.get('kind')} file, not a {kind} file.")
        self.header: dict[str, Any] = header

    def close(self) -> None:
        self._exit_stack.close()

    def get_subtree(self, name: str) -> CheckpointReader:
        subtree = copy.copy(self)
        subtree._prefix += f"{name}."
        return subtree

    def has_subtree(self, name: str) -> bool:
        return any(key.startswith(f"{self._prefix}{name}.") for key in self._stored_names)

    def read_arrays(self, name: str, template: Any = 0) -> Any:
        """Return the array `name`, or a tree of arrays like `template`, in their stored shapes."""
        return jax.tree.map_with_path(
            lambda path, _: self._read_array(
                f"{name}.{self._get_name(template, path)}".rstrip(".")
            ),
            template,
        )

    def read_scalars[Record](self, name: str, record_class: type[Record]) -> Record:
        """Return a dataclass of numbers that was stored as `dataclasses.asdict`."""
        fields = dataclasses.fields(cast(Any, record_class))
        return record_class(**{x.name: self._read_array(f"{name}.{x.name}").item() for x in fields})

    def read_like[Tree](self, template: Tree) -> Tree:
        """Return arrays with the structure, shapes and dtypes of `template`.

        A leaf whose first axis is empty accepts any length on that axis.
        """

        def read_leaf(path: Any, leaf: Any) -> np.ndarray:
            array = self._read_array(name := self._get_name(template, path))
            axis = int(leaf.shape[:1] == (0,))
            if (array.shape[axis:], array.dtype) != (leaf.shape[axis:], leaf.dtype):
                raise self._make_missing_array_error(f"{name} of shape {leaf.shape}")
            return array

        tree: Tree = jax.tree.map_with_path(read_leaf, template)
        return tree

    def _get_name(self, template: Any, path: Any) -> str:
        if self._is_format_1:
            return migrations.get_format_1_name(template, path)
        return _format_key_path(path)

    def _read_array(self, name: str) -> np.ndarray:
        if (stored_name := self._stored_names.get(self._prefix + name)) is None:
            raise self._make_missing_array_error(name)
        if isinstance(stored_name, migrations.ArrayElement):
            return np.asarray(self._file.get_tensor(stored_name.array_name)[stored_name.position])
        if stored_name in self._zeros:
            return np.zeros(*self._zeros[stored_name])
        array = np.require(self._file.get_tensor(stored_name), requirements="W")
        checksums = self._checksums
        if checksums is not None and zlib.crc32(array.data) != checksums.get(stored_name):
            raise make_damaged_file_error(self._path, f"{stored_name} does not match its checksum.")
        return array

    def _make_missing_array_error(self, description: str) -> OutriderError:
        return OutriderError(
            f"{self._path} does not match these settings: it has no array "
            f"{self._prefix}{description}."
        )


def _format_key_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
