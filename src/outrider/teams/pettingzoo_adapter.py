"""An adapter from a PettingZoo parallel environment to a joint-action Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from outrider.core.errors import OutriderError
from outrider.envs.masks import find_mask

AGENT_OBSERVATIONS_KEY, JOINT_MASK_KEY, GLOBAL_STATE_KEY = "views", "allowed", "state"


class JointActionEnv(gymnasium.Env[Any, Any]):
    """Combines all agents into one, whose reward is the mean of the agents' rewards.

    An agent that is done keeps its last observation. Its mask allows only action 0, which is not
    forwarded to the environment.
    """

    def __init__(self, env: Any) -> None:
        if hasattr(env, "agent_iter") or not hasattr(env, "possible_agents"):
            raise OutriderError(
                f"icql needs a PettingZoo parallel environment, got {type(env).__name__}. "
                "Use its module's parallel_env, or PettingZoo's aec_to_parallel."
            )
        self._env, self.agents = env, list(env.possible_agents)
        self.agent_action_spaces = [env.action_space(agent) for agent in self.agents]
        for agent, space in zip(self.agents, self.agent_action_spaces, strict=True):
            if not isinstance(space, spaces.Discrete):
                raise OutriderError(f"icql needs Discrete actions, but {agent} has {space}.")
        self.action_space = spaces.MultiDiscrete([space.n for space in self.agent_action_spaces])
        observation_spaces = spaces.Tuple([env.observation_space(agent) for agent in self.agents])
        self._mask_shape = len(observation_spaces), int(self.action_space.nvec.max())
        subspaces = {
            AGENT_OBSERVATIONS_KEY: observation_spaces,
            JOINT_MASK_KEY: spaces.MultiBinary(int(np.prod(self._mask_shape))),
        }
        self._has_state = isinstance(getattr(env, "state_space", None), spaces.Space)
        self.observation_space = spaces.Dict(
            subspaces | ({GLOBAL_STATE_KEY: env.state_space} if self._has_state else {})
        )
        observation_spaces.seed(0)
        self._placeholder_observations = observation_spaces.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._agent_observations = list(self._placeholder_observations)
        return self._make_joint_observation(*self._env.reset(seed=seed)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        # Replace masked actions, because the probe's random policy ignores the joint mask.
        is_allowed = self._action_masks[np.arange(len(action)), action]
        action = np.where(is_allowed, action, self._action_masks.argmax(-1))
        active_agents = self._env.agents
        agent_actions = zip(self.agents, self.agent_action_spaces, action, strict=True)
        actions = {
            agent: int(action_index + space.start)
            for agent, space, action_index in agent_actions
            if agent in active_agents
        }
        observations, rewards, terminated, _, infos = self._env.step(actions)
        is_done, reward = not self._env.agents, sum(rewards.values()) / len(self.agents)
        is_terminated = is_done and all(terminated.values())
        observation = self._make_joint_observation(observations, infos)
        return observation, reward, is_terminated, is_done and not is_terminated, {}

    def close(self) -> None:
        self._env.close()

    def _make_joint_observation(
        self, observations: dict[Any, Any], infos: dict[Any, Any]
    ) -> dict[str, Any]:
        self._action_masks = action_masks = np.zeros(self._mask_shape, np.int8)
        for index, agent in enumerate(self.agents):
            if agent in observations:
                self._agent_observations[index] = observations[agent]
                mask = find_mask(observations[agent], infos.get(agent, {}))
                action_masks[index, : self.agent_action_spaces[index].n] = (
                    1 if mask is None else mask
                )
        action_masks[:, 0] |= ~action_masks.any(-1)
        state = {GLOBAL_STATE_KEY: self._env.state()} if self._has_state else {}
        return {
            AGENT_OBSERVATIONS_KEY: self._agent_observations,
            JOINT_MASK_KEY: action_masks.ravel(),
            **state,
        }
