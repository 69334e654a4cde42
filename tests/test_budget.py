"""`seconds` bounds the whole call. Environments advance a simulated clock instead of sleeping."""

import json
import time
import tomllib

import pytest
import support
from fixture_envs import LineEnv
from gymnasium.wrappers import TimeLimit
from toy_envs import ConstantEnv

import outrider
from outrider.evaluation.episodes import EvaluationResult
from outrider.evaluation.scorer import Scorer
from outrider.evaluation.target import Target


class SimulatedClock:
    """Scales real time by 0.001, so that results do not depend on the machine's speed."""

    def __init__(self):
        self.offset, self._get_real_time = 0.0, time.perf_counter

    def __call__(self):
        return self.offset + self._get_real_time() / 1000


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", simulated_clock := SimulatedClock())
    return simulated_clock


def make_slow_env(
    clock, construction_seconds=0.0, reset_seconds=0.0, step_seconds=1e-3, base=LineEnv
):
    class SlowEnv(base):
        instance_count = step_count_total = 0

        def __init__(self):
            clock.offset += construction_seconds
            SlowEnv.instance_count += 1

        def reset(self, **kwargs):
            clock.offset += reset_seconds
            return super().reset(**kwargs)

        def step(self, action):
            clock.offset += step_seconds
            SlowEnv.step_count_total += 1
            return super().step(action)

    return SlowEnv


def solve_quietly(env, **arguments):
    return outrider.solve(env, **{"method": "ppo", "workers": 1, "progress": False, **arguments})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("costs", "seconds", "cost_class"),
    [
        ({"construction_seconds": 0.5, "step_seconds": 2e-3}, 30, "medium"),
        ({"construction_seconds": 2.0}, 30, "slow"),
        ({"construction_seconds": 20.0}, 30, "very_slow"),
        ({"reset_seconds": 1.0}, 200, "slow"),
        ({"step_seconds": 0.05}, 100, "slow"),
        ({"step_seconds": 1.0}, 60, "very_slow"),
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["ppo", "auto"])
def test_seconds_bounds_solve_with_slow_construction_reset_or_step(
    costs, seconds, cost_class, method, clock, output_directory
):
    env, start_time = make_slow_env(clock, **costs), clock()
    run = solve_quietly(env, method=method, seconds=seconds, target_return=2, out=output_directory)
    assert 0.7 * seconds <= clock() - start_time <= 1.1 * seconds + 5
    assert (run.stopped_by, run.solved) == ("seconds", False)
    assert run.steps + run.evaluation_steps == pytest.approx(env.step_count_total, abs=4)
    assert (
        tomllib.loads((output_directory / "settings.toml").read_text())["simulator_cost"]
        == cost_class
    )
    resumed = outrider.resume(
        output_directory, env=env, steps=run.steps + 1, workers=1, progress=False
    )
    assert resumed.steps > run.steps


def test_seconds_bounds_search(clock):
    env, start_time = make_slow_env(clock, step_seconds=0.1), clock()
    result = outrider.search(env, seconds=60, target_return=2, workers=1, progress=False)
    assert clock() - start_time <= 71 and result.score == 1
    assert result.steps + result.evaluation_steps == env.step_count_total


@pytest.mark.slow
def test_evaluation_fits_episode_count_to_quarter_of_budget(clock):
    base = make_slow_env(clock, step_seconds=1.5e-3, base=ConstantEnv)
    run = solve_quietly(lambda: TimeLimit(base(), 200), seconds=60)
    assert 10 <= run.evaluation.episodes < 100
    assert 1.5e-3 * run.evaluation_steps <= run.seconds / 4


@pytest.mark.slow
def test_long_greedy_episodes_abort_no_validation(clock, monkeypatch):
    class RepeatActionEnv(ConstantEnv):
        """Ends when the action changes, so only a greedy policy reaches the time limit."""

        def reset(self, **kwargs):
            self.actions = set()
            return super().reset(**kwargs)

        def step(self, action):
            self.actions.add(int(action))
            return super().step(action)[0], 0.0, len(self.actions) > 1, False, {}

    def record_validation(*arguments):
        validations.append(run_validation(*arguments))
        return validations[-1]

    validations, run_validation = [], Scorer.run_validation
    monkeypatch.setattr(Scorer, "run_validation", record_validation)
    base = make_slow_env(clock, step_seconds=1.5e-3, base=RepeatActionEnv)
    solve_quietly(lambda: TimeLimit(base(), 200), seconds=60, steps=12_000)
    assert len(validations) > 1 and all(validations)


@pytest.mark.slow
def test_run_without_time_for_ten_episodes_is_unsolved_with_note(clock, output_directory):
    base = make_slow_env(clock, base=ConstantEnv)
    run = solve_quietly(
        lambda: TimeLimit(base(), 100_000), seconds=10, target_return=0, out=output_directory
    )
    assert run.solved is False and run.seconds <= 16
    assert "no time for an evaluation" in run.notes[-1] and "no time" in str(run)
    result = json.loads((output_directory / "result.json").read_text(), parse_constant=pytest.fail)
    assert result["evaluation"]["episodes"] == 0
    assert "Target missed" in outrider.report(output_directory, animate=False).read_text()


@pytest.mark.slow
def test_cost_class_can_be_set_and_does_not_depend_on_the_budget(clock, tmp_path):
    slow_env = make_slow_env(clock, construction_seconds=1.0)
    solve_quietly(slow_env, steps=2000, seconds=1000, out=tmp_path / "measured")
    assert slow_env.instance_count <= 6
    solve_quietly(LineEnv, steps=2000, settings={"simulator_cost": "slow"}, out=tmp_path / "given")
    states = [support.load_training_state(tmp_path / name) for name in ("measured", "given")]
    assert all((states[0][name] == states[1][name]).all() for name in states[0])


def test_construction_exceeding_budget_raises(clock):
    with pytest.raises(outrider.OutriderError, match="before the environment was set up"):
        solve_quietly(make_slow_env(clock, construction_seconds=100.0), seconds=10)


@pytest.mark.parametrize(("arguments", "expected"), [({}, 10), ({"eval_episodes": 37}, 37)])
def test_evaluation_stops_early_on_clear_miss_unless_eval_episodes_is_set(arguments, expected):
    assert support.solve(LineEnv, target_return=50, **arguments).evaluation.episodes == expected


@pytest.mark.slow
def test_eval_episodes_sets_episode_count_of_solved_run(run_command):
    command_line = "solve CartPole-v1 --method ppo --target-return 5 --eval-episodes 7 --json"
    result = json.loads(run_command(command_line)[1])
    assert (result["solved"], result["evaluation"]["episodes"]) == (True, 7)


def test_margin_widens_with_fewer_episodes():
    target = Target(None, 0.9)
    assert target.is_met(EvaluationResult(0.0, 0.0, 0.9, 1.0, 100), episode_fraction=1.0)
    assert not target.is_met(EvaluationResult(0.0, 0.0, 0.9, 1.0, 10), episode_fraction=0.1)
    assert target.is_met(EvaluationResult(0.0, 0.0, 1.0, 1.0, 10), episode_fraction=0.1)
    assert not Target(10.0, None).is_met(
        EvaluationResult(10.5, 1.0, 0.0, 1.0, 10), episode_fraction=0.1
    )


def test_low_target_is_not_clearly_missed_after_ten_zero_return_episodes():
    zero_return_result = EvaluationResult(0.0, 0.0, 0.0, 1.0, 10)
    assert not Target(0.1, None).is_clearly_missed(
        zero_return_result, max_episode_return=1.0, standard_errors=3
    )
    assert Target(0.9, None).is_clearly_missed(
        zero_return_result, max_episode_return=1.0, standard_errors=3
    )


def test_long_evaluation_shows_progress(monkeypatch, capsys, output_directory):
    support.solve(LineEnv, out=output_directory)
    monkeypatch.setattr("outrider.runner.progress._EVALUATION_SECONDS", 0.0)
    outrider.evaluate(output_directory, env=LineEnv, episodes=20)
    assert "evaluating: episodes 0 of 20" in capsys.readouterr().err


@pytest.mark.slow
def test_copies_overrides_num_envs_of_very_slow_simulator(clock, output_directory):
    solve_quietly(
        make_slow_env(clock, construction_seconds=5.0), steps=1000, copies=2, out=output_directory
    )
    settings = tomllib.loads((output_directory / "settings.toml").read_text())
    assert (settings["isolation"], settings["agent"]["num_envs"]) == ("none", 2)
