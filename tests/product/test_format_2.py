"""Stores written by release 0.2.0. They must open in every later one: never remake them.

Each holds one job of each of NAMES, on the same six test rows of two classes. In format-2/ they
have finished. In format-2-fleet/ they were left to a fleet: `tuned` and `python` have not begun,
and the others have scored one shard of two.
"""

import shutil
from datetime import timedelta
from pathlib import Path

import pytest

import shardscore
from shardscore.jobs import upgrade

NAMES = ["knn", "softmax", "tuned", "folds", "own", "encoded", "python", "given"]
NEW_ROWS = {"x": [-3.5, 3.5], "y": [3.5, -3.5], "label": ["no", "yes"]}


@pytest.fixture(autouse=True)
def _stores():
    shutil.copytree(Path(__file__).with_name("format-2"), "finished")
    shutil.copytree(Path(__file__).with_name("format-2-fleet"), ".shardscore")
    Path("doubler.py").write_text("version = 1\ndef load():\n    return lambda x: 2 * x\n")


def assert_as_it_was(result):
    old = shardscore.get_job(result.report["name"], store="finished").result()
    assert result.predictions.select(old.predictions.column_names).equals(old.predictions)
    assert result.rejected.equals(old.rejected)
    for key in ("accuracy", "confusion", "log_loss", "roc_auc", "tuning", "folds"):
        assert result.report.get(key) == old.report.get(key)


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_job_opens_and_its_model_scores(name):
    result = shardscore.get_job(name, store="finished").result()
    assert result.accuracy == (10 / 12 if name == "folds" else 0.6)
    assert "Accuracy" in (result.save("out") / "report.html").read_text()
    assert shardscore.compare(name, name, store="finished")["paired_by"] == "id"
    if name != "given":
        options = {"store": "finished", "allow_python": ["doubler"], "max_drift": 0.5}
        again = shardscore.run(test=NEW_ROWS, model_from=name, baseline=name, **options)
        assert (again.accuracy, again.passed) == (1, True)
    if name in ("encoded", "python"):
        assert len(shardscore.export_features(name, "features", store="finished")) == 2


def test_a_borrowed_encoder_gets_its_columns_in_the_order_that_it_got_them_then():
    Path("doubler.py").write_text(
        "version = 1\n"
        "def load():\n"
        "    double = lambda x: 2 * x\n"
        "    double.feature_names_in_ = ['y', 'x']\n"
        "    return double\n"
    )
    options = {"store": "finished", "allow_python": ["doubler"]}
    assert shardscore.run(test=NEW_ROWS, model_from="python", **options).accuracy == 1


def test_a_borrowed_classifier_is_put_to_the_renaming_test(monkeypatch):
    upgraded = upgrade.setup

    def as_if_without_classes(fields, *rest):
        return upgraded(fields | {"spec": fields["spec"] | {"classes": []}}, *rest)

    monkeypatch.setattr(upgrade, "setup", as_if_without_classes)
    swapped = {name: values * 30 for name, values in NEW_ROWS.items()}
    swapped["label"].reverse()
    with pytest.raises(shardscore.InputError, match="names the model"):
        shardscore.run(test=swapped, model_from="own", store="finished")


def test_unfinished_jobs_resume_here():
    for status in shardscore.list_jobs():
        job = shardscore.get_job(status["job_id"])
        assert_as_it_was(job.resume(cluster=False, allow_python=["doubler"]).result())


def test_a_new_fleet_finishes_the_jobs_that_an_old_one_left(cluster):
    cluster.fleet(1, "--count", 1, "--allow-python", "doubler")
    results = [shardscore.get_job(job["job_id"]).wait(120) for job in shardscore.list_jobs()]
    assert [result.report["name"] for result in results] == NAMES
    for result in results:
        assert_as_it_was(result)
    assert len(shardscore.gc(timedelta(0))["jobs"]) == len(NAMES)
