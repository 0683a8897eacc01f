"""A sequence of classification tasks."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from cllib.continual.sources import Source
from cllib.errors import UsageError
from cllib.runs.experiment import Count, Settings, validated

Change = Literal["permuted", "rotated", "split", "given"]
Order = Literal["sequence", "blended", "returning", "uneven", "joint"]


@validated
class Stream:
    """One data set made into tasks, which a method meets in batches.

    A method gets flat rows and labels that count from 0, in the sorted order of the original ones.
    Each seed has its own permutations and shuffles, and all methods get the same for a seed.

    Args:
        data: A name ("digits", "mnist", "fashion_mnist", "kmnist", "cifar10", "cifar100"); the path
            of an .npz file; `(x_train, y_train, x_test, y_test)` as arrays, tensors or DataFrames;
            or a PyTorch `Dataset`, of which a fifth is held out, or two as `(train, test)`.
        change: What differs between tasks. The features are "permuted", except in the first task;
            or the images are "rotated" by equal parts of 180 degrees; or the classes are "split".
        tasks: How many there are.
        epochs: Passes over each task's rows.
        batch: Rows in a batch.
        order: Tasks come in "sequence"; or each is "blended" into the next; or every other one is
            "returning" at the end; or their lengths are "uneven" (2.5, 0.1 and 0.4 times the usual,
            in turn); or all are "joint" from the start.
        scale: "unit" puts each feature between 0 and 1, whatever its units and despite outliers.
            "centred" then subtracts 0.5, and "standard" instead gives all values together a mean
            of 0 and a variance of 1. "none" leaves your data as it is.
        straddle: Let batches run on across the ends of epochs and tasks, so that not even a short
            batch gives a boundary away.
        most_batches: In an epoch. A larger data set then gets larger batches.
        validation: Test on a sixth of the training rows, and train on the rest.

    Example:
        >>> import cllib
        >>> stream = cllib.Stream("digits", change="split", tasks=5)
        >>> stream.tasks
        5
    """

    data: object
    change: Change = "permuted"
    tasks: Count = 10
    epochs: Count = 1
    batch: Count = 100
    order: Order = "sequence"
    scale: Literal["unit", "centred", "standard", "none"] = "unit"
    straddle: bool = False
    most_batches: Count | None = None
    validation: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "data", Source.of(self.data, scaled=self.scale != "none"))
        if self.order == "blended" and self.change in ("split", "given"):
            raise UsageError(f"{self.change} tasks cannot be blended; choose another order")
        if (self.change == "given") != (self.source.given_tasks is not None):
            raise UsageError(
                "tasks are given by Stream.from_tasks, and then change in no other way"
            )

    @classmethod
    def from_tasks(
        cls, tasks: Iterable[object], epochs: int = 1, batch: int = 100, order: Order = "sequence"
    ) -> Stream:
        """A stream of your own tasks, each `(x_train, y_train, x_test, y_test)`, left unscaled."""
        tasks = list(tasks)
        return cls(Source.of_tasks(tasks), "given", len(tasks), epochs, batch, order, scale="none")

    @property
    def source(self) -> Source:
        assert isinstance(self.data, Source)
        return self.data

    @property
    def visits(self) -> list[int]:
        """The tasks in the order in which they come: the rows of an accuracy matrix."""
        again = range(0, self.tasks, 2) if self.order == "returning" else ()
        return [*range(self.tasks), *again]

    @property
    def is_mixed(self) -> bool:
        return self.order in ("blended", "joint")

    def settings(self) -> Settings:
        return vars(self) | {"data": self.source.key}

    def miniature(self) -> Stream:
        return dataclasses.replace(
            self,
            data="few_digits",
            change="split" if self.change == "given" else self.change,
            tasks=min(self.tasks, 3),
            epochs=min(self.epochs, 2),
            batch=45,
            most_batches=None,
        )

    def __str__(self) -> str:
        epochs = f"{self.epochs} epoch{'s' * (self.epochs > 1)} each"
        return f"{self.source.label}: {self.tasks} {self.change} tasks ({self.order}), {epochs}"
