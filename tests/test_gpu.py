"""Everything that can run on a GPU: on CUDA if it is there, or else on `stand_in.py`."""

import math
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import stand_in
import torch
from loky import get_reusable_executor
from torch import nn

import cllib
from cllib import baselines
from cllib.book.chapters import CHAPTERS, load_chapter
from cllib.continual.trial import Trial
from cllib.runs import checks, worker
from cllib.training.datasets import load_images
from cllib.training.devices import graphed
from cllib.training.progress import Paused, Progress

IS_REAL = torch.cuda.is_available()
DEVICE = "cuda" if IS_REAL else stand_in.NAME
needs_the_stand_in = pytest.mark.skipif(IS_REAL, reason="a real GPU takes the stand-in's place")


@pytest.fixture(scope="module")
def with_device():
    """Calls a function in a process that has the device, and in a new one if that has crashed."""
    if not IS_REAL and not stand_in.IS_POSSIBLE:
        pytest.skip("this PyTorch is too old for a backend written in Python")
    install = None if IS_REAL else stand_in.install
    process = partial(get_reusable_executor, 1, timeout=600, initializer=install)
    yield lambda function, *args, **kwargs: process().submit(function, *args, **kwargs).result()
    process().shutdown(kill_workers=True)


# The stand-in itself


def evaluate(code, recorded=False):
    names = {"torch": torch, "host": torch.ones(2)}
    step = graphed(lambda x: (eval(code, names | {"x": x}), x)[1])
    for _ in range(5 if recorded else 1):
        step(torch.ones(2, device=DEVICE))


@needs_the_stand_in
@pytest.mark.parametrize(
    "code",
    ["x + host", "torch.cat([x, host])", "host[x.long()]", "host.sum().add_(x[0])", "x.numpy()"],
)
def test_the_stand_in_refuses_mixed_devices(with_device, code):
    with pytest.raises((RuntimeError, TypeError), match="same device|to numpy"):
        with_device(evaluate, code)


@needs_the_stand_in
@pytest.mark.parametrize(
    "code",
    [
        *("x[0].item()", "bool(x[0])", "x.nonzero()", "x.cpu()", "x.tolist()", "x[x > 0]"),
        *("x[[0]]", "host.to(x)", "torch.tensor([1.0], device=x.device)"),
    ],
)
def test_the_stand_in_refuses_the_host_only_in_a_graph(with_device, code):
    with_device(evaluate, code)
    with pytest.raises(RuntimeError, match="capturing"):
        with_device(evaluate, code, True)


def running_totals():
    total, calls = torch.zeros((), device=DEVICE), []

    def add(x):
        calls.append(x)
        return total.add_(x.sum())

    step = graphed(add)
    totals = [step(torch.full((size,), n, device=DEVICE)) for n in range(8) for size in (1, 2)]
    return [each.item() for each in totals], len(calls)


def test_a_graph_for_each_shape_takes_every_step_once(with_device):
    totals, calls = with_device(running_totals)
    assert totals == np.cumsum(np.outer(range(8), (1, 2))).tolist()
    assert calls == 2 * 4  # three to warm up and one to record


# Experiments


def one_of_each_kind():
    """Runs that differ only in their numbers take the same road through the code."""
    stream = cllib.Stream("digits", tasks=2)
    trials = [Trial(stream, getattr(baselines, name)()) for name in baselines.__all__]
    plans = [plan() for name in CHAPTERS for plan in load_chapter(name).profiles.values()]
    kinds = {}
    for experiment in trials + [run.experiment for plan in plans for run in plan.values()]:
        if experiment.runs_on_gpu():
            kinds.setdefault(kind_of(experiment), experiment)
    return kinds


def kind_of(experiment):
    words = [experiment.name]
    if isinstance(experiment, Trial):
        words.append(experiment.method.name)
    for name, value in experiment.parameters().items():
        if isinstance(value, str) and name not in ("dataset", "env", "scale"):
            words.append(value)
        elif value and name in ("rank", "quantise"):
            words.append(name)
    return "-".join(words)


KINDS = one_of_each_kind()
BY_CLASS = {(type(e), type(getattr(e, "method", None))): kind for kind, e in KINDS.items()}


def train(experiment, device, checkpoint=None, pause_at=math.inf):
    """In float64, so that only a fault tells two devices apart. A pause returns its checkpoint."""
    seeds = range(min(2, experiment.group()))
    saved = checkpoint and worker.read_checkpoint(checkpoint)
    done = [0]
    progress = Progress(math.inf, saved, seconds=pause_at, report=done.append)
    with patch("cllib.training.progress.time") as clock, checks.reproducibly(torch.float64):
        clock.monotonic = lambda: done[-1]  # so time is the fraction done
        try:
            logs = experiment.train(seeds, progress, torch.device(device))
        except Paused as pause:
            return worker.write_checkpoint(pause.checkpoint)
    assert (done[1] > 0) == bool(checkpoint), "it did not resume"
    arrays = worker.as_arrays({**logs, "losses": progress.opening()})
    return {name: array for name, array in arrays.items() if name not in experiment.timings}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 1e-6, 1e-9, err_msg=name)


def replays():
    return stand_in.Graph.replays


@pytest.mark.parametrize("kind", KINDS)
def test_an_experiment_gives_the_numbers_of_the_cpu(with_device, kind):
    miniature, before = KINDS[kind].miniature(), with_device(replays)
    assert_same(with_device(train, miniature, DEVICE), train(miniature, "cpu"))
    takes_graphs = miniature.name not in ("trial", "kappel", "growing_trial", "langevin")
    assert IS_REAL or (with_device(replays) > before) == takes_graphs


def test_a_graph_is_recorded_again_when_a_seed_leaves(with_device):
    experiment = KINDS["dql-mlp-none"].miniature().changed(horizon=100, episodes=4, batch=4)
    expected = train(experiment, "cpu")
    assert (expected["losses"][:, -5:] == 0).all(1).sum() == 1  # the other seed trains on alone
    assert_same(with_device(train, experiment, DEVICE), expected)


@pytest.mark.parametrize("kind", BY_CLASS.values())
def test_a_checkpoint_resumes_on_the_other_device(with_device, kind):
    miniature = KINDS[kind].miniature()
    expected = train(miniature, "cpu")
    from_device = with_device(train, miniature, DEVICE, pause_at=0.4)
    assert_same(train(miniature, "cpu", from_device), expected)
    from_cpu = train(miniature, "cpu", pause_at=0.4)
    assert_same(with_device(train, miniature, DEVICE, from_cpu), expected)


def advance_with_other_rounding(experiment):
    record = Progress.record

    def one_percent_off(progress, losses):
        return record(progress, losses if losses.is_cpu else 1.01 * losses)

    with patch.object(Progress, "record", one_percent_off):
        return worker.advance(experiment, [0, 1], DEVICE)


def test_a_run_on_a_device_stores_the_checks_of_the_cpu(with_device):
    experiment = KINDS["patches"].changed(steps=10)
    record = with_device(advance_with_other_rounding, experiment)
    on_cpu = worker.advance(experiment, [0, 1], "cpu")
    assert record.meta["hardware"] != on_cpu.meta["hardware"]
    assert record.meta["miniature"] == on_cpu.meta["miniature"]
    np.testing.assert_array_equal(record.arrays["opening"], on_cpu.arrays["opening"])


# The public classes

AGENTS = {
    cllib.DQL: {"env": "CartPole-v1", "gradient_steps": 3},
    cllib.DDPG: {"env": "Pendulum-v1", "buffer_size": 12},
}


def cascade(parameters):
    return cllib.Cascade(torch.optim.Adam(parameters), coupling=0.1)


def learn_save_and_learn(kind, optimizer, path, first, second):
    settings = {"clock": "bioclock", "hidden": 4, "batch_size": 8, "seed": 0} | AGENTS[kind]
    with checks.reproducibly(torch.float64):
        kind(**settings, optimizer=optimizer, device=first).learn(16).save(path)
        agent = kind.load(path, optimizer=optimizer, device=second).learn(16)
        observations = torch.ones(2, 4 if kind is cllib.DQL else 3, device=second)
        actions, _ = agent.predict(observations, episode_start=True)
    assert {weight.device.type for weight in agent.policy.parameters()} == {second}
    return worker.as_arrays({**agent.policy.state_dict(), "actions": actions})


@pytest.mark.parametrize("devices", [(DEVICE, "cpu"), ("cpu", DEVICE)], ids="-".join)
@pytest.mark.parametrize("optimizer", [None, cascade])
@pytest.mark.parametrize("kind", AGENTS)
def test_an_agent_learns_on_either_device(with_device, tmp_path, kind, optimizer, devices):
    arguments = kind, optimizer, tmp_path / "agent.pt"
    expected = learn_save_and_learn(*arguments, "cpu", "cpu")
    assert_same(with_device(learn_save_and_learn, *arguments, *devices), expected)
    assert kind.load(tmp_path / "agent.pt").num_timesteps == 16  # where there is no such device


def compare_a_model(device):
    def method(seed):
        model = nn.Sequential(cllib.BundleLinear(64, 4, 2), nn.Linear(4, 10))
        return cllib.TorchMethod(model.to(device, torch.float64), cascade)

    stream = cllib.Stream("digits", tasks=2, batch=200)
    methods = {"own": method, "built in": baselines.NearestMean()}
    results = cllib.compare(stream, methods, seeds=1, jobs=1, device=device)
    return {name: results[name].matrix for name in methods}


def test_compare_takes_a_torch_method_on_a_device(with_device):
    assert_same(with_device(compare_a_model, DEVICE), compare_a_model("cpu"))


def train_with_precision_sgd(device, dtype):
    torch.manual_seed(0)
    convolution = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 4, 4), nn.Flatten(2))
    attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    model = nn.Sequential(convolution, attention, nn.Flatten(), nn.Linear(32, 10)).to(device, dtype)
    x, y, *_ = load_images("digits")
    optimizer, losses = cllib.PrecisionSGD(model), []
    for rows, labels in zip(x.split(20), y.split(20), strict=True):
        loss = nn.functional.cross_entropy(model(rows.to(device, dtype)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


@pytest.mark.skipif(not IS_REAL, reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_precision_sgd_learns_on_cuda_as_on_the_cpu(with_device, dtype):
    expected = train_with_precision_sgd("cpu", torch.float64)[-20:].mean()
    found = with_device(train_with_precision_sgd, DEVICE, dtype)
    assert found[-20:].mean() == pytest.approx(expected, rel=0.2)
    assert expected < found[0] / 2
