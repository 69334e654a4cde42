"""Abstract base classes for environments, policy models, agents and novelty estimators.

A component is an immutable module of settings. All mutable state is in the pytree that its `init`
returns, so checkpointing and resuming need no method-specific code. `init` runs on the host in
NumPy, which avoids compilation. `InitContext.probe_rollout` may determine the values of the state,
but never its shapes.
"""

import copy
import operator
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, cast

import equinox as eqx
import gymnasium
import jax
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError, make_unknown_name_error
from outrider.core.pytrees import merge_leading_axes
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import (
    Action,
    Metrics,
    Observation,
    Rollout,
    SelectedGoals,
    TimeStep,
)
from outrider.core.validation import check_fields

type UniformNoiseFunction = Callable[[int], Array]


class Component(eqx.Module):
    """Immutable settings that are validated on construction and saved with the run."""

    def __check_init__(self) -> None:
        check_fields(self)

    @classmethod
    def from_settings(cls, **settings: Any) -> Self:
        """Construct the component from user-supplied settings.

        Args:
            **settings: Field values by field name.

        Returns:
            The component.

        Raises:
            OutriderError: If a name is not a field, or a value is invalid.
        """
        for name in settings.keys() - cls.__dataclass_fields__.keys():
            raise make_unknown_name_error("setting", name, cls.__dataclass_fields__)
        return cls(**settings)

    def with_upper_bounds(self, **bounds: float) -> Self:
        """Cap this component's numeric settings, by name. Names that it lacks are ignored."""
        changes: dict[str, Any] = {
            field.name: bounds[field.name]
            for field in fields(self)
            if field.name in bounds and (getattr(self, field.name) or 0) > bounds[field.name]
        }
        return replace(self, **changes) if changes else self

    def with_image_defaults(self) -> Self:
        """Return the settings for image observations, which make each update expensive.

        Nested components already have their image defaults when this is called.
        """
        return self


def map_components[Value](function: Callable[[Component], Component], value: Value) -> Value:
    """Apply `function` to every component in `value`, a component or a tuple, innermost first.

    A subtree in which `function` changes nothing is returned as the same object.
    """
    if isinstance(value, tuple):
        items = tuple(map_components(function, item) for item in value)
        return value if all(map(operator.is_, items, value, strict=True)) else cast(Value, items)
    if not isinstance(value, Component):
        return value
    changes = {}
    for field in fields(value):
        setting = getattr(value, field.name)
        if (mapped_setting := map_components(function, setting)) is not setting:
            changes[field.name] = mapped_setting
    return cast(Value, function(replace(value, **changes) if changes else value))


class GoalRewardFunction(Protocol):
    """The environment's reward and termination functions, for relabeled goals."""

    def compute_reward_and_termination(
        self, achieved_goal: Array, desired_goal: Array, info: dict[str, Array], is_needed: Array
    ) -> tuple[Array, Array]:
        """Evaluate a batch of transitions against `desired_goal`.

        Args:
            achieved_goal: The goal that each transition achieved, [batch, ...].
            desired_goal: The goal to evaluate it against, [batch, ...].
            info: The stored `info` entries, each [batch, ...].
            is_needed: Boolean mask [batch]. Results are unspecified where it is False.

        Returns:
            (reward [batch], terminated [batch]).
        """


class InitContext(NamedTuple):
    """The inputs of a component's `init`.

    Attributes:
        spec: The environment's observation and action specification.
        probe_rollout: A random-policy rollout, as NumPy arrays.
        num_envs: The number of parallel environments.
        rng: The generator for initial parameters.
        goal_reward_function: The reward function of a goal environment, or None.
    """

    spec: EnvironmentSpec
    probe_rollout: Rollout
    num_envs: int
    rng: np.random.Generator
    goal_reward_function: GoalRewardFunction | None = None

    @property
    def probe_observations(self) -> Observation:
        """The next observations of `probe_rollout`, with time and environment axes merged."""
        return merge_leading_axes(self.probe_rollout.outcome.observation)


class Env(Component):
    """A single environment as pure JAX functions. Outrider vectorizes and autoresets it.

    Attributes:
        observation_space: The Gymnasium space of observations.
        action_space: The Gymnasium space of actions.
        max_episode_steps: The number of steps after which an episode is truncated.
    """

    if TYPE_CHECKING:  # type checkers would treat an AbstractVar as a dataclass field

        @property
        def observation_space(self) -> gymnasium.Space[Any]: ...
        @property
        def action_space(self) -> gymnasium.Space[Any]: ...
        @property
        def max_episode_steps(self) -> int: ...

    else:
        observation_space: eqx.AbstractVar[gymnasium.Space[Any]]
        action_space: eqx.AbstractVar[gymnasium.Space[Any]]
        max_episode_steps: eqx.AbstractVar[int]

    @property
    def reward_threshold(self) -> float | None:
        """The mean return at which the task counts as solved, or None."""
        return None

    @abstractmethod
    def reset(self, key: Array) -> tuple[Any, Any]:
        """Start an episode.

        Args:
            key: A PRNG key.

        Returns:
            (state, observation), where state is any pytree of arrays.
        """

    @abstractmethod
    def step(
        self, state: Any, action: Any, key: Array
    ) -> tuple[Any, Any, Array, Array, dict[str, Array]]:
        """Advance the episode by one step.

        Args:
            state: The state from `reset` or the previous `step`.
            action: An element of `action_space`.
            key: A PRNG key.

        Returns:
            (state, observation, reward, terminated, info). `reward` and `terminated` are scalars.
        """


class PolicyModel(eqx.Module):
    """A trained policy as arrays and one pure function: what a run evaluates, saves and exports.

    Every leaf is an array, and anything else is a static field. A file stores the arrays and
    `get_config()` but no code, so a user's subclass is passed again to load it.

    Attributes:
        spec: The specification of the environment that the model acts in.
    """

    spec: EnvironmentSpec = eqx.field(static=True)

    def __check_init__(self) -> None:
        for path, leaf in jax.tree.leaves_with_path(self):
            if not eqx.is_array(leaf):
                raise OutriderError(
                    f"{type(self).__name__}{jax.tree_util.keystr(path)} is a "
                    f"{type(leaf).__name__}, but every leaf of a policy model must be an array. "
                    "Declare it with equinox.field(static=True), or split the module that holds "
                    "it with equinox.partition and declare the second result static."
                )

    @property
    def carry_size(self) -> int:
        """The size of the float32 recurrent state of `step`. 0 if there is none."""
        return 0

    @property
    def requires_reward(self) -> bool:
        """Whether `Policy` raises an error if it is not given the previous reward."""
        return False

    @abstractmethod
    def step(
        self,
        carry: Array,
        timestep: TimeStep,
        is_greedy: Array,
        sample_uniform: UniformNoiseFunction,
    ) -> tuple[Array, Action]:
        """Select an action in each episode of a batch.

        Args:
            carry: The result of the previous step, [batch, carry_size]. It is zero at the start of
                an episode.
            timestep: The current time step, with the leading axis [batch].
            is_greedy: Whether to take the most probable action instead of sampling, [batch].
            sample_uniform: The only source of randomness. `sample_uniform(n)` returns samples
                [batch, n] from (0, 1), which depend only on each episode's seed and step. Call it
                at most once, because a second call repeats them.

        Returns:
            (carry, action).
        """

    def get_config(self) -> dict[str, Any]:
        """Return the JSON data that `make_template` needs, such as layer sizes."""
        return {}

    @classmethod
    @abstractmethod
    def make_template(cls, spec: EnvironmentSpec, config: dict[str, Any]) -> PolicyModel:
        """Build a model to read a file's arrays into.

        Args:
            spec: The stored `spec`.
            config: The stored result of `get_config`. Its tuples have become lists.

        Returns:
            A model with the saved model's static fields and array shapes, and any array values.
        """


def replace_spec(policy_model: PolicyModel, spec: EnvironmentSpec) -> PolicyModel:
    """Like `dataclasses.replace`, which a subclass with its own `__init__` does not support."""
    object.__setattr__(policy_model := copy.copy(policy_model), "spec", spec)
    return policy_model


class Agent(Component):
    """Selects actions and learns. It never steps an environment or observes an autoreset.

    Attributes:
        num_envs: The number of parallel environments.
        steps_per_env: The steps of each environment between two calls of `learn`.
    """

    if TYPE_CHECKING:

        @property
        def num_envs(self) -> int: ...
        @property
        def steps_per_env(self) -> int: ...

    else:
        num_envs: eqx.AbstractVar[int]
        steps_per_env: eqx.AbstractVar[int]

    @abstractmethod
    def init(self, context: InitContext) -> tuple[Any, Any]:
        """Create the initial state and carry.

        Args:
            context: The environment specification and the probe rollout.

        Returns:
            (state, carry). `learn` updates the state, and `act` updates the carry.
        """

    @abstractmethod
    def act(
        self, state: Any, carry: Any, timestep: TimeStep, key: Array
    ) -> tuple[Any, Action, Any]:
        """Select an action in each environment.

        Args:
            state: The agent's state.
            carry: The carry from `init` or the previous `act`.
            timestep: The current time step, with the leading axis [num_envs].
            key: A PRNG key.

        Returns:
            (carry, action, extras). `learn` receives the extras as `Rollout.extras`.
        """

    @abstractmethod
    def learn(self, state: Any, rollout: Rollout, key: Array) -> tuple[Any, Metrics]:
        """Update the state from one rollout.

        Args:
            state: The agent's state.
            rollout: Transitions with the leading axes [steps_per_env, num_envs].
            key: A PRNG key.

        Returns:
            (state, metrics).
        """

    @abstractmethod
    def get_policy_model(self, state: Any) -> PolicyModel:
        """Return the policy to evaluate and save. Runs on the host.

        Args:
            state: The agent's state.

        Returns:
            The policy for the task, without exploration.
        """

    def get_lagged_state(self, state: Any) -> Any:
        """Return the part of `state` that `act` reads, to collect rollouts while `learn` runs.

        Each rollout is then collected with the state from before the previous rollout's `learn`.
        This does not apply to JAX-native environments.

        Args:
            state: The agent's state.

        Returns:
            A pytree that `act` accepts as its state, or None to alternate acting and learning.
        """
        return None

    def apply_modifier(self, modifier: Callable[[Agent], Agent]) -> Agent:
        """Return `modifier(self)`. An agent that wraps another modifies the wrapped agent."""
        return modifier(self)

    def update_on_host(self, state: Any, rollout: Rollout) -> Any:
        """Do work whose size depends on the data. Runs on the host, before `learn`.

        Args:
            state: The agent's state.
            rollout: The rollout that `learn` receives next.

        Returns:
            The updated state.
        """
        return state

    def get_selected_goals(self, state: Any, rollout: Rollout) -> SelectedGoals | None:
        """Report the agent's self-selected goals, for visit maps. Runs on the host.

        Args:
            state: The state with which `rollout` was collected.
            rollout: Transitions with the leading axes [time, num_envs].

        Returns:
            The goals, or None if the agent selects none.
        """
        return None


class Measure(Component):
    """A novelty estimator for the next observations of a rollout."""

    @abstractmethod
    def init(self, context: InitContext) -> Any:
        """Create the estimator's initial state.

        Args:
            context: The environment specification and the probe rollout.

        Returns:
            A pytree of NumPy arrays.
        """

    @abstractmethod
    def score(self, state: Any, rollout: Rollout) -> tuple[Any, Array]:
        """Update the estimator from a rollout and compute the novelty of each transition.

        Args:
            state: The state from `init` or the previous `score`.
            rollout: Transitions with the leading axes [time, num_envs].

        Returns:
            (state, novelty [time, num_envs]).
        """
