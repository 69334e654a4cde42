"""The meta-controller of Agent57: a bandit that selects the policy for each episode."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.agents.off_policy import OffPolicy, OffPolicyCarry, OffPolicyState
from outrider.bandits.sliding_window_ucb import SlidingWindowState, SlidingWindowUCB
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Agent, InitContext, PolicyModel
from outrider.core.pytrees import tree_where
from outrider.core.returns import compute_forward_discounted_sums
from outrider.core.types import Action, ArrayLike, BehaviorInfo, Metrics, Rollout, TimeStep
from outrider.learners.r2d2 import R2D2


class MetaControllerState(NamedTuple):
    agent: OffPolicyState
    bandit: SlidingWindowState
    episode_return: ArrayLike  # [num_envs]: undiscounted return of the current episode


class MetaControllerAgent(Agent):
    """Selects each episode's policy from R2D2's family with a bandit (Badia et al., 2020).

    Each environment has its own bandit, whose reward is the episode's task return. Policies with a
    high bonus weight are therefore selected more often while their task return is higher.

    Attributes:
        agent: An off-policy agent whose learner is `R2D2`.
        bandit: The bandit algorithm, with one arm per policy.
    """

    agent: OffPolicy
    bandit: SlidingWindowUCB = SlidingWindowUCB()

    def __check_init__(self) -> None:
        if not isinstance(self.agent.learner, R2D2):
            raise OutriderError(
                "MetaControllerAgent selects from a policy family, so agent.learner must be R2D2, "
                f"not {type(self.agent.learner).__name__}."
            )

    @property
    def num_envs(self) -> int:
        return self.agent.num_envs

    @property
    def steps_per_env(self) -> int:
        return self.agent.steps_per_env

    def apply_modifier(self, modifier: Callable[[Agent], Agent]) -> Self:
        return replace(self, agent=cast(OffPolicy, modifier(self.agent)))

    def init(self, context: InitContext) -> tuple[MetaControllerState, OffPolicyCarry]:
        state, carry = self.agent.init(context)
        episode_return = np.zeros(context.num_envs, np.float32)
        return MetaControllerState(state, self.bandit.init(context.num_envs), episode_return), carry

    def act(
        self, state: MetaControllerState, carry: OffPolicyCarry, timestep: TimeStep, key: Array
    ) -> tuple[OffPolicyCarry, Action, BehaviorInfo]:
        key, bandit_key = jax.random.split(key)
        learner = self.agent.learner
        assert isinstance(learner, R2D2)
        # Divide by the task's scale, so that the bandit's `ucb_coefficient` is dimensionless.
        bandit_state = state.bandit._replace(
            reward=state.bandit.reward / state.agent.rewards.max_abs_return
        )
        policy_index = self.bandit.select_arm(bandit_state, learner.family.size, bandit_key)
        carry = carry._replace(learner=carry.learner.switch_policy(timestep.first, policy_index))
        return self.agent.act(state.agent, carry, timestep, key)

    def learn(
        self, state: MetaControllerState, rollout: Rollout, key: Array
    ) -> tuple[MetaControllerState, Metrics]:
        outcome, policy_index = rollout.outcome, rollout.extras.carry.policy_index
        task_reward = self.agent.rewards.center_task_reward(
            state.agent.rewards, outcome.reward, outcome.terminated
        )
        episode_return = compute_forward_discounted_sums(
            state.episode_return, task_reward, ~rollout.percept.first
        )

        def record_episode(
            bandit_state: SlidingWindowState, step: tuple[Array, Array, Array]
        ) -> tuple[SlidingWindowState, None]:
            done, arm, reward = step
            updated_state = self.bandit.record_reward(bandit_state, arm, reward)
            return tree_where(done, updated_state, bandit_state), None

        bandit_state, _ = jax.lax.scan(
            record_episode, state.bandit, (outcome.done, policy_index, episode_return)
        )
        agent_state, metrics = self.agent.learn(state.agent, rollout, key)
        state = MetaControllerState(agent_state, bandit_state, episode_return[-1])
        return state, metrics | {"member": jnp.mean(policy_index)}

    def get_policy_model(self, state: MetaControllerState) -> PolicyModel:
        return self.agent.get_policy_model(state.agent)
