"""Preparing an environment for a search, and scoring the trajectories that it finds."""

from dataclasses import replace

import numpy as np

from outrider.core.baseline_reward import compute_baseline_reward
from outrider.core.types import Rollout
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.observations import SUCCESS_UNREPORTED
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.episodes import EpisodeResults, EvaluationResult, SuccessRule
from outrider.go_explore.action_replay import ReplayedEpisode
from outrider.go_explore.archive import Trajectory
from outrider.go_explore.search import SearchConfig, SearchEnvironment


def create_search_environment(
    search_config: SearchConfig,
    backend: VectorEnvFactory,
    probe_rollout: Rollout,
    restore_capability: RestoreCapability,
) -> SearchEnvironment:
    spec = backend.metadata.reader.spec
    backend = replace(backend, env_factory=backend.env_factory.without_sticky_actions())
    cell_encoder = search_config.cells.fit_encoder(
        spec, probe_rollout, restore_capability.action_independent_indices
    )
    num_envs = search_config.get_num_envs(spec)
    envs = backend.make_reference_envs(num_envs, restore_capability)
    has_negative_reward = compute_baseline_reward(probe_rollout) < 0
    return SearchEnvironment(
        envs,
        num_envs,
        spec,
        restore_capability,
        cell_encoder,
        backend.episode_limit,
        has_negative_reward,
    )


def summarize_trajectory(
    trajectory: Trajectory | ReplayedEpisode, success_rule: SuccessRule
) -> EvaluationResult:
    """Return the evaluation of a policy that follows `trajectory` in every episode."""
    if isinstance(trajectory, ReplayedEpisode):
        nonterminal_rewards = trajectory.rewards[: len(trajectory.rewards) - trajectory.terminated]
        success_rule = success_rule.merge(SuccessRule(False, nonterminal_rewards.max(initial=0.0)))
    is_success_known = success_rule.is_reported or trajectory.is_success
    success_flag = trajectory.is_success if is_success_known else SUCCESS_UNREPORTED
    columns = np.array([[trajectory.score], [1], [success_flag], [trajectory.terminal_reward]])
    return EpisodeResults(*columns).summarize(success_rule)
