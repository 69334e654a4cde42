"""The figure of a claim: each experiment's learning curve and its first seed's visit map."""

import math
import textwrap

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure, SubFigure

from outrider.reproductions.claim import Claim, ExperimentConfig, ExperimentResult


def draw_figure(
    claim: Claim, experiments: list[ExperimentConfig], results: list[ExperimentResult]
) -> Figure:
    runs = {
        experiment.name: [result for result in results if result.arm == experiment.name]
        for experiment in experiments
    }
    visit_maps = {
        name: np.array(group[0].visits) for name, group in runs.items() if group[0].visits
    }
    is_wide = any(len(visits) > 2 * visits.shape[1] for visits in visit_maps.values())
    column_count = 1 if is_wide else (3 if len(visit_maps) > 4 else len(visit_maps) or 1)
    height = math.ceil(len(visit_maps) / column_count) * (1.7 if is_wide else 2.6)
    width = max(9, 2 + 2.5 * len({experiment.panel for experiment in experiments}))
    figure = Figure(figsize=(width, 4 + height), layout="constrained")
    figure.suptitle(textwrap.fill(claim.statement, 110), fontsize=10)
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=[3.6, height or 0.01]).flat
    _draw_panels(top, claim, experiments, runs)
    if visit_maps:
        _draw_visit_maps(bottom, visit_maps, column_count, claim.is_y_axis_up)
    return figure


def _draw_panels(
    figure: SubFigure,
    claim: Claim,
    experiments: list[ExperimentConfig],
    runs: dict[str, list[ExperimentResult]],
) -> None:
    titles = list(dict.fromkeys(experiment.panel for experiment in experiments))
    labels = list(dict.fromkeys(experiment.series or experiment.name for experiment in experiments))
    groups: dict[tuple[str, str], list[list[ExperimentResult]]] = {}  # by panel and label
    for experiment in experiments:
        key = experiment.panel, experiment.series or experiment.name
        groups.setdefault(key, []).append(runs[experiment.name])
    # Runs with a single point have no curve to draw.
    has_single_points = all(len(result.steps) == 1 for group in runs.values() for result in group)
    should_draw_markers = has_single_points and len(groups) == len(experiments)
    grid = figure.subplots(1, len(titles), squeeze=False)[0]
    for axes, title in zip(grid, titles, strict=True):
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        for index, label in enumerate(labels):
            if (title, label) not in groups:
                continue
            if should_draw_markers:
                values = [result.final_value for result in groups[title, label][0]]
                axes.plot([index] * len(values), values, "o", c=f"C{index}", alpha=0.7, label=label)
                axes.set(xticks=[], xlim=(-0.5, len(labels) - 0.5))
            else:
                _draw_curve(axes, groups[title, label], label, f"C{index}")
        if not should_draw_markers:
            axes.set(xlabel=claim.x_label, xlim=(0, None))
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    grid[0].set_ylabel(claim.metric_label)
    grid[-1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def _draw_curve(axes: Axes, groups: list[list[ExperimentResult]], label: str, color: str) -> None:
    """Plot the mean and the range over seeds, or one marker per run if runs have a single point."""
    steps = np.hstack([[result.steps for result in group] for group in groups])
    curves = np.hstack([[result.curve for result in group] for group in groups])
    if curves.shape[1] == 1:
        axes.plot(steps, curves, "o", color=color, alpha=0.7, label=label)
        return
    axes.plot(steps[0], curves.mean(0), color=color, label=label)
    axes.fill_between(steps[0], curves.min(0), curves.max(0), color=color, alpha=0.15, lw=0)


def _draw_visit_maps(
    figure: SubFigure, visit_maps: dict[str, np.ndarray], column_count: int, is_y_axis_up: bool
) -> None:
    shape = np.max([visits.shape for visits in visit_maps.values()], 0)
    color_norm = LogNorm(1, max(2, *(visits.max() for visits in visit_maps.values())))
    grid = figure.subplots(
        math.ceil(len(visit_maps) / column_count), column_count, squeeze=False
    ).ravel()
    for axes, (name, visits) in zip(grid, visit_maps.items(), strict=False):
        padded = np.pad(visits, [(0, padding) for padding in shape - visits.shape])
        origin = "lower" if is_y_axis_up else "upper"
        image = axes.imshow(padded.T, norm=color_norm, origin=origin, interpolation="nearest")
        axes.set_aspect("auto" if column_count == 1 else "equal")
        axes.set_title(name, fontsize=10)
        axes.set(yticks=[], **({} if is_y_axis_up else {"xticks": []}))
    for axes in grid[len(visit_maps) :]:
        axes.set_axis_off()
    figure.colorbar(image, ax=grid, label="visits of the first seed", shrink=0.8)
