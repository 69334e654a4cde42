"""Training an agent on environments whose resets a curriculum controls."""

from typing import Any, Protocol

import numpy as np

from outrider.core.interfaces import Agent
from outrider.core.pytrees import tree_take
from outrider.core.types import Metrics
from outrider.envs.vector.base import VectorEnv
from outrider.evaluation.episodes import SuccessRule
from outrider.storage.checkpoint import CheckpointReader
from outrider.training.collectors import ResumeResult
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import IterationResult
from outrider.training.method_trainer import AgentTrainer


class CurriculumVectorEnv(VectorEnv, Protocol):
    """Environments that reset into other tasks, stored states or demonstrations."""

    # True while the episodes in progress at a checkpoint are replayed, which must not update the
    # curriculum.
    is_replaying: bool
    replayed_step_count: int  # steps replayed to reach initial states

    def update_curriculum(self) -> Metrics:
        """Update the sampling distribution after a rollout, and return metrics."""

    def drop_snapshots(self) -> None:
        """Discard all snapshots, and restore states by action replay from now on."""

    def get_state(self) -> Any: ...

    def load_state(self, state: Any) -> None: ...


def count_default_reset_envs(fraction: float, num_envs: int) -> int:
    return max(1, round(fraction * num_envs))


class CurriculumTrainer(AgentTrainer):
    """Trains `agent` on `envs`, whose first `default_reset_env_count` instances use default resets.

    Every step counts toward the budget, but only those instances' episodes measure the policy.
    Unless `should_record_all_visits`, only their steps enter the visit histogram.
    """

    def __init__(
        self,
        agent: Agent,
        context: TrainingContext,
        envs: CurriculumVectorEnv,
        default_reset_env_count: int,
        should_record_all_visits: bool = False,
    ) -> None:
        super().__init__(agent, context, envs)
        self._envs, self._default_reset_env_count = envs, default_reset_env_count
        self._should_record_all_visits = should_record_all_visits

    def train_iteration(self, step_count: int, success_rule: SuccessRule) -> IterationResult:
        step_result, metrics, rollout = self._trainer.train_iteration(step_count)
        default_result = tree_take(step_result, np.s_[:, : self._default_reset_env_count])
        self._visit_histogram.add_steps(
            step_result if self._should_record_all_visits else default_result
        )
        total_steps = step_result.reward.size + self._pop_replayed_steps()
        return IterationResult(
            metrics | self._envs.update_curriculum(),
            total_steps,
            default_result,
            rollout=rollout,
        )

    def drop_snapshots(self) -> None:
        self._envs.drop_snapshots()
        self.start()

    def get_state(self) -> dict[str, Any]:
        return {"agent": super().get_state(), "curriculum": self._envs.get_state()}

    def load_state(self, reader: CheckpointReader, should_replay: bool) -> ResumeResult:
        self._envs.load_state(reader.read_arrays("curriculum", self._envs.get_state()))
        self._envs.is_replaying = True
        replayed_steps, is_restarted = super().load_state(
            reader.get_subtree("agent"), should_replay
        )
        self._envs.is_replaying = False
        replayed_steps += self._pop_replayed_steps()
        return ResumeResult(replayed_steps, is_restarted[: self._default_reset_env_count])

    def _pop_replayed_steps(self) -> int:
        replayed_steps, self._envs.replayed_step_count = self._envs.replayed_step_count, 0
        return replayed_steps
