import os
from pathlib import Path

import pytest
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestCentroid

import shardscore
from shardscore.jobs.context import ModelCache, Size
from shardscore.jobs.kinds import KINDS
from tests.harness import ROOT, blobs
from tests.jobs.centroid_kind import Centroid

ENTRY = """
from shardscore.jobs.kinds import KINDS
from tests.jobs.centroid_kind import Centroid
KINDS["centroid"] = Centroid()
"""


def test_a_new_kind_needs_only_its_entry_in_the_table(cluster, monkeypatch):
    monkeypatch.setitem(KINDS, "centroid", Centroid())
    Path("sitecustomize.py").write_text(ENTRY)
    cluster.fleet(2, PYTHONPATH=f"{os.getcwd()}:{ROOT}")
    data = blobs()
    result = cluster.submit(**data, model="centroid", shard_rows=50, min_accuracy=0.999).wait(120)
    expected = NearestCentroid().fit(*data["train"]).predict(data["test"][0])
    assert result.predictions["prediction"].to_pylist() == expected.tolist()
    assert sum(worker["shards"] for worker in result.report["workers"]) == 8
    assert not result.passed
    assert "centroid" in result.html()
    assert shardscore.compare(result, shardscore.run(**data))["paired_rows"] == 400
    folded = shardscore.run(data["train"], model="centroid", folds=3).predictions
    dealt = PredefinedSplit(folded["fold"].to_numpy())
    expected = cross_val_predict(NearestCentroid(), *data["train"], cv=dealt)
    assert folded["prediction"].to_pylist() == expected.tolist()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model": "knn", "c": 5}, "c.* is for .*softmax"),
        ({"model": "softmax", "metric": "l1"}, "metric.* is for .*knn"),
        ({"model": "softmax", "neighbours": True}, "neighbours.* is for .*knn"),
        ({"model": "softmax", "epochs": 3}, "epochs.* is for .*sgd"),
        ({"model": "softmax", "solver": "sgd", "c": 2}, "c.* is for .*lbfgs"),
        ({"temperature": 1}, "temperature.* is for .*temperature"),
        ({"group": "x"}, "group.* is for .*folds"),
        ({"metric": "l1,l2"}, "need .*tune"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(options, complaint):
    with pytest.raises(shardscore.InputError, match=complaint):
        shardscore.run(**blobs(), **options)


def test_a_reports_options_repeat_its_job():
    first = shardscore.run(**blobs(), k=3, metric="l1")
    again = shardscore.run(**first.report["options"] | blobs())
    assert again.predictions.equals(first.predictions)


def test_held_out_rows_are_scored_for_each_variant():
    report = shardscore.run(**blobs(), k=[1, 25], validation_rows=200).report
    one, many = report["validation"]["variants"]
    assert (report["validation"]["rows"], report["inputs"]["train"]["rows"]) == (200, 400)
    assert 0.5 < one["accuracy"] < many["accuracy"] < 1


@pytest.mark.parametrize("size", [Size(6, 0), Size(0, 6)], ids=["host", "device"])
def test_the_model_cache_makes_room_before_it_loads(size):
    cache, alive, most = ModelCache(), set(), []

    class Model:
        def __init__(self):
            alive.add(id(self))
            most.append(len(alive))

        def __del__(self):
            alive.discard(id(self))

    for key, job in ("a1", "a2", "b3", "a4", "c4", "a4"):
        cache.get(key, Model, size, Size(10, 10), job)
    assert most == [1, 1, 1, 2]  # One job's two models stay together, whatever their size.
