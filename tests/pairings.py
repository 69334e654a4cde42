"""Tests every bonus with every learner. Run this file to regenerate the table in the docs."""

import functools
from dataclasses import fields, replace
from pathlib import Path

import jax
import numpy as np
import toy_envs
from gymnasium import spaces

from outrider.bonuses.bonus import NoveltyProduct
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component, Measure
from outrider.core.pytrees import tree_take
from outrider.core.types import Rollout
from outrider.methods import bonuses, registry
from outrider.runner.context import create_context

PAGE_PATH = Path(__file__).parents[1] / "docs/methods/bonuses.md"
TABLE_MARKER = "<!-- pairings: written by tests/pairings.py -->\n"

OBSERVATION_SPACES = {
    "Vectors": spaces.Box(-1, 1, (3,)),
    "Dictionaries": spaces.Dict(
        grid=spaces.Box(0, 5, (4, 4, 3), np.uint8),
        room=spaces.Discrete(100, start=2),
        speed=spaces.Box(-1, 1, (2,)),
    ),
    "Images": spaces.Box(0, 255, (2, 32, 32), np.uint8),
}
ACTION_SPACES = {
    "ppo": spaces.MultiDiscrete([2, 3]),
    "dqn": spaces.Discrete(3),
    "sac": spaces.Box(-1, 1, (2,)),
}


def get_supported_bonuses(learner, observation_space):
    """Return the names of the bonuses that initialize without an `OutriderError`.

    They are traced together, as the reward streams of one agent.
    """
    env = functools.partial(toy_envs.SpaceSampleEnv, observation_space, ACTION_SPACES[learner])
    context = create_context(
        RunConfig("spaces", learner), RuntimeArguments(env), {"num_envs": 2, "rollout_size": 32}
    )
    agent, init_context, supported = context.agent, context.make_init_context(), {}
    for name in registry.BONUSES:
        try:
            bonuses.make_bonus(name).init(init_context)
        except OutriderError:
            continue
        supported[name] = bonuses.make_bonus(name)
    agent = replace(agent, rewards=replace(agent.rewards, bonuses=tuple(supported.values())))
    state, carry = agent.init(init_context)
    timesteps, _, _, step_result = tree_take(
        init_context.probe_rollout, (slice(agent.steps_per_env), [0, 0])
    )

    def run_update(state, timesteps, step_result, key):
        _, action, extras = jax.vmap(lambda timestep: agent.act(state, carry, timestep, key))(
            timesteps
        )
        return agent.learn(state, Rollout(timesteps, action, extras, step_result), key)[0]

    next_state = jax.eval_shape(run_update, state, timesteps, step_result, jax.random.key(0))
    assert _get_structure(next_state) == _get_structure(state)
    return set(supported)


def render_table():
    rows = [["Bonus", "Estimator (encoder)", "Normalizer"], ["---"] * 3]
    for name in registry.BONUSES:
        bonus = bonuses.make_bonus(name)
        descriptions = _describe_estimator(bonus.measure), type(bonus.normalizer).__name__
        rows.append([f"`{name}`", *descriptions])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def collect_estimator_types(component):
    """Return the `Measure` types nested in `component`, which may be a tuple of components."""
    children = (
        component
        if isinstance(component, tuple)
        else [getattr(component, field.name) for field in fields(component)]
    )
    child_types = [
        collect_estimator_types(child) for child in children if isinstance(child, Component | tuple)
    ]
    return set().union(*child_types, [type(component)] if isinstance(component, Measure) else [])


def _describe_estimator(estimator):
    if isinstance(estimator, NoveltyProduct):
        return " x ".join(map(_describe_estimator, estimator.factors))
    encoder = f" ({type(estimator.encoder).__name__})" if hasattr(estimator, "encoder") else ""
    return type(estimator).__name__ + encoder


def _get_structure(state):
    return jax.tree.structure(state), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]


if __name__ == "__main__":
    prefix, _, suffix = PAGE_PATH.read_text().split(TABLE_MARKER)
    PAGE_PATH.write_text(TABLE_MARKER.join([prefix, f"\n{render_table()}\n", suffix]))
