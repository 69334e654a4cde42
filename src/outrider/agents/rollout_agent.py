"""The base class of agents whose rollout length follows from a total number of steps."""

from typing import TYPE_CHECKING

import equinox as eqx

from outrider.core.interfaces import Agent


class RolloutAgent(Agent):
    """An agent that divides `rollout_size` steps evenly among its environments.

    Attributes:
        rollout_size: Steps per rollout, summed over all environments.
    """

    if TYPE_CHECKING:  # type checkers would treat an AbstractVar as a dataclass field

        @property
        def rollout_size(self) -> int: ...

    else:
        rollout_size: eqx.AbstractVar[int]

    @property
    def min_steps_per_env(self) -> int:
        return 1

    @property
    def steps_per_env(self) -> int:
        return max(self.min_steps_per_env, self.rollout_size // self.num_envs)
