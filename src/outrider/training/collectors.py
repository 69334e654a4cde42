"""Rollout collectors: `jax.lax.scan` for JAX-native environments, a Python loop for others."""

import functools
from collections import deque
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from outrider.core.compilation import AsyncCompiledFunction, jit
from outrider.core.deadline import get_deadline
from outrider.core.episode_seeds import advance_seed
from outrider.core.types import Action, Rollout, StepResult, TimeStep, stack_records
from outrider.envs.action_replay import replay_actions
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.envs.vector.base import VectorEnv
from outrider.envs.vector.jax_env import VmapEnv
from outrider.training.train_step import RngCounter, ScanCollectorState, TrainStep


class ResumeResult(NamedTuple):
    replayed_steps: int
    is_restarted: np.ndarray  # [num_envs]: True where the active episode could not be restored


class RolloutCollector(Protocol):
    rollout_shapes: Rollout

    @property
    def state(self) -> Any:
        """The pytree of everything that changes between rollouts."""

    def start(self) -> None: ...

    def load_state(self, collector_state: Any, should_replay: bool) -> ResumeResult: ...

    def restart_if_preempted(self) -> bool:
        """Restart episodes and return True if the single instance was used between rollouts."""

    def collect_rollout(self, agent_state: Any, rng_counter: RngCounter) -> Rollout: ...

    def undo_rollout(self) -> None:
        """Revert `state` to its value before the last `collect_rollout`, for a checkpoint."""

    def close(self) -> None: ...


class ScanCollector:
    """Collects a rollout of a JAX-native environment in one compiled call."""

    def __init__(
        self,
        train_step: TrainStep,
        backend: VectorEnvFactory,
        agent_state: Any,
        carry: Any,
        seeds: np.ndarray,
    ) -> None:
        env = VmapEnv(backend.metadata.jax_env, backend.metadata.reader.spec)
        self.state: ScanCollectorState = jit(functools.partial(train_step.reset_envs, env))(
            carry, seeds
        )
        self.state = jax.tree.map(np.array, self.state)  # drops weak types
        rng_counter = RngCounter(np.uint32(0), np.uint32(0))
        self._collect = AsyncCompiledFunction(
            functools.partial(train_step.collect_rollout, env), agent_state, self.state, rng_counter
        )
        self.rollout_shapes: Rollout = self._collect.out_info[1]

    def start(self) -> None:
        pass

    def load_state(self, collector_state: ScanCollectorState, should_replay: bool) -> ResumeResult:
        self.state = collector_state
        return ResumeResult(0, np.zeros(len(collector_state.percept.first), bool))

    def restart_if_preempted(self) -> bool:
        return False

    def collect_rollout(self, agent_state: Any, rng_counter: RngCounter) -> Rollout:
        rollout: Rollout
        self._previous_state = self.state
        self.state, rollout = self._collect(agent_state, self.state, rng_counter)
        get_deadline().step_count += rollout.outcome.reward.size
        return rollout

    def undo_rollout(self) -> None:
        self.state = self._previous_state

    def close(self) -> None:
        pass


class HostCollectorState(NamedTuple):
    """The active episodes of a Python environment, with the actions needed to replay them."""

    percept: TimeStep
    carry: Any
    episode_counts: np.ndarray  # [num_envs]: completed episodes
    elapsed_steps: np.ndarray  # [num_envs]: steps in the active episode
    actions: Action  # [max(elapsed_steps), num_envs, ...], most recent last


class HostCollector:
    """Collects a rollout by stepping a `VectorEnv` from a Python loop."""

    def __init__(
        self,
        train_step: TrainStep,
        backend: VectorEnvFactory,
        agent_state: Any,
        carry: Any,
        seeds: np.ndarray,
        envs: VectorEnv | None = None,
    ) -> None:
        self._backend = backend
        self._first_seeds = seeds
        self._steps_per_env = train_step.agent.steps_per_env
        self._envs, self._instance_pool, self._last_reset_count = envs, backend.env_factory.pool, 0
        if not backend.is_slow_to_open:  # start the workers while this process traces
            self._envs = self.envs
        spec, num_envs = backend.metadata.reader.spec, len(seeds)
        flags, reward = np.ones(num_envs, bool), np.zeros(num_envs, np.float32)
        percept = TimeStep(spec.make_zero_observation(num_envs), reward, flags)
        zeros = np.zeros(num_envs, np.uint32)
        self._state = HostCollectorState(
            percept, carry, zeros, zeros.copy(), spec.make_zero_action(0, num_envs)
        )
        # One entry per rollout, so that the cost of appending is independent of episode length.
        self._action_history = deque([self._state.actions])

        # Flat leaves are much faster to pass than modules, and `act` runs at every step.
        leaves, treedef = jax.tree.flatten(agent_state)

        def act(leaves: list[Any], carry: Any, percept: TimeStep, counter_values: Any) -> Any:
            return train_step.act(
                jax.tree.unflatten(treedef, leaves), carry, percept, RngCounter(*counter_values)
            )

        self._act = AsyncCompiledFunction(act, leaves, carry, percept, np.zeros(2, np.uint32))
        step_result = StepResult(percept.observation, reward, flags, flags, flags.astype(np.int8))
        _, action, extras = self._act.out_info
        self.rollout_shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self._steps_per_env, *x.shape), x.dtype),  # type: ignore[no-untyped-call]
            Rollout(percept, action, extras, step_result),
        )

    @property
    def state(self) -> HostCollectorState:
        max_elapsed_steps = int(self._state.elapsed_steps.max())
        history = map(np.concatenate, zip(*self._action_history, strict=True))
        return self._state._replace(
            actions=Action(*(x[len(x) - max_elapsed_steps :] for x in history))
        )

    @property
    def envs(self) -> VectorEnv:
        if self._envs is None:
            seeds = self._first_seeds
            self._envs = self._backend.make_training_envs(len(seeds), int(seeds[0]))
        return self._envs

    def start(self) -> None:
        self._reset_envs(np.arange(len(self._first_seeds)))

    def load_state(self, collector_state: HostCollectorState, should_replay: bool) -> ResumeResult:
        """Replay each active episode, and restart those that miss the saved observation."""
        self._state, self._action_history = collector_state, deque([collector_state.actions])
        self.envs.skip_episodes(collector_state.episode_counts)
        env_indices, history = np.arange(len(self._first_seeds)), collector_state.actions
        lengths = collector_state.elapsed_steps.astype(int)
        first_rows = len(history.discrete) - lengths * should_replay
        sequences = [
            Action(*(array[first_row:, env_index] for array in history))
            for env_index, first_row in enumerate(first_rows)
        ]
        seeds, spec = self._get_episode_seeds(env_indices), self._backend.metadata.reader.spec
        replay = replay_actions(self.envs, env_indices, sequences, seeds, spec)
        needs_restart = replay.is_done | (replay.step_counts < lengths)
        for name, values in replay.observation.items():
            is_different = values != collector_state.percept.observation[name]
            needs_restart |= is_different.reshape(len(env_indices), -1).any(-1)
        if needs_restart.any():
            collector_state.episode_counts[needs_restart] += 1
            self._reset_envs(np.flatnonzero(needs_restart))
        self._last_reset_count = self._instance_pool.reset_count
        return ResumeResult(int(replay.step_counts.sum()), needs_restart)

    def restart_if_preempted(self) -> bool:
        is_single = self._backend.metadata.isolation == "single"
        if is_preempted := is_single and self._instance_pool.reset_count != self._last_reset_count:
            self._state.episode_counts[:] += 1
            self.start()
        return is_preempted

    def undo_rollout(self) -> None:
        self._state, self._action_history = self._previous_state

    def collect_rollout(self, agent_state: Any, rng_counter: RngCounter) -> Rollout:
        self._previous_state = self._state, self._action_history.copy()
        leaves = jax.tree.leaves(agent_state)
        all_env_indices = np.arange(len(self._first_seeds))
        transitions = []
        for step in range(rng_counter.step, rng_counter.step + self._steps_per_env):
            percept, carry, episode_counts, elapsed_steps, actions = self._state
            carry, action, extras = self._act(
                leaves, carry, percept, np.array([rng_counter.seed, step], np.uint32)
            )
            action = Action(np.asarray(action.discrete), np.asarray(action.continuous))
            step_result = self.envs.step(all_env_indices, action)
            transitions.append(Rollout(percept, action, extras, step_result))
            done = step_result.done
            next_percept = TimeStep(
                step_result.observation, step_result.reward.astype(np.float32), done
            )
            self._state = HostCollectorState(
                next_percept, carry, episode_counts + done, elapsed_steps + 1, actions
            )
            if done.any():
                self._reset_envs(np.flatnonzero(done))
        rollout: Rollout = stack_records(transitions)
        self._action_history.append(rollout.action)
        max_rollout_count = 2 + self._state.elapsed_steps.max() // self._steps_per_env
        while len(self._action_history) > max_rollout_count:
            self._action_history.popleft()
        return rollout

    def close(self) -> None:
        if self._envs:
            self._envs.close()

    def _get_episode_seeds(self, env_indices: np.ndarray) -> np.ndarray:
        seed_offsets = self._state.episode_counts[env_indices] * len(self._first_seeds)
        return np.asarray(advance_seed(self._first_seeds[env_indices], seed_offsets))

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        # Copy, because the rollout must keep the episode's final observation.
        percept = jax.tree.map(np.array, self._state.percept)
        observation = self.envs.reset(env_indices, self._get_episode_seeds(env_indices))
        for name, values in observation.items():
            percept.observation[name][env_indices] = values
        percept.reward[env_indices] = 0
        percept.first[env_indices] = True
        self._state.elapsed_steps[env_indices] = 0
        self._state = self._state._replace(percept=percept)
        self._last_reset_count = self._instance_pool.reset_count
