"""How a sentence of a paper becomes a verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cllib.runs.results import Result
from cllib.training.metrics import mean_interval

REPRODUCED, REFUTED, INCONCLUSIVE = "reproduced", "not reproduced", "inconclusive"
HOLDS_UP = {REPRODUCED: "yes", REFUTED: "no", INCONCLUSIVE: "unclear"}
Runs = Mapping[str, Result]


def under(runs: Runs, prefix: str) -> dict[str, Result]:
    """The runs whose names start with this, by the rest of their names."""
    start = f"{prefix}."
    return {name.removeprefix(start): runs[name] for name in runs if name.startswith(start)}


@dataclass(frozen=True)
class Measure:
    """A statistic for each seed, and the range in which the claim puts its mean.

    With no range it is context: shown beside the verdict, but with no part in it.
    An `exact` measure is one number from a derivation, with no seeds.
    `paper` is the paper's own value, where its text gives one.
    """

    label: str
    values: np.ndarray
    above: float = -math.inf
    below: float = math.inf
    exact: bool = False
    paper: str | None = None

    @property
    def decides(self) -> bool:
        return self.above > -math.inf or self.below < math.inf

    @property
    def diverged(self) -> int:
        return int((~np.isfinite(self.values)).sum())

    @property
    def mean(self) -> float:
        return self.summary()[0]

    def summary(self) -> tuple[float, float, float]:
        return (float(self.values),) * 3 if self.exact else mean_interval(self.values)

    def verdict(self) -> str:
        _, low, high = self.summary()
        if self.above < low and high < self.below:
            return REPRODUCED
        return REFUTED if high <= self.above or low >= self.below else INCONCLUSIVE


def verdict(measures: Sequence[Measure]) -> str:
    """A claim holds if all its parts do, and fails if any does."""
    parts = {measure.verdict() for measure in measures if measure.decides}
    if REFUTED in parts:
        return REFUTED
    return REPRODUCED if parts == {REPRODUCED} else INCONCLUSIVE


@dataclass(frozen=True)
class Evidence:
    """What the runs say of a claim.

    `measures` test its sentence at the paper's settings. `control` tests whether the advantage
    survives a rival that was tuned as hard. `why` is one plain sentence, true of any outcome.
    """

    measures: Sequence[Measure]
    why: str
    control: Sequence[Measure] = ()

    def holds_up(self) -> str | None:
        return HOLDS_UP[verdict(self.control)] if self.control else None


@dataclass(frozen=True)
class Claim:
    """`revised` says how the rule changed after its first runs, if it did."""

    id: str
    figure: str
    text: str
    rule: Callable[[Runs], Evidence]
    scale: str = "paper"
    revised: str = ""
