"""Atomic file writes, and versioned JSON files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from outrider.core.errors import OutriderError

FORMAT_VERSION = 2


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` once it is complete on disk."""
    # A directory, because safetensors creates temporary files that a killed process would leave.
    temporary_directory = path.with_name(f".{path.name}.partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    try:
        with translate_write_errors(path):
            temporary_directory.mkdir()
            yield (temporary_path := temporary_directory / path.name)
            temporary_path.chmod(temporary_directory.stat().st_mode & 0o666)  # apply the umask
            _sync_to_disk(temporary_path, os.O_RDWR)
            temporary_path.replace(path)
        with suppress(OSError):  # not every system can fsync a directory
            _sync_to_disk(path.parent, os.O_RDONLY)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise OutriderError(
            f"Could not write {path}: {error}. Previously saved files are intact."
        ) from error


def check_format_version(version: Any, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise OutriderError(
            f"{path} has format {version!r}, and this release of Outrider reads formats 1 to "
            f"{FORMAT_VERSION}."
        )


def make_damaged_file_error(path: Path, cause: object) -> OutriderError:
    return OutriderError(f"{path} is damaged or is not an Outrider file: {cause}")


def to_json_values(data: dict[str, Any]) -> dict[str, Any]:
    """Return `data` with arrays and tuples converted to lists."""
    return dict(json.loads(json.dumps(data, default=lambda value: np.asarray(value).tolist())))


def write_json(path: Path, data: dict[str, Any], indent: int | None = 2) -> None:
    text = json.dumps({"format": FORMAT_VERSION, **data}, indent=indent)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    return read_versioned_json(path)[0]


def read_versioned_json(path: Path) -> tuple[dict[str, Any], int]:
    """Return the file's contents and its format version."""
    try:
        data = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise make_damaged_file_error(path, error) from None
    check_format_version(version := data.pop("format", None), path)
    return data, version


def _sync_to_disk(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
