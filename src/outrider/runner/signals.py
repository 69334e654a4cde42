"""Handling of SIGINT, SIGTERM and SIGHUP: never dropped, and deferred while a run can be saved."""

import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from outrider.core.deadline import get_deadline
from outrider.core.errors import OutriderError
from outrider.core.subprocess_call import STOP_SIGNALS

_DUPLICATE_SIGNAL_SECONDS = 1.0  # launchers forward signals that the process also receives
_GRACE_SECONDS = 2.0  # for the current rollout to finish before it is aborted
_RETRY_SECONDS, _IMPORT_TIMEOUT_SECONDS = 0.05, 5.0


class DeferredSignals:
    """Turns a stop signal into `KeyboardInterrupt`, and re-raises the signal when the block exits.

    The exception is delayed during an import, which it could leave incomplete, and is raised again
    if a finalizer swallows it. After `defer`, a signal only sets `pending_signal`, and a second
    Ctrl-C raises immediately.
    """

    def __init__(self) -> None:
        self.pending_signal: int | None = None
        self._is_deferred = self._has_raised = False
        self._signal_time = 0.0
        self._previous_handlers: dict[int, Any] = {}
        self._retry_timer: threading.Timer | None = None

    def __enter__(self) -> DeferredSignals:
        if threading.current_thread() is threading.main_thread():
            self._unraisable_hook, sys.unraisablehook = sys.unraisablehook, self._handle_unraisable
            for signal_number in STOP_SIGNALS:
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signal_number] = signal.signal(
                        signal_number, self._handle_signal
                    )
        return self

    def __exit__(self, error_type: object, error: object, error_traceback: object) -> None:
        self._is_deferred = True
        if self._retry_timer:
            self._retry_timer.cancel()
        if sys.unraisablehook == self._handle_unraisable:
            sys.unraisablehook = self._unraisable_hook
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())
        if self.pending_signal and not isinstance(error, OutriderError):
            signal.raise_signal(self.pending_signal)
            raise KeyboardInterrupt  # a user-installed handler consumed the signal

    def defer(self) -> None:
        if self.pending_signal:
            raise KeyboardInterrupt
        self._is_deferred = True

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self.pending_signal is None:
            self.pending_signal, self._signal_time = signal_number, time.monotonic()
            get_deadline().cancel(_GRACE_SECONDS if self._is_deferred else 0.0)
        elapsed_seconds = time.monotonic() - self._signal_time
        if self._is_deferred or self._has_raised:
            if signal_number == signal.SIGINT and elapsed_seconds > _DUPLICATE_SIGNAL_SECONDS:
                raise KeyboardInterrupt
        elif elapsed_seconds < _IMPORT_TIMEOUT_SECONDS and _is_importing(frame):
            self._schedule_retry()
        else:
            self._has_raised = True
            raise KeyboardInterrupt

    def _handle_unraisable(self, unraisable: Any) -> None:
        if self.pending_signal and unraisable.exc_type is KeyboardInterrupt:
            self._has_raised = False
            self._schedule_retry()
        else:
            self._unraisable_hook(unraisable)

    def _schedule_retry(self) -> None:
        self._retry_timer = threading.Timer(
            _RETRY_SECONDS, signal.raise_signal, [self.pending_signal]
        )
        self._retry_timer.daemon = True
        self._retry_timer.start()


def _is_importing(frame: FrameType | None) -> bool:
    filenames = (stack_frame.f_code.co_filename for stack_frame, _ in traceback.walk_stack(frame))
    return any(filename.startswith("<frozen importlib") for filename in filenames)
