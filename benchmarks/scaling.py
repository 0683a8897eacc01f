"""How each public call's time grows with its input, and what a second thread gives."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

import cllib
from benchmarks.timing import timed

HEADER = (
    "Call",
    "Usual",
    "Two threads",
    "A tenth of the rows",
    "10× rows",
    "10× features",
    "10× classes",
)


class Size(NamedTuple):
    rows: int = 5000
    features: int = 200
    classes: int = 10


def blobs(size):
    """Classes that vary along a few directions, which none of the code was tuned on."""
    random = np.random.default_rng(0)
    y = random.integers(size.classes, size=size.rows)
    places = random.normal(size=(size.rows, 20)) + random.normal(size=(size.classes, 20))[y]
    x = places @ random.normal(size=(20, size.features))
    return (x / 10 + 0.1 * random.normal(size=x.shape)).astype(np.float32), y


def batches(x, y):
    return zip(x.reshape(-1, 100, x.shape[1]), y.reshape(-1, 100), strict=True)


def learn(learner, x, y):
    for batch in batches(x, y):
        learner.partial_fit(*batch, classes=range(y.max() + 1))
    return learner


def train(model, optimizer, x, y):
    for rows, labels in batches(torch.from_numpy(x), torch.from_numpy(y)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows), labels).backward()
        optimizer.step()


def calls(size):
    """Each makes its call ready, and returns it."""
    x, y = blobs(size)

    def network(first, optimizer):
        model = nn.Sequential(first(size.features, 64), nn.Tanh(), nn.Linear(64, size.classes))
        return partial(train, model, optimizer(model), x, y)

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.01)

    def compare(method):
        def call():
            stream = cllib.Stream((x, y, x[:500], y[:500]), tasks=2)
            cllib.compare(stream, {"": method}, seeds=1, progress=False)

        return call

    atlas = cllib.ContinualClassifier
    return {
        "`ContinualClassifier.partial_fit`": lambda: partial(learn, atlas(), x, y),
        "`ContinualClassifier.predict`, 500 rows": lambda: partial(
            atlas().fit(x, y).predict, x[:500]
        ),
        "`ContinualClassifier(hidden=...)`": lambda: partial(learn, atlas((200, 200)), x, y),
        "`PrecisionSGD`": lambda: network(nn.Linear, cllib.PrecisionSGD),
        "`Cascade`": lambda: network(nn.Linear, lambda model: cllib.Cascade(sgd(model))),
        "`BundleLinear(rank=8)`": lambda: network(partial(cllib.BundleLinear, rank=8), sgd),
        "`compare`, SGD": lambda: compare(cllib.baselines.SGD()),
        "`compare`, streaming LDA": lambda: compare(cllib.baselines.StreamingLDA()),
    }


def seconds(size, threads=1, repeats=1):
    torch.set_num_threads(threads)
    with threadpool_limits(threads):
        return {
            name: min(timed(make()) for _ in range(repeats)) for name, make in calls(size).items()
        }


def multiple(ratio):
    rounded = float(f"{ratio:.2g}")
    return f"{rounded:g}x"


def rows():
    """The usual time, and the others as multiples of it."""
    usual, base = Size(), seconds(Size(), repeats=3)
    others = [
        seconds(usual, threads=2, repeats=3),
        seconds(usual._replace(rows=usual.rows // 10), repeats=3),
        *(seconds(usual._replace(**{name: 10 * n})) for name, n in usual._asdict().items()),
    ]
    for name, time in base.items():
        yield name, f"{1e3 * time:.0f} ms", *(multiple(other[name] / time) for other in others)
