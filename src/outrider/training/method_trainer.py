"""The interface through which a run trains a method, and its implementation for one agent."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx

from outrider.core.interfaces import Agent, Component, PolicyModel
from outrider.core.pytrees import have_same_shapes
from outrider.envs.vector.base import VectorEnv
from outrider.evaluation.episodes import SuccessRule
from outrider.storage.checkpoint import CheckpointReader
from outrider.training.collectors import ResumeResult
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import EpisodeStatistics, IterationResult
from outrider.training.trainer import Trainer


class MethodTrainer(ABC):
    """Trains one method. It returns its steps and episodes, and the caller counts them."""

    @abstractmethod
    def start(self) -> None:
        """Start or restart the episode of every environment instance."""

    @abstractmethod
    def restart_if_preempted(self) -> bool:
        """Restart the episodes and return True, if an evaluation has used their instances."""

    @abstractmethod
    def train_iteration(self, step_count: int, success_rule: SuccessRule) -> IterationResult:
        """Run one short unit of training. `step_count` is the run's total so far."""

    def observe_statistics(self, result: IterationResult, statistics: EpisodeStatistics) -> None:  # noqa: B027
        """Read `statistics`, to which `result` has just been added."""

    def drop_snapshots(self) -> None:  # noqa: B027
        """Switch to state restoration by replay, after a snapshot has failed."""

    @abstractmethod
    def get_policy_model(self) -> PolicyModel: ...

    @abstractmethod
    def count_visited_states(self) -> int: ...

    @abstractmethod
    def get_state(self) -> Any: ...

    @abstractmethod
    def load_state(self, reader: CheckpointReader, should_replay: bool) -> ResumeResult: ...

    @abstractmethod
    def close(self) -> None: ...


class TrainingMethod(Component):
    """A method that trains `agent` on experience that it arranges."""

    if TYPE_CHECKING:  # type checkers take an AbstractVar for a field

        @property
        def agent(self) -> Agent: ...

    else:
        agent: eqx.AbstractVar[Agent]

    @property
    def uses_state_restoration(self) -> bool:
        return False

    @property
    def has_search_phase(self) -> bool:
        """Whether the method first searches, without training a network."""
        return False

    @abstractmethod
    def make_trainer(self, context: TrainingContext) -> MethodTrainer: ...

    def can_load_state_of(self, other: Self, context: TrainingContext) -> bool:
        """Return whether this method can continue from a checkpoint of `other`."""

        def init_state(agent: Agent) -> Any:
            state, carry = agent.init(context.make_init_context(agent))
            return state, carry, agent.get_lagged_state(state)

        return self.agent.num_envs == other.agent.num_envs and have_same_shapes(
            init_state(self.agent), init_state(other.agent)
        )


class _PlainTraining(TrainingMethod):
    agent: Agent

    def make_trainer(self, context: TrainingContext) -> MethodTrainer:
        return AgentTrainer(self.agent, context)


def to_training_method(method: Agent | TrainingMethod) -> TrainingMethod:
    """Wrap a bare agent, which trains from the environment's default resets."""
    return _PlainTraining(method) if isinstance(method, Agent) else method


class AgentTrainer(MethodTrainer):
    """Trains an agent on the backend's environments, or on `envs`."""

    def __init__(
        self, agent: Agent, context: TrainingContext, envs: VectorEnv | None = None
    ) -> None:
        init_context = context.make_init_context(agent)
        self._trainer = Trainer(agent, init_context, context.backend, context.seed, envs)
        self._visit_histogram = context.visit_histogram

    @property
    def agent_state(self) -> Any:
        return self._trainer.agent_state

    @agent_state.setter
    def agent_state(self, agent_state: Any) -> None:
        self._trainer.agent_state = agent_state

    def start(self) -> None:
        self._trainer.start()

    def restart_if_preempted(self) -> bool:
        return self._trainer.restart_if_preempted()

    def train_iteration(self, step_count: int, success_rule: SuccessRule) -> IterationResult:
        step_result, metrics, rollout = self._trainer.train_iteration(
            step_count, self._visit_histogram
        )
        return IterationResult(metrics, step_result.reward.size, step_result, rollout=rollout)

    def get_policy_model(self) -> PolicyModel:
        return self._trainer.get_policy_model()

    def count_visited_states(self) -> int:
        return self._trainer.count_visited_states()

    def get_state(self) -> Any:
        return self._trainer.get_state()

    def load_state(self, reader: CheckpointReader, should_replay: bool) -> ResumeResult:
        return self._trainer.load_state(reader.read_like(self._trainer.get_state()), should_replay)

    def close(self) -> None:
        self._trainer.close()
