"""Scheduling of a run's stages: one trains at a time, and a plateau switches to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from outrider.envs.analysis.hidden_state import TerminationHistory
from outrider.methods.schedule import MethodSchedule
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.policy_models import get_user_code
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import EpisodeStatistics, IterationResult, StageEpisodes
from outrider.training.method_trainer import MethodTrainer
from outrider.training.plateau import PlateauDetector


@dataclass
class _StageState:
    plateau_detector: PlateauDetector = field(default_factory=PlateauDetector)
    unchecked_steps: int = 0  # since the last plateau check
    episodes: StageEpisodes = field(default_factory=StageEpisodes)  # while another stage trains


@dataclass
class SchedulerState:
    stage_index: int = 0
    # Up to the last stage that has started, with None for those that have not.
    stages: list[_StageState | None] = field(default_factory=lambda: [_StageState()])
    terminations: TerminationHistory = field(default_factory=TerminationHistory)

    def get_stage(self, stage_index: int) -> _StageState:
        """Return a stage's state, which is created on first use."""
        self.stages += [None] * (stage_index + 1 - len(self.stages))
        stage_state = self.stages[stage_index] = self.stages[stage_index] or _StageState()
        return stage_state

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> SchedulerState:
        stages = [
            stage
            and _StageState(
                PlateauDetector(**stage["plateau_detector"]),
                stage["unchecked_steps"],
                StageEpisodes(**stage["episodes"]),
            )
            for stage in data["stages"]
        ]
        return cls(data["stage_index"], stages, TerminationHistory(**data.get("terminations", {})))


class MethodScheduler:
    """Creates each stage's trainer on first use, and reports each switch to `log_message`."""

    def __init__(
        self,
        schedule: MethodSchedule,
        context: TrainingContext,
        state: SchedulerState,
        statistics: EpisodeStatistics,
        log_message: Callable[[str], None],
    ) -> None:
        self._schedule, self._context, self._log_message = schedule, context, log_message
        self.state, self._statistics = state, statistics
        self._trainers = {
            stage_index: schedule.stages[stage_index].training_method.make_trainer(context)
            for stage_index, stage_state in enumerate(state.stages)
            if stage_state
        }

    @property
    def trainer(self) -> MethodTrainer:
        return self._trainers[self.state.stage_index]

    def train_iteration(self) -> IterationResult:
        """Train the current stage once, and add the result to the statistics."""
        statistics, has_other_stages = self._statistics, len(self._schedule.stages) > 1
        if has_other_stages and self._check_plateau():
            self._switch_to_next_stage()
        if self.trainer.restart_if_preempted():
            statistics.restart_episodes()
        result = self.trainer.train_iteration(statistics.step_count, statistics.success_rule)
        statistics.add_iteration(result)
        self.trainer.observe_statistics(result, statistics)
        self._context.visit_histogram.flush(statistics.step_count)
        self.state.get_stage(self.state.stage_index).unchecked_steps += result.step_count
        if has_other_stages and result.should_switch_stage:
            self._switch_to_next_stage()
        elif (waiting_indices := self._get_waiting_indices()) and result.rollout:
            self.state.terminations.add_rollout(result.rollout)
            if self.state.terminations.has_ambiguous_rewards():
                self._switch_stage(waiting_indices[0], "Hidden state")
        return result

    def drop_snapshots(self) -> None:
        self.trainer.drop_snapshots()
        self._statistics.restart_episodes()

    def get_user_code(self) -> list[Any]:
        """Return the classes and modules that are needed to read any stage's policy."""
        policy_models = (trainer.get_policy_model() for trainer in self._trainers.values())
        return [code for policy_model in policy_models for code in get_user_code(policy_model)]

    def count_visited_states(self) -> int:
        return max(trainer.count_visited_states() for trainer in self._trainers.values())

    def get_trainer_states(self) -> dict[str, Any]:
        return {str(index): trainer.get_state() for index, trainer in self._trainers.items()}

    def load_trainer_states(self, reader: CheckpointReader, should_replay: bool) -> tuple[int, int]:
        """Restore all stages. Return the replayed step count and the restarted episode count."""
        replayed_steps = restarted_count = 0
        for stage_index, trainer in self._trainers.items():
            resume_result = trainer.load_state(reader.get_subtree(str(stage_index)), should_replay)
            is_current = stage_index == self.state.stage_index
            owner = self._statistics if is_current else self.state.get_stage(stage_index)
            owner.episodes.restart_where(resume_result.is_restarted)
            replayed_steps += resume_result.replayed_steps
            restarted_count += int(resume_result.is_restarted.sum())
        return replayed_steps, restarted_count

    def close(self) -> None:
        for trainer in self._trainers.values():
            trainer.close()

    def _check_plateau(self) -> bool:
        stage_index, target = self.state.stage_index, self._context.target
        stage, stage_state = self._schedule.stages[stage_index], self.state.get_stage(stage_index)
        if stage_state.unchecked_steps < self._schedule.plateau_check_steps:
            return False
        has_found_reward = self._statistics.first_reward_step is not None
        # Once a reward is found, state coverage counts as progress only for stage 0.
        counts_coverage = stage.coverage_counts_as_progress and not (
            stage_index and has_found_reward
        )
        state_count = self.trainer.count_visited_states() if counts_coverage else 0
        recent_result = self._statistics.summarize_recent_episodes()
        detector = stage_state.plateau_detector
        detector.update(
            stage_state.unchecked_steps, recent_result, state_count, target, stage.plateau
        )
        stage_state.unchecked_steps = 0
        timeout_steps = stage.plateau_timeout_steps
        if stage.first_reward_timeout_steps and not has_found_reward:
            timeout_steps = stage.first_reward_timeout_steps
        # sqrt(episodes) standard errors equal 1 standard deviation.
        elif recent_result and target.is_met(recent_result, -(recent_result.episodes**0.5)):
            timeout_steps *= stage.near_target_timeout_factor
        return detector.check_plateau(timeout_steps, stage.plateau)

    def _get_waiting_indices(self) -> list[int]:
        """Return the indices of the stages that still await evidence of hidden state."""
        return [
            stage_index
            for stage_index, stage in enumerate(self._schedule.stages)
            if stage.requires_hidden_state and stage_index not in self._trainers
        ]

    def _switch_to_next_stage(self) -> None:
        stage_index, stage_count = self.state.stage_index, len(self._schedule.stages)
        waiting_indices = self._get_waiting_indices()
        for offset in range(1, stage_count):
            if (next_index := (stage_index + offset) % stage_count) not in waiting_indices:
                self._switch_stage(next_index, "Plateau")
                return

    def _switch_stage(self, next_index: int, cause: str) -> None:
        state, statistics, stage = self.state, self._statistics, self._schedule.stages[next_index]
        self._log_message(
            f"{cause} at step {statistics.step_count:,}. Switching to: {stage.reason}."
        )
        if is_new := next_index not in self._trainers:
            self._trainers[next_index] = stage.training_method.make_trainer(self._context)
        next_episodes = state.get_stage(next_index).episodes
        state.get_stage(state.stage_index).episodes = statistics.swap_episodes(next_episodes)
        state.stage_index = next_index
        if is_new:
            self.trainer.start()
