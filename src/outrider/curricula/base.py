"""The curriculum interfaces, and the method that combines a curriculum with an agent."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from outrider.agents.on_policy import OnPolicy
from outrider.core.interfaces import Agent, Component
from outrider.core.types import StepResult
from outrider.core.validation import Fraction
from outrider.curricula.trainer import (
    CurriculumTrainer,
    CurriculumVectorEnv,
    count_default_reset_envs,
)
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.learners.ppo import PPO
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import compute_rewarded_mask
from outrider.training.method_trainer import TrainingMethod


class CurriculumContext(NamedTuple):
    backend: VectorEnvFactory
    restore_capability: RestoreCapability
    is_rewarded: Callable[[StepResult], np.ndarray]
    num_envs: int
    default_reset_env_count: int  # environments with a lower index run the unmodified task
    seed: int


class Curriculum(Component):
    @property
    def uses_state_restoration(self) -> bool:
        return False

    @abstractmethod
    def make_envs(self, context: CurriculumContext) -> CurriculumVectorEnv: ...


class CurriculumAgent(TrainingMethod):
    """An agent whose training episodes are partly initialized by a curriculum.

    Attributes:
        curriculum: Selects the task or the initial state of an episode.
        agent: Any agent. It has no access to the curriculum.
        ordinary: Fraction of the environments that always use the task's default reset. At least
            one environment does.
    """

    curriculum: Curriculum
    agent: Agent = OnPolicy(PPO(), num_envs=64)
    ordinary: Fraction = 0.5

    @property
    def uses_state_restoration(self) -> bool:
        return self.curriculum.uses_state_restoration

    def apply_modifier(self, modifier: Callable[[Agent], Agent]) -> Self:
        return replace(self, agent=self.agent.apply_modifier(modifier))

    def can_load_state_of(self, other: Self, context: TrainingContext) -> bool:
        has_same_curriculum = bool(self.curriculum == other.curriculum)
        return has_same_curriculum and super().can_load_state_of(other, context)

    def make_trainer(self, context: TrainingContext) -> CurriculumTrainer:
        default_reset_env_count = count_default_reset_envs(self.ordinary, self.agent.num_envs)
        curriculum_context = CurriculumContext(
            context.backend,
            context.restore_capability,
            lambda step_result: compute_rewarded_mask(step_result, context.baseline_reward),
            self.agent.num_envs,
            default_reset_env_count,
            context.seed,
        )
        envs = self.curriculum.make_envs(curriculum_context)
        return CurriculumTrainer(self.agent, context, envs, default_reset_env_count)
