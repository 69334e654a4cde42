"""The search for demonstrations: which seed to search from, and for how many steps."""

import dataclasses
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.evaluation.episodes import SuccessRule
from outrider.go_explore.archive import Trajectory
from outrider.go_explore.demonstrations import Demonstration
from outrider.go_explore.search import ArchiveSearch
from outrider.go_explore.search_setup import create_search_environment, summarize_trajectory
from outrider.storage.checkpoint import CheckpointReader
from outrider.training.context import TrainingContext
from outrider.training.episode_statistics import IterationResult

if TYPE_CHECKING:
    from outrider.go_explore.method import GoExplore


@dataclass
class _SearchState:
    budget_steps: int  # for the search from the current seed
    seed_index: int = 0  # index into the training seeds
    target_met_step: int = 0  # the search's step count when it met the target; 0 until then
    are_snapshots_disabled: bool = False
    max_cell_count: int = 0  # over the searches from earlier seeds


class DemonstrationSearch:
    def __init__(self, method: GoExplore, context: TrainingContext) -> None:
        self._method, self._context = method, context
        self.search_env = create_search_environment(
            method.search, context.backend, context.probe_rollout, context.restore_capability
        )
        # The return of an episode with only the baseline reward, if that is negative.
        self._idle_return = min(context.baseline_reward, 0) * context.backend.episode_limit
        self._start_search(_SearchState(method.allowance))

    @property
    def best_trajectory(self) -> Trajectory | None:
        return self._search.best_trajectory

    @property
    def round_count(self) -> float:
        return self._search.round_count

    @property
    def cell_count(self) -> int:
        return max(self._state.max_cell_count, len(self._search.archive))

    @property
    def is_seed_finished(self) -> bool:
        """Whether the search from the current seed has met the target or is exhausted."""
        return bool(self._state.target_met_step) or self._search.is_exhausted

    def run_round(self, success_rule: SuccessRule) -> tuple[Demonstration | None, IterationResult]:
        """Run one search round. It gives a demonstration once the stop step is reached."""
        search, state, start_step = self._search, self._state, self._search.step_count
        search.run_round(self._context.visit_histogram.add_steps)
        result, best = IterationResult({}, search.step_count - start_step), search.best_trajectory
        min_score = self._idle_return + 1e-6 * abs(self._idle_return)
        if not best or not (best.is_success or best.score > min_score):
            extended_budget = self._method.extended_budget_factor * state.budget_steps
            if state.seed_index and search.step_count >= extended_budget:
                self.start_next_seed()  # an earlier seed had a reachable reward; this one may not
            return None, result
        result = result._replace(first_reward_offset=search.last_improvement_step - start_step)
        if search.step_count < self._get_stop_step(best, success_rule):
            return None, result
        actions = search.get_actions(best)
        config = self._method.demonstration
        demonstration = Demonstration.from_actions(config, self.search_env, search.seed, actions)
        step_count = result.step_count + len(demonstration.episode.rewards)
        if not search.is_reproduced(best, demonstration.episode):
            # If replay itself diverges, no restoration works on this environment.
            is_unsuited = self.search_env.restore_capability.restore_method == "replay"
            state.are_snapshots_disabled = True
            self.start_next_seed()
            return None, result._replace(step_count=step_count, should_switch_stage=is_unsuited)
        for refine in (Demonstration.remove_loops, Demonstration.estimate_action_reliability):
            demonstration, refinement_steps = refine(demonstration, config, self.search_env)
            step_count += refinement_steps
        return demonstration, result._replace(step_count=step_count)

    def start_next_seed(self) -> None:
        state = replace(self._state, target_met_step=0, max_cell_count=self.cell_count)
        self._start_search(replace(state, seed_index=state.seed_index + 1))

    def drop_snapshots(self) -> None:
        self._state.are_snapshots_disabled = True
        self._search.drop_snapshots()
        self.search_env = self._search.environment

    def double_budget(self) -> None:
        self._state.budget_steps = 2 * max(self._state.budget_steps, self._search.step_count)

    def get_state(self) -> dict[str, Any]:
        return {"state": dataclasses.asdict(self._state), "search": self._search.get_state()}

    def load_state(self, reader: CheckpointReader) -> int:
        """Restore the search, and return the number of replayed steps."""
        self._start_search(reader.read_scalars("state", _SearchState))
        return self._search.load_state(reader.read_arrays("search", self._search.get_state()))

    def close(self) -> None:
        self.search_env.envs.close()

    def _get_stop_step(self, best: Trajectory, success_rule: SuccessRule) -> float:
        """Return the search step at which to make a demonstration from the rewarded `best`."""
        method, state, target = self._method, self._state, self._context.target
        evaluation = summarize_trajectory(best, success_rule)
        if target.is_met(evaluation):
            state.target_met_step = state.target_met_step or self._search.step_count
            return method.refinement_factor * state.target_met_step
        is_far_from_target = (
            bool(target)
            and target.compute_progress(evaluation, self._idle_return) < method.near_target_progress
        )
        should_extend = is_far_from_target and not self._search.is_exhausted
        return state.budget_steps * (method.extended_budget_factor if should_extend else 1)

    def _start_search(self, state: _SearchState) -> None:
        if state.are_snapshots_disabled:
            self.search_env = self.search_env._replace(
                restore_capability=self.search_env.restore_capability.with_replay_fallback()
            )
        seeds = get_episode_seeds(self._context.seed, SeedRange.TRAIN, 1, skip=state.seed_index)
        self._search = ArchiveSearch(self._method.search, self.search_env, int(seeds[0]))
        self._state = state
