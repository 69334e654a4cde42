"""The deep sea exploration score of bsuite (Osband et al., 2020)."""

import numpy as np

from outrider.core.types import Metrics, StepResult
from outrider.reproductions.claim import Claim, ExperimentConfig, ExperimentResult
from outrider.reproductions.experiment import (
    SeedTraining,
    create_experiment_context,
    run_to_completion,
)
from outrider.runner.context import RunContext
from outrider.runner.supervision import handle_interrupts

_SIZES = range(10, 51, 2)
_MAX_EPISODES = 10_000
_LOG_INTERVAL = 100  # in episodes
_CHECK_INTERVAL = 100  # in iterations
# Only the table selects actions, so training of the returned policy is minimized to save time.
_SETTINGS = {
    "width": 8,
    "capacity": 1000,
    "initial_updates_per_step": 0.0,
    "updates_per_step": 1e-4,
}


def find_solving_episode(is_success: np.ndarray) -> int | None:
    """Return the first logged episode count with a cumulative success rate above 0.1, or None."""
    episode_counts = np.arange(1, len(is_success) + 1)
    is_solved = (episode_counts % _LOG_INTERVAL == 0) & (10 * is_success.cumsum() > episode_counts)
    return int(episode_counts[is_solved][0]) if is_solved.any() else None


class _DeepSeaTraining(SeedTraining):
    """Records the success of each episode, until every seed has solved the task."""

    def __init__(self, contexts: list[RunContext], size: int, max_episodes: int) -> None:
        super().__init__(contexts)
        self._max_episodes = max_episodes
        # Each block is [seeds, episodes]. The probe's random episodes count as failures.
        self.success_blocks = [np.zeros((len(contexts), -(-self.step_count // size)), bool)]

    def record_rollouts(self, step_result: StepResult, metrics: Metrics) -> None:
        # Episodes end at the same step for all seeds.
        self.success_blocks.append(step_result.success[:, step_result.done[0]] == 1)

    def get_stop_reason(self) -> str | None:
        if len(self.success_blocks) % _CHECK_INTERVAL:
            return None
        is_success = np.hstack(self.success_blocks)
        if all(map(find_solving_episode, is_success)):
            return "target"
        return "steps" if is_success.shape[1] >= self._max_episodes else None


def _run_seeds(experiment: ExperimentConfig, seeds: list[int]) -> list[ExperimentResult]:
    size = experiment.env_kwargs["size"]
    training_config = ExperimentConfig(
        experiment.name,
        experiment.env,
        "tabular-opiq",
        0,
        settings=_SETTINGS,
        env_kwargs=experiment.env_kwargs,
    )
    contexts = [create_experiment_context(training_config, seed) for seed in seeds]
    max_episodes = experiment.steps // size
    with handle_interrupts() as signals:
        training = _DeepSeaTraining(contexts, size, max_episodes)
        run_to_completion(training, signals)
    episode_counts = [
        find_solving_episode(row[:max_episodes]) or _MAX_EPISODES + 1
        for row in np.hstack(training.success_blocks)
    ]
    return [
        ExperimentResult(experiment.name, seed, [size], [episode_count])
        for seed, episode_count in zip(seeds, episode_counts, strict=True)
    ]


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return [
        ExperimentConfig(
            f"size {size}",
            "outrider/DeepSea-v0",
            _run_seeds,
            _MAX_EPISODES * size,
            seed_count=10 if is_full_size else 3,
            env_kwargs={"size": size},
            series="tabular OPIQ",
        )
        for size in _SIZES
    ]


def _check_values(values: dict[str, np.ndarray]) -> bool:
    return all(
        0 < episode_count <= _MAX_EPISODES and episode_count < 2**size + 100
        for size in _SIZES
        for episode_count in values[f"size {size}"]
    )


CLAIM = Claim(
    method="tabular-opiq",
    statement="Tabular OPIQ scores 1.0 on bsuite's deep sea with every seed: at each size N from "
    "10 to 50, its cumulative success rate exceeds 10% within min(2^N + 100, 10,000) episodes.",
    metric="episodes needed",
    make_experiments=_make_experiments,
    check_values=_check_values,
    seconds=80,
    caveat="The score uses training episodes, not the returned policy. 10,001 means not solved.",
    x_label="size",
)
