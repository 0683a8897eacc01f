"""Networks that train freely, and are tested with slow copies of their weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, Self

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn, get_swa_multi_avg_fn

from cllib.baselines import SGD
from cllib.book.chapters.control import Arena, PolicyGradient
from cllib.continual.feed import Feed, Layout
from cllib.continual.method import Method, method
from cllib.continual.trial import Trial, test
from cllib.ideas.cascade import Cascade, hyperbolic_schedule
from cllib.runs.experiment import Count, Logs, Positive, validated
from cllib.training.progress import Part, Progress, State, restore, save

DEPTH = 6
# The copies are numbered: the cascade's levels, then as many moving averages, then the plain mean.
KINDS = {"level": range(DEPTH), "average": range(DEPTH, 2 * DEPTH), "mean": [2 * DEPTH]}
COPIES = 2 * DEPTH + 1
TESTED_EVERY = 5  # tasks


def spans(coupling: float) -> list[float]:
    """The steps that each level takes to follow the one before, and each average its weight."""
    return [2 * 4**level / coupling for level in range(DEPTH)]


class SlowCopies:
    """Some weights as a cascade without a pull remembers them, and as PyTorch's averages do."""

    def __init__(self, weights: Iterable[Tensor], coupling: float) -> None:
        self.weights = list(weights)
        # Another optimiser trains the weights, so this one stands still.
        self.cascade = Cascade(torch.optim.SGD(self.weights, lr=0), DEPTH, coupling, pull="none")
        self.cascade.reset()
        self.rules = [get_ema_multi_avg_fn(1 - 1 / span) for span in spans(coupling)]
        self.rules.append(get_swa_multi_avg_fn())
        self.averages = [[w.detach().clone() for w in self.weights] for _ in self.rules]

    def update(self) -> None:
        values = [weight.detach() for weight in self.weights]
        for rule, average in zip(self.rules, self.averages, strict=True):
            rule(average, values, self.cascade.steps)
        self.cascade.step()

    @contextmanager
    def lend(self, copy: int) -> Iterator[None]:
        is_level = copy in KINDS["level"]
        with self.cascade.at_level(copy + 1 if is_level else 0):  # which restores the weights
            if not is_level:
                for weight, average in zip(self.weights, self.averages[copy - DEPTH], strict=True):
                    weight.detach().copy_(average)
            yield

    def state_dict(self) -> State:
        return save(self._parts())

    def load_state_dict(self, state: State) -> None:
        restore(self._parts(), state)

    def _parts(self) -> dict[str, Part]:
        return {"cascade": self.cascade, "averages": [w for each in self.averages for w in each]}


@method
class CopiedSGD(SGD):
    name = "copied_sgd"

    coupling: Positive = 0.04

    def start(self, layout: Layout, seeds: Sequence[int], device: torch.device) -> None:
        super().start(layout, seeds, device)
        self.copies_ = SlowCopies(self.network_.parameters(), self.coupling)

    def learn(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        error = super().learn(x, y, step)
        self.copies_.update()
        return error

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"copies": self.copies_}

    def miniature(self) -> Self:
        return super().miniature().changed(coupling=0.5)


@validated
class GrowingTrial(Trial):
    """After every fifth task it logs `so_far` (seeds, test), the mean accuracy on those learned.

    For `CopiedSGD` it logs the same of each slow copy too, as `copies` (seeds, copy, test).
    """

    name = "growing_trial"

    def empty_log(self, feed: Feed, learner: Method) -> dict[str, Tensor]:
        seeds, tests = len(feed.seeds), math.ceil(feed.stream.tasks / TESTED_EVERY)
        log = super().empty_log(feed, learner) | {"so_far": torch.zeros(seeds, tests)}
        if isinstance(learner, CopiedSGD):
            log["copies"] = torch.zeros(seeds, COPIES, tests)
        return log

    def after_visit(self, feed: Feed, learner: Method, log: dict[str, Tensor], visit: int) -> None:
        super().after_visit(feed, learner, log, visit)
        learned = visit + 1
        if learned % TESTED_EVERY and learned != feed.stream.tasks:
            return

        def so_far() -> Tensor:
            accuracies = [test(learner, feed, task, self.thinning) for task in range(learned)]
            return torch.stack(accuracies).mean(0)

        log["so_far"][:, visit // TESTED_EVERY] = so_far()
        if isinstance(learner, CopiedSGD):
            for copy in range(COPIES):
                with learner.copies_.lend(copy):
                    log["copies"][:, copy, visit // TESTED_EVERY] = so_far()


@validated
class CopiedAgent(PolicyGradient):
    """It logs `copies` (seeds, copy, test): the reward of each slow copy of the actor.

    With a `period`, in episodes, the rate decays as in Kappel's Eq. 15.
    """

    name = "copied_agent"

    env: Literal["Pendulum-v1"] = "Pendulum-v1"  # where all seeds' episodes end together
    coupling: Positive = 0.01
    period: Count | None = None

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        arena = Arena(self, self.shifted(seeds), device)
        copies = SlowCopies(arena.loop.policy.acting().parameters(), self.coupling)
        rewards = torch.zeros(len(seeds), COPIES, self.episodes // self.test_every)
        for _ in progress.steps(arena.fraction_done, arena=arena, copies=copies, rewards=rewards):
            if self.period:
                periods = arena.loop.players[0].number // self.period
                arena.set_rate(self.lr * (1 - hyperbolic_schedule(periods)))
            losses, ended = arena.loop.step()
            copies.update()
            for loss in losses:
                progress.record(loss)
            if not ended:
                continue
            played = arena.loop.players[0].number
            for copy in range(COPIES) if played % self.test_every == 0 else ():
                with copies.lend(copy):
                    rewards[:, copy, played // self.test_every - 1] = arena.rewards(list(ended))
            arena.end_episodes(ended)
        return arena.log | {"copies": rewards}

    def miniature(self) -> Self:
        return super().miniature().changed(coupling=0.5, period=self.period and 2)
