"""Learned weight noise outperforms epsilon-greedy (Fortunato et al., 2018)."""

from outrider.reproductions.claim import Claim, ExperimentConfig, has_highest_mean

_TASKS = {"KeyRooms": {}, "Chain": {"size": 20}}
_METHODS = {"NoisyNets": "noisy", "epsilon-greedy": "dqn", "parameter noise": "dqn+parameter-noise"}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    return [
        ExperimentConfig(
            f"{series}, {task}",
            f"outrider/{task}-v0",
            method,
            500_000 if is_full_size else 50_000,
            env_kwargs=env_kwargs,
            series=series,
            panel=task,
        )
        for task, env_kwargs in _TASKS.items()
        for series, method in _METHODS.items()
    ]


CLAIM = Claim(
    method="noisy",
    statement="DQN has a higher return over training with NoisyNets than with epsilon-greedy, on "
    "each of 2 tasks.",
    metric="area",
    make_experiments=_make_experiments,
    check_values=lambda values: all(
        has_highest_mean(values, f"NoisyNets, {task}", f"epsilon-greedy, {task}") for task in _TASKS
    ),
    seconds=80,
    caveat="The 2 tasks replace Atari. No method is tuned.",
)
