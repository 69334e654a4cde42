"""A wrapper that validates and counts the steps of a custom backend's vector environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from outrider.core.deadline import get_deadline
from outrider.core.errors import OutriderError
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Observation, StepResult
from outrider.envs.vector.base import VectorEnv

_RESULT_DTYPES = {"reward": np.float64, "terminated": bool, "truncated": bool, "success": np.int8}


class CheckedVectorEnv(VectorEnv):
    """Checks the deadline and the shape of every output, and copies it in the expected dtype."""

    def __init__(self, envs: VectorEnv, spec: EnvironmentSpec, backend_name: str) -> None:
        self._envs, self._backend_name = envs, backend_name
        self._fields = spec.fields

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        get_deadline().check()
        return self._parse_observation(self._envs.reset(env_indices, seeds), len(env_indices))

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        deadline, row_count = get_deadline(), len(env_indices)
        deadline.check()
        step_count = deadline.step_count
        result = self._envs.step(env_indices, action)
        # Assign, because instances from `BackendContext.make_env` have already counted their steps.
        deadline.step_count = step_count + row_count
        if not isinstance(result, StepResult):
            raise self._make_error(f"{type(result).__name__} from step(), not a StepResult")
        columns = {
            name: self._parse_array(name, getattr(result, name), (row_count,), dtype)
            for name, dtype in _RESULT_DTYPES.items()
        }
        if result.position is not None:
            columns["position"] = self._parse_array(
                "position", result.position, (row_count, 2), float
            )
        return StepResult(self._parse_observation(result.observation, row_count), **columns)

    def skip_episodes(self, episode_counts: np.ndarray) -> None:
        self._envs.skip_episodes(episode_counts)

    def close(self) -> None:
        self._envs.close()

    def _parse_observation(self, observation: Any, row_count: int) -> Observation:
        names = [field.name for field in self._fields]
        if not (isinstance(observation, Mapping) and observation.keys() >= set(names)):
            raise self._make_error(f"an observation that is not a dictionary with the keys {names}")
        batch = {}
        for field in self._fields:
            shape = row_count, *field.shape
            values = self._parse_array(field.name, observation[field.name], shape)
            batch[field.name] = field.subtract_origin(values).astype(
                field.storage_dtype, copy=False
            )
        return batch

    def _parse_array(
        self, name: str, values: Any, shape: tuple[int, ...], dtype: Any = None
    ) -> np.ndarray:
        if np.shape(values) != shape:
            raise self._make_error(f"{name!r} with shape {np.shape(values)}, not {shape}")
        return np.array(values, dtype)

    def _make_error(self, description: str) -> OutriderError:
        return OutriderError(f"The {self._backend_name} backend returned {description}.")
