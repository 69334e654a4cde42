"""The data types that environments and agents exchange.

They hold NumPy arrays on the host and JAX arrays in compiled code.
"""

from typing import Any, NamedTuple

import numpy as np

type ArrayLike = Any
type Observation = dict[str, ArrayLike]
type Metrics = dict[str, ArrayLike]

# Keys of auxiliary observation entries, which are never inputs of the returned policy.
ACTION_MASK_KEY = "@mask"
CELL_KEY = "@cell"
GOAL_KEY = "@goal"
LIVES_KEY = "@lives"
INFO_KEY_PREFIX = "@info:"  # followed by an info key, or alone for the whole info as JSON

# The keys of a Gymnasium-Robotics goal observation.
ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY = "achieved_goal", "desired_goal"


def get_batch_size(observation: Observation) -> int:
    return len(next(iter(observation.values())))


class Action(NamedTuple):
    """An action of any action space, in normalized form.

    Attributes:
        discrete: Zero-based indices, int32 [..., len(spec.discrete_sizes)].
        continuous: float32 [..., spec.continuous_size], clipped to [-1, 1] and scaled to the action
            bounds before the environment receives it.
    """

    discrete: ArrayLike
    continuous: ArrayLike


class BehaviorInfo(NamedTuple):
    """What the replay buffer stores about the behavior policy.

    Attributes:
        probabilities: Action probabilities [..., spec.action_count]. Empty unless the action is a
            single discrete variable.
        goal: The goal that the agent was pursuing, [..., goal_size]. Empty if it has none.
        carry: The result of `OffPolicyLearner.get_stored_carry`.
    """

    probabilities: ArrayLike
    goal: ArrayLike
    carry: Any = ()


class TimeStep(NamedTuple):
    """The agent's input when it selects an action.

    Attributes:
        observation: The current observation, by field name.
        reward: The reward of the previous step, or 0 at the start of an episode.
        first: Whether this is the first step of an episode.
    """

    observation: Observation
    reward: ArrayLike
    first: ArrayLike


class StepResult(NamedTuple):
    """The result of an environment step.

    Attributes:
        observation: The next observation. At an episode's end it is the final observation, never
            that of the following reset.
        reward: The extrinsic reward.
        terminated: As in Gymnasium.
        truncated: As in Gymnasium.
        success: The reported success flag as int8: 1, 0, or -1 if `info` has none.
        position: Coordinates [..., 2] for visit maps, if the environment provides them. Never an
            input of an agent.
    """

    observation: Observation
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike
    success: ArrayLike
    position: ArrayLike = None

    @property
    def done(self) -> ArrayLike:
        return self.terminated | self.truncated


class SelectedGoals(NamedTuple):
    """An agent's self-selected goals, for visit maps.

    Attributes:
        goals: The observation fields that a goal determines, each [goal_count, ...].
        is_reached: Whether each step reached a goal. It locates the goals on the map if `goals`
            does not.
    """

    goals: Observation
    is_reached: ArrayLike


class Rollout(NamedTuple):
    """Consecutive steps of all environments, with the leading axes [time, num_envs].

    Attributes:
        percept: The agent's input before each step.
        action: The action taken.
        extras: The extras that `Agent.act` returned.
        outcome: The result of each step.
    """

    percept: TimeStep
    action: Action
    extras: Any
    outcome: StepResult


def stack_records(records: list[Any]) -> Any:
    """Stack equally structured records along a new leading axis, with floats as float32."""
    template = records[0]
    if template is None:
        return None
    if isinstance(template, dict):
        return {key: stack_records([record[key] for record in records]) for key in template}
    if isinstance(template, tuple):
        return type(template)(
            *(stack_records(list(column)) for column in zip(*records, strict=True))
        )
    return np.array(records, np.float32 if template.dtype.kind == "f" else template.dtype)
