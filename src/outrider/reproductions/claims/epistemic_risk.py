"""One parameter sets the attitude to epistemic risk (Eriksson and Dimitrakakis, 2019)."""

import numpy as np

from outrider.core.types import StepResult
from outrider.reproductions.claim import Claim, ExperimentConfig
from outrider.reproductions.metrics import update_running_mean

_BETAS = {"cautious": {"beta": -1.0}, "neutral": {"beta": 0.0}, "hopeful": {"beta": 1.0}}
_SOLVERS = {
    "value-iteration": _BETAS,
    "policy-gradient": _BETAS,
    "cvar": {"cautious": {"alpha": 0.25}, "neutral": {"alpha": 1.0}},
}


def _update_upstream_fraction(
    metric_state: dict[str, np.ndarray], step_result: StepResult
) -> float:
    return update_running_mean(metric_state, step_result.observation["observation"] >= 3)


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return [
        ExperimentConfig(
            f"{attitude}, {solver}",
            "outrider/RiverSwim-v0",
            "epistemic-risk",
            5000 if is_full_size else 2000,
            seed_count=30 if is_full_size else 8,
            settings={
                "solver": solver,
                "discount": 0.95,
                "num_envs": 1,
                "rollout_size": 50,
                **settings,
            },
            series=attitude,
            panel=solver,
            should_train_separately=True,
        )
        for solver, attitudes in _SOLVERS.items()
        for attitude, settings in attitudes.items()
    ]


CLAIM = Claim(
    method="epistemic-risk",
    statement="With each solver, the fraction of steps spent upstream in RiverSwim increases from "
    "risk-averse (cautious) to risk-seeking (hopeful) settings.",
    metric="fraction of steps in the upper half",
    make_experiments=_make_experiments,
    check_values=lambda values: all(
        (np.diff([values[f"{attitude}, {solver}"].mean() for attitude in attitudes]) > 0).all()
        for solver, attitudes in _SOLVERS.items()
    ),
    seconds=30,
    caveat="RiverSwim replaces the paper's tasks, and the solvers are reimplemented from memory. "
    "The risk-neutral learner already reaches the upstream end, so risk seeking adds little.",
    metric_function=_update_upstream_fraction,
)
