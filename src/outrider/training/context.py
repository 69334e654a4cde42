"""`TrainingContext`: what a trainer needs from the run."""

from dataclasses import dataclass

import numpy as np

from outrider.core.interfaces import Agent, InitContext
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Rollout
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.target import Target
from outrider.monitoring.visit_histogram import VisitHistogram


@dataclass(frozen=True)
class TrainingContext:
    backend: VectorEnvFactory
    spec: EnvironmentSpec
    probe_rollout: Rollout
    baseline_reward: float
    restore_capability: RestoreCapability
    target: Target
    seed: int
    visit_histogram: VisitHistogram

    def make_init_context(self, agent: Agent) -> InitContext:
        rng = np.random.default_rng(self.seed)
        goal_reward_function = self.backend.metadata.goal_reward_function
        return InitContext(self.spec, self.probe_rollout, agent.num_envs, rng, goal_reward_function)
