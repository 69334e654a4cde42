"""The state visitation entropy of Novelty-Pursuit (Li and Chen, 2020, table 1)."""

from dataclasses import replace

import numpy as np

from outrider.parts import (
    DQN,
    PPO,
    RND,
    Bonus,
    GoalPolicy,
    GoalSpace,
    NoveltyQueue,
    OffPolicy,
    OnPolicy,
    RepeatedRandomPolicy,
    ReplaySchedule,
    ReturnThenExplore,
    Rewards,
)
from outrider.reproductions.claim import Claim, ExperimentConfig
from outrider.reproductions.novelty_pursuit_config import get_room_position
from outrider.reproductions.oracles import ExactCounts, ShortestPathOracle

_ENV = "outrider/EmptyRoom-v0"
_REPLAY_SCHEDULE = ReplaySchedule(updates_per_step=0.01, initial_updates_per_step=0.1)
_LEARNER = DQN(width=64, batch_size=64, waves=True)


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    base_agent = OffPolicy(_LEARNER, replay_schedule=_REPLAY_SCHEDULE, capacity=100_000)
    bonus_agent = OnPolicy(
        PPO(), Rewards(bonuses=(Bonus(RND(waves=True)),)), num_envs=16, rollout_size=512
    )
    goal_policy = GoalPolicy(_LEARNER, replay_schedule=_REPLAY_SCHEDULE)
    random_policy = RepeatedRandomPolicy(max_repeat_probability=0.0)
    pursuit_agent = ReturnThenExplore(
        NoveltyQueue(), goal_policy, base_agent, random_policy, should_learn_task=False
    )
    planner_agent = replace(
        pursuit_agent, travel=ShortestPathOracle(), goal_space=GoalSpace(radius=0.5)
    )
    # With this radius, every goal counts as reached before the first step.
    random_agent = replace(
        planner_agent,
        exploration_policy=RepeatedRandomPolicy(0.0, None),
        goal_space=GoalSpace(radius=1e3),
    )
    rows = [
        ("random", random_agent, "5.129 ± 0.021"),
        ("bonus", bonus_agent, "5.138 ± 0.085"),
        ("Novelty-Pursuit", pursuit_agent, "5.285 ± 0.073"),
        ("with exact counts", replace(pursuit_agent, frontier=ExactCounts()), "5.409 ± 0.059"),
        ("with a planner", planner_agent, "5.513 ± 0.077"),
        ("with both", replace(planner_agent, frontier=ExactCounts()), "5.627 ± 0.001"),
    ]
    return [
        ExperimentConfig(name, _ENV, agent, 200_000, published_value, env_kwargs={"pays": False})
        for name, agent, published_value in rows
    ]


def _check_values(values: dict[str, np.ndarray]) -> bool:
    means = {name: seed_values.mean() for name, seed_values in values.items()}
    pursuit_mean = means["Novelty-Pursuit"]
    has_expected_ranking = (
        pursuit_mean >= 5.285 and pursuit_mean > means["bonus"] and means["with both"] >= 5.60
    )
    return abs(means["random"] - 5.129) <= 0.05 and has_expected_ranking


CLAIM = Claim(
    method="novelty-pursuit",
    statement="Novelty-Pursuit has a higher visitation entropy in the Empty Room than an RND "
    "bonus, at 5.285 nats or more. With both oracles it reaches 5.60, and a random policy is "
    "within 0.05 of 5.129.",
    metric="entropy",
    make_experiments=_make_experiments,
    check_values=_check_values,
    seconds=80,
    caveat="The maximum is 5.666. Moves are 4-directional and the room gives no reward. The goal "
    "policy is DQN and starts a new goal attempt after 15 random steps, and the bonus baseline "
    "uses PPO. Published ± values are standard deviations.",
    position_function=get_room_position,
)
