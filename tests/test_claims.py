"""Every claim's rule, on made-up runs whose verdict is known.

A *story* is one seed's logs for the runs that decide a claim, by a pattern of their names.
"""

from fnmatch import fnmatch
from functools import cache, partial

import numpy as np
import pytest
import sympy

from cllib.book.chapters import CHAPTERS, cascade_bayes_proof, load_chapter
from cllib.book.claims import INCONCLUSIVE, REFUTED, REPRODUCED, Measure, verdict
from cllib.book.scorecard import NOT_RUN, judge
from cllib.ideas.cascade import Cascade
from cllib.ideas.diffusion import Chain
from cllib.runs.results import Result
from cllib.runs.store import Record

SEEDS = 4
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in slogdet")


def falls_to(loss):
    return {"loss": np.geomspace(1, loss, 20), "epoch": 100 * np.arange(1, 21)}


def sizes(prefix, start, rate, widths=range(4, 25, 4)):
    return {
        f"{prefix}.{width}": falls_to(start * 10 ** (-rate * width)) | {"parameters": width}
        for width in widths
    }


def matches_a_bundle_of(data, width):
    """An MLP of 16 parameters has the loss of a Bundle of this many."""
    mlp = falls_to(10 ** (-0.1 * width)) | {"parameters": 16}
    return {f"fresh.{data}.mlp": mlp} | sizes(f"fresh.{data}.bundle", 1, 0.1, (4, 8, 12))


def passes(first, last):
    """The loss is 0.1 on the task just learned. On the others it goes from `first` to `last`."""
    loss = np.outer(np.linspace(first, last, 3).repeat(10), np.ones(10))
    loss[np.arange(30), np.arange(30) % 10] = 0.1
    return {"test_loss": loss}


def second_task(log_loss):
    return {"log_training_loss": [0.0, log_loss]}


def decays(delay=10, lifetime=15, floors=(0.05, 0.05)):
    curve = np.exp(-(np.arange(101) - delay).clip(0) / lifetime)
    return {"recall": [floor + (1 - floor) * curve for floor in floors]}


def falls(*corners):
    """In straight lines between these pairs of time and recall."""
    return {"recall": [np.interp(range(101), *np.transpose(corners))] * 2}


def relearns(first, last):
    return {"steps": [500, *np.linspace(first, last, 9)]}


def rewards(final, dips=0):
    return {"testing": np.linspace(0, final, 240) - dips * (np.arange(240) % 2)}


def cycles(rise, fall=20):
    """Pendulum's small buffer holds the steps of 20 tests."""
    phase = np.arange(240) % (rise + fall)
    return {"testing": np.interp(phase, [0, rise, rise + fall], [0, 500, 0])}


def samples(heat, offset=0.0, spread=1.0):
    """Eq. 8 for one datum at 2, worked out by hand."""
    covariance = np.array([[2 * heat, heat], [heat, heat + 1]]) / (heat + 2)
    return {"mean": np.array([4, 2]) / (heat + 2) + offset, "covariance": spread * covariance}


def task_a(after_a, after_b, after_d):
    matrix = np.full((4, 4), 0.95)
    matrix[:, 0] = np.array([after_a, after_b, after_b, after_d]) / 100
    return {"matrix": matrix}


def after_b(a, b=95):
    """After A, they were 97% and 10%."""
    return {"matrix": np.array([[97, 10], [a, b]]) / 100}


def moves(layers=(1, 1, 1), tasks=(1, 2, 3)):
    return {"change": np.outer([0, *tasks], layers) / 1000}


def bundles_win(place):
    return {f"{place}.bundle*": rewards(200), f"{place}.mlp*": rewards(100, dips=20)}


def bundles_lose(place):
    return [{f"{place}.bundle*": rewards(50)}, {f"{place}.bundle*": rewards(400, dips=80)}]


MODELS = "bundle", "mlp"
NO_EXPONENTIALS = (
    decays(delay=0),
    decays(delay=60, lifetime=5),
    falls((0, 1), (10, 1), (14, 0.6), (100, 0.45)),  # a cliff, and then a ledge
    falls((0, 1), (10, 1), (20, 0.87), (100, 0.05)),  # nearly a straight line
    decays(lifetime=300),  # too little of it to tell
)
CLOCKED = [f"{place}.{model}" for place in ("lander", "pendulum.small") for model in MODELS]

# For each claim, a story in which it is true. Then changes, each of which makes it false.
STORIES = {
    "C1": [
        {"curve.bundle": falls_to(0.01), "curve.mlp": falls_to(0.1)},
        {"curve.bundle": falls_to(0.2)},
    ],
    "C2": [
        {"curve.bundle": falls_to(1e-20), "cost.bundle": {"seconds": 4.0}}
        | {"curve.mlp": falls_to(0.1), "cost.mlp": {"seconds": 1.0}},
        {"cost.bundle": {"seconds": 20.0}},
        {"cost.bundle": {"seconds": 0.5}},
        {"curve.bundle": falls_to(0.2)},  # it never gets there
    ],
    "C3": [
        sizes("sizes.bundle", 0.9, rate=0.2) | sizes("sizes.mlp", 0.5, rate=0.1),
        sizes("sizes.bundle", 0.001, rate=0.05),  # lower, but flatter
    ],
    "C4": [{"ten.bundle": passes(2, 2), "ten.mlp": passes(5, 5)}, {"ten.bundle": passes(6, 1)}],
    "C5": [
        {"fresh.bundle": passes(5, 1), "fresh.mlp": passes(5, 4.8)},
        {"fresh.bundle": passes(1, 0.95)},
        {"fresh.mlp": passes(5, 2)},
    ],
    "C6": [{"fresh.bundle": {"silhouette": [0, 0.8]}}, {"fresh.bundle": {"silhouette": [0, -0.1]}}],
    "C7": [{"fresh.bundle": {"by_v": [0, 0.8]}}, {"fresh.bundle": {"by_v": [0, -0.2]}}],
    "C8": [
        {f"long.{model}": decays() for model in MODELS},
        *({f"long.{model}": logs} for model in MODELS for logs in NO_EXPONENTIALS),
    ],
    "C9": [{"bundle": decays(lifetime=40), "mlp": decays()}, {"bundle": decays(lifetime=5)}],
    "C10": [
        {"fresh.bundle": decays(floors=(0.8, 0.9)), "fresh.mlp": decays(floors=(0.2, 0.4))},
        {"fresh.mlp": decays(floors=(0.4, 0.2))},
        {"fresh.mlp": decays(floors=(0.2, 0.9))},
        {"fresh.bundle": decays(floors=(0.9, 0.8))},
    ],
    "C11": [
        {"fresh.bundle": relearns(50, 10), "fresh.mlp": relearns(200, 100)},
        {"fresh.mlp": relearns(20, 40)},
        {"fresh.mlp": relearns(200, 10)},
        {"fresh.bundle": relearns(20, 40)},
    ],
    "C12": [bundles_win("lander"), *bundles_lose("lander")],
    "C13": [
        bundles_win("pendulum.small") | bundles_win("pendulum.large"),
        *bundles_lose("pendulum.small"),
        *bundles_lose("pendulum.large"),
    ],
    "C14": [
        dict.fromkeys(CLOCKED, rewards(100)) | {f"{name}_clock": rewards(200) for name in CLOCKED},
        *({f"{name}_clock": rewards(50)} for name in CLOCKED),
    ],
    "C15": [
        {"pendulum.small.*": cycles(rise=20, fall=60)},
        *({"pendulum.small.*": logs} for logs in (cycles(60), cycles(7, 7), rewards(100))),
    ],
    "C16": [
        {"pendulum.small.mlp*": rewards(100), "pendulum.large.mlp*": rewards(100)},
        {"pendulum.large.mlp*": rewards(500)},
    ],
    "C17": [
        matches_a_bundle_of("random", 10) | matches_a_bundle_of("clustered", 6),
        matches_a_bundle_of("clustered", 11),  # still ahead, but by less
    ],
    "C18": [
        {"fresh.simple.bundle": falls_to(1e-3), "fresh.simple.mlp": falls_to(1e-4)},
        {"fresh.simple.bundle": falls_to(1e-6)},
        {"fresh.simple.bundle": falls_to(0.09)},  # more than slightly
    ],
    "C19": [
        {"contradiction.bundle": second_task(-1), "negative.bundle": second_task(-2)}
        | {"contradiction.mlp": second_task(0.2), "negative.mlp": second_task(0)},
        {"negative.mlp": second_task(-2)},
    ],
    "K1": [
        {f"both.{i}.*": samples(heat) for i, heat in enumerate(cascade_bayes_proof.TEMPERATURES)},
        {"both.0.0": samples(0.5, offset=0.3)},
        {"both.2.2": samples(2, spread=0.7)},
    ],
    "K3": [{"mlp.four.plain": task_a(97.9, 60, 14)}],  # the other stories miss the baseline
    "K4": [
        {"mlp.four.penalty": task_a(97, 85, 40)},
        {"mlp.four.penalty": task_a(97, 70, 40)},
        {"mlp.four.penalty": task_a(97, 85, 20)},
    ],
    "K5": [
        {"mlp.four.penalty": moves((2, 1, 2)), "mlp.four.plain": moves((4, 4, 4))},
        {"mlp.four.penalty": moves((5, 1, 2))},
        {"mlp.four.penalty": moves((3, 2, 1))},
    ],
    "K6": [
        {"mlp.four.penalty": moves(tasks=(1, 1, 1)), "mlp.four.plain": moves(tasks=(3, 4, 5))},
        {"mlp.four.penalty": moves(tasks=(1, 2, 4))},
    ],
    "K7": [
        {"mlp.stiff.penalty": after_b(75), "mlp.four.plain": task_a(98, 55, 14)},
        {"mlp.four.plain": task_a(98, 68, 14)},
        {"mlp.stiff.penalty": after_b(68)},
    ],
    "K8": [
        dict.fromkeys(("mlp.loose.penalty", "mlp.stiff.penalty", "mlp.depth.*"), after_b(75)),
        {"mlp.loose.penalty": after_b(65)},
        {"mlp.depth.1": after_b(65)},
    ],
    "K9": [
        {"mlp.adam.penalty": after_b(55), "mlp.stiff.penalty": after_b(75)},
        {"mlp.stiff.penalty": after_b(45)},
        {"mlp.adam.penalty": after_b(70)},
    ],
    "K10": [
        {"mlp.step.penalty": after_b(90), "mlp.loose.penalty": after_b(70)},
        {"mlp.step.penalty": after_b(75)},
        {"mlp.step.penalty": after_b(90, b=85)},
    ],
    "K11": [
        {"mlp.frozen.penalty": after_b(97, b=10)},
        {"mlp.frozen.penalty": after_b(85, b=10)},
        {"mlp.frozen.penalty": after_b(97, b=40)},
    ],
    "K12": [{}],
}
# For each claim with a control, what to add to its true story so that it holds up, and does not.
CONTROLS = {
    "C1": [
        {"tuned.curve.bundle": falls_to(1e-6)},
        {"tuned.curve.bundle": falls_to(1e-14), "tuned.curve.mlp": falls_to(1e-12)},  # both exact
    ],
    "C2": [{"tuned.curve.bundle": falls_to(1e-20)}, {"tuned.curve.mlp": falls_to(1e-9)}],
    "C3": [
        sizes("tuned.sizes.bundle", 1, bundle) | sizes("tuned.sizes.mlp", 1, 0.3)
        for bundle in (0.5, 0.2)
    ],
    "C4": [{"tuned.once.mlp": passes(loss, loss)} for loss in (2, 0.5)],
    "C5": [{"tuned.thrice.mlp": passes(9, loss)} for loss in (2, 0.5)],
    "C6": [{"fresh.bundle": {"silhouette": [before, 0.8]}} for before in (0.4, 0.9)],
    "C7": [{"fresh.bundle": {"by_v": [before, 0.8]}} for before in (0.4, 0.9)],
    "C9": [{"tuned.mlp": decays(lifetime=lifetime)} for lifetime in (5, 40)],
    "C10": [{"tuned.bundle": decays(floors=(0.5, second))} for second in (0.7, 0.4)],
    "C11": [{"tuned.bundle": relearns(50, last)} for last in (10, 60)],
    "C12": [
        bundles_win("tuned.lander") | worse for worse in ({}, *bundles_lose("tuned.lander")[:1])
    ],
    "C13": [
        bundles_win("tuned.pendulum.small") | worse
        for worse in ({}, *bundles_lose("tuned.pendulum.small")[1:])
    ],
    "C14": [{"pendulum.ramp.*": rewards(final)} for final in (100, 300)],
    "C17": [{"tuned.clustered.bundle": falls_to(loss)} for loss in (0.1, 0.9)],
    "C18": [
        {"tuned.simple.bundle": falls_to(loss), "tuned.simple.mlp": falls_to(1e-3)}
        for loss in (1e-2, 1e-4)
    ],
    "K4": [{"mlp.four.none": task_a(97, kept, 14)} for kept in (60, 85)],
    "K5": [{"mlp.four.none": moves(layers)} for layers in ((4, 4, 4), (2, 1, 2))],
    "K6": [{"mlp.four.none": moves(tasks=tasks)} for tasks in ((3, 4, 5), (1, 1, 1))],
    "K7": [{"mlp.stiff.none": after_b(kept)} for kept in (50, 75)],
    "K10": [{"mlp.step.none": after_b(kept)} for kept in (60, 90)],
}
FALSEHOODS = [(id, n) for id, stories in STORIES.items() for n in range(1, len(stories))]
# The logs of every run that a story leaves out, which are its controls.
BLAND = falls_to(0.5) | passes(1, 1) | rewards(1) | samples(1) | task_a(97.9, 60, 14)
BLAND |= moves() | decays() | relearns(50, 50) | {"seconds": 1.0, "by_m": [0.0, 0.0]}

CLAIMS = {
    claim.id: (claim, chapter)
    for chapter in map(load_chapter, CHAPTERS)
    for claim in chapter.claims
}


@cache
def plan_of(chapter_name):
    return load_chapter(chapter_name).plan("paper")


def judged(id, stories, diverged=lambda name: False):
    """The scorecard's entry, given a story for each seed."""
    claim, chapter = CLAIMS[id]
    plan = plan_of(chapter.name)

    def load(name):
        records = []
        for seed, story in enumerate(stories):
            logs = BLAND | {"parameters": len(name)}
            for pattern in filter(partial(fnmatch, name), story):
                logs |= story[pattern]
            logs["opening"] = np.inf if seed == 1 and diverged(name) else 1.0
            arrays = {key: np.asarray(values)[None] for key, values in logs.items()}
            records.append(Record({"seeds": [seed], "seconds": 0, "finished": 0}, arrays))
        return Result(plan[name].experiment, records, is_own=False)

    return judge(claim, {name: name for name in plan}, load)


def true_story(id):
    return STORIES[id][0]


def false_story(id, number):
    return true_story(id) | STORIES[id][number]


def test_every_claim_has_a_story():
    assert STORIES.keys() == CLAIMS.keys() - {"K2"}  # which fails as printed, whatever the runs


@pytest.mark.parametrize("id", STORIES)
def test_a_true_claim_is_reproduced(id):
    entry = judged(id, [true_story(id)] * SEEDS)
    assert entry["verdict"] == REPRODUCED
    assert (entry["holds_up"] is None) == (id not in CONTROLS)


@pytest.mark.parametrize("id", [id for id in STORIES if id != "K3"])
def test_each_part_of_a_claim_can_refute_it(id):
    failed = set()
    for number in range(1, len(STORIES[id])):
        entry = judged(id, [false_story(id, number)] * SEEDS)
        assert entry["verdict"] == REFUTED, number
        failed |= {m["statistic"] for m in entry["measures"] if m["verdict"] == REFUTED}
    measures = judged(id, [true_story(id)] * SEEDS)["measures"]
    assert failed == {m["statistic"] for m in measures if m["claimed"] and m["seeds"]}


@pytest.mark.parametrize("id", CONTROLS)
def test_a_control_decides_whether_it_holds_up_and_not_the_verdict(id):
    holds, fails = (true_story(id) | control for control in CONTROLS[id])
    cases = {"yes": [holds] * SEEDS, "no": [fails] * SEEDS, "unclear": [holds, fails]}
    for answer, stories in cases.items():
        entry = judged(id, stories)
        assert (entry["verdict"], entry["holds_up"]) == (REPRODUCED, answer)


@pytest.mark.parametrize("plain", [(95, 60, 14), (97.9, 15, 14), (97.9, 60, 50)])
@pytest.mark.parametrize("id", ["K3", "K4"])
def test_a_set_up_that_misses_the_baseline_gives_no_verdict(id, plain):
    entry = judged(id, [true_story(id) | {"mlp.four.plain": task_a(*plain)}] * SEEDS)
    assert (entry["verdict"], entry["holds_up"], entry["measures"]) == (INCONCLUSIVE, None, [])
    assert "misses the paper's baseline" in entry["why"]


def test_eq_12_fails_as_printed_and_holds_once_corrected():
    printed, corrected, _ = judged("K2", [{}] * SEEDS)["measures"]
    assert printed["verdict"] == REFUTED
    assert printed["estimate"] == pytest.approx(2 / 8 - 1 / 16)  # C g against g / C, on the weight
    assert corrected["estimate"] < 1e-9


@pytest.mark.parametrize(("id", "number"), FALSEHOODS)
def test_seeds_that_disagree_are_inconclusive(id, number):
    stories = [true_story(id), false_story(id, number)] * (SEEDS // 2)
    assert judged(id, stories)["verdict"] == INCONCLUSIVE


@pytest.mark.parametrize(("id", "runs"), [(id, runs) for id in STORIES for runs in true_story(id)])
def test_one_diverged_seed_is_inconclusive(id, runs):
    entry = judged(id, [true_story(id)] * SEEDS, diverged=partial(fnmatch, pat=runs))
    assert entry["verdict"] == INCONCLUSIVE
    diverged = [m for m in entry["measures"] if m["claimed"] and m["diverged"] == 1]
    assert diverged or runs == "mlp.four.plain"  # without which there is no baseline


@pytest.mark.parametrize("id", STORIES)
def test_a_diverged_control_decides_nothing(id):
    def is_control(name):
        return not any(fnmatch(name, pattern) for pattern in [*true_story(id), "mlp.four.plain"])

    assert judged(id, [true_story(id)] * SEEDS, is_control)["verdict"] == REPRODUCED


def with_too_large_a_coupling(optimizer, depth, coupling, ratio, exact):
    return Cascade(optimizer, depth, 1.01 * coupling, ratio, exact=exact)


def with_a_level_that_moves(optimizer, depth, coupling, ratio, exact):
    return Cascade(optimizer, depth, coupling, 100.0, exact=exact)


BREAKAGES = {
    "a density at half the temperature": ("K1", sympy, "exp", lambda x: sympy.E ** (2 * x)),
    "the wrong coupling": ("K12", cascade_bayes_proof, "Cascade", with_too_large_a_coupling),
    "a level that moves": ("K12", cascade_bayes_proof, "Cascade", with_a_level_that_moves),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_derivation_fails_if_what_it_derives_is_broken(monkeypatch, breakage):
    id, *replacement = BREAKAGES[breakage]
    monkeypatch.setattr(*replacement)
    entry = judged(id, [true_story(id)] * SEEDS)
    assert (entry["verdict"], entry["seeds"]) == (REFUTED, 0)


@pytest.mark.parametrize("broken", [np.negative, np.transpose])
def test_the_corrected_drift_differs_from_a_broken_cascade(monkeypatch, broken):
    monkeypatch.setattr(Chain, "matrix", lambda chain, real=Chain.matrix: broken(real(chain)))
    assert cascade_bayes_proof.gaussian_drift_error() > 0.01


def test_one_seed_is_inconclusive():
    assert judged("C1", [true_story("C1")])["verdict"] == INCONCLUSIVE


def test_one_false_part_outweighs_an_inconclusive_one():
    false, unsure = np.array([-2, -2.1]), np.array([-1, 1])
    assert verdict([Measure("a", unsure, above=0), Measure("b", false, above=0)]) == REFUTED


def test_the_headline_is_the_part_that_fails_with_its_student_interval():
    stories = [{"mlp.four.penalty": task_a(97, 90, kept)} for kept in (18, 20, 22)]
    entry = judged("K4", stories)
    half = 4.3027 * 2 / np.sqrt(3)  # t for 2 degrees of freedom, from a table
    assert (entry["verdict"], entry["seeds"]) == (REFUTED, 3)
    assert entry["statistic"] == "accuracy on task A after learning B, C and D, %"
    assert entry["estimate"] == pytest.approx(20)
    assert entry["interval"] == pytest.approx([20 - half, 20 + half], abs=1e-3)


def test_a_claim_without_its_runs_has_no_verdict():
    claim, chapter = CLAIMS["C1"]
    assert judge(claim, plan_of(chapter.name), lambda run: None)["verdict"] == NOT_RUN
