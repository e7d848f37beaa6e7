"""Ordinary input is read, and memory does not grow with it."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardscore
from shardscore import InputError
from shardscore.models.knn.search import NeighbourSearch
from tests.harness import blobs, command
from tests.inputs.reading import read
from tests.tiny_models import python_model

X = np.array([[0.5], [9.5], [1.5]])


@pytest.mark.parametrize("dtype", ["string", "str", "category", "Int64", "boolean"])
def test_labels_in_pandas_own_arrays(dtype):
    labels = pd.Series([1, 0, None], dtype=object).astype(dtype).values
    result = shardscore.run((X[:2], labels[:2]), (X, labels), k=1)
    assert (result.report["correct"], result.report["labelled"]) == (2, 2)


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("words", ["so, it goes; on ", "x"])
def test_a_long_first_cell(separator, words):
    texts = [words * (500 + at) for at in range(30)]
    frame = pd.DataFrame({"text": texts, "x": 1.5, "label": "a"})
    frame.to_csv("rows.csv", sep=separator, index=False)
    assert (read("rows.csv").rows, read("rows.csv").labels) == ([[1.5]] * 30, ["a"] * 30)


def test_a_later_file_may_lack_an_id_that_nobody_asked_for():
    Path("set").mkdir()
    Path("set/1.csv").write_text("id,user_id,x,label\n7,u,0.5,a\n")
    Path("set/2.csv").write_text("user_id,x,label\nv,9.5,b\n")
    found = shardscore.run("set", "set", k=1, neighbours=True).predictions.to_pydict()
    assert (found["id"], found["user_id"]) == ([7, None], ["u", "v"])
    assert found["neighbours_id"] == [[7], [None]]
    with pytest.raises(InputError, match=r"2\.csv has no column 'id'"):
        shardscore.run("set", folds=2, group="id", k=1)


def test_predictions_without_a_header_take_a_file_of_labels():
    Path("guesses.csv").write_text("a\nb\na\n"), Path("labels.txt").write_text("a\nb\nb\n")
    result = shardscore.evaluate("guesses.csv", "0", header="no", test_labels="labels.txt")
    assert result.accuracy == 2 / 3


@pytest.mark.parametrize("option", ["name", "tag", "label", "test"])
def test_an_option_that_is_not_utf8_is_refused(option):
    with pytest.raises(InputError, match="not UTF-8"):
        shardscore.run(**blobs() | {option: os.fsdecode(b"a=caf\xe9")})


def test_long_doubles_from_a_model():
    model = python_model("def load():\n    return lambda x: np.longdouble(x @ [[1, -1]] - [5, -5])")
    assert shardscore.run(test=(X, [1, 0, 1]), model_from=f"python:{model}:load").accuracy == 1


@pytest.mark.parametrize("size", [512, 2**16])
def test_hdf5_with_a_user_block(size):
    with h5py.File("rows.h5", "w", userblock_size=size) as file:
        file["x"] = X
    with open("rows.h5", "r+b") as file:
        file.write(b"Written by an instrument\n")
    assert read("rows.h5").rows == X.tolist()


def test_avif_pictures():
    Path("set/red").mkdir(parents=True)
    Image.new("RGB", (8, 8), (200, 0, 0)).save("set/red/one.avif")
    assert read("set").rows[0][:3] == pytest.approx([200, 0, 0], abs=3)


@pytest.mark.parametrize("shared", ["ids", "weights"])
def test_a_damaged_shared_table_is_written_again(shared):
    np.savez("model.npz", weights=[[-1.0, 1]], bias=[5.0, -5])
    train = {"id": ["p", "q"], "x": [0.5, 9.5], "label": [0, 1]}
    job = {"train": train, "k": 1, "neighbours": True}
    job = job if shared == "ids" else {"model_from": "model.npz"}
    first = shardscore.run(test=X, **job)
    (table,) = Path(".shardscore/models").iterdir()
    table.write_bytes(table.read_bytes()[:-40])
    assert shardscore.run(test=X, **job).predictions.equals(first.predictions)


def test_a_private_redis_that_dies_is_replaced():
    def kill_redis(step, done, total):
        children = psutil.Process().children()
        for child in [child for child in children if "redis" in child.name() and not killed]:
            killed.append(child.send_signal(signal.SIGKILL))

    killed, data = [], blobs(test=3000)
    result = shardscore.run(**data, workers=1, shard_rows=10, progress=kill_redis)
    assert (len(killed), result.accuracy) == (1, shardscore.run(**data).accuracy)


@pytest.mark.parametrize("folds", [5, "loo"])
def test_rows_of_one_site_are_not_searched_through_to_reach_the_others(folds, monkeypatch):
    random, sites = np.random.default_rng(0), np.arange(4000) // 400
    rows = random.normal(size=(10, 4))[sites] * 20 + random.normal(size=(4000, 4))
    table = pd.DataFrame(rows, columns=list("abcd")).assign(site=sites, label=sites % 2)
    find, found = NeighbourSearch.find, []
    counting = lambda *given: found.append(find(*given)) or found[-1]  # noqa: E731
    monkeypatch.setattr(NeighbourSearch, "find", counting)
    result = shardscore.run(table, folds=folds, group="site", neighbours=True).predictions
    assert sum(one.rows.size for one in found) < 4000 * 50
    dealt = result["fold"].to_numpy()
    for row in range(0, 4000, 97):
        distances = np.where(dealt == dealt[row], np.inf, np.square(rows - rows[row]).sum(axis=1))
        assert result["neighbours"][row].as_py() == np.argsort(distances)[:5].tolist()


def growth_in_mb(warm_up, job, **variables):
    """How much a job raises the peak memory of a process that has run a small one."""
    script = f"""
        import numpy as np, shardscore
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        {warm_up}
        before = peak()
        {job}
        print(peak() - before)
    """
    words = [sys.executable, "-c", textwrap.dedent(script)]
    return float(subprocess.check_output(words, env=os.environ | variables))


@pytest.mark.parametrize("column", ["text", "id"])
def test_long_texts_and_ids_are_streamed(column):
    def table(start, length):
        texts = [f"{at} {'word ' * length}" for at in range(start, start + 500)]
        return pa.table({column: texts} | ({"x": np.ones(500) / 2} if column == "id" else {}))

    pq.write_table(table(0, 1), "small.parquet")
    with pq.ParquetWriter("large.parquet", table(0, 1).schema) as file:
        for start in range(0, 30_000, 500):  # 1.5 GB, of which the first rows give no warning.
            file.write_table(table(start, 10_000 if start else 1))
    model = python_model("def load():\n    return lambda x: np.full((len(x), 2), 0.5)")
    job = f"shardscore.run(test='{{}}.parquet', model_from='python:{model}:load')"
    assert growth_in_mb(job.format("small"), job.format("large")) < 1100


def test_pairing_with_a_baseline_takes_bounded_memory():
    for name, rows in (("small", 1000), ("large", 3_000_000)):
        ids = pa.array(np.random.default_rng(0).permutation(rows) + 10**15).cast(pa.string())
        labels = np.arange(rows) % 2
        table = pa.table({"id": ids, "label": labels, "guess": labels})
        pq.write_table(table, f"{name}.parquet", row_group_size=100_000)
        shardscore.evaluate(f"{name}.parquet", "guess", name=name)
    job = "shardscore.evaluate('{0}.parquet', 'guess', baseline='{0}')"
    assert growth_in_mb(job.format("small"), job.format("large")) < 400


def test_scaled_folds_keep_to_the_memory_budget():
    random = np.random.default_rng(0)
    rows = random.normal(size=(300, 8))[random.integers(300, size=100_000)]
    np.savez("rows.npz", x=rows + random.normal(size=rows.shape) / 9, y=np.arange(100_000) % 2)
    job = "shardscore.run('rows.npz', folds={}, scale='standard')"
    assert (
        command("run", "--train", "rows.npz", "--folds", 2, "--scale", "standard").returncode == 0
    )
    assert growth_in_mb(job.format(2), job.format(100), SHARDSCORE_MEMORY_GB="0.2") < 250
