"""Methods that hold each weight near its old value, as firmly as it mattered to the old tasks."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cllib.continual.baselines.network import Network
from cllib.continual.feed import Layout
from cllib.continual.method import as_rows, method
from cllib.runs.experiment import Positive
from cllib.training.progress import Part, State


@method
class Anchored(Network):
    """A penalty of strength / 2 * importance * (w - anchor)², renewed at each task boundary.

    The penalty takes an implicit step, which cannot overshoot however large the importance grows.
    """

    ranges = {"lr": (0.01, 0.3), "strength": (0.3, 300.0)}

    strength: Positive = 3.0

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        super().start(layout, seeds, device)
        self.anchor_ = [w.clone() for w in self.weights()]
        self.stiffness_ = [torch.zeros_like(w) for w in self.anchor_]  # lr * strength * importance
        self.pull_: list[Tensor] = []  # the share of the way to the anchor that a step takes

    def weights(self) -> list[Tensor]:
        return [w.detach() for w in self.network_.parameters()]

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        error = super().learn(x, y, step)
        if not self.pull_:
            self.pull_ = [stiffness / (1 + stiffness) for stiffness in self.stiffness_]
        torch._foreach_lerp_(self.weights(), self.anchor_, self.pull_)
        return error

    def importance(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def end_task(self, X: ArrayLike | Tensor, y: object = None) -> None:
        """Consolidate, given some of the rows of the task that ends."""
        for stiffness, importance in zip(self.stiffness_, self.importance(as_rows(X)), strict=True):
            stiffness.add_(importance, alpha=self.lr * self.strength)
        for anchor, w in zip(self.anchor_, self.weights(), strict=True):
            anchor.copy_(w)
        self.pull_ = []

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.pull_ = []

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"anchor": self.anchor_, "stiffness": self.stiffness_}


@method
class EWC(Anchored):
    """Online elastic weight consolidation: one anchor, and the sum of all tasks' Fisher diagonals.

    Args:
        strength: Of the penalty.
    """

    name = "ewc"

    def importance(self, x: Tensor) -> list[Tensor]:
        """The exact diagonal of the Fisher information, averaged over x."""
        inputs, outputs = [], []
        for layer in self.network_.children():
            before, x = x, layer(x)
            if isinstance(layer, nn.Linear):
                inputs.append(before.detach())
                outputs.append(x)
        squares = [torch.zeros_like(output) for output in outputs]
        for log_p in x.log_softmax(1).T:  # of one class
            slopes = torch.autograd.grad(log_p.sum(), outputs, retain_graph=True)
            for total, slope in zip(squares, slopes, strict=True):
                total += log_p.detach().exp()[:, None] * slope**2 / len(x)
        diagonals: list[Tensor] = []
        for square, layer_input in zip(squares, inputs, strict=True):
            diagonals += square.T @ layer_input**2, square.sum(0)  # the weight's and the bias's
        return diagonals


@method
class SI(Anchored):
    """Synaptic intelligence: a weight matters by the fall in loss it caused, over how far it moved.

    Args:
        strength: Of the penalty.
    """

    name = "si"
    ranges = {"lr": (0.01, 0.3), "strength": (0.1, 30.0)}
    DAMPING = 0.1

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        super().start(layout, seeds, device)
        self.credit_ = [torch.zeros_like(w) for w in self.anchor_]

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        before = [w.clone() for w in self.weights()]
        error = super().learn(x, y, step)
        for w, old, credit in zip(self.network_.parameters(), before, self.credit_, strict=True):
            assert w.grad is not None
            credit.addcmul_(w.grad, old.sub_(w.detach()))
        return error

    def importance(self, x: Tensor) -> list[Tensor]:
        found = []
        for w, anchor, credit in zip(self.weights(), self.anchor_, self.credit_, strict=True):
            found.append(credit.clamp(min=0) / ((w - anchor) ** 2 + self.DAMPING))
            credit.zero_()
        return found

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"credit": self.credit_}
