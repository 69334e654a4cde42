"""Step-by-step bonus computation for an external learner."""

import dataclasses
from contextlib import closing
from os import PathLike
from typing import Any

import jax
import numpy as np
from gymnasium import Space

from outrider.bonuses.bonus import Bonus
from outrider.bonuses.model_training import ModelTrainState
from outrider.bonuses.normalizers import DifferenceNormalizer
from outrider.config import serialization
from outrider.core.compilation import jit
from outrider.core.errors import OutriderError
from outrider.core.frame_preprocessing import FrameConfig, preprocess_frame
from outrider.core.interfaces import InitContext, Measure
from outrider.core.spaces import EnvironmentSpec, make_action_fields, make_observation_fields
from outrider.core.types import Observation, Rollout, StepResult, TimeStep
from outrider.envs.analysis.nuisance_features import mark_nuisance_features
from outrider.envs.analysis.probe import PROBE_ROLLOUT_STEPS
from outrider.envs.observations import SUCCESS_UNREPORTED, ObservationReader, check_finite
from outrider.methods import bonuses
from outrider.networks.grid_inputs import infer_field_kind
from outrider.storage import checkpoint

# These 2 are part of the stored format: a bonus file holds the incomplete rollout.
_ROLLOUT_SIZE = 2048
_MIN_STEPS_PER_ENV = 32
_DEFAULT_WEIGHT = 0.3


class OnlineBonus:
    """Updates counts and memories at every step, and trains networks once per rollout.

    The first rollout serves as the probe rollout: encoders are fitted to it, and its bonus is 0.
    """

    def __init__(
        self,
        bonus: str | Measure | Bonus,
        weight: float | None,
        seed: int,
        spaces: tuple[Space[Any], Space[Any]],
        num_envs: int,
    ) -> None:
        bonus = bonuses.parse_novelty_estimator(bonus) if isinstance(bonus, str) else bonus
        if isinstance(bonus, Measure):
            bonus = Bonus(bonus, DifferenceNormalizer(), _DEFAULT_WEIGHT)
        if not isinstance(bonus, Bonus):
            raise OutriderError(f"bonus must be a name, a Measure or a Bonus, not {bonus!r}.")
        self._bonus = bonus if weight is None else dataclasses.replace(bonus, weight=weight)
        fields = map(FrameConfig(stack=1).transform_field, make_observation_fields(spaces[0])[0])
        self._spec = spec = EnvironmentSpec(tuple(fields), make_action_fields(spaces[1]))
        spec.check_limits()
        self._seed, self._num_envs, self._step_count = seed, num_envs, 0
        self._encoding_version = spec.encoding_version
        shape = max(_MIN_STEPS_PER_ENV, _ROLLOUT_SIZE // num_envs), num_envs
        self._rollout, self._state = spec.make_zero_rollout(*shape), None
        self._probe_rollout = spec.make_zero_rollout(PROBE_ROLLOUT_STEPS, 1)
        self._reader = ObservationReader(spec, {})
        self._timestep = spec.make_zero_rollout(num_envs).percept
        self._jit_step_reward = jit(self._compute_step_reward, donate_argnums=(0,))
        self._jit_train_networks = jit(self._train_networks, donate_argnums=(0,))

    def start_episodes(self, observation: Any, reset_mask: np.ndarray) -> None:
        """Record `observation` as the initial observation of the environments in `reset_mask`."""
        if reset_mask.any():
            for name, values in self._convert_observations(observation).items():
                self._timestep.observation[name][reset_mask] = values[reset_mask]
            self._timestep.first[reset_mask], self._timestep.reward[reset_mask] = True, 0

    def __call__(
        self,
        actions: Any,
        observation: Any,
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        final_observations: dict[Any, Any],
    ) -> np.ndarray:
        """Return the weighted bonus [num_envs] of 1 step.

        `final_observations` maps the index of each auto-reset environment to its observation before
        the reset.
        """
        current_observation, done = self._convert_observations(observation), terminated | truncated
        next_observation = {name: values.copy() for name, values in current_observation.items()}
        for env_index, final_observation in final_observations.items():
            self._reader.read_into(next_observation, env_index, final_observation, {})
        result = StepResult(next_observation, reward, terminated, truncated, SUCCESS_UNREPORTED)
        step = Rollout(self._timestep, self._spec.from_env_action(actions), None, result)
        self._timestep = TimeStep(current_observation, reward * ~done, done)
        steps_per_env = len(self._rollout.percept.first)
        row = self._step_count % steps_per_env
        for storage, value in zip(*map(jax.tree.leaves, (self._rollout, step)), strict=True):
            storage[row] = value
        step = jax.tree.map(lambda array: array[row : row + 1], self._rollout)
        check_finite(
            step.outcome.observation, step.outcome.reward, self._step_count * self._num_envs
        )
        self._step_count += 1
        if self._state is None:
            if self._step_count == steps_per_env:
                self._probe_rollout = jax.tree.map(
                    lambda array: _concatenate_envs(array)[:PROBE_ROLLOUT_STEPS].copy(),
                    self._rollout,
                )
                self._state = jax.device_put(self._init_bonus_state(), may_alias=False)
            return np.zeros(self._num_envs, np.float32)
        self._state, reward = self._jit_step_reward(self._state, step)
        if row == steps_per_env - 1:
            self._state = self._jit_train_networks(self._state, self._rollout)
            jax.block_until_ready(self._state)  # the next step overwrites the rollout's arrays
        return np.asarray(reward)[0] * self._bonus.weight

    def save(self, path: str | PathLike[str]) -> None:
        arrays = {"state": self._state, "sample": self._probe_rollout, "rollout": self._rollout}
        header = {
            "steps": self._step_count,
            "seed": self._seed,
            "measure": self._measure_description,
            "encoding": self._encoding_version,
        }
        checkpoint.save_arrays(path, "bonus", arrays, header)

    def load(self, path: str | PathLike[str]) -> None:
        with closing(checkpoint.CheckpointReader(path, "bonus")) as reader:
            if not _matches_settings(reader.header["measure"], self._measure_description):
                raise OutriderError(
                    f"{path} was saved with another bonus: {reader.header['measure']}."
                )
            rollout = reader.get_subtree("rollout").read_like(self._rollout)
            self._probe_rollout = reader.get_subtree("sample").read_like(self._probe_rollout)
            self._rollout = rollout
            self._step_count, self._seed = reader.header["steps"], reader.header["seed"]
            self._encoding_version = reader.header["encoding"]
            state = None
            if reader.has_subtree("state"):
                state = reader.get_subtree("state").read_like(self._init_bonus_state())
            self._state = jax.device_put(state, may_alias=False)

    @property
    def _measure_description(self) -> Any:
        return serialization.serialize_component(self._bonus.measure)

    def _convert_observations(self, batch: Any) -> Observation:
        arrays = {field: np.asarray(field.get_value(batch)) for field in self._spec.observations}
        return {
            field.name: preprocess_frame(field, array)[:, None]
            if field.raw_shape
            else array.astype(field.storage_dtype)
            for field, array in arrays.items()
        }

    def _init_bonus_state(self) -> Any:
        probe_observations = self._probe_rollout.outcome.observation
        fields = [
            infer_field_kind(
                dataclasses.replace(field, encoding_version=self._encoding_version),
                probe_observations[field.name][:, 0],
            )
            for field in self._spec.observations
        ]
        spec = EnvironmentSpec(
            tuple(mark_nuisance_features(fields, self._probe_rollout)), self._spec.actions
        )
        rng = np.random.default_rng(self._seed)
        return self._bonus.init(InitContext(spec, self._probe_rollout, self._num_envs, rng))

    def _compute_step_reward(self, state: Any, step: Rollout) -> tuple[Any, jax.Array]:
        new_state, reward = self._bonus.compute_reward(state, step)
        return _replace_networks(new_state, state), reward

    def _train_networks(self, state: Any, rollout: Rollout) -> Any:
        return _replace_networks(state, self._bonus.compute_reward(state, rollout)[0])


def _matches_settings(stored: Any, current: Any) -> bool:
    """Compare serialized components, ignoring the settings added since `stored` was written."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(_matches_settings(value, current.get(name)) for name, value in stored.items())
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return all(map(_matches_settings, stored, current, strict=True))
    return bool(stored == current)


def _replace_networks(state: Any, network_source: Any) -> Any:
    """Return `state` with the networks of `network_source`. XLA removes the unused computation."""

    def is_network(node: Any) -> bool:
        return isinstance(node, ModelTrainState)

    return jax.tree.map(
        lambda node, source_node: source_node if is_network(node) else node,
        state,
        network_source,
        is_leaf=is_network,
    )


def _concatenate_envs(array: np.ndarray) -> np.ndarray:
    """Reshape [time, num_envs, ...] to [num_envs * time, 1, ...], ordered by environment."""
    return array.swapaxes(0, 1).reshape(array.shape[0] * array.shape[1], 1, *array.shape[2:])
