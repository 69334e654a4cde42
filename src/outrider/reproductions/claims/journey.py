"""A trajectory identifies more skills than its final state (Binas et al., 2019)."""

from outrider.reproductions.claim import Claim, ExperimentConfig, map_over_seeds
from outrider.skills import journey


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    result = journey(
        experiment.env,
        skills=32,
        length=6,
        steps=experiment.steps,
        seed=seed,
        settings=experiment.settings,
    )
    return [(result.steps, result.bits)]


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps, seed_count = (1_000_000, 10) if is_full_size else (250_000, 3)
    return [
        ExperimentConfig(
            name,
            "outrider/Line-v0",
            map_over_seeds(_run_seed),
            steps,
            seed_count=seed_count,
            settings={"whole": use_whole_trajectory},
        )
        for name, use_whole_trajectory in (("whole trajectory", True), ("last observation", False))
    ]


CLAIM = Claim(
    method="journey",
    statement="With 6 steps along a line, a discriminator of the whole trajectory recovers over "
    "3.5 bits of the skill, whereas the final state carries at most 2.81.",
    metric="bits",
    make_experiments=_make_experiments,
    check_values=lambda values: (
        values["whole trajectory"].mean() > max(3.5, values["last observation"].mean())
    ),
    seconds=40,
    caveat="The method is our reconstruction from an abstract, and the line is a substitute task.",
)
