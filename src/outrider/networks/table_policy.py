"""The policy model of tabular agents."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.hashing import hash_rows
from outrider.core.interfaces import PolicyModel, UniformNoiseFunction
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, ArrayLike, Observation, TimeStep
from outrider.networks.distributions import ActionDistribution

_MIN_PROBABILITY = 1e-30  # added before the logarithm
_QUANTIZATION_SCALE = 4095  # for floats; odd, so that integer values lose no hash bits


def hash_observation(observation: Observation) -> ArrayLike:
    """Return a uint32 hash of each observation in a batch, identical in NumPy and JAX."""
    blocks = [
        values.reshape(len(values), -1)
        for name, values in sorted(observation.items())
        if not name.startswith("@")
    ]
    scale = np.float32(_QUANTIZATION_SCALE)
    return 1 + hash_rows([rows * scale if rows.dtype.kind == "f" else rows for rows in blocks])


class TablePolicyModel(PolicyModel):
    """Action probabilities for each known state. In an unknown state they are uniform.

    Attributes:
        state_hashes: The `hash_observation` of each row's state, [table_size].
        negative_log_probabilities: [table_size, actions]. Unused rows are last, and hold zeros.
    """

    state_hashes: ArrayLike
    negative_log_probabilities: ArrayLike

    @classmethod
    def from_probabilities(
        cls, spec: EnvironmentSpec, state_hashes: np.ndarray, probabilities: np.ndarray
    ) -> TablePolicyModel:
        """`probabilities` [states, actions] holds the first rows. The others are unused."""
        table = np.zeros((len(state_hashes), spec.action_count), np.float32)
        table[: len(probabilities)] = -np.log(probabilities + _MIN_PROBABILITY)
        return cls(spec, state_hashes.copy(), table)

    @classmethod
    def make_template(cls, spec: EnvironmentSpec, config: dict[str, Any]) -> TablePolicyModel:
        state_hashes = np.zeros(config["table_size"], np.uint32)
        return cls.from_probabilities(spec, state_hashes, np.ones((0, spec.action_count)))

    def get_config(self) -> dict[str, Any]:
        return {"table_size": len(self.state_hashes)}

    def compute_distribution(self, observation: Observation) -> ActionDistribution:
        is_match = hash_observation(observation)[:, None] == self.state_hashes
        rows = jnp.asarray(self.negative_log_probabilities)[is_match.argmax(-1)]
        logits = jnp.where(is_match.any(-1, keepdims=True), -rows, 0.0)
        return ActionDistribution.from_head(self.spec, logits, observation)

    def step(
        self,
        carry: Array,
        timestep: TimeStep,
        is_greedy: Array,
        sample_uniform: UniformNoiseFunction,
    ) -> tuple[Array, Action]:
        distribution = self.compute_distribution(timestep.observation)
        return carry, distribution.sample_from_uniform(sample_uniform, is_greedy)
