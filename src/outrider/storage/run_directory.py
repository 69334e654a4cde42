"""The run directory: its file paths, lock, and readers and writers."""

import json
import shlex
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from outrider.core.errors import OutriderError
from outrider.storage import checkpoint, files
from outrider.storage.visit_map import VisitMap


class RunDirectory:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.given_path = Path(path).expanduser()  # for messages and results
        self.path = self.given_path.absolute()  # an environment may change the working directory
        self.config_path = self.path / "settings.toml"
        self.metrics_path = self.path / "metrics.jsonl"
        self.result_path = self.path / "result.json"
        self.policy_path = self.path / "policy.safetensors"
        self.checkpoint_path = self.path / "checkpoint.safetensors"
        self.search_result_path = self.path / "found.json"
        self.visit_map_path = self.path / "visits.safetensors"
        self.tensorboard_directory = self.path / "tensorboard"
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False)

    def check_unused(self) -> None:
        is_resumable_search = self.search_result_path.exists() and self.checkpoint_path.exists()
        if self.config_path.exists() or is_resumable_search:
            raise OutriderError(
                f"{self.given_path} already holds a run, and was not modified. Choose another "
                "directory, or continue the run with: "
                f"outrider resume {shlex.quote(str(self.given_path))}"
            )
        output_paths = (
            self.metrics_path,
            self.result_path,
            self.policy_path,
            self.checkpoint_path,
            self.search_result_path,
            self.visit_map_path,
        )
        if self.path.is_file() or any(file.exists() for file in output_paths):
            raise OutriderError(
                f"A run in {self.path} would overwrite files. Choose another directory."
            )

    def lock_for_new_run(self) -> None:
        """Acquire the lock and check that the directory is unused, unless already locked."""
        if not self._lock.is_locked:
            self.acquire_lock()
            self.check_unused()

    def acquire_lock(self) -> None:
        """Create the directory and take exclusive write access until `release_lock`."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise OutriderError(f"Another process is running in {self.path}.") from None
        except OSError as error:
            raise OutriderError(f"Cannot write to {self.path}: {error}") from None

    def release_lock(self) -> None:
        self._lock.release()

    @property
    def has_no_outputs(self) -> bool:
        """Whether the run stopped after writing its settings but before its first checkpoint."""
        paths = self.checkpoint_path, self.metrics_path, self.policy_path, self.result_path
        return not any(path.exists() for path in paths)

    def append_metrics(self, record: dict[str, Any]) -> None:
        with (
            files.translate_write_errors(self.metrics_path),
            self.metrics_path.open("a", encoding="utf-8") as file,
        ):
            file.write(json.dumps(record) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return all records, ignoring a partially written last line."""
        if not self.metrics_path.exists():
            return []
        lines = self.metrics_path.read_bytes().split(b"\n")[:-1]
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise OutriderError(f"{self.metrics_path} is corrupt: {error}") from None

    def get_metrics_size(self) -> int:
        return self.metrics_path.stat().st_size if self.metrics_path.exists() else 0

    def truncate_metrics(self, byte_count: int) -> None:
        """Drop the records written after the checkpoint, because those steps will be repeated."""
        if self.get_metrics_size() > byte_count:
            with self.metrics_path.open("r+b") as file:
                file.truncate(byte_count)

    def read_checkpoint_kind(self) -> str | None:
        """Return the `kind` in the checkpoint's header, or None if there is no checkpoint."""
        if not self.checkpoint_path.is_file():
            return None
        with closing(checkpoint.CheckpointReader(self.checkpoint_path)) as reader:
            return str(reader.header.get("kind"))

    def read_result(self) -> dict[str, Any] | None:
        return files.read_json(self.result_path) if self.result_path.exists() else None

    def read_search_result(self) -> dict[str, Any] | None:
        path = self.search_result_path
        return files.read_json(path) if path.exists() else None

    def write_visit_map(self, visit_map: VisitMap) -> None:
        fields = visit_map._asdict()
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        header = {name: value for name, value in fields.items() if name not in arrays}
        checkpoint.save_arrays(self.visit_map_path, "map", arrays, header)

    def read_visit_map(self) -> VisitMap | None:
        if not self.visit_map_path.exists():
            return None
        with closing(checkpoint.CheckpointReader(self.visit_map_path, "map")) as reader:
            header, names = reader.header, VisitMap._fields
            values = [
                header[name] if name in header else reader.read_arrays(name) for name in names
            ]
        return VisitMap(*values)
