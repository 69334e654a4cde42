"""Tune each bonus on one hard task, then test it on others (Taiga et al., 2019)."""

from dataclasses import replace
from typing import Any

import numpy as np

from outrider.reproductions.claim import Claim, ExperimentConfig, has_highest_mean

_BONUSES = ("cts", "pixelcnn", "icm", "rnd")
_BASELINE = "epsilon-greedy"
_GAMES = {
    "tuned": ["MontezumaRevenge"],
    "hard": ["Freeway", "Gravitar", "Pitfall", "PrivateEye", "Solaris", "Venture"],
    "easy": ["Asterix", "BeamRider", "Hero", "Seaquest", "SpaceInvaders"],
}
# Each task with its NoisyNets agent. Bonus weights are tuned on the first task.
_ATARI_TASKS = [
    ExperimentConfig(f"{game} ({category})", f"ALE/{game}-v5", "rainbow", 50_000_000)
    for category, games in _GAMES.items()
    for game in games
]
_SMALL_TASKS = [
    replace(task, seed_count=3, settings={"width": 64})
    for task in [
        ExperimentConfig(
            "KeyRooms (tuned)", "outrider/KeyRooms-v0", "noisy", 50_000, env_kwargs={"sticky": 0.25}
        ),
        ExperimentConfig(
            "Chain (hard)", "outrider/Chain-v0", "noisy", 20_000, env_kwargs={"size": 12}
        ),
        ExperimentConfig("CartPole (easy)", "CartPole-v1", "noisy", 8_000),
    ]
]


def _make_variant(
    task: ExperimentConfig, series: str, modifier: str = "", **settings: Any
) -> ExperimentConfig:
    name, method = f"{series}, {task.name}", f"{task.method}{modifier}"
    settings = {**task.settings, **settings}
    return replace(
        task, name=name, method=method, settings=settings, series=series, panel=task.name
    )


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    tasks = _ATARI_TASKS if is_full_size else _SMALL_TASKS
    weights = (0.001, 0.01, 0.1, 1.0) if is_full_size else (0.01, 0.1, 1.0)
    epsilon_greedy_tasks = [replace(task, method=f"{task.method}+epsilon") for task in tasks]
    experiments = [_make_variant(task, _BASELINE) for task in epsilon_greedy_tasks]
    experiments += [_make_variant(task, "NoisyNets") for task in tasks]
    for bonus in _BONUSES:
        # boost_factor=1 keeps the bonus weight constant.
        trials = [
            _make_variant(
                epsilon_greedy_tasks[0],
                f"{bonus} at {weight}",
                f"+{bonus}",
                weight=weight,
                boost_factor=1,
            )
            for weight in weights
        ]
        experiments += [
            replace(_make_variant(task, bonus, f"+{bonus}"), tuning_trials=tuple(trials))
            for task in epsilon_greedy_tasks
        ]
    return experiments


def _check_values(values: dict[str, np.ndarray]) -> bool:
    tasks = [name.partition(", ")[2] for name in values if name.startswith(_BASELINE)]
    beats_baseline = np.array(
        [
            [has_highest_mean(values, f"{bonus}, {task}", f"{_BASELINE}, {task}") for task in tasks]
            for bonus in _BONUSES
        ]
    )
    return bool(beats_baseline[:, 0].any() and not beats_baseline[:, 1:].all(1).any())


CLAIM = Claim(
    method="bonus-benchmark",
    statement="At least one bonus outperforms epsilon-greedy on the task that it was tuned on, "
    "and none outperforms it on all of the other tasks.",
    metric="area",
    make_experiments=_make_experiments,
    check_values=_check_values,
    seconds=150,
    caveat="The quick size uses DQN on small tasks, and --full uses Rainbow on Atari.",
)
