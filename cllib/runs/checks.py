"""Whether today's code would give a stored run. Both checks train a little, always on the CPU.

The *opening* is the losses of the run's own first updates. The *miniature* is a whole run of the
same method, too small to learn much but across every boundary.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from cllib.kernels.operator import kernels_at_any_size
from cllib.runs.experiment import Experiment
from cllib.training.progress import OpeningDone, Progress

Miniature = dict[str, list[float]]  # every loss, and two sums of each log
CPU = torch.device("cpu")
_TURN = threading.RLock()  # threads, the default type and the generator belong to the process


@contextmanager
def reproducibly(dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """One thread, since sums round differently with more. Cores are shared out by run instead."""
    with _TURN:
        threads, default = torch.get_num_threads(), torch.get_default_dtype()
        torch.set_num_threads(1)
        torch.set_default_dtype(dtype)
        try:
            with threadpool_limits(1), kernels_at_any_size():
                yield
        finally:
            torch.set_num_threads(threads)
            torch.set_default_dtype(default)


def miniature(experiment: Experiment) -> Miniature:
    """What today's code gives for this experiment's miniature."""
    return summarise_whole_run(experiment.miniature())


@cache
def summarise_whole_run(experiment: Experiment) -> Miniature:
    progress = Progress(opening_length=math.inf)
    with reproducibly(torch.float64):
        logs = experiment.train([0], progress, CPU)
    summary = {"losses": progress.opening()[0].tolist()}
    for name, log in logs.items():
        values = torch.as_tensor(log).detach().double().flatten()
        if name not in experiment.timings and len(values):
            ramp = torch.linspace(0.5, 1, len(values), dtype=torch.float64)  # so that order counts
            summary[name] = [values.abs().mean().item(), (values * ramp).mean().item()]
    return summary


def miniature_agrees(experiment: Experiment, stored: Miniature) -> bool:
    today = miniature(experiment)
    for name, expected in stored.items():
        found = today.get(name, [])
        size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
        tolerance = experiment.miniature_tolerance() * size + 1e-12
        if len(found) != len(expected):
            return False
        if not np.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True


def opening(experiment: Experiment, seeds: Sequence[int]) -> np.ndarray:
    """The losses of the first updates (seeds, updates), trained now."""
    progress = Progress(experiment.opening_length(), opening_only=True)
    with reproducibly(), suppress(OpeningDone):
        experiment.train(seeds, progress, CPU)
    return progress.opening().numpy()


def opening_agrees(experiment: Experiment, seeds: Sequence[int], stored: np.ndarray) -> bool:
    """Whether today's code gives these first losses, but for another machine's rounding."""
    length = stored.shape[1]
    today = opening(experiment, seeds)[:, :length]
    if today.shape != stored.shape:
        return False
    # The tolerance follows how far the loss moves, since some losses start almost flat.
    span = np.ptp(np.nan_to_num(stored, posinf=0), axis=1, keepdims=True)
    tolerance = 1e-3 * span * experiment.rounding_growth() ** np.arange(length)
    if np.allclose(today, stored, 1e-5, tolerance, equal_nan=True):
        return True
    # An unstable run amplifies rounding. A tiny nudge to its rate shows from when, and how much.
    # One nudge alone may happen to show little.
    nudged = [opening(experiment.nudged(1 + n), seeds)[:, :length] for n in (1e-4, -1e-4)]
    effects = np.nan_to_num(abs(np.array(nudged) - today), posinf=0).max(0)
    drift = np.maximum.accumulate(effects, axis=1)
    return np.allclose(today, stored, 1e-5, tolerance + 10 * drift, equal_nan=True)
