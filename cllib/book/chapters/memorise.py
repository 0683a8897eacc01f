"""The experiment of Cao's Fig. 2: memorise random pairs."""

import math
import time
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Literal

import numpy as np
import torch
from torch import nn

from cllib.book.chapters.regression import (
    count_parameters,
    network,
    squared_error,
    training_step,
)
from cllib.book.sweeps import Reseedable
from cllib.ideas.adam import Adam
from cllib.ideas.networks import Model
from cllib.kernels.operator import plain_pytorch
from cllib.runs.experiment import (
    Arrays,
    Count,
    Fraction,
    Logs,
    Positive,
    validated,
)
from cllib.training.progress import Progress
from cllib.training.seeds import draw, seeded, stack, take

Data = Literal["random", "clustered", "linear"]
SIZE = 16  # of an input and of an output
BLOCK = 25  # epochs whose shuffles are drawn at once
CLUSTERS, CLUSTER_SPREAD = 10, 0.5


@validated
class Memorise(Reseedable):
    """Fit fixed pairs offline. The defaults are the paper's Bundle of Fig. 2a."""

    name = "memorise"

    model: Model = "bundle"
    hidden: Count = 16
    data: Data = "random"
    samples: Count = 200
    batch: Count = 20
    epochs: Count = 2000
    lr: Positive = 1e-3
    decay: Fraction = 0.995  # of the learning rate, each epoch

    def network(self) -> nn.Module:
        last: Model = "bundle" if self.model == "bundle" else "mlp"
        return network(self.model, SIZE, self.hidden, SIZE, last)

    def pairs(self, rng: np.random.Generator) -> np.ndarray:
        """(samples, 2 * SIZE): inputs beside outputs, each with unit variance."""
        x, y = rng.normal(size=(2, self.samples, SIZE))
        if self.data == "clustered":
            centres = rng.normal(size=(CLUSTERS, SIZE))[np.arange(self.samples) % CLUSTERS]
            x = math.sqrt(1 - CLUSTER_SPREAD**2) * centres + CLUSTER_SPREAD * x
        elif self.data == "linear":
            y = x @ rng.normal(size=(SIZE, SIZE)) / math.sqrt(SIZE)
        return np.hstack([x, y])

    def shuffles(self, rng: np.random.Generator) -> np.ndarray:
        return rng.permuted(np.tile(np.arange(self.samples), (BLOCK, 1)), axis=1)

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        seeds = self.shifted(seeds)
        pairs = draw(seeds, self.pairs, "pairs", device=device)
        model = stack(self.network, seeds).to(device)
        optimizer = Adam(model.parameters(), self.lr)
        step = training_step(model, optimizer, squared_error)
        loss = pairs.new_zeros(len(seeds), self.epochs)
        shuffles = lru_cache(1)(partial(draw, seeds, self.shuffles, "order", device=device))
        for epoch in progress.steps(self.epochs, model=model, optimizer=optimizer, loss=loss):
            optimizer.lr.fill_(self.lr * self.decay**epoch)
            order = shuffles(epoch // BLOCK)[:, epoch % BLOCK]
            x, y = take(pairs, order).split(SIZE, dim=-1)
            batches = zip(x.split(self.batch, 1), y.split(self.batch, 1), strict=True)
            loss[:, epoch] = torch.stack([progress.record(step(*b)) for b in batches]).mean(0)

        windows = np.array_split(np.arange(self.epochs), min(self.epochs, 200))
        return {
            "loss": torch.stack([loss[:, window].mean(1) for window in windows], dim=1),
            "epoch": np.tile([window[-1] + 1 for window in windows], (len(seeds), 1)),
            "parameters": np.full(len(seeds), count_parameters(self.network)),
        }

    def miniature(self) -> Memorise:
        return self.changed(hidden=3, samples=CLUSTERS + 2, batch=CLUSTERS, epochs=BLOCK + 1)

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "final loss", logs["loss"][:, -1]


@validated
class EpochCost(Memorise):
    """Time an epoch as the paper would have: plain eager PyTorch, one model at a time, on a CPU."""

    name = "epoch_cost"
    timings = ("seconds",)

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        seeds = self.shifted(seeds)
        pairs = draw(seeds, self.pairs, "pairs")[0]
        model = seeded(self.network, seeds[0])
        optimizer = torch.optim.Adam(model.parameters(), self.lr)

        def epoch() -> float:
            start = time.thread_time()  # wall-clock time, less what other programs took
            for batch in pairs.split(self.batch):
                loss = squared_error(model(batch[:, :SIZE]), batch[:, SIZE:])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                progress.record(loss.detach()[None])
            return time.thread_time() - start

        with plain_pytorch():
            return {"seconds": np.median([epoch() for _ in range(self.epochs)])[None]}

    def miniature(self) -> Memorise:
        return super().miniature().changed(epochs=2)

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "seconds an epoch", logs["seconds"]

    def group(self) -> int:
        return 1

    def runs_on_gpu(self) -> bool:
        return False
