"""Folds, tuning and `neighbours`, held to scikit-learn and to the oracle."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneOut, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import shardscore
from tests import oracle
from tests.harness import blobs

DATA = blobs(train=300, test=100)
X, Y = DATA["train"]
X = X * [1, 1, 1, 1, 5, 0.2]
SCALERS = {"none": "passthrough", "range": MinMaxScaler(), "standard": StandardScaler()}


def column(result, name):
    return result.predictions[name].to_numpy()


def table(**more):
    return pa.table({"features": list(X), "label": Y, **more})


@pytest.mark.parametrize("scale", SCALERS)
def test_knn_folds_are_scikit_learns(scale):
    result = shardscore.run((X, Y), folds=4, k=[5, 1], scale=scale, shard_rows=70)
    folds = column(result, "fold")
    for k in (5, 1):
        model = make_pipeline(SCALERS[scale], KNeighborsClassifier(k))
        expected = cross_val_predict(model, X, Y, cv=PredefinedSplit(folds))
        assert column(result, f"prediction_k{k}_uniform").tolist() == expected.tolist()
    assert all(np.ptp(np.bincount(folds[label == Y])) <= 1 for label in range(4))
    right = column(result, "prediction") == Y
    assert result.report["folds"]["accuracies"] == [right[folds == f].mean() for f in range(4)]
    assert (column(shardscore.run((X, Y), folds=4, seed=1), "fold") != folds).any()


def test_softmax_folds_are_scikit_learns_on_a_fleet_too(cluster):
    cluster.fleet(2)
    result = cluster.submit(train=(X, Y), folds=3, model="softmax", shard_rows=70).wait(200)
    model = make_pipeline(MinMaxScaler(), LogisticRegression(tol=1e-8, max_iter=1000))
    split = PredefinedSplit(column(result, "fold"))
    expected = cross_val_predict(model, X, Y, cv=split, method="predict_proba")
    assert column(result, "label_probability") == pytest.approx(expected[range(300), Y], abs=0.02)
    whole = shardscore.run(test=(X, Y), model_from=result)
    assert whole.predictions.equals(shardscore.run((X, Y), (X, Y), model="softmax").predictions)


def test_leave_one_out_keeps_a_rows_equal_copies():
    result = shardscore.run((X, Y), folds="loo", k=3, weights="distance")
    expected = cross_val_predict(
        KNeighborsClassifier(3, weights="distance"), X, Y, cv=LeaveOneOut()
    )
    assert column(result, "prediction").tolist() == expected.tolist()
    copies = shardscore.run((np.zeros((4, 6)), list("aabb")), folds="loo", k=1, neighbours=True)
    assert copies.predictions["neighbours"].to_pylist() == [[1], [0], [0], [0]]
    assert "all rows" in shardscore.run((X, Y), folds="loo", scale="range").report["folds"]["note"]


@pytest.mark.parametrize("folds", [3, "loo"])
def test_a_group_stays_in_one_fold_however_near_its_rows_are(folds):
    patients = np.arange(300) // 50
    rows = X + 100.0 * patients[:, None]
    data = pa.table({"features": list(rows), "label": Y, "patient": patients})
    result = shardscore.run(data, folds=folds, group="patient", k=3)
    dealt = column(result, "fold")
    assert len(set(zip(patients, dealt, strict=True))) == 6
    expected = cross_val_predict(KNeighborsClassifier(3), rows, Y, cv=PredefinedSplit(dealt))
    assert column(result, "prediction").tolist() == expected.tolist()
    assert (result.report["inputs"]["train"]["features"], result.report["slices"]) == (6, {})


def test_two_files_with_the_same_good_rows_do_not_share_their_folds():
    bad = np.full((1, 6), np.nan)
    first, last = (np.r_[bad, X], np.r_[0, Y]), (np.r_[X, bad], np.r_[Y, 0])
    options = {"folds": "loo", "k": 1, "drop_bad_training_rows": True}
    assert shardscore.run(first, **options).accuracy == shardscore.run(last, **options).accuracy < 1


@pytest.mark.parametrize("seed", range(4))
def test_every_fold_gets_some_of_a_small_sample(seed):
    data = table(patient=[f"p{at // 5}" for at in range(300)])
    result = shardscore.run(data, folds=2, group="patient", train_rows=2, k=1, seed=seed)
    assert len(result.predictions) == 300


def test_a_group_is_the_same_however_its_number_is_spelled():
    patients = [f"{at % 10}{'.0' * (at >= 150)}" for at in range(300)]
    dealt = column(shardscore.run(table(patient=patients), folds=4, group="patient"), "fold")
    assert dealt.tolist() == dealt[:10].tolist() * 30


def test_tuning_chooses_grid_searchs_winner_without_the_test_set():
    grid = {"k": [1, 9, 25], "weights": ["uniform", "distance"], "metric": ["l2", "l1"]}
    test = DATA["test"][0] * [1, 1, 1, 1, 5, 0.2], DATA["test"][1]
    result = shardscore.run((X, Y), test, tune=True, scale=["none", "standard"], **grid)
    search = GridSearchCV(
        Pipeline([("a", "passthrough"), ("b", KNeighborsClassifier())]),
        {"a": [SCALERS["none"], SCALERS["standard"]], "b__n_neighbors": grid["k"]}
        | {"b__weights": grid["weights"], "b__metric": grid["metric"]},
        cv=PredefinedSplit(column(shardscore.run((X, Y), folds=5), "fold")),
    ).fit(X, Y)
    tuning, best = result.report["tuning"], search.best_params_
    assert [t["accuracy"] for t in tuning["trials"]] == pytest.approx(
        search.cv_results_["mean_test_score"]
    )
    assert tuning["chosen"] == {
        "k": best["b__n_neighbors"],
        "weights": best["b__weights"],
        "metric": best["b__metric"],
        "scale": "standard",
    }
    assert result.report["options"]["metric"] == best["b__metric"]
    assert column(result, "prediction").tolist() == search.predict(test[0]).tolist()
    assert shardscore.run(test=test, model_from=result).predictions.equals(result.predictions)


def test_a_value_that_is_listed_twice_is_tried_once():
    trials = shardscore.run(**DATA, tune=True, k=[3, 3, 1]).report["tuning"]["trials"]
    assert [trial["k"] for trial in trials] == [3, 1]
    with pytest.raises(shardscore.InputError, match="from 1 to 256 values"):
        shardscore.run(**DATA, k=[3] * 257)


def test_softmax_is_tuned_among_its_penalties():
    report = shardscore.run(**DATA, model="softmax", tune=True, c=[1e-6, 10], folds=3).report
    assert (report["tuning"]["chosen"]["c"], report["training"]["c"]) == (10, 10)


def test_flipped_labels_and_equal_rows_are_listed():
    rows = np.r_[np.arange(50.0), 1000 + np.arange(50.0), 7, 1020, 1020][:, None]
    labels = np.array(["a"] * 50 + ["b"] * 50 + ["a", "b", "a"])
    labels[30] = "b"
    data = {"id": [f"r{at}" for at in range(103)], "x": rows[:, 0], "label": labels}
    report = shardscore.run(data, folds="loo").report
    assert [one["ids"]["id"] for one in report["suspects"]] == ["r102", "r30"]
    listed = [(group["rows"], group["labels"]) for group in report["duplicates"]["listed"]]
    assert listed == [([70, 101, 102], ["b", "b", "a"]), ([7, 100], ["a", "a"])]


def test_a_few_rows_of_each_class_and_balanced_votes():
    report = shardscore.run(**DATA, train_per_class=3, k=1).report
    assert report["inputs"]["train"]["rows"] == 12
    train, test = (np.arange(10.0)[:, None], ["a"] * 9 + ["b"]), np.array([[8.0]])
    plain, balanced = (shardscore.run(train, test, k=3, class_weight=w) for w in (None, "balanced"))
    assert (column(plain, "prediction")[0], column(balanced, "prediction")[0]) == ("a", "b")
    assert column(balanced, "confidence")[0] == pytest.approx(9 / 11)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"folds": 2, "k": 151}, "150 rows outside its largest fold"),
        ({"folds": 3, "group": "nope"}, "no column 'nope'"),
        ({"folds": 3, "group": "side"}, "3 folds need as many values"),
        ({"folds": "loo", "model": "softmax"}, "a softmax for each row"),
        ({"folds": 3, "test": table()}, "Drop .*test"),
        ({}, "folds"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(options, complaint):
    with pytest.raises(shardscore.InputError, match=complaint):
        shardscore.run(table(side=["left", "right"] * 150), **options)


def test_neighbours_written_inside_the_input_are_not_read_as_data(cli):
    Path("input").mkdir()
    pq.write_table(table(id=range(300), neighbours_id=range(300)), "input/rows.parquet")
    for _ in range(2):
        found = cli("neighbours", "--train", "input", "--out", "input/out", "--csv", "--json")
        assert found.json["rows"]["total"] == 300
    kept = pq.read_table("input/out/neighbours.parquet")["input_neighbours_id"]
    assert kept.to_pylist() == list(range(300))


def test_neighbours_need_no_labels_and_come_with_their_ids(cli):
    pq.write_table(pa.table({"id": [f"r{at}" for at in range(300)], "v": list(X)}), "a.parquet")
    cli("neighbours", "--train", "a.parquet", "--k", 3, "--metric", "l1", "--out", "out")
    found = pq.read_table("out/neighbours.parquet").to_pydict()
    rows, distances = oracle.neighbours(X, X, 4, "l1")
    assert list(found) == ["row", "id", "neighbours", "distances", "neighbours_id"]
    assert (found["neighbours"], found["distances"]) == (
        rows[:, 1:].tolist(),
        distances[:, 1:].tolist(),
    )
    assert found["neighbours_id"][0] == [f"r{row}" for row in rows[0, 1:]]
    queried = shardscore.neighbours(table(), X[:2] + 0.01, k=1).neighbours
    assert queried["neighbours"].to_pylist() == [[0], [1]]
