"""Optax optimizers that operate on a flattened parameter pytree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

_ROW_SIZE = 128


class FlatOptimizer(NamedTuple):
    transform: optax.GradientTransformation

    def init(self, params: Any) -> Any:
        """Return an all-zero state, built in NumPy because Optax's `init` compiles per shape."""
        shapes = jax.eval_shape(lambda tree: self.transform.init(_flatten_to_rows(tree)), params)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def apply_gradient_step[Params](
        self, loss: Callable[[Params], tuple[jax.Array, Any]], params: Params, state: Any
    ) -> tuple[Params, Any, Any]:
        """Take one step on `loss(params) -> (value, aux)`. Return (params, state, aux)."""
        gradient, aux = jax.grad(loss, has_aux=True)(params)
        flat_updates, state = self.transform.update(
            _flatten_to_rows(gradient), state, _flatten_to_rows(params)
        )
        flat_params, unravel = ravel_pytree(params)
        updates = unravel(jnp.ravel(flat_updates)[: len(flat_params)])
        return jax.tree.map(jnp.add, params, updates), state, aux


def make_adam(
    learning_rate: optax.ScalarOrSchedule, max_grad_norm: float = 10.0, weight_decay: float = 0.0
) -> FlatOptimizer:
    transform = optax.adamw(learning_rate, eps=1e-6, weight_decay=weight_decay)
    return _add_gradient_clipping(transform, max_grad_norm)


def make_rmsprop(
    learning_rate: optax.ScalarOrSchedule, max_grad_norm: float = 10.0
) -> FlatOptimizer:
    transform = optax.rmsprop(learning_rate, decay=0.99, eps=1e-5)
    return _add_gradient_clipping(transform, max_grad_norm)


def _add_gradient_clipping(
    transform: optax.GradientTransformation, max_grad_norm: float
) -> FlatOptimizer:
    return FlatOptimizer(optax.chain(optax.clip_by_global_norm(max_grad_norm), transform))


def _flatten_to_rows(tree: Any) -> jax.Array:
    """Concatenate the leaves of `tree` into one zero-padded array [rows, _ROW_SIZE].

    The optimizer then needs a few kernels in total instead of a few per leaf. The array is 2-D
    because XLA does not vectorize a 1-D array that it cannot divide evenly among threads, which is
    many times slower.
    """
    leaves = [leaf.ravel() for leaf in jax.tree.leaves(tree)]
    padding = np.zeros(-sum(map(len, leaves)) % _ROW_SIZE, np.float32)
    return jnp.concatenate([*leaves, padding]).reshape(-1, _ROW_SIZE)
