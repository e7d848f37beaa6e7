"""A text file that is cut for reading in place gives the rows that a straight reading gives."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardscore import InputError
from shardscore.storage.readers import Request, open_source, read_ranges

CSV_LINES = [
    "1,plain,a",
    '2.5,"two\nlines, ""quoted""\n\n",b',
    "3,\u00e9\u20ac,a",
    '4, "spaced",b',
    "short",
    "5,long,a,b",
    "seven,word,a",
    ",,",
    '"","",""',
    "  ",
    "",
]
JSON_LINES = [
    json.dumps({"x": 1, "id": "plain", "label": "a"}),
    json.dumps({"x": 2.5, "id": "\u00e9\n\u20ac", "label": "b"}, ensure_ascii=False),
    '{"x": 1, "id": "a", "label": "a"} {"x": 2, "id": "b", "label": "b"}',
    '{"x": [',
    " ",
    "",
]


def rows_of(batches):
    return [
        (values, batch.problems.get(at), (key or "").strip(), label)
        for batch in batches
        for at, (values, key, label) in enumerate(
            zip(
                np.nan_to_num(batch.features).tolist(),
                batch.columns["id"].to_pylist(),
                batch.labels.to_pylist(),
                strict=True,
            )
        )
    ]


def assert_cut_alike(path, shard_rows, **options):
    request = Request("test", features=("x",), **options)
    source = open_source(path, None, request)
    rows = []
    for shard in source.ranges(shard_rows):
        assert shard[0].first_row == len(rows)
        rows += rows_of(read_ranges(path, None, request, source.layout, shard))
    assert rows == rows_of(source.batches())
    return rows


@pytest.mark.parametrize(
    ("head", "choices", "tail"),
    [(["A title", "", "x,id,label"], CSV_LINES, ["Total,9,"]), ([], JSON_LINES, [])],
)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    data=st.data(),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
    shard_rows=st.integers(1, 9),
)
def test_any_cut_gives_the_same_rows(head, choices, tail, data, end, encoding, shard_rows):
    lines = [*head, choices[0], *data.draw(st.lists(st.sampled_from(choices), max_size=12))]
    lines += choices[:1] * 12 + tail
    Path("rows.txt").write_text("\n".join(lines), encoding, newline=end)
    assert len(assert_cut_alike("rows.txt", shard_rows)) > 12


def test_shards_have_about_the_rows_asked_for():
    Path("a.csv").write_text("x,id,label\n" + "1,k,a\n" * 10_000)
    shards = open_source("a.csv", None, Request("test")).ranges(1000)
    assert [round(shard[0].rows, -2) for shard in shards[:9]] == [1000] * 9


def test_a_decimal_mark_that_shows_late_must_be_given():
    Path("a.csv").write_text("x;id;label\n" + "1;k;a\n" * 2000 + "2,5;k;a\n" + "1.234;k;a\n" * 900)
    with pytest.raises(InputError, match=r"in place.*--decimal"):
        assert_cut_alike("a.csv", 500)
    assert assert_cut_alike("a.csv", 500, decimal=",")[-1][0] == [1234]


def test_utf_16_is_not_cut():
    Path("a.csv").write_text("x,id,label\n1,k,a\n", "utf-16")
    with pytest.raises(InputError, match=r"UTF-16.*--in-place"):
        assert_cut_alike("a.csv", 1)
