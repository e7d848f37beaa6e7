"""`evaluate`: a job made of predictions or scores that already exist."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

import shardscore
from shardscore import InputError
from tests.harness import blobs

ANIMALS = """\
id,label,guess,site,p_dog,p_cat,p_cow
1,dog,dog,a,0.7,0.2,0.1
2,cat,dog,a,0.4,0.5,0.1
3,cow,cat,b,0.1,0.6,0.3
4,cat,cat,b,0.2,0.7,0.1
5,dog,,b,0.9,0.1,0.0
"""


@pytest.fixture
def animals():
    Path("animals.csv").write_text(ANIMALS)
    return "animals.csv"


def test_predictions_alone_give_accuracy_but_no_confidence(cli, animals):
    words = ["evaluate", animals, "--prediction", "guess"]
    report = cli(*words, "--slice", "site", "--shard-rows", 2, "--json").json
    assert (report["accuracy"], report["log_loss"]) == (0.5, None)
    assert (report["classes"], report["unseen_labels"]) == (["cat", "cow", "dog"], [])
    assert report["rejected_reasons"] == {"no prediction in column 'guess'": 1}
    assert list(report["slices"]) == ["site"]
    columns = shardscore.get_job("latest").result().predictions.column_names
    assert columns == ["row", "id", "label", "prediction"]
    assert "column 'guess'" in cli(*words, "--min-accuracy", 0.6, "--out", "out", code=3).out


def test_scores_are_matched_to_classes_by_their_columns_and_the_prediction_stands(animals):
    result = shardscore.evaluate(animals, "guess", "p_dog,p_cat,p_cow")
    assert result.predictions["prediction"].to_pylist() == ["dog", "dog", "cat", "cat"]
    assert result.predictions["confidence"].to_pylist() == [0.7, 0.4, 0.6, 0.7]
    assert result.report["log_loss"] == pytest.approx(-np.log([0.7, 0.5, 0.3, 0.7]).mean())
    assert shardscore.evaluate(animals, scores="p_dog,p_cat,p_cow").accuracy == 4 / 5


@pytest.mark.parametrize("to_score", [lambda p: p, lambda p: np.log(p / (1 - p))])
def test_a_single_score_is_that_of_the_second_class(to_score):
    random = np.random.default_rng(0)
    chances = random.uniform(0.01, 0.99, 200)
    labels = np.where(random.random(200) < chances, "yes", "no")
    guesses = np.where(chances > 0.8, "yes", "no")
    table = pa.table({"label": labels, "guess": guesses, "score": to_score(chances)})
    report = shardscore.evaluate(table, "guess", "score").report
    assert report["accuracy"] == metrics.accuracy_score(labels, guesses)
    assert report["log_loss"] == pytest.approx(metrics.log_loss(labels, chances))
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(labels, chances))


@pytest.mark.parametrize(
    ("columns", "labels", "options"),
    [
        (["p0", "p1"], [0, 1], {}),
        (["p0", "p1"], ["no", "yes"], {}),
        (["p2", "p1"], [2, 1], {}),
        (["cow", "cat"], ["cow", "cat"], {}),
        (["left", "right"], ["yes", "no"], {"classes": "yes,no"}),
    ],
)
def test_the_class_of_each_score_is_found(columns, labels, options):
    table = pa.table({"label": labels, columns[0]: [0.9, 0.2], columns[1]: [0.1, 0.8]})
    assert shardscore.evaluate(table, scores=columns, **options).accuracy == 1


def test_a_jobs_own_predictions_give_its_figures_and_can_be_compared_with_it():
    first = shardscore.run(**blobs(), probabilities=True, out="out")
    again = shardscore.evaluate("out/predictions.parquet", "prediction", "probabilities")
    for name in ("accuracy", "confusion", "log_loss", "calibration"):
        assert again.report[name] == first.report[name]
    assert shardscore.compare(first, again)["paired"]
    assert shardscore.evaluate("out/predictions.parquet", "prediction", baseline=first).passed


def test_a_missing_number_is_no_class():
    Path("numbers.csv").write_text("label,guess\n1,1\n2,NA\nNA,2\n3,1\n")
    report = shardscore.evaluate("numbers.csv", "guess").report
    assert (report["classes"], report["rows"]["rejected"], report["accuracy"]) == (
        [1, 2, 3],
        1,
        0.5,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name the column of predictions"),
        ({"prediction": "gues"}, "gues"),
        ({"prediction": "label"}, "both"),
        ({"prediction": "site"}, "No test label matches"),
        ({"prediction": "guess", "classes": "cat,cow"}, "predicts 'dog'"),
        ({"prediction": "guess", "require": "log_loss<=1"}, "needs scores"),
        ({"prediction": "guess", "probabilities": True}, "`probabilities` is for `scores`"),
        ({"prediction": "guess", "scores": "p_dog,p_cow"}, "not clear which class"),
        ({"scores": "p_dog,p_cat", "classes": "a,b,c"}, "names 3 classes"),
    ],
)
def test_what_cannot_be_judged_is_refused(animals, options, message):
    with pytest.raises(InputError, match=message):
        shardscore.evaluate(animals, **options)
