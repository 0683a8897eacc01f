"""The search for each model's best learning rate, on seeds that no figure reports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import NonNegativeInt

from cllib.continual.tuning import TUNING_SEED
from cllib.runs.experiment import Experiment, Plan, Run, Settings, validated
from cllib.runs.results import Result

FRESH_SEED = 100  # the first of the seeds that confirm a rule which was changed after its data


@validated
class Reseedable(Experiment):
    """An experiment whose seeds count from `first_seed`."""

    first_seed: NonNegativeInt = field(default=0, kw_only=True)

    def shifted(self, seeds: Sequence[int]) -> list[int]:
        return [self.first_seed + seed for seed in seeds]

    def settings(self) -> Settings:
        settings = super().settings()
        if not self.first_seed:
            del settings["first_seed"]  # stored runs from before this setting keep their keys
        return settings

    def is_tuning_trial(self) -> bool:
        return self.first_seed >= TUNING_SEED


def on_fresh_seeds(run: Run) -> Run:
    return Run(run.experiment.changed(first_seed=FRESH_SEED), run.seeds)


@dataclass(frozen=True)
class Sweep:
    """`score` gives each seed's result, and more is better."""

    experiment: Experiment
    rates: Sequence[float]
    seeds: int
    score: Callable[[Result], np.ndarray]

    def runs(self) -> list[Run]:
        trials = (self.experiment.changed(lr=lr, first_seed=TUNING_SEED) for lr in self.rates)
        return [Run(trial, self.seeds) for trial in trials]

    def scores(self, results: Sequence[Result]) -> np.ndarray:
        """(seeds, rates)"""
        return np.stack([self.score(result) for result in results], axis=1)

    def best(self, results: Sequence[Result]) -> float:
        """A rate at which any seed diverged is never the best."""
        return self.rates[int(np.nanargmax(self.scores(results).mean(0)))]


def at_rate(run: Run, lr: float) -> Run:
    return Run(run.experiment.changed(lr=lr), run.seeds)


def trials_of(sweeps: Mapping[str, Sweep]) -> Plan:
    """The "search" profile of a chapter."""
    return {
        f"{name}.{number}": run
        for name, sweep in sweeps.items()
        for number, run in enumerate(sweep.runs())
    }
