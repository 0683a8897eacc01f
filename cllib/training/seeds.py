"""Random streams for each seed, and many seeds' models as one."""

import copy
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from cllib.ideas.layers import StackedLinear


def random_stream(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """A generator that depends on its arguments alone, so a resumed run needs no random state."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *counters])


def draw(
    seeds: Sequence[int],
    sample: Callable[[np.random.Generator], np.ndarray],
    purpose: str,
    *counters: int,
    device: torch.device | str = "cpu",
) -> Tensor:
    """One sample from each seed's stream, stacked. Real numbers take PyTorch's default type."""
    values = torch.from_numpy(
        np.stack([sample(random_stream(s, purpose, *counters)) for s in seeds])
    )
    if values.is_floating_point():
        values = values.to(torch.get_default_dtype())
    return values.to(device)


def seeded[M: nn.Module](build: Callable[[], M], seed: int) -> M:
    """A model initialised from this seed, leaving PyTorch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(random_stream(seed, "weights").integers(2**63)))
        return build()


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seed the generators that a user's code draws from, and put them back afterwards."""
    before = global_random_state()
    first, second, third = random_stream(seed, "global").integers(2**32, size=3).tolist()
    random.seed(first)
    np.random.seed(second)
    torch.default_generator.manual_seed(third)
    torch.cuda.manual_seed_all(third)  # which waits until a GPU is used
    try:
        yield
    finally:
        set_global_random_state(before)


def global_random_state() -> tuple:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), gpus


def set_global_random_state(state: tuple) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    torch.cuda.set_rng_state_all(state[3][: torch.cuda.device_count()])


def stack[M: nn.Module](build: Callable[[], M], seeds: Sequence[int]) -> M:
    """One model that maps (seeds, batch, in) to (seeds, batch, out), each seed with its weights.

    It may be made of `nn.Linear`, cllib's layers and activations without parameters.

    Example:
        >>> import torch
        >>> from cllib.training.seeds import stack
        >>> stack(lambda: torch.nn.Linear(4, 2), seeds=range(3))(torch.randn(3, 10, 4)).shape
        torch.Size([3, 10, 2])
    """
    models = [seeded(build, seed) for seed in seeds]
    for twins in zip(*(model.parameters() for model in models), strict=True):
        twins[0].data = torch.stack([twin.data for twin in twins])
    for layer in models[0].modules():
        if type(layer) is nn.Linear:
            layer.__class__ = StackedLinear
    return models[0]


def keep(model: nn.Module, rows: Iterable[int]) -> None:
    """Drop all but these seeds' rows from a stacked model."""
    rows = list(rows)
    for parameter in model.parameters():
        # A new tensor under the same object, since autograd remembers the old one's shape.
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.data[rows]))


def select[M: nn.Module](model: M, rows: Iterable[int]) -> M:
    """A copy of a stacked model with only these seeds' rows."""
    chosen = copy.deepcopy(model)
    keep(chosen, rows)
    return chosen


def take(samples: Tensor, indices: Tensor) -> Tensor:
    """samples[s, indices[..., s, :]] for each seed s."""
    seeds, count = samples.shape[:2]
    offsets = torch.arange(0, seeds * count, count, device=indices.device)[:, None]
    chosen = samples.flatten(0, 1).index_select(0, (indices + offsets).flatten())
    return chosen.unflatten(0, indices.shape)
