"""The one loop of Cao's Algorithms 1 and 2, for one agent or for many seeds side by side."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import gymnasium as gym
from torch import Tensor

from cllib.continual.agents.algorithms import Algorithm
from cllib.continual.agents.episodes import Action, Episode, best_actions
from cllib.continual.agents.memory import Memory
from cllib.ideas.adam import Adam
from cllib.ideas.agents import Minimiser, Policy, Transitions
from cllib.training import seeds
from cllib.training.devices import graphed


class Player[Draw]:
    """One seed's environment, and the training episode that it is in."""

    def __init__(
        self, algorithm: Algorithm[Draw], env: gym.Env, seed: int, lookahead: int, number: int = 0
    ) -> None:
        self.algorithm, self.env, self.seed = algorithm, env, seed
        self.lookahead = lookahead  # the steps that are drawn at a time
        self.begin(number)

    def begin(self, number: int, actions: Sequence[Action] = ()) -> None:
        """Start this episode. A simulator cannot be saved, but replaying `actions` rebuilds it."""
        self.number = number
        self.episode = Episode(self.env, self.seed, "training", number)
        self._draws: deque[Draw] = deque()
        self._last: Draw | None = None
        for action in actions:
            self.draw()
            self.episode.step(action)

    def draw(self) -> Draw:
        """The chance for the next step."""
        if not self._draws:
            rng = self.episode.rng
            self._draws.extend(self.algorithm.draw(rng, self.number, self.lookahead, self._last))
        self._last = self._draws.popleft()
        return self._last


class Step(NamedTuple):
    losses: list[Tensor]  # (seeds,) for each update
    ended: dict[int, Episode]  # by the player's row


class Loop[Draw]:
    """Row `i` of the policy, of the optimisers and of the memory belongs to `players[i]`."""

    def __init__(
        self,
        algorithm: Algorithm[Draw],
        policy: Policy,
        optimizers: Sequence[Minimiser],
        memory: Memory,
        players: Sequence[Player[Draw]],
    ) -> None:
        self.algorithm, self.policy, self.memory = algorithm, policy, memory
        self.optimizers, self.players = list(optimizers), list(players)
        self._update = self._make_update()

    def step(self) -> Step:
        """One time step for every player."""
        # Choose an action, and explore around it.
        best = best_actions(self.policy, [[player.episode.state] for player in self.players])
        draws = [player.draw() for player in self.players]
        actions = [self.algorithm.explore(a, draw) for (a,), draw in zip(best, draws, strict=True)]

        # Take it, and remember what happened.
        transitions = [p.episode.step(a) for p, a in zip(self.players, actions, strict=True)]
        self.memory.store(transitions)

        # Learn, if a batch is due.
        losses = [self._update(rows) for rows in self.algorithm.batches(self.memory, draws)]

        # Where an episode has ended, begin the next.
        ended = {}
        for row, player in enumerate(self.players):
            if player.episode.over:
                ended[row] = player.episode
                player.begin(player.number + 1)
        return Step(losses, ended)

    def keep(self, rows: Sequence[int]) -> None:
        """Carry on with only these rows of a stacked policy."""
        self.players = [self.players[row] for row in rows]
        self.memory.keep(rows)
        seeds.keep(self.policy, rows)
        for optimizer in self.optimizers:
            assert isinstance(optimizer, Adam)
            optimizer.keep(rows)
        self._update = self._make_update()  # a recorded graph would point at the old tensors

    def _make_update(self) -> Callable[[Tensor], Tensor]:
        # It must not refer to `self`. In a reference cycle a dead CUDA graph would wait for the
        # garbage collector, which may run while another graph is being recorded.
        update = partial(_update, self.policy, self.optimizers, self.memory.columns)
        recordable = all(isinstance(optimizer, Adam) for optimizer in self.optimizers)
        return graphed(update) if recordable and self.memory.rows.is_cuda else update


def _update(
    policy: Policy, optimizers: Sequence[Minimiser], columns: list[int], rows: Tensor
) -> Tensor:
    return policy.update(Transitions(*rows.split_with_sizes(columns, dim=-1)), *optimizers)
