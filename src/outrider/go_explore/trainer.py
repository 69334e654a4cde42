"""Go-Explore's training phases: search, behavior cloning, robustification, and search again."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from outrider.core.interfaces import PolicyModel
from outrider.core.types import Action, ArrayLike
from outrider.evaluation.episodes import SuccessRule
from outrider.go_explore.demonstration_search import DemonstrationSearch
from outrider.go_explore.demonstrations import Demonstration
from outrider.go_explore.robustification import RobustificationTrainer
from outrider.go_explore.search_setup import summarize_trajectory
from outrider.storage.checkpoint import CheckpointReader
from outrider.training.collectors import ResumeResult
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import EpisodeStatistics, IterationResult
from outrider.training.method_trainer import MethodTrainer
from outrider.training.plateau import PlateauDetector

if TYPE_CHECKING:
    from outrider.go_explore.method import GoExplore


@dataclass
class _PhaseState:
    pending_demonstration_count: int = 1  # to find before training continues
    # Robustification steps in excess of `GoExplore.practice` times the search steps.
    surplus_training_steps: int = 0
    reward_horizon: int = 1  # length of the demonstration that the current policy started from


class _StoredDemonstration(NamedTuple):
    """The fields that a checkpoint needs to rebuild a `Demonstration`."""

    seed: int
    actions: Action
    target_actions: Action
    action_reliability: ArrayLike
    imitation_indices: ArrayLike


class GoExploreTrainer(MethodTrainer):
    """Alternates demonstration search with behavior cloning and robustification."""

    def __init__(self, method: GoExplore, context: TrainingContext) -> None:
        self._method, self._context = method, context
        self._phase, self._plateau_detector = _PhaseState(), PlateauDetector()
        self._robustification = RobustificationTrainer(method, context)
        self._search = DemonstrationSearch(method, context)

    def start(self) -> None:
        pass  # each phase starts its own episodes

    def restart_if_preempted(self) -> bool:
        robustification = self._robustification
        is_running = not self._phase.pending_demonstration_count and robustification.is_cloning_done
        return is_running and robustification.restart_if_preempted()

    def train_iteration(self, step_count: int, success_rule: SuccessRule) -> IterationResult:
        if self._phase.pending_demonstration_count:
            return self._run_search_round(success_rule)
        if self._robustification.is_cloning_done:
            restore_capability = self._search.search_env.restore_capability
            return self._robustification.train_iteration(
                step_count, success_rule, restore_capability
            )
        metrics = self._robustification.run_cloning_round()
        return IterationResult(metrics, should_evaluate=self._robustification.is_cloning_done)

    def observe_statistics(self, result: IterationResult, statistics: EpisodeStatistics) -> None:
        """After a rollout of robustification, decide whether to search again."""
        if result.step_result is None:
            return
        method, phase, detector = self._method, self._phase, self._plateau_detector
        demonstrations = self._robustification.demonstrations
        phase.surplus_training_steps += result.step_count
        recent_result, target = statistics.summarize_recent_episodes(), self._context.target
        progress_fraction = result.metrics["curriculum"]  # takes the role of state coverage
        detector.update(result.step_count, recent_result, progress_fraction, target, method.plateau)
        # If search meets the target, the policy only lacks demonstrations from other seeds.
        needs_demonstrations = (
            phase.surplus_training_steps > 0
            and len(demonstrations) < method.max_demonstrations
            and self._meets_target(demonstrations[-1], statistics.success_rule)
        )
        has_plateaued = detector.check_plateau(method.plateau_timeout_steps, method.plateau)
        if not (has_plateaued or needs_demonstrations):
            return
        if self._search.is_seed_finished:
            phase.pending_demonstration_count = len(demonstrations)
            self._search.start_next_seed()
        else:
            phase.pending_demonstration_count = 1
            self._search.double_budget()

    def drop_snapshots(self) -> None:
        self._search.drop_snapshots()
        self._robustification.drop_snapshots()

    def get_policy_model(self) -> PolicyModel:
        return self._robustification.get_policy_model()

    def count_visited_states(self) -> int:
        return self._search.cell_count

    def get_state(self) -> dict[str, Any]:
        demonstrations = [
            _StoredDemonstration(
                demonstration.episode.seed,
                demonstration.episode.actions,
                demonstration.target_actions,
                demonstration.action_reliability,
                np.array(demonstration.imitation_indices),
            )
            for demonstration in self._robustification.demonstrations
        ]
        return {
            "phase": dataclasses.asdict(self._phase),
            "plateau_detector": dataclasses.asdict(self._plateau_detector),
            "demonstrations": demonstrations,
            "demonstration_search": self._search.get_state(),
            "robustification": self._robustification.get_state(),
        }

    def load_state(self, reader: CheckpointReader, should_replay: bool) -> ResumeResult:
        self._phase = reader.read_scalars("phase", _PhaseState)
        self._plateau_detector = reader.read_scalars("plateau_detector", PlateauDetector)
        replayed_steps = self._search.load_state(reader.get_subtree("demonstration_search"))
        demonstrations: list[Demonstration] = []
        while reader.has_subtree(name := f"demonstrations.{len(demonstrations)}"):
            demonstrations.append(self._load_demonstration(reader, name))
            replayed_steps += len(demonstrations[-1].episode.rewards)
        self._reset_robustification()
        training_replayed_steps, is_restarted = self._robustification.load_state(
            reader.get_subtree("robustification"),
            demonstrations,
            self._search.search_env.restore_capability,
        )
        return ResumeResult(replayed_steps + training_replayed_steps, is_restarted)

    def close(self) -> None:
        self._robustification.close()
        self._search.close()

    def _load_demonstration(self, reader: CheckpointReader, name: str) -> Demonstration:
        stored = reader.read_arrays(name, _StoredDemonstration(0, Action(0, 0), Action(0, 0), 0, 0))
        search_env = self._search.search_env
        config, seed = self._method.demonstration, int(stored.seed)
        return Demonstration.from_actions(config, search_env, seed, stored.actions)._replace(
            target_actions=stored.target_actions,
            action_reliability=stored.action_reliability,
            imitation_indices=stored.imitation_indices.tolist(),
        )

    def _run_search_round(self, success_rule: SuccessRule) -> IterationResult:
        phase, search = self._phase, self._search
        demonstration, result = search.run_round(success_rule)
        best_trajectory = search.best_trajectory
        phase.surplus_training_steps -= self._method.practice * result.step_count
        if demonstration:
            result = self._add_demonstration(demonstration, success_rule, result)
            phase.pending_demonstration_count -= 1
            if phase.pending_demonstration_count:
                search.start_next_seed()
        score = {"search_score": best_trajectory.score} if best_trajectory else {}
        return result._replace(metrics={"search_rounds": search.round_count, **score})

    def _add_demonstration(
        self, demonstration: Demonstration, success_rule: SuccessRule, result: IterationResult
    ) -> IterationResult:
        """Return `result` with the consequences of adding `demonstration`, unless it is dropped."""
        existing = self._robustification.demonstrations
        meets_target = self._meets_target(demonstration, success_rule)
        if all(
            self._is_much_better(demonstration, old) and not self._meets_target(old, success_rule)
            for old in existing
        ):
            # A policy that has converged to a worse solution adapts more slowly than a new one.
            self._phase.reward_horizon = len(demonstration.episode.rewards)
            self._reset_robustification()
            existing, self._plateau_detector = [], PlateauDetector()
            reliability = demonstration.action_reliability[demonstration.imitation_indices].mean()
            is_unreliable = bool(reliability < self._method.min_mean_reliability)
            result = result._replace(is_new_policy=True, should_switch_stage=is_unreliable)
        elif not meets_target and all(self._is_much_better(old, demonstration) for old in existing):
            return result
        other_seeds = [old for old in existing if old.episode.seed != demonstration.episode.seed]
        kept = [*other_seeds, demonstration][-self._method.max_demonstrations :]
        self._robustification.set_demonstrations(kept, should_restart_cloning=meets_target)
        return result._replace(has_restarted_episodes=True)

    def _reset_robustification(self) -> None:
        self._robustification.close()
        reward_horizon = self._phase.reward_horizon
        self._robustification = RobustificationTrainer(self._method, self._context, reward_horizon)

    def _meets_target(self, demonstration: Demonstration, success_rule: SuccessRule) -> bool:
        return self._context.target.is_met(
            summarize_trajectory(demonstration.episode, success_rule)
        )

    def _is_much_better(self, demonstration: Demonstration, other: Demonstration) -> bool:
        episode, other_episode = demonstration.episode, other.episode
        min_gain = self._method.score_gain_fraction * abs(other_episode.score)
        return (
            episode.is_success > other_episode.is_success
            or episode.score - other_episode.score > min_gain
        )
