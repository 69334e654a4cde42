"""Cheap forms of memory: a gated linear recurrence, and untrained summaries of past inputs."""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.networks.layers import Linear

_MAX_TIME_CONSTANT = 256.0  # steps, at initialization
_EXCESS_GAIN = 3.0  # the few informative excesses must not be drowned by the other inputs


class GatedLinearMemory(eqx.Module):
    """h[t] = (1 - z[t]) h[t - 1] + z[t] c[t], where the gate z and the candidate c depend on x[t].

    This is minGRU (Feng et al., 2024). No weight multiplies h inside the recurrence, so unrolling
    it is elementwise. The gates start with time constants from 1 to `_MAX_TIME_CONSTANT` steps, and
    an episode's first step writes with z = 1, so slow units remember its first observation.
    """

    input_projection: Linear
    output_projection: Linear

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        gate_bias = -np.log(np.geomspace(0.1, _MAX_TIME_CONSTANT, size))
        bias = np.concatenate([gate_bias, np.zeros(size)], dtype=np.float32)
        self.input_projection = eqx.tree_at(
            lambda layer: layer.bias, Linear(size, 2 * size, rng, gain=1.0), bias
        )
        self.output_projection = Linear(2 * size, size, rng)

    def __call__(self, hidden: Array, x: Array, is_first: Array) -> tuple[Array, Array]:
        """Unroll from `hidden` [batch, size] over `x` [time, batch, size].

        Returns (outputs, states), both shaped like `x`.
        """
        gate_logit, candidate = jnp.split(self.input_projection(x), 2, -1)
        gate = jnp.where(is_first[..., None], 1.0, jax.nn.sigmoid(gate_logit))
        decay, increment = 1 - gate, gate * candidate

        def step(hidden: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            hidden = inputs[0] * hidden + inputs[1]
            return hidden, hidden

        if len(x) == 1:  # acting needs no loop
            states = decay * hidden + increment
        else:
            states = jax.lax.scan(step, hidden, (decay, increment))[1]
        return jax.nn.relu(self.output_projection(jnp.concatenate([x, states], -1))), states


@dataclass(frozen=True)
class InputHistory:
    """Untrained summaries of an episode's earlier inputs, which need no gradient through time.

    The state [batch, size] holds the last `length` inputs, most recent first, and the episode's
    first input, unless `length` is 0. If `has_maximum`, it ends with the elementwise maximum of 0
    and all earlier inputs, which for one-hot inputs is the set of symbols seen so far. The state
    is zero at an episode's start.
    """

    input_size: int
    length: int
    has_maximum: bool

    @property
    def size(self) -> int:
        return self.input_size * (self.length + bool(self.length) + self.has_maximum)

    def add_input(self, state: Array, x: Array, is_first: Array) -> Array:
        parts = []
        if self.length:
            window_size = self.input_size * self.length
            first_input = state[:, window_size : window_size + self.input_size]
            first_input = jnp.where(is_first[:, None], x, first_input)
            parts += [x, state[:, : window_size - self.input_size], first_input]
        if self.has_maximum:
            parts.append(jnp.maximum(state[:, -self.input_size :], x))
        return jnp.concatenate(parts, -1)

    def compute_features(self, state: Array, x: Array) -> Array:
        """Return `state`, with each maximum replaced by its scaled excess over the current `x`."""
        if not self.has_maximum:
            return state
        window, maximum = state[..., : -self.input_size], state[..., -self.input_size :]
        excess = _EXCESS_GAIN * jnp.maximum(maximum - x, 0)
        return jnp.concatenate([window, excess], -1) if self.length else excess
