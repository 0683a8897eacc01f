"""The search for a set-up that forgets as Kappel's does without a cascade."""

import numpy as np

from cllib import baselines
from cllib.book.chapters.kappel_trial import KappelTrial
from cllib.continual.stream import Stream
from cllib.continual.trial import Trial
from cllib.continual.tuning import TUNING_SEED, grid
from cllib.ideas.diffusion import Chain
from cllib.runs.experiment import Plan, Run
from cllib.runs.results import Result

FOUR_TASKS = Stream("mnist", tasks=4, epochs=23)
PLAIN = baselines.SGD(loss="squared")

LEVELS = 13
PENALTY_COUPLING = 0.5  # near the largest that is stable, since Eq. 13 averages the pull away

# The paper's accuracy on task A after so many tasks, and how far off a set-up may be, in points.
BASELINE = {1: (97.9, 2), 2: (60, 10), 4: (14, 10)}
# His network "quickly adapts" to each task. The search rejects those that a high rate kills.
LEARNED = 90

TRIED = [
    *grid(scale=["unit", "centred", "standard"], width=[100], batch=[100], lr=[0.3, 0.6]),
    *grid(scale=["centred"], width=[50, 100], batch=[400], lr=[0.3, 0.6]),
    *grid(scale=["standard"], width=[50], batch=[100], lr=[0.6, 0.8]),
    *grid(scale=["standard"], width=[100], batch=[100], lr=[0.8]),
    *grid(scale=["standard"], width=[50, 64], batch=[100], lr=[0.7]),
]

# The closest of those, which a test checks. The paper's experiments then change nothing in it.
CLOSEST = {"scale": "standard", "width": 50, "batch": 100, "lr": 0.6}
SETUP = KappelTrial(FOUR_TASKS, PLAIN, tests="epochs").changed(**CLOSEST)


def scheduled(base: Trial, pull: str, **settings: object) -> Trial:
    """The same network under a schedule for c, with a cascade unless the pull is "none"."""
    cascade = baselines.Cascade().changed(depth=LEVELS)
    method = baselines.Decay() if pull == "none" else cascade.changed(pull=pull)
    return base.changed(method=method.changed(**base.method.parameters() | settings))


def most_undone(lr: float, weights: int, steps: int, ratio: float = 2.0) -> float:
    """The largest share of a weight's change that Eq. 13's penalty can undo in so many steps.

    Each step the weight loses 2 c lr / N of what flows into the hidden levels. The most flows if
    the weight jumps at the very start, and is held there.
    """
    flows = Chain(LEVELS, PENALTY_COUPLING, ratio).matrix()
    flows[0] = 0
    levels = np.linalg.matrix_power(np.eye(LEVELS + 1) + flows, steps)[1:, 0]
    absorbed = levels @ float(ratio) ** np.arange(1, LEVELS + 1)
    return float(2 * lr / weights * absorbed)


def search() -> Plan:
    """Plain SGD on validation rows. No trial has a cascade."""
    base = Trial(FOUR_TASKS, PLAIN, first_seed=TUNING_SEED).changed(validation=True)
    return {str(n): Run(base.changed(**settings), 2) for n, settings in enumerate(TRIED)}


def misses(run: Result) -> np.ndarray:
    """How far task A is from each of the paper's numbers, in tolerances. Above 1 is a miss."""
    kept = 100 * run["matrix"][:, :, 0].mean(0)
    reached = [tasks for tasks in BASELINE if tasks <= len(kept)]
    return np.array([abs(kept[t - 1] - BASELINE[t][0]) / BASELINE[t][1] for t in reached])


def worst_learned(run: Result) -> float:
    """The lowest accuracy on a task just after training on it, in percent."""
    return float(100 * np.diagonal(run["matrix"].mean(0)).min())


def has_baseline(run: Result) -> bool:
    return bool((misses(run) <= 1).all())


def distance(run: Result) -> float:
    return float(np.linalg.norm(misses(run))) if worst_learned(run) > LEARNED else np.inf
