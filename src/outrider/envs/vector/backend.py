"""The interface of a backend, which creates the vector environments of training and validation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import gymnasium
import loky

from outrider.core.errors import OutriderError
from outrider.core.spaces import EnvironmentSpec
from outrider.core.validation import PositiveInt, check_value
from outrider.envs.analysis.costs import CostClass
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.base import VectorEnv


@dataclass(frozen=True)
class WorkerConfig:
    """Parallelism of environment stepping. It never affects the training result.

    Attributes:
        worker_count: Number of workers, including this process. None chooses it from the step time.
        ray_address: Address of a Ray cluster, or "local" to start one. None does not use Ray.
    """

    worker_count: PositiveInt | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        check_value("workers", self.worker_count, PositiveInt | None)
        check_value("ray", self.ray_address, str | None)


@dataclass(frozen=True)
class BackendContext:
    """The environment that a backend is asked to run.

    A custom backend needs only `env_name`, `spec`, `episode_limit` and `make_env`.
    """

    env_factory: EnvFactory
    metadata: EnvMetadata
    seconds_per_step: float
    worker_config: WorkerConfig
    step_timeout_seconds: float

    @property
    def env_name(self) -> str:
        return self.env_factory.name

    @property
    def spec(self) -> EnvironmentSpec:
        """The names, shapes and dtypes of an observation's arrays, and the action's encoding."""
        return self.metadata.reader.spec

    @property
    def episode_limit(self) -> int:
        """The step at which an episode must be truncated."""
        return self.metadata.time_limit or self.env_factory.episode_limit

    def make_env(self) -> gymnasium.Env[Any, Any]:
        """Construct one instance of the user's environment, which truncates at `episode_limit`."""
        if self.env_factory.pool.is_single:
            raise OutriderError(
                f"make_env() is unavailable: the instances of {self.env_name} cannot share a "
                'process (isolation is not "none").'
            )
        return self.env_factory.make_env()

    def choose_worker_count(
        self, num_envs: int, min_shard_seconds: float, max_count: int | None = None
    ) -> int:
        """Return the most workers whose shards each take `min_shard_seconds` per step."""
        useful_worker_count = int(num_envs * self.seconds_per_step / min_shard_seconds)
        return max(1, min(max_count or loky.cpu_count(), num_envs, useful_worker_count))


class Backend(ABC):
    """Creates the vector environments of training and validation.

    To add one, implement `make_envs` and pass an instance as `solve(env, backend=...)`. The test
    that decides `solved`, and methods that restore states, always use `env` itself.

    Attributes:
        can_read_text: Whether observations include the tokens of the text fields in
            `spec.policy_fields`. Otherwise the run ignores text.
    """

    can_read_text = False
    # The flags below are set only by the built-in backends.
    is_reference = False  # `make_envs` runs the user's own environment, so tests can use it too
    is_compiled = False  # rollouts run inside `jax.lax.scan`
    is_slow_to_open = False  # so `verify_support` and `make_envs` are overlapped with compilation
    has_independent_instances = False  # known of every supported environment
    can_use_ray = False

    @property
    def name(self) -> str:
        """The name in a run's result."""
        return type(self).__name__

    @abstractmethod
    def make_envs(self, context: BackendContext, num_envs: int, seed: int) -> VectorEnv:
        """Create `num_envs` environments. `seed` is for those that cannot be seeded per reset."""

    def supports(self, context: BackendContext) -> bool:
        """Return whether `make_envs` can run the environment.

        By default it can unless a step needs Gymnasium's raw outputs: for `success=`, for the
        fields in `spec.extras`, such as an action mask, or for frame preprocessing.
        """
        has_frames = any(field.raw_shape for field in context.spec.observations)
        return not (context.env_factory.success_function or context.spec.extras or has_frames)

    def verify_support(self, context: BackendContext) -> bool:
        """The expensive part of `supports`, called only if that returned True."""
        return True

    def get_cost_class(self, env_factory: EnvFactory) -> CostClass | None:
        """Return the environment's cost class, or None if it must be measured."""
        return None

    def make_unsupported_error(self, context: BackendContext) -> OutriderError:
        return OutriderError(f"The {self.name} backend cannot run {context.env_name}.")
