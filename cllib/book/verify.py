"""Check stored runs against today's code, by their miniatures and their openings."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from cllib.book import format1
from cllib.book.catalogue import rebuild
from cllib.book.chapters import CHAPTERS, load_chapter
from cllib.continual.sources import OWN_DATA
from cllib.errors import UsageError
from cllib.runs import checks
from cllib.runs.experiment import Experiment
from cllib.runs.store import Record, Store

Status = Literal["matches", "miniature matches", "stale", "unchecked"]


def verify(
    store: Store, chapters: Sequence[str] = (), every_seed: bool = False, openings: bool = True
) -> Iterator[tuple[Status, str]]:
    """A status for each stored run, and a line that names it."""
    names = {
        run.experiment: f"{chapter.name} {name}"
        for chapter in map(load_chapter, chapters or CHAPTERS)
        for profile in chapter.profiles
        for name, run in chapter.plan(profile).items()
    }
    opened: set[Experiment] = set()
    for path in sorted(store.root.glob("*/*/*.npz")):
        try:
            runs = _runs_in(path)
        except UsageError as error:
            yield "stale", str(error)
            continue
        if not runs:
            yield "unchecked", f"{path} is of a reader's own data"
        for experiment, record in runs:
            if chapters and experiment not in names:
                continue
            name = names.get(experiment, "not in any profile")
            label = f"{name} ({path.relative_to(store.root.parent)})"
            seeds = record.meta["seeds"]
            if not every_seed:
                seeds = [] if experiment in opened else seeds[:1]
            opened.add(experiment)
            # A search repeats a reported run's code hundreds of times, at other rates.
            suffices = (
                experiment.is_tuning_trial() and not every_seed and "miniature" in record.meta
            )
            yield _status(experiment, record, seeds, openings and not suffices), label


def _runs_in(path: Path) -> list[tuple[Experiment, Record]]:
    record = Record.read(path)
    if record.meta["format"] == 1:
        return list(format1.records.upgrade(record))
    if OWN_DATA in str(record.meta["settings"]):
        return []
    try:
        return [(rebuild(record.meta["experiment"], record.meta["settings"]), record)]
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} cannot be rebuilt ({str(error).splitlines()[0]})") from error


def _status(experiment: Experiment, record: Record, seeds: list[int], openings: bool) -> Status:
    miniature = record.meta.get("miniature")
    if miniature and not checks.miniature_agrees(experiment, miniature):
        return "stale"
    if not openings or experiment.needs_download():
        return "miniature matches" if miniature else "unchecked"
    if seeds and not checks.opening_agrees(
        experiment, seeds, record.arrays["opening"][: len(seeds)]
    ):
        return "stale"
    return "matches"
