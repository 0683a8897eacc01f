"""One slice of one run. It touches no file, so it can run in any process on any machine."""

import io
import math
import platform
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from cllib.experiments.base import Arrays, Config
from cllib.kernels.operator import plain_pytorch
from cllib.training.devices import choose_device
from cllib.training.progress import OpeningDone, Paused, Progress

_TURN = threading.Lock()  # thread counts and the weights' generator belong to the whole process


@dataclass(frozen=True)
class Slice:
    """Either a checkpoint to go on from, or the finished arrays and their provenance."""

    fraction: float
    checkpoint: bytes | None = None
    arrays: Arrays = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Sums round differently with the number of threads, so cores are shared out by run instead."""
    with _TURN:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def read_checkpoint(data: bytes, device: str | None = None) -> dict[str, Any]:
    return torch.load(io.BytesIO(data), map_location=device, weights_only=True)


def advance(
    config: Config,
    seeds: Sequence[int],
    device_name: str = "cpu",
    checkpoint: bytes | None = None,
    seconds: float = math.inf,
) -> Slice:
    """Train for about this many seconds, or to the end."""
    device = choose_device(device_name)
    clock = time.thread_time if device.type == "cpu" else time.monotonic
    with _one_thread():
        state = read_checkpoint(checkpoint) if checkpoint else None
        start = clock() - (state["seconds"] if state else 0)
        progress = Progress(config.opening_length(), state, seconds)
        try:
            logs = config.train(seeds, progress, device)
        except Paused as pause:
            buffer = io.BytesIO()
            torch.save(pause.state | {"seconds": clock() - start}, buffer)
            return Slice(pause.fraction, buffer.getvalue())

    arrays = {name: torch.as_tensor(log).detach().cpu().numpy() for name, log in logs.items()}
    meta = {
        "seeds": list(seeds),
        "seconds": clock() - start,
        "threads": 1,
        "hardware": hardware(device),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("cllib", "torch", "numpy", "numba", "gymnasium")},
    }
    return Slice(1.0, None, arrays | {"opening": progress.opening().numpy()}, meta)


def opening(config: Config, seeds: Sequence[int], plain: bool = False) -> np.ndarray:
    """The losses of the first updates (seeds, updates), trained now. `plain` skips kernels."""
    progress = Progress(config.opening_length(), opening_only=True)
    with _one_thread(), plain_pytorch() if plain else nullcontext(), suppress(OpeningDone):
        config.train(seeds, progress, torch.device("cpu"))
    return progress.opening().numpy()


def opens_with(
    config: Config, seeds: Sequence[int], stored: np.ndarray, plain: bool = False
) -> bool:
    """Whether today's code gives these first losses, but for another machine's rounding."""
    length = stored.shape[1]
    now = opening(config, seeds, plain)[:, :length]
    if now.shape != stored.shape:
        return False
    # The tolerance follows how far the loss moves, since some losses start almost flat.
    span = np.ptp(np.nan_to_num(stored, posinf=0), axis=1, keepdims=True)
    tolerance = 1e-3 * span * config.rounding_growth() ** np.arange(length)
    if np.allclose(now, stored, 1e-5, tolerance, equal_nan=True):
        return True
    if (lr := getattr(config, "lr", None)) is None:
        return False
    # An unstable run amplifies rounding. A tiny nudge to its rate shows from when, and how much.
    nudged = opening(replace(config, lr=lr * (1 + 1e-4)), seeds, plain)[:, :length]  # type: ignore[call-arg]
    drift = np.maximum.accumulate(np.nan_to_num(abs(nudged - now), posinf=0), axis=1)
    return np.allclose(now, stored, 1e-5, tolerance + 10 * drift, equal_nan=True)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type}, {torch.backends.cpu.get_cpu_capability()}"
