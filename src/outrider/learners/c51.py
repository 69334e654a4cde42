"""Categorical return distributions (C51)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component
from outrider.core.types import Observation
from outrider.core.validation import NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.networks.categorical_critic import project_onto_support
from outrider.networks.distributions import mask_scores


class Atoms(Component):
    """C51: represents each return as a softmax over evenly spaced atoms (Bellemare et al., 2017).

    The support is in units of the task's scale, so it needs no per-task bounds.

    Attributes:
        count: Number of atoms, at least 2.
        value_max: The task head's support is [-value_max, value_max].
        bonus_value_max: The same bound for all other heads.
        auxiliary_loss_weight: Weight of an auxiliary task that trains the hidden layers: a linear
            head predicts a softmax of the task's Q-values. The papers have none. 0 disables it.
        auxiliary_temperature: The temperature of that softmax.
    """

    count: PositiveInt = 51
    value_max: PositiveFloat = 1.5
    bonus_value_max: PositiveFloat = 10.0
    auxiliary_loss_weight: NonNegativeFloat = 1.0
    auxiliary_temperature: PositiveFloat = 0.01

    def __check_init__(self) -> None:
        if self.count < 2:
            raise OutriderError(f"Atoms.count must be at least 2, got {self.count}.")

    def get_support(self, head_count: int) -> np.ndarray:
        """Return the atom values [heads, atoms]."""
        value_maxima = [self.value_max] + [self.bonus_value_max] * (head_count - 1)
        return np.outer(value_maxima, np.linspace(-1, 1, self.count)).astype(np.float32)

    def compute_mean(self, logits: Array) -> Array:
        """Return the expected values [batch, heads, actions] of `logits` [..., atoms]."""
        return (jax.nn.softmax(logits) * self.get_support(logits.shape[1])[:, None]).sum(-1)

    def compute_auxiliary_loss(
        self, logits: Array, q_values: Array, observation: Observation
    ) -> Array:
        """Return the cross-entropy [batch] of `logits` against a softmax of `q_values`."""
        target_logits = jax.lax.stop_gradient(q_values) / self.auxiliary_temperature
        logits = mask_scores(logits, observation)
        target = jax.nn.softmax(mask_scores(target_logits, observation))
        return self.auxiliary_loss_weight * optax.softmax_cross_entropy(logits, target)

    def project_distribution(
        self, logits: Array, reward: Array, bootstrap_discount: Array
    ) -> Array:
        """Project the distribution of reward + bootstrap_discount * return onto the support.

        Each atom's mass is split linearly between its 2 nearest atoms, which preserves the mean.

        Args:
            logits: The next state's return distribution, [batch, heads, atoms].
            reward: The n-step reward, [batch, heads].
            bootstrap_discount: The discount of the next state's return, [batch, heads].

        Returns:
            Probabilities [batch, heads, atoms].
        """
        support = self.get_support(logits.shape[1])[..., None]
        values = reward.T[:, None] + bootstrap_discount.T[:, None] * support
        probabilities = jnp.moveaxis(jax.nn.softmax(logits), 0, -1)
        return jnp.moveaxis(project_onto_support(probabilities, values, support), -1, 0)
