"""The agents of the Novelty-Pursuit paper (Li and Chen, 2020), with its hyperparameters.

Networks are smaller than the paper's, and rewards use Outrider's standard scaling.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from outrider.core.types import Observation
from outrider.parts import (
    ACER,
    DDPG,
    HER,
    RND,
    Bonus,
    BonusWeightSchedule,
    GoalPolicy,
    GoalSpace,
    NoveltyQueue,
    OffPolicy,
    RepeatedRandomPolicy,
    ReplaySchedule,
    ReturnNormaliser,
    ReturnThenExplore,
    Rewards,
)
from outrider.reproductions.claim import ExperimentConfig, has_highest_mean

_STEPS_PER_ENV = 20  # per rollout


@dataclass(frozen=True)
class PaperHyperparameters:
    """The hyperparameters of one task, from which the paper's 3 agents are built."""

    base_agent: OffPolicy
    bonus_weight: float
    goal_radius: float
    queue_size: int = 100
    task_weight: float = 1.0
    goal_reward: Literal["arrival", "shaping", "distance"] = "arrival"

    @property
    def novelty_estimator(self) -> RND:
        return RND(learning_rate=5e-4, batch_size=self.base_agent.rollout_size)

    @property
    def bonus_agent(self) -> OffPolicy:
        discount = self.base_agent.rewards.discount
        bonus = Bonus(
            self.novelty_estimator,
            ReturnNormaliser(should_center=False),
            self.bonus_weight,
            discount,
        )
        return replace(
            self.base_agent,
            rewards=Rewards(discount, (bonus,), BonusWeightSchedule(boost_factor=1.0)),
        )

    @property
    def novelty_pursuit_agent(self) -> ReturnThenExplore:
        base_agent, her = self.base_agent, HER() if self.goal_reward == "arrival" else None
        discount = base_agent.rewards.discount
        return ReturnThenExplore(
            frontier=NoveltyQueue(
                self.novelty_estimator, self.queue_size, use_full_observation=True
            ),
            travel=GoalPolicy(
                base_agent.learner,
                self.goal_reward,
                her,
                base_agent.replay_schedule,
                discount,
                self.task_weight,
            ),
            exploit=base_agent,
            exploration_policy=RepeatedRandomPolicy(
                max_repeat_probability=0.0, duration_steps=None
            ),
            goal_space=GoalSpace(radius=self.goal_radius),
            should_wait_for_reward=False,
            mixed_episode_fraction=0.0,
            goal_timeout_steps=None,
        )

    def make_experiments(
        self, env: str, steps: int, published_values: tuple[str, str, str]
    ) -> list[ExperimentConfig]:
        agents = {
            "Novelty-Pursuit": self.novelty_pursuit_agent,
            "bonus": self.bonus_agent,
            "plain": self.base_agent,
        }
        rows = zip(agents.items(), published_values, strict=True)
        return [
            ExperimentConfig(name, env, agent, steps, published_value)
            for (name, agent), published_value in rows
        ]


def make_maze_config(planned_steps: int, entropy_weight: float = 0.1) -> PaperHyperparameters:
    """Return the maze hyperparameters. The learning rate decays to 0 at `planned_steps`."""
    learner = ACER(decay_updates=planned_steps // 16, entropy_weight=entropy_weight)
    return PaperHyperparameters(
        _make_acer_agent(learner, num_envs=4), bonus_weight=0.1, goal_radius=0.5
    )


def make_mario_config(bonus_weight: float) -> PaperHyperparameters:
    learner = ACER(learning_rate=2.5e-4, batch_size=8, entropy_weight=0.1)
    base_agent = _make_acer_agent(learner, num_envs=8)
    return PaperHyperparameters(
        base_agent, bonus_weight, 4.0, queue_size=20, task_weight=2.0, goal_reward="shaping"
    )


def make_fetch_config() -> PaperHyperparameters:
    """The paper uses the DDPG of OpenAI Baselines: 2 layers of 64 units, and batch size 64."""
    learner = DDPG(learning_rate=5e-4, batch_size=64, tau=0.01)
    replay_schedule = ReplaySchedule(updates_per_step=0.125, initial_updates_per_step=0.0)
    base_agent = OffPolicy(
        learner, Rewards(0.98), replay_schedule=replay_schedule, num_envs=4, rollout_size=200
    )
    return PaperHyperparameters(base_agent, bonus_weight=0.01, goal_radius=0.05)


def outperforms_baselines(values: dict[str, np.ndarray], min_value: float = -np.inf) -> bool:
    """Return whether Novelty-Pursuit's mean exceeds both baselines' and is at least `min_value`."""
    is_above_minimum = bool(values["Novelty-Pursuit"].mean() >= min_value)
    return is_above_minimum and has_highest_mean(values, "Novelty-Pursuit", "bonus", "plain")


def get_room_position(observation: Observation) -> np.ndarray:
    return observation["position"]


def _make_acer_agent(learner: ACER, num_envs: int) -> OffPolicy:
    """Return an agent that takes 1 update from each new rollout and 4 from replay."""
    rollout_size = num_envs * _STEPS_PER_ENV
    replay_schedule = ReplaySchedule(
        updates_per_step=5 / rollout_size, initial_updates_per_step=0.0, recent_sample_fraction=0.2
    )
    return OffPolicy(
        learner,
        Rewards(0.95),
        replay_schedule=replay_schedule,
        num_envs=num_envs,
        rollout_size=rollout_size,
        capacity=50_000,
    )
