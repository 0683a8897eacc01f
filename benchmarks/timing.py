"""A row of the table, and the stopwatches."""

import statistics
import time
from functools import cache
from typing import NamedTuple

import torch


class Row(NamedTuple):
    work: str
    baseline: str
    ours: float
    theirs: float
    target: float | None = None
    limit: float | None = None  # the time that the matrix products, or the memory traffic, need
    unit: str = "s"


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def side_by_side(ours, theirs, seconds=0.3):
    """Median times, taking turns so that both meet the same machine."""
    rounds = min(200, max(2, int(seconds / (timed(ours) + timed(theirs)))))
    times = [(timed(ours), timed(theirs)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


@cache
def multiply_add():
    """Seconds for each, in a large matrix product."""
    a = torch.randn(1024, 1024)
    return min(timed(lambda: a @ a) for _ in range(5)) / 1024**3
