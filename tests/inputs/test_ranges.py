"""Reading in place: the ranges of a data set give exactly what reading straight through does."""

import gzip
import os
from itertools import chain
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from PIL import Image

import shardscore
from shardscore import InputError
from shardscore.storage.readers import Request, open_source, read_ranges
from tests.inputs.reading import assert_same_in_place, gathered
from tests.s3_servers import aws_variables, faulty_proxy, s3_server

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.random((103, 4), np.float32), RANDOM.integers(0, 3, 103)
X[[5, 60], 2] = np.nan
FRAME = pd.DataFrame(X).add_prefix("x").assign(label=Y, id=RANDOM.permutation(103))


def in_parts(name):
    for part, rows in enumerate(np.split(np.arange(103), [3, 3, 8, 70])):
        os.makedirs(f"{name}/day={part}")
        FRAME.iloc[rows].to_parquet(f"{name}/day={part}/0.parquet", index=False, row_group_size=9)


def arrays_in_parts(name):
    os.mkdir(name), os.mkdir("y")
    for part, (x, y) in enumerate(zip(np.split(X, [7, 50]), np.split(Y, [30, 31]), strict=True)):
        np.save(f"{name}/{part}.npy", x), np.save(f"y/{part}.npy", y)
    return "y"


def with_labels(labels, save):
    def write(name):
        np.save(name, X), save(labels)
        return labels

    return write


def hdf5(name):
    with h5py.File(name, "w") as file:
        file.create_dataset("x", data=X, chunks=(16, 4), compression="gzip")
        file["y"] = Y


def pictures(name):
    for row, label in enumerate(Y):
        os.makedirs(f"{name}/{label}", exist_ok=True)
        Image.fromarray(np.full((2, 2 + (row == 9)), row, "u1")).save(f"{name}/{label}/{row}.png")


WRITERS = {
    "groups.parquet": lambda name: FRAME.to_parquet(name, row_group_size=7),
    "one-group.parquet": lambda name: FRAME.to_parquet(name),
    "range-index.parquet": lambda name: (
        FRAME.drop(columns="id").rename_axis("number").to_parquet(name, row_group_size=30)
    ),
    "lists.parquet": lambda name: pd.DataFrame({"x": list(X), "label": Y}).to_parquet(
        name, row_group_size=11
    ),
    "spark": in_parts,
    "rows.csv": lambda name: Path(name).write_text(FRAME.to_csv(index=False)) and None,
    "rows.jsonl": lambda name: FRAME.to_json(name, orient="records", lines=True),
    "rows.npy": with_labels("y.npy", lambda name: np.save(name, np.eye(3)[Y])),
    "text-labels.npy": with_labels("y.csv", FRAME["label"].rename("kind").to_csv),
    "arrays": arrays_in_parts,
    "rows.npz": lambda name: np.savez(name, x=X, y=Y),
    "rows.h5": hdf5,
    "rows.safetensors": lambda name: safetensors.numpy.save_file({"x": X, "y": Y}, name),
    "pictures": pictures,
}


@pytest.mark.parametrize("name", WRITERS)
def test_ranges_give_the_rows_of_reading_straight_through(name, monkeypatch):
    labels = WRITERS[name](name)
    slices = ("day",) if name == "spark" else ()
    request = Request("test", slices=slices, accept=("shape",))
    assert assert_same_in_place(name, labels, request, 1000) == [103]
    sizes = assert_same_in_place(
        name, labels, request, 20, lambda: monkeypatch.setattr(os, "scandir", None)
    )
    monkeypatch.undo()
    assert len(sizes) >= 4
    assert max(sizes) < 40


def outputs_of(result):
    return result.predictions, result.rejected, result.report["rows"], result.report["correct"]


def options_for(name):
    train = (np.arange(3).repeat(4).reshape(3, 4) / 2, [0, 1, 2])
    return {"train": train, "test": name, "test_labels": WRITERS[name](name), "k": 1}


@pytest.mark.parametrize("name", WRITERS)
def test_a_run_in_place_equals_one_that_reads_straight_through(name):
    options = options_for(name)
    in_place = shardscore.run(**options, in_place=True, shard_rows=20)
    assert outputs_of(in_place) == outputs_of(shardscore.run(**options))


def test_workers_read_every_format_in_place(cluster):
    cluster.fleet(1)
    for name in WRITERS:
        options = options_for(name)
        job = cluster.submit(**options, in_place=True, shard_rows=40)
        assert outputs_of(job.wait()) == outputs_of(shardscore.run(**options)), name


def test_a_large_row_group_is_cut_as_asked_and_decoded_once(monkeypatch):
    monkeypatch.setattr("shardscore.storage.readers.tabular.batch_rows", lambda width: 8)
    WRITERS["one-group.parquet"]("rows")
    source = open_source("rows", None, request := Request("test"))
    expected, shards = gathered(source.batches()), source.ranges(5)
    assert len(shards) == 21
    decoded, iter_batches = [], pq.ParquetFile.iter_batches

    def counting(reader, rows, *rest, **options):
        for batch in iter_batches(reader, rows, *rest, **options):
            decoded.append(len(batch) if rows == 8 else 0)  # Not the look at the first rows.
            yield batch

    def read_shard(at):
        return read_ranges("rows", None, request, source.layout, shards[at])

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counting)
    assert gathered(chain(*map(read_shard, range(21)))) == expected
    assert sum(decoded) == 103
    for at in RANDOM.integers(0, 21, 30):
        assert gathered(read_shard(at)).rows == expected.rows[5 * at : 5 * at + 5]


@pytest.mark.parametrize("changed", ["rows.npy", "y.npy"])
def test_a_file_that_has_changed_fails_by_name(changed):
    WRITERS["rows.npy"]("rows.npy")
    source = open_source("rows.npy", "y.npy", request := Request("test"))
    first, second = source.ranges(60)
    list(read_ranges("rows.npy", "y.npy", request, source.layout, first))
    os.utime(changed, (0, 0))
    with pytest.raises(InputError, match=f"{changed} has changed"):
        list(read_ranges("rows.npy", "y.npy", request, source.layout, second))


def test_what_cannot_be_read_in_place_names_the_remedy():
    np.save("rows.npy", X), np.save("columns.npy", np.asfortranarray(X))
    np.savez_compressed("packed.npz", x=X), FRAME.to_feather("rows.feather")
    Path("rows.npy.gz").write_bytes(gzip.compress(Path("rows.npy").read_bytes()))
    for data in (X, FRAME, ("rows.npy", Y), "columns.npy", "packed.npz", "rows.npy.gz"):
        with pytest.raises(InputError, match="Drop --in-place"):
            open_source(data, None, Request("test")).ranges(10)


def test_a_wrong_count_of_labels_is_found_when_the_ranges_are_listed():
    arrays_in_parts("x"), os.remove("y/1.npy")
    with pytest.raises(InputError, match="103 rows in x but 102 in y"):
        open_source("x", "y", Request("test")).ranges(10)


def test_on_s3_only_the_bytes_of_a_range_are_fetched(monkeypatch):
    wide = RANDOM.random((4000, 256), np.float32)
    np.save("wide.npy", wide), in_parts("spark"), pictures("pictures")
    pd.DataFrame({"x": list(wide)}).to_parquet("wide.parquet", row_group_size=250)
    with s3_server() as (url, bucket), faulty_proxy(url) as proxy:
        for name, value in aws_variables(proxy.url).items():
            monkeypatch.setenv(name, value)
        for path in (*Path().glob("wide.*"), *Path().glob("spark/*/*"), *Path().glob("p*/*/?.png")):
            bucket.put_object(Key=f"in/{path}", Body=path.read_bytes())
        request = Request("test", accept=("shape",))
        for folder in ("spark", "pictures"):
            assert_same_in_place(f"s3://bucket/in/{folder}", None, request, 50)
        fetched = []

        def count(sent):
            first, _, last = sent.headers.get("Range", "=0-0").partition("=")[2].partition("-")
            fetched.append(int(last) - int(first))

        proxy.fault = count
        for name in ("wide.npy", "wide.parquet"):
            fetched.clear()
            source = open_source(data := f"s3://bucket/in/{name}", None, request)
            shard = source.ranges(250)[7]
            rows = gathered(read_ranges(data, None, request, source.layout, shard)).rows
            assert rows == wide[1750:2000].tolist()
            assert wide.nbytes / 16 < sum(fetched) < wide.nbytes / 2
            bucket.put_object(Key=f"in/{name}", Body=Path(name).read_bytes()[::-1])
            with pytest.raises(InputError, match=f"{name} has changed"):
                list(read_ranges(data, None, request, source.layout, shard))
