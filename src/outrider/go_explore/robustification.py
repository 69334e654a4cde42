"""Train one policy on demonstrations: behavior cloning, then the backward algorithm."""

import dataclasses
import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from outrider.agents.on_policy import OnPolicyState
from outrider.core.compilation import AsyncCompiledFunction
from outrider.core.interfaces import PolicyModel
from outrider.core.plateau import PlateauTimer
from outrider.core.prng import make_key
from outrider.core.pytrees import tree_take
from outrider.core.types import Metrics
from outrider.curricula.trainer import CurriculumTrainer
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.evaluation.episodes import SuccessRule
from outrider.go_explore.backward_algorithm import BackwardVectorEnv
from outrider.go_explore.demonstrations import Demonstration
from outrider.learners.self_imitation import DemonstrationBatch, SelfImitationPPO
from outrider.storage.checkpoint import CheckpointReader
from outrider.training.collectors import ResumeResult
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import IterationResult

if TYPE_CHECKING:
    from outrider.go_explore.method import GoExplore


@dataclass
class _CloningProgress(PlateauTimer):
    """Its steps are rounds of behavior cloning."""

    best_accuracy: float = 0  # fraction of demonstrated actions that the policy reproduces


class _BackwardTraining(NamedTuple):
    trainer: CurriculumTrainer
    envs: BackwardVectorEnv


class RobustificationTrainer:
    """Trains a policy from demonstrations.

    The discount is at least `1 - 1 / reward_horizon`, so that a distant reward outweighs a near
    one. The backward algorithm is compiled on first use, because behavior cloning alone often
    solves the task.
    """

    def __init__(
        self, method: GoExplore, context: TrainingContext, reward_horizon: int = 1
    ) -> None:
        self._method, self._context, rewards = method, context, method.agent.rewards
        rewards = replace(rewards, discount=max(rewards.discount, 1 - 1 / reward_horizon))
        self._agent = agent = replace(method.agent, rewards=rewards)
        assert isinstance(agent.learner, SelfImitationPPO)
        self._learner = agent.learner
        self._cloning_state: OnPolicyState = agent.init(context.make_init_context(agent))[0]
        self._cloning = _CloningProgress()
        self._cloning_update: AsyncCompiledFunction | None = None
        self._backward: _BackwardTraining | None = None
        self.demonstrations: list[Demonstration] = []

    @property
    def is_cloning_done(self) -> bool:
        timeout_rounds = self._method.cloning_timeout_rounds
        return self._cloning.best_accuracy == 1 or self._cloning.has_expired(timeout_rounds)

    def set_demonstrations(
        self, demonstrations: list[Demonstration], should_restart_cloning: bool
    ) -> None:
        """Replace the demonstrations, and restart any active episodes."""
        self.demonstrations = demonstrations
        examples = [*itertools.chain.from_iterable(map(self._make_examples, demonstrations))]
        learner = self._learner.set_demonstrations(self._state.learner, examples)
        rewards, returns = self._state.rewards, learner.demonstrations.discounted_return
        max_abs_return = np.maximum(rewards.max_abs_return, np.abs(returns).max())
        self._state = OnPolicyState(learner, rewards._replace(max_abs_return=max_abs_return))
        if should_restart_cloning:
            self._cloning.restart()
            self._cloning.best_accuracy = 0
        if self._backward:
            self._backward.envs.set_demonstrations(demonstrations)
            self._backward.trainer.start()

    def drop_snapshots(self) -> None:
        demonstrations = [
            demonstration._replace(episode=demonstration.episode._replace(snapshots=[]))
            for demonstration in self.demonstrations
        ]
        if demonstrations:
            self.set_demonstrations(demonstrations, should_restart_cloning=False)

    def run_cloning_round(self) -> Metrics:
        cloning = self._cloning
        key_data = np.array([self._context.seed % 2**32, cloning.step_count], np.uint32)
        self._cloning_update = self._cloning_update or AsyncCompiledFunction(
            self._compute_cloning_update, self._state, key_data
        )
        self._state, device_accuracy = self._cloning_update(self._state, key_data)
        accuracy = float(device_accuracy)
        cloning.step_count += 1
        if 1 - accuracy < self._method.cloning_error_factor * (1 - cloning.best_accuracy):
            cloning.best_accuracy = accuracy
            cloning.restart()
        return {"followed": accuracy}

    def restart_if_preempted(self) -> bool:
        return self._backward is not None and self._backward.trainer.restart_if_preempted()

    def train_iteration(
        self, step_count: int, success_rule: SuccessRule, restore_capability: RestoreCapability
    ) -> IterationResult:
        if self._backward:
            trainer = self._backward.trainer
        else:
            trainer = self._create_trainer(restore_capability)
            trainer.start()
        return trainer.train_iteration(step_count, success_rule)

    def get_policy_model(self) -> PolicyModel:
        policy_model: PolicyModel = jax.tree.map(
            np.array, self._agent.get_policy_model(self._state)
        )
        return policy_model

    def get_state(self) -> dict[str, Any]:
        cloning = dataclasses.asdict(self._cloning)
        if self._backward:
            return {"cloning": cloning, "backward": self._backward.trainer.get_state()}
        return {"cloning": cloning, "agent": self._state}

    def load_state(
        self,
        reader: CheckpointReader,
        demonstrations: list[Demonstration],
        restore_capability: RestoreCapability,
    ) -> ResumeResult:
        self.demonstrations = demonstrations
        self._cloning = reader.read_scalars("cloning", _CloningProgress)
        if reader.has_subtree("backward"):
            trainer = self._create_trainer(restore_capability)
            return trainer.load_state(reader.get_subtree("backward"), should_replay=True)
        self._state = reader.get_subtree("agent").read_like(self._state)
        return ResumeResult(0, np.zeros(0, bool))

    def close(self) -> None:
        if self._backward:
            self._backward.trainer.close()

    @property
    def _state(self) -> OnPolicyState:
        return self._backward.trainer.agent_state if self._backward else self._cloning_state

    @_state.setter
    def _state(self, state: OnPolicyState) -> None:
        if self._backward:
            self._backward.trainer.agent_state = state
        else:
            self._cloning_state = state

    def _make_examples(self, demonstration: Demonstration) -> list[DemonstrationBatch]:
        episode, rewards = demonstration.episode, self._agent.rewards
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        reward_state = jax.tree.map(np.asarray, self._state.rewards)
        centered_rewards: Any = rewards.center_task_reward(
            reward_state,
            episode.rewards,  # type: ignore[arg-type]
            is_last & episode.terminated,  # type: ignore[arg-type]
        )
        # `compute_reverse_discounted_sums` would recompile for each episode length.
        reversed_returns = itertools.accumulate(
            centered_rewards[::-1],
            lambda next_return, reward: reward + rewards.discount * next_return,
        )
        returns = [*reversed_returns][::-1]
        weights = demonstration.action_reliability**2
        observations = episode.observations
        return [
            DemonstrationBatch(
                observations[index],
                tree_take(demonstration.target_actions, index),
                returns[index],
                weights[index],
            )
            for index in demonstration.imitation_indices
        ]

    def _compute_cloning_update(
        self, state: OnPolicyState, key_data: jax.Array
    ) -> tuple[OnPolicyState, jax.Array]:
        stream_params = self._agent.rewards.get_stream_params(state.rewards)
        learner, accuracy = self._learner.run_behavior_cloning(
            state.learner, stream_params, make_key(*key_data)
        )
        return state._replace(learner=learner), accuracy

    def _create_trainer(self, restore_capability: RestoreCapability) -> CurriculumTrainer:
        backend, num_envs = self._context.backend, self._agent.num_envs
        base_envs = backend.make_reference_envs(num_envs, restore_capability)
        spec = backend.metadata.reader.spec
        envs = BackwardVectorEnv(self._method.backward, base_envs, spec, num_envs)
        envs.set_demonstrations(self.demonstrations)
        trainer = CurriculumTrainer(
            self._agent,
            self._context,
            envs,
            envs.default_reset_env_count,
            should_record_all_visits=True,
        )
        trainer.agent_state = self._state
        self._backward = _BackwardTraining(trainer, envs)
        return trainer
