"""Skewed goal sampling gives higher state entropy than uniform sampling (Pong et al., 2020)."""

import numpy as np

from outrider.core.types import Observation
from outrider.reproductions.claim import Claim, ExperimentConfig, has_highest_mean

_USE_IMAGE = {"coordinates": False, "images": True}
# Shared by all experiments: no task policy, and independent random actions after the goal.
_SETTINGS = {
    "should_learn_task": False,
    "max_repeat_probability": 0.0,
    "capacity": 100_000,
    "rollout_size": 128,
    "goal_space.sample_count": 64,
    "travel.learner.batch_size": 32,
}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return [
        ExperimentConfig(
            f"{sampling} goals, {observation_kind}",
            "outrider/SlipperyMaze-v0",
            "skew-fit",
            300_000 if is_full_size else 30_000,
            settings={**_SETTINGS, "skew": skew},
            env_kwargs={"image": use_image, "slip": 0.0, "length": 7, "lanes": 5},
        )
        for observation_kind, use_image in reversed(_USE_IMAGE.items())
        for sampling, skew in (("skewed", 1.0), ("uniform", 0.0))
    ]


def _get_position(observation: Observation) -> np.ndarray:
    (values,) = observation.values()
    if values.ndim == 3:
        return values
    brightest_index = values.reshape(*values.shape[:2], -1).argmax(-1)
    return np.stack(np.divmod(brightest_index, values.shape[-1]), -1) // 2


CLAIM = Claim(
    method="skew-fit",
    statement="Skewed goals give a higher visitation entropy in a serpentine maze than goals "
    "sampled uniformly from replay, from coordinates and from small images.",
    metric="entropy",
    make_experiments=_make_experiments,
    check_values=lambda values: all(
        has_highest_mean(
            values, f"skewed goals, {observation_kind}", f"uniform goals, {observation_kind}"
        )
        for observation_kind in _USE_IMAGE
    ),
    seconds=80,
    caveat="The maze replaces the paper's tasks, and a kernel density estimate replaces its "
    "autoencoder.",
    position_function=_get_position,
)
