"""The scoreboard's tasks, scheduling, stored results and page. Stubs replace the training."""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from outrider.envs.factory import EnvFactory

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    names = ("run_results", "scoreboard", "scoreboard_page", "task_runner", "tasks")
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


@pytest.fixture
def harness(modules, monkeypatch, tmp_path):
    """Runs the command with solvers that need `solve_seconds[name]`, or 1,000 s by default."""
    state = SimpleNamespace(solve_seconds={}, calls=[], path=tmp_path / "runs.json", commit="a")

    def run_stub(solver, _, seed, cap):
        seconds = state.solve_seconds.get(solver, 1000)
        if isinstance(seconds, BaseException):
            raise seconds
        state.calls.append((solver, seed, cap))
        return {"solved": seconds <= cap, "seconds": min(seconds, cap), "steps": 100}

    def run_command(command):
        state.calls.clear()
        return modules.scoreboard.main([*command.split(), f"--json={state.path}"])

    runner = modules.task_runner
    baseline_runner = SimpleNamespace(run=run_stub, site_packages=tmp_path)
    monkeypatch.setattr(runner, "BaselineRunner", lambda *_: baseline_runner)
    monkeypatch.setattr(runner, "run_outrider", lambda *args: run_stub("outrider", *args))
    monkeypatch.setattr(runner, "get_commit", lambda: state.commit)
    state.run_command = run_command
    state.render_page = lambda: modules.scoreboard_page.render_page(
        modules.run_results.RunStore(state.path)
    )
    return state


def test_page_matches_stored_results(modules):
    page = modules.scoreboard_page
    store = modules.run_results.RunStore(page.RESULTS_PATH)
    assert page.render_page(store) == page.PAGE_PATH.read_text("utf-8")


def test_third_of_each_family_is_held_out(modules):
    tasks = modules.tasks
    assert sum(len(family.tasks) for family in tasks.FAMILIES.values()) == len(
        tasks.SCOREBOARD_TASKS
    )
    assert len(tasks.SCOREBOARD_TASKS) >= 40
    for family in tasks.FAMILIES.values():
        assert len(family.held_out_names) == round(len(family.tasks) / 3)
    held_out_envs = {tasks.SCOREBOARD_TASKS[name].env for name in tasks.HELD_OUT_NAMES}
    assert held_out_envs.isdisjoint(task.env for task in tasks.RACE_TASKS.values())


def test_held_out_tasks_need_flag(modules, capsys):
    parse_arguments = modules.scoreboard.parse_arguments
    assert modules.tasks.HELD_OUT_NAMES.isdisjoint(parse_arguments([]).tasks)
    assert "swimmer" not in parse_arguments(["--families", "control"]).tasks
    assert "swimmer" in parse_arguments(["--families", "control", "--held-out"]).tasks
    with pytest.raises(SystemExit):
        parse_arguments(["swimmer"])
    assert "swimmer is held out" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--seeds 0", "--cap nan", "--solvers sb3-maskable-ppo"])
def test_invalid_flags_are_rejected(harness, flags):
    with pytest.raises(SystemExit):
        harness.run_command(f"hopper {flags}")
    assert not harness.path.exists()


@pytest.mark.parametrize(("outrider_seconds", "expected_seeds"), [(10, [0]), (40, [0, 1, 2])])
def test_fastest_baseline_gets_more_seeds_only_if_ratio_is_close(
    harness, outrider_seconds, expected_seeds
):
    harness.solve_seconds = {"outrider": outrider_seconds, "sbx-ppo": 80}
    harness.run_command("hopper --baseline-count 3")
    assert [seed for name, seed, _ in harness.calls if name == "sbx-ppo"] == expected_seeds
    other_calls = [call for call in harness.calls if call[0] not in harness.solve_seconds]
    assert other_calls == [("sbx-ppo-parallel", 0, 120), ("sb3-ppo", 0, 80)]


def test_interrupted_command_continues(harness):
    harness.solve_seconds = {"outrider": 10, "sbx-ppo": KeyboardInterrupt()}
    assert harness.run_command("hopper --baseline-count 2") == 130
    runs = json.loads(harness.path.read_text())["runs"]
    assert len(runs) == 4
    assert all(run["cpu"] and run["cores"] and run["commit"] == "a" for run in runs)
    assert "jax" in runs[0]["versions"]
    harness.solve_seconds["sbx-ppo"] = 100
    assert harness.run_command("hopper --baseline-count 2") == 0
    assert harness.calls == [("sbx-ppo", 0, 120)]


def test_stored_run_is_replaced_only_for_higher_cap_or_other_commit(harness):
    command = "hopper --seeds 1 --solvers outrider"
    harness.solve_seconds = {"outrider": 50}
    for flags, commit, expected_run_count in [
        ("--cap 20", "a", 1),
        ("--cap 10", "a", 0),
        ("", "a", 1),
        ("--rerun", "a", 0),
        ("", "b", 0),
        ("--rerun", "b", 1),
    ]:
        harness.commit = commit
        harness.run_command(f"{command} {flags}")
        assert len(harness.calls) == expected_run_count, (flags, commit)
    assert [run["commit"] for run in json.loads(harness.path.read_text())["runs"]] == ["b"]


def test_crashed_run_fails_command_and_is_not_stored(harness, modules):
    harness.solve_seconds = {"outrider": modules.task_runner.BenchmarkProcessError("status 2")}
    assert harness.run_command("hopper --solvers outrider") == 1
    assert not harness.path.exists()


def test_page_shows_bounds_and_missing_runs(harness):
    harness.solve_seconds = {"outrider": 10, "sbx-ppo-parallel": 20}
    harness.run_command("hopper --baseline-count 1")
    harness.solve_seconds = {"outrider": 10}
    harness.run_command("walker --baseline-count 1 --max-ratio 8")
    harness.run_command("double-pendulum --solvers outrider")
    harness.solve_seconds = {}
    harness.run_command("ant --baseline-count 1")
    page = harness.render_page()
    assert "| 7 | 4 | 3 | 3 | >4.0x (n = 2) |" in page  # sqrt(2 * 8)
    assert "| 2,500 | 120 | 3 of 3 | 10.0 | 20.0 (sbx-ppo-parallel) | 2.0x |" in page
    assert "| 1,900 | 300 | 3 of 3 | 10.0 | >80.0 (none solved) | >8.0x |" in page
    assert "| 2,300 | 300 | 0 of 3 | >300.0 | >300.0 (none solved) | - |" in page
    assert "| 9,100 | 60 | 3 of 3 | 10.0 | not run | - |" in page
    assert "| 4,000 | 300 | - | not run | not run | - |" in page


def test_baseline_that_was_stopped_early_bounds_ratio(harness):
    harness.solve_seconds = {"outrider": 10, "sbx-ppo": 100}
    harness.run_command("hopper --solvers outrider sb3-ppo --cap 50")
    harness.run_command("hopper --solvers sbx-ppo")
    assert "| >5.0x |" in harness.render_page()


@pytest.mark.slow
@pytest.mark.parametrize("shard_index", range(2))  # a Meta-World task takes seconds to construct
@pytest.mark.parametrize(
    ("family", "package"),
    [
        ("control", "mujoco"),
        ("memory", "popgym"),
        ("instructions", "minigrid"),
        ("goals", "gymnasium_robotics"),
        ("manipulation", "metaworld"),
        ("grids", "minigrid"),
        ("arcade", "minatar"),
        ("bsuite", "bsuite"),
    ],
)
def test_tasks_construct_and_step(modules, family, package, shard_index):
    pytest.importorskip(package)
    for name, task in list(modules.tasks.FAMILIES[family].tasks.items())[shard_index::2]:
        with EnvFactory.from_env(task.env, {}, None).make_env() as env:
            observation, _ = env.reset(seed=100)
            assert observation is not None
            if name not in modules.tasks.HELD_OUT_NAMES:
                assert float(env.step(env.action_space.sample())[1]) < float("inf")
