"""HTML rendering of reports and of results in notebooks. Jinja escapes all template values."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from outrider.reporting import charts
from outrider.reporting.diagnostics import diagnose_run
from outrider.reporting.report_data import ReportData

_MAX_CHARTED_RUNS = 6  # each run's charts take about 0.7 s and 150 kB


class ComparisonTable(NamedTuple):
    """The summary table of a comparison."""

    rows: Sequence[Sequence[str]]  # rows[0] is the header
    notes: Sequence[str]


def render_report(runs: list[ReportData], table: ComparisonTable | None = None) -> str:
    overview = []
    for env in dict.fromkeys(run.result["env"] for run in runs):
        groups: dict[str, list[ReportData]] = {}
        for run in runs:
            if run.result["env"] == env and not run.is_search:
                groups.setdefault(run.result["method"], []).append(run)
        if sum(map(len, groups.values())) > 1:
            overview += charts.plot_comparison(groups, f" on {env}")
    # Chart the first run of each (env, method) first, so that every method's visit map is shown.
    first_runs = {(run.result["env"], run.result.get("method")): run for run in reversed(runs)}
    first_ids = {id(run) for run in first_runs.values()}
    ranked_runs = sorted(runs, key=lambda run: id(run) not in first_ids)
    charted_ids = {id(run) for run in ranked_runs[:_MAX_CHARTED_RUNS]}
    sections = [_make_section(run, id(run) in charted_ids) for run in runs]
    return _render_template("report.html", sections=sections, overview=overview, table=table)


def render_card(run: ReportData | None = None, table: ComparisonTable | None = None) -> str:
    return _render_template("card.html", section=run and _make_section(run, True), table=table)


def _make_section(run: ReportData, should_plot: bool) -> dict[str, Any]:
    status_labels = {True: "Target met", False: "Target missed", None: "No target"}
    is_finished = run.result.get("stopped_by", "unfinished") != "unfinished"
    run_charts = charts.plot_run(run) if should_plot else []
    if run.animation:
        title = "The trajectory" if run.is_search else "The policy"
        run_charts.append(
            charts.Chart(title, charts.to_data_uri("webp", run.animation), run.caption)
        )
    return {
        "run": run,
        "status": status_labels[run.is_target_met] if is_finished else "Unfinished",
        "summary_items": list(_get_summary_items(run)),
        "diagnostics": diagnose_run(run),
        "charts": run_charts,
        "notes": [*run.result.get("notes", ()), *([] if run.animation else [run.caption])],
    }


def _get_summary_items(run: ReportData) -> Iterator[tuple[str, str]]:
    result, first_reward_step = run.result, run.get_latest("first_reward")
    yield "Environment", result["env"]
    yield "Method", "search" if run.is_search else result["method"]
    if (evaluation := result.get("evaluation")) and evaluation["episodes"]:
        success = (
            f", {evaluation['success_rate']:.0%} success" if evaluation["success_defined"] else ""
        )
        yield (
            "Mean return",
            f"{evaluation['mean_return']:.4g} ± {evaluation['return_error']:.2g}{success}",
        )
    if run.is_search:
        yield "Search score", f"{result['score']:.6g}"
    yield "Steps", f"{run.steps:,}"
    yield "Seconds", f"{run.get_latest('seconds') or 0:,.1f}"
    yield "First reward", f"step {first_reward_step:,}" if first_reward_step else "none"
    yield "States found", f"{run.get_latest('states_found') or 0:,}"
    if "target" in result:
        yield "Target", result["target"]
    if "allowed" in result:
        capabilities = [
            name.replace("_", " ") for name, value in result["allowed"].items() if value
        ]
        yield "Allowed", ", ".join(capabilities) or "no state restoration"


def _render_template(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("outrider.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["code"] = _format_inline_code
    return environment.get_template(template).render(**values)


def _format_inline_code(text: str) -> Markup:
    return Markup(re.sub("`(.+?)`", r"<code>\1</code>", str(escape(text))))
