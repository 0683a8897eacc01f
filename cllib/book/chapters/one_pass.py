"""The atlas and its rivals, on streams whose rows come once."""

from dataclasses import replace
from typing import NamedTuple

from cllib.baselines import (
    OWM,
    NearestNeighbours,
    RandomRidge,
    Replay,
    RoutedNetworks,
    StreamingLDA,
)
from cllib.book.chapters.more_data import CONCEPTS, SOURCES, TABLE_CLASSES
from cllib.book.chapters.more_trials import Portrait, Prequential
from cllib.book.chapters.our_methods import OfflineMLP, OurAtlas, SmallConvNet
from cllib.continual.baselines.network import Network
from cllib.continual.method import Method
from cllib.continual.stream import Stream
from cllib.continual.trial import Trial
from cllib.continual.tuning import Search, grid
from cllib.runs.experiment import Plan, Run

MB = 1_000_000
SPLIT = Stream("mnist", "split", tasks=5, scale="standard", straddle=True)
SORTED = replace(SPLIT, tasks=10)
FASHION = replace(SPLIT, data="fashion_mnist")
RESNET = replace(SPLIT, data=SOURCES["fashion_resnet18"], scale="none")
ROTATED = replace(SPLIT, change="rotated", tasks=6)
PERMUTED = replace(SPLIT, change="permuted", tasks=10)
HUNDRED = replace(PERMUTED, data=SOURCES["mnist_in_small"], tasks=100)
FULL_HUNDRED = replace(HUNDRED, data=SOURCES["mnist_thinly_tested"])

# Each rival's one tuned setting, and the six values that it tries on every stream.
TRIED: dict[str, tuple[str, list[float]]] = {
    "owm": ("alpha", [0.003, 0.03, 0.3, 3.0, 30.0, 300.0]),
    "routed": ("lr", [0.001, 0.01, 0.1, 0.3, 0.6, 1.0]),
    "lda": ("shrinkage", [0.001, 0.01, 0.1, 0.3, 0.5, 0.8]),
    "ridge": ("sharpness", [0.007, 0.02, 0.07, 0.2, 0.7, 2.0]),
    "replay": ("lr", [0.03, 0.1, 0.2, 0.3, 0.6, 1.0]),
    "neighbours": ("neighbours", [1, 2, 4, 7, 12, 36]),
}


class Contest(NamedTuple):
    """A stream on which the atlas meets every rival."""

    stream: Stream
    memory: int  # for the methods that store rows: about what the atlas takes
    features: int  # of the ridge regression
    best: tuple[float, ...]  # each rival's value, in the order of `TRIED`, as a test checks
    seeds: int = 5

    def rivals(self) -> dict[str, Method]:
        untuned = {
            "owm": OWM(lr=0.3),
            "routed": RoutedNetworks(smoothing=0.1),
            "lda": StreamingLDA(),
            "ridge": RandomRidge(features=self.features),
            "replay": Replay(memory=self.memory, quantise=True, smoothing=0.1),
            "neighbours": NearestNeighbours(memory=self.memory, quantise=True),
        }
        return {
            name: untuned[name].changed(**{setting: value})
            for (name, (setting, _)), value in zip(TRIED.items(), self.best, strict=True)
        }

    def runs(self) -> Plan:
        plan = {"atlas": final(self.stream, OurAtlas(), self.seeds)}
        for name, method in self.rivals().items():
            stream = self.stream
            if name == "neighbours" and stream in (ROTATED, PERMUTED):
                stream = replace(stream, data=SOURCES["mnist_thinly_tested"])
            plan[name] = final(stream, method, self.seeds)
        return plan

    def search(self, rival: str) -> Search:
        """A costly trial gets a tenth of the rows, and so of the settings that scale with them."""
        stream, method, (setting, values) = self.stream, self.rivals()[rival], TRIED[rival]
        tenth = SOURCES.get(f"{stream.source.key}_tenth")
        if tenth and not (stream.change == "split" and isinstance(method, Network)):
            stream = replace(stream, data=tenth)
            if "memory" in method.parameters():
                method = method.changed(memory=self.memory // 10)
            if setting == "alpha":
                values = [value / 10 for value in values]
        return Search(Trial(stream, method, tests="final"), grid(**{setting: values}))


CONTESTS = {
    "split": Contest(SPLIT, 25 * MB, 2000, best=(0.03, 0.001, 0.5, 0.2, 0.3, 1)),
    "fashion": Contest(FASHION, 25 * MB, 2000, best=(0.03, 0.01, 0.3, 0.2, 0.2, 4)),
    "resnet": Contest(RESNET, 8 * MB, 1000, best=(0.03, 0.1, 0.01, 0.7, 0.2, 12)),
    "rotated": Contest(ROTATED, 64 * MB, 1000, best=(0.3, 0.1, 0.1, 0.7, 0.6, 4)),
    "permuted": Contest(PERMUTED, 64 * MB, 1000, best=(30.0, 0.3, 0.01, 0.02, 0.3, 1)),
}


def final(stream: Stream, method: Method, seeds: int = 5) -> Run:
    return Run(Trial(stream, method, tests="final"), seeds)


def small_budget(contest: Contest) -> Plan:
    """The methods that take a budget, in 2.5 MB and with the settings chosen for the larger one."""
    small = contest._replace(memory=2_500_000, features=480)
    methods = small.rivals() | {"atlas": OurAtlas(memory=small.memory)}
    names = "atlas", "ridge", "replay", "neighbours"
    return {name: final(small.stream, methods[name], small.seeds) for name in names}


def tables() -> Plan:
    plan = {}
    for name, classes in TABLE_CLASSES.items():
        by_class = Stream(SOURCES[f"{name}_table"], "split", classes, scale="none", straddle=True)
        plan[f"sorted.{name}"] = final(by_class, OurAtlas())
        plan[f"shuffled.{name}"] = final(replace(by_class, order="joint"), OurAtlas())
        plan[f"mlp.{name}"] = final(by_class, OfflineMLP(), 3)
    return plan


def drift() -> Plan:
    plan = {}
    for name in ("sea", "sine"):
        stream = Stream(SOURCES[name], "given", CONCEPTS, batch=10, scale="none")
        plan[name] = Run(Prequential(stream, OurAtlas()), 5)
    return plan


def convolutions() -> Plan:
    stream = Stream(SOURCES["mnist_then_fashion"], "given", tasks=2, scale="none")
    methods = {"precision": SmallConvNet(), "adam": SmallConvNet(optimizer="adam", lr=0.006)}
    return {name: Run(Trial(stream, m, tests="diagonal"), 3) for name, m in methods.items()}


def paper() -> Plan:
    hundred = CONTESTS["permuted"]._replace(stream=HUNDRED, seeds=1)
    topics = {name: contest.runs() for name, contest in CONTESTS.items()} | {
        "small": small_budget(CONTESTS["split"]),
        "sorted": {"atlas": final(SORTED, OurAtlas())},
        "shuffled": {"atlas": final(replace(SPLIT, order="joint"), OurAtlas())},
        "hundred": hundred.runs(),
        "full_hundred": {"atlas": final(FULL_HUNDRED, OurAtlas(), 1)},
        "tables": tables(),
        "portrait": {"atlas": Run(Portrait(SPLIT, OurAtlas(), tests="final"), 1)},
        "drift": drift(),
        "conv": convolutions(),
    }
    return {f"{topic}.{name}": run for topic in topics for name, run in topics[topic].items()}


def searches() -> dict[str, Search]:
    return {f"{name}.{rival}": CONTESTS[name].search(rival) for name in CONTESTS for rival in TRIED}
