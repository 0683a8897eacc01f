"""What the public agents share: `learn`, `predict`, `save` and `load`."""

import math
import os
import secrets
import warnings
from numbers import Integral, Real
from typing import ClassVar, Self, SupportsFloat, get_args

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike

from cllib.continual.agents import files
from cllib.continual.agents.algorithms import Algorithm
from cllib.continual.agents.episodes import (
    best_actions,
    make_environment,
    observation_size,
    time_limit,
    to_command,
)
from cllib.continual.agents.loop import Loop, Player
from cllib.continual.agents.memory import Memory
from cllib.continual.agents.optimizers import MakeOptimizer, TorchOptimizer
from cllib.errors import UsageError, unknown
from cllib.ideas.adam import Adam
from cllib.ideas.agents import Architecture, Clock, Minimiser, Policy
from cllib.ideas.networks import Model
from cllib.training.devices import choose_device
from cllib.training.progress import State
from cllib.training.seeds import random_stream, seeded

TimeSteps = tuple[np.ndarray]  # one for each observation, in a tuple as Stable-Baselines3 has it
_LOOKAHEAD = 100
_LEARNING_RATE = 5e-4
_DIVERGED = "training diverged; lower the learning rate, or scale the rewards down"


def check_count(name: str, value: object, least: int = 1) -> int:
    """A whole number, which may be written 1e4."""
    if not isinstance(value, Real) or not float(value).is_integer() or float(value) < least:
        raise UsageError(f"{name} must be a whole number, at least {least}, not {value!r}")
    return int(value) if isinstance(value, Integral) else int(float(value))


def check_number(name: str, value: object, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not 0 <= float(value) <= most:
        raise UsageError(f"{name} must be a finite number from 0 to {most}, not {value!r}")
    return float(value)


def as_environment(env: str | gym.Env) -> gym.Env:
    if isinstance(env, str):
        return make_environment(env)
    if not isinstance(env, gym.Env):
        raise UsageError(
            "env must be a Gymnasium name or one gymnasium.Env (not a vector of them), "
            f"but it is {env!r}"
        )
    return env


class _Finite(gym.Wrapper):
    """Stops a NaN or an infinity before it reaches the environment or the agent's memory."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        observation, info = self.env.reset(seed=seed, options=options)
        self._check(observation, 0)
        return observation, info

    def step(self, action: int | np.ndarray) -> tuple:
        if not np.isfinite(action).all():
            raise UsageError(_DIVERGED)
        result = self.env.step(action)
        self._check(*result[:2])
        return result

    def _check(self, observation: np.ndarray, reward: SupportsFloat) -> None:
        if not (np.isfinite(observation).all() and math.isfinite(reward)):
            raise UsageError(
                f"the environment gave observation {observation} and reward {reward}; "
                "both must be finite"
            )


class Agent[Draw]:
    """The base of `DQL` and `DDPG`.

    Attributes:
        policy: The networks, as a `torch.nn.Module`.
        episode_rewards: The total reward of each finished training episode.
        episode_lengths: The steps in each.
    """

    _kind: ClassVar[str]  # in a saved file

    def __init__(
        self,
        env: str | gym.Env,
        own_settings: State,
        model: Model,
        clock: Clock,
        hidden: int,
        gamma: float,
        learning_rate: float | None,
        optimizer: MakeOptimizer | None,
        seed: int | None,
        device: torch.device | str,
    ) -> None:
        for name, value, known in ("model", model, Model), ("clock", clock, Clock):
            if value not in get_args(known):
                raise unknown(name, str(value), get_args(known))
        if learning_rate is not None and optimizer is not None:
            raise UsageError("learning_rate is for the default Adam; give optimizer its own rate")
        rate = _LEARNING_RATE if learning_rate is None else learning_rate
        self.seed = secrets.randbits(32) if seed is None else check_count("seed", seed, least=0)
        self.device = choose_device(str(device))
        self._settings: State = own_settings | {
            "model": model,
            "clock": clock,
            "hidden": check_count("hidden", hidden),
            "gamma": check_number("gamma", gamma, most=1),
            "learning_rate": check_number("learning_rate", rate),
            "seed": self.seed,
        }

        self._take_environment(env, as_environment(env))
        self._observations = observation_size(self._env)
        self._action_space = self._env.action_space
        self._horizon = self._time_limit or 1
        if clock == "ramp" and self._time_limit is None:
            raise UsageError("the ramp clock needs a time limit; add gymnasium.wrappers.TimeLimit")

        self._algorithm = self._make_algorithm()
        architecture = Architecture(
            self._observations, self._settings["hidden"], model, clock, self._horizon
        )
        self.policy = seeded(lambda: self._make_policy(architecture), self.seed).to(self.device)
        capacity, width = self._algorithm.capacity, self._algorithm.action_width
        self._memory = Memory(1, capacity, self._observations, width, self.device)
        self._take_optimizer(optimizer)

        self.episode_rewards: list[float] = []
        self.episode_lengths: list[int] = []
        self._next_episode = 0
        self._counted: np.ndarray | None = None  # the time steps, for a caller who keeps no state
        self._rng = random_stream(self.seed, "predict")

    def _make_algorithm(self) -> Algorithm[Draw]:
        raise NotImplementedError

    def _make_policy(self, architecture: Architecture) -> Policy:
        raise NotImplementedError

    @property
    def num_timesteps(self) -> int:
        """The steps that it has trained for, in all."""
        return self._memory.stored

    def learn(self, total_timesteps: int) -> Self:
        """Train for this many more steps, and return the agent.

        An environment made from a name carries on in mid-episode. One that you passed in starts a
        new episode at each call, as in Stable-Baselines3, since you may have used it in between.
        """
        steps = check_count("total_timesteps", total_timesteps, least=0)
        self._prepare_to_learn()
        self._counted = None
        try:
            with torch.enable_grad():
                for _ in range(steps):
                    self._step()
        except BaseException:
            self._leave_episode()  # it may be half-way through a step
            raise
        if self._name is None:
            self._leave_episode()
        return self

    def predict(
        self,
        observation: ArrayLike,
        state: TimeSteps | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, TimeSteps]:
        """The action, in the environment's units, for one observation or for a batch of them.

        An agent with a clock needs the time step, and counts it: each call is one step. The count
        restarts at the environment's time limit. If episodes can end sooner, say when one starts:
        pass `episode_start`, or pass `state` back at every step but an episode's first.

        Args:
            observation: Of shape (observations,), or (batch, observations).
            state: What the last call returned. Without it the agent keeps the count itself.
            episode_start: Whether the observation, or each of a batch, is its episode's first.
            deterministic: If False, explore: by the present epsilon, or by one step of noise.

        Returns:
            The action or the batch of them, and the state for the next call.
        """
        if isinstance(observation, torch.Tensor):
            observation = observation.detach().cpu().double().numpy()
        given = self._check_observation(observation)
        batch = np.atleast_2d(given)
        times = self._time_steps(len(batch), state, episode_start)

        (actions,) = best_actions(self.policy, [np.column_stack([batch, times]).tolist()])
        if not deterministic:
            for row, action in enumerate(actions):
                (draw,) = self._algorithm.draw(self._rng, self._episodes_begun(), 1, None)
                actions[row] = self._algorithm.explore(action, draw)
        commands = np.array([to_command(self._action_space, action) for action in actions])

        # A caller who passes the state back keeps the count, and starts afresh by passing None.
        self._counted = times + 1 if state is None else None
        return commands if given.ndim == 2 else commands[0], (times + 1,)

    def set_env(self, env: str | gym.Env) -> None:
        """Learn in this environment from now on. It must observe and act as the last one did."""
        made = as_environment(env)
        if observation_size(made) != self._observations or made.action_space != self._action_space:
            raise UsageError(
                f"this agent observes {self._observations} numbers and acts in "
                f"{self._action_space}, not {made.observation_space} and {made.action_space}"
            )
        self._leave_episode()
        self._take_environment(env, made)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, weights, optimiser state and memory to this very path."""
        optimizers = [optimizer.state_dict() for optimizer in self._loop.optimizers]
        contents = {
            "settings": self._settings,
            "name": self._name,
            "observations": self._observations,
            "actions": files.describe_actions(self._action_space),
            "horizon": self._horizon,
            "time_limit": self._time_limit,
            "policy": self.policy.state_dict(),
            "optimizer": self._unclaimed or {"kind": self._optimizer_kind(), "states": optimizers},
            "memory": self._memory.filled().clone(),
            "stored": self._memory.stored,
            "next_episode": self._episodes_begun(),
            "episode_rewards": self.episode_rewards,
            "episode_lengths": self.episode_lengths,
        }
        files.write(path, self._kind, contents)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        env: str | gym.Env | None = None,
        *,
        optimizer: MakeOptimizer | None = None,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Open a saved agent. It predicts as it did, and learns on from a new episode.

        The file holds no code. So to learn on, pass `env` unless the agent was built from a name,
        and `optimizer` if it had one. An optimiser of the same kind takes up the saved state, its
        rate included; one of another kind starts afresh.
        """
        saved = files.read(path, cls._kind)
        outline = files.Outline(saved["observations"], saved["actions"])
        limited = gym.wrappers.TimeLimit(outline, saved["horizon"])
        agent = cls(limited, **saved["settings"], device=device)
        agent._name, agent._time_limit = saved["name"], saved["time_limit"]
        if env is not None:
            agent.set_env(env)

        agent.policy.load_state_dict(saved["policy"])
        agent._memory.stored = saved["stored"]
        agent._memory.filled().copy_(saved["memory"])
        agent._next_episode = saved["next_episode"]
        agent.episode_rewards = saved["episode_rewards"]
        agent.episode_lengths = saved["episode_lengths"]

        agent._take_optimizer(optimizer)
        if agent._optimizer_kind() == saved["optimizer"]["kind"]:
            for own, state in zip(
                agent._loop.optimizers, saved["optimizer"]["states"], strict=True
            ):
                own.load_state_dict(state)
        elif optimizer is None:
            agent._unclaimed = saved["optimizer"]
        return agent

    def _take_environment(self, given: str | gym.Env, made: gym.Env) -> None:
        self._name = given if isinstance(given, str) else None
        self._env = made
        self._time_limit = time_limit(made)

    def _take_optimizer(self, make: MakeOptimizer | None) -> None:
        optimizers: list[Minimiser] = []
        for network in self.policy.children():
            if make is None:
                optimizers.append(Adam(network.parameters(), self._settings["learning_rate"]))
            else:
                optimizers.append(TorchOptimizer(make, network.parameters()))
        self._loop = Loop(self._algorithm, self.policy, optimizers, self._memory, players=[])
        self._unclaimed: State | None = None  # the state of an optimiser that `load` was not given

    def _optimizer_kind(self) -> str:
        first = self._loop.optimizers[0]
        return first.kind() if isinstance(first, TorchOptimizer) else "default"

    def _prepare_to_learn(self) -> None:
        if self._unclaimed:
            raise UsageError(
                f"this agent learned with {self._unclaimed['kind']}; "
                "to carry on, pass that as load(path, optimizer=...)"
            )
        if isinstance(self._env.unwrapped, files.Outline):
            if self._name is None:
                raise UsageError("this agent has no environment; use load(path, env) or set_env")
            self.set_env(self._name)
        if not self._loop.players:
            env = _Finite(self._env)
            player = Player(self._algorithm, env, self.seed, _LOOKAHEAD, self._next_episode)
            self._loop.players = [player]

    def _step(self) -> None:
        losses, ended = self._loop.step()
        for episode in ended.values():
            self.episode_rewards.append(episode.total)
            self.episode_lengths.append(len(episode.actions))
        if losses and not math.isfinite(losses[-1].item()):
            raise UsageError(_DIVERGED)

    def _episodes_begun(self) -> int:
        if not self._loop.players:
            return self._next_episode
        (player,) = self._loop.players
        return player.number + 1 if player.episode.actions else player.number

    def _leave_episode(self) -> None:
        self._next_episode = self._episodes_begun()
        self._loop.players = []

    def _check_observation(self, observation: ArrayLike) -> np.ndarray:
        size = self._observations
        wanted = f"an observation has shape ({size},), and a batch of them (batch, {size})"
        try:
            values = np.asarray(observation, np.float64)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{wanted}; note that reset() returns (observation, info)") from error
        if values.ndim not in (1, 2) or values.shape[-1] != size or not values.size:
            raise UsageError(f"{wanted}, not {values.shape}")
        if not np.isfinite(values).all():
            raise UsageError("the observation holds a NaN or an infinity")
        return values

    def _time_steps(
        self, batch: int, state: TimeSteps | None, episode_start: ArrayLike | None
    ) -> np.ndarray:
        if state is not None:
            times = np.ravel(state)
            if len(times) != batch:
                raise UsageError(f"state is for {len(times)} observations, not {batch}")
        elif self._counted is not None and len(self._counted) == batch:
            times = self._counted
            if episode_start is None:
                self._warn_if_starts_are_hidden()
        else:
            times = np.zeros(batch, np.int64)

        if episode_start is not None:
            starts = np.ravel(episode_start)
            if len(starts) not in (1, batch):
                raise UsageError(f"episode_start has {len(starts)} values for {batch} observations")
            times = np.where(starts, 0, times)
        return times % self._time_limit if self._time_limit else times

    def _warn_if_starts_are_hidden(self) -> None:
        if self._settings["clock"] == "none":
            return
        if min(self.episode_lengths, default=self._time_limit) != self._time_limit:
            warnings.warn(
                "this agent has a clock, and cannot see when an episode ends early; "
                "pass episode_start to predict",
                stacklevel=4,
            )
