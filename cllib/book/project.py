"""The folder that holds the book's sources, its published runs and a reader's own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cllib.book.format1 import BookStore
from cllib.errors import UsageError
from cllib.runs.experiment import Plan, Run, code_digest, digest
from cllib.runs.results import Result, Stores
from cllib.runs.store import address, write_atomically


@dataclass(frozen=True)
class Project:
    """A checkout, or a folder made by `cllib init`."""

    root: Path

    @classmethod
    def find(cls) -> Project:
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (folder / "_toc.yml").is_file() and (folder / "notebooks").is_dir():
                return cls(folder)
        raise UsageError("this folder is not in the book; enter it, or make one: cllib init DIR")

    @property
    def published(self) -> BookStore:
        return BookStore(self.root / "results")

    @property
    def own(self) -> BookStore:
        return BookStore(self.root / "_build" / "runs")

    def stores(self, since: float | None = None) -> Stores:
        """With `since`, only what the reader has trained from then on."""
        if since is None:
            return Stores(self.own, self.published)
        return Stores(self.own, since=since)

    def published_result(self, run: Run) -> Result | None:
        result = Stores(self.published).result(run)
        if result:
            result.is_own = False
        return result

    def publish(self, plan: Plan) -> None:
        """Copy the reader's current runs into `results/`. Stale runs there move to their own."""
        for run in set(plan.values()):
            experiment = run.experiment
            for record in set(Stores(self.own).finished(run).values()):
                self.published.replace(experiment, record)
            for record in self.published.records(experiment):
                if record.path and "miniature" in record.meta and not record.is_current(experiment):
                    self.own.add(experiment, record)
                    record.path.unlink()

    @contextmanager
    def fresh_start(self, plan: Plan) -> Iterator[float]:
        """The time from which runs count as fresh. A command that was cut short keeps its own."""
        runs = [(str(address(run.experiment)), run.seeds) for run in plan.values()]
        marker = self.own.root / f"fresh-{digest([code_digest(), runs])}"
        if not marker.exists():
            write_atomically(marker, str(time.time()).encode())
        yield float(marker.read_text())
        marker.unlink(missing_ok=True)
