"""Cao Fig. 4 and Table 1: the four models on LunarLander and Pendulum."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cllib.book.chapters.control import PolicyGradient, QLearning
from cllib.book.claims import Claim, Measure, Runs
from cllib.book.plans import Chapter
from cllib.book.sweeps import Sweep, trials_of
from cllib.ideas.agents import Clock
from cllib.ideas.networks import Model
from cllib.runs.experiment import Plan, Run
from cllib.runs.results import Result

# Table 1's hidden widths, for LunarLander and for Pendulum.
AGENTS: dict[str, tuple[Model, Clock, int, int]] = {
    "mlp": ("mlp", "none", 573, 860),
    "mlp_clock": ("mlp", "bioclock", 492, 710),
    "bundle": ("bundle", "none", 97, 222),
    "bundle_clock": ("bundle", "bioclock", 64, 128),
}
RAMP_WIDTHS: dict[Model, int] = {"mlp": 778, "bundle": 167}  # as many parameters, on Pendulum


def plan(
    seeds: int, lander: dict[str, Any], pendulum: dict[str, Any], small: int, large: int
) -> Plan:
    runs = {}
    for name, (model, clock, for_lander, for_pendulum) in AGENTS.items():
        shared: dict[str, Any] = {"model": model, "clock": clock}
        runs[f"lander.{name}"] = Run(QLearning(hidden=for_lander, **shared, **lander), seeds)
        for size, buffer in (("small", small), ("large", large)):
            settings = PolicyGradient(hidden=for_pendulum, buffer=buffer, **shared, **pendulum)
            runs[f"pendulum.{size}.{name}"] = Run(settings, seeds)
    return runs


def quick() -> Plan:
    lander = {"episodes": 18, "test_every": 6, "tests": 2, "epsilon_decay": 0.9, "horizon": 100}
    pendulum = {"episodes": 3, "test_every": 1, "tests": 2, "horizon": 50}
    return plan(2, lander, pendulum, small=100, large=1000)


def paper() -> Plan:
    runs = plan(10, {}, {}, small=20_000, large=200_000)
    for model, hidden in RAMP_WIDTHS.items():
        ramp = PolicyGradient(model=model, clock="ramp", hidden=hidden, episodes=300)
        runs[f"pendulum.ramp.{model}"] = Run(ramp, 10)
    # Added after seeing the wide MLPs freeze: an MLP only as wide as the Bundle.
    narrow = PolicyGradient(model="mlp", clock="none", hidden=AGENTS["bundle"][3], episodes=300)
    runs["pendulum.narrow"] = Run(narrow, 10)
    return runs


def sweeps() -> dict[str, Sweep]:
    """A trial is a quarter or a third of a run, with fewer tests."""

    def score(run: Result) -> np.ndarray:
        return area(run["testing"])

    found = {}
    for name in ("mlp", "bundle"):
        model, clock, for_lander, for_pendulum = AGENTS[name]
        shared: dict[str, Any] = {"model": model, "clock": clock, "tests": 3}
        lander = QLearning(hidden=for_lander, episodes=1000, test_every=50, **shared)
        pendulum = PolicyGradient(hidden=for_pendulum, episodes=300, test_every=10, **shared)
        found[f"pendulum.{name}"] = Sweep(pendulum, (1.5e-5, 5e-5, 1.5e-4, 5e-4), 3, score)
        found[f"lander.{name}"] = Sweep(lander, (5e-5, 1.5e-4, 5e-4, 1.5e-3), 2, score)
    return found


def _rewards(runs: Runs, place: str) -> dict[str, np.ndarray]:
    return {name: runs[f"{place}.{name}"]["testing"] for name in AGENTS}


def area(rewards: np.ndarray) -> np.ndarray:
    """The mean of the test curve: high for an agent that learns early and stays good."""
    return rewards.mean(1)


def drawdown(rewards: np.ndarray) -> np.ndarray:
    """The mean fall of the test reward below its best so far."""
    return (np.maximum.accumulate(rewards, axis=1) - rewards).mean(1)


def _bundles_win(runs: Runs, place: str, label: str) -> list[Measure]:
    def lead(statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        of = {name: statistic(rewards) for name, rewards in _rewards(runs, place).items()}
        return (of["bundle"] - of["mlp"] + of["bundle_clock"] - of["mlp_clock"]) / 2

    return [
        Measure(f"mean test reward over training, Bundles minus MLPs{label}", lead(area), above=0),
        Measure(
            f"mean fall of the test reward below its best so far, Bundles minus MLPs{label}",
            lead(drawdown),
            below=0,
        ),
    ]


def _on_pendulum(runs: Runs) -> list[Measure]:
    narrow = runs["pendulum.narrow"]["testing"]
    bundle = runs["pendulum.small.bundle"]["testing"][:, : narrow.shape[1]]
    return [
        *_bundles_win(runs, "pendulum.small", ", with a small replay buffer"),
        *_bundles_win(runs, "pendulum.large", ", with a large replay buffer"),
        Measure(
            "early test reward, Bundle minus an MLP with as few hidden units", area(bundle - narrow)
        ),
    ]


def _clocks_help(runs: Runs) -> list[Measure]:
    measures = []
    for model, name in (("mlp", "the MLP"), ("bundle", "the Bundle")):
        for place, task in (("lander", "LunarLander"), ("pendulum.small", "Pendulum")):
            rewards = _rewards(runs, place)
            gain = area(rewards[f"{model}_clock"] - rewards[model])
            label = f"mean test reward that {name} gains from a bioclock on {task}"
            measures.append(Measure(label, gain, above=0))
        ramp = runs[f"pendulum.ramp.{model}"]["testing"]
        clock = runs[f"pendulum.small.{model}_clock"]["testing"][:, : ramp.shape[1]]
        label = f"early test reward of {name} on Pendulum, a bioclock minus a plain timer"
        measures.append(Measure(label, (clock - ramp).mean(1)))
    return measures


def rising_phase(rewards: np.ndarray, window: int = 10) -> float:
    """The median length, in tests, from a trough of the smoothed curve to the next peak.

    A swing counts if it is a tenth of the curve's range. A curve with none rises all its length.
    """
    from scipy.signal import find_peaks

    if not np.isfinite(rewards).all():
        return np.nan
    smooth = np.convolve(rewards, np.ones(window) / window, "valid")
    peaks = find_peaks(smooth, prominence=np.ptp(smooth) / 10)[0]
    starts = [0, *peaks[:-1]] if len(peaks) else []
    rises = [
        peak - start - np.argmin(smooth[start:peak])
        for start, peak in zip(starts, peaks, strict=True)
    ]
    return float(np.median(rises or [len(smooth)]))


def _cycles(runs: Runs) -> list[Measure]:
    def in_buffers(size: str) -> np.ndarray:
        lengths = []
        for run in (runs[f"pendulum.{size}.{name}"] for name in AGENTS):
            steps = run.experiment.test_every * run.experiment.horizon
            lengths.append(
                [rising_phase(r) * steps / run.experiment.buffer for r in run["testing"]]
            )
        return np.mean(lengths, axis=0)

    what = "steps in a rising phase of the reward, divided by the size of the"
    return [
        Measure(f"{what} small buffer", in_buffers("small"), 0.5, 2, paper="roughly 1"),
        Measure(f"{what} large buffer", in_buffers("large")),
    ]


def _large_buffer(runs: Runs) -> list[Measure]:
    small, large = (_rewards(runs, f"pendulum.{size}") for size in ("small", "large"))
    gain = {name: area(large[name] - small[name]) for name in AGENTS}
    mlps, bundles = ((gain[model] + gain[f"{model}_clock"]) / 2 for model in ("mlp", "bundle"))
    what = "mean test reward gained from a ten times larger buffer"
    # 50 is about a twentieth of the way from a random policy to a good one.
    return [
        Measure(f"{what}, MLPs", mlps, below=50),
        Measure(f"{what}, Bundles minus MLPs", bundles - mlps, above=0),
    ]


CHAPTER = Chapter(
    "reinforcement_learning",
    {"quick": quick, "paper": paper, "search": lambda: trials_of(sweeps())},
    [
        Claim(
            "C12",
            "Cao 4a",
            "On LunarLander, Bundles learn faster and more stably than MLPs.",
            lambda runs: _bundles_win(runs, "lander", ""),
        ),
        Claim(
            "C13",
            "Cao 4b, 4d",
            "On Pendulum, Bundles learn faster and more stably than MLPs.",
            _on_pendulum,
        ),
        Claim(
            "C14",
            "Cao 4a, 4b",
            "A bioclock, which tells an agent the time, helps both the MLP and the Bundle.",
            _clocks_help,
        ),
        Claim(
            "C15",
            "Cao 4c",
            "On Pendulum the reward rises and falls, rising for about the replay buffer's length.",
            _cycles,
        ),
        Claim(
            "C16",
            "Cao 4b, 4d",
            "A large replay buffer does not guarantee improvement, above all for the MLP.",
            _large_buffer,
        ),
    ],
)
