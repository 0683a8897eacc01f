"""Every setting that a chapter calls tuned is the best of its stored search."""

from pathlib import Path

import numpy as np
import pytest

from cllib.book.chapters import (
    capacity,
    kappel_baseline,
    kappel_network,
    permuted_mnist,
    reinforcement_learning,
    sequential_tasks,
    spaced_repetition,
    unknown_length,
)
from cllib.book.chapters.slow_copies import KINDS
from cllib.book.project import Project
from cllib.continual import tuning
from cllib.runs.experiment import Run

stored = Project(Path(__file__).parents[1]).published_result


def results(search):
    return [stored(Run(trial, 1)) for trial in search.trials()]


def scores(search):
    return np.array([tuning.score(result) for result in results(search)])


@pytest.mark.parametrize(
    "chapter", [capacity, sequential_tasks, spaced_repetition, reinforcement_learning]
)
def test_caos_tuned_rates_are_the_best_and_inside_their_grids(chapter):
    plan = chapter.CHAPTER.plan("paper")
    for name, sweep in chapter.sweeps().items():
        best = sweep.best([stored(run) for run in sweep.runs()])
        assert plan[f"tuned.{name}"].experiment.lr == best, name
        assert min(sweep.rates) < best < max(sweep.rates), name


def test_kappels_set_up_is_the_closest_to_his_baseline():
    distances = [kappel_baseline.distance(stored(run)) for run in kappel_baseline.search().values()]
    assert kappel_baseline.TRIED[np.nanargmin(distances)] == kappel_baseline.CLOSEST


def test_kappels_experiments_change_nothing_in_the_set_up():
    frozen = kappel_baseline.CLOSEST.items()
    for name, trial in permuted_mnist.experiments(kappel_baseline.SETUP).items():
        changed = {setting for setting, _ in frozen - trial.parameters().items()}
        assert changed == ({"lr"} if name.startswith("adam") else set())


def test_the_direct_pull_is_the_best():
    search = permuted_mnist.direct_search()
    assert search.best(scores(search)) == permuted_mnist.DIRECT


def test_the_convolutional_rates_are_the_best():
    plain, none, penalty = kappel_network.searches().values()
    assert plain.best(scores(plain)) == {"lr": kappel_network.NARROW.method.lr}
    assert none.best(scores(none) + scores(penalty)) == {"lr": kappel_network.DECAYING_RATE}


def test_the_methods_for_a_stream_of_unknown_length_are_the_best():
    searches = unknown_length.searches()
    copies = results(searches.pop("copies"))
    assert {name: s.best(scores(s)) for name, s in searches.items()} == unknown_length.BEST
    assert unknown_length.BEST["decay"]["period"] == unknown_length.DECAY_PERIOD
    best = {kind: unknown_length.best_copy(copies, kind) for kind in KINDS}
    assert best == unknown_length.BEST_COPIES
