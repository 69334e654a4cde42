"""Returns, advantages and value rescaling. Time is axis 0, and other axes are batch axes."""

import jax
import jax.numpy as jnp
from jax import Array

_RESCALING_EPSILON = 1e-3


def compute_reverse_discounted_sums(values: Array, discounts: Array) -> Array:
    """Return s with s[t] = values[t] + discounts[t] * s[t + 1], and s = 0 after the last step."""

    def step(next_sum: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = inputs[0] + inputs[1] * next_sum
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(values[0]), (values, discounts), reverse=True)[1]


def compute_forward_discounted_sums(start: Array, values: Array, discounts: Array) -> Array:
    """Return s with s[t] = values[t] + discounts[t] * s[t - 1], and s = `start` before step 0."""

    def step(previous_sum: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = inputs[0] + inputs[1] * previous_sum
        return total, total

    return jax.lax.scan(step, start, (values, discounts))[1]


def compute_gae(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    done: Array,
    discount: Array,
    gae_lambda: float,
) -> Array:
    """Compute generalized advantage estimates [time, ...] (Schulman et al., 2016).

    delta[t] = reward[t] + discount * (1 - terminated[t]) * next_value[t] - value[t], and
    A[t] = delta[t] + discount * gae_lambda * (1 - done[t]) * A[t + 1].
    Truncation therefore cuts the trace, but still bootstraps from `next_value`.
    """
    td_error = reward + discount * ~terminated * next_value - value
    return compute_reverse_discounted_sums(td_error, discount * gae_lambda * ~done)


def compute_retrace_targets(
    reward: Array,
    action_value: Array,
    next_value: Array,
    importance_ratio: Array,
    terminated: Array,
    is_valid: Array,
    discount: Array,
) -> Array:
    """Compute Retrace targets [time, ...] for the taken actions' values (Munos et al., 2016).

    The target is action_value[t] + E[t], where E[t] = delta[t] + g[t] * c[t + 1] * E[t + 1],
    g = discount * (1 - terminated), delta = reward + g * next_value - action_value, and
    c = min(1, importance_ratio) * is_valid. `importance_ratio` is the action's probability under
    the target policy divided by that under the behavior policy.
    """
    continuation_discount = discount * ~terminated
    trace = jnp.minimum(importance_ratio, 1.0) * is_valid
    next_trace = jnp.concatenate([trace[1:], jnp.zeros_like(trace[:1])])
    return action_value + compute_reverse_discounted_sums(
        reward + continuation_discount * next_value - action_value,
        continuation_discount * next_trace,
    )


def compute_n_step_return(
    reward: Array, terminated: Array, is_valid: Array, discount: Array
) -> tuple[Array, Array, Array]:
    """Sum the discounted rewards of each sequence, stopping at the end of its episode.

    `reward` is [n, batch, streams], and `terminated` and `is_valid` are [n, batch]. Returns the
    discounted reward and the discount of the bootstrap value, both [batch, streams], and the number
    of steps summed, [batch].
    """
    discounted_reward = jnp.zeros_like(reward[0])
    bootstrap_discount = jnp.ones_like(discounted_reward)
    is_active = jnp.ones_like(is_valid[0])
    step_count = jnp.zeros(is_active.shape, jnp.int32)
    for t in range(len(reward)):
        is_active &= is_valid[t]
        discounted_reward += is_active[:, None] * bootstrap_discount * reward[t]
        bootstrap_discount *= jnp.where(is_active[:, None], discount * ~terminated[t][:, None], 1.0)
        step_count += is_active
        is_active &= ~terminated[t]
    return discounted_reward, bootstrap_discount, step_count


def signed_hyperbolic(z: Array) -> Array:
    """Rescale values by sign(z) * (sqrt(|z| + 1) - 1) + 0.001 * z (Pohlen et al., 2018)."""
    return z / (jnp.sqrt(jnp.abs(z) + 1) + 1) + _RESCALING_EPSILON * z


def signed_parabolic(z: Array) -> Array:
    """Invert `signed_hyperbolic`, without the usual formula's cancellation error in float32."""
    linear_coefficient = 1 + 2 * _RESCALING_EPSILON
    discriminant = linear_coefficient**2 + 4 * _RESCALING_EPSILON * jnp.abs(z)
    root = 2 * jnp.abs(z) / (linear_coefficient + jnp.sqrt(discriminant))
    return jnp.sign(z) * root * (root + 2)
