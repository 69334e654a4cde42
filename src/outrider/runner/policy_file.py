"""Reading and writing of a run directory's policy file, together with its evaluation."""

from contextlib import closing
from typing import Any

from outrider.evaluation.episodes import EvaluationResult
from outrider.evaluation.policy import Policy
from outrider.storage import checkpoint
from outrider.storage.run_directory import RunDirectory


def write_policy(
    run_directory: RunDirectory, policy: Policy, evaluation: EvaluationResult | None
) -> None:
    """Write `policy`, with `evaluation` in the header if it has any episodes."""
    fields = evaluation.to_json() if evaluation and evaluation.episodes else None
    policy.save_with_header(run_directory.policy_path, {"evaluation": fields})


def read_evaluated_policy(
    run_directory: RunDirectory, user_code: list[Any]
) -> tuple[Policy, EvaluationResult] | None:
    """Return the policy and its evaluation, or None if either is missing."""
    if not run_directory.policy_path.exists():
        return None
    with closing(checkpoint.CheckpointReader(run_directory.policy_path, "policy")) as reader:
        header = reader.header
    fields: dict[str, Any] | None = header.get("evaluation")
    if header["format"] == 1:  # format 1 stores the evaluation only in result.json
        fields = (run_directory.read_result() or {}).get("evaluation")
    if not fields:
        return None
    return Policy.load(run_directory.policy_path, *user_code), EvaluationResult(**fields)
