"""The public functions. They import JAX on the first call, which counts toward `seconds`."""

from __future__ import annotations  # so that signatures can be read without importing JAX

import importlib.util
import inspect
import time
from collections.abc import Callable, Mapping
from contextlib import chdir
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from outrider.core import validation
from outrider.core.errors import (
    OutriderError,
    make_conflict_error,
    make_missing_extra_error,
    make_unknown_name_error,
)
from outrider.core.garbage_collection import pause_garbage_collection
from outrider.core.validation import NonNegativeInt, PositiveInt
from outrider.envs.observations import ObservationFunction
from outrider.envs.vector.backend import WorkerConfig
from outrider.envs.wrappers import Episode
from outrider.evaluation.episodes import EvaluationResult
from outrider.runner.env_check_result import Checkup
from outrider.runner.results import RunResult, SearchResult
from outrider.runner.supervision import handle_interrupts, supervise_environments

if TYPE_CHECKING:
    from outrider.core.interfaces import Env
    from outrider.envs.vector.backend import Backend
    from outrider.envs.vector.backends import BackendName
    from outrider.evaluation.policy import Policy
    from outrider.methods.schedule import Method
    from outrider.storage.policy_models import UserModel


def solve(
    env: str | Callable[[], Any] | Env | None = None,
    *,
    method: str | Method | None = None,
    seed: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    target_return: float | None = None,
    target_success: float | None = None,
    restore: bool | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
    success: Callable[[Episode], bool] | None = None,
    cell: ObservationFunction | None = None,
    goal: ObservationFunction | None = None,
    copies: int | None = None,
    settings: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    backend: BackendName | Backend | None = None,
    episode_limit: int | None = None,
    stall_seconds: float | None = None,
    config: str | PathLike[str] | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    eval_episodes: int | None = None,
    **unknown_arguments: Any,
) -> RunResult:
    """Train until a policy meets the target or the budget is exhausted.

    Args:
        env: A Gymnasium id, `module:Id`, `file.py:function`, a function that creates an
            environment, or an `outrider.Env`.
        method: A name from `outrider methods`, a learner with modifiers such as `ppo+rnd`, or an
            agent built from `outrider.parts`. Defaults to `auto`.
        seed: Seed of all randomness in the run. Defaults to 0.
        steps: Budget in training steps, summed over all environments.
        seconds: Wall-clock budget of the whole call. Defaults to 600 if `steps` is not given.
        target_return: Mean return to reach. If neither target is given, the target is the
            environment's reward threshold, or else a success rate of 0.9 if the environment reports
            success.
        target_success: Success rate to reach, from 0 to 1.
        restore: If False, snapshots and seed replay are disabled, as on a physical robot.
        out: The run directory. If None, no files are written.
        progress: Whether to print progress to standard error.
        success: A predicate on a finished `Episode` that replaces `info["is_success"]`.
        cell: Maps `(observation, info)` to a cell. Observations with equal cells count as one
            state.
        goal: Maps `(observation, info)` to coordinates in the goal space.
        copies: Number of parallel environments. Sets the method's `num_envs`.
        settings: Overrides of the method's settings, such as `{"learning_rate": 1e-3}`.
        env_kwargs: Keyword arguments for creating the environment.
        backend: `gymnasium`, `envpool`, `compiled`, or an instance of `outrider.parts.Backend`.
            Defaults to the fastest built-in one that supports the environment.
        episode_limit: Step count at which episodes are truncated if the environment declares no
            time limit. By default, training truncates at 10,000 steps and evaluation continues
            beyond that.
        stall_seconds: Timeout of one environment step, in seconds. Defaults to 60.
        config: A file in the format of a run's `settings.toml`. Explicit arguments override it.
        callback: Called with each metrics record that is logged.
        workers: Number of processes that step the environments. By default, as many as increase
            throughput.
        ray: Address of a Ray cluster to run the workers on, or `local` to start one.
        eval_episodes: Episode count of the final evaluation. Defaults to 100, or as many as fit in
            `seconds`, or fewer if they clearly miss the target.
        **unknown_arguments: Raise `OutriderError`, which suggests the closest valid names.

    Returns:
        The best policy, its final evaluation and the statistics of the run.
    """
    start_time = time.perf_counter()
    reject_unknown_arguments(unknown_arguments, solve)
    overrides = dict(settings or {})
    if copies is not None and overrides.setdefault("num_envs", copies) != copies:
        raise make_conflict_error("num_envs", copies, overrides["num_envs"])
    with handle_interrupts() as signals:
        with pause_garbage_collection():
            from outrider.config.runtime_arguments import RuntimeArguments
            from outrider.runner.config_resolution import resolve_config
            from outrider.runner.launch import Launcher

        agent = None if isinstance(method, str) else method
        custom_backend = None if isinstance(backend, str) else backend
        worker_config = WorkerConfig(workers, ray)
        run_config, runtime_arguments = resolve_config(
            RuntimeArguments(env, agent, success, cell, goal, worker_config, custom_backend),
            None if config is None else Path(config).expanduser(),
            env_kwargs,
            method=method if isinstance(method, str) else None,
            seed=seed,
            steps=steps,
            seconds=seconds,
            target_return=target_return,
            target_success=target_success,
            restore=restore,
            backend=backend if isinstance(backend, str) else None,
            episode_limit=episode_limit,
            stall_seconds=stall_seconds,
            eval_episodes=eval_episodes,
        )
        launcher = Launcher(start_time, signals, progress, callback)
        return launcher.start_training(run_config, runtime_arguments, overrides, out)


def search(
    env: str | Callable[[], Any] | Env,
    *,
    seed: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    target_return: float | None = None,
    target_success: float | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
    success: Callable[[Episode], bool] | None = None,
    cell: ObservationFunction | None = None,
    settings: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    episode_limit: int | None = None,
    stall_seconds: float | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **unknown_arguments: Any,
) -> SearchResult:
    """Find the best trajectory from one initial state by restoring states and exploring from them.

    Sticky actions are disabled for an Atari id, and the result's `env_kwargs` records that.

    Args:
        env: A Gymnasium id, `module:Id`, `file.py:function`, a function that creates an
            environment, or an `outrider.Env`.
        seed: Seed of all randomness in the search. Defaults to 0.
        steps: Budget in environment steps, summed over all environments.
        seconds: Wall-clock budget of the whole call. Defaults to 600 if `steps` is not given.
        target_return: Return that one episode has to reach. The default is as in `solve`.
        target_success: As in `solve`, applied to one episode.
        out: The output directory. A checkpoint, and the best trajectory so far as `found.json`,
            are written every 60 s. If None, no files are written.
        progress: Whether to print progress to standard error.
        success: A predicate on a finished `Episode` that replaces `info["is_success"]`.
        cell: Maps `(observation, info)` to a cell. Observations with equal cells count as one
            state.
        settings: Overrides of the settings of `SearchConfig`.
        env_kwargs: Keyword arguments for creating the environment.
        episode_limit: Step count at which episodes are truncated if the environment declares no
            time limit.
        stall_seconds: Timeout of one environment step, in seconds. Defaults to 60.
        callback: Called with each metrics record that is logged.
        workers: Number of processes that step the environments. By default, as many as increase
            throughput.
        ray: Address of a Ray cluster to run the workers on, or `local` to start one.
        **unknown_arguments: Raise `OutriderError`, which suggests the closest valid names.

    Returns:
        The best trajectory and the statistics of the search.
    """
    start_time = time.perf_counter()
    reject_unknown_arguments(unknown_arguments, search)
    with handle_interrupts() as signals:
        with pause_garbage_collection():
            from outrider.config.runtime_arguments import RuntimeArguments
            from outrider.runner.config_resolution import resolve_config
            from outrider.runner.launch import Launcher

        config, runtime_arguments = resolve_config(
            RuntimeArguments(
                env, success=success, cell=cell, worker_config=WorkerConfig(workers, ray)
            ),
            None,
            env_kwargs,
            seed=seed,
            steps=steps,
            seconds=seconds,
            target_return=target_return,
            target_success=target_success,
            episode_limit=episode_limit,
            stall_seconds=stall_seconds,
        )
        launcher = Launcher(start_time, signals, progress, callback)
        return launcher.start_search(config, runtime_arguments, dict(settings or {}), out)


def check(
    env: str | Callable[[], Any] | Env,
    *,
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    episode_limit: int | None = None,
    stall_seconds: float | None = None,
    **unknown_arguments: Any,
) -> Checkup:
    """Run an environment for a few seconds to detect errors and show how `solve` would treat it.

    Args:
        env: A Gymnasium id, `module:Id`, `file.py:function`, a function that creates an
            environment, or an `outrider.Env`.
        seed: Seed of the check. Defaults to 0.
        env_kwargs: Keyword arguments for creating the environment.
        episode_limit: Step count at which episodes are truncated if the environment declares no
            time limit.
        stall_seconds: Timeout of one environment step, in seconds. Defaults to 60.
        **unknown_arguments: Raise `OutriderError`, which suggests the closest valid names.

    Returns:
        The detected problems, the environment's properties and the methods that `auto` selects.
    """
    reject_unknown_arguments(unknown_arguments, check)
    from outrider.config.runtime_arguments import RuntimeArguments
    from outrider.runner.config_resolution import resolve_config
    from outrider.runner.env_check import check_environment

    config_values = {"seed": seed, "episode_limit": episode_limit, "stall_seconds": stall_seconds}
    config, runtime_arguments = resolve_config(
        RuntimeArguments(env), None, env_kwargs, **config_values
    )
    with handle_interrupts(), supervise_environments(config, runtime_arguments):
        return check_environment(config, runtime_arguments)


def resume(
    run: str | PathLike[str],
    *,
    steps: int | None = None,
    seconds: float | None = None,
    target_return: float | None = None,
    target_success: float | None = None,
    progress: bool = True,
    env: str | Callable[[], Any] | Env | None = None,
    method: str | Method | None = None,
    success: Callable[[Episode], bool] | None = None,
    cell: ObservationFunction | None = None,
    goal: ObservationFunction | None = None,
    backend: Backend | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    stall_seconds: float | None = None,
    eval_episodes: int | None = None,
    settings: Mapping[str, Any] | None = None,
    **unknown_arguments: Any,
) -> RunResult | SearchResult:
    """Continue a run or a search from its checkpoint.

    A run directory stores no code, so each of `env`, `method`, `success`, `cell`, `goal` and
    `backend` that was user code has to be passed again.

    Args:
        run: The run directory.
        steps: New total budget in training steps. Either of `steps` and `seconds` replaces the
            whole stored budget.
        seconds: New total wall-clock budget.
        target_return: New mean return to reach. Either target replaces the stored target.
        target_success: New success rate to reach, from 0 to 1.
        progress: Whether to print progress to standard error.
        env: The run's environment, if it was user code.
        method: The run's method, if it was user code. A name has to equal the stored one.
        success: The run's success predicate, if it had one.
        cell: The run's cell function, if it had one.
        goal: The run's goal function, if it had one.
        backend: The run's backend, if it was user code.
        callback: Called with each metrics record that is logged.
        workers: Number of processes that step the environments. By default, as many as increase
            throughput.
        ray: Address of a Ray cluster to run the workers on, or `local` to start one.
        stall_seconds: Replaces the stored timeout of one environment step.
        eval_episodes: Replaces the stored episode count of the final evaluation.
        settings: Changes to the method's settings that keep the shapes of its state, such as
            `{"learning_rate": 1e-4}`. A search accepts none.
        **unknown_arguments: Raise `OutriderError`, which suggests the closest valid names.

    Returns:
        The result of the whole run, as from `solve` or `search`.
    """
    start_time = time.perf_counter()
    reject_unknown_arguments(unknown_arguments, resume)
    with handle_interrupts() as signals:
        with pause_garbage_collection():
            from outrider.config.runtime_arguments import RuntimeArguments
            from outrider.runner.launch import Launcher

        method_name, agent = (method, None) if isinstance(method, str) else (None, method)
        runtime_arguments = RuntimeArguments(
            env, agent, success, cell, goal, WorkerConfig(workers, ray), backend
        )
        changes = {
            "steps": steps,
            "seconds": seconds,
            "target_return": target_return,
            "target_success": target_success,
            "stall_seconds": stall_seconds,
            "eval_episodes": eval_episodes,
        }
        launcher = Launcher(start_time, signals, progress, callback)
        return launcher.resume(run, runtime_arguments, method_name, changes, dict(settings or {}))


def load(run: str | PathLike[str], *, model: UserModel | None = None) -> Policy:
    """Load a trained policy.

    Args:
        run: A run directory, or a file that `Policy.save` wrote.
        model: The policy's user code: its `PolicyModel` class, or its `encoder` and `torso`.

    Returns:
        The stored policy.
    """
    from outrider.evaluation.policy import Policy
    from outrider.storage.run_directory import RunDirectory

    path = Path(run).expanduser()
    return Policy.load(RunDirectory(path).policy_path if path.is_dir() else path, model)


def evaluate(
    run: str | PathLike[str],
    *,
    episodes: int = 100,
    seed: int = 0,
    env: str | Callable[[], Any] | Env | None = None,
    success: Callable[[Episode], bool] | None = None,
    stall_seconds: float | None = None,
    progress: bool = True,
    model: UserModel | None = None,
) -> EvaluationResult:
    """Evaluate a run's policy on new episodes.

    Args:
        run: The run directory.
        episodes: Number of episodes.
        seed: Selects the episodes' seeds.
        env: An environment with the same spaces as the run's. Defaults to the run's environment,
            and is required if that was user code.
        success: The run's success predicate, if it had one.
        stall_seconds: Replaces the stored timeout of one environment step.
        progress: Whether to print progress to standard error.
        model: The policy's user code: its `PolicyModel` class, or its `encoder` and `torso`.

    Returns:
        The return, success and length statistics of the episodes.
    """
    from outrider.config.run_config import RunConfig
    from outrider.config.runtime_arguments import RuntimeArguments, require_user_code
    from outrider.runner.progress import ProgressDisplay
    from outrider.runner.saved_policy_evaluation import evaluate_saved_policy
    from outrider.storage.run_directory import RunDirectory

    validation.check_value("episodes", episodes, PositiveInt)
    validation.check_value("seed", seed, NonNegativeInt)
    run_directory = RunDirectory(run)
    config = RunConfig.from_run_directory(run_directory).with_overrides(stall_seconds=stall_seconds)
    required_arguments = tuple(name for name in config.own_code if name in ("env", "success"))
    runtime_arguments = require_user_code(
        config, required_arguments, RuntimeArguments(env, success=success)
    )
    if isinstance(env, str) and env != config.env and "env" not in required_arguments:
        config = replace(config, env_kwargs={})
    with handle_interrupts(), supervise_environments(config, runtime_arguments):
        return evaluate_saved_policy(
            config,
            runtime_arguments,
            run_directory,
            episodes,
            seed,
            ProgressDisplay(progress),
            model,
        )


def report(
    *runs: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    env: str | Callable[[], Any] | Env | None = None,
    animate: bool = True,
    model: UserModel | None = None,
) -> Path:
    """Write one HTML report on runs, searches or a comparison.

    Args:
        *runs: Run or search directories, or the directory of one comparison.
        out: The output file. Defaults to `report.html` in the first directory.
        env: The environment for the animation, if it was user code.
        animate: Whether to run one episode for an animation.
        model: The policy's user code: its `PolicyModel` class, or its `encoder` and `torso`.

    Returns:
        The path of the report.
    """
    from outrider.reporting.report import write_report

    paths = [Path(run).expanduser() for run in runs]
    output_path = None if out is None else Path(out).expanduser()
    return write_report(paths, output_path, env, animate, model)


def export(
    run: str | PathLike[str],
    *,
    format: Literal["onnx", "minari"] | None = None,
    out: str | PathLike[str] | None = None,
    episodes: int = 10,
    env: str | Callable[[], Any] | Env | None = None,
    model: UserModel | None = None,
) -> Path:
    """Export a run's policy as ONNX, or episodes as a Minari dataset.

    Args:
        run: A run or search directory.
        format: Defaults to `onnx` for a run and `minari` for a search.
        out: The output path. Defaults to `policy.onnx` or `episodes-v0` in the run directory.
        episodes: Number of policy episodes in a dataset. A search exports its one trajectory.
        env: The environment for a dataset, if it was user code.
        model: The policy's user code: its `PolicyModel` class, or its `encoder` and `torso`.

    Returns:
        The path of the exported file or dataset.
    """
    from outrider.evaluation.episode_player import EpisodePlayer
    from outrider.storage.run_directory import RunDirectory

    run_directory, path = RunDirectory(run), None if out is None else Path(out).expanduser()
    is_search = run_directory.search_result_path.exists()
    format = format or ("minari" if is_search else "onnx")
    validation.check_value("format", format, Literal["onnx", "minari"])
    validation.check_value("episodes", episodes, PositiveInt)
    if not importlib.util.find_spec(format):
        raise make_missing_extra_error(format, "This export")
    if format == "minari":
        from outrider.exporting import minari_dataset

        absolute_path = (path := path or run_directory.given_path / "episodes-v0").absolute()
        with chdir("."):  # the environment may change the working directory
            minari_dataset.write_minari_dataset(
                EpisodePlayer(run_directory, env, model), absolute_path, episodes
            )
        return path
    if is_search:
        raise OutriderError(
            f"{run_directory.path} contains a search, which has a trajectory but no policy. "
            "Export it with format='minari'."
        )
    policy_path = run_directory.given_path
    if run_directory.path.is_dir():
        policy_path /= run_directory.policy_path.name
    if (path := path or policy_path.with_suffix(".onnx")).suffix != ".onnx":
        raise OutriderError(f"out must be an .onnx file for a policy export, not {path}.")
    from outrider.exporting import onnx_policy

    onnx_policy.write_onnx_policy(load(run, model=model), path)
    return path


def reject_unknown_arguments(
    unknown_arguments: dict[str, Any], function: Callable[..., Any]
) -> None:
    for name in unknown_arguments:
        raise make_unknown_name_error(
            "argument", name, set(inspect.signature(function).parameters) - {"unknown_arguments"}
        )
