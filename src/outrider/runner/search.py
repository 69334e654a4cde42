"""`Search`: the `Trainable` of a standalone search, which verifies the trajectories it finds."""

import dataclasses
import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.deadline import DeadlineExceeded, get_deadline
from outrider.core.episode_seeds import SeedRange, get_first_seed
from outrider.core.types import Action
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.vector.base import SyncVectorEnv
from outrider.evaluation.episodes import SuccessRule
from outrider.go_explore.action_replay import ReplayedEpisode, replay_actions
from outrider.go_explore.archive import Trajectory
from outrider.go_explore.search import ArchiveSearch, SearchConfig
from outrider.go_explore.search_setup import create_search_environment, summarize_trajectory
from outrider.monitoring.metrics_logger import MetricsRecord
from outrider.runner.probing import ProbedEnvironment
from outrider.runner.results import SearchResult
from outrider.runner.training_loop import Trainable, TrainingLoop
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.files import to_json_values, write_json
from outrider.storage.run_directory import RunDirectory

_RECOVERY_TIMEOUT_SECONDS = 10.0
_VERIFICATION_TIME_FACTOR = 1.2  # times the estimated duration of a replay


@dataclass
class SearchState:
    """The counters that are not part of the archive. A checkpoint stores them as JSON."""

    other_steps: int  # of the probe, of aborted rounds and of earlier archives
    verification_steps: int = 0
    first_reward_step: int | None = None


class Search(Trainable):
    checkpoint_kind = "search"

    def __init__(
        self,
        search_config: SearchConfig,
        environment: ProbedEnvironment,
        arguments: RuntimeArguments,
        state: SearchState,
        loop: TrainingLoop,
    ) -> None:
        self.config, self._backend, self._probe_rollout, self._profile = environment
        self.arguments, self._state, self._loop = arguments, state, loop
        context = environment.make_training_context()
        self.target, self._visit_histogram = context.target, context.visit_histogram
        self._env_factory = self._backend.env_factory.without_sticky_actions()
        self._success_rule = SuccessRule.from_step_result(self._probe_rollout.outcome)
        search_env = create_search_environment(
            search_config, self._backend, self._probe_rollout, context.restore_capability
        )
        seed = int(get_first_seed(self.config.seed, SeedRange.TRAIN))
        self._search = ArchiveSearch(search_config, search_env, seed)
        # The latest result, and the best trajectory at that time.
        self._result: SearchResult | None = None
        self._result_trajectory: Trajectory | None = None

    @property
    def step_count(self) -> int:
        return self._state.other_steps + self._search.step_count

    @property
    def restore_capability(self) -> RestoreCapability:
        return self._search.environment.restore_capability

    @property
    def reserved_seconds(self) -> float:
        """The time for verifying the best trajectory on a new instance."""
        best = self._search.best_trajectory
        missing_count = self._env_factory.pool.count_missing_instances(1)
        seconds = missing_count * self._backend.metadata.setup_seconds
        seconds += (best.length if best else 0) * self._profile.seconds_per_step
        return min(_VERIFICATION_TIME_FACTOR * seconds, self._loop.budget.evaluation_seconds)

    def get_stop_reason(self) -> str | None:
        best = self._search.best_trajectory
        return "target" if best and self._meets_target(best) else None

    def train_iteration(self) -> None:
        self._search.run_round(self._visit_histogram.add_steps)
        self._flush_visits()

    def add_aborted_steps(self, step_count: int) -> None:
        self._state.other_steps += step_count
        self._flush_visits()

    def drop_snapshots(self) -> None:
        self._search.drop_snapshots()

    def get_metrics(self) -> MetricsRecord:
        best = self._search.best_trajectory
        return {
            "search_score": best and best.score,
            "states_found": len(self._search.archive),
            "first_reward": self._state.first_reward_step,
        }

    def get_state(self) -> tuple[Any, dict[str, Any]]:
        arrays = {
            "search": self._search.get_state(),
            "probe_rollout": self._probe_rollout,
            "visit_histogram": self._visit_histogram.state,
        }
        profile = replace(self._profile, restore_capability=self.restore_capability)
        header = {
            "config": to_json_values(vars(self.config)),
            "environment": dataclasses.asdict(profile),
            "search": dataclasses.asdict(self._state),
        }
        return arrays, header

    def load_state(self, reader: CheckpointReader) -> None:
        """Load the archive. The steps that rebuild its snapshots count as evaluation steps."""
        search_checkpoint = reader.read_arrays("search", self._search.get_state())
        self._state.verification_steps += self._search.load_state(search_checkpoint)
        self._visit_histogram.load_state(reader.get_subtree("visit_histogram"))

    def write_outputs(self, run_directory: RunDirectory) -> None:
        """Write `found.json` and the visit map. A new best trajectory is verified first."""
        result = self._result
        if result is None or self._result_trajectory is not self._search.best_trajectory:
            result = self.verify_trajectory("unfinished")[0]
        elif result.stopped_by == "unfinished":
            result = replace(result, **self._get_current_statistics())
        write_json(run_directory.search_result_path, result.to_json(), indent=None)
        run_directory.write_visit_map(result.visits)

    def verify_trajectory(self, stopped_by: str) -> tuple[SearchResult, bool]:
        """Replay the best trajectory on a new instance. Return (result, is_reproduced)."""
        search, best = self._search, self._get_best_trajectory()
        reader = self._backend.metadata.reader
        try:
            with closing(SyncVectorEnv(self._env_factory.make_env, reader)) as envs:
                episode = replay_actions(envs, reader.spec, search.seed, search.get_actions(best))
        except DeadlineExceeded:
            return self._record_unverified_result(stopped_by), True
        self._state.verification_steps += len(episode.rewards)
        if not (is_reproduced := search.is_reproduced(best, episode)):
            self._loop.add_warning(
                f"A trajectory with score {best.score:g} scored {episode.score:g} on replay."
            )
        result = self._make_result(episode, episode.actions, stopped_by)
        return self._record_result(result), is_reproduced

    def recover_result(self, stopped_by: str) -> SearchResult:
        """Return the best result after an error, verified if its replay completes in time."""
        end_time = time.perf_counter() + _RECOVERY_TIMEOUT_SECONDS
        with suppress(Exception), get_deadline().limit(end_time, is_hard=True):
            return self.verify_trajectory(stopped_by)[0]
        return self._record_unverified_result(stopped_by)

    def restart_with_replay(self) -> bool:
        """Restart without snapshots and return True, if they were in use and budget remains."""
        search, capability = self._search, self.restore_capability
        is_exhausted = self._loop.budget.get_stop_reason(self.step_count, self.reserved_seconds)
        if capability.restore_method == "replay" or is_exhausted:
            return False
        self._state.other_steps, self._result = self.step_count, None
        search_env = search.environment._replace(
            restore_capability=capability.with_replay_fallback()
        )
        self._search = ArchiveSearch(search.config, search_env, search.seed)
        return True

    def close(self) -> None:
        self._search.environment.envs.close()

    def _flush_visits(self) -> None:
        self._visit_histogram.flush(self.step_count)
        if self._state.first_reward_step is None and self._visit_histogram.state.counts[1].any():
            self._state.first_reward_step = self.step_count

    def _get_best_trajectory(self) -> Trajectory:
        latest = (trajectories[-1] for trajectories in self._search.archive.trajectories)
        return self._search.best_trajectory or max(latest, key=lambda trajectory: trajectory.length)

    def _record_result(self, result: SearchResult) -> SearchResult:
        self._result, self._result_trajectory = result, self._search.best_trajectory
        return result

    def _record_unverified_result(self, stopped_by: str) -> SearchResult:
        best = self._get_best_trajectory()
        result = self._make_result(best, self._search.get_actions(best), stopped_by)
        notes = [*result.notes, "The trajectory could not be replayed to verify its score."]
        return self._record_result(
            replace(result, reached=False if self.target else None, notes=notes)
        )

    def _get_current_statistics(self) -> dict[str, Any]:
        return {
            "steps": self.step_count,
            "seconds": self._loop.budget.elapsed_seconds,
            "cells": len(self._search.archive),
            "visits": self._visit_histogram.get_visit_map(),
        }

    def _make_result(
        self, trajectory: Trajectory | ReplayedEpisode, actions: Action, stopped_by: str
    ) -> SearchResult:
        metadata = self._backend.metadata
        has_reached = bool(self._search.best_trajectory and self._meets_target(trajectory))
        is_success_known = self._success_rule.is_reported or trajectory.is_success
        is_env_modified = self._env_factory is not self._backend.env_factory
        return SearchResult(
            reached=has_reached if self.target else None,
            score=trajectory.score,
            success=trajectory.is_success if is_success_known else None,
            seed=self._search.seed,
            actions=metadata.reader.spec.to_env_actions(actions),
            env=self.config.env,
            env_kwargs=self._env_factory.kwargs,
            own_env="env" in self.config.own_code,
            episode_limit=self._env_factory.episode_limit,
            evaluation_steps=self._state.verification_steps,
            target=str(self.target),
            stopped_by=stopped_by,
            allowed={
                "restores": self.restore_capability.restore_method,
                "domain_cells": self.arguments.cell is not None,
                "sticky_actions": 0.0 if is_env_modified else metadata.sticky_action_probability,
            },
            notes=self._loop.warnings,
            history=self._loop.metrics_logger.records,
            **self._get_current_statistics(),
        )

    def _meets_target(self, trajectory: Trajectory | ReplayedEpisode) -> bool:
        """Return whether `trajectory` meets the target.

        With negative step rewards, an episode truncated at the default limit has an overstated
        return and does not count.
        """
        search_env = self._search.environment
        length = (
            len(trajectory.rewards)
            if isinstance(trajectory, ReplayedEpisode)
            else trajectory.length
        )
        is_partial = (
            search_env.has_negative_reward
            and self._backend.has_default_episode_limit
            and length >= search_env.max_episode_steps
        )
        evaluation = summarize_trajectory(trajectory, self._success_rule)
        return not is_partial and self.target.is_met(evaluation)
