"""A baseline's steps per second on the workloads of `workloads.py`. `throughput.py` starts it."""

import argparse
import functools
from typing import Any

from baselines import get_core_count
from sampling import TrainFunction, serve_requests
from workloads import MONTEZUMA, WORKLOADS, Workload

_STEPS_PER_CALL = 256  # for learners with short iterations


def prepare_sb3(library: str, workload: Workload) -> dict[str, TrainFunction]:
    """Return training functions for Stable-Baselines3 (1 thread and all cores) or for SBX."""
    import torch
    from baseline_run import BonusCallback, get_algorithm_class

    envs = _make_envs(workload)
    settings: dict[str, Any] = {"batch_size": workload.batch_size, "seed": 0, "device": "cpu"}
    if workload.learner == "ppo":
        settings |= {"n_steps": workload.steps_per_env, "n_epochs": workload.update_count}
    else:
        settings |= {
            "train_freq": workload.steps_per_env,
            "gradient_steps": workload.update_count,
            "buffer_size": 10**5,
        }
    if workload.env != MONTEZUMA:
        settings["policy_kwargs"] = {"net_arch": [workload.hidden_size] * 2}
    policy = "CnnPolicy" if workload.env == MONTEZUMA else "MlpPolicy"
    model = get_algorithm_class(library, workload.learner.upper())(policy, envs, **settings)
    callbacks = [BonusCallback(envs, workload.bonus, 0.01)] if workload.bonus else []

    def train_once(thread_count: int) -> int:
        torch.set_num_threads(thread_count)
        previous_steps = model.num_timesteps
        model.learn(_STEPS_PER_CALL, callbacks, reset_num_timesteps=False)
        return model.num_timesteps - previous_steps

    thread_counts = {1, get_core_count()} if library == "sb3" else {1}
    return {f"{library} {count}": functools.partial(train_once, count) for count in thread_counts}


def prepare_rejax(workload: Workload) -> dict[str, TrainFunction]:
    import jax
    from rejax import get_algo

    rollout_size = workload.num_envs * workload.steps_per_env
    layers = {"hidden_layer_sizes": (workload.hidden_size,) * 2}
    if workload.learner == "ppo":
        sizes = {
            "num_steps": workload.steps_per_env,
            "num_minibatches": rollout_size // workload.batch_size,
        }
        settings = {"num_epochs": workload.update_count, "agent_kwargs": layers, **sizes}
    else:  # rejax updates after every vector step
        settings = {"dqn": {"ddqn": False}, "sac": layers}.get(workload.learner, {})
        policy_delay = 2 if workload.learner == "td3" else 1
        epoch_count = workload.update_count // workload.steps_per_env // policy_delay
        settings = {
            "num_epochs": epoch_count,
            "batch_size": workload.batch_size,
            "fill_buffer": 0,
            **settings,
        }
    env = workload.env.removeprefix("gymnax/")
    algorithm = get_algo(workload.learner).create(env=env, num_envs=workload.num_envs, **settings)
    state = algorithm.init_state(jax.random.PRNGKey(0))

    def run_iterations(state: Any) -> Any:
        iteration_count = 4 if workload.learner == "ppo" else _STEPS_PER_CALL
        return jax.lax.fori_loop(
            0, iteration_count, lambda _, carry: algorithm.train_iteration(carry), state
        )

    run_compiled = jax.jit(run_iterations)

    def train_once() -> int:
        nonlocal state
        previous_steps, state = int(state.global_step), run_compiled(state)
        return int(state.global_step) - previous_steps

    train_once()  # the first call changes weak types, so the second compiles again
    return {"rejax": train_once}


def _make_envs(workload: Workload) -> Any:
    from baseline_envs import TrainingVecEnv, make_env_factory
    from stable_baselines3.common.atari_wrappers import WarpFrame
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

    env_factory = make_env_factory(workload.env)
    if workload.env != MONTEZUMA:
        return TrainingVecEnv(env_factory, workload.num_envs)
    # ALE skips frames itself, as it does for Outrider. This is faster than `AtariWrapper`.
    envs = DummyVecEnv([lambda: WarpFrame(env_factory.make_env())] * workload.num_envs)
    return VecTransposeImage(VecFrameStack(envs, 4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", choices=["sb3", "sbx", "rejax"])
    baseline = parser.parse_args().baseline
    serve_requests(
        lambda name, _: (
            prepare_rejax(WORKLOADS[name])
            if baseline == "rejax"
            else prepare_sb3(baseline, WORKLOADS[name])
        )
    )


if __name__ == "__main__":
    main()
