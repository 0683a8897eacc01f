"""Cao's Fig. 4: an agent trains for a number of episodes, and is tested along the way."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Annotated, Self

import gymnasium as gym
import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from cllib.book.sweeps import Reseedable
from cllib.continual.agents.algorithms import Algorithm, DeepQLearning, DeterministicPolicyGradient
from cllib.continual.agents.episodes import (
    Episode,
    continuous_actions,
    discrete_actions,
    make_environment,
    observation_size,
    play,
)
from cllib.continual.agents.loop import Loop, Player
from cllib.continual.agents.memory import Memory
from cllib.ideas.adam import Adam
from cllib.ideas.agents import ActorCritic, Architecture, Clock, Policy, QPolicy
from cllib.ideas.networks import Model
from cllib.runs.experiment import (
    Arrays,
    Count,
    Fraction,
    Logs,
    NonNegative,
    Positive,
    validated,
)
from cllib.training.progress import Progress, State, restore
from cllib.training.seeds import seeded, select, stack


def has_box2d() -> bool:
    return find_spec("Box2D") is not None


@validated
class Control(Reseedable):
    """What the two experiments share. A subclass names the algorithm and its networks."""

    env: str
    model: Model
    clock: Clock
    hidden: Count
    episodes: Count
    horizon: Count  # t_m, the most steps in an episode, in place of the environment's own limit
    batch: Count
    test_every: Count  # episodes
    tests: Count = 20  # episodes without exploration in each test
    lr: Positive = 5e-4
    discount: Fraction = 0.99

    def __post_init__(self) -> None:
        if self.test_every > self.episodes:
            raise ValueError(f"episodes must be at least test_every, which is {self.test_every}")

    def algorithm(self, env: gym.Env) -> Algorithm:
        raise NotImplementedError

    def policy(self, env: gym.Env) -> Policy:
        raise NotImplementedError

    def architecture(self, env: gym.Env) -> Architecture:
        observations = observation_size(env)
        return Architecture(observations, self.hidden, self.model, self.clock, self.horizon)

    def environment(self, render_mode: str | None = None) -> gym.Env:
        return make_environment(self.env, self.horizon, render_mode)

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        seeds = self.shifted(seeds)
        arena = Arena(self, seeds, device)
        for _ in progress.steps(arena.fraction_done, arena=arena):
            losses, ended = arena.loop.step()
            for loss in losses:
                progress.record(arena.by_slot(loss))
            arena.end_episodes(ended)
        return arena.log

    def untrained(self) -> Policy:
        return seeded(lambda: self.policy(self.environment()), 0)

    def restore(self, weights: np.ndarray) -> Policy:
        """The policy that acts by one seed's row of a run's "weights". A critic is untrained."""
        policy = self.untrained()
        nn.utils.vector_to_parameters(torch.tensor(weights), policy.acting().parameters())
        return policy

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "mean test reward", logs["testing"].mean(1)

    def check(self) -> None:
        self.untrained()

    def needs_download(self) -> bool:
        return self.env.startswith("LunarLander") and not has_box2d()

    def group(self) -> int:
        return 10


@validated
class QLearning(Control):
    """Algorithm 1. The defaults are Table 1's Bundle with a bioclock."""

    name = "dql"

    env: str = "LunarLander-v3"
    model: Model = "bundle"
    clock: Clock = "bioclock"
    hidden: Count = 64
    episodes: Count = 3000
    horizon: Count = 600
    batch: Count = 512
    test_every: Count = 20
    updates: Count = 50  # on each batch
    epsilon_end: Fraction = 0.01
    epsilon_decay: Fraction = 0.996

    def algorithm(self, env: gym.Env) -> DeepQLearning:
        choices = discrete_actions(env)
        return DeepQLearning(
            choices, self.batch, self.updates, self.epsilon_end, self.epsilon_decay
        )

    def policy(self, env: gym.Env) -> QPolicy:
        return QPolicy(self.architecture(env), discrete_actions(env), self.discount)

    def miniature(self) -> Self:
        """On CartPole, since Box2D computes in float32 and so rounds differently on each machine.

        Some episodes end in a fall and some at the horizon, and epsilon reaches its floor.
        """
        return self.changed(
            env="CartPole-v1",
            hidden=8,
            episodes=8,
            horizon=14,
            batch=16,
            test_every=4,
            tests=2,
            updates=3,
            epsilon_end=0.3,
            epsilon_decay=0.7,
        )


@validated
class PolicyGradient(Control):
    """Algorithm 2. The defaults are Table 1's Bundle with a bioclock and the small buffer."""

    name = "ddpg"

    env: str = "Pendulum-v1"
    model: Model = "bundle"
    clock: Clock = "bioclock"
    hidden: Count = 128
    episodes: Count = 1200
    horizon: Count = 200
    batch: Count = 64
    test_every: Count = 5
    buffer: Annotated[int, Field(ge=1, le=10**7)] = 20_000
    action_width: Count = 3  # at least; Table 1's counts need 3, though Pendulum reads only one
    noise_theta: Fraction = 0.15
    noise_sigma: NonNegative = 0.2

    def algorithm(self, env: gym.Env) -> DeterministicPolicyGradient:
        capacity = min(self.buffer, self.episodes * self.horizon)
        return DeterministicPolicyGradient(
            self._width(env), self.batch, capacity, self.noise_theta, self.noise_sigma
        )

    def policy(self, env: gym.Env) -> ActorCritic:
        return ActorCritic(self.architecture(env), self._width(env), self.discount)

    def miniature(self) -> Self:
        """On Pendulum, which computes in float64. The buffer wraps twice."""
        return self.changed(
            env="Pendulum-v1",
            hidden=8,
            episodes=4,
            horizon=7,
            batch=8,
            test_every=2,
            tests=2,
            buffer=11,
        )

    def _width(self, env: gym.Env) -> int:
        return max(self.action_width, continuous_actions(env))


class Arena:
    """Many seeds in one loop, with their tests and logs. A seed leaves when its episodes are done.

    A *row* is a place in the loop, which changes as seeds leave. A *slot* is a place in the logs.
    """

    def __init__(self, settings: Control, seeds: Sequence[int], device: torch.device) -> None:
        env = settings.environment()
        algorithm = settings.algorithm(env)
        policy = stack(lambda: settings.policy(env), seeds).to(device)
        optimizers = [Adam(network.parameters(), settings.lr) for network in policy.children()]
        memory = Memory(
            len(seeds), algorithm.capacity, observation_size(env), algorithm.action_width, device
        )
        players = [Player(algorithm, settings.environment(), s, settings.horizon) for s in seeds]

        self.settings = settings
        self.loop = Loop(algorithm, policy, optimizers, memory, players)
        self.slots = list(range(len(seeds)))  # of each row
        self.log = {
            "training": torch.zeros(len(seeds), settings.episodes),
            "testing": torch.zeros(len(seeds), settings.episodes // settings.test_every),
            "weights": self._weights(),  # each seed's at its end
        }
        self._seeds, self._optimizers = len(seeds), optimizers
        self._test_envs: list[gym.Env] = []

    def fraction_done(self) -> float:
        left = sum(self.settings.episodes - player.number for player in self.loop.players)
        return 1 - left / (self.settings.episodes * self._seeds)

    def by_slot(self, losses: Tensor) -> Tensor:
        """Each seed's loss, which is 0 once it has left."""
        if len(self.slots) == self._seeds:
            return losses
        padded = losses.new_zeros(self._seeds)
        padded[self.slots] = losses
        return padded

    def end_episodes(self, ended: dict[int, Episode]) -> None:
        """Log these rows' episodes, test the seeds that are due, and let the finished ones go."""
        due, finished = [], []
        for row, episode in ended.items():
            played = self.loop.players[row].number
            self.log["training"][self.slots[row], played - 1] = episode.total
            if played % self.settings.test_every == 0:
                due.append(row)
            if played == self.settings.episodes:
                self.log["weights"][self.slots[row]] = self._weights()[row]
                finished.append(row)
        if due:
            self._test(due)
        if finished:
            self._keep([row for row in range(len(self.slots)) if row not in finished])

    def state_dict(self) -> State:
        players = zip(self.slots, self.loop.players, strict=True)
        return {
            "players": [(slot, player.number, player.episode.actions) for slot, player in players],
            "agent": self.loop.policy.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.loop.optimizers],
            "memory": self.loop.memory.filled().clone(),
            "stored": self.loop.memory.stored,
            "log": self.log,
        }

    def load_state_dict(self, state: State) -> None:
        """Into a new arena, where every seed's row is still its slot."""
        self._keep([slot for slot, _, _ in state["players"]])
        for player, (_, number, actions) in zip(self.loop.players, state["players"], strict=True):
            player.begin(number, actions)
        self.loop.policy.load_state_dict(state["agent"])
        for optimizer, saved in zip(self.loop.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.loop.memory.stored = state["stored"]
        self.loop.memory.filled().copy_(state["memory"])
        restore(self.log, state["log"])

    def rewards(self, rows: list[int]) -> Tensor:
        """These rows' mean reward without exploration. It changes nothing in their training."""
        tests = self.settings.tests
        while len(self._test_envs) < len(rows) * tests:
            self._test_envs.append(self.settings.environment())
        envs = iter(self._test_envs)
        players = [self.loop.players[row] for row in rows]
        episodes = [
            [Episode(next(envs), player.seed, "testing", player.number, k) for k in range(tests)]
            for player in players
        ]
        return torch.from_numpy(play(select(self.loop.policy, rows), episodes).mean(1))

    def set_rate(self, lr: float) -> None:
        for optimizer in self._optimizers:
            optimizer.lr.fill_(lr)

    def _test(self, rows: list[int]) -> None:
        for row, reward in zip(rows, self.rewards(rows), strict=True):
            test = self.loop.players[row].number // self.settings.test_every - 1
            self.log["testing"][self.slots[row], test] = reward

    def _weights(self) -> Tensor:
        """(rows, the acting network's parameters)"""
        parameters = self.loop.policy.acting().parameters()
        return torch.cat([p.detach().reshape(len(p), -1) for p in parameters], dim=1).cpu()

    def _keep(self, rows: list[int]) -> None:
        self.slots = [self.slots[row] for row in rows]
        self.loop.keep(rows)
