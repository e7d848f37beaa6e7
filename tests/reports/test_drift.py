import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import shardscore
from shardscore.jobs.judging import drift
from tests import harness


def test_an_unlabelled_bad_night_trips_the_gate_and_a_good_one_does_not():
    sample = np.load(Path(shardscore.__file__).with_name("mnist_sample.npz"))
    train, nights = (
        (sample["x_train"], sample["y_train"]),
        [sample["x_test"][n::3] for n in range(3)],
    )
    nights[2][:, :14] = 0
    first = shardscore.run(train, nights[0], neighbours=True)
    gate = {"baseline": first, "max_drift": 0.1, "neighbours": True, "shard_rows": 100}
    good, bad = (shardscore.run(train, night, **gate) for night in nights[1:])
    assert (good.passed, bad.passed) == (True, False)
    (check,) = bad.report["gate"]["checks"]
    assert "the mix of predictions" in check["message"]

    def outputs(result):
        table = result.predictions
        mix = np.bincount(table["prediction"].to_numpy(), minlength=10) / len(table)
        return (
            mix,
            table["confidence"].to_numpy(),
            [row[0] for row in table["distances"].to_pylist()],
        )

    for result in (good, bad):
        before, now = outputs(first), outputs(result)
        expected = {
            "predictions": np.abs(before[0] - now[0]).sum() / 2,
            "confidence": stats.ks_2samp(before[1], now[1], method="asymp").statistic,
            "nearest_distance": stats.ks_2samp(before[2], now[2], method="asymp").statistic,
        }
        measures = result.report["drift"]["measures"]
        assert {name: one["distance"] for name, one in measures.items()} == pytest.approx(expected)
    assert shardscore.run(train, nights[2], **gate | {"max_drift": 0.99}).passed


@pytest.mark.parametrize(("rows", "classes"), [(200, 10), (10_000, 10)])
def test_resamples_of_the_same_data_seldom_trip(rows, classes):
    random = np.random.default_rng(0)
    shares, level = random.dirichlet(np.ones(classes)), drift.FALSE_ALARM_RATE / 3
    before, trips = random.multinomial(rows, shares), 0
    values_before = random.random((2, rows))
    for _ in range(200):
        now = random.multinomial(rows, shares)
        tripped = (
            np.abs(now - before).sum() / 2 / rows > 0.1 and drift.mix_p_value(before, now) < level
        )
        for values in values_before:
            distance, p_value, _ = drift.kolmogorov_smirnov([values], [random.random(rows)], 0)
            tripped |= distance > 0.1 and p_value < level
        trips += tripped
    assert trips <= 5


def test_the_test_of_a_mix_sees_a_rare_class_and_copes_with_huge_jobs():
    assert drift.mix_p_value(np.array([9990, 10]), np.array([190, 10])) < drift.FALSE_ALARM_RATE / 3
    assert drift.mix_p_value(np.array([5, 5]), np.array([7, 3])) == pytest.approx(0.65, abs=0.04)
    assert drift.mix_p_value(np.array([10**9, 10**9]), np.array([10**9, 2 * 10**9])) < 0.001
    assert drift.mix_p_value(np.full(100_000, 3), np.full(100_000, 2)) == 1


def test_only_what_both_jobs_have_is_compared():
    data = harness.blobs()
    labelled, unlabelled = shardscore.run(**data), shardscore.run(data["train"], data["test"][0])

    def compared(baseline, test, **options):
        report = shardscore.run(
            data["train"], test, baseline=baseline, max_drift=0.9, **options
        ).report
        assert report["gate"]["passed"]
        return [check["name"] for check in report["gate"]["checks"]], len(
            report["drift"]["measures"]
        )

    assert compared(labelled, data["test"]) == (["baseline", "drift"], 3)
    assert compared(labelled, data["test"][0]) == (["drift"], 3)
    assert compared(unlabelled, data["test"], model="softmax") == (["drift"], 2)
    assert compared(unlabelled, data["test"], metric="l1") == (["drift"], 2)


def test_a_job_of_the_first_release_can_be_the_baseline():
    shutil.copytree(harness.ROOT / "tests/product/format-1", ".shardscore")
    old = "20270104-140711-97425039"
    result = shardscore.run(test={"x": [0.5, 8]}, model_from=old, baseline=old, max_drift=0.1)
    assert result.passed
    assert list(result.report["drift"]["measures"]) == ["predictions", "confidence"]


def test_rejected_rows_count_as_drift():
    data = harness.blobs()
    first, rows = shardscore.run(**data), data["test"][0].copy()
    rows[::3] = np.nan
    result = shardscore.run(data["train"], rows, baseline=first, max_drift=0.1)
    assert not result.passed
    assert "rejected rows from 0.0% to 33.5%" in repr(result)
