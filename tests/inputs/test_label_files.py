"""Labels that are kept apart from the rows, and labels that are codes for names."""

import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardscore
from shardscore import InputError
from tests.inputs.reading import read

X = np.array([[0.5], [9.5], [1.5]])
NAMES = ["cat", "sea lion", "cat"]


@pytest.mark.parametrize(
    "text",
    [
        "cat\nsea lion\ncat\n",
        "cat\r\nsea lion\r\ncat\r\n\r\n",
        "\ufefflabel\ncat\nsea lion\ncat",
        "species\ncat\nsea lion\ncat\n",
        "cat\nsea lion\ncat\n  \n",
        "Answers\nid,label\n1,cat\n2,sea lion\n3,cat\n",
        "sep=;\nid;class\n1;cat\n2;sea lion\n3;cat\n",
        ",species\n0,cat\n1,sea lion\n2,cat\n",
        'id;weight;label\n7;1;"cat"\n8;1;"sea lion"\n9;1;"cat"\n',
        "id,label\n1,cat\n\n2,sea lion\n3,cat\n",
        'id label\n1 cat\n2 "sea lion"\n3 cat\n',
        '{"species": "cat"}\n{"species": "sea lion"}\n{"species": "cat"}\n',
    ],
)
def test_labels_in_text(text):
    Path("labels.txt").write_bytes(text.encode())
    assert read(X, "labels.txt").labels == NAMES


@pytest.mark.parametrize(
    "text", ["a\nb\nc\nd\n", "1 0\n0 1\n1 0\n", "0,a\n1,b\n2,a\n", "", "[1,2,1]"]
)
def test_text_that_is_not_surely_one_label_a_row_is_refused(text):
    Path("labels.txt").write_text(text)
    with pytest.raises(InputError, match=r"labels\.txt"):
        read(X, "labels.txt")


def test_a_comma_in_one_label_is_no_separator():
    Path("labels.txt").write_text("tench, Tinca\ncat\ncat\n")
    assert read(X, "labels.txt").labels == ["tench, Tinca", "cat", "cat"]


def test_numbers_in_text_become_numbers_and_an_empty_line_is_no_label():
    np.savetxt("train.txt", [0, 1, 0]), Path("test.txt").write_text("0\n\n1\n")
    result = shardscore.run(X, X, train_labels="train.txt", test_labels="test.txt", k=1)
    assert result.predictions["prediction"].to_pylist() == [0, 1, 0]
    assert result.predictions["label"].to_pylist() == [0, None, 1]


def test_a_first_line_that_could_be_a_label_is_not_dropped():
    pd.Series([1, 2, 1]).to_csv("labels.csv", index=False)
    with pytest.raises(InputError, match=r"3 rows.*but 4.*heading, name it with --label"):
        read(X, "labels.csv")
    assert read(X, "labels.csv", label="0").labels == ["1", "2", "1"]


@pytest.mark.parametrize("name", ["labels.csv", "labels.parquet"])
def test_labels_with_the_datas_id_are_matched_by_it(name):
    rows = pa.table({"id": [30, 10, 20], "x": X[:, 0]})
    labels = pd.DataFrame({"ID": [10, 30, 40], "kind": ["b", "a", "c"]})
    (labels.to_csv if name.endswith("csv") else labels.to_parquet)(name, index=False)
    assert read(rows, name).labels == ["a", "b", None]
    with pytest.raises(InputError, match="No id of the test data has a label"):
        read(rows.slice(2), name)


def test_an_unknown_label_array_or_column_is_asked_about():
    np.savez("labels.npz", ids=[7, 8, 9], species=NAMES)
    Path("labels.csv").write_text("size,species\n" + "".join(f"1,{name}\n" for name in NAMES))
    for name in ("labels.npz", "labels.csv"):
        with pytest.raises(InputError, match=r"species.*--label"):
            read(X, name, role="train")
        assert read(X, name, role="train", label="species").labels == NAMES


@pytest.mark.parametrize(
    ("shape", "kind"), [((2**26,), "u1"), ((3, 2**25), "u1"), ((3,), "S33554432")]
)
@pytest.mark.parametrize("rows", ["rows.npy", "rows.csv"])
def test_oversized_labels_are_refused_without_reading_them(shape, kind, rows):
    np.save("rows.npy", X), Path("rows.csv").write_text("x\n0.5\n9.5\n1.5\n")
    with gzip.open("labels.npy.gz", "wb", 1) as file:
        header = {"descr": kind, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(2**26))
    read(rows)  # So that what it imports is not counted.
    tracemalloc.start()
    with pytest.raises(InputError, match="one label for each row"):
        read(rows, "labels.npy.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def with_class_names(path, x, codes, names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"x": x, "label": codes}, metadata=metadata), path)
    return path


def test_hugging_face_codes_are_matched_by_name():
    train = with_class_names("train.parquet", [0.5, 9.5], [0, 1], ["cat", "dog"])
    test = with_class_names("test.parquet", [8.5, 9.25, 1.5], [0, 0, -1], ["dog"])
    result = shardscore.run(train, test, k=1)
    assert result.predictions["label"].to_pylist() == ["dog", "dog", None]
    assert result.report["accuracy"] == 1
    assert shardscore.run(train, (X, [0, 1, 0]), k=1).report["correct"] == 3


def test_codes_that_are_their_own_names_stay_numbers():
    assert read(with_class_names("a.parquet", [0.5, 2.5], [1, -1], ["0", "1"])).labels == [1, None]
