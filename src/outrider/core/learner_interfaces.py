"""Abstract base classes for on-policy and off-policy learners, and the records they train on."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component, InitContext, PolicyModel
from outrider.core.types import Action, BehaviorInfo, Metrics, Observation, Rollout, TimeStep


class RewardStreamParams(NamedTuple):
    """Parameters of each reward stream. Stream 0 is the extrinsic reward.

    Attributes:
        discount: The discount factors, [streams].
        scale: A learner's values are the returns divided by `scale`, [streams].
        weight: The weights of the streams in the behavior policy's objective, [streams].
        min_value: The known lower bounds of the scaled values, [streams].
        max_value: The known upper bounds of the scaled values, [streams].
        is_reward_constant: A scalar that is True while all extrinsic rewards have been equal.
    """

    discount: Array
    scale: Array
    weight: Array
    min_value: Array | float = -np.inf
    max_value: Array | float = np.inf
    is_reward_constant: Array | bool = False


class ReplayBatch(NamedTuple):
    """Sequences of consecutive replay slots, with the leading axes [length, batch].

    Attributes:
        observation: The observations, [length + 1, batch, ...].
        action: The actions taken.
        behavior: Information about the behavior policy.
        reward: The reward of each stream, [length, batch, streams].
        terminated: Whether the transition terminated the episode.
        is_valid: False where a slot starts no transition, such as an episode's final observation.
        importance_weight: The weight of each sequence's loss, [batch], which corrects for
            non-uniform sampling.
    """

    observation: Observation
    action: Action
    behavior: BehaviorInfo
    reward: Array
    terminated: Array
    is_valid: Array
    importance_weight: Array | float = 1.0


class OnPolicyLearner(Component):
    """A learner that trains on each rollout once, with one value head per reward stream."""

    @abstractmethod
    def init(self, context: InitContext, stream_count: int) -> tuple[Any, Any]:
        """Create the initial state and carry.

        Args:
            context: The environment specification and the probe rollout.
            stream_count: The number of reward streams.

        Returns:
            (state, carry).
        """

    @abstractmethod
    def act(
        self, state: Any, carry: Any, timestep: TimeStep, key: Array
    ) -> tuple[Any, Action, Any]:
        """Select an action in each environment.

        Args:
            state: The learner's state.
            carry: The carry from `init` or the previous `act`.
            timestep: The current time step, with the leading axis [num_envs].
            key: A PRNG key.

        Returns:
            (carry, action, extras). `update` receives the extras as `Rollout.extras`.
        """

    @abstractmethod
    def update(
        self, state: Any, rollout: Rollout, reward: Array, streams: RewardStreamParams, key: Array
    ) -> tuple[Any, Metrics]:
        """Train on one rollout.

        Args:
            state: The learner's state.
            rollout: Transitions with the leading axes [time, num_envs].
            reward: The reward of each stream, [time, num_envs, streams].
            streams: The parameters of the reward streams.
            key: A PRNG key.

        Returns:
            (state, metrics).
        """

    @abstractmethod
    def get_policy_model(self, state: Any) -> PolicyModel:
        """Return the policy to evaluate and save.

        Args:
            state: The learner's state, whose arrays may be traced.

        Returns:
            The policy for the task, without exploration.
        """


class OffPolicyLearner(Component):
    """A learner that trains on replay batches, with one value head per reward stream.

    Attributes:
        batch_size: The number of sequences in a replay batch.
        window: The number of consecutive transitions in each sequence.
    """

    if TYPE_CHECKING:

        @property
        def batch_size(self) -> int: ...
        @property
        def window(self) -> int: ...

    else:
        batch_size: eqx.AbstractVar[int]
        window: eqx.AbstractVar[int]

    @abstractmethod
    def init(self, context: InitContext, stream_count: int) -> Any:
        """Create the initial state.

        Args:
            context: The environment specification and the probe rollout.
            stream_count: The number of reward streams.

        Returns:
            A pytree of NumPy arrays.
        """

    @property
    def has_directed_exploration(self) -> bool:
        """Whether `act` explores better than a random policy, even before the first reward."""
        return False

    @property
    def has_continuous_actions(self) -> bool:
        """Whether the learner is for continuous action spaces."""
        return False

    @property
    def trained_steps_per_sequence(self) -> int:
        """The number of steps in the loss of one sequence. It is 1 for an n-step return."""
        return 1

    def with_image_defaults(self) -> Self:
        """Train on about 32 steps per update, with a learning rate that suits so few."""
        batch_size = max(4, 32 // self.trained_steps_per_sequence)
        return self.with_upper_bounds(batch_size=batch_size, learning_rate=5e-4)

    def with_her_defaults(self, has_long_horizon: bool, action_repeat: int) -> Self:
        """Return the settings for the dense learning signal that goal relabeling provides.

        Args:
            has_long_horizon: Whether the discount is close to 1.
            action_repeat: The number of steps for which the agent repeats each action.

        Returns:
            The retuned learner.

        Raises:
            OutriderError: If the learner cannot train on relabeled transitions.
        """
        return self

    def init_carry(self, context: InitContext) -> Any:
        """Create the initial carry of `act`, such as a recurrent state.

        Args:
            context: The environment specification and the probe rollout.

        Returns:
            A pytree of NumPy arrays [num_envs, ...]. It is empty by default.
        """
        return ()

    def get_stored_carry(self, carry: Any) -> Any:
        """Select the part of the carry that the replay buffer stores with each transition.

        Args:
            carry: The carry that `act` returned.

        Returns:
            The value of `BehaviorInfo.carry`. It is empty by default.
        """
        return ()

    @abstractmethod
    def act(
        self, state: Any, carry: Any, timestep: TimeStep, streams: RewardStreamParams, key: Array
    ) -> tuple[Any, Action, Array]:
        """Select an action in each environment, with the learner's exploration strategy.

        Args:
            state: The learner's state.
            carry: The carry from `init_carry` or the previous `act`.
            timestep: The current time step, with the leading axis [num_envs].
            streams: The parameters of the reward streams.
            key: A PRNG key.

        Returns:
            (carry, action, probabilities [num_envs, spec.action_count]). The probabilities are
            stored as `BehaviorInfo.probabilities`.
        """

    def compute_state_value(self, state: Any, observation: Observation) -> Array:
        """Estimate extrinsic state values. Only a goal-conditioned policy's learner needs this.

        Args:
            state: The learner's state.
            observation: Observations with the leading axis [batch].

        Returns:
            The values of stream 0, [batch], in units of its `RewardStreamParams.scale`.
        """
        raise OutriderError(f"{type(self).__name__} does not implement compute_state_value.")

    def update_normalizers(self, state: Any, observation: Observation) -> Any:
        """Update the statistics that normalize the inputs, once per rollout.

        Args:
            state: The learner's state.
            observation: The rollout's next observations, with the leading axis [batch].

        Returns:
            The updated state.
        """
        return state

    def observe_transitions(
        self, state: Any, rollout: Rollout, reward: Array, streams: RewardStreamParams
    ) -> Any:
        """Process each transition once, when it is added to the replay buffer.

        Args:
            state: The learner's state.
            rollout: Transitions with the leading axes [time, num_envs].
            reward: The reward of each stream, [time, num_envs, streams].
            streams: The parameters of the reward streams.

        Returns:
            The updated state.
        """
        return state

    @abstractmethod
    def update(
        self, state: Any, batch: ReplayBatch, streams: RewardStreamParams, key: Array
    ) -> tuple[Any, Array]:
        """Train on one replay batch.

        Args:
            state: The learner's state.
            batch: Sequences with the leading axes [window, batch_size].
            streams: The parameters of the reward streams.
            key: A PRNG key.

        Returns:
            (state, priority [batch_size]). A sequence's priority is the magnitude of its error.
        """

    @abstractmethod
    def get_policy_model(self, state: Any) -> PolicyModel:
        """Return the policy to evaluate and save.

        Args:
            state: The learner's state, whose arrays may be traced.

        Returns:
            The policy for the task, without exploration.
        """
