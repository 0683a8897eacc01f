"""Cao Fig. 3c-d: learn to perfect recall, forget on noise, and repeat."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from cllib.experiments.base import Chapter, Config, Count, Logs, Plan, Positive, Run, config
from cllib.experiments.claims import Claim, Measure, Runs
from cllib.experiments.regression import cross_entropy, network, training_step
from cllib.ideas.adam import Adam
from cllib.ideas.networks import Model
from cllib.training import metrics
from cllib.training.progress import Progress
from cllib.training.seeds import draw, select, stack, take
from cllib.training.streams import LinearTasks

WATCHED = 2  # the repetitions whose decay Fig. 3c shows
EVERY = 5  # steps between two measurements of a decaying recall
BLOCK = 50  # steps whose batches are drawn at once
CHUNK = 500  # samples tested before asking whether a seed can still be perfect


@config
class Spaced(Config):
    """The defaults are the paper's Bundle. Noise is normal inputs with uniform labels."""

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
        x, _ = LinearTasks.draw(seeds, self.classes, device).sample(seeds, self.samples, "training")
        x = x.transpose(1, 2).flatten(1, 2)  # the classes take turns
        labels = torch.arange(x.shape[1], device=device) % self.classes
        model = stack(lambda: network(self.model, 16, self.hidden, self.classes), seeds).to(device)
        optimizer = Adam(model.parameters(), self.lr)
        step = training_step(model, optimizer, cross_entropy)

        @torch.no_grad()
        def recall(rows: np.ndarray) -> torch.Tensor:
            scores = select(model, rows)(x[rows])
            return ((scores.argmax(-1) == labels).float().mean(1) + 0 * scores[:, 0, 0]).cpu()

        @torch.no_grad()
        def perfect(rows: np.ndarray) -> np.ndarray:
            """Those of these seeds that recall everything. Most fail on the first few samples."""
            rows = rows[
                (model(x[:, :CHUNK]).argmax(-1) == labels[:CHUNK]).all(1).cpu().numpy()[rows]
            ]
            return rows[recall(rows).numpy() == 1] if len(rows) else rows

        # The seeds step together, each in its own phase: even for learning and odd for decay.
        phases, ages = torch.zeros(2, len(seeds), dtype=torch.long)
        log = {
            "steps": torch.zeros(len(seeds), self.repetitions),
            "recall": torch.zeros(len(seeds), WATCHED, len(range(0, self.decay_steps, EVERY))),
        }
        last, shape = 2 * self.repetitions - 1, (BLOCK, self.batch)
        parts = {"model": model, "optimizer": optimizer, "phases": phases, "ages": ages, "log": log}
        phase, age = phases.numpy(), ages.numpy()
        for block in progress.steps(lambda: float(phase.min()) / last, **parts):
            picks = draw(
                seeds, lambda r: r.integers(0, len(labels), shape), "rows", block, device=device
            )
            noise = draw(
                seeds,
                lambda r: r.standard_normal((*shape, 16), np.float32),
                "noise",
                block,
                device=device,
            )
            for pick, static in zip(picks.unbind(1), noise.unbind(1), strict=True):
                decaying = phase % 2 == 1
                watched = np.flatnonzero(decaying & (phase < 2 * WATCHED) & (age % EVERY == 0))
                if len(watched):
                    log["recall"][watched, phase[watched] // 2, age[watched] // EVERY] = recall(
                        watched
                    )
                # A random sample's label is as good a noise label as any.
                is_noise = torch.from_numpy(decaying).to(device)[:, None, None]
                progress.record(step(torch.where(is_noise, static, take(x, pick)), labels[pick]))
                age += 1

                limit = np.where(decaying, self.decay_steps, self.learning_steps)
                ended = (age >= limit) & (phase < last)
                if not decaying.all():
                    ended[perfect(np.flatnonzero(~decaying))] = True
                learned = np.flatnonzero(ended & ~decaying)
                log["steps"][learned, phase[learned] // 2] = ages[learned].float()
                phase[ended] += 1
                age[ended] = 0
        return log

    def seconds(self) -> float:
        return self.repetitions * self.decay_steps * (2e-4 + self.classes * self.samples * 4e-8)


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
            Measure(f"R² of an exponential after the steepest fall, {name}", fit, above=0.9),
            Measure(f"share of the decay before its steepest fall, {name}", start, 0, 1 / 3),
        ]
    return measures


def _slower(runs: Runs) -> list[Measure]:
    gap = (runs["bundle"]["recall"] - runs["mlp"]["recall"])[:, 0].mean(1)
    return [Measure("mean recall over the first decay, Bundle less MLP", gap, above=0)]


def _second_decay(runs: Runs) -> list[Measure]:
    return [
        Measure(
            f"final recall, second decay less first, {name}",
            np.diff(runs[model]["recall"][..., -1])[:, 0],
            above=0,
        )
        for model, name in NAMES.items()
    ]


def _savings(runs: Runs) -> list[Measure]:
    def slope(model: str) -> np.ndarray:
        steps = runs[model]["steps"][:, 1:]  # the first is learning, not relearning
        return metrics.slope(np.arange(steps.shape[1]), steps)

    what = "change in relearning steps per repetition"
    return [Measure(f"{what}, {name}", slope(model), below=0) for model, name in NAMES.items()]


CHAPTER = Chapter(
    "spaced_repetition",
    {
        "quick": lambda: plan(4, samples=50, repetitions=5),
        "paper": lambda: plan(20),
    },
    [
        Claim(
            "C8",
            "Cao 3c",
            "Recall decays about exponentially after a short accelerating phase.",
            _exponential,
        ),
        Claim("C9", "Cao 3c", "The Bundle's recall decays more slowly.", _slower),
        Claim(
            "C10",
            "Cao 3c",
            "Recall after the second decay is higher than after the first.",
            _second_decay,
        ),
        Claim("C11", "Cao 3d", "Relearning takes fewer steps with each repetition.", _savings),
    ],
    compared=("model", "hidden"),
)
