"""The probe: a short random-policy rollout from which environment properties are inferred."""

import itertools
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from outrider.core import limits
from outrider.core.deadline import DeadlineExceeded
from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.types import (
    ACHIEVED_GOAL_KEY,
    ACTION_MASK_KEY,
    DESIRED_GOAL_KEY,
    Action,
    Rollout,
    StepResult,
    TimeStep,
    stack_records,
)
from outrider.envs.factory import EnvFactory
from outrider.envs.masks import MaskSourceDetector, UndeclaredMaskError
from outrider.envs.observations import SUCCESS_UNREPORTED, ObservationReader, check_finite
from outrider.envs.random_actions import RandomRollout
from outrider.envs.vector.base import SyncVectorEnv

PROBE_ROLLOUT_STEPS = 512
_RESET_INTERVAL_STEPS = 64  # so that the rollout contains several initial states
_STEP_FACTOR = 3  # extends the probe while no episode has ended or reported success
_MAX_STEP_COUNT = _STEP_FACTOR * PROBE_ROLLOUT_STEPS


@dataclass(frozen=True)
class ProbeResult:
    probe_rollout: Rollout  # [PROBE_ROLLOUT_STEPS, 1]
    reader: ObservationReader  # includes the action mask if the probe found one
    step_count: int
    seconds_per_step: float
    episode_length: int  # longest episode that the environment itself ended, or 0
    is_complete: bool  # False if the deadline passed first

    @property
    def has_positive_reward(self) -> bool:
        return bool((self.probe_rollout.outcome.reward > 0).any())

    @property
    def goal_distance_steps(self) -> float:
        """Mean distance to the desired goal, divided by the mean displacement of a random step.

        It is 0 without a goal dictionary, or if the achieved goal never changes.
        """
        observation = self.probe_rollout.percept.observation
        next_observation = self.probe_rollout.outcome.observation
        if not {ACHIEVED_GOAL_KEY, DESIRED_GOAL_KEY} <= observation.keys():
            return 0.0
        if observation[ACHIEVED_GOAL_KEY].shape != observation[DESIRED_GOAL_KEY].shape:
            return 0.0
        achieved_goal = observation[ACHIEVED_GOAL_KEY].astype(float)

        def compute_mean_distance(goal: np.ndarray) -> Any:
            offsets = (goal - achieved_goal).reshape(PROBE_ROLLOUT_STEPS, -1)
            return np.linalg.norm(offsets, axis=1).mean()

        goal_distance = compute_mean_distance(observation[DESIRED_GOAL_KEY])
        step_distance = compute_mean_distance(next_observation[ACHIEVED_GOAL_KEY])
        return float(goal_distance / step_distance) if step_distance else 0.0


def run_probe(
    env_factory: EnvFactory, reader: ObservationReader, seed: int, step_count: int, end_time: float
) -> ProbeResult:
    """Take `step_count` random steps, or fewer by `end_time`, and tile them to fill the rollout.

    Many environments report success only at the end of an episode, so the probe continues until an
    episode ends or reports success, up to 3 * `step_count` steps.
    """
    required_bytes = (_MAX_STEP_COUNT + 3 * PROBE_ROLLOUT_STEPS) * reader.spec.observation_bytes
    limits.require_memory(required_bytes, "The environment probe", "Reduce the observation size.")
    with closing(MaskSourceDetector(env_factory.make_env())) as env:
        prober = _Prober(env, reader, seed, env_factory.episode_limit)
        try:
            prober.collect_transitions(step_count, end_time)
        except DeadlineExceeded:
            if not prober.transitions:
                raise
    reader, transitions = prober.reader, prober.transitions
    # Always keep the last transition, so that an episode end is included.
    selected = transitions[: min(step_count, len(transitions)) - 1] + transitions[-1:]
    selected = [*itertools.islice(itertools.cycle(selected), PROBE_ROLLOUT_STEPS)]
    timesteps, actions, results = (
        stack_records(list(column)) for column in zip(*selected, strict=True)
    )
    for observation in (results.observation, timesteps.observation):
        check_finite(observation, results.reward, 0)
    return ProbeResult(
        Rollout(timesteps, actions, None, results._replace(position=None)),
        reader.with_mask(env.source) if reader.spec.get_extra_field(ACTION_MASK_KEY) else reader,
        prober.step_count,
        float(np.median(prober.durations)),
        prober.episode_length,
        prober.is_complete,
    )


class _Prober:
    def __init__(
        self, env: gymnasium.Env[Any, Any], reader: ObservationReader, seed: int, episode_limit: int
    ) -> None:
        self.reader, self._env, self._seed, self._episode_limit = reader, env, seed, episode_limit
        self.transitions: list[tuple[TimeStep, Action, StepResult]] = []
        self.durations: list[float] = []
        self.step_count, self.episode_length, self.is_complete = 0, 0, False

    def collect_transitions(self, step_count: int, end_time: float) -> None:
        try:
            self._run_random_policy(step_count, end_time)
        except UndeclaredMaskError:
            self.reader, self.transitions = self.reader.with_mask("some_info"), []
            self._run_random_policy(step_count, end_time)
        self.is_complete = True

    def _run_random_policy(self, step_count: int, end_time: float) -> None:
        rng = np.random.default_rng([self._seed, SeedRange.PROBE])
        seeds = get_episode_seeds(self._seed, SeedRange.PROBE, _MAX_STEP_COUNT)
        transitions, elapsed_steps, step_limit = self.transitions, 0, _STEP_FACTOR * step_count
        envs = SyncVectorEnv(lambda: self._env, self.reader)
        reset_seeds = (seeds[len(transitions)] for _ in itertools.count())
        rollout = RandomRollout(envs, self.reader.spec, reset_seeds, rng)
        while len(transitions) < step_limit:
            if transitions and time.perf_counter() > end_time:  # take at least 1 step
                raise DeadlineExceeded
            if elapsed_steps == 0:
                observation = rollout.ensure_running()
                timestep = TimeStep(observation, np.zeros(1, np.float32), np.ones(1, bool))
            self.step_count += 1
            action, result = rollout.step()
            self.durations.append(rollout.last_step_seconds)
            if result.done[0] or result.success[0] != SUCCESS_UNREPORTED:
                step_limit = step_count
            elapsed_steps += 1
            if result.done[0] and elapsed_steps < self._episode_limit:
                self.episode_length = max(self.episode_length, elapsed_steps)
            can_restart = len(transitions) < step_count - _RESET_INTERVAL_STEPS
            if result.done[0] or (elapsed_steps == _RESET_INTERVAL_STEPS and can_restart):
                result, elapsed_steps = result._replace(truncated=~result.terminated), 0
                rollout.end_episode()
            transitions.append((timestep, action, result))
            timestep = TimeStep(result.observation, result.reward, np.zeros(1, bool))
