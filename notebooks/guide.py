# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Take it home
#
# ```{admonition} In short
# `BundleLinear` replaces an `nn.Linear`, and `Cascade` wraps an optimiser. This page puts both into
# an ordinary training loop, on a stream of our own, and compares them with a baseline over seeds.
# ```
#
# Nothing here needs the book's machinery: the code runs with the bare library and matplotlib.

# %% tags=["parameters", "remove-cell"]
profile = "quick"  # `cllib run` passes these to every notebook; this one needs none
seeds = None
parameters = {}
fresh = False
began = None

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from cllib import BundleLinear, Cascade
from cllib.training.metrics import mean_interval

# %% [markdown]
# ## A stream of tasks
#
# Each task is a sensor that reports three readings and its own four-number signature. The target is
# a different mixture of the readings for each sensor. Put your own `(x, y)` pairs here.


# %%
def make_tasks(count=5, samples=300):
    tasks = []
    for _ in range(count):
        readings, signature = torch.randn(samples, 3), 2 * torch.randn(4)
        x = torch.cat([readings, signature.expand(samples, 4)], dim=1)
        tasks.append((x, readings @ torch.randn(3, 1)))
    return tasks


# %% [markdown]
# ## Three learners
#
# A bundle layer is much larger than a linear one of the same width, so match the parameters and not
# the widths.


# %%
def make_learner(name):
    first = BundleLinear(7, 12) if name == "bundle layer" else nn.Linear(7, 99)
    model = nn.Sequential(first, nn.Tanh(), nn.Linear(first.out_features, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    if name == "cascade":
        optimizer = Cascade(optimizer, depth=5, coupling=0.01)
    return model, optimizer


names = "baseline", "bundle layer", "cascade"
print({name: sum(p.numel() for p in make_learner(name)[0].parameters()) for name in names})

# %% [markdown]
# ## The loop, over seeds
#
# The loop is the one you already have. It returns the test error on every task after each task. The
# data is drawn first, so that all learners get the same for a seed.


# %%
def run(name, seed):
    torch.manual_seed(seed)
    tasks = make_tasks()
    model, optimizer = make_learner(name)
    errors = []
    for x, y in tasks:
        for rows in torch.randint(200, (150, 32)):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        errors.append([nn.functional.mse_loss(model(x[200:]), y[200:]).item() for x, y in tasks])
    return errors


errors = {name: np.array([run(name, seed) for seed in range(6)]) for name in names}

# %% tags=["tolerance=0.05/0.02"]
for name, error in errors.items():
    learned = np.diagonal(error, axis1=1, axis2=2).mean()
    mean, low, high = mean_interval(error[:, -1].mean(axis=1))
    print(
        f"{name:13} when just learned {learned:.2f}, at the end {mean:.2f} [{low:.2f}, {high:.2f}]"
    )

# %% mystnb={"image": {"alt": "Mean test error on the tasks met so far, for the three learners."}}
figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
colours = "#D55E00", "#0072B2", "#009E73"
for (name, error), colour in zip(errors.items(), colours, strict=True):
    so_far = np.stack([error[:, task, : task + 1].mean(axis=1) for task in range(5)], axis=1)
    ax.plot(range(1, 6), so_far.mean(axis=0), "o-", color=colour, label=name)
    ax.fill_between(range(1, 6), so_far.min(axis=0), so_far.max(axis=0), color=colour, alpha=0.15)
ax.set(xlabel="tasks learned", ylabel="mean test error on them", xticks=range(1, 6))
ax.legend()
plt.show()

# %% [markdown]
# *Five synthetic tasks and six seeds, trained now. Bands span the seeds.* Nothing here is tuned.
# Before you trust such a figure, give each learner the same search for its learning rate, and always
# read "at the end" beside "when just learned".
#
# ## When each helps
#
# | | Helps | Does not |
# | --- | --- | --- |
# | `BundleLinear` | When part of the input says which map applies to the rest. It then forgets less than an MLP of its size ({doc}`sequential_tasks`). | When one linear map would do, or a new task contradicts an old one on the same inputs. It is not a larger store for its size ({doc}`capacity`). With wide inputs it needs `rank=`. |
# | `Cascade` | When you want a power-law memory of the weights' past, as a model of a synapse ({doc}`cascade_bayes_proof`). | As a cure for forgetting. On {doc}`permuted_mnist` it never beat a decaying learning rate, so try that first. |
# | `ContinualClassifier`, `PrecisionSGD` | When tasks differ in their inputs, and you can afford a square matrix for each layer ({doc}`beyond_the_papers`). | When classes arrive in turn, or tasks differ only in their labels. |
#
# `Cascade` has the whole interface of an optimiser: schedulers, parameter groups, closures,
# `state_dict` and `GradScaler` work as usual. If you load weights after creating it, call `reset()`.
#
# ## Try it
#
# 1. Remove the signature from the inputs, by multiplying it by zero. What happens to the bundle's lead?
#
# ```{dropdown} Solution
# It goes. The tasks then look alike, so every input gets the same interpreter whichever task it is
# from, and the last task overwrites the others.
# ```
