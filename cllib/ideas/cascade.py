"""The memory cascade of Kappel, Negri and Tetzlaff (2021), Eq. 1-2 and 13."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from cllib.ideas.diffusion import Chain, Clock, Move

Pull = Literal["direct", "penalty", "none"]
Synapse = list[Tensor]  # a parameter, then its hidden levels
_CPU_BATCH = 2**15  # weights


def _shared(name: str) -> property:
    """An attribute of the inner optimiser, which replaces these objects when it loads a state."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class Cascade(Optimizer):
    r"""Wrap an optimiser so that each weight is tied to a chain of ever slower hidden values.

    The weight is level :math:`u_0`. `step()` is the inner step, then one unit of time of

    .. math::

        C_k \dot u_k = g_{k-1,k} (u_{k-1} - u_k) + g_{k,k+1} (u_{k+1} - u_k),
        \quad C_k = r^k, \quad g_{k,k+1} = g\, r^{-k}

    with no leak from the last level. The hidden levels start equal to the weights as they are at
    first use, and take `depth` times their memory. A frozen weight stays put; one that merely has
    no gradient still relaxes.

    Time follows the learning rate: at a tenth of a group's full rate, a step is a tenth of a unit.
    The full rate is the highest that the group has stepped with, or that its scheduler starts
    from or peaks at (`initial_lr`, `max_lr`).

    Args:
        optimizer: Any optimiser. Its parameter groups and state are this one's too.
        depth: The number of hidden levels.
        coupling: :math:`g`. The first level takes about `1 / coupling` steps to follow the weight.
        ratio: :math:`r`. Each level is `ratio**2` times slower than the one before.
        pull: "direct" moves the weight towards :math:`u_1` in `step()` (Eq. 2). With "penalty" it
            is left to the gradient of `loss()` (Eq. 13), and so goes through the optimiser. With
            "none" the weight trains freely and the levels only remember it: see `at_level()`.
        exact: Take an Euler step on every link at every step. By default a slow link takes a
            longer step less often, which keeps the impulse response within 3%.

    Example:
        >>> import torch
        >>> from cllib import Cascade
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = Cascade(torch.optim.Adam(model.parameters()))
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> with optimizer.at_level(2):
        ...     remembered = model(torch.randn(8, 4))
    """

    _clocks: list[Clock]  # one for each group that has stepped
    _lent: bool  # inside at_level()

    def __init__(
        self,
        optimizer: Optimizer,
        depth: int = 5,
        coupling: float = 1e-3,
        ratio: float = 2.0,
        *,
        pull: Pull = "direct",
        exact: bool = False,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError("Cascade wraps an optimiser: Cascade(torch.optim.SGD(parameters, ...))")
        if pull not in get_args(Pull):
            raise ValueError(f"pull must be 'direct', 'penalty' or 'none', not {pull!r}")
        self.optimizer, self.pull, self.steps = optimizer, pull, 0
        self.chain = Chain(depth, coupling, ratio, exact)
        self._levels: dict[Tensor, list[Tensor]] = {}
        # Optimizer.__init__ would make groups of our own; this sets up only its hooks.
        self.__setstate__({})

    param_groups = _shared("param_groups")  # type: ignore[assignment]
    state = _shared("state")  # type: ignore[assignment]
    defaults = _shared("defaults")  # type: ignore[assignment]

    def levels(self, weight: Tensor) -> list[Tensor]:
        """The hidden levels :math:`u_1, u_2, \\ldots` of a parameter, taken now if it has none."""
        # At half precision the slow levels' increments would round to nothing.
        dtype = torch.promote_types(weight.dtype, torch.float32)
        found = self._levels.get(weight)
        if found is None or found[0].shape != weight.shape:
            found = [weight.detach()] * self.chain.depth
        elif found[0].device == weight.device and found[0].dtype == dtype:
            return found
        self._levels[weight] = [u.to(weight.device, dtype, copy=True) for u in found]
        return self._levels[weight]

    def reset(self) -> None:
        """Set every hidden level equal to its weight, now."""
        self._levels.clear()
        for weight in self._trained():
            self.levels(weight)

    @contextmanager
    def at_level(self, level: int) -> Iterator[None]:
        """Lend the model this level's values, from 0 (its own) to `depth`, and then restore it.

        The weights change in place, so don't enter between a forward pass and its backward pass.
        Buffers, such as BatchNorm's statistics, have no levels and stay as they are.
        """
        if level not in range(self.chain.depth + 1):
            raise ValueError(f"level must be from 0 to {self.chain.depth}, not {level!r}")
        self._refuse_while_lent("at_level()")
        own = {weight: weight.detach().clone() for weight in self._kept_levels()}
        self._lent = True
        try:
            for weight in own:
                weight.detach().copy_([own[weight], *self.levels(weight)][level])
            yield
        finally:
            self._lent = False
            for weight, values in own.items():
                weight.detach().copy_(values)

    def loss(self, error: Tensor, c: float) -> Tensor:
        r"""Eq. 13: :math:`(1 - c)\, \mathrm{error} + c\, \langle g\, (u_1 - w)^2 \rangle`.

        The average is over all trained weights, and :math:`u_1` is a constant to the gradient.
        """
        if self.pull != "penalty":
            raise ValueError(
                f"loss() is the pull of pull='penalty', and this has pull={self.pull!r}"
            )
        if not 0 <= c <= 1:
            raise ValueError(f"c must be between 0 and 1, not {c}")
        weights = self._trained()
        pairs = [(weight, self.levels(weight)[0]) for weight in weights]
        squares = sum(
            torch.nn.functional.mse_loss(w.to(u.dtype), u, reduction="sum") for w, u in pairs
        )
        return (1 - c) * error + c * self.chain.coupling / sum(map(torch.numel, weights)) * squares

    def step[Loss](self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        self._refuse_while_lent("step()")
        # The levels are taken before the inner step moves the weights.
        groups = [
            [[weight, *self.levels(weight)] for weight in group["params"] if weight.requires_grad]
            for group in self.param_groups
        ]
        if len(self._levels) > sum(map(len, groups)):
            self._levels = self._kept_levels()
        inner_step: Callable[..., Loss | None] = self.optimizer.step  # type: ignore[assignment]
        loss = inner_step() if closure is None else inner_step(closure)
        for index, group in enumerate(self.param_groups):
            if index == len(self._clocks):
                self._clocks.append(Clock(self.steps))
            start, end = self._clocks[index].tick(group)
            moves = self.chain.moves(start, end, move_weight=self.pull == "direct")
            if moves:
                for batch in _batches(groups[index]):
                    _interpolate(batch, moves)
        self.steps += 1
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> StateDict:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        kept = self._kept_levels()
        state_dict = self.optimizer.state_dict()
        state_dict["cascade"] = {
            "steps": self.steps,
            "levels": [kept.get(weight) for weight in self._weights()],
            "rates": self._rates(),
            "clocks": [asdict(clock) for clock in self._clocks],
        }
        for after in self._optimizer_state_dict_post_hooks.values():
            changed = after(self, state_dict)
            state_dict = state_dict if changed is None else changed
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            changed = before(self, state_dict)
            state_dict = state_dict if changed is None else dict(changed)
        saved = state_dict.pop("cascade", None)
        if saved is None:
            raise ValueError(
                "this state has no cascade; load it into .optimizer, then call reset()"
            )
        levels = self._checked_levels(saved)
        self.optimizer.load_state_dict(state_dict)
        self.steps, self._levels = saved["steps"], levels
        self._clocks = [Clock(**clock) for clock in saved.get("clocks", ())]
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, object]:
        names = "optimizer", "pull", "steps", "chain", "_clocks"
        return {name: getattr(self, name) for name in names} | {"_levels": self._kept_levels()}

    def __setstate__(self, state: dict[str, object]) -> None:
        self._clocks, self._lent = [], False  # unless the state has them
        super().__setstate__(state)

    def __repr__(self) -> str:
        rates = ", ".join(f"{name}={value}" for name, value in self._rates().items())
        return f"{type(self).__name__}({self.optimizer!r}, {rates}, pull={self.pull!r})"

    def _rates(self) -> dict[str, float]:
        depth, coupling, ratio = self.chain.depth, self.chain.coupling, self.chain.ratio
        return {"depth": int(depth), "coupling": float(coupling), "ratio": float(ratio)}

    def _checked_levels(self, saved: StateDict) -> dict[Tensor, list[Tensor]]:
        """A copy of a state's levels, if they belong to a cascade like this one."""
        weights, rates = self._weights(), self._rates()
        for name, value in saved.get("rates", {}).items():  # the first release saved none
            if value != rates[name]:
                raise ValueError(
                    f"the state has {name} {value}, but this cascade has {rates[name]}"
                )
        if len(saved["levels"]) != len(weights):
            raise ValueError(f"the state has {len(saved['levels'])} parameters, not {len(weights)}")
        pairs = [(w, u) for w, u in zip(weights, saved["levels"], strict=True) if u is not None]
        for weight, levels in pairs:
            if len(levels) != self.chain.depth or levels[0].shape != weight.shape:
                raise ValueError(
                    f"the state has depth {len(levels)} and shape {tuple(levels[0].shape)}, but "
                    f"this cascade has depth {self.chain.depth} and shape {tuple(weight.shape)}"
                )
        return {w: [u.to(w.device, copy=True) for u in levels] for w, levels in pairs}

    def _kept_levels(self) -> dict[Tensor, list[Tensor]]:
        """The levels, less those of parameters that were since swapped out or resized."""
        found = ((weight, self._levels.get(weight)) for weight in self._weights())
        return {w: levels for w, levels in found if levels and levels[0].shape == w.shape}

    def _refuse_while_lent(self, call: str) -> None:
        if self._lent:
            raise RuntimeError(f"{call} can't be called inside `with at_level(...)`")

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _trained(self) -> list[Tensor]:
        return [weight for weight in self._weights() if weight.requires_grad]


def _batches(synapses: list[Synapse]) -> Iterator[list[Synapse]]:
    """Parameters to move together: all on a GPU, and on a CPU about as many as fit in its cache."""
    batch, size = [], 0
    for synapse in synapses:
        batch.append(synapse)
        size += synapse[0].numel() if synapse[0].is_cpu else 0
        if size >= _CPU_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@torch.no_grad()
def _interpolate(synapses: list[Synapse], moves: list[Move]) -> None:
    weights, *hidden = map(list, zip(*synapses, strict=True))
    widened = [weight.to(first.dtype) for weight, first in zip(weights, hidden[0], strict=True)]
    u = [widened, *hidden]  # u[level][parameter]
    for level, towards, fraction in moves:
        torch._foreach_lerp_(u[level], u[towards], fraction)
    for weight, wide in zip(weights, widened, strict=True):
        if wide is not weight:
            weight.copy_(wide)


def step_schedule(epoch: float, switch: float, before: float = 0.5, after: float = 0.95) -> float:
    """Eq. 14: c jumps when the task switches. Equal values give the constant schedule."""
    return before if epoch < switch else after


def hyperbolic_schedule(epoch: float) -> float:
    """Eq. 15: c approaches 1, with no knowledge of the switches."""
    return 1 - 1 / (1 + epoch)


def logarithmic_schedule(epoch: float) -> float:
    """The slower approach that the paper's conclusion asks about. The formula is ours."""
    return 1 - 1 / (1 + math.log1p(epoch))
