"""Evaluation of a saved policy, for `outrider.evaluate`."""

from contextlib import closing
from dataclasses import replace

from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments, measure_simulator
from outrider.core.errors import OutriderError
from outrider.core.interfaces import replace_spec
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.episodes import EvaluationResult, SuccessRule
from outrider.evaluation.policy import EvaluationPolicy, Policy
from outrider.evaluation.scorer import EvaluatorState, Scorer
from outrider.evaluation.target import Target
from outrider.runner.progress import ProgressDisplay
from outrider.storage.checkpoint import CheckpointReader
from outrider.storage.policy_models import UserModel
from outrider.storage.run_directory import RunDirectory


def evaluate_saved_policy(
    config: RunConfig,
    arguments: RuntimeArguments,
    run_directory: RunDirectory,
    episode_count: int,
    seed: int,
    progress: ProgressDisplay,
    user_model: UserModel | None,
) -> EvaluationResult:
    """Test the policy in `run_directory` on the user's unmodified environment."""
    policy = Policy.load(run_directory.policy_path, user_model)
    # Skip 2**28 test seeds, so that none was used for a decision during training.
    state = EvaluatorState(test_episode_count=2**28)
    state.update_success_rule(_read_success_rule(run_directory))
    if config.isolation == "none":  # measure again: the environment may differ from training
        config = replace(config, simulator_cost=None, isolation=None)
    env_factory, metadata = arguments.inspect_environment(config, policy.policy_model.spec)
    metadata = measure_simulator(config, env_factory, metadata)
    evaluation_policy = EvaluationPolicy(replace_spec(policy.policy_model, metadata.reader.spec))
    backend = VectorEnvFactory(
        env_factory, metadata, "auto", 0.0, step_timeout_seconds=config.stall_seconds
    )
    scorer = Scorer(backend, Target(None, config.target_success), seed, state)
    scorer.envs.progress_callback = progress.show_evaluation
    with closing(scorer.envs), closing(progress):
        return scorer.run_test(evaluation_policy, policy.greedy, episode_count).evaluation


def _read_success_rule(run_directory: RunDirectory) -> SuccessRule:
    """Return the rule inferred in training, which the policy's own episodes may not reveal."""
    try:
        with closing(CheckpointReader(run_directory.checkpoint_path, "checkpoint")) as reader:
            return EvaluatorState(**reader.header["run"]["evaluator"]).success_rule
    except OutriderError:  # evaluation does not require the checkpoint
        return SuccessRule()
