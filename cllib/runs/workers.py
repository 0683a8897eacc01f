"""Where slices train: in this process, on other cores, or on a Dask cluster."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil
from loky import ProcessPoolExecutor, cpu_count

from cllib.errors import UsageError
from cllib.training.devices import choose_device

PATIENCE = 60.0  # seconds for which a cluster may have no worker
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Resources:
    """Where to train. `jobs` is the number of processes; by default one for each core, up to 8."""

    device: str = "auto"
    jobs: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"jobs must be at least 1, not {self.jobs}")
        if not self.scheduler and self.device != "auto":
            choose_device(self.device)


@dataclass(frozen=True)
class Workers:
    """A job keeps its slot from slice to slice. `check` raises if waiting longer is of no use."""

    slots: list[Executor]
    check: Callable[[], None] = lambda: None


class ThisProcess(Executor):
    def submit[**P, T](
        self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(work(*args, **kwargs))
        return future


@contextmanager
def start_workers(resources: Resources, most: int, on_gpu: bool = False) -> Iterator[Workers]:
    count = min(most, resources.jobs or (1 if on_gpu else min(cpu_count(), 8)))
    if resources.scheduler:
        with _cluster(resources.scheduler, resources.jobs) as workers:
            yield workers
    elif count == 1:
        yield Workers([ThisProcess()])
    else:
        with _processes(count) as workers:
            yield workers


@contextmanager
def _processes(count: int) -> Iterator[Workers]:
    with ExitStack() as cleanup:
        slots: list[Executor] = []
        for _ in range(count):
            slot = ProcessPoolExecutor(
                1, initializer=_die_with, initargs=(os.getpid(),), env=_ONE_THREAD
            )
            cleanup.callback(slot.shutdown, kill_workers=True)
            slots.append(slot)
        try:
            yield Workers(slots)
        except BrokenExecutor as error:
            raise UsageError("a worker died, perhaps out of memory; use fewer jobs") from error


def _die_with(parent_id: int) -> None:
    """A parent that is killed cannot stop its workers, so each watches for that."""
    parent = psutil.Process(parent_id)

    def watch() -> None:
        try:
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _cluster(address: str, jobs: int | None) -> Iterator[Workers]:
    from distributed import Client, KilledWorker
    from distributed.comm import CommClosedError

    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"no Dask scheduler answers at {address}") from error
    advice = "Finished slices are saved: mend the cluster, and the same call resumes."
    last_seen = time.monotonic()

    def check() -> None:
        nonlocal last_seen
        if client.nthreads():
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > PATIENCE:
            raise UsageError(f"the cluster at {address} has no workers. {advice}")

    with client:
        try:
            count = jobs or max(1, len(client.nthreads()))
            yield Workers([client.get_executor(pure=False)] * count, check)
        except (KilledWorker, CommClosedError, CancelledError) as error:
            raise UsageError(f"a Dask worker or its scheduler was lost. {advice}") from error
