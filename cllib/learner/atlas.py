"""The atlas: which chart a row goes to, and when charts open, split, merge and are dropped."""

import math
from typing import NamedTuple

import numpy as np

from cllib.learner.budget import MAX_UNREAD, Budget, cheapest_pairs
from cllib.learner.charts import Charts, groups
from cllib.learner.evidence import Calibration, ErrorRates, Evidence, class_odds, weigh
from cllib.learner.units import Units

_BOOKKEEPING = 3000  # bytes of names and small numbers in a pickle
_SIZE = 3.2  # a chart splits at this many rows times sqrt(features)...
_MIN_SIZE = 20  # ...or at this many, if that is more
_CROWDED = 1.8  # ...or at this many times the average that the budget forces
_FOLD = 32  # deviations that a chart folds in at once; fewer while it is small
_FAR = 2.5  # squared distance, in a chart's spreads, beyond which a row is foreign to it
_FOREIGN = 1 / 3  # the share of a class's latest rows that must be foreign to open a chart
_AUDITED = 16  # of each `features` rows, this many are predicted before they are learned
_FORGET = 0.25  # weight of the latest claim in a chart's doubt
_DISPROVED = 0.65  # the doubt at which a chart is dropped


class Chart(NamedTuple):
    """One chart, in the units of the input.

    A row `mean + a @ directions`, with standard normal `a`, is typical of the chart.
    """

    label: object
    rows: float  # how many it stands for; a split halves this
    mean: np.ndarray  # (features,)
    directions: np.ndarray  # (rank, features), each one standard deviation long, longest first


class Atlas:
    """A mixture of probabilistic PCA for each class, learned in one pass within a byte budget.

    Rows are float64 in the input's units, and labels count from 0. Call `make_room` first.
    """

    budget: Budget

    def __init__(self, features: int) -> None:
        self.features = features
        self.units = Units(features)
        self.charts = Charts(features)
        self.calibration = Calibration()
        self.class_rows = np.zeros(0, np.int64)  # rows of each class that the charts have had
        self._unread_rows, self._unread_labels = np.zeros((0, features)), np.zeros(0, np.int64)
        self._spread = 1.0  # see `weigh`
        self._errors = ErrorRates()
        self._owed = 0.0  # rows due for an audit

    def __len__(self) -> int:
        return len(self.charts)

    def make_room(
        self, max_bytes: float, classes: int, reserved: int, renumbered: np.ndarray | None = None
    ) -> None:
        """Set the budget and the number of classes, or raise and change nothing.

        The caller needs `reserved` of the bytes. Label i becomes `renumbered[i]`.
        """
        fixed = reserved + self.units.nbytes + _BOOKKEEPING + 8 * classes
        self.budget = Budget.divide(max_bytes, fixed, classes, self.charts)
        if renumbered is None:
            renumbered = np.arange(len(self.class_rows))
        self.charts["label"][:] = renumbered[self.charts["label"]]
        self._unread_labels = renumbered[self._unread_labels]
        self.class_rows = np.bincount(renumbered, self.class_rows, classes).astype(np.int64)
        self._fold_due()
        self._merge_to_budget()

    def learn(self, rows: np.ndarray, labels: np.ndarray) -> None:
        """Learn from the rows, unless they are so few that they can wait for more."""
        self._unread_rows = np.concatenate([self._unread_rows, rows])
        self._unread_labels = np.concatenate([self._unread_labels, labels])
        rarest = self.class_rows[self._unread_labels].min()
        if len(self._unread_labels) >= min(self._block(), self.budget.unread, rarest / 16):
            self.flush_rows()

    def flush_rows(self) -> None:
        """Give every unread row to a chart."""
        rows, labels = self._unread_rows, self._unread_labels
        self._unread_rows, self._unread_labels = rows[:0].copy(), labels[:0].copy()
        while len(rows):
            block = len(rows) if len(rows) < 2 * self._block() else self._block()
            self._learn_block(rows[:block], labels[:block])
            rows, labels = rows[block:], labels[block:]

    def flush(self) -> None:
        """Leave nothing waiting."""
        self.flush_rows()
        self.charts.fold(np.arange(len(self)))

    def predict_proba(self, rows: np.ndarray) -> np.ndarray:
        chunk = max(1, 2**23 // max(len(self), self.features, len(self.class_rows), 512))
        odds = [
            self._odds(self._weigh(self.units.scale(rows[i : i + chunk], self.charts.dtype)))
            for i in range(0, len(rows), chunk)
        ]
        return self.calibration.probabilities(np.concatenate(odds))

    def describe(self, classes: np.ndarray) -> list[Chart]:
        charts, units = self.charts, self.units
        lengths = np.sqrt(charts["variances"]) * charts["steps"]
        described = []
        for i in np.lexsort([-charts["count"], charts["label"]]):
            directions = (lengths[i, :, None] * charts["codes"][i])[lengths[i] > 0] * units.span
            mean = units.low + charts["mean"][i] * units.span
            label = classes[charts["label"][i]]
            described.append(Chart(label, float(charts["count"][i]), mean, directions))
        return described

    def _learn_block(self, rows: np.ndarray, labels: np.ndarray) -> None:
        if change := self.units.observe(rows):
            self.charts.rescale(change)
            self._pool_spread()
        rows = self.units.scale(rows, self.charts.dtype)
        self._audit(rows, labels)
        owners = np.empty(len(rows), np.int64)
        for label, members in groups(labels):
            owners[members] = self._assign(rows[members], label)
        self.charts.add(rows, owners)
        self.class_rows += np.bincount(labels, minlength=len(self.class_rows))
        self._fold_due()
        self._split_full(np.unique(owners))
        self._merge_to_budget()
        self._pool_spread()

    def _assign(self, rows: np.ndarray, label: int) -> np.ndarray:
        """Each row's nearest chart of its class. Rows far from all of them open a new one."""
        now = int(self.class_rows.sum())
        own = np.flatnonzero(self.charts["label"] == label)
        if not len(own):
            return np.full(len(rows), self.charts.open(label, rows.mean(0), now))
        distances = self.charts.distances(rows, own) + np.vecdot(rows, rows)[:, None]
        owners, nearest = own[distances.argmin(1)], distances.min(1)
        far = nearest > self._reach(owners)
        if far.mean() >= _FOREIGN:
            centre = rows[far].mean(0)
            closer = np.square(rows - centre).sum(1) < nearest
            if closer.any():
                owners[closer] = self.charts.open(label, centre, now)
        return owners

    def _reach(self, charts: np.ndarray, explained: np.ndarray | float = 0.0) -> np.ndarray:
        """The squared distance within which each chart's rows are expected.

        It is measured from the mean, less whatever scatter is `explained`.
        """
        count, prior_rows = self.charts["count"][charts], 4
        scatter = np.maximum(self.charts["scatter"][charts] - explained, 0)
        spread = (scatter + prior_rows * self._spread) / (count + prior_rows)
        # With few features, distances vary more about their mean.
        return (_FAR + 10 / self._varying()) * (1 + 1 / count) * spread

    def _audit(self, rows: np.ndarray, labels: np.ndarray) -> None:
        """Predict some rows before they are learned, to calibrate and to notice drift."""
        if np.count_nonzero(self.class_rows) < 2:
            return
        # Narrow rows are cheap to predict, and many errors call for a closer look.
        self._owed += len(rows) * min(
            1, max(_AUDITED / self._varying(), 4 * self._errors.recent**2)
        )
        chosen = np.flatnonzero(self.class_rows[labels])[: int(self._owed)]
        if self._owed < _AUDITED or not len(chosen):
            return
        self._owed = 0.0
        evidence, truth = self._weigh(rows[chosen]), labels[chosen]
        odds = self._odds(evidence)
        self._errors.update(odds.argmax(1) != truth)
        familiar = self._is_familiar(evidence)
        arrived = np.bincount(labels, minlength=len(self.class_rows))
        surge = arrived / np.maximum(self.class_rows, 1)
        self.calibration.update(odds[familiar], truth[familiar], surge)

        # A class that has stopped arriving cannot defend its charts: that is not drift.
        last_position = np.full(len(self.class_rows), -1)
        np.maximum.at(last_position, labels, np.arange(len(labels)))
        claimants = self.charts["label"][evidence.charts]
        arriving = last_position[claimants] >= chosen[:, None]
        self._judge(evidence, claimants == truth[:, None], arriving & familiar[:, None])

    def _is_familiar(self, evidence: Evidence) -> np.ndarray:
        """Whether each row is like some chart's. Mistakes on a new kind of row are not drift.

        A large chart reaches far, so the row must also lie near the plane of its directions.
        """
        near = evidence.charts
        off_plane = evidence.distances - np.vecdot(evidence.coordinates, evidence.coordinates)
        explained = self.charts["folded"][near] * self.charts["variances"][near].sum(2)
        is_close = evidence.distances < self._reach(near)
        return (is_close & (off_plane < self._reach(near, explained))).any(1)

    def _judge(self, evidence: Evidence, own: np.ndarray, liable: np.ndarray) -> None:
        """Doubt the charts that claimed other classes' rows, and drop those that keep doing so."""
        scores = evidence.scores
        best_own = np.where(own, scores, -np.inf).max(1, keepdims=True)
        right = own & (scores == best_own)
        wrong = ~own & (scores > best_own) & liable
        if not self._errors.risen:
            # Where classes merely overlap, many charts outscore the right one. Blame only the best.
            wrong &= scores == 0
        hits = np.bincount(evidence.charts[right], minlength=len(self))
        misses = np.bincount(evidence.charts[wrong], minlength=len(self))
        claims, doubt = hits + misses, self.charts["doubt"]
        doubt += (misses / np.maximum(claims, 1) - doubt) * (1 - (1 - _FORGET) ** claims)
        if (disproved := np.flatnonzero(doubt > _DISPROVED)).size:
            # A class whose every chart goes is arriving, so it opens another in this block.
            self.charts.remove(disproved)

    def _fold_due(self) -> None:
        charts = self.charts
        excess = max(0, len(charts.queue) - self.budget.queued)
        due = charts.waiting() >= np.clip(charts["folded"] / 2, 1, _FOLD)
        due[charts.queue["chart"][:excess]] = True
        charts.fold(np.flatnonzero(due))

    def _split_full(self, grown: np.ndarray) -> None:
        full = self.charts["count"][grown] > self._full()
        self.charts.split(grown[full & (self.charts["variances"][grown, 0] > 0)])

    def _merge_to_budget(self) -> None:
        limit = self.budget.charts
        if len(self) <= limit:
            return
        # The search for pairs is costly, so each one frees a little more than it must.
        target = max(limit - limit // 32, len(self.class_rows))
        while len(self) > target:
            wanted = min(len(self) - target, len(self) // 8 + 1)
            self.charts.merge(
                cheapest_pairs(self.charts, wanted, int(self.class_rows.sum()), self._full())
            )

    def _pool_spread(self) -> None:
        freedom = np.maximum(self.charts["count"] - 1, 0)[self.charts["scatter"] > 1e-9].sum()
        # One imagined row stands in until there are real ones.
        self._spread = float((self.charts["scatter"].sum() + self._varying() / 50) / (freedom + 1))

    def _weigh(self, rows: np.ndarray) -> Evidence:
        return weigh(self.charts, rows, self._varying(), self._spread)

    def _odds(self, evidence: Evidence) -> np.ndarray:
        labels = self.charts["label"][evidence.charts]
        return class_odds(evidence.scores, labels, len(self.class_rows)) * (self.class_rows > 0)

    def _varying(self) -> int:
        return max(1, self.units.varying)

    def _size(self) -> float:
        return max(_MIN_SIZE, _SIZE * math.sqrt(self._varying()))

    def _full(self) -> float:
        return max(self._size(), _CROWDED * self.charts["count"].sum() / self.budget.charts)

    def _block(self) -> int:
        return min(MAX_UNREAD, max(32, int(self._size())))
