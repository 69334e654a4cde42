"""Loading of run directories, and writing of their HTML report."""

import functools
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from outrider.config.run_config import RunConfig
from outrider.core.errors import OutriderError
from outrider.core.subprocess_call import SubprocessCall
from outrider.reporting.report_data import ReportData
from outrider.storage import files
from outrider.storage.run_directory import RunDirectory

COMPARISON_FILE_NAME = "comparison.json"

_MAX_ANIMATION_COUNT = 2
_RENDER_SECONDS = 6.0  # measured from the subprocess's start, including imports
_ANIMATION_TIMEOUT_SECONDS = 30.0


def write_report(
    paths: Sequence[Path],
    output_path: Path | None,
    env: Any,
    should_animate: bool,
    user_model: Any,
) -> Path:
    """Write the report of the directories `paths`, and return its path.

    Animations are rendered in subprocesses, because rendering can abort the process, as MuJoCo does
    without a display.
    """
    if not paths:
        raise OutriderError("Specify at least one run directory.")
    if output_path is None:
        output_path = paths[0] / "report.html"
        if output_path.exists() and b"<h1>Outrider report</h1>" not in output_path.read_bytes():
            raise OutriderError(
                f"{output_path} is not a report and was not modified. Choose another out."
            )
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise OutriderError(f"out must be an .html file, got {output_path}.")
    comparison_path = paths[0] / COMPARISON_FILE_NAME
    comparison = (
        files.read_json(comparison_path) if len(paths) == 1 and comparison_path.exists() else None
    )
    if comparison:
        runs = [_load_compared_run(paths[0], run) for run in comparison["runs"] if not run["error"]]
    else:
        runs = [load_report_data(RunDirectory(path)) for path in paths]
    with ExitStack() as stack:
        calls = []
        for path in paths[:_MAX_ANIMATION_COUNT] if should_animate and not comparison else ():
            render = functools.partial(
                _render_in_subprocess, path, env, user_model, time.time() + _RENDER_SECONDS
            )
            calls.append(stack.enter_context(closing(SubprocessCall(render))))
        from outrider.reporting import html

        for run_data, call in zip(runs, calls, strict=False):
            try:
                run_data.animation, run_data.caption = call.get_result(_ANIMATION_TIMEOUT_SECONDS)
            except OutriderError as error:
                run_data.caption = f"No animation: {str(error).strip().splitlines()[-1]}"
    page = html.render_report(
        runs, html.ComparisonTable(**comparison["table"]) if comparison else None
    )
    with files.write_atomically(output_path) as temporary_path:
        temporary_path.write_text(page, "utf-8")
    return output_path


def load_report_data(run_directory: RunDirectory) -> ReportData:
    """Load a finished, interrupted or running run or search."""
    result = run_directory.read_search_result() or run_directory.read_result()
    metrics = run_directory.read_metrics()
    # A resumed run keeps its previous result file until it writes a new one.
    if not result or ("solved" in result and metrics and metrics[-1]["steps"] > result["steps"]):
        config = RunConfig.from_run_directory(run_directory)
        result = {"env": config.env, "method": config.method}
        if (config.target_return, config.target_success) != (None, None):
            result["solved"] = False
    return ReportData(
        str(run_directory.given_path), result, metrics, run_directory.read_visit_map()
    )


def _load_compared_run(comparison_directory: Path, run: dict[str, Any]) -> ReportData:
    run_data = load_report_data(RunDirectory(comparison_directory / run["folder"]))
    run_data.name = f"{run['method']} on {run['env']}, seed {run['seed']}"
    run_data.result |= {"env": run["env"], "method": run["method"]}
    return run_data


def _render_in_subprocess(
    path: Path, env: Any, user_model: Any, deadline: float
) -> tuple[bytes, str]:
    from outrider.reporting.animation import render_animation

    return render_animation(RunDirectory(path), env, user_model, deadline)
