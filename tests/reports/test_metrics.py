import json
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from scipy import stats
from sklearn import metrics

import shardscore
from shardscore.jobs.reports.schema import Report
from tests import harness


@pytest.mark.parametrize(
    "options", [{"k": 15, "weights": "temperature", "temperature": 1}, {"model": "softmax"}]
)
def test_merged_metrics_are_scikit_learns(options):
    data = harness.blobs(classes=6, features=4)
    result = shardscore.run(**data, **options, probabilities=True, shard_rows=37)
    report, truth = result.report, data["test"][1]
    guesses = result.predictions["prediction"].to_numpy()
    shares = np.array(result.predictions["probabilities"].to_pylist())
    assert report["confusion"] == metrics.confusion_matrix(truth, guesses).tolist()
    assert report["accuracy"] == metrics.accuracy_score(truth, guesses)
    wilson = stats.binomtest(report["correct"], 400).proportion_ci(method="wilson")
    assert report["accuracy_interval"] == pytest.approx(list(wilson))
    assert report["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(truth, guesses)
    )
    assert report["log_loss"] == pytest.approx(metrics.log_loss(truth, shares))
    voted = shares[np.arange(400), truth] > 0
    hits = metrics.top_k_accuracy_score(truth[voted], shares[voted], k=3, normalize=False)
    assert report["top_n"]["3"] == hits / 400
    for average in ("macro", "weighted", "micro", None):
        expected = metrics.precision_recall_fscore_support(truth, guesses, average=average)
        for name, value in zip(("precision", "recall", "f1"), expected, strict=False):
            ours = (
                report["averages"][average][name]
                if average
                else [c[name] for c in report["per_class"]]
            )
            np.testing.assert_allclose(ours, value)
    sure = shares.max(axis=1)
    gaps = np.bincount(np.minimum(sure * 10, 9).astype(int), (guesses == truth) - sure)
    assert report["calibration"]["expected_error"] == pytest.approx(np.abs(gaps).sum() / 400)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_report_does_not_depend_on_the_shards(classes):
    data = harness.blobs(classes=classes)
    reports = [shardscore.run(**data, k=[4, 2], shard_rows=n).report for n in (400, 7)]
    own = {"job_id", "options", "submitted", "timings", "timeline", "workers"}
    first, second = ({key: report[key] for key in report.keys() - own} for report in reports)
    for mistake in first["mistakes"] + second["mistakes"]:
        del mistake["shard"]
    assert first == second


def test_uneven_shards_are_counted_not_averaged():
    test = [[0]] * 5, ["b", "a", "a", "a", "a"]
    assert shardscore.run(([[0], [9]], ["a", "b"]), test, k=1, shard_rows=2).accuracy == 4 / 5


def test_undefined_values_are_null():
    report = shardscore.run(
        ([[0], [5], [9]], ["a", "b", "c"]), ([[0], [1]], ["a", "b"]), k=1
    ).report
    assert [(c["precision"], c["recall"]) for c in report["per_class"]] == [
        (0.5, 1),
        (None, 0),
        (None, None),
    ]


def test_slices_and_diagnosis():
    train = pa.table({"x": [0, 1, 9, 10], "label": ["a", "a", "b", "b"]})
    test = {"x": [0, 2, 5, 8.5], "label": ["a", "b", "a", "b"], "site": ["n", "n", "s", None]}
    report = shardscore.run(train, test, k=2, slice="site", shard_rows=1).report
    slices = {s["value"]: (s["rows"], s["accuracy"]) for s in report["slices"]["site"]}
    assert slices == {"n": (2, 0.5), "s": (1, 1), None: (1, 1)}
    assert report["repeats"] == {"rows": 1, "accuracy": 1, "accuracy_without": 2 / 3}
    assert report["ties"]["rows"] == 1
    assert report["confused_pairs"] == [{"label": "b", "prediction": "a", "rows": 1}]
    (mistake,) = report["mistakes"]
    assert [(n["row"], n["label"], n["distance"]) for n in mistake["neighbours"]] == [
        (1, "a", 1),
        (0, "a", 2),
    ]


@pytest.mark.parametrize(
    ("truth", "guesses"),
    [
        pytest.param("a" * 143 + "b" * 7, "a" * 150, id="a class is never predicted"),
        pytest.param("aaab", "acab", id="a class is only predicted"),
        pytest.param("aabz", "abba", id="a label is unseen"),
    ],
)
def test_averages_count_an_undefined_value_as_zero(truth, guesses):
    train = [[0], [1], [2], [3]], list("abcd")
    test = [["abcd".index(guess)] for guess in guesses], list(truth)
    report = shardscore.run(train, test, k=1).report
    for average in ("macro", "weighted", "micro"):
        expected = metrics.precision_recall_fscore_support(
            list(truth), list(guesses), average=average, zero_division=0
        )
        assert list(report["averages"][average].values()) == pytest.approx(expected[:3])
    recall = metrics.recall_score(
        list(truth), list(guesses), labels=sorted(set(truth)), average="macro"
    )
    assert report["balanced_accuracy"] == pytest.approx(recall)


def assert_typed(report):
    """Converting drops any key that the type lacks, and refuses a missing or mistyped one."""
    assert type(report) is dict
    assert msgspec.convert(report, Report) == report


def test_stored_reports_of_the_first_release_have_the_reports_type():
    stored = list(Path(harness.ROOT, "tests/product/format-1/jobs").glob("*/report.json"))
    assert len(stored) == 2
    for path in stored:
        assert_typed(json.loads(path.read_text()))


def test_every_kind_of_job_has_the_reports_type():
    data = harness.blobs(classes=2)
    first = shardscore.run(**data, k=[3, 5], validation_rows=50, name="first", tag="a=b")
    gates = {"baseline": first, "max_drift": 0.1, "require": "roc_auc>=0.5", "min_accuracy": 0}
    for result in (
        first,
        shardscore.run(**data, model="softmax", **gates),
        shardscore.run(data["train"], data["test"][0]),
        shardscore.run(data["train"], folds=3, k=[1, 9], tune=True),
        shardscore.neighbours(data["train"][0], k=2),
    ):
        assert_typed(result.report)
