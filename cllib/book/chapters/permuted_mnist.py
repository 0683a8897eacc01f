"""Kappel Fig. 2, 3 and 5-10: the runs and their controls, on the set-up that has his baseline."""

from cllib import baselines
from cllib.book.chapters import kappel_baseline, unknown_length
from cllib.book.chapters.kappel_baseline import SETUP
from cllib.book.chapters.kappel_claims import CLAIMS
from cllib.book.plans import Chapter, trials_of
from cllib.continual.trial import Trial
from cllib.continual.tuning import Search, grid
from cllib.runs.experiment import Plan, Run, Settings

DEPTHS = (1, 2, 3, 5, 7)
LEVELS = 13
# c during task A and after it: Fig. 5, its control, Fig. 7 and Fig. 8.
STEPS = {"stiff": (0.95, 0.95), "loose": (0.5, 0.5), "step": (0.5, 0.95), "frozen": (0.5, 1.0)}
ADAM: Settings = {"optimizer": "adam", "lr": 1e-3}  # its usual rate; the paper gives none
PULLS: dict[str, Settings] = {
    "none": {},  # the control that only decays
    "penalty": {"coupling": 0.5},  # near the largest that is stable
    "direct": {"coupling": 1e-6, "ratio": 2},  # the best of the search, which a test checks
}


def scheduled(base: Trial, pull: str, **settings: object) -> Trial:
    """The same network under a schedule for c, with a cascade unless the pull is "none"."""
    method = (
        baselines.Decay()
        if pull == "none"
        else baselines.Cascade().changed(pull=pull, depth=LEVELS)
    )
    return base.changed(method=method.changed(**base.method.parameters() | settings))


def experiments(
    base: Trial, pulls: dict[str, Settings], depths: tuple[int, ...]
) -> dict[str, Trial]:
    runs, two_tasks = {"four.plain": base}, base.changed(tasks=2)
    for pull, rates in pulls.items():
        runs[f"four.{pull}"] = scheduled(base, pull, **rates)
        for name, (c, c_after) in STEPS.items():
            steps = {"schedule": "step", "c": c, "c_after": c_after}
            runs[f"{name}.{pull}"] = scheduled(two_tasks, pull, **steps | rates)
        runs[f"adam.{pull}"] = runs[f"stiff.{pull}"].changed(**ADAM)
    return runs | {f"depth.{depth}": runs["stiff.penalty"].changed(depth=depth) for depth in depths}


def named(prefix: str, plan: Plan) -> Plan:
    return {f"{prefix}.{name}": run for name, run in plan.items()}


def on(prefix: str, trials: dict[str, Trial], seeds: int) -> Plan:
    return named(prefix, {name: Run(trial, seeds) for name, trial in trials.items()})


def quick() -> Plan:
    base = SETUP.changed(dataset="digits", width=48, epochs=3, batch=50, most_batches=100, lr=1.0)
    trials = experiments(base, PULLS | {"direct": {"coupling": 0.005}}, depths=(1, 3))
    for name in (*(f"stiff.{pull}" for pull in PULLS), "depth.1", "depth.3"):
        trials[name] = trials[name].changed(lr=8.0)  # so few steps would learn nothing at c = 0.95
    conv = base.changed(network="conv", scale="unit", width=8, tasks=2, epochs=2, lr=0.15)
    return on("mlp", trials, 3) | on("conv", {"8.plain": conv}, 1)


def paper() -> Plan:
    return (
        on("mlp", experiments(SETUP, PULLS, DEPTHS), 10)
        | named("conv", kappel_baseline.own_network())
        | named("slow", unknown_length.plan())
    )


def full() -> Plan:
    """Every experiment on the paper's own network too."""
    plan = paper()
    conv = plan["conv.128.plain"].experiment.changed(tasks=4, tests="epochs", thinning=5)
    assert isinstance(conv, Trial)
    return plan | on("full", experiments(conv, {"penalty": PULLS["penalty"]}, ()), 10)


def direct_search() -> Search:
    tried = grid(coupling=[1e-7, 1e-6, 1e-5, 1e-4], ratio=[2, 30])
    return Search(scheduled(SETUP.changed(tests="matrix"), "direct"), tried)


def search() -> Plan:
    return (
        named("baseline", kappel_baseline.search())
        | trials_of({"direct": direct_search()})
        | named("slow", trials_of(unknown_length.searches()))
    )


CHAPTER = Chapter(
    "permuted_mnist", {"quick": quick, "paper": paper, "full": full, "search": search}, CLAIMS
)
