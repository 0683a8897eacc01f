"""Cao Fig. 2: how fast, and how well, each network memorises random pairs."""

import math
import time
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Literal

import numpy as np
import torch
from torch import nn

from cllib.book.chapters.regression import (
    MODELS,
    count_parameters,
    matched_width,
    network,
    squared_error,
    training_step,
)
from cllib.book.claims import Claim, Measure, Runs, under
from cllib.book.plans import Chapter
from cllib.book.sweeps import Reseedable
from cllib.ideas.adam import Adam
from cllib.ideas.networks import Model
from cllib.kernels.operator import plain_pytorch
from cllib.runs.experiment import (
    Arrays,
    Count,
    Fraction,
    Logs,
    Plan,
    Positive,
    Run,
    validated,
)
from cllib.training import metrics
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

    def miniature(self) -> "Memorise":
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


def plan(seeds: int, widths: Sequence[int], epochs: int, timed: int) -> Plan:
    def run(model: Model, hidden: int, data: Data = "random", epochs: int = epochs) -> Run:
        return Run(Memorise(model, hidden, data, epochs=epochs), seeds)

    def matched(model: Model, bundle_width: int) -> int:
        parameters = count_parameters(Memorise("bundle", bundle_width).network)
        return bundle_width if model == "bundle" else matched_width(model, SIZE, SIZE, parameters)

    runs = {}
    for model in MODELS:
        hidden = 323 if model == "mlp" else matched(model, 16)
        runs[f"curve.{model}"] = run(model, hidden)
        runs[f"faster.{model}"] = Run(Memorise(model, hidden, epochs=epochs, lr=0.01), seeds)
        runs[f"cost.{model}"] = Run(EpochCost(model, hidden, epochs=timed), seeds)
        runs |= {f"sizes.{model}.{width}": run(model, matched(model, width)) for width in widths}
        if model != "glu":
            runs[f"clustered.{model}"] = run(model, hidden, "clustered")
            runs[f"simple.{model}"] = run(model, hidden, "linear", epochs=50)
    return runs


def final(runs: Runs, name: str) -> np.ndarray:
    """log10 of the last training loss."""
    return np.log10(runs[name]["loss"][:, -1])


def sweep(runs: Runs, model: str) -> tuple[np.ndarray, np.ndarray]:
    """Parameter counts (sizes,) and final losses (seeds, sizes) of Fig. 2b."""
    sizes = list(under(runs, f"sizes.{model}").values())
    counts = np.array([run["parameters"][0] for run in sizes])
    return counts, np.stack([run["loss"][:, -1] for run in sizes], axis=1)


def _lower_loss(runs: Runs) -> list[Measure]:
    bundle, mlp, glu = (final(runs, f"curve.{model}") for model in ("bundle", "mlp", "glu"))
    what = "log10 of the final training loss"
    return [
        Measure(f"{what}, MLP minus Bundle", mlp - bundle, above=0),
        Measure(f"{what}, GLU minus Bundle", glu - bundle),
        Measure(f"{what} at ten times the learning rate, Bundle", final(runs, "faster.bundle")),
        Measure(f"{what} at ten times the learning rate, MLP", final(runs, "faster.mlp")),
    ]


def _sooner(runs: Runs) -> list[Measure]:
    target = runs["curve.mlp"]["loss"][:, -1:]

    def seconds_to_reach(model: str, slack: float = 1.0) -> np.ndarray:
        curve = runs[f"curve.{model}"]
        # A run that never gets there is charged twice its length.
        never = 2 * curve["epoch"][:, -1:]
        epochs = np.where(curve["loss"] <= slack * target, curve["epoch"], never).min(1)
        diverged = np.isnan(curve["loss"][:, -1])
        return np.where(diverged, np.nan, epochs * runs[f"cost.{model}"]["seconds"])

    # The MLP's rate decays to nothing, so it is timed only until it is within 5% of its end.
    mlp = seconds_to_reach("mlp", slack=1.05)
    cost = runs["cost.bundle"]["seconds"] / runs["cost.mlp"]["seconds"]
    return [
        Measure(
            "time to reach the MLP's final loss, Bundle divided by MLP",
            seconds_to_reach("bundle") / mlp,
            below=1,
        ),
        Measure("time for an epoch, Bundle divided by MLP", cost, above=1, paper="about 4"),
        Measure(
            "time to reach that loss, GLU divided by MLP (never counts as twice the run)",
            seconds_to_reach("glu") / mlp,
        ),
    ]


def _steeper(runs: Runs) -> list[Measure]:
    def slope(model: str) -> np.ndarray:
        counts, losses = sweep(runs, model)
        return metrics.slope(counts / 1e4, np.log10(losses))

    what = "change in log10 of the final loss per 10,000 parameters"
    return [
        Measure(f"{what}, MLP minus Bundle", slope("mlp") - slope("bundle"), above=0),
        Measure(f"{what}, GLU minus Bundle", slope("glu") - slope("bundle")),
    ]


def _clusters_help(runs: Runs) -> list[Measure]:
    lead = {
        data: final(runs, f"{data}.mlp") - final(runs, f"{data}.bundle")
        for data in ("clustered", "curve")
    }
    return [
        Measure(
            "the Bundle's lead in log10 of the final loss, clustered inputs minus random ones",
            lead["clustered"] - lead["curve"],
            above=0,
        ),
        Measure(
            "the Bundle's lead in log10 of the final loss, on clustered inputs", lead["clustered"]
        ),
    ]


def _simple_tasks(runs: Runs) -> list[Measure]:
    gap = np.log10(runs["simple.bundle"]["loss"] / runs["simple.mlp"]["loss"]).mean(1)
    return [Measure("mean log10 loss while learning a linear map, Bundle minus MLP", gap, above=0)]


CHAPTER = Chapter(
    "capacity",
    {
        "quick": lambda: plan(3, (4, 12, 24), epochs=50, timed=5),
        "paper": lambda: plan(20, (4, 8, 12, 16, 20, 24), epochs=2000, timed=20),
    },
    [
        Claim(
            "C1",
            "Cao 2a",
            "At equal parameters, the Bundle ends with a lower training loss than the MLP.",
            _lower_loss,
        ),
        Claim(
            "C2",
            "Cao 2a",
            "The Bundle reaches the MLP's final loss sooner, though an epoch costs more.",
            _sooner,
        ),
        Claim(
            "C3",
            "Cao 2b",
            "The Bundle's final loss falls faster than the MLP's as parameters are added.",
            _steeper,
        ),
        Claim(
            "C17",
            "Cao §3.1",
            "The Bundle's advantage in capacity over the MLP grows on clustered data.",
            _clusters_help,
        ),
        Claim(
            "C18",
            "Cao §3.3",
            "On very simple tasks the MLP learns slightly faster than the Bundle.",
            _simple_tasks,
        ),
    ],
)
