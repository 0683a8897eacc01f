# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Capacity
#
# > **In short.** At the paper's learning rate the Bundle ends with a far lower loss than an MLP of its
# > size, as claimed. But that is speed and not capacity. With each network's rate tuned, all of them
# > memorise the data completely, and the MLP does so sooner and with fewer parameters.
#
# Before asking what a network forgets, [Cao (2019)](https://arxiv.org/abs/1903.03511) asks how much it can hold. Does a
# [Bundle](../book/glossary.md#bundle), a network of [the last chapter's layers](fiber_bundle_theory.ipynb), store more
# than an [MLP](../book/glossary.md#mlp) with as many parameters?
#
# The test in his Fig. 2 is pure memorisation: 200 random inputs, each paired with a random output, all
# of 16 numbers. There is no pattern to find, so the training loss
#
# $$
# L = \frac{1}{200 \cdot 16} \sum_n \lVert f(x_n) - y_n \rVert^2
# $$
#
# measures storage alone. It is 1 for a network that has stored nothing.
#
# ## The experiment in small
#
# The Bundle is two bundle layers and the MLP two linear layers, with a tanh between. A bundle layer is
# far larger than a linear one, so the MLP gets 323 hidden units against the Bundle's 16.

# %%
import matplotlib.pyplot as plt
import torch
from torch import nn

from cllib import BundleLinear

networks = {
    "Bundle": lambda: nn.Sequential(BundleLinear(16, 16), nn.Tanh(), BundleLinear(16, 16)),
    "MLP": lambda: nn.Sequential(nn.Linear(16, 323), nn.Tanh(), nn.Linear(323, 16)),
}
for name, build in networks.items():
    print(name, sum(p.numel() for p in build().parameters()), "parameters")

# %% [markdown]
# We train in batches of 20, for 50 *epochs*, or passes over the data. We try the paper's learning rate, and
# ten times that.


# %%
def memorise(build, lr, samples=200, epochs=50):
    """The loss on all the pairs, after each epoch."""
    torch.manual_seed(0)
    x, y = torch.randn(2, samples, 16)
    network, losses = build(), []
    optimizer = torch.optim.Adam(network.parameters(), lr)
    for _ in range(epochs):
        for rows in torch.randperm(samples).split(20):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x[rows]), y[rows]).backward()
            optimizer.step()
        losses.append(nn.functional.mse_loss(network(x), y).item())
    return losses


# %% mystnb={"image": {"alt": "Training loss of the Bundle and the MLP at two learning rates. Both fall much further at the larger rate."}}
figure, axes = plt.subplots(1, 2, figsize=(7, 3), sharey=True, layout="constrained")
for ax, lr in zip(axes, (0.001, 0.01), strict=True):
    for name, build in networks.items():
        ax.semilogy(memorise(build, lr), label=name)
    ax.set(title=f"Learning rate {lr}", xlabel="epoch")
axes[0].set_ylabel("training loss")
axes[0].legend()
plt.show()

# %% [markdown]
# On the left the Bundle is ahead, as in the paper. But the MLP on the right gets much further than either
# network on the left, with the very same parameters. So a loss after a fixed time measures how fast a network
# learns as well as how much it holds. The rest of this chapter tells the two apart.
#
# ## Three networks of one size
#
# Now the paper's own settings, with 2,000 epochs and 20
# [seeds](../book/glossary.md#seed). These runs are stored with the book.
#
# We add a [control](../book/glossary.md#control) that the paper lacks: a network whose first layer is a gated linear unit,
# or [GLU](../book/glossary.md#glu). It multiplies one function of the input by another, as a bundle layer does, but
# generates no weights. If it did as well, the gain would belong to multiplication and not to bundles.

# %% tags=["parameters", "hide-cell"]
# These settings are for the last section, "Rerun it yourself".
profile = "quick"  # or "paper"
seeds = None  # the profile's own number
parameters = {}  # settings to change, such as {"epochs": 400}
fresh = False  # retrain even what is stored
device = "auto"  # or "cpu", "cuda"
prepared = None  # set by `cllib run`, in place of all the above

# %% tags=["hide-cell"]
import numpy as np

from cllib.book.chapters import capacity
from cllib.book.chapters.memorise import Memorise
from cllib.book.figures import GREY, MODELS, band, legend_below
from cllib.book.study import Study, say, source
from cllib.book.tables import spread

study = Study("capacity", profile, seeds, parameters, fresh, device, prepared)
NAMES = "bundle", "mlp", "glu"
BANDS = "Each point is a mean over up to 0.5% of the epochs. Bands span the seeds."


def draw_losses(ax, runs, **labels):
    for name, run in runs.items():
        band(ax, run["epoch"][0], run["loss"], extremes=True, **MODELS[name])
    ax.set(xlabel="epoch", yscale="log", **labels)


def epoch_seconds(runs, name):
    return np.median(runs[f"cost.{name}"]["seconds"])


# %% tags=["hide-input"]
@study.table("The three networks. The loss is a mean over seeds, with half its 95% interval.")
def sizes(runs):
    in_the_paper = {"bundle": 10336, "mlp": 10675, "glu": ""}
    rows = [
        (
            MODELS[name]["label"],
            run.experiment.hidden,
            run["parameters"][0],
            in_the_paper[name],
            spread(run["loss"][:, -1]),
        )
        for name, run in runs.under("curve").items()
    ]
    return ("Network", "Hidden units", "Parameters", "The paper's count", "Final loss"), rows


# %% [markdown]
# ## Speed of learning
#
# The paper makes two [claims](../book/glossary.md#claim) here. The Bundle ends with a lower loss than the MLP (we call
# that C1). And although each of its epochs costs more, it reaches the MLP's final loss sooner by the
# clock (C2).
#
# To be fair to the second, we time epochs as its author would have: plain PyTorch, one model at a time,
# with none of this library's fused kernels.


# %% tags=["hide-input"]
@study.figure(
    "fig2a", f"Cao's Fig. 2a: training loss by epoch and by time. {BANDS}", "random pairs"
)
def speed(runs):
    figure, (by_epoch, by_time) = plt.subplots(1, 2, sharey=True)
    curves = runs.under("curve")
    draw_losses(by_epoch, curves, ylabel="training loss")
    for name, run in curves.items():
        seconds = run["epoch"][0] * epoch_seconds(runs, name)
        band(by_time, seconds, run["loss"], extremes=True, **MODELS[name])
    reported = 4 * curves["mlp"].experiment.epochs * epoch_seconds(runs, "mlp")
    label = "where the paper's Bundle ends: 4 × the MLP's time"
    by_time.axvline(reported, color=GREY, linestyle=":", label=label)
    by_time.set(xlabel="seconds of plain PyTorch, one core")
    legend_below(figure, by_time)
    return figure


@study.passage
def cost(runs):
    ratio = epoch_seconds(runs, "bundle") / epoch_seconds(runs, "mlp")
    say(f"""
        An epoch of our Bundle takes {ratio:.1f} times as long as the MLP's; the paper says about four.
        At this size the cost is PyTorch's overhead on each small operation, and not arithmetic, so it
        varies with the machine.
    """)


# %% [markdown]
# Both claims are true. The GLU does no better than the MLP, so multiplication alone is not the reason.
#
# ## Is it capacity?
#
# The data are 3,200 numbers, and the networks in the table have over 10,000 parameters. They should all
# have room.
#
# Why, then, do the curves flatten? The paper's learning rate shrinks by 0.5% each epoch, so a network
# may have run out of rate and not of room. So we tune each network's starting rate on two seeds of its
# own, and run the 20 seeds again at the best one.


# %% tags=["hide-input"]
@study.figure(
    "rates", f"The three networks at the paper's rate and at their own. {BANDS}", "random pairs"
)
def rates(runs):
    figure, (left, right) = plt.subplots(1, 2, sharey=True)
    tuned = runs.under("tuned.curve")
    chosen = ", ".join(
        f"{MODELS[n]['label'].split()[0]} {run.experiment.lr:g}" for n, run in tuned.items()
    )
    draw_losses(left, runs.under("curve"), title="The paper's rate", ylabel="training loss")
    draw_losses(right, tuned, title=f"Tuned: {chosen}")
    legend_below(figure, left)
    return figure


# %% [markdown]
# The Bundle's lead is gone. All three losses fall until only rounding is left, and we count any loss
# below $10^{-10}$ as zero.
#
# So each claim gets two answers: whether it is true at the paper's settings, and whether it *holds up*
# against this control. Losses are compared by their base-10 logarithms, so a difference of 2 is a
# factor of 100.

# %% tags=["hide-input"]
study.verdict("C1")
study.verdict("C2")

# %% [markdown]
# ## Loss for each parameter
#
# Next the paper widens the hidden layer. It claims that the Bundle's final loss falls faster as
# parameters are added (C3), and concludes that a Bundle stores more in each parameter.


# %% tags=["hide-input"]
@study.figure(
    "fig2b",
    "Cao's Fig. 2b: final loss as the hidden layer widens, and the same with the rate tuned for each network and size. Bands span the seeds.",
    "random pairs",
)
def widths(runs):
    titles = {"sizes": "The paper's rate", "tuned.sizes": "Tuned rates"}
    shown = {prefix: title for prefix, title in titles.items() if f"{prefix}.mlp.4" in runs}
    figure, (axes,) = plt.subplots(1, len(shown), sharey=True, squeeze=False)
    for ax, (prefix, title) in zip(axes, shown.items(), strict=True):
        for name in NAMES:
            counts, losses = capacity.by_size(runs, f"{prefix}.{name}")
            band(ax, counts, 10**losses, extremes=True, marker="o", **MODELS[name])
        ax.set(title=title, xlabel="trainable parameters", yscale="log")
    axes[0].set(ylabel="final training loss")
    legend_below(figure, axes[0])
    return figure


# %% [markdown]
# At the paper's rate the Bundle's curve is far the steepest, so the claim is true. With tuned rates the
# order reverses: the MLP and the GLU, whose lines coincide, memorise every pair with fewer parameters.
# The paper's figure shows that a Bundle gets more out of a small learning rate, and not that it stores
# more in a parameter.

# %% tags=["hide-input"]
study.verdict("C3")

# %% [markdown]
# ## Clustered data, and easy data
#
# The paper makes two more remarks without an experiment, so we designed one for each.
#
# The first is that the Bundle's lead grows when the inputs are clustered (C17). We draw the inputs
# around 10 centres, at the same total variance, and keep the random outputs.
#
# The second is that the MLP learns slightly faster on very simple tasks (C18). We make the outputs one
# linear map of the inputs.


# %% tags=["hide-input"]
@study.figure(
    "remarks",
    f"Training loss on the two data sets that we designed for the paper's remarks. {BANDS}",
    "synthetic pairs",
)
def remarks(runs):
    figure, axes = plt.subplots(1, 2)
    titles = {"clustered": "Clustered inputs, random outputs", "simple": "One linear map"}
    for ax, (data, title) in zip(axes, titles.items(), strict=True):
        draw_losses(ax, runs.under(data), title=title, ylabel="training loss")
    legend_below(figure, axes[0])
    return figure


# %% [markdown]
# Clustering makes the task harder for both. Whether the Bundle's lead *grows* then depends on the axis: the
# ratio of the two losses shrinks, while their difference grows. So we count parameters, as the paper's
# idea of capacity does. How small a Bundle is enough to match this MLP's loss?
#
# By that measure the paper is right. But once again, tuned rates bring both losses to zero.

# %% tags=["hide-input"]
study.verdict("C17")

# %% [markdown]
# On one linear map the MLP is ahead, and by much more than "slightly". Its untrained tanh units are
# already nearly linear, while the Bundle must learn to ignore its input when it chooses weights.

# %% tags=["hide-input"]
study.verdict("C18")

# %% [markdown]
# ## Exercises
#
# **1.** Make it a real test of capacity, with 1,000 pairs. Does the larger rate still bring the loss
# near zero?
#
# <details><summary>Solution</summary>
#
# No. There are now 16,000 unrelated numbers to fit with about 10,000 parameters, and a smooth family of
# that dimension cannot pass through them all. In our 50 epochs the MLP does not get below 0.1. To see all
# three networks at length: `cllib run capacity -p samples 1000 -p epochs 2000`.
#
# ```python
# assert min(memorise(networks["MLP"], lr=0.01, samples=1000)) > 0.1
# ```
#
# </details>
#
# **2.** Why does the loss start near 1 for every network?
#
# <details><summary>Solution</summary>
#
# An untrained network's outputs are small and unrelated to the targets, and each target has variance 1.
# The mean squared error is then that variance, plus the small variance of the outputs.
#
# ```python
# torch.manual_seed(0)
# x, y = torch.randn(2, 5000, 16)
# for build in networks.values():
#     outputs = build()(x)
#     assert outputs.square().mean() < 0.2
#     assert abs((outputs - y).square().mean() - (1 + outputs.square().mean())) < 0.02
# ```
#
# </details>
#
# ## Appendix
#
# The next cell, which is folded, lists every rate that was tried.


# %% tags=["hide-cell"]
@study.table(
    "The final loss at each starting rate, as the geometric mean of two seeds that no figure reports. The best is in bold. Of rates that end at zero, it is the one that gets there soonest.",
    profile="search",
)
def trials(runs):
    rows = []
    for name, sweep in capacity.sweeps().items():
        tried = list(runs.under(name).values())
        cells = {
            rate: f"{rate:g}: {capacity.typical(capacity.log_loss(run)[:, -1])}"
            for rate, run in zip(sweep.rates, tried, strict=True)
        }
        best = sweep.best(tried)
        rows.append((f"`{name}`", "; ".join((cells | {best: f"**{cells[best]}**"}).values())))
    return ("Run", "Rate and loss"), rows


# %% [markdown]
# In the loop behind the stored runs, all seeds train at once, as one model with a leading axis of seeds.

# %% tags=["hide-cell"]
source(Memorise.train)

# %% [markdown]
# ## Rerun it yourself
#
# The next cell trains a short copy of every run, and draws the figures from your own. It stops long
# before the paper's 2,000 epochs, so the losses stay higher. Change `parameters` above, or from a
# terminal: `cllib run capacity -p epochs 400`.

# %% tags=["tolerance=0.03/1e-3"]
own = study.rerun()

# %% tags=["remove-cell"]
# For the tests, which compare these early losses with the accepted ones.
study.openings(own, "curve")
