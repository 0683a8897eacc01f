"""Cao Fig. 3c-d: how recall decays under noise, and what relearning changes."""

from typing import NamedTuple

import numpy as np

from cllib.book.chapters.recall import Spaced
from cllib.book.claims import Claim, Evidence, Measure, Runs
from cllib.book.plans import Chapter
from cllib.book.sweeps import Sweep, at_rate, on_fresh_seeds, trials_of
from cllib.runs.experiment import Plan, Run
from cllib.runs.results import Result
from cllib.training import metrics

NAMES = {"bundle": "Bundle", "mlp": "MLP"}
RATES = 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3
# The best of the "search" profile, which a test checks.
TUNED = {"bundle": 1e-3, "mlp": 3e-4}
LONG_DECAY = {"bundle": 4001, "mlp": 1001}  # steps of noise that bring each near chance


def plan(seeds: int, **settings: int) -> Plan:
    return {
        "bundle": Run(Spaced("bundle", 16).changed(**settings), seeds),
        "mlp": Run(Spaced("mlp", 155).changed(**settings), seeds),
    }


def paper() -> Plan:
    runs = plan(20)
    for model in NAMES:
        runs[f"tuned.{model}"] = at_rate(runs[model], TUNED[model])
        runs[f"fresh.{model}"] = on_fresh_seeds(runs[model])
        long = plan(10, repetitions=3, decay_steps=LONG_DECAY[model])
        runs[f"long.{model}"] = on_fresh_seeds(long[model])
    return runs


def mean_recall(run: Result) -> np.ndarray:
    """During the first spell of noise. A rate too slow to learn in time scores badly too."""
    return run["recall"][:, 0].mean(1)


def sweeps() -> dict[str, Sweep]:
    runs = plan(3, repetitions=3)
    return {model: Sweep(runs[model].experiment, RATES, 3, mean_recall) for model in NAMES}


class Decay(NamedTuple):
    fall: float  # the share of the way from the start to chance
    onset: float  # where it falls fastest, as a share of its length
    fit: float  # R² of an exponential from there
    line: float  # and of a straight line


def fit_decay(recall: np.ndarray, chance: float) -> Decay:
    """Describe one curve, up to where it has fallen 95% of the way to chance."""
    if not np.isfinite(recall).all():
        return Decay(np.nan, np.nan, np.nan, np.nan)
    left = (recall - chance) / (recall[0] - chance)
    gone = np.flatnonzero(left < 0.05)
    left = left[: max(gone[0] + 1, 5) if len(gone) else None]
    window = max(2, len(left) // 10)
    steepest = int(np.argmax(left[:-window] - left[window:]))
    tail, t = left[steepest:], np.arange(len(left) - steepest)

    def explained(fitted: np.ndarray) -> float:
        return float(1 - np.mean((fitted - tail) ** 2) / max(tail.var(), 1e-12))

    # Both fits have two free numbers: the exponential ends at chance.
    shapes = np.exp(-t / np.geomspace(1, 10 * len(left), 200)[:, None])
    fit = max(explained(shape * (shape @ tail) / (shape @ shape)) for shape in shapes)
    line = explained(np.polyval(np.polyfit(t, tail, 1), t))
    return Decay(1 - left.min(), steepest / len(left), fit, line)


def decays(run: Result) -> np.ndarray:
    """(the fields of `Decay`, seeds)"""
    chance = 1 / run.experiment.classes
    return np.transpose([fit_decay(curve, chance) for curve in run["recall"][:, 0]])


def _exponential(runs: Runs) -> Evidence:
    measures, fits = [], {}
    for model, name in NAMES.items():
        fall, onset, fit, line = decays(runs[f"long.{model}"])
        after = "fitted after the steepest fall"
        measures += [
            Measure(f"R² of an exponential {after}, {name}", fit, above=0.9),
            Measure(f"R² of an exponential minus a line's, {name}", fit - line, above=0),
            Measure(f"share of the decay before its steepest fall, {name}", onset, 0, 1 / 3),
            Measure(f"share of the way to chance that recall falls, {name}", fall, above=0.5),
        ]
        fits[model] = f"{fit.mean():.0%}"
    return Evidence(
        measures,
        f"Past its steepest fall, an exponential explains {fits['bundle']} of the variance of the "
        f"Bundle's recall, and {fits['mlp']} of the MLP's.",
    )


def _slower(runs: Runs) -> Evidence:
    bundle, mlp = (mean_recall(runs[model]) for model in NAMES)
    tuned_bundle, tuned_mlp = (mean_recall(runs[f"tuned.{model}"]) for model in NAMES)
    what = "mean recall (0 to 1) during the first spell of noise"
    return Evidence(
        [Measure(f"{what}, Bundle minus MLP", bundle - mlp, above=0)],
        f"Under noise the Bundle recalls {bundle.mean():.1%} and the MLP {mlp.mean():.1%} at the "
        f"paper's rate, against {tuned_bundle.mean():.1%} and {tuned_mlp.mean():.1%} at tuned "
        "rates.",
        [Measure(f"{what} at tuned rates, Bundle minus MLP", tuned_bundle - tuned_mlp, above=0)],
    )


def _second_decay(runs: Runs) -> Evidence:
    def spared(prefix: str, model: str) -> np.ndarray:
        """As a share, since a network that loses little has little to gain."""
        first, second = (1 - runs[f"{prefix}.{model}"]["recall"][..., -1]).T
        return (first - second) / max(np.nanmean(first), 1e-6)

    what = "share of the recall lost to noise that relearning spares"
    bundle, mlp = (spared("fresh", model) for model in NAMES)
    lead = spared("tuned", "bundle") - spared("tuned", "mlp")
    return Evidence(
        [
            Measure(f"{what}, Bundle", bundle, above=0),
            Measure(f"{what}, MLP", mlp, above=0),
            Measure(f"{what}, Bundle minus MLP", bundle - mlp, above=0),
        ],
        f"One relearning spares the Bundle {bundle.mean():.0%} of what noise had cost it, and the "
        f"MLP {mlp.mean():.0%}.",
        [Measure(f"{what} at tuned rates, Bundle minus MLP", lead, above=0)],
    )


def _savings(runs: Runs) -> Evidence:
    def saving(prefix: str, model: str) -> np.ndarray:
        steps = runs[f"{prefix}.{model}"]["steps"][:, 1:]  # the first is learning, not relearning
        return -100 * metrics.slope(np.arange(steps.shape[1]), steps) / np.nanmean(steps)

    what = "fall in the steps needed to relearn, in % of their mean per repetition"
    bundle, mlp = (saving("fresh", model) for model in NAMES)
    lead = saving("tuned", "bundle") - saving("tuned", "mlp")
    return Evidence(
        [
            Measure(f"{what}, Bundle", bundle, above=0),
            Measure(f"{what}, MLP", mlp, above=0),
            Measure(f"{what}, Bundle minus MLP", bundle - mlp, above=0),
        ],
        f"Each repetition saves the Bundle {bundle.mean():.0f}% of its steps, and the MLP "
        f"{mlp.mean():.0f}%.",
        [Measure(f"{what}, at tuned rates, Bundle minus MLP", lead, above=0)],
    )


_ESPECIALLY = 'It now tests "especially the Bundle" too. Judged on new seeds.'

CHAPTER = Chapter(
    "spaced_repetition",
    {
        "quick": lambda: plan(2, samples=50, repetitions=3),
        "paper": paper,
        "search": lambda: trials_of(sweeps()),
    },
    [
        Claim(
            "C8",
            "Cao 3c",
            "Under training on noise, recall decays about exponentially "
            "after a short accelerating phase.",
            _exponential,
            revised="The noise lasts longer, so that the Bundle has a decay to "
            "fit, and a straight line no longer passes. Judged on new seeds.",
        ),
        Claim(
            "C9",
            "Cao 3c",
            "Under training on noise, the Bundle's recall decays more slowly than the MLP's.",
            _slower,
        ),
        Claim(
            "C10",
            "Cao 3c",
            "Once a task has been relearned, more of it survives training on noise, "
            "especially in the Bundle.",
            _second_decay,
            revised=_ESPECIALLY,
        ),
        Claim(
            "C11",
            "Cao 3d",
            "Relearning a forgotten task takes fewer steps with each repetition, "
            "especially in the Bundle.",
            _savings,
            revised=_ESPECIALLY,
        ),
    ],
)
