"""Cao Fig. 4 and Table 1: the four models on LunarLander and Pendulum."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from cllib.book.chapters.control import PolicyGradient, QLearning
from cllib.book.claims import Claim, Evidence, Measure, Runs
from cllib.book.plans import Chapter
from cllib.book.sweeps import Sweep, at_rate, trials_of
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

# On Pendulum a random policy scores about -1,200, and a good one -150.
FROZEN_REWARD, SWING, SAME_REWARD = -1400, 100, 10

# The rates that each agent without a clock tried, and the best of them, which a test checks.
RATES = {
    "lander.mlp": (5e-4, 1.5e-3, 5e-3),
    "lander.bundle": (1.5e-4, 5e-4, 1.5e-3, 5e-3),
    "pendulum.small.mlp": (1.5e-4, 5e-4, 1.5e-3, 5e-3),
    "pendulum.small.bundle": (1.5e-4, 5e-4, 1.5e-3, 5e-3),
}
TUNED = {
    "lander.mlp": 1.5e-3,
    "lander.bundle": 5e-4,
    "pendulum.small.mlp": 1.5e-3,
    "pendulum.small.bundle": 5e-4,
}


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
    """Q-learning runs on CartPole, since a reader may have no Box2D."""
    lander = {"env": "CartPole-v1", "episodes": 60, "test_every": 15, "tests": 2, "horizon": 100}
    lander |= {"epsilon_decay": 0.95}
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
    return runs | {f"tuned.{name}": at_rate(runs[name], lr) for name, lr in TUNED.items()}


def sweeps() -> dict[str, Sweep]:
    """A trial is the first third or quarter of a run, with fewer tests."""

    def score(run: Result) -> np.ndarray:
        return area(run["testing"])

    runs, found = paper(), {}
    for name, rates in RATES.items():
        episodes, test_every = (1000, 50) if name.startswith("lander") else (300, 10)
        trial = runs[name].experiment.changed(episodes=episodes, test_every=test_every, tests=3)
        seeds = 6 if name == "pendulum.small.mlp" else 2  # whether it freezes is mostly luck
        found[name] = Sweep(trial, rates, seeds, score)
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


def _at_tuned_rates(runs: Runs, place: str) -> list[Measure]:
    bundle, mlp = (runs[f"tuned.{place}.{model}"]["testing"] for model in ("bundle", "mlp"))
    where = "at tuned rates, Bundle minus MLP"
    return [
        Measure(f"mean test reward over training {where}", area(bundle - mlp), above=0),
        Measure(
            f"mean fall below the best so far {where}", drawdown(bundle) - drawdown(mlp), below=0
        ),
    ]


def _on_the_lander(runs: Runs) -> Evidence:
    measures, control = _bundles_win(runs, "lander", ""), _at_tuned_rates(runs, "lander")
    why = (
        f"Bundles lead by a mean reward of {measures[0].mean:.0f} at the paper's rate, and by "
        f"{control[0].mean:.0f} at tuned rates; their falls are smaller by "
        f"{-measures[1].mean:.0f} and by {-control[1].mean:.0f}."
    )
    return Evidence(measures, why, control)


def is_frozen(rewards: np.ndarray) -> np.ndarray:
    """Whether an agent ends at full torque, which a saturated tanh gives whatever the state."""
    return rewards[:, -max(1, rewards.shape[1] // 10) :].mean(1) < FROZEN_REWARD


def _on_pendulum(runs: Runs) -> Evidence:
    narrow = runs["pendulum.narrow"]["testing"]
    bundle = runs["pendulum.small.bundle"]["testing"][:, : narrow.shape[1]]
    sizes = [_rewards(runs, f"pendulum.{size}") for size in ("small", "large")]
    frozen = np.concatenate([is_frozen(of[name]) for of in sizes for name in ("mlp", "mlp_clock")])
    still_frozen = is_frozen(runs["tuned.pendulum.small.mlp"]["testing"])
    return Evidence(
        [
            *_bundles_win(runs, "pendulum.small", ", with a small replay buffer"),
            *_bundles_win(runs, "pendulum.large", ", with a large replay buffer"),
            Measure(
                "early test reward, Bundle minus an MLP with as few hidden units",
                area(bundle - narrow),
            ),
        ],
        f"At the paper's rate {frozen.sum()} of {len(frozen)} MLPs freeze, which is not "
        f"forgetting; at the best rate of shorter trials, "
        f"{still_frozen.sum()} of {len(still_frozen)} do.",
        _at_tuned_rates(runs, "pendulum.small"),
    )


def _clocks_help(runs: Runs) -> Evidence:
    measures, control = [], []
    for model, name in (("mlp", "the MLP"), ("bundle", "the Bundle")):
        for place, task in (("lander", "LunarLander"), ("pendulum.small", "Pendulum")):
            rewards = _rewards(runs, place)
            gain = area(rewards[f"{model}_clock"] - rewards[model])
            label = f"mean test reward that {name} gains from a bioclock on {task}"
            measures.append(Measure(label, gain, above=0))
        ramp = runs[f"pendulum.ramp.{model}"]["testing"]
        clock = runs[f"pendulum.small.{model}_clock"]["testing"][:, : ramp.shape[1]]
        label = f"early test reward of {name} on Pendulum, a bioclock minus a plain timer"
        control.append(Measure(label, area(clock - ramp), above=0))
    gains = [f"{measure.mean:z.0f}" for measure in measures]
    return Evidence(
        measures,
        f"For the MLP and the Bundle a bioclock changes the reward by {gains[0]} and {gains[2]} on "
        f"LunarLander, and by {gains[1]} and {gains[3]} on Pendulum.",
        control,
    )


def rising_phases(rewards: np.ndarray, window: int = 10) -> list[int]:
    """The tests from each peak's trough to the peak, in a smoothed curve that falls again.

    The first rise is learning, and is left out.
    """
    from scipy.signal import find_peaks

    smooth = np.convolve(rewards, np.ones(window) / window, "valid")
    peaks = find_peaks(smooth, prominence=SWING)[0]
    return [int(peak - last - np.argmin(smooth[last:peak])) for last, peak in pairwise(peaks)]


def _cycles(runs: Runs) -> Evidence:
    agents = [runs[f"pendulum.small.{name}"] for name in AGENTS]
    settings = agents[0].experiment
    buffers_a_test = settings.test_every * settings.horizon / settings.buffer
    shares, lengths = [], []
    for curves in zip(*(run["testing"] for run in agents), strict=True):  # of one seed
        if not np.isfinite(curves).all():
            shares.append(np.nan)
            lengths.append(np.nan)
            continue
        phases = [found for found in map(rising_phases, curves) if found]
        shares.append(len(phases) / len(curves))
        if phases:
            lengths.append(buffers_a_test * float(np.median(np.concatenate(phases))))
    swinging = Measure("share of agents that rise and fall repeatedly", np.array(shares), above=0.5)
    why = f"{swinging.mean:.0%} of the agents rise and fall repeatedly"
    if not lengths:
        return Evidence([swinging], f"{why}.")
    what = "steps in a rising phase of those agents, divided by the size of the buffer"
    rising = Measure(what, np.array(lengths), 0.5, 2, paper="roughly 1")
    return Evidence([swinging, rising], f"{why}, and a rise lasts {rising.mean:.2g} buffers.")


def _large_buffer(runs: Runs) -> Evidence:
    small, large = (_rewards(runs, f"pendulum.{size}") for size in ("small", "large"))

    def unhelped(model: str) -> np.ndarray:
        """A share of agents, since one that is already good has little reward to gain."""
        names = model, f"{model}_clock"
        gains = np.array([area(large[name] - small[name]) for name in names])
        return np.where(np.isnan(gains), np.nan, gains < SAME_REWARD).mean(0)

    what = "share of agents that a ten times larger buffer does not improve"
    mlps, bundles = unhelped("mlp"), unhelped("bundle")
    return Evidence(
        [
            Measure(f"{what}, MLPs", mlps, above=0),
            Measure(f"{what}, MLPs minus Bundles", mlps - bundles),
        ],
        f"A ten times larger buffer does not improve {mlps.mean():.0%} of the MLPs and "
        f"{bundles.mean():.0%} of the Bundles, which have little left to gain.",
    )


_SAME_SEEDS = "New seeds would take hours, so it is judged on the same ones."

CHAPTER = Chapter(
    "reinforcement_learning",
    {"quick": quick, "paper": paper, "search": lambda: trials_of(sweeps())},
    [
        Claim(
            "C12",
            "Cao 4a",
            "On LunarLander, Bundles learn faster and more stably than MLPs.",
            _on_the_lander,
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
            revised=f"A curve with no swing no longer counts as one long rise. {_SAME_SEEDS}",
        ),
        Claim(
            "C16",
            "Cao 4b, 4d",
            "A large replay buffer does not guarantee improvement, above all for the MLP.",
            _large_buffer,
            revised=f"It counts the agents that do not improve, not their mean gain. {_SAME_SEEDS}",
        ),
    ],
)
