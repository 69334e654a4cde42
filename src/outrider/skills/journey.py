"""Discovery of skills that whole trajectories distinguish. Reconstructs Binas et al., 2019."""

import math
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

from outrider.agents.on_policy import OnPolicy
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.bonus import Bonus
from outrider.bonuses.normalizers import ReturnNormaliser
from outrider.config.overrides import apply_overrides
from outrider.core.validation import PositiveInt, check_value
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.evaluation.policy import Policy
from outrider.learners.ppo import PPO
from outrider.methods.few_env_defaults import limit_instances
from outrider.methods.image_defaults import apply_image_defaults
from outrider.monitoring.metrics_logger import MetricsCallback, MetricsRecord
from outrider.runner.probing import ProbedEnvironment
from outrider.runner.standalone import StandaloneRun, open_standalone_run
from outrider.runner.standalone_agent import StandaloneAgentTraining
from outrider.skills.discriminator import SKILL_KEY, SkillDiscriminator
from outrider.skills.skill_env import SkillSpec, SkillVectorEnv
from outrider.training.trainer import TrainState

_SEQUENCE_LENGTH = 16  # the default rollout has a multiple of this many steps per environment


class SkillDiscoveryResult(NamedTuple):
    """The result of `journey`.

    Attributes:
        policy: Takes `{"observation": observation, "skill": zero-based skill index}`.
        bits: A lower bound on the mutual information between skill and trajectory.
        steps: Environment steps used.
    """

    policy: Policy
    bits: float
    steps: int


def journey(
    env: Any,
    *,
    skills: int = 8,
    length: int = 32,
    steps: int = 200_000,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    seconds: float | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = False,
    callback: MetricsCallback | None = None,
) -> SkillDiscoveryResult:
    """Train a skill-conditioned policy whose trajectories identify the skill.

    Args:
        env: Any environment that `solve` accepts. Its reward is ignored.
        skills: Number of skills. Each episode samples one uniformly.
        length: Maximum steps per episode.
        steps: Budget of environment steps, over all calls with the same `out`.
        seed: Random seed.
        settings: Overrides of the PPO agent's and the discriminator's settings.
        env_kwargs: Keyword arguments of the environment's constructor.
        seconds: Budget of wall-clock seconds, over all calls with the same `out`. Training ends at
            `steps` or at `seconds`, whichever is first. None sets no time limit.
        out: A new or empty directory for metrics and checkpoints. If this function has already
            written it, the run continues from the checkpoint, and only `steps`, `seconds`,
            `progress` and `callback` may differ. None writes no files.
        progress: Whether to show progress on standard error.
        callback: Called with each metrics record, a dictionary that includes "steps", "seconds",
            "bits" and the agent's training metrics.

    Returns:
        The policy and the mutual information that it achieves.

    Raises:
        OutriderError: If an argument is invalid, or `out` holds anything other than this run.
        KeyboardInterrupt: On Ctrl-C, after the checkpoint is saved.
    """
    check_value("skills", skills, PositiveInt)
    check_value("length", length, PositiveInt)
    with open_standalone_run(
        "journey",
        env,
        env_kwargs,
        seed=seed,
        steps=steps,
        seconds=seconds,
        output_directory=out,
        should_show_progress=progress,
        callback=callback,
    ) as run:
        run.check_arguments(skills=skills, length=length)
        environment = run.open_environment()
        agent = apply_overrides(_make_agent(environment.backend.metadata, length), settings or {})
        run.check_settings(agent)
        return run.train(_SkillTraining(run, agent, environment, skills, length))


def _make_agent(metadata: EnvMetadata, episode_length: int) -> OnPolicy:
    bonus = Bonus(SkillDiscriminator(), ReturnNormaliser(should_center=False))
    # Disable the minimum probability penalty, so that a skill can become deterministic.
    learner = PPO(
        3e-3,
        recurrent=True,
        epochs=2,
        batch_size=256,
        entropy_weight=0.05,
        min_probability_weight=0.0,
    )
    agent = OnPolicy(learner, Rewards(bonuses=(bonus,)), num_envs=64)
    agent = apply_image_defaults(agent, metadata.reader.spec)
    agent = limit_instances(agent, metadata.instance_limit)
    steps_per_env = _SEQUENCE_LENGTH * math.ceil(episode_length / _SEQUENCE_LENGTH)
    return replace(agent, rollout_size=agent.num_envs * steps_per_env)


class _SkillTraining(StandaloneAgentTraining[SkillDiscoveryResult]):
    def __init__(
        self,
        run: StandaloneRun,
        agent: OnPolicy,
        environment: ProbedEnvironment,
        skill_count: int,
        episode_length: int,
    ) -> None:
        backend, metadata = environment.backend, environment.backend.metadata
        skill_spec = SkillSpec(metadata.reader.spec, skill_count)
        envs = backend.make_training_envs(agent.num_envs, run.config.seed)
        self._envs = SkillVectorEnv(envs, skill_spec, agent.num_envs, episode_length)
        reader = replace(metadata.reader, spec=skill_spec.spec)
        backend = replace(backend, metadata=replace(metadata, reader=reader))
        probe_rollout = skill_spec.convert_rollout(environment.probe_rollout)
        super().__init__(run, agent, backend, probe_rollout, self._envs)

    def get_metrics(self) -> MetricsRecord:
        return {"bits": self._get_bits(), **super().get_metrics()}

    def make_result(self) -> SkillDiscoveryResult:
        policy = Policy(self._get_policy_model(), greedy=False)
        return SkillDiscoveryResult(policy, self._get_bits(), self.step_count)

    def _resume_trainer(self, train_state: TrainState) -> None:
        self._envs.restore_skills(train_state.collector_state.percept.observation[SKILL_KEY])
        super()._resume_trainer(train_state)

    def _get_bits(self) -> float:
        return float(self._trainer.agent_state.rewards.bonuses[0][0].bits)
