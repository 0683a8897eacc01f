"""The one autograd operator behind which the kernels sit."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from cllib.kernels.agreement import Shapes, Snapshot, agree

Arrays = tuple[np.ndarray, ...]
Settings = dict[str, float]

_SMALL_WORK = 2**17  # multiply-adds below which a call does not wait for Numba
_THREAD_WORK = 2**22  # multiply-adds that repay the start of a thread
_plain = ContextVar("plain", default=False)
_at_any_size = ContextVar("at_any_size", default=False)
_log = logging.getLogger(__name__)


def plain_pytorch() -> AbstractContextManager[None]:
    """Run the plain definitions in place of the kernels, for comparisons."""
    return _switched_on(_plain)


def kernels_at_any_size() -> AbstractContextManager[None]:
    """Give small calls to the kernels too, for a loop long enough to repay loading Numba.

    Otherwise a small call to a lone model runs the definition. Either way the choice depends on
    the call alone, never on earlier ones. `plain_pytorch()` overrules this.
    """
    return _switched_on(_at_any_size)


@contextmanager
def _switched_on(switch: ContextVar[bool]) -> Iterator[None]:
    token = switch.set(True)
    try:
        yield
    finally:
        switch.reset(token)


def is_eager() -> bool:
    """False while a compiler, a tracer or a `torch.func` transform may follow the operations."""
    try:
        return not (
            torch.compiler.is_compiling()
            or torch.jit.is_tracing()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        )
    except AttributeError:  # a release of PyTorch without these private names
        return False


def _is_unobserved(x: Tensor) -> bool:
    """Whether x is just its numbers, and no mode (`make_fx`, say) expects to see each operation."""
    try:
        return (
            is_eager()
            and type(x) in (Tensor, nn.Parameter)
            and not torch.overrides.has_torch_function((x,))
            and not torch._C._len_torch_dispatch_stack()
            and not torch._C._functorch.is_legacy_batchedtensor(x)
        )
    except AttributeError:
        return False


def are_ordinary(x: Tensor, parameters: Iterable[Tensor]) -> bool:
    """Whether kernels may stand in for PyTorch here: ordinary float32 tensors on the CPU."""
    return (
        _is_unobserved(x)
        and not _plain.get()
        and not torch.is_autocast_enabled("cpu")
        and not x.is_nested
        and all(
            type(t) in (Tensor, nn.Parameter)
            and t.is_cpu
            and t.dtype is torch.float32
            and t.layout is torch.strided
            for t in (x, *parameters)
        )
        and x.numel() > 0
    )


def _fit(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Whether x fits the first layer, and each bias its weight. A kernel checks no bounds."""
    *seeds, _, ins = parameters[0].shape
    if x.ndim == 0 or x.shape[-1] != ins or (seeds and (x.ndim != 3 or [len(x)] != seeds)):
        return False
    layers = zip(parameters[0::2], parameters[1::2], strict=True)
    return all(bias.shape == (*seeds, weight.shape[-2]) for weight, bias in layers)


def _is_worthwhile(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    if parameters[0].ndim == 3 or _at_any_size.get():
        return True
    samples = x.numel() // x.shape[-1]
    return samples * sum(weight.numel() for weight in parameters[0::2]) >= _SMALL_WORK


class Kernel:
    """A module of this package, and the plain function of (x, weight, bias, ...) that it equals.

    It serves only if the two agree on a small example, whose weights have the last of the
    `example` shapes, and only while no part of the plain function is replaced.
    """

    def __init__(
        self,
        name: str,
        plain: Callable[..., Tensor],
        example: Shapes,
        transposes_last_gradient: bool = False,
    ) -> None:
        self.name, self.plain, self.example = name, plain, example
        self.transposes_last_gradient = transposes_last_gradient
        self._definition = Snapshot(plain)
        self._verdicts: dict[tuple[float, ...], bool] = {}

    def serves(self, x: Tensor, parameters: Sequence[Tensor], **settings: float) -> bool:
        """Whether to take this call, given that the layers fit one another."""
        if not (
            are_ordinary(x, parameters)
            and _fit(x, parameters)
            and _is_worthwhile(x, parameters)
            and self._definition.is_current()
        ):
            return False
        variant = len(parameters), *settings.values()
        if variant not in self._verdicts:
            self._verdicts[variant] = self._works(len(parameters) // 2, settings)
        return self._verdicts[variant]

    def _works(self, layers: int, settings: Settings) -> bool:
        def fused(x: Tensor, *parameters: Tensor) -> Tensor:
            return self(x, parameters, **settings)

        try:
            _kernels(self.name)
            if agree(fused, partial(self.plain, **settings), self.example[-layers:]):
                return True
            reason = "it differs from its definition"
        except Exception as error:  # no Numba, no folder for its cache, a failed compilation, ...
            reason = f"{type(error).__name__}: {error}"
        _log.warning("cllib runs plain PyTorch in place of its %s kernel (%s)", self.name, reason)
        return False

    def __call__(self, x: Tensor, parameters: Sequence[Tensor], **settings: float) -> Tensor:
        if torch.is_grad_enabled():
            return _Fused.apply(self, settings, x, *parameters)
        return self.forward(x, *_arrays(parameters), settings)

    def forward(self, x: Tensor, w: Arrays, b: Arrays, settings: Settings) -> Tensor:
        run = _kernels(self.name).forward
        rows = _rows(x, len(w[0]))
        y = np.empty((*rows.shape[:2], b[-1].shape[1]), np.float32)
        _in_threads(lambda part: run(y[:, part], rows[:, part], w, b, *settings.values()), rows, w)
        return torch.from_numpy(y.reshape(*x.shape[:-1], -1))

    def backward(
        self,
        d_y: Tensor,
        x: Tensor,
        w: Arrays,
        b: Arrays,
        settings: Settings,
        wanted: Sequence[bool],
    ) -> list[np.ndarray]:
        """The gradients for x, the first weight, the first bias and so on."""
        run, lanes = _kernels(self.name).backward, _kernels("simd").LANES
        rows, d_rows = _rows(x, len(w[0])), _rows(d_y, len(w[0]))
        d_x, learn = np.empty_like(rows[: None if wanted[0] else 0]), any(wanted[1:])
        shapes = [weight.shape for weight in w]
        if self.transposes_last_gradient:
            shapes[-1] = w[-1].mT.shape

        def gradients(part: slice) -> Arrays:
            d_w = tuple([np.zeros((s, o, i + -i % lanes), "f") for s, o, i in shapes])
            d_b = tuple([np.zeros(bias.shape, "f") for bias in b])
            inputs = d_rows[:, part], rows[:, part], w, b, learn
            run(d_x[:, part], d_w, d_b, *inputs, *settings.values())
            return d_w + d_b

        sums, *others = _in_threads(gradients, rows, w)
        for share in others:
            for total, more in zip(sums, share, strict=True):
                total += more
        found = [d_x]
        for d_weight, d_bias, shape in zip(sums, sums[len(w) :], shapes, strict=False):
            found += d_weight[..., : shape[2]], d_bias
        if self.transposes_last_gradient:
            found[-2] = found[-2].mT
        return found


@cache
def _kernels(name: str) -> ModuleType:
    return import_module(f"cllib.kernels.{name}")  # Numba is slow to import


class _Context(FunctionCtx):
    """What the forward pass leaves for the backward pass."""

    kernel: Kernel
    settings: Settings
    arrays: tuple[Arrays, Arrays]
    saved_tensors: Sequence[Tensor]
    needs_input_grad: Sequence[bool]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, kernel: Kernel, settings: Settings, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.kernel, ctx.settings, ctx.arrays = kernel, settings, _arrays(parameters)
        ctx.save_for_backward(x, *parameters)
        return kernel.forward(x, *ctx.arrays, settings)

    @staticmethod
    def backward(ctx: _Context, d_y: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        # Second derivatives and batched gradients need a backward pass that PyTorch can follow.
        followed = torch.is_grad_enabled()
        if followed or not _is_unobserved(d_y):
            with torch.enable_grad():
                # Aliases, or a layer used twice would count the path through x twice.
                inputs = [t.view_as(t) for t in inputs]
                y = ctx.kernel.plain(*inputs, **ctx.settings)
            sources = [t for t, want in zip(inputs, wanted, strict=True) if want]
            found = iter(torch.autograd.grad(y, sources, d_y, create_graph=followed))
            return None, None, *(next(found) if want else None for want in wanted)
        arrays = ctx.kernel.backward(d_y, inputs[0], *ctx.arrays, ctx.settings, wanted)
        return (
            None,
            None,
            *[
                torch.from_numpy(array.reshape(t.shape)) if want else None
                for array, t, want in zip(arrays, inputs, wanted, strict=True)
            ],
        )


def _arrays(parameters: Sequence[Tensor]) -> tuple[Arrays, Arrays]:
    """Weights and biases as arrays that lead with an axis of seeds."""
    arrays = [p.contiguous().numpy() for p in parameters]
    if arrays[0].ndim == 2:
        arrays = [array[None] for array in arrays]
    return tuple(arrays[0::2]), tuple(arrays[1::2])


def _rows(x: Tensor, seeds: int) -> np.ndarray:
    return x.contiguous().numpy().reshape(seeds, -1, x.shape[-1])


def _in_threads[Result](
    work: Callable[[slice], Result], rows: np.ndarray, w: Arrays
) -> list[Result]:
    """Share a lone model's samples among PyTorch's number of threads, if there are enough."""
    seeds, count = rows.shape[:2]
    threads = min(torch.get_num_threads(), count // 32) if seeds == 1 else 1
    if threads > 1:
        threads = min(threads, count * sum(weight.size for weight in w) // _THREAD_WORK)
    if threads <= 1:
        return [work(slice(None))]
    parts = [slice(count * k // threads, count * (k + 1) // threads) for k in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, parts))
