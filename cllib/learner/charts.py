"""A table of charts, and the linear algebra that updates, splits and merges them."""

import math
from typing import Any

import numpy as np

from cllib.learner.units import Rescaling

RANK = 24
_WIDE = 128  # with more features than this, directions are rounded to one byte an entry
_HALF_NORMAL_MEAN = math.sqrt(2 / math.pi)


class Charts:
    """Each chart is the count, mean and leading principal directions of some rows of one class.

    Counts, means and total scatter are exact and always up to date. Updating the directions takes
    an eigendecomposition, so a row's deviation from its chart waits in a queue until `fold`.
    `charts["mean"]` is a writable column of the table.
    """

    def __init__(self, features: int) -> None:
        self.rank = min(RANK, features)
        self.dtype: type = np.float32 if features > _WIDE else np.float64  # of arithmetic
        code = np.int8 if features > _WIDE else np.float32
        chart = [
            ("label", np.int64),
            ("opened", np.int64),  # the stream's length at that time
            ("count", np.float64),
            ("folded", np.float64),  # how many of the rows the directions know of
            ("scatter", np.float64),  # the sum of squared distances from the mean
            ("doubt", np.float64),  # the share of the rows it lately claimed that were not its own
            ("squared_norm", self.dtype),  # of the mean
            ("mean", self.dtype, features),
            ("variances", np.float32, self.rank),  # along the directions, descending
            ("steps", np.float32, self.rank),  # direction i is steps[i] * codes[i]
            ("codes", code, (self.rank, features)),
        ]
        deviation = [("chart", np.int32), ("step", np.float32), ("codes", code, features)]
        self._table = np.zeros(0, np.dtype(chart, align=True))
        self._length = 0
        self.queue = np.zeros(0, np.dtype(deviation, align=True))  # oldest first

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, field: str) -> np.ndarray:
        return self._table[field][: self._length]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": self._table[: self._length]}

    @property
    def bytes_each(self) -> int:
        return self._table.itemsize

    def open(self, label: int, mean: np.ndarray, now: int) -> int:
        """Add a chart that has no rows yet, and return its index."""
        if len(self) == len(self._table):
            self._resize(len(self) + len(self) // 8 + 8)
        index = len(self)
        self._length += 1
        self._table[index : index + 1].view(np.uint8).fill(0)
        self["label"][index], self["opened"][index] = label, now
        self._move(index, mean)
        return index

    def distances(self, rows: np.ndarray, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Squared distances to the means, less each row's squared norm: (rows, charts)."""
        return self["squared_norm"][among] - (2 * rows) @ self["mean"][among].T

    def project(self, rows: np.ndarray, near: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's squared distance from its `near` charts' means, and its coordinates there."""
        means, codes = self["mean"], self["codes"]
        distances: np.ndarray = np.empty(near.shape, self.dtype)
        coordinates: np.ndarray = np.empty((*near.shape, self.rank), self.dtype)
        if len(rows) == 1 or 3 * len(rows) < len(np.unique(near)):
            for i, charts in enumerate(near):
                offsets = rows[i] - means[charts]
                distances[i] = np.vecdot(offsets, offsets)
                coordinates[i] = (codes[charts].astype(self.dtype) @ offsets[..., None])[..., 0]
        else:
            for chart, pairs in groups(near.ravel()):
                row, place = np.divmod(pairs, near.shape[1])
                offsets = rows[row]
                offsets -= means[chart]
                distances[row, place] = np.vecdot(offsets, offsets)
                coordinates[row, place] = offsets @ codes[chart].astype(self.dtype).T
        return distances, coordinates * self["steps"][near]

    def add(self, rows: np.ndarray, owners: np.ndarray) -> None:
        """Give each row to a chart."""
        charts, owner, added = np.unique(owners, return_inverse=True, return_counts=True)
        before = self["count"][charts]
        after = before + added
        means = self["mean"][charts]
        averaging = (owner == np.arange(len(charts))[:, None]) / added[:, None]
        shifts = averaging.astype(self.dtype) @ rows - means
        # About this point, the new rows' scatter is exactly what the chart's scatter gains.
        pivots = means + (1 - np.sqrt(before / after)).astype(self.dtype)[:, None] * shifts
        deviations = rows - pivots[owner]
        self._move(charts, means + (added / after).astype(self.dtype)[:, None] * shifts)
        self["count"][charts] = after
        self["scatter"][charts] += np.bincount(owner, np.vecdot(deviations, deviations))

        waiting = np.zeros(len(rows), self.queue.dtype)
        waiting["chart"] = owners
        waiting["step"], waiting["codes"] = self._encode(deviations)
        self.queue = np.concatenate([_opaque(self.queue), _opaque(waiting)]).view(waiting.dtype)

    def waiting(self) -> np.ndarray:
        """How many deviations each chart has in the queue."""
        return np.bincount(self.queue["chart"], minlength=len(self))

    def fold(self, charts: np.ndarray) -> None:
        """Bring these charts' directions up to date."""
        if not len(charts):
            return
        due = np.isin(self.queue["chart"], charts, kind="table")
        queued = self.queue.compress(due)
        codes, steps = queued["codes"], queued["step"][:, None]
        for chart, rows in groups(queued["chart"]):
            deviations = codes[rows].astype(self.dtype) * steps[rows]
            self._truncate(chart, np.concatenate([self._factor(chart), deviations]))
        self.queue = self.queue.compress(~due)

    def split(self, charts: np.ndarray) -> None:
        """Cut each chart's Gaussian in half, across its first direction."""
        self.fold(charts)
        for index in charts:
            chart = self._table[index]
            variance = float(chart["variances"][0])
            direction = chart["steps"][0] * chart["codes"][0]
            shift = _HALF_NORMAL_MEAN * math.sqrt(variance) * direction
            between = _HALF_NORMAL_MEAN**2 * variance
            chart["count"] = chart["folded"] = chart["count"] / 2
            chart["scatter"] = max(0, chart["scatter"] / 2 - chart["count"] * between)
            chart["variances"][0] -= between
            order = np.argsort(-chart["variances"], kind="stable")
            for field in ("variances", "steps", "codes"):
                chart[field] = chart[field][order]
            mean = chart["mean"].copy()
            twin = self.open(int(chart["label"]), mean, int(chart["opened"]))
            _opaque(self._table)[twin] = _opaque(self._table)[index]
            self._move(index, mean + shift)
            self._move(twin, mean - shift)

    def merge(self, pairs: np.ndarray) -> None:
        """Replace each of some disjoint pairs by the one chart of all their rows."""
        self.fold(pairs.ravel())
        for kept, lost in pairs:
            first, second = self._table[kept], self._table[lost]
            share = float(second["count"] / (first["count"] + second["count"]))
            gap = second["mean"] - first["mean"]
            between = math.sqrt(first["count"] * share) * gap
            factor = np.vstack([self._factor(kept), self._factor(lost), between])
            first["count"] += second["count"]
            first["scatter"] += second["scatter"] + between @ between
            first["doubt"] += share * (second["doubt"] - first["doubt"])
            first["opened"] = min(first["opened"], second["opened"])
            self._move(kept, first["mean"] + share * gap)
            self._truncate(kept, factor)
        self.remove(pairs[:, 1])

    def remove(self, charts: np.ndarray) -> None:
        """Drop these charts. The last ones in the table take their places."""
        self.queue = self.queue.compress(~np.isin(self.queue["chart"], charts))
        for index in np.sort(charts)[::-1]:
            self._length -= 1
            _opaque(self._table)[index] = _opaque(self._table)[len(self)]
            self.queue["chart"][self.queue["chart"] == len(self)] = index
        if len(self._table) > len(self) + len(self) // 4 + 16:
            self._resize(len(self))

    def rescale(self, change: Rescaling) -> None:
        """Express every chart in new units."""
        means = self["mean"]
        means[:, change.columns] = change.of_points(means[:, change.columns])
        self["squared_norm"][:] = np.vecdot(means, means)

        shrunk = (change.ratio > 0) & (change.ratio < 1)
        change = Rescaling(*(part[shrunk] for part in change))
        lost = self._shrink(self.queue["codes"], change) * self.queue["step"] ** 2
        self["scatter"][:] -= np.bincount(self.queue["chart"], lost, len(self))
        lost = self._shrink(self["codes"], change) * self["steps"] ** 2
        self["scatter"][:] -= self["folded"] * np.vecdot(lost, self["variances"])
        self["scatter"].clip(0, out=self["scatter"])
        # Directions that lost less than this are still as orthonormal as rounding leaves them.
        tolerance = 0.01 if self["codes"].dtype == np.int8 else 0
        for chart in np.flatnonzero(lost.max(1) > tolerance).tolist():
            self._truncate(chart, self._factor(chart), self["folded"][chart])

    def _shrink(self, codes: np.ndarray, change: Rescaling) -> np.ndarray:
        """Rescale vectors in place, and return what each lost of its squared length."""
        old = codes[..., change.columns].astype(np.float32)
        new = change.of_differences(old)
        codes[..., change.columns] = new.round() if codes.dtype == np.int8 else new
        return np.vecdot(old, old) - np.vecdot(new, new)

    def _resize(self, length: int) -> None:
        table = np.zeros(length, self._table.dtype)
        _opaque(table)[: len(self)] = _opaque(self._table)[: len(self)]
        self._table = table

    def _move(self, charts: np.ndarray | int, means: np.ndarray) -> None:
        self["mean"][charts] = means
        self["squared_norm"][charts] = np.vecdot(means, means)

    def _factor(self, index: int) -> np.ndarray:
        """F, such that the chart's scatter matrix is F'F within its directions."""
        chart = self._table[index]
        lengths = np.sqrt(float(chart["folded"]) * chart["variances"]) * chart["steps"]
        return chart["codes"].astype(self.dtype) * lengths[:, None]

    def _truncate(self, index: int, factor: np.ndarray, count: float | None = None) -> None:
        """Keep the leading eigenvectors of the scatter matrix F'F of `count` rows (or all)."""
        if len(factor) >= factor.shape[1]:
            values, vectors = np.linalg.eigh(factor.T @ factor)
            directions = vectors.T[::-1][: self.rank]
        else:
            values, vectors = np.linalg.eigh(factor @ factor.T)
            directions = vectors.T[::-1][: self.rank].copy() @ factor
        values = values[::-1][: self.rank]
        real = values > 1e-6 * values[0] + 1e-12  # the rest is rounding
        _, codes = self._encode(directions)
        lengths = np.sqrt(np.vecdot(codes, codes))
        chart = self._table[index]
        chart["folded"] = count or chart["count"]
        chart["variances"] = values * real / chart["folded"]
        chart["steps"] = np.divide(1, lengths, out=np.zeros_like(lengths), where=real)
        chart["codes"] = codes

    def _encode(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Steps and codes, whose product is `vectors` to the precision that the table keeps."""
        steps = np.maximum(abs(vectors).max(1), 1e-30) / 127
        codes = vectors * (1 / steps)[:, None]
        return steps, np.rint(codes, out=codes) if self.dtype is np.float32 else codes


def _opaque(records: np.ndarray) -> np.ndarray:
    """A view without fields. NumPy copies it whole, many times faster than field by field."""
    return records.view(f"V{records.itemsize}")


def groups(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct key, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    bounds = [*starts.tolist(), len(keys)]
    return [(key, order[bounds[i] : bounds[i + 1]]) for i, key in enumerate(distinct.tolist())]
