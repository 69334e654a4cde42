"""The action distribution, which covers discrete, continuous and mixed action spaces."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import UniformNoiseFunction
from outrider.core.pytrees import tree_where
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import ACTION_MASK_KEY, Action, Observation, get_batch_size

_MASKED_LOGIT = -1e9  # finite, so that 0 * log 0 stays 0
_PADDING_LOGIT = 4 * _MASKED_LOGIT
_LOG_SQRT_2PI = 0.5 * math.log(math.tau)


def mask_scores(scores: Array, observation: Observation) -> Array:
    """Set the scores of masked actions to `_MASKED_LOGIT`, if `observation` has an action mask."""
    if ACTION_MASK_KEY not in observation:
        return scores
    return jnp.where(observation[ACTION_MASK_KEY] > 0, scores, _MASKED_LOGIT)


def sample_random_action(
    spec: EnvironmentSpec, observation: Observation, key: Array
) -> tuple[Action, Array]:
    """Return a uniformly random unmasked action, and its `BehaviorInfo.probabilities`."""
    batch_size = get_batch_size(observation)
    samples = jax.random.uniform(key, (batch_size, sum(spec.discrete_sizes) + spec.continuous_size))
    scores, continuous = jnp.split(samples, [sum(spec.discrete_sizes)], -1)
    discrete = _group_by_variable(spec, mask_scores(scores, observation)).argmax(-1)
    probabilities = compute_uniform_probabilities(spec, observation, batch_size)
    return Action(discrete, 2 * continuous - 1), probabilities


def compute_uniform_probabilities(
    spec: EnvironmentSpec, observation: Observation, batch_size: int
) -> Array:
    scores = jnp.zeros((batch_size, spec.action_count))
    return jax.nn.softmax(mask_scores(scores, observation)) if spec.action_count else scores


def _group_by_variable(spec: EnvironmentSpec, scores: Array) -> Array:
    """Reshape `scores` to [..., variables, max_size], padding the smaller discrete variables.

    With a single array, compilation time does not grow with the number of variables.
    """
    sizes, max_size = np.array(spec.discrete_sizes, int), max(spec.discrete_sizes, default=1)
    if (sizes == max_size).all():
        return scores.reshape(*scores.shape[:-1], len(sizes), max_size)
    is_category = np.arange(max_size) < sizes[:, None]
    score_indices = is_category.cumsum().reshape(is_category.shape) - 1
    return jnp.where(is_category, scores[..., score_indices], _PADDING_LOGIT)


class ActionDistribution(NamedTuple):
    """Independent categorical and Gaussian action variables.

    Attributes:
        log_probabilities: Of the categorical variables, [..., variables, max_size].
        mean: Of the Gaussian variables, [..., continuous_size].
        log_std: Of the Gaussian variables, [..., continuous_size].
    """

    log_probabilities: Array
    mean: Array
    log_std: Array

    @staticmethod
    def get_head_size(spec: EnvironmentSpec) -> int:
        """Count the network outputs that `from_head` takes.

        Args:
            spec: The environment's specification.

        Returns:
            1 logit per category, plus a mean and a scale per continuous variable.
        """
        return sum(spec.discrete_sizes) + 2 * spec.continuous_size

    @classmethod
    def from_head(
        cls, spec: EnvironmentSpec, head: Array, observation: Observation
    ) -> ActionDistribution:
        """Create the distribution from a network's outputs.

        Args:
            spec: The environment's specification.
            head: Logits, then means, then unconstrained scales, [..., get_head_size(spec)].
            observation: The observations. Actions that their mask excludes get probability 0.

        Returns:
            A distribution with the leading axes of `head`.
        """
        split_indices = np.cumsum([sum(spec.discrete_sizes), spec.continuous_size])
        logits, mean, raw_log_std = jnp.split(head, split_indices, -1)
        logits = _group_by_variable(spec, mask_scores(logits, observation))
        log_probabilities = jax.nn.log_softmax(logits)
        # The sigmoid bounds log_std to (-5, 1), and gives -0.5 for a head output of 0.
        return cls(log_probabilities, mean, 6 * jax.nn.sigmoid(raw_log_std + math.log(3)) - 5)

    def sample(self, key: Array) -> Action:
        """Sample actions during training.

        Args:
            key: A PRNG key.

        Returns:
            Actions with the leading axes of the distribution.
        """
        log_probabilities = self.log_probabilities
        keys = jax.random.split(key, 1 + (log_probabilities.size > 0))
        gumbel = jax.random.gumbel(keys[0], log_probabilities.shape)
        return self.reparameterize(gumbel, jax.random.normal(keys[-1], self.mean.shape))

    def sample_from_uniform(self, sample_uniform: UniformNoiseFunction, is_greedy: Array) -> Action:
        """Sample a batch by the Box-Muller and Gumbel-max methods, or take the mode if greedy.

        Args:
            sample_uniform: The argument of `PolicyModel.step`. It is called once.
            is_greedy: Whether to take the mode, [batch].

        Returns:
            Actions with the leading axis [batch].
        """
        log_probabilities, continuous_size = self.log_probabilities, self.mean.shape[-1]
        radius_samples, angle_samples, gumbel_samples = jnp.split(
            sample_uniform(2 * continuous_size + log_probabilities[0].size),
            [continuous_size, 2 * continuous_size],
            -1,
        )
        normal = jnp.sqrt(-2 * jnp.log(radius_samples)) * jnp.cos(math.tau * angle_samples)
        gumbel = -jnp.log(-jnp.log(gumbel_samples)).reshape(log_probabilities.shape)
        return self.reparameterize(
            *tree_where(is_greedy, (0 * log_probabilities, 0 * self.mean), (gumbel, normal))
        )

    def reparameterize(self, gumbel: Array, normal: Array) -> Action:
        """Convert noise to a sample.

        Args:
            gumbel: Standard Gumbel noise, with the shape of `log_probabilities`.
            normal: Standard normal noise, with the shape of `mean`.

        Returns:
            Actions that are differentiable in `mean` and `log_std`.
        """
        discrete = jnp.argmax(self.log_probabilities + gumbel, -1)
        return Action(discrete, self.mean + jnp.exp(self.log_std) * normal)

    def log_probability(self, action: Action) -> Array:
        """Compute the joint log probability, or log density, of actions.

        Args:
            action: Actions with the leading axes of the distribution.

        Returns:
            An array with those axes.
        """
        z_score = (action.continuous - self.mean) * jnp.exp(-self.log_std)
        total = -(0.5 * z_score**2 + self.log_std + _LOG_SQRT_2PI).sum(-1)
        return total + select_by_index(self.log_probabilities, action.discrete).sum(-1)

    def entropy(self) -> Array:
        """Return the joint entropy in nats, with the leading axes of the distribution."""
        total = (self.log_std + _LOG_SQRT_2PI + 0.5).sum(-1)
        return total - (jnp.exp(self.log_probabilities) * self.log_probabilities).sum((-2, -1))

    def compute_min_probability_penalty(self, min_probability_ratio: float) -> Array:
        """Sum max(0, log(min_probability_ratio / n) - log p) / n over the unmasked categories.

        n is the number of categories of the variable. Unlike the entropy's gradient, the gradient
        of this penalty does not vanish as p approaches 0.

        Args:
            min_probability_ratio: The threshold, as a multiple of the uniform probability.

        Returns:
            The penalty, with the leading axes of the distribution.
        """
        log_probabilities = self.log_probabilities
        category_count = (log_probabilities > _PADDING_LOGIT / 2).sum(-1, keepdims=True)
        log_threshold = jnp.log(min_probability_ratio / category_count)
        log_deficit = jax.nn.relu(log_threshold - log_probabilities)
        is_unmasked = log_probabilities > _MASKED_LOGIT / 2
        return jnp.where(is_unmasked, log_deficit / category_count, 0.0).sum((-2, -1))


def select_by_index(values: Array, index: Array) -> Array:
    """Return values[..., index] as a masked sum, whose gradient needs no slow scatter."""
    return jnp.where(np.arange(values.shape[-1]) == index[..., None], values, 0.0).sum(-1)
