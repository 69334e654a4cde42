"""Curious iLQR (Bechtle et al., 2019): alternate model fitting, planning and plan execution."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from outrider.core.episode_seeds import SeedRange, get_episode_seeds
from outrider.core.limits import MAX_EPISODE_STEPS
from outrider.monitoring.metrics_logger import MetricsCallback, MetricsRecord
from outrider.planning.controller import ILQRConfig, ILQRController
from outrider.planning.ilqr import CostFunction
from outrider.runner.standalone import StandaloneRun, StandaloneTrainable, open_standalone_run
from outrider.storage.checkpoint import CheckpointReader

_COST_TOLERANCE = 1e-3  # allows for rounding differences between devices


def curious_ilqr(
    env: Any,
    cost: CostFunction,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    seconds: float | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = False,
    callback: MetricsCallback | None = None,
    **settings: Any,
) -> ILQRController:
    """Learn a dynamics model of `env`, and return a controller that minimizes `cost`.

    Args:
        env: An environment id or factory, with a 1D `Box` observation space and a `Box` action
            space. Its reward is ignored.
        cost: Maps (observation, action) to a scalar. It is differentiated, so it must be written
            with `jax.numpy`.
        env_kwargs: Keyword arguments of the environment's constructor.
        seconds: Budget of wall-clock seconds, over all calls with the same `out`. Training ends at
            `episodes` or at `seconds`, whichever is first. None sets no time limit.
        out: A new or empty directory for metrics and checkpoints. If this function has already
            written it, the run continues from the checkpoint, and only `episodes`, `seconds`,
            `progress` and `callback` may differ. None writes no files.
        progress: Whether to show progress on standard error.
        callback: Called with each metrics record, a dictionary that includes "steps", "seconds",
            "episodes" and the last episode's "cost".
        **settings: Fields of `ILQRConfig`.

    Returns:
        The trained controller. If `seconds` ended before the first episode, it acts randomly.

    Raises:
        OutriderError: If an argument is invalid, or `out` holds anything other than this run.
        KeyboardInterrupt: On Ctrl-C, after the checkpoint is saved.
    """
    config = ILQRConfig.from_settings(**settings)
    with open_standalone_run(
        "curious_ilqr",
        env,
        env_kwargs,
        seed=config.seed,
        steps=config.horizon * (config.episodes + 1),
        seconds=seconds,
        output_directory=out,
        should_show_progress=progress,
        callback=callback,
    ) as run:
        run.check_settings(config, budget_name="episodes")
        return run.train(_ILQRTraining(run, cost, config))


class _ILQRTraining(StandaloneTrainable[ILQRController]):
    """Runs one episode per iteration, and refits the model."""

    def __init__(self, run: StandaloneRun, cost: CostFunction, config: ILQRConfig) -> None:
        super().__init__(run)
        run_config = replace(run.config, episode_limit=MAX_EPISODE_STEPS)
        env_factory = run.arguments.make_env_factory(run_config)
        self._env = env = run.exit_stack.enter_context(closing(env_factory.make_env()))
        self._controller, self._config = ILQRController(env, cost, config), config
        assert isinstance(env.action_space, Box)
        run.check_arguments(
            observation_shape=env.observation_space.shape,
            action_bounds=(env.action_space.low, env.action_space.high),
        )

    @property
    def max_steps(self) -> int:
        """An upper bound, because the budget is in episodes, and those may end early."""
        return self.step_count + self._count_remaining_episodes() * self._config.horizon

    def get_stop_reason(self) -> str | None:
        return None if self._count_remaining_episodes() else "episodes"

    def run_iteration(self) -> int:
        controller = self._controller
        seeds = get_episode_seeds(self._config.seed, SeedRange.TRAIN, 1, skip=len(controller.costs))
        controller.practise(self._env, int(seeds[0]))
        return len(controller.actions[-1])

    def get_metrics(self) -> MetricsRecord:
        costs = self._controller.costs
        return {"episodes": len(costs), "cost": costs[-1] if costs else None}

    def get_training_state(self) -> tuple[Any, dict[str, Any]]:
        return self._controller.get_state()

    def load_training_state(self, reader: CheckpointReader, header: dict[str, Any]) -> None:
        self._controller.load_state(reader, header)
        for stored_cost, cost in zip(header["costs"], self._controller.costs, strict=True):
            if not np.isclose(cost, stored_cost, _COST_TOLERANCE, equal_nan=True):
                raise self._run.make_mismatch_error(
                    f"another cost function: an episode's cost was {stored_cost:g}, not {cost:g}"
                )

    def make_result(self) -> ILQRController:
        return self._controller

    def _count_remaining_episodes(self) -> int:
        return max(self._config.episodes + 1 - len(self._controller.costs), 0)
