"""The experiment of Cao's Fig. 3c-d: learn to perfect recall, forget on noise, and repeat."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cllib.book.chapters.linear_tasks import LinearTasks
from cllib.book.chapters.regression import cross_entropy, network, training_step
from cllib.book.sweeps import Reseedable
from cllib.ideas.adam import Adam
from cllib.ideas.networks import Model
from cllib.runs.experiment import (
    Arrays,
    Count,
    Logs,
    Positive,
    validated,
)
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

    def miniature(self) -> Spaced:
        # A rate at which it reaches perfect recall, and loses some, in so few steps.
        sizes = {"hidden": 4, "classes": 4, "samples": 10, "batch": 8, "lr": 0.05}
        return self.changed(repetitions=3, learning_steps=40, decay_steps=5 * EVERY, **sizes)

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "recall after the first decay", logs["recall"][:, 0, -1]

    def group(self) -> int:
        return 1  # each seed reaches perfect recall at a step of its own
