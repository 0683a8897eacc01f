"""Cao Fig. 3a-b: ten linear tasks one after another, and where their interpreters go."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cllib.book.chapters.linear_tasks import LinearTasks
from cllib.book.chapters.regression import (
    MODELS,
    network,
    squared_error,
    training_step,
)
from cllib.book.claims import Claim, Measure, Runs
from cllib.book.plans import Chapter
from cllib.book.sweeps import Reseedable
from cllib.ideas.adam import Adam
from cllib.ideas.bundle import BundleLinear
from cllib.ideas.networks import Model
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

    def miniature(self) -> "Sequential":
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


def plan(seeds: int, iterations: int) -> Plan:
    widths = {"bundle": 16, "mlp": 220, "glu": 131}  # 5304, 5508 and 5510 parameters
    runs = {}
    for model in MODELS:
        runs[f"ten.{model}"] = Run(Sequential(model, widths[model], iterations=iterations), seeds)
        for second in ("contradiction", "negative") if model != "glu" else ():
            pair = Sequential(model, widths[model], 2, 1, iterations, second=second)
            runs[f"{second}.{model}"] = Run(pair, seeds)
    return runs


def loss_so_far(test_loss: np.ndarray) -> np.ndarray:
    """Fig. 3a: after each task, the mean loss over the tasks met so far in that pass."""
    visits, tasks = test_loss.shape[1:]
    return np.stack([test_loss[:, v, : v % tasks + 1].mean(1) for v in range(visits)], axis=1)


def rise(test_loss: np.ndarray) -> np.ndarray:
    """Forgetting: the earlier tasks' mean rise from their just-learned loss, in the first pass."""
    first = test_loss[:, : test_loss.shape[2]]
    return (first[:, -1] - np.diagonal(first, axis1=1, axis2=2))[:, :-1].mean(1)


def _forgets_less(runs: Runs) -> list[Measure]:
    bundle, mlp, glu = (rise(runs[f"ten.{m}"]["test_loss"]) for m in ("bundle", "mlp", "glu"))
    return [
        Measure("rise in loss on earlier tasks, MLP minus Bundle", mlp - bundle, above=0),
        Measure("rise in loss on earlier tasks, GLU minus Bundle", glu - bundle),
    ]


def _relearning(runs: Runs) -> list[Measure]:
    def saved(model: str) -> np.ndarray:
        loss = runs[f"ten.{model}"]["test_loss"]
        return 1 - loss[:, -1].mean(1) / loss[:, loss.shape[2] - 1].mean(1)

    what = "share of the test loss that two more passes over the tasks remove"
    return [
        Measure(f"{what}, Bundle", saved("bundle"), above=0.25),
        Measure(f"{what}, MLP", saved("mlp"), below=0.25),
        Measure(f"{what}, GLU", saved("glu")),
    ]


def _clusters(runs: Runs) -> list[Measure]:
    before, after = runs["ten.bundle"]["silhouette"].T
    return [
        Measure(
            "gain from training in how well interpreters separate by task (silhouette, -1 to 1)",
            after - before,
            above=0,
        ),
        Measure("silhouette before training", before),
        Measure("silhouette after training", after),
    ]


def _neighbours(runs: Runs) -> list[Measure]:
    (v_before, v_after), (m_before, m_after) = (runs["ten.bundle"][k].T for k in ("by_v", "by_m"))
    what = "rank correlation between the distances of clusters and of their tasks'"
    return [
        Measure(f"gain from training in the {what} feature vectors", v_after - v_before, above=0),
        Measure(f"gain from training in the {what} matrices", m_after - m_before, above=0),
        Measure(f"{what} feature vectors, after training", v_after),
        Measure(f"{what} matrices, after training", m_after),
    ]


def hindrance(runs: Runs, model: str) -> np.ndarray:
    """How much higher the log10 loss runs on task 2 when it contradicts task 1."""
    same, apart = (runs[f"{k}.{model}"]["log_training_loss"] for k in ("contradiction", "negative"))
    return same[:, 1] - apart[:, 1]


def _contradiction(runs: Runs) -> list[Measure]:
    bundle, mlp = hindrance(runs, "bundle"), hindrance(runs, "mlp")
    return [
        Measure(
            "extra log10 loss on a task that contradicts the last, Bundle minus MLP",
            bundle - mlp,
            above=0,
        ),
        Measure("extra log10 loss on a task that contradicts the last, Bundle", bundle),
    ]


CHAPTER = Chapter(
    "sequential_tasks",
    {"quick": lambda: plan(3, iterations=80), "paper": lambda: plan(20, iterations=500)},
    [
        Claim(
            "C4",
            "Cao 3a",
            "Over 10 sequential tasks the Bundle forgets less than the MLP.",
            _forgets_less,
        ),
        Claim(
            "C5",
            "Cao 3a",
            "Relearning the 10 tasks helps the Bundle much, and the MLP little.",
            _relearning,
        ),
        Claim(
            "C6",
            "Cao 3b",
            "The weights that a Bundle generates, its interpreters, cluster by task.",
            _clusters,
        ),
        Claim("C7", "Cao 3b", "Similar tasks have nearby clusters of interpreters.", _neighbours),
        Claim(
            "C19",
            "Cao §3.3",
            "A task that contradicts earlier ones hinders the Bundle more than the MLP.",
            _contradiction,
        ),
    ],
)
