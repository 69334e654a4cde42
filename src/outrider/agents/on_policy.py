"""The agent that trains an on-policy learner on each rollout."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

from jax import Array

from outrider.agents.reward_streams import Rewards, RewardStreamsState
from outrider.agents.rollout_agent import RolloutAgent
from outrider.core.interfaces import InitContext, PolicyModel
from outrider.core.learner_interfaces import OnPolicyLearner
from outrider.core.types import Action, Metrics, Rollout, TimeStep
from outrider.core.validation import PositiveInt


class OnPolicyState(NamedTuple):
    learner: Any
    rewards: RewardStreamsState


class OnPolicy(RolloutAgent):
    """Computes the reward streams of each rollout and trains `learner` on it once.

    Attributes:
        learner: The update rule, such as `PPO`.
        rewards: The discount and the bonuses.
        num_envs: Number of parallel environments.
        rollout_size: Steps per rollout, summed over all environments so that `num_envs` has little
            effect on learning.
        min_steps_per_env: Minimum steps of each environment per rollout.
    """

    learner: OnPolicyLearner
    rewards: Rewards = Rewards()
    num_envs: PositiveInt = 128
    rollout_size: PositiveInt = 2048
    min_steps_per_env: PositiveInt = 16

    def with_image_defaults(self) -> Self:
        # An emulator is slow to create, and may be a separate process.
        return replace(self, num_envs=16, rollout_size=1024)

    def init(self, context: InitContext) -> tuple[OnPolicyState, Any]:
        learner_state, carry = self.learner.init(context, self.rewards.stream_count)
        return OnPolicyState(learner_state, self.rewards.init(context)), carry

    def act(
        self, state: OnPolicyState, carry: Any, timestep: TimeStep, key: Array
    ) -> tuple[Any, Action, Any]:
        return self.learner.act(state.learner, carry, timestep, key)

    def learn(
        self, state: OnPolicyState, rollout: Rollout, key: Array
    ) -> tuple[OnPolicyState, Metrics]:
        rewards_state, reward = self.rewards.compute_rewards(state.rewards, rollout)
        streams = self.rewards.get_stream_params(rewards_state)
        learner_state, metrics = self.learner.update(state.learner, rollout, reward, streams, key)
        metrics |= self.rewards.get_metrics(rewards_state)
        return OnPolicyState(learner_state, rewards_state), metrics

    def get_policy_model(self, state: OnPolicyState) -> PolicyModel:
        return self.learner.get_policy_model(state.learner)
