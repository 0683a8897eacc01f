"""Online clustering of inputs into contexts, each known by its mean row."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

_SETTLED = 2000  # rows after which a context stops moving, so that what was learned in it holds
_QUORUM = 16  # unfamiliar rows that can open a context...
_WINDOW = 160  # ...if they come within about this many rows


@dataclass
class Moments:
    """The count, sum and sum of squares of some rows."""

    total: Tensor
    squares: float = 0.0
    count: int = 0

    @classmethod
    def empty(cls, features: int) -> Moments:
        return cls(torch.zeros(features, dtype=torch.float64))

    def add(self, rows: Tensor) -> None:
        rows = rows.double()
        self.total += rows.sum(0)
        self.squares += float(rows.square().mean(1).sum())
        self.count += len(rows)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Moments:
        """Those of as many rows, with the same variance, about `move(mean)`."""
        mean = move(self.mean)
        squares = self.variance + float(mean.square().mean())
        return Moments(mean * self.count, squares * self.count, self.count)

    @property
    def mean(self) -> Tensor:
        return self.total / max(self.count, 1)

    @property
    def variance(self) -> float:
        """The variance about the mean row, averaged over features; 0 if it is only rounding."""
        mean_square = self.squares / max(self.count, 1)
        variance = mean_square - float(self.mean.square().mean())
        return variance if variance > 1e-13 * mean_square else 0.0

    @property
    def coherence(self) -> float:
        """About the correlation, across features, between two of the rows."""
        pattern, noise = float(self.mean.var(correction=0)), self.variance
        return (pattern - noise / (self.count - 1)) / (pattern + noise) if pattern else 0.0


class Contexts:
    """Assigns each row to the context whose mean row it correlates with best.

    A context opens when enough rows resemble each other but no known context. Correlation ignores
    the offset and scale of the data. With few features it means little, and one context serves.
    """

    def __init__(self, features: int) -> None:
        self.threshold = _threshold(features)
        self.moments = [Moments.empty(features)]
        self.means = torch.zeros(1, features, dtype=torch.float32)
        self.patterns = torch.zeros_like(self.means)  # the means, centred and of unit length
        self.scales = self.means.new_ones(1)
        self._strangers, self._watched = Moments.empty(features), 0

    def __len__(self) -> int:
        return len(self.moments)

    def route(self, x: Tensor) -> Tensor:
        """Each row's context. It depends on no other row."""
        return (_centred(x) @ self.patterns.T.to(x.dtype)).argmax(1)

    def standardise(self, x: Tensor, context: Tensor) -> Tensor:
        return (x - self.means.index_select(0, context)).div_(self.scales[context, None])

    def update(self, x: Tensor) -> Tensor:
        """Learn from a batch, and return each row's context."""
        centred = _centred(x)
        match, context = (centred @ self.patterns.T).max(1)
        unfamiliar = match < self.threshold * torch.linalg.vector_norm(centred, dim=1)
        if self.moments[0].count and self._open_context(x[unfamiliar], len(x)):
            context = self.route(x)
        for index in context.unique().tolist():
            if self.moments[index].count < _SETTLED:
                self.moments[index].add(x[context == index])
                self._summarise()
        return context

    def move(self, move: Callable[[Tensor], Tensor]) -> None:
        """Follow a change of coordinates, which may change the number of features."""
        *self.moments, self._strangers = (m.moved(move) for m in (*self.moments, self._strangers))
        self.threshold = _threshold(len(self._strangers.total))
        self._summarise()

    def state_dict(self) -> dict[str, Any]:
        moments = [asdict(m) for m in (*self.moments, self._strangers)]
        return {"moments": moments, "watched": self._watched}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        *self.moments, self._strangers = (Moments(**m) for m in state["moments"])
        self._watched = state["watched"]
        self._summarise()

    def _open_context(self, unfamiliar: Tensor, batch_size: int) -> bool:
        strangers = self._strangers
        if len(unfamiliar):
            strangers.add(unfamiliar)
        self._watched += batch_size
        if strangers.count < _QUORUM and self._watched < _WINDOW:
            return False
        common = strangers.count >= _QUORUM * max(1, self._watched / _WINDOW)
        self._strangers, self._watched = Moments.empty(unfamiliar.shape[1]), 0
        if not common or strangers.coherence <= self.threshold:
            return False
        self.moments.append(strangers)
        self._summarise()
        return True

    def _summarise(self) -> None:
        self.means = torch.stack([m.mean for m in self.moments]).float()
        self.patterns = torch.nn.functional.normalize(_centred(self.means))
        self.scales = self.means.new_tensor([m.variance**0.5 or 1.0 for m in self.moments])


def _threshold(features: int) -> float:
    return 0.1 + 2 / features**0.5  # two standard errors above a weak correlation


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(1, keepdim=True)
