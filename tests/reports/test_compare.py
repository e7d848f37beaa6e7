from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import shardscore
from shardscore.jobs.evaluate import statistics

ROWS = 200


def job(wrong, order=slice(None), blank=(), **options):
    """A job that gets the given rows wrong."""
    x = np.isin(np.arange(ROWS), wrong) * 9.0
    x[list(blank)] = np.nan
    test = {"key": np.arange(ROWS)[order] * 3, "x": x[order], "label": ["a"] * len(x[order])}
    return shardscore.run({"x": [0, 9], "label": ["a", "b"]}, test, k=1, **options)


@given(*[st.integers(0, 3000)] * 4)
def test_exact_tests_are_scipys(a, b, c, d):
    assert statistics.mcnemar_drop(a, b) == pytest.approx(stats.binom.cdf(b, a + b, 0.5))
    expected = stats.fisher_exact([[c, d + 1], [a, b + 1]], alternative="less").pvalue
    assert statistics.fisher_drop(a, a + b + 1, c, c + d + 1) == pytest.approx(expected)


def test_rows_pair_by_id_in_any_order(cli):
    a, b = job(range(10), id="key"), job(range(8, 30), slice(None, None, -1), id="key")
    found = cli("compare", a.job_id, b.job_id, "--json").json
    assert (found["paired_by"], found["gained"], found["lost"]) == ("id", 8, 20)
    assert found["p_value"] == pytest.approx(stats.binomtest(8, 28).pvalue)
    assert found["interval"][0] < found["difference"] == -12 / ROWS < found["interval"][1] < 0
    assert {f["id"] for f in found["flipped"] if f["change"] == "gained"} == {
        str(3 * i) for i in range(8)
    }
    assert found["per_class"][0]["difference"] == pytest.approx(-12 / ROWS)
    assert "8 became right and 20 became wrong" in cli("compare", a.job_id, "latest").out


def test_rows_pair_by_position_only_in_the_same_test_set(cli):
    a, b, other = job([1]), job([1], metric="l1", shard_rows=7), job([2])
    assert shardscore.compare(a, b)["paired_by"] == "position"
    assert "unpaired" in cli("compare", a.job_id, other.job_id).out


def test_a_baseline_fails_only_on_a_significant_drop():
    gate = {"baseline": job([], id="key"), "id": "key"}
    assert job(range(4), **gate).passed  # p = 1/16
    assert not job(range(5), **gate).passed  # p = 1/32
    assert job(range(5), **gate, max_drop=0.03).passed
    assert not job([], blank=range(5), **gate).passed
    assert job([], baseline=job(range(50))).passed


def test_a_failed_gate_exits_3_and_keeps_its_outputs(cli):
    Path("train.csv").write_text("x,label\n0,a\n9,b\n")
    Path("test.csv").write_text("x,label\n0,a\n9,b\nnan,b\n")
    Path("unlabelled.csv").write_text("x\n0\n")
    words = ["run", "--train", "train.csv", "--k", 1, "--min-accuracy"]
    printed = cli(*words, 0.9, "--test", "test.csv", "--out", "out", code=3)
    assert "Gate FAILED" in printed.out
    outputs = {"predictions.parquet", "rejected.parquet", "report.json", "report.html"}
    assert {path.name for path in Path("out").iterdir()} == outputs
    assert cli("report", "latest", "--json", code=3).json["accuracy"] == 1
    cli(*words, 0.6, "--test", "test.csv")
    cli(*words, 0, "--test", "unlabelled.csv", code=3)
