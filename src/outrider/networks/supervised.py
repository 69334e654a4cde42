"""Supervised training on an in-memory dataset."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from outrider.core.compilation import jit
from outrider.core.errors import OutriderError
from outrider.core.prng import make_key
from outrider.networks.optimizer import make_adam

_UPDATES_PER_CALL = 50  # per compiled call; Ctrl-C is handled between calls


def fit_supervised[Params](
    loss: Callable[[Params, Any, Array], Array],
    params: Params,
    data: Any,
    update_count: int,
    learning_rate: float,
    seed: int,
) -> Params:
    """Minimize `loss(params, data, key)` by Adam, with the learning rate cosine-decayed to 0.

    `loss` samples its own minibatch from `data`.
    """
    optimizer = make_adam(optax.cosine_decay_schedule(learning_rate, update_count))

    def run_updates(carry: Any, data: Any, seed: Array, start: Array, stop: Array) -> Any:
        def step(update_index: Array, carry: Any) -> Any:
            key = make_key(seed, update_index)
            return optimizer.apply_gradient_step(lambda x: (loss(x, data, key), None), *carry)[:2]

        return jax.lax.fori_loop(start, stop, step, carry)

    run_compiled = jit(run_updates)
    carry = (params, optimizer.init(params))
    data = jax.device_put(data)
    for start in range(0, update_count, _UPDATES_PER_CALL):
        stop = min(start + _UPDATES_PER_CALL, update_count)
        carry = run_compiled(carry, data, *np.array([seed % 2**32, start, stop], np.uint32))
        jax.tree.leaves(carry)[0].block_until_ready()
    fitted_params: Params = jax.tree.map(np.asarray, carry[0])
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fitted_params)):
        raise OutriderError("Training diverged. Lower learning_rate, or rescale the data.")
    return fitted_params


def sample_indices(key: Array, count: int, population_size: int) -> Array:
    """Return `count` random indices in [0, population_size), with replacement."""
    return jax.random.bits(key, (count,)) % population_size
