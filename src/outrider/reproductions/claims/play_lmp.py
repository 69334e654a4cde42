"""Latent plans outperform behavior cloning on multimodal play data (Lynch et al., 2019)."""

import numpy as np

from outrider.reproductions.claim import Claim, ExperimentConfig, map_over_seeds
from outrider.skills import play_lmp

_OBSTACLE_RADIUS, _SPEED, _TEST_EPISODE_COUNT = 0.2, 0.05, 200


def _apply_action(position: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Return the next position in a unit square centered on a circular obstacle at the origin."""
    next_position = (position + action.clip(-_SPEED, _SPEED)).clip(-0.5, 0.5)
    is_blocked = np.linalg.norm(next_position, axis=-1, keepdims=True) < _OBSTACLE_RADIUS
    return np.where(is_blocked, position, next_position)


def _generate_play_data(
    rng: np.random.Generator, episode_count: int = 200, steps: int = 500
) -> list[tuple[np.ndarray, ...]]:
    """Return (positions, actions) episodes of a scripted policy that visits random waypoints.

    It passes the obstacle on a random side. Internally, positions are complex numbers.
    """

    def sample_waypoints() -> np.ndarray:
        radius = rng.uniform(0.3, 0.48, episode_count)
        return radius * np.exp(2j * np.pi * rng.random(episode_count))

    position = sample_waypoints()
    goal = sample_waypoints()
    side = np.ones(episode_count)
    transitions = []
    for _ in range(steps):
        is_at_goal = abs(goal - position) < _SPEED
        goal = np.where(is_at_goal, sample_waypoints(), goal)
        side = np.where(is_at_goal, rng.choice([-1, 1], episode_count), side)
        direction = (goal - position) / abs(goal - position)
        distance_to_closest = (-position / direction).real.clip(0, abs(goal - position))
        closest_point = position + direction * distance_to_closest
        detour = position / abs(position) * (1j * side + 8 * (0.3 - abs(position)))
        displacement = _SPEED * np.where(
            abs(closest_point) < _OBSTACLE_RADIUS + 0.03, detour / abs(detour), direction
        )
        coordinates, action = (
            np.column_stack([point.real, point.imag]) for point in (position, displacement)
        )
        transitions.append((coordinates, action := action + rng.normal(0, 0.005, action.shape)))
        position = _apply_action(coordinates, action) @ [1, 1j]
    return list(zip(*np.transpose(transitions, (1, 2, 0, 3)), strict=True))


def _run_seed(experiment: ExperimentConfig, seed: int) -> list[tuple[int, float]]:
    rng = np.random.default_rng(seed)
    policy = play_lmp(
        _generate_play_data(rng), updates=experiment.steps, seed=seed, **experiment.settings
    )
    angle = rng.uniform(0, 2 * np.pi, _TEST_EPISODE_COUNT)
    position = 0.35 * np.column_stack([np.cos(angle), np.sin(angle)])
    goal, has_reached_goal = -position, np.zeros(_TEST_EPISODE_COUNT, bool)
    for _ in range(64):
        position = _apply_action(position, np.array(policy.act(position, goal)))
        has_reached_goal |= np.linalg.norm(position - goal, axis=-1) < _SPEED
    return [(experiment.steps, has_reached_goal.mean())]


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    steps, seed_count = (10_000, 10) if is_full_size else (1000, 4)
    return [
        ExperimentConfig(
            name,
            "",
            map_over_seeds(_run_seed),
            steps,
            published_value,
            seed_count,
            {"plan_size": plan_size},
        )
        for name, plan_size, published_value in (
            ("Play-LMP", 8, "85.5% on its tasks"),
            ("Play-GCBC", 0, "about 78%"),
        )
    ]


CLAIM = Claim(
    method="play-lmp",
    statement="Trained on play data that passes a disc on either side, Play-LMP reaches goals "
    "across it at least as often as goal-conditioned behavior cloning, and in at least 50% of "
    "episodes.",
    metric="success rate",
    make_experiments=_make_experiments,
    check_values=lambda values: values["Play-LMP"].mean() >= max(values["Play-GCBC"].mean(), 0.5),
    seconds=40,
    caveat="Scripted play with a point replaces human play with a robot, and Gaussian actions "
    "replace a mixture of logistics.",
    x_label="updates",
)
