"""HyPE (Chuck et al., 2019): discovers a chain of objects, each controlled via its predecessor.

Deviations from the paper: there is no vision module, so object positions must be provided, and
every velocity change counts as a changepoint.
"""

from collections.abc import Mapping
from contextlib import closing
from os import PathLike
from typing import Any

from outrider.core.limits import MAX_EPISODE_STEPS
from outrider.envs.factory import EnvFactory
from outrider.methods.few_env_defaults import limit_instances
from outrider.monitoring.metrics_logger import MetricsCallback
from outrider.runner.standalone import open_standalone_run
from outrider.skills.hype_search import HyPEConfig, HyPESearch
from outrider.skills.object_env import ObjectFunction, ObjectObservation, ObjectVectorEnv
from outrider.skills.skill_chain import SkillChain


def hype(
    env: Any,
    objects: ObjectFunction | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    seconds: float | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = False,
    callback: MetricsCallback | None = None,
    **settings: Any,
) -> SkillChain:
    """Discover which objects control which others, and learn a skill for each effect.

    Args:
        env: An environment id or factory with a `Discrete` action space.
        objects: Maps (observation, info) to a dictionary from object names to positions of up to 3
            dimensions. Not needed if the observation is such a dictionary.
        env_kwargs: Keyword arguments of the environment's constructor.
        seconds: Budget of wall-clock seconds, over all calls with the same `out`. Training ends at
            `steps` or at `seconds`, whichever is first. None sets no time limit.
        out: A new or empty directory for metrics and checkpoints. If this function has already
            written it, the run continues from the checkpoint, and only `steps`, `seconds`,
            `progress` and `callback` may differ. None writes no files.
        progress: Whether to show progress on standard error.
        callback: Called with each metrics record, a dictionary that includes "steps", "seconds",
            and the numbers of "links" and "skills" so far.
        **settings: Fields of `HyPEConfig`.

    Returns:
        The chain that was discovered within the budget.

    Raises:
        OutriderError: If an argument is invalid, or `out` holds anything other than this run.
        KeyboardInterrupt: On Ctrl-C, after the checkpoint is saved.
    """
    config = HyPEConfig.from_settings(**settings)
    with open_standalone_run(
        "hype",
        env,
        env_kwargs,
        seed=config.seed,
        steps=config.steps,
        seconds=seconds,
        output_directory=out,
        should_show_progress=progress,
        callback=callback,
    ) as run:
        if objects:
            env_factory = EnvFactory.from_env(env, run.config.env_kwargs, MAX_EPISODE_STEPS)
            environment = run.open_environment(
                lambda: ObjectObservation(env_factory.make_user_env(), objects)
            )
        else:
            environment = run.open_environment()
        if "num_envs" not in settings:
            config = limit_instances(config, environment.backend.metadata.instance_limit)
        run.check_settings(config, budget_name="steps")
        envs = ObjectVectorEnv(environment.backend, config.num_envs, config.seed)
        run.exit_stack.enter_context(closing(envs))
        return run.train(HyPESearch(run, envs, config, objects))
