"""Bandit reward models whose posteriors can be updated and sampled in compiled code."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bandits.selection_rules import ArmEstimate
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component
from outrider.core.types import ArrayLike
from outrider.core.validation import (
    Discount,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    parse_finite_array,
    parse_float,
    parse_index,
)


class BanditTransition(NamedTuple):
    context: ArrayLike
    arm: ArrayLike
    reward: ArrayLike
    next_context: ArrayLike


class BanditModel(Component):
    """A family of bandit problems, with a prior over its parameters."""

    if TYPE_CHECKING:

        @property
        def arms(self) -> int: ...

    else:
        arms: eqx.AbstractVar[int]

    def parse_context(self, context: Any) -> Any:
        if context is not None:
            raise OutriderError("This bandit takes no context. Use Normal(arms, features) for one.")
        return np.zeros(0, np.float32)

    def parse_transition(
        self, arm: Any, reward: Any, context: Any, next_context: Any
    ) -> BanditTransition:
        parsed_context = self.parse_context(context)
        parsed_reward = np.float32(parse_float("reward", reward))
        parsed_arm = np.int32(parse_index("arm", arm, self.arms))
        return BanditTransition(parsed_context, parsed_arm, parsed_reward, parsed_context)

    @abstractmethod
    def init(self) -> Any: ...

    @abstractmethod
    def update(self, posterior: Any, pull: BanditTransition) -> Any: ...

    @abstractmethod
    def estimate(self, posterior: Any, context: Array) -> ArmEstimate: ...

    @abstractmethod
    def sample_parameters(self, posterior: Any, key: Array) -> Any:
        """Sample the parameters of one problem from `posterior`."""

    @abstractmethod
    def simulate_pull(
        self, parameters: Any, pull: BanditTransition, key: Array
    ) -> tuple[BanditTransition, Array]:
        """Return `pull` with its result sampled under `parameters`, and its expected reward."""


class GaussianPosterior(NamedTuple):
    """The state of recursive least squares for each arm, with size = features + 1.

    Attributes:
        inverse_precision: The inverse of (prior precision + sum of x x^T), [arms, size, size].
        weights: The regression weights, with the intercept first, [arms, size].
        squared_error_sums: The sum of squared residuals, [arms].
        pull_counts: The number of pulls, [arms].
        reward_mean: The mean of all rewards.
        reward_squared_deviation_sum: The sum of squared deviations of all rewards from
            `reward_mean`.
    """

    inverse_precision: ArrayLike
    weights: ArrayLike
    squared_error_sums: ArrayLike
    pull_counts: ArrayLike
    reward_mean: ArrayLike
    reward_squared_deviation_sum: ArrayLike


class Normal(BanditModel):
    """Gaussian rewards whose mean is linear in the context, with separate weights per arm.

    An arm's noise variance is (its sum of squared residuals + the variance of all rewards) / its
    pull count. The model is thus invariant to the reward scale, and remains uncertain after a
    single pull.

    Attributes:
        arms: The number of arms.
        features: The size of the context vector, or 0 for no context. Features should have a
            magnitude of about 1.
        intercept_prior_variance: Prior variance of each arm's intercept, in units of the noise
            variance.
    """

    arms: PositiveInt
    features: NonNegativeInt = 0
    intercept_prior_variance: PositiveFloat = 1e3

    def parse_context(self, context: Any) -> Any:
        if not self.features:
            return super().parse_context(context)
        context = () if context is None else context
        return parse_finite_array("context", context, self.features).astype(np.float32)

    def init(self) -> GaussianPosterior:
        prior_variances = np.array(
            [self.intercept_prior_variance] + [1] * self.features, np.float32
        )
        covariances = np.tile(np.diag(prior_variances), (self.arms, 1, 1))
        weights = np.zeros((self.arms, len(prior_variances)), np.float32)
        zeros = np.zeros(self.arms, np.float32)
        return GaussianPosterior(covariances, weights, zeros, zeros, np.float32(0), np.float32(0))

    def update(self, posterior: GaussianPosterior, pull: BanditTransition) -> GaussianPosterior:
        x, is_selected = jnp.append(1.0, pull.context), np.arange(self.arms) == pull.arm
        # On an arm's first pull, its intercept is initialized to the observed reward.
        is_unpulled = (posterior.pull_counts == 0)[:, None]
        weights = jnp.where(is_unpulled, np.eye(len(x))[0] * pull.reward, posterior.weights)
        covariance_x = (posterior.inverse_precision * x).sum(-1)
        error = is_selected * (pull.reward - (weights * x).sum(-1))
        variance_factor = 1 + (covariance_x * x).sum(-1)
        gain = (is_selected / variance_factor)[:, None] * covariance_x
        reward_deviation = pull.reward - posterior.reward_mean
        mean = posterior.reward_mean + reward_deviation / (posterior.pull_counts.sum() + 1)
        return GaussianPosterior(
            posterior.inverse_precision - gain[:, :, None] * covariance_x[:, None],
            weights + gain * error[:, None],
            posterior.squared_error_sums + error**2 / variance_factor,
            posterior.pull_counts + is_selected,
            mean,
            posterior.reward_squared_deviation_sum + reward_deviation * (pull.reward - mean),
        )

    def estimate(self, posterior: GaussianPosterior, context: Array) -> ArmEstimate:
        x = jnp.append(1.0, context)
        variance_factor = jnp.maximum(((posterior.inverse_precision * x).sum(-1) * x).sum(-1), 0)
        mean = (posterior.weights * x).sum(-1)
        deviation = self.estimate_noise_std(posterior) * jnp.sqrt(variance_factor)
        return ArmEstimate(mean, deviation, posterior.pull_counts > 0)

    def estimate_noise_std(self, posterior: GaussianPosterior) -> Array:
        degrees_of_freedom = jnp.maximum(posterior.pull_counts.sum() - 1, 1)
        reward_variance = posterior.reward_squared_deviation_sum / degrees_of_freedom
        error_sums = posterior.squared_error_sums + reward_variance
        return jnp.sqrt(error_sums / jnp.maximum(posterior.pull_counts, 1))

    def sample_parameters(self, posterior: GaussianPosterior, key: Array) -> tuple[Array, Array]:
        noise_std = self.estimate_noise_std(posterior)
        is_pulled = (posterior.pull_counts > 0)[:, None]
        eigenvalues, eigenvectors = jnp.linalg.eigh(posterior.inverse_precision)
        noise = jax.random.normal(key, eigenvalues.shape)
        perturbation = noise * jnp.sqrt(eigenvalues.clip(0, 1)) * noise_std[:, None]
        default_weights = np.eye(self.features + 1)[0] * posterior.reward_mean
        mean_weights = jnp.where(is_pulled, posterior.weights, default_weights)
        return mean_weights + (eigenvectors * perturbation[:, None]).sum(-1), noise_std

    def simulate_pull(
        self, parameters: tuple[Array, Array], pull: BanditTransition, key: Array
    ) -> tuple[BanditTransition, Array]:
        is_selected = np.arange(self.arms) == pull.arm
        weights, noise_stds = parameters
        mean = (is_selected * (weights * jnp.append(1.0, pull.context)).sum(-1)).sum()
        noise_std = (is_selected * noise_stds).sum()
        return pull._replace(reward=mean + noise_std * jax.random.normal(key)), mean


class Bernoulli(BanditModel):
    """Rewards of 0 or 1, with a uniform prior on each arm's success probability.

    Attributes:
        arms: The number of arms.
    """

    arms: PositiveInt

    def parse_transition(
        self, arm: Any, reward: Any, context: Any, next_context: Any
    ) -> BanditTransition:
        binary_reward = parse_index("reward", reward, 2)
        return super().parse_transition(arm, binary_reward, context, next_context)

    def init(self) -> np.ndarray:
        return np.ones((2, self.arms), np.float32)

    def update(self, posterior: Array, pull: BanditTransition) -> Array:
        is_selected = np.arange(self.arms) == pull.arm
        return posterior + jnp.stack([pull.reward, 1 - pull.reward])[:, None] * is_selected

    def estimate(self, posterior: Array, context: Array) -> ArmEstimate:
        mean = posterior[0] / (total := posterior.sum(0))
        return ArmEstimate(mean, jnp.sqrt(mean * (1 - mean) / (total + 1)), total > 2)

    def sample_parameters(self, posterior: Array, key: Array) -> Array:
        return jax.random.beta(key, posterior[0], posterior[1])

    def simulate_pull(
        self, parameters: Array, pull: BanditTransition, key: Array
    ) -> tuple[BanditTransition, Array]:
        mean = (parameters * (np.arange(self.arms) == pull.arm)).sum()
        return pull._replace(reward=1.0 * (jax.random.uniform(key) < mean)), mean


class MDPPosterior(NamedTuple):
    reward_posterior: GaussianPosterior  # with one arm per state-action pair
    transition_counts: ArrayLike  # [states * arms, states], including a prior count of 1 per row
    values: ArrayLike  # [states]


class FiniteMDP(BanditModel):
    """A finite MDP as a bandit whose context is the state and whose arm means are Q-values.

    Each update performs one step of value iteration.

    Attributes:
        states: The number of states.
        arms: The number of actions.
        discount: The discount factor.
    """

    states: PositiveInt
    arms: PositiveInt
    discount: Discount = 0.95

    @property
    def _reward_model(self) -> Normal:
        return Normal(self.states * self.arms)

    def parse_context(self, context: Any) -> Any:
        return np.int32(parse_index("context (the state)", context, self.states))

    def parse_transition(
        self, arm: Any, reward: Any, context: Any, next_context: Any
    ) -> BanditTransition:
        next_state = np.int32(parse_index("following (the next state)", next_context, self.states))
        transition = super().parse_transition(arm, reward, context, None)
        return transition._replace(next_context=next_state)

    def init(self) -> MDPPosterior:
        shape = self.states * self.arms, self.states
        transition_counts = np.full(shape, 1 / self.states, np.float32)
        values = np.zeros(self.states, np.float32)
        return MDPPosterior(self._reward_model.init(), transition_counts, values)

    def update(self, posterior: MDPPosterior, pull: BanditTransition) -> MDPPosterior:
        state_action_pull = self._to_state_action_pull(pull)
        is_selected = np.arange(len(posterior.transition_counts))[:, None] == state_action_pull.arm
        is_next_state = np.arange(self.states) == pull.next_context
        posterior = MDPPosterior(
            self._reward_model.update(posterior.reward_posterior, state_action_pull),
            posterior.transition_counts + is_selected * is_next_state,
            posterior.values,
        )
        return posterior._replace(values=self._estimate_q_table(posterior).mean.max(-1))

    def estimate(self, posterior: MDPPosterior, context: Array) -> ArmEstimate:
        return ArmEstimate(*(column[context] for column in self._estimate_q_table(posterior)))

    def sample_parameters(self, posterior: MDPPosterior, key: Array) -> tuple[Any, Array]:
        reward_key, transition_key = jax.random.split(key)
        probabilities = jax.random.dirichlet(transition_key, posterior.transition_counts)
        reward_parameters = self._reward_model.sample_parameters(
            posterior.reward_posterior, reward_key
        )
        return reward_parameters, probabilities.cumsum(-1)

    def simulate_pull(
        self, parameters: tuple[Any, Array], pull: BanditTransition, key: Array
    ) -> tuple[BanditTransition, Array]:
        reward_key, transition_key = jax.random.split(key)
        reward_parameters, cumulative_probabilities = parameters
        sampled_pull, mean = self._reward_model.simulate_pull(
            reward_parameters, self._to_state_action_pull(pull), reward_key
        )
        state_sample = jax.random.uniform(transition_key)
        next_state = (cumulative_probabilities[sampled_pull.arm, :-1] < state_sample).sum()
        return pull._replace(reward=sampled_pull.reward, next_context=next_state), mean

    def _to_state_action_pull(self, pull: BanditTransition) -> BanditTransition:
        return pull._replace(context=jnp.zeros(0), arm=pull.context * self.arms + pull.arm)

    def _estimate_q_table(self, posterior: MDPPosterior) -> ArmEstimate:
        reward_posterior, transition_counts, values = posterior
        reward, reward_std, is_pulled = self._reward_model.estimate(reward_posterior, jnp.zeros(0))
        visit_counts = transition_counts.sum(-1)
        next_value = (transition_counts * values).sum(-1) / visit_counts
        squared_deviations = (values - next_value[:, None]) ** 2
        next_value_variance = (transition_counts * squared_deviations).sum(-1) / visit_counts**2
        reward = jnp.where(is_pulled, reward, reward_posterior.reward_mean)
        deviation = jnp.sqrt(reward_std**2 + self.discount**2 * next_value_variance)
        columns = reward + self.discount * next_value, deviation, is_pulled
        return ArmEstimate(*(column.reshape(self.states, self.arms) for column in columns))
