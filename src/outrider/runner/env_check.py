"""Check an environment for faults before training."""

import itertools
import time
import traceback
from contextlib import closing
from typing import Any

import numpy as np

from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.errors import OutriderError
from outrider.core.types import StepResult, stack_records
from outrider.envs.analysis import env_checker
from outrider.envs.analysis.restore_check import verify_restore
from outrider.envs.observations import check_finite
from outrider.envs.random_actions import RandomRollout
from outrider.envs.vector.base import SyncVectorEnv
from outrider.runner.context import RunContext, create_context
from outrider.runner.env_check_result import Checkup, RandomRolloutStatistics
from outrider.runner.run_warnings import get_setup_warnings
from outrider.training.episode_statistics import EpisodeStatistics, compute_rewarded_mask

_ROLLOUT_SECONDS = 2.0  # duration of the random-policy rollout
_CHUNK_STEPS = 64  # steps between checks of the elapsed time


def check_environment(config: RunConfig, arguments: RuntimeArguments) -> Checkup:
    """Run all checks. Failure to construct the environment raises; later errors become faults."""
    env_factory = arguments.make_env_factory(config)
    with closing(env_factory.make_user_env()) as env:
        spaces = {
            name: str(getattr(env, name, None)) for name in ("observation_space", "action_space")
        }
    try:
        context = create_context(config, arguments, {}, env_factory=env_factory)
        fields = _run_checks(context)
    except OutriderError as error:
        fields = {"faults": [str(error)]}
    except Exception:
        fields = {"faults": [f"The environment raised an error:\n{traceback.format_exc(-3)}"]}
    else:
        fields["faults"] += env_checker.run_gymnasium_checker(
            env_factory, context.backend.metadata.reader.spec
        )
    fields |= spaces
    return Checkup(config.env, usable="play" in fields, **fields)


def _run_checks(context: RunContext) -> dict[str, Any]:
    backend = context.backend
    seed = context.config.seed
    restore_capability = context.profile.restore_capability
    if not restore_capability.step_count:  # `auto` did not need restoration, so did not verify it
        restore_capability = verify_restore(
            backend.env_factory.without_sticky_actions(), backend.metadata, seed
        )
    checked_env = env_checker.EnvCheckWrapper(
        backend.env_factory.make_env(), backend.metadata.reader.spec
    )
    rollout_statistics = _run_random_rollout(context, checked_env)
    faults = checked_env.faults
    if restore_capability.restore_method == "none":
        faults.append(
            "The environment is not deterministic given the seed: "
            f"{restore_capability.fallback_reason}. "
            "Call super().reset(seed=seed), sample only from "
            "self.np_random, and share no state between instances."
        )
    warnings = [*get_setup_warnings(context)]
    if restore_capability.restore_method == "replay":
        warnings.append(f"Snapshots are unavailable: {restore_capability.fallback_reason}.")
    return {
        "faults": faults,
        "time_limit": backend.metadata.time_limit,
        "backend": backend.name,
        "repeatable": restore_capability.restore_method != "none",
        "restores": restore_capability.restore_method,
        "play": rollout_statistics,
        "target": str(context.training.target),
        "auto": [context.state.reason, *(stage.reason for stage in context.schedule.stages[1:])],
        "notes": warnings,
    }


def _run_random_rollout(
    context: RunContext, env: env_checker.EnvCheckWrapper
) -> RandomRolloutStatistics:
    reader, seed = context.backend.metadata.reader, context.config.seed
    statistics = EpisodeStatistics(context.training.baseline_reward)
    rng = np.random.default_rng(seed)
    end_time = time.perf_counter() + _ROLLOUT_SECONDS
    has_reward, rewarded_episode_count = False, 0
    seeds = (get_episode_seeds(seed, SeedRange.PROBE, 1, skip=n)[0] for n in itertools.count())
    with closing(SyncVectorEnv(lambda: env, reader)) as envs:
        rollout = RandomRollout(envs, reader.spec, seeds, rng)
        while time.perf_counter() < end_time:
            step_results, is_done = list[StepResult](), False
            while not is_done and len(step_results) < _CHUNK_STEPS:
                step_results.append(rollout.step()[1])
                is_done = bool(step_results[-1].done[0])
            chunk = stack_records(step_results)
            check_finite(chunk.observation, chunk.reward, statistics.step_count)
            statistics.add_steps(chunk)
            has_reward |= bool(compute_rewarded_mask(chunk, statistics.baseline_reward).any())
            rewarded_episode_count += is_done and has_reward
            has_reward &= not is_done
    recent_result = statistics.summarize_recent_episodes()
    return RandomRolloutStatistics(
        steps=statistics.step_count,
        steps_per_second=statistics.step_count / env.total_step_seconds,
        episodes=statistics.episode_count,
        rewarded_episodes=rewarded_episode_count,
        first_reward=statistics.first_reward_step,
        mean_return=recent_result.mean_return if recent_result else None,
    )
