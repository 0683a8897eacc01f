"""Cao Fig. 3a-b: ten linear tasks one after another, and where their interpreters go."""

from functools import partial

import numpy as np

from cllib.book.chapters.regression import MODELS
from cllib.book.chapters.ten_tasks import Sequential
from cllib.book.claims import Claim, Evidence, Measure, Runs
from cllib.book.plans import Chapter
from cllib.book.sweeps import Sweep, at_rate, on_fresh_seeds, trials_of
from cllib.runs.experiment import Plan, Run
from cllib.runs.results import Result

WIDTHS = {"bundle": 16, "mlp": 220, "glu": 131}  # 5304, 5508 and 5510 parameters
NOTHING_KEPT = 16  # the loss of answering 0: the variance of an output
RATES = 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2
# The best of the "search" profile after one pass and after three, which a test checks.
TUNED = {
    "once": {"bundle": 3e-4, "mlp": 3e-5, "glu": 1e-4},
    "thrice": {"bundle": 3e-4, "mlp": 3e-5, "glu": 3e-4},
}


def plan(seeds: int, iterations: int) -> Plan:
    runs = {}
    for model in MODELS:
        runs[f"ten.{model}"] = Run(Sequential(model, WIDTHS[model], iterations=iterations), seeds)
        for second in ("contradiction", "negative") if model != "glu" else ():
            pair = Sequential(model, WIDTHS[model], 2, 1, iterations, second=second)
            runs[f"{second}.{model}"] = Run(pair, seeds)
    return runs


def paper() -> Plan:
    runs = plan(20, iterations=500)
    for passes, rates in TUNED.items():
        runs |= {f"tuned.{passes}.{m}": at_rate(runs[f"ten.{m}"], rates[m]) for m in MODELS}
    return runs | {f"fresh.{m}": on_fresh_seeds(runs[f"ten.{m}"]) for m in ("bundle", "mlp")}


def after_pass(run: Result, number: int) -> np.ndarray:
    """The mean test loss over all the tasks. It is low only if they were learned and kept."""
    loss = run["test_loss"]
    return loss[:, number * loss.shape[2] - 1].mean(1)


def sweeps() -> dict[str, Sweep]:
    def score(run: Result, passes: int) -> np.ndarray:
        return -after_pass(run, passes)

    return {
        f"{name}.{model}": Sweep(
            Sequential(model, WIDTHS[model]), RATES, 3, partial(score, passes=passes)
        )
        for name, passes in (("once", 1), ("thrice", 3))
        for model in MODELS
    }


def loss_so_far(test_loss: np.ndarray) -> np.ndarray:
    """Fig. 3a: after each task, the mean loss over the tasks met so far in that pass."""
    visits, tasks = test_loss.shape[1:]
    return np.stack([test_loss[:, v, : v % tasks + 1].mean(1) for v in range(visits)], axis=1)


def rise(test_loss: np.ndarray) -> np.ndarray:
    """Forgetting: the earlier tasks' mean rise from their just-learned loss, in the first pass."""
    first = test_loss[:, : test_loss.shape[2]]
    return (first[:, -1] - np.diagonal(first, axis1=1, axis2=2))[:, :-1].mean(1)


def learned_and_kept(test_loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The earlier tasks' mean loss when just learned, and at the end of the first pass."""
    earlier = test_loss.shape[2] - 1
    just_learned = np.diagonal(test_loss, axis1=1, axis2=2)
    return just_learned[:, :earlier].mean(1), test_loss[:, earlier, :earlier].mean(1)


def _forgets_less(runs: Runs) -> Evidence:
    bundle, mlp, glu = (rise(runs[f"ten.{m}"]["test_loss"]) for m in ("bundle", "mlp", "glu"))
    _, kept = learned_and_kept(runs["ten.bundle"]["test_loss"])
    tuned = {model: after_pass(runs[f"tuned.once.{model}"], 1) for model in MODELS}
    what = "loss on all ten tasks after one pass at tuned rates"
    return Evidence(
        [
            Measure("rise in loss on earlier tasks, MLP minus Bundle", mlp - bundle, above=0),
            Measure("rise in loss on earlier tasks, GLU minus Bundle", glu - bundle),
            Measure(f"the Bundle's loss on earlier tasks; {NOTHING_KEPT} is nothing kept", kept),
        ],
        f"At tuned rates the loss on all ten tasks ends at {tuned['bundle'].mean():.1f} for the "
        f"Bundle and {tuned['mlp'].mean():.1f} for the MLP, where {NOTHING_KEPT} means that "
        "nothing is kept.",
        [
            Measure(f"{what}, MLP minus Bundle", tuned["mlp"] - tuned["bundle"], above=0),
            Measure(f"{what}, GLU minus Bundle", tuned["glu"] - tuned["bundle"]),
        ],
    )


def _relearning(runs: Runs) -> Evidence:
    def saved(name: str) -> np.ndarray:
        return 1 - after_pass(runs[name], 3) / after_pass(runs[name], 1)

    what = "share of the test loss that two more passes over the tasks remove"
    bundle, mlp = saved("fresh.bundle"), saved("fresh.mlp")
    tuned = {model: after_pass(runs[f"tuned.thrice.{model}"], 3) for model in MODELS}
    ends = "loss after three passes at tuned rates"
    return Evidence(
        [
            Measure(f"{what}, Bundle", bundle, above=0.5),
            Measure(f"{what}, MLP", mlp, below=0.5),
            Measure(f"{what}, GLU", saved("ten.glu")),
        ],
        f"Two more passes remove {bundle.mean():.0%} of the Bundle's loss and {mlp.mean():.0%} of "
        f"the MLP's; at tuned rates they end at {tuned['bundle'].mean():.1f} and "
        f"{tuned['mlp'].mean():.1f}.",
        [
            Measure(f"{ends}, MLP minus Bundle", tuned["mlp"] - tuned["bundle"], above=0),
            Measure(f"{ends}, GLU minus Bundle", tuned["glu"] - tuned["bundle"]),
        ],
    )


def _clusters(runs: Runs) -> Evidence:
    before, after = runs["fresh.bundle"]["silhouette"].T
    what = "how well interpreters separate by task (silhouette, -1 to 1)"
    return Evidence(
        [Measure(what, after, above=0)],
        f"On a scale from -1 to 1 they separate by {after.mean():.2f}, against "
        f"{before.mean():.2f} in an untrained layer.",
        [Measure(f"{what}, trained layer minus untrained", after - before, above=0)],
    )


def _neighbours(runs: Runs) -> Evidence:
    (before, after), (_, by_matrix) = (runs["fresh.bundle"][key].T for key in ("by_v", "by_m"))
    what = "rank correlation between the distances of clusters and of their tasks'"
    return Evidence(
        [
            Measure(f"{what} feature vectors", after, above=0),
            Measure(f"{what} matrices", by_matrix),
        ],
        f"Distances between clusters follow those between the tasks' features with a correlation "
        f"of {after.mean():.2f}, against {before.mean():.2f} in an untrained layer.",
        [Measure(f"{what} feature vectors, trained minus untrained", after - before, above=0)],
    )


def hindrance(runs: Runs, model: str) -> np.ndarray:
    """How much higher the log10 loss runs on task 2 when it contradicts task 1."""
    same, apart = (runs[f"{k}.{model}"]["log_training_loss"] for k in ("contradiction", "negative"))
    return same[:, 1] - apart[:, 1]


def _contradiction(runs: Runs) -> Evidence:
    bundle, mlp = hindrance(runs, "bundle"), hindrance(runs, "mlp")
    what = "extra log10 loss on a task that contradicts the last"
    return Evidence(
        [
            Measure(f"{what}, Bundle minus MLP", bundle - mlp, above=0),
            Measure(f"{what}, Bundle", bundle),
        ],
        f"A contradiction multiplies the Bundle's training loss by {10 ** bundle.mean():.2g}, and "
        f"the MLP's by {10 ** mlp.mean():.2g}.",
    )


_TRAINING_IS_A_CONTROL = "The gain from training is now the control. Judged on new seeds."

CHAPTER = Chapter(
    "sequential_tasks",
    {
        "quick": lambda: plan(3, iterations=80),
        "paper": paper,
        "search": lambda: trials_of(sweeps()),
    },
    [
        Claim(
            "C4",
            "Cao 3a",
            "Over 10 sequential tasks the Bundle forgets less than the MLP.",
            _forgets_less,
        ),
        Claim(
            "C5",
            "Cao 3a",
            "Relearning the 10 tasks helps the Bundle much, and the MLP little.",
            _relearning,
            revised='"Much" and "little" part at a half, and no longer at a quarter. '
            "Judged on new seeds.",
        ),
        Claim(
            "C6",
            "Cao 3b",
            "The weights that a Bundle generates, its interpreters, cluster by task.",
            _clusters,
            revised=_TRAINING_IS_A_CONTROL,
        ),
        Claim(
            "C7",
            "Cao 3b",
            "Similar tasks have nearby clusters of interpreters.",
            _neighbours,
            revised=_TRAINING_IS_A_CONTROL,
        ),
        Claim(
            "C19",
            "Cao §3.3",
            "A task that contradicts earlier ones hinders the Bundle more than the MLP.",
            _contradiction,
        ),
    ],
)
