"""Detection of interference between two instances of an environment."""

import contextlib
import itertools
import random
from collections.abc import Iterator

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Observation
from outrider.envs.random_actions import RandomRollout
from outrider.envs.vector.base import RestorableVectorEnv

TRACE_STEPS = 24
_CONFIRMATION_TRACE_COUNT = 4  # an environment that ignores its seed may repeat by chance
_SIGN_TEST_SAMPLE_COUNT = 48
_NEIGHBOR_STEP_RANGE = (4, 9)  # steps of env 1 between two steps of env 0
_Z_SCORE_THRESHOLD = 3.0


def make_sticky_rollout(
    envs: RestorableVectorEnv,
    spec: EnvironmentSpec,
    env_index: int,
    seeds: Iterator[int],
    action_seed: int,
) -> RandomRollout:
    """Return a rollout whose repeated actions travel further from the initial state."""
    rng = np.random.default_rng([action_seed, env_index])
    return RandomRollout(envs, spec, seeds, rng, env_index, repeat_probability=0.5)


def has_interference(
    envs: RestorableVectorEnv,
    spec: EnvironmentSpec,
    seeds: Iterator[int],
    replay_seed: int | None,
    is_slow: bool,
) -> bool:
    """Return whether stepping env 1 changes the outputs of env 0, or makes either raise.

    With a `replay_seed`, a deterministic environment is compared exactly. Otherwise a statistical
    test runs on unused `seeds`.
    """
    try:
        if replay_seed is not None:
            baseline = _record_trace(envs, spec, replay_seed)
            neighbor = make_sticky_rollout(envs, spec, 1, seeds, replay_seed)
            if np.array_equal(_record_trace(envs, spec, replay_seed, neighbor), baseline):
                return False
            repeated_traces = (
                _record_trace(envs, spec, replay_seed) for _ in range(_CONFIRMATION_TRACE_COUNT)
            )
            if all(np.array_equal(trace, baseline) for trace in repeated_traces):
                return True
        return _is_tracking_neighbor(envs, spec, seeds, _SIGN_TEST_SAMPLE_COUNT // (1 + is_slow))
    except Exception:  # an error that is not due to interference recurs in the probe
        return True


@contextlib.contextmanager
def preserve_global_generators() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


def _record_trace(
    envs: RestorableVectorEnv,
    spec: EnvironmentSpec,
    seed: int,
    neighbor: RandomRollout | None = None,
) -> np.ndarray:
    """Return [TRACE_STEPS, columns]: all outputs of env 0 for the actions that `seed` determines.

    The neighbor's draws from the global RNGs are rolled back, since sharing those is harmless.
    """
    rollout, rows = make_sticky_rollout(envs, spec, 0, itertools.count(seed), seed), []
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)
    for _ in range(TRACE_STEPS):
        rollout.ensure_running()
        if neighbor:
            with preserve_global_generators():
                neighbor.step()
        _, result = rollout.step()
        values = *result.observation.values(), result.reward, result.done, result.success
        rows.append(np.concatenate([array.ravel() for array in values], dtype=np.float32))
    return np.nan_to_num(rows)  # the probe reports NaN


def _is_tracking_neighbor(
    envs: RestorableVectorEnv, spec: EnvironmentSpec, seeds: Iterator[int], sample_count: int
) -> bool:
    """Sign-test whether env 0's next observation is closer to env 1's than to its own last one.

    For independent instances this has probability at most 0.5.
    """

    def flatten_observation(observation: Observation) -> np.ndarray:
        return np.concatenate(
            [observation[field.name].ravel() for field in spec.observations], dtype=float
        )

    rng, signs = np.random.default_rng(0), []
    rollout, neighbor = (
        make_sticky_rollout(envs, spec, env_index, seeds, 0) for env_index in range(2)
    )
    for _ in range(sample_count):
        previous_values = flatten_observation(rollout.ensure_running())
        for _ in range(rng.integers(*_NEIGHBOR_STEP_RANGE)):
            neighbor.step()
        neighbor_values = flatten_observation(neighbor.ensure_running())
        next_values = flatten_observation(rollout.step()[1].observation)
        distance_gaps = abs(next_values - previous_values) - abs(next_values - neighbor_values)
        signs.append(np.sign(np.sign(distance_gaps).sum()))
    return bool(np.sum(signs) > _Z_SCORE_THRESHOLD * np.sqrt(np.count_nonzero(signs)))
