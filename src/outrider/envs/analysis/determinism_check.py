"""Test of whether a seed and a sequence of actions determine an episode."""

from typing import NamedTuple

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Observation, StepResult
from outrider.envs.random_actions import sample_random_actions
from outrider.envs.vector.base import RestorableVectorEnv, RestorePoint

type Transition = tuple[Action, StepResult]

FIRST_ENV_INDICES = np.zeros(1, np.int64)


class RecordedEpisode(NamedTuple):
    seed: np.uint32
    initial_observation: Observation
    transitions: list[Transition]  # row 0 belongs to this episode


class DeterminismCheck:
    """Envs 0 and 1 take the same actions, and env 2 takes different ones.

    With a single instance, env 0 runs each episode twice.
    """

    def __init__(
        self,
        envs: RestorableVectorEnv,
        spec: EnvironmentSpec,
        num_envs: int,
        rng: np.random.Generator,
    ) -> None:
        self.envs, self.spec, self.num_envs, self._rng = envs, spec, num_envs, rng
        self.observation_pairs: list[Observation] = []  # of envs 0 and 2

    def run_episode_twice(self, seed: np.uint32, step_limit: int) -> RecordedEpisode | None:
        """Return the recorded episode, or None if the two runs differ."""
        env_indices, replica_index = np.arange(self.num_envs), min(1, self.num_envs - 1)
        observation = self.envs.reset(env_indices, np.full(self.num_envs, seed))
        episode, action = RecordedEpisode(seed, select_rows(observation, slice(1)), []), None
        replica_observation = select_rows(observation, replica_index)
        is_identical = _is_equal(select_rows(observation, 0), replica_observation)
        while is_identical and len(episode.transitions) < step_limit:
            # Repeated actions travel further from the start, which exercises more of the state.
            action = sample_random_actions(self.spec, observation, self._rng, action, 0.5)
            action = Action(*(part[[0, 0, 2][: len(env_indices)]] for part in action))
            result = self.envs.step(env_indices, action)
            observation = result.observation
            is_identical = _is_equal(
                _flatten_result(result, 0), _flatten_result(result, replica_index)
            )
            episode.transitions.append((Action(*(part[:1] for part in action)), result))
            if len(env_indices) == 3:
                self.observation_pairs.append(select_rows(observation, slice(0, 3, 2)))
            if result.done[0]:
                break
            if result.done[-1]:
                env_indices, observation = env_indices[:2], select_rows(observation, slice(2))
                action = Action(*(part[:2] for part in action))
        if not replica_index:
            observation = self.envs.reset(env_indices, np.array([seed]))
            is_identical = _is_equal(observation, episode.initial_observation)
            is_identical = is_identical and self.is_reproduced(env_indices, episode.transitions)
        return episode if is_identical else None

    def is_stochastic(self, episode: RecordedEpisode) -> bool:
        """Return whether the episode changes if the RNGs are reseeded after its reset."""
        observation = select_rows(episode.initial_observation, 0)
        point = RestorePoint(int(episode.seed), None, observation=observation, noise_seed=0)
        self.envs.load(FIRST_ENV_INDICES, [point])
        return not self.is_reproduced(FIRST_ENV_INDICES, episode.transitions)

    def is_reproduced(self, target_env: np.ndarray, transitions: list[Transition]) -> bool:
        """Return whether the actions of `transitions` give their results in `target_env`."""
        for action, expected in transitions:
            result = self.envs.step(target_env, action)
            if not _is_equal(_flatten_result(result, 0), _flatten_result(expected, 0)):
                return False
        return True


def select_rows(observation: Observation, row: int | slice) -> Observation:
    return {name: values[row] for name, values in observation.items()}


def _flatten_result(result: StepResult, row: int) -> Observation:
    names = "reward", "terminated", "truncated", "success"
    scalars = {f"@{name}": getattr(result, name) for name in names}
    return select_rows(result.observation | scalars, row)


def _is_equal(first: Observation, second: Observation) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in first)
