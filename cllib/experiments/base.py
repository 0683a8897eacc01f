"""What every chapter is made of: configs that train, gathered into a plan for each profile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, NamedTuple, TypeVar, dataclass_transform

import numpy as np
import pydantic
import torch

from cllib.errors import UsageError
from cllib.experiments import unknown
from cllib.experiments.claims import Claim
from cllib.training.datasets import load_images
from cllib.training.progress import Progress

Arrays = dict[str, np.ndarray]  # each leads with an axis of seeds
Logs = Mapping[str, torch.Tensor | np.ndarray]
Count = Annotated[int, pydantic.Field(ge=1)]
Positive = Annotated[float, pydantic.Field(gt=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def config(cls: type[T]) -> type[T]:
    """A frozen dataclass that checks its values and converts text from the command line."""
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    return pydantic.dataclasses.dataclass(frozen=True, config=rules)(cls)  # type: ignore[return-value]


@config
class Config:
    """All that decides a run's numbers, apart from the seed."""

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        """Train these seeds together: loop over `progress.steps` and `progress.record` losses.

        Every log leads with an axis of seeds. A NaN or infinity marks its seed as diverged.
        """
        raise NotImplementedError

    def seconds(self) -> float:
        """A rough guess at one seed's time on one core."""
        raise NotImplementedError

    def check(self) -> None:
        """Fail now, before any run starts, if the data or the environment will not do."""
        if dataset := getattr(self, "dataset", None):
            load_images(dataset)

    def group(self) -> int:
        """The most seeds that train as one batched model."""
        return 20

    def opening_length(self) -> int:
        """The updates whose losses are kept: few enough that rounding errors have not grown."""
        return 40

    def rounding_growth(self) -> float:
        """The factor by which one update of the opening may amplify rounding errors."""
        return 1.0


class Run(NamedTuple):
    config: Config
    seeds: int


Plan = dict[str, Run]  # names are dotted, from the general to the particular: "lander.bundle"


def is_under(name: str, prefix: str) -> bool:
    return not prefix or f"{name}.".startswith(f"{prefix}.")


@dataclass(frozen=True)
class Chapter:
    """`compared` are the fields that tell the runs apart, which a parameter may not overwrite.

    `unstored` starts the names of the paper profile's runs that are not in `results/`. The
    "published" profile is the paper one, with the quick profile's runs in place of those.
    """

    name: str
    profiles: Mapping[str, Callable[[], Plan]]
    claims: Sequence[Claim] = ()
    compared: Sequence[str] = ()
    unstored: Sequence[str] = ()

    def scale(self, profile: str, name: str) -> str:
        """The profile that a run of this name is taken from."""
        if profile != "published":
            return profile
        return "quick" if any(is_under(name, start) for start in self.unstored) else "paper"

    def parameters(self, profile: str) -> list[str]:
        """Every NAME for `-p NAME VALUE`: a field, alone or after the start of a run's name."""
        names = set()
        for name, run in self.plan(profile).items():
            parts = name.split(".")
            for field in {field.name for field in fields(run.config)} - set(self.compared):
                names |= {".".join([*parts[:n], field]) for n in range(len(parts) + 1)}
        return sorted(names)

    def plan(
        self, profile: str, seeds: int | None = None, parameters: Mapping[str, Any] | None = None
    ) -> Plan:
        if profile not in (profiles := [*self.profiles, "published"]):
            raise unknown(f"profile of {self.name}", profile, profiles)
        if seeds is not None and seeds < 1:
            raise UsageError(f"the number of seeds must be at least 1, not {seeds}")
        known = self.parameters(profile) if parameters else []
        for name in set(parameters or ()) - set(known):
            raise unknown(f"parameter of {self.name}", name, [k for k in known if "." not in k])
        return {
            name: Run(_changed(name, run.config, parameters or {}), seeds or run.seeds)
            for source, runs in self.profiles.items()
            for name, run in runs().items()
            if source == self.scale(profile, name)
        }


def _changed(name: str, settings: Config, parameters: Mapping[str, Any]) -> Config:
    changes = {}
    for parameter in sorted(parameters, key=len):  # the more particular name wins
        prefix, _, field = parameter.rpartition(".")
        if is_under(name, prefix) and field in vars(settings):
            changes[field] = parameters[parameter]
    try:
        return replace(settings, **changes)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        where = f" {first['input']!r} for {first['loc'][0]}" if first["loc"] else ""
        raise UsageError(f"invalid value{where}: {reason}") from None
