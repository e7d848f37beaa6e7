import subprocess
import sys

import numpy as np
import pytest

import shardscore
from shardscore.models.compute.resources import Resources
from shardscore.models.softmax import recipe
from shardscore.models.softmax.lbfgs import Stopping
from shardscore.models.softmax.recipe import Recipe
from shardscore.models.softmax.train import train
from tests import harness
from tests.hard_tables import hard_table, objective, scikit_learns_fit

SCALINGS = ("none", "range", "standard")


def fit(features, labels, c=1.0, scaling="range", threads=1, rows=None, most=3000, **options):
    recipe, resources = Recipe(scaling=scaling, c=(c,), **options), Resources(threads)
    classes = labels.max() + 1
    return train(
        (features, labels), None, classes, recipe, resources, rows, stopping=Stopping(1e-3, most)
    )


def excess(table, scaling, weights, bias):
    """How far above scikit-learn's objective this is, as a share."""
    with Resources().serial_blas():
        theirs = objective(*table, scaling, *scikit_learns_fit(*table, scaling))
    return objective(*table, scaling, weights, bias) / theirs - 1


@pytest.mark.parametrize("scaling", SCALINGS)
def test_hard_tables_reach_the_optimum(scaling):
    proved = 0
    for seed in range(105):
        table = hard_table(seed)
        weights, bias, fit_log = fit(*table, scaling)
        assert excess(table, scaling, weights, bias) < 1e-3, seed
        assert fit_log["objective"] == pytest.approx(objective(*table, scaling, weights, bias))
        proved += fit_log["converged"]
    assert proved >= 104  # With sentinels of 1e8 and C of 1e6, rounding can prevent the proof.


@pytest.mark.parametrize("shape", [(9000, 12, 3), (1200, 150, 3)], ids=["long", "wide"])
@pytest.mark.parametrize(("seed", "scaling"), [(0, "none"), (2, "standard"), (3, "none")])
def test_larger_hard_tables_reach_the_optimum(shape, seed, scaling):
    table = hard_table(seed, *shape)
    weights, bias, fit_log = fit(*table, scaling)
    assert fit_log["converged"]
    assert excess(table, scaling, weights, bias) < 1e-3


@pytest.mark.parametrize("sentinel", [999_999, -1e12, 1e30])
def test_one_sentinel_does_not_hide_a_feature(sentinel):
    random = np.random.default_rng(0)
    features, labels = random.standard_normal((2000, 5)), random.integers(2, size=2000)
    features[:, 0] += 4 * labels
    features[np.flatnonzero(labels == (sentinel > 0))[0], 0] = sentinel
    fit_log = fit(features, labels, scaling="none")[2]
    assert fit_log["converged"]
    assert fit_log["objective"] < 0.07
    assert fit_log["accuracy"] > 0.97


@pytest.mark.parametrize("seed", [0, 1, 3, 142])
def test_a_fit_that_is_cut_short_claims_no_more_than_is_true(seed):
    table = hard_table(seed)
    optimum = fit(*table, "none")[2]["objective"]
    accounts = [fit(*table, "none", most=most)[2] for most in (1, 2, 4, 8, 12, 16, 24, 32)]
    assert not accounts[0]["converged"]
    assert all(one["objective"] < optimum * 1.001 for one in accounts if one["converged"])


def test_rare_features_do_not_stall_a_wide_fit(mnist):
    """Standardised, a pixel that is seldom lit is huge, and a sample of the rows lacks it."""
    fit_log = fit(mnist.train[:12_000], mnist.train_labels[:12_000], 1, "standard", 2, most=400)[2]
    assert fit_log["converged"]


def test_weights_of_an_older_solver_are_not_reused(monkeypatch):
    current = Recipe().key()
    monkeypatch.setitem(recipe.SOLVER_VERSIONS, "lbfgs", 1)
    assert Recipe().key() != current


def unbalanced():
    features, labels = harness.blobs(train=2000, classes=3)["train"]
    kept = (labels == 0) | (np.arange(2000) % 8 == 0)
    return features[kept] / 2, labels[kept]


def test_balanced_class_weights_are_scikit_learns():
    features, labels = unbalanced()
    theirs = scikit_learns_fit(features, labels, 1.0, "range", class_weight="balanced")
    weights, bias, _ = fit(features, labels, class_weight="balanced")
    np.testing.assert_allclose(weights, theirs[0], atol=1e-6)
    np.testing.assert_allclose(bias - bias.mean(), theirs[1] - theirs[1].mean(), atol=1e-6)


def test_sgd_weights_its_classes_too():
    features, labels = unbalanced()
    options = {"scaling": "standard", "class_weight": "balanced"}
    optimum = fit(features, labels, c=1e6, **options)[2]["loss"]
    weights, bias, fit_log = fit(features, labels, solver="sgd", epochs=60, **options)
    by_class = 1 / np.bincount(labels)[labels]
    loss = objective(features, labels, np.inf, "none", weights, bias, by_class)
    assert fit_log["loss"] == pytest.approx(loss, rel=1e-4)
    assert loss < optimum * 1.05


def test_rows_select_a_fold_and_threads_change_nothing():
    features, labels = harness.blobs(train=30_000, features=40)["train"]
    rows = np.flatnonzero(labels != 1)[::-1]
    features[labels == 1] *= 1000  # Neither the scaling nor the loss may see these.
    weights, bias, fit_log = fit(features, labels, rows=rows, threads=3, class_weight="balanced")
    copied = fit(features[rows], labels[rows], class_weight="balanced")
    np.testing.assert_array_equal(weights, copied[0])
    np.testing.assert_array_equal(bias, copied[1])
    assert fit_log["converged"]
    assert 1 not in (features[rows] @ weights + bias).argmax(axis=1)


def test_constant_features_give_the_classes_shares():
    labels = np.array([0, 1, 1, 1])
    weights, bias, fit_log = fit(np.full((4, 3), 7.0), labels)
    assert np.diff(np.full(3, 7) @ weights + bias) == pytest.approx(np.log(3))
    assert (fit_log["accuracy"], fit_log["converged"]) == (0.75, True)


def test_the_summary_says_when_a_fit_has_not_converged(monkeypatch):
    monkeypatch.setitem(train.__kwdefaults__, "stopping", Stopping(most_iterations=1))
    result = shardscore.run(**harness.blobs(), model="softmax")
    assert result.report["training"]["converged"] is False
    assert "not converged" in str(result).lower()


def test_training_loads_no_tensorflow_and_works_after_a_fork():
    program = """
import multiprocessing, sys, shardscore
from tests import harness

def accuracy(store):
    data = harness.blobs(train=20_000, features=40)
    return shardscore.run(**data, model="softmax", store=store).accuracy

first = accuracy("parent")
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(accuracy, ["child"]).get(timeout=100) == first
assert "tensorflow" not in sys.modules
"""
    ran = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(harness.ROOT)!r})\n{program}"],
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
