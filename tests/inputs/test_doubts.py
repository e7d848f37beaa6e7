"""Prove it, or ask: the columns and first rows that could be read in more than one way."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shardscore
from shardscore import InputError
from shardscore.storage.readers import Request, open_source
from shardscore.storage.readers.columns.contents import DistinctCount
from shardscore.storage.readers.formats import delimited, text
from tests.inputs.test_rows_and_columns import column, run

FORMS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


@pytest.fixture(params=FORMS)
def save(request, monkeypatch):
    """Saves a frame in each format in turn. Text is read in many small blocks."""
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 2**15)

    def write(frame):
        FORMS[request.param](frame, f"data.{request.param}")
        return f"data.{request.param}"

    return write


def table(rows=40, **first):
    """The given columns, then an `x` that separates the two labels."""
    labels = np.arange(rows) % 2
    x = labels + np.random.default_rng(0).random(rows) / 4
    return pd.DataFrame({**first, "x": x, "label": labels})


def random_ids(rows=40):
    return np.random.default_rng(1).choice(10**7, rows, replace=False)


def score(data, **options):
    return shardscore.run(data, data, **{"k": 3} | options)


def features(result):
    return result.report["inputs"]["train"]["features"]


@pytest.mark.parametrize("name", ["User ID", "PassengerId", "sample_id", "idx", "userID"])
def test_a_column_named_as_an_id_is_passed_through(name):
    result = score(table(**{name: random_ids()}))
    assert (result.report["correct"], column(result, name)) == (40, random_ids().tolist())


def test_names_that_only_end_in_the_letters_id_are_features():
    assert features(score(table(acid=np.arange(40) % 3, valid=np.arange(40) % 5))) == 3


def test_shuffled_row_numbers_without_a_header_are_asked_about():
    random = np.random.default_rng(0)
    rows = "".join(f"{n},{random.random()},{'ab'[n // 20]}\n" for n in random.permutation(40))
    with pytest.raises(InputError, match=r"Column '0' .*40 distinct.*id=0.*accept=0"):
        run(rows, rows)
    assert features(run(rows, rows, id="0")) == features(run(rows, rows, ignore="0")) == 1
    assert features(run(rows, rows, accept="0")) == features(run(rows, rows, id="none")) == 2


def test_a_counter_is_an_id_only_if_it_counts_to_the_end(save):
    assert features(score(save(table(3000, day=np.arange(3000) % 1500)))) == 2
    assert features(score(save(table(730, day=np.arange(730) % 365)))) == 2
    counted = save(table(3000, day=np.arange(3000) + 7))
    assert (features(result := score(counted)), column(result, "day")[-1]) == (1, 3006)
    assert features(score(counted, id="none")) == features(score(counted, accept="day")) == 2


def test_distinct_values_are_counted_over_the_whole_column(save):
    late = np.concatenate([np.zeros(1100, int), random_ids(8900)])
    with pytest.raises(InputError, match=r"'customer' .*8,901 distinct .* 10,000 rows"):
        score(save(table(10_000, customer=late)))
    assert features(score(save(table(3000, price=np.tile(random_ids(1500), 2))))) == 2


def test_distinct_whole_numbers_like_the_other_features_are_no_doubt():
    counts = np.random.default_rng(0).integers(10**6, size=(3, 40))
    assert features(score(table(a=counts[0], b=counts[1], c=counts[2]))) == 4


@pytest.mark.parametrize(("name", "values"), [("row_index", 40), ("Order No.", 25)])
def test_a_name_can_raise_a_doubt_about_a_later_column(name, values):
    frame = table(a=np.linspace(0, 1, 40), **{name: np.resize(random_ids(values), 40)})
    with pytest.raises(InputError, match=f"'{name}' .*may be an id"):
        score(frame)
    assert features(score(frame.assign(**{name: np.arange(40) % 7}))) == 3


@pytest.mark.parametrize("label", ["fine_label", "coarse_label"])
def test_another_label_is_not_a_feature(save, label):
    fine = np.arange(40) % 10
    frame = pd.DataFrame(
        {"emb": np.eye(40).tolist(), "fine_label": fine, "coarse_label": fine // 5}
    )
    [other] = {"fine_label", "coarse_label"} - {label}
    with pytest.raises(InputError, match=f"'{other}' .*follows the label.*ignore='{other}'"):
        score(save(frame), label=label)
    assert features(score(save(frame), label=label, ignore=other)) == 40
    assert features(score(save(table(ticket_class=np.arange(40) % 3)))) == 2


@pytest.mark.parametrize("first_word", [0, 2500])
def test_a_column_of_numbers_and_words_is_asked_about(save, first_word):
    tickets = [f"AB {n}" if n >= first_word and n % 2 else str(40211 + n % 9) for n in range(4000)]
    data = save(table(4000, ticket=tickets))
    for options in ({}, {"drop_bad_training_rows": True}):
        with pytest.raises(InputError, match=r"'ticket' .*'AB \d+'.*ignore='ticket'"):
            score(data, **options)
    assert score(data, ignore="ticket").report["correct"] == 4000


def test_numbers_that_follow_many_words_are_noticed(save):
    with pytest.raises(InputError, match=r"'size' .*1,500 of its 4,000"):
        score(save(table(4000, size=["unknown"] * 2500 + ["7"] * 1500)))


def test_every_doubt_is_in_one_message(cli):
    table(customer=random_ids(), ticket=["40211", "AB 17"] * 20).to_csv("a.csv", index=False)
    words = ("run", "--train", "a.csv", "--test", "a.csv")
    message = cli(*words, code=2).err
    assert all(part in message for part in ("2 things", "--id customer", "--ignore ticket"))
    assert cli("jobs", "--json").json == []
    assert cli(*words, "--id", "customer", "--ignore", "ticket", "--json").json["correct"] == 40
    assert "no column 'tiket'" in cli(*words, "--ignore", "tiket", code=2).err


@pytest.mark.parametrize(
    "form", ["{%d,0}", "tensor([%d, 0])", "array([%d., 0.], dtype=float32)", "[[%d], [0]]"]
)
def test_vectors_as_libraries_print_them_are_read(form):
    frame = pd.DataFrame({"e": [form % 0, form % 9], "x": 1, "label": ["a", "b"]})
    frame.to_csv("a.csv", index=False)
    result = shardscore.run("a.csv", [[6, 4, 1]], k=1, neighbours=True)
    assert (column(result), column(result, "distances")) == (["b"], [[5]])


@pytest.mark.parametrize("form", ["(%d, 0)", "%d;0", "%d 0", "Vector(%d.0, 0.0)", '["%d", "0"]x'])
def test_text_that_may_be_vectors_is_asked_about(form):
    frame = pd.DataFrame({"e": [form % 0, form % 9], "x": 1, "label": ["a", "b"]})
    with pytest.raises(InputError, match=r"'e' .*like vectors.*ignore='e'.*accept='e'"):
        score(frame, k=1)
    if '"' not in form:
        assert features(score(frame, k=1, accept="e")) == 3


@pytest.mark.parametrize("options", [{}, {"features": "e"}])
def test_arrays_that_numpy_shortened_are_refused(options):
    table(e=list(np.zeros((40, 2000)))).to_csv("a.csv")
    with pytest.raises(InputError, match=r"'e' .*shortened.*tolist"):
        score("a.csv", **options)


def test_an_empty_column_is_left_out_and_said_once(save):
    result = score(save(table(notes=np.nan, name=[f"n{n}" for n in range(40)])))
    assert (features(result), repr(result).count("'notes'")) == (1, 1)
    assert "column 'name' (not numbers; --id name keeps it)" in repr(result)


def test_a_column_that_starts_empty_is_judged_by_the_rest(save):
    data = save(table(1500, e=[None] * 1200 + [[1.0, 2.0]] * 300))
    assert features(score(data, drop_bad_training_rows=True, max_rejected=1200)) == 3


@pytest.mark.parametrize(
    ("lines", "label"),
    [
        ("0,1,2 3,1,0 9,8,1", "2"),
        ("400,410,420,species 1,5,3,a 9,9,9,b", "-1"),
        ("2019,2023,kind 1,5,0 9,9,1 1,4,0 9,8,1", "-1"),
    ],
)
def test_a_first_row_of_numbers_may_be_a_header(lines, label):
    content, rows = lines.replace(" ", "\n"), lines.count(" ")
    with pytest.raises(InputError, match=r"first row of .*train\.csv.*header='yes'"):
        run(content, content, label=label)
    assert run(content, content, label=label, header="yes").report["rows"]["total"] == rows
    result = run(content, content, label=label, header="no", accept="many-classes")
    assert result.report["rows"]["total"] == rows + 1


@pytest.mark.parametrize("first", ["garbage", "#REF!,#REF!,a", "oops,1,b", "x?,y?,z?", "1"])
def test_a_corrupt_first_row_is_counted(first):
    rows = "0,2,a\n4,4,b\n9,1,a\n7,1,b\n"
    result = run(rows, f"{first}\n{rows}")
    assert result.report["rows"] == {"total": 5, "scored": 4, "rejected": 1}


def test_a_cell_has_the_same_value_in_both_sets():
    train = "x;label\n1.234;a\n2,5;b\n"
    result = run(train, "x;label\n1.234;a\n7;b\n", neighbours=True)
    assert column(result, "distances") == [[0], [4.5]]
    assert column(run(train, "x,label\n1.234,b\n")) == ["b"]
    with pytest.raises(InputError, match=r"1\.234.*decimal="):
        run("x;label\n1.234;a\n7;b\n", train)


def test_a_decimal_mark_cannot_change_late_in_a_file(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 2**12)
    test = "x\tlabel\n" + "1\ta\n" * 2000 + "1.234\ta\n" + "1\ta\n" * 2000 + "2,5\tb\n"
    with pytest.raises(InputError, match=r"1\.234.*decimal="):
        run("x,label\n0,a\n9,b\n", test)


def test_one_short_row_under_the_short_header_of_r_is_rejected_alone():
    train = '"x" "label"\n"1" 0 "a"\n"2" 9 "b"\n'
    result = run(train, train + '"3" 8\n"4" 1 "a"\n')
    assert (column(result), result.rejected["row"].to_pylist()) == (["a", "b", "a"], [2])


@pytest.mark.parametrize(("header", "mark"), [("a b label", " "), ("a,b,label", ",")])
def test_the_header_that_numpy_writes_as_a_comment(header, mark):
    np.savetxt("a.txt", [[0, 1, 0], [9, 8, 1]], header=header, delimiter=mark)
    result = shardscore.run("a.txt", {"b": [8], "a": [9], "label": [1]}, k=1, neighbours=True)
    assert (result.accuracy, column(result, "distances")) == (1, [[0]])


def test_an_ordinary_csv_is_parsed_once(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 2**17)
    table(9000, count=np.arange(9000) % 50, note="a word").to_csv("a.csv", index=False)
    parse, parsed = delimited.Delimited._parse_with_arrow, []

    def counting(self, block, types):
        parsed.append(block)
        return parse(self, block, types)

    monkeypatch.setattr(delimited.Delimited, "_parse_with_arrow", counting)
    assert len(read("a.csv")[1]) == 9000
    assert sum(map(len, parsed)) < 1.05 * Path("a.csv").stat().st_size


def test_distinct_values_are_counted_closely_however_they_are_chunked():
    values = np.arange(1_000_000.0) % 700_000
    whole, chunked = DistinctCount(), DistinctCount()
    whole.add(values)
    for part in np.array_split(values[::-1], 7):
        chunked.add(part)
    assert whole.count() == chunked.count() == pytest.approx(700_000, rel=0.02)


def read(data, role="train", **request):
    source = open_source(data, None, Request(role, **request))
    return source, np.concatenate([batch.features for batch in source.batches()])


def test_a_model_gets_the_only_column_of_text(save):
    frame = pd.DataFrame({"id": [7, 8, 9], "review": ["fine, 10/10", None, "NA"], "label": 1})
    source, rows = read(save(frame), "test", for_model=True)
    assert (source.layout.text, rows.tolist()) == (True, [["fine, 10/10"], [""], ["NA"]])
    assert next(source.batches()).problems == {1: "missing text in column 'review'"}
    Path("one.csv").write_text("review\n12\ngood, I think\n")
    assert read("one.csv", "test", layout_to_match=source.layout)[1].tolist() == [
        ["12"],
        ["good, I think"],
    ]


def test_a_model_is_not_given_a_guess_among_columns_of_text():
    frame = pd.DataFrame({"title": ["a", "b"], "body": ["one two three four five six", "c " * 9]})
    with pytest.raises(InputError, match=r"'title', 'body'.*--features"):
        read(frame, "test", for_model=True)
    assert read(frame, "test", for_model=True, features=("title",))[1].tolist() == [["a"], ["b"]]
    [doubt] = open_source(frame.assign(n=[6, 9]), None, Request("test", for_model=True)).doubts
    assert "--features body" in doubt.remedy
    assert read(frame[["title"]].assign(x=[6, 9]), "test", for_model=True)[0].doubts == []


def test_rows_can_be_read_without_features_or_labels(save):
    data = save(table(id=random_ids(), ticket=["40211", "AB 17"] * 20))
    source, rows = read(data, "test", without_features=True, slices=("ticket",))
    assert (rows.shape, source.doubts) == ((40, 0), [])
    assert list(next(source.batches()).columns) == ["id", "ticket"]
    source, rows = read(save(table(id=random_ids()).drop(columns="label")), labels_optional=True)
    batch = next(source.batches())
    assert (rows.shape, batch.labels, list(batch.columns)) == ((40, 1), None, ["id"])


def test_features_come_in_the_order_named():
    assert read({"a": [1], "b": [2]}, "test", features=("b", "a"))[1].tolist() == [[2, 1]]


def test_a_column_is_judged_across_a_folder_of_files():
    frame = table(120, day=np.arange(120) % 40, size=["7"] * 40 + ["big"] * 80)
    Path("parts").mkdir()
    for at in range(3):
        frame[40 * at :][:40].to_csv(f"parts/{at}.csv", index=False)
    assert features(score("parts", ignore="size")) == 2
    with pytest.raises(InputError, match=r"'size' .*40 of its 120"):
        score("parts")


def test_a_nearly_empty_column_does_not_count_up():
    with pytest.raises(InputError, match="missing value in column 'rare'"):
        score(table(rare=[3.0] + [np.nan] * 39))


@pytest.mark.parametrize("first", ["oops,bad", "x,y,a", "#REF!,#VALUE!,???"])
def test_a_first_row_that_is_a_poor_header_is_asked_about(first):
    rows = f"{first}\n0,2,a\n4,4,b\n9,1,a\n"
    with pytest.raises(InputError, match="header='yes' or header='no'"):
        run(rows, rows, label=-1)


def test_vectors_without_a_header_lose_no_row():
    rows = '"[0, 1]",a\n"[9, 8]",b\n'
    with pytest.raises(InputError, match="header='no'"):
        run(rows, rows)
    assert column(run(rows, '"[9, 9]"\n"[0, 0]"\n', header="no")) == ["b", "a"]
