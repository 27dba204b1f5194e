"""The report's charts. They hold no text of the user's: titles and legends are in the page."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

Curve = Sequence[Sequence[float]]  # steps, values
_MOST_POINTS = 200


def palette(count: int) -> list[str]:
    """A colour for each setting."""
    shades = colormaps["tab10"](range(count)) if count <= 10 else colormaps["turbo"](np.linspace(0, 1, count))
    return [colors.to_hex(shade) for shade in shades]


def chart(curves: dict[str, list[Curve]], levels: dict[float, str], is_share: bool) -> str:
    """An SVG picture as a data URL.

    :param curves: by colour, the runs of one setting. Their mean is a line, and their range a band
    :param levels: the colour of a dashed line at each of these heights
    :param is_share: the values lie from 0 to 1, and the axis should show no others
    """
    figure = Figure(figsize=(4.6, 2.5))
    axes = figure.add_axes((0.13, 0.17, 0.84, 0.76))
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
    axes.set_xlabel("steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
