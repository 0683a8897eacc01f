"""Kappel Fig. 2, 3 and 5-10: the runs and their controls, on the set-up that has his baseline."""

from cllib.book.chapters import kappel_baseline, kappel_network, unknown_length
from cllib.book.chapters.kappel_baseline import PENALTY_COUPLING, SETUP, scheduled
from cllib.book.chapters.kappel_claims import CLAIMS
from cllib.book.plans import Chapter, trials_of
from cllib.continual.trial import Trial
from cllib.continual.tuning import Search, grid
from cllib.runs.experiment import Plan, Run, Settings

# c during task A and after it: Fig. 5, its control, Fig. 7 and Fig. 8.
STEPS = {"stiff": (0.95, 0.95), "loose": (0.5, 0.5), "step": (0.5, 0.95), "frozen": (0.5, 1.0)}
ADAM: Settings = {"optimizer": "adam", "lr": 1e-3}  # its usual rate; the paper gives none
DEPTHS = 1, 7  # beside the paper's 13
DIRECT: Settings = {"coupling": 1e-6, "ratio": 2}  # the best of the search, which a test checks


def experiments(base: Trial, direct: Settings = DIRECT) -> dict[str, Trial]:
    """The pull "none" is the control that only decays."""
    runs = {
        "four.plain": base,
        "four.penalty": scheduled(base, "penalty", coupling=PENALTY_COUPLING),
        "four.none": scheduled(base, "none"),
        "four.direct": scheduled(base, "direct", **direct),
    }
    for name, (c, c_after) in STEPS.items():
        for pull in ("penalty", "none") if name in ("stiff", "step") else ("penalty",):
            two_tasks = runs[f"four.{pull}"].changed(tasks=2)
            runs[f"{name}.{pull}"] = two_tasks.changed(schedule="step", c=c, c_after=c_after)
    runs["adam.penalty"] = runs["stiff.penalty"].changed(**ADAM)
    return runs | {f"depth.{depth}": runs["stiff.penalty"].changed(depth=depth) for depth in DEPTHS}


def named(prefix: str, plan: Plan) -> Plan:
    return {f"{prefix}.{name}": run for name, run in plan.items()}


def on(prefix: str, trials: dict[str, Trial], seeds: int) -> Plan:
    return named(prefix, {name: Run(trial, seeds) for name, trial in trials.items()})


def quick() -> Plan:
    small = {"dataset": "digits", "scale": "unit", "batch": 50, "most_batches": 100}
    base = SETUP.changed(width=48, epochs=3, lr=1.0, **small)
    conv = base.changed(network="conv", width=8, tasks=2, epochs=2, lr=0.15)
    mlp = experiments(base, direct={"coupling": 0.005})
    mlp["four.plain"] = base.changed(lr=0.3)  # at a constant 1, rounding would decide its result
    return on("mlp", mlp, 3) | on("conv", {"four.plain": conv}, 1)


def paper() -> Plan:
    return (
        on("mlp", experiments(SETUP), 10)
        | on("conv", kappel_network.four_tasks(), 3)
        | on("filters", kappel_network.by_width(kappel_network.BRIEF), 1)
        | named("slow", unknown_length.plan())
    )


def full() -> Plan:
    """For a GPU: the paper's network at each width, and every experiment at its full one."""
    widest = kappel_network.NARROW.changed(width=128, bfloat16=True)
    by_width = on("filters", kappel_network.by_width(kappel_network.NARROW), 3)
    return paper() | by_width | on("conv", experiments(widest), 10)


def direct_search() -> Search:
    tried = grid(coupling=[1e-6, 1e-5, 1e-4], ratio=[2, 30])
    return Search(scheduled(SETUP.changed(tests="matrix"), "direct"), tried)


def search() -> Plan:
    return (
        named("baseline", kappel_baseline.search())
        | trials_of({"direct": direct_search()})
        | named("conv", trials_of(kappel_network.searches()))
        | named("slow", trials_of(unknown_length.searches()))
    )


CHAPTER = Chapter(
    "permuted_mnist", {"quick": quick, "paper": paper, "full": full, "search": search}, CLAIMS
)
