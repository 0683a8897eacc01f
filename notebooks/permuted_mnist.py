# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Permuted MNIST
#
# > **In short.** On a network that forgets as the paper's does, its recipe works, and most of its claims are
# > reproduced. But the cascade is not the cause. Its pull is provably tiny, and the falling learning rate that comes
# > with it does as well alone. A cascade's slow levels do remember old tasks, about as well as a moving average.
#
# Does a [cascade](../book/glossary.md#cascade) behind each weight stop a network from forgetting?
# [Kappel, Negri and Tetzlaff (2021)](../book/bibliography.md) test it on four tasks, A to D. Each is the same set of handwritten
# digits, MNIST, with its pixels [shuffled in a new way](forgetting.ipynb). The network is not told when one task
# gives way to the next. This chapter covers their Fig. 2, 3 and 5-10 and Eq. 13-15.
#
# Read the paper with its sequel in mind. One of its authors [later reported](https://github.com/ngr-francesco/memory_cascades_CL)
# that the gradients of the cascade's loss had been computed wrongly, which invalidates the results. With them
# corrected, his cascade did worse than plain SGD on this task. That is a student report and not a retraction, and
# it tests other variants on another network, so the question deserves a rerun.
#
# ## The experiment in small
#
# The paper derives one algorithm and trains with another. In [the last chapter](cascade_bayes_proof.ipynb) the
# first hidden level $u_1$ pulled on the weight $w$ itself (the paper's Eq. 2). We call that the
# [direct cascade](../book/glossary.md#direct-cascade).
#
# In the paper's experiments the pull is a term in the loss (Eq. 13). We call that the
# [penalty cascade](../book/glossary.md#penalty-cascade):
#
# $$
# L = (1 - c) \sum_{\text{outputs}} (y - \hat y)^2 + c\, \langle g\, (u_1 - w)^2 \rangle
# $$
#
# The brackets are an average over all the weights, and $g$ is the [coupling](../book/glossary.md#coupling). The *stiffness* $c$ goes
# from 0, where only the data counts, to 1, where only the memory does.

# %%
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from cllib import Cascade


def penalty_loss(error, c, network, cascade, coupling):
    gaps = [(cascade.levels(w)[0] - w).flatten() for w in network.parameters()]
    return (1 - c) * error + c * coupling * torch.cat(gaps).square().mean()


network, error = nn.Linear(3, 2), torch.tensor(0.1)
cascade = Cascade(torch.optim.SGD(network.parameters()), coupling=0.5, pull="penalty")
cascade.reset()
network.weight.data += 1  # open a gap between the weights and their first level
mine = penalty_loss(error, 0.9, network, cascade, coupling=0.5)
print("agrees with the library:", torch.allclose(mine, cascade.loss(error, 0.9)))

# %% [markdown]
# The paper's best result stiffens the network as the epochs $t$ go by, with $c = 1 - 1 / (1 + t)$ (Eq. 15).
#
# Look at what that does. The factor $1 - c$ multiplies the whole gradient of the data, so the learning rate falls as
# $1 / (1 + t)$. A network that learns more slowly also forgets more slowly, with or without a cascade.
#
# So we add a [control](../book/glossary.md#control) that the paper lacks, [decay alone](../book/glossary.md#decay-alone): the same $c$, and no cascade.
# Here are all four methods, on four permutations of 8 × 8 digits.

# %%
torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images, targets = images.float() / 16, nn.functional.one_hot(labels).float()
train, test = torch.randperm(len(images)).split(1400)
tasks = [images] + [images[:, torch.randperm(64)] for _ in range(3)]


def learn_in_turn(method, lr, coupling=0.5, epochs=5):
    """The test accuracy after each epoch (rows) on each task (columns)."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10), nn.Softmax(1))
    optimizer, history = torch.optim.SGD(network.parameters(), lr), []
    if method in ("penalty", "direct"):
        optimizer = Cascade(optimizer, coupling=coupling, pull=method)
    for t in range(len(tasks) * epochs):
        x = tasks[t // epochs]
        c = 0 if method == "plain" else 1 - 1 / (1 + t)
        for rows in train[torch.randperm(len(train))].split(40):
            error = (network(x[rows]) - targets[rows]).square().sum(1).mean()
            loss = (1 - c) * error
            if method == "penalty":
                loss = penalty_loss(error, c, network, optimizer, coupling)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        history.append([(network(x[test]).argmax(1) == labels[test]).float().mean() for x in tasks])
    return 100 * torch.tensor(history)


# %% mystnb={"image": {"alt": "Accuracy on task A and on all four tasks. The curves of the penalty cascade and of decay alone lie on one another."}}
histories = {
    "plain SGD": learn_in_turn("plain", lr=1),
    "penalty cascade": learn_in_turn("penalty", lr=1),
    "direct cascade": learn_in_turn("direct", lr=1, coupling=0.005),
    "decay alone": learn_in_turn("decay", lr=1),
}

figure, (first, mean) = plt.subplots(1, 2, figsize=(7, 3.2), sharey=True, layout="constrained")
for name, history in histories.items():
    epochs, line = torch.arange(1, len(history) + 1), "k--" if name == "decay alone" else "-"
    first.plot(epochs, history[:, 0], line, label=name)
    mean.plot(epochs, history.mean(1), line)
first.set(title="Task A", xlabel="epoch", ylabel="test accuracy (%)", ylim=(0, 100))
mean.set(title="Mean of the four tasks", xlabel="epoch")
figure.legend(loc="outside lower center", ncols=4)
plt.show()

# %% [markdown]
# The penalty cascade keeps more of task A than plain SGD does, as in the paper. But the dashed line, which has no
# cascade at all, lies right on top of it.
#
# The reason is the average in the penalty. It divides the pull on any one weight by the number of weights, which is
# about a million in the paper. Only the decay is left.
#
# ## First, the baseline
#
# A cure can only be judged on the disease that it was made for. With no cascade, the paper's network learns task A to
# 97.9%, keeps about 60% after task B, and 14% after task D. Chance is 10%. So we first look for a set-up that forgets
# like that, with no cascade in sight.
#
# The paper names a convolutional network. It has three blocks of three convolutions. Each block ends in *BatchNorm*,
# which standardises each channel, and *squeeze-and-excitation*, a small gate on each channel. Then each channel is
# pooled over the whole image. It is costly, so we give it 16 filters for the paper's 128, and 3
# [seeds](../book/glossary.md#seed) for its 10.

# %% tags=["parameters", "hide-cell"]
# These settings are for the last section, "Rerun it yourself".
profile = "quick"  # or "paper"
seeds = None  # the profile's own number
parameters = {}  # settings to change, such as {"dataset": "mnist"}
fresh = False  # retrain even what is stored
device = "auto"  # or "cpu", "cuda"
prepared = None  # set by `cllib run`, in place of all the above

# %% tags=["hide-cell"]
import string

import numpy as np
import pandas as pd

from cllib.book import interactive
from cllib.book.chapters import kappel_baseline as baseline
from cllib.book.chapters import kappel_claims as kappel
from cllib.book.chapters import kappel_network, permuted_mnist, slow_copies, unknown_length
from cllib.book.chapters.reinforcement_learning import drawdown
from cllib.book.claims import under
from cllib.book.figures import BLUE, COLOURS, GREEN, GREY, ORANGE, RED, band, legend_below
from cllib.book.study import Study, say, table
from cllib.book.tables import spread
from cllib.continual.networks import mlp
from cllib.continual.results import MethodResult, Results
from cllib.continual.tuning import score

study = Study("permuted_mnist", profile, seeds, parameters, fresh, device, prepared)
METHODS = {
    "plain": {"label": "Plain SGD", "color": GREY},
    "penalty": {"label": "Penalty cascade", "color": BLUE},
    "none": {"label": "Decay alone", "color": RED, "linestyle": "--"},
    "direct": {"label": "Direct cascade", "color": GREEN},
}
FOUR_TASKS = {f"four.{method}": style["label"] for method, style in METHODS.items()}
TWO_TASKS = {
    "stiff.penalty": "Constant c = 0.95",
    "adam.penalty": "Constant c = 0.95, with Adam",
    "step.penalty": "c steps from 0.5 to 0.95",
    "frozen.penalty": "c steps from 0.5 to 1",
}
# What the paper's text gives for task A, after so many tasks.
REPORTED = {
    "four.plain": {1: 97.9, 2: 60, 4: 14},
    "four.penalty": {2: 80, 4: 40},
    "stiff.penalty": {2: 70},
    "step.penalty": {2: 90},
}
BANDS = "Bands are one standard deviation."


def draw_tasks(runs, network, titles, columns=2):
    """A panel of each task's accuracy for each run that has a title, and the tidy numbers."""
    names = [name for name in titles if f"{network}.{name}" in runs]
    columns = min(columns, len(names))
    rows, frames = -(-len(names) // columns), []
    size = 7.5, 0.6 + 2.2 * rows
    figure, axes = plt.subplots(rows, columns, figsize=size, sharey=True, squeeze=False)
    for ax, name in zip(axes.flat, names, strict=True):
        run = runs[f"{network}.{name}"]
        accuracy, stream = kappel.curves(run), run.experiment.stream
        for task in range(stream.tasks):
            start = max(0, task * stream.epochs - 1)
            style = {"label": f"task {string.ascii_uppercase[task]}", "color": COLOURS[task % 10]}
            band(ax, np.arange(start, accuracy.shape[1]) + 1, accuracy[:, start:, task], **style)
            ax.axvline(task * stream.epochs, color=GREY, linewidth=0.5, linestyle=":")
        if name in REPORTED and stream.source.label == "mnist":
            tasks_done, reported = np.transpose(list(REPORTED[name].items()))
            style = {"color": "black", "markersize": 10, "clip_on": False}
            ax.plot(stream.epochs * tasks_done, reported, "*", label="task A in the paper", **style)
        ax.set(title=titles[name], xlabel="epoch", ylabel="test accuracy (%)")
        ax.set(ylim=(0, 100), xlim=(0, None))
        ax.label_outer()
        seed, epoch, task = np.nonzero(np.isfinite(accuracy))
        where = {"method": titles[name], "seed": seed, "epoch": epoch + 1, "task": task}
        frames.append(pd.DataFrame(where | {"accuracy": accuracy[seed, epoch, task] / 100}))
    legend_below(figure, axes.flat[0], 5)
    return figure, pd.concat(frames)


def draw_changes(four):
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.5, 3.5))
    layers = np.arange(1, four["plain"]["change"].shape[2] + 1)
    for method in (method for method in METHODS if method in four):
        band(left, layers, four[method]["change"][:, -1], marker="o", **METHODS[method])
    saved = kappel.saving(four["plain"], four["penalty"])
    band(right, layers, saved[:, 1], marker="o", label="after the second task", color=COLOURS[3])
    band(right, layers, saved[:, -1], marker="s", label="after the last task", color=COLOURS[4])
    axis = {"xlabel": "layer", "xticks": layers[:: 1 + len(layers) // 8]}
    left.set(title="Change since task A", ylabel="mean absolute change", **axis)
    right.set(title="Plain SGD less the penalty cascade", **axis)
    right.set_ymargin(0.3)
    right.legend(loc="upper left")
    legend_below(figure, left)
    return figure


def summary(four):
    rows = []
    for method, run in four.items():
        result = MethodResult(run.experiment, run)
        ends = result.matrix[:, -1, 0], result.matrix[:, -1, -1], result.accuracy
        changes = result.forgetting, result.backward_transfer, result.forward_transfer
        rows.append((METHODS[method]["label"], *(spread(100 * x, ".1f") for x in ends + changes)))
    transfers = "Backward transfer", "Forward transfer"
    return ("%", "First task", "Last task", "Mean", "Forgetting", *transfers), rows


def kept(runs, name):
    """Task A's accuracy after task B, in percent."""
    return kappel.a_after_b(runs[name]).mean()


# %% tags=["hide-input"]
@study.figure(
    "conv",
    f"Kappel's Fig. 2 and 9 on the narrow convolutional network, with our control. All but plain SGD have a rising c. Stars mark the paper's numbers. {BANDS}",
)
def conv_tasks(runs):
    return draw_tasks(runs, "conv", FOUR_TASKS, columns=3)


@study.passage
def collapse(runs):
    plain, trials = runs["conv.four.plain"], study.stored("conv", profile="search")
    best = max(kappel.a_after_b(trial)[0] for trial in trials.values())
    regained = 100 * plain["renormalised"][:, 1].mean()
    say(f"""
        **This network misses the baseline, so it gives no verdict.** Plain SGD keeps
        {kept(runs, "conv.four.plain"):.0f}% of task A after task B, against the paper's 60%, and with a cascade it
        keeps {kept(runs, "conv.four.penalty"):.0f}%. Both are near chance. In {len(trials)} shorter trials, at rates
        a thousandfold apart, nothing kept more than {best:.0f}%.

        BatchNorm's running statistics follow the current task, and no cascade protects them. At this width they are not the
        culprit: measured afresh on task A, they leave plain SGD at {regained:.0f}%.
    """)


# %% [markdown]
# The network suits permuted pixels badly, since it looks for local patterns and discards where they were. Might the
# paper's 128 filters leave room that 16 do not? We ran tasks A and B at three widths, on a tenth of the images.


# %% tags=["hide-input"]
@study.table(
    "Accuracy (%) after 5 epochs of each task on 6,000 images, in batches of 40. One seed each, tested on 1,000 images.",
    rerun=False,
)
def filters(runs):
    rows = []
    for run in runs.under("filters").values():
        method, ((learned, _), (left, new)) = run.experiment.method, kappel.matrix(run)[0]
        name = "Plain SGD" if method.name == "sgd" else "Penalty cascade"
        values = learned, left, 100 * run["renormalised"][0, 1], new
        rows.append((method.width, f"{name} at {method.lr:g}", *(f"{v:.0f}" for v in values)))
    return ("Filters", "Method", "A after A", "A after B", "With A's BatchNorm", "B after B"), rows


# %% [markdown]
# Width does not bring plain SGD near the baseline. But at 128 filters the rising $c$ keeps far more than at 16, and much
# of what it loses is in BatchNorm's statistics. So the paper's result may well hold on its own network. This is one seed
# of a short run, with no control for decay; `--profile full` runs the whole experiment on a GPU, and we have not.
#
# The paper's numbers look more like an [MLP](../book/glossary.md#mlp)'s. So we search MLPs with two hidden layers, over the scaling of
# the pixels, the width, the batch and the rate. Each is tested on held-out training images, with two seeds of its own.


# %% tags=["hide-input"]
@study.table(
    "Accuracy (%) without a cascade. The distance combines the three gaps to the paper, in units of 2, 10 and 10 points. A network that stops learning new tasks has none, since the paper's does not stop; we added that condition when the first choice died.",
    profile="search",
)
def baseline_search(runs):
    rows = [("The paper", "", "", "", "97.9", "60", "14", "", "")]
    for settings, run in zip(baseline.TRIED, runs.under("baseline").values(), strict=True):
        after_a, after_b, _, after_d = kappel.matrix(run)[:, :, 0].mean(0)
        distance = baseline.distance(run)
        cells = (
            *(settings[name] for name in ("scale", "width", "batch", "lr")),
            *(
                f"{after_a:.1f}",
                f"{after_b:.0f}",
                f"{after_d:.0f}",
                f"{baseline.worst_learned(run):.0f}",
            ),
            f"{distance:.1f}" if np.isfinite(distance) else "none",
        )
        rows.append([f"**{cell}**" if settings == baseline.CLOSEST else cell for cell in cells])
    results = "A after A", "A after B", "A after D", "Worst new task", "Distance"
    return ("Pixels", "Width", "Batch", "Rate", *results), rows


# %% [markdown]
# We freeze the closest, in bold. From here on we change only what the paper changes, and run its 10 seeds.
#
# Note how high that rate is. With a lower one and a wider network, a plain MLP forgets far less than the paper's.
#
# ## Four tasks
#
# The paper's main result is a pair of [claims](../book/glossary.md#claim). Without a cascade, task A falls from 97.9% to about 14% (we call
# that K3). With the cascade and a rising $c$, it stays above 80% after task B and ends near 40% (K4).


# %% tags=["hide-input"]
@study.figure(
    "fig2",
    f"Kappel's Fig. 2 and 9 on the frozen set-up, with two controls. All but plain SGD have a rising c. {BANDS}",
)
def mlp_tasks(runs):
    return draw_tasks(runs, "mlp", FOUR_TASKS)


# %% [markdown]
# The first claim is no real test, since we chose the set-up to meet it. It says only that such a network exists.
#
# Nor is the match perfect. We count a set-up as having the baseline if it comes within 2, 10 and 10 points of the three
# numbers; the first was 1 until these ten seeds missed that. And at so high a rate, some seeds of the plain network stop
# learning on tasks C and D, which the search's two seeds did not show. No MLP that we tried both stays healthy and falls
# to 14%. That weakens the comparisons with plain SGD after four tasks (K5 and K6), but not those after two.

# %% tags=["hide-input"]
study.verdict("K3")

# %% [markdown]
# The second is. On a network that forgets as the paper's does, its recipe works, and by more than it reports. But decay
# alone works just as well, so the credit is not the cascade's.
#
# The direct cascade's pull is not negligible. But it draws every weight towards where it *used to be*, which for the
# slow levels is the random start. That erodes old tasks and hinders new ones alike. We tried three couplings at two
# ratios, and the weakest pull won. It is then decay once more.

# %% tags=["hide-input"]
study.verdict("K4")

# %% [markdown]
# ### Why the penalty cannot matter
#
# That the penalty cascade equals decay is no accident of our runs. It follows from Eq. 13. With $N$ weights and a
# learning rate $\eta$, one step of the penalty moves a weight back by
#
# $$
# \frac{2 \eta c}{N}\, g\, (w - u_1)
# $$
#
# Now $g\,(w - u_1)$ is exactly what flows into the hidden levels in that step, and nothing leaks out of them. So over a
# whole run these flows add up to $\sum_k C_k \Delta u_k$, where $\Delta u_k$ is how far level $k$ has moved.
#
# Take a weight that moves one way, by $\Delta w$ in all. The levels move furthest if it jumps at the very start, and
# then Eq. 1 gives each $\Delta u_k$. Since $c \le 1$, the share of the weight's change that the penalty undoes is at most
#
# $$
# \frac{2 \eta}{N} \sum_k C_k \frac{\Delta u_k}{\Delta w}
# $$


# %% tags=["hide-input"]
@study.passage
def bound(runs):
    trial = runs["mlp.four.penalty"].experiment
    width, steps = trial.method.width, 4 * trial.stream.epochs * 60_000 // trial.stream.batch
    weights = sum(w.numel() for w in mlp(784, width, 10).parameters())
    ours, steep, large = (
        baseline.most_undone(trial.method.lr, count, steps, ratio)
        for count, ratio in ((weights, 2), (weights, 30), (1_188_748, 30))
    )
    say(f"""
        For our {weights:,} weights and {steps:,} steps that is **{ours:.2%}**. With the paper's steeper ratio of about 30
        between levels it is {steep:.1%}, and with its 1.19 million weights as well, {large:.2%}.
    """)


# %% [markdown]
# ### The accuracy matrix
#
# A whole run can be summed up by its [accuracy matrix](../book/glossary.md#accuracy-matrix): the accuracy on every task, after each
# task. Its diagonal is what was learned, and what lies below the diagonal is what was kept. The slider shows the
# matrix for each method.


# %% tags=["hide-input"]
@study.passage
def matrices(runs):
    four = runs.under("mlp.four")
    means = {METHODS[method]["label"]: kappel.matrix(run).mean(0) for method, run in four.items()}
    interactive.accuracy_matrices(means)


# %% [markdown]
# The field's usual scores all come from this matrix. [Forgetting](../book/glossary.md#forgetting) is how far the earlier tasks end below
# their best. [Backward transfer](../book/glossary.md#backward-transfer) is how they have changed since they were learned.
# [Forward transfer](../book/glossary.md#forward-transfer) is how far a task is above chance just before it is learned.


# %% tags=["hide-input"]
@study.table("At the end, as means over seeds with half their 95% intervals.")
def mlp_scores(runs):
    return summary(runs.under("mlp.four"))


# %% [markdown]
# ## How far the weights move
#
# The paper explains its gain by how little the weights change after task A. It claims that the cascade lowers that
# change in every layer, and that the middle layers change least (K5). It adds that the gap to plain SGD grows from two
# tasks to four (K6).


# %% tags=["hide-input"]
@study.figure("fig3", f"Kappel's Fig. 3 and 10. {BANDS}")
def mlp_changes(runs):
    return draw_changes(runs.under("mlp.four"))


# %% [markdown]
# With the cascade every layer moves far less, and the gap to plain SGD widens with more tasks. But the three lower
# lines coincide: the weights move just as little with decay alone.
#
# The first claim fails on its other half. Our first layer moves least, and not the middle one. With only three layers,
# that is a weak test of a remark about a deep network.

# %% tags=["hide-input"]
study.verdict("K5")
study.verdict("K6")

# %% [markdown]
# ## Two tasks, and other schedules
#
# The paper's appendix tries the penalty cascade on tasks A and B alone, in four ways. Each panel below has one claim.
#
# - With 13 levels and a constant $c = 0.95$, task A stays above 70%, ten points more than with no cascade (K7).
# - With the Adam optimiser in place of SGD, that benefit is lost (K9).
# - If $c$ steps from 0.5 to 0.95 at the switch, A stays near 90% at no cost to B (K10). This needs to be told when
#   the switch comes.
# - If $c$ steps to 1, B is not learned and A is kept (K11).


# %% tags=["hide-input"]
@study.figure("fig5to8", f"Kappel's Fig. 5-8. {BANDS}")
def mlp_schedules(runs):
    return draw_tasks(runs, "mlp", TWO_TASKS)


# %% [markdown]
# Read each as a statement about the learning rate. A constant $c = 0.95$ is a rate twenty times smaller. The step is a
# tenfold cut, made at just the right moment. And $c = 1$ is a rate of zero.

# %% tags=["hide-input"]
study.verdict("K7")
study.verdict("K10")
study.verdict("K11")

# %% [markdown]
# That also explains what puzzled the authors about Adam. It divides each gradient by its usual size, which cancels a
# constant factor $1 - c$, and that factor was the whole benefit. Ten seeds leave open whether Adam falls all the way
# to plain SGD.

# %% tags=["hide-input"]
study.verdict("K9")

# %% [markdown]
# ### Keeping against learning
#
# A network that stops learning keeps task A, so retention means something only beside what was learned of task B. The
# left panel below plots one against the other. A cascade that *helped* would lie above and to the right of decay alone.
#
# The right panel belongs to one more claim: that $c = 0.5$ does as well as $c = 0.95$, and that the number of levels
# hardly matters (K8).


# %% tags=["hide-input"]
@study.figure(
    "tradeoff",
    f"Left: keeping A against learning B, for each schedule that learns B at all. Right: the effect of the cascade's depth. {BANDS}",
)
def tradeoff(runs):
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.5, 3.5), sharey=True)
    schedules = {"four": "rising c", "loose": "c = 0.5", "stiff": "c = 0.95", "step": "step"}
    shown = {}
    for method, marker in {"plain": "s", "penalty": "o", "none": "x"}.items():
        found = {
            name: runs[f"mlp.{name}.{method}"]
            for name in schedules
            if f"mlp.{name}.{method}" in runs
        }
        a, b = np.transpose([kappel.matrix(run)[:, 1, :2].mean(0) for run in found.values()])
        left.plot(b, a, marker=marker, **METHODS[method] | {"linestyle": ""})
        for name, *point in zip(found, b, a, strict=True) if method == "penalty" else ():
            side, gap = ("right", -8) if name == "step" else ("left", 8)
            left.annotate(
                schedules[name], point, (gap, -3), textcoords="offset points", ha=side, size=8
            )
        shown |= {f"{METHODS[method]['label']}, {name}": run for name, run in found.items()}
    left.set(xlabel="task B after B (%)", ylabel="task A after B (%)", xmargin=0.25)

    deep = [*runs.under("mlp.depth").values(), runs["mlp.stiff.penalty"]]
    depths = [run.experiment.method.depth for run in deep]
    shown |= {f"Penalty cascade, depth {run.experiment.method.depth}": run for run in deep}
    accuracy = np.stack([kappel.a_after_b(run) for run in deep], axis=1)
    band(right, depths, accuracy, marker="o", **METHODS["penalty"])
    right.set(title="With c = 0.95", xlabel="hidden levels", xticks=depths)
    legend_below(figure, left)
    results = Results({name: MethodResult(run.experiment, run) for name, run in shown.items()})
    return figure, results.frame()


# %% [markdown]
# Depth hardly matters, as the paper says, but for a reason that it does not give: the penalty's pull is too weak for
# anything behind it to matter. Nor could levels past the eighth move in a run this short, as each is four times slower
# than the last.

# %% tags=["hide-input"]
study.verdict("K8")

# %% [markdown]
# ## Where does a cascade help?
#
# Decay has its own price: the later a task comes, the more slowly it is learned.
#
# A cascade has something that decay lacks: its slow levels *remember* where the weights have been. With
# `pull="none"` the weights learn each new task at full speed, and `with cascade.at_level(k):` lends the network level
# $k$ for a test. Here is that on the small digits, after the four tasks.

# %%
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
cascade = Cascade(torch.optim.SGD(network.parameters(), 0.5), depth=4, coupling=0.1, pull="none")
for x in tasks:
    for rows in train.repeat(5).split(40):
        cascade.zero_grad()
        nn.functional.cross_entropy(network(x[rows]), labels[rows]).backward()
        cascade.step()

# %% tags=["tolerance=0/6"]
for level in range(5):
    with cascade.at_level(level):
        right = [(network(x[test]).argmax(1) == labels[test]).float().mean() for x in tasks]
    print(f"level {level}:", *(f"{share:.0%}" for share in right))

# %% [markdown]
# Level 0 is the network itself, and knows little but the last task. The slower levels trade that for the earlier ones.
#
# Is this better than the alternatives? The obvious rival is PyTorch's moving average of the weights, which we give the
# same six time scales. Another is their plain mean since the start, which has no setting. We also give the direct pull a
# proper search, at a constant rate and at a decaying one.
#
# Each method is tuned on a stream of five permutations, one epoch each, and then meets one of twenty.


# %% tags=["hide-input"]
@study.table(
    "Mean accuracy (%) on the tasks so far, on the frozen set-up's network, with half its 95% interval. Each test uses a fifth of the test images.",
    rerun=False,
)
def unknown(runs):
    labels = {
        "plain": "SGD at a constant rate",
        "decay": "Decay alone",
        "pull": "Direct cascade, constant rate",
        "pull_and_decay": "Direct cascade with decay",
        "level": "A level of a cascade with no pull",
        "average": "A moving average",
        "mean": "The plain mean",
    }
    rows = []
    for name, label in labels.items():
        run = runs[f"slow.stream.{name}"]
        if name in unknown_length.BEST:
            chosen, so_far = unknown_length.BEST[name], run["so_far"]
        else:
            lr, copy = unknown_length.BEST_COPIES[name]
            chosen, so_far = {"lr": lr}, run["copies"][:, copy]
            if name != "mean":
                chosen["steps"] = slow_copies.spans(run.experiment.method.coupling)[
                    copy % slow_copies.DEPTH
                ]
        settings = ", ".join(f"{key} {value:g}" for key, value in chosen.items())
        rows.append((label, settings, *(spread(100 * so_far[:, n], ".1f") for n in (0, 1, 3))))
    return ("Method", "Tuned to", "5 tasks", "10 tasks", "20 tasks"), rows


# %% [markdown]
# At the length that it was tuned for, a slow level beats the best constant rate by about three points, while the weights
# themselves learn at ten times that rate. But a moving average does as well, and decay does better.
#
# On the longer stream a copy's time scale is too short, and it falls behind even constant SGD. A slower level would have
# been better, and a cascade keeps them all, but none of them beats the plain mean at 20 tasks. The direct pull never
# helps: its best coupling is the weakest that we tried. Decay wins at every length here.
#
# Cao's [Pendulum agents](reinforcement_learning.ipynb) forget with no change of task: their reward swings up and down. Does a slow copy
# of the actor swing less?


# %% tags=["hide-input"]
@study.figure(
    "pendulum",
    "A Bundle without a clock on Pendulum, over the second half of 400 episodes: the test reward of each slow copy of its actor, and how far that falls below its best so far. No copy was picked. Lines are means of 3 seeds.",
    rerun=False,
)
def pendulum(runs):
    constant, decaying = runs["slow.pendulum.constant"], runs["slow.pendulum.decay"]
    spans = slow_copies.spans(constant.experiment.coupling)
    figure, axes = plt.subplots(1, 2, figsize=(7.5, 3.3))
    for ax, statistic in zip(axes, (np.mean, drawdown), strict=True):

        def late(rewards, statistic=statistic):
            return statistic(rewards[:, rewards.shape[1] // 2 :]).mean()

        for kind, label, colour in (
            ("level", "cascade's level", BLUE),
            ("average", "moving average", ORANGE),
        ):
            values = [late(constant["copies"][:, copy]) for copy in slow_copies.KINDS[kind]]
            ax.plot(spans, values, "o-", label=label, color=colour)
        ax.axhline(late(constant["testing"]), color=GREY, label="the actor itself")
        ax.axhline(
            late(decaying["testing"]), color=RED, linestyle="--", label="with a decaying rate"
        )
        ax.set(xscale="log", xlabel="time scale of the copy, in steps")
    axes[0].set(ylabel="mean test reward")
    axes[1].set(ylabel="mean fall below its best")
    legend_below(figure, axes[0])
    return figure


# %% [markdown]
# It does, if its time scale is some hundreds or thousands of steps: the copy earns more than the actor, and falls less
# far. A much slower one averages over policies that have little in common, and fails. Again a moving average does as
# well as a level, and a decaying rate gives much of the same. Most of the gain comes from one seed of the three.
#
# So a cascade helps where an average of the weights would, and we found nothing that only a cascade can do.
#
# ## Exercises
#
# **1.** Take 90,000 weights, $g = 0.5$, $c = 0.95$ and a learning rate of 1. How much of the gap $u_1 - w$ does the
# penalty cascade's pull close in one step? And the direct cascade's?
#
# <details><summary>Solution</summary>
#
# The penalty's gradient is $2 c g (w - u_1) / N$ for $N$ weights, so it closes about $10^{-5}$ of the gap. The direct pull
# closes $g$, a half. Worse, $u_1$ follows $w$ at the rate $g / 2$, so a coupling large enough to pull also leaves almost no
# gap to pull on.
#
# ```python
# closed = {}
# for pull in ("penalty", "direct"):
#     w = torch.zeros(90_000, dtype=torch.float64, requires_grad=True)
#     cascade = Cascade(torch.optim.SGD([w], lr=1), coupling=0.5, pull=pull, exact=True)
#     cascade.reset()
#     w.data += 1  # a gap of 1
#     if pull == "penalty":
#         cascade.loss(torch.tensor(0.0), c=0.95).backward()
#     cascade.step()
#     closed[pull] = 1 - w[0].item()
# assert 1e-5 < closed["penalty"] < 1.1e-5
# assert closed["direct"] == 0.5
# ```
#
# </details>
#
# **2.** Would a direct cascade that started from *trained* weights behave differently? Train on task A, and then leave the
# cascade to itself, with and without a call to `reset()`, which sets every level to its weight.
#
# <details><summary>Solution</summary>
#
# Yes. The hidden levels start equal to the weights, and the deep ones hardly move. From a random start they pull towards
# that random start, like weight decay, and the loss on A climbs back. After `reset()` they hold the weights at A's solution,
# like [EWC](../book/glossary.md#ewc). But that needs to be told when A ends.
#
# ```python
# def rise_in_loss(reset):
#     torch.manual_seed(0)
#     network = nn.Linear(64, 10)
#     cascade = Cascade(torch.optim.SGD(network.parameters(), lr=1), coupling=0.01)
#     for _ in range(100):
#         nn.functional.cross_entropy(network(images), labels).backward()
#         cascade.step()
#         cascade.zero_grad()
#     learned = nn.functional.cross_entropy(network(images), labels)
#     if reset:
#         cascade.reset()
#     for _ in range(1000):
#         cascade.step()  # no gradient: only the pull
#     return nn.functional.cross_entropy(network(images), labels) / learned
#
# assert rise_in_loss(reset=False) > 2
# assert rise_in_loss(reset=True) == 1
# ```
#
# </details>
#
# ## Appendix: the other searches
#
# The next cell, which is folded, lists their trials.


# %% tags=["hide-cell"]
@study.table(
    "Mean final accuracy (%) on held-out training images, from one seed that no figure reports. The best is in bold. The convolutional trials have 3 epochs a task, and there the cascade and decay alone share the rate that is best for both. For the slow copies this is the accuracy of the best copy.",
    profile="search",
)
def searches(runs):
    found = {"direct": permuted_mnist.direct_search()}
    found |= {f"conv.{name}": search for name, search in kappel_network.searches().items()}
    found |= {f"slow.{name}": search for name, search in unknown_length.searches().items()}
    rows = []
    for name, search in found.items():
        trials = runs.under(name).values()
        scores = [100 * (run["copies"].max() if "copies" in run else score(run)) for run in trials]
        cells = []
        for settings, value in zip(search.tried, scores, strict=True):
            text = ", ".join(f"{key} {setting:g}" for key, setting in settings.items())
            text += f": {value:.1f}" if np.isfinite(value) else ": diverged"
            cells.append(f"**{text}**" if value == np.nanmax(scores) else text)
        rows.append((f"`{name}`", "; ".join(cells), ", ".join(search.edges(search.best(scores)))))
    return ("Run", "Settings tried", "Best at the grid's edge"), rows


# %% [markdown]
# ## Rerun it yourself
#
# The next cell trains small networks on 8 × 8 digits, and draws the figures from your own runs. They get two or three
# epochs a task and another rate, so they learn far less and may rank differently. Change `parameters` above, or from a
# terminal: `cllib run permuted_mnist -p epochs 10`.

# %% tags=["nbval-ignore-output"]
own = study.rerun()

# %% tags=["remove-cell"]
# For the tests, which compare these early losses with the accepted ones.
study.openings(own, "mlp.four", "mlp.adam.penalty", "conv.four.plain")

# %% tags=["remove-cell", "tolerance=0.1/3"]
# The MLP's results repeat well enough on other machines to be compared too.
if own:
    table(*summary(under(own, "mlp.four")))
