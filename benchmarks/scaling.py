"""Measure time per step and memory with a full replay buffer or archive, at 1x and 10x size."""

import argparse
import functools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium
import jax
import numpy as np
import psutil
from gymnasium import spaces

from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.envs.analysis.restore_check import verify_restore
from outrider.go_explore.search import ArchiveSearch, SearchConfig
from outrider.go_explore.search_setup import create_search_environment
from outrider.runner.context import create_context
from outrider.runner.probing import probe_environment
from outrider.training.trainer import Trainer

MEASUREMENT_SECONDS = 8.0
REPLAY_METHOD_ENVS = {
    "dqn": "CartPole-v1",
    "rainbow": "CartPole-v1",
    "her": "outrider/BitFlipping-v0",
}


class InfiniteTreeEnv(gymnasium.Env[Any, Any]):
    """A tree of states, in which nearly every step reaches a new cell."""

    observation_space = spaces.MultiDiscrete([256] * 4)
    action_space = spaces.Discrete(16)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.node = 0
        return np.zeros(4, np.int64), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.node = (self.node * 2654435761 + action + 1) % 2**32
        return np.array(list(self.node.to_bytes(4))), 0.0, False, False, {}


def measure_replay(method: str, size_factor: int) -> tuple[float, float]:
    """Measure training with a full replay buffer, filled by repeating the first rollouts."""
    config = RunConfig(REPLAY_METHOD_ENVS[method], method)
    context = create_context(
        config, RuntimeArguments(config.env), {"capacity": 500_000 * size_factor}
    )
    agent = context.agent
    trainer = Trainer(agent, context.make_init_context(), context.backend, 0)
    trainer.start()
    for _ in range(40):
        trainer.train_iteration(0)
    state = trainer.agent_state
    capacity, filled_count = state.buffer.capacity_per_env, int(state.buffer.write_position.min())
    buffer = jax.tree.map(
        lambda leaf: leaf[:, np.arange(capacity) % filled_count] if leaf.ndim > 1 else leaf,
        state.buffer,
    )
    buffer = buffer._replace(write_position=buffer.write_position + capacity)
    leaf_indices, is_valid = np.arange(buffer.is_valid.size), buffer.is_valid.ravel()
    sum_trees = [
        sum_tree.set_priorities(leaf_indices, is_valid * sum_tree.max_priority)
        for sum_tree in state.train_state.sampler_states
    ]
    trainer.agent_state = state._replace(
        buffer=buffer, train_state=state.train_state._replace(sampler_states=sum_trees)
    )
    del state, buffer, sum_trees, leaf_indices, is_valid

    def run_iteration() -> int:
        return trainer.train_iteration(0)[0].reward.size

    for _ in range(100):  # skip the initial phase, which has more updates per step
        run_iteration()
    return _measure_cost(run_iteration)


def measure_archive(size_factor: int) -> tuple[float, float]:
    search_config = SearchConfig(
        capacity=SearchConfig().capacity * size_factor,
        megabytes=SearchConfig().megabytes * size_factor,
    )
    _, backend, probe_result, _ = probe_environment(
        RunConfig("tree", episode_limit=1000), RuntimeArguments(InfiniteTreeEnv), {}
    )
    restore_capability = verify_restore(backend.env_factory, backend.metadata, 0)
    environment = create_search_environment(
        search_config, backend, probe_result.probe_rollout, restore_capability
    )
    archive_search = ArchiveSearch(search_config, environment, 0)

    def run_iteration() -> int:
        previous_steps = archive_search.step_count
        archive_search.run_round()
        return archive_search.step_count - previous_steps

    while len(archive_search.archive) < 0.9 * search_config.capacity:
        run_iteration()
    return _measure_cost(run_iteration)


def _measure_cost(run_iteration: Any) -> tuple[float, float]:
    """Return CPU microseconds per step, and resident megabytes."""
    start_time, step_count = time.process_time(), 0
    while time.process_time() - start_time < MEASUREMENT_SECONDS:
        step_count += run_iteration()
    microseconds_per_step = 1e6 * (time.process_time() - start_time) / step_count
    return microseconds_per_step, psutil.Process().memory_info().rss / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=[*REPLAY_METHOD_ENVS, "search"])
    has_failed, context = False, multiprocessing.get_context("spawn")
    print("| Method | µs per step | At 10x | MB | At 10x |\n|---|---|---|---|---|")
    for method in parser.parse_args().methods:
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            measure_cost = (
                measure_archive if method == "search" else functools.partial(measure_replay, method)
            )
            (step_time, memory), (scaled_step_time, scaled_memory) = pool.map(measure_cost, [1, 10])
        print(
            f"| `{method}` | {step_time:.0f} | {scaled_step_time:.0f} "
            f"| {memory:,.0f} | {scaled_memory:,.0f} |",
            flush=True,
        )
        has_failed |= scaled_step_time > 1.5 * step_time or scaled_memory > 10 * memory
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
