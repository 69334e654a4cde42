"""HyPE learns Breakout with 10 times fewer steps than deep RL (Chuck et al., 2019)."""

from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np

from outrider.reproductions.claim import Claim, ExperimentConfig, ExperimentResult, map_over_seeds
from outrider.reproductions.experiment import run_without_checkpoint
from outrider.skills import SkillChain, hype

_EXPECTED_LINKS = [("actions", "paddle"), ("paddle", "ball")]
_EPISODE_COUNT = 5


def _run_episode(env: gymnasium.Env[object, int], chain: SkillChain, seed: int) -> float:
    chain.reset()
    observation, episode_return, is_done = env.reset(seed=seed)[0], 0.0, False
    while not is_done:
        observation, reward, terminated, truncated, _ = env.step(chain(observation))
        episode_return, is_done = episode_return + float(reward), terminated or truncated
    return episode_return


def _run_hype(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    """Return the mean episode return of HyPE's skill chain, or 0 if its causal links are wrong."""
    chain = hype(experiment.env, steps=experiment.steps * 3 // 4, seed=seed)
    if [link[:2] for link in chain.links] != _EXPECTED_LINKS:
        return [(chain.steps, 0.0)]
    with closing(gymnasium.make(experiment.env)) as env:
        returns = [
            _run_episode(env, chain, 2**30 + _EPISODE_COUNT * seed + index)
            for index in range(_EPISODE_COUNT)
        ]
    return [(chain.steps, float(np.mean(returns)))]


def _run_ppo(experiment: ExperimentConfig, seeds: list[int]) -> list[ExperimentResult]:
    return run_without_checkpoint(CLAIM, replace(experiment, method="ppo"), seeds)


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    base = ExperimentConfig(
        "HyPE",
        "outrider/Breakout-v0",
        map_over_seeds(_run_hype),
        30_000,
        seed_count=10 if is_full_size else 4,
    )
    return [
        replace(base, published_value="about 10 times sooner than deep RL"),
        replace(base, name="PPO", method=_run_ppo),
        replace(base, name="PPO with ten times the steps", method=_run_ppo, steps=10 * base.steps),
    ]


CLAIM = Claim(
    method="hype",
    statement="HyPE finds that actions control the paddle and the paddle controls the ball, "
    "ignores a distractor (a fly), and breaks at least 20 bricks per game: as many as PPO with 10 "
    "times the steps.",
    metric="return",
    make_experiments=_make_experiments,
    check_values=lambda values: (
        values["HyPE"].mean() >= max(20, *(seed_values.mean() for seed_values in values.values()))
    ),
    seconds=40,
    caveat="Both methods observe object positions, as the paper's vision module is omitted. The "
    "skill search starts from moving toward the object, which nearly solves Breakout.",
)
