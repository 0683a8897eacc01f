"""What the charts say about a row, and how that becomes calibrated probabilities."""

import math
from typing import NamedTuple

import numpy as np

from cllib.learner.charts import Charts

_SHORTLIST = 24  # charts whose directions are consulted for a row
_NOISE = 0.1  # variance in every direction, in units of spread / sqrt(features)
_TAILS = 8.0  # degrees of freedom of Student's t
_INDEPENDENT = 50  # more features than this are taken to repeat each other's evidence
_DOUBT = 4.0  # a chart's weight is its count times (1 - doubt) to this power

_SHARPNESSES = np.geomspace(1 / 8, 8, 37)
_MEMORY = 4000  # predictions that calibration and the usual error rate remember
_RECENT = 32  # predictions that the recent error rate remembers
_RISE = 2.0  # a recent error rate this many times the usual one suggests drift


class Evidence(NamedTuple):
    """For each row, the charts with the nearest means. Each is (rows, shortlist)."""

    charts: np.ndarray
    distances: np.ndarray  # squared, to the mean
    coordinates: np.ndarray  # along the directions, on a further axis
    scores: np.ndarray  # tempered log density, relative to the row's best chart


def weigh(charts: Charts, rows: np.ndarray, features: int, spread: float) -> Evidence:
    """Score rows under probabilistic PCA with heavy tails.

    `features` counts the columns that vary. `spread` is the mean squared distance of rows from
    their charts' means, pooled over all charts; it sets the noise that all charts share.
    """
    shortlist = min(_SHORTLIST, len(charts))
    near = charts.distances(rows).argpartition(shortlist - 1)[:, :shortlist]
    distances, coordinates = charts.project(rows, near)
    noise = _NOISE * spread / math.sqrt(features)
    variances: np.ndarray = charts["variances"][near].astype(charts.dtype)
    widened = variances + noise
    explained = np.vecdot(coordinates * coordinates, variances / widened)
    mahalanobis = np.maximum(distances - explained, 0) / noise
    misfit = (_TAILS + features) * np.log(_TAILS + mahalanobis) + np.log(widened / noise).sum(2)
    weights = charts["count"][near] * (1 - charts["doubt"][near]) ** _DOUBT
    scores = (np.log(weights) - misfit / 2) / max(1, features / _INDEPENDENT)
    return Evidence(near, distances, coordinates, scores - scores.max(1, keepdims=True))


def class_odds(scores: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Sum the shortlisted charts' densities by class: (rows, classes), not normalised."""
    densities = np.exp(scores)
    cells = labels + classes * np.arange(len(labels))[:, None]
    odds = np.bincount(cells.ravel(), densities.ravel(), len(labels) * classes).reshape(-1, classes)
    # The charts left off the list are taken to add up to the least of those on it.
    return odds + (densities.min(1, keepdims=True) / classes + 1e-30)


class Calibration:
    """Temperature scaling, fitted to predictions made for rows before they were learned."""

    def __init__(self) -> None:
        self.sharpness = 1.0
        self._losses = np.zeros(len(_SHARPNESSES))

    def probabilities(self, odds: np.ndarray) -> np.ndarray:
        odds = odds**self.sharpness
        return odds / odds.sum(1, keepdims=True)

    def update(self, odds: np.ndarray, labels: np.ndarray, surge: np.ndarray) -> None:
        """`surge` is how much commoner each class is now than in the whole stream.

        Without it, a class that has just arrived would make every prediction look too sure.
        """
        sharpened = odds ** _SHARPNESSES[:, None, None] * surge  # (sharpness, rows, classes)
        right = sharpened[:, np.arange(len(labels)), labels] / sharpened.sum(2)
        self._losses *= (1 - 1 / _MEMORY) ** len(labels)
        self._losses -= np.log(right + 1e-3).sum(1)  # so that a wrong label costs only so much
        prior = 2 * np.log(_SHARPNESSES) ** 2
        self.sharpness = float(_SHARPNESSES[np.argmin(self._losses + prior)])


class ErrorRates:
    """The share of predictions that were wrong, on a short and on a long time scale."""

    def __init__(self) -> None:
        self.recent = self.usual = 0.0
        self._predictions = 0

    @property
    def risen(self) -> bool:
        return self.recent > _RISE * self.usual

    def update(self, wrong: np.ndarray) -> None:
        self._predictions = min(self._predictions + len(wrong), _MEMORY)
        self.recent += (wrong.mean() - self.recent) * (1 - (1 - 1 / _RECENT) ** len(wrong))
        self.usual += (wrong.mean() - self.usual) * len(wrong) / self._predictions
