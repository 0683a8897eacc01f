"""Methods that only keep sums, so that the order of the rows hardly matters to them."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from cllib.continual.feed import Layout
from cllib.continual.method import Method, method
from cllib.runs.experiment import Count, Fraction, Positive
from cllib.training.progress import Part
from cllib.training.seeds import draw


@method
class NearestMean(Method):
    """The class whose mean row is nearest."""

    name = "nearest_mean"

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        self.means_ = torch.zeros(layout.classes, layout.features, device=device)
        self.counts_ = torch.zeros(layout.classes, dtype=torch.long, device=device)

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        offsets = x - self.means_[y]
        self.counts_.index_add_(0, y, torch.ones_like(y))
        self.means_.index_add_(0, y, offsets / self.counts_[y, None])
        return offsets.square().mean()

    def scores(self, x: Tensor) -> Tensor:
        return self._among_seen(-torch.cdist(x, self.means_))

    def _among_seen(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(self.counts_ == 0, -math.inf)

    def parts(self) -> dict[str, Part]:
        return {"means": self.means_, "counts": self.counts_}


@method
class StreamingLDA(NearestMean):
    """The nearest class mean, under one covariance that all classes share.

    Args:
        shrinkage: How far that covariance is moved towards a sphere of the same total variance.
    """

    name = "streaming_lda"
    ranges = {"shrinkage": (1e-6, 0.7)}

    shrinkage: Fraction = 0.01

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        super().start(layout, seeds, device)
        self.scatter_ = torch.zeros(layout.features, layout.features, device=device)
        self.weights_: Tensor | None = None

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        before = x - self.means_[y]
        loss = super().learn(x, y, step)
        self.scatter_.addmm_(before.T, x - self.means_[y])  # Welford's update, for a batch
        self.weights_ = None
        return loss

    def scores(self, x: Tensor) -> Tensor:
        if self.weights_ is None:
            covariance = self.scatter_.double() / self.counts_.sum()
            sphere = self.shrinkage * covariance.diagonal().mean() + 1e-12
            covariance.mul_(1 - self.shrinkage).diagonal().add_(sphere)
            self.weights_ = torch.linalg.solve(covariance, self.means_.T.double())
        offsets = (self.means_.T * self.weights_).sum(0) / 2
        return self._among_seen(x.double() @ self.weights_ - offsets)

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"scatter": self.scatter_}


@method
class RandomRidge(Method):
    """Ridge regression onto one-hot labels, from random Fourier features of a Gaussian kernel.

    Args:
        features: How many. The state grows with their square.
        sharpness: The kernel is exp(-sharpness * d² / s²), where s² is the mean squared distance
            between rows of the first batch.
        ridge: The penalty on the squared weights.
    """

    name = "random_ridge"
    ranges = {"sharpness": (0.1, 5.0), "ridge": (1e-3, 1.0)}

    features: Count = 2000
    sharpness: Positive = 0.7
    ridge: Positive = 0.01

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        shape = layout.features, self.features
        self.directions_ = draw(seeds, lambda r: r.normal(size=shape), "features", device=device)[0]
        phases = draw(seeds, lambda r: r.random(self.features), "phases", device=device)[0]
        self.phases_ = 2 * math.pi * phases
        self.gram_ = torch.zeros(self.features, self.features, device=device)
        self.sums_ = torch.zeros(layout.classes, self.features, device=device)
        self.weights_: Tensor | None = None

    def embed(self, x: Tensor) -> Tensor:
        return torch.addmm(self.phases_, x, self.directions_).cos_() * (2 / self.features) ** 0.5

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        if step == 0:
            variance = x.var(0, correction=0).sum()
            self.directions_ *= (self.sharpness / torch.where(variance > 0, variance, 1)).sqrt()
        embedded = self.embed(x)
        self.gram_.addmm_(embedded.T, embedded)
        self.sums_.index_add_(0, y, embedded)
        self.weights_ = None
        return embedded[:, 0].mean()  # it has no loss, so the opening checks the features

    def scores(self, x: Tensor) -> Tensor:
        if self.weights_ is None:
            gram = self.gram_.to(torch.float64, copy=True)
            gram.diagonal().add_(self.ridge)
            self.weights_ = torch.linalg.solve(gram, self.sums_.T.double()).to(x.dtype)
        return self.embed(x) @ self.weights_

    def parts(self) -> dict[str, Part]:
        return {
            "directions": self.directions_,
            "phases": self.phases_,
            "gram": self.gram_,
            "sums": self.sums_,
        }

    def miniature(self) -> Self:
        return self.changed(features=20)
