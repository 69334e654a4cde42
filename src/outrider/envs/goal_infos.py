"""Storage of step infos in replay, so that HER can pass them to `compute_reward`.

A JAX environment's info has a fixed structure and uses one field per array. A Gymnasium
environment's info may differ between steps, and is stored as JSON in one byte field.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.spaces import ArraySpec, KeyPath, make_extra_field, unflatten_paths
from outrider.core.types import INFO_KEY_PREFIX, Observation

_SPARE_BYTES = 256  # for entries that the first step's info lacks
_OMITTED_KEY, _ARRAY_KEY = "@omitted", "@array"


def make_json_field(info: Mapping[str, Any], read_keys: set[str]) -> ArraySpec:
    """Return a byte field that fits `read_keys` at their longest encoding, plus `_SPARE_BYTES`."""
    size = _SPARE_BYTES
    for key in read_keys & info.keys():
        if (entry := _encode_entry(key, info[key])) is None:
            raise _make_omitted_error(key)
        size += len(entry) + 24 * (1 + entry.count(b","))
    return make_extra_field(INFO_KEY_PREFIX, np.zeros(size, np.uint8))


def make_array_fields(info: Mapping[str, Any], path: KeyPath = ()) -> Iterator[ArraySpec]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from make_array_fields(value, (*path, key))
        else:
            first, *rest = (*path, key)
            yield make_extra_field(f"{INFO_KEY_PREFIX}{first}", np.asarray(value), tuple(rest))


@dataclass(frozen=True)
class InfoReader:
    """Reads one field from an info. A missing entry, as after a reset, reads as 0."""

    field: ArraySpec

    def __call__(self, observation: Any, info: dict[str, Any]) -> Any:
        if self.field.name == INFO_KEY_PREFIX:
            return np.frombuffer(_encode_info(info, self.field.size).ljust(self.field.size), "u1")
        value: Any = info
        for key in _get_info_path(self.field):
            value = value.get(key, 0) if isinstance(value, Mapping) else 0
        return value


def restore_info(fields: tuple[ArraySpec, ...], arrays: Observation) -> dict[str, Any]:
    """Reconstruct one step's info from `arrays`, which holds its row of each of `fields`."""
    if INFO_KEY_PREFIX in arrays:
        text = bytes(arrays[INFO_KEY_PREFIX]).strip(b" \0") or b"{}"
        return _RestoredInfo(json.loads(text, object_hook=_decode_array))
    entries = [(_get_info_path(field), arrays[field.name]) for field in fields]
    return unflatten_paths(entries) if entries else {}


class _RestoredInfo(dict[str, Any]):
    """Raises on access to an entry that could not be stored, to prevent an incorrect reward."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._omitted_keys = entries.pop(_OMITTED_KEY, ())
        super().__init__(entries)

    def __contains__(self, key: object) -> bool:
        if key in self._omitted_keys:
            raise _make_omitted_error(str(key))
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return super().__getitem__(key) if key in self else default


def _encode_info(info: Mapping[str, Any], size: int) -> bytes:
    """Encode `info` as at most `size` bytes of JSON.

    The longest entries are omitted first, and only their keys are recorded.
    """
    encoded = {
        key: None if getattr(value, "size", 0) > size else _encode_entry(key, value)
        for key, value in info.items()
    }
    omitted_keys = [key for key, entry in encoded.items() if entry is None]
    retained = sorted(
        ((entry, key) for key, entry in encoded.items() if entry), key=lambda pair: len(pair[0])
    )
    while True:
        entries = [entry for entry, _ in retained]
        entries += [_encode_entry(_OMITTED_KEY, omitted_keys) or b""] if omitted_keys else []
        if len(text := b"{" + b",".join(entries) + b"}") <= size:
            return text
        if not retained:
            raise OutriderError(
                f"A step's info has {len(info)} entries, whose keys do not fit the {size} bytes "
                "that HER stores for compute_reward. Remove the entries that it does not read."
            )
        omitted_keys.append(retained.pop()[1])


def _encode_entry(key: str, value: Any) -> bytes | None:
    try:
        return json.dumps({key: value}, default=_encode_array, separators=(",", ":"))[1:-1].encode()
    except TypeError, ValueError:
        return None


def _encode_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(type(value))
    return {_ARRAY_KEY: [value.tolist(), value.dtype.str]} if value.ndim else value.item()


def _decode_array(entries: dict[str, Any]) -> Any:
    return np.array(*entries[_ARRAY_KEY]) if _ARRAY_KEY in entries else entries


def _get_info_path(field: ArraySpec) -> KeyPath:
    return (str(field.path[0]).removeprefix(INFO_KEY_PREFIX), *field.path[1:])


def _make_omitted_error(key: str) -> OutriderError:
    return OutriderError(
        f"compute_reward or compute_terminated reads info[{key!r}], which HER cannot store. "
        "Use numbers, strings, arrays, or lists or dictionaries of those. If it exceeds "
        f"{_SPARE_BYTES} bytes as JSON, put it in every step's info."
    )
