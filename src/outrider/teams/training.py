"""Training with ICQL, and the decentralized policy that it returns."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from os import PathLike
from typing import Any, cast

from outrider.agents.off_policy import OffPolicy
from outrider.agents.replay_schedule import ReplaySchedule
from outrider.config.overrides import apply_overrides
from outrider.core.deadline import DeadlineExceeded, get_deadline
from outrider.core.errors import OutriderError
from outrider.core.interfaces import PolicyModel
from outrider.core.spaces import make_action_fields
from outrider.evaluation.episodes import EvaluationResult
from outrider.evaluation.policy import EvaluationPolicy, Policy
from outrider.evaluation.rollouts import EVALUATION_BATCH_SIZE
from outrider.evaluation.scorer import TEST_EPISODE_COUNT, EvaluatorState, Scorer
from outrider.evaluation.target import Target
from outrider.methods.few_env_defaults import limit_instances
from outrider.monitoring.metrics_logger import MetricsCallback, MetricsRecord
from outrider.runner.probing import ProbedEnvironment
from outrider.runner.standalone import StandaloneRun, open_standalone_run
from outrider.runner.standalone_agent import StandaloneAgentTraining
from outrider.storage.checkpoint import CheckpointReader
from outrider.teams.agent_networks import AgentQNetworks
from outrider.teams.icql_learner import ICQL
from outrider.teams.pettingzoo_adapter import JointActionEnv

_EVALUATION_COUNT = 10
_MIN_FINAL_SECONDS = 2.0  # for the final evaluations, even if compilation has exceeded the budget


@dataclass(frozen=True)
class MultiAgentPolicy:
    """One policy per agent, each of which sees only that agent's observations.

    Attributes:
        policies: Maps each agent's name to its policy.
        evaluation: Statistics of the agents' mean return on held-out episodes.
        history: (environment steps, mean return) of each evaluation during training.
        steps: Environment steps used.
    """

    policies: dict[Any, Policy]
    evaluation: EvaluationResult
    history: list[tuple[int, float]]
    steps: int

    def reset(self) -> None:
        """Reset every agent's policy. Call this at the start of each episode."""
        for policy in self.policies.values():
            policy.reset(seed=0)

    def __call__(self, observations: Mapping[Any, Any], infos: Any = None) -> dict[Any, Any]:
        """Select the actions for one step.

        Args:
            observations: Maps each active agent's name to its observation.
            infos: Maps agents' names to their infos, which may contain action masks.

        Returns:
            A dictionary with the action of each agent in `observations`.
        """
        return {
            agent: policy(observation, 0.0, (infos or {}).get(agent, {}))
            for agent, policy in self.policies.items()
            if (observation := observations.get(agent)) is not None
        }


def icql(
    env: Callable[[], Any],
    *,
    steps: int = 200_000,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    seconds: float | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = False,
    callback: MetricsCallback | None = None,
) -> MultiAgentPolicy:
    """Train cooperating agents with ICQL.

    Args:
        env: A function that creates a PettingZoo parallel environment with `Discrete` actions.
        steps: Budget of environment steps, over all calls with the same `out`.
        seed: Random seed.
        settings: Overrides of the settings of `ICQL` and of its `OffPolicy` agent.
        seconds: Budget of wall-clock seconds, over all calls with the same `out`. Training ends at
            `steps` or at `seconds`, whichever is first. None sets no time limit.
        out: A new or empty directory for metrics and checkpoints. If this function has already
            written it, the run continues from the checkpoint, and only `steps`, `seconds`,
            `progress` and `callback` may differ. None writes no files.
        progress: Whether to show progress on standard error.
        callback: Called with each metrics record, a dictionary that includes "steps", "seconds",
            the agent's training metrics and, once there is an evaluation, "best_return".

    Returns:
        The policies from the best of 10 evaluations, which are evenly spaced over `steps`. If
        `seconds` ends the run, the latest policies are evaluated too, and the final evaluation has
        only as many episodes as there is time for.

    Raises:
        OutriderError: If an argument is invalid, or `out` holds anything other than this run.
        KeyboardInterrupt: On Ctrl-C, after the checkpoint is saved.
    """
    if not callable(env):
        raise OutriderError(
            "icql creates multiple environments, so it needs a function that creates one as env."
        )
    agent = OffPolicy(
        ICQL(), replay_schedule=ReplaySchedule(initial_updates_per_step=0.0), capacity=50_000
    )
    with open_standalone_run(
        "icql",
        env,
        seed=seed,
        steps=steps,
        seconds=seconds,
        output_directory=out,
        should_show_progress=progress,
        callback=callback,
    ) as run:
        with closing(JointActionEnv(env())) as joint_env:
            action_spaces = dict(zip(joint_env.agents, joint_env.agent_action_spaces, strict=True))
        run.check_arguments(agents=[*map(str, action_spaces)])
        environment = run.open_environment(lambda: JointActionEnv(env()))
        agent = limit_instances(agent, environment.backend.metadata.instance_limit)
        agent = apply_overrides(agent, settings or {})
        run.check_settings(agent)
        return run.train(_ICQLTraining(run, agent, environment, action_spaces))


@dataclass
class _EvaluationSchedule:
    """The periodic evaluations so far. A checkpoint stores it as JSON."""

    max_steps: int
    completed_count: int = 0  # of the `_EVALUATION_COUNT` evaluations within `max_steps`
    history: list[tuple[int, float]] = field(default_factory=list)

    @property
    def best_return(self) -> float | None:
        return max((mean_return for _, mean_return in self.history), default=None)

    def is_due(self, step_count: int) -> bool:
        return step_count >= self.max_steps * (self.completed_count + 1) / _EVALUATION_COUNT

    def set_max_steps(self, max_steps: int, step_count: int) -> None:
        """Space the remaining evaluations over a changed budget."""
        if max_steps != self.max_steps:
            self.max_steps = max_steps
            self.completed_count = _EVALUATION_COUNT * step_count // max_steps


class _ICQLTraining(StandaloneAgentTraining[MultiAgentPolicy]):
    def __init__(
        self,
        run: StandaloneRun,
        agent: OffPolicy,
        environment: ProbedEnvironment,
        action_spaces: dict[Any, Any],
    ) -> None:
        _, backend, probe_rollout, profile = environment
        super().__init__(run, agent, backend, probe_rollout)
        self._action_spaces, self._schedule = action_spaces, _EvaluationSchedule(run.max_steps)
        self._evaluator_state = EvaluatorState()
        self._scorer = Scorer(backend, Target(None, None), run.config.seed, self._evaluator_state)
        run.exit_stack.callback(self._scorer.envs.close)
        self._scorer.envs.progress_callback = run.loop.progress.show_evaluation
        self._scorer.envs.cost_model.episode_length = profile.episode_length or 1.0
        self._evaluation_policy = EvaluationPolicy(self._trainer.get_policy_model())
        self._best_model: PolicyModel | None = None

    @property
    def reserved_seconds(self) -> float:
        """The time for evaluating the latest policy, and for the final evaluation."""
        seconds = self._scorer.envs.predict_seconds(EVALUATION_BATCH_SIZE + TEST_EPISODE_COUNT)
        return min(seconds, self._run.loop.budget.evaluation_seconds)

    def evaluate(self) -> None:
        if self._schedule.is_due(self.step_count):
            self._evaluate_latest_policy(self._run.loop.budget.end_time - self.reserved_seconds)

    def get_metrics(self) -> MetricsRecord:
        return {"best_return": self._schedule.best_return, **super().get_metrics()}

    def get_training_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays, _ = super().get_training_state()
        header = {"schedule": asdict(self._schedule), "evaluator": asdict(self._evaluator_state)}
        return arrays | {"best_policy": self._best_model}, header

    def load_training_state(self, reader: CheckpointReader, header: dict[str, Any]) -> None:
        super().load_training_state(reader, header)
        vars(self._evaluator_state).update(header["evaluator"])  # in place: the scorer shares it
        self._schedule = schedule = _EvaluationSchedule(**header["schedule"])
        schedule.history = [(step, mean_return) for step, mean_return in schedule.history]
        schedule.set_max_steps(self._run.max_steps, self.step_count)
        if schedule.history:
            template = self._evaluation_policy.policy_model
            self._best_model = reader.get_subtree("best_policy").read_like(template)

    def make_result(self) -> MultiAgentPolicy:
        start_time = time.perf_counter()
        seconds = max(self._run.loop.budget.end_time - start_time, _MIN_FINAL_SECONDS)
        self._evaluate_latest_policy(start_time + seconds / 3)
        model = self._best_model or self._get_policy_model()
        evaluation = self._run_test(model, TEST_EPISODE_COUNT, start_time + seconds)
        networks, policies = cast(AgentQNetworks, model), {}
        for index, (name, space) in enumerate(self._action_spaces.items()):
            policy_model = networks.get_policy_model(index, make_action_fields(space)[0])
            policies[name] = Policy(policy_model, greedy=True)
        return MultiAgentPolicy(policies, evaluation, self._schedule.history, self.step_count)

    def _evaluate_latest_policy(self, end_time: float) -> None:
        """Evaluate the policy unless that is already done, and keep it if it is the best so far."""
        schedule, state = self._schedule, self._evaluator_state
        if self.step_count <= max(state.last_evaluation_step, self._run.setup_steps):
            return
        model, test_episode_count = self._get_policy_model(), state.test_episode_count
        evaluation = self._run_test(model, EVALUATION_BATCH_SIZE, end_time)
        if evaluation.episodes < EVALUATION_BATCH_SIZE:
            state.test_episode_count = test_episode_count  # repeat it later, with the same seeds
            return
        schedule.history.append((self.step_count, evaluation.mean_return))
        schedule.completed_count += 1
        state.last_evaluation_step = self.step_count
        if evaluation.mean_return == schedule.best_return:
            self._best_model = model
        with suppress(DeadlineExceeded):  # now, so that a checkpoint holds the restarted episodes
            self._trainer.restart_if_preempted()

    def _run_test(
        self, model: PolicyModel, episode_count: int, end_time: float
    ) -> EvaluationResult:
        self._evaluation_policy = policy = self._evaluation_policy.with_model(model)
        with get_deadline().limit(end_time):
            return self._scorer.run_test(policy, True, episode_count).evaluation
