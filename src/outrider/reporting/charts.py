"""Report charts. Each is a separate SVG image, so that narrow screens show them in one column."""

import base64
import io
from collections.abc import Iterator
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from outrider.reporting.report_data import ReportData, format_count
from outrider.storage.visit_map import VisitMap

_MAX_CURVE_POINTS = 400
_FRONTIER_FRACTION = 0.05  # the most recently discovered fraction of the bins
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # labels contain user-provided text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
}
_COUNT_FORMATTER = ticker.FuncFormatter(lambda value, _: format_count(value))


class Chart(NamedTuple):
    title: str
    image_uri: str  # data URI
    caption: str = ""


def plot_run(run: ReportData) -> list[Chart]:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        return [*_plot_curves(run), *(_plot_visit_maps(run.visits) if run.visits else ())]


def plot_comparison(groups: dict[str, list[ReportData]], title_suffix: str) -> list[Chart]:
    """Plot the median and the min-max range of each group's runs."""
    charts = []
    for metric_title, name in (("Return", "mean_return"), ("States found", "states_found")):
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            axes = _create_axes()
            for index, (label, runs) in enumerate(groups.items()):
                if series := [pair for run in runs if (pair := run.get_series(name))[0].size]:
                    _plot_median_and_range(axes, series, label, f"C{index}")
            if axes.lines:
                charts.append(Chart(f"{metric_title}{title_suffix}", _render_step_chart(axes)))
    return charts


def to_data_uri(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _plot_curves(run: ReportData) -> Iterator[Chart]:
    return_labels = {"mean_return": "training episodes", "best_return": "best policy"}
    for title, labels, caption in (
        ("Return", {**return_labels, "search_score": "search score"}, ""),
        ("States found", {"states_found": "states"}, ""),
        (
            "Bonus against task reward",
            {"task_reward": "task", "bonus": "bonus"},
            "Mean magnitude per step, with the learner's weights.",
        ),
    ):
        if "bonus" in labels and not run.get_series("bonus")[1].any():
            continue
        axes = _create_axes()
        for name, label in labels.items():
            steps, values = run.get_series(name)
            if steps.size:
                indices = np.unique(np.linspace(0, len(steps) - 1, _MAX_CURVE_POINTS).astype(int))
                axes.plot(
                    steps[indices], values[indices], ".-" if len(indices) < 20 else "-", label=label
                )
        if axes.lines:
            if first_reward_step := run.get_latest("first_reward"):
                axes.axvline(first_reward_step, color="0.4", ls=":", label="first reward")
            yield Chart(title, _render_step_chart(axes), caption)


def _plot_median_and_range(
    axes: Axes, series: list[tuple[np.ndarray, np.ndarray]], label: str, color: str
) -> None:
    """Plot from the first step at which all runs have a value. Ended runs keep their last value."""
    grid = np.linspace(
        max(steps[0] for steps, _ in series), max(steps[-1] for steps, _ in series), 100
    )
    low, median, high = np.quantile([np.interp(grid, *pair) for pair in series], [0, 0.5, 1], 0)
    axes.plot(grid, median, color=color, label=label, marker="." if grid[0] == grid[-1] else "")
    axes.fill_between(grid, low, high, color=color, alpha=0.15, lw=0)


def _plot_visit_maps(visits: VisitMap) -> Iterator[Chart]:
    if not len(visits.visit_counts):
        return
    note = " No coordinates are known, so this is a projection." if visits.is_projected else ""
    norm: Normalize = LogNorm(1, max(10, visits.visit_counts.max()))
    axes, centers = _plot_heatmap(visits, visits.visit_counts, norm, "viridis")
    if 0 < (is_rewarded := visits.reward_counts > 0).mean() < 0.5:
        axes.plot(
            *centers[is_rewarded].T, "*", color="orangered", ms=8, mec="w", mew=0.4, label="reward"
        )
    yield Chart("Visits", _render_svg(axes), f"White bins were never visited.{note}")

    norm = Normalize(0, max(visits.first_visit_steps.max(), 1))
    axes, centers = _plot_heatmap(visits, visits.first_visit_steps, norm, "Blues")
    frontier_size = 1 + min(int(_FRONTIER_FRACTION * len(centers)), 60)
    frontier_indices = np.argsort(visits.first_visit_steps, kind="stable")[-frontier_size:]
    if len(visits.goals):
        axes.plot(*visits.goals.T, "x", color="black", ms=4, mew=0.7, label="latest goals")
    axes.plot(
        *centers[frontier_indices].T, "o", mec="darkorange", mfc="none", ms=5, label="frontier"
    )
    caption = "The step of each bin's first visit. The frontier is the most recently found bins."
    yield Chart("Frontier and goals", _render_svg(axes), caption)


def _plot_heatmap(
    visits: VisitMap, values: np.ndarray, norm: Normalize, colormap_name: str
) -> tuple[Axes, np.ndarray]:
    """Plot `values` per bin, and return (axes, bin centers).

    If the states lie on a lattice, the bins are enlarged to its spacing.
    """
    low = visits.bin_corners.min(0)
    bin_indices = np.rint((visits.bin_corners - low) / visits.bin_size).astype(int)
    gaps = [np.diff(np.unique(column)) for column in bin_indices.T]
    pixels_per_bin = np.array([np.ceil(np.median(gap)) if gap.size else 1 for gap in gaps], int)
    pixels_per_bin = np.minimum(pixels_per_bin, 3) if visits.is_projected else pixels_per_bin
    image = np.full(bin_indices.max(0) + pixels_per_bin, np.nan)
    for offset in np.ndindex(*pixels_per_bin):
        image[tuple((bin_indices + offset).T)] = values
    start = low - (pixels_per_bin > 1) * pixels_per_bin * visits.bin_size / 2
    end = start + image.shape * visits.bin_size
    colormap = matplotlib.colormaps[colormap_name]
    if colormap_name == "Blues":  # its lightest shades are too close to the white background
        colormap = matplotlib.colors.ListedColormap(colormap(np.linspace(0.2, 1, 64)))
    axes, extent = _create_axes(3.4), (start[0], end[0], start[1], end[1])
    heatmap = axes.imshow(
        image.T, colormap, norm, aspect="auto", interpolation="none", origin="lower", extent=extent
    )
    axes.figure.colorbar(heatmap, format=_COUNT_FORMATTER).minorticks_off()
    axes.set(xlabel=visits.axis_labels[0], ylabel=visits.axis_labels[1])
    axes.use_sticky_edges = False
    axes.margins(0.03)
    for axis, points in zip((axes.xaxis, axes.yaxis), visits.bin_corners.T, strict=True):
        is_integer = bool((points % 1 == 0).all())
        axis.set_major_locator(ticker.MaxNLocator(5, integer=is_integer, min_n_ticks=1))
    if visits.is_y_inverted:
        axes.invert_yaxis()
    return axes, visits.bin_corners + (pixels_per_bin == 1) * visits.bin_size / 2


def _create_axes(height: float = 2.7) -> Axes:
    return Figure(figsize=(4.2, height), layout="constrained").subplots()


def _render_step_chart(axes: Axes) -> str:
    axes.set(xlabel="steps", xlim=(0, None))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_COUNT_FORMATTER)
    return _render_svg(axes)


def _render_svg(axes: Axes) -> str:
    figure, buffer = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    if lines := list(axes.lines):
        # Pass the labels explicitly: Matplotlib otherwise omits those with a leading underscore.
        labels = [str(line.get_label()) for line in lines]
        column_count = 2 if len(lines) > 3 or len("".join(labels)) > 45 else 3
        figure.legend(lines, labels, loc="outside upper left", ncols=column_count, columnspacing=1)
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return to_data_uri("svg+xml", buffer.getvalue())
