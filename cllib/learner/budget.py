"""How the atlas spends its bytes, and which charts it merges when they run out."""

import math
from typing import NamedTuple

import numpy as np

from cllib.learner.charts import Charts, groups

DEFAULT_BYTES = 64_000_000
MAX_UNREAD = 128  # this many rows are given to charts at once, so fewer wait
MAX_QUEUED = 2048  # deviations that may wait to be folded into their charts' directions

_UNREAD_SHARE, _QUEUED_SHARE = 1 / 16, 1 / 8  # the most of the budget that they may take
_PER_CLASS = 2048  # most charts for each class, on average, so that narrow tables stay quick
_YOUNG = 2048  # rows of the stream for which a chart counts as new


class Budget(NamedTuple):
    """How many unread rows, queued deviations and charts there may be between two batches."""

    max_bytes: float
    unread: int
    queued: int
    charts: int

    @classmethod
    def divide(cls, max_bytes: float, fixed: int, classes: int, charts: Charts) -> Budget:
        """Share out what `fixed` bytes leave. Raise if a class would have no chart."""
        features = charts["mean"].shape[1]
        row_bytes, deviation_bytes = 8 * (features + 1), charts.queue.itemsize
        unread = int(min(MAX_UNREAD, _UNREAD_SHARE * max_bytes / row_bytes))
        queued = int(min(MAX_QUEUED, _QUEUED_SHARE * max_bytes / deviation_bytes))
        spare = max_bytes - fixed - unread * row_bytes - queued * deviation_bytes
        capacity = int(min(_PER_CLASS * classes, spare / charts.bytes_each))
        if capacity < classes:
            enough = (fixed + classes * charts.bytes_each) / (1 - _UNREAD_SHARE - _QUEUED_SHARE)
            raise ValueError(
                f"max_bytes={max_bytes:,.0f} cannot hold a chart for each of {classes:,} classes "
                f"with {features:,} features. Raise it to {math.ceil(enough) + 100:,}, or use "
                "fewer features."
            )
        return cls(max_bytes, unread, queued, capacity)


def cheapest_pairs(charts: Charts, wanted: int, now: int, full: float) -> np.ndarray:
    """Up to `wanted` disjoint pairs of charts of one class, those cheapest to merge.

    `now` is the length of the stream, and `full` the count at which a chart splits.
    """
    partner, cost = np.zeros(len(charts), np.int64), np.zeros(len(charts))
    young = charts["opened"] > now - _YOUNG
    for _, own in groups(charts["label"]):
        count, means = charts["count"][own].astype(charts.dtype), charts["mean"][own]
        norms = charts["squared_norm"][own]
        for part in np.array_split(np.arange(len(own)), len(own) // 512 + 1):
            gaps = np.maximum(norms[part, None] + norms - 2 * means[part] @ means.T, 0)
            # Ward's criterion has no root, and would let large charts swallow a small task.
            costs = gaps / np.sqrt(1 / count[part, None] + 1 / count)
            # Nor should an old chart swallow a task that has only just begun.
            costs[young[own[part], None] != young[own]] *= 10
            costs[count[part, None] + count > full] *= 2  # it would only split again
            costs[np.arange(len(part)), part] = np.inf
            partner[own[part]], cost[own[part]] = own[costs.argmin(1)], costs.min(1)
    pairs: list[tuple[np.intp, np.intp]] = []
    taken: set[np.intp] = set()
    for chart in np.argsort(cost, kind="stable")[: 3 * wanted]:
        if np.isfinite(cost[chart]) and taken.isdisjoint(pair := (chart, partner[chart])):
            pairs.append(pair)
            taken.update(pair)
    return np.array(pairs[:wanted])
