"""Kappel Eq. 1-12: the cascade as sampling from a hierarchy of Gaussian priors."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch

from cllib.book.claims import Claim, Evidence, Measure, Runs
from cllib.book.plans import Chapter
from cllib.ideas.cascade import Cascade
from cllib.ideas.diffusion import Chain
from cllib.runs.experiment import (
    Arrays,
    Count,
    Experiment,
    Logs,
    Plan,
    Positive,
    Run,
    validated,
)
from cllib.runs.results import Result
from cllib.training.progress import Progress
from cllib.training.seeds import draw

OBSERVED = 2.0  # the one datum: D ~ N(theta, 1), theta ~ N(Gamma, 1), Gamma ~ N(0, 1)
TEMPERATURES, RATE_RATIOS = (0.5, 1.0, 2.0), (0.1, 1.0, 10.0)
BLOCK = 100  # steps whose noise is drawn at once


@validated
class Langevin(Experiment):
    """Many independent copies of Eq. 6. With `noise="weight"` only theta is shaken, like SGD."""

    name = "langevin"

    temperature: Positive = 1.0
    rate_ratio: Positive = 1.0  # nu_Gamma / nu_theta
    noise: Literal["both", "weight"] = "both"
    chains: Count = 4000
    duration: Positive = 10.0  # in units of the slower variable's time
    dt: Positive = 0.01  # in units of the faster one's

    def __post_init__(self) -> None:
        if self.dt * (3 + self.temperature) >= 1:
            raise ValueError(f"dt must be below {1 / (3 + self.temperature):.3g} to be stable")

    def steps(self) -> float:
        return self.duration / self.dt * max(self.rate_ratio, 1 / self.rate_ratio)

    def train(self, seeds: Sequence[int], progress: Progress, device: torch.device) -> Logs:
        heat, fastest = self.temperature, max(1, self.rate_ratio)
        rates = torch.tensor([1, self.rate_ratio], device=device)[:, None] * self.dt / fastest
        shake = (2 * rates * torch.tensor([[heat], [self.noise == "both"]], device=device)).sqrt()
        state = torch.zeros(len(seeds), 2, self.chains, device=device)
        theta, gamma = state.unbind(1)
        shape = BLOCK, 2, self.chains
        for block in progress.steps(max(1, round(self.steps() / BLOCK)), state=state):
            noise = draw(
                seeds, lambda r: r.standard_normal(shape, np.float32), "noise", block, device=device
            )
            for kick in noise.unbind(1):
                drift = torch.stack(
                    [OBSERVED - theta + heat * (gamma - theta), theta - 2 * gamma], 1
                )
                state += rates * drift + shake * kick
                progress.record((theta - OBSERVED).square().mean(1) / 2)
        centred = state - state.mean(2, keepdim=True)
        covariance = centred @ centred.mT / max(1, self.chains - 1)
        return {"mean": state.mean(2), "covariance": covariance, "samples": state[..., :300]}

    def miniature(self) -> Langevin:
        return self.changed(chains=5, duration=self.duration * 2 * BLOCK / self.steps())

    def headline(self, logs: Arrays) -> tuple[str, np.ndarray]:
        return "mean of theta", logs["mean"][:, 0]


def posterior(temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of (theta, Gamma) under Eq. 8."""
    covariance = np.linalg.inv(np.array([[1 + 1 / temperature, -1], [-1, 2]]))
    return covariance @ [OBSERVED / temperature, 0], covariance


def divergence(run: Result[Langevin]) -> np.ndarray:
    """KL divergence, in nats, from Eq. 8 to the Gaussian that fits each seed's samples."""
    mean, covariance = posterior(run.experiment.temperature)
    precision, offset = np.linalg.inv(covariance), run["mean"] - mean
    ratio = precision @ run["covariance"]
    shift = np.einsum("si,ij,sj->s", offset, precision, offset)
    return (np.trace(ratio, axis1=1, axis2=2) + shift - 2 - np.linalg.slogdet(ratio)[1]) / 2


def fokker_planck_residual() -> object:
    """dp/dt for Eq. 8 under Eq. 6, for any likelihood, priors, rates and temperature."""
    import sympy as sp

    theta, gamma = sp.symbols("theta Gamma", real=True)
    nu_theta, nu_gamma, heat = sp.symbols("nu_theta nu_Gamma T", positive=True)
    likelihood = sp.Function("L")(theta)  # log p(D | theta)
    prior, top = sp.Function("P")(theta, gamma), sp.Function("H")(gamma)  # log priors
    p = sp.exp(likelihood / heat + prior + top)

    drift_theta = nu_theta * (likelihood + heat * prior).diff(theta)
    drift_gamma = nu_gamma * (prior + top).diff(gamma)
    current_theta = drift_theta * p - (nu_theta * heat * p).diff(theta)
    current_gamma = drift_gamma * p - (nu_gamma * p).diff(gamma)
    return sp.simplify(-current_theta.diff(theta) - current_gamma.diff(gamma))


def impulse_response(steps: int, depth: int, coupling: float, exact: bool = False) -> np.ndarray:
    """Every level (steps + 1, depth + 1) after the weight jumps from 0 to 1."""
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    cascade = Cascade(torch.optim.SGD([weight]), depth, coupling, exact=exact)
    cascade.reset()
    weight.data += 1
    history = []
    for _ in range(steps + 1):
        history.append([level.item() for level in (weight, *cascade.levels(weight))])
        cascade.step()
    return np.array(history)


def gaussian_drift_error(depth: int = 5, coupling: float = 1 / 8, ratio: float = 2.0) -> float:
    """The largest gap between Eq. 1 and Eq. 6's drift with variances 1/g and rates nu = 1/C."""
    k = torch.arange(depth + 1, dtype=torch.float64)

    def log_prior(u: torch.Tensor) -> torch.Tensor:
        return (
            torch.distributions.Normal(u[1:], (coupling * ratio ** -k[:-1]) ** -0.5)
            .log_prob(u[:-1])
            .sum()
        )

    drift = ratio ** -k[:, None] * torch.autograd.functional.hessian(log_prior, k)
    return float(np.abs(drift.numpy() - Chain(depth, coupling, ratio).matrix()).max())


def printed_drift_error(coupling: float = 1 / 8, ratio: float = 2.0) -> float:
    """The largest gap between Eq. 1 and Eq. 12 as printed, in their factors of w, u_1 and u_2."""
    capacity, g_01, g_12 = ratio, coupling, coupling / ratio
    printed = capacity * np.array([g_01, g_12 - g_01, -g_12])
    return float(np.abs(printed - Chain(2, coupling, ratio).matrix()[1]).max())


def elastic_error(importances: Sequence[float], steps: int = 20) -> float:
    """The largest gap between EWC and a cascade of one level, frozen by a huge capacity.

    As in the paper, all weights share one coupling. It is their mean importance.
    """
    fisher = torch.tensor(importances, dtype=torch.float64)
    weights = torch.ones_like(fisher, requires_grad=True)
    cascade = Cascade(torch.optim.SGD([weights]), 1, fisher.mean().item(), 1e12, exact=True)
    elastic = torch.full_like(fisher, 3.0, requires_grad=True)  # pushed from its anchor, 1, to 3
    cascade.reset()
    weights.data += 2
    for _ in range(steps):
        elastic.data -= torch.autograd.grad((fisher * (elastic - 1) ** 2).sum() / 2, elastic)[0]
        cascade.step()
    return (weights - elastic).abs().max().item()


def plan(seeds: int, chains: int, dt: float) -> Plan:
    runs = {
        f"both.{i}.{j}": Run(Langevin(heat, ratio, chains=chains, dt=dt), seeds)
        for i, heat in enumerate(TEMPERATURES)
        for j, ratio in enumerate(RATE_RATIOS)
    }
    return runs | {"weight": Run(Langevin(1, 0.1, "weight", chains, dt=dt), seeds)}


def _stationary(runs: Runs) -> Evidence:
    names = [f"both.{i}.{j}" for i in range(len(TEMPERATURES)) for j in range(len(RATE_RATIOS))]
    worst = np.max([divergence(runs[name]) for name in names], axis=0)
    residual = np.array(float(fokker_planck_residual() != 0))
    measures = [
        Measure(
            "KL divergence of the samples from the posterior, worst of 9 settings, in nats",
            worst,
            below=0.01,
        ),
        Measure(
            "terms of the Fokker-Planck equation that do not cancel",
            residual,
            below=0.5,
            exact=True,
        ),
    ]
    return Evidence(
        measures,
        f"In nine settings the samples lie within {worst.mean():.1g} nats of the posterior.",
    )


def _same_dynamics(runs: Runs) -> Evidence:
    what = "largest gap between the cascade's flow and the sampler's drift"
    printed, corrected = printed_drift_error(), gaussian_drift_error()
    return Evidence(
        [
            Measure(f"{what}, as printed", np.array(printed), below=1e-9, exact=True),
            Measure(f"{what}, with our two corrections", np.array(corrected), exact=True),
            Measure(
                "KL divergence from the posterior with noise on the weight alone, in nats",
                divergence(runs["weight"]),
            ),
        ],
        f"As printed, Eq. 12 is off by {printed:.2g}; with one sign flipped and one rate inverted, "
        f"it is off by {round(corrected, 9):g}.",
    )


def _elastic(runs: Runs) -> Evidence:
    what = "largest gap between the weights under EWC and under one frozen level"
    equal, unequal = elastic_error([0.05] * 3), elastic_error([0.01, 0.05, 0.1])
    return Evidence(
        [
            Measure(f"{what}, if all matter equally", np.array(equal), below=1e-9, exact=True),
            Measure(f"{what}, if they differ tenfold", np.array(unequal), exact=True),
        ],
        f"One frozen level differs from EWC by {round(equal, 9):g} if all weights matter equally, "
        f"and by {unequal / 2:.0%} of a weight's change if their importance varies tenfold.",
    )


CHAPTER = Chapter(
    "cascade_bayes_proof",
    {"quick": lambda: plan(2, 1000, 0.04), "paper": lambda: plan(5, 4000, 0.01)},
    [
        Claim(
            "K1",
            "Kappel Eq. 8",
            "Noisy learning of weights and their priors (Eq. 6) samples their posterior (Eq. 8).",
            _stationary,
        ),
        Claim(
            "K2",
            "Kappel Eq. 9-12",
            "With Gaussian priors, sampling the posterior (Eq. 6) is the memory cascade (Eq. 1).",
            _same_dynamics,
            revised="It now tests the equation as printed, and shows our corrections beside it.",
        ),
        Claim(
            "K12",
            "Kappel abstract",
            "Elastic weight consolidation (EWC) is a close relative of the cascade.",
            _elastic,
            revised="It now uses the paper's single coupling, and not one for each weight.",
        ),
    ],
)
