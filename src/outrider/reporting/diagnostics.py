"""Diagnostics derived from a run's metrics, each with a suggested next step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from outrider.methods.registry import METHODS, find_specs
from outrider.methods.registry.specs import Spec
from outrider.reporting.report_data import ReportData, format_count

# A metric that is unchanged since this fraction of the steps has plateaued.
_RECENT_START_FRACTION = 0.7
_MAX_DISCOVERY_RATE = 0.4  # new states per step above which states rarely recur
_MIN_REWARD_COUNT = 10
_MAX_BONUS_RATIO = 5  # bonus / task reward above which the bonus dominates


class Diagnostic(NamedTuple):
    message: str
    suggestion: str = ""  # backticks delimit code


def diagnose_run(run: ReportData) -> list[Diagnostic]:
    first_reward_step = run.get_latest("first_reward")
    if run.is_target_met:
        message = f"Target met after {format_count(run.steps)} steps."
        return [Diagnostic(f"{message} {_describe_first_reward(first_reward_step)}".strip())]
    if len(run.metrics) < 2:
        return [Diagnostic("The run is too short to diagnose.", _suggest_more_steps(run))]
    diagnostics = [
        *_diagnose_exploration(run, bool(first_reward_step)),
        *_diagnose_learning(run, first_reward_step),
        *_diagnose_goal_reaching(run),
    ]
    is_searching = {"search_rounds", "search_score", "followed"} & run.metrics[-1].keys()
    if run.get_latest("episodes") == 0 and not is_searching:
        suggestion = (
            "Steps are split across parallel environments: lower `--copies`. "
            f"{_suggest_more_steps(run)}"
        )
        if run.result.get("episodes_end") is False:
            suggestion = "Wrap the environment in a `TimeLimit`, or lower `--episode-limit`."
        diagnostics.append(Diagnostic("No training episode has ended.", suggestion))
    return diagnostics


def _diagnose_exploration(run: ReportData, has_reward: bool) -> Iterator[Diagnostic]:
    steps, state_counts = run.get_series("states_found")
    if not has_reward and run.is_target_met is not None:
        yield Diagnostic(f"No reward in {format_count(run.steps)} steps.")
    if len(steps) < 2:
        return
    middle_index, state_count = (len(steps) - 1) // 2, f"{state_counts.max():,.0f}"
    last_discovery_step, saturation_step = (
        steps[np.argmax(state_counts >= fraction * state_counts.max())] for fraction in (1, 0.98)
    )
    new_state_count = state_counts[-1] - state_counts[middle_index]
    if new_state_count > _MAX_DISCOVERY_RATE * (steps[-1] - steps[middle_index]):
        yield Diagnostic(
            "Nearly every step reaches a new state, so novelty is uninformative.",
            _suggest_cells(run),
        )
    elif saturation_step < _RECENT_START_FRACTION * steps[-1]:
        message = f"No new state since step {format_count(last_discovery_step)}"
        if last_discovery_step >= _RECENT_START_FRACTION * steps[-1]:
            message = f"Almost no new states since step {format_count(saturation_step)}"
        yield Diagnostic(f"{message}: {state_count} states found.", _suggest_coverage_fix(run))
    elif not has_reward:
        yield Diagnostic(
            f"The run is still finding states: {state_count} so far.", _suggest_more_steps(run)
        )


def _diagnose_learning(run: ReportData, first_reward_step: int | None) -> Iterator[Diagnostic]:
    metric_name, label = ("search_score", "score") if run.is_search else ("mean_return", "return")
    steps, values = run.get_series(metric_name)
    if len(steps) < 2 or not (first_reward_step or run.is_target_met is None):
        return
    reward_count = int(run.visits.reward_counts.sum()) if run.visits and not run.is_search else 0
    recent_start_step = _RECENT_START_FRACTION * steps[-1]
    is_first_reward_recent = (first_reward_step or 0) >= recent_start_step
    if 0 < reward_count < _MIN_REWARD_COUNT and not is_first_reward_recent:
        yield Diagnostic(
            f"Only {reward_count} of {format_count(run.steps)} steps were rewarded: "
            "too few to learn from.",
            _suggest_exploration(run),
        )
        return
    first_reward_note = _describe_first_reward(first_reward_step)
    is_recent = steps >= recent_start_step
    recent_median, value_range = np.median(values[is_recent]), np.ptp(values)
    plateau_index = _find_plateau_start(values, values[is_recent])
    plateau_step = steps[plateau_index]
    # Use the best segment's median, because the best single value is biased upward by noise.
    peak = max(np.median(segment) for segment in np.array_split(values, min(8, len(values))))
    initial_median = np.median(values[: 1 + len(values) // 8])
    if peak - recent_median > 0.5 * value_range and peak > initial_median:
        yield Diagnostic(
            f"{first_reward_note}The training return rose to {peak:.3g}, "
            f"and fell back to {recent_median:.3g}.",
            _suggest_stable_learning(run),
        )
    elif is_first_reward_recent or (plateau_index > 0 and plateau_step / 0.9 >= recent_start_step):
        recent_values = values[-max(is_recent.sum(), 2) :]
        earlier_median, later_median = map(np.median, np.array_split(recent_values, 2))
        trend = "is still rising" if later_median > earlier_median else "has not converged"
        yield Diagnostic(
            f"{first_reward_note}The {label} {trend}, at {values[-1]:.3g}.",
            _suggest_more_steps(run),
        )
    else:
        yield Diagnostic(
            f"{first_reward_note}The {label} has been about {recent_median:.3g} "
            f"since step {format_count(plateau_step)}.",
            _suggest_plateau_fix(run),
        )


def _diagnose_goal_reaching(run: ReportData) -> Iterator[Diagnostic]:
    attempts, successes = (run.get_series(name)[1] for name in ("trips", "arrivals"))
    attempts = attempts[len(attempts) // 2 :].sum()
    successes = successes[len(successes) // 2 :].sum()
    if attempts >= 20 and successes < 0.1 * attempts:
        yield Diagnostic(
            f"Only {successes / attempts:.0%} of recent goal attempts reached their goal.",
            "Keep only coordinates that the actions control in the `--goal` function."
            if _is_allowed(run, "domain_goals")
            else "Use `--goal` to provide coordinates that the actions control.",
        )


def _describe_first_reward(step: int | None) -> str:
    return f"The first reward came at step {format_count(step)}. " if step else ""


def _suggest_more_steps(run: ReportData) -> str:
    return f"Run `outrider resume RUN` with `--steps {2 * max(run.steps, 5000)}`."


def _suggest_stable_learning(run: ReportData) -> str:
    spec = METHODS.get(run.result.get("method", "").lower().strip())
    if spec and not spec.has_learning_rate:
        return "The best policy was kept."
    return "The best policy was kept. For more stable learning, lower `--set learning_rate`."


def _suggest_coverage_fix(run: ReportData) -> str:
    suggestion = "add it to the observation or pass `--cell`"
    if _is_allowed(run, "domain_cells"):
        suggestion = "add it to the `--cell` function"
    hidden_state_advice = (
        "Inspect the frontier of the visit map. If progress there depends on unobserved state, "
        f"such as holding a key, {suggestion}. Check that the episode time limit allows further "
        "progress."
    )
    if _returns_to_rare_states(run):
        return hidden_state_advice
    return f"Try `--method auto`, which returns to rarely visited states. {hidden_state_advice}"


def _suggest_plateau_fix(run: ReportData) -> str:
    if run.is_search:
        return "Select rarely visited cells more often: `--set frontier.greed=0.2`."
    bonus, task_reward = (run.get_series(name)[1][-10:].sum() for name in ("bonus", "task_reward"))
    if bonus > _MAX_BONUS_RATIO * task_reward > 0:
        return (
            f"The bonus is {bonus / task_reward:.0f} times the task reward and may dominate it. "
            "Lower the weight of each bonus, as in `--set bonuses.0.weight=0.01`."
        )
    is_recurrent = any(spec.is_recurrent for spec in _get_specs(run))
    recurrence_advice = "" if is_recurrent else ", or need recurrence: `--method ppo+recurrent`"
    target_advice = "" if run.is_target_met is None else " Check that the target can be reached."
    return f"The policy may have converged to a local optimum{recurrence_advice}.{target_advice}"


def _suggest_cells(run: ReportData) -> str:
    if _is_allowed(run, "domain_cells"):
        return "Make the `--cell` function coarser."
    learns_distance = any(spec.learns_distance for spec in _get_specs(run))
    distance_advice = ", or use a learned distance: `--method etd`"
    if run.is_search or learns_distance:
        distance_advice = ""
    return (
        "The observation may contain noise or a time counter. Define the state abstraction with "
        f"`--cell`{distance_advice}."
    )


def _suggest_exploration(run: ReportData) -> str:
    if _returns_to_rare_states(run):
        return _suggest_more_steps(run)
    has_bonus = run.get_series("bonus")[1].any()
    bonus_advice = "" if has_bonus else "a bonus, as in `--method ppo+episodic*counts`, or "
    return f"Try {bonus_advice}`--method go-explore`, which learns from a single success."


def _get_specs(run: ReportData) -> list[Spec]:
    return find_specs(run.result.get("method", ""))


def _returns_to_rare_states(run: ReportData) -> bool:
    return run.is_search or any(spec.returns_to_rare_states for spec in _get_specs(run))


def _is_allowed(run: ReportData, name: str) -> bool:
    return bool(run.result.get("allowed", {}).get(name))


def _find_plateau_start(values: np.ndarray, recent_values: np.ndarray) -> int:
    """Return the index from which the running median stays near the median of `recent_values`."""
    half_width = min(2, len(values) // 8)
    windows = sliding_window_view(np.pad(values, half_width, "edge"), 2 * half_width + 1)
    smoothed = np.median(windows, -1)
    noise = np.median(np.abs(np.diff(recent_values))) if len(recent_values) > 4 else 0.0
    tolerance = max(0.05 * np.ptp(smoothed), 2 * noise)
    outlier_indices = np.flatnonzero(np.abs(smoothed - np.median(recent_values))[:-1] > tolerance)
    return int(outlier_indices[-1]) + 1 if outlier_indices.size else 0
