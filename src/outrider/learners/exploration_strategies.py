"""Behavior policies of `DQN`. They do not affect how the returned policy is evaluated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component, InitContext
from outrider.core.learner_interfaces import ReplayBatch, RewardStreamParams
from outrider.core.pytrees import tree_take, tree_where
from outrider.core.types import ArrayLike, Observation, Rollout, TimeStep
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveInt
from outrider.networks.distributions import select_by_index
from outrider.networks.layers import Linear, Torso
from outrider.networks.preprocessing import ObservationPreprocessor


class ExplorationStrategy(Component):
    """Scores actions by the weighted sum of the streams' Q-values. Base of the other strategies.

    A strategy may add `head_count` heads after those of the streams. Each is trained on the task
    reward plus `compute_head_rewards`, and bootstraps from its Q-values plus
    `compute_value_offsets`.
    """

    @property
    def head_count(self) -> int:
        return 0

    @property
    def has_directed_exploration(self) -> bool:
        """See `OffPolicyLearner.has_directed_exploration`."""
        return self.head_count > 0

    @property
    def uses_network_values(self) -> bool:
        """Whether `score_actions` depends on its `q_values`, and so on noise in the weights."""
        return True

    def check_supports_her(self) -> None:
        """Raise `OutriderError` if the strategy cannot train on relabeled goals."""

    def init(self, context: InitContext, stream_count: int) -> Any:
        return ()

    def init_carry(self, context: InitContext) -> Any:
        return ()

    def observe_transitions(
        self, state: Any, rollout: Rollout, reward: Array, streams: RewardStreamParams
    ) -> Any:
        return state

    def score_actions(
        self,
        state: Any,
        carry: Any,
        timestep: TimeStep,
        q_values: Array,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[Any, Array]:
        """Return (carry, scores [num_envs, actions]) for `q_values` [num_envs, heads, actions]."""
        return carry, (q_values * streams.weight[:, None]).sum(1)

    def get_target_policy_weights(self, streams: RewardStreamParams) -> Array:
        """Return [streams, streams]: row i weights the Q-values of stream i's target policy."""
        is_task_stream = np.arange(len(streams.weight)) == 0
        return jnp.where(is_task_stream[:, None], is_task_stream, streams.weight)

    def compute_head_rewards(self, state: Any, batch: ReplayBatch) -> Array:
        """Return added rewards [length, batch, head_count], in units of the task's scale."""
        return jnp.zeros((*batch.is_valid.shape, self.head_count))

    def compute_value_offsets(self, state: Any, observation: Observation) -> Array | float:
        """Return offsets [batch, head_count, actions] to the Q-values of the added heads."""
        return 0.0


class StreamSwitchingCarry(NamedTuple):
    stream_index: ArrayLike
    elapsed_steps: ArrayLike


class StreamSwitching(ExplorationStrategy):
    """Follows the greedy policy of one reward stream at a time.

    Each stream is evaluated under its own greedy policy, so the bonus weights are not used.

    Attributes:
        task_probability: Probability that a switch selects the task stream. Otherwise it selects a
            bonus stream uniformly.
        duration: Mean number of steps between switches.
        use_fixed_duration: If True, switches occur exactly every `duration` steps, as in Scheduled
            Intrinsic Drive (Zhang et al., 2019). If False, they occur randomly, as in MuleX (Beyer
            et al., 2019).
    """

    task_probability: Fraction = 0.7
    duration: PositiveInt = 10
    use_fixed_duration: bool = False

    def init(self, context: InitContext, stream_count: int) -> Any:
        if stream_count == 1:
            raise OutriderError(
                "StreamSwitching alternates between the task and bonus streams, but there is only "
                "the task stream: add a bonus."
            )
        return ()

    def init_carry(self, context: InitContext) -> StreamSwitchingCarry:
        return StreamSwitchingCarry(*np.zeros((2, context.num_envs), np.int32))

    def score_actions(
        self,
        state: Any,
        carry: StreamSwitchingCarry,
        timestep: TimeStep,
        q_values: Array,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[StreamSwitchingCarry, Array]:
        uniform_samples = jax.random.uniform(key, (3 + q_values.shape[-1], len(q_values)))
        switch_sample, task_sample, bonus_sample = uniform_samples[:3]
        random_scores = uniform_samples[3:].T
        is_expired = (
            carry.elapsed_steps >= self.duration
            if self.use_fixed_duration
            else switch_sample < 1 / self.duration
        )
        bonus_index = 1 + (bonus_sample * (q_values.shape[1] - 1)).astype(jnp.int32)
        should_switch = is_expired | timestep.first
        stream_index = jnp.where(
            should_switch, bonus_index * (task_sample >= self.task_probability), carry.stream_index
        )
        # While the task reward is constant, its Q-values are noise and their greedy policy cycles.
        scores = tree_where(
            streams.is_reward_constant & (stream_index == 0),
            random_scores,
            _select_head(q_values, stream_index),
        )
        return StreamSwitchingCarry(stream_index, 1 + carry.elapsed_steps * ~should_switch), scores

    def get_target_policy_weights(self, streams: RewardStreamParams) -> Array:
        return jnp.eye(len(streams.weight))


class RandomPrior(NamedTuple):
    preprocessor: ObservationPreprocessor
    torso: Torso
    head: Linear


class Bootstrap(ExplorationStrategy):
    """Bootstrapped DQN with randomized priors (Osband et al., 2016; Osband et al., 2018).

    Each episode follows one ensemble member. A member's Q-values are its head plus a fixed random
    function, which training cancels only where there is data.

    Members share a torso and are trained on every transition. The priors share a separate torso.
    The task head is followed as often as each member, so that its errors are observed and
    corrected.

    Attributes:
        ensemble_size: Number of members.
        prior_scale: Standard deviation of the priors, in units of the task's scale.
        prior_width: Hidden units of the prior network.
    """

    ensemble_size: PositiveInt = 16
    prior_scale: NonNegativeFloat = 3.0
    prior_width: PositiveInt = 64

    @property
    def head_count(self) -> int:
        return self.ensemble_size

    def init(self, context: InitContext, stream_count: int) -> RandomPrior:
        preprocessor = ObservationPreprocessor.build(
            context.spec.observations, context.probe_observations
        )
        torso = Torso(preprocessor, (self.prior_width,), context.rng)
        output_size = self.ensemble_size * context.spec.action_count
        head = Linear(self.prior_width, output_size, context.rng, gain=1.0)
        return RandomPrior(preprocessor, torso, head)

    def init_carry(self, context: InitContext) -> np.ndarray:
        return np.zeros(context.num_envs, np.int32)

    def score_actions(
        self,
        state: RandomPrior,
        carry: Array,
        timestep: TimeStep,
        q_values: Array,
        streams: RewardStreamParams,
        key: Array,
    ) -> tuple[Array, Array]:
        sampled_index = jax.random.randint(key, carry.shape, 0, self.ensemble_size + 1)
        member_index = jnp.where(timestep.first, sampled_index, carry)
        prior_values = self.compute_value_offsets(state, timestep.observation)
        member_q_values = q_values[:, -self.ensemble_size :] + prior_values
        candidate_q_values = jnp.concatenate([member_q_values, q_values[:, :1]], 1)
        selected_q_values = _select_head(candidate_q_values, member_index)
        return member_index, selected_q_values + sum_bonus_values(q_values, streams)

    def compute_head_rewards(self, state: RandomPrior, batch: ReplayBatch) -> Array:
        """Return -prior(s, a) at the first step, so that each head learns target - prior."""
        prior_values = self.compute_value_offsets(state, tree_take(batch.observation, 0))
        prior_values = select_by_index(prior_values, batch.action.discrete[0])
        return -prior_values * (np.arange(len(batch.is_valid)) == 0)[:, None, None]

    def compute_value_offsets(self, state: RandomPrior, observation: Observation) -> Array:
        embedding = state.torso(state.preprocessor(observation))
        # RMS normalization removes the input scale.
        embedding /= jnp.sqrt((embedding**2).mean(-1, keepdims=True)) + 1e-6
        prior_values = state.head(embedding).reshape(len(embedding), self.ensemble_size, -1)
        return self.prior_scale * prior_values


def sum_bonus_values(q_values: Array, streams: RewardStreamParams) -> Array:
    """Return the weighted sum of the bonus streams of `q_values` [num_envs, heads, actions]."""
    return (q_values[:, 1 : len(streams.weight)] * streams.weight[1:, None]).sum(1)


def _select_head(q_values: Array, head_index: Array) -> Array:
    return select_by_index(q_values.swapaxes(1, 2), head_index[:, None])
