"""Which columns play which part, what labels mean, and what becomes of bad rows."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardscore
from shardscore import InputError, JobFailedError
from shardscore.storage.readers.formats import text as text_files

TRAIN = "x,label\n0,a\n9,b\n"


def run(train, test, **options):
    Path("train.csv").write_text(train)
    Path("test.csv").write_text(test)
    return shardscore.run("train.csv", "test.csv", **{"k": 1} | options)


def column(result, name="prediction"):
    return result.predictions[name].to_pylist()


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ("NaN,a", "missing value in column 'x'"),
        (",a", "missing value in column 'x'"),
        ("inf,a", "infinite value in column 'x'"),
        ("1e200,a", "too large value in column 'x'"),
        ("seven,a", "unreadable value in column 'x'"),
        ("1,a,3", "wrong number of cells (not 3)"),
    ],
)
def test_a_bad_test_row_is_rejected_and_the_job_goes_on(cells, reason):
    result = run(TRAIN, f"key,x,label\nk0,1,a\nk1,{cells}\nk2,8,b\n", id="key", shard_rows=1)
    assert (column(result, "row"), column(result)) == ([0, 2], ["a", "b"])
    assert result.rejected.to_pylist() == [{"row": 1, "key": "k1", "reason": reason}]
    assert result.report["rows"] == {"total": 3, "scored": 2, "rejected": 1}
    assert "100.00% (2 of 2), 1 row rejected" in repr(result)


def test_lists_of_the_wrong_length_and_broken_json_lines_are_rejected():
    lines = [
        '{"x": [1, 1]}',
        '{"x": [1]}',
        '{"x": [1',
        '{"x": null}',
        '{"x": [8, 8]}',
        '{"x": [8, 9]}',
    ]
    Path("test.jsonl").write_text("\n".join(lines))
    result = shardscore.run({"x": [[0, 0], [9, 9]], "label": ["a", "b"]}, "test.jsonl", k=1)
    assert column(result) == ["a", "b", "b"]
    reasons = [reason.split(" in ")[0] for reason in result.rejected["reason"].to_pylist()]
    assert reasons == ["wrong length (not 2)", "the line is not a JSON object", "missing value"]


def test_too_many_rejected_rows_fail_the_job():
    test = "x,label\n1,a\n,a\n,a\ninf,a\n"
    with pytest.raises(JobFailedError, match=r"3 of 4 .* in 2: missing value"):
        run(TRAIN, test)
    assert run(TRAIN, test, max_rejected=3).accuracy == 1
    with pytest.raises(JobFailedError):
        run(TRAIN, "x,label\n1,a\n1,a\n,a\n", max_rejected=0)


@pytest.mark.parametrize(("row", "where"), [("NaN,a", "'x'"), ("5,", "'label'")])
def test_a_bad_training_row_is_refused_unless_dropped(row, where):
    train = f"x,label\n0,a\n{row}\n9,b\n"
    with pytest.raises(
        InputError, match=f"Row 1 of .*train.csv.*{where}.*`drop_bad_training_rows`"
    ):
        run(train, "x\n5\n")
    result = run(train, "x\n5\n", drop_bad_training_rows=True, neighbours=True)
    assert column(result, "neighbours") == [[2]]
    assert "1 bad row dropped" in repr(result)


def test_rows_without_a_label_are_scored_but_not_judged():
    result = run(TRAIN, "x,label\n1,a\n8,\n8,a\n")
    assert (column(result, "label"), result.accuracy) == (["a", None, "a"], 0.5)
    result = run(TRAIN, "x\n1\n8\n")
    assert (column(result), result.accuracy) == (["a", "b"], None)
    assert result.report["accuracy_interval"] is None
    assert "label" not in result.predictions.column_names


def test_an_unseen_label_has_its_own_row_in_the_matrix():
    report = run(TRAIN, "x,label\n0,a\n9,c\n").report
    assert (report["accuracy"], report["unseen_labels"]) == (0.5, ["c"])
    assert report["confusion"] == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]


def test_labels_match_by_value_or_case_and_keep_their_spelling():
    assert run("x,label\n0,1\n9,2\n", 'x,label\n0,"1"\n9,2.0\n').accuracy == 1
    assert column(run("x,label\n0,1\n9,2\n", "x\n0\n")) == [1]
    assert run(TRAIN, "x,label\n0, A \n9,b\n").accuracy == 1
    spellings = ["NA", "no", "007", "7", "7.0", "No"]
    table = "x,label\n" + "".join(f"{2 * at},{label}\n" for at, label in enumerate(spellings))
    assert column(run(table, table)) == spellings
    assert run(table, "x,label\n2,NO\n0,NA\n").report["unseen_labels"] == ["NO"]


def test_continuous_labels_are_refused():
    rows = np.random.default_rng(0).random((300, 2))
    with pytest.raises(InputError, match="classifiers"):
        shardscore.run((rows, rows[:, 0]), rows)


def test_features_are_matched_by_name():
    train = "x,y,label\n0,9,a\n9,0,b\n"
    assert column(run(train, "y,extra,X\n9,1000,0\n")) == ["a"]
    with pytest.raises(InputError, match=r"test\.csv has no column 'y'"):
        run(train, "x,z\n9,0\n")


@pytest.mark.parametrize("name", ["__index_level_0__", "Unnamed: 0", "", "id", "counter"])
def test_index_columns_are_ids_and_never_features(name):
    step = 1 if name == "counter" else 50
    table = f"{name},x,label\n" + "".join(f"{at * step},{at % 2},{at % 2}\n" for at in range(20))
    result = run(table, table, k=5)
    assert (result.accuracy, result.report["inputs"]["train"]["features"]) == (1, 1)
    assert result.predictions.column(1).to_pylist() == list(range(0, 20 * step, step))


def test_ids_keep_their_spelling_and_the_job_says_what_it_left_out():
    result = run("row,note,x,label\n1,hi,0,a\n5,ho,9,b\n", "row,note,x\n007,hm,1\n", id="row")
    assert (column(result, "row"), column(result, "input_row")) == ([0], ["007"])
    assert "column 'note' (not numbers)" in repr(result)


def test_a_header_is_optional():
    rows = "0,1,a\n4,4,b\n9,1,c\n"
    for train, test in (("x,y,label\n", "x,y,label\n"), ("", ""), ("x,y,label\n", "")):
        result = run(train + rows, test + rows)
        assert (column(result), result.accuracy) == (["a", "b", "c"], 1)


def test_a_headerless_table_of_numbers_needs_its_label_column_named():
    rows = "1,0,3\n2,9,8\n"
    with pytest.raises(InputError, match="label=0"):
        run(rows, rows)
    assert column(run(rows, "9,9\n", label=0)) == [2]


def test_whole_numbers_may_turn_to_decimals_late_in_a_file(monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_CHARACTERS", 2**12)
    result = run("x,label\n" + "0,a\n" * 30_000 + "0.75,b\n", "x\n" + "0\n" * 30_000 + "0.5\n")
    assert column(result)[-2:] == ["a", "b"]


def test_a_doubtful_comma_is_not_guessed():
    train = "x;label\n1,234;a\n5,678;b\n"
    with pytest.raises(InputError, match="decimal="):
        run(train, "x\n6\n")
    assert column(run(train, "x\n6\n", decimal=",")) == ["b"]
    assert column(run(train, "x\n6\n", decimal=".")) == ["a"]


def test_an_unclosed_quote_swallows_no_rows():
    with pytest.raises(InputError, match="line 3"):
        run(TRAIN, 'x,label\n1,a\n2,"b\n3,a\n')


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--train absent.csv --test train.csv", "absent.csv"),
        ("--train train.csv --test train.csv --label lable", "no column 'lable'"),
        ("--train train.csv --test wide.npy", "3 features, but 1"),
        ("--train train.csv --test empty.csv", "no rows in"),
        ("--train empty.csv --test train.csv", "no rows in"),
        ("--train train.csv --test header.csv", "no rows in"),
        ("--train train.csv --test train.csv --k 0", "--k cannot be"),
        ("--train train.csv --test train.csv --k 10001", "10000"),
        ("--train train.csv --test train.csv --min-accuracy 95", "0.95"),
        ("--train train.csv --test train.csv --baseline none", "no job"),
        ("--train wide.npy --test wide.npy", "--train-labels"),
        ("--test train.csv", "--train"),
        ("--train train.csv --test huge.npy", "1,048,576"),
        ("--train train.csv --test long.csv", "32 million characters"),
    ],
)
def test_bad_input_gets_one_message_and_makes_no_job(cli, words, message):
    for name, text in {"train": TRAIN, "empty": "", "header": "x,label\n"}.items():
        Path(f"{name}.csv").write_text(text)
    Path("long.csv").write_text("1," * 2**25 * ("long" in words))
    np.save("wide.npy", np.ones((2, 3))), np.save("huge.npy", np.ones((1, 2**20 + 1), "u1"))
    printed = cli("run", *words.split(), *(() if "--k" in words else ("--k", 1)), code=2)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert cli("jobs", "--json").json == []


def test_csv_export_is_safe_in_a_spreadsheet():
    texts = ["=1+1", "@SUM(A1)", "-2+3", "-2", 'a,"b"']
    table = pa.table({"=key": texts, "x": [0, 2, 4, 6, 8], "label": texts})
    result = shardscore.run(table, table, k=1, id="=key", probabilities=True)
    with open(result.save("out", csv=True) / "predictions.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    safe = ["'=1+1", "'@SUM(A1)", "'-2+3", "-2", 'a,"b"']
    assert [(row["'=key"], row["label"], row["prediction"]) for row in rows] == [
        (t,) * 3 for t in safe
    ]
    assert pq.read_table("out/predictions.parquet")["prediction"].to_pylist() == texts
