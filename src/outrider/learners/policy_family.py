"""The policy family of Never Give Up: a bonus weight and a discount for each policy."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import Component
from outrider.core.validation import PositiveInt


class PolicyFamily(Component):
    """Policies from pure exploitation to the full bonus weight (Badia et al., 2020).

    Policy 0 maximizes only the task reward, and the last policy has the full bonus weight and the
    bonus discount. In between, the weight follows a sigmoid, and log(1 - discount) is linear.

    Attributes:
        size: Number of policies. With 1, only the policy with the full bonus weight exists.
    """

    size: PositiveInt = 8

    @property
    def bonus_weights(self) -> np.ndarray:
        """Each policy's fraction of the full bonus weight, [size]."""
        sigmoid_inputs = 2 * np.arange(1, self.size - 1) / max(self.size - 2, 1) - 1
        return np.array([0, *1 / (1 + np.exp(-10 * sigmoid_inputs)), 1], np.float32)[-self.size :]

    def compute_discounts(self, task_discount: Array, bonus_discount: Array) -> Array:
        """Return each policy's discount [size], from `task_discount` to `bonus_discount`."""
        interpolation = np.linspace(1, 0, self.size, dtype=np.float32)[::-1]
        task_factor = jnp.power(1 - task_discount, 1 - interpolation)
        return 1 - task_factor * jnp.power(1 - bonus_discount, interpolation)
