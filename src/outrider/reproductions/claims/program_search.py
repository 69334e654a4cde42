"""Sharing visit counts between equal states finds more programs (Carmon and Wolf, 2019)."""

import functools
import itertools

import numpy as np

from outrider.programs import KAREL, LISTS, train
from outrider.programs.language import MemoizingInterpreter
from outrider.programs.synthesizer import Examples
from outrider.programs.training_data import generate_programs, prune_program
from outrider.reproductions.claim import Claim, ExperimentConfig, map_over_seeds

_LANGUAGES = {"lists": LISTS, "Karel": KAREL}
# Name: search algorithm, and the training overrides of an ablation.
_METHODS = {
    "shared counts": ("shared-counts", {}),
    "counts for each node": ("node-counts", {}),
    "beam search": ("beam", {}),
    "without the encoder": ("shared-counts", {"encoder": False}),
    "without pruning": ("shared-counts", {"prune": False}),
}
_train_cached = functools.cache(
    lambda language, **settings: train(_LANGUAGES[language], **settings)
)


def _generate_problems(language: str, problem_count: int, seed: int) -> list[Examples]:
    """Return `problem_count` example sets whose programs have at least 4 statements once pruned."""
    interpreter = MemoizingInterpreter(_LANGUAGES[language])
    programs = generate_programs(interpreter, 6, 5, np.random.default_rng([seed, 1]))
    pruned_programs = (prune_program(interpreter, program) for program in programs)
    traces = (states for program, states in pruned_programs if len(program) >= 4)
    return [
        [
            (interpreter.values[input_id], interpreter.values[output_id])
            for input_id, output_id in zip(trace[0], trace[-1], strict=True)
        ]
        for trace in itertools.islice(traces, problem_count)
    ]


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    search, overrides = _METHODS[experiment.series]
    problem_count, program_count, update_count = experiment.settings.values()
    synthesizer = _train_cached(
        experiment.panel, programs=program_count, updates=update_count, seed=seed, **overrides
    )
    problems = _generate_problems(experiment.panel, problem_count, seed)
    solutions = synthesizer.solve_all(problems, experiment.steps, search)  # type: ignore[arg-type]
    return [(experiment.steps, float(np.mean([program is not None for program in solutions])))]


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    sizes = (200, 20_000, 6000) if is_full_size else (80, 2500, 600)
    settings = dict(zip(("problems", "programs", "updates"), sizes, strict=True))
    budget, seed_count = 2000, 5 if is_full_size else 3
    return [
        ExperimentConfig(
            f"{series}, {language}",
            "",
            map_over_seeds(_run_seed),
            budget,
            seed_count=seed_count,
            settings=settings,
            series=series,
            panel=language,
        )
        for language in _LANGUAGES
        for series in _METHODS
    ]


def _check_values(values: dict[str, np.ndarray]) -> bool:
    means = np.reshape(
        [seed_values.mean() for seed_values in values.values()], (len(_LANGUAGES), -1)
    )
    return bool((means[:, 0] > means[:, 1]).all() and (means[:, 0] >= means[:, 2]).all())


CLAIM = Claim(
    method="program-search",
    statement="In both languages, shared counts solve more problems than per-node counts, and at "
    "least as many as beam search, with the same network and budget.",
    metric="fraction of problems solved",
    make_experiments=_make_experiments,
    check_values=_check_values,
    seconds=70,
    caveat="Both languages are subsets: one list at a time, and Karel without nesting.",
    x_label="statements",
)
