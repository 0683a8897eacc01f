"""The task-free learner as a scikit-learn estimator."""

import math
import pickle
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from cllib.learner import batches
from cllib.learner.atlas import Atlas, Chart
from cllib.learner.budget import DEFAULT_BYTES
from cllib.learner.contexts import Contexts
from cllib.learner.network import GroupedMLP
from cllib.learner.network_learner import NetworkLearner
from cllib.learner.optimizer import MAX_BYTES, PrecisionSGD, refuse_if_too_wide
from cllib.learner.units import Units


class ContinualClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that learns a changing stream in one pass, with no task boundaries or replay.

    By default it covers each class with an atlas of charts. A chart is the count, mean and 24
    leading principal directions of some nearby rows of that class, so this is a mixture of
    probabilistic PCA, and no neural network. Labels may first appear at any time. Charts split as
    they fill, merge at the budget, and are dropped if they keep claiming other classes' rows.
    Up to 127 of the latest rows wait to be learned together, and predictions do not know of them.
    Up to 2,048 more wait, as deviations, to update their charts' directions.

    With `hidden` it is an MLP, whose labels the first batch fixes. Rows are clustered into contexts
    as they arrive. Each context has its own group of units in the first hidden layer, and
    `PrecisionSGD` protects what they share. The settings from `group_width` to `epochs` are the
    network's alone.

    Either way each column is measured by its own range, outliers aside, so no scaler is needed.

    Args:
        hidden: None for the atlas, or the widths of a network's hidden layers. Widen the first to
            make room for more tasks.
        random_state: Seed of the shuffling in `fit`, and of the network's initial weights.
        group_width: Units of the first hidden layer that one context uses. None is all of them,
            which is better if the tasks cannot be told apart by their mean row.
        lr: See `PrecisionSGD`.
        prior: See `PrecisionSGD`. Smaller keeps old tasks better, larger learns new ones better.
        head_prior: The same for the shared output layer.
        max_gain: See `PrecisionSGD`.
        label_smoothing: Share of each target that is spread over all classes. It improves
            accuracy, but keeps `predict_proba` about that far from certainty.
        first_scale: Size of the first layer's initial weights, relative to PyTorch's. Random
            weights in directions that training never visits are only noise.
        batch_size: Most rows in one update. `partial_fit` splits a larger batch, in order.
        epochs: Passes that `fit` makes.
        max_bytes: The most that the atlas may take when pickled, waiting rows included; None is
            64 MB. It may be changed between batches. The network refuses inputs so wide that it
            could need more memory than this; there None is 4 GB.

    Attributes:
        classes_: The labels, sorted.
        charts_: The atlas's charts, by label and then by size. Each has a `label`, the number of
            `rows` it stands for, a `mean`, and `directions` that are one standard deviation long,
            all in the units of the input. The list is built on each access.
        contexts_: The network's contexts so far; `len` counts them.
        loss_: The network's loss on the latest batch, before its update.
        network_: The network's PyTorch module.
        optimizer_: Its `PrecisionSGD`.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> from cllib import ContinualClassifier
        >>> X, y = load_digits(return_X_y=True)
        >>> learner = ContinualClassifier()
        >>> for digit in range(10):
        ...     rows = (y[:1500] == digit).nonzero()
        ...     learner = learner.partial_fit(X[rows], y[rows])
        >>> learner.score(X[1500:], y[1500:]) > 0.9
        True
        >>> learner.charts_[0].mean.reshape(8, 8).shape  # a picture of a 0
        (8, 8)
    """

    classes_: np.ndarray
    learner_: Atlas | NetworkLearner

    def __init__(
        self,
        hidden: Sequence[int] | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        group_width: int | None = 50,
        lr: float = 1.0,
        prior: float = 200.0,
        head_prior: float = 10.0,
        max_gain: float = 0.3,
        label_smoothing: float = 0.1,
        first_scale: float = 0.1,
        batch_size: int = 256,
        epochs: int = 20,
        max_bytes: float | None = None,
    ) -> None:
        self.hidden = hidden
        self.random_state = random_state
        self.group_width = group_width
        self.lr = lr
        self.prior = prior
        self.head_prior = head_prior
        self.max_gain = max_gain
        self.label_smoothing = label_smoothing
        self.first_scale = first_scale
        self.batch_size = batch_size
        self.epochs = epochs
        self.max_bytes = max_bytes

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Start afresh, and learn the rows in a shuffled order: once, or a network's `epochs`."""
        random = check_random_state(self.random_state)
        rows, targets = self._start(X, y, None, random)
        if isinstance(self.learner_, Atlas):
            for part in np.array_split(random.permutation(len(rows)), len(rows) // 4096 + 1):
                self.learner_.learn(rows[part], targets[part])
            self.learner_.flush()
            return self
        steps = max(math.ceil(len(rows) / self.batch_size), 10)  # small data needs steps too
        for _ in range(self.epochs):
            for part in np.array_split(random.permutation(len(rows)), min(steps, len(rows))):
                self.learner_.learn(rows[part], targets[part], self.label_smoothing)
        return self

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn from one batch. A batch that is refused changes nothing.

        The atlas needs no `classes`; any that are given join `classes_`. For the network, the
        first call fixes the settings and the labels: `classes`, or else those in its `y`.
        """
        if not hasattr(self, "learner_"):
            rows, targets = self._start(X, y, classes, check_random_state(self.random_state))
        else:
            rows, labels = batches.next_batch(self, X, y)
            if isinstance(self.learner_, Atlas):
                targets = self._admit(self.learner_, labels, classes)
            else:
                self.learner_.check(rows)
                targets = _fixed_targets(labels, classes, self.classes_)
        if isinstance(self.learner_, Atlas):
            self.learner_.learn(rows, targets)
            return self
        parts = math.ceil(len(rows) / self.batch_size)
        for x, part in zip(
            np.array_split(rows, parts), np.array_split(targets, parts), strict=True
        ):
            self.learner_.learn(x, part, self.label_smoothing)
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Each row's probability of each of `classes_`."""
        if not hasattr(self, "learner_"):
            check_is_fitted(self)
        rows = batches.rows_to_predict(self, X)
        if isinstance(self.learner_, NetworkLearner):
            self.learner_.check(rows)
        return self.learner_.predict_proba(rows)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Each row's most probable label."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    @property
    def charts_(self) -> list[Chart]:
        if not isinstance(self.learner_, Atlas):
            raise AttributeError("a network has no charts; leave hidden=None for the atlas")
        return self.learner_.describe(self.classes_)

    @property
    def contexts_(self) -> Contexts:
        return self._network_learner().contexts

    @property
    def loss_(self) -> float:
        return self._network_learner().loss

    @property
    def network_(self) -> GroupedMLP:
        return self._network_learner().network

    @property
    def optimizer_(self) -> PrecisionSGD:
        return self._network_learner().optimizer

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "network_" in state:  # pickled by version 0.1
            parts = [state.pop(name) for name in ("contexts_", "network_", "optimizer_", "loss_")]
            state["learner_"] = NetworkLearner(None, *parts)
        super().__setstate__(state)

    def _network_learner(self) -> NetworkLearner:
        if not isinstance(self.learner_, NetworkLearner):
            raise AttributeError("the atlas is no network; pass hidden=(200, 200) for one")
        return self.learner_

    def _start(
        self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Check everything, and only then replace the state with an untrained one."""
        rows, labels = batches.first_batch(self, X, y)
        learner: Atlas | NetworkLearner
        if self.hidden is None:
            known = batches.all_classes(labels, classes)
            learner = Atlas(rows.shape[1])
            names = np.asarray(getattr(X, "columns", []), dtype=object)
            learner.make_room(
                self._budget(DEFAULT_BYTES), len(known), self._own_bytes(known, names)
            )
            targets = batches.encode(labels, known)
        else:
            batches.all_classes(labels)
            known = batches.all_classes(labels if classes is None else classes)
            learner = self._new_network(self.hidden, rows.shape[1], len(known), random)
            targets = _fixed_targets(labels, None, known)
        validate_data(self, X, reset=True, skip_check_array=True)
        self.classes_, self.learner_ = known, learner
        return rows, targets

    def _admit(self, atlas: Atlas, labels: np.ndarray, classes: ArrayLike | None) -> np.ndarray:
        """Number the labels, after making room for any new ones, or for a new budget."""
        targets = batches.encode(labels, self.classes_)
        declared = targets if classes is None else batches.encode(classes, self.classes_)
        budget = self._budget(DEFAULT_BYTES)
        if -1 not in targets and -1 not in declared and budget == atlas.budget.max_bytes:
            return targets
        known = batches.all_classes(self.classes_, labels, classes)
        reserved = self._own_bytes(known, getattr(self, "feature_names_in_", None))
        atlas.make_room(budget, len(known), reserved, batches.encode(self.classes_, known))
        self.classes_ = known
        return batches.encode(labels, known)

    def _own_bytes(self, classes: np.ndarray, column_names: np.ndarray | None) -> int:
        """What the estimator keeps beside its atlas."""
        return len(pickle.dumps((classes, column_names, self.get_params())))

    def _budget(self, default: float) -> float:
        if self.max_bytes is None:
            return default
        if not (isinstance(self.max_bytes, int | float | np.number) and self.max_bytes > 0):
            raise ValueError(f"max_bytes must be a positive number, not {self.max_bytes!r}")
        return self.max_bytes

    def _new_network(
        self, hidden: Sequence[int], features: int, classes: int, random: np.random.RandomState
    ) -> NetworkLearner:
        self._check_network_settings(hidden)
        if classes < 2:
            raise ValueError(
                f"need at least 2 classes, got {classes} class; to start a stream with fewer, "
                "pass all its labels to partial_fit as classes="
            )
        first = hidden[0]
        groups = max(1, first // (self.group_width or first))
        layer_inputs = [features, first // groups] * groups + list(hidden[1:])
        refuse_if_too_wide(layer_inputs, self._budget(MAX_BYTES))

        generator = torch.Generator().manual_seed(random.randint(2**31 - 1))
        network = GroupedMLP([features, *hidden, classes], groups, generator, self.first_scale)
        # With one hidden layer, each group has its own slice of the output layer.
        head_prior = self.head_prior if network.shared else self.prior
        optimizer = PrecisionSGD(network, self.lr, self.prior, head_prior, self.max_gain, math.inf)
        return NetworkLearner(Units(features), Contexts(1), network, optimizer)

    def _check_network_settings(self, hidden: Sequence[int]) -> None:
        if np.ndim(hidden) != 1 or not len(hidden):
            raise ValueError(f"hidden must list widths, such as (200, 200), not {hidden!r}")
        for width in hidden:
            check_scalar(width, "each width in hidden", Integral, min_val=1)
        if self.group_width is not None:
            check_scalar(self.group_width, "group_width", Integral, min_val=1)
        for name in ("batch_size", "epochs"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        for name in ("lr", "first_scale"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {getattr(self, name)}")
        check_scalar(self.label_smoothing, "label_smoothing", Real, min_val=0, max_val=1)


def _fixed_targets(labels: np.ndarray, classes: ArrayLike | None, known: np.ndarray) -> np.ndarray:
    """Number the labels for a network, which can take no new ones."""
    if classes is not None and not np.array_equal(np.unique(classes), known):
        raise ValueError(f"classes={classes!r} differs from the first: {known!r}")
    targets = batches.encode(labels, known)
    if -1 in targets:
        raise ValueError(
            f"unknown label {labels.tolist()[targets.argmin()]!r} in y: the classes are "
            f"{known.tolist()}. Pass every label as classes= in the first call to partial_fit."
        )
    return targets
