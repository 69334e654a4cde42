"""A vector environment that shards slow environments between this process and workers."""

import contextlib
import functools
import signal
import time
import traceback
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from outrider.core.deadline import Deadline, get_deadline, use_deadline
from outrider.core.errors import OutriderError, WorkerLostError
from outrider.core.subprocess_call import STOP_SIGNALS, Subprocess
from outrider.core.types import Action, Observation, StepResult
from outrider.envs.observations import ObservationReader
from outrider.envs.vector.base import RestorableVectorEnv, RestorePoint, SyncVectorEnv
from outrider.envs.vector.ray_env import RayWorker
from outrider.envs.vector.step_timeout import (
    DEFAULT_STEP_TIMEOUT_SECONDS,
    TIMEOUT_FACTORS,
    enforce_step_timeout,
    make_timeout_error,
)
from outrider.envs.vector.worker_requests import Request, RequestServer


class SubprocessVectorEnv(RestorableVectorEnv):
    """A parallel `RestorableVectorEnv` with the same results as `SyncVectorEnv`.

    Workers are processes, or Ray actors if `use_ray`. Processes start without JAX.

    A worker reports its own step timeout if it can. An unresponsive one times out after 2 *
    `step_timeout_seconds` + `batch_margin_seconds`. This process steps one of the `shard_count`
    shards, unless `is_isolated`.
    """

    def __init__(
        self,
        make_env: Callable[[], gymnasium.Env[Any, Any]],
        reader: ObservationReader,
        num_envs: int,
        shard_count: int,
        step_timeout_seconds: float = DEFAULT_STEP_TIMEOUT_SECONDS,
        batch_margin_seconds: float = 60.0,
        use_ray: bool = False,
        is_isolated: bool = False,
        use_state_hooks: bool = True,
    ) -> None:
        env_arguments = make_env, reader, use_state_hooks
        self._start_worker: Callable[[], _ProcessWorker | RayWorker] = (
            functools.partial(RayWorker, env_arguments)
            if use_ray
            else functools.partial(
                _ProcessWorker, cloudpickle.dumps(env_arguments), step_timeout_seconds
            )
        )
        self._is_isolated, self._deadline = is_isolated, get_deadline()
        self._shard_bounds = np.linspace(0, num_envs, shard_count + 1).round()
        if is_isolated:  # this process's shard is empty
            self._shard_bounds = np.r_[0, self._shard_bounds]
        self._local_envs = SyncVectorEnv(*env_arguments)
        self._workers = [self._start_worker() for _ in self._shard_bounds[2:]]
        self._pending_counts = [0] * len(self._workers)
        # Workers that have not yet confirmed their first construction.
        self._starting_workers = set(range(len(self._workers)))
        self._failed_workers: set[int] = set()  # construction failed; their shards run locally
        self._timeout_seconds = 2 * step_timeout_seconds + batch_margin_seconds
        # Construct one instance per worker now, to overlap its imports with this process's setup.
        for worker_index, first_env_index in enumerate(self._shard_bounds[1:-1]):
            self._send(worker_index, "ensure_env", (int(first_env_index),))

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        return _concatenate_observations(
            self._dispatch("reset", env_indices, lambda rows: [seeds[rows]])
        )

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        parts = self._dispatch(
            "step", env_indices, lambda rows: [Action(*(part[rows] for part in action))]
        )
        observations, *columns = zip(*parts, strict=True)
        concatenated = (None if column[0] is None else np.concatenate(column) for column in columns)
        return StepResult(_concatenate_observations(list(observations)), *concatenated)

    def save(self, env_indices: np.ndarray) -> list[Any]:
        parts = self._dispatch("save", env_indices, lambda rows: [])
        return [snapshot for part in parts for snapshot in part]

    def load(self, env_indices: np.ndarray, restore_points: list[RestorePoint]) -> None:
        self._dispatch("load", env_indices, lambda rows: [restore_points[rows]])

    def close(self) -> None:
        for worker in self._workers:
            worker.disconnect()  # disconnect all first, so that they shut down in parallel
        self._local_envs.close()
        for worker in self._workers:
            worker.close()

    def _dispatch(
        self, method: str, env_indices: np.ndarray, slice_arguments: Callable[[slice], Any]
    ) -> list[Any]:
        self._deadline.check()
        local_rows, *worker_rows = (
            slice(*pair) for pair in pairwise(np.searchsorted(env_indices, self._shard_bounds))
        )
        arguments = {
            worker_index: (env_indices[rows], *slice_arguments(rows))
            for worker_index, rows in enumerate(worker_rows)
            if rows.stop > rows.start
        }
        for worker_index in arguments.keys() - self._failed_workers:
            self._send(worker_index, method, arguments[worker_index])
        call_locally = getattr(self._local_envs, method)
        results = []
        if local_rows.stop:
            results.append(call_locally(env_indices[local_rows], *slice_arguments(local_rows)))
        lost_error = None
        for worker_index in arguments:
            try:
                if not self._has_instances(worker_index):
                    results.append(call_locally(*arguments[worker_index]))
                elif method != "load":  # `load` has no result, so the next call reads its response
                    results.append(self._receive_last_response(worker_index, method))
            except WorkerLostError as error:
                self._workers[worker_index].close()
                self._workers[worker_index] = self._start_worker()
                self._pending_counts[worker_index] = 0
                lost_error = error
                self._starting_workers.discard(worker_index)
        if lost_error:
            raise lost_error
        return results

    def _send(self, worker_index: int, method: str, arguments: tuple[Any, ...]) -> None:
        request = Request(method, arguments, self._deadline.remaining_seconds)
        self._workers[worker_index].send(request)
        self._pending_counts[worker_index] += 1
        if method == "step":
            self._deadline.step_count += len(arguments[0])

    def _has_instances(self, worker_index: int) -> bool:
        """Return False if the worker could not construct the env, so its shard runs locally."""
        if worker_index in self._starting_workers:
            try:
                self._workers[worker_index].receive(
                    self._timeout_seconds * TIMEOUT_FACTORS["construct"]
                )
            except OutriderError as error:
                if self._is_isolated or isinstance(error, WorkerLostError):
                    raise
                self._failed_workers.add(worker_index)
            self._starting_workers.remove(worker_index)
            self._pending_counts[worker_index] -= 1
        return worker_index not in self._failed_workers

    def _receive_last_response(self, worker_index: int, method: str) -> Any:
        while self._pending_counts[worker_index]:
            is_only_step = method == "step" and self._pending_counts[worker_index] == 1
            factor = TIMEOUT_FACTORS["step" if is_only_step else "reset"]
            response = self._workers[worker_index].receive(factor * self._timeout_seconds)
            self._pending_counts[worker_index] -= 1
        if isinstance(response, BaseException):
            raise response
        return response


class _ProcessWorker(Subprocess):
    def __init__(self, env_arguments: bytes, step_timeout_seconds: float) -> None:
        name = "The environment's worker process"
        super().__init__(name, _run_worker, env_arguments, step_timeout_seconds, daemon=True)

    def disconnect(self) -> None:
        if not self.pipe.closed:
            self.pipe.close()
            # Allow time for the environments to stop their own subprocesses.
            now = time.perf_counter()
            self._kill_time = min(max(get_deadline().hard_time, now + 0.5), now + 3.0)

    def close(self, grace_seconds: float = 0.0) -> None:
        self.disconnect()
        super().close(max(self._kill_time - time.perf_counter(), grace_seconds))

    def _make_timeout_error(self, timeout_seconds: float) -> OutriderError:
        return make_timeout_error(self.name, timeout_seconds)


def _run_worker(pipe: Any, env_arguments: bytes, step_timeout_seconds: float) -> None:
    # These signals often go to the whole process group. The parent saves the run, then closes the
    # pipe. Unlike SIG_IGN, a no-op handler is not inherited by a simulator's subprocesses.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    with (
        contextlib.suppress(EOFError, ConnectionError),
        use_deadline(Deadline()) as deadline,
        enforce_step_timeout(step_timeout_seconds),
    ):
        try:
            with contextlib.closing(SyncVectorEnv(*cloudpickle.loads(env_arguments))) as envs:
                server = RequestServer(envs, deadline)
                while True:
                    pipe.send((server.handle_request(pipe.recv()), None))
        except EOFError:
            raise
        except Exception:
            message = f"The environment failed in a worker process:\n{traceback.format_exc()}"
            pipe.send((None, message))


def _concatenate_observations(parts: list[Observation]) -> Observation:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
