"""Rewards from the best trajectories speed up a side-scroller (Chiang et al., 2019)."""

from outrider.agents.on_policy import OnPolicy
from outrider.bonuses.trajectory_replay import TrajectoryReplay
from outrider.methods.on_policy import make_trajectory_replay
from outrider.reproductions.claim import Claim, ExperimentConfig, has_highest_mean


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    default_agent = make_trajectory_replay()
    agents = {
        "trajectory replay": default_agent,
        "progress alone": make_trajectory_replay(TrajectoryReplay(straying=0.0, caution=0.0)),
        "the task's reward alone": OnPolicy(default_agent.learner, num_envs=default_agent.num_envs),
    }
    steps, seed_count = (300_000, 20) if is_full_size else (100_000, 8)
    return [
        ExperimentConfig(name, "outrider/Platformer-v0", agent, steps, seed_count=seed_count)
        for name, agent in agents.items()
    ]


CLAIM = Claim(
    method="trajectory-replay",
    statement="Rewards derived from the best trajectories so far solve a platformer sooner than a "
    "progress reward alone, and than the task reward alone.",
    metric="area",
    make_experiments=_make_experiments,
    check_values=lambda values: has_highest_mean(values, "trajectory replay"),
    seconds=30,
    caveat="The method is our reconstruction from an abstract, and the platformer replaces Mario "
    "and Sonic. Nothing is tuned. On a level that runs from left to right, progress alone carries "
    "nearly all the information of a trajectory.",
)
