# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Spaced repetition
#
# > **In short.** At the paper's learning rate the Bundle keeps its recall under noise much longer than the
# > MLP. But an MLP with a third of that rate keeps as much. Both relearn faster with each repetition, and
# > one relearning protects the Bundle more. The decay is only loosely the human forgetting curve that the
# > paper sees in it: recall holds for a while and then falls, where people forget fastest at the start.
#
# People forget quickly at first, and more slowly each time they relearn. Do these networks? The human
# *forgetting curve* is often drawn as an exponential, which falls to a floor $r_\infty$ in a time $\tau$:
#
# $$
# \text{recall}(t) = r_\infty + (1 - r_\infty)\, e^{-t / \tau}
# $$
#
# A network does not forget while it sits idle. So in his Fig. 3c-d, [Cao (2019)](https://arxiv.org/abs/1903.03511) lets time pass by
# training it on noise. The paper does not say what its noise is. Ours is standard normal inputs with
# random labels.
#
# ## The experiment in small
#
# The inputs are those of [Sequential tasks](sequential_tasks.ipynb): 8 random numbers, and a tag of 8
# more. There are 20 tags, and the network must say which one an input has. Its *recall* is its accuracy on
# the samples that it was trained on.

# %%
import matplotlib.pyplot as plt
import torch
from torch import nn

from cllib import BundleLinear

torch.manual_seed(0)
labels = torch.arange(20).repeat(20)
inputs = torch.cat([torch.randn(len(labels), 8), torch.randn(20, 8)[labels]], dim=1)

networks = {
    "Bundle": lambda: nn.Sequential(BundleLinear(16, 16), nn.Tanh(), nn.Linear(16, 20)),
    "MLP": lambda: nn.Sequential(nn.Linear(16, 155), nn.Tanh(), nn.Linear(155, 20)),
}


@torch.no_grad()
def recall(network):
    return 100 * (network(inputs).argmax(1) == labels).double().mean().item()


# %% [markdown]
# One repetition is to learn until recall is perfect, and then to decay for a fixed time. We try it on a
# [Bundle](../book/glossary.md#bundle), and on an [MLP](../book/glossary.md#mlp) with as many parameters.


# %%
def step(network, optimizer, x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(x), y).backward()
    optimizer.step()


def learn(network, optimizer):
    for _ in range(1000):
        rows = torch.randint(len(inputs), (100,))
        step(network, optimizer, inputs[rows], labels[rows])
        if recall(network) == 100:
            break


def decay(network, optimizer, steps=500):
    """The recall after every tenth step of noise."""
    curve = [recall(network)]
    for number in range(1, steps + 1):
        step(network, optimizer, torch.randn(100, 16), torch.randint(20, (100,)))
        if number % 10 == 0:
            curve.append(recall(network))
    return curve


# %% mystnb={"image": {"alt": "Recall under noise. The MLP's stays near 100% at first and then falls, and the Bundle's hardly falls at all."}}
figure, ax = plt.subplots(figsize=(6.5, 3), layout="constrained")
for name, build in networks.items():
    torch.manual_seed(0)
    network = build()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.001)
    learn(network, optimizer)
    curve = decay(network, optimizer)
    ax.plot(10 * torch.arange(len(curve)), curve, label=name)
ax.set(xlabel="steps of training on noise", ylabel="recall (%)", ylim=(0, 102))
ax.legend()
plt.show()

# %% [markdown]
# The Bundle holds out longer. Now look at how the curves begin. An exponential is steepest at its very
# start, and these are flat there.
#
# ## The forgetting curve
#
# The stored runs have the paper's 500 samples of each class and 20 [seeds](../book/glossary.md#seed), and go through ten
# repetitions.
#
# The paper makes three [claims](../book/glossary.md#claim) about the decay. The Bundle's recall decays more slowly (we call
# that C9). More is left after the second decay than after the first (C10). And the curve is about
# exponential, after a short accelerating phase (C8). Its text gives no numbers for these.

# %% tags=["parameters", "hide-cell"]
# These settings are for the last section, "Rerun it yourself".
profile = "quick"  # or "paper"
seeds = None  # the profile's own number
parameters = {}  # settings to change, such as {"decay_steps": 1001}
fresh = False  # retrain even what is stored
device = "auto"  # or "cpu", "cuda"
prepared = None  # set by `cllib run`, in place of all the above

# %% tags=["hide-cell"]
import numpy as np

from cllib.book.chapters import spaced_repetition
from cllib.book.chapters.recall import EVERY
from cllib.book.figures import GREY, MODELS, band, legend_below
from cllib.book.study import Study, source
from cllib.book.tables import spread

study = Study("spaced_repetition", profile, seeds, parameters, fresh, device, prepared)


def both(runs, prefix=""):
    return {name: runs[prefix + name] for name in ("bundle", "mlp")}


# %% tags=["hide-input"]
@study.figure(
    "fig3c",
    "Cao's Fig. 3c: recall during the first two periods of decay. Bands are one standard deviation.",
    "synthetic classes",
)
def forgetting_curves(runs):
    figure, ax = plt.subplots()
    for name, run in both(runs).items():
        steps = EVERY * np.arange(run["recall"].shape[2])
        for number, (which, line) in enumerate((("first", "-"), ("second", "--"))):
            style = MODELS[name] | {"label": f"{MODELS[name]['label']}, {which} decay"}
            band(ax, steps, 100 * run["recall"][:, number], linestyle=line, **style)
    ax.axhline(100 / run.experiment.classes, color=GREY, linestyle=":", label="chance")
    ax.set(xlabel="steps of training on noise", ylabel="recall (%)", ylim=(0, 102))
    legend_below(figure, ax, 3)
    return figure


@study.table("Recall in percent, as a mean over seeds with half its 95% interval.")
def what_is_left(runs):
    rows = [
        (MODELS[name]["label"], *(spread(r, ".1f") for r in 100 * run["recall"][..., -1].T))
        for name, run in both(runs).items()
    ]
    return ("Network", "After the first decay", "After the second"), rows


# %% [markdown]
# The Bundle ends far above the MLP. But it also took over twice as many steps to *learn* the classes. Is it
# simply the slower network? We run both at six learning rates, on three seeds of their own.


# %% tags=["hide-input"]
@study.figure(
    "tradeoff",
    "What is kept under noise, against the learning rate and against the time taken to learn. Learning stops at 501 steps, so the right panel leaves out the rates that never reach perfect recall. Rings mark the paper's rate.",
    "synthetic classes",
    profile="search",
)
def tradeoff(runs):
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.5, 3.3), sharey=True)
    rates = np.array(spaced_repetition.RATES)
    for name in ("bundle", "mlp"):
        tried = runs.under(name).values()
        kept = np.array([100 * spaced_repetition.mean_recall(run).mean() for run in tried])
        steps = np.array([run["steps"][:, 0].mean() for run in tried])
        left.plot(rates, kept, marker=".", **MODELS[name])
        right.plot(steps[steps < 501], kept[steps < 501], marker=".", **MODELS[name])
        ring = {"color": MODELS[name]["color"], "fillstyle": "none", "markersize": 10}
        for ax, x in ((left, rates), (right, steps)):
            ax.plot(x[rates == 0.001], kept[rates == 0.001], "o", **ring)
    left.set(
        xlabel="learning rate", xscale="log", ylabel="mean recall under noise (%)", ylim=(0, 105)
    )
    right.set(xlabel="steps to learn the classes", xlim=(0, None))
    legend_below(figure, left)
    return figure


# %% [markdown]
# The paper's rate happens to be the Bundle's best, and is three times too high for the MLP. At its own best
# rate the MLP keeps as much. Some of the paper's point survives: to keep that much, the MLP must take longer
# to learn than the Bundle does.

# %% tags=["hide-input"]
study.verdict("C9")

# %% [markdown]
# Each network keeps a few points more after the second decay. The paper adds "especially the Bundle". A
# network that loses little has few points to gain, so we compare the *share* of the loss that is spared.

# %% tags=["hide-input"]
study.verdict("C10")

# %% [markdown]
# The shape is another matter. In the paper's 500 steps the Bundle hardly decays, so we let the noise run on.


# %% tags=["hide-input"]
@study.figure(
    "long",
    "The first decay, under noise for as long as it takes. Bands are one standard deviation.",
    "synthetic classes",
    rerun=False,
)
def long_decay(runs):
    figure, axes = plt.subplots(1, 2, figsize=(7.5, 2.9), sharey=True)
    for ax, (name, run) in zip(axes, both(runs, "long.").items(), strict=True):
        recall = 100 * run["recall"][:, 0]
        band(ax, EVERY * np.arange(recall.shape[1]), recall, **MODELS[name])
        ax.axhline(100 / run.experiment.classes, color=GREY, linestyle=":")
        ax.set(title=MODELS[name]["label"], xlabel="steps of training on noise", ylim=(0, 102))
    axes[0].set(ylabel="recall (%)")
    return figure


# %% [markdown]
# We follow each seed's curve until it is 95% of the way to chance. We find where it falls fastest, and call
# what comes before that its accelerating phase, which is short if it takes less than a third of the decay.
# From there on we fit an exponential, and measure the fit by $R^2$, which is 1 if it is perfect. It must
# also beat a straight line.
#
# Both curves hold for a while before they fall, and there is a likely reason.
# Random labels push every class's score towards the same value, but recall asks
# only which score is *largest*. Shrinking the gaps between the scores leaves that unchanged, until they are
# about as small as the noise. Recall is then a plateau followed by a fall. Another kind of noise might give
# another shape, and the paper does not name its own.

# %% tags=["hide-input"]
study.verdict("C8")

# %% [markdown]
# ## Relearning
#
# People relearn a thing faster than they first learned it, which psychologists call *savings*. The paper
# claims that its networks need fewer steps with each repetition, especially the Bundle (C11).


# %% tags=["hide-input"]
@study.figure(
    "fig3d",
    "Cao's Fig. 3d: the steps needed to relearn after each decay. Bands are one standard deviation.",
    "synthetic classes",
)
def relearning(runs):
    figure, ax = plt.subplots(figsize=(6, 3))
    for name, run in both(runs).items():
        repetitions = np.arange(1, run["steps"].shape[1])
        band(ax, repetitions, run["steps"][:, 1:], marker="o", **MODELS[name])
    ax.set(xlabel="repetition", ylabel="steps to regain 100% recall")
    ax.set(xticks=repetitions, ylim=(0, None))
    ax.legend()
    return figure


# %% [markdown]
# Both networks show savings, and as a share of their steps the two cannot be told apart. So this is not a
# property of bundles. Training on noise can silence a network's output layer while leaving much of the
# hidden layer's work in place, and each repetition adds to that work.

# %% tags=["hide-input"]
study.verdict("C11")

# %% [markdown]
# ## Exercises
#
# **1.** Where must recall end if the noise goes on for ever? Try it on the MLP, with ten times the
# learning rate so that you need not wait.
#
# <details><summary>Solution</summary>
#
# Around chance, which is 5% for 20 classes. The best answer to random labels is the same score for every
# class, and the largest score is then decided by the last few noisy updates. So recall jumps about, and it
# is its mean over time that ends near 5%. At the paper's rate it takes far longer.
#
# ```python
# torch.manual_seed(0)
# network = networks["MLP"]()
# optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
# learn(network, optimizer)
# late = torch.tensor(decay(network, optimizer, steps=2000)[100:])
# assert 3 < late.mean() < 7
# ```
#
# </details>
#
# **2.** Test the explanation of the plateau. After 100 steps of noise, compare the MLP's recall with the
# probability that it gives the right class.
#
# <details><summary>Solution</summary>
#
# Recall is still above 90%, while that probability has lost more than half of its lead over chance. The
# memory fades from the start, and recall hides it.
#
# ```python
# def confidence(network):
#     return network(inputs).softmax(1)[torch.arange(len(labels)), labels].mean()
#
# torch.manual_seed(0)
# network = networks["MLP"]()
# optimizer = torch.optim.Adam(network.parameters(), lr=0.001)
# learn(network, optimizer)
# before = confidence(network)
# assert decay(network, optimizer, steps=100)[-1] > 90
# assert confidence(network) - 0.05 < (before - 0.05) / 2
# ```
#
# </details>
#
# ## Appendix
#
# <details><summary>Why each seed trains alone</summary>
#
# In the other chapters all seeds train as one model. Here each reaches perfect recall at its own step.
# Waiting for the slowest would overtrain the others, and make a seed's result depend on its companions.
#
# </details>
#
# This is how the exponential is fitted.

# %% tags=["hide-cell"]
source(spaced_repetition.fit_decay)

# %% [markdown]
# ## Rerun it yourself
#
# The next cell trains a small copy of both runs, and draws the figures from your own. It has too few
# samples and repetitions to show the trend in relearning. Change `parameters` above, or from a terminal:
# `cllib run spaced_repetition -p decay_steps 1001`.

# %% tags=["tolerance=0.2/5"]
own = study.rerun()

# %% tags=["remove-cell"]
# For the tests, which compare these early losses with the accepted ones.
study.openings(own)
