"""The training step: act, step and reset for `steps_per_env` steps, then learn.

`ScanCollector` and `HostCollector` both call these functions.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.state_hash import StateHash, StateHashFunction
from outrider.core.episode_seeds import advance_seed
from outrider.core.interfaces import Agent, InitContext
from outrider.core.prng import make_key
from outrider.core.pytrees import merge_leading_axes, tree_where
from outrider.core.spaces import FRAME_STACK_SUFFIX
from outrider.core.types import Action, ArrayLike, Metrics, Rollout, StepResult, TimeStep
from outrider.envs.vector.jax_env import JaxEnvState, VmapEnv

_COVERAGE_SLOTS = 2**20


class RngCounter(NamedTuple):
    """The source of all of an agent's PRNG keys, so that no generator state has to be saved."""

    seed: ArrayLike
    step: ArrayLike  # steps per environment instance so far


class StateCoverage(NamedTuple):
    """A hashed bitmap of the cells visited in training, independent of the method."""

    hash_function: StateHashFunction
    is_visited: ArrayLike

    @classmethod
    def from_context(cls, init_context: InitContext) -> StateCoverage:
        return cls(StateHash().init(init_context), np.zeros(_COVERAGE_SLOTS, bool))

    def add_steps(self, step_result: StepResult) -> StateCoverage:
        observation = merge_leading_axes(step_result.observation)
        latest_observation = {
            name: values[:, -1:] if name.endswith(FRAME_STACK_SUFFIX) else values
            for name, values in observation.items()
        }
        slots = self.hash_function(latest_observation) % _COVERAGE_SLOTS
        return self._replace(is_visited=self.is_visited.at[slots].set(True))

    def estimate_state_count(self) -> int:
        """Return the linear counting estimate, which corrects for hash collisions."""
        visited_slot_count = int(np.count_nonzero(np.array(self.is_visited)))
        empty_slot_count = max(1, _COVERAGE_SLOTS - visited_slot_count)
        return round(_COVERAGE_SLOTS * np.log(_COVERAGE_SLOTS / empty_slot_count))


class ScanCollectorState(NamedTuple):
    """The active episodes of a JAX-native environment."""

    env_state: JaxEnvState
    percept: TimeStep
    carry: Any


@dataclass(frozen=True)
class TrainStep:
    agent: Agent

    def act(
        self, state: Any, carry: Any, percept: TimeStep, rng_counter: RngCounter
    ) -> tuple[Any, Action, Any]:
        return self.agent.act(
            state, carry, percept, make_key(rng_counter.seed, 2 * rng_counter.step)
        )

    def learn(
        self, state: Any, coverage: StateCoverage, rollout: Rollout, rng_counter: RngCounter
    ) -> tuple[Any, StateCoverage, Metrics]:
        state, metrics = self.update_agent(state, rollout, rng_counter)
        return state, coverage.add_steps(rollout.outcome), metrics

    def update_agent(
        self, state: Any, rollout: Rollout, rng_counter: RngCounter
    ) -> tuple[Any, Metrics]:
        return self.agent.learn(
            state, rollout, make_key(rng_counter.seed, 2 * rng_counter.step + 1)
        )

    def reset_envs(self, env: VmapEnv, carry: Any, seeds: Array) -> ScanCollectorState:
        env_state, observation = env.reset(seeds)
        percept = TimeStep(observation, jnp.zeros(len(seeds)), jnp.ones(len(seeds), bool))
        return ScanCollectorState(env_state, percept, carry)

    def collect_rollout(
        self, env: VmapEnv, state: Any, collector_state: ScanCollectorState, rng_counter: RngCounter
    ) -> tuple[ScanCollectorState, Rollout]:
        """Collect a rollout [steps_per_env, num_envs] of a JAX-native environment in one scan."""

        def scan_step(
            current: ScanCollectorState, step_index: Array
        ) -> tuple[ScanCollectorState, Rollout]:
            carry, action, extras = self.act(
                state, current.carry, current.percept, RngCounter(rng_counter.seed, step_index)
            )
            env_state, step_result = env.step(current.env_state, action)
            is_first = jnp.zeros_like(step_result.done)
            percept = TimeStep(step_result.observation, step_result.reward, is_first)
            continued = ScanCollectorState(env_state, percept, None)
            restarted = self.reset_envs(
                env, None, advance_seed(env_state.seed, self.agent.num_envs)
            )
            next_state = tree_where(step_result.done, restarted, continued)._replace(carry=carry)
            return next_state, Rollout(current.percept, action, extras, step_result)

        step_indices = rng_counter.step + np.arange(self.agent.steps_per_env, dtype=np.uint32)
        return jax.lax.scan(scan_step, collector_state, step_indices)
