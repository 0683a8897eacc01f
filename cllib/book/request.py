"""What a reader asked of one chapter, resolved once into the runs that answer it."""

import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from cllib.book.plans import override
from cllib.continual.sources import Source
from cllib.runs.experiment import Plan


def read_data_files(parameters: Mapping[str, object]) -> dict[str, object]:
    """Each data set is read here and now, so that every run and figure has the same one."""
    return {
        name: Source.of(value, scaled=True) if name.rpartition(".")[2] == "dataset" else value
        for name, value in parameters.items()
    }


@dataclass(frozen=True)
class Request:
    """With `since`, only runs that were trained from that time on will do."""

    profile: str
    seeds: int | None
    parameters: Mapping[str, object]
    plan: Plan
    device: str = "auto"
    since: float | None = None
    began: float = field(default_factory=time.time)

    @classmethod
    def of(
        cls,
        plan: Plan,
        profile: str,
        seeds: int | None,
        parameters: Mapping[str, object],
        device: str,
    ) -> Request:
        parameters = read_data_files(parameters)
        return cls(profile, seeds, parameters, override(plan, seeds, parameters), device)

    def changes(self) -> dict[str, str]:
        return {
            name: value.label if isinstance(value, Source) else str(value)
            for name, value in self.parameters.items()
        }

    def command(self, chapter: str) -> str:
        """The command that trains these runs again."""
        words = ["cllib", "run", chapter]
        if self.seeds:
            words += ["--seeds", str(self.seeds)]
        for name, value in self.changes().items():
            words += ["-p", name, value]
        if self.profile != "quick":
            words += ["--profile", self.profile, "--fresh"]
        return shlex.join(words)
