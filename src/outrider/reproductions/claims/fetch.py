"""Novelty-Pursuit on Fetch with 4 spheres (Li and Chen, 2020, figure 4)."""

from dataclasses import replace
from typing import Any

from outrider.reproductions import novelty_pursuit_config
from outrider.reproductions.claim import Claim, ExperimentConfig


def _get_gripper_position(observation: Any, info: dict[str, Any]) -> Any:
    return observation["gripper"]


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps = 1_000_000 if is_full_size else 20_000
    published_values = ("about 3.65", "about 3.0", "about 3.0")
    pursuit, *baselines = novelty_pursuit_config.make_fetch_config().make_experiments(
        "outrider/FetchSpheres-v0", steps, published_values
    )
    return [
        replace(pursuit, seed_count=5 if is_full_size else 3, goal_function=_get_gripper_position),
        *(replace(experiment, seed_count=5 if is_full_size else 1) for experiment in baselines),
    ]


CLAIM = Claim(
    method="novelty-pursuit",
    statement="On Fetch with 4 spheres, with the paper's DDPG, Novelty-Pursuit's deployment "
    "policy has a higher return than the bonus and plain baselines, and at least 3.5.",
    metric="return",
    make_experiments=_make_experiments,
    check_values=lambda values: novelty_pursuit_config.outperforms_baselines(values, min_value=3.5),
    seconds=170,
    caveat="The task is reimplemented from the paper's description. The published values are for "
    "1M steps.",
    requires=("robotics",),
)
