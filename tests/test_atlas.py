"""`ContinualClassifier()` as its users see it."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from cllib import ContinualClassifier


def shuffled(load):
    x, y = load(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order], y[order]


DIGITS, LABELS = shuffled(load_digits)
X, Y, TEST_X, TEST_Y = DIGITS[:1400], LABELS[:1400], DIGITS[1400:], LABELS[1400:]
BY_CLASS = np.argsort(Y, kind="stable")


def feed(x, y, batch=50, learner=None, **settings):
    learner = learner or ContinualClassifier(**settings)
    for start in range(0, len(x), batch):
        learner.partial_fit(x[start : start + batch], y[start : start + batch])
    return learner


def wide(x):
    return x.repeat(3, axis=1)  # enough columns for directions to be kept in single bytes


@parametrize_with_checks([ContinualClassifier()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("ContinualClassifier", ContinualClassifier())


@pytest.mark.parametrize("view", [np.asarray, wide])
@pytest.mark.parametrize("batch", [1, 50, 1400])
@pytest.mark.parametrize("order", [BY_CLASS, slice(None)], ids=["sorted", "shuffled"])
def test_the_order_and_batching_of_rows_hardly_matter(order, batch, view):
    assert feed(view(X[order]), Y[order], batch).score(view(TEST_X), TEST_Y) > 0.97


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_tables_in_raw_units_sorted_by_class(load):
    x, y = shuffled(load)
    train = np.argsort(y[:-60], kind="stable")
    assert feed(x[train], y[train], 10).score(x[-60:], y[-60:]) > 0.92


def test_labels_may_first_appear_at_any_time():
    names = np.array(["m", "zebra", "a", "a much longer name"])
    learner = ContinualClassifier()
    for digit, name in enumerate(names):
        row = X[np.equal(Y, digit)][:1]
        assert learner.partial_fit(row, [name]).predict(row) == name
        feed(X[np.equal(Y, digit)], np.full(np.sum(np.equal(Y, digit)), name), 7, learner)
    assert learner.classes_.tolist() == sorted(names)
    assert learner.score(TEST_X[TEST_Y < 4], names[TEST_Y[TEST_Y < 4]]) > 0.97


def test_a_declared_label_has_no_probability_until_it_appears():
    learner = ContinualClassifier().partial_fit(X[:9], np.full(9, 5), classes=[7, 5])
    learner.partial_fit(X[:9], np.full(9, 5), classes=[1])
    assert learner.classes_.tolist() == [1, 5, 7]
    assert learner.predict_proba(X[:1]).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("view", [np.asarray, wide])
def test_tasks_survive_merging_at_the_budget(view):
    orders = [np.random.default_rng(task).permutation(64) for task in range(5)]
    learner = ContinualClassifier(max_bytes=800_000)
    for order in orders:
        feed(view(X[:, order]), Y, learner=learner)
        assert len(pickle.dumps(learner)) <= 800_000
    assert len(pickle.dumps(learner)) > 600_000
    assert sum(chart.rows for chart in learner.charts_) > 0.97 * 5 * len(X)
    assert min(learner.score(view(TEST_X[:, order]), TEST_Y) for order in orders) > 0.94


def test_a_new_task_is_not_taken_for_drift():
    """Its rows are within a broad chart's reach and go to a narrow one, but lie in no plane."""
    random = np.random.default_rng(0)
    y, plane = random.integers(2, size=4000), random.choice([-1, 1], size=(3, 60))
    places = random.normal(size=(4000, 3)) * np.where(y, 1, 0.1)[:, None] + 2 * y[:, None]
    x = places @ plane + 0.05 * random.normal(size=(4000, 60))
    learner = feed(x, y, max_bytes=45_000)
    atlas, doubted = learner.learner_, learner.learner_.charts["doubt"].copy()

    rows = plane.sum(0) + 0.9 * random.normal(size=(64, 60))
    atlas._audit(atlas.units.scale(rows, float), np.arange(64) % 2)
    assert atlas.charts["doubt"].tolist() == doubted.tolist()


def test_a_pickle_of_version_0_2_predicts_as_before_and_learns_on():
    saved = pickle.loads((Path(__file__).parent / "released" / "atlas.pkl").read_bytes())
    learner, (x, y) = saved["learner"], load_digits(return_X_y=True)
    np.testing.assert_allclose(learner.predict_proba(x[-20:]), saved["probabilities"], atol=1e-6)
    feed(x[1500:1700], y[1500:1700] % 5, learner=learner)
    assert learner.score(x[1700:], y[1700:] % 5) > 0.9


@settings(max_examples=10)
@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 200), st.floats(1, 3))
def test_the_budget_holds_after_every_batch(features, classes, batch, slack):
    random = np.random.default_rng(features)
    x = random.normal(size=(500, features)) + np.linspace(0, 30, 500)[:, None]
    y = random.integers(classes, size=500)
    with pytest.raises(ValueError, match="Raise it to") as refusal:
        ContinualClassifier(max_bytes=1).partial_fit(x, y)
    enough = int(str(refusal.value).split("Raise it to ")[1].split(", ")[0].replace(",", ""))
    learner = ContinualClassifier(max_bytes=enough * slack)
    for start in range(0, 500, batch):
        learner.partial_fit(x[start : start + batch], y[start : start + batch])
        assert len(pickle.dumps(learner)) <= enough * slack


def test_the_budget_can_be_changed_in_midstream():
    learner = feed(X[Y < 9], Y[Y < 9]).set_params(max_bytes=128_000)
    learner.partial_fit(X[:1], [0])
    assert len(pickle.dumps(learner)) <= 128_000
    with pytest.raises(ValueError, match="each of 30 classes"):
        learner.partial_fit(X[:30], np.arange(30))
    assert len(learner.classes_) == 9
    feed(X[Y == 9], Y[Y == 9], learner=learner.set_params(max_bytes=np.inf))
    assert learner.score(TEST_X, TEST_Y) > 0.95


def test_it_follows_labels_that_swap():
    x = np.random.default_rng(0).random((4000, 2))
    y = x[:, 0] > x[:, 1]
    learner = feed(x[:2000], y[:2000])
    assert learner.score(x[3000:], y[3000:]) > 0.95
    assert feed(x[2000:3000], ~y[2000:3000], learner=learner).score(x[3000:], ~y[3000:]) > 0.93


def overlapping(rows):
    """Two Gaussian classes, and each row's true probability of the second."""
    random = np.random.default_rng(rows)
    y = random.integers(2, size=rows)
    x = random.normal(size=(rows, 4)) + 0.75 * y[:, None]
    return x, y, 1 / (1 + np.exp(-0.75 * (x - 0.375).sum(1)))


@pytest.mark.parametrize("by_class", [False, True])
def test_overlap_is_not_drift_and_probabilities_are_calibrated(by_class):
    x, y, _ = overlapping(4000)
    order = np.argsort(y, kind="stable") if by_class else slice(None)
    test_x, _, truth = overlapping(3000)
    found = feed(x[order], y[order]).predict_proba(test_x)[:, 1]
    right = np.where(found > 0.5, truth, 1 - truth).mean()
    assert right > np.maximum(truth, 1 - truth).mean() - 0.04
    assert np.maximum(found, 1 - found).mean() == pytest.approx(right, abs=0.05)


def test_classes_that_are_often_confused_keep_their_charts():
    random = np.random.default_rng(0)
    y = random.integers(10, size=6000)
    x = random.normal(size=(6000, 10)) + 2.5 * np.eye(10)[y]
    assert sum(chart.rows for chart in feed(x, y).charts_) > 0.8 * len(x)


@settings(max_examples=6)
@given(st.integers(1, 400), st.integers(1, 60), st.sampled_from([np.asarray, wide]))
def test_it_continues_exactly_after_pickling_and_predicting(rows, batch, view):
    learner = feed(view(X[:rows]), Y[:rows], batch, max_bytes=200_000)
    twin = pickle.loads(pickle.dumps(learner))
    twin.predict(view(X))
    for each in (learner, twin):
        feed(view(X[-400:, ::-1]), Y[-400:], batch, each)
    np.testing.assert_array_equal(*(each.predict_proba(view(TEST_X)) for each in (learner, twin)))


def test_fit_depends_only_on_the_seed():
    first, again, other = (
        ContinualClassifier(random_state=seed).fit(X, Y).predict_proba(TEST_X) for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("view", [np.asarray, wide])
def test_a_row_is_predicted_alone(view):
    learner, x = feed(view(X), Y), view(TEST_X[:60])
    alone = np.concatenate([learner.predict_proba(row[None]) for row in x])
    np.testing.assert_allclose(learner.predict_proba(x), alone, atol=1e-4)


def test_charts_are_in_the_units_of_the_input():
    x = np.random.default_rng(0).normal(size=(15, 3)) * [1, 100, 0.01] + [5, -300, 0]
    (chart,) = ContinualClassifier().fit(x, ["only"] * 15).charts_
    assert (chart.label, chart.rows) == ("only", 15)
    np.testing.assert_allclose(chart.mean, x.mean(0))
    np.testing.assert_allclose(chart.directions.T @ chart.directions, np.cov(x.T, bias=True), 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.full((2, 64), np.nan), [0, 11]), "NaN"),
        ((pd.DataFrame(np.full((2, 64), np.inf)), [0, 1]), "infinity"),
        ((X[:9, :63], Y[:9]), "63 features"),
        ((X[:2], ["0", "1"]), "string and number"),
        ((X[:2], [0.5, 1]), "Unknown label type"),
        ((X[:2], [np.nan, 1]), "NaN"),
        ((X[:9], Y[:8]), "inconsistent numbers"),
        ((X[:0], Y[:0]), "0 sample"),
    ],
)
def test_a_refused_batch_changes_nothing(arguments, message):
    learner = feed(X[:100], Y[:100])
    before = pickle.dumps(learner)
    with pytest.raises(ValueError, match=message):
        learner.partial_fit(*arguments)
    assert pickle.dumps(learner) == before


@pytest.mark.parametrize("max_bytes", [0, -1, np.nan, "64 MB", 1000])
def test_a_bad_budget_leaves_it_unfitted(max_bytes):
    learner = ContinualClassifier(max_bytes=max_bytes)
    with pytest.raises(ValueError, match="max_bytes"):
        learner.fit(X, Y)
    with pytest.raises(NotFittedError):
        learner.predict(X)


def in_other_units(x):
    return x * np.geomspace(1e-9, 1e9, 64) + np.geomspace(1e-3, 1e15, 64)


def with_constant_columns(x):
    return np.hstack([x, np.tile(np.arange(50) * 1e6, (len(x), 1))])


def with_outliers(x, y):
    x = x.copy()
    x[0, 20], x[1], x[700, 36] = 1e30, -1e9, 1e6
    return x, y


def after_blank_rows(x, y):
    return np.vstack([np.zeros((600, 64)), x]), np.r_[np.zeros(600, int), y]


def after_faint_rows(x, y):
    return np.vstack([x[:300] / 1e6, x]), np.r_[y[:300], y]


def two_task_score(hidden, view=np.asarray, spoil=lambda x, y: (x, y)):
    order = np.random.default_rng(0).permutation(64)
    x, y = spoil(np.vstack([X, X[:, order]]), np.r_[Y, Y])
    learner = ContinualClassifier(hidden, random_state=0)
    learner.partial_fit(view(x[:1]), y[:1], range(10))
    feed(view(x[1:]), y[1:], 25, learner)
    return min(learner.score(view(x), TEST_Y) for x in (TEST_X, TEST_X[:, order]))


@pytest.mark.parametrize("hidden", [None, (100, 32)], ids=["atlas", "network"])
def test_no_result_hangs_on_units_constants_outliers_or_the_beginning(hidden):
    plain = two_task_score(hidden)
    assert plain > 0.85
    for view in (in_other_units, with_constant_columns):
        assert two_task_score(hidden, view) == pytest.approx(plain, abs=0.03), view
    for spoil in (with_outliers, after_blank_rows, after_faint_rows):
        assert two_task_score(hidden, spoil=spoil) > plain - 0.03, spoil
