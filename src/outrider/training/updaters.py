"""Updaters own an agent's state, and run `learn` between rollouts or during the next one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from outrider.core.compilation import AsyncCompiledFunction
from outrider.core.types import Metrics, Rollout
from outrider.training.train_step import RngCounter, StateCoverage, TrainStep

_wait_until_ready: Callable[[Any], Any] = jax.block_until_ready


class SequentialUpdater:
    """Completes each update before the next rollout."""

    lagged_state = None

    def __init__(
        self,
        train_step: TrainStep,
        agent_state: Any,
        coverage: StateCoverage,
        rollout_shapes: Rollout,
        rng_counter: RngCounter,
    ) -> None:
        self.agent_state, self.coverage = agent_state, coverage
        arguments = agent_state, coverage, rollout_shapes, rng_counter
        self._learn = AsyncCompiledFunction(train_step.learn, *arguments, donate_argnums=(0, 1))

    @property
    def acting_state(self) -> Any:
        return self.agent_state

    def set_state(self, agent_state: Any, coverage: StateCoverage, lagged_state: Any) -> None:
        self.agent_state, self.coverage = _copy_to_device((agent_state, coverage))

    def update(self, agent_state: Any, rollout: Rollout, rng_counter: RngCounter) -> Metrics:
        metrics: Metrics
        self.agent_state, self.coverage, metrics = self._learn(
            agent_state, self.coverage, rollout, rng_counter
        )
        return metrics

    def close(self) -> None:
        pass


class OverlappedUpdater:
    """Runs each update in a thread, while the next rollout is collected with `lagged_state`.

    The lag is always one rollout, so results do not depend on timing. JAX's asynchronous dispatch
    cannot replace the thread, because it runs one thread's computations in order.
    """

    def __init__(
        self,
        train_step: TrainStep,
        agent_state: Any,
        coverage: StateCoverage,
        rollout_shapes: Rollout,
        rng_counter: RngCounter,
    ) -> None:
        self._agent, self._agent_state, self.coverage = train_step.agent, agent_state, coverage
        self.lagged_state = self._agent.get_lagged_state(agent_state)
        self._update_agent = AsyncCompiledFunction(
            train_step.update_agent, agent_state, rollout_shapes, rng_counter, donate_argnums=(0,)
        )
        # A separate program, so that reading `coverage` does not wait for an update.
        self._update_coverage = AsyncCompiledFunction(
            StateCoverage.add_steps, coverage, rollout_shapes.outcome, donate_argnums=(0,)
        )
        self._executor = ThreadPoolExecutor(1, "outrider-learner")
        self._pending_update: Future[tuple[Any, Metrics]] | None = None
        self._metrics: Metrics = {}

    @property
    def agent_state(self) -> Any:
        """The state after all updates. Reading it waits for the pending one."""
        if self._pending_update:
            self._agent_state, self._metrics = self._pending_update.result()
            self._pending_update = None
        return self._agent_state

    @property
    def acting_state(self) -> Any:
        return self.lagged_state

    def set_state(self, agent_state: Any, coverage: StateCoverage, lagged_state: Any) -> None:
        self._agent_state, self.coverage, self.lagged_state = _copy_to_device(
            (agent_state, coverage, lagged_state)
        )
        self._pending_update = None

    def update(self, agent_state: Any, rollout: Rollout, rng_counter: RngCounter) -> Metrics:
        """Start the update, and return the metrics of the previous one."""
        self._update_agent.wait_until_compiled()  # in this thread, where a deadline can abort it
        self.coverage = self._update_coverage(self.coverage, rollout.outcome)
        lagged_state = _copy_to_device(self._agent.get_lagged_state(agent_state))
        self.lagged_state = _wait_until_ready(lagged_state)  # before `agent_state` is donated
        self._pending_update = self._executor.submit(
            lambda: _wait_until_ready(self._update_agent(agent_state, rollout, rng_counter))
        )
        return self._metrics

    def close(self) -> None:
        self._executor.shutdown()


def _copy_to_device(tree: Any) -> Any:
    """Return a copy of `tree` in unaliased device buffers, which can be donated."""
    return jax.device_put(tree, may_alias=False)
