"""Seeds that train together, with their lock and their checkpoint on disk."""

import subprocess
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from cllib.runs import checks
from cllib.runs.experiment import Experiment, Run, digest
from cllib.runs.results import Stores
from cllib.runs.store import Record, seeds_name, write_atomically, writing
from cllib.runs.worker import UNREADABLE, Unfinished, read_checkpoint
from cllib.source import PACKAGE


@cache
def commit() -> str:
    if not (PACKAGE.parent / ".git").exists():
        return "installed package"
    command = ["git", "-C", str(PACKAGE), "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except OSError, subprocess.CalledProcessError:
        return "unknown"


def groups(experiment: Experiment, seeds: Iterable[int]) -> list[list[int]]:
    """The seeds in blocks that depend on neither the cores nor the machine."""
    blocks = groupby(sorted(seeds), lambda seed: seed // experiment.group())
    return [list(block) for _, block in blocks]


@dataclass(eq=False)
class Job:
    stores: Stores
    name: str
    run: Run
    seeds: list[int]
    checkpoint: bytes | None = None
    fraction: float = 0.0
    slices: int = 0

    def __post_init__(self) -> None:
        self._folder = self.stores.own.folder(self.run.experiment)
        self._lock = FileLock(self._folder / f"{seeds_name(self.seeds)}.lock")
        self._commit = commit()  # before the working tree can move on
        self._resumed_from: Path | None = None

    def claim(self) -> bool:
        """Take the job unless another process has it."""
        with writing(Path(self._lock.lock_file)):
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                return False
        return True

    def release(self) -> None:
        self.checkpoint = None
        self._lock.release()

    def is_finished(self) -> bool:
        return set(self.seeds) <= set(self.stores.finished(self.run))

    def resume(self) -> None:
        """Pick up the furthest checkpoint that today's code would have written."""
        furthest = -1
        for path, data in self.stores.own.checkpoints(self.run.experiment, self.seeds):
            if path.stat().st_mtime < self.stores.since:
                continue
            try:
                checkpoint = read_checkpoint(data)
                step, losses = checkpoint["step"], checkpoint["opening"]
            except UNREADABLE:
                warnings.warn(f"{path} is not a readable checkpoint; ignoring it", stacklevel=2)
                continue
            if not self._is_current(checkpoint.get("miniature"), losses):
                warnings.warn(f"the code has changed since {path}; ignoring it", stacklevel=2)
            elif step > furthest:
                furthest, self.checkpoint, self._resumed_from = step, data, path

    def _is_current(self, miniature: checks.Miniature | None, losses: list[torch.Tensor]) -> bool:
        experiment = self.run.experiment
        if miniature:
            return checks.miniature_agrees(experiment, miniature)
        if not losses:
            return True
        return checks.opening_agrees(experiment, self.seeds, torch.stack(losses, dim=1).numpy())

    def accept(self, outcome: Unfinished | Record) -> None:
        """Put a slice's outcome on disk."""
        # Named after the code too, so that an edit and its undoing lose no work.
        code = digest(checks.miniature(self.run.experiment))
        path = self._folder / f"{seeds_name(self.seeds)}.{code}.pt"
        self.slices += 1
        if isinstance(outcome, Unfinished):
            write_atomically(path, outcome.checkpoint)
            self.checkpoint, self.fraction = outcome.checkpoint, outcome.fraction
            return
        outcome.meta["commit"] = self._commit
        outcome.meta["finished"] = time.time()  # a cluster's clocks may differ from ours
        self.stores.own.replace(self.run.experiment, outcome)
        self.checkpoint, self.fraction = None, 1.0
        path.unlink(missing_ok=True)
        if self._resumed_from and self._resumed_from.parent == self._folder:
            self._resumed_from.unlink(missing_ok=True)
