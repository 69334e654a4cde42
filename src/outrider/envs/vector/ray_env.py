"""Connection to a Ray cluster, and environment workers that run as Ray actors."""

import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle

from outrider.core.deadline import Deadline, use_deadline
from outrider.core.errors import OutriderError, WorkerLostError, make_missing_extra_error
from outrider.envs.vector.base import SyncVectorEnv
from outrider.envs.vector.step_timeout import make_timeout_error
from outrider.envs.vector.worker_requests import RequestServer

# A run holds several vector environments, of which only one is stepped at a time.
_CPUS_PER_ACTOR = 0.125


@contextmanager
def connect_ray(address: str | None) -> Iterator[None]:
    """Connect to Ray at `address` for the duration of the context.

    "local" starts a local instance, and None does nothing. An existing connection is reused.
    """
    if address is None:
        yield
        return
    if not importlib.util.find_spec("ray"):
        raise make_missing_extra_error("ray", "Running on Ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        # Ray reads this on import. Without it, Ray replaces the loopback address with the host's.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    if ray.is_initialized():
        yield
        return
    local_options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    options: dict[str, Any] = local_options if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError) as error:
        raise OutriderError(f"Cannot connect to Ray at {address!r}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def get_cluster_resource(name: str) -> float:
    import ray

    return float(ray.cluster_resources().get(name, 0))


def serialize_with_paths(value: Any) -> bytes:
    """Pickle `value` with `sys.path`, which is valid on nodes that share the file system."""
    return bytes(cloudpickle.dumps(([*map(os.path.abspath, sys.path)], cloudpickle.dumps(value))))


def deserialize_with_paths(payload: bytes) -> Any:
    paths, value = cloudpickle.loads(payload)
    sys.path += [path for path in paths if path not in sys.path]
    return cloudpickle.loads(value)


class RayWorker:
    """A handle to a Ray actor, with the same interface as a worker process."""

    def __init__(self, env_arguments: Any) -> None:
        import ray

        self._ray, self._pending_responses = ray, list[Any]()
        options = {"num_cpus": _CPUS_PER_ACTOR, "scheduling_strategy": "SPREAD"}
        actor_class: Any = ray.remote(_RayEnvActor).options(**options)
        self._actor = actor_class.remote(serialize_with_paths(env_arguments))

    def send(self, message: Any) -> None:
        self._pending_responses.append(self._actor.call.remote(cloudpickle.dumps(message)))

    def receive(self, timeout_seconds: float) -> Any:
        errors = self._ray.exceptions
        try:
            response = self._ray.get(self._pending_responses.pop(0), timeout=timeout_seconds)
            return cloudpickle.loads(response)
        except errors.GetTimeoutError:
            raise make_timeout_error("The environment's Ray worker", timeout_seconds) from None
        except errors.RayTaskError as error:
            raise OutriderError(f"The environment failed in a Ray worker:\n{error}") from None
        except errors.RayError as error:
            raise WorkerLostError(f"A worker on Ray was lost: {error}") from None

    def disconnect(self) -> None:
        pass

    def close(self) -> None:
        self._ray.kill(self._actor)


class _RayEnvActor:
    """Serves requests as bytes, since Ray would deliver arrays read-only and keep them pinned."""

    def __init__(self, env_arguments: bytes) -> None:
        self._env_arguments, self._deadline = env_arguments, Deadline()
        self._server: RequestServer | None = None

    def call(self, message: bytes) -> bytes:
        with use_deadline(self._deadline):
            if self._server is None:
                envs = SyncVectorEnv(*deserialize_with_paths(self._env_arguments))
                self._server = RequestServer(envs, self._deadline)
            return bytes(cloudpickle.dumps(self._server.handle_request(cloudpickle.loads(message))))
