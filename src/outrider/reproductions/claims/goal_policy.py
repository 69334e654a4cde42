"""A comparison of rewards for the goal policy (Li and Chen, 2020)."""

from dataclasses import replace

from outrider.reproductions import novelty_pursuit_config
from outrider.reproductions.claim import Claim, ExperimentConfig


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps = 200_000 if is_full_size else 100_000
    config = replace(novelty_pursuit_config.make_maze_config(steps), task_weight=0.0)
    configs = {
        "HER": config,
        "reward shaping": replace(config, goal_reward="shaping"),
        "distance reward": replace(config, goal_reward="distance"),
    }
    return [
        ExperimentConfig(
            name,
            "outrider/EmptyRoom-v0",
            replace(config.novelty_pursuit_agent, should_learn_task=False),
            steps,
        )
        for name, config in configs.items()
    ]


CLAIM = Claim(
    method="novelty-pursuit",
    statement="A goal policy trained with HER or with reward shaping reaches its goals more often "
    "than one whose reward is the negative distance to the goal.",
    metric="arrivals",
    make_experiments=_make_experiments,
    check_values=lambda values: (
        min(values["HER"].mean(), values["reward shaping"].mean())
        > values["distance reward"].mean()
    ),
    seconds=90,
    caveat="The learner is the paper's ACER, and each experiment takes goals from its own queue. "
    "None of the 3 rewards is scaled.",
)
