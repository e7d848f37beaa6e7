"""What pandas, Polars, Spark and spreadsheets do to data on its way here."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardscore
from shardscore import InputError
from shardscore.storage.readers.formats import text
from tests.inputs.test_rows_and_columns import column, run

FRAME = pd.DataFrame({"x": [0, 5, 9], "label": ["a", "b", "c"]})


def score(data, **options):
    return shardscore.run(data, data, k=1, **options)


def width(result):
    return result.report["inputs"]["train"]["features"]


def parts(*tables):
    Path("parts").mkdir()
    for at, table in enumerate(tables):
        pq.write_table(pa.table(table), f"parts/{at}.parquet")
    return "parts"


def test_valid_utf8_is_never_taken_for_windows_1252():
    Path("a.csv").write_text("x,label\n\u22121.5,a\n\u22122.5,\u2264b\n", "utf-8")
    assert column(score("a.csv")) == ["a", "\u2264b"]


@pytest.mark.parametrize(
    ("train", "test"),
    [("True False", "1 0"), ("1 0", "TRUE false"), ("1 2", '"1,0" "2,0"'), ("1 2", "1 NaN")],
)
def test_labels_match_however_a_library_spelled_them(train, test):
    table = "x,label\n0,{}\n9,{}\n"
    result = run(table.format(*train.split()), table.format(*test.split()))
    assert (result.accuracy, result.report["unseen_labels"]) == (1, [])


def test_a_label_matches_whatever_kind_of_space_it_has():
    train = {"x": [0, 9], "label": ["sea lion", "cat"]}
    test = {"x": [0, 0], "label": ["sea\xa0lion", "sea  lion"]}
    assert shardscore.run(train, test, k=1).accuracy == 1


def test_float32_labels_match_their_spelling():
    train = {"x": [0, 9], "label": np.array([0.1, 0.2], "f4")}
    assert shardscore.run(train, {"x": [0, 9], "label": [0.1, 0.2]}, k=1).accuracy == 1


def test_dummy_columns_are_matched_by_name():
    train, test = ((rows[["x"]], pd.get_dummies(rows.label)) for rows in (FRAME, FRAME[1:]))
    result = shardscore.run(train, test, k=1)
    assert (column(result), result.accuracy) == (["b", "c"], 1)


@pytest.mark.parametrize("labels", [np.ma.array([1, 2], mask=[0, 1]), pl.Series([1, None])])
def test_masked_and_null_labels_are_no_labels(labels):
    result = shardscore.run(([0, 9], [1, 2]), ([0, 9], labels), k=1)
    assert repr(column(result, "label")) == "[1, None]"


def test_large_integers_beside_floats_are_not_rounded():
    big = [2**53, 2**53 + 1]
    data = parts({"n": big, "x": [0, 5], "label": big}, {"n": [1.0], "x": [9], "label": [2.0]})
    assert column(score(data, features="x")) == [*map(str, big), "2.0"]
    with pytest.raises(InputError, match=r"'n' .*as integers"):
        score(data, id="n")


def test_a_column_that_only_later_files_have_is_named():
    data = parts({"x": [0], "label": ["a"]}, {"x": [9], "z": [1], "label": ["b"]})
    assert "column 'z' (not in the first file)" in repr(score(data))


def test_pandas_indexes_are_ids():
    assert width(score(FRAME.iloc[[2, 0, 1]].reset_index())) == 1
    FRAME.set_index([[5, 1, 3], [7, 7, 2]]).to_csv("levels.csv")
    assert width(score("levels.csv")) == 1
    FRAME.set_index(pd.RangeIndex(10, 16, 2, name="key")).to_parquet("range.parquet")
    assert column(score("range.parquet"), "key") == [10, 12, 14]


def test_periods_and_bins_keep_their_spelling():
    months = pd.period_range("2024", periods=3, freq="M")
    result = score(FRAME.assign(id=months, label=pd.cut(FRAME.x, [-1, 4, 9])))
    assert (column(result, "id")[0], column(result)[0]) == ("2024-01", "(-1, 4]")


def test_a_header_of_numbers_is_not_a_row():
    table = "400,410,420,class\n1,5,3,a\n9,9,9,b\n"
    assert column(run(table, table, label=-1)) == ["a", "b"]


def test_a_column_is_not_judged_by_its_first_few_rows():
    table = "x,y,label\n" + "1,unknown,a\n" * 30 + "2,3,b\n" * 90
    with pytest.raises(InputError, match=r"'y' .*90 of its 120"):
        run(table, table)
    with pytest.raises(InputError, match=r"Row 0 .*'y'"):
        run(table, table, accept="y")
    notes = {"e": [None] * 1000 + ["a note"], "x": [1] * 1001, "label": [1] * 1001}
    assert width(score(notes)) == 1
    table = "x,,label\n" + "1,,a\n" * 1000 + "2,a note,b\n"
    assert "column 'Unnamed: 1'" in repr(run(table, table))


def test_dates_with_dots_are_not_features():
    table = "day,x,label\n10.03.2024,0,a\n11.03.2024,9,b\n"
    assert width(run(table, table)) == 1


@pytest.mark.parametrize("spell", [np.array, list, lambda row: " ".join(map(str, row))])
def test_vectors_in_one_cell(spell):
    rows = np.random.default_rng(0).integers(100, 256, (3, 60))
    table = FRAME.assign(x=list(map(spell, rows))).to_csv(index=False)
    result = shardscore.run(
        (pd.Series(list(rows)), FRAME.label), _saved(table), k=1, neighbours=True
    )
    assert column(result, "distances") == [[0]] * 3
    assert width(run(table, table)) == 60


def _saved(table):
    Path("saved.csv").write_text(table)
    return "saved.csv"


def test_spark_vectors():
    def vector(size, indices, values):
        return {"type": int(size is None), "size": size, "indices": indices, "values": values}

    good = [vector(None, None, [1.0, 2, 3]), vector(3, [0, 2], [5.0, 7]), vector(3, [], [])]
    bad = [None, vector(4, [0], [1.0]), vector(3, [3], [1.0])]
    train = ([[1, 2, 3], [5, 0, 7], [0, 0, 0]], ["a", "b", "c"])
    result = shardscore.run(train, {"features": bad + good}, k=1, neighbours=True)
    assert (column(result), column(result, "distances")) == (["a", "b", "c"], [[0]] * 3)
    assert len(result.rejected) == 3


def test_few_very_long_lines_are_sampled(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 100)
    lines = text.Lines("a", io.StringIO(("1," * 100 + "\n") * 50))
    assert lines.head(10, more_lines=40).count("\n") == 3


def test_messages_name_the_remedy():
    with pytest.raises(InputError, match=r"no usable rows.*'x'.*`features`"):
        run("x,note,label\n,1,a\n2,,b\n", "x,note\n1,\n", drop_bad_training_rows=True)
    with pytest.raises(InputError, match="one whole object to a line"):
        score(_saved('{\n "x": [1, 2]\n}\n'))


def test_a_row_of_totals_is_not_data():
    table = "label,x\na,1\nb,9\nTotal,10\n,\n"
    with pytest.raises(InputError, match=r"Row 2 .*a row of totals"):
        run(table, table)
    assert run(table, table, drop_bad_training_rows=True).report["rows"]["rejected"] == 1
    classes = "label,x\nsum,1\nproduct,9\nsum,2\n"
    assert column(run(classes, classes)) == ["sum", "product", "sum"]


def test_a_nul_after_a_text_does_not_hide_the_separator():
    rows = "p q,1,a\n" * 20
    assert run(f"name,x,label\nn\0,9,b\n{rows}", "x,label\n9,b\n").accuracy == 1
