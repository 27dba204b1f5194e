"""The report's charts, as SVG data URLs. They hold no text of the user's: titles and legends are in the page."""

import base64
import io
from collections.abc import Sequence
from typing import cast

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

Curve = Sequence[Sequence[float]]  # steps, values
_MOST_POINTS = 200


def palette(count: int) -> list[str]:
    """A colour for each setting."""
    shades = colormaps["tab10"](range(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))
    return [colors.to_hex(shade) for shade in shades]


def chart(curves: dict[str, list[Curve]], levels: dict[float, str], is_share: bool) -> str:
    """Logged values against steps.

    :param curves: by colour, the runs of one setting. Their mean is a line, and their range a band
    :param levels: the colour of a dashed line at each of these heights
    :param is_share: the values lie from 0 to 1, and the axis should show no others
    """
    axes = _axes("steps")
    shade = min(0.15, 0.4 / len(curves))  # or many bands would hide the lines
    for color, runs in curves.items():
        first, last = min(run[0][0] for run in runs), max(run[0][-1] for run in runs)
        steps = np.linspace(first, last, _MOST_POINTS) if len(runs) > 1 else np.array(runs[0][0])
        values = np.array([np.interp(steps, run[0], run[1]) for run in runs])
        axes.plot(steps, values.mean(axis=0), color=color, linewidth=1.5, marker="." if first == last else "")
        if len(runs) > 1:
            axes.fill_between(steps, values.min(axis=0), values.max(axis=0), color=color, alpha=shade, linewidth=0)
    for level, color in levels.items():
        axes.axhline(level, color=color, linestyle="--", linewidth=1)
    if is_share:
        top = max(max(run[1]) for runs in curves.values() for run in runs) or 1.0
        axes.set_ylim(-0.03 * top, 1.05 * top)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _as_url(axes)


def spread_chart(costs: dict[str, list[list[float]]], levels: dict[float, str]) -> str:
    """The share of episodes that cost more than each value.

    :param costs: by colour, the episodes' costs with deterministic actions (solid) and with sampled ones (dotted)
    :param levels: the colour of a dashed line at each of these costs
    """
    axes = _axes("cost of an episode", "episodes above it")
    for color, kinds in costs.items():
        for values, style in zip(kinds, "-:"):
            steps = np.sort([min(values), *values])
            axes.step(steps, np.linspace(1, 0, len(steps)), style, where="post", color=color, linewidth=1.5)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _as_url(axes, levels)


def trade_off_chart(points: dict[str, np.ndarray], lines: list[list[str]], levels: dict[float, str]) -> str:
    """Return against cost.

    :param points: by colour, a row of cost and return for each run of one setting
    :param lines: the colours whose means each line joins, in order
    :param levels: the colour of a dashed line at each of these costs
    """
    axes = _axes("mean cost of an episode", "return")
    for line in lines:
        axes.plot(*np.transpose([points[color].mean(axis=0) for color in line]), color="gray", linewidth=1)
    for color, runs in points.items():
        axes.plot(*runs.T, ".", color=color, alpha=0.5)
        axes.plot(*runs.mean(axis=0), "o", color=color, markeredgecolor="black")
    return _as_url(axes, levels)


def _axes(x_label: str, y_label: str = "") -> Axes:
    left = 0.17 if y_label else 0.13
    return Figure(figsize=(4.6, 2.5)).add_axes((left, 0.17, 0.97 - left, 0.76), xlabel=x_label, ylabel=y_label)


def _as_url(axes: Axes, upright_levels: dict[float, str] | None = None) -> str:
    for level, color in (upright_levels or {}).items():
        axes.axvline(level, color=color, linestyle="--", linewidth=1)
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    cast(Figure, axes.figure).savefig(picture, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
