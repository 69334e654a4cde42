"""The request protocol of environment workers, shared by subprocesses and Ray actors."""

import time
from typing import Any, NamedTuple

from outrider.core.deadline import Deadline, DeadlineExceeded
from outrider.core.errors import SnapshotError
from outrider.envs.masks import UndeclaredMaskError
from outrider.envs.vector.base import SyncVectorEnv


class Request(NamedTuple):
    method: str  # name of a `SyncVectorEnv` method
    arguments: tuple[Any, ...]
    remaining_seconds: float  # until the caller's deadline


class RequestServer:
    def __init__(self, envs: SyncVectorEnv, deadline: Deadline) -> None:
        self._envs, self._deadline = envs, deadline
        self._load_error: BaseException | None = None

    def handle_request(self, request: Request) -> Any:
        """Return the result, or a recoverable exception for the caller to raise.

        Callers do not wait for a `load`, so its error is the response to the next request of
        another method. A `reset` discards the error.
        """
        if self._load_error and request.method != "load":
            error, self._load_error = self._load_error, None
            if request.method != "reset":
                return error
        try:
            with self._deadline.limit(time.perf_counter() + request.remaining_seconds):
                return getattr(self._envs, request.method)(*request.arguments)
        except (DeadlineExceeded, SnapshotError, UndeclaredMaskError) as error:
            self._load_error = error if request.method == "load" else None
            return error
