"""Delivery of metrics records to `metrics.jsonl`, TensorBoard, the callback and the result."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outrider.storage import files
from outrider.storage.run_directory import RunDirectory

type MetricsRecord = dict[str, Any]
type MetricsCallback = Callable[[MetricsRecord], Any]

# A record is logged once either value has grown by its factor, so long runs log less often.
_MIN_GROWTH_FACTORS = {"seconds": 1.005, "steps": 1.2}


class MetricsLogger:
    def __init__(
        self, run_directory: RunDirectory | None, callback: MetricsCallback | None
    ) -> None:
        self.records: list[MetricsRecord] = []
        self._run_directory, self._callback = run_directory, callback
        self._tensorboard: _TensorBoardWriter | None = None
        self._pending_record: MetricsRecord | None = None

    def truncate_log(self, byte_count: int) -> None:
        """Resume from a checkpoint at which the metrics file had `byte_count` bytes."""
        assert self._run_directory
        self._run_directory.truncate_metrics(byte_count)
        self.records = self._run_directory.read_metrics()

    def log_record(self, record: MetricsRecord) -> None:
        self._pending_record = record
        last_record = self.records[-1] if self.records else None
        if not last_record or any(
            record[key] >= factor * last_record[key] for key, factor in _MIN_GROWTH_FACTORS.items()
        ):
            self.flush()

    def flush(self) -> None:
        """Log the pending record, regardless of `_MIN_GROWTH_FACTORS`."""
        if (record := self._pending_record) is None:
            return
        if self._run_directory:
            self._run_directory.append_metrics(record)
            with files.translate_write_errors(self._run_directory.tensorboard_directory):
                start_step = self.records[-1]["steps"] + 1 if self.records else 0
                self._tensorboard = self._tensorboard or _TensorBoardWriter(
                    self._run_directory.tensorboard_directory, start_step
                )
                self._tensorboard.write_record(record)
        self.records.append(record)
        self._pending_record = None
        if self._callback:
            self._callback({name: value for name, value in record.items() if value is not None})

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()


class _TensorBoardWriter:
    """Writes events synchronously, because `SummaryWriter`'s thread hangs on a full disk.

    The session start event makes TensorBoard discard earlier files' events from `start_step` on.
    """

    def __init__(self, directory: Path, start_step: int) -> None:
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        directory.mkdir(exist_ok=True)
        path = directory.absolute() / f"events.out.tfevents.{time.time():.6f}.outrider"
        self._file, self._event_class = RecordWriter(str(path)), Event
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=start_step, session_log=SessionLog(status=SessionLog.START))

    def write_record(self, record: MetricsRecord) -> None:
        scalars = {
            name: value for name, value in record.items() if value is not None and name != "steps"
        }
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._write_event(step=record["steps"], summary={"value": values})
        self._file._writer.flush()  # `RecordWriter.flush` would also block on fsync

    def close(self) -> None:
        with files.translate_write_errors(Path(self._file.path)):
            self._file.close()

    def _write_event(self, **fields: Any) -> None:
        self._file.write(self._event_class(wall_time=time.time(), **fields).SerializeToString())
