"""Where Cao's Algorithms 1 and 2 differ: how each explores, and on what it learns.

A *draw* is all the chance that one step needs. Draws are made many steps ahead, from the episode's
own generator, so an episode can be rebuilt from its number and its actions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from cllib.continual.agents.episodes import Action
from cllib.continual.agents.memory import Memory
from cllib.training.seeds import take


class Algorithm[Draw](Protocol):
    @property
    def capacity(self) -> int:
        """The transitions that a seed's memory holds."""

    @property
    def action_width(self) -> int:
        """The numbers in one action."""

    def draw(self, rng: Generator, episode: int, steps: int, last: Draw | None) -> list[Draw]:
        """The draws for this many steps of an episode, after the `last` one that it had."""

    def explore(self, best: Action, draw: Draw) -> Action:
        """The action to take in place of the policy's best."""

    def batches(self, memory: Memory, draws: Sequence[Draw]) -> list[Tensor]:
        """The rows (seeds, batch, columns) for each update that is due after this step."""


@dataclass(frozen=True)
class DeepQLearning:
    """Algorithm 1: act epsilon-greedily, learn from each fresh batch, then throw it away.

    A draw is the random action to take, or None for the best one.
    """

    choices: int
    batch: int
    updates: int  # on each batch
    epsilon_end: float
    epsilon_decay: float  # for each episode
    action_width = 1

    @property
    def capacity(self) -> int:
        return self.batch

    def draw(self, rng: Generator, episode: int, steps: int, last: int | None) -> list[int | None]:
        epsilon = max(self.epsilon_end, self.epsilon_decay**episode)
        actions = rng.integers(self.choices, size=steps).tolist()
        coins = rng.random(steps).tolist()
        return [a if coin < epsilon else None for a, coin in zip(actions, coins, strict=True)]

    def explore(self, best: Action, draw: int | None) -> Action:
        return best if draw is None else [draw]

    def batches(self, memory: Memory, draws: Sequence[int | None]) -> list[Tensor]:
        all_fresh = memory.stored % self.batch == 0
        return [memory.rows] * self.updates if all_fresh else []


class NoiseAndSample(NamedTuple):
    noise: list[float]  # to add to the action
    places: np.ndarray  # of the minibatch, as fractions of the memory's length


@dataclass(frozen=True)
class DeterministicPolicyGradient:
    """Algorithm 2: act with Ornstein-Uhlenbeck noise, and replay one minibatch at every step."""

    action_width: int
    batch: int
    capacity: int
    noise_theta: float
    noise_sigma: float

    def draw(
        self, rng: Generator, episode: int, steps: int, last: NoiseAndSample | None
    ) -> list[NoiseAndSample]:
        kicks = self.noise_sigma * rng.normal(size=(steps, self.action_width))
        samples = rng.random((steps, self.batch))
        noise = [0.0] * self.action_width if last is None else last.noise
        draws = []
        for kick, places in zip(kicks.tolist(), samples, strict=True):
            noise = [(1 - self.noise_theta) * n + k for n, k in zip(noise, kick, strict=True)]
            draws.append(NoiseAndSample(noise, places))
        return draws

    def explore(self, best: Action, draw: NoiseAndSample) -> Action:
        return [min(max(a + n, -1.0), 1.0) for a, n in zip(best, draw.noise, strict=True)]

    def batches(self, memory: Memory, draws: Sequence[NoiseAndSample]) -> list[Tensor]:
        if memory.stored < self.batch:
            return []
        places = np.array([draw.places for draw in draws])
        indices = torch.from_numpy((places * len(memory)).astype(np.int64))
        return [take(memory.rows, indices.to(memory.rows.device))]
