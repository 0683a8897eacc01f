# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The cascade as Bayesian inference
#
# > **In short.** The paper's theorem holds, and more generally than it says: it needs no separation of time
# > scales. With two slips corrected, Gaussian priors turn it into the memory cascade. But the theorem needs
# > noise on every level, and SGD shakes only the weight, so a trained cascade follows the same drift without
# > sampling the same posterior.
#
# A weight is one number, so when a new task changes it, its old value is gone. What if each weight kept a
# memory of its past, and was drawn back towards it?
#
# A memory [cascade](../book/glossary.md#cascade) ties each weight $w = u_0$ to a chain of hidden values $u_1, u_2, \ldots$,
# its *levels*. Picture a row of ever larger tanks, joined by ever thinner pipes. Learning pours water into
# the first tank, and it slowly seeps into the others.
#
# [Kappel, Negri and Tetzlaff (2021)](../book/bibliography.md) take this from Benna and Fusi's model of the synapse, and ask what
# it *computes*. This chapter covers their Fig. 1 and 4 and Eq. 1-12. The [next](permuted_mnist.ipynb) tries
# it on a network.
#
# ## The experiment in small
#
# Tank $k$ has the capacity $C_k$, and the pipe to the next has the width $g_{k,k+1}$. Water flows through a
# pipe in proportion to the difference in level. That is the paper's Eq. 1:
#
# $$
# C_k \dot u_k = g_{k-1,k} (u_{k-1} - u_k) + g_{k,k+1} (u_{k+1} - u_k)
# $$
#
# The weight obeys the same law, with the gradient of the data's loss in place of a level before it.
#
# We take $C_k = 2^k$ and $g_{k,k+1} = g\, 2^{-k}$, where $g$ is the [coupling](../book/glossary.md#coupling). Then we kick the
# weight from 0 to 1, as if it had learned something, and let it go.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch

from cllib import Cascade


def kick(steps, depth=9, coupling=1 / 8):
    """The weight and every level, after each step."""
    capacities = 2.0 ** np.arange(depth + 1)
    pipes = coupling * 2.0 ** -np.arange(depth)
    u, history = np.zeros(depth + 1), []
    u[0] = 1
    for _ in range(steps):
        flow = pipes * (u[:-1] - u[1:])  # from each tank to the next
        u[:-1] -= flow / capacities[:-1]
        u[1:] += flow / capacities[1:]
        history.append(u.copy())
    return np.array(history)


# %% mystnb={"image": {"alt": "On logarithmic axes the weight falls along a straight line of slope minus one half. Each level rises until it meets the weight. With one fixed anchor it falls far faster."}}
levels = kick(10_000)
t = np.arange(1, len(levels) + 1)

figure, ax = plt.subplots(figsize=(6.5, 3.4), layout="constrained")
ax.loglog(t, levels[:, 0], color="tab:red", label="the weight")
ax.loglog(t, levels[:, 1:], color="tab:blue", linewidth=0.7)[0].set_label("hidden levels")
ax.loglog(t, 2 / np.sqrt(t), "--", color="grey", label=r"$\propto 1 / \sqrt{t}$")
ax.loglog(t, (7 / 8) ** t, ":", color="grey", label="one pipe to a fixed anchor")
ax.set(xlabel="steps since the kick", ylabel="value", ylim=(2e-3, 2))
ax.legend()
plt.show()

slope = np.log(levels[-1, 0] / levels[99, 0]) / np.log(t[-1] / t[99])
print(f"slope from step 100 on: {slope:.3f}")

# %% [markdown]
# Each level rises until it meets the weight, and then they fall together. A straight line on these axes is a
# *power law*, here $1 / \sqrt t$. It keeps a trace of the kick far longer than the exponential that one pipe to
# a fixed value gives.
#
# Why a square root? Each level is four times slower than the last and holds twice as much. By time $t$ the kick
# has spread over the first $\log_4 t$ levels, whose total capacity is about $\sqrt t$. Nothing leaks, so the
# weight keeps about $1 / \sqrt t$ of it.
#
# The library's `Cascade` wraps any optimiser, and does the same to every weight after each step.

# %%
weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
cascade = Cascade(torch.optim.SGD([weight]), depth=9, coupling=1 / 8, exact=True)
cascade.reset()  # all levels start at the weight's value, 0
weight.data += 1
for _ in range(100):
    cascade.step()
print("agrees with the library:", np.isclose(weight.item(), kick(100)[-1, 0]))

# %% [markdown]
# ## Depth and coupling
#
# The sliders below change the number of levels and the coupling. A shallow cascade fills up and then stops
# decaying. A weaker coupling delays everything by the same factor.

# %% tags=["parameters", "hide-cell"]
# These settings are for the last section, "Rerun it yourself".
profile = "quick"  # or "paper"
seeds = None  # the profile's own number
parameters = {}  # settings to change, such as {"chains": 5000}
fresh = False  # retrain even what is stored
device = "auto"  # or "cpu", "cuda"
prepared = None  # set by `cllib run`, in place of all the above

# %% tags=["hide-cell"]
from matplotlib.patches import Ellipse

from cllib.book import interactive
from cllib.book.chapters import cascade_bayes_proof as proof
from cllib.book.figures import BLUE, GREEN, GREY, ORANGE, RED, diagram
from cllib.book.study import Study, say, source

study = Study("cascade_bayes_proof", profile, seeds, parameters, fresh, device, prepared)


def draw_samples(ax, run, colour=BLUE):
    mean, covariance = proof.posterior(run.experiment.temperature)
    angle = np.linspace(0, 2 * np.pi, 100)
    circle = np.linalg.cholesky(covariance) @ [np.cos(angle), np.sin(angle)]
    ax.scatter(*run["samples"][0], s=4, color=colour, alpha=0.6, label="samples")
    for radius in (1, 2):
        label = f"posterior, {radius} standard deviation(s)"
        ax.plot(*(mean[:, None] + radius * circle), color="black", linewidth=0.8, label=label)
    ax.set(xlabel=r"$\theta$", ylabel=r"$\Gamma$")


# %% tags=["hide-input"]
interactive.cascade_flow(depths=(1, 2, 3, 5, 7, 9), couplings=(0.001, 0.008, 0.03, 0.125))

# %% [markdown]
# ## A chain of priors
#
# In Bayesian terms, a *prior* is what we believe about a weight before we see the data. The *likelihood* says
# how well a weight explains the data. Their product is the *posterior*: what we should believe afterwards.
#
# The paper's idea is that each level of a cascade is the centre of a prior on the level before. After task A
# the prior remembers A's weights, and should steer the learning of task B to weights that suit both.

# %% tags=["hide-input"]
figure, axes = plt.subplot_mosaic("AC;BC", figsize=(8, 3.2), width_ratios=(5, 3))
symbols = ["$D$", "$w$", "$u_1$", "$u_2$", "$u_3$"]
nodes = {str(k): (k, 0, s, [GREEN, ORANGE, BLUE][min(k, 2)]) for k, s in enumerate(symbols)}
pipes = [(str(k + 1), str(k + 2), f"$g_{{{k},{k + 1}}}$", "<->") for k in range(3)]
diagram(
    axes["A"], nodes, [("0", "1", "gradient", "->"), *pipes], "A. A chain of ever slower variables"
)
causes = [(str(k + 1), str(k), "prior" if k else "predicts", "->") for k in range(4)]
diagram(axes["B"], nodes, causes, "B. The same chain as a hierarchy of priors")
ax = axes["C"]
for centre, angle, colour, name in (
    ((-0.9, 0), 35, BLUE, "task A"),
    ((0.9, 0), -35, RED, "task B"),
):
    ax.add_patch(Ellipse(centre, 3, 0.9, angle=angle, color=colour, alpha=0.25))
    ax.text(1.7 * centre[0], -1.2, f"good for\n{name}", ha="center", va="top", color=colour)
for end, name, place in (
    ((0, 0.62), "with the prior", (0, 1.1)),
    ((1.3, -0.3), "without", (0.1, -0.55)),
):
    ax.annotate("", end, (-0.9, 0), arrowprops={"arrowstyle": "->", "color": GREY})
    ax.text(*place, name, ha="center")
ax.set(xlim=(-2.4, 2.4), ylim=(-2, 1.5), title="C. The hope, in weight space")
ax.set_axis_off()
study.show(
    figure,
    "fig1",
    "After Kappel's Fig. 1. Each level is pulled by its neighbours (A), which is to say that each is the mean of a prior on the one before (B). The prior should steer learning of task B to weights that still suit task A (C).",
)

# %% [markdown]
# ## The theorem
#
# The paper proves this for one link of the chain. Call the data $D$ and the weights $\theta$. The weights have a
# prior with parameters $\Gamma$, which have a prior of their own.

# %% tags=["hide-input"]
figure, ax = plt.subplots(figsize=(6, 1.1))
nodes = {
    "g": (0, 0, "$\\Gamma$\nprior's parameters", BLUE),
    "w": (1, 0, "$\\theta$\nweights", ORANGE),
    "d": (1.9, 0, "$D$\ndata", GREEN),
}
arrows = [
    ("g", "w", "   $p(\\theta \\mid \\Gamma)$", "->"),
    ("w", "d", "$p(D \\mid \\theta)$", "->"),
]
diagram(ax, nodes, arrows)
study.show(
    figure, "fig4", "After Kappel's Fig. 4: the Bayesian network of one level of the hierarchy."
)

# %% [markdown]
# Let both climb their log probability, at the rates $\nu_\theta$ and $\nu_\Gamma$, while random kicks $dW$ shake
# them. The *temperature* $T$ sets how hard the weights are shaken. This is the paper's Eq. 6:
#
# $$
# \begin{aligned}
# d\theta &= \nu_\theta\, \partial_\theta [\log p(D \mid \theta) + T \log p(\theta \mid \Gamma)]\, dt \\
#   &\quad + \sqrt{2 \nu_\theta T}\, dW \\
# d\Gamma &= \nu_\Gamma\, \partial_\Gamma [\log p(\theta \mid \Gamma) + \log p(\Gamma)]\, dt \\
#   &\quad + \sqrt{2 \nu_\Gamma}\, dW'
# \end{aligned}
# $$
#
# They never come to rest, but the share of time that they spend at each place settles down. The paper
# [claims](../book/glossary.md#claim) (we call it K1) that this *stationary distribution* is its Eq. 8, which at $T = 1$ is the
# posterior:
#
# $$
# p^* \propto p(D \mid \theta)^{1/T}\, p(\theta \mid \Gamma)\, p(\Gamma)
# $$
#
# To see why, picture a cloud of many copies of the system, with the density $p$. The climbing, or *drift*,
# carries the cloud uphill, and the noise spreads it out. Each drift in Eq. 6 is that variable's strength of noise,
# $\nu_\theta T$ or $\nu_\Gamma$, times the slope of $\log p^*$. So the net current along $\theta$ is
#
# $$
# J_\theta = \nu_\theta T\, (p\, \partial_\theta \log p^* - \partial_\theta p)
# $$
#
# A density changes only where current piles up, which is the *Fokker-Planck equation*. At $p = p^*$ this current
# is zero, and so is $J_\Gamma$. The cloud stays as it is.
#
# Each current vanishes *by itself*, so the ratio of the two rates never enters. The paper assumes that $\Gamma$ is
# much slower than $\theta$, and need not. The appendix has SymPy check this, for any likelihood and any priors.
#
# ### A numerical check
#
# With unit Gaussians throughout and one observation, $p^*$ is a Gaussian that we know exactly. We run many copies
# of Eq. 6 at three temperatures, with the prior ten times slower than the weight, as fast, and ten times faster.


# %% tags=["hide-input"]
@study.figure(
    "samples",
    "Samples of Eq. 6 (dots, one seed) and the paper's Eq. 8 at one and two standard deviations (lines).",
    "one Gaussian observation",
)
def samples(runs):
    figure, axes = plt.subplots(3, 3, figsize=(7, 5.6), sharex=True, sharey=True)
    for (i, j), ax in np.ndenumerate(axes):
        run = runs[f"both.{i}.{j}"]
        heat, ratio = run.experiment.temperature, run.experiment.rate_ratio
        draw_samples(ax, run)
        ax.set_title(rf"$T$ = {heat:g},  $\nu_\Gamma / \nu_\theta$ = {ratio:g}")
        ax.label_outer()
    return figure


@study.table(
    "The KL divergence between the samples and Eq. 8, in nats. It is 0 if they are the same."
)
def divergences(runs):
    rows = [
        (heat, *(f"{proof.divergence(runs[f'both.{i}.{j}']).mean():.4f}" for j in range(3)))
        for i, heat in enumerate(proof.TEMPERATURES)
    ]
    return ("Temperature", *(f"Rate ratio {ratio:g}" for ratio in proof.RATE_RATIOS)), rows


# %% [markdown]
# The samples fit in all nine cases. What remains is the error of a finite sample and a finite time step.

# %% tags=["hide-input"]
study.verdict("K1")

# %% [markdown]
# ## From priors to pipes
#
# The second claim is that with Gaussian priors, Eq. 6 is the cascade (K2).
#
# Make each level the mean of a Gaussian prior on the one before, $u_{k} \sim \mathcal N(u_{k+1}, 1 / g_{k,k+1})$.
# Level 1 appears in two of these, and the slope of their logarithms is
#
# $$
# g_{0,1} (w - u_1) + g_{1,2} (u_2 - u_1)
# $$
#
# Multiplied by a rate $\nu = 1 / C_1$, that is Eq. 1. A narrow prior is a wide pipe.
#
# The paper's Eq. 9-12 have the second term with the opposite sign, which would push level 1 *away* from level 2,
# and they set $\nu = C_1$. Both are slips. With them corrected, the drift that autograd finds and the library's
# cascade are the same matrix. The verdict below is on the equations as printed, and shows both.
#
# The noise is a real gap, though. The paper says that the randomness of SGD's batches supplies it, but that enters
# only at the weight. Here is the same system with the noise on $\Gamma$ removed.


# %% tags=["hide-input"]
@study.figure(
    "noise",
    "Samples (dots) and the paper's Eq. 8 (lines), with and without noise on the hidden level.",
    "one Gaussian observation",
)
def noise(runs):
    figure, axes = plt.subplots(1, 2, figsize=(6.5, 2.9), sharex=True, sharey=True)
    draw_samples(axes[0], runs["both.1.0"])
    draw_samples(axes[1], runs["weight"], RED)
    axes[0].set_title("Noise on both levels, as in the theorem")
    axes[1].set_title("Noise on the weight alone")
    return figure


@study.passage
def variance(runs):
    found, exact = runs["weight"]["covariance"][:, 1, 1].mean(), proof.posterior(1)[1][1, 1]
    say(f"""
        Here $T = 1$, and the hidden level is ten times slower than the weight. Without noise of its own it
        finds the posterior's mean but not its spread: its variance is {found:.3f}, against the posterior's
        {exact:.3f}. A real cascade is best read as finding the posterior's *mode*, its most likely point.
    """)


# %% tags=["hide-input"]
study.verdict("K2")

# %% [markdown]
# ## Elastic weight consolidation
#
# The best-known cure for forgetting is elastic weight consolidation, or [EWC](../book/glossary.md#ewc). When a task ends, it saves
# each weight's value $w^*$, and adds the penalty $\tfrac12 F (w - w^*)^2$ to the loss. The *Fisher information* $F$
# measures how much that weight mattered to the task. The paper calls EWC a close relative of the cascade (K12).
#
# It is. Let $C_1$ grow without bound. Level 1 then freezes at its starting value $w^*$, and the weight feels the
# pull $g\,(w^* - w)$. That is the pull of EWC's penalty, with the coupling in the place of $F$.
#
# That is EWC exactly only if all weights matter equally. What EWC adds is a different $F$ for each weight,
# so that the important ones are held and the rest are free. The cascade holds all weights alike, and
# [Permuted MNIST](permuted_mnist.ipynb) shows what that costs.

# %% tags=["hide-input"]
study.verdict("K12")

# %% [markdown]
# ## Exercises
#
# **1.** Where does the weight end up after the kick, with $N$ hidden levels?
#
# <details><summary>Solution</summary>
#
# Eq. 1 conserves the water, $\sum_k C_k u_k$, which starts at 1. In the end all levels are equal, so each is
# $1 / \sum_k 2^k = 1 / (2^{N+1} - 1)$.
#
# ```python
# for depth in (1, 2, 3):
#     assert np.allclose(kick(5000, depth)[-1], 1 / (2 ** (depth + 1) - 1))
# ```
#
# </details>
#
# **2.** How many hidden levels take part in a run of 50,000 steps with a coupling of 0.001?
#
# <details><summary>Solution</summary>
#
# Pipe $k$, counted from 0, has the rate $g\, 4^{-k}$, so it matters once $t\, g\, 4^{-k} \gtrsim 1$. That gives
# $k \le \log_4 50 \approx 3$: three or four levels. The rest of a 13-level cascade is a fixed anchor.
#
# ```python
# weight, *hidden = kick(50_000, depth=13, coupling=0.001)[-1]
# assert sum(level > weight / 10 for level in hidden) in (3, 4)
# ```
#
# </details>
#
# ## Appendix: the proof, by SymPy
#
# This function builds the right-hand side of the Fokker-Planck equation for Eq. 8, with unknown functions for the
# likelihood and the priors. All its terms cancel.

# %% tags=["hide-cell"]
source(proof.fokker_planck_residual)
print("what is left:", proof.fokker_planck_residual())

# %% [markdown]
# ## Rerun it yourself
#
# The next cell samples Eq. 6 again, with fewer copies and longer time steps, and draws the figures from your own
# runs. Change `parameters` above, or from a terminal: `cllib run cascade_bayes_proof -p chains 5000`.

# %% tags=["tolerance=0.02/2e-4"]
own = study.rerun()

# %% tags=["remove-cell"]
# For the tests, which compare these early losses with the accepted ones.
study.openings(own, "both.1.0", "weight")
