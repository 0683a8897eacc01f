"""The experiment of Cao's Fig. 3a-b: linear tasks one after another, and their interpreters."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cllib.book.chapters.linear_tasks import LinearTasks
from cllib.book.chapters.regression import (
    network,
    squared_error,
    training_step,
)
from cllib.book.sweeps import Reseedable
from cllib.ideas.adam import Adam
from cllib.ideas.bundle import BundleLinear
from cllib.ideas.networks import Model
from cllib.runs.experiment import (
    Arrays,
    Count,
    Fraction,
    Logs,
    Positive,
    validated,
)
from cllib.training.progress import Progress
from cllib.training.seeds import draw, stack, take

TEST_SAMPLES, PROBES = 200, 10  # for each task: to measure the loss, and to draw interpreters


@validated
class Sequential(Reseedable):
    """The defaults are the paper's Bundle. A pass over all tasks is what the paper calls an epoch.

    `second` makes task 2 the negative of task 1: "contradiction" on the same inputs, and
    "negative" on inputs with features of their own.
    """

    name = "sequential"

    model: Model = "bundle"
    hidden: Count = 16
    tasks: Annotated[int, Field(ge=2)] = 10
    passes: Count = 3
    iterations: Count = 500  # on each task in each pass
    samples: Count = 1000  # in each task's training set
    batch: Count = 50
    lr: Positive = 1e-3
    decay: Fraction = 0.995  # of the learning rate, each pass
    second: Literal["independent", "contradiction", "negative"] = "independent"

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        seeds = self.shifted(seeds)
        tasks = LinearTasks.draw(seeds, self.tasks, device)
        if self.second != "independent":
            tasks.matrices[:, 1] = -tasks.matrices[:, 0]
        if self.second == "contradiction":
            tasks.features[:, 1] = tasks.features[:, 0]
        x, y = tasks.sample(seeds, self.samples, "training")
        test_x, test_y = tasks.sample(seeds, TEST_SAMPLES, "testing")
        model = stack(lambda: network(self.model, 16, self.hidden, 8), seeds).to(device)
        optimizer = Adam(model.parameters(), self.lr)
        step = training_step(model, optimizer, squared_error)

        def interpreters() -> Tensor:  # (seeds, tasks * PROBES, 16 * hidden)
            if not isinstance(model.first, BundleLinear):
                return x.new_zeros(len(seeds), 0, 0)
            return model.first.interpreter(test_x[:, :, :PROBES].flatten(1, 2)).detach().flatten(2)

        visits = self.passes * self.tasks
        log = {
            "test_loss": x.new_zeros(len(seeds), visits, self.tasks),
            "log_training_loss": x.new_zeros(len(seeds), visits),
            "interpreters": torch.stack([interpreters()] * (visits + 1), dim=1),
        }
        shape = self.iterations, self.batch
        for visit in progress.steps(visits, model=model, optimizer=optimizer, log=log):
            task = visit % self.tasks
            optimizer.lr.fill_(self.lr * self.decay ** (visit // self.tasks))
            rows = draw(
                seeds, lambda r: r.integers(0, self.samples, shape), "rows", visit, device=device
            )
            inputs, targets = x[:, task].contiguous(), y[:, task].contiguous()
            losses = [
                progress.record(step(*batch))
                for block in rows.transpose(0, 1).split(25)  # gathered together, for speed
                for batch in zip(take(inputs, block), take(targets, block), strict=True)
            ]
            with torch.no_grad():
                predicted = model(test_x.flatten(1, 2)).view_as(test_y)
            log["test_loss"][:, visit] = squared_error(predicted, test_y)
            log["log_training_loss"][:, visit] = torch.stack(losses).log10().mean(0)
            log["interpreters"][:, visit + 1] = interpreters()

        history = log.pop("interpreters").cpu()
        if history.numel() and self.tasks > 2:
            log |= _geometry(history, tasks)
        return log

    def miniature(self) -> Sequential:
        tasks, passes = min(self.tasks, 4), min(self.passes, 2)
        return self.changed(hidden=3, tasks=tasks, passes=passes, iterations=3, samples=20, batch=5)

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "final test loss", logs["test_loss"][:, -1].mean(1)


def _geometry(history: Tensor, tasks: LinearTasks) -> dict[str, Tensor]:
    """Interpreters in their final principal plane, and their clustering before and after."""
    from scipy.stats import spearmanr
    from sklearn.decomposition import PCA
    from sklearn.metrics import silhouette_score

    count = tasks.features.shape[1]
    plane = np.full((*history.shape[:3], 2), np.nan)
    silhouette, by_v, by_m = np.full((3, len(history), 2), np.nan)
    for s, seed in enumerate(history):
        if not seed.isfinite().all():
            continue
        pca = PCA(2, svd_solver="full").fit(seed[-1].numpy())
        plane[s] = pca.transform(seed.flatten(0, 1).numpy()).reshape(plane.shape[1:])
        for when, points in enumerate(seed[[0, -1]]):
            silhouette[s, when] = silhouette_score(points.numpy(), np.arange(count).repeat(PROBES))
            apart = torch.pdist(points.unflatten(0, (count, PROBES)).mean(1))
            for table, source in ((by_v, tasks.features), (by_m, tasks.matrices)):
                table[s, when] = spearmanr(apart, torch.pdist(source[s].flatten(1).cpu())).statistic
    found = {"plane": plane, "silhouette": silhouette, "by_v": by_v, "by_m": by_m}
    return {name: torch.from_numpy(values).to(history.dtype) for name, values in found.items()}
