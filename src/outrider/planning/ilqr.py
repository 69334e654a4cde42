"""Iterative LQR that is optimistic about model uncertainty. Actions are normalized to [-1, 1]."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.pytrees import tree_take, tree_where

CostFunction = Callable[[Array, Array], Array]


class Plan(NamedTuple):
    observations: Array  # [time + 1, ...]
    actions: Array
    gains: Array  # [time, actions, observations]: feedback on the deviation from the plan
    cost: Array


class LocalExpansion(NamedTuple):
    """The Taylor expansion of one step around the plan, in the variables [observation, action]."""

    jacobian: Array  # of the next observation
    variance: Array  # the model's variance of the next observation
    gradient: Array  # of the cost
    hessian: Array
    action: Array


def compute_backward_step(
    next_value: tuple[Array, Array], expansion: LocalExpansion, curiosity: Array, damping: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Compute one step of the backward pass.

    `next_value` is the gradient s and Hessian S of the next step's value function. Both are first
    multiplied by (I + curiosity * S W)^-1, where W is the model's diagonal variance. To first order
    this is the paper's S + sigma * S W S with sigma = -curiosity, but it cannot become indefinite.

    Returns ((gradient, Hessian) of this step's value, (feedforward, feedback gain)).
    """
    observation_size = len(next_value[0])
    optimism_matrix = np.eye(observation_size) + curiosity * next_value[1] * expansion.variance
    optimistic_value = jnp.linalg.solve(optimism_matrix, jnp.column_stack(next_value))
    gradient = expansion.gradient + expansion.jacobian.T @ optimistic_value[:, 0]
    hessian = (
        expansion.hessian + expansion.jacobian.T @ optimistic_value[:, 1:] @ expansion.jacobian
    )
    # An action at its bound stays clamped unless the descent direction points inward.
    is_free = (jnp.abs(expansion.action) < 1) | (expansion.action * gradient[observation_size:] > 0)
    action_hessian = hessian[observation_size:, observation_size:] * is_free * is_free[:, None]
    action_hessian += jnp.diag(damping + ~is_free)
    cross_hessian = hessian[observation_size:, :observation_size]
    right_hand_side = jnp.column_stack([gradient[observation_size:], cross_hessian])
    right_hand_side *= is_free[:, None]
    solution = -jnp.linalg.solve(action_hessian, right_hand_side)
    feedforward = solution[:, 0].clip(-1 - expansion.action, 1 - expansion.action)
    gain = solution[:, 1:]
    closed_loop = jnp.vstack([np.eye(observation_size), gain])
    value_hessian = closed_loop.T @ hessian @ closed_loop
    value_gradient = closed_loop.T @ (gradient + hessian[:, observation_size:] @ feedforward)
    return (value_gradient, (value_hessian + value_hessian.T) / 2), (feedforward, gain)


def simulate_plan(model: Any, cost: CostFunction, initial_observation: Array, plan: Plan) -> Plan:
    """Roll out `plan` with feedback in `model`. The terminal cost uses a zero action."""

    def simulate_step(current_observation: Array, plan_step: Any) -> tuple[Array, Any]:
        observation, action, gain = plan_step
        action = (action + gain @ (current_observation - observation)).clip(-1, 1)
        return model.step(current_observation, action), (current_observation, action)

    final_observation, (observations, actions) = jax.lax.scan(
        simulate_step, initial_observation, (plan.observations[:-1], plan.actions, plan.gains)
    )
    observations = jnp.vstack([observations, final_observation])
    total_cost = jax.vmap(cost)(observations, jnp.vstack([actions, 0 * actions[:1]])).sum()
    return Plan(
        observations, actions, plan.gains, jnp.where(jnp.isnan(total_cost), jnp.inf, total_cost)
    )


def optimize_plan(
    model: Any,
    cost: CostFunction,
    initial_plan: Plan,
    curiosity: Array,
    iterations: int,
    step_sizes: tuple[float, ...],
) -> Plan:
    """Run `iterations` iLQR iterations from `initial_plan`, an output of `simulate_plan`.

    `model` must have the methods `step` and `predict_variance`. Each iteration's line search tries
    every entry of `step_sizes`.
    """
    initial_observation = initial_plan.observations[0]
    zero_action = jnp.zeros_like(initial_plan.actions[:1])
    observation_size = len(initial_observation)

    def concatenate_arguments(function: CostFunction) -> Callable[[Array], Array]:
        return lambda point: function(point[:observation_size], point[observation_size:])

    def run_iteration(_: Array, carry: tuple[Plan, Array]) -> tuple[Plan, Array]:
        plan, damping = carry
        points = jnp.hstack([plan.observations, jnp.vstack([plan.actions, zero_action])])
        gradients = jnp.nan_to_num(jax.vmap(jax.grad(concatenate_arguments(cost)))(points))
        hessians = _project_to_psd(
            jnp.nan_to_num(jax.vmap(jax.hessian(concatenate_arguments(cost)))(points))
        )
        expansions = LocalExpansion(
            jax.vmap(jax.jacfwd(concatenate_arguments(model.step)))(points[:-1]),
            model.predict_variance(plan.observations[:-1], plan.actions),
            gradients[:-1],
            hessians[:-1],
            plan.actions,
        )
        # Scale the damping to the units of the cost.
        scaled_damping = damping * (jnp.abs(plan.cost) / len(plan.actions) + 1e-12)
        terminal_value: Any = (
            gradients[-1, :observation_size],
            hessians[-1, :observation_size, :observation_size],
        )
        backward_step: Any = functools.partial(
            compute_backward_step, curiosity=curiosity, damping=scaled_damping
        )
        feedforwards: Array
        gains: Array
        _, (feedforwards, gains) = jax.lax.scan(
            backward_step, terminal_value, expansions, reverse=True
        )
        plan = plan._replace(gains=jnp.nan_to_num(gains))

        def simulate_actions(actions: Array) -> Plan:
            return simulate_plan(model, cost, initial_observation, plan._replace(actions=actions))

        action_changes = np.array(step_sizes, np.float32)[:, None, None] * feedforwards
        candidates = jax.vmap(simulate_actions)(plan.actions + action_changes)
        best_plan = tree_take(candidates, candidates.cost.argmin())
        is_improved = best_plan.cost < plan.cost
        damping = jnp.where(is_improved, damping / 2, damping * 4).clip(1e-4, 1)
        return tree_where(is_improved, best_plan, plan), damping

    plan: Plan
    plan, _ = jax.lax.fori_loop(0, iterations, run_iteration, (initial_plan, jnp.float32(0.1)))
    return plan


def _project_to_psd(hessians: Array) -> Array:
    eigenvalues, eigenvectors = jnp.linalg.eigh(hessians)
    return (eigenvectors * eigenvalues.clip(0)[:, None]) @ eigenvectors.mT
