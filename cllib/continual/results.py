"""What `compare` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy import ndarray as Array

# Lazily, since matplotlib is slow to import.
lazy from matplotlib.figure import Figure

from cllib.continual.method import GIVEN_BOUNDARIES
from cllib.continual.trial import UNTESTED, Trial
from cllib.runs.experiment import Arrays, Settings
from cllib.training import metrics
lazy from cllib.continual.plots import plot_results  # likewise

_STATISTICS = "accuracy", "forgetting", "backward_transfer", "forward_transfer"


def as_accuracies(stored: Array) -> Array:
    return np.where(stored == UNTESTED, np.nan, stored.astype(float))


@dataclass(frozen=True)
class MethodResult:
    """One method's runs. Every array leads with an axis of seeds, and accuracies lie from 0 to 1.

    Attributes:
        tuned: The settings that tuning chose.
        trials: Every setting that it tried, with its validation `accuracy`.
        edges: The tuned settings whose value is the least or the greatest that was tried.
    """

    trial: Trial
    logs: Arrays = field(repr=False)
    tuned: Settings = field(default_factory=dict)
    trials: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    edges: Sequence[str] = ()

    @property
    def matrix(self) -> Array:
        """(seeds, task just learned, task tested); NaN where untested, or if a seed diverged."""
        return as_accuracies(self.logs["matrix"])

    @property
    def accuracy(self) -> Array:
        """The mean over all tasks at the end."""
        return metrics.mean_accuracy(self.matrix)

    @property
    def forgetting(self) -> Array:
        """How far each earlier task ends below its best since it was learned, on average."""
        if not self._has_earlier_tasks():
            return self._undefined()
        return metrics.forgetting(self.matrix, self.learned)

    @property
    def backward_transfer(self) -> Array:
        """The mean change in each earlier task, from just after it was learned to the end."""
        if not self._has_earlier_tasks():
            return self._undefined()
        return metrics.backward_transfer(self.matrix, self.learned)

    @property
    def forward_transfer(self) -> Array:
        """The mean accuracy on each later task just before it is learned, less chance."""
        if not self._has_earlier_tasks():
            return self._undefined()
        chance = np.full(self.trial.stream.tasks, 1 / self.logs["classes"][0])
        return metrics.forward_transfer(self.matrix, chance)

    @property
    def seconds(self) -> Array:
        """The CPU time of the calls that learn; on a GPU, their time by the clock."""
        return self.logs["seconds"]

    @property
    def bytes(self) -> Array:
        """All the data that the method holds, at its largest over the ends of tasks."""
        return np.where(self.logs["bytes"] < 0, np.nan, self.logs["bytes"])

    @property
    def help(self) -> str:
        """What it got besides the batches, such as "given boundaries"."""
        boundaries = GIVEN_BOUNDARIES if self.logs["boundaries"].any() else ""
        return ", ".join(filter(None, (boundaries, self.trial.method.help())))

    @property
    def learned(self) -> list[int]:
        """The task that was just learned, for each row of the matrix."""
        return self.trial.method.sees(self.trial.stream).visits

    @property
    def diverged(self) -> list[int]:
        return np.flatnonzero(np.isnan(self.accuracy)).tolist()

    def _has_earlier_tasks(self) -> bool:
        stream = self.trial.method.sees(self.trial.stream)
        return stream.tasks > 1 and stream.order != "joint"

    def _undefined(self) -> Array:
        return np.full(len(self.matrix), np.nan)


class Results(Mapping[str, MethodResult]):
    """Each method's `MethodResult`, by its name. It prints as a table."""

    def __init__(self, methods: Mapping[str, MethodResult]) -> None:
        self._methods = dict(methods)

    def __getitem__(self, name: str) -> MethodResult:
        return self._methods[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._methods)

    def __len__(self) -> int:
        return len(self._methods)

    def frame(self) -> pd.DataFrame:
        """One row for each method, seed, row of the matrix (`stage`) and task tested."""
        frames = []
        for name, result in self.items():
            seed, stage, task = np.nonzero(result.logs["matrix"] != UNTESTED)
            columns = {
                "method": name,
                "seed": seed,
                "stage": stage,
                "learned": np.take(result.learned, stage),
                "task": task,
                "accuracy": result.matrix[seed, stage, task],
            }
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def summary(self) -> pd.DataFrame:
        """One row for each method: its means over seeds, with the ends of their 95% intervals."""
        rows = {}
        for name, result in self.items():
            row: dict[str, float | str] = {}
            for statistic in _STATISTICS:
                mean, low, high = metrics.mean_interval(getattr(result, statistic))
                row |= {statistic: mean, f"{statistic}_low": low, f"{statistic}_high": high}
            costs = {"seconds": result.seconds.mean(), "bytes": result.bytes.max()}
            rows[name] = row | costs | {"help": result.help}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    def plot(self) -> Figure:
        """Draw the accuracy along the stream, and on each task at its end."""
        return plot_results(self)

    def __repr__(self) -> str:
        first = next(iter(self.values()))
        table = pd.DataFrame({name: _cells(result) for name, result in self.items()}).T
        seeds = len(first.matrix)
        spread = f"with half the 95% interval over {seeds} seeds" if seeds > 1 else "from one seed"
        heading = f"{first.trial.stream}. In %, {spread}."
        notes = [note for name, result in self.items() for note in _notes(name, result)]
        if any(result.tuned for result in self.values()):
            notes += [f"{name}: not tuned" for name, result in self.items() if not result.tuned]
        return "\n".join([heading, table.to_string(), *notes])


def _percent(values: Array) -> str:
    mean, _, high = metrics.mean_interval(100 * values)
    if np.isnan(mean):
        return "-"
    return f"{mean:.1f}" if np.isnan(high) else f"{mean:.1f} ± {high - mean:.1f}"


def _cells(result: MethodResult) -> dict[str, str]:
    cells = {
        name.removesuffix("_transfer"): _percent(getattr(result, name)) for name in _STATISTICS
    }
    return cells | {
        "seconds": f"{result.seconds.mean():.2f}",
        "MB": f"{result.bytes.max() / 1e6:.3g}",
        "help": result.help,
    }


def _notes(name: str, result: MethodResult) -> Iterator[str]:
    if result.diverged:
        yield f"{name}: diverged on seeds {result.diverged}"
    if result.tuned:
        chosen = ", ".join(f"{setting}={value}" for setting, value in result.tuned.items())
        edges = f"; at the edge of its grid: {', '.join(result.edges)}" if result.edges else ""
        yield f"{name}: {chosen}, the best of {len(result.trials)} trials{edges}"
