import re
import subprocess
import sys

import numpy as np

import shardscore
from shardscore.cli.listing import Watcher
from shardscore.jobs.plan import Action, Step, failure
from shardscore.jobs.reports.summary import summarise
from shardscore.jobs.submit.submit import submit
from shardscore.storage import open_store
from shardscore.workers.local import local_runner
from tests import harness


def test_the_summary_leads_with_ranges_that_differ():
    result = shardscore.run(([[0, 1], [1, 0]], ["a", "b"]), ([[0, 255], [255, 9]], ["a", "b"]), k=1)
    warning = "WARNING: training values run from 0 to 1, but test values from 0 to 255."
    assert repr(result).startswith(warning)
    assert warning in result.html()
    assert warning in result._repr_html_()


def test_the_summary_leads_with_a_fit_that_has_not_converged():
    report = shardscore.run(**harness.blobs(), model="softmax").report
    assert summarise(report).text().startswith("Accuracy ")
    report["training"]["converged"] = False
    assert summarise(report).text().startswith("WARNING: training has NOT CONVERGED")


def test_held_out_accuracy_is_printed_for_each_variant():
    for options in ({"model": "softmax"}, {"k": [1, 25]}):
        result = shardscore.run(**harness.blobs(), validation_rows=70, **options)
        held_out = result.report["validation"]
        assert f"accuracy {held_out['accuracy']:.2%} on 70 training rows" in repr(result)
    header, *lines = repr(result).splitlines()[-3:]
    assert header.endswith("held out")
    assert [line.split()[-1] for line in lines] == [
        f"{variant['accuracy']:.2%}" for variant in held_out["variants"]
    ]


def test_a_job_with_folds_shows_its_trials_suspects_and_equal_rows():
    x = np.append(np.arange(60) * 1.5, 0)
    labels = np.where(x < 45, "low", "high")
    labels[-1] = "high"
    table = {"id": [f"r{at}" for at in range(61)], "x": x, "label": labels}
    result = shardscore.run(table, folds=3, k=[1, 7], tune=True)
    text, page = repr(result), result.html()
    assert re.search(r"folds +3, stratified; mean 9\d.\d\d%, standard deviation", text)
    assert re.search(r"\n.*\b7 .*chosen\n", text)
    assert re.search(r"\n60 \(r60\) +high +0.00% +low", text)
    assert "2 in 1 group, 1 with conflicting labels" in text
    assert "0 (r0): <b>low</b>; 60 (r60): <b>high</b>" in page
    assert "Accuracy in each fold" in page


def test_predictions_without_scores_have_no_figures_that_need_them():
    result = shardscore.evaluate({"label": list("aab"), "guess": list("abb")}, prediction="guess")
    keys = ("log_loss", "calibration", "top_n", "roc_auc", "ties")
    assert [result.report[key] for key in keys] == [None] * 5
    page = result.html()
    assert "shardscore evaluate memory://dict --prediction guess<" in page
    assert not re.search("% sure|log loss|Calibration|None", page)


def test_names_and_tags_are_shown_and_filter_the_list(cli):
    first = shardscore.run(**harness.blobs(), name="first", tag={"team": "a", "day": "1"})
    shardscore.run(**harness.blobs(), model="softmax", tag="team=b")
    for text in (repr(first), first.html(), cli("status", "first").out):
        assert ("first" in text, "team=a, day=1" in text) == (True, True)
    header, line = cli("jobs", "--tag", "team=a").out.splitlines()
    assert " ".join(header.split()) == "job name model state shards rows accuracy gate age tags"
    assert line.split()[:7] == [
        *(first.job_id, "first", "knn", "succeeded", "1/1", "400", f"{first.accuracy:.2%}")
    ]
    assert len(cli("jobs", "--tag", "team", "--json").json) == 2
    assert cli("jobs", "--tag", "team=b", "--tag", "day").out == "No job has those tags.\n"


def test_status_shows_a_failed_steps_traceback(cli):
    job = submit(open_store(None), harness.blobs())
    try:
        raise ValueError("\x1b[2Jbroken")
    except ValueError as error:
        job.finish(failure(error))
    lines = cli("status", "latest").out.splitlines()
    assert "Traceback (most recent call last):" in lines
    assert lines[-1] == "ValueError: \\x1b[2Jbroken"


def test_the_live_view_shows_rates_and_time_left():
    job = submit(store := open_store(None), harness.blobs() | {"shard_rows": 50})
    done = shardscore.run(**harness.blobs())
    watcher, runner = Watcher(store), local_runner("cpu", ())

    def cells(now, shards):
        for shard in shards:
            runner.run(job, Step(Action.SCORE, shard))
        header, running, finished = watcher.frame(now).splitlines()
        assert finished.startswith(done.job_id)
        return dict(zip(header.split(), running.split(), strict=True))

    assert cells(0, [])["state"] == "queued"
    assert cells(10, [0])["shards"] == "1/8"
    later = cells(12, [1, 2, 3])
    assert (later["shards"], later["rows/s"]) == ("4/8", "75")
    assert re.fullmatch(r"0:\d\d:\d\d", later["left"])


def test_looking_at_jobs_loads_no_compiler():
    ids = [shardscore.run(**harness.blobs(classes=2), k=k).job_id for k in (1, 5)]
    program = f"""
import sys
from shardscore import cli
for words in (["jobs"], ["status", "latest"], ["compare", *{ids}], ["report", "latest"]):
    sys.argv = ["shardscore", *words]
    assert cli.invoke() == 0
assert not {{"numba", "tensorflow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
