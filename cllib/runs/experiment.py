"""What can be trained, stored, resumed and checked."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, NamedTuple, Self, dataclass_transform

import numpy as np
import pydantic
import torch

from cllib.source import source_files
from cllib.training.progress import Progress

Arrays = dict[str, np.ndarray]  # each leads with an axis of seeds
Logs = Mapping[str, torch.Tensor | np.ndarray]
Settings = dict[str, object]
Count = Annotated[int, pydantic.Field(ge=1)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]

STRICT = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, validate_default=True)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def validated[T](cls: type[T]) -> type[T]:
    """A frozen dataclass that checks its values and converts text from the command line."""
    return pydantic.dataclasses.dataclass(frozen=True, config=STRICT)(cls)  # type: ignore[return-value]


def digest(value: object) -> str:
    """A short hash of bytes, or of anything that JSON can hold."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:12]


def code_digest() -> str:
    """A hash of the library's own files, as they are now."""
    return digest(b"".join(path.read_bytes() for path in source_files()))


@dataclasses.dataclass(frozen=True)
class Experiment:
    """All that decides a run's numbers, apart from the seed. Its fields are its settings."""

    name: ClassVar[str]  # in the store, so it stays when the class is renamed
    timings: ClassVar[tuple[str, ...]] = ()  # logs that describe the machine, and do not repeat

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        """Train these seeds together: loop over `progress.steps` and `progress.record` losses.

        Every log leads with an axis of seeds. A NaN or infinity marks its seed as diverged.
        """
        raise NotImplementedError

    def miniature(self) -> Experiment:
        """The same method, offline and in a moment, across every boundary, schedule and buffer."""
        raise NotImplementedError

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        """The name of the one number that sums a run up, and each seed's value."""
        raise NotImplementedError

    def settings(self) -> Settings:
        """Every setting, as JSON can hold it. With `name` this is a run's key in the store."""
        return dataclasses.asdict(self)

    def parameters(self) -> Settings:
        """The settings that `changed` takes."""
        return self.settings()

    def changed(self, **changes: object) -> Self:
        return dataclasses.replace(self, **changes)

    def check(self) -> None:
        """Fail now, before any run starts, if the data or the environment will not do."""

    def needs_download(self) -> bool:
        return False

    def is_tuning_trial(self) -> bool:
        return False

    def group(self) -> int:
        """The most seeds that train as one batched model."""
        return 20

    def runs_on_gpu(self) -> bool:
        return True

    def gains_from_gpu(self) -> bool:
        """Small models wait on Python and on their simulators, whatever the device."""
        return False

    def opening_length(self) -> int:
        """The updates whose losses are kept: few enough that rounding errors have not grown."""
        return 40

    def rounding_growth(self) -> float:
        """The factor by which one update of the opening may amplify rounding errors."""
        return 1.0

    def miniature_tolerance(self) -> float:
        """Miniatures train in float64, so another machine's rounding stays far below this."""
        return 1e-6

    def nudged(self, factor: float) -> Self:
        """With the learning rate, if there is one, multiplied by this."""
        rate = self.parameters().get("lr")
        return self.changed(lr=rate * factor) if isinstance(rate, float) else self


class Run(NamedTuple):
    experiment: Experiment
    seeds: int


Plan = dict[str, Run]
