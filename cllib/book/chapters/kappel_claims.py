"""The rules for Kappel's claims on permuted MNIST."""

from collections.abc import Callable

import numpy as np

from cllib.book.chapters.kappel_baseline import SETUP, has_baseline
from cllib.book.claims import Claim, Evidence, Measure, Runs, under
from cllib.continual.results import as_accuracies
from cllib.runs.results import Result


def curves(run: Result) -> np.ndarray:
    """Accuracy (seeds, epochs, tasks) in percent. A task not yet begun is tested only at ends."""
    return 100 * as_accuracies(run["curve"])


def matrix(run: Result) -> np.ndarray:
    """The accuracy matrix (seeds, task just learned, task tested), in percent."""
    return 100 * run["matrix"]


A_AFTER_B = "accuracy on task A after learning B"
A_AFTER_D = "accuracy on task A after learning B, C and D"
B_AFTER_B = "accuracy on task B after learning it"


def a_after_b(run: Result) -> np.ndarray:
    return matrix(run)[:, 1, 0]


def _against_decay(runs: Runs, group: str) -> tuple[list[Measure], str, list[Measure]]:
    """Context, why, and the control: is it the cascade that keeps A, or the falling rate?"""
    penalty, decay = (matrix(runs[f"mlp.{group}.{pull}"])[:, 1] for pull in ("penalty", "none"))
    context = [Measure(f"{B_AFTER_B}, %", penalty[:, 1])]
    why = (
        f"After task B the cascade keeps {penalty[:, 0].mean():.1f}% on task A, and the same "
        f"learning rates with no cascade keep {decay[:, 0].mean():.1f}%."
    )
    gain = penalty[:, 0] - decay[:, 0]
    return context, why, [Measure(f"{A_AFTER_B}, points over decay alone", gain, above=1)]


def _collapse(runs: Runs) -> Evidence:
    a = matrix(runs["mlp.four.plain"])[..., 0]
    own = matrix(runs["conv.four.plain"])[..., 0].mean(0)
    return Evidence(
        [
            Measure(f"{A_AFTER_D}, %", a[:, -1], below=25, paper="about 14"),
            Measure("accuracy on task A after learning it, %", a[:, 0], above=96, paper="97.9"),
            Measure(f"{A_AFTER_B}, %", a[:, 1], paper="about 60"),
        ],
        f"An MLP chosen to match falls from {a[:, 0].mean():.1f}% to {a[:, -1].mean():.0f}%, while "
        f"the paper's own network, narrowed, is down to {own[1]:.0f}% after task B alone.",
    )


def _hyperbolic(runs: Runs) -> Evidence:
    a = matrix(runs["mlp.four.penalty"])[..., 0]
    claimed = [
        Measure(f"{A_AFTER_B}, %", a[:, 1], above=80, paper="well above 80"),
        Measure(f"{A_AFTER_D}, %", a[:, -1], above=35, paper="around 40"),
    ]
    context, why, control = _against_decay(runs, "four")
    context.append(
        Measure(f"{A_AFTER_B}, with the direct pull, %", a_after_b(runs["mlp.four.direct"]))
    )
    return Evidence(claimed + context, why, control)


def saving(rival: Result, cascade: Result) -> np.ndarray:
    """How much less the cascade's weights have moved since task A: (seeds, task, layer)."""
    return rival["change"] - cascade["change"]


def _weight_change(runs: Runs) -> Evidence:
    change, plain, decay = (
        runs[f"mlp.four.{name}"]["change"][:, -1] for name in ("penalty", "plain", "none")
    )
    middle = change[:, 1:-1].mean(1) / change[:, [0, -1]].min(1)
    what = "weight change since task A"
    worst, against_decay = (change / plain).max(1), change.mean(1) / decay.mean(1)
    return Evidence(
        [
            Measure(f"{what}, cascade divided by plain SGD, in the worst layer", worst, below=1),
            Measure(f"{what}, middle layers divided by the stiller end layer", middle, below=1),
        ],
        f"Every layer moves at most {worst.mean():.0%} as far as under plain SGD, but "
        f"{against_decay.mean():.0%} as far as under decay alone; the middle one moves "
        f"{middle.mean():.2f} times as far as the stiller end.",
        [Measure(f"{what}, cascade divided by decay alone", against_decay, below=0.95)],
    )


def _growing_gap(runs: Runs) -> Evidence:
    def growth(rival: str) -> np.ndarray:
        saved = saving(runs[f"mlp.four.{rival}"], runs["mlp.four.penalty"])
        return 1e3 * (saved[:, -1] - saved[:, 1]).mean(1)

    what = "weight change that the cascade saves, after four tasks minus after two, times 1000"
    plain, decay = growth("plain"), growth("none")
    share = "share of that growth which remains against decay alone"
    return Evidence(
        [Measure(what, plain, above=0)],
        f"The saving grows by {plain.mean():.1f} thousandths against plain SGD, and by "
        f"{decay.mean():z.1f} against decay alone.",
        [Measure(share, decay / plain, above=0.05)],
    )


def _stiff(runs: Runs) -> Evidence:
    kept, plain = (a_after_b(runs[f"mlp.{name}"]) for name in ("stiff.penalty", "four.plain"))
    claimed = [
        Measure(f"{A_AFTER_B}, points over plain SGD", kept - plain, above=10, paper="above 10"),
        Measure(f"{A_AFTER_B}, %", kept, above=70, paper="above 70"),
    ]
    context, why, control = _against_decay(runs, "stiff")
    return Evidence(claimed + context, why, control)


def _insensitive(runs: Runs) -> Evidence:
    loose, stiff = (a_after_b(runs[f"mlp.{name}.penalty"]) for name in ("loose", "stiff"))
    by_depth = np.stack([stiff, *map(a_after_b, under(runs, "mlp.depth").values())])
    span = np.ptp(by_depth, 0)
    return Evidence(
        [
            Measure(f"{A_AFTER_B}, c = 0.5 minus c = 0.95, points", loose - stiff, above=-3),
            Measure(f"{A_AFTER_B}, best depth minus worst, points", span, below=3),
        ],
        f"Task A keeps {loose.mean():.0f}% with c = 0.5 and {stiff.mean():.0f}% with c = 0.95, and "
        f"depth moves it by {span.mean():.1f} points.",
    )


def _adam(runs: Runs) -> Evidence:
    adam, plain, sgd = (
        a_after_b(runs[f"mlp.{name}"]) for name in ("adam.penalty", "four.plain", "stiff.penalty")
    )
    return Evidence(
        [
            Measure(f"{A_AFTER_B}, Adam minus SGD, points", adam - sgd, below=0, paper="below -10"),
            Measure(f"{A_AFTER_B} under Adam, points over plain SGD", adam - plain, below=3),
        ],
        f"Task A keeps {sgd.mean():.0f}% with SGD and {adam.mean():.0f}% with Adam, which cancels "
        "the factor 1 - c on the gradient.",
    )


def _stepped(runs: Runs) -> Evidence:
    unchanged, stepped = (matrix(runs[f"mlp.{name}.penalty"])[:, 1] for name in ("loose", "step"))
    cost = unchanged[:, 1] - stepped[:, 1]
    claimed = [
        Measure(f"{A_AFTER_B}, %", stepped[:, 0], above=85, paper="about 90"),
        Measure("accuracy lost on task B against c = 0.5 throughout, points", cost, below=1),
    ]
    context, why, control = _against_decay(runs, "step")
    why = f"{why.removesuffix('.')}; task B loses {cost.mean():.1f} points."
    return Evidence(claimed + context, why, control)


def _frozen(runs: Runs) -> Evidence:
    before, after = matrix(runs["mlp.frozen.penalty"]).transpose(1, 0, 2)
    lost, gained = before[:, 0] - after[:, 0], after[:, 1] - before[:, 1]
    return Evidence(
        [
            Measure("accuracy lost on task A while training on B, points", lost, below=1),
            Measure("accuracy gained on task B while training on it, points", gained, below=1),
        ],
        f"At c = 1 the data has no gradient, and task A moves by {abs(lost.mean()):.2f} points.",
    )


def _claim(
    id: str, figure: str, text: str, rule: Callable[[Runs], Evidence], revised: str = ""
) -> Claim:
    def if_the_baseline_holds(runs: Runs) -> Evidence:
        if has_baseline(runs["mlp.four.plain"]):
            return rule(runs)
        return Evidence([], "Plain SGD misses the paper's baseline here, so there is no verdict.")

    width = SETUP.parameters()["width"]
    scale = f"reduced: a 784-{width}-{width}-10 MLP that forgets as the paper's network is said to"
    return Claim(id, f"Kappel {figure}", text, if_the_baseline_holds, scale, revised)


_NEW_RUNS = "Judged on new runs."
_DECAY_IS_THE_CONTROL = f"Beating decay alone is now the control. {_NEW_RUNS}"

CLAIMS = [
    _claim(
        "K3",
        "2A",
        "Without a cascade, accuracy on the first permuted MNIST task, A, falls from 97.9% "
        "to about 14% over three more tasks.",
        _collapse,
    ),
    _claim(
        "K4",
        "2B, 9",
        "A cascade whose share of the loss grows as c = 1 - 1/(1+t) keeps task A above 80% "
        "after task B, and near 40% after all four.",
        _hyperbolic,
        _DECAY_IS_THE_CONTROL,
    ),
    _claim(
        "K5",
        "3",
        "The cascade lowers weight change in every layer; middle layers change least.",
        _weight_change,
        f"Its network no longer has tiny gate layers to decide it. {_NEW_RUNS}",
    ),
    _claim(
        "K6",
        "10",
        "The weight change that the cascade saves grows from two tasks to four.",
        _growing_gap,
    ),
    _claim(
        "K7",
        "5",
        "A cascade of 13 levels with a fixed share of the loss, c = 0.95, keeps task A "
        "above 70% after task B, 10 points over no cascade.",
        _stiff,
        _DECAY_IS_THE_CONTROL,
    ),
    _claim(
        "K8",
        "A.2.1",
        "The cascade does as well with half of the loss (c = 0.5) as with c = 0.95, "
        "and its depth hardly matters.",
        _insensitive,
    ),
    _claim(
        "K9",
        "6",
        "With Adam in place of SGD the cascade's benefit is lost.",
        _adam,
        f"It compares with plain SGD, as the paper does. {_NEW_RUNS}",
    ),
    _claim(
        "K10",
        "7",
        "Stepping the cascade's share of the loss, c, from 0.5 to 0.95 when task B begins "
        "keeps task A near 90%, at no cost to B.",
        _stepped,
        _DECAY_IS_THE_CONTROL,
    ),
    _claim(
        "K11",
        "8",
        "If the cascade takes the whole loss (c = 1) when task B begins, B is not learned "
        "and task A is kept.",
        _frozen,
    ),
]
