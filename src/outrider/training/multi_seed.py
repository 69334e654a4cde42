"""Trains several seeds of a JAX-native environment at once, sharded across devices."""

from typing import Any

import jax
import numpy as np

from outrider.core.compilation import jit
from outrider.core.interfaces import Agent, PolicyModel
from outrider.core.pytrees import tree_take
from outrider.core.types import Metrics, StepResult
from outrider.envs.vector.jax_env import VmapEnv
from outrider.training.context import TrainingContext
from outrider.training.train_step import TrainStep
from outrider.training.trainer import TrainState, init_train_state


class MultiSeedTrainer:
    """`TrainStep` under `vmap`. Returned arrays have a leading seed axis.

    Each device is called with its own shard of the seeds, and the calls run concurrently. JAX's
    automatic sharding cannot compile Philox keys.
    """

    _shards: list[TrainState]

    def __init__(self, agent: Agent, contexts: list[TrainingContext]) -> None:
        self.agent, shared_context = agent, contexts[0].make_init_context(agent)
        metadata = contexts[0].backend.metadata
        train_step, env = TrainStep(self.agent), VmapEnv(metadata.jax_env, metadata.reader.spec)
        reset_envs = jit(lambda carry, seeds: train_step.reset_envs(env, carry, seeds))
        initial_states = []
        for context in contexts:
            init_context = context.make_init_context(agent)._replace(
                spec=shared_context.spec, goal_reward_function=shared_context.goal_reward_function
            )
            initial_state = init_train_state(self.agent, init_context, context.seed)
            initial_states.append(
                initial_state._replace(collector_state=reset_envs(*initial_state.collector_state))
            )
        self._seed_count = len(initial_states)
        self.load_state(jax.tree.map(lambda *leaves: np.stack(leaves), *initial_states))

        def run_iteration(train_state: TrainState) -> tuple[TrainState, tuple[StepResult, Metrics]]:
            collector_state, rollout = train_step.collect_rollout(
                env, train_state.agent, train_state.collector_state, train_state.rng_counter
            )
            agent_state, coverage, metrics = train_step.learn(
                train_state.agent, train_state.coverage, rollout, train_state.rng_counter
            )
            rng_counter = train_state.rng_counter._replace(
                step=train_state.rng_counter.step + self.agent.steps_per_env
            )
            next_state = TrainState(agent_state, coverage, rng_counter, collector_state)
            return next_state, (rollout.outcome, metrics)

        self._run_iteration = jit(jax.vmap(run_iteration), donate_argnums=(0,))

    def train_iteration(self, step_count: int) -> tuple[StepResult, Metrics]:
        self._shards, outputs = map(list, zip(*map(self._run_iteration, self._shards), strict=True))
        return _concatenate_shards(outputs)

    def get_policy_models(self) -> list[PolicyModel]:
        stacked_models = _concatenate_shards(
            [self.agent.get_policy_model(shard.agent) for shard in self._shards]
        )
        return [tree_take(stacked_models, seed_index) for seed_index in range(self._seed_count)]

    def get_state(self) -> TrainState:
        return _concatenate_shards(self._shards)

    def load_state(self, train_state: TrainState) -> None:
        devices = jax.local_devices()[: self._seed_count]
        assignments = zip(
            np.array_split(np.arange(self._seed_count), len(devices)), devices, strict=True
        )
        self._shards = [
            jax.device_put(tree_take(train_state, seed_indices), device)
            for seed_indices, device in assignments
        ]

    def close(self) -> None:
        pass


def _concatenate_shards(shards: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *shards)
