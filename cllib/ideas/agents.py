"""Cao's two time-aware agents (Algorithms 1 and 2), neither with a target network.

A state here is an observation with the time step appended. Everything may lead with an axis of
seeds, and an update returns each seed's loss.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from cllib.ideas.adam import Adam
from cllib.ideas.bioclock import Bioclock
from cllib.ideas.networks import LAYERS, Model, TwoLayer

Clock = Literal["none", "bioclock", "ramp"]


class Transitions(NamedTuple):
    state: Tensor  # (..., batch, observation + 1)
    action: Tensor  # (..., batch, actions); a discrete action is its index, in one column
    reward: Tensor  # (..., batch, 1)
    next_state: Tensor
    continues: Tensor  # 0 after a terminal state. A time-out is not one.


class TimeAwareNetwork(nn.Module):
    """Layer, tanh, layer norm and linear layer, on the observation, the clock and any action.

    The "ramp" clock, t / horizon, is our control for the bioclock.
    """

    def __init__(
        self,
        observations: int,
        hidden: int,
        outputs: int,
        model: Model = "bundle",
        clock: Clock = "bioclock",
        actions: int = 0,
        horizon: int = 1,
    ) -> None:
        super().__init__()
        self.clock, self.horizon = clock, horizon
        self.bioclock = Bioclock(observations) if clock == "bioclock" else None
        inputs = observations + {"none": 0, "ramp": 1, "bioclock": 2}[clock] + actions
        first = LAYERS[model](inputs, hidden)
        self.body = TwoLayer(first, nn.Linear(hidden, outputs), nn.LayerNorm(hidden))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, gain=5 / 3)
                nn.init.zeros_(layer.bias)

    def forward(self, state: Tensor, *action: Tensor) -> Tensor:
        inputs = [state[..., :-1], *action]
        if self.bioclock:
            inputs.append(self.bioclock(inputs[0], state[..., -1]))
        elif self.clock == "ramp":
            inputs.append(state[..., -1:] / self.horizon)
        return self.body(torch.cat(inputs, dim=-1) if inputs[1:] else inputs[0])


class DQL(nn.Module):
    """Algorithm 1: deep Q-learning, to be trained on each fresh batch and then never again."""

    def __init__(self, q: nn.Module, discount: float) -> None:
        super().__init__()
        self.q, self.discount = q, discount

    def forward(self, state: Tensor) -> Tensor:
        """The greedy action."""
        return self.q(state).argmax(-1, keepdim=True)

    def update(self, batch: Transitions, optimizer: Adam) -> Tensor:
        values = self.q(batch.state)
        with torch.no_grad():
            future = self._next_values(batch, values).amax(-1, keepdim=True)
            target = batch.reward + self.discount * batch.continues * future
        value = values.gather(-1, batch.action.long())
        return optimizer.descend((target - value).square().mean((-2, -1)))

    def _next_values(self, batch: Transitions, values: Tensor) -> Tensor:
        """Q(next_state). Within an episode that is the following row of `values`."""
        if values.is_cuda:  # a recorded graph cannot choose rows
            return self.q(batch.next_state)
        breaks = (batch.next_state != batch.state.roll(-1, -2)).any(-1)
        rows = torch.atleast_2d(breaks).any(0).nonzero()[:, 0]
        found = self.q(batch.next_state.index_select(-2, rows))
        return values.roll(-1, -2).index_copy_(-2, rows, found)


class DDPG(nn.Module):
    """Algorithm 2: deterministic policy gradients. Actions lie in [-1, 1]."""

    def __init__(self, actor: nn.Module, critic: nn.Module, discount: float) -> None:
        super().__init__()
        self.actor, self.critic, self.discount = actor, critic, discount

    def forward(self, state: Tensor) -> Tensor:
        """The action without exploration noise."""
        return torch.tanh(self.actor(state))

    def update(self, batch: Transitions, for_actor: Adam, for_critic: Adam) -> Tensor:
        with torch.no_grad():
            future = self.critic(batch.next_state, self(batch.next_state))
            target = batch.reward + self.discount * batch.continues * future
        value = self.critic(batch.state, batch.action)
        loss = for_critic.descend((target - value).square().mean((-2, -1)))

        # The actor needs the critic's slope, not the gradients of its weights.
        for weight in for_critic.parameters:
            weight.requires_grad = False
        for_actor.descend(-self.critic(batch.state, self(batch.state)).mean((-2, -1)))
        for weight in for_critic.parameters:
            weight.requires_grad = True
        return loss
