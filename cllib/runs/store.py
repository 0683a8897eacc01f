"""Runs on disk: `EXPERIMENT/KEY/seeds-FIRST-LAST-DIGEST.npz`, without pickle.

A file holds the arrays of seeds that trained together, and `meta`, a JSON string. Files are
written whole or not at all, and never overwritten.
"""

import contextlib
import io
import json
import os
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from cllib.errors import UsageError
from cllib.runs import checks
from cllib.runs.experiment import Arrays, Experiment, Settings, digest

FORMAT = 2


class Meta(TypedDict):
    format: int
    experiment: str
    settings: Settings
    seeds: list[int]
    miniature: NotRequired[checks.Miniature]  # a run of format 1 has none
    commit: NotRequired[str]
    seconds: float
    finished: float
    threads: int
    hardware: str
    versions: dict[str, str]


def address(experiment: Experiment) -> Path:
    return Path(experiment.name, digest(experiment.settings()))


def seeds_name(seeds: Sequence[int]) -> str:
    return f"seeds-{'-'.join(map(str, seeds))}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make room for a file, and turn any failure to write it into advice."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write {path} ({error.strerror}). Everything saved before is intact: make "
            "room or grant access, then try again."
        ) from error


def write_atomically(path: Path, data: bytes) -> None:
    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        with open(Path(folder, path.name), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


@dataclass(frozen=True, eq=False)
class Record:
    """Seeds that trained together, and where they came from."""

    meta: Meta
    arrays: Arrays
    path: Path | None = None

    @classmethod
    def read(cls, path: Path) -> Record:
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(path.read_bytes())) as file:
                arrays = dict(file)
            arrays.pop("allow_pickle", None)  # cllib 0.1 under NumPy 2.0 or 2.1 saved its option
            meta = json.loads(arrays.pop("meta").item())
            if meta["format"] > FORMAT:
                raise ValueError(f"it has format {meta['format']}; a newer cllib reads that")
            lengths = {len(array) for array in arrays.values()}
            if "opening" not in arrays or lengths != {len(meta["seeds"])}:
                raise ValueError("its arrays do not match its seeds")
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{path} is not a readable run ({error})") from error
        return cls(meta, arrays, path)

    def is_current(self, experiment: Experiment) -> bool:
        """Whether today's code would give this run. If not, it is stale."""
        if "miniature" in self.meta:
            return checks.miniature_agrees(experiment, self.meta["miniature"])
        if experiment.needs_download():
            warnings.warn("runs of format 1 cannot be checked without their data", stacklevel=2)
            return True
        return _opens_alike(self, experiment)


@lru_cache(1000)
def _opens_alike(record: Record, experiment: Experiment) -> bool:
    return checks.opening_agrees(experiment, record.meta["seeds"][:1], record.arrays["opening"][:1])


@dataclass(frozen=True)
class Store:
    root: Path

    def folder(self, experiment: Experiment) -> Path:
        return self.root / address(experiment)

    def records(self, experiment: Experiment) -> list[Record]:
        """This experiment's runs, stale ones too. Any other file is left alone, with a warning."""
        found = []
        for path in sorted(self.folder(experiment).glob("*.npz")):
            try:
                with contextlib.suppress(FileNotFoundError):  # superseded since the listing
                    record = Record.read(path)
                    if digest(record.meta.get("settings")) != digest(experiment.settings()):
                        raise UsageError(f"{path} holds a run with other settings")
                    found.append(record)
            except UsageError as error:
                warnings.warn(f"{error}; ignoring it", stacklevel=2)
        return found

    def checkpoints(
        self, experiment: Experiment, seeds: Sequence[int]
    ) -> Iterator[tuple[Path, bytes]]:
        """One for each version of the code that began these seeds."""
        for path in self.folder(experiment).glob(f"{seeds_name(seeds)}.*.pt"):
            yield path, path.read_bytes()

    def add(self, experiment: Experiment, record: Record) -> Path:
        seeds = record.meta["seeds"]
        path = self.folder(experiment) / f"seeds-{seeds[0]}-{seeds[-1]}-{digest(record.meta)}.npz"
        arrays = record.arrays | {"meta": np.array(json.dumps(record.meta).encode())}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
        write_atomically(path, buffer.getvalue())
        return path

    def replace(self, experiment: Experiment, record: Record) -> None:
        """Add a run, and remove those that it repeats. A stale one may yet be current again."""
        path = self.add(experiment, record)
        for old in self.records(experiment):
            repeated = set(old.meta["seeds"]) <= set(record.meta["seeds"])
            same_code = old.meta.get("miniature") == record.meta.get("miniature")
            if repeated and same_code and old.path and old.path != path and "miniature" in old.meta:
                old.path.unlink(missing_ok=True)
