"""One loop for every learner on a task-free stream, and each learner's settings."""

import math
import time
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import nn

from cllib.experiments import rivals
from cllib.experiments.base import Config, Count, Fraction, Logs, Positive, config
from cllib.ideas.bundle import BundleLinear
from cllib.ideas.cascade import Cascade, hyperbolic_schedule, logarithmic_schedule
from cllib.learner.classifier import ContinualClassifier
from cllib.learner.contexts import Contexts
from cllib.learner.optimizer import PrecisionSGD
from cllib.training.classifiers import mlp
from cllib.training.datasets import load_images
from cllib.training.progress import Progress
from cllib.training.seeds import seeded, stream
from cllib.training.task_free import Change, Order, TaskStream

VALIDATION_SEEDS = 1000  # added to the seed, so that tuning sees other permutations and weights
BOUNDARY_ROWS = 2000  # shown again at a boundary, to the methods that are given boundaries


@config
class Streamed(Config):
    """The stream. It runs on the CPU, one seed at a time, since each learner's time is a result."""

    dataset: str = "mnist"
    change: Change = "permuted"
    order: Order = "sequence"
    tasks: Annotated[int, Field(ge=2)] = 10
    epochs: Count = 10  # on each task
    batch: Count = 100
    width: Count = 200
    validation: bool = False  # test on held-out training images

    def learner(self, data: TaskStream, features: int, seed: int) -> rivals.Learner:
        raise NotImplementedError

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        (seed,) = seeds
        images = load_images(self.dataset)
        if self.validation:
            images, seed = images.for_validation(), seed + VALIDATION_SEEDS
        data = TaskStream(images, self.change, self.order, self.tasks, self.epochs, seed)
        learner = seeded(lambda: self.learner(data, images.train_x.shape[1], seed), seed)

        @torch.no_grad()
        def accuracy(task: int) -> torch.Tensor:
            x, y = data.test(task)
            scores = learner(x)
            return (scores.argmax(1) == y).float().mean() + 0 * scores.sum()  # NaN if it diverged

        log = {name: torch.zeros((), dtype=torch.float64) for name in ("cpu_seconds", "bytes")}
        if not self.validation:
            log["learned"] = torch.zeros(self.tasks)  # each task's accuracy as it ends
        ends = data.last_rows()
        for step in progress.steps(math.ceil(len(data) / self.batch), learner=learner, log=log):
            start, stop = step * self.batch, (step + 1) * self.batch
            x, y = data.batch(start, stop)
            ended = [task for task, end in enumerate(ends) if start <= end < stop]
            began = time.process_time()
            loss = learner.learn(x, y, step)
            if ended and isinstance(learner, rivals.Anchored):
                learner.end_task(data.batch(max(0, stop - BOUNDARY_ROWS), stop)[0])
            log["cpu_seconds"] += time.process_time() - began
            progress.record(loss[None])
            for task in ended:
                log["bytes"].clamp_(min=rivals.state_bytes(learner.state_dict()))
                if not self.validation:
                    log["learned"][task] = accuracy(task)
        log["final"] = torch.stack([accuracy(task) for task in range(self.tasks)])
        log["parameters"] = torch.tensor(sum(w.numel() for w in learner.parameters()))
        log["contexts"] = torch.tensor(len(getattr(learner, "contexts", ())))
        return {name: value[None] for name, value in log.items()}

    def seconds(self) -> float:
        return self.tasks * self.epochs * (0.02 if self.dataset == "digits" else 1.3)

    def group(self) -> int:
        return 1


@config
class Ours(Streamed):
    """`ContinualClassifier`, with its defaults. `width` is the first hidden layer's."""

    second_width: Count = 200
    group_width: Count = 50
    lr: Positive = 1.0
    prior: Positive = 200.0
    head_prior: Positive = 10.0
    max_gain: Positive = 0.3
    smoothing: Fraction = 0.1
    first_scale: Positive = 0.1

    def learner(self, data: TaskStream, features: int, seed: int) -> rivals.Learner:
        estimator = ContinualClassifier(
            (self.width, self.second_width),
            int(stream(seed, "weights").integers(2**32)),
            group_width=self.group_width,
            lr=self.lr,
            prior=self.prior,
            head_prior=self.head_prior,
            max_gain=self.max_gain,
            label_smoothing=self.smoothing,
            first_scale=self.first_scale,
        )
        return rivals.TaskFree(estimator, features, data.classes)


@config
class Precision(Streamed):
    """`PrecisionSGD` on an ordinary MLP, with no contexts."""

    prior: Positive = 200.0
    smoothing: Fraction = 0.1
    first_scale: Positive = 0.1

    def learner(self, data: TaskStream, features: int, seed: int) -> rivals.Learner:
        network = mlp(features, self.width, data.classes)
        next(network.parameters()).data *= self.first_scale
        return rivals.Learner(network, PrecisionSGD(network, prior=self.prior), self.smoothing)


@config
class Plain(Streamed):
    """SGD, with Kappel's schedule and cascade if asked for, on an MLP or on bundle layers."""

    lr: Positive = 0.01
    smoothing: Fraction = 0.0
    schedule: Literal["constant", "hyperbolic", "logarithmic"] = "constant"
    period: Count = 600  # steps in the schedule's unit of time: an epoch of the 10-task stream
    pull: Literal["none", "penalty", "direct"] = "none"
    coupling: Positive = 1e-3
    depth: Count = 5
    rank: Count | None = None  # of the bundle layers that replace the hidden ones

    def learner(self, data: TaskStream, features: int, seed: int) -> rivals.Learner:
        network = mlp(features, self.width, data.classes)
        if self.rank:
            network[0] = BundleLinear(features, self.width, rank=self.rank)
            network[2] = BundleLinear(self.width, self.width, rank=self.rank)
        optimizer: torch.optim.Optimizer = torch.optim.SGD(network.parameters(), self.lr)
        if self.pull != "none":
            optimizer = Cascade(optimizer, self.depth, self.coupling, pull=self.pull)
        if self.schedule == "constant":
            return rivals.Learner(network, optimizer, self.smoothing)
        c = hyperbolic_schedule if self.schedule == "hyperbolic" else logarithmic_schedule
        learner = rivals.Scheduled(network, optimizer, self.smoothing)
        learner.c = lambda step: c(step // self.period)
        return learner

    def __post_init__(self) -> None:
        if self.pull == "penalty" and self.schedule == "constant":
            raise ValueError("the penalty of Eq. 13 needs a schedule for c")


@config
class Penalised(Streamed):
    """Online EWC or synaptic intelligence. Both are told when a task ends."""

    method: Literal["ewc", "si"] = "ewc"
    lr: Positive = 0.01
    smoothing: Fraction = 0.0
    strength: Positive = 1.0

    def learner(self, data: TaskStream, features: int, seed: int) -> rivals.Learner:
        kind = rivals.OnlineEWC if self.method == "ewc" else rivals.SynapticIntelligence
        return kind(mlp(features, self.width, data.classes), self.lr, self.smoothing, self.strength)


@config
class Bayesian(Streamed):
    """MESU. The defaults are its authors' settings for the 10-task stream."""

    lr: Positive = 0.46
    lr_sigma: Positive = 1.58
    window: Positive = 5.8e6
    smoothing: Fraction = 0.0

    def learner(self, data: TaskStream, features: int, seed: int) -> rivals.Learner:
        network = mlp(features, self.width, data.classes)
        for i, layer in enumerate(list(network)):
            if isinstance(layer, nn.Linear):
                network[i] = rivals.GaussianLinear(layer.in_features, layer.out_features)
        return rivals.MESU(network, self.lr, self.lr_sigma, self.window, self.smoothing, seed)


@config
class Replayed(Streamed):
    lr: Positive = 0.01
    smoothing: Fraction = 0.0
    memory: Count = 13_600_000  # bytes with the weights: a little more than ours holds on 10 tasks

    def learner(self, data: TaskStream, features: int, seed: int) -> rivals.Learner:
        network = mlp(features, self.width, data.classes)
        learner = rivals.Replay(
            network, torch.optim.SGD(network.parameters(), self.lr), self.smoothing
        )
        rows = max(1, (self.memory - rivals.state_bytes(network.state_dict())) // (features + 2))
        learner.reserve(
            rows, features, -data.mean / data.spread, (1 - data.mean) / data.spread, seed
        )
        return learner


@config
class Routed(Streamed):
    """As many networks of this `width` as there are tasks."""

    lr: Positive = 0.01
    smoothing: Fraction = 0.0

    def learner(self, data: TaskStream, features: int, seed: int) -> rivals.Learner:
        networks = nn.ModuleList(mlp(features, self.width, data.classes) for _ in range(self.tasks))
        learner = rivals.Separate(
            networks, torch.optim.SGD(networks.parameters(), self.lr), self.smoothing
        )
        learner.contexts = Contexts(features)
        return learner
