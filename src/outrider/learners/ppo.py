"""Proximal policy optimization (PPO)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import InitContext
from outrider.core.learner_interfaces import OnPolicyLearner, RewardStreamParams
from outrider.core.pytrees import merge_leading_axes, recompute_where
from outrider.core.returns import compute_gae
from outrider.core.types import Action, ArrayLike, Metrics, Observation, Rollout, TimeStep
from outrider.core.validation import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from outrider.learners.base import NetworkLearner
from outrider.networks.layers import Linear, Torso
from outrider.networks.optimizer import FlatOptimizer, make_adam
from outrider.networks.policy_model import NetworkPolicyModel, PolicyNetwork, RecurrentLayer
from outrider.networks.preprocessing import Activation, TorsoConfig

type PPOParams = tuple[PolicyNetwork, Linear, Torso | None]


class PPOState(NamedTuple):
    policy_model: NetworkPolicyModel
    critic: Linear  # one value per stream, from the policy's embedding
    value_scale: ArrayLike  # [streams]: scale of the critic's outputs
    optimizer_state: Any
    critic_torso: Torso | None = None  # if set, `critic` reads its output instead

    @property
    def params(self) -> PPOParams:
        return self.policy_model.network, self.critic, self.critic_torso

    def with_params(self, params: PPOParams) -> PPOState:
        network, critic, critic_torso = params
        policy_model = self.policy_model.with_network(network)
        return self._replace(policy_model=policy_model, critic=critic, critic_torso=critic_torso)


def compute_value(state: PPOState, embedding: Array, observation: Observation) -> Array:
    """Return values [batch, streams]. `embedding` is the policy's, of `observation`."""
    if state.critic_torso is not None:
        embedding = state.critic_torso(state.policy_model.preprocessor(observation))
    return state.critic(embedding)


class PPOExtras(NamedTuple):
    log_probability: Array
    value: Array
    hidden: Array  # before the step
    next_hidden: Array


class PPOBatch(NamedTuple):
    timestep: TimeStep
    action: Action
    hidden: Array
    log_probability: Array
    advantage: Array
    value_target: Array


class PPO(NetworkLearner, OnPolicyLearner):
    """PPO (Schulman et al., 2017) on the weighted sum of the streams' advantages.

    Attributes:
        learning_rate: Learning rate of Adam.
        max_grad_norm: The gradient is clipped to this global norm.
        recurrent: Whether the policy has a recurrent layer.
        max_sequence_length: Steps of truncated backpropagation through time, if `recurrent`.
        epochs: Passes over each rollout.
        batch_size: Steps per minibatch.
        clip_range: The probability ratio is clipped to [1 - clip_range, 1 + clip_range].
        gae_lambda: The lambda of generalized advantage estimation.
        entropy_weight: Coefficient of the entropy bonus.
        min_probability_ratio: Discrete action probabilities below this multiple of the uniform
            probability are penalized.
        min_probability_weight: Coefficient of that penalty. It is multiplied by the bonus streams'
            fraction of the advantage variance.
        value_weight: Coefficient of the value loss.
        activation: The nonlinearity of the dense hidden layers.
        has_separate_critic: Whether the critic has its own hidden layers. A recurrent policy always
            shares its own.
        recurrent_layer: A GRU, or a gated linear recurrence, which is cheaper on long sequences and
            starts with time constants of up to 256 steps.
        use_previous_action: Whether a recurrent policy's input includes its previous action.
        use_previous_reward: Whether a recurrent policy's input includes the previous reward. The
            trained policy must then be given each reward.
        history_length: The number of previous observations in the policy's input, which then also
            includes the episode's first. Images, text and text-conditioned grids are excluded.
        use_episode_maximum: Whether the input includes the elementwise maximum of the episode's
            previous observations, with the same exclusions.
    """

    learning_rate: PositiveFloat = 2e-3
    max_grad_norm: PositiveFloat = 0.5
    recurrent: bool = False
    max_sequence_length: PositiveInt = 16
    epochs: PositiveInt = 4
    batch_size: PositiveInt = 512
    clip_range: PositiveFloat = 0.2
    gae_lambda: Fraction = 0.95
    entropy_weight: NonNegativeFloat = 0.01
    min_probability_ratio: PositiveFloat = 0.2
    min_probability_weight: NonNegativeFloat = 0.3
    value_weight: NonNegativeFloat = 0.5
    activation: Activation = "relu"
    has_separate_critic: bool = False
    recurrent_layer: RecurrentLayer = "gru"
    use_previous_action: bool = False
    use_previous_reward: bool = False
    history_length: NonNegativeInt = 0
    use_episode_maximum: bool = False

    @property
    def optimizer(self) -> FlatOptimizer:
        return make_adam(self.learning_rate, self.max_grad_norm)

    @property
    def torso_config(self) -> TorsoConfig:
        return replace(super().torso_config, activation=self.activation)

    def with_image_defaults(self) -> Self:
        return replace(self, width=128, depth=1, epochs=2, batch_size=128, learning_rate=1e-3)

    def init(self, context: InitContext, stream_count: int) -> tuple[PPOState, np.ndarray]:
        spec, rng = context.spec, context.rng
        action_size = sum(spec.discrete_sizes) + spec.continuous_size
        policy_model = self._build_policy_model(
            context,
            is_recurrent=self.recurrent,
            recurrent_layer=self.recurrent_layer,
            previous_action_size=action_size if self.recurrent and self.use_previous_action else 0,
            use_previous_reward=self.recurrent and self.use_previous_reward,
            history_length=self.history_length,
            use_episode_maximum=self.use_episode_maximum,
        )
        # A zero-initialized critic gives a stream without rewards zero advantages, not noise.
        critic = Linear(self.width, stream_count, rng, gain=0.0)
        critic_torso = None
        if self.has_separate_critic and not self.recurrent:
            critic_torso = Torso(policy_model.preprocessor, policy_model.config.hidden_sizes, rng)
        optimizer_state = self.optimizer.init((policy_model.network, critic, critic_torso))
        value_scale = np.zeros(stream_count, np.float32)
        state = PPOState(policy_model, critic, value_scale, optimizer_state, critic_torso)
        return state, np.zeros((context.num_envs, policy_model.carry_size), np.float32)

    def act(
        self, state: PPOState, carry: Array, timestep: TimeStep, key: Array
    ) -> tuple[Array, Action, PPOExtras]:
        policy_model = state.policy_model
        embedding, hidden = policy_model.embed(carry, timestep)
        distribution = policy_model.compute_distribution(embedding, timestep.observation)
        action = distribution.sample(key)
        value = compute_value(state, embedding, timestep.observation)
        next_carry = policy_model.make_carry(hidden, action)
        extras = PPOExtras(distribution.log_probability(action), value, carry, next_carry)
        return next_carry, action, extras

    def update(
        self,
        state: PPOState,
        rollout: Rollout,
        reward: Array,
        streams: RewardStreamParams,
        key: Array,
        auxiliary_loss: Callable[[PPOState, Array], Array] | None = None,
    ) -> tuple[PPOState, Metrics]:
        """Train on `rollout`, adding any `auxiliary_loss(state, update_index)`."""
        # Preserve the unnormalized values when a stream's scale grows (van Hasselt et al., 2016).
        value_rescale = state.value_scale / streams.scale
        critic = jax.tree.map(lambda weight: weight * value_rescale, state.critic)
        state = state._replace(critic=critic, value_scale=streams.scale)
        sequences, bonus_advantage_fraction = self._prepare_batch(
            state, rollout, reward, streams, value_rescale
        )

        sequence_count, sequence_length = sequences.advantage.shape
        minibatch_count = max(1, sequence_count * sequence_length // self.batch_size)
        sample_order = _sample_permutations(key, self.epochs, sequence_count)
        used_count = sequence_count // minibatch_count * minibatch_count
        sample_order = sample_order[:, :used_count].reshape(self.epochs * minibatch_count, -1)

        def run_update(
            carry: tuple[Any, Any], update_index: Array
        ) -> tuple[tuple[Any, Any], Metrics]:
            batch = jax.tree.map(lambda x: x[sample_order[update_index]].swapaxes(0, 1), sequences)

            def compute_loss(params: PPOParams) -> tuple[Array, Metrics]:
                trained = state.with_params(params)
                total_loss, metrics = self._compute_loss(trained, batch, bonus_advantage_fraction)
                if auxiliary_loss:
                    total_loss += auxiliary_loss(trained, update_index)
                return total_loss, metrics

            params, optimizer_state, metrics = self.optimizer.apply_gradient_step(
                compute_loss, *carry
            )
            return (params, optimizer_state), metrics

        (params, optimizer_state), metrics = jax.lax.scan(
            run_update, (state.params, state.optimizer_state), jnp.arange(len(sample_order))
        )
        state = state.with_params(params)._replace(optimizer_state=optimizer_state)
        # Update the normalizers last, so that the loss uses the same inputs as the behavior policy.
        state = self.update_normalizers(state, merge_leading_axes(rollout.outcome.observation))
        return state, jax.tree.map(jnp.mean, metrics)

    def _prepare_batch(
        self,
        state: PPOState,
        rollout: Rollout,
        reward: Array,
        streams: RewardStreamParams,
        value_rescale: Array,
    ) -> tuple[PPOBatch, Array]:
        """Return (batch [sequences, length], bonus fraction of the advantage variance)."""
        extras: PPOExtras = rollout.extras
        outcome = rollout.outcome
        next_timestep = TimeStep(outcome.observation, outcome.reward, jnp.zeros_like(outcome.done))
        value = extras.value * value_rescale
        has_truncation = (outcome.truncated & ~outcome.terminated).any(1)
        next_value = recompute_where(
            jnp.roll(value, -1, 0),
            has_truncation | (np.arange(len(value)) == len(value) - 1),
            lambda inputs: compute_value(
                state, state.policy_model.embed(*inputs)[0], inputs[1].observation
            ),
            (extras.next_hidden, next_timestep),
        )
        advantage = compute_gae(
            reward / streams.scale,
            value,
            next_value,
            outcome.terminated[..., None],
            outcome.done[..., None],
            streams.discount,
            self.gae_lambda,
        )
        mixed_advantage = (advantage * streams.weight).sum(-1)
        variances = (advantage * streams.weight).var((0, 1))
        bonus_advantage_fraction = variances[1:].sum() / (variances.sum() + 1e-20)
        centered_advantage = mixed_advantage - mixed_advantage.mean()
        mixed_advantage = centered_advantage / (mixed_advantage.std() + 1e-6)
        transitions = PPOBatch(
            rollout.percept,
            rollout.action,
            extras.hidden,
            extras.log_probability,
            mixed_advantage,
            advantage + value,
        )
        steps_per_env = len(mixed_advantage)
        max_length = self.max_sequence_length if self.recurrent else 1
        sequence_length = max(
            divisor for divisor in range(1, max_length + 1) if steps_per_env % divisor == 0
        )
        time_shape = (steps_per_env // sequence_length, sequence_length)
        sequences = jax.tree.map(
            lambda x: x.reshape(*time_shape, *x.shape[1:]).swapaxes(1, 2), transitions
        )
        return merge_leading_axes(sequences), bonus_advantage_fraction

    def _compute_loss(
        self,
        state: PPOState,
        batch: PPOBatch,
        bonus_advantage_fraction: Array,
    ) -> tuple[Array, Metrics]:
        policy_model = state.policy_model
        embedding, _ = policy_model.embed_sequence(batch.hidden, batch.timestep)
        embedding, batch = merge_leading_axes((embedding, batch))
        distribution = policy_model.compute_distribution(embedding, batch.timestep.observation)
        log_ratio = distribution.log_probability(batch.action) - batch.log_probability
        surrogate_objective = compute_clipped_objective(
            jnp.exp(log_ratio.clip(max=20.0)), batch.advantage, self.clip_range
        ).mean()
        value = compute_value(state, embedding, batch.timestep.observation)
        value_loss = ((value - batch.value_target) ** 2).sum(-1).mean()
        entropy = distribution.entropy().mean()
        loss = self.value_weight * value_loss - surrogate_objective - self.entropy_weight * entropy
        # Bonuses are nonstationary, and a nearly deterministic policy could not adapt to them.
        penalty = distribution.compute_min_probability_penalty(self.min_probability_ratio).mean()
        loss += self.min_probability_weight * bonus_advantage_fraction * penalty
        return loss, {"value_loss": value_loss, "entropy": entropy}


def _sample_permutations(key: Array, epochs: int, size: int) -> Array:
    """Return permutations [epochs, size], each with a random offset and a stride coprime to `size`.

    A sort-based shuffle would take as long as a small update.
    """
    candidates = np.arange(1, min(size, 2**31 // size) + 1)
    strides = jnp.asarray(candidates[np.gcd(candidates, size) == 1])
    stride_sample, start_sample = jax.random.uniform(key, (2, epochs, 1))
    stride = strides[(stride_sample * len(strides)).astype(int)]
    return (stride * np.arange(size) % size + (start_sample * size).astype(int)) % size


def compute_clipped_objective(ratio: Array, advantage: Array, clip_range: float) -> Array:
    return jnp.minimum(ratio * advantage, ratio.clip(1 - clip_range, 1 + clip_range) * advantage)
