"""Choosing a device, and what a training step needs in order to be fast on it."""

import platform
import time
from collections.abc import Callable

import torch
from torch import Tensor

from cllib.errors import UsageError

_WARM_UP = 3  # eager steps that let the libraries set up before a graph is recorded


def choose_device(name: str = "auto") -> torch.device:
    """The named device, checked. "auto" is CUDA if it works, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and _works("cuda") else "cpu"
    if not _works(name):
        raise UsageError(f"device {name!r} is not available here; use cpu or auto")
    return torch.device(name)


def _works(name: str) -> bool:
    """PyTorch also calls a card available if the installed build has no kernels for it."""
    try:
        square = torch.ones(2, 2, device=name)
        return (square @ square).sum().item() == 8
    except RuntimeError, AssertionError, ImportError:
        return False


def clock_for(device: torch.device) -> Callable[[], float]:
    """On a CPU, the time that this process computed, so that other programs do not count."""
    return time.process_time if device.type == "cpu" else time.monotonic


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type}, {torch.backends.cpu.get_cpu_capability()}"


def graphed(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On CUDA, replay `step` as one graph for each shape of its inputs; elsewhere just call it."""
    calls: dict[tuple, int] = {}
    graphs: dict[tuple, tuple] = {}

    def replay(*inputs: Tensor) -> Tensor:
        if not inputs[0].is_cuda:
            return step(*inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        calls[shapes] = calls.get(shapes, 0) + 1
        with torch.cuda.device(inputs[0].device):
            if calls[shapes] <= _WARM_UP:
                main, side = torch.cuda.current_stream(), torch.cuda.Stream()
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    result = step(*inputs)
                main.wait_stream(side)
                return result.clone()
            if shapes not in graphs:
                graph, slots = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
                with torch.cuda.graph(graph):  # records the step without running it
                    graphs[shapes] = graph, slots, step(*slots)
            graph, slots, result = graphs[shapes]
            for slot, tensor in zip(slots, inputs, strict=True):
                slot.copy_(tensor)
            graph.replay()
            return result.clone()

    return replay
