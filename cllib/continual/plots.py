"""The figure of a comparison."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from cllib.continual.results import MethodResult

_MARKERS = "os^Dv<>"  # seven against ten colours, so that no two methods look alike


def plot_results(results: Mapping[str, MethodResult]) -> Figure:
    figure, (along, final) = plt.subplots(1, 2, figsize=(8, 3.8), sharey=True, layout="constrained")
    lines = []
    for number, (result, marker) in enumerate(zip(results.values(), cycle(_MARKERS))):
        colour, matrix = plt.colormaps["tab10"](number % 10), 100 * result.matrix
        so_far = [matrix[:, row, : row + 1].mean(1) for row in range(matrix.shape[1])]
        _draw(along, np.stack(so_far, axis=1), colour, marker)
        lines.append(_draw(final, matrix[:, -1], colour, marker))
    along.set(xlabel="tasks learned", ylabel="test accuracy (%)", title="On the tasks so far")
    final.set(xlabel="task", title="At the end")
    figure.legend(lines, map(_as_text, results), loc="outside lower center", ncols=4, frameon=False)
    first = next(iter(results.values()))
    title = f"{first.trial.stream}. Bands span {len(first.matrix)} seeds."
    figure.suptitle(_as_text(title), fontsize="medium")
    return figure


def _draw(ax: Axes, values: np.ndarray, colour: tuple, marker: str) -> Line2D:
    x = np.arange(1, values.shape[1] + 1)
    ax.fill_between(x, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax.plot(x, values.mean(0), color=colour, marker=marker, markersize=4)[0]


def _as_text(label: str) -> str:
    """Matplotlib takes dollars for mathematics, and hides a label that starts with `_`."""
    escaped = str(label).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
