"""Cao Fig. 3c-d: learn to perfect recall, forget on noise, and repeat."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cllib.book.chapters.linear_tasks import LinearTasks
from cllib.book.chapters.regression import cross_entropy, network, training_step
from cllib.book.claims import Claim, Measure, Runs
from cllib.book.plans import Chapter
from cllib.book.sweeps import Reseedable
from cllib.ideas.adam import Adam
from cllib.ideas.networks import Model
from cllib.runs.experiment import (
    Arrays,
    Count,
    Logs,
    Plan,
    Positive,
    Run,
    validated,
)
from cllib.training import metrics
from cllib.training.metrics import accuracy
from cllib.training.progress import Progress
from cllib.training.seeds import random_stream, stack

WATCHED = 2  # the repetitions whose decay Fig. 3c shows
EVERY = 5  # steps between two measurements of a decaying recall
BLOCK = 50  # steps whose batches are drawn at once
CHUNK = 500  # samples tested before asking whether a seed can still be perfect


@validated
class Spaced(Reseedable):
    """The defaults are the paper's Bundle. Noise is normal inputs with uniform labels."""

    name = "spaced"

    model: Model = "bundle"
    hidden: Count = 16
    classes: Annotated[int, Field(ge=2)] = 20
    samples: Count = 500  # in each class
    repetitions: Annotated[int, Field(ge=3)] = 10
    learning_steps: Count = 501  # at most
    decay_steps: Annotated[int, Field(ge=4 * EVERY)] = 501
    batch: Count = 100
    lr: Positive = 1e-3

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        seeds = self.shifted(seeds)
        (seed,) = seeds
        x, _ = LinearTasks.draw(seeds, self.classes, device).sample(seeds, self.samples, "training")
        x = x.transpose(1, 2).flatten(1, 2)  # the classes take turns
        labels = torch.arange(x.shape[1], device=device) % self.classes
        model = stack(lambda: network(self.model, 16, self.hidden, self.classes), seeds).to(device)
        optimizer = Adam(model.parameters(), self.lr)
        update = training_step(model, optimizer, cross_entropy)
        updates = torch.tensor(0)  # in the whole run
        age = torch.tensor(0)  # the updates in this phase of learning or of decay

        @lru_cache(1)
        def draws(block: int) -> tuple[Tensor, Tensor]:
            shape = BLOCK, self.batch
            rows = random_stream(seed, "rows", block).integers(0, len(labels), shape)
            noise = random_stream(seed, "noise", block).standard_normal((*shape, 16), np.float32)
            return torch.from_numpy(rows).to(device), torch.from_numpy(noise).to(x)

        def step(on_noise: bool) -> None:
            block, position = divmod(int(updates), BLOCK)
            rows, noise = (values[position] for values in draws(block))
            inputs = noise[None] if on_noise else x[:, rows]
            # A random sample's label is as good a label for noise as any.
            progress.record(update(inputs, labels[None, rows]))
            updates.add_(1)
            age.add_(1)

        @torch.no_grad()
        def recall(first: int | None = None) -> float:
            return accuracy(model(x[:, :first]), labels[:first]).item()

        def learn(repetition: int) -> None:
            while age < self.learning_steps:
                step(on_noise=False)
                if recall(first=CHUNK) == 1 and recall() == 1:
                    break
            log["steps"][0, repetition] = age

        def decay(repetition: int) -> None:
            while age < self.decay_steps:
                if repetition < WATCHED and age % EVERY == 0:
                    log["recall"][0, repetition, age // EVERY] = recall()
                step(on_noise=True)

        log = {
            "steps": torch.zeros(1, self.repetitions),
            "recall": torch.zeros(1, WATCHED, len(range(0, self.decay_steps, EVERY))),
        }
        phases = [partial(phase, n) for n in range(self.repetitions) for phase in (learn, decay)]
        phases.pop()  # nothing is measured in the last decay
        for number in progress.steps(
            len(phases), model=model, optimizer=optimizer, updates=updates, age=age, log=log
        ):
            phases[number]()
            age.zero_()
        return log

    def miniature(self) -> "Spaced":
        # A rate at which it reaches perfect recall, and loses some, in so few steps.
        sizes = {"hidden": 4, "classes": 4, "samples": 10, "batch": 8, "lr": 0.05}
        return self.changed(repetitions=3, learning_steps=40, decay_steps=5 * EVERY, **sizes)

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "recall after the first decay", logs["recall"][:, 0, -1]

    def group(self) -> int:
        return 1  # each seed reaches perfect recall at a step of its own


def plan(seeds: int, **settings: int) -> Plan:
    return {
        "bundle": Run(Spaced("bundle", 16, **settings), seeds),
        "mlp": Run(Spaced("mlp", 155, **settings), seeds),
    }


def fit_decay(recall: np.ndarray) -> tuple[float, float]:
    """Where one curve falls fastest, as a share of its length, and R² of an exponential from there.

    The exponential has a free floor, and a time constant no longer than the curve: a longer one
    would fit a straight line too.
    """
    if not np.isfinite(recall).all():
        return np.nan, np.nan
    window = max(2, len(recall) // 20)
    steepest = int(np.argmax(recall[:-window] - recall[window:]))
    tail, t = recall[steepest:], np.arange(len(recall) - steepest)
    error = min(
        np.sum((np.polyval(np.polyfit(basis, tail, 1), basis) - tail) ** 2)
        for basis in np.exp(-t / np.geomspace(1, len(recall), 60)[:, None])
    )
    return steepest / len(recall), float(1 - error / max(np.sum((tail - tail.mean()) ** 2), 1e-12))


NAMES = {"bundle": "Bundle", "mlp": "MLP"}


def _exponential(runs: Runs) -> list[Measure]:
    measures = []
    for model, name in NAMES.items():
        start, fit = np.array([fit_decay(curve) for curve in runs[model]["recall"][:, 0]]).T
        measures += [
            Measure(
                f"R² of an exponential fitted to recall after its steepest fall, {name}",
                fit,
                above=0.9,
            ),
            Measure(
                f"share of the time on noise that passes before recall falls fastest, {name}",
                start,
                0,
                1 / 3,
            ),
        ]
    return measures


def _slower(runs: Runs) -> list[Measure]:
    gap = (runs["bundle"]["recall"] - runs["mlp"]["recall"])[:, 0].mean(1)
    return [
        Measure(
            "mean recall (0 to 1) during the first spell of noise, Bundle minus MLP", gap, above=0
        )
    ]


def _second_decay(runs: Runs) -> list[Measure]:
    return [
        Measure(
            f"recall (0 to 1) after the second spell of noise minus after the first, {name}",
            np.diff(runs[model]["recall"][..., -1])[:, 0],
            above=0,
        )
        for model, name in NAMES.items()
    ]


def _savings(runs: Runs) -> list[Measure]:
    def slope(model: str) -> np.ndarray:
        steps = runs[model]["steps"][:, 1:]  # the first is learning, not relearning
        return metrics.slope(np.arange(steps.shape[1]), steps)

    what = "change in the steps needed to relearn, per repetition"
    return [Measure(f"{what}, {name}", slope(model), below=0) for model, name in NAMES.items()]


CHAPTER = Chapter(
    "spaced_repetition",
    {
        "quick": lambda: plan(2, samples=50, repetitions=3),
        "paper": lambda: plan(20),
    },
    [
        Claim(
            "C8",
            "Cao 3c",
            "Under training on noise, recall decays about exponentially "
            "after a short accelerating phase.",
            _exponential,
        ),
        Claim(
            "C9",
            "Cao 3c",
            "Under training on noise, the Bundle's recall decays more slowly than the MLP's.",
            _slower,
        ),
        Claim(
            "C10",
            "Cao 3c",
            "Once a task has been relearned, more of it survives training on noise.",
            _second_decay,
        ),
        Claim(
            "C11",
            "Cao 3d",
            "Relearning a forgotten task takes fewer steps with each repetition.",
            _savings,
        ),
    ],
)
