"""Every claim, judged on the finished runs of the paper profile."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TypedDict

from cllib.book.chapters import CHAPTERS, load_chapter
from cllib.book.claims import Claim, Evidence, Measure, verdict
from cllib.book.project import Project
from cllib.runs.experiment import Plan, Run
from cllib.runs.results import Result

NOT_RUN, CONTEXT = "not run", "context"
Load = Callable[[Run], Result | None]
Range = tuple[float | None, float | None]  # an open or unknown end is None


class Statistic(TypedDict):
    """A `Measure`, summarised over its seeds. An exact one has no seeds."""

    statistic: str
    estimate: float | None
    interval: Range
    seeds: int
    diverged: int
    claimed: Range | None
    paper: str | None
    verdict: str


class Entry(TypedDict):
    """A claim and its `Evidence`. The keys from `statistic` on repeat its headline measure."""

    id: str
    chapter: str
    figure: str
    claim: str
    verdict: str
    holds_up: str | None
    why: str
    revised: str
    scale: str
    measures: list[Statistic]
    control: list[Statistic]
    statistic: str | None
    estimate: float | None
    interval: Range | None
    seeds: int


class _Unfinished(Exception):
    pass


class _Runs(Mapping[str, Result]):
    """A plan's results, loaded as a claim asks for them."""

    def __init__(self, plan: Plan, load: Load) -> None:
        self._plan, self._load = plan, load

    def __getitem__(self, name: str) -> Result:
        if (result := self._load(self._plan[name])) is None:
            raise _Unfinished
        return result

    def __iter__(self) -> Iterator[str]:
        return iter(self._plan)

    def __len__(self) -> int:
        return len(self._plan)


def _describe(measure: Measure) -> Statistic:
    def finite(value: float) -> float | None:  # JSON has no NaN or infinity
        return value if math.isfinite(value) else None

    estimate, low, high = map(finite, measure.summary())
    return Statistic(
        statistic=measure.label,
        estimate=estimate,
        interval=(low, high),
        seeds=0 if measure.exact else len(measure.values),
        diverged=measure.diverged,
        claimed=(finite(measure.above), finite(measure.below)) if measure.decides else None,
        paper=measure.paper,
        verdict=measure.verdict() if measure.decides else CONTEXT,
    )


def headline(measures: Sequence[Statistic], verdict: str) -> Statistic | None:
    """The first statistic that gives a claim its verdict."""
    return next((m for m in measures if m["verdict"] == verdict), None)


def judge(claim: Claim, plan: Plan, load: Load, chapter: str = "") -> Entry:
    try:
        evidence = claim.rule(_Runs(plan, load))
        found = verdict(evidence.measures)
    except _Unfinished:
        evidence, found = Evidence([], "Its runs are missing or stale."), NOT_RUN
    measures = [_describe(measure) for measure in evidence.measures]
    first = headline(measures, found)
    return Entry(
        id=claim.id,
        chapter=chapter,
        figure=claim.figure,
        claim=claim.text,
        verdict=found,
        holds_up=evidence.holds_up(),
        why=evidence.why,
        revised=claim.revised,
        scale=claim.scale,
        measures=measures,
        control=[_describe(measure) for measure in evidence.control],
        statistic=first["statistic"] if first else None,
        estimate=first["estimate"] if first else None,
        interval=first["interval"] if first else None,
        seeds=first["seeds"] if first else 0,
    )


def scorecard(
    project: Project, chapters: Iterable[str] = CHAPTERS, own: bool = False
) -> list[Entry]:
    """One entry for each claim. With `own`, the user's reruns stand in for the published ones."""
    load = cache(project.stores().result if own else project.published_result)
    entries = []
    for chapter in map(load_chapter, chapters):
        plan = chapter.plan("paper")
        entries += [judge(claim, plan, load, chapter.name) for claim in chapter.claims]
    return sorted(entries, key=lambda entry: (entry["id"][0], int(entry["id"][1:])))
