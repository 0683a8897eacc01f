import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import plain
from cllib.book.catalogue import rebuild
from cllib.book.chapters import CHAPTERS, load_chapter
from cllib.book.chapters.cascade_bayes_proof import Langevin
from cllib.book.chapters.control import PolicyGradient, QLearning
from cllib.book.chapters.fiber_bundle_theory import Patches
from cllib.book.chapters.kappel_baseline import SETUP, scheduled
from cllib.book.chapters.memorise import Memorise
from cllib.book.chapters.recall import Spaced
from cllib.book.chapters.regression import count_parameters, network
from cllib.book.chapters.reinforcement_learning import rising_phases
from cllib.book.chapters.sequential_tasks import loss_so_far, rise
from cllib.book.chapters.slow_copies import CopiedAgent, CopiedSGD, GrowingTrial
from cllib.book.chapters.spaced_repetition import fit_decay
from cllib.book.chapters.ten_tasks import Sequential
from cllib.book.claims import INCONCLUSIVE, REFUTED, REPRODUCED, Measure, verdict
from cllib.continual.networks import ConvNet
from cllib.runs.checks import opening, opening_agrees
from cllib.runs.worker import Unfinished, advance
from cllib.training.datasets import load_images
from cllib.training.seeds import draw, seeded

DIGITS = SETUP.changed(dataset="digits", scale="unit", width=8, tasks=2, epochs=2, batch=400, lr=1)
STEPPED = {"schedule": "step", "c": 0.5, "c_after": 0.9, "coupling": 0.1}
SMALL = {
    "patches": Patches(steps=8),
    "memorise": Memorise(epochs=30, samples=30),
    "sequential": Sequential(tasks=3, passes=2, iterations=5),
    "spaced": Spaced(classes=3, samples=20, repetitions=3, decay_steps=41, lr=0.01),
    "langevin": Langevin(chains=10, duration=3),
    "dql": QLearning(hidden=8, episodes=3, horizon=90, batch=40, updates=3, test_every=3, tests=2),
    "ddpg": PolicyGradient(
        hidden=8, episodes=3, horizon=12, batch=8, buffer=20, test_every=1, tests=2
    ),
    "penalty": scheduled(DIGITS, "penalty", optimizer="adam", lr=0.01, **STEPPED),
    "direct": scheduled(DIGITS, "direct", coupling=0.1),
    "copies": GrowingTrial(DIGITS.stream, CopiedSGD(width=8, coupling=0.5), tests="final"),
    "copied agent": CopiedAgent(
        hidden=8, episodes=2, horizon=12, batch=8, test_every=1, tests=1, coupling=0.5, period=1
    ),
    "conv": DIGITS.changed(network="conv", width=2, epochs=1, lr=0.1),
}


@pytest.mark.parametrize("name", SMALL)
def test_pausing_at_every_step_changes_nothing(name):
    experiment = SMALL[name]
    seeds = [0, 1, 2][: experiment.group()]
    whole, part = advance(experiment, seeds), advance(experiment, seeds, seconds=0)
    assert isinstance(part, Unfinished)
    while isinstance(part, Unfinished):
        part = advance(experiment, seeds, "cpu", part.checkpoint, seconds=0)
    for key in set(whole.arrays) - set(experiment.timings):
        assert np.isfinite(whole.arrays[key]).all() and len(whole.arrays[key]) == len(seeds)
        assert_array_equal(part.arrays[key], whole.arrays[key], key)


@pytest.mark.parametrize("name", [name for name in SMALL if SMALL[name].group() > 1])
def test_a_seed_does_not_depend_on_its_batch(name):
    together, alone = advance(SMALL[name], [3, 1, 4]).arrays, advance(SMALL[name], [4]).arrays
    shared = alone["opening"].shape[1]
    assert_allclose(together["opening"][2, :shared], alone.pop("opening")[0], rtol=1e-3)
    for key in set(alone) - set(SMALL[name].timings):
        assert_allclose(together[key][2], alone[key][0], rtol=0.01, atol=0.01, err_msg=key)


def test_bfloat16_opens_in_float32_and_then_differs():
    full = DIGITS.changed(dataset="few_digits", network="conv", batch=25, lr=0.15)
    exact, halved = (advance(trial, [0]).arrays for trial in (full, full.changed(bfloat16=True)))
    assert_array_equal(halved["opening"], exact["opening"])
    assert not np.array_equal(halved["change"], exact["change"])
    assert_allclose(halved["change"].mean(), exact["change"].mean(), rtol=0.5)


@pytest.mark.parametrize(("model", "hidden"), [("bundle", 16), ("mlp", 323)])
def test_batched_training_matches_plain_pytorch(model, hidden):
    settings = Memorise(model, hidden, epochs=4, decay=0.5)
    twin = plain.TwoLayer(model, 16, hidden, 16, last=model)
    twin.load_state_dict(seeded(settings.network, 5).state_dict())
    x, y = draw([5], settings.pairs, "pairs")[0].split(16, dim=1)
    expected = plain.memorise(settings, twin, x, y, draw([5], settings.shuffles, "order", 0)[0, :4])
    assert_allclose(opening(settings, [2, 5])[1], expected, rtol=1e-5)


def test_the_control_is_the_cascade_without_its_pull():
    control = opening(scheduled(DIGITS, "none"), [0])
    assert_allclose(opening(scheduled(DIGITS, "penalty", coupling=0), [0]), control)
    assert not opening_agrees(SMALL["direct"], [0], control)


@pytest.mark.parametrize("name", CHAPTERS)
def test_every_experiment_is_rebuilt_from_what_the_store_holds(name):
    for run in load_chapter(name).plan("paper").values():
        settings = json.loads(json.dumps(run.experiment.settings()))
        assert rebuild(run.experiment.name, settings) == run.experiment


def test_the_papers_parameter_counts():
    plan = load_chapter("capacity").plan("paper")
    names = "curve.bundle curve.mlp sizes.bundle.4 sizes.bundle.24 sizes.mlp.4 sizes.mlp.24"
    counts = [count_parameters(plan[name].experiment.network) for name in names.split()]
    assert counts == [10336, 10675, 2140, 18680, 2128, 18661]
    shapes = [
        ("bundle", 16, 16, 8),
        ("mlp", 16, 220, 8),
        ("bundle", 16, 16, 20),
        ("mlp", 16, 155, 20),
    ]
    assert [count_parameters(lambda s=s: network(*s)) for s in shapes] == [5304, 5508, 5508, 5755]
    assert count_parameters(lambda: ConvNet((28, 28), 128, 10)) == 1_188_748


def test_every_claim_is_there_once():
    ids = [claim.id for name in CHAPTERS for claim in load_chapter(name).claims]
    assert sorted(ids) == sorted([f"C{n}" for n in range(1, 20)] + [f"K{n}" for n in range(1, 13)])


@pytest.mark.parametrize("name", ["memorise", "sequential", "spaced", "ddpg", "direct"])
def test_a_later_first_seed_only_renumbers_the_seeds(name):
    later = SMALL[name].changed(first_seed=100)
    assert_array_equal(opening(later, [1]), opening(SMALL[name], [101]))


def test_thinning_leaves_the_ends_of_tasks_alone():
    whole, thin = (advance(DIGITS.changed(thinning=n), [0]).arrays["curve"] for n in (1, 5))
    assert_array_equal(thin[:, 1::2], whole[:, 1::2])
    right = thin[0, 0, 0] * len(load_images("digits").test_y[::5])
    assert right == pytest.approx(round(right)) and not np.array_equal(thin, whole)


def test_verdicts():
    values = np.array([1.0, 2, 3])  # the interval is -0.48 to 4.48
    holds, fails, unsure = (Measure("", values, above) for above in (-1, 5, 0))
    assert verdict([holds, Measure("control", -values)]) == REPRODUCED
    assert verdict([holds, unsure]) == INCONCLUSIVE
    assert verdict([holds, unsure, fails]) == REFUTED
    assert Measure("", np.array([9, 9, 9, np.nan]), above=0).verdict() == INCONCLUSIVE


def test_statistics_on_known_curves():
    t = np.arange(100)
    decay = fit_decay(0.05 + 0.95 * np.exp(-np.maximum(t - 10, 0) / 15), chance=0.05)
    assert decay.onset == 10 / 56  # it is 95% gone at 10 + 15 ln 20 = 54.9
    assert decay.fit > 0.999 > 0.9 > decay.line
    waves = -200 * np.cos(2 * np.pi * np.arange(240) / 60)
    assert rising_phases(waves) == pytest.approx([30] * 3, abs=1)
    assert rising_phases(waves / 10) == []
    loss = np.array([[[1, 9], [4, 2.0]]])
    assert (loss_so_far(loss).tolist(), rise(loss).tolist()) == ([[1, 3]], [3])
