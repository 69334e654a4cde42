"""`Trainer`: alternates rollout collection and learning for one agent."""

from typing import Any, NamedTuple

import jax
import numpy as np

from outrider.core import limits
from outrider.core.deadline import DeadlineExceeded
from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.errors import OutriderError, SnapshotError
from outrider.core.interfaces import Agent, InitContext, PolicyModel
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Metrics, Rollout, StepResult
from outrider.envs.observations import check_finite
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.envs.vector.base import VectorEnv
from outrider.monitoring.visit_histogram import VisitHistogram
from outrider.training.collectors import (
    HostCollector,
    ResumeResult,
    RolloutCollector,
    ScanCollector,
)
from outrider.training.train_step import RngCounter, StateCoverage, TrainStep
from outrider.training.updaters import OverlappedUpdater, SequentialUpdater

_ROLLOUT_MEMORY_FACTOR = 8
_MEMORY_ADVICE = "Decrease capacity (of the replay buffer), rollout_size, num_envs or width."


class TrainState(NamedTuple):
    """All state that training modifies."""

    agent: Any
    coverage: StateCoverage
    rng_counter: RngCounter
    collector_state: Any
    lagged_state: Any = None  # see `Agent.get_lagged_state`


class RolloutResult(NamedTuple):
    step_result: StepResult  # on the host, [time, envs]
    metrics: Metrics
    rollout: Rollout


def init_train_state(agent: Agent, init_context: InitContext, seed: int) -> TrainState:
    """Return the initial state, whose `collector_state` is (carry, first episode seeds)."""
    try:
        agent_state, carry = agent.init(init_context)
    except MemoryError as error:
        raise OutriderError(
            f"The method does not fit in memory: {error}. {_MEMORY_ADVICE}"
        ) from None
    _check_memory(agent, agent_state, init_context.spec)
    coverage = StateCoverage.from_context(init_context)
    rng_counter = RngCounter(np.uint32(init_context.rng.integers(2**32)), np.uint32(0))
    seeds = get_episode_seeds(seed, SeedRange.TRAIN, agent.num_envs)
    return TrainState(agent_state, coverage, rng_counter, (carry, seeds))


def check_divergence(tree: Any, step_count: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise OutriderError(
            f"Training diverged: values became NaN or infinite by step {step_count:,}. Decrease "
            "learning_rate or the reward scale. The last checkpoint is intact."
        )


class Trainer:
    """Trains one agent.

    Construction starts compilation. `start` or `load_state` then opens the environments, unless
    `envs` is given.
    """

    def __init__(
        self,
        agent: Agent,
        init_context: InitContext,
        backend: VectorEnvFactory,
        seed: int,
        envs: VectorEnv | None = None,
    ) -> None:
        self.agent = agent
        train_step = TrainStep(agent)
        # Keep the state on the host until `start` or `load_state`: an empty buffer uses no memory
        # there.
        agent_state, coverage, self._rng_counter, (carry, seeds), _ = init_train_state(
            agent, init_context, seed
        )
        lagged_state = None if backend.is_compiled else agent.get_lagged_state(agent_state)
        acting_state = agent_state if lagged_state is None else lagged_state
        collector_arguments = train_step, backend, acting_state, carry, seeds
        use_scan = backend.is_compiled and envs is None
        self._collector: RolloutCollector = (
            ScanCollector(*collector_arguments)
            if use_scan
            else HostCollector(*collector_arguments, envs)
        )
        self._updater = (SequentialUpdater if lagged_state is None else OverlappedUpdater)(
            train_step, agent_state, coverage, self._collector.rollout_shapes, self._rng_counter
        )

    @property
    def agent_state(self) -> Any:
        return self._updater.agent_state

    @agent_state.setter
    def agent_state(self, agent_state: Any) -> None:
        self._move_to_device(agent_state)

    def start(self) -> None:
        """Start or restart the episode of every environment instance."""
        self._move_to_device(self.agent_state)
        self._collector.start()

    def load_state(self, train_state: TrainState, should_replay: bool) -> ResumeResult:
        self._updater.set_state(train_state.agent, train_state.coverage, train_state.lagged_state)
        self._rng_counter = RngCounter(*map(np.uint32, train_state.rng_counter))
        return self._collector.load_state(train_state.collector_state, should_replay)

    def train_iteration(
        self, step_count: int, visit_histogram: VisitHistogram | None = None
    ) -> RolloutResult:
        """Collect one rollout and learn from it. If aborted, the state is unchanged."""
        try:
            return self._collect_and_learn(step_count, visit_histogram)
        except DeadlineExceeded, SnapshotError:
            self._collector.undo_rollout()
            raise

    def restart_if_preempted(self) -> bool:
        return self._collector.restart_if_preempted()

    def get_policy_model(self) -> PolicyModel:
        """Return a copy of the policy model, which later updates do not modify."""
        policy_model: PolicyModel = jax.tree.map(
            np.array, self.agent.get_policy_model(self.agent_state)
        )
        return policy_model

    def count_visited_states(self) -> int:
        return self._updater.coverage.estimate_state_count()

    def get_state(self) -> TrainState:
        updater = self._updater
        return TrainState(
            updater.agent_state,
            updater.coverage,
            self._rng_counter,
            self._collector.state,
            updater.lagged_state,
        )

    def close(self) -> None:
        self._updater.close()
        self._collector.close()

    def _move_to_device(self, agent_state: Any) -> None:
        lagged_state = self.agent.get_lagged_state(agent_state)
        self._updater.set_state(agent_state, self._updater.coverage, lagged_state)

    def _collect_and_learn(
        self, step_count: int, visit_histogram: VisitHistogram | None
    ) -> RolloutResult:
        rollout = self._collector.collect_rollout(self._updater.acting_state, self._rng_counter)
        step_result: StepResult = jax.tree.map(np.asarray, rollout.outcome)
        # Check the actions first, so that divergence is not reported as an environment fault.
        check_divergence(rollout.action.continuous, step_count)
        check_finite(step_result.observation, step_result.reward, step_count)
        # Observations from a reset are the only ones that are not in `step_result`.
        if (is_first := np.asarray(rollout.percept.first)).any():
            reset_percepts = jax.tree.map(lambda x: np.asarray(x)[is_first][None], rollout.percept)
            check_finite(reset_percepts.observation, reset_percepts.reward, step_count)
        if visit_histogram:
            visit_histogram.add_steps(
                step_result, self.agent.get_selected_goals(self.agent_state, rollout)
            )
        rollout = rollout._replace(outcome=rollout.outcome._replace(position=None))
        agent_state = self.agent.update_on_host(self.agent_state, rollout)
        metrics = self._updater.update(agent_state, rollout, self._rng_counter)
        self._rng_counter = self._rng_counter._replace(
            step=self._rng_counter.step + np.uint32(self.agent.steps_per_env)
        )
        return RolloutResult(step_result, metrics, rollout)


def _check_memory(agent: Agent, agent_state: Any, spec: EnvironmentSpec) -> None:
    """Require memory for 2 copies of the state, as on resuming, and 8 of a rollout."""
    state_bytes = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(agent_state))
    category_count = sum(
        sum(field.counts) for field in spec.observations + spec.actions if field.kind == "discrete"
    )
    rollout_bytes = (
        agent.num_envs * agent.steps_per_env * (spec.observation_bytes + 4 * category_count)
    )
    purpose = (
        f"A state of {state_bytes / 1e9:,.2f} GB, with rollouts of {rollout_bytes / 1e9:,.2f} GB,"
    )
    limits.require_memory(
        2 * state_bytes + _ROLLOUT_MEMORY_FACTOR * rollout_bytes, purpose, _MEMORY_ADVICE
    )
