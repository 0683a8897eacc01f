"""The synthetic tasks of Cao's Fig. 3, with a leading axis of seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cllib.training.seeds import draw


class LinearTasks(NamedTuple):
    """Cao's tasks: x is 8 random numbers and the task's 8 features v, and y = x M."""

    features: Tensor  # (seeds, tasks, 8)
    matrices: Tensor  # (seeds, tasks, 16, 8)

    @classmethod
    def draw(cls, seeds: Sequence[int], tasks: int, device: torch.device) -> LinearTasks:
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
