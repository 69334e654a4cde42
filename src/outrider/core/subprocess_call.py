"""Subprocesses, whose crash or hang does not affect the caller."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import psutil
from loky.backend import get_context

from outrider.core.deadline import get_deadline
from outrider.core.errors import OutriderError, format_error

STOP_SIGNALS = [
    member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
# For processes that share cores: contention between BLAS threads makes them several times slower.
SINGLE_THREAD_BLAS_VARIABLES = {"OPENBLAS_NUM_THREADS": "1"}
_POLL_SECONDS = 0.25


class Subprocess:
    """A process that runs `target(pipe, *arguments)`, and the parent's end of that pipe.

    Loky starts it because, unlike `multiprocessing`, it does not rerun the user's script. The child
    sends (result, error message or None) pairs. `name` is the subject of error messages.
    """

    def __init__(
        self, name: str, target: Callable[..., None], *arguments: Any, **process_options: Any
    ) -> None:
        context = get_context("loky")
        self.name = name
        self.pipe, child_pipe = context.Pipe()
        self._process = context.Process(
            target=target, args=(child_pipe, *arguments), **process_options
        )
        self._process.start()
        child_pipe.close()

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports why the process exited
            self.pipe.send(message)

    def receive(self, timeout_seconds: float = math.inf) -> Any:
        """Wait for the next result. Raise `OutriderError` on a timeout, crash or exception."""
        # Poll in short intervals, so that time spent suspended counts as only one interval.
        elapsed_seconds = 0.0
        while not self.pipe.poll(_POLL_SECONDS):
            get_deadline().check()
            if (elapsed_seconds := elapsed_seconds + _POLL_SECONDS) >= timeout_seconds:
                raise self._make_timeout_error(timeout_seconds)
        try:
            result, error_message = self.pipe.recv()
        except EOFError, OSError:
            self._process.join(5)
            raise OutriderError(
                f"{self.name} ended with exit code {self._process.exitcode}."
            ) from None
        if error_message:
            raise OutriderError(error_message)
        return result

    def close(self, grace_seconds: float = 1.0) -> None:
        """Close the pipe, and kill the process tree if it is alive after `grace_seconds`."""
        self.pipe.close()
        self._process.join(grace_seconds)
        if self._process.is_alive():
            kill_process_tree(self._process.pid)
            self._process.join(1)

    def _make_timeout_error(self, timeout_seconds: float) -> OutriderError:
        return OutriderError(f"{self.name} timed out after {timeout_seconds:.0f} s.")


class SubprocessCall(Subprocess):
    """A function call in a subprocess, which gets SIGTERM on `close` or when its parent exits."""

    def __init__(
        self, function: Callable[[], Any], environment_variables: Mapping[str, str] | None = None
    ) -> None:
        variables = dict(environment_variables or {})
        super().__init__(
            "The subprocess", _run_in_child, cloudpickle.dumps(function), env=variables
        )

    def get_result(self, timeout_seconds: float = math.inf) -> Any:
        """Wait for the function's return value."""
        return self.receive(timeout_seconds)


def kill_process_tree(process_id: int) -> None:
    """Kill the child process `process_id` and all its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(process_id)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def exit_with_parent(parent_pid: int) -> None:
    """Process pool initializer: exit the worker when its parent exits, even by SIGKILL."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent shuts down the pool
    threading.Thread(target=poll_parent, daemon=True).start()


def _run_in_child(pipe: Any, pickled_function: bytes) -> None:
    def terminate_on_close() -> None:
        with contextlib.suppress(EOFError, OSError):
            pipe.recv()
        os.kill(os.getpid(), signal.SIGTERM)

    os.dup2(2, 1)  # environments print, and stdout is reserved for the parent's result
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent calls `close`
    threading.Thread(target=terminate_on_close, daemon=True).start()
    response: tuple[Any, str | None]
    try:
        response = cloudpickle.loads(pickled_function)(), None
    except (Exception, SystemExit) as error:
        response = None, format_error(error)
    with contextlib.suppress(OSError):
        pipe.send(response)
