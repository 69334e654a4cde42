"""Tests of visit maps, diagnostics, metrics logging and the HTML report."""

import html
import inspect
import json
import os
import re
import shutil
import struct
import subprocess

import numpy as np
import pytest
import support
import toy_envs
from tensorboardX.proto.event_pb2 import Event

import outrider
from outrider.cli.main import _parse_command
from outrider.config.overrides import apply_overrides, iter_settings
from outrider.core.types import StepResult
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.factory import EnvFactory
from outrider.go_explore.search import SearchConfig
from outrider.methods import factory, registry
from outrider.monitoring.state_projection import StateProjection
from outrider.monitoring.visit_histogram import VisitHistogram
from outrider.reporting import diagnostics
from outrider.reporting.diagnostics import diagnose_run
from outrider.reporting.report_data import ReportData

UNESCAPED_NAME = "<img src=x onerror=alert(1)> $x^$ & co"
STEPS = np.arange(1, 101) * 1000


@pytest.fixture(scope="module")
def frozen_lake_run(tmp_path_factory):
    """Return a finished run and the metrics records that its callback received."""
    output_directory, records = tmp_path_factory.mktemp("runs") / UNESCAPED_NAME, []
    options = {"env_kwargs": {"is_slippery": False}, "target_return": 2, "callback": records.append}
    return support.solve(
        "FrozenLake-v1", "ppo+counts", 8000, out=output_directory, **options
    ), records


@pytest.fixture(scope="module")
def report_html(frozen_lake_run):
    return outrider.report(frozen_lake_run[0].out).read_text("utf-8")


def make_report_data(result=None, **series):
    records = [
        {"steps": int(steps), **{name: float(x[index]) for name, x in series.items()}}
        for index, steps in enumerate(STEPS)
    ]
    return ReportData("run", {"solved": False, "method": "ppo", **(result or {})}, records)


@pytest.mark.parametrize(
    ("run", "message", "suggestion"),
    [
        (
            make_report_data(states_found=STEPS.clip(0, 40_000) / 100),
            "No new state since step 40k",
            "auto",
        ),
        (
            make_report_data(states_found=STEPS * 0.9),
            "Nearly every step reaches a new state",
            "--cell",
        ),
        (make_report_data(states_found=STEPS / 100), "still finding states", "--steps 200000"),
        (make_report_data({"first_reward": 500}, mean_return=STEPS), "still rising", "resume"),
        (
            make_report_data(
                {"first_reward": 500}, mean_return=(STEPS > 70_000) * (3 - STEPS / 100_000)
            ),
            "has not converged",
            "resume",
        ),
        (
            make_report_data(
                {"first_reward": 500}, mean_return=1.0 * (abs(STEPS - 40_000) < 20_000)
            ),
            "fell back to 0",
            "learning_rate",
        ),
        (
            make_report_data(
                {"first_reward": 1}, mean_return=STEPS * 0, bonus=STEPS * 9, task_reward=STEPS
            ),
            "has been about 0",
            "9 times the task reward",
        ),
    ],
)
def test_diagnose_run_returns_expected_message_and_suggestion(run, message, suggestion):
    assert any(message in x.message and suggestion in x.suggestion for x in diagnose_run(run)), (
        diagnose_run(run)
    )


def format_diagnostics(run):
    return " ".join(
        f"{diagnostic.message} {diagnostic.suggestion}" for diagnostic in diagnose_run(run)
    )


@pytest.mark.parametrize("episodes_end", [True, False])
def test_diagnose_run_suggests_time_limit_only_if_episodes_never_end(episodes_end):
    text = format_diagnostics(make_report_data({"episodes_end": episodes_end}, episodes=0 * STEPS))
    assert "No training episode" in text and ("TimeLimit" in text) is not episodes_end


@pytest.mark.parametrize(
    "returns",
    [
        np.where(STEPS >= 40_000, 1.0, 0.0) + (STEPS == 3000),
        np.where((STEPS >= 40_000) | (STEPS <= 10_000), 1.0, 0.0),
        np.where(STEPS >= 40_000, 1.0, 0.0) + np.random.default_rng(0).normal(0, 0.05, 100),
    ],
    ids=["early spike", "dip", "noise"],
)
def test_diagnose_run_reports_plateau_start_step(returns):
    assert "since step 40k" in format_diagnostics(
        make_report_data({"first_reward": 1}, mean_return=returns)
    )


@pytest.mark.parametrize(
    ("result", "series", "advice"),
    [
        ({"method": "ppo+recurrent", "first_reward": 1}, {"mean_return": 0 * STEPS}, "recurrent"),
        ({"method": "etd"}, {"states_found": STEPS}, "--method etd"),
        ({"method": "ppo+etd*episodic"}, {"states_found": STEPS}, "--method etd"),
        ({"allowed": {"domain_cells": True}}, {"states_found": STEPS}, "with `--cell`"),
    ],
)
def test_diagnose_run_omits_suggestions_already_in_use(result, series, advice):
    assert advice in format_diagnostics(make_report_data({"first_reward": 1}, **series))
    assert advice not in format_diagnostics(make_report_data(result, **series))


def apply_suggested_settings(component, run):
    """Apply every `--set` that the diagnostics of `run` suggest, and return their names."""
    names = re.findall(r"--set ([\w.]+)", format_diagnostics(run))
    apply_overrides(component, dict.fromkeys(names, 0.01))
    return names


def test_suggested_settings_exist_for_every_method_and_search():
    metadata = inspect_env(EnvFactory.from_env(toy_envs.make_goal_line, {}, 100), {})
    sparse_metadata = inspect_env(EnvFactory.from_env(toy_envs.Corridor, {}, 100), {})
    collapse = 1.0 * (abs(STEPS - 40_000) < 20_000)
    search = make_report_data({"first_reward": 1, "score": 0}, search_score=0 * STEPS)
    suggested_names = set(apply_suggested_settings(SearchConfig(), search))
    for name in (*registry.METHODS, "ppo+rnd", "dqn+rnd+counts", "etd+rnd"):
        for env_metadata in (metadata, sparse_metadata):
            method, _ = factory.build_method(name, env_metadata, RestoreCapability("snapshots"))
            result = {"first_reward": 1, "method": name}
            runs = [make_report_data(result, mean_return=collapse)]
            if any("bonuses." in path for path, _ in iter_settings(method)):
                series = {"mean_return": 0 * STEPS, "bonus": 9 * STEPS, "task_reward": STEPS}
                runs.append(make_report_data(result, **series))
            for run in runs:
                suggested_names.update(apply_suggested_settings(method, run))
    assert suggested_names == set(re.findall(r"--set ([\w.]+)", inspect.getsource(diagnostics)))


def test_suggested_flags_and_methods_exist():
    source = inspect.getsource(diagnostics)
    for name in re.findall(r"--method ([^`]+)", source):
        registry.parse_method_name(name)
    for flag in set(re.findall(r"`(--[a-z-]+)", source)):
        _parse_command(["solve", flag, "1"])


def test_visit_histogram_preserves_counts_when_bins_merge():
    histogram = VisitHistogram(
        StateProjection("position", ("x", "y")), lambda result: result.reward > 0
    )
    for steps, points in enumerate([[[0, 0], [1, 0], [1, 0]], [[1000, 3], [np.nan, 0], [7, 0]]]):
        flags = np.zeros(3, bool)
        histogram.add_steps(
            StepResult({}, np.float32([1, 0, 0]), flags, flags, flags, np.float32(points))
        )
        histogram.flush(10 * steps)
    visits = histogram.get_visit_map()
    assert visits.bin_size[0] == 8
    assert visits.bin_corners.tolist() == [[0, 0], [1000, 3]]
    assert [x.tolist() for x in visits[1:4]] == [[4, 1], [1, 1], [0, 10]]


@pytest.mark.slow
def test_visit_map_uses_environment_coordinates(frozen_lake_run):
    visits = frozen_lake_run[0].visits
    assert sorted(visits.bin_corners.tolist()) == [[x, y] for x in range(4) for y in range(4)]
    assert visits.visit_counts.sum() == frozen_lake_run[0].steps - support.SETUP_STEPS
    assert visits.bin_corners[visits.reward_counts > 0].tolist() == [[3, 3]]


def test_tensorboard_and_callback_match_metrics_file(frozen_lake_run):
    run, callback_records = frozen_lake_run
    [file] = (run.out / "tensorboard").iterdir()
    data, events = file.read_bytes(), []
    while data:
        [size] = struct.unpack_from("<Q", data)
        events.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    logged = [
        (x.step, value.simple_value)
        for x in events
        for value in x.summary.value
        if value.tag == "states_found"
    ]
    records = list(map(json.loads, (run.out / "metrics.jsonl").read_text().splitlines()))
    assert records[-1]["steps"] == run.steps
    assert records == run.history
    assert logged == [(x["steps"], x["states_found"]) for x in records]
    assert logged == [(x["steps"], x["states_found"]) for x in callback_records]


def test_notebook_card_includes_charts_and_escapes_names(frozen_lake_run):
    card = frozen_lake_run[0]._repr_html_()
    assert "Visits" in card
    assert "<img src=x" not in card


@pytest.mark.slow
def test_report_is_self_contained_and_escapes_names(report_html):
    assert all(x.startswith("data:") for x in re.findall(r'(?:src|href)="(.*?)"', report_html))
    assert UNESCAPED_NAME in html.unescape(report_html)
    assert "<img src=x" not in report_html
    assert "&lt;code" not in report_html


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_report_renders_without_overflow_at_desktop_and_mobile_widths(report_html, tmp_path):
    frames = "".join(
        f'<iframe width={x} srcdoc="{html.escape(report_html)}"></iframe>' for x in (1280, 360)
    )
    script = """onload = () => document.body.innerText = JSON.stringify(Array.from(frames, x => ({
        overflow: x.document.documentElement.scrollWidth - x.innerWidth,
        visible: [...x.document.images].filter(i => i.naturalWidth && i.width > 250).map(i => i.alt)
    })))"""
    (harness := tmp_path / "harness.html").write_text(f"{frames}<script>{script}</script>", "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking dump-dom"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    command_line = [
        "chromium",
        *(f"--{x}" for x in flags.split()),
        f"--user-data-dir={tmp_path / 'user'}",
    ]
    dom = subprocess.check_output([*command_line, harness.as_uri()], text=True, timeout=60)
    viewports = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
    assert len(viewports) == 2
    for viewport in viewports:
        assert viewport["overflow"] <= 0
        assert viewport["visible"] == [
            "Return",
            "States found",
            "Bonus against task reward",
            "Visits",
            "Frontier and goals",
            "The policy",
        ]


@pytest.mark.slow
def test_report_combines_interrupted_run_and_search(frozen_lake_run, run_command, tmp_path):
    shutil.copytree(frozen_lake_run[0].out, "cut")
    (tmp_path / "cut" / "result.json").unlink()
    outrider.search("FrozenLake-v1", target_return=1, out="found", progress=False)
    assert run_command("report cut found --no-animate")[0] == 0
    text = (tmp_path / "cut" / "report.html").read_text("utf-8")
    assert "Unfinished" in text
    assert "Search score" in text
    status, _, stderr = run_command("report nowhere")
    assert (status, "nowhere" in stderr) == (2, True)
