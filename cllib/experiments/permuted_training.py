"""Kappel's training loop: permuted images, squared error, and a cascade or its controls."""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from cllib.errors import UsageError
from cllib.experiments.base import Config, Count, Fraction, Logs, Positive, config
from cllib.ideas.cascade import Cascade, hyperbolic_schedule, logarithmic_schedule, step_schedule
from cllib.ideas.diffusion import Chain
from cllib.kernels import FILTERS
from cllib.training.classifiers import ConvNet, mlp
from cllib.training.datasets import Images, load_images
from cllib.training.devices import has_bfloat16
from cllib.training.progress import Progress
from cllib.training.seeds import seeded, stack
from cllib.training.streams import PermutedTasks

Pull = Literal["none", "penalty", "direct"]


@config
class Permuted(Config):
    """The error is scaled by 1 - c whatever the `pull`, so "none" is the control that only decays.

    Under the "step" schedule c is `c` on the first task, then each of `c_after` in turn, as
    branches that share that first task. Logs of the later tasks follow one another, by branch.
    """

    dataset: str = "mnist"
    network: Literal["mlp", "conv"] = "mlp"
    width: Count = 100  # hidden units, or filters
    tasks: Annotated[int, Field(ge=2, le=26)] = 4
    epochs: Count = 23  # on each task
    batch: Count = 100
    most_batches: Count | None = None  # in an epoch; a larger data set then gets larger batches
    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: Positive = 0.1
    pull: Pull = "none"
    schedule: Literal["step", "hyperbolic", "logarithmic"] = "step"
    c: Fraction = 0.0
    c_after: Annotated[tuple[Fraction, ...], Field(min_length=1)] = (0.0,)
    depth: int = 13
    coupling: float = 1e-3
    ratio: float = 2.0
    bfloat16: bool = True  # for convolutions, where it is faster
    validation: bool = False  # test on held-out training images, and only as a task ends
    thinning: Count = 1  # within a task, test on one image in so many
    first_seed: Annotated[int, Field(ge=0)] = 0  # so that a search can avoid the reported seeds

    def __post_init__(self) -> None:
        Chain(self.depth, self.coupling, self.ratio)

    def c_at(self, epoch: int, branch: int) -> float:
        if self.schedule == "step":
            return step_schedule(epoch, self.epochs, self.c, self.c_after[branch])
        return (hyperbolic_schedule if self.schedule == "hyperbolic" else logarithmic_schedule)(
            epoch
        )

    def build(self, images: Images, seeds: Sequence[int]) -> nn.Module:
        if self.network == "mlp":
            return stack(lambda: mlp(images.train_x.shape[1], self.width, images.classes), seeds)
        if len(images.shape) != 2 or min(images.shape) < 4:
            raise UsageError(
                f"the conv network needs grey images of 4x4 or more, not {images.shape}"
            )
        model = seeded(lambda: ConvNet(images.shape, self.width, images.classes), seeds[0])
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        seeds = [self.first_seed + seed for seed in seeds]
        images = load_images(self.dataset)
        images = (images.for_validation() if self.validation else images).to(device)
        tasks = PermutedTasks(images, self.tasks, seeds)
        model = self.build(images, seeds).to(device)
        inner = torch.optim.SGD if self.optimizer == "sgd" else torch.optim.Adam
        optimizer: Any = inner(model.parameters(), self.lr, fused=True)
        if self.pull != "none":
            optimizer = Cascade(optimizer, self.depth, self.coupling, self.ratio, pull=self.pull)
        fused = self.width == FILTERS and device.type == "cpu"  # in float32, and faster still
        halved = self.network == "conv" and self.bfloat16 and has_bfloat16(device) and not fused
        one_hot = torch.eye(images.classes, device=device)

        def update(x: Tensor, labels: Tensor, c: float) -> Tensor:
            needs_error = c < 1 or self.pull != "penalty"  # at c = 1 Eq. 13 is the penalty alone
            with (
                torch.autocast(device.type, torch.bfloat16, halved and not progress.in_opening),
                torch.set_grad_enabled(needs_error),
            ):
                scores = model(x)
            error = (scores.float().softmax(-1) - one_hot[labels]).square().sum(-1).mean(-1)
            # Eq. 13 averages over one seed's weights, so it is averaged over seeds and then summed.
            mean = error.mean()
            loss = optimizer.loss(mean, c) if self.pull == "penalty" else (1 - c) * mean
            optimizer.zero_grad()
            (len(seeds) * loss).backward()
            optimizer.step()
            return error.detach()

        timeline, observer = self.timeline(), _Observer(self, model, tasks)
        batch = max(self.batch, math.ceil(len(images.train_x) / (self.most_batches or math.inf)))
        per_epoch = math.ceil(len(images.train_x) / batch)
        batches = lru_cache(1)(lambda epoch: tasks.shuffle(epoch).split(batch, dim=1))
        fork: dict[str, Any] = {}  # how things stood after the first task
        parts = {"model": model, "optimizer": optimizer, "log": observer.log, "fork": fork}
        for step in progress.steps(len(timeline) * per_epoch, **parts):
            entry, position = divmod(step, per_epoch)
            epoch, branch = timeline[entry]
            if (epoch, position) == (self.epochs, 0) and branch:
                model.load_state_dict(fork["model"])
                optimizer.load_state_dict(copy.deepcopy(fork["optimizer"]))
            elif (epoch, position) == (self.epochs, 0) and len(self.c_after) > 1:
                fork.update(
                    copy.deepcopy({k: parts[k].state_dict() for k in ("model", "optimizer")})
                )
            x, labels = tasks.batch(epoch // self.epochs, batches(epoch)[position])
            progress.record(update(x, labels, self.c_at(epoch, branch)))
            if position + 1 == per_epoch:
                observer.after_epoch(entry, epoch)
        return {name: log for name, log in observer.log.items() if name != "after_first_task"}

    def timeline(self) -> list[tuple[int, int]]:
        """(epoch, branch) for each epoch that is trained: the first task's, then each branch's."""
        later = range(self.epochs, self.tasks * self.epochs)
        shared = [(epoch, 0) for epoch in range(self.epochs)]
        return shared + [(epoch, branch) for branch in range(len(self.c_after)) for epoch in later]

    def seconds(self) -> float:
        convolving = 15 if self.width == FILTERS else 20 + self.width**2 * 0.25
        epoch = self.width * 5e-3 if self.network == "mlp" else convolving
        return len(self.timeline()) * epoch * (0.02 if self.dataset == "digits" else 1)

    def group(self) -> int:
        return 10 if self.network == "mlp" else 1

    def opening_length(self) -> int:
        return super().opening_length() if self.network == "mlp" else 6

    def rounding_growth(self) -> float:
        # A flat background crosses a ReLU's threshold all at once, and BatchNorm magnifies that.
        return 1.0 if self.network == "mlp" else 5.0


class _Observer:
    """Tests the model as it trains, and measures how far its weights move."""

    def __init__(self, settings: Permuted, model: nn.Module, tasks: PermutedTasks) -> None:
        self.settings, self.model, self.tasks = settings, model, tasks
        untrained = self._accuracies(model, settings.tasks)
        seeds, epochs = len(tasks.seeds), len(settings.timeline())
        ends = epochs // settings.epochs
        self.log: dict[str, Any] = {
            "untrained": untrained,
            "accuracy": untrained.new_zeros(seeds, epochs, settings.tasks),
            "change": untrained.new_zeros(seeds, ends, len(self._weights())),
        }
        if settings.network == "conv":
            self.log["renormalised"] = untrained.new_zeros(seeds, ends)

    def after_epoch(self, entry: int, epoch: int) -> None:
        log, epochs = self.log, self.settings.epochs
        begun, end = epoch // epochs + 1, entry // epochs
        if (epoch + 1) % epochs:
            if not self.settings.validation:
                log["accuracy"][:, entry, :begun] = self._accuracies(
                    self.model, begun, self.settings.thinning
                )
            return
        log["accuracy"][:, entry] = self._accuracies(self.model, self.settings.tasks)
        pairs = zip(
            self._weights(), log.setdefault("after_first_task", self._weights()), strict=True
        )
        log["change"][:, end] = torch.stack([(now - then).abs().mean(1) for now, then in pairs], 1)
        if "renormalised" in log:
            # BatchNorm's statistics measured again on the first task, with the weights untouched.
            twin = copy.deepcopy(self.model)
            torch.optim.swa_utils.update_bn(self.tasks.images.train_x[:2000].split(100), twin)
            log["renormalised"][:, end] = self._accuracies(twin, 1)[:, 0]

    def _weights(self) -> list[Tensor]:
        layers = [m for m in self.model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
        return [m.weight.detach().reshape(len(self.tasks.seeds), -1).clone() for m in layers]

    def _accuracies(self, model: nn.Module, count: int, thinning: int = 1) -> Tensor:
        model.eval()
        found = torch.stack(
            [self.tasks.accuracy(model, task, thinning=thinning) for task in range(count)], dim=1
        )
        model.train()
        return found


def branch(log: Any, number: int, branches: int, first: int) -> Any:
    """One branch of a log along axis 1, whose `first` entries all branches share."""
    length = (log.shape[1] - first) // branches
    start = first + number * length
    return log[:, [*range(first), *range(start, start + length)]]
