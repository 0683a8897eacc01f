"""cllib beside other libraries, through the calls that their users make."""

import json
import os
import subprocess
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
from sklearn.neural_network import MLPClassifier

from benchmarks.timing import Row, multiply_add, side_by_side, timed
from cllib import DDPG, ContinualClassifier, Stream, baselines, compare
from cllib.book.chapters.control import PolicyGradient
from cllib.runs.checks import opening
from cllib.runs.unstored import train_whole
from cllib.training.datasets import load_images

HERE = Path(__file__).parent
PEERS = HERE.parent / ".venv-peers" / "bin" / "python"


def peer(function, **arguments):
    """Seconds from `peers.py`, held to one core, since JAX would otherwise take them all."""
    one_core = partial(os.sched_setaffinity, 0, [min(os.sched_getaffinity(0))])
    done = subprocess.run(
        [PEERS, HERE / "peers.py", function, json.dumps(arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"},
        preexec_fn=one_core,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"the peer failed; `make bench` installs the peers:\n{done.stderr}")
    return float(done.stdout.split()[-1])


@cache
def avalanche(method):
    """An epoch of MNIST. Its LDA is too slow for that, so a twentieth is timed and scaled up."""
    images, rows = load_images("mnist"), 3000 if method == "StreamingLDA" else 60_000
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/mnist.npz"
        np.savez(data, x=images.train_x, y=images.train_y)
        return peer("avalanche", method=method, data=data, rows=rows) * 60_000 / rows


def agents(device):
    """The paper's MLP, of 860 hidden units."""
    steps, hidden = 3000, 860
    settings = PolicyGradient(
        model="mlp", clock="none", hidden=hidden, episodes=15, test_every=15, tests=1
    )
    opening(settings, [0])  # loads the kernels
    stacked = timed(partial(train_whole, settings, range(10), device)) / 10 / steps
    agent = DDPG("Pendulum-v1", model="mlp", hidden=hidden, seed=0, device=device).learn(200)
    alone = timed(partial(agent.learn, steps)) / steps
    sbx, sb3 = (peer("ddpg", library=name, hidden=hidden, steps=steps) for name in ("sbx", "sb3"))
    yield Row("A DDPG step on Pendulum, for each of 10 seeds", "SBX", stacked, sbx, 2)
    yield Row("A DDPG step on Pendulum, `cllib.DDPG`", "SBX", alone, sbx, 1)
    yield Row("A DDPG step on Pendulum, `cllib.DDPG`", "Stable-Baselines3", alone, sb3)


def permuted(device):
    """Our time includes testing the task, and Avalanche's does not."""
    stream = Stream("mnist", tasks=2)
    limit = 60_000 * (3 * 198_800 - 784 * 200) * multiply_add()

    def epoch(method, seeds=1):
        run = partial(compare, stream, {"": method}, seeds, tests="final", device=device)
        return timed(partial(run, progress=False)) / seeds / stream.tasks

    epoch(baselines.SGD(width=1))  # PyTorch imports much on an optimiser's first step
    work, sgd = "Permuted MNIST epoch through `compare`", baselines.SGD(lr=0.01)
    yield Row(f"{work}, SGD, 10 seeds", "Avalanche", epoch(sgd, 10), avalanche("Naive"), 2, limit)
    yield Row(f"{work}, SGD, one seed", "Avalanche", epoch(sgd), avalanche("Naive"), 1.3, limit)
    for name, ours, theirs in (
        ("EWC", baselines.EWC(lr=0.01), "EWC"),
        ("SI", baselines.SI(lr=0.01), "SynapticIntelligence"),
        ("replay", baselines.Replay(lr=0.01, memory=4_000_000), "Replay"),  # about 1,000 rows
        ("streaming LDA", baselines.StreamingLDA(), "StreamingLDA"),
    ):
        yield Row(f"{work}, {name}", "Avalanche", epoch(ours), avalanche(theirs), 3)


def estimator(device):
    """What the loop adds to a scikit-learn estimator, over one epoch and one test."""
    x, y, test_x, test_y = (part.numpy() for part in load_images("mnist")[:4])

    def own_loop():
        learner = MLPClassifier()
        for rows in np.split(np.random.permutation(len(x)), len(x) // 100):
            learner.partial_fit(x[rows], y[rows], classes=range(10))
        learner.score(test_x, test_y)

    def compared():
        compare(Stream("mnist", tasks=1), {"": MLPClassifier()}, seeds=1, progress=False)

    times = side_by_side(compared, own_loop)
    yield Row("`compare` around `MLPClassifier`", "a loop of one's own", *times, 0.91)


def classifier(device):
    """Each call of the two estimators, once both have seen most of MNIST."""
    x, y, test_x, _ = (part.numpy() for part in load_images("mnist")[:4])
    learners = ContinualClassifier(), MLPClassifier((200, 200))
    baseline = "`MLPClassifier((200, 200))`"

    def learn(learner, start, stop, batch):
        for rows in np.arange(start, stop).reshape(-1, batch):
            learner.partial_fit(x[rows], y[rows], classes=range(10))

    def predict(learner):
        for row in test_x[:500]:
            learner.predict(row[None])

    times = [timed(partial(learn, each, 0, 58_000, 100)) / 580 for each in learners]
    yield Row("`ContinualClassifier` learns 100 rows", baseline, *times, 1)
    times = [timed(partial(learn, each, 58_000, 59_000, 1)) / 1000 for each in learners]
    yield Row("`ContinualClassifier` learns one row", baseline, *times, 2)
    times = side_by_side(*(partial(predict, each) for each in learners), seconds=3)
    yield Row("`ContinualClassifier` predicts one row", baseline, *np.divide(times, 500), 1)


def split_mnist(device):
    """Learning and testing. The MLP sees all classes at once, until it has converged."""
    x, y, test_x, test_y = (part.numpy() for part in load_images("mnist")[:4])
    scores = []

    def in_turn():
        learner = ContinualClassifier()
        for rows in np.argsort(y // 2, kind="stable").reshape(-1, 100):
            learner.partial_fit(x[rows], y[rows])
        scores.append(learner.score(test_x, test_y))

    def jointly():
        with warnings.catch_warnings(action="ignore"):
            scores.append(MLPClassifier(random_state=0).fit(x, y).score(test_x, test_y))

    ours, theirs = timed(in_turn), timed(jointly)
    work = f"`ContinualClassifier` on split MNIST, to {scores[0]:.1%}"
    yield Row(work, f"`MLPClassifier().fit`, to {scores[1]:.1%}", ours, theirs, 10)
    yield Row(work, "Avalanche's streaming LDA", ours, avalanche("StreamingLDA"), 10)


ALL = agents, permuted, estimator, classifier, split_mnist
