"""The learners that the task-free stream is fed to. Each is a module that holds all its state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from cllib.ideas.cascade import Cascade
from cllib.learner.classifier import ContinualClassifier
from cllib.learner.contexts import Contexts
from cllib.training.seeds import stream


class Learner(nn.Module):
    """An eager training loop: a network, an optimiser and cross-entropy."""

    def __init__(self, network: nn.Module, optimizer: Any, smoothing: float) -> None:
        super().__init__()
        self.network, self.optimizer, self.smoothing = network, optimizer, smoothing

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        error = cross_entropy(self(x), y, label_smoothing=self.smoothing)
        self.optimizer.zero_grad()
        self.objective(error, step).backward()
        self.optimizer.step()
        return error.detach()

    def objective(self, error: Tensor, step: int) -> Tensor:
        return error

    def end_task(self, x: Tensor) -> None:
        """Only the methods that are allowed boundaries look at these, the task's last rows."""

    def get_extra_state(self) -> Any:
        return self.optimizer.state_dict()

    def set_extra_state(self, state: Any) -> None:
        self.optimizer.load_state_dict(state)


class Scheduled(Learner):
    """Kappel's rule: the error is scaled by 1 - c, with or without a cascade."""

    c: Callable[[int], float]

    def objective(self, error: Tensor, step: int) -> Tensor:
        if isinstance(self.optimizer, Cascade) and self.optimizer.pull == "penalty":
            return self.optimizer.loss(error, self.c(step))
        return (1 - self.c(step)) * error


class Anchored(Learner):
    """A penalty of strength / 2 * importance * (w - anchor)², renewed at each task boundary.

    The penalty takes an implicit step, which cannot overshoot however large the importance grows.
    """

    def __init__(self, network: nn.Module, lr: float, smoothing: float, strength: float) -> None:
        super().__init__(network, torch.optim.SGD(network.parameters(), lr), smoothing)
        self.pull = lr * strength
        self.anchor = _buffers(network, torch.clone)
        self.stiffness = _buffers(network, torch.zeros_like)  # lr * strength * importance

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        error = super().learn(x, y, step)
        with torch.no_grad():
            for w, anchor, stiffness in self._triples():
                w.addcmul_(stiffness, anchor).div_(1 + stiffness)
        return error

    def importance(self, x: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def end_task(self, x: Tensor) -> None:
        for (w, anchor, stiffness), new in zip(self._triples(), self.importance(x), strict=True):
            stiffness.add_(new, alpha=self.pull)
            anchor.copy_(w.detach())

    def _triples(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        parts = self.network.parameters(), self.anchor.buffers(), self.stiffness.buffers()
        return list(zip(*parts, strict=True))


class OnlineEWC(Anchored):
    def importance(self, x: Tensor) -> list[Tensor]:
        """The exact diagonal of the Fisher information, averaged over x."""
        inputs, outputs = [], []
        for layer in self.network.children():
            if isinstance(layer, nn.Linear):
                inputs.append(x.detach())
                outputs.append(x := layer(x))
            else:
                x = layer(x.clone())  # an in-place ReLU would overwrite the layer's output
        log_p, squares = x.log_softmax(1), [torch.zeros_like(y) for y in outputs]
        for one_class in log_p.T:
            slopes = torch.autograd.grad(one_class.sum(), outputs, retain_graph=True)
            for total, slope in zip(squares, slopes, strict=True):
                total += one_class.detach().exp()[:, None] * slope**2 / len(x)
        pairs = zip(squares, inputs, strict=True)
        return [part for square, a in pairs for part in (square.T @ a**2, square.sum(0))]


class SynapticIntelligence(Anchored):
    """A weight matters by how much of the fall in loss it caused, over how far it moved."""

    DAMPING = 0.1

    def __init__(self, network: nn.Module, lr: float, smoothing: float, strength: float) -> None:
        super().__init__(network, lr, smoothing, strength)
        self.credit = _buffers(network, torch.zeros_like)

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        before = [w.detach().clone() for w in self.network.parameters()]
        error = super().learn(x, y, step)
        for w, old, credit in zip(self.parameters(), before, self.credit.buffers(), strict=True):
            assert w.grad is not None
            credit.addcmul_(w.grad, old.sub_(w.detach()))
        return error

    def importance(self, x: Tensor) -> list[Tensor]:
        found = []
        for (w, anchor, _), credit in zip(self._triples(), self.credit.buffers(), strict=True):
            found.append(credit.clamp(min=0) / ((w.detach() - anchor) ** 2 + self.DAMPING))
            credit.zero_()
        return found


class GaussianLinear(nn.Module):
    """Independent Gaussian weights, the last of each row a bias. It predicts with their means."""

    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        limit = 4 / ins**0.5  # as in the MESU authors' code
        self.mean = nn.Parameter(torch.empty(outs, ins + 1).uniform_(-limit, limit))
        self.variance = nn.Parameter(torch.full((outs, ins + 1), (limit / 2) ** 2))
        self.generator = torch.Generator()

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.pad(x, (0, 1), value=1.0)
        y = linear(x, self.mean)
        if not torch.is_grad_enabled():
            return y
        # Sampling the outputs gives each row its own weights, at the cost of two products.
        return y + linear(x * x, self.variance).sqrt() * torch.randn(
            y.shape, generator=self.generator
        )


class MESU(Learner):
    """Metaplasticity from synaptic uncertainty (Bonnet et al. 2025, arXiv:2504.13569)."""

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        lr_sigma: float,
        window: float,
        smoothing: float,
        seed: int,
    ) -> None:
        super().__init__(network, torch.optim.SGD(network.parameters()), smoothing)
        self.lr, self.lr_sigma, self.seed = lr, lr_sigma, seed
        self.prior_variance, self.window = 0.02**2, window

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        layers = [m for m in self.network.children() if isinstance(m, GaussianLinear)]
        for layer, seed in zip(
            layers, stream(self.seed, "noise", step).integers(2**62, size=len(layers)), strict=True
        ):
            layer.generator.manual_seed(int(seed))
        error = cross_entropy(self(x), y, reduction="sum", label_smoothing=self.smoothing)
        grads = torch.autograd.grad(error, list(self.parameters()))
        leak = 1 / (self.window * self.prior_variance)
        with torch.no_grad():
            for layer, d_mean, d_variance in zip(layers, grads[::2], grads[1::2], strict=True):
                mean, variance = layer.mean, layer.variance
                sigma = variance.sqrt()
                # Both gradients times sigma, which is what the authors clip to ±1.
                d_mean.mul_(sigma).clamp_(-1, 1)
                d_sigma = d_variance.mul_(variance).mul_(2).clamp_(-1, 1)
                mean.addcmul_(d_mean.addcmul_(sigma, mean, value=leak), sigma, value=-self.lr)
                shrink = d_sigma.add_(variance - self.prior_variance, alpha=leak)
                variance.mul_(shrink.mul_(-self.lr_sigma / 2).add_(1).square_())
        return error.detach() / len(x)


class Replay(Learner):
    """Joins each batch with as many rows from a reservoir, which takes one byte a pixel."""

    pixels: Tensor
    labels: Tensor
    seen: Tensor

    def reserve(self, rows: int, features: int, low: float, high: float, seed: int) -> None:
        self.low, self.unit, self.seed = low, (high - low) / 255, seed
        self.register_buffer("pixels", torch.zeros(rows, features, dtype=torch.uint8))
        self.register_buffer("labels", torch.zeros(rows, dtype=torch.int16))
        self.register_buffer("seen", torch.tensor(0))

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        random, seen, size = stream(self.seed, "replay", step), int(self.seen), len(self.pixels)
        old = torch.from_numpy(random.integers(max(1, min(seen, size)), size=len(x) if seen else 0))
        old_x, old_y = self.pixels.index_select(0, old) * self.unit + self.low, self.labels[old]
        error = super().learn(torch.cat([x, old_x]), torch.cat([y, old_y]), step)
        arrivals = np.arange(seen, seen + len(x))
        slots = np.where(arrivals < size, arrivals, random.integers(arrivals + 1))
        for row in np.flatnonzero(slots < size):
            self.pixels[slots[row]] = ((x[row] - self.low) / self.unit).round()
            self.labels[slots[row]] = y[row]
        self.seen += len(x)
        return error


class Separate(Learner):
    """Networks that share nothing, one to each of our learner's contexts."""

    network: nn.ModuleList
    contexts: Contexts

    def forward(self, x: Tensor) -> Tensor:
        context = self.contexts.update(x) if torch.is_grad_enabled() else self.contexts.route(x)
        x, owner = self.contexts.standardise(x, context), context % len(self.network)
        by_owner = torch.cat([self.network[i](x[owner == i]) for i in owner.unique().tolist()])
        return by_owner[owner.argsort(stable=True).argsort()]

    def get_extra_state(self) -> Any:
        return self.contexts.state_dict()

    def set_extra_state(self, state: Any) -> None:
        self.contexts.load_state_dict(state)


class TaskFree(Learner):
    """`ContinualClassifier`, through nothing but `partial_fit` and `predict_proba`."""

    def __init__(self, estimator: ContinualClassifier, features: int, classes: int) -> None:
        nn.Module.__init__(self)
        self.estimator, self.features, self.classes = estimator, features, np.arange(classes)

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.estimator.predict_proba(x.numpy()))

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        self.estimator.partial_fit(x.numpy(), y.numpy(), None if step else self.classes)
        return torch.tensor(self.estimator.loss_)

    def parameters(self, recurse: bool = True) -> Any:
        return self.estimator.network_.parameters()

    @property
    def contexts(self) -> Contexts:
        return self.estimator.contexts_

    def get_extra_state(self) -> Any:
        return [part.state_dict() for part in self._parts()]

    def set_extra_state(self, state: Any) -> None:
        # The estimator builds its parts from its first batch.
        self.estimator.partial_fit(np.zeros((1, self.features)), [0], self.classes)
        for part, saved in zip(self._parts(), state, strict=True):
            part.load_state_dict(saved)

    def _parts(self) -> list[Any]:
        return [self.estimator.network_, self.estimator.optimizer_, self.contexts]


def _buffers(network: nn.Module, like: Callable[[Tensor], Tensor]) -> nn.Module:
    """One buffer for each of the network's parameters."""
    holder = nn.Module()
    for i, w in enumerate(network.parameters()):
        holder.register_buffer(str(i), like(w.detach()))
    return holder


def state_bytes(state: Any) -> int:
    """The bytes of all tensors in a nested state."""
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        return sum(map(state_bytes, state))
    return state.nbytes if isinstance(state, Tensor) else 0
