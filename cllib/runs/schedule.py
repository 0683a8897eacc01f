"""Train what a plan lacks: here, on other cores, or on a Dask cluster.

Runs advance in slices of under a minute. Only this process writes, after each slice.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from loky import ProcessPoolExecutor, cpu_count
from tqdm import tqdm

from cllib.errors import UsageError
from cllib.experiments.base import Plan
from cllib.runs.jobs import SOURCE, Job, missing_groups
from cllib.runs.results import Project
from cllib.runs.store import address, digest, write_atomically
from cllib.runs.worker import advance
from cllib.training.devices import choose_device

SLICES = (10, 20, 45)  # seconds; short at first, so that the bar soon moves


@dataclass(frozen=True)
class Resources:
    """Where to train. `jobs` is the number of processes; by default one for each core, up to 8."""

    device: str = "auto"
    jobs: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"jobs must be at least 1, not {self.jobs}")
        if not self.scheduler:
            choose_device(self.device)


class _Here(Executor):
    def submit(self, work: Callable, /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        future.set_result(work(*args, **kwargs))
        return future


@contextmanager
def _workers(resources: Resources, most: int) -> Iterator[tuple[Executor, int]]:
    if resources.scheduler:
        from distributed import Client

        try:
            client = Client(resources.scheduler, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"no Dask scheduler answers at {resources.scheduler}") from error
        with client:
            yield client.get_executor(pure=False), resources.jobs or max(1, len(client.nthreads()))
        return
    on_cpu = choose_device(resources.device).type == "cpu"
    count = min(most, resources.jobs or (min(cpu_count(), 8) if on_cpu else 1))
    if count == 1:
        yield _Here(), 1
        return
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    # The time-out ends the workers of a parent that was killed.
    pool = ProcessPoolExecutor(count, timeout=30, env=threads)
    try:
        yield pool, count
    except BrokenExecutor as error:
        raise UsageError("a worker died, perhaps out of memory; rerun with fewer --jobs") from error
    finally:
        pool.shutdown(kill_workers=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def fresh_start(project: Project, plan: Plan) -> Iterator[float]:
    """The time from which runs count as fresh: when this command, if it was cut short, began."""
    code = digest(b"".join(path.read_bytes() for path in sorted(SOURCE.rglob("*.py"))))
    name = digest([code, [(str(address(run.config)), run.seeds) for run in plan.values()]])
    marker = project.own.root / f"fresh-{name}"
    if not marker.exists():
        write_atomically(marker, str(time.time()).encode())
    yield float(marker.read_text())
    marker.unlink(missing_ok=True)


def train(
    project: Project,
    plan: Plan,
    resources: Resources,
    since: float | None = None,
    quiet: bool = False,
) -> None:
    """Train the seeds that are not finished, or were finished before `since`."""
    distinct = {run: name for name, run in reversed(plan.items())}
    device = resources.device if resources.scheduler else str(choose_device(resources.device))
    waiting = [
        Job(project, name, run, seeds, device, since)
        for run, name in reversed(distinct.items())
        for seeds in missing_groups(project, run, since)
    ]
    if not waiting:
        return
    for config in {job.run.config for job in waiting}:
        config.check()
    total = sum(job.seconds for job in waiting)
    with _workers(resources, len(waiting)) as (executor, count):
        if not quiet or total > 600:
            _announce(waiting, total, count)
        layout = "{l_bar}{bar}| {elapsed} gone, {remaining} left{postfix}"
        with tqdm(
            desc="Training", total=total, bar_format=layout, disable=quiet and total <= 600
        ) as bar:
            _work_through(waiting, executor, count, bar)


def _announce(jobs: list[Job], total: float, count: int) -> None:
    topics: dict[str, list[Job]] = {}
    for job in jobs:
        topics.setdefault(".".join(job.name.split(".")[:2]), []).append(job)
    for topic, its in topics.items():
        if (seconds := sum(job.seconds for job in its)) > 60:
            seeds = sum(len(job.seeds) for job in its)
            print(
                f"  {topic}: {seeds} models, about {duration(seconds)} of a core", file=sys.stderr
            )
    print(
        f"Training {sum(len(job.seeds) for job in jobs)} models, {count} run(s) at a time: roughly "
        f"{duration(total / count)} on a CPU. If stopped, the same command resumes.",
        file=sys.stderr,
    )


def _work_through(jobs: list[Job], executor: Executor, count: int, bar: tqdm) -> None:
    waiting, running = list(jobs), dict[Future, Job]()

    def submit(job: Job) -> None:
        bar.set_postfix_str(job.name)
        seconds = float(os.environ.get("CLLIB_SLICE") or SLICES[min(job.slices, len(SLICES) - 1)])
        arguments = job.run.config, job.seeds, job.device, job.checkpoint, seconds
        running[executor.submit(advance, *arguments)] = job

    try:
        while waiting or running:
            free = next((job for job in waiting if len(running) < count and job.claim()), None)
            if free:
                waiting.remove(free)
                if free.is_finished():  # by another process
                    free.fraction = 1
                    free.release()
                else:
                    free.resume()
                    submit(free)
            elif not running:
                bar.set_postfix_str("waiting for another process that has the same runs")
                time.sleep(0.5)
            else:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    job = running.pop(future)
                    job.accept(future.result())
                    submit(job) if job.checkpoint else job.release()
            bar.n = sum(job.fraction * job.seconds for job in jobs)
            bar.refresh()
    finally:
        for job in jobs:
            job.release()


def publish(project: Project, plan: Plan) -> None:
    """Copy the user's own finished runs of this plan into `results/`."""
    for run in plan.values():
        for record in project.own.records(run.config):
            project.published.save(run.config, record.meta, record.arrays)
