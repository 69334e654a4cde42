"""Renders docs/reference/scoreboard.md from the stored runs."""

import textwrap
from collections import Counter
from collections.abc import Iterable
from statistics import median

from baselines import ROOT
from run_results import (
    Comparison,
    Run,
    RunStore,
    compute_mean_ratio,
    compute_median_seconds,
    format_markdown_table,
)
from tasks import FAMILIES, HELD_OUT_NAMES, OUTRIDER, SCOREBOARD_TASKS, Family, Task

RESULTS_PATH = ROOT / "docs/results/scoreboard.json"
PAGE_PATH = ROOT / "docs/reference/scoreboard.md"
_NOT_RUN = "not run"
_INTRODUCTION = f"""# Scoreboard

The time to reach a fixed target on {len(SCOREBOARD_TASKS)} public tasks, for Outrider and for
Stable-Baselines3 (SB3), sb3-contrib and SBX. Outrider gets its default method, a target and a
budget. Times are seconds of a whole process, including imports, compilation with an empty cache,
and evaluation. `benchmarks/scoreboard.py` writes this page from `docs/results/scoreboard.json`.

A ratio is the fastest baseline's median time divided by Outrider's, so above 1 Outrider is faster.
A run that misses its target counts at its time limit. That makes a figure a lower bound (>), an
upper bound (<), or, in a mean over both kinds, neither (~). A task that neither side solved has no
ratio. **A baseline that has not been run may be faster than those that have.**"""
_METHOD = """## Method

- Targets and budgets were fixed before any run. Every third task of a family is held out: it is
  never run during development, only to verify a finished change. The exceptions are
  `inverted-pendulum`, `swimmer`, `noisy-position-cart-pole` and `bandit`, whose failures led to
  changes in `auto`.
- "In budget" counts Outrider's seeds that met the target within the budget.
- Each baseline runs 1 seed, for at most the time of the fastest baseline so far. If the ratio is
  from 0.5 to 4 and the fastest baseline met the target, it runs Outrider's other seeds too.
- Outrider's evaluator stops and scores the baselines, by the same [rule](solve.md#results). Each of
  a baseline's evaluations may take as long as all of Outrider's together.
- The baselines train on Gymnasium. Outrider trains on EnvPool where that applies, and may restore
  states.
- The baselines use multilayer perceptrons, with an LSTM in recurrent PPO. They get MiniGrid's view
  one-hot, the mission as a bag of words, and the previous action on POPGym.

`benchmarks/baseline_settings.py` has the baselines' hyperparameters. Those from
[RL Zoo](https://github.com/DLR-RM/rl-baselines3-zoo) were tuned for return, not for time.

| Label | Source |
|---|---|
| tuned | RL Zoo's entry for an earlier or equivalent version of the task |
| borrowed | RL Zoo's entry for a similar task |
| default | The library's defaults, or RL Zoo's for the whole suite |
| untuned | Common values that we selected. `-parallel` has 8 or 16 environments, for throughput |

## Commands

```sh
pip install --editable ".[dev,benchmarks]"
python benchmarks/scoreboard.py hopper --seeds 1 --solvers outrider sbx-ppo
python benchmarks/scoreboard.py --families control memory --held-out --max-ratio 5
```

The first baseline run installs the baseline libraries in `.venv-peers`. Each run is stored when it
ends, so repeating a command continues it. A stored run that missed its target is repeated only if
the time limit is now higher.

| Flag | Meaning |
|---|---|
| `TASK...`, `--families` | The tasks. The default is all |
| `--held-out` | Allows the held-out tasks |
| `--seeds`, `--first-seed` | Outrider's seeds. The default is 0 to 2 |
| `--solvers` | `outrider` and baselines, by name |
| `--baseline-count N` | Runs each task's first N baselines |
| `--baseline-seeds N` | Runs N seeds of the fastest baseline, whatever the ratio |
| `--cap SECONDS` | The time limit of each run. The default is the task's budget |
| `--max-ratio R` | Where Outrider met the target, a baseline's limit is R times its time |
| `--rerun` | Replaces stored runs of other commits |
| `--json FILE` | Stores runs in another file, and leaves this page unchanged |
| `--page-only` | Writes this page and runs nothing |"""


def render_page(store: RunStore) -> str:
    sections = [_INTRODUCTION, _render_summary(store)]
    sections += [_render_family(store, family) for family in FAMILIES.values()]
    sections += [_render_provenance(store.runs), _METHOD]
    return "\n\n".join(sections) + "\n"


def render_task_table(store: RunStore, task_names: Iterable[str]) -> str:
    rows = []
    for name in task_names:
        task, runs = SCOREBOARD_TASKS[name], store.get_task_runs(name)
        comparison = Comparison.from_runs(runs)
        outrider_runs = _select_runs(runs, OUTRIDER)
        in_budget_count = sum(
            run["solved"] and run["seconds"] <= task.budget_seconds for run in outrider_runs
        )
        baseline_text = _NOT_RUN
        if comparison.baseline_seconds:
            names = ", ".join(comparison.fastest_names) or "none solved"
            baseline_text = f"{comparison.baseline_seconds} ({names})"
        rows.append(
            (
                f"`{name}`" + " (held out)" * (name in HELD_OUT_NAMES),
                task.env.rpartition(":")[2],
                _format_score(task, task.target_return, task.target_success),
                f"{task.budget_seconds:g}",
                f"{in_budget_count} of {len(outrider_runs)}" if outrider_runs else "-",
                comparison.outrider_seconds or _NOT_RUN,
                baseline_text,
                f"{comparison.ratio}x" if comparison.ratio else "-",
            )
        )
    header = ("Task", "Environment", "Target", "Budget", "In budget", "Outrider")
    return format_markdown_table((*header, "Fastest baseline", "Ratio"), rows)


def _render_summary(store: RunStore) -> str:
    rows = []
    for family in FAMILIES.values():
        comparisons = [Comparison.from_runs(store.get_task_runs(name)) for name in family.tasks]
        ratios = [comparison.ratio for comparison in comparisons if comparison.ratio]
        outrider_times = [item.outrider_seconds for item in comparisons if item.outrider_seconds]
        both_count = sum(bool(item.outrider_seconds and item.fastest_runs) for item in comparisons)
        rows.append(
            (
                f"[{family.title}](#{family.title.lower().replace(' ', '-')})",
                len(family.tasks),
                len(outrider_times),
                sum(not seconds.may_be_higher for seconds in outrider_times),
                both_count,
                f"{compute_mean_ratio(ratios)}x (n = {len(ratios)})" if ratios else "-",
            )
        )
    header = ("Family", "Tasks", "Run by Outrider", "Solved on the median seed")
    return format_markdown_table((*header, "Run by both sides", "Geometric mean ratio"), rows)


def _render_family(store: RunStore, family: Family) -> str:
    rows = []
    missing_names: dict[str, list[str]] = {}  # task names, keyed by the baselines that they lack
    for name, task in family.tasks.items():
        runs, missing_baselines = store.get_task_runs(name), []
        labels = {key: f"{key} ({config.tuning})" for key, config in task.baselines.items()}
        for solver, label in {OUTRIDER: OUTRIDER, **labels}.items():
            if solver_runs := _select_runs(runs, solver):
                rows.append((f"`{name}`", label, *_summarize_runs(task, solver_runs)))
            elif solver != OUTRIDER:
                missing_baselines.append(label)
        if missing_baselines:
            missing_names.setdefault(", ".join(missing_baselines), []).append(f"`{name}`")
    parts = [f"## {family.title}", textwrap.fill(family.description, 100, break_on_hyphens=False)]
    parts.append(render_task_table(store, family.tasks))
    if rows:
        header = ("Task", "Solver", "Seconds by seed", "Median steps", "Median score", "Cores")
        parts.append(format_markdown_table(header, rows))
    if missing_names:
        rows = [(", ".join(names), labels) for labels, names in missing_names.items()]
        parts.append(format_markdown_table(("Tasks", "Baselines not run"), rows))
    return "\n\n".join(parts)


def _summarize_runs(task: Task, runs: list[Run]) -> tuple[str, ...]:
    def compute_median(name: str) -> float | None:
        values = [run[name] for run in runs if run[name] is not None]
        return median(values) if values else None

    return (
        ", ".join(f"{run['seed']}: {compute_median_seconds([run])}" for run in runs),
        f"{compute_median('steps'):,.0f}",
        _format_score(task, compute_median("mean_return"), compute_median("success_rate")),
        ", ".join(map(str, sorted({run["cores"] for run in runs}))),
    )


def _format_score(task: Task, mean_return: float | None, success_rate: float | None) -> str:
    """Format whichever of the two the task's target refers to."""
    if task.target_success is not None:
        return "-" if success_rate is None else f"{success_rate:.0%}"
    if mean_return is None:
        return "-"
    return f"{mean_return:,.0f}" if abs(mean_return) >= 100 else f"{mean_return:.3g}"


def _render_provenance(runs: list[Run]) -> str:
    counts = Counter(
        (
            "Outrider" if run["library"] == OUTRIDER else "Baselines",
            run["cpu"],
            run["cores"],
            run["commit"],
            ", ".join(f"{name} {version}" for name, version in run["versions"].items()),
        )
        for run in runs
    )
    header = ("Runs", "Side", "CPU", "Cores", "Commit", "Versions")
    table = format_markdown_table(header, [(counts[key], *key) for key in sorted(counts)])
    return f"## Hardware and versions\n\n{table if runs else 'No runs are stored.'}"


def _select_runs(runs: list[Run], solver: str) -> list[Run]:
    return sorted((run for run in runs if run["library"] == solver), key=lambda run: run["seed"])
