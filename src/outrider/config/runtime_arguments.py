"""The arguments of a run that cannot be stored in a file, and environment setup from them."""

from collections.abc import Callable
from contextlib import ExitStack, chdir, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from outrider.config.run_config import RunConfig
from outrider.core.deadline import get_deadline
from outrider.core.errors import OutriderError
from outrider.core.frame_preprocessing import FrameConfig
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import CELL_KEY, GOAL_KEY
from outrider.envs.analysis.isolation import configure_pool, profile_simulator
from outrider.envs.analysis.metadata import EnvMetadata, inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.masks import UndeclaredMaskError
from outrider.envs.observations import ObservationFunction
from outrider.envs.registry import references_code
from outrider.envs.vector.backend import Backend, WorkerConfig
from outrider.envs.wrappers import Episode


@dataclass(frozen=True)
class RuntimeArguments:
    """User code and the worker configuration, which a settings file cannot supply.

    Inside a `with` block, factories from `make_env_factory` may keep instances open. On exit the
    instances are closed and the working directory, which an environment may change, is restored.
    """

    env: Any
    method: Any = None  # a `Method`, if it was given as components
    success: Callable[[Episode], bool] | None = None
    cell: ObservationFunction | None = None
    goal: ObservationFunction | None = None
    worker_config: WorkerConfig = WorkerConfig()
    backend: Backend | None = None  # a custom one; a built-in one is named in `RunConfig`
    # Steps of an earlier attempt without masks, which stopped at the first action mask.
    steps_before_mask: int = 0

    _exit_stacks: list[ExitStack] = field(default_factory=list)  # shared by `replace` copies

    def __post_init__(self) -> None:
        if not isinstance(self.backend, Backend | None):
            raise OutriderError(
                "backend must be an instance of outrider.parts.Backend, or in solve the name of a "
                f"built-in one, not {self.backend!r}."
            )

    def __enter__(self) -> RuntimeArguments:
        self._exit_stacks.append(ExitStack())
        self._exit_stacks[-1].enter_context(chdir("."))
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._exit_stacks.pop().__exit__(*exception_info)

    def make_env_factory(self, config: RunConfig) -> EnvFactory:
        env_factory = EnvFactory.from_env(
            self.env, config.env_kwargs, config.episode_limit, self.success
        )
        if self._exit_stacks:
            env_factory.pool.should_keep_instances = True
            self._exit_stacks[-1].callback(env_factory.pool.close_instances)
        return env_factory

    def inspect_environment(
        self,
        config: RunConfig,
        saved_spec: EnvironmentSpec | None = None,
        env_factory: EnvFactory | None = None,
    ) -> tuple[EnvFactory, EnvMetadata]:
        """Return the factory and metadata. `saved_spec`, of a stored run or policy, must match."""
        env_factory = env_factory or self.make_env_factory(config)
        optional_functions = {CELL_KEY: self.cell, GOAL_KEY: self.goal}
        observation_functions = {
            name: function for name, function in optional_functions.items() if function
        }
        metadata = inspect_env(
            env_factory, observation_functions, FrameConfig.from_settings(config.pixels), saved_spec
        )
        if self.steps_before_mask:
            step_count = metadata.step_count + self.steps_before_mask
            metadata = replace(
                metadata, reader=metadata.reader.with_mask("some_info"), step_count=step_count
            )
        return env_factory, metadata.with_spec(saved_spec) if saved_spec else metadata


def require_user_code(
    config: RunConfig, required_names: tuple[str, ...], arguments: RuntimeArguments
) -> RuntimeArguments:
    """Raise unless `arguments` supplies `required_names` and any `env` that references code.

    Code is never loaded from a settings file, and the file's `own_code` is not trusted to be
    complete. Returns `arguments`, with `env` taken from `config` if it was None.
    """
    if references_code(config.env, config.env_kwargs):
        required_names += ("env",)
    for name in required_names:
        if getattr(arguments, name, None) is None:
            kwargs_text = f", with {config.env_kwargs}" if config.env_kwargs else ""
            env_description = f" ({config.env}{kwargs_text})" if name == "env" else ""
            cli_text = "" if name == "backend" else ", or on the command line"
            raise OutriderError(
                f"This run's {name}{env_description} was your own code or file, which is "
                f"not loaded from its settings. Pass it again as {name}={cli_text}."
            )
    return replace(arguments, env=config.env) if arguments.env is None else arguments


def restart_on_late_mask[Result](
    run: Callable[[RuntimeArguments], Result], arguments: RuntimeArguments
) -> Result:
    """Call `run`, and restart it with masks if the first action mask appears after the probe."""
    with suppress(UndeclaredMaskError), arguments:
        return run(arguments)
    return run(replace(arguments, steps_before_mask=get_deadline().step_count))


def measure_simulator(
    config: RunConfig,
    env_factory: EnvFactory,
    metadata: EnvMetadata,
    needs_multiple_envs: bool = False,
) -> EnvMetadata:
    """Return `metadata` with the cost class and isolation, and configure `env_factory` for them."""
    overrides = config.simulator_cost, config.isolation
    metadata = profile_simulator(
        env_factory, metadata, config.seed, *overrides, config.restore, needs_multiple_envs
    )
    configure_pool(env_factory, metadata)
    return metadata
