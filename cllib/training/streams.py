"""Sequences of tasks, with a leading axis of seeds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cllib.training.datasets import Images
from cllib.training.seeds import draw


class PermutedTasks:
    """The same images under one shuffle of the pixels for each task. The first is unshuffled."""

    def __init__(self, images: Images, tasks: int, seeds: Sequence[int]) -> None:
        self.images, self.seeds, self.device = images, seeds, images.train_x.device
        pixels = images.train_x.shape[1]
        self.orders = torch.stack(
            [
                draw(seeds, lambda rng: rng.permutation(pixels), "pixels", task, device=self.device)
                for task in range(tasks)
            ]
        )  # (tasks, seeds, pixels)
        self.orders[0] = torch.arange(pixels)

    def shuffle(self, epoch: int) -> Tensor:
        """(seeds, images): the order in which each seed meets the training images."""
        count = len(self.images.train_x)
        return draw(
            self.seeds, lambda rng: rng.permutation(count), "order", epoch, device=self.device
        )

    def batch(self, task: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Training images (seeds, batch, pixels) and labels for rows (seeds, batch)."""
        x = self.images.train_x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return self._permute(task, x), self.images.train_y[rows]

    @torch.no_grad()
    def accuracy(
        self, model: Callable[[Tensor], Tensor], task: int, batch: int = 500, thinning: int = 1
    ) -> Tensor:
        """Each seed's test accuracy on one task; NaN where the model has diverged."""
        right = torch.zeros(len(self.seeds), device=self.device)
        images, labels = self.images.test_x[::thinning], self.images.test_y[::thinning]
        for x, y in zip(images.split(batch), labels.split(batch), strict=True):
            scores = model(self._permute(task, x.expand(len(self.seeds), -1, -1)))
            right += (scores.argmax(-1) == y).sum(-1) + 0 * scores.sum((-2, -1))
        return right / len(labels)

    def _permute(self, task: int, x: Tensor) -> Tensor:
        return x.gather(-1, self.orders[task, :, None].expand_as(x)) if task else x


class LinearTasks(NamedTuple):
    """Cao's tasks: x is 8 random numbers and the task's 8 features v, and y = x M."""

    features: Tensor  # (seeds, tasks, 8)
    matrices: Tensor  # (seeds, tasks, 16, 8)

    @classmethod
    def draw(cls, seeds: Sequence[int], tasks: int, device: torch.device) -> "LinearTasks":
        return cls(
            draw(seeds, lambda rng: rng.normal(size=(tasks, 8)), "features", device=device),
            draw(seeds, lambda rng: rng.normal(size=(tasks, 16, 8)), "matrices", device=device),
        )

    def sample(self, seeds: Sequence[int], count: int, purpose: str) -> tuple[Tensor, Tensor]:
        """x (seeds, tasks, count, 16) and y (seeds, tasks, count, 8)."""
        shape = self.features.shape[1], count, 8
        free = draw(seeds, lambda rng: rng.normal(size=shape), purpose, device=self.features.device)
        x = torch.cat([free, self.features[:, :, None].expand_as(free)], dim=-1)
        return x, x @ self.matrices
