"""Reshaping and selecting within pytrees of batched arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def merge_leading_axes[Tree](tree: Tree) -> Tree:
    """Reshape each leaf from [a, b, ...] to [a * b, ...]."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def tree_take[Tree](tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda x: x[index], tree)


def tree_where[Tree](condition: jax.Array, on_true: Tree, on_false: Tree) -> Tree:
    """Apply `jnp.where` to each leaf, with `condition` aligned to the leading axes."""

    def select_leaf(true_leaf: jax.Array, false_leaf: jax.Array) -> jax.Array:
        shape = condition.shape + (1,) * (true_leaf.ndim - condition.ndim)
        return jnp.where(condition.reshape(shape), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)


def have_same_shapes(tree: Any, other: Any) -> bool:
    """Return whether the trees have equal structures, static fields, leaf shapes and dtypes."""

    def get_signature(tree: Any) -> Any:
        leaves, treedef = jax.tree.flatten(tree)
        return treedef, [(leaf.shape, leaf.dtype) for leaf in leaves]

    return bool(get_signature(tree) == get_signature(other))


def optimization_barrier[Tree](tree: Tree) -> Tree:
    """Return `tree`, and prevent XLA from fusing its computation into its consumers."""
    result: Tree = jax.lax.optimization_barrier(tree)  # type: ignore[no-untyped-call]
    return result


def recompute_where(
    cached: jax.Array, is_stale: jax.Array, function: Callable[[Any], jax.Array], inputs: Any
) -> jax.Array:
    """Return `cached` [time, ...] with `function(inputs[t])` wherever `is_stale[t]` is True.

    `function` is evaluated only at those steps. Most observations equal the previous step's next
    observation, so a network's outputs for the latter can be reused.
    """
    cached, is_stale, inputs = jax.tree.map(jnp.asarray, (cached, is_stale, inputs))

    def compute_step(t: jax.Array) -> Any:
        return jax.lax.cond(is_stale[t], lambda: function(tree_take(inputs, t)), lambda: cached[t])

    return jax.lax.map(compute_step, jnp.arange(len(cached)))
