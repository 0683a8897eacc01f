# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Sequential tasks
#
# > **In short.** The Bundle forgets less than an MLP of its size, and gains more from relearning. Both
# > survive tuning each network's learning rate, but the first lead is then small: after one pass even the
# > Bundle has lost most of the old tasks. Training does gather each task's interpreters into a cluster,
# > but the layout of the clusters is inherited from the inputs.
#
# If each input chooses its own weights, a new task should leave an old one's weights alone. Does it?
# This is the central experiment of [Cao (2019)](https://arxiv.org/abs/1903.03511), his Fig. 3a-b.
#
# Tasks are learned one after another, with no [replay](../book/glossary.md#replay) of old samples. Task $i$ has a random
# matrix $M_i$ and a random vector $v_i$ of 8 numbers:
#
# $$
# x = (x', v_i), \qquad y = x M_i, \qquad x' \sim \mathcal N(0, I_8)
# $$
#
# Half of each input is thus a tag that names the task. A network *could* keep all the maps apart. The
# question is whether it does so when it never sees two tasks together.
#
# ## The experiment in small
#
# We take five tasks, and the paper's two networks. The [Bundle](../book/glossary.md#bundle) has one bundle layer, and the
# [MLP](../book/glossary.md#mlp) is wide enough to have as many parameters.

# %%
import matplotlib.pyplot as plt
import torch
from torch import nn

from cllib import BundleLinear

torch.manual_seed(0)
tasks = [(torch.randn(8), torch.randn(16, 8)) for _ in range(5)]


def sample(task, count):
    v, M = task
    x = torch.cat([torch.randn(count, 8), v.expand(count, 8)], dim=1)
    return x, x @ M


networks = {
    "Bundle": lambda: nn.Sequential(BundleLinear(16, 16), nn.Tanh(), nn.Linear(16, 8)),
    "MLP": lambda: nn.Sequential(nn.Linear(16, 220), nn.Tanh(), nn.Linear(220, 8)),
}

# %% [markdown]
# The loop trains on each task in turn. Every ten steps it tests the network on all of them.


# %%
def learn_in_turn(build, tasks, steps=200, lr=0.003):
    """The test losses, with a row for each test and a column for each task."""
    torch.manual_seed(0)
    network, losses = build(), []
    optimizer = torch.optim.Adam(network.parameters(), lr)
    tests = [sample(task, 100) for task in tasks]
    for task in tasks:
        for step in range(1, steps + 1):
            x, y = sample(task, 50)
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x), y).backward()
            optimizer.step()
            if step % 10 == 0:
                losses.append([(network(x) - y).square().mean().item() for x, y in tests])
    return torch.tensor(losses)


# %% mystnb={"image": {"alt": "The loss on each of five tasks falls while it is trained and rises afterwards, less so for the Bundle than for the MLP."}}
figure, axes = plt.subplots(1, 2, figsize=(7, 3.2), sharey=True, layout="constrained")
for ax, (name, build) in zip(axes, networks.items(), strict=True):
    losses = learn_in_turn(build, tasks)
    steps = 10 * torch.arange(1, len(losses) + 1)
    for number in range(len(tasks)):
        start = number * len(losses) // len(tasks)  # from when the task begins
        ax.plot(steps[start:], losses[start:, number], label=f"task {number + 1}")
    ax.set(title=name, xlabel="step")
axes[0].set_ylabel("test loss")
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=5)
plt.show()

# %% [markdown]
# Each loss dives while its task is being trained, and climbs again once training moves on. That climb is
# forgetting. Both networks show it, and the Bundle shows less.
#
# ## Forgetting
#
# Now the paper's scale: ten tasks, 500 steps on each, and 20 [seeds](../book/glossary.md#seed). Each network goes through
# the ten tasks three times. After each task we test it on the tasks that it has met in that pass.
#
# The paper [claims](../book/glossary.md#claim) that the Bundle forgets less (we call that C4), and that the second and
# third passes help the Bundle much and the MLP little (C5). Its text gives no numbers for either. The
# [GLU](../book/glossary.md#glu) network is our [control](../book/glossary.md#control) from [Capacity](capacity.ipynb): it multiplies, but
# generates no weights.

# %% tags=["parameters", "hide-cell"]
# These settings are for the last section, "Rerun it yourself".
profile = "quick"  # or "paper"
seeds = None  # the profile's own number
parameters = {}  # settings to change, such as {"ten.tasks": 5}
fresh = False  # retrain even what is stored
device = "auto"  # or "cpu", "cuda"
prepared = None  # set by `cllib run`, in place of all the above

# %% tags=["hide-cell"]
import numpy as np

from cllib.book import interactive
from cllib.book.chapters import sequential_tasks
from cllib.book.figures import COLOURS, GREY, MARKERS, MODELS, band, legend_below
from cllib.book.study import Study, say
from cllib.book.tables import spread

study = Study("sequential_tasks", profile, seeds, parameters, fresh, device, prepared)
NOTHING = {"color": GREY, "linestyle": ":", "label": "nothing kept: outputs of zero"}


# %% tags=["hide-input"]
@study.figure(
    "fig3a",
    "Cao's Fig. 3a: mean test loss over the tasks met so far, in each pass. Bands are one standard deviation.",
    "linear tasks",
)
def passes(runs):
    settings = runs["ten.bundle"].experiment
    visits = np.arange(1, settings.passes * settings.tasks + 1).reshape(settings.passes, -1)
    figure, ax = plt.subplots()
    for name, run in runs.under("ten").items():
        loss = sequential_tasks.loss_so_far(run["test_loss"])
        for number, part in enumerate(visits):
            style = MODELS[name] | ({"label": None, "gid": MODELS[name]["label"]} if number else {})
            band(ax, part * settings.iterations, loss[:, part - 1], marker=".", **style)
    ax.axhline(sequential_tasks.NOTHING_KEPT, **NOTHING)
    ax.set(xlabel="step", ylabel="mean test loss on the tasks so far")
    legend_below(figure, ax)
    return figure


# %% [markdown]
# Each curve starts low, with only the task that was just learned, and rises as older tasks join the mean. After
# one pass the MLP does worse than a network that outputs zero. In the paper's words, it "forgets almost completely".
#
# A low curve could also belong to a network that simply learns each task better. So we measure
# forgetting itself: how far each task's loss rises between the moment it was learned and the end of the
# first pass.


# %% tags=["hide-input"]
@study.table("Test losses, as means over tasks and seeds with half their 95% intervals.")
def rises(runs):
    rows = [
        (
            MODELS[name]["label"],
            spread(np.diagonal(run["test_loss"], axis1=1, axis2=2).mean(1)),
            spread(sequential_tasks.rise(run["test_loss"])),
            spread(run["test_loss"][:, -1].mean(1)),
        )
        for name, run in runs.under("ten").items()
    ]
    return ("Network", "When just learned", "Rise in the first pass", "After the last pass"), rows


# %% [markdown]
# The Bundle does not stop forgetting. After one pass its loss on the old tasks is not far below 16, the
# loss of knowing nothing.
#
# ### Is it more than a slow MLP?
#
# A network that learns slowly also forgets slowly. So we run each network at seven learning rates, on three
# seeds of its own, and plot what it learns against what it keeps.


# %% tags=["hide-input"]
@study.figure(
    "tradeoff",
    "Left: the loss on the first nine tasks after one pass, against their loss when just learned. Each line joins seven rates, and a ring marks the paper's. Right: the loss on all tasks after three passes. Lower is better.",
    "linear tasks",
    profile="search",
)
def tradeoff(runs):
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.5, 3.5), sharey=True)
    rates = sequential_tasks.RATES
    for name in ("bundle", "mlp", "glu"):
        tried = runs.under(f"once.{name}").values()
        pairs = [sequential_tasks.learned_and_kept(run["test_loss"]) for run in tried]
        learned, kept = np.mean(pairs, axis=2).T
        left.plot(learned, kept, marker=".", **MODELS[name])
        paper = rates.index(0.001)
        left.plot(
            learned[paper],
            kept[paper],
            "o",
            color=MODELS[name]["color"],
            fillstyle="none",
            markersize=10,
        )
        ends = [sequential_tasks.after_pass(run, 3).mean() for run in tried]
        right.plot(rates, ends, marker=".", **MODELS[name])
    for ax in (left, right):
        ax.axhline(sequential_tasks.NOTHING_KEPT, **NOTHING)
    left.set(title="After one pass", xlabel="loss when just learned", xscale="log")
    left.set(ylabel="test loss", ylim=(0, None))
    right.set(title="After three passes", xlabel="learning rate", xscale="log")
    legend_below(figure, left)
    return figure


# %% [markdown]
# The paper's rate is too high for all three. A slower MLP keeps as much as the paper's Bundle, by learning
# each task only roughly. But the Bundle can be slowed too, and among rough learners it keeps the most.
# Where each task is learned closely, nothing is kept by any. We then run the 20 seeds at each network's
# best rate, and that is the control below.
#
# A likely reason is structural. The target is a *product* of $x'$ with a function of $v$, which is what a
# bundle layer computes. An MLP has to build that product out of hidden units that every task shares. The
# GLU can multiply, and lands between them.

# %% tags=["hide-input"]
study.verdict("C4")

# %% [markdown]
# For relearning, we read "much" and "little" as removing more and less than half of the loss. This is the
# Bundle's clearest win, and no rate brings the MLP near it.

# %% tags=["hide-input"]
study.verdict("C5")

# %% [markdown]
# ## Where the interpreters go
#
# The paper explains its result by the [interpreters](../book/glossary.md#interpreter), the weight matrices that the bundle
# layer makes for each input. It claims that they cluster by task (C6), and that similar tasks have nearby
# clusters (C7). The control for both is the untrained layer.
#
# An interpreter here has 256 weights. To draw it as a point we keep its two *principal components*, the
# directions in which the interpreters differ most. We show the untrained layer too, which the paper does
# not.


# %% tags=["hide-input"]
@study.figure(
    "fig3b",
    "Cao's Fig. 3b: the interpreters of one seed, in the principal plane of the trained ones.",
    "linear tasks",
)
def clusters(runs):
    run = runs["ten.bundle"]
    figure, axes = plt.subplots(1, 2, figsize=(7.5, 3.9), sharex=True, sharey=True)
    planes = {"Untrained": run["plane"][0, 0], "Trained": run["plane"][0, -1]}
    for ax, (title, plane) in zip(axes, planes.items(), strict=True):
        for task, points in enumerate(np.split(plane, run.experiment.tasks)):
            style = {"c": COLOURS[task % 10], "marker": MARKERS[task % 10], "s": 16}
            ax.scatter(*points.T, label=f"task {task + 1}", **style)
        ax.set(title=title, xlabel="component 1", ylabel="component 2")
    legend_below(figure, axes[0], 5)
    return figure


@study.passage
def silhouette(runs):
    before, after = runs["ten.bundle"]["silhouette"].mean(0)
    say(f"""
        The clustering is real, and learned. The *silhouette* score, which is 0 for overlapping clusters
        and 1 for perfect ones, goes from {before:.2f} to {after:.2f}.
    """)


# %% tags=["hide-input"]
study.verdict("C6")

# %% [markdown]
# Do similar tasks end up close together? To find out, we rank all pairs of tasks by how different they
# are, and again by how far apart their clusters lie. The *rank correlation* of the two lists is 1 if they
# agree, and 0 if they are unrelated. But tasks can be similar in two ways.


# %% tags=["hide-input"]
@study.passage
def similarity(runs):
    by_v, by_m = (runs["ten.bundle"][name].mean(0) for name in ("by_v", "by_m"))
    say(f"""
        They can have similar tags $v$. That correlation is {by_v[0]:.2f} *before* training and
        {by_v[1]:.2f} after. Nearby inputs get nearby interpreters from any smooth function, and
        training does not strengthen that.

        Or they can do similar things, with similar matrices $M$. That correlation is only {by_m[1]:.2f}
        after training. Random matrices are all about equally far apart, so this experiment has little
        similarity to find.
    """)


# %% tags=["hide-input"]
study.verdict("C7")

# %% [markdown]
# Move the slider to watch the clusters form.


# %% tags=["hide-input"]
@study.passage
def slider(runs):
    run = runs["ten.bundle"]
    interactive.interpreters(run["plane"][0], run.experiment.tasks)


# %% [markdown]
# ## A task that contradicts
#
# The paper warns that a good memory has a price: a task that contradicts an old one should hinder the
# Bundle more than the MLP (C19).
#
# It gives no experiment, so we use two tasks, the second with $M_2 = -M_1$. In one condition both have the
# same tag $v$, so the same inputs now want the opposite outputs. In the other, the second task has a tag
# of its own. The hindrance is how much higher the loss runs on task 2 in the first condition.


# %% tags=["hide-input"]
@study.table("The hindrance, in log10 of the loss: 0 is none, and 0.3 doubles the loss.")
def contradiction(runs):
    rows = [
        (MODELS[name]["label"], spread(sequential_tasks.hindrance(runs, name)))
        for name in ("bundle", "mlp")
    ]
    return ("Network", "Hindrance on task 2"), rows


# %% [markdown]
# The warning holds: a contradiction slows the Bundle and hardly touches the MLP. With a tag of its own the
# new task starts from another interpreter. With the same tag the Bundle must first undo the old one. The
# MLP has to undo its weights either way.

# %% tags=["hide-input"]
study.verdict("C19")

# %% [markdown]
# ## Exercises
#
# **1.** What happens to the Bundle if the inputs do not say which task they are from? Give two tasks the
# same $v$.
#
# <details><summary>Solution</summary>
#
# The tasks then have the same inputs and different outputs, so no function of the input can fit both. The
# second overwrites the first, in any network. The first task ends worse than if the Bundle gave zeros.
#
# ```python
# (v, first), (_, second) = tasks[:2]
# same_tag = learn_in_turn(networks["Bundle"], [(v, first), (v, second)])
# _, y = sample((v, first), 1000)
# assert same_tag[-1, 0] > y.square().mean()
# ```
#
# </details>
#
# **2.** What loss does a network that outputs zero get, on average over tasks?
#
# <details><summary>Solution</summary>
#
# Each output is a sum of 16 products of independent standard normal numbers, so its variance, and that
# loss, is 16. A loss near 16 on old tasks means that nothing of them is left.
#
# ```python
# torch.manual_seed(0)
# targets = [sample((torch.randn(8), torch.randn(16, 8)), 10)[1] for _ in range(2000)]
# assert abs(torch.cat(targets).square().mean() - 16) < 0.5
# ```
#
# </details>

# %% [markdown]
# ## Rerun it yourself
#
# The next cell trains a short copy of every run, and draws the figures from your own. Change `parameters`
# above, or from a terminal: `cllib run sequential_tasks -p ten.tasks 5`.

# %% tags=["tolerance=0.03/0.02"]
own = study.rerun()

# %% tags=["remove-cell"]
# For the tests, which compare these early losses with the accepted ones.
study.openings(own, "ten")
