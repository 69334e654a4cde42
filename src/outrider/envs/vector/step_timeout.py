"""Timeouts for an environment's `step`, `reset` and construction, reported with a stack trace.

A call that runs past the deadline's `hard_time` is interrupted in the same way.

A watchdog thread polls the main thread's stack every 0.5 s, so steps have no overhead. It counts
polls instead of wall time, so that suspending the process does not cause a timeout.
"""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from outrider.core.deadline import DeadlineExceeded, get_deadline
from outrider.core.errors import OutriderError
from outrider.envs import instances

DEFAULT_STEP_TIMEOUT_SECONDS = 60.0
# A reset or a construction may load a whole level, so it gets a longer timeout.
TIMEOUT_FACTORS = {"step": 1, "reset": 10, "construct": 10}


@contextmanager
def enforce_step_timeout(step_timeout_seconds: float) -> Iterator[None]:
    """Interrupt an environment call that exceeds `step_timeout_seconds * TIMEOUT_FACTORS[call]`.

    Does nothing off the main thread, on Windows, or if SIGALRM already has a handler.
    """
    main_thread = threading.main_thread()
    alarm = getattr(signal, "SIGALRM", None)
    if not alarm or threading.current_thread() is not main_thread or signal.getsignal(alarm):
        yield
        return
    stop_event = threading.Event()
    poll_seconds = min(0.5, step_timeout_seconds / 4)
    thread_id = threading.get_ident()
    deadline = get_deadline()

    def poll_main_thread() -> None:
        previous_call, elapsed_seconds = None, 0.0
        while not stop_event.wait(poll_seconds):
            call = _find_active_call(sys._current_frames().get(thread_id))
            elapsed_seconds = elapsed_seconds + poll_seconds if call is previous_call else 0.0
            previous_call = call
            if not call:
                continue
            timeout_seconds = step_timeout_seconds * TIMEOUT_FACTORS[call.f_code.co_name]
            if elapsed_seconds >= timeout_seconds or time.perf_counter() > deadline.hard_time:
                signal.pthread_kill(thread_id, alarm)

    def handle_alarm(signal_number: int, frame: FrameType | None) -> None:
        if call := _find_active_call(frame):
            if time.perf_counter() > deadline.hard_time:
                raise DeadlineExceeded
            name, stack = call.f_code.co_name, traceback.format_stack(frame)
            stack_trace = "".join(stack[len(traceback.extract_stack(call)) :])
            raise make_timeout_error(
                f"The environment's {name}()",
                step_timeout_seconds * TIMEOUT_FACTORS[name],
                f" Stack trace:\n{stack_trace}",
            )

    signal.signal(alarm, handle_alarm)
    watchdog = threading.Thread(target=poll_main_thread, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        stop_event.set()
        watchdog.join()
        signal.signal(alarm, signal.SIG_DFL)


def make_timeout_error(subject: str, timeout_seconds: float, details: str = "") -> OutriderError:
    return OutriderError(
        f"{subject} timed out after {timeout_seconds:.3g} s. "
        f"Increase stall_seconds if the environment is slow.{details}"
    )


def _find_active_call(frame: FrameType | None) -> FrameType | None:
    """Return the frame of the running construction, reset or step, or None."""
    while frame:
        if frame.f_globals is vars(instances) and frame.f_code.co_name in TIMEOUT_FACTORS:
            return frame
        frame = frame.f_back
    return None
