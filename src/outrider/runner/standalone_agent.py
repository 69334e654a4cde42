"""The `Trainable` of a standalone API that trains one agent, such as `icql` or `journey`."""

from contextlib import closing
from typing import Any

import numpy as np

from outrider.core.interfaces import Agent, InitContext, PolicyModel
from outrider.core.types import Metrics, Rollout
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.envs.vector.base import VectorEnv
from outrider.monitoring.metrics_logger import MetricsRecord
from outrider.runner.standalone import StandaloneRun, StandaloneTrainable
from outrider.storage.checkpoint import CheckpointReader
from outrider.training.trainer import Trainer, TrainState, check_divergence


class StandaloneAgentTraining[Result](StandaloneTrainable[Result]):
    """Trains `agent` on the backend's environments, or on `envs`, one rollout per iteration."""

    def __init__(
        self,
        run: StandaloneRun,
        agent: Agent,
        backend: VectorEnvFactory,
        probe_rollout: Rollout,
        envs: VectorEnv | None = None,
    ) -> None:
        super().__init__(run)
        spec, seed = backend.metadata.reader.spec, run.config.seed
        context = InitContext(spec, probe_rollout, agent.num_envs, np.random.default_rng(seed))
        self._trainer = Trainer(agent, context, backend, seed, envs)
        run.exit_stack.enter_context(closing(self._trainer))
        self._metrics: Metrics = {}

    def start(self) -> None:
        self._trainer.start()

    def run_iteration(self) -> int:
        self._trainer.restart_if_preempted()
        step_result, self._metrics, _ = self._trainer.train_iteration(self.step_count)
        return step_result.reward.size

    def get_metrics(self) -> MetricsRecord:
        return {name: float(value) for name, value in self._metrics.items()}

    def get_training_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._get_policy_model()  # raises before a diverged state replaces the checkpoint
        return {"trainer": self._trainer.get_state()}, {}

    def load_training_state(self, reader: CheckpointReader, header: dict[str, Any]) -> None:
        train_state = reader.get_subtree("trainer").read_like(self._trainer.get_state())
        if train_state.rng_counter.step:
            self._resume_trainer(train_state)
        else:  # no iteration has completed, so the episodes may not have started
            self.start()

    def _resume_trainer(self, train_state: TrainState) -> None:
        resume_result = self._trainer.load_state(train_state, should_replay=True)
        if restarted_count := resume_result.is_restarted.sum():
            self._run.loop.add_warning(f"On resuming, {restarted_count} active episodes restarted.")

    def _get_policy_model(self) -> PolicyModel:
        check_divergence(policy_model := self._trainer.get_policy_model(), self.step_count)
        return policy_model
