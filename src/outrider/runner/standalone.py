"""The setup that runs a standalone API, such as `icql` or `hype`, on `TrainingLoop`.

Its output directory has no `settings.toml`. The checkpoint's `kind` is the function's name, and its
header holds the arguments that define the run, which a resuming call has to repeat.
"""

import dataclasses
import math
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from os import PathLike
from typing import Any

from outrider.config.overrides import iter_settings
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component
from outrider.core.validation import PositiveInt, check_value
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.monitoring.metrics_logger import MetricsCallback
from outrider.runner.budget import Budget
from outrider.runner.config_resolution import resolve_config
from outrider.runner.probing import (
    EnvironmentProfile,
    ProbedEnvironment,
    probe_environment,
    reopen_environment,
)
from outrider.runner.supervision import handle_interrupts, supervise_environments
from outrider.runner.training_loop import Trainable, TrainingLoop
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.run_directory import RunDirectory

_STATE_KEY = "state"  # of the trainable's own arrays, and of its own part of the header
# A run that is killed before its first checkpoint is complete may leave these.
_LEFTOVER_NAMES = {".lock", ".checkpoint.safetensors.partial"}


class StandaloneTrainable[Result](Trainable):
    """The `Trainable` of a standalone API. It registers its resources with `run.exit_stack`."""

    def __init__(self, run: StandaloneRun) -> None:
        self.checkpoint_kind, self._run = run.kind, run
        checkpoint = run.checkpoint
        self._step_count: int = checkpoint.header["step_count"] if checkpoint else run.setup_steps

    @property
    def step_count(self) -> int:
        return self._step_count

    @property
    def max_steps(self) -> int:
        """The `step_count` at which the loop stops. It allows at least one iteration."""
        return max(self._run.max_steps, self._run.setup_steps + 1)

    def start(self) -> None:
        """Prepare the first iteration of a new run."""

    @abstractmethod
    def run_iteration(self) -> int:
        """Do one unit of work, and return its environment steps. If aborted, keep the state."""

    @abstractmethod
    def get_training_state(self) -> tuple[Any, dict[str, Any]]:
        """Return a pytree of arrays, and JSON values."""

    @abstractmethod
    def load_training_state(self, reader: CheckpointReader, header: dict[str, Any]) -> None:
        """Load the two results of `get_training_state`."""

    @abstractmethod
    def make_result(self) -> Result:
        """Return the result after any number of iterations. The checkpoint is already saved."""

    def train_iteration(self) -> None:
        self._step_count += self.run_iteration()

    def add_aborted_steps(self, step_count: int) -> None:
        self._step_count += step_count

    def get_state(self) -> tuple[Any, dict[str, Any]]:
        arrays, header = self.get_training_state()
        run_arrays, run_header = self._run.get_state()
        return (
            {**run_arrays, _STATE_KEY: arrays},
            {**run_header, "step_count": self._step_count, _STATE_KEY: header},
        )


class StandaloneRun:
    """One call of a standalone API. `open_standalone_run` creates it."""

    def __init__(
        self,
        kind: str,
        config: RunConfig,
        arguments: RuntimeArguments,
        loop: TrainingLoop,
        checkpoint: CheckpointReader | None,
        exit_stack: ExitStack,
    ) -> None:
        assert config.steps
        self.kind, self.config, self.arguments = kind, config, arguments
        self.loop, self.checkpoint, self.exit_stack = loop, checkpoint, exit_stack
        self.max_steps = config.steps
        # Environment steps before the first iteration, of the probe and the simulator's checks.
        self.setup_steps: int = checkpoint.header["setup_steps"] if checkpoint else 0
        self._defining_arguments: dict[str, Any] = {}
        self._environment: ProbedEnvironment | None = None

    def check_arguments(self, **arguments: Any) -> None:
        """Record `arguments` as defining the run. Raise if the checkpoint has other values."""
        values = {name: _to_json_value(value) for name, value in arguments.items()}
        self._defining_arguments |= values
        stored_values = self.checkpoint.header["arguments"] if self.checkpoint else values
        if differences := [
            f"{name}={stored_values.get(name)!r}, not {value!r}"
            for name, value in values.items()
            if stored_values.get(name) != value
        ]:
            raise self.make_mismatch_error("; ".join(differences))

    def check_settings(self, component: Component, budget_name: str | None = None) -> None:
        """Call `check_arguments` on every setting of `component`, other than `budget_name`."""
        settings = {path: value for path, value in iter_settings(component) if path != budget_name}
        self.check_arguments(**settings)

    def make_mismatch_error(self, difference: str) -> OutriderError:
        assert self.loop.run_directory
        return OutriderError(
            f"The {self.kind} run in {self.loop.run_directory.given_path} was started with "
            f"{difference}. Pass the same arguments to continue it, or choose another out."
        )

    def open_environment(self, make_env: Callable[[], Any] | None = None) -> ProbedEnvironment:
        """Probe the environment, or reopen it with the checkpoint's measurements and spaces.

        `make_env`, if given, replaces the user's `env` and `env_kwargs`.
        """
        config, arguments = self.config, self.arguments
        if make_env:
            config, arguments = replace(config, env_kwargs={}), replace(arguments, env=make_env)
        if self.checkpoint:
            config = replace(config, **self.checkpoint.header["simulator"])
            self._environment = reopen_environment(config, arguments, self.checkpoint)
            return self._environment
        config, backend, probe_result, _ = probe_environment(
            config, arguments, {}, self.loop.budget
        )
        if not probe_result.is_complete:
            self.loop.add_warning(
                f"The probe stopped after {probe_result.step_count:,} steps, at half of the budget."
            )
        self.setup_steps = backend.metadata.step_count + probe_result.step_count
        profile = EnvironmentProfile.from_probe(
            backend.metadata, probe_result, RestoreCapability("none")
        )
        self._environment = ProbedEnvironment(config, backend, probe_result.probe_rollout, profile)
        return self._environment

    def get_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the checkpoint's arrays and header entries that are common to every API."""
        header = {"arguments": self._defining_arguments, "setup_steps": self.setup_steps}
        if self._environment is None:
            return {}, header
        config, _, probe_rollout, profile = self._environment
        simulator = {"simulator_cost": config.simulator_cost, "isolation": config.isolation}
        header |= {"environment": dataclasses.asdict(profile), "simulator": simulator}
        return {"probe_rollout": probe_rollout}, header

    def train[Result](self, trainable: StandaloneTrainable[Result]) -> Result:
        """Start or resume `trainable`, run it until it stops, and return its result."""
        loop, checkpoint = self.loop, self.checkpoint
        if checkpoint:
            with closing(checkpoint):
                reader = checkpoint.get_subtree(_STATE_KEY)
                trainable.load_training_state(reader, checkpoint.header[_STATE_KEY])
        else:
            loop.run_within_budget(trainable, trainable.start)
        loop.budget = replace(loop.budget, max_steps=trainable.max_steps)
        loop.start(checkpoint)
        loop.progress.log_message(f"{self.config.env}: {self.kind}. Budget: {loop.budget}.")
        if checkpoint:
            trainable.evaluate()  # the previous call may have ended during an evaluation
        else:
            loop.save_checkpoint(trainable)  # so that the directory is resumable from now on
        loop.run(trainable)
        loop.save_checkpoint(trainable)
        loop.raise_if_signaled(f"To continue, call {self.kind}() again with the same out=.")
        return trainable.make_result()


@contextmanager
def open_standalone_run(
    kind: str,
    env: Any,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    seed: int,
    steps: int,
    seconds: float | None,
    output_directory: str | PathLike[str] | None,
    should_show_progress: bool,
    callback: MetricsCallback | None,
) -> Iterator[StandaloneRun]:
    """Handle signals and the time budget, and open the checkpoint of `kind`, if there is one.

    `steps` and `seconds` include the previous calls with the same `output_directory`.
    """
    start_time = time.perf_counter()
    check_value("steps", steps, PositiveInt)
    if not (callback is None or callable(callback)):
        raise OutriderError(f"callback must be a function of a metrics record, not {callback!r}.")
    with handle_interrupts() as signals, ExitStack() as stack:
        config, arguments = resolve_config(
            RuntimeArguments(env), None, env_kwargs, seed=seed, steps=steps, seconds=seconds
        )
        run_directory, checkpoint = None, None
        if output_directory is not None:
            run_directory = RunDirectory(output_directory)
            stack.callback(run_directory.release_lock)
            if checkpoint := _open_checkpoint(run_directory, kind):
                stack.callback(checkpoint.close)
        previous_seconds = checkpoint.header["seconds"] if checkpoint else 0.0
        budget = Budget.from_config(config, start_time, previous_seconds)
        # A standalone API has no `stall_seconds` argument, so only the budget interrupts a step.
        supervised_config = replace(config, stall_seconds=sys.float_info.max)
        stack.enter_context(supervise_environments(supervised_config, arguments, budget))
        loop = TrainingLoop(budget, signals, run_directory, should_show_progress, callback)
        stack.callback(loop.close)
        run = StandaloneRun(kind, config, arguments, loop, checkpoint, stack)
        env_name = env if isinstance(env, str) else "user code"
        run.check_arguments(env=env_name, env_kwargs=config.env_kwargs, seed=config.seed)
        yield run


def _open_checkpoint(run_directory: RunDirectory, kind: str) -> CheckpointReader | None:
    """Lock the directory and open its checkpoint, or return None if the directory is unused."""
    path, stored_kind = run_directory.path, run_directory.read_checkpoint_kind()
    if stored_kind == kind:
        run_directory.acquire_lock()
        return CheckpointReader(run_directory.checkpoint_path, kind)
    if stored_kind:
        problem = f"holds a run of {'solve' if stored_kind == 'checkpoint' else stored_kind}()"
    elif path.is_file():
        problem = "is a file"
    elif names := sorted({entry.name for entry in path.glob("*")} - _LEFTOVER_NAMES):
        problem = f"holds {names[0]} but no checkpoint"
    else:
        return None
    raise OutriderError(
        f"{run_directory.given_path} {problem}, and was not modified. out must be a new or empty "
        f"directory, or one that {kind}() wrote."
    )


def _to_json_value(value: Any) -> Any:
    """An object that JSON cannot represent is replaced with the name of its class."""
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if hasattr(value, "tolist"):
        return _to_json_value(value.tolist())
    if isinstance(value, PathLike) or (isinstance(value, float) and math.isnan(value)):
        return str(value)  # NaN would never equal its stored value
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__
