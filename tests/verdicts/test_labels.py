"""Which label a row gets, and which rows a set holds."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import shardscore
from shardscore import InputError, evaluate
from tests.inputs.reading import read

TRAIN = {"x": [0.5, 9.5], "label": ["a", "b"]}
LABELS = list("ab" * 20)
X = [0.25, 9.25] * 20
KEYS = [f"k{at}" for at in range(40)]


def scored(ours, theirs, keys=KEYS, their_keys=None, form="csv", **options):
    """A job whose file of labels is shuffled, and that is all right if they are matched."""
    pd.DataFrame({ours: keys, "x": X}).to_csv("rows.csv", index=False)
    labels = pd.DataFrame({theirs: their_keys or keys, "label": LABELS}).sample(
        frac=1, random_state=0
    )
    getattr(labels, f"to_{form}")("labels", index=False)
    return shardscore.run(TRAIN, "rows.csv", test_labels="labels", k=1, **options)


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("PatientId", "patient_id", {}),
        ("filename", "filename", {}),
        ("filename", "File Name", {"in_place": True, "shard_rows": 16}),
        ("image", "image", {"keys": [f"{key}.jpg" for key in KEYS], "id": "image"}),
        ("id", "ID", {"keys": [f"{n:03}" for n in range(40)], "their_keys": [*np.arange(40.0)]}),
        ("id", "case", {"join": "id=case"}),
        ("code", "code", {"keys": [7 * n for n in range(40)], "join": "code"}),
    ],
)
def test_a_shuffled_file_of_labels_is_matched_by_its_key(ours, theirs, options, form):
    result = scored(ours, theirs, form=form, **options)
    assert result.report["correct"] == 40
    assert f"matched by {ours!r}" in repr(result)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("id", "id", {"keys": [*KEYS[:-1], "k0"]}),
        ("id", "case_id", {}),
        ("file", "name", {}),
        ("id", "id", {"their_keys": [f"other{at}" for at in range(40)]}),
        ("Unnamed: 0", "Unnamed: 0", {"keys": list(range(40))}),
    ],
)
def test_keys_that_repeat_match_nothing_or_are_named_differently_are_a_doubt(ours, theirs, options):
    with pytest.raises(InputError, match="join="):
        scored(ours, theirs, **options)
    assert scored(ours, theirs, join="order", **options).accuracy < 0.8


def test_order_stands_where_the_keys_bear_it_out():
    keys = [at // 2 for at in range(40)]
    pd.DataFrame({"case_id": keys, "label": LABELS}).to_csv("labels.csv", index=False)
    assert shardscore.run(TRAIN, {"id": keys, "x": X}, test_labels="labels.csv", k=1).accuracy == 1


def test_a_key_with_two_labels_cannot_be_joined():
    with pytest.raises(InputError, match="'k0' two different labels"):
        scored("id", "id", keys=[*KEYS[:-1], "k0"], join="id")


def test_predictions_and_answers_may_both_be_called_label():
    answers = pd.DataFrame({"id": KEYS, "label": LABELS})
    answers.iloc[::-1].to_csv("answers.csv", index=False)
    assert evaluate(answers, "label", test_labels="answers.csv").accuracy == 1


def test_a_link_in_an_hdf5_file_is_followed_or_refused():
    rows, labels = np.arange(8.0).reshape(4, 2), [0, 1, 0, 1]
    for name, link in (("soft", h5py.SoftLink("/raw/a")), ("far", h5py.ExternalLink("soft", "x"))):
        with h5py.File(name, "w") as file:
            file["y"], file["x"] = labels, link
            if name == "soft":
                file["raw/a"] = rows
    assert read("soft").rows == rows.tolist()
    with pytest.raises(InputError, match="other files"):
        read("far")


@pytest.mark.parametrize("options", [{}, {"features": "y"}])
def test_labels_are_never_the_features(options):
    np.savez("only.npz", y=np.arange(50) % 2)
    with pytest.raises(InputError, match=r"only\.npz"):
        shardscore.run("only.npz", folds=2, **options)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("renamed", ["1.csv", "2.csv"])
def test_a_set_in_which_only_some_files_have_labels_is_a_doubt(renamed, in_place):
    Path("set").mkdir()
    for name in ("1.csv", "2.csv"):
        label = "truth" if name == renamed else "label"
        pd.DataFrame({"x": X, label: LABELS}).to_csv(f"set/{name}", index=False)
    with pytest.raises(InputError, match=f"{renamed} has no labels"):
        shardscore.run(TRAIN, "set", k=1, in_place=in_place)
    assert shardscore.run(TRAIN, "set", k=1, accept="unlabelled-files").report["labelled"] == 40


def test_a_picture_that_cannot_be_read_is_a_rejected_row():
    Path("set/cat").mkdir(parents=True)
    for at in range(8):
        Image.new("L", (4, 4)).save(f"set/cat/{at}.png")
    for at in range(50):
        Path(f"set/cat/IMG_{at}.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    result = shardscore.run((np.zeros((1, 4, 4)), ["cat"]), "set", k=1, max_rejected=50)
    assert result.report["rows"] == {"total": 58, "scored": 8, "rejected": 50}


@pytest.mark.parametrize("name", ["{}-00000-of-00001.csv", "{}/part-0.csv", "adult_{}.csv"])
def test_a_folder_of_splits_gives_the_one_for_the_role(name):
    for split, value in (("train", 1.5), ("test", 2.5), ("validation", 3.5)):
        (path := Path("set", name.format(split))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"x,label\n{value},a\n")
    assert read("set", role="train").rows == [[1.5]]
    assert read("set").rows == [[2.5]]
    assert len(read("set", accept=("splits",)).rows) == 3
    Path("set", name.format("test")).unlink()
    with pytest.raises(InputError, match="none is named test"):
        read("set")


@pytest.mark.parametrize("path", ["table/day=1/hour=2", "table/day=1", "table/day=1/*/*.parquet"])
def test_a_partition_of_a_delta_table_gives_its_live_rows(path):
    Path("table/day=1/hour=2").mkdir(parents=True), Path("table/_delta_log").mkdir()
    old, new = (f"day=1/hour=2/{name}.parquet" for name in ("old", "new"))
    pd.DataFrame({"x": [1.5]}).to_parquet(f"table/{old}")
    pd.DataFrame({"x": [2.5]}).to_parquet(f"table/{new}")
    commits = [{"add": old}, {"remove": old, "add": new}, {"add": "day=2/other.parquet"}]
    for at, commit in enumerate(commits):
        lines = (json.dumps({action: {"path": file}}) for action, file in commit.items())
        Path(f"table/_delta_log/{at:020}.json").write_text("\n".join(lines))
    assert read(path).rows == [[2.5]]
    Path(f"table/_delta_log/{0:020}.json").unlink()
    with pytest.raises(InputError, match="Delta table whose log"):
        read(path)


def test_prices_are_not_classes():
    random = np.random.default_rng(0)
    prices = np.clip(random.lognormal(12.1, 0.55, 20_640).round(-2), 14_999, 500_001)
    for labels in (prices, prices // 100, [*prices[1:].astype(int).astype(str), "NA"]):
        with pytest.raises(InputError, match="many-classes"):
            shardscore.run((random.random((20_640, 2)), labels), folds=2)
    with pytest.raises(InputError, match="many-classes"):
        evaluate({"label": prices, "guess": np.full(20_640, 150_000.0)}, "guess")


def test_distinct_labels_are_never_merged():
    Path("codes.csv").write_text("label,guess\n250.1,250.1\n250.10,250.1\n401.9,401.9\n")
    report = evaluate("codes.csv", "guess").report
    assert (report["correct"], report["classes"]) == (2, ["250.1", "250.10", "401.9"])


@pytest.fixture
def visits():
    """Ten nearly equal rows for each patient, whose label is noise."""
    random, patients = np.random.default_rng(0), np.arange(1000) // 10
    rows = random.normal(size=(100, 3))[patients] + random.normal(0, 1e-3, (1000, 3))
    labels = random.integers(2, size=100)[patients]
    return pd.DataFrame(rows, columns=list("abc")).assign(patient_id=patients, label=labels)


@pytest.mark.parametrize(
    "options", [{"folds": 5}, {"tune": True}, {"validation_rows": 300}, {"folds": 5, "id": "row"}]
)
def test_an_id_that_repeats_is_a_doubt_where_rows_are_held_out(visits, options):
    def held_out_accuracy(**group):
        test = None if "folds" in options else visits[:5]
        report = shardscore.run(visits.assign(row=range(1000)), test, **options, **group).report
        found = report["tuning"]["trials"][0] if "tune" in options else report.get("validation")
        return (found or report)["accuracy"]

    with pytest.raises(InputError, match=r"group='patient_id'.*group='none'"):
        held_out_accuracy()
    assert held_out_accuracy(group="patient_id") < 0.75
    assert held_out_accuracy(group="none") > 0.99


@pytest.mark.parametrize("options", [{"tune": True}, {"validation_rows": 300}])
def test_copies_among_held_out_rows_are_reported(options):
    random = np.random.default_rng(0)
    rows, labels = random.normal(size=(100, 3)), random.integers(2, size=100)
    result = shardscore.run((rows.repeat(10, 0), labels.repeat(10)), rows + 1, **options)
    assert result.report["duplicates"]["groups"] == 100
    assert "optimistic" in repr(result)


def test_a_class_with_and_without_a_point_is_one_and_many_dense_codes_are_classes():
    Path("joined.csv").write_text("label,guess\n1,1\n0,0\n1.0,1\n0.0,0\n")
    assert evaluate("joined.csv", "guess").accuracy == 1
    codes = np.random.default_rng(0).integers(1000, size=2500)
    assert evaluate({"label": codes, "guess": codes}, "guess").accuracy == 1


def test_a_true_key_comes_before_a_counter_and_other_shared_columns_are_no_keys():
    labels = pd.DataFrame({"uid": KEYS, "label": LABELS, "source": "expert"})
    labels.sample(frac=1, random_state=0).assign(id=range(40)).to_csv("keyed.csv", index=False)
    labels.drop(columns="uid").to_csv("plain.csv", index=False)
    rows = {"id": range(40), "uid": KEYS, "source": ["web"] * 40, "x": X}
    for name in ("keyed.csv", "plain.csv"):
        assert shardscore.run(TRAIN, rows, test_labels=name, k=1).accuracy == 1
    with pytest.raises(InputError, match="join="):
        scored("filename", "image_id", [f"{key}.jpg" for key in KEYS], KEYS)


def test_one_array_cannot_be_both_rows_and_labels():
    np.savez("a.npz", truth=np.arange(50) % 2)
    with pytest.raises(InputError, match="both features and labels"):
        shardscore.run("a.npz", train_labels="a.npz", folds=2)
