"""PRNG keys that compile quickly.

The generator is Philox, which compiles 4 times faster than JAX's default. Each result passes
through an optimization barrier, because XLA would otherwise duplicate the generator's rounds in
every kernel that consumes it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

from outrider.core.pytrees import optimization_barrier
from outrider.core.types import ArrayLike

_PHILOX = "philox4x32"


def make_key(seed: ArrayLike, counter: ArrayLike) -> Array:
    """Return the PRNG key whose data is the uint32 pair (`seed`, `counter`)."""
    return jax.random.wrap_key_data(
        jnp.stack([seed, counter]).astype("uint32"), impl=_UNFUSED_PHILOX
    )


def _wrap_with_barrier(function: Callable[..., Array]) -> Callable[..., Any]:
    return lambda key_data, *arguments: optimization_barrier(
        function(jax.random.wrap_key_data(key_data, impl=_PHILOX), *arguments)
    )


_UNFUSED_PHILOX: Any = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl=_PHILOX)),
    split=_wrap_with_barrier(lambda key, shape: jax.random.key_data(jax.random.split(key, shape))),
    fold_in=_wrap_with_barrier(
        lambda key, data: jax.random.key_data(jax.random.fold_in(key, data))
    ),
    random_bits=_wrap_with_barrier(
        lambda key, width, shape: jax.random.bits(key, shape, f"uint{width}")
    ),
    name="outrider",
)
