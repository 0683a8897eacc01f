"""Where does a cascade help? Each method is tuned on a short stream, and meets a longer one."""

from collections.abc import Sequence

import numpy as np

from cllib import baselines
from cllib.book.chapters.kappel_baseline import SETUP
from cllib.book.chapters.slow_copies import KINDS, CopiedAgent, CopiedSGD, GrowingTrial
from cllib.continual.trial import Trial
from cllib.continual.tuning import Search, grid
from cllib.runs.experiment import Plan, Run, Settings
from cllib.runs.results import Result

TUNED_TASKS, TASKS, EPOCHS = 5, 20, 1
DECAY_PERIOD = 50  # steps; the best for decay alone, which a test checks

# The best of the "search" profile, which a test checks. A slow copy has a rate and its number.
BEST: dict[str, Settings] = {
    "plain": {"lr": 0.03},
    "decay": {"lr": 1.0, "period": 50},
    "pull": {"lr": 0.03, "coupling": 1e-5, "ratio": 30},
    "pull_and_decay": {"lr": 1.0, "coupling": 1e-5, "ratio": 2},
}
BEST_COPIES = {"level": (0.3, 1), "average": (0.3, 8), "mean": (0.3, 12)}


def untuned() -> dict[str, Trial]:
    stream = SETUP.changed(tasks=TASKS, epochs=EPOCHS).stream
    methods = {
        "plain": baselines.SGD(),
        "decay": baselines.Decay(),
        "pull": baselines.Cascade(schedule="step"),  # with c = 0 throughout
        "pull_and_decay": baselines.Cascade(period=DECAY_PERIOD),
        "copies": CopiedSGD(),
    }
    network = SETUP.method.parameters()
    return {
        name: GrowingTrial(stream, method.changed(**network), tests="final", thinning=5)
        for name, method in methods.items()
    }


def searches() -> dict[str, Search]:
    pulls: dict[str, Sequence[float]] = {"coupling": [1e-5, 1e-4, 1e-3], "ratio": [2, 30]}
    tried = {
        "plain": grid(lr=[0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3]),
        "decay": grid(lr=[0.1, 0.3, 1.0, 2.0], period=[15, 50, 150, 500]),
        "pull": grid(lr=[0.01, 0.03, 0.1], **pulls),
        "pull_and_decay": grid(lr=[0.3, 1.0, 2.0], **pulls),
        "copies": grid(lr=[0.01, 0.03, 0.1, 0.3, 0.6]),
    }
    short = {n: trial.changed(tasks=TUNED_TASKS) for n, trial in untuned().items()}
    return {name: Search(short[name], tried[name]) for name in tried}


def best_copy(trials: Sequence[Result], kind: str) -> tuple[float, int]:
    """The rate, and the copy of this kind, with the best accuracy at the end."""
    scores = np.array([trial["copies"][:, KINDS[kind], -1].mean(0) for trial in trials])
    trial, place = divmod(int(np.nanargmax(scores)), scores.shape[1])
    return trials[trial].experiment.method.lr, KINDS[kind][place]


def plan() -> Plan:
    trials = untuned()
    runs = {f"stream.{name}": Run(trials[name].changed(**best), 10) for name, best in BEST.items()}
    for kind, (lr, _) in BEST_COPIES.items():
        runs[f"stream.{kind}"] = Run(trials["copies"].changed(lr=lr), 10)
    # Table 1's Bundle without a clock, whose reward swings and never freezes.
    agent = CopiedAgent(clock="none", hidden=222, episodes=400, test_every=10, tests=2)
    runs["pendulum.constant"] = Run(agent, 3)
    runs["pendulum.decay"] = Run(agent.changed(period=100), 3)
    return runs
