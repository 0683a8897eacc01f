"""Finding the current runs of an experiment, and gathering their seeds into one result."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cllib.runs.experiment import Arrays, Experiment, Run
from cllib.runs.store import Record, Store


def gather(seeds: Sequence[Arrays]) -> tuple[Arrays, list[int]]:
    """Stack each seed's arrays, and list the seeds that diverged.

    A seed with any value that is not finite has diverged. All its real values then become NaN, so
    that no mean can hide it.
    """
    names = [name for name in seeds[0] if all(name in seed for seed in seeds)]
    arrays = {name: np.stack([seed[name] for seed in seeds]) for name in names}
    real = [array for array in arrays.values() if array.dtype.kind == "f"]
    finite = np.all([np.isfinite(array).reshape(len(array), -1).all(1) for array in real], axis=0)
    for array in real:
        array[~finite] = np.nan
    return arrays, np.flatnonzero(~finite).tolist()


def split_by_seed(arrays: Arrays) -> list[Arrays]:
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


class Result[E: Experiment](dict[str, np.ndarray]):
    """A run's arrays, each leading with an axis of seeds."""

    def __init__(self, experiment: E, records: Sequence[Record], is_own: bool) -> None:
        """`records[seed]` holds that seed."""
        rows = [
            split_by_seed(record.arrays)[record.meta["seeds"].index(seed)]
            for seed, record in enumerate(records)
        ]
        arrays, self.diverged = gather(rows)
        super().__init__(arrays)
        self.experiment = experiment
        self.is_own = is_own
        self.seeds = list(range(len(records)))
        self.provenance = [record.meta for record in records]
        self.seconds = sum(meta["seconds"] / len(meta["seeds"]) for meta in self.provenance)
        self.finished = min(meta["finished"] for meta in self.provenance)


def _by_seed(records: Iterable[Record]) -> dict[int, Record]:
    oldest_first = sorted(records, key=lambda record: record.meta["finished"])
    return {seed: record for record in oldest_first for seed in record.meta["seeds"]}


@dataclass(frozen=True)
class Stores:
    """Where new runs go, and where others may be found. A stale run is never found.

    With `since`, only the runs that were finished from that time on count.
    """

    own: Store
    published: Store | None = None
    since: float = 0.0

    def finished(self, run: Run) -> dict[int, Record]:
        """The record for each finished seed, the user's own before the published one."""
        found: dict[int, Record] = {}
        stale: set[int] = set()
        for store in filter(None, (self.published, self.own)):
            records = [r for r in store.records(run.experiment) if r.meta["finished"] >= self.since]
            found |= _by_seed(record for record in records if record.is_current(run.experiment))
            stale.update(_by_seed(records))
        if stale.intersection(range(run.seeds)) - set(found):
            warnings.warn(
                f"stored {run.experiment.name} runs are stale, and are not used: the code has "
                "changed, and gives other numbers now",
                stacklevel=1,
            )
        return {seed: found[seed] for seed in range(run.seeds) if seed in found}

    def result(self, run: Run) -> Result | None:
        """The run, if all its seeds are finished."""
        records = list(self.finished(run).values())
        if len(records) < run.seeds:
            return None
        is_own = all(r.path and r.path.is_relative_to(self.own.root) for r in records)
        return Result(run.experiment, records, is_own)
