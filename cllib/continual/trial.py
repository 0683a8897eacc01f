"""The one loop that feeds a stream to a method."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import InstanceOf, NonNegativeInt
from torch import Tensor

from cllib.continual.feed import Feed
from cllib.continual.method import Method
from cllib.continual.stream import Stream
from cllib.runs.checks import CPU
from cllib.runs.experiment import Arrays, Count, Experiment, Logs, Settings, validated
from cllib.training.devices import clock_for
from cllib.training.metrics import accuracy
from cllib.training.progress import Progress
from cllib.training.seeds import global_seed

Tests = Literal["matrix", "diagonal", "final", "epochs"]
UNTESTED = -1.0  # in a stored accuracy, where NaN would mean that the seed diverged


@validated
class Trial(Experiment):
    """One method on one stream.

    `tests` says which accuracies are measured: every task's as each ends ("matrix"); the task that
    just ended, and all at the very end ("diagonal"); only the latter ("final"); or the matrix, and
    after each epoch the tasks so far, on one test row in `thinning` ("epochs").
    """

    name = "trial"
    timings = ("seconds", "bytes")

    stream: InstanceOf[Stream]
    method: InstanceOf[Method]
    tests: Tests = "matrix"
    thinning: Count = 1
    first_seed: NonNegativeInt = 0  # so that tuning can avoid the reported seeds

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        seeds = [self.first_seed + seed for seed in seeds]
        with global_seed(seeds[0]):
            feed, learner = self.start(seeds, device)
            log = self.empty_log(feed, learner)
            try:
                self._loop(feed, learner, log, progress)
            except FloatingPointError:
                log["matrix"].fill_(torch.nan)
                progress.abandon(len(seeds))
        return log

    def _loop(
        self, feed: Feed, learner: Method, log: dict[str, Tensor], progress: Progress
    ) -> None:
        timetable, clock = feed.timetable, clock_for(feed.device)
        seconds = log["seconds"].numpy()
        visits_ending = _by_step(timetable.visit_ends)
        epochs_ending = _by_step(timetable.epoch_ends) if self.tests == "epochs" else {}
        for step in progress.steps(len(timetable), learner=learner, log=log):
            x, y = feed.batch(step)
            began = clock()
            loss = learner.learn(x, y, step)
            if feed.stream.order != "joint":
                for visit in visits_ending.get(step, ()):
                    learner.boundary(feed, visit)
            if step in visits_ending:
                loss = loss.cpu()  # waits for a GPU, which may be many steps behind
            seconds += (clock() - began) / len(feed.seeds)
            progress.record(loss.reshape(-1))

            for visit in visits_ending.get(step, ()):
                self.after_visit(feed, learner, log, visit)
            for epoch in epochs_ending.get(step, ()):
                self._after_epoch(feed, learner, log, epoch)

    def start(self, seeds: Sequence[int], device: torch.device) -> tuple[Feed, Method]:
        dtype = None if self.method.takes_rows_as_given else torch.get_default_dtype()
        feed = Feed(self.method.sees(self.stream), seeds, device, dtype)
        learner = self.method.changed()
        learner.start(feed.layout, seeds, device)
        return feed, learner

    def empty_log(self, feed: Feed, learner: Method) -> dict[str, Tensor]:
        seeds, stream = len(feed.seeds), feed.stream
        log = {
            "matrix": torch.full((seeds, len(stream.visits), stream.tasks), UNTESTED),
            "scores": torch.zeros(seeds, feed.layout.classes),  # of one test row, at the end
            "classes": torch.full((seeds,), feed.layout.classes),
            "seconds": torch.zeros(seeds, dtype=torch.float64),
            "bytes": torch.full((seeds,), -1),
            "boundaries": torch.full((seeds,), learner.is_given_boundaries()),
        }
        if self.tests == "epochs":
            shape = seeds, len(feed.timetable.epoch_ends), stream.tasks
            log["curve"] = torch.full(shape, UNTESTED)
        return log

    def after_visit(self, feed: Feed, learner: Method, log: dict[str, Tensor], visit: int) -> None:
        stream = feed.stream
        is_last = visit == len(stream.visits) - 1
        tested: Sequence[int] = range(stream.tasks)
        if self.tests == "diagonal" and not is_last:
            tested = [stream.visits[visit]]
        elif self.tests == "final" and not is_last:
            tested = []
        for task in tested:
            log["matrix"][:, visit, task] = test(learner, feed, task)
        log["bytes"].clamp_(min=learner.size() // len(feed.seeds))
        if is_last:
            x, _ = next(feed.test(0))
            with torch.no_grad():
                log["scores"][:] = learner.scores(x[..., :1, :]).squeeze(-2).nan_to_num(neginf=0)

    def _after_epoch(self, feed: Feed, learner: Method, log: dict[str, Tensor], epoch: int) -> None:
        step, ends = feed.timetable.epoch_ends[epoch], feed.timetable.visit_ends
        visit = int(np.searchsorted(ends, step))
        if ends[visit] == step:
            log["curve"][:, epoch] = log["matrix"][:, visit]
            return
        for task in set(feed.stream.visits[: visit + 1]):
            log["curve"][:, epoch, task] = test(learner, feed, task, self.thinning)

    def check(self) -> None:
        feed = Feed(self.method.sees(self.stream), [0], CPU)
        self.method.check(feed.layout)

    def miniature(self) -> Self:
        stream, method = self.stream.miniature(), self.method.miniature()
        return dataclasses.replace(self, stream=stream, method=method)

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "mean final accuracy, %", 100 * logs["matrix"][:, -1].mean(1)

    def settings(self) -> Settings:
        return vars(self) | {"stream": self.stream.settings(), "method": self.method.settings()}

    def parameters(self) -> Settings:
        stream = self.stream.settings()
        stream["dataset"] = stream.pop("data")
        return stream | self.method.parameters() | {"first_seed": self.first_seed}

    def changed(self, **changes: object) -> Self:
        if "dataset" in changes:
            changes["data"] = changes.pop("dataset")
        stream = _take(changes, vars(self.stream))
        method = _take(changes, self.method.parameters())
        changes.setdefault("stream", dataclasses.replace(self.stream, **stream))  # type: ignore[arg-type]
        changes.setdefault("method", self.method.changed(**method))
        return super().changed(**changes)

    def needs_download(self) -> bool:
        return not self.stream.source.is_at_hand()

    def is_tuning_trial(self) -> bool:
        return self.stream.validation

    def group(self) -> int:
        return 1 if self.method.sees(self.stream).is_mixed else self.method.group()

    def runs_on_gpu(self) -> bool:
        return self.method.runs_on_gpu

    def gains_from_gpu(self) -> bool:
        is_large = self.stream.source.key not in ("digits", "few_digits")
        return is_large and (self.method.is_convolutional() or self.group() > 1)

    def opening_length(self) -> int:
        return 6 if self.method.is_convolutional() else super().opening_length()

    def rounding_growth(self) -> float:
        # A flat background crosses a ReLU's threshold all at once, and BatchNorm magnifies that.
        return 20.0 if self.method.is_convolutional() else 1.0

    def miniature_tolerance(self) -> float:
        return self.method.rounding


@torch.no_grad()
def test(learner: Method, feed: Feed, task: int, thinning: int = 1) -> Tensor:
    """Each seed's accuracy on one task; NaN where it has diverged."""
    right, rows = torch.zeros(len(feed.seeds), device=feed.device), 0
    for x, y in feed.test(task, thinning):
        right += (accuracy(learner.scores(x), y) * len(y)).round()
        rows += len(y)
    return right.cpu() / rows


def _by_step(ends: Sequence[int]) -> dict[int, list[int]]:
    """For each step, the numbers of the things that end with it."""
    ending: dict[int, list[int]] = {}
    for number, steps_done in enumerate(ends):
        ending.setdefault(steps_done - 1, []).append(number)
    return ending


def _take(changes: Settings, names: Mapping[str, object]) -> Settings:
    return {name: changes.pop(name) for name in names if name in changes}
