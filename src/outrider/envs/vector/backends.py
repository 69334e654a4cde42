"""The built-in backends, and the selection of one for an environment."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Literal, cast

from outrider.core.errors import OutriderError, make_missing_extra_error
from outrider.core.types import ACTION_MASK_KEY, INFO_KEY_PREFIX
from outrider.envs.analysis.costs import CostClass
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.factory import EnvFactory
from outrider.envs.vector import envpool_env, ray_env
from outrider.envs.vector.backend import Backend, BackendContext, WorkerConfig
from outrider.envs.vector.base import RestorableVectorEnv, SyncVectorEnv, VectorEnv
from outrider.envs.vector.checked_env import CheckedVectorEnv
from outrider.envs.vector.step_timeout import DEFAULT_STEP_TIMEOUT_SECONDS
from outrider.envs.vector.subprocess_env import SubprocessVectorEnv

type BackendName = Literal["auto", "compiled", "envpool", "gymnasium"]

# Minimum step time of one shard of a batch for a process, a thread or a Ray actor to outweigh its
# communication overhead.
_WORKER_SECONDS = 4e-4
_THREAD_SECONDS = 1e-3
_RAY_SECONDS = 4e-3


class CompiledBackend(Backend):
    """Runs a JAX-native environment with `vmap`."""

    name = "compiled"
    is_reference = is_compiled = has_independent_instances = True

    def supports(self, context: BackendContext) -> bool:
        is_traceable = all(
            key == ACTION_MASK_KEY or key.startswith(INFO_KEY_PREFIX)
            for key in context.metadata.reader.extra_functions
        )
        has_jax_env = bool(context.metadata.jax_env)
        return has_jax_env and is_traceable and not context.env_factory.success_function

    def make_envs(
        self, context: BackendContext, num_envs: int, seed: int = 0
    ) -> RestorableVectorEnv:
        from outrider.envs.vector.jax_env import JaxVectorEnv

        return JaxVectorEnv(context.metadata.jax_env, context.spec, num_envs)


class EnvPoolBackend(Backend):
    """Runs EnvPool's implementation of a registered id, in threads."""

    name = "envpool"
    is_slow_to_open = has_independent_instances = True

    def supports(self, context: BackendContext) -> bool:
        return super().supports(context) and self._has_id(context.env_factory)

    def verify_support(self, context: BackendContext) -> bool:
        env_id, time_limit = context.env_factory.id or "", context.metadata.time_limit
        return envpool_env.has_envpool_equivalent(env_id, context.spec, time_limit)

    def get_cost_class(self, env_factory: EnvFactory) -> CostClass | None:
        return "fast" if self._has_id(env_factory) else None

    def make_unsupported_error(self, context: BackendContext) -> OutriderError:
        if envpool_env.is_envpool_installed():
            return super().make_unsupported_error(context)
        return make_missing_extra_error("envpool", "The envpool backend")

    def make_envs(self, context: BackendContext, num_envs: int, seed: int) -> VectorEnv:
        assert context.env_factory.id
        default_count = context.choose_worker_count(num_envs, _THREAD_SECONDS)
        thread_count = context.worker_config.worker_count or default_count
        return envpool_env.EnvPoolVectorEnv(
            context.env_factory.id, context.spec, num_envs, seed, thread_count
        )

    def _has_id(self, env_factory: EnvFactory) -> bool:
        return envpool_env.is_envpool_candidate(env_factory.id or "")


class GymnasiumBackend(Backend):
    """Runs any environment: in this process, and in workers if that is faster."""

    name = "gymnasium"
    is_reference = can_use_ray = True

    def supports(self, context: BackendContext) -> bool:
        return True

    def make_envs(
        self,
        context: BackendContext,
        num_envs: int,
        seed: int = 0,
        restore_capability: RestoreCapability | None = None,
    ) -> RestorableVectorEnv:
        metadata, make_env = context.metadata, context.env_factory.make_env
        if metadata.isolation == "single" and num_envs > 1:
            raise OutriderError(
                f"{context.env_name} runs as a single instance (isolation=single), so "
                f"copies and the search's env_count must be 1, not {num_envs}."
            )
        use_state_hooks = restore_capability is None or restore_capability.use_state_hooks
        make_subprocess_envs = functools.partial(
            SubprocessVectorEnv,
            make_env,
            metadata.reader,
            num_envs,
            step_timeout_seconds=context.step_timeout_seconds,
            batch_margin_seconds=10 * num_envs * context.seconds_per_step,
            use_ray=bool(context.worker_config.ray_address),
            use_state_hooks=use_state_hooks,
        )
        if metadata.isolation == "process":
            return make_subprocess_envs(num_envs, is_isolated=True)
        worker_count = min(num_envs, self._get_worker_count(context, num_envs))
        is_picklable = restore_capability is None or restore_capability.is_picklable
        if worker_count > 1 and is_picklable and not metadata.jax_env:
            # The factory may reference an unpicklable object, such as a lock.
            with contextlib.suppress(Exception):
                return make_subprocess_envs(worker_count)
        return SyncVectorEnv(make_env, metadata.reader, use_state_hooks)

    def _get_worker_count(self, context: BackendContext, num_envs: int) -> int:
        if context.worker_config.worker_count:
            return context.worker_config.worker_count
        if not context.worker_config.ray_address:
            return context.choose_worker_count(num_envs, _WORKER_SECONDS)
        # At least one remote worker, since Ray was requested.
        cpu_count = int(ray_env.get_cluster_resource("CPU"))
        return max(2, context.choose_worker_count(num_envs, _RAY_SECONDS, cpu_count))


_COMPILED, _GYMNASIUM = CompiledBackend(), GymnasiumBackend()
_BUILT_IN_BACKENDS = _COMPILED, EnvPoolBackend(), _GYMNASIUM  # fastest first


def get_known_cost_class(env_factory: EnvFactory) -> CostClass | None:
    """Return the cost class that a built-in backend declares, whichever backend the run uses."""
    cost_classes = (backend.get_cost_class(env_factory) for backend in _BUILT_IN_BACKENDS)
    return next(filter(None, cost_classes), None)


@dataclass(frozen=True)
class VectorEnvFactory:
    """Creates vector environments on the requested backend, or the fastest applicable one."""

    env_factory: EnvFactory
    metadata: EnvMetadata
    requested_backend: BackendName | Backend
    seconds_per_step: float  # affects only the worker count, never the training result
    worker_config: WorkerConfig = WorkerConfig()
    step_timeout_seconds: float = DEFAULT_STEP_TIMEOUT_SECONDS
    can_reuse_seeds: bool = True

    @functools.cached_property
    def selected_backend(self) -> Backend:
        """The first access is slow if `is_slow_to_open`, so overlap it with a compilation."""
        for backend in self._candidates:
            if backend.verify_support(self._context):
                return backend
        raise self._requested_backends[0].make_unsupported_error(self._context)

    @property
    def name(self) -> str:
        return self.selected_backend.name

    @property
    def stored_name(self) -> BackendName:
        """The value for `RunConfig.backend`. A custom backend is recorded only in `own_code`."""
        return "auto" if self.has_custom_backend else cast(BackendName, self.name)

    @property
    def has_custom_backend(self) -> bool:
        return not isinstance(self.requested_backend, str)

    @property
    def is_compiled(self) -> bool:
        return any(backend.is_compiled for backend in self._candidates)

    @property
    def is_slow_to_open(self) -> bool:
        return any(backend.is_slow_to_open for backend in self._candidates)

    @property
    def has_independent_instances(self) -> bool:
        """Whether instances are known not to interfere with each other."""
        is_known = any(backend.has_independent_instances for backend in self._candidates)
        return is_known or bool(self.metadata.jax_env)

    @property
    def can_use_ray(self) -> bool:
        return self.selected_backend.can_use_ray and not self.metadata.jax_env

    @property
    def episode_limit(self) -> int:
        return self._context.episode_limit

    @property
    def has_default_episode_limit(self) -> bool:
        """Whether `episode_limit` is the default: neither the environment nor the user set one."""
        return self.metadata.time_limit is None and self.env_factory.user_episode_limit is None

    def make_training_envs(self, num_envs: int, seed: int) -> VectorEnv:
        """Create environments of the selected backend, for training and validation."""
        envs = self.selected_backend.make_envs(self._context, num_envs, seed)
        if self.has_custom_backend:
            return CheckedVectorEnv(envs, self._context.spec, self.name)
        return envs

    def make_reference_envs(
        self, num_envs: int, restore_capability: RestoreCapability | None = None
    ) -> RestorableVectorEnv:
        """Create instances of the user's own environment.

        Environments that will take snapshots require the verified `restore_capability`.
        """
        if self.is_compiled:
            return _COMPILED.make_envs(self._context, num_envs)
        return _GYMNASIUM.make_envs(self._context, num_envs, restore_capability=restore_capability)

    @functools.cached_property
    def _context(self) -> BackendContext:
        return BackendContext(
            self.env_factory,
            self.metadata,
            self.seconds_per_step,
            self.worker_config,
            self.step_timeout_seconds,
        )

    @property
    def _requested_backends(self) -> list[Backend]:
        if not isinstance(requested := self.requested_backend, str):
            return [requested]
        if requested != "auto":
            return [backend for backend in _BUILT_IN_BACKENDS if backend.name == requested]
        # With Ray, skip the reimplementations, which would leave the cluster unused.
        uses_ray = bool(self.worker_config.ray_address)
        return [backend for backend in _BUILT_IN_BACKENDS if backend.is_reference or not uses_ray]

    @functools.cached_property
    def _candidates(self) -> list[Backend]:
        return [backend for backend in self._requested_backends if backend.supports(self._context)]
