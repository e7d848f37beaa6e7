"""`--encoder`: what its features give, and that each row is encoded only once."""

import os
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardscore
from shardscore import InputError
from shardscore.models.own.trial import TRIAL_ROWS
from tests.harness import blobs
from tests.tiny_models import counting_model, noted, onnx_identity

DATA = blobs(train=200, test=100)
SQUASH = "return np.tanh(batch[:, :4])"
ENCODED = {role: (np.tanh(rows[:, :4]), labels) for role, (rows, labels) in DATA.items()}


def rows_encoded(encoder, **options):
    """Less those of the trial: twice over for a new encoder, and once to know it again."""
    noted(encoder, "rows")
    shardscore.run(**DATA | options, encoder=encoder)
    return sum(noted(encoder, "rows")) - min(TRIAL_ROWS, len((DATA | options)["train"][1]))


@pytest.mark.parametrize(
    "options",
    [
        {"k": [1, 7], "neighbours": True, "shard_rows": 30},
        {"train_per_class": 5, "validation_rows": 20},
        {"model": "softmax"},
        {"test": None, "folds": 3},
        {"k": [1, 9], "tune": True},
        {"test": None, "model": "neighbours"},
    ],
)
def test_a_job_with_an_encoder_equals_one_on_ready_features(options):
    plain = shardscore.run(**ENCODED | options)
    result = shardscore.run(**DATA | options, encoder=counting_model(SQUASH))
    output = "neighbours" if options.get("model") == "neighbours" else "predictions"
    assert getattr(result, output).equals(getattr(plain, output))
    assert result.report.get("validation") == plain.report.get("validation")
    assert result.report["encoder"]["outputs"] == 4


def test_only_new_rows_are_encoded_whatever_their_order_and_shards():
    encoder = counting_model(SQUASH, version="1")
    assert rows_encoded(encoder, shard_rows=64) == TRIAL_ROWS + 300
    assert rows_encoded(encoder, k=9, shard_rows=17) == 0
    assert rows_encoded(encoder, train=DATA["test"], test=DATA["train"]) == 0
    rows, labels = DATA["train"]
    order = np.random.default_rng(0).permutation(210)
    grown = np.vstack([rows, rows[:10] + 1])[order], np.append(labels, labels[:10])[order]
    assert rows_encoded(encoder, train=grown, test=np.ones((50, 6))) == 10 + 1
    assert rows_encoded(encoder, input_scale=2) == TRIAL_ROWS + 300


def test_equal_rows_share_features_whatever_type_their_batch_was_read_in():
    encoder, train = counting_model("return batch", version=1), (np.eye(2), [0, 1])
    rows_encoded(encoder, train=train, test=np.array([[1, 2], [3, 400]]), k=1)
    assert rows_encoded(encoder, train=train, test=np.array([[1, 2], [3, 400], [0.5, 0]]), k=1) == 1


def test_a_python_encoders_features_last_only_as_long_as_its_version():
    encoder = counting_model(SQUASH)
    counts, module = [], Path(f"{encoder.split(':')[1]}.py")
    for version in (None, None, "a", "a", "b"):
        module.write_text(f"{module.read_text()}\nversion = {version!r}\n")
        counts.append(rows_encoded(encoder) > 0)
    assert counts == [True, True, True, False, True]


def test_a_sample_of_the_training_set_is_all_that_is_encoded():
    assert rows_encoded(counting_model(SQUASH), train_per_class=2) == TRIAL_ROWS + 8 + 100


def test_a_later_job_borrows_the_model_with_its_encoder_but_not_another_version():
    encoder = counting_model(SQUASH, version="1")
    module = encoder.split(":")[1]
    first = shardscore.run(**DATA, encoder=encoder)
    later = {"model_from": first, "allow_python": [module]}
    result = shardscore.run(test=DATA["test"][0] * 2, k=1, **later)
    plain = shardscore.run(ENCODED["train"], np.tanh(DATA["test"][0][:, :4] * 2), k=1)
    assert result.predictions.equals(plain.predictions)
    Path(f"{module}.py").write_text(Path(f"{module}.py").read_text() + "\nversion = 2")
    with pytest.raises(InputError, match=r"changed from version 1 to 2"):
        shardscore.run(test=DATA["test"][0] * 3, **later)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [("raise", "raised KeyError"), ("nan", "returned NaN"), ("zero", "zero vector")],
)
def test_a_row_without_features_stops_training_unless_dropped_and_is_rejected_in_a_test(
    bad, reason
):
    encoder = counting_model("""
        known = {"up": [0, 1.0], "right": [1.0, 0], "nan": [np.nan, 1], "zero": [0.0, 0]}
        return [known[text] for text in batch]
    """)
    table = pa.table({"text": ["up", bad, "right", bad], "label": ["u", "u", "r", "r"]})
    options = {"encoder": encoder, "k": 1, "metric": "cosine", "neighbours": True}
    with pytest.raises(InputError, match=f"Row 1 of .*{reason}.*drop_bad_training_rows"):
        shardscore.run(table, table, **options)
    result = shardscore.run(table, table, **options, drop_bad_training_rows=True)
    assert result.predictions["neighbours"].to_pylist() == [[0], [2]]
    assert result.report["inputs"]["train"]["dropped_rows"] == 2
    assert result.rejected["row"].to_pylist() == [1, 3]
    assert all(reason in text for text in result.rejected["reason"].to_pylist())


def test_mistakes_in_the_options_are_found_before_the_training_set_is_encoded():
    encoder = counting_model(SQUASH)
    with pytest.raises(InputError, match="only 200 rows"):
        shardscore.run(**DATA, encoder=encoder, k=201)
    assert sum(noted(encoder, "rows")) == 2 * TRIAL_ROWS


def test_damaged_features_are_encoded_again():
    encoder = counting_model(SQUASH, version="1")
    first = shardscore.run(**DATA, encoder=encoder, shard_rows=50)
    for file in Path(".shardscore/arrays").glob("*.npy"):
        if np.load(file).shape == (50, 4):
            file.write_bytes(file.read_bytes()[:-1] + b"?")
    noted(encoder, "rows")
    assert shardscore.run(**DATA, encoder=encoder).predictions.equals(first.predictions)
    assert sum(noted(encoder, "rows")) > 0
    assert rows_encoded(encoder) == 0


def test_gc_keeps_features_while_any_job_has_used_them():
    encoder = counting_model(SQUASH, version="1")
    first = shardscore.run(**DATA, encoder=encoder)
    shardscore.run(**DATA, encoder=encoder)
    for file in (Path(first.folder) / "uses").iterdir():
        file.unlink()
    noted(encoder, "rows")
    stale = [*Path(".shardscore/features").rglob("*.json"), *Path(".shardscore/arrays").iterdir()]
    for file in stale:
        os.utime(file, (0, 0))
    shardscore.gc(timedelta(days=1))
    assert rows_encoded(encoder) == 0
    shardscore.gc(timedelta(0))
    assert list(Path(".shardscore").glob("[afm]*/**/*.*")) == []


def test_exported_features_can_be_scored_as_they_are(cli):
    for role, (rows, labels) in DATA.items():
        columns = {"key": np.arange(len(rows)) % 9 * 1000.5, "label": labels}
        pq.write_table(pa.table(columns | {"vector": rows.tolist()}), f"{role}.parquet")
    options = {"encoder": onnx_identity("same.onnx", ["n", 6]), "input_scale": 2, "shard_rows": 40}
    result = shardscore.run("train.parquet", "test.parquet", id="key", **options)
    files = cli("features", "latest", "--out", "out", "--json").json["files"]
    for file, (rows, labels) in zip(files, DATA.values(), strict=True):
        table = pq.read_table(file)
        assert table.column_names == ["row", "key", "label", "features"]
        assert (table["key"][7].as_py(), table["label"].to_pylist()) == (
            7003.5,
            list(labels),
        )
        np.testing.assert_allclose(table["features"].to_pylist(), rows * 2, rtol=1e-6)
        assert table.to_pandas().index.names == ["row", "key"]
    assert Path("out/report.json").exists()
    again = shardscore.run(*files)
    assert again.report["inputs"]["train"]["feature_columns"] == ["features"]
    assert again.predictions["prediction"].equals(result.predictions["prediction"])
    assert "had no --encoder" in cli("features", "latest", "--out", "more", code=2).err
