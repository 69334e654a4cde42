"""Context managers around a whole call, for signals, timeouts and environment instances.

Importing this module does not import JAX, so that a signal during that import is handled.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from outrider.core.deadline import Deadline, DeadlineExceeded, get_deadline, use_deadline
from outrider.core.errors import OutriderError
from outrider.envs.vector.ray_env import connect_ray
from outrider.envs.vector.step_timeout import enforce_step_timeout
from outrider.runner.signals import DeferredSignals

if TYPE_CHECKING:
    from outrider.config.run_config import RunConfig
    from outrider.config.runtime_arguments import RuntimeArguments
    from outrider.runner.budget import Budget


@contextmanager
def handle_interrupts() -> Iterator[DeferredSignals]:
    with use_deadline(Deadline()), DeferredSignals() as signals:
        yield signals


@contextmanager
def supervise_environments(
    config: RunConfig, arguments: RuntimeArguments, budget: Budget | None = None
) -> Iterator[None]:
    """Abort environment calls that time out, and close all instances on exit."""
    deadline = get_deadline()
    deadline.hard_time = budget.hard_end_time if budget else math.inf
    try:
        with (
            connect_ray(arguments.worker_config.ray_address),
            arguments,
            enforce_step_timeout(config.stall_seconds),
        ):
            yield
    except DeadlineExceeded:
        if deadline.is_cancelled:
            raise KeyboardInterrupt from None
        raise OutriderError(
            f"The budget ({budget}) ended before the environment was set up. Increase seconds."
        ) from None
