"""Teacher-Student Curriculum Learning (Matiisen et al., 2017)."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component
from outrider.core.validation import (
    Fraction,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    check_value,
    parse_finite_array,
    parse_float,
)

TeacherKind = Literal["online", "naive", "window", "sampling"]


class TeacherState(NamedTuple):
    scores: np.ndarray  # [tasks, memory + 1], newest last, and NaN before the first
    rounds: np.ndarray  # [tasks, memory + 1], the round of each score
    learning_progress: np.ndarray  # [tasks]


class TeacherConfig(Component):
    """Samples the tasks with the highest learning progress, the rate of change of the score.

    Attributes:
        kind: The estimator of learning progress. `online` is a moving average of the score changes.
            `naive` is a moving average of slopes, each fitted to a block of `memory` rounds with
            fixed probabilities. `window` is the slope of the last `memory` scores. `sampling` is a
            uniform sample of the last `memory` changes.
        absolute: Whether to use the absolute progress, so that forgotten tasks are sampled again.
        epsilon: Probability of sampling a task uniformly.
        temperature: Temperature of a softmax over the progress. None selects the maximum.
        rate: Step size of the moving averages of `online` and `naive`.
        memory: Number of recent scores or changes that an estimate uses.
    """

    kind: TeacherKind = "window"
    absolute: bool = True
    epsilon: Fraction = 0.1
    temperature: PositiveFloat | None = None
    rate: Fraction = 0.1
    memory: PositiveInt = 10

    def init(self, task_count: int) -> TeacherState:
        scores = np.full((task_count, self.memory + 1), np.nan)
        initial_progress = float(self.kind in ("window", "sampling"))
        return TeacherState(scores, np.zeros_like(scores), np.full(task_count, initial_progress))

    def record_scores(self, state: TeacherState, scores: np.ndarray, seed: int) -> TeacherState:
        """Return the state after one round of `scores` [tasks]. NaN marks an unscored task."""
        is_scored, round_index = ~np.isnan(scores), state.rounds.max() + 1
        history, rounds, progress = map(np.copy, state)
        history[is_scored] = np.column_stack([history[is_scored, 1:], scores[is_scored]])
        rounds[is_scored] = np.column_stack(
            [rounds[is_scored, 1:], np.full(is_scored.sum(), round_index)]
        )
        score_changes = np.diff(history)
        if self.kind == "online":
            estimate = np.where(is_scored, score_changes[:, -1], np.nan)
        elif self.kind == "sampling":
            rng = np.random.default_rng([seed, int(round_index)])
            priorities = rng.random((len(score_changes), self.memory)) + ~np.isnan(score_changes)
            estimate = score_changes[np.arange(len(priorities)), priorities.argmax(-1)]
        elif self.kind == "window":
            estimate = _fit_slopes(rounds[:, 1:], history[:, 1:])
        else:
            is_in_block = (rounds > round_index - self.memory) & (round_index % self.memory == 0)
            estimate = _fit_slopes(rounds, np.where(is_in_block, history, np.nan))
        rate = self.rate if self.kind in ("online", "naive") else 1
        return TeacherState(history, rounds, progress + rate * np.nan_to_num(estimate - progress))

    def compute_task_probabilities(self, state: TeacherState) -> np.ndarray:
        priority = np.abs(state.learning_progress) if self.absolute else state.learning_progress
        shifted_priority = priority - priority.max()
        weights = (
            np.exp(shifted_priority / self.temperature)
            if self.temperature
            else shifted_priority == 0
        )
        return (1 - self.epsilon) * weights / weights.sum() + self.epsilon / len(priority)


class Teacher[Task]:
    """A curriculum teacher for a custom training loop.

    Args:
        tasks: The tasks, which may be any objects.
        kind: The estimator of learning progress. See `TeacherConfig`.
        seed: Seed of the task sampling.
        **settings: Further attributes of `TeacherConfig`.
    """

    def __init__(
        self, tasks: Sequence[Task], kind: TeacherKind = "window", *, seed: int = 0, **settings: Any
    ) -> None:
        check_value("seed", seed, NonNegativeInt)
        self.tasks = validate_tasks(tasks)
        self._config, self._seed = TeacherConfig.from_settings(kind=kind, **settings), seed
        self._state = self._config.init(len(self.tasks))
        self._rng = np.random.default_rng(seed)

    @property
    def probabilities(self) -> np.ndarray:
        """The current sampling probabilities [tasks]."""
        return self._config.compute_task_probabilities(self._state)

    @overload
    def choose(self) -> Task: ...
    @overload
    def choose(self, count: int) -> list[Task]: ...

    def choose(self, count: int | None = None) -> Task | list[Task]:
        """Sample tasks to train on.

        Args:
            count: Number of tasks to sample with replacement, for a mixed batch.

        Returns:
            One task if `count` is None, otherwise a list of `count` tasks.
        """
        check_value("count", count, PositiveInt | None)
        indices = self._rng.choice(len(self.tasks), count or 1, p=self.probabilities)
        return [self.tasks[index] for index in indices] if count else self.tasks[indices[0]]

    def observe(self, task: Task, score: float) -> None:
        """Record the student's score on one task.

        Args:
            task: One of `tasks`.
            score: A finite number, where higher is better.
        """
        scores = np.full(len(self.tasks), np.nan)
        scores[self._find_task_index(task)] = parse_float("score", score)
        self._state = self._config.record_scores(self._state, scores, self._seed)

    def observe_all(self, scores: Sequence[float] | np.ndarray) -> None:
        """Record the student's score on every task.

        Args:
            scores: Finite numbers [tasks], in the order of `tasks`.
        """
        parsed_scores = parse_finite_array("scores", scores, len(self.tasks))
        self._state = self._config.record_scores(self._state, parsed_scores, self._seed)

    def _find_task_index(self, task: Task) -> int:
        # Compare by identity first, because `==` can fail on tasks that contain arrays.
        for matches in (
            lambda candidate: candidate is task,
            lambda candidate: np.all(candidate == task),
        ):
            for index, candidate in enumerate(self.tasks):
                if matches(candidate):
                    return index
        raise OutriderError(f"{task!r:.80} is not one of the teacher's tasks.")


def validate_tasks[Task](tasks: Sequence[Task]) -> list[Task]:
    if isinstance(tasks, str) or not np.iterable(tasks) or not (task_list := list(tasks)):
        raise OutriderError(f"tasks must be a non-empty list, not {tasks!r:.80}.")
    return task_list


def _fit_slopes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each row's least-squares slope, ignoring NaN in `y`. It is NaN below 2 points."""
    is_valid = ~np.isnan(y)
    with np.errstate(invalid="ignore"):
        x = is_valid * (x - (is_valid * x).sum(-1, keepdims=True) / is_valid.sum(-1, keepdims=True))
        # Subtract the row maximum, so that a constant score has a slope of exactly 0.
        shifted_y = np.nan_to_num(y - np.fmax.reduce(y, -1, keepdims=True))
        return (x * shifted_y).sum(-1) / (x**2).sum(-1)
