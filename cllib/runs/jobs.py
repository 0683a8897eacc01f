"""Seeds that train together, with their lock and their checkpoint on disk."""

import pickle
import subprocess
import time
import warnings
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

import cllib
from cllib.experiments.base import Run
from cllib.runs.results import Project
from cllib.runs.store import address, write_atomically
from cllib.runs.worker import Slice, opens_with, read_checkpoint

SOURCE = Path(cllib.__file__).parent


@cache
def commit() -> str:
    if not (SOURCE.parent / ".git").exists():
        return "installed package"
    command = ["git", "-C", str(SOURCE), "describe", "--always", "--dirty", "--abbrev=12"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def missing_groups(project: Project, run: Run, since: float | None) -> list[list[int]]:
    """The unfinished seeds, in blocks that depend on neither the cores nor the machine."""
    missing = sorted(set(range(run.seeds)) - set(project.finished(run, since)))
    return [list(block) for _, block in groupby(missing, lambda seed: seed // run.config.group())]


@dataclass(eq=False)
class Job:
    project: Project
    name: str
    run: Run
    seeds: list[int]
    device: str
    since: float | None
    checkpoint: bytes | None = None
    fraction: float = 0.0
    slices: int = 0

    def __post_init__(self) -> None:
        folder = self.project.own.root / address(self.run.config)
        self._file = (
            folder / f"seeds-{'-'.join(map(str, self.seeds))}-{self.device.replace(':', '')}.pt"
        )
        self._lock = FileLock(self._file.with_suffix(".lock"))
        self._commit = commit()

    @property
    def seconds(self) -> float:
        return self.run.config.seconds() * len(self.seeds)

    def claim(self) -> bool:
        """Take the job unless another process has it."""
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        self.checkpoint = None
        self._lock.release()

    def is_finished(self) -> bool:
        return set(self.seeds) <= set(self.project.finished(self.run, self.since))

    def resume(self) -> None:
        """Pick up a checkpoint, if there is one that today's code would have written."""
        if not self._file.exists() or self._file.stat().st_mtime < (self.since or 0):
            return
        data = self._file.read_bytes()
        try:
            losses = np.array([loss.tolist() for loss in read_checkpoint(data, "cpu")["opening"]]).T
        except (
            RuntimeError,
            KeyError,
            TypeError,
            EOFError,
            OSError,
            ValueError,
            pickle.PickleError,
        ):
            warnings.warn(f"{self._file} is not a readable checkpoint; restarting", stacklevel=2)
            return
        # It may have been trained without kernels, and PyTorch's BatchNorm rounds more coarsely.
        matches = (
            opens_with(self.run.config, self.seeds, losses, plain) for plain in (False, True)
        )
        if losses.size and not any(matches):
            warnings.warn(f"the code has changed since {self._file}; restarting", stacklevel=2)
            return
        self.checkpoint = data

    def accept(self, done: Slice) -> None:
        """Put a slice's outcome on disk."""
        self.checkpoint, self.fraction, self.slices = (
            done.checkpoint,
            done.fraction,
            self.slices + 1,
        )
        if done.checkpoint:
            write_atomically(self._file, done.checkpoint)
            return
        meta = done.meta | {"commit": self._commit, "finished": time.time()}
        self.project.own.save(self.run.config, meta, done.arrays)
        self._file.unlink(missing_ok=True)
