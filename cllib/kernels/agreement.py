"""Whether a kernel still computes its definition, which a reader is invited to change."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import CodeType, FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor

Shapes = Sequence[tuple[int, int]]  # of each layer's weight
_TOLERANCE = 2e-5  # as a share of a tensor's largest entry
_SCALES = 0.01, 1.0, 20.0  # of the inputs: where tanh is linear, bent and flat


class Snapshot:
    """A function as it is now, with the globals that it reads and the functions that it calls."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._code: dict[FunctionType, CodeType] = {}
        self._values: list[tuple[dict[str, object], str, object]] = []
        self._add(function)

    def is_current(self) -> bool:
        """False while any part is replaced, by assignment or by a notebook's autoreload."""
        for namespace, name, value in self._values:
            if namespace.get(name) is not value:
                return False
        return all(function.__code__ is code for function, code in self._code.items())

    def _add(self, function: object) -> None:
        if not isinstance(function, FunctionType) or function in self._code:
            return
        self._code[function] = function.__code__
        if not function.__module__.startswith("cllib."):
            return
        names = _names(function.__code__)
        namespaces = [function.__globals__]
        for namespace in namespaces:  # which grows by each module that is named
            for name in namespace.keys() & names:
                value = namespace[name]
                self._values.append((namespace, name, value))
                self._add(value)
                if isinstance(value, ModuleType) and vars(value) not in namespaces:
                    namespaces.append(vars(value))


def _names(code: CodeType) -> set[str]:
    """The globals and attributes, such as `torch` and `tanh`, that code or its inner code reads."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def agree(fused: Callable[..., Tensor], plain: Callable[..., Tensor], shapes: Shapes) -> bool:
    """Whether two functions of (x, weight, bias, ...) have the same values and gradients."""

    def compare() -> bool:
        for inputs in _examples(shapes):
            found = _value_and_gradients(fused, inputs, torch.float32)
            expected = _value_and_gradients(plain, inputs, torch.float64)
            if not all(map(_are_close, found, expected, strict=True)):
                return False
        return True

    # A new thread has none of the caller's state: no_grad, inference mode, a checkpoint's hooks.
    with ThreadPoolExecutor(1) as thread, torch.random.fork_rng(devices=[]):
        return thread.submit(compare).result()


def _examples(shapes: Shapes) -> Iterator[list[np.ndarray]]:
    random = np.random.default_rng(0)
    for seeds, scale in product([(), (2,)], _SCALES):
        inputs = [random.normal(0, scale, (*seeds, 9, shapes[0][1]))]
        for outs, ins in shapes:
            inputs.append(random.normal(0, 1 / ins, (*seeds, outs, ins)))
            inputs.append(random.normal(0, min(scale, 1), (*seeds, outs)))
        yield [array.astype(np.float32) for array in inputs]


def _value_and_gradients(
    function: Callable[..., Tensor], arrays: list[np.ndarray], dtype: torch.dtype
) -> list[Tensor]:
    inputs = [torch.from_numpy(array).to(dtype).requires_grad_() for array in arrays]
    y = function(*inputs)
    slope = torch.linspace(1, 2, y.numel(), dtype=dtype, device=y.device).view(y.shape)
    return [y.detach(), *torch.autograd.grad((slope * y).sum(), inputs, materialize_grads=True)]


def _are_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())
