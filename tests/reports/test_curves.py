import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import shardscore
from shardscore.jobs.measures import ranking
from shardscore.jobs.measures.ranking import areas
from tests import harness


def ranked(scores, marks, piece):
    found = ranking.Ranking()
    for start in range(0, len(scores), piece):
        found.add(scores[start : start + piece], marks[start : start + piece])
    return found


@given(
    rows=st.lists(st.tuples(st.floats(0, 1) | st.sampled_from([-0.0, 0.5, 1]), st.booleans())),
    sizes=st.tuples(*[st.integers(1, 40)] * 3),
)
def test_areas_are_scikit_learns_however_the_scores_are_cut(rows, sizes):
    scores, marks = map(np.array, zip(*rows, (0.5, True), (0.25, False), strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "RUN_VALUES", sizes[0])
        patch.setattr(ranking, "_BLOCK_VALUES", sizes[1])
        found = areas(ranked(scores, marks, sizes[2]))
    assert found.roc_auc == pytest.approx(metrics.roc_auc_score(marks, scores), abs=1e-12)
    assert found.average_precision == pytest.approx(metrics.average_precision_score(marks, scores))


@pytest.mark.parametrize("order", [np.asarray, np.sort])
def test_memory_does_not_grow_with_the_rows(monkeypatch, order):
    monkeypatch.setattr(ranking, "RUN_VALUES", 2**15)
    random = np.random.default_rng(0)
    scores = order(0.5 + 1e-9 * random.random(500_000))  # Too close together for any histogram.
    marks = random.random(len(scores)) < (scores - 0.5) * 1e9
    tracemalloc.start()
    found = areas(ranked(scores, marks, 5000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < scores.nbytes / 2
    assert found.roc_auc == pytest.approx(metrics.roc_auc_score(marks, scores), abs=1e-12)
    assert len(found.points.values) <= 204


@pytest.mark.parametrize("options", [{"k": 7}, {"model": "softmax"}])
def test_a_job_ranks_its_scored_labelled_rows_by_the_positive_class(options):
    data = harness.blobs(classes=2, features=2)
    names = np.array(["yes", "no", None])
    train, (rows, labels) = (data["train"][0], names[data["train"][1]]), data["test"]
    rows[::17], labels[::13] = np.nan, 2
    result = shardscore.run(
        train, (rows, names[labels]), probabilities=True, shard_rows=31, positive="yes", **options
    )
    judged = [row for row in result.predictions.to_pylist() if row["label"]]
    truth = np.array([row["label"] == "yes" for row in judged])
    scores = np.array([row["probabilities"][1] for row in judged])
    report, curves = result.report, result.report["curves"]
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, scores), abs=1e-12)
    expected = metrics.average_precision_score(truth, scores)
    assert report["average_precision"] == pytest.approx(expected, abs=1e-12)
    assert curves["positive"] == "yes"
    chosen = scores >= np.array(curves["threshold"])[:, None]
    assert curves["recall"] == pytest.approx(chosen[:, truth].mean(axis=1))
    assert curves["false_positive_rate"] == pytest.approx(chosen[:, ~truth].mean(axis=1))
    assert curves["precision"] == pytest.approx(chosen[:, truth].sum(axis=1) / chosen.sum(axis=1))
    assert (curves["recall"][-1], curves["false_positive_rate"][-1]) == (1, 1)
    assert "ROC curve" in result.html()


def test_areas_are_null_where_they_are_undefined():
    two = [[0], [9]], ["a", "b"]
    shutil.copytree(harness.ROOT / "tests/product/format-1", ".shardscore")
    half_done = shardscore.get_job("20270104-140719-6797bd9c")  # Its first result has no scores.
    for result in (
        half_done.resume(cluster=False).result(),
        shardscore.run(**harness.blobs()),
        shardscore.run(two, [[1], [8]], k=1),
        shardscore.run(two, ([[1], [8]], ["a", "a"]), k=1),
        shardscore.run(two, ([[1], [8], [8]], ["a", "b", "unseen"]), k=1),
    ):
        assert [result.report[key] for key in ("roc_auc", "average_precision", "curves")] == [
            None
        ] * 3
