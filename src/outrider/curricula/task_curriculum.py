"""A curriculum over auxiliary environments, from which a teacher samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from outrider.agents.on_policy import OnPolicy
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Agent
from outrider.core.pytrees import tree_take
from outrider.core.types import Action, Metrics, Observation, StepResult
from outrider.curricula.base import Curriculum, CurriculumAgent, CurriculumContext
from outrider.curricula.teacher import TeacherConfig, TeacherKind, TeacherState, validate_tasks
from outrider.envs.analysis.metadata import check_text_fields, inspect_env
from outrider.envs.factory import EnvFactory
from outrider.envs.vector.backend import Backend
from outrider.envs.vector.backends import BackendName, VectorEnvFactory
from outrider.envs.vector.base import VectorEnv
from outrider.learners.ppo import PPO


class TaskEnv:
    """Wraps a value of `solve`'s `env`.

    The wrapper is not serializable, so a settings file cannot reference code through it.
    """

    def __init__(self, env: Any) -> None:
        self.env = env


class TaskCurriculum(Curriculum):
    """Samples the task of each episode from a teacher.

    A task's score is the mean return of its episodes that ended in one rollout.

    Attributes:
        tasks: The auxiliary tasks. The environment being solved is appended as the last task.
        teacher_config: The teacher's algorithm and hyperparameters.
    """

    tasks: tuple[TaskEnv, ...]
    teacher_config: TeacherConfig = TeacherConfig()

    def make_envs(self, context: CurriculumContext) -> _MultiTaskVectorEnv:
        return _MultiTaskVectorEnv(self, context)


def curriculum(
    tasks: Sequence[Any],
    kind: TeacherKind = "window",
    *,
    agent: Agent = OnPolicy(PPO(), num_envs=32),
    **settings: Any,
) -> CurriculumAgent:
    """Return a method for `solve` that also trains on auxiliary tasks.

    Args:
        tasks: Values of `solve`'s `env`, with the same spaces as the environment being solved.
        kind: The teacher's estimator of learning progress. See `TeacherConfig`.
        agent: The student.
        **settings: Further attributes of `TeacherConfig`.

    Returns:
        A method in which 1/8 of the environments always run the environment being solved.
    """
    task_curriculum = TaskCurriculum(
        tuple(map(TaskEnv, validate_tasks(tasks))),
        TeacherConfig.from_settings(kind=kind, **settings),
    )
    return CurriculumAgent(task_curriculum, agent, ordinary=0.125)


class _TaskCurriculumState(NamedTuple):
    teacher_state: TeacherState
    task_indices: np.ndarray  # [num_envs]
    reset_counts: np.ndarray  # [tasks, num_envs]


class _MultiTaskVectorEnv(VectorEnv):
    """Holds `num_envs` environments per task, and steps each index in one task at a time."""

    def __init__(self, config: TaskCurriculum, context: CurriculumContext) -> None:
        self._teacher_config, self._context = config.teacher_config, context
        target_backend, num_envs = context.backend, context.num_envs
        backends = [
            *(_make_task_backend(target_backend, task.env) for task in config.tasks),
            target_backend,
        ]
        self._envs_by_task = [
            backend.make_training_envs(num_envs, context.seed % 2**31) for backend in backends
        ]
        self._teacher_state = config.teacher_config.init(len(backends))
        self._task_indices = np.zeros(num_envs, int)
        self._reset_counts = np.zeros((len(backends), num_envs), int)
        self._episode_returns = np.zeros(num_envs)
        # [2, tasks]: the return sum and the count of finished episodes.
        self._episode_totals = np.zeros((2, len(backends)))
        self.is_replaying, self.replayed_step_count = False, 0

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        if not self.is_replaying:
            probabilities = self._teacher_config.compute_task_probabilities(self._teacher_state)
            target_index = len(self._envs_by_task) - 1
            sampled_indices = np.random.default_rng(seeds).choice(
                target_index + 1, len(env_indices), p=probabilities
            )
            self._task_indices[env_indices] = np.where(
                env_indices < self._context.default_reset_env_count, target_index, sampled_indices
            )
        self._reset_counts[self._task_indices[env_indices], env_indices] += 1
        self._episode_returns[env_indices] = 0
        observation: Observation = self._dispatch_call("reset", env_indices, seeds)
        return observation

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        result: StepResult = self._dispatch_call("step", env_indices, action)
        self._episode_returns[env_indices] += result.reward
        done_indices = env_indices[result.done & (not self.is_replaying)]
        done_tasks = self._task_indices[done_indices]
        np.add.at(self._episode_totals[0], done_tasks, self._episode_returns[done_indices])
        np.add.at(self._episode_totals[1], done_tasks, 1)
        return result

    def update_curriculum(self) -> Metrics:
        (return_sums, episode_counts), seed = self._episode_totals, self._context.seed
        if episode_counts.any():
            scores = np.where(
                episode_counts > 0, return_sums / np.maximum(episode_counts, 1), np.nan
            )
            self._teacher_state = self._teacher_config.record_scores(
                self._teacher_state, scores, seed
            )
            self._episode_totals[:] = 0
        env_counts = np.bincount(self._task_indices, minlength=len(episode_counts))
        fractions = env_counts / len(self._task_indices)
        return {f"task_{index}_share": fraction for index, fraction in enumerate(fractions)}

    def drop_snapshots(self) -> None:
        pass  # this curriculum takes no snapshots

    def get_state(self) -> _TaskCurriculumState:
        return _TaskCurriculumState(self._teacher_state, self._task_indices, self._reset_counts)

    def load_state(self, state: _TaskCurriculumState) -> None:
        self._teacher_state, self._task_indices, self._reset_counts = state
        # The resets of the running episodes are repeated on resuming.
        self._reset_counts[self._task_indices, np.arange(len(self._task_indices))] -= 1
        for envs, reset_counts in zip(self._envs_by_task, self._reset_counts, strict=True):
            envs.skip_episodes(reset_counts)

    def close(self) -> None:
        for envs in self._envs_by_task:
            envs.close()

    def _dispatch_call(self, method_name: str, env_indices: np.ndarray, argument: Any) -> Any:
        task_indices, outputs = self._task_indices[env_indices], []
        for index in np.unique(task_indices):
            rows = task_indices == index
            output = getattr(self._envs_by_task[index], method_name)(
                env_indices[rows], tree_take(argument, rows)
            )
            if isinstance(output, StepResult) and output.position is None:
                output = output._replace(position=np.full((rows.sum(), 2), np.nan))
            outputs.append(output)
        order = task_indices.argsort(kind="stable").argsort()
        return jax.tree.map(lambda *columns: np.concatenate(columns)[order], *outputs)


def _make_task_backend(target_backend: VectorEnvFactory, env: Any) -> VectorEnvFactory:
    """Return a backend for `env` with the target task's observation reader and action scaling."""
    env_factory = EnvFactory.from_env(
        env,
        {},
        target_backend.env_factory.user_episode_limit,
        target_backend.env_factory.success_function,
    )
    metadata, reader = inspect_env(env_factory, {}), target_backend.metadata.reader
    if reader.spec.describe_mismatch(metadata.reader.spec, should_compare_categories=False):
        raise OutriderError(
            f"{env_factory.name} and {target_backend.env_factory.name} differ in their "
            "observations or actions. All tasks of a curriculum share one policy, so their "
            "spaces must match."
        )
    check_text_fields(reader.spec, metadata.text_fields)
    reader = replace(reader, position_reader=metadata.reader.position_reader)
    # A custom backend may implement only the environment being solved.
    is_custom = target_backend.has_custom_backend
    requested_backend: BackendName | Backend = (
        "auto" if is_custom else target_backend.requested_backend
    )
    return replace(
        target_backend,
        env_factory=env_factory,
        requested_backend=requested_backend,
        metadata=replace(metadata, reader=reader, isolation=target_backend.metadata.isolation),
    )
