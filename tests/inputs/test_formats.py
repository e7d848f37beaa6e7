"""The same rows give the same predictions, however they are saved."""

import gzip
import io
import struct
import zipfile
from decimal import Decimal
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
from PIL import Image

import shardscore
from shardscore.storage.readers import Request, open_source
from tests import harness
from tests.inputs.reading import read

RANDOM = np.random.default_rng(0)
SETS = {
    role: (RANDOM.integers(0, 256, (rows, 9), np.uint8), RANDOM.integers(0, 3, rows))
    for role, rows in (("train", 130), ("test", 45))
}


def frame(x, y):
    return pd.DataFrame(x, columns=[f"p{i}" for i in range(x.shape[1])]).assign(label=y)


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels.reshape(3, 3)).save(content, "PNG")
    return content.getvalue()


def idx(values):
    return (
        bytes([0, 0, 8, values.ndim])
        + struct.pack(f">{values.ndim}I", *values.shape)
        + values.astype("u1").tobytes()
    )


def parquet(column, labels=pa.array):
    return lambda path, x, y: pq.write_table(pa.table({"x": column(x), "label": labels(y)}), path)


def listed(kind):
    return parquet(lambda x: pa.array(x.tolist(), kind))


def in_parts(path, x, y):
    for part, rows in enumerate(np.array_split(np.arange(len(x)), 11)):
        Path(path, f"day={part}").mkdir(parents=True)
        frame(x[rows], y[rows]).to_parquet(f"{path}/day={part}/part-00000.snappy.parquet")
    Path(path, "_SUCCESS").touch()
    Path(path, "day=0/.part-00000.snappy.parquet.crc").write_text("crc")


def arrow_stream(path, x, y):
    table = pa.Table.from_pandas(frame(x, y))
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 20)


def csv(*, edit=str, encoding="utf-8", **options):
    def write(path, x, y):
        text = frame(x.astype(float), y).to_csv(**{"index": False} | options)
        Path(path).write_bytes(edit(text).encode(encoding))

    return write


def separately(save):
    def write(path, x, y):
        save(path, x), save(f"labels-{path}", y)
        return f"labels-{path}"

    return write


def hdf5(path, x, y):
    with h5py.File(path, "w") as file:
        file.create_dataset("images", data=x, compression="gzip")
        file["labels"], file["note"] = y, "digits"


def sparse(form):
    def write(path, x, y):
        scipy.sparse.save_npz(path, scipy.sparse.csr_array(x).asformat(form))
        np.savetxt(f"{path}.txt", y, "%d")
        return f"{path}.txt"

    return write


WRITERS = {
    "columns.parquet": lambda path, x, y: frame(x, y).to_parquet(path),
    "index.parquet": lambda path, x, y: (
        frame(x, y).set_index(np.arange(len(x)) * 7).to_parquet(path)
    ),
    "polars.parquet": lambda path, x, y: pl.DataFrame({"x": x, "label": y}).write_parquet(path),
    "list.parquet": listed(pa.list_(pa.float32())),
    "large-list.parquet": listed(pa.large_list(pa.int64())),
    "fixed-list.parquet": listed(pa.list_(pa.float64(), 9)),
    "nested.parquet": parquet(lambda x: x.reshape(-1, 3, 3).tolist()),
    "float16.parquet": parquet(lambda x: pa.array(list(x.astype("f2")))),
    "decimal.parquet": parquet(lambda x: [[Decimal(f"{v}.0") for v in row] for row in x]),
    "dictionary.parquet": parquet(np.ndarray.tolist, lambda y: pa.array(y).dictionary_encode()),
    "one-hot.parquet": parquet(np.ndarray.tolist, lambda y: np.eye(3)[y].tolist()),
    "pictures.parquet": parquet(lambda x: [{"bytes": png(row), "path": None} for row in x]),
    "spark": in_parts,
    "file.feather": lambda path, x, y: pa.feather.write_feather(frame(x, y), path),
    "stream.arrow": arrow_stream,
    "columns.jsonl": lambda path, x, y: frame(x, y).to_json(path, orient="records", lines=True),
    "lists.jsonl": lambda path, x, y: pl.DataFrame({"x": x, "label": y}).write_ndjson(path),
    **{
        f"packed.csv.{suffix}": lambda path, x, y: frame(x, y).to_csv(path, index=False)
        for suffix in ("gz", "bz2", "xz", "zip")
    },
    "vectors.csv": lambda path, x, y: pd.DataFrame({"x": x.tolist(), "label": y}).to_csv(path),
    "index.csv": csv(index=True),
    "tabs.tsv": csv(sep="\t"),
    "pipes.txt": csv(sep="|"),
    "spaces.txt": csv(sep=" "),
    "german.csv": csv(sep=";", decimal=","),
    "quoted-commas.csv": csv(decimal=","),
    "quoted.csv": csv(quoting=1),
    "bom.csv": csv(encoding="utf-8-sig", lineterminator="\r\n"),
    "utf-16.txt": csv(encoding="utf-16", sep="\t", lineterminator="\r\n"),
    "titled.csv": csv(edit=lambda text: f"Données 2026,,,,,,,,,\n\n{text}", encoding="cp1252"),
    "empty-rows.csv": csv(edit=lambda text: text.replace("\n", "\n\n,,,,,,,,,\n", 9)),
    "trailing.csv": csv(edit=lambda text: text.replace("\n", ",\n")),
    "padded.csv": csv(edit=lambda text: text.replace(",", " , ")),
    "capitals.csv": csv(edit=str.upper),
    "plain.npy": separately(np.save),
    "fortran.npy": separately(lambda path, v: np.save(path, np.asfortranarray(v.astype(">f4")))),
    "pictures.npz": lambda path, x, y: np.savez_compressed(path, x=x.reshape(-1, 3, 3), y=y),
    "one-hot.npz": lambda path, x, y: np.savez(path, x, np.eye(3)[y]),
    "arrays.h5": hdf5,
    "arrays.safetensors": lambda path, x, y: safetensors.numpy.save_file({"x": x, "y": y}, path),
    "bfloat16.safetensors": lambda path, x, y: safetensors.numpy.save_file(
        {"embeddings": x.astype(ml_dtypes.bfloat16), "labels": y}, path, {"format": "pt"}
    ),
    **{f"{form}.npz": sparse(form) for form in ("csr", "csc", "coo")},
    "not-packed.csv.gz": csv(),
    "ubyte.gz": separately(lambda path, v: Path(path).write_bytes(gzip.compress(idx(v)))),
}
IN_MEMORY = {
    "pandas": frame,
    "polars": lambda x, y: pl.DataFrame({"x": x, "label": y}),
    "arrow": lambda x, y: pa.Table.from_pandas(frame(x, y)),
    "frame and series": lambda x, y: (pd.DataFrame(x), pd.Series(y)),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "sparse": lambda x, y: (scipy.sparse.csr_matrix(x), y),
}


def assert_as_from_arrays(**options):
    columns = ["row", "label", "prediction", "neighbours", "distances"]
    ours, expected = (shardscore.run(**given, neighbours=True) for given in (options, SETS))
    assert (
        ours.predictions.select(columns).to_pydict()
        == expected.predictions.select(columns).to_pydict()
    )


@pytest.mark.parametrize("name", WRITERS)
def test_files(name):
    options = {}
    for role, rows in SETS.items():
        options[role] = f"{role}-{name}"
        options[f"{role}_labels"] = WRITERS[name](options[role], *rows)
    assert_as_from_arrays(**options)


@pytest.mark.parametrize("name", IN_MEMORY)
def test_objects(name):
    assert_as_from_arrays(**{role: IN_MEMORY[name](*rows) for role, rows in SETS.items()})


def test_training_and_test_sets_may_differ_in_form():
    WRITERS["capitals.csv"]("train.csv", *SETS["train"])
    in_parts("test", *SETS["test"])
    assert_as_from_arrays(train="train.csv", test="test/day=*/*.parquet")
    assert_as_from_arrays(train="train.csv", test=SETS["test"])
    slices = shardscore.run("train.csv", "test", slice="day").report["slices"]["day"]
    assert sum(value["rows"] for value in slices) == 45


def test_keras_archive_holds_both_sets():
    np.savez(
        "all.npz",
        **{f"{v}_{role}": a for role in SETS for v, a in zip("xy", SETS[role], strict=True)},
    )
    assert_as_from_arrays(train="all.npz", test="all.npz")


def test_booleans_are_features():
    table = pa.table({"x": [True, False], "label": [True, False]})
    assert shardscore.run(table, table, k=1).predictions["prediction"].to_pylist() == [True, False]


def test_a_truncated_picture_is_rejected_alone():
    x, y = SETS["test"]
    pictures = [{"bytes": png(row)[: 45 if at == 2 else None]} for at, row in enumerate(x)]
    result = shardscore.run(SETS["train"], pa.table({"image": pictures, "label": y}))
    assert result.rejected.to_pylist() == [{"row": 2, "reason": "broken image in column 'image'"}]
    whole = shardscore.run(**SETS).predictions.to_pylist()
    assert result.predictions.to_pylist() == whole[:2] + whole[3:]


LOADERS = {
    "parquet": lambda path: pq.read_table(path).column(0).to_pylist(),
    "safetensors": lambda path: next(iter(safetensors.numpy.load_file(path).values())),
}


@pytest.mark.parametrize("form", ["idx", "npy", "npz", "gz", "parquet", "safetensors"])
def test_mutated_files_give_the_rows_that_they_hold_or_a_clean_error(form):
    content, rows = io.BytesIO(), SETS["test"][0][:4]
    save = {"npy": np.save, "npz": np.savez_compressed}
    save |= {"parquet": lambda file, x: pq.write_table(pa.table({"x": x.tolist()}), file)}
    save |= {"safetensors": lambda file, x: file.write(safetensors.numpy.save({"x": x}))}
    save.get(form, lambda file, x: file.write(idx(x)))(content, rows)
    whole = gzip.compress(content.getvalue(), mtime=0) if form == "gz" else content.getvalue()
    random, refused = np.random.default_rng(0), 0
    for _ in range(150):
        mutated, at = bytearray(whole), random.integers(len(whole))
        mutated[at : at + random.choice([0, 1, 1, 4, 999])] = random.bytes(
            random.choice([0, 1, 1, 4])
        )
        Path("mutated").write_bytes(mutated)
        try:
            found = read("mutated")
        except shardscore.InputError:
            refused += 1
            continue
        load = LOADERS.get(form)
        if load is None:  # These formats have checksums, or nothing but a shape and the values.
            expected = (
                np.frombuffer(mutated[-rows.size :], "u1") if form in ("idx", "npy") else rows
            )
        else:
            expected = load("mutated")
        assert np.ravel(found.rows).tolist() == np.ravel(expected).tolist()
    assert refused > 50


def test_objects_in_arrays_are_never_unpickled():
    np.save("objects.npy", np.array([[{}]], object))
    with pytest.raises(shardscore.InputError, match="object"):
        shardscore.run(SETS["train"], "objects.npy")


def torch_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("rows/data.pkl", b"\x80\x02"), archive.writestr("rows/data/0", b"")


UNREAD = {
    "ARFF.*loadarff": lambda path: path.write_text("% Iris\n\n@RELATION iris\n@DATA\n1,a\n"),
    "libsvm.*load_svmlight_file": lambda path: path.write_text("+1 1:0.5 7:-2e3\n-1 2:1\n"),
    "MATLAB.*loadmat": lambda path: scipy.io.savemat(path, {"X": [[1]]}, appendmat=False),
    "PyTorch.*torch.load": torch_archive,
    "pickle.*read_pickle": lambda path: frame(*SETS["test"]).to_pickle(path, compression="gzip"),
}


@pytest.mark.parametrize("words", UNREAD)
def test_formats_that_are_not_read_are_named_with_the_line_that_converts_them(words):
    UNREAD[words](Path("rows"))
    with pytest.raises(shardscore.InputError, match=words):
        read("rows")


def test_arrays_are_chosen_by_name_or_asked_about():
    x, y = SETS["test"]
    with h5py.File("all.h5", "w") as file:
        file["train/x"], file["train/y"] = x[:2], ["cat", "café"]
        file["test/x"], file["weights"] = x[2:5], y
    assert read("all.h5", role="train").labels == ["cat", "café"]
    assert read("all.h5").rows == x[2:5].tolist()
    assert read("all.h5", features=("train/x",)).rows == x[:2].tolist()
    np.savez("both.npz", images=x, embeddings=x[:, :2])
    with pytest.raises(shardscore.InputError, match=r"images, embeddings.*--features"):
        read("both.npz")
    assert read("both.npz", role="train", features=("images",), labels_optional=True).labels == []


def test_a_list_column_past_the_limit_is_refused_from_the_footer(monkeypatch):
    long = pa.FixedSizeListArray.from_arrays(np.zeros(2**20 + 1, np.uint8), 2**20 + 1)
    pq.write_table(pa.table({"long": long, "x": [0.5]}), "long.parquet")
    assert read("long.parquet", ignore=("long",)).rows == [[0.5]]
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(shardscore.InputError, match=r"'long'.*1,048,577 features"):
        read("long.parquet")


@pytest.mark.parametrize("kind", ["f4", "f8", "u1"])
def test_arrays_in_memory_pass_through_as_views(kind):
    rows = np.ones((300_000, 3), kind)
    batches = list(open_source(rows, None, Request("test")).batches())
    assert len(batches) > 1
    assert all(np.shares_memory(batch.features, rows) for batch in batches)


@pytest.mark.parametrize("kind", ["f2", "f4", "f8"])
@pytest.mark.parametrize("row", [0, 4999])
def test_one_bad_value_is_found_wherever_it_lies_and_a_large_one_is_kept(kind, row):
    rows = np.zeros((5000, 3), kind)
    for value, word in ((np.nan, "missing"), (-np.inf, "infinite")):
        rows[row, 1] = value
        assert read(rows).problems == {row: f"{word} value in feature 1"}
    rows[row] = min(float(np.finfo(kind).max), 1e150)
    assert read(rows).problems == {}


def test_a_workbook_is_named_as_one():
    with zipfile.ZipFile("book.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "<a/>"), book.writestr("xl/styles.xml", "<a/>")
    with pytest.raises(shardscore.InputError, match="Save the sheet as CSV"):
        shardscore.run("book.xlsx", "book.xlsx")


def test_named_data_is_downloaded_once_and_checked(data_folder, monkeypatch):
    Path("mnist").symlink_to(data_folder / "mnist")
    Path("fashion-mnist").symlink_to(data_folder / "mnist")
    with pytest.raises(shardscore.InputError, match="SHARDSCORE_MIRROR"):
        shardscore.run("mnist:train", "mnist:test")
    with harness.serving(SimpleHTTPRequestHandler) as url:
        monkeypatch.setenv("SHARDSCORE_MIRROR", url)
        assert shardscore.run("mnist:train", "mnist:test").report["correct"] == 9688
        with pytest.raises(shardscore.InputError, match="checksum is wrong"):
            shardscore.run("mnist:train", "fashion-mnist:test")
    assert shardscore.run("mnist:train", "mnist:test", k=1).report["correct"] == 9691


@pytest.mark.parametrize("kind", [list, np.array, pd.Series])
def test_a_model_may_be_given_a_list_of_texts(kind):
    assert read(kind(["a cat", "a dog"]), for_model=True).rows == [["a cat"], ["a dog"]]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_headers_are_read_without_ast_which_threads_can_break(version, monkeypatch):
    with open("rows.npy", "wb") as file:
        np.lib.format.write_array(file, SETS["test"][0].astype(">i2"), version)
    with monkeypatch.context() as patch:
        patch.delattr("ast.literal_eval")
        assert read("rows.npy").rows == SETS["test"][0].tolist()
