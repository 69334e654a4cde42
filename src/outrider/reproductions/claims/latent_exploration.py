"""Exploration in a latent space learned from earlier rewards (Vezzani et al., 2019)."""

from dataclasses import replace

import numpy as np
from jax import Array

from outrider.agents.on_policy import OnPolicy
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.encoded_novelty import EncodedNovelty
from outrider.bonuses.encoders import Encoder
from outrider.core.interfaces import InitContext
from outrider.core.types import Rollout, StepResult
from outrider.learners.ppo import PPO
from outrider.methods import bonuses
from outrider.reproductions.claim import Claim, ExperimentConfig, ExperimentResult, has_lowest_mean
from outrider.reproductions.experiment import run_without_checkpoint
from outrider.transfer import latent_encoder

_GRID_SIZE, _GOAL = 9, {"x": 6, "y": 6}


class _FirstBlockEncoder(Encoder):
    """An oracle encoder that returns the first block's position, scaled to about unit variance."""

    dimensions: int = 2

    def init(self, context: InitContext) -> None:
        return None

    def encode_rollout(self, state: None, rollout: Rollout) -> tuple[None, Array, Array]:
        observation, next_observation = (
            record.observation["observation"] for record in (rollout.percept, rollout.outcome)
        )
        position_std = _GRID_SIZE / 12**0.5
        return None, observation[..., 2:4] / position_std, next_observation[..., 2:4] / position_std


def _sample_earlier_tasks(rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (states, rewards) of 10 earlier tasks, whose goals differ from `_GOAL`.

    The reward is the negative distance from the first block to the task's goal.
    """
    goals = [
        goal for goal in rng.integers(_GRID_SIZE, size=(20, 2)) if [*goal] != [*_GOAL.values()]
    ]
    states = rng.integers(_GRID_SIZE, size=(10, 5000, 8))
    offsets = np.abs(states[..., 2:4] - np.array(goals)[:10, None])
    return list(zip(states, -np.minimum(offsets, _GRID_SIZE - offsets).sum(-1), strict=True))


def _run_seeds(experiment: ExperimentConfig, seeds: list[int]) -> list[ExperimentResult]:
    bonus = bonuses.make_bonus("counts")
    if experiment.name == "learned encoder":
        tasks = _sample_earlier_tasks(np.random.default_rng(seeds[0]))
        bonus = latent_encoder(tasks, seed=seeds[0]).bonus("counts")
    elif experiment.name == "true block position":
        bonus = replace(bonus, measure=EncodedNovelty(_FirstBlockEncoder(), bonus.measure))
    agent = OnPolicy(PPO(), Rewards(bonuses=() if experiment.name == "no bonus" else (bonus,)))
    return run_without_checkpoint(CLAIM, replace(experiment, method=agent), seeds)


def _count_steps_to_first_reward(
    metric_state: dict[str, np.ndarray], step_result: StepResult
) -> float:
    """Return the steps up to the first positive reward, or all steps so far if there is none."""
    step_count, has_reward = metric_state.get("wait", np.zeros(2))
    if not has_reward:
        is_rewarded = step_result.reward.ravel() > 0
        step_count += is_rewarded.argmax() + 1 if is_rewarded.any() else is_rewarded.size
        metric_state["wait"] = np.array([step_count, is_rewarded.any()])
    return float(metric_state["wait"][0])


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps, seed_count = (500_000, 20) if is_full_size else (150_000, 8)
    return [
        ExperimentConfig(
            name,
            "outrider/Blocks-v0",
            _run_seeds,
            steps,
            seed_count=seed_count,
            env_kwargs={"size": _GRID_SIZE, **_GOAL},
        )
        for name in ("learned encoder", "true block position", "whole state", "no bonus")
    ]


CLAIM = Claim(
    method="latent-exploration",
    statement="A bonus on the learned encoder finds a new goal for the only relevant block in "
    "fewer steps than a bonus on the whole state, and than no bonus.",
    metric="steps to the first reward",
    make_experiments=_make_experiments,
    check_values=lambda values: has_lowest_mean(
        values, "learned encoder", "whole state", "no bonus"
    ),
    seconds=30,
    caveat="A grid replaces the robot, counts replace the VAE's density, and PPO replaces TRPO. "
    "All seeds share one encoder. A run that finds no reward is counted at its step budget.",
    metric_function=_count_steps_to_first_reward,
    is_lower_better=True,
)
