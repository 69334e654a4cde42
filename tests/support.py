"""Test helpers: small training runs and synthetic rollouts."""

import numpy as np
import safetensors.numpy
from gymnasium import spaces

import outrider
from outrider.core.interfaces import InitContext
from outrider.core.spaces import EnvironmentSpec, make_action_fields, make_observation_fields
from outrider.core.types import Rollout, StepResult, TimeStep

# Runs of the same size share their compiled functions.
SMALL_SETTINGS = {"num_envs": 8, "rollout_size": 128}
# Steps before training on a deterministic environment: timing, interference check and probe.
SETUP_STEPS = 5 + 3 * 24 + 512


def solve(env, method="ppo", steps=1000, settings=None, **kwargs):
    settings = {**SMALL_SETTINGS, **(settings or {})}
    return outrider.solve(
        env, method=method, steps=steps, settings=settings, progress=False, **kwargs
    )


def load_training_state(run_directory):
    arrays = safetensors.numpy.load_file(run_directory / "checkpoint.safetensors")
    return {name: array for name, array in arrays.items() if name.startswith("training.")}


def run_episode(env, policy, seed):
    """Return one episode's return, using only the public policy interface."""
    policy.reset(seed=seed)
    observation, info = env.reset(seed=seed)
    episode_return, reward, is_done = 0.0, 0.0, False
    while not is_done:
        action = policy(observation, reward, info)
        assert env.action_space.contains(action)
        observation, reward, terminated, truncated, info = env.step(action)
        episode_return, is_done = episode_return + np.sum(reward), terminated or truncated
    return episode_return


def make_spec(observations=None, actions=None):
    observations = spaces.Discrete(16) if observations is None else observations
    actions = spaces.Discrete(2) if actions is None else actions
    return EnvironmentSpec(make_observation_fields(observations)[0], make_action_fields(actions))


def make_rollout(states, start_indices=None):
    """Return a rollout through the discrete `states` [time + 1, num_envs].

    `start_indices` lists the time steps at which an episode starts (default: step 0).
    """
    states = np.asarray(states, np.int32)
    shape = states[1:].shape[:2]
    reward = np.zeros(shape, np.float32)
    all_false = np.zeros(shape, bool)
    is_first = np.zeros(shape, bool)
    is_first[[0] if start_indices is None else start_indices] = True
    timestep = TimeStep({"observation": states[:-1]}, reward, is_first)
    step_result = StepResult(
        {"observation": states[1:]}, reward, all_false, all_false, all_false.astype(np.int8)
    )
    return Rollout(timestep, make_spec().make_zero_action(*shape), None, step_result)


def make_init_context(num_envs):
    probe_rollout = make_rollout(np.arange(17)[:, None] % 16)
    return InitContext(make_spec(), probe_rollout, num_envs, np.random.default_rng(0))
