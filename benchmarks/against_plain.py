"""cllib beside plain PyTorch, with one function for each kind of work."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from benchmarks import plain
from benchmarks.timing import Row, multiply_add, side_by_side, timed
from cllib import BundleLinear, Cascade
from cllib.book.chapters import load_chapter
from cllib.book.chapters.regression import count_parameters
from cllib.book.chapters.reinforcement_learning import AGENTS
from cllib.continual.agents.loop import Loop
from cllib.runs.checks import opening
from cllib.runs.jobs import groups
from cllib.runs.unstored import train_whole
from cllib.runs.worker import advance


def per_seed(settings, seeds, device):
    opening(settings, [0])  # loads the kernels; start-up has its own rows
    advance(settings.miniature(), [0])
    blocks = groups(settings, range(seeds))
    return timed(lambda: [train_whole(settings, block, device) for block in blocks]) / seeds


def paper(chapter, name, **changes):
    return replace(load_chapter(chapter).plan("paper")[name].experiment, **changes)


def supervised(device):
    def figure_2(settings):
        model = plain.TwoLayer(settings.model, 16, settings.hidden, 16, last=settings.model)
        orders = [torch.randperm(200) for _ in range(settings.epochs)]
        plain.memorise(settings, model, torch.randn(200, 16), torch.randn(200, 16), orders)

    for model in ("bundle", "mlp"):
        name = {"bundle": "Bundle", "mlp": "MLP"}[model]
        two = paper("capacity", f"curve.{model}", epochs=150)
        three = paper("sequential_tasks", f"ten.{model}", passes=1, iterations=250)
        spaced = paper("spaced_repetition", model, repetitions=3)
        figure_2(replace(two, epochs=1))
        advance(replace(three, iterations=1), [0])
        for figure, settings, baseline, products in (
            ("2a", two, figure_2, 3 * 150 * 200 * count_parameters(two.network)),
            ("3a", three, plain.sequential, 3 * 2500 * 50 * 5400),
            ("3c", spaced, plain.spaced, None),
        ):
            ours, theirs = per_seed(settings, 20, device), timed(partial(baseline, settings))
            limit = products and products * multiply_add()
            yield Row(f"Cao Fig. {figure}, {name}, 20 seeds", "plain", ours, theirs, None, limit)


def ddpg(device):
    runs = [
        paper("reinforcement_learning", f"pendulum.small.{name}", episodes=5) for name in AGENTS
    ]
    ours = sum(per_seed(settings, 10, device) for settings in runs)
    # An update is about 4.5 passes through the 16,300 parameters of actor and critic together.
    limit = 4 * (1000 - 63) * 64 * 16_300 * 4.5 * multiply_add()
    work = "DDPG on Pendulum, four models, 10 seeds"
    yield Row(work, "plain", ours, sum(timed(partial(plain.ddpg, s)) for s in runs), 5, limit)


def dql(device):
    """Episodes differ in length, so this is the time for each training step of the four models."""
    ours = theirs = 0.0
    step, steps = Loop.step, []

    def counted_step(loop):
        steps.append(len(loop.players))
        return step(loop)

    for name in AGENTS:
        settings = paper("reinforcement_learning", f"lander.{name}", episodes=40)
        opening(settings, [0])
        advance(settings.miniature(), [0])  # so that the miniature's steps are not counted
        steps.clear()
        with mock.patch.object(Loop, "step", counted_step):
            ours += timed(partial(advance, settings, range(10), device)) / sum(steps)
        start = time.perf_counter()
        count = sum(plain.dql(settings) for _ in range(2))
        theirs += (time.perf_counter() - start) / count
    limit = 4 * 50 * 8_600 * 4 * multiply_add()
    yield Row("DQL on LunarLander, four models, 10 seeds", "plain", ours, theirs, 3, limit)


def forward_and_back(layer, x, slope):
    layer.zero_grad()
    x.grad = None
    layer(x).backward(slope)


def bundle_layer(device):
    rows = []
    for batch, ins, outs in itertools.product((64, 512, 4096), (4, 16, 64), (16, 128, 512)):
        data = torch.randn(batch, ins, requires_grad=True), torch.randn(batch, outs)
        layers = BundleLinear(ins, outs), plain.Bundle(ins, outs)
        times = side_by_side(*(partial(forward_and_back, layer, *data) for layer in layers))
        limit = 3 * batch * sum(p.numel() for p in layers[0].parameters()) * multiply_add()
        rows.append(Row(f"batch {batch}, {ins} → {outs}", "plain", *times, 1, limit))
    mean = [statistics.geometric_mean(row[i] for row in rows) for i in (2, 3, 5)]
    yield Row("`BundleLinear`, geometric mean of 27 shapes", "plain", *mean[:2], 3, mean[2])
    worst = min(rows, key=lambda row: row.theirs / row.ours)
    yield worst._replace(work=f"`BundleLinear`, its worst shape: {worst.work}")


def python(code, **environment):
    command, env = [sys.executable, "-c", code], os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


LAYERS = "from cllib import BundleLinear as L", "from benchmarks.plain import Bundle as L"


def bundle_memory(device):
    code = """
import re, torch; {}
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
layer = L(64, 256); layer(torch.randn(2, 64)).sum().backward(); before = peak()
layer(torch.randn(4096, 64, requires_grad=True)).sum().backward(); print(peak() - before)"""
    if sys.platform == "linux":
        sizes = [int(python(code.format(layer))) / 1024 for layer in LAYERS]
        yield Row("`BundleLinear` memory, batch 4096, 64 → 256", "plain", *sizes, 4, unit="MB")


def cascade(device):
    for millions, coupling in itertools.product((1, 10), (1 / 8, 1e-3)):
        weight = torch.randn(millions * 10**6, requires_grad=True)
        optimizer = Cascade(torch.optim.SGD([weight]), 13, coupling)
        euler = plain.Euler(weight.detach().clone(), 13, coupling, 2.0)
        ours, theirs = side_by_side(lambda o=optimizer: [o.step() for _ in range(32)], euler.step)
        # The limit: reading and writing two levels once for each link that is due.
        links = sum(1 / period for period in optimizer.chain.periods)
        copy = min(timed(partial(euler.gaps[0].copy_, euler.gaps[1])) for _ in range(5))
        work = f"`Cascade.step`, 13 levels, {millions}M weights, coupling {coupling:g}"
        yield Row(work, "Euler in place", ours / 32, theirs, 10, 2 * copy * links)


def start_up(device):
    first_step = "import torch; {}; L(4, 4)(torch.randn(2, 4)).sum().backward()"
    ours, theirs = side_by_side(*(partial(python, first_step.format(layer)) for layer in LAYERS))
    yield Row("New process to first `BundleLinear` step", "plain", ours, theirs, 0.9)
    with tempfile.TemporaryDirectory() as empty:
        large = first_step.format(LAYERS[0]).replace("randn(2, 4)", "randn(4096, 4)")
        cold = timed(partial(python, large, NUMBA_CACHE_DIR=empty))
    yield Row("The first large step after installing (compiles)", "plain", cold, theirs)
    helping = partial(python, "from cllib.book.cli import main; main(['--help'])")
    yield Row("`cllib --help`", "empty Python", *side_by_side(helping, partial(python, "")))


ALL = supervised, ddpg, dql, bundle_layer, bundle_memory, cascade, start_up
