"""Cao Fig. 1 and Eq. 1, on a problem small enough to draw: a linear map for each of 3 patches."""

from collections.abc import Sequence

import numpy as np
import torch

from cllib.book.chapters.regression import squared_error, training_step
from cllib.book.plans import Chapter
from cllib.ideas.adam import Adam
from cllib.ideas.bundle import BundleLinear
from cllib.runs.experiment import (
    Arrays,
    Count,
    Experiment,
    Logs,
    Plan,
    Positive,
    Run,
    validated,
)
from cllib.training.progress import Progress
from cllib.training.seeds import draw, stack

CENTRES = np.array([[2.0, 0.0], [-1.0, 1.7], [-1.0, -1.7]], np.float32)
SLOPES = np.array([[0.6, 0.0], [-0.3, 0.5], [-0.3, -0.5]], np.float32)


@validated
class Patches(Experiment):
    """One bundle layer from two inputs to one output, so that an interpreter is a 2-vector.

    With no gate and no generated bias, the interpreter is all that the layer does.
    """

    name = "patches"

    steps: Count = 600
    samples: Count = 60  # in each patch
    spread: Positive = 0.45
    lr: Positive = 0.02

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        patch = np.arange(len(CENTRES)).repeat(self.samples)
        x = draw(seeds, lambda rng: rng.normal(CENTRES[patch], self.spread), "x", device=device)
        y = (x * torch.from_numpy(SLOPES[patch]).to(device)).sum(-1, keepdim=True)
        layer = stack(lambda: BundleLinear(2, 1, gate=False, bias=False), seeds).to(device)
        optimizer = Adam(layer.parameters(), self.lr)
        step = training_step(layer, optimizer, squared_error)
        untrained = layer.interpreter(x)[..., 0].detach()
        loss = x.new_zeros(len(seeds), self.steps)
        for update in progress.steps(self.steps, layer=layer, optimizer=optimizer, loss=loss):
            loss[:, update] = progress.record(step(x, y))

        best_line = x.cpu().double() @ torch.linalg.pinv(x.cpu().double()) @ y.cpu().double()
        return {
            "x": x,
            "patch": np.tile(patch, (len(seeds), 1)),
            "loss": loss,
            "linear_loss": squared_error(best_line, y.cpu().double()),
            "untrained": untrained,
            "interpreter": layer.interpreter(x)[..., 0],
        }

    def miniature(self) -> Patches:
        return self.changed(steps=8, samples=4)

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "final loss", logs["loss"][:, -1]


def plan() -> Plan:
    return {"patches": Run(Patches(), 5)}


CHAPTER = Chapter("fiber_bundle_theory", {"quick": plan, "paper": plan})
