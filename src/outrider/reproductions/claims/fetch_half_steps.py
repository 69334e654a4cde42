"""Outrider's defaults on Fetch, with half the steps of Li and Chen, 2020, figure 4."""

from outrider.reproductions.claim import Claim, ExperimentConfig

_TARGET_RETURN = 3.65


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    env, steps = "outrider/FetchSpheres-v0", 325_000 if is_full_size else 50_000
    published_value = "about 3.65 at 650,000"
    return [
        ExperimentConfig(
            "four spheres",
            env,
            "novelty-pursuit",
            steps,
            published_value,
            3,
            target_return=_TARGET_RETURN,
        )
    ]


CLAIM = Claim(
    method="novelty-pursuit",
    statement="With its defaults, novelty-pursuit reaches the paper's return of 3.65 on Fetch "
    "with 4 spheres within half of the paper's steps, averaged over seeds.",
    metric="return",
    make_experiments=_make_experiments,
    check_values=lambda values: bool(values["four spheres"].mean() >= _TARGET_RETURN),
    seconds=160,
    caveat="Half of the paper's steps is 325k, which requires --full. A return of 3.65 needs all "
    "4 spheres within 21 steps; moving straight to each in the best order takes 22.",
    requires=("robotics",),
)
