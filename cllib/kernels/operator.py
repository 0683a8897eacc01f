"""The one autograd operator behind which the kernels sit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

_THREAD_WORK = 2**22  # multiply-adds that repay the start of a thread
_enabled = True


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Run the plain definitions in place of the kernels, for comparisons."""
    global _enabled
    before, _enabled = _enabled, False
    try:
        yield
    finally:
        _enabled = before


def is_eager() -> bool:
    """False while a compiler, a tracer or a `torch.func` transform is following the operations."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def are_ordinary(x: Tensor, parameters: Iterable[Tensor]) -> bool:
    """Whether kernels may stand in for PyTorch here: ordinary float32 tensors on the CPU."""
    return (
        _enabled
        and is_eager()
        and not torch.is_autocast_enabled("cpu")
        and type(x) is Tensor
        and x.layout == torch.strided
        and x.numel() > 0
        and all(t.is_cpu and t.dtype is torch.float32 for t in (x, *parameters))
    )


def serves(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Whether a `Kernel` can take this call: ordinary tensors, that fit."""
    first = parameters[0].shape
    return (
        are_ordinary(x, parameters)
        and x.shape[-1] == first[-1]
        and (len(first) == 2 or (x.ndim == 3 and len(x) == first[0]))
    )


@dataclass(frozen=True)
class Kernel:
    """A module of this package, and the plain function of (x, weight, bias, ...) that it equals."""

    name: str
    plain: Callable[..., Tensor]
    settings: tuple = ()
    transposes_last_gradient: bool = False

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        if torch.is_grad_enabled():
            return _Fused.apply(self, x, *parameters)
        return self.forward(x, *_arrays(parameters))

    def forward(self, x: Tensor, w: tuple, b: tuple) -> Tensor:
        run = _kernels(self.name).forward
        rows = _rows(x, len(w[0]))
        y = np.empty((*rows.shape[:2], b[-1].shape[1]), np.float32)
        _in_threads(lambda part: run(y[:, part], rows[:, part], w, b, *self.settings), rows, w)
        return torch.from_numpy(y.reshape(*x.shape[:-1], -1))

    def backward(
        self, d_y: Tensor, x: Tensor, w: tuple, b: tuple, wanted: tuple
    ) -> list[np.ndarray]:
        """The gradients for x, the first weight, the first bias and so on."""
        run, lanes = _kernels(self.name).backward, _kernels("simd").LANES
        rows, d_rows = _rows(x, len(w[0])), _rows(d_y, len(w[0]))
        d_x, learn = np.empty_like(rows[: None if wanted[0] else 0]), any(wanted[1:])
        shapes = [weight.shape for weight in w]
        if self.transposes_last_gradient:
            shapes[-1] = w[-1].mT.shape

        def gradients(part: slice) -> tuple[np.ndarray, ...]:
            d_w = tuple([np.zeros((s, o, i + -i % lanes), "f") for s, o, i in shapes])
            d_b = tuple([np.zeros(bias.shape, "f") for bias in b])
            inputs = d_rows[:, part], rows[:, part], w, b, learn
            run(d_x[:, part], d_w, d_b, *inputs, *self.settings)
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
def _kernels(name: str) -> Any:
    return import_module(f"cllib.kernels.{name}")  # Numba is slow to import


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.kernel, ctx.arrays = kernel, _arrays(parameters)
        ctx.save_for_backward(x, *parameters)
        return kernel.forward(x, *ctx.arrays)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        # Second derivatives and batched gradients need a backward pass that PyTorch can follow.
        followed = torch.is_grad_enabled()
        if followed or not is_eager() or torch._C._functorch.is_legacy_batchedtensor(d_y):
            with torch.enable_grad():
                # Aliases, or a layer used twice would count the path through x twice.
                inputs = [t.view_as(t) for t in inputs]
                y = ctx.kernel.plain(*inputs)
            sources = [t for t, want in zip(inputs, wanted, strict=True) if want]
            found = iter(torch.autograd.grad(y, sources, d_y, create_graph=followed))
            return None, *(next(found) if want else None for want in wanted)
        arrays = ctx.kernel.backward(d_y, inputs[0], *ctx.arrays, wanted)
        return None, *[
            torch.from_numpy(array.reshape(t.shape)) if want else None
            for array, t, want in zip(arrays, inputs, wanted, strict=True)
        ]


def _arrays(parameters: Sequence[Tensor]) -> tuple[tuple, tuple]:
    """Weights and biases as arrays that lead with an axis of seeds."""
    arrays = [p.contiguous().numpy() for p in parameters]
    if arrays[0].ndim == 2:
        arrays = [array[None] for array in arrays]
    return tuple(arrays[0::2]), tuple(arrays[1::2])


def _rows(x: Tensor, seeds: int) -> np.ndarray:
    return x.contiguous().numpy().reshape(seeds, -1, x.shape[-1])


def _in_threads(work: Callable[[slice], Any], rows: np.ndarray, w: tuple) -> list:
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
