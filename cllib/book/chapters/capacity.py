"""Cao Fig. 2: how fast, and how well, each network memorises random pairs."""

from collections.abc import Sequence

import numpy as np

from cllib.book.chapters.memorise import SIZE, Data, EpochCost, Memorise
from cllib.book.chapters.regression import MODELS, count_parameters, matched_width
from cllib.book.claims import Claim, Evidence, Measure, Runs, under
from cllib.book.plans import Chapter
from cllib.book.sweeps import Sweep, at_rate, on_fresh_seeds, trials_of
from cllib.ideas.networks import Model
from cllib.runs.experiment import Plan, Run
from cllib.runs.results import Result
from cllib.training import metrics

WIDTHS = 4, 8, 12, 16, 20, 24  # of the Bundle
FLOOR = 1e-10  # below this a float32 loss is rounding, and every pair is memorised
# The best of the "search" profile, which a test checks. Sizes are in the order of `WIDTHS`.
TUNED = {
    "curve": {"mlp": 0.01, "bundle": 0.003, "glu": 0.01},
    "clustered": {"mlp": 0.01, "bundle": 0.01},
    "simple": {"mlp": 0.003, "bundle": 0.01},
}
TUNED_SIZES = {
    "mlp": (0.1, 0.1, 0.01, 0.01, 0.01, 0.003),
    "bundle": (0.01, 0.01, 0.03, 0.003, 0.003, 0.01),
    "glu": (0.03, 0.03, 0.01, 0.01, 0.003, 0.003),
}
RATES = 0.003, 0.01, 0.03, 0.1
FURTHER = {0.003: 0.001, 0.1: 0.3}  # tried too, where the best lay at that edge


def tuned_rate(name: str) -> float:
    kind, model, *width = name.split(".")
    return TUNED_SIZES[model][WIDTHS.index(int(width[0]))] if width else TUNED[kind][model]


def at_the_papers_rate(seeds: int, widths: Sequence[int], epochs: int) -> Plan:
    def run(model: Model, hidden: int, data: Data = "random", epochs: int = epochs) -> Run:
        return Run(Memorise(model, hidden, data, epochs=epochs), seeds)

    def matched(model: Model, bundle_width: int) -> int:
        parameters = count_parameters(Memorise("bundle", bundle_width).network)
        return bundle_width if model == "bundle" else matched_width(model, SIZE, SIZE, parameters)

    runs = {}
    for model in MODELS:
        hidden = 323 if model == "mlp" else matched(model, 16)
        runs[f"curve.{model}"] = run(model, hidden)
        runs |= {f"sizes.{model}.{width}": run(model, matched(model, width)) for width in widths}
        if model != "glu":
            runs[f"clustered.{model}"] = run(model, hidden, "clustered")
            runs[f"simple.{model}"] = run(model, hidden, "linear", epochs=50)
    return runs


def at_tuned_rates(runs: Plan) -> Plan:
    return {f"tuned.{name}": at_rate(run, tuned_rate(name)) for name, run in runs.items()}


def costs(runs: Plan, timed: int) -> Plan:
    found = {}
    for model in MODELS:
        experiment, seeds = runs[f"curve.{model}"]
        hidden = experiment.parameters()["hidden"]
        found[f"cost.{model}"] = Run(EpochCost(model, epochs=timed).changed(hidden=hidden), seeds)
    return found


def quick() -> Plan:
    runs = at_the_papers_rate(3, (4, 12, 24), epochs=50)
    curves = {name: run for name, run in runs.items() if name.startswith("curve")}
    return runs | at_tuned_rates(curves) | costs(runs, timed=5)


def paper() -> Plan:
    runs = at_the_papers_rate(20, WIDTHS, epochs=2000)
    again = {name: runs[name] for name in ("simple.mlp", "simple.bundle")}
    for data, name in (("random", "curve"), ("clustered", "clustered")):
        again[f"{data}.mlp"] = runs[f"{name}.mlp"]
        for width in (4, 8, 12):
            again[f"{data}.bundle.{width}"] = Run(Memorise().changed(hidden=width, data=data), 20)
    fresh = {f"fresh.{name}": on_fresh_seeds(run) for name, run in again.items()}
    return runs | at_tuned_rates(runs) | costs(runs, timed=20) | fresh


def log_loss(run: Result) -> np.ndarray:
    """(seeds, time)"""
    return np.log10(np.maximum(run["loss"], FLOOR))


def sweeps() -> dict[str, Sweep]:
    def score(run: Result) -> np.ndarray:
        # Of two rates that reach the floor, the one that gets there sooner is better.
        return -log_loss(run)[:, -1] - log_loss(run).mean(1) / 100

    found = {}
    for name, run in at_the_papers_rate(2, WIDTHS, epochs=2000).items():
        best = tuned_rate(name)
        rates = sorted({*RATES, FURTHER.get(best, best)})
        found[name] = Sweep(run.experiment, rates, run.seeds, score)
    return found


def final(runs: Runs, name: str) -> np.ndarray:
    """log10 of the last training loss."""
    return log_loss(runs[name])[:, -1]


def by_size(runs: Runs, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """Parameter counts (sizes,) and log10 of the final losses (seeds, sizes)."""
    sizes = under(runs, prefix).values()
    counts = np.array([run["parameters"][0] for run in sizes])
    return counts, np.stack([log_loss(run)[:, -1] for run in sizes], axis=1)


def crossing(x: np.ndarray, falling: np.ndarray, level: np.ndarray | float) -> np.ndarray:
    """The x at which each row first falls to its level, by interpolation, or else the last x."""
    lowest = np.minimum.accumulate(falling, axis=1)
    levels = np.broadcast_to(level, len(falling))
    found = [np.interp(-at, -row, x) for row, at in zip(lowest, levels, strict=True)]
    return np.where(np.isfinite(lowest[:, -1] + levels), found, np.nan)


def typical(log_losses: np.ndarray) -> str:
    return (
        "zero" if log_losses.mean() <= np.log10(FLOOR) + 0.01 else f"{10 ** log_losses.mean():.1g}"
    )


def _ends(bundle: np.ndarray, mlp: np.ndarray) -> str:
    if typical(bundle) == typical(mlp):
        return f"both losses end at {typical(mlp)}"
    return f"the Bundle's loss ends at {typical(bundle)} and the MLP's at {typical(mlp)}"


def _lower_loss(runs: Runs) -> Evidence:
    bundle, mlp, glu = (final(runs, f"curve.{model}") for model in ("bundle", "mlp", "glu"))
    tuned_bundle, tuned_mlp = (final(runs, f"tuned.curve.{model}") for model in ("bundle", "mlp"))
    what = "log10 of the final training loss"
    return Evidence(
        [
            Measure(f"{what}, MLP minus Bundle", mlp - bundle, above=0),
            Measure(f"{what}, GLU minus Bundle", glu - bundle),
        ],
        f"At the paper's rate {_ends(bundle, mlp)}; "
        f"at tuned rates {_ends(tuned_bundle, tuned_mlp)}.",
        [Measure(f"{what} at tuned rates, MLP minus Bundle", tuned_mlp - tuned_bundle, above=0)],
    )


def _time_against_the_mlp(runs: Runs, prefix: str, model: str) -> np.ndarray:
    target = np.maximum(runs[f"{prefix}.mlp"]["loss"][:, -1:], FLOOR)

    def seconds_to_reach(model: str, slack: float = 1.0) -> np.ndarray:
        curve = runs[f"{prefix}.{model}"]
        # A run that never gets there is charged twice its length.
        never = 2 * curve["epoch"][:, -1:]
        epochs = np.where(curve["loss"] <= slack * target, curve["epoch"], never).min(1)
        diverged = np.isnan(curve["loss"][:, -1])
        return np.where(diverged, np.nan, epochs * runs[f"cost.{model}"]["seconds"])

    # The MLP's rate decays to nothing, so it is timed only until it is within 5% of its end.
    return seconds_to_reach(model) / seconds_to_reach("mlp", slack=1.05)


def _sooner(runs: Runs) -> Evidence:
    what = "time to reach the MLP's final loss"
    ratio = _time_against_the_mlp(runs, "curve", "bundle")
    tuned = _time_against_the_mlp(runs, "tuned.curve", "bundle")
    cost = runs["cost.bundle"]["seconds"] / runs["cost.mlp"]["seconds"]
    return Evidence(
        [
            Measure(f"{what}, Bundle divided by MLP", ratio, below=1),
            Measure("time for an epoch, Bundle divided by MLP", cost, above=1, paper="about 4"),
            Measure(
                f"{what}, GLU divided by MLP (never counts as twice the run)",
                _time_against_the_mlp(runs, "curve", "glu"),
            ),
        ],
        f"The Bundle needs {ratio.mean():.2g} times the MLP's time at the paper's rate, and "
        f"{tuned.mean():.2g} times at tuned rates.",
        [Measure(f"{what} at tuned rates, Bundle divided by MLP", tuned, below=1)],
    )


def _steeper(runs: Runs) -> Evidence:
    def slope(model: str) -> np.ndarray:
        sizes = under(runs, f"sizes.{model}").values()
        counts = np.array([run["parameters"][0] for run in sizes])
        losses = np.stack([run["loss"][:, -1] for run in sizes], axis=1)
        return metrics.slope(counts / 1e4, np.log10(losses))

    def size_needed(model: str) -> np.ndarray:
        """At tuned rates the losses drop to the floor, where a slope means nothing."""
        counts, losses = by_size(runs, f"tuned.sizes.{model}")
        smallest = np.where(losses < -3, counts, counts[-1]).min(1)
        return np.where(np.isnan(losses).any(1), np.nan, smallest)

    what = "change in log10 of the final loss per 10,000 parameters"
    bundle, mlp = size_needed("bundle"), size_needed("mlp")
    return Evidence(
        [
            Measure(f"{what}, MLP minus Bundle", slope("mlp") - slope("bundle"), above=0),
            Measure(f"{what}, GLU minus Bundle", slope("glu") - slope("bundle")),
        ],
        f"At tuned rates the smallest Bundle that reaches a loss of 0.001 has {bundle.mean():,.0f} "
        f"parameters, and the smallest MLP {mlp.mean():,.0f}.",
        [
            Measure(
                "parameters needed for a loss of 0.001 at tuned rates, MLP minus Bundle",
                mlp - bundle,
                above=0,
            )
        ],
    )


def _clusters_help(runs: Runs) -> Evidence:
    def saving(data: str) -> np.ndarray:
        """In parameters, so that it does not hang on the scale on which losses are compared."""
        mlp = runs[f"fresh.{data}.mlp"]
        enough = crossing(*by_size(runs, f"fresh.{data}.bundle"), level=log_loss(mlp)[:, -1])
        return mlp["parameters"] / enough

    what = "the MLP's parameters divided by those of a Bundle with the same loss"
    clustered, random = saving("clustered"), saving("random")
    bundle, mlp = (final(runs, f"tuned.clustered.{model}") for model in ("bundle", "mlp"))
    return Evidence(
        [
            Measure(f"{what}, clustered inputs minus random ones", clustered - random, above=0),
            Measure(f"{what}, on clustered inputs", clustered),
        ],
        f"To match a Bundle, an MLP needs {random.mean():.2g} times its parameters on random "
        f"inputs and {clustered.mean():.2g} times on clustered ones, where at tuned rates "
        f"{_ends(bundle, mlp)}.",
        [
            Measure(
                "log10 of the final loss on clustered inputs at tuned rates, MLP minus Bundle",
                mlp - bundle,
                above=0,
            )
        ],
    )


def _simple_tasks(runs: Runs) -> Evidence:
    def slowness(prefix: str) -> np.ndarray:
        pair = (runs[f"{prefix}.simple.{model}"] for model in ("bundle", "mlp"))
        bundle, mlp = (crossing(run["epoch"][0], log_loss(run), level=-1) for run in pair)
        return bundle / mlp

    what = "epochs to fit a linear map to a loss of 0.1"
    ratio, tuned = slowness("fresh"), slowness("tuned")
    return Evidence(
        [Measure(f"{what}, Bundle divided by MLP", ratio, above=1, below=2)],
        f"On a linear map the Bundle needs {ratio.mean():.2g} times the MLP's epochs, and "
        f'{tuned.mean():.2g} times at tuned rates; we read "slightly" as under twice.',
        [Measure(f"{what} at tuned rates, Bundle divided by MLP", tuned, above=1)],
    )


CHAPTER = Chapter(
    "capacity",
    {
        "quick": quick,
        "paper": paper,
        "search": lambda: trials_of(sweeps()),
    },
    [
        Claim(
            "C1",
            "Cao 2a",
            "At equal parameters, the Bundle ends with a lower training loss than the MLP.",
            _lower_loss,
        ),
        Claim(
            "C2",
            "Cao 2a",
            "The Bundle reaches the MLP's final loss sooner, though an epoch costs more.",
            _sooner,
        ),
        Claim(
            "C3",
            "Cao 2b",
            "The Bundle's final loss falls faster than the MLP's as parameters are added.",
            _steeper,
        ),
        Claim(
            "C17",
            "Cao §3.1",
            "The Bundle's advantage in capacity over the MLP grows on clustered data.",
            _clusters_help,
            revised="It counts parameters, since a gap in loss changes sign with the scale. "
            "Judged on new seeds.",
        ),
        Claim(
            "C18",
            "Cao §3.3",
            "On very simple tasks the MLP learns slightly faster than the Bundle.",
            _simple_tasks,
            revised='It compares times, and puts a limit on "slightly". Judged on new seeds.',
        ),
    ],
)
