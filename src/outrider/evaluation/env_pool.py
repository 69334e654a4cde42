"""The environment instances used for evaluation."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from outrider.core import limits
from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.envs.vector.base import VectorEnv
from outrider.evaluation.rollouts import (
    EVALUATION_BATCH_SIZE,
    BatchPolicy,
    EpisodeBatchResult,
    EpisodeCostModel,
    EvaluationLimits,
    get_max_num_envs,
    run_episodes,
)

_MIN_SETUP_BUDGET_SECONDS = 0.3  # always allowed for constructing instances
_IMAGE_ACTION_SECONDS = 1e-3
_MIN_NUM_ENVS = {"fast": 4, "medium": 4}  # by cost class; 1 for the other classes


class EvaluationEnvPool:
    """Creates instances on first use. They do not truncate at the default episode limit."""

    def __init__(self, backend: VectorEnvFactory, seed: int) -> None:
        # See `rollouts.run_episodes` for the arguments.
        self.progress_callback: Callable[[int, int, int], None] = lambda *counts: None
        metadata, self._spec = backend.metadata, backend.metadata.reader.spec
        self.cost_model = EpisodeCostModel(backend.seconds_per_step, metadata.seconds_per_reset)
        if self._spec.has_images:
            self.cost_model.seconds_per_action = _IMAGE_ACTION_SECONDS
        if backend.is_compiled:  # all instances step in one call
            self.cost_model.seconds_per_step /= EVALUATION_BATCH_SIZE / 2
        if backend.has_default_episode_limit:
            env_factory = replace(backend.env_factory, user_episode_limit=limits.MAX_EPISODE_STEPS)
            backend = replace(backend, env_factory=env_factory)
        if metadata.isolation != "none":  # evaluate on one in-process instance, as the user would
            backend = replace(backend, metadata=replace(metadata, isolation="single"))
        self._backend, self._seed = backend, seed
        self._reference_envs: VectorEnv | None = None
        self._num_envs: int | None = None
        self._validation_envs: VectorEnv | None = None
        self._validation_reset_count = 0  # resets that have advanced each one's generator

    @property
    def num_envs(self) -> int:
        """The instance count that trades construction time against batched policy calls."""
        metadata, max_num_envs = self._backend.metadata, get_max_num_envs(self._spec)
        if self._num_envs or self._backend.is_compiled:
            return self._num_envs or max_num_envs
        action_seconds = self.cost_model.seconds_per_action * 100 * self.cost_model.episode_length
        setup_seconds = max(metadata.setup_seconds, 1e-9)
        batch_size = max(
            math.sqrt(action_seconds / setup_seconds), _MIN_SETUP_BUDGET_SECONDS / setup_seconds
        )
        batch_size = max(batch_size, _MIN_NUM_ENVS.get(metadata.cost_class, 1))
        return int(min(batch_size, max_num_envs, metadata.instance_limit or max_num_envs))

    def predict_seconds(self, episode_count: int, num_envs: int | None = None) -> float:
        """Predict the duration of `episode_count` episodes, including any pending construction."""
        backend = self._backend
        is_open = self._reference_envs or backend.is_compiled
        missing_count = (
            0 if is_open else backend.env_factory.pool.count_missing_instances(self.num_envs)
        )
        episode_seconds = self.cost_model.predict_seconds(episode_count, num_envs or self.num_envs)
        return missing_count * backend.metadata.setup_seconds + episode_seconds

    def run_episodes(
        self,
        policy: BatchPolicy,
        seeds: np.ndarray,
        is_greedy: np.ndarray,
        limits: EvaluationLimits,
        num_envs: int | None = None,
    ) -> EpisodeBatchResult:
        """Run one episode per seed on the user's unmodified environment."""
        if self._reference_envs is None:
            self._num_envs = self.num_envs
            self._reference_envs = self._backend.make_reference_envs(self._num_envs)
        batch_size = num_envs or self.num_envs
        return run_episodes(
            self._reference_envs,
            self._spec,
            policy,
            seeds,
            is_greedy,
            limits,
            batch_size,
            self.cost_model,
            self.progress_callback,
        )

    def run_validation_episodes(
        self,
        policy: BatchPolicy,
        is_greedy: np.ndarray,
        limits: EvaluationLimits,
        validation_index: int,
    ) -> EpisodeBatchResult:
        """Run validation batch number `validation_index` on the training backend."""
        skip = validation_index * EVALUATION_BATCH_SIZE
        seeds = get_episode_seeds(
            self._seed, SeedRange.VALIDATION, EVALUATION_BATCH_SIZE, skip=skip
        )
        if self._backend.selected_backend.is_reference:
            return self.run_episodes(policy, seeds, is_greedy, limits)
        return run_episodes(
            self._prepare_validation_envs(validation_index),
            self._spec,
            policy,
            seeds,
            is_greedy,
            limits,
            EVALUATION_BATCH_SIZE,
            EpisodeCostModel(0.0, 0.0, 0.0),  # zero cost, so all episodes start at once
            self.progress_callback,
        )

    def close(self) -> None:
        for envs in (self._reference_envs, self._validation_envs):
            if envs:
                envs.close()

    def _prepare_validation_envs(self, validation_index: int) -> VectorEnv:
        """Return environments whose next reset is their reset number `validation_index`.

        That fixes the episodes of a backend that is seeded only at construction.
        """
        if self._validation_envs is None or self._validation_reset_count > validation_index:
            if self._validation_envs:
                self._validation_envs.close()
            seed = int(get_episode_seeds(self._seed, SeedRange.VALIDATION, 1)[0])
            self._validation_envs = self._backend.make_training_envs(EVALUATION_BATCH_SIZE, seed)
            self._validation_reset_count = 0
        skipped_count = validation_index - self._validation_reset_count
        self._validation_envs.skip_episodes(np.full(EVALUATION_BATCH_SIZE, skipped_count))
        self._validation_reset_count = validation_index + 1
        return self._validation_envs
