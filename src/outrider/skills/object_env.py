"""A vector environment that is observed as the positions and velocities of objects."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.errors import OutriderError
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import ACTION_MASK_KEY, Action, Observation
from outrider.core.validation import parse_finite_array
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.skills.hypotheses import ObjectTransitions

ObjectFunction = Callable[[Any, dict[str, Any]], dict[str, Any]]
# Maps positions and velocities [num_envs, objects, dimensions] to actions [num_envs].
ObjectPolicy = Callable[[np.ndarray, np.ndarray], np.ndarray]


def get_object_names(spec: EnvironmentSpec) -> list[str]:
    return [str(field.path[0]) for field in spec.observations]


def replace_masked_actions(actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Replace each masked action in `actions` [num_envs] with the first allowed action."""
    return np.where(masks[np.arange(len(actions)), actions], actions, masks.argmax(-1))


class ObjectObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], objects: ObjectFunction) -> None:
        super().__init__(env)
        self._object_function = objects
        if not isinstance(positions := objects(*env.reset(seed=0)), dict):
            raise OutriderError(
                f"objects must return a dictionary of positions, got {positions!r:.60}."
            )
        shapes = {
            name: parse_finite_array(f"The position of {name!r}", position).shape
            for name, position in positions.items()
        }
        boxes = {
            name: gymnasium.spaces.Box(-np.inf, np.inf, shape) for name, shape in shapes.items()
        }
        self.observation_space = gymnasium.spaces.Dict(dict(boxes))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._object_function(observation, info), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._object_function(observation, info), reward, terminated, truncated, info


class ObjectVectorEnv:
    def __init__(self, backend: VectorEnvFactory, num_envs: int, seed: int) -> None:
        self.spec = spec = backend.metadata.reader.spec
        sizes = {field.size for field in spec.observations}
        if not all(len(f.path) == 1 for f in spec.observations) or len(sizes) > 1 or max(sizes) > 3:
            raise OutriderError(
                "hype needs object positions that all have the same size, of at most 3. "
                "Pass objects=, a function from (observation, info) to a dictionary of positions."
            )
        if not spec.action_count:
            raise OutriderError("hype needs a single Discrete action.")
        self.object_names = get_object_names(spec)
        self._envs = backend.make_reference_envs(num_envs)
        self._all_env_indices = np.arange(num_envs)
        self._seed = seed
        self.episode_count = self.step_count = 0  # `episode_count` determines the next seeds
        self._masks = np.ones((num_envs, spec.action_count), np.uint8)

    def collect_transitions(
        self, policy: ObjectPolicy, steps_per_env: int
    ) -> tuple[ObjectTransitions, np.ndarray, np.ndarray]:
        """Reset all environments, and run `policy` for `steps_per_env` steps.

        Returns (transitions, the environment index of each, reward sums [num_envs]). The first step
        of each episode is omitted, because its velocity is unknown.
        """
        positions, records = self._reset(self._all_env_indices), []
        velocities = 0 * positions
        has_velocity = np.zeros(len(positions), bool)
        returns = np.zeros(len(positions))
        for _ in range(steps_per_env):
            action = replace_masked_actions(policy(positions, velocities), self._masks)
            action = action.astype(np.int32)
            result = self._envs.step(
                self._all_env_indices, Action(action[:, None], positions[:, :0, 0])
            )
            next_positions = self._extract_positions(result.observation)
            self._masks[:] = result.observation.get(ACTION_MASK_KEY, 1)
            next_velocities = next_positions - positions
            record = positions, velocities, next_velocities, action, self._all_env_indices
            records.append([array[has_velocity] for array in record])
            positions, velocities, has_velocity = next_positions, next_velocities, ~result.done
            returns += result.reward
            if (done_indices := np.flatnonzero(result.done)).size:
                positions[done_indices], velocities[done_indices] = self._reset(done_indices), 0
        self.step_count += steps_per_env * len(positions)
        *arrays, env_indices = map(np.concatenate, zip(*records, strict=True))
        return ObjectTransitions(*arrays), env_indices, returns

    def close(self) -> None:
        self._envs.close()

    def _reset(self, env_indices: np.ndarray) -> np.ndarray:
        seeds = get_episode_seeds(
            self._seed, SeedRange.TRAIN, len(env_indices), skip=self.episode_count
        )
        self.episode_count += len(env_indices)
        observation = self._envs.reset(env_indices, seeds)
        self._masks[env_indices] = observation.get(ACTION_MASK_KEY, 1)
        return self._extract_positions(observation)

    def _extract_positions(self, observation: Observation) -> np.ndarray:
        columns = [
            observation[field.name].reshape(-1, field.size) for field in self.spec.observations
        ]
        return parse_finite_array("A position", np.stack(columns, 1)).astype(np.float32)
