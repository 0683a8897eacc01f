"""Kappel's own convolutional network, which misses his baseline and so gives no verdict."""

from cllib.book.chapters.kappel_baseline import FOUR_TASKS, PENALTY_COUPLING, PLAIN, scheduled
from cllib.book.chapters.kappel_trial import KappelTrial
from cllib.book.chapters.more_data import SOURCES
from cllib.continual.trial import Trial
from cllib.continual.tuning import Search, grid

NARROW = KappelTrial(FOUR_TASKS, PLAIN, tests="epochs", thinning=5).changed(
    network="conv", width=16, batch=200, lr=0.03
)
# With a rising c. It is the best for the cascade and decay alone together, as a test checks.
DECAYING_RATE = 1.0
FILTERS = 16, 48, 128
# A tenth of the images, in as many steps as a trial of the search. 128 filters still take an hour.
BRIEF = NARROW.changed(dataset=SOURCES["mnist_in_small"], epochs=5, batch=40)


def four_tasks() -> dict[str, Trial]:
    return {
        "four.plain": NARROW,
        "four.none": scheduled(NARROW, "none", lr=DECAYING_RATE),
        "four.penalty": scheduled(NARROW, "penalty", lr=DECAYING_RATE, coupling=PENALTY_COUPLING),
    }


def searches() -> dict[str, Search]:
    short = {
        name.removeprefix("four."): trial.changed(tests="matrix", epochs=3)
        for name, trial in four_tasks().items()
    }
    plain, decaying = [0.001, 0.003, 0.01, 0.03, 0.1], [0.01, 0.03, 0.1, 0.3, 1.0]
    return {
        name: Search(trial, grid(lr=plain if name == "plain" else decaying), first_seed=100)
        for name, trial in short.items()
    }


def by_width(base: Trial) -> dict[str, Trial]:
    """Tasks A and B up to the paper's 128 filters: plain at two rates, and under Eq. 15."""
    trials = {}
    for filters in FILTERS:
        plain = base.changed(width=filters, tasks=2, tests="diagonal", thinning=1, bfloat16=True)
        trials[f"{filters}.plain"] = plain
        trials[f"{filters}.slow"] = plain.changed(lr=0.01)
        trials[f"{filters}.penalty"] = scheduled(
            plain, "penalty", lr=0.1, coupling=PENALTY_COUPLING
        )
    return trials
