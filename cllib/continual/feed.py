"""A stream's batches and test sets as tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cllib.continual.stream import Stream
from cllib.continual.timetable import Timetable
from cllib.errors import UsageError
from cllib.training.seeds import draw

TEST_BATCH = 1000
RECALLED_ROWS = 2000  # shown again as a task ends, to a method that is given boundaries


class Layout(NamedTuple):
    """What a built-in method may know before it starts."""

    shape: tuple[int, ...]  # of one sample
    classes: int
    low: float  # the range of the values
    high: float
    rows: float = math.inf  # in the whole stream
    tasks: int = 10
    epoch_steps: int = 600  # in the first task's first epoch
    task_steps: float = math.inf  # in the first task

    @property
    def features(self) -> int:
        return math.prod(self.shape)


class Feed:
    """Rows are (batch, features) for one seed, and (seeds, batch, features) for several."""

    def __init__(
        self,
        stream: Stream,
        seeds: Sequence[int],
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> None:
        images, given = stream.source.load(stream.validation)
        classes = stream.source.classes
        self.stream, self.seeds, self.device, self._dtype = stream, seeds, device, dtype
        self._train_x, self._train_y = images.train_x.to(device), images.train_y.to(device)
        self._test_x, self._test_y = images.test_x.to(device), images.test_y.to(device)

        if stream.change == "rotated" and len(images.shape) not in (2, 3):
            raise UsageError(f"only images can be rotated, not samples of the shape {images.shape}")
        if stream.change == "split":
            if stream.tasks > classes:
                raise UsageError(f"cannot split {classes} classes into {stream.tasks} tasks")
            given = (
                images.train_y * stream.tasks // classes,
                images.test_y * stream.tasks // classes,
            )
        train_rows = _rows_by_task(
            given and given[0], len(images.train_y), stream.tasks, "training"
        )
        self._test_rows = _rows_by_task(
            given and given[1], len(images.test_y), stream.tasks, "test"
        )
        self.timetable = Timetable(stream, train_rows, seeds)

        self._mean, self._spread = 0.5 if stream.scale == "centred" else 0.0, 1.0
        if stream.scale == "standard":
            self._spread, self._mean = (float(value) for value in torch.std_mean(images.train_x))
        extremes = images.train_x.aminmax() if stream.scale == "none" else (0, 1)
        low, high = ((float(value) - self._mean) / self._spread for value in extremes)
        first_steps = self.timetable.epoch_ends[0], self.timetable.visit_ends[0]
        self.layout = Layout(
            images.shape, classes, low, high, self.timetable.length, stream.tasks, *first_steps
        )
        self._permutations: dict[int, Tensor] = {}

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        start, stop = self.timetable.edges[step : step + 2]
        return self._training(start, stop)

    def recall(self, visit: int) -> tuple[Tensor, Tensor]:
        """The last rows of a visit to a task."""
        ends = [0, *self.timetable.visit_ends]
        first, stop = self.timetable.edges[ends[visit : visit + 2]]
        earliest = 0 if self.stream.straddle or self.stream.is_mixed else first
        return self._training(max(earliest, stop - RECALLED_ROWS), stop)

    def test(self, task: int, thinning: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of a task's test rows, and their labels (batch,)."""
        rows = torch.from_numpy(self._test_rows[task][::thinning]).to(self.device)
        for part in rows.split(TEST_BATCH):
            x = self._test_x.index_select(0, part).expand(len(self.seeds), -1, -1)
            yield self._finish(self._change(x, task)), self._test_y[part]

    def first_rows(self, count: int) -> Tensor:
        """Training rows as the first task shows them."""
        return self._finish(self._train_x[:count].repeat(len(self.seeds), 1, 1))

    def _training(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        numbers, tasks = self.timetable.rows(start, stop)
        rows = torch.from_numpy(numbers).to(self.device, non_blocking=True)  # so a GPU never idles
        x = self._train_x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        if (tasks == tasks[0]).all():
            x = self._change(x, tasks[0])
        else:
            for task in np.unique(tasks):
                own = torch.from_numpy(np.flatnonzero(tasks == task)).to(self.device)
                x[:, own] = self._change(x[:, own], task)
        return self._finish(x), self._train_y[rows].squeeze(0)

    def _change(self, x: Tensor, task: int) -> Tensor:
        if self.stream.change == "permuted" and task:
            return x.gather(-1, self._permutation(task)[:, None].expand_as(x))
        if self.stream.change == "rotated" and task:
            images = x.reshape(-1, *self.layout.shape[-2:]).to(self._dtype)
            return rotate(images, math.pi * task / self.stream.tasks).view(x.shape).to(x.dtype)
        return x

    def _permutation(self, task: int) -> Tensor:
        if task not in self._permutations:
            features = self.layout.features
            orders = draw(self.seeds, lambda rng: rng.permutation(features), "pixels", task)
            self._permutations[task] = orders.to(self.device)
        return self._permutations[task]

    def _finish(self, x: Tensor) -> Tensor:
        x = x.squeeze(0).to(self._dtype)
        if self.stream.scale == "standard":
            return (x - self._mean).div_(self._spread)
        return x - self._mean if self._mean else x


def _rows_by_task(task_of: Tensor | None, count: int, tasks: int, part: str) -> list[np.ndarray]:
    if task_of is None:
        rows = [np.arange(count)] * tasks
    else:
        rows = [np.flatnonzero(task_of.numpy() == task) for task in range(tasks)]
    for task, own in enumerate(rows):
        if not len(own):
            raise UsageError(f"task {task} has no {part} rows")
    return rows


def rotate(images: Tensor, angle: float) -> Tensor:
    """Turn images (count, height, width) anticlockwise, with bilinear interpolation."""
    cos, sin = math.cos(angle), math.sin(angle)
    aspect = images.shape[1] / images.shape[2]  # the grid runs from -1 to 1 along either side
    turn = images.new_tensor([[[cos, -sin * aspect, 0.0], [sin / aspect, cos, 0.0]]])
    grid = nn.functional.affine_grid(turn, [1, *images.shape], align_corners=False)
    return nn.functional.grid_sample(images[None], grid, align_corners=False)[0]
