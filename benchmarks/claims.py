"""Rerun the named claims, then generate docs/reference/claims.md from docs/results."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from outrider.reproductions import claims
from outrider.reproductions.claim import Claim, compute_confidence_half_width

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGE_PATH = DOCS / "reference/claims.md"
_INTRODUCTION = """# Claims

`outrider reproduce CLAIM` checks a published claim at a size that takes minutes, and `--full` at a
larger one. This page lists every claim at the small size, with seeds from 0. Each value is the mean
over n seeds, with its 95% Student's t interval. The result applies the claim's own criterion, which
usually compares means. Where intervals overlap, another processor's floating-point rounding can
change it. A published value is given only where we could open its source, and most are from
larger runs.

`python benchmarks/claims.py` writes this page from the files in `docs/results/`. Given claim names,
it reruns those claims first.
"""


def store_results(name: str, report_json: str) -> None:
    """Save the final values from `report_json`, the output of `outrider reproduce --json`."""
    report = json.loads(report_json)
    values: dict[str, list[float]] = {}
    for row in report["rows"]:
        values.setdefault(row["arm"], []).append(float(f"{row['value']:.6g}"))
    lines = ",\n".join(
        f"{json.dumps(experiment)}: {json.dumps(seed_values)}"
        for experiment, seed_values in values.items()
    )
    (DOCS / "results" / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")


def render_page() -> str:
    overview, sections = ["| Claim | Method | Result |", "|---|---|---|"], []
    for name in claims.list_claim_names():
        claim = claims.get_claim(name)
        results_json = (DOCS / "results" / f"{name}.json").read_text("utf-8")
        values = {
            experiment: np.array(seed_values)
            for experiment, seed_values in json.loads(results_json).items()
        }
        status = "holds" if claim.check_values(values) else "**does not hold**"
        overview.append(f"| [{name}](#{name}) | `{claim.method}` | {status} |")
        sections += [f"\n## {name}\n", f"{claim.statement} This {status}.\n"]
        sections += _render_table(claim, values)
        sections += [f"\n{claim.caveat}"] if claim.caveat else []
    return "\n".join([_INTRODUCTION, *overview, *sections]) + "\n"


def _render_table(claim: Claim, values: dict[str, np.ndarray]) -> list[str]:
    """Return the table's lines, without the columns in which every row would be the same."""
    experiments = claim.make_experiments(False)
    seed_counts = [str(len(values[experiment.name])) for experiment in experiments]
    has_equal_seed_counts = len(set(seed_counts)) == 1
    metric_title = claim.metric_label.capitalize()
    metric_title += f" (n = {seed_counts[0]})" if has_equal_seed_counts else ""
    columns = {
        "Experiment": [experiment.name for experiment in experiments],
        metric_title: [_format_mean(values[experiment.name]) for experiment in experiments],
    }
    if not has_equal_seed_counts:
        columns["n"] = seed_counts
    if any(experiment.published_value for experiment in experiments):
        columns["Published"] = [experiment.published_value or "-" for experiment in experiments]
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    return [f"| {' | '.join(row)} |" for row in rows]


def _format_mean(values: np.ndarray) -> str:
    magnitude = np.abs(values).max()
    format_spec = f",.{3 if magnitude < 2 else 2 if magnitude < 20 else 0}f"
    interval = (
        f" ± {compute_confidence_half_width(values):{format_spec}}" if len(values) > 1 else ""
    )
    return f"{values.mean():{format_spec}}{interval}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLAIM")
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as output_directory:
            flags = "--json", "--out", output_directory
            command = [sys.executable, "-m", "outrider", "reproduce", name, *flags]
            process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if process.returncode > 1:
            sys.exit(process.returncode)
        store_results(name, process.stdout)
    PAGE_PATH.write_text(render_page(), "utf-8")


if __name__ == "__main__":
    main()
