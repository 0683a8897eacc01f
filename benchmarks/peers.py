"""The same work in SBX, Stable-Baselines3 and Avalanche.

It runs in the peers' environment, without cllib: `peers.py FUNCTION JSON` prints the seconds.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ddpg(library, hidden, steps):
    """A training step on Pendulum, after compiling. Both libraries keep target networks."""
    from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

    if library == "sbx":
        from flax.linen import tanh
        from sbx import DDPG
    else:
        from stable_baselines3 import DDPG

        tanh = nn.Tanh

    agent = DDPG(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=5e-4,
        buffer_size=20_000,
        learning_starts=64,
        batch_size=64,
        action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.2), dt=1),
        policy_kwargs={"net_arch": [hidden], "activation_fn": tanh},
        device="cpu",
    )
    agent.learn(200)
    return timed(lambda: agent.learn(steps, reset_num_timesteps=False)) / steps


def avalanche(method, data, rows):
    """An epoch of a second task, over so many rows, with logging and evaluation off.

    `data` is an .npz file of MNIST. It is permuted beforehand, which is not timed.
    """
    from avalanche import training
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset
    from avalanche.training.plugins import EvaluationPlugin

    with np.load(data) as arrays:
        x, y = torch.from_numpy(arrays["x"][:rows]), torch.from_numpy(arrays["y"][:rows])
    whole = _make_taskaware_tensor_classification_dataset(
        x[:, torch.randperm(784)], y, task_labels=0
    )
    first, second = benchmark_from_datasets(train=[whole.subset(range(1000)), whole]).train_stream

    shared = {
        "criterion": nn.CrossEntropyLoss(),
        "train_mb_size": 100,
        "evaluator": EvaluationPlugin(loggers=[]),
    }
    if method == "StreamingLDA":
        strategy = training.StreamingLDA(
            slda_model=nn.Identity(), input_size=784, num_classes=10, **shared
        )
    else:
        layers = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
        model = nn.Sequential(*layers)
        own = {
            "Naive": {},
            "EWC": {"ewc_lambda": 1, "mode": "online", "decay_factor": 1.0},
            "SynapticIntelligence": {"si_lambda": 0.1},
            "Replay": {"mem_size": 1000},
        }
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        strategy = getattr(training, method)(
            model=model, optimizer=optimizer, **own[method], **shared
        )
    strategy.train(first)  # penalties and replay start with the second task
    return timed(lambda: strategy.train(second))


if __name__ == "__main__":
    print(globals()[sys.argv[1]](**json.loads(sys.argv[2])))
