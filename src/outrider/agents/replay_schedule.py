"""The update-to-data schedule of off-policy learners, and their update loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component, InitContext
from outrider.core.learner_interfaces import OffPolicyLearner, ReplayBatch, RewardStreamParams
from outrider.core.types import Action, ArrayLike, Metrics, Observation, TimeStep, get_batch_size
from outrider.core.validation import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from outrider.replay.buffer import ReplayBuffer
from outrider.replay.sampler import ReplaySampler, ReplaySamples, StoredRollout, UniformSampler

_MAX_CHUNK_BATCHES = 8  # batches sampled in one call
_MAX_CHUNK_BYTES = 2**22


class ReplayTrainState(NamedTuple):
    learner: Any
    step_count: ArrayLike  # environment steps for which updates were scheduled
    pending_updates: ArrayLike  # scheduled but not yet run
    sampler_states: list[Any]

    @classmethod
    def from_learner_state(
        cls, learner_state: Any, samplers: tuple[ReplaySampler, ...], buffer: ReplayBuffer
    ) -> ReplayTrainState:
        sampler_states = [sampler.init(buffer) for sampler in samplers]
        return cls(learner_state, np.float32(0), np.float32(0), sampler_states)

    def add_to_samplers(
        self,
        samplers: tuple[ReplaySampler, ...],
        buffer: ReplayBuffer,
        stored_rollout: StoredRollout,
    ) -> ReplayTrainState:
        sampler_states = [
            sampler.add(state, buffer, stored_rollout)
            for sampler, state in zip(samplers, self.sampler_states, strict=True)
        ]
        return self._replace(sampler_states=sampler_states)


class ReplaySchedule(Component):
    """A decaying number of gradient updates per environment step.

    After t steps the ratio is initial_updates_per_step / (1 + t / decay_steps), and at least
    `updates_per_step`. The high initial ratio saves steps of an expensive simulator, and the decay
    keeps updates from dominating the run time with a fast one.

    Attributes:
        updates_per_step: Final, and minimum, number of updates per step.
        initial_updates_per_step: Updates per step at the start of training.
        decay_steps: Steps after which the initial ratio has halved.
        recent_sample_fraction: Fraction of the uniform samples drawn from the latest rollout.
        warmup_steps: Initial steps without updates, in which `OffPolicy` takes random actions.
    """

    updates_per_step: PositiveFloat = 0.05
    initial_updates_per_step: NonNegativeFloat = 0.5
    decay_steps: PositiveInt = 5_000
    recent_sample_fraction: Fraction = 0.0
    warmup_steps: NonNegativeInt = 0

    def is_warmup_complete(self, state: ReplayTrainState) -> ArrayLike | bool:
        return state.step_count >= self.warmup_steps if self.warmup_steps else True

    def check_samplers(self, samplers: tuple[ReplaySampler, ...]) -> None:
        """Raise `OutriderError` if an exclusive sampler is combined with other sampling."""
        for sampler in samplers:
            if sampler.is_exclusive and (len(samplers) > 1 or self.recent_sample_fraction):
                raise OutriderError(
                    f"{type(sampler).__name__} selects every sample, so it must be the only "
                    "sampler, and recent_sample_fraction must be 0."
                )

    def with_image_ratio(self, learner: OffPolicyLearner) -> Self:
        """Return the schedule that trains `learner` on each step twice. The DQN paper uses 8."""
        ratio = 2 / (learner.batch_size * learner.trained_steps_per_sequence)
        return replace(self, updates_per_step=ratio, initial_updates_per_step=2 * ratio)

    def run_updates(
        self,
        learner: OffPolicyLearner,
        samplers: tuple[ReplaySampler, ...],
        state: ReplayTrainState,
        buffer: ReplayBuffer,
        steps_per_env: int,
        get_batch: Callable[[ReplaySamples, Array, Array], ReplayBatch],
        streams: RewardStreamParams,
        should_update: Array | bool,
        key: Array,
    ) -> tuple[ReplayTrainState, Metrics]:
        """Schedule the updates for one rollout, and run all complete chunks of pending updates.

        Args:
            learner: The update rule.
            samplers: The samplers to apply to the uniform samples, in order.
            state: The states of the learner and the samplers, and the schedule's counters.
            buffer: The replay buffer, which already contains the rollout.
            steps_per_env: The length of the rollout.
            get_batch: Maps (samples, relabel_key, goal_key) to a batch.
            streams: Discounts, scales and weights of the reward streams.
            should_update: If False, the rollout adds no pending updates.
            key: A PRNG key.

        Returns:
            The new state, and the mean error of the last chunk as the metric `value_error`.
        """
        new_step_count = should_update * steps_per_env * buffer.num_envs
        decayed_ratio = self.initial_updates_per_step / (1 + state.step_count / self.decay_steps)
        ratio = jnp.maximum(self.updates_per_step, decayed_ratio)
        ratio *= self.is_warmup_complete(state)
        pending_updates = state.pending_updates + new_step_count * ratio
        slot_bytes = sum(x.nbytes for x in buffer.observation.values()) // buffer.is_valid.size
        batch_bytes = slot_bytes * (learner.window + 1) * learner.batch_size
        chunk_size = int(np.clip(_MAX_CHUNK_BYTES // batch_bytes, 1, _MAX_CHUNK_BATCHES))
        uniform_sampler = UniformSampler(self.recent_sample_fraction, steps_per_env)

        def update_learner(
            learner_state: Any, batch_and_key: tuple[ReplayBatch, Array]
        ) -> tuple[Any, Array]:
            batch, update_key = batch_and_key
            return learner.update(learner_state, batch, streams, update_key)

        def split_into_batches(array: Array) -> Array:
            shape = len(array), chunk_size, learner.batch_size, *array.shape[2:]
            return array.reshape(shape).swapaxes(0, 1)

        def train_on_chunk(
            chunk_index: Array, carry: tuple[Any, list[Any], Array]
        ) -> tuple[Any, list[Any], Array]:
            learner_state, sampler_states, _ = carry
            samplers_and_states = list(zip(samplers, sampler_states, strict=True))
            chunk_key = jax.random.fold_in(key, chunk_index)
            # A shorter split is a prefix of a longer one: `uniform_sampler` uses keys[:2].
            keys = jax.random.split(chunk_key, chunk_size + 3)
            zeros = jnp.zeros(chunk_size * learner.batch_size, jnp.int32)
            samples = ReplaySamples.from_positions(zeros, zeros)
            samples = uniform_sampler.sample(None, buffer, samples, chunk_key)
            relabel_key, goal_key = keys[2], jax.random.split(keys[2], 3)[2]
            for sampler, sampler_state in samplers_and_states:
                if sampler.is_exclusive:  # it discards the uniform samples, so reuses their key
                    sampler_key = keys[1]
                else:
                    relabel_key, sampler_key = jax.random.split(relabel_key)
                samples = sampler.sample(sampler_state, buffer, samples, sampler_key)
            chunk = get_batch(samples, relabel_key, goal_key)._replace(importance_weight=None)  # type: ignore[arg-type]
            batches = jax.tree.map(split_into_batches, chunk)._replace(
                importance_weight=samples.importance_weight.reshape(chunk_size, -1)
            )
            learner_state, errors = jax.lax.scan(update_learner, learner_state, (batches, keys[3:]))
            sampler_states = [
                sampler.update_priorities(sampler_state, buffer, samples, errors.ravel())
                for sampler, sampler_state in samplers_and_states
            ]
            return learner_state, sampler_states, errors.mean()

        chunk_count = (pending_updates // chunk_size).astype(jnp.int32)
        initial_carry = state.learner, state.sampler_states, jnp.float32(0)
        learner_state, sampler_states, mean_error = jax.lax.fori_loop(
            0, chunk_count, train_on_chunk, initial_carry
        )
        state = ReplayTrainState(
            learner_state,
            state.step_count + new_step_count,
            pending_updates - chunk_count * chunk_size,
            sampler_states,
        )
        return state, {"value_error": mean_error}


def act_without_carry(
    learner: OffPolicyLearner,
    state: Any,
    observation: Observation,
    streams: RewardStreamParams,
    key: Array,
) -> tuple[Action, Array]:
    """Return (action, `BehaviorInfo.probabilities`). See `check_learner_is_stateless`."""
    num_envs = get_batch_size(observation)
    timestep = TimeStep(observation, jnp.zeros(num_envs), jnp.ones(num_envs, bool))
    return learner.act(state, (), timestep, streams, key)[1:]


def check_learner_is_stateless(learner: OffPolicyLearner, context: InitContext) -> None:
    """Raise `OutriderError` if `learner` cannot share an episode with other policies."""
    if learner.has_directed_exploration or jax.tree.leaves(learner.init_carry(context)):
        raise OutriderError(
            f"This {type(learner).__name__} keeps per-episode state or uses directed exploration, "
            "so it cannot share episodes with other policies. Use it directly in an OffPolicy "
            "agent."
        )
