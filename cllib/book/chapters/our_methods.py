"""Our own learners as methods with declared names, so that their stored runs outlive a refactor."""

import warnings
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from cllib.continual.baselines.network import Network
from cllib.continual.custom import OnArrays
from cllib.continual.feed import Layout
from cllib.continual.method import method
from cllib.learner.budget import DEFAULT_BYTES
from cllib.learner.classifier import ContinualClassifier
from cllib.learner.optimizer import PrecisionSGD
from cllib.runs.experiment import Count, Fraction, Positive
from cllib.training.seeds import random_stream


@method
class OurAtlas(OnArrays):
    """`ContinualClassifier(max_bytes=memory)`, which is never told what labels are to come."""

    name = "our_atlas"
    rounding = 1e-4  # directions are kept in float32

    memory: Count = DEFAULT_BYTES

    def make(self, seed: int) -> ContinualClassifier:
        return ContinualClassifier(max_bytes=self.memory)

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        super().start(layout, seeds, device)
        self.options_ = {}

    def miniature(self) -> CrowdedAtlas:
        return CrowdedAtlas(memory=250_000)


@method
class CrowdedAtlas(OurAtlas):
    """Learns noisy copies of each row, so that a few digits make charts split and then merge.

    The noise also parts equal distances, between which another machine might choose otherwise.
    """

    name = "crowded_atlas"
    COPIES = 10

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        rows, labels = x.repeat(self.COPIES, 1), y.repeat(self.COPIES)
        noise = random_stream(0, "noise", step).normal(scale=0.1, size=rows.shape)
        super().learn(rows + torch.from_numpy(noise), labels, step)
        assert isinstance(self.learner_, ContinualClassifier)
        spreads = [np.linalg.norm(chart.directions) for chart in self.learner_.charts_]
        confidence = self.learner_.predict_proba(x.flip(1).numpy()).max(1)
        return torch.tensor(np.mean(spreads) + confidence.mean())  # it has no loss


@method
class OurNetwork(OnArrays):
    """`ContinualClassifier(hidden=(width, second_width))`, with its defaults."""

    name = "our_network"
    rounding = 1e-3  # it works in float32

    width: Count = 200
    second_width: Count = 200
    group_width: Count = 50
    lr: Positive = 1.0
    prior: Positive = 200.0
    head_prior: Positive = 10.0
    max_gain: Positive = 0.3
    smoothing: Fraction = 0.1
    first_scale: Positive = 0.1

    def make(self, seed: int) -> ContinualClassifier:
        return ContinualClassifier(
            (self.width, self.second_width),
            int(random_stream(seed, "weights").integers(2**32)),
            group_width=self.group_width,
            lr=self.lr,
            prior=self.prior,
            head_prior=self.head_prior,
            max_gain=self.max_gain,
            label_smoothing=self.smoothing,
            first_scale=self.first_scale,
        )

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        super().learn(x, y, step)
        assert isinstance(self.learner_, ContinualClassifier)
        return torch.tensor(self.learner_.loss_)

    def miniature(self) -> Self:
        groups = min(2, max(1, self.width // self.group_width))
        return self.changed(width=8 * groups, group_width=8, second_width=8)


@method
class PrecisionMLP(Network):
    """`PrecisionSGD` on an ordinary MLP, with no contexts."""

    name = "precision_mlp"

    lr: Positive = 1.0
    prior: Positive = 200.0
    smoothing: Fraction = 0.1
    first_scale: Positive = 0.1

    def build(self) -> nn.Module:
        network = super().build()
        next(network.parameters()).data *= self.first_scale
        return network

    def build_optimizer(self) -> PrecisionSGD:
        return PrecisionSGD(self.network_, self.lr, self.prior, max_gain=0.3)


@method
class SmallConvNet(Network):
    """Two convolutions and two linear layers, under `PrecisionSGD`'s defaults or Adam at `lr`."""

    name = "small_conv"

    optimizer: Literal["precision", "adam"] = "precision"
    lr: Positive = 1.0
    width: Count = 16
    padding: Literal["valid", "same"] = "valid"

    def build(self) -> nn.Module:
        width, padding = self.width, self.padding
        body = nn.Sequential(
            nn.Unflatten(1, (1, *self.layout_.shape)),
            *(nn.Conv2d(1, width, 3, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(width, 2 * width, 3, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
            nn.Flatten(),
        )
        features = body(torch.zeros(1, self.layout_.features)).shape[1]
        head = nn.Linear(features, 8 * width), nn.ReLU(), nn.Linear(8 * width, self.layout_.classes)
        return body.extend(head).to(memory_format=torch.channels_last)  # type: ignore[call-overload, arg-type]

    def build_optimizer(self) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.Adam(self.network_.parameters(), self.lr, fused=True)
        return PrecisionSGD(self.network_, self.lr)

    def is_convolutional(self) -> bool:
        return True

    def miniature(self) -> Self:
        return self.changed(width=2, padding="same")


class _Hoarder:
    """Keeps every row, and fits a model to them all when it is first asked to predict."""

    def __init__(self, model: Pipeline) -> None:
        self.model, self.is_fitted = model, False
        self.batches: list[tuple[np.ndarray, np.ndarray]] = []

    def partial_fit(self, X: np.ndarray, y: np.ndarray) -> None:
        self.batches.append((X, y))
        self.is_fitted = False

    def predict(self, X: np.ndarray) -> np.ndarray:
        if not self.is_fitted:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self.model.fit(*map(np.concatenate, zip(*self.batches, strict=True)))
            self.is_fitted = True
        return self.model.predict(X)


@method
class OfflineMLP(OnArrays):
    """scikit-learn's `MLPClassifier` on standardised columns, shown all the rows many times."""

    name = "offline_mlp"

    passes: Count = 500  # or fewer, once its loss stops falling

    def make(self, seed: int) -> _Hoarder:  # type: ignore[override]
        network = MLPClassifier(random_state=seed, max_iter=self.passes)
        return _Hoarder(make_pipeline(StandardScaler(), network))

    def miniature(self) -> Self:
        return self.changed(passes=5)
