"""Where a stream's data comes from, and what the store knows it by."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cllib.errors import UsageError
from cllib.training import datasets, user_data
from cllib.training.images import Images
from cllib.training.seeds import random_stream

OWN_DATA = "sha256:"  # how the key of a user's data starts
TaskNumbers = tuple[Tensor, Tensor]  # of each training row and of each test row


class Loader(NamedTuple):
    """How to get a named set that the library itself does not know."""

    load: Callable[[], Images]
    is_at_hand: Callable[[], bool]


@dataclass(frozen=True)
class Source:
    """A named set is loaded when it is needed. A user's data is read once, and held here.

    Its `key` is a digest of what was read, so a file that changes later cannot take the credit.
    """

    key: str
    label: str = field(compare=False)
    held: Images | None = field(default=None, compare=False, repr=False)
    given_tasks: TaskNumbers | None = field(default=None, compare=False, repr=False)
    scaled: bool = field(default=True, compare=False, repr=False)
    loader: Loader | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, data: object, scaled: bool) -> Source:
        if isinstance(data, Source):
            if data.held and data.scaled != scaled:
                raise UsageError("this data was read for another scale; make a new Stream of it")
            return data
        if not isinstance(data, str | os.PathLike):
            arrays = user_data.as_arrays(data, "the data")
            return cls._holding(
                user_data.from_arrays(arrays, "the data", scaled), "your data", scaled
            )
        name = os.fspath(data)
        if datasets.is_npz(name):
            images = user_data.from_arrays(user_data.read_npz(name), name, scaled)
            return cls._holding(images, str(Path(name).resolve()), scaled)
        if name not in datasets.NAMES:
            datasets.load_images(name)  # which names the mistake
        return cls(name, name)

    @classmethod
    def of_tasks(cls, tasks: Iterable[object]) -> Source:
        parts = [
            user_data.tidy(user_data.as_arrays(task, f"task {number}"), f"task {number}")
            for number, task in enumerate(tasks)
        ]
        shapes = {part[0].shape[1:] for part in parts}
        if len(shapes) != 1:
            raise UsageError(f"there must be tasks, with samples of one shape; found {shapes or 0}")
        joined = [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
        images = user_data.from_arrays(joined, "the tasks", scaled=False)
        train, test = (numbered([len(part[index]) for part in parts]) for index in (0, 2))
        return cls._holding(images, "your tasks", scaled=False, tasks=(train, test))

    @classmethod
    def _holding(
        cls, images: Images, label: str, scaled: bool, tasks: TaskNumbers | None = None
    ) -> Source:
        content = hashlib.sha256(repr(images.shape).encode())
        for tensor in (*images[:4], *(tasks or ())):
            content.update(repr((tensor.dtype, tensor.shape)).encode())
            content.update(tensor.numpy().data)
        return cls(f"{OWN_DATA}{content.hexdigest()[:16]}", label, images, tasks, scaled)

    def is_at_hand(self) -> bool:
        if self.loader:
            return self.loader.is_at_hand()
        return self.held is not None or datasets.is_on_disk(self.key)

    def load(self, validation: bool) -> tuple[Images, TaskNumbers | None]:
        """With `validation`, a sixth of the training rows stand in for the test rows."""
        images = self.loader.load() if self.loader else self.held or datasets.load_images(self.key)
        if not validation:
            return images, self.given_tasks
        count = len(images.train_y)
        cut = count * 5 // 6
        kept: slice | Tensor = slice(cut)
        tested: slice | Tensor = slice(cut, None)
        if self.held:  # a user's rows may be sorted
            order = torch.from_numpy(random_stream(0, "validation").permutation(count))
            kept, tested = order[kept], order[tested]
        x, y = images.train_x, images.train_y
        tasks = self.given_tasks and (self.given_tasks[0][kept], self.given_tasks[0][tested])
        return Images(x[kept], y[kept], x[tested], y[tested], images.shape), tasks

    @property
    def classes(self) -> int:
        return self.load(validation=False)[0].classes


def numbered(lengths: Sequence[int]) -> Tensor:
    """The task of each row, if tasks of these lengths follow one another."""
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
