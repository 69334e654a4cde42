"""Playback of a run directory's policy or search trajectory on the user's environment."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments, require_user_code
from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.spaces import EnvironmentSpec, make_action_fields
from outrider.envs.factory import EnvFactory
from outrider.envs.observations import get_final_observation
from outrider.evaluation.policy import Policy
from outrider.evaluation.scorer import MAX_UNDECLARED_EPISODE_LENGTH
from outrider.storage.policy_models import UserModel
from outrider.storage.run_directory import RunDirectory


class EpisodeStep(NamedTuple):
    """One step of an episode. The first holds the reset observation and has no action."""

    observation: Any
    action: Any = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class EpisodePlayer:
    """Plays back a run directory. `env` and `user_model` are required if they were user code."""

    def __init__(
        self,
        run_directory: RunDirectory,
        env: Any = None,
        user_model: UserModel | None = None,
    ) -> None:
        self._search_result = search_result = run_directory.read_search_result()
        if search_result:
            user_code_names = ("env",) if search_result["own_env"] else ()
            kwargs, episode_limit = search_result["env_kwargs"], search_result["episode_limit"]
            config = RunConfig(
                search_result["env"],
                own_code=user_code_names,
                env_kwargs=kwargs,
                episode_limit=episode_limit,
            )
        else:
            config = RunConfig.from_run_directory(run_directory)
            self._policy = Policy.load(run_directory.policy_path, user_model)
        required_names = tuple(name for name in config.own_code if name == "env")
        self.config, self.method = config, "search" if search_result else config.method
        arguments = require_user_code(config, required_names, RuntimeArguments(env))
        self.env_factory: EnvFactory = arguments.make_env_factory(config)
        # As in a test, run past the default limit, unless the final test had truncated episodes.
        evaluation = (run_directory.read_result() or {}).get("evaluation", {})
        if not (config.episode_limit or evaluation.get("cut_episodes")):
            self.env_factory = replace(
                self.env_factory, user_episode_limit=MAX_UNDECLARED_EPISODE_LENGTH
            )

    def get_episode_seeds(self, episode_count: int) -> list[int]:
        """Return `episode_count` test seeds, or the single seed of a search result."""
        if self._search_result:
            return [self._search_result["seed"]]
        return list(get_episode_seeds(self.config.seed, SeedRange.TEST, episode_count).tolist())

    def run_episode(self, env: gymnasium.Env[Any, Any], seed: int) -> Iterator[EpisodeStep]:
        observation, info = env.reset(seed=seed)
        yield (step := EpisodeStep(copy.deepcopy(observation)))
        if self._search_result:
            actions = iter(_decode_actions(self._search_result["actions"], env.action_space))
        else:
            self._policy.reset(seed)
        while not (step.terminated or step.truncated):
            if not self._search_result:
                action = self._policy(observation, step.reward, info)
            elif (action := next(actions, None)) is None:
                return
            observation, reward, terminated, truncated, info = env.step(copy.deepcopy(action))
            observation, info = get_final_observation(observation, info)
            scalar_reward = np.asarray(reward, float).item()
            done_flags = bool(terminated), bool(truncated)
            step = EpisodeStep(copy.deepcopy(observation), action, scalar_reward, *done_flags)
            yield step


def _decode_actions(actions: list[Any], space: gymnasium.Space[Any]) -> Iterator[Any]:
    """Convert JSON lists back to the arrays and tuples of `space`."""
    spec = EnvironmentSpec((), make_action_fields(space))
    for action in actions:
        yield spec.nest_action(
            [np.array(field.get_value(action), field.dtype)[()] for field in spec.actions]
        )
