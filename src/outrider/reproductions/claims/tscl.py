"""A learning-progress teacher matches a manual curriculum (Matiisen et al., 2017)."""

import numpy as np

from outrider.curricula import Teacher
from outrider.reproductions.addition_task import AdditionModel, sample_problems
from outrider.reproductions.claim import Claim, ExperimentConfig, map_over_seeds

_TEACHERS = ("online", "naive", "window", "sampling")
_ROUND_SHAPE = (20, 64)  # batches per teacher update, and batch size
_TEST_PROBLEM_COUNT = 128  # per operand length


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    rng, max_digits = np.random.default_rng(seed), experiment.settings["digits"]
    lengths, student = np.arange(1, max_digits + 1), AdditionModel(max_digits, rng)
    kind = experiment.name if experiment.name in _TEACHERS else "window"
    teacher = Teacher(lengths.tolist(), kind, seed=seed)  # type: ignore[arg-type]
    test_problems = sample_problems(lengths.repeat(_TEST_PROBLEM_COUNT), max_digits, rng)
    current_length = 1
    accuracies = list[np.ndarray]()
    while len(accuracies) * np.prod(_ROUND_SHAPE) < experiment.steps:
        # Half of the problems have the current length, and half any length up to it.
        review_probabilities = (lengths <= current_length) / current_length
        manual_probabilities = ((lengths == current_length) + review_probabilities) / 2
        probabilities = {"uniform": None, "by hand": manual_probabilities}.get(
            experiment.name, teacher.probabilities
        )
        student.train_on_batches(
            *sample_problems(rng.choice(lengths, _ROUND_SHAPE, p=probabilities), max_digits, rng)
        )
        accuracies.append(student.check_answers(*test_problems).reshape(max_digits, -1).mean(-1))
        teacher.observe_all(accuracies[-1])
        current_length = min(
            current_length + (accuracies[-1][current_length - 1] >= 0.9), max_digits
        )
    round_counts = np.arange(1, len(accuracies) + 1)
    mean_accuracies = np.mean(accuracies, 1).cumsum() / round_counts
    return list(zip(round_counts * np.prod(_ROUND_SHAPE), mean_accuracies, strict=True))


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps, seed_count, max_digits = (4_000_000, 5, 9) if is_full_size else (400_000, 3, 3)
    return [
        ExperimentConfig(
            name,
            "",
            map_over_seeds(_run_seed),
            steps,
            seed_count=seed_count,
            settings={"digits": max_digits},
        )
        for name in (*_TEACHERS, "by hand", "uniform")
    ]


CLAIM = Claim(
    method="tscl",
    statement="On decimal addition, the mean of the 4 teachers exceeds uniform sampling of "
    "lengths, and is within 0.02 of a manual curriculum.",
    metric="accuracy, averaged over training",
    make_experiments=_make_experiments,
    check_values=lambda values: bool(
        (teacher_mean := np.mean([values[kind] for kind in _TEACHERS])) > values["uniform"].mean()
        and teacher_mean >= values["by hand"].mean() - 0.02
    ),
    seconds=180,
    caveat="Numbers have up to 3 digits (9 with --full), and a small GRU replaces the LSTM. A "
    "teacher measures no progress on a length until whole answers are correct, and the naive "
    "teacher updates its choice only 30 times in a run of this length.",
    x_label="examples",
)
