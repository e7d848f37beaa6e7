"""A Parquet column of vectors, however it was written."""

from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardscore import InputError
from shardscore.storage.readers import Request
from tests.inputs.reading import assert_same_in_place, read

ROWS = np.random.default_rng(0).random((700, 24), np.float32)
SMALL_PAGES = {"data_page_size": 2048, "dictionary_pagesize_limit": 2048, "write_batch_size": 240}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("shardscore.storage.readers.tabular.batch_rows", lambda width: 64)


def save(vectors, kind=pa.list_(pa.float32()), **options):  # noqa: B008
    columns = {"label": np.arange(700) % 7, "x": pa.array(vectors, kind), "id": np.arange(700)}
    pq.write_table(pa.table(columns), "rows", **SMALL_PAGES | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": pa.list_(pa.float64(), 24), "compression": "zstd"},
        {"kind": pa.large_list(pa.field("item", pa.float32(), False)), "compression": "none"},
        {"use_dictionary": False, "compression": "gzip", "write_page_checksum": True},
        {"row_group_size": 300},
        {"use_dictionary": False, "use_byte_stream_split": True, "compression": "lz4"},
    ],
)
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_vectors_are_read_in_any_encoding(options, version):
    save(list(ROWS), data_page_version=version, **options)
    assert read("rows").rows == ROWS.tolist()
    assert_same_in_place("rows", None, Request("test"), 90)


def test_vectors_that_polars_wrote_are_read():
    pl.DataFrame({"x": ROWS}).write_parquet("rows", data_page_size=4096)
    assert read("rows").rows == ROWS.tolist()


@pytest.mark.parametrize("row", [0, 5, 301, 698])
@pytest.mark.parametrize("fault", ["null value", "null row", "short and long"])
def test_rows_that_are_no_plain_vectors_are_found_wherever_they_lie(row, fault):
    vectors = ROWS.tolist()
    if fault == "null value":
        vectors[row][3] = None
    elif fault == "null row":
        vectors[row], vectors[row + 1] = None, vectors[row][1:] + vectors[row + 1]
    else:
        vectors[row + 1].append(vectors[row].pop())
    save(vectors)
    assert min(read("rows").problems) == row


def test_a_damaged_file_gives_rows_or_a_clean_error():
    save(list(ROWS), use_dictionary=False, write_statistics=False)
    whole, random, refused = Path("rows").read_bytes(), np.random.default_rng(0), 0
    start = pq.read_metadata("rows").row_group(0).column(1).data_page_offset
    headers = [at for at in range(start, 60_000) if whole[at : at + 3] == whole[start : start + 3]]
    for at in random.choice(headers[10:], 100) + random.integers(0, 40, 100):
        Path("rows").write_bytes(whole[:at] + random.bytes(1) + whole[at + 1 :])
        try:
            found = read("rows")
        except InputError:
            refused += 1
            continue
        # Without checksums, a changed value cannot be told from a true one. Arrow is the judge.
        stored = pq.read_table("rows").column(1).to_pylist()
        assert len(found.rows) == len(stored)
        for at, (row, expected) in enumerate(zip(found.rows, stored, strict=True)):
            assert at in found.problems or row == expected
    assert refused > 10


def test_a_page_that_fails_its_checksum_is_an_error():
    save(list(ROWS), compression="none", write_page_checksum=True)
    content = Path("rows").read_bytes()
    Path("rows").write_bytes(content.replace(ROWS[500].tobytes(), ROWS[501].tobytes()))
    with pytest.raises(InputError, match="checksum"):
        read("rows")
