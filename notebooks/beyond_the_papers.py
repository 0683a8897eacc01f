# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Beyond the papers
#
# > **In short.** A learner need not be told when its task changes, and need not replay old data.
# > `ContinualClassifier` covers each class with small local models, and learns in one pass whether
# > classes arrive in turn, images rotate or pixels are permuted. It is a mixture of probabilistic
# > PCA, and no neural network. It pays in memory, and it meets several of its targets only just,
# > and misses a few.
#
# Both papers ask how a network can keep an old task while it learns a new one. This chapter asks
# what a user would: which learner should I give my [stream](../book/glossary.md#stream)? We hold ours to four rules.
#
# - It sees only `partial_fit(X, y)`, and each row once. A label may first appear at any time.
# - It is told of no task, and a batch may straddle two.
# - It does not [replay](../book/glossary.md#replay) stored rows, and it predicts each row alone.
# - One set of defaults serves every stream.
#
# [Cao (2019)](https://arxiv.org/abs/1903.03511) borrows a picture from geometry: data lie on a curved surface, and each place on it
# deserves its own linear map. Geometers cover such a surface with an *atlas* of flat *charts*, as
# they do the Earth. We take that literally. A chart is a count of nearby rows of one class, their
# mean, and the directions in which they vary most.
#
# ## The experiment in small
#
# A network forgets because each new row moves weights that old rows needed. Counts, means and
# covariances have no such trouble. Two groups of rows, with shares $p$ and $q$ of the total, merge
# exactly, in either order:
#
# $$
# \mu = p\, \mu_1 + q\, \mu_2, \qquad
# \Sigma = p\, \Sigma_1 + q\, \Sigma_2 + p\, q\, (\mu_1 - \mu_2)(\mu_1 - \mu_2)^\top
# $$
#
# Let us check that the library's charts lose nothing. It covers one species of iris with several
# charts. If we merge them by this rule, the covariance of all the rows should come back.

# %%
from functools import reduce

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_iris

import cllib


def merge(first, second):
    (n1, mean1, covariance1), (n2, mean2, covariance2) = first, second
    p, q, gap = n1 / (n1 + n2), n2 / (n1 + n2), mean1 - mean2
    covariance = p * covariance1 + q * covariance2 + p * q * np.outer(gap, gap)
    return n1 + n2, p * mean1 + q * mean2, covariance


flowers, species = load_iris(return_X_y=True)
charts = cllib.ContinualClassifier(random_state=0).fit(flowers, species).charts_
parts = [(c.rows, c.mean, c.directions.T @ c.directions) for c in charts if c.label == 0]
_, _, merged = reduce(merge, parts)
exact = np.cov(flowers[species == 0].T, bias=True)
print("several charts:", len(parts) > 1)
print("agrees with the library:", np.allclose(merged, exact, atol=1e-5))

# %% [markdown]
# Now the case that networks find hardest. Small images of digits arrive two classes at a time, and
# never return: this is [class-incremental](../book/glossary.md#class-incremental) learning. We compare the atlas with a network under
# plain SGD, and with the simplest atlas there is, one mean for each class.

# %% mystnb={"image": {"alt": "Accuracy on all ten digits as pairs of them arrive. The atlas and the nearest mean climb steadily, the atlas higher, while the network stays near a fifth."}}
stream = cllib.Stream("digits", change="split", tasks=5, batch=10)
methods = {
    "Atlas": cllib.ContinualClassifier(),
    "Nearest mean": cllib.baselines.NearestMean(),
    "Network, SGD": cllib.baselines.SGD(lr=0.1),
}
results = cllib.compare(stream, methods, seeds=2, progress=False)

figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
for name, result in results.items():
    ax.plot([2, 4, 6, 8, 10], 100 * result.matrix.mean((0, 2)), "o-", label=name)
ax.set(xlabel="classes seen so far", ylabel="accuracy on all ten (%)", ylim=(0, 104))
ax.legend()
plt.show()

# %% [markdown]
# The network knows only the latest pair. The other two keep every class, since a row changes only
# what belongs to its own. The atlas does better than one mean because it also knows how a digit may
# vary. Change `"split"` to `"rotated"` or `"permuted"`, and run the cell again.
#
# ## How the atlas works
#
# **Learning.** A row joins the chart of its own class whose mean is nearest. The chart merges it by
# the rule above, and then keeps only its 24 longest *principal directions*, the leading eigenvectors
# of $\Sigma$. Each column is measured by its own range, so units do not matter.
#
# **Growing.** A chart that has too many rows splits in two, across its longest direction. Rows that
# lie far from every chart of their class open a new one. That is all that happens when a new task
# begins, so no boundary is needed.
#
# **Shrinking.** The state has a budget, 64 MB unless you set `max_bytes`. At the budget, neighbouring
# charts merge. A chart that keeps claiming other classes' rows is dropped, which is how the atlas
# follows labels that change. Rows that lie in no chart's plane are a new task, and count against none.
#
# **Predicting.** A chart stands for a flat cloud: wide along its directions, and thin in all others.
# A row gets the class whose nearby clouds make it most likely.

# %% tags=["parameters", "hide-cell"]
# These settings are for the last section, "Rerun it yourself".
profile = "quick"  # or "paper"
seeds = None  # the profile's own number
parameters = {}  # settings to change, such as {"dataset": "mnist"}
fresh = False  # retrain even what is stored
device = "auto"  # or "cpu", "cuda"
prepared = None  # set by `cllib run`, in place of all the above

# %% tags=["hide-cell"]
from cllib.book.chapters import beyond_the_papers as beyond
from cllib.book.chapters import one_pass
from cllib.book.chapters.more_data import CONCEPT_ROWS, TABLE_CLASSES
from cllib.book.figures import COLOURS, MARKERS, band, smooth
from cllib.book.study import Study, say
from cllib.book.tables import markdown, spread
from cllib.learner.budget import MAX_QUEUED, MAX_UNREAD
from cllib.training.metrics import mean_interval

study = Study("beyond_the_papers", profile, seeds, parameters, fresh, device, prepared)
METHODS = {
    "atlas": "Atlas (ours)",
    "owm": "OWM",
    "routed": "Routed networks",
    "lda": "Streaming LDA",
    "ridge": "Ridge on random features",
    "replay": "Replay",
    "neighbours": "Nearest neighbours",
}
STREAMS = {
    "split": "Split MNIST",
    "fashion": "Split Fashion-MNIST",
    "resnet": "Split ResNet-18 features",
    "rotated": "6 rotations",
    "permuted": "10 permutations",
    "hundred": "100 permutations, a tenth of the rows",
}
COSTS = "State (MB)", "Learning (s)", "Seeds"


def score(run):
    """Each seed's accuracy, in percent."""
    return run.experiment.headline(run)[1]


def megabytes(run):
    return run["bytes"].max() / 1e6


def costs(run):
    seconds = f"{run['seconds'].mean():.0f}" if "seconds" in run else ""
    return f"{megabytes(run):.1f}", seconds, len(run.seeds)


def folded(summary, text):
    say(f"<details><summary>{summary}</summary>\n\n{text}\n\n</details>")


# %% tags=["hide-input"]
@study.figure(
    "charts",
    "The three largest charts of each digit, after split MNIST. A chart's mean is a way of writing "
    "the digit. A direction is a way of varying it: add ink where it is red, and take ink away "
    "where it is blue.",
    rerun=False,
)
def _(runs):
    charts = runs["portrait.atlas"]["charts"][0].astype(float)  # (class, chart, picture, pixel)
    rows = {
        "third mean": charts[:, 2, 0],
        "second mean": charts[:, 1, 0],
        "first mean": charts[:, 0, 0],
        **{f"its direction {number}": charts[:, 0, number] for number in (1, 2, 3)},
    }
    figure, axes = plt.subplots(len(rows), figsize=(7, 3.5))
    for ax, (label, pictures) in zip(axes, rows.items(), strict=True):
        strip = np.hstack(pictures.reshape(-1, 28, 28))
        if "mean" in label:
            ax.imshow(strip, cmap="gray_r")
        else:
            ax.imshow(strip, cmap="RdBu_r", vmin=-abs(strip).max(), vmax=abs(strip).max())
        ax.set_ylabel(label, rotation=0, ha="right", va="center")
        ax.set(xticks=[], yticks=[], frame_on=False)
    return figure


# %% tags=["hide-input"]
say(f"""
    **Some rows do wait.** For speed, up to {MAX_UNREAD - 1} of the latest rows wait to be learned
    together, and predictions do not know of them. Up to {MAX_QUEUED:,} more have moved their chart's
    mean, and wait to update its directions. Each is used once and then dropped, and all of them
    count in the sizes below. A chart of one row is that row, so the atlas is no promise of privacy.
""")

# %% [markdown]
# **Little of this is new.** [Hinton, Revow and Dayan (1995)](http://www.cs.toronto.edu/~hinton/absps/pancake.html) recognised digits by a mixture of local
# PCA models for each class, and [Tipping and Bishop (1999)](../book/bibliography.md) made such mixtures a probability
# model. [Van de Ven, Li and Tolias (2021)](https://arxiv.org/abs/2104.10093) learn classes in turn by giving each its own
# generative model. We fit the mixture in one pass and within a budget, and give it heavy tails.
#
# ## The targets
#
# We set these targets before building the learner. Accuracy is on test rows after the whole stream,
# as a mean over its tasks. After ± comes half a 95% interval over [seeds](../book/glossary.md#seed), which change the order of
# the rows and the permutations, but not the test images. A target is met if the mean meets it, in
# every seed within the bytes. Several lie on the line, so other seeds could miss.


# %% tags=["hide-input"]
@study.table("The atlas with its defaults. Times are for one CPU core.", rerun=False)
def _(runs):
    def row(label, name, least, most_megabytes=64):
        run = runs[name]
        met = round(float(score(run).mean()), 3) >= least and megabytes(run) <= most_megabytes
        target = f"{least:.4g}" + (f" in {most_megabytes} MB" if most_megabytes < 64 else "")
        return label, target, spread(score(run), ".2f"), "met" if met else "**missed**", *costs(run)

    def worst_table(label, rival, ours, most, measure):
        means = {k: score(run).mean() for k, run in runs.under("tables").items()}
        gaps = {t: measure(means[f"{rival}.{t}"] - means[f"{ours}.{t}"]) for t in TABLE_CLASSES}
        worst, count = max(gaps, key=gaps.get), sum(gap <= most for gap in gaps.values())
        verdict = "met" if count == len(gaps) else f"**missed** on {len(gaps) - count} of 8"
        seeds = len(runs[f"tables.{ours}.{worst}"].seeds)
        return label, f"within {most}", f"{gaps[worst]:.2f} ({worst})", verdict, "", "", seeds

    in_order, lda = (score(runs[name]).mean() for name in ("sorted.atlas", "resnet.lda"))
    rows = [
        row("Split MNIST, five pairs", "split.atlas", 98.3, 25),
        row("MNIST, one class at a time", "sorted.atlas", 98.3, 25),
        row("MNIST shuffled, within 1 of that", "shuffled.atlas", in_order - 1),
        row("Split Fashion-MNIST", "fashion.atlas", 88),
        row("Split ResNet-18 features, above streaming LDA", "resnet.atlas", max(83, lda)),
        row("MNIST in 6 rotations of 30°", "rotated.atlas", 97.5),
        row("10 permutations", "permuted.atlas", 98),
        row("100 permutations", "full_hundred.atlas", 96),
        row("SEA drift, within 3 of cllib 0.1's 98", "drift.sea", 95),
        row("Sine drift, within 3 of cllib 0.1's 86", "drift.sine", 83),
        worst_table("Sorted tables: most behind an MLP", "mlp", "sorted", 3, float),
        worst_table("Shuffled tables: furthest from sorted", "shuffled", "sorted", 1, abs),
    ]
    return ("Stream", "Target (%)", "Ours (%)", "", *COSTS), rows


# %% [markdown]
# ## Accuracy for the memory
#
# A learner that may keep everything has nothing to forget. So a fair comparison shows accuracy
# beside *state*: all the bytes that a [method](../book/glossary.md#method) carries from one batch to the next. Six rivals get
# the same rows in the same order, once. All have five seeds, except on the 100
# permutations, where they have one.
#
# - **OWM**, orthogonal weight modification ([Zeng et al. 2019](https://arxiv.org/abs/1810.01256)), changes a network's weights only in
#   directions that earlier inputs did not use.
# - **Routed networks** are a small network for each task, and a router that tells tasks apart by
#   their mean image. They are told how many tasks there are.
# - **Streaming LDA** ([Hayes and Kanan 2019](../book/bibliography.md)) keeps a mean for each class, and one covariance for all.
# - **Ridge on random features** fits a linear rule, exactly, to fixed random functions of the input.
#   [RanDumb](https://arxiv.org/abs/2402.08823) is a much larger relative.
# - **Replay** trains a network on each batch together with stored rows, and **nearest neighbours**
#   lets stored rows vote. Both get about the atlas's bytes, and store a pixel in one.


# %% tags=["hide-input"]
def owm_megabytes(*widths):
    """Weights and projectors, in float32."""
    layers = zip(widths, widths[1:], strict=False)
    return 4e-6 * sum((ins + 1) * (outs + ins + 1) for ins, outs in layers)


PUBLISHED = {  # name, MB by our count, accuracy
    "split": [("RanDumb", 4e-6 * 25_000**2, 98.3), ("", 4e-6 * 784 * 794, 87.30)],
    "permuted": [
        ("OWM", owm_megabytes(784, 100, 10), 95.21),
        ("", owm_megabytes(784, 800, 800, 10), 97.63),
        ("OWM", owm_megabytes(784, 2000, 2000, 10), 97.86),
        ("MESU", 8e-6 * 199_210, 92.46),
    ],
    "hundred": [("OWM", owm_megabytes(784, 2000, 2000, 10), 85.4)],
}


def share(percent):
    """Kept off 0 and 1, which the stretched axis cannot show."""
    return np.clip(np.divide(percent, 100), 0.08, 0.994)


def draw_stream(ax, runs, topic):
    for (method, label), colour, marker in zip(METHODS.items(), COLOURS, MARKERS, strict=False):
        names = [f"small.{method}"] * (topic == "split") + [f"{topic}.{method}"]
        if found := [runs[name] for name in names if name in runs]:
            sizes, means = [megabytes(r) for r in found], [share(score(r).mean()) for r in found]
            style = {"color": colour, "linewidth": 1, "zorder": 3 if method == "atlas" else 2}
            ax.plot(sizes, means, marker=marker, label=label, **style)
            for size, run in zip(sizes, found, strict=True):
                if len(run.seeds) > 2:
                    ax.vlines(size, *share(mean_interval(score(run))[1:]), **style)
    stream = runs[f"{topic}.atlas"].experiment.stream
    is_as_stored = stream == beyond.paper()[f"{topic}.atlas"].experiment.stream
    for name, size, accuracy in PUBLISHED.get(topic, []) if is_as_stored else []:
        point = size, share(accuracy)
        ax.plot(*point, "*", color="black", fillstyle="none", markersize=10, label="Published")
        ax.annotate(name, point, (8, -3), textcoords="offset points", size=8)
    ax.set_title(STREAMS[topic] if is_as_stored else str(stream))
    ax.set(xscale="log", yscale="logit", ylim=(0.07, 0.995))
    ticks = [20, 50, 80, 90, 95, 98, 99]
    ax.set_yticks(share(ticks), map(str, ticks))
    ax.minorticks_off()
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xmargin(0.25)
    ax.grid(axis="y", alpha=0.25)


@study.figure(
    "memory",
    "Final accuracy against state: up and to the left is better. The accuracy axis is stretched "
    "towards 100%. Lines join two budgets of one method, and bars are 95% intervals, from 3 seeds up.",
)
def _(runs):
    streams = [stream for stream in STREAMS if f"{stream}.atlas" in runs]
    rows, columns = (3, 2) if len(streams) > 1 else (1, 1)
    size = 7, 1 + 2.4 * rows
    figure, axes = plt.subplots(
        rows, columns, figsize=size, sharex=True, sharey=True, squeeze=False
    )
    for ax, stream in zip(axes.flat, streams, strict=False):
        draw_stream(ax, runs, stream)
        ax.set(xlabel="state (MB)", ylabel="accuracy (%)")
        ax.label_outer()
    handles, labels = axes[0, 0].get_legend_handles_labels()
    named = dict(zip(labels, handles, strict=True))
    figure.legend(named.values(), named, loc="outside lower center", ncols=4)
    return figure


# %% tags=["hide-input"]
@study.passage
def _(runs):
    def best_rival(stream):
        means = {k: score(run).mean() for k, run in runs.under(stream).items()}
        ours = means.pop("atlas")
        rival = max(means, key=means.get)
        name = (STREAMS | {"small": "Split MNIST in 2.5 MB"})[stream]
        return name, f"{ours:.2f}", METHODS[rival], f"{means[rival]:.2f}"

    streams = "split", "small", *list(STREAMS)[1:]
    say(
        markdown(("Stream", "Atlas (%)", "Best rival that we ran", "(%)"), map(best_rival, streams))
    )
    rows = [
        (STREAMS.get(stream, STREAMS["split"]), METHODS[k], spread(score(run), ".2f"), *costs(run))
        for stream in streams
        for k, run in runs.under(stream).items()
    ]
    header = "Stream", "Method", "Accuracy (%)", *COSTS
    folded("Every point's accuracy, size, time and seeds", markdown(header, rows))


# %% [markdown]
# Stars are published figures, at sizes that we counted from each model's shape. The one on our
# streaming LDA is that method's, and OWM has three sizes. The networks among them make many passes
# over each task, which our rules forbid.


# %% tags=["hide-input"]
@study.passage
def _(runs):
    def ours(stream):
        run = runs[f"{stream}.atlas"]
        return f"{spread(score(run), '.2f')}% in {megabytes(run):.0f} MB"

    say(f"""
        **Against the best results that we know of.** On split MNIST that is RanDumb's 98.3%, whose
        covariance takes 2.5 GB; the atlas gets {ours("split")}. We know that figure from others'
        reports, and could not check it against the paper's table. On ten permutations it is OWM's
        97.86%, against our {ours("permuted")}. A gap of a tenth of a point is ten test images in
        a task, so read both as close. On 100 permutations OWM reports 85.4%. The atlas gets
        {ours("full_hundred")}, from one seed.
    """)


# %% [markdown]
# ## Tables, and labels that drift
#
# Tables bring other troubles: few rows, and columns in unrelated units. Here eight public ones arrive
# unscaled, one class at a time or shuffled. The yardstick is no continual learner at all. It is
# scikit-learn's [MLP](../book/glossary.md#mlp), which gets standardised columns and up to 500 passes over all the rows.


# %% tags=["hide-input"]
@study.table(
    "Accuracy (%) on a fixed quarter of each table, as a mean over its classes. The first four "
    "tables come with scikit-learn, and the others with river.",
    rerun=False,
)
def _(runs):
    rows = [
        (
            name,
            *(
                spread(score(runs[f"tables.{k}.{name}"]), ".1f")
                for k in ("sorted", "shuffled", "mlp")
            ),
        )
        for name in TABLE_CLASSES
    ]
    return ("Table", "Atlas, sorted", "Atlas, shuffled", "MLP, all at once"), rows


# %% [markdown]
# Sometimes forgetting is right. Under *drift* the same input changes its label, and the old answer
# must go. We use two rules from the library river, each with four phases of 5,000 rows. In SEA a
# straight boundary shifts a little. In Sine the two labels swap, and the boundary changes shape.
# Each batch of ten rows is predicted before it is learned.


# %% tags=["hide-input"]
@study.figure(
    "drift",
    "The atlas's accuracy on the next batch, smoothed over the last 200 rows. The rule changes at "
    "the dotted lines. Bands are one standard deviation over seeds.",
    rerun=False,
)
def _(runs):
    figure, axes = plt.subplots(1, 2, figsize=(7, 2.6), sharey=True)
    for ax, (name, title) in zip(axes, {"sea": "SEA", "sine": "Sine"}.items(), strict=True):
        accuracy = 100 * smooth(runs[f"drift.{name}"]["accuracy"], 20)
        band(ax, 10 * np.arange(1, 1 + accuracy.shape[1]), accuracy, label=title, linewidth=1)
        for phase in (1, 2, 3):
            ax.axvline(phase * CONCEPT_ROWS, color="grey", linestyle=":")
        ax.set(title=title, xlabel="rows so far", ylabel="accuracy (%)")
        ax.label_outer()
    return figure


# %% [markdown]
# ## Where it loses
#
# - **On good features, simpler rules do as well.** On the ResNet's features, ridge regression is
#   level with it or ahead, and streaming LDA comes within a point on a seventh of the memory.
# - **On permutations it is large.** Each task needs charts of its own, and at the budget they grow
#   coarse. Routed networks come within about three points on ten tasks, in under a megabyte, and
#   OWM's published networks come closer still on a fifth of the atlas's memory.
# - **On very long streams it fades.** With 100 permutations the budget leaves about three charts for
#   each class of each task, which costs two points against ten permutations.
# - **On tables it only keeps up.** An MLP that sees everything is ahead on several.
# - **It learns no features.** It measures distance in the columns that it is given, so columns of
#   noise hurt it (Exercise 3). For photographs, give it a pretrained network's features.
# - **It is not fast at everything.** On MNIST it learns a single row far faster than scikit-learn's MLP,
#   but is slower at learning a hundred and at predicting one. `python -m benchmarks --only classifier`
#   times all three.
# - **It is slow to notice a small drift.** A chart goes only once it is clearly wrong, so on SEA it
#   trails the network that was the default in cllib 0.1.
#
# ## If it must be a network
#
# The atlas learns no features, and it only classifies. For a PyTorch model of your own there is
# `PrecisionSGD`. The [cascade](../book/glossary.md#cascade) is [a Gaussian prior](cascade_bayes_proof.ipynb), equally stiff in every direction. But a
# layer can change freely along any direction that its earlier inputs never took. So let each layer
# sum its inputs' second moments in $S$, and divide the gradient by that:
#
# $$
# W \leftarrow W - \eta\, \nabla_W L\, (I + S / \lambda)^{-1}, \qquad
# S \leftarrow S + \langle x x^\top \rangle_\text{batch}
# $$
#
# This is a close relative of OWM, and it too needs no boundaries. It protects linear, convolution,
# attention, embedding and norm layers. We try it on a small convolutional network with one output
# layer, which sees MNIST once and then Fashion-MNIST once. The target is to keep 85% on MNIST, and
# to learn Fashion-MNIST within 3 points of Adam.


# %% tags=["hide-input"]
@study.passage
def _(runs):
    rows, final = [], {}
    for name, label in {"precision": "`PrecisionSGD`", "adam": "Adam"}.items():
        run = runs[f"conv.{name}"]
        matrix = 100 * run["matrix"]
        columns = matrix[:, 0, 0], matrix[:, 1, 0], matrix[:, 1, 1]
        rows.append((label, *(spread(values, ".1f") for values in columns), *costs(run)))
        final[name] = matrix[:, 1].mean(0)
    say(markdown(("", "MNIST at first (%)", "MNIST kept (%)", "Fashion (%)", *COSTS), rows))
    (kept, learned), (_, adam) = final.values()
    say(f"The target is **{'met' if kept >= 85 and learned >= adam - 3 else 'missed'}**.")


# %% [markdown]
# ## The papers' open questions
#
# These runs use four permutations of MNIST at 3 epochs each, and an MLP. That is far smaller than
# the experiment of [Kappel et al. (2021)](https://openreview.net/forum?id=E1xIZf0E7qr), so read them as a first look.
#
# **Can a network keep 90% on all four tasks, without being told when they switch?** Kappel et al. end
# with their first task near 40%, and leave this open. `ContinualClassifier(hidden=(200, 200))` is a
# network under `PrecisionSGD`. It clusters rows as they come, and gives each cluster its own quarter
# of the first layer: a coarse form of Cao's [interpreters](../book/glossary.md#interpreter).


# %% tags=["hide-input"]
@study.passage
def _(runs):
    run = runs["kappel.network"]
    final = 100 * run["matrix"][:, -1]
    say(f"""
        **{"Yes" if final.min() > 90 else "Not here"}.** It ends at {spread(score(run), ".2f")}%, in
        {megabytes(run):.1f} MB. The lowest of any task, in any of {len(run.seeds)} seeds, is
        {final.min():.2f}%. Permutations flatter it, since their mean images tell them apart. When
        classes arrive in turn, use the atlas.
    """)


# %% [markdown]
# **Does a wider network help the cascade, or a schedule that rises more slowly? Does a
# [Bundle](../book/glossary.md#bundle) forget less on images?** Cao's layer as printed would need 123 million parameters here, so we
# use `BundleLinear(rank=41)`, which matches the MLP's number.


# %% tags=["hide-input"]
@study.table("One seed each, at a rate tuned for each row.", rerun=False)
def _(runs):
    labels = {
        "narrow": "Penalty cascade, width 50",
        "cascade": "Penalty cascade, width 200",
        "wide": "Penalty cascade, width 400",
        "logarithmic": "Penalty cascade, width 200, logarithmic schedule",
        "mlp": "MLP",
        "bundle": "Bundle",
        "mlp_direct": "MLP with the direct cascade",
        "bundle_direct": "Bundle with the direct cascade",
    }
    rows = []
    for name, label in labels.items():
        matrix = 100 * runs[f"open.{name}"]["matrix"][0]
        values = matrix[-1].mean(), matrix[-1, 0], matrix.diagonal().mean()
        rows.append((label, *(f"{value:.1f}" for value in values)))
    return ("", "All tasks (%)", "First task (%)", "Each when just learned (%)"), rows


# %% [markdown]
# Width helps the [penalty cascade](../book/glossary.md#penalty-cascade), both to learn and to keep. The logarithmic schedule learns each task
# better and forgets more, for about the same mean. This Bundle forgets more than the MLP, and the
# [direct cascade](../book/glossary.md#direct-cascade) narrows that gap without closing it.
#
# ## Exercises
#
# **1.** Give the digits' atlas a budget of 160 kB. Does it keep to it, and what does that cost?
#
# <details><summary>Solution</summary>
#
# It keeps to it, waiting rows included. There is room for only one or two charts a class, yet it
# still gets over 90%.
#
# ```python
# import pickle
#
# from sklearn.datasets import load_digits
#
# X, y = load_digits(return_X_y=True)
# atlas = cllib.ContinualClassifier(random_state=0, max_bytes=160_000).fit(X[:1500], y[:1500])
# assert len(pickle.dumps(atlas)) <= 160_000
# assert len(atlas.charts_) <= 20
# assert atlas.score(X[1500:], y[1500:]) > 0.9
# ```
#
# </details>
#
# **2.** Give the irises' first column in micrometres, and not in centimetres. Which predictions change?
#
# <details><summary>Solution</summary>
#
# None, since each column is measured by its own range.
#
# ```python
# def predictions(X):
#     return cllib.ContinualClassifier(random_state=0).fit(X[::2], species[::2]).predict(X[1::2])
#
# assert (predictions(flowers) == predictions(flowers * [10_000, 1, 1, 1])).all()
# ```
#
# </details>
#
# **3.** Add 100 columns of pure noise to the irises. Which suffers more, the atlas or a decision tree?
#
# <details><summary>Solution</summary>
#
# The atlas, by over ten points. It models every column, whether or not that says anything about the
# label. The tree picks the columns that do.
#
# ```python
# from sklearn.tree import DecisionTreeClassifier
#
# noisy = np.hstack([flowers, np.random.default_rng(0).random((150, 100))])
# atlas, tree = (
#     model.fit(noisy[::2], species[::2]).score(noisy[1::2], species[1::2])
#     for model in (cllib.ContinualClassifier(random_state=0), DecisionTreeClassifier(random_state=0))
# )
# assert atlas < tree - 0.1
# ```
#
# </details>
#
# ## Appendix
#
# <details><summary>What was run, and what was left out</summary>
#
# **Seeds.** The tables give each run's number. Where that is under five it is for want of CPU time, and
# `--seeds 5` trains the rest.
#
# **The 100 permutations** are tested on every tenth test image. In the figure they also have a tenth
# of the training images, and the rivals keep the settings chosen for ten permutations. The table of
# targets has the atlas on all the images.
#
# **Rivals.** On the rotations and the permutations, ridge has only 1,000 features, far fewer bytes than the
# atlas, and nearest neighbours is tested on every tenth test image, which adds an error of about 0.7 points.
# OWM and replay use a 784-200-200-10 network,
# and OWM's rate is fixed at 0.3. The 2.5 MB points keep the settings chosen for 25 MB.
#
# **Tuning.** Each rival had six trials of one setting on each stream; the table below marks the few
# whose best lies at an edge. The atlas had
# far more trials in all, of about 200 settings, but one set of defaults serves every stream. Those
# trials, on validation rows, are in `results/atlas_trials.csv`. Its test results were seen three times as it was
# built, and twice they exposed a fault in the drift rule. On the convolutional network Adam has the best of four
# rates; those trials and `PrecisionSGD`'s are in `results/precision_trials.csv`.
#
# **Data.** The ResNet-18 is `timm/resnet18.a1_in1k`, frozen. It sees Fashion-MNIST's first 24,000
# training and 5,000 test images, enlarged to 64×64. SEA and Sine are drawn by our own code, without
# noise. Their targets use earlier figures for cllib 0.1; in one trial on these rules it got 98.2 and
# 93.4, so it is level with the atlas on Sine. The smallest tables have
# about 40 test rows, so one row there is worth over two points.
#
# </details>


# %% tags=["hide-input"]
@study.passage
def _(runs):
    published = {  # the name, and its published accuracy on this stream
        "sgd_as_published": ("SGD", 79.60),
        "sgd": ("SGD with label smoothing", None),
        "decay": ("Decay alone", None),
        "cascade": ("Cascade", None),
        "mesu": ("MESU", 92.46),
        "ewc": ("Online EWC, given boundaries", 89.58),
        "si": ("Synaptic intelligence, given boundaries", None),
        "replay": ("Replay", None),
        "separate": ("Routed networks", None),
        "joint": ("All tasks at once", 97.33),
    }
    rows = []
    for name, (label, figure) in published.items():
        run = runs[f"ten.{name}"]
        found = f"{score(run).mean():.2f}", f"{megabytes(run):.1f}"
        rows.append((label, f"{figure:.2f}" if figure else "", *found))
    text = (
        "Ten permutations at ten epochs each, with a 784-200-200-10 network and one seed. The "
        "published figures are those of [Schug et al.](https://elifesciences.org/articles/69884) "
        "and, for MESU, of [its authors](https://arxiv.org/abs/2504.13569). Each of ours is higher, "
        "by at most two points, so no baseline is weaker here than in print.\n\n"
    )
    header = "", "Published (%)", "Our run (%)", "State (MB)"
    folded("Our baselines against their published figures", text + markdown(header, rows))


# %% [markdown]
# Tuning never saw a test row or a reported seed: it scores on a sixth of the training rows. The
# next cell, which is folded, lists the rivals' trials.


# %% tags=["hide-cell"]
@study.table(
    "Validation accuracy (%). The best of each row, in bold, is the one reported. A costly trial "
    "has a tenth of the rows, and then of the memory and of OWM's alpha. Trials for ten epochs a "
    "task take one or two, at a rate raised to match; the table gives the full run's.",
    profile="search",
)
def _(runs):
    searches = one_pass.searches() | {k: arm.search() for k, arm in beyond.arms().items()}
    rows = []
    for name, search in searches.items():
        if not search.tried:
            continue
        tried = beyond.arms()[name].tried if name in beyond.arms() else search.tried
        scores, cells = [score(runs[f"{name}.{i}"])[0] for i in range(len(tried))], []
        for settings, value in zip(tried, scores, strict=True):
            text = ", ".join(
                f"{key} {setting:g}" if isinstance(setting, float) else f"{key} {setting}"
                for key, setting in settings.items()
            )
            text += f": {value:.2f}" if np.isfinite(value) else ": diverged"
            cells.append(f"**{text}**" if value == np.nanmax(scores) else text)
        rows.append((f"`{name}`", "; ".join(cells), ", ".join(search.edges(search.best(scores)))))
    return ("Run", "Settings tried", "Best at the grid's edge"), rows


# %% [markdown]
# ## Rerun it yourself
#
# The next cell gives the atlas and its six rivals the small digits, two classes at a time, and draws
# accuracy against state from your own runs. The rivals keep the settings chosen for MNIST. Change
# `parameters` above, or from a terminal: `cllib run beyond_the_papers -p change rotated`.
#
# The paper [profile](../book/glossary.md#profile) downloads MNIST and Fashion-MNIST. For four of its tables and for the ResNet's
# features it also needs `pip install river huggingface_hub safetensors`.

# %% tags=["tolerance=0.05/2"]
own = study.rerun()

# %% tags=["remove-cell"]
# For the tests, which compare these early losses with the accepted ones.
study.openings(own)
