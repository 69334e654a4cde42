"""The results of a training run and of a search."""

from __future__ import annotations  # so that signatures can be read without importing JAX

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.evaluation.episodes import EvaluationResult
from outrider.reporting.report_data import ReportData
from outrider.storage.files import to_json_values
from outrider.storage.visit_map import VisitMap

if TYPE_CHECKING:
    from outrider.evaluation.policy import Policy


@dataclass(frozen=True)
class RunResult:
    """The result of `outrider.solve` or `outrider.resume`.

    Attributes:
        solved: Whether the target was met, or None if there was no target.
        evaluation: The test result of `policy`, on unused seeds.
        steps: Training steps, summed over all environment instances and including the probe.
        evaluation_steps: Environment steps used for evaluation.
        replayed_steps: Steps replayed on resuming, to restore the active episodes.
        seconds: Wall-clock duration, including the time before a resume.
        env: Name of the environment.
        method: Name of the method.
        reason: The initial method and why it was chosen. `notes` lists each later switch.
        seed: The run's seed.
        target: The target, as text.
        stopped_by: The stop reason: "target", "steps" or "seconds".
        backend: Name of the backend used for training.
        greedy: Whether `policy` takes the most probable action instead of sampling.
        first_reward: Step of the first reward, or None.
        states_found: Estimated number of distinct states visited.
        episodes_end: Whether the environment has a time limit or ended an episode in the probe.
        allowed: The conditions of the run: "restores", "domain_cells", "domain_goals" and
            "sticky_actions".
        notes: Warnings and method switches, in order.
        out: The run directory, or None if the run was not saved.
        policy: The selected policy.
        history: The records of `metrics.jsonl`.
        visits: The 2-D histogram of visited states.
    """

    solved: bool | None
    evaluation: EvaluationResult
    steps: int
    evaluation_steps: int
    replayed_steps: int
    seconds: float
    env: str
    method: str
    reason: str
    seed: int
    target: str
    stopped_by: str
    backend: str
    greedy: bool
    first_reward: int | None
    states_found: int
    episodes_end: bool
    allowed: dict[str, Any]
    notes: list[str]
    out: Path | None
    policy: Policy = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    visits: VisitMap = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Return the fields except `policy`, `history` and `visits`, as JSON values."""
        data = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        del data["policy"], data["history"], data["visits"]
        output_directory = str(self.out) if self.out else None
        return {**data, "evaluation": self.evaluation.to_json(), "out": output_directory}

    def _repr_html_(self) -> str:
        return _render_card(self)

    def __str__(self) -> str:
        status = {True: "Solved", False: "Not solved", None: "Trained on"}[self.solved]
        action_mode = "greedily" if self.greedy else "by sampling"
        return (
            f"{status} {self.env} in {self.seconds:.1f} s and {self.steps:,} steps: "
            f"{self.evaluation}, acting {action_mode}."
        )


@dataclass(frozen=True)
class SearchResult:
    """The result of `outrider.search`: a trajectory, not a policy.

    Taking `actions` after `env.reset(seed=seed)` gives the return `score`.

    Attributes:
        reached: Whether the target was met, or None if there was no target.
        score: The return of the trajectory, replayed on a new environment instance.
        success: Whether the episode succeeded, or None if the environment does not report success.
        seed: The reset seed of the trajectory.
        actions: The actions, as elements of the environment's action space.
        env: Name of the environment.
        env_kwargs: The environment's constructor arguments.
        own_env: Whether the environment was user code.
        episode_limit: Maximum episode length in steps.
        steps: Steps summed over all environment instances, including the probe and replayed
            actions.
        evaluation_steps: Steps used to verify trajectories.
        seconds: Wall-clock duration.
        cells: Number of cells in the archive.
        target: The target, as text.
        stopped_by: The stop reason: "target", "steps" or "seconds". In `found.json` it can also be
            "signal", "error" or "unfinished".
        allowed: The conditions of the search: "restores", "domain_cells" and "sticky_actions".
        notes: Warnings, in order.
        history: The records of `metrics.jsonl`.
        visits: The 2-D histogram of visited states.
    """

    reached: bool | None
    score: float
    success: bool | None
    seed: int
    actions: list[Any] = field(repr=False)
    env: str
    env_kwargs: dict[str, Any]
    own_env: bool
    episode_limit: int
    steps: int
    evaluation_steps: int
    seconds: float
    cells: int
    target: str
    stopped_by: str
    allowed: dict[str, Any]
    notes: list[str]
    history: list[dict[str, Any]] = field(repr=False)
    visits: VisitMap = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Return the fields except `history` and `visits`, as JSON values."""
        data = {
            name: value for name, value in vars(self).items() if name not in ("history", "visits")
        }
        return to_json_values(data)

    def _repr_html_(self) -> str:
        return _render_card(self)

    def __str__(self) -> str:
        status = {True: ", which meets the target", False: ", below the target", None: ""}
        return (
            f"Search score {self.score:.6g} on {self.env}{status[self.reached]}: "
            f"{len(self.actions):,} actions from seed {self.seed}, found among {self.cells:,} "
            f"cells in {self.seconds:.1f} s and {self.steps:,} steps."
        )


def _render_card(result: RunResult | SearchResult) -> str:
    from outrider.reporting.html import render_card

    return render_card(ReportData(result.env, result.to_json(), result.history, result.visits))
