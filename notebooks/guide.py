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
# This page puts a method of your own, on data of your own, beside the baselines. It then shows the
# papers' layer, optimiser and agents in ordinary code. Nothing here needs the book: every cell runs
# wherever `cllib` is installed.

# %% tags=["parameters"]
seeds = 5

# %% [markdown]
# ## Your method, your data
#
# A [method](../book/glossary.md#method) is anything with `partial_fit` and `predict`. Ours keeps the mean of each class. Our data
# are the chemistry of 178 wines from three cultivars, in their raw units, and the [stream](../book/glossary.md#stream) shows one
# cultivar at a time.

# %% tags=["tolerance=0.05/3"]
import numpy as np
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

import cllib


class ClassMeans:
    def __init__(self):
        self.sums, self.counts = {}, {}

    def partial_fit(self, X, y):
        for row, label in zip(X, y, strict=True):
            self.sums[label] = self.sums.get(label, 0) + row
            self.counts[label] = self.counts.get(label, 0) + 1

    def predict(self, X):
        means = np.array([self.sums[label] / self.counts[label] for label in self.sums])
        nearest = np.linalg.norm(X[:, None] - means, axis=2).argmin(axis=1)
        return np.array(list(self.sums))[nearest]


X, y = load_wine(return_X_y=True, as_frame=True)
x_train, x_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
stream = cllib.Stream((x_train, y_train, x_test, y_test), "split", tasks=3, epochs=5, batch=8)
methods = {"mine": ClassMeans(), "ewc": cllib.baselines.EWC(), "replay": cllib.baselines.Replay()}
results = cllib.compare(stream, methods, seeds=seeds)
print(results)

# %% [markdown]
# *Accuracy* is the mean over all tasks at the end, and *forgetting* is how far the earlier ones have
# fallen from their best. The last column says what a method got besides the batches. [EWC](../book/glossary.md#ewc) is told when a
# task ends, and still loses the old classes: it holds its weights in place, but nothing teaches it that
# an old wine is *not* of the new cultivar.

# %% mystnb={"image": {"alt": "Accuracy along the stream and on each task at its end, for three methods."}}
figure = results.plot()

# %% [markdown]
# The numbers behind the table are the *accuracy matrix* of each seed: after each task (rows), the
# accuracy on every task (columns). `results.frame()` gives them all as one tidy DataFrame.

# %%
results["mine"].matrix[0].round(2)

# %% [markdown]
# ## A PyTorch model, fairly tuned
#
# `TorchMethod` makes a method of any model, optimiser and loss. Pass a function of the seed, so that
# each seed starts from weights of its own. Its other arguments can be tuned: `tune=` tries them on
# held-out training rows, with another seed, and gives each baseline as many trials.
#
# Here are the papers' two ideas on permuted digits. `BundleLinear` stands in for an `nn.Linear`, and
# `Cascade` wraps an optimiser. A bundle layer grows as `in² × out`, so a wide one needs `rank=`.

# %% tags=["nbval-ignore-output"]
import torch
from torch import nn


def bundle(seed, lr):
    model = nn.Sequential(cllib.BundleLinear(64, 100, rank=16), nn.ReLU(), nn.Linear(100, 10))
    return cllib.TorchMethod(model, torch.optim.SGD(model.parameters(), lr))


def cascade(seed, lr):
    model = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
    return cllib.TorchMethod(model, cllib.Cascade(torch.optim.SGD(model.parameters(), lr)))


stream = cllib.Stream("digits", "permuted", tasks=4, epochs=2, batch=32, scale="standard")
methods = {"bundle": bundle, "cascade": cascade, "sgd": cllib.baselines.SGD(width=64)}
rates = {"lr": [0.03, 0.1, 0.3, 1.0]}
results = cllib.compare(stream, methods, seeds=seeds, tune={"bundle": rates, "cascade": rates})
print(results)

# %% [markdown]
# If a best value lies at the edge of its grid, the table says so: widen the grid before you believe
# the ranking. For long runs, add `store="runs"`. They then use every core and resume if they are
# stopped, and only a method that you have edited is trained again.
#
# ## An agent
#
# Cao's agents follow Stable-Baselines3's idiom, and take any optimiser.

# %% tags=["nbval-ignore-output"]
agent = cllib.DQL("CartPole-v1", seed=0).learn(total_timesteps=10_000)
print("reward of the first and last 20 episodes:")
print(np.mean(agent.episode_rewards[:20]), np.mean(agent.episode_rewards[-20:]))
action, _ = agent.predict(np.zeros(4))

# %% [markdown]
# ## When each helps
#
# | | Helps | Does not |
# | --- | --- | --- |
# | `BundleLinear` | When part of the input says which map applies to the rest. It then forgets less than an MLP of its size ([Sequential tasks](sequential_tasks.ipynb)). | When one linear map would do, or a new task contradicts an old one on the same inputs. It is not a larger store for its size ([Capacity](capacity.ipynb)). |
# | `Cascade` | When you want a power-law memory of the weights' past, as a model of a synapse ([The cascade as Bayesian inference](cascade_bayes_proof.ipynb)). | As a cure for forgetting. On [permuted MNIST](permuted_mnist.ipynb) its pull never beat a decaying learning rate, so try that first. With `pull="none"` its slow levels remember old tasks about as well as a moving average. |
# | `ContinualClassifier` | When you need a classifier of rows or embeddings that learns in one pass, whatever their order ([Beyond the papers](beyond_the_papers.ipynb)). | When features must be learned, as from photographs. |
# | `PrecisionSGD` | When your own network meets tasks that differ in their inputs, and you can afford a square matrix for each layer. | When classes arrive in turn, or tasks differ only in their labels. |
#
# ## Exercise
#
# Give `ClassMeans` an `end_task` method that does nothing, and compare again. What changes?
#
# <details><summary>Solution</summary>
#
# Only the last column, which now says "given boundaries". `compare` calls `end_task` as each task
# ends, and cannot know what a method does with that.
#
# ```python
# class Told(ClassMeans):
#     def end_task(self):
#         pass
#
# wines = cllib.Stream((x_train, y_train, x_test, y_test), "split", tasks=3)
# both = cllib.compare(wines, {"untold": ClassMeans(), "told": Told()}, seeds=2)
# assert np.array_equal(both["told"].accuracy, both["untold"].accuracy)
# assert (both["untold"].help, both["told"].help) == ("", "given boundaries")
# ```
#
# </details>
