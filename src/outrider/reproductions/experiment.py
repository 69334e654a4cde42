"""Runs one experiment and records its metric during training."""

import math
import shutil
import tempfile
import time
from abc import abstractmethod
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from outrider import api
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.interfaces import PolicyModel
from outrider.core.pytrees import tree_take
from outrider.core.types import Metrics, StepResult
from outrider.evaluation.policy import EvaluationPolicy
from outrider.evaluation.scorer import TEST_EPISODE_COUNT
from outrider.monitoring.metrics_logger import MetricsRecord
from outrider.reproductions.claim import Claim, ExperimentConfig, ExperimentResult
from outrider.reproductions.metrics import MetricRecorder
from outrider.runner.budget import Budget
from outrider.runner.context import RunContext, create_context
from outrider.runner.results import RunResult
from outrider.runner.signals import DeferredSignals
from outrider.runner.supervision import handle_interrupts
from outrider.runner.training_loop import Trainable, TrainingLoop
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.run_directory import RunDirectory
from outrider.training.multi_seed import MultiSeedTrainer
from outrider.training.trainer import Trainer, TrainState

_POINT_COUNT = 10  # per learning curve
# Fixed instead of measured, so that results do not depend on the machine's speed.
_FIXED_SIMULATOR_SETTINGS = {"simulator_cost": "fast", "isolation": "none"}


def run_experiment(
    claim: Claim, experiment: ExperimentConfig, seeds: list[int], checkpoint_path: Path
) -> list[ExperimentResult]:
    """Return one result per seed, resuming from `checkpoint_path` if it exists.

    `seeds` may have several entries only for a JAX-native environment or an `ExperimentFunction`.
    """
    if callable(experiment.method):
        return experiment.method(experiment, seeds)
    if experiment.target_return is not None:
        return [_solve_to_target(claim, experiment, seeds[0], checkpoint_path.with_suffix(""))]
    with handle_interrupts() as signals, ExitStack() as stack:
        contexts = [create_experiment_context(experiment, seed) for seed in seeds]
        reader = None
        if checkpoint_path.exists():
            reader = CheckpointReader(checkpoint_path, _CurveTraining.checkpoint_kind)
            stack.callback(reader.close)
            contexts = [_with_encoding(x, reader.header["encoding_version"]) for x in contexts]
        training = stack.enter_context(closing(_CurveTraining(claim, experiment, contexts)))
        if reader:
            training.load_state(reader)
            reader.close()
        run_to_completion(training, signals, checkpoint_path)
    return [recorder.get_result() for recorder in training.recorders]


def run_without_checkpoint(
    claim: Claim, experiment: ExperimentConfig, seeds: list[int]
) -> list[ExperimentResult]:
    """Call `run_experiment` from an `ExperimentFunction`, which receives no checkpoint path."""
    with tempfile.TemporaryDirectory() as directory:
        return run_experiment(claim, experiment, seeds, Path(directory, "run.safetensors"))


def run_to_completion(
    trainable: Trainable, signals: DeferredSignals, checkpoint_path: Path | None = None
) -> None:
    """Run `trainable` until it stops by itself, or until a signal, which saves a checkpoint."""
    budget = Budget(math.inf, math.inf, time.perf_counter(), "no limit")
    loop = TrainingLoop(budget, signals, checkpoint_path=checkpoint_path)
    loop.start(None)
    if loop.run(trainable) == "signal":
        loop.save_checkpoint(trainable)
        raise KeyboardInterrupt


class SeedTraining(Trainable):
    """Trains one agent for each of `contexts`, and passes each iteration to `record_rollouts`."""

    checkpoint_kind = "study"

    def __init__(self, contexts: list[RunContext], should_train_separately: bool = False) -> None:
        first_context, agent = contexts[0], contexts[0].agent
        self.trainer: MultiSeedTrainer | _SingleSeedTrainer
        if first_context.backend.is_compiled and not should_train_separately:
            self.trainer = MultiSeedTrainer(agent, [context.training for context in contexts])
        else:
            self.trainer = _SingleSeedTrainer(first_context)
        self._rollout_size = agent.num_envs * agent.steps_per_env
        self._step_count = max(context.state.statistics.step_count for context in contexts)

    @property
    def step_count(self) -> int:
        """The steps of each seed."""
        return self._step_count

    @abstractmethod
    def record_rollouts(self, step_result: StepResult, metrics: Metrics) -> None:
        """The arguments have a leading seed axis."""

    def train_iteration(self) -> None:
        step_result, metrics = self.trainer.train_iteration(self._step_count)
        self._step_count += self._rollout_size
        self.record_rollouts(step_result, metrics)

    def add_aborted_steps(self, step_count: int) -> None:
        pass  # the rollout is repeated on resuming, so that the curve's steps stay the same

    def get_metrics(self) -> MetricsRecord:
        return {}

    def get_state(self) -> tuple[Any, dict[str, Any]]:
        return self.trainer.get_state(), {"steps": self._step_count}


class _CurveTraining(SeedTraining):
    """Records `_POINT_COUNT` points of each seed's learning curve."""

    def __init__(
        self, claim: Claim, experiment: ExperimentConfig, contexts: list[RunContext]
    ) -> None:
        super().__init__(contexts, experiment.should_train_separately)
        self._max_steps = experiment.steps
        self._encoding_version = contexts[0].profile.spec.encoding_version
        self._policy = EvaluationPolicy(self.trainer.get_policy_models()[0])
        self.recorders = [MetricRecorder(claim, experiment, context) for context in contexts]

    def get_stop_reason(self) -> str | None:
        is_done = self.step_count >= self._max_steps and self.recorders[0].result.curve
        return "steps" if is_done else None

    def record_rollouts(self, step_result: StepResult, metrics: Metrics) -> None:
        for index, recorder in enumerate(self.recorders):
            recorder.add_rollout(*tree_take((step_result, metrics), index))

    def evaluate(self) -> None:
        previous_point, point = (
            step_count * _POINT_COUNT // self._max_steps
            for step_count in (self.step_count - self._rollout_size, self.step_count)
        )
        is_final = self.step_count >= self._max_steps
        if is_final or point > previous_point:
            models = self.trainer.get_policy_models()
            for recorder, model in zip(self.recorders, models, strict=True):
                recorder.record_point(self.step_count, self._policy.with_model(model), is_final)

    def get_state(self) -> tuple[Any, dict[str, Any]]:
        arrays, header = super().get_state()
        recorders = [recorder.get_state() for recorder in self.recorders]
        return arrays, header | {"recorders": recorders, "encoding_version": self._encoding_version}

    def load_state(self, reader: CheckpointReader) -> None:
        self.trainer.load_state(reader.read_like(self.trainer.get_state()))
        self._step_count = reader.header["steps"]
        for recorder, state in zip(self.recorders, reader.header["recorders"], strict=True):
            recorder.load_state(state)

    def close(self) -> None:
        for recorder in self.recorders:
            recorder.close()
        self.trainer.close()


class _SingleSeedTrainer:
    """Adapts a `Trainer` to the interface of `MultiSeedTrainer`, with a seed axis of size 1."""

    def __init__(self, context: RunContext) -> None:
        trainer = Trainer(
            context.agent, context.make_init_context(), context.backend, context.config.seed
        )
        trainer.start()
        self._trainer = trainer
        self.get_state, self.close = trainer.get_state, trainer.close

    def train_iteration(self, step_count: int) -> tuple[StepResult, Metrics]:
        step_result, metrics, _ = self._trainer.train_iteration(step_count)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], (step_result, metrics))

    def get_policy_models(self) -> list[PolicyModel]:
        return [self._trainer.get_policy_model()]

    def load_state(self, train_state: TrainState) -> None:
        self._trainer.load_state(train_state, should_replay=True)


def create_experiment_context(experiment: ExperimentConfig, seed: int) -> RunContext:
    assert not callable(experiment.method)
    method = experiment.method
    name, agent = (method, None) if isinstance(method, str) else (experiment.name, method)
    config = RunConfig(experiment.env, name, seed, env_kwargs=experiment.env_kwargs)
    config = config.with_overrides(**_FIXED_SIMULATOR_SETTINGS)
    arguments = RuntimeArguments(experiment.env, agent, goal=experiment.goal_function)
    return create_context(config, arguments, experiment.settings)


def _with_encoding(context: RunContext, version: int) -> RunContext:
    """Return `context` with the input encoding that a checkpoint's weights were trained on."""
    spec = context.profile.spec
    fields = tuple(replace(field, encoding_version=version) for field in spec.observations)
    return replace(
        context, profile=replace(context.profile, spec=replace(spec, observations=fields))
    )


def _solve_to_target(
    claim: Claim, experiment: ExperimentConfig, seed: int, run_directory: Path
) -> ExperimentResult:
    """Run or resume `solve` until `target_return` or the budget, then delete `run_directory`."""
    assert not callable(experiment.method)
    if RunDirectory(run_directory).config_path.exists():
        run = api.resume(run_directory, progress=False)
    else:
        run = api.solve(
            experiment.env,
            method=experiment.method,
            seed=seed,
            steps=experiment.steps,
            target_return=experiment.target_return,
            eval_episodes=TEST_EPISODE_COUNT,
            settings={**_FIXED_SIMULATOR_SETTINGS, **experiment.settings},
            env_kwargs=experiment.env_kwargs,
            out=run_directory,
            progress=False,
        )
    assert isinstance(run, RunResult)
    shutil.rmtree(run_directory)
    value = run.steps if claim.metric == "steps" else run.evaluation.mean_return
    return ExperimentResult(experiment.name, seed, [run.steps], [value])
