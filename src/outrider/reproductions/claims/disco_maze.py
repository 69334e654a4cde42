"""NGU's episodic bonus in the Random Disco Maze (Badia et al., 2020, section 4.1)."""

import numpy as np

from outrider.bonuses.encoders import RandomEncoder
from outrider.bonuses.ngu import NeverGiveUp
from outrider.bonuses.rnd import RND
from outrider.core.types import StepResult
from outrider.learners.policy_family import PolicyFamily
from outrider.learners.r2d2 import R2D2
from outrider.methods.ngu import NGU_ENCODER, make_ngu
from outrider.reproductions.claim import Claim, ExperimentConfig
from outrider.tasks.disco_maze import find_agent_cell

_EPISODE_WINDOW = 1000
_NOVELTY_ESTIMATORS = {
    "learned embedding": NeverGiveUp(NGU_ENCODER, None, kernel_epsilon=0.01),
    "random embedding": NeverGiveUp(RandomEncoder(), None, kernel_epsilon=0.01),
    "RND": RND(learning_rate=2e-3, batch_size=64),
}
# Shared by all experiments: a single policy with a small epsilon, as in the paper.
_LEARNER = R2D2(family=PolicyFamily(size=1), window=8, epsilon=0.01, min_epsilon=0.001)
_SETTINGS = {"num_envs": 16, "rollout_size": 256, "updates_per_step": 0.025}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    size, max_episode_steps, steps = (21, 250, 50_000_000) if is_full_size else (7, 30, 450_000)
    return [
        ExperimentConfig(
            name,
            "outrider/DiscoMaze-v0",
            make_ngu(0.85, _LEARNER, estimator),
            steps,
            seed_count=3,
            settings=_SETTINGS,
            env_kwargs={"size": size, "max_episode_steps": max_episode_steps},
        )
        for name, estimator in _NOVELTY_ESTIMATORS.items()
    ]


def _update_visited_fraction(metric_state: dict[str, np.ndarray], step_result: StepResult) -> float:
    """Return the mean fraction of open cells visited in the last `_EPISODE_WINDOW` episodes."""
    (images,) = step_result.observation.values()
    num_envs, size = images.shape[1:3]
    is_visited = metric_state.setdefault("visited", np.zeros((num_envs, size * size), bool))
    cell_counts = [metric_state.get("counts", np.zeros(0))]
    for cells, done in zip(find_agent_cell(images), step_result.done, strict=True):
        is_visited[np.arange(num_envs), cells] = True
        cell_counts.append(is_visited[done].sum(-1))
        is_visited[done] = False
    metric_state["counts"] = recent_counts = np.concatenate(cell_counts)[-_EPISODE_WINDOW:]
    open_cell_count = 2 * (size // 2) ** 2 - 1
    return float(recent_counts.sum() / max(len(recent_counts), 1) / open_cell_count)


CLAIM = Claim(
    method="ngu",
    statement="In the Random Disco Maze, an episodic bonus on a learned embedding visits at least "
    "twice as many cells per episode as RND or a random embedding.",
    metric="fraction of the maze visited per episode",
    make_experiments=_make_experiments,
    check_values=lambda values: bool(
        values["learned embedding"].mean()
        > 2 * max(values["random embedding"].mean(), values["RND"].mean())
    ),
    seconds=130,
    caveat="The maze is 7x7 with 30-step episodes, and 21x21 with --full. It is reimplemented "
    "from the paper's description, and the networks are dense instead of convolutional.",
    metric_function=_update_visited_fraction,
)
