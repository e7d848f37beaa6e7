"""Which files a folder or glob means, and files that change under the reader."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardscore
from shardscore import InputError
from shardscore.storage.readers import Request, open_source
from tests.inputs.reading import read

TRAIN = pa.table({"x": [0.5, 9.5], "label": ["a", "b"]})


def save(path, *values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": [value + 0.5 for value in values]}), path)


def values_in(pattern, **options):
    return [int(x) for [x] in read(pattern, **options).rows]


@pytest.mark.parametrize("pattern", ["in", "in/", "in/*", "in/**/*.parquet", "in/*/*.parquet"])
def test_each_file_is_read_once_whatever_links_there_are(pattern):
    save("in/2027-01-03/part-10.parquet", 10), save("in/2027-01-03/part-2.parquet", 2)
    for link, target in {"latest": "2027-01-03", "current": ".", "same": ".", "up": ".."}.items():
        Path("in", link).symlink_to(target)
    Path("in/2027-01-03/0.parquet").symlink_to("part-10.parquet")
    save("beside.parquet", 99)
    assert values_in(pattern) == [2, 10]


def test_links_to_files_elsewhere_are_followed():
    save("far/1.parquet", 1), save("farther/2.parquet", 2), os.mkdir("in")
    Path("in/a").symlink_to("../far"), Path("in/b.parquet").symlink_to("../farther/2.parquet")
    Path("in/c").symlink_to("../far")
    assert values_in("in") == [1, 2]
    assert values_in("in/[c]/*") == [1]


@pytest.mark.parametrize("pattern", ["in", "in/*.parquet"])
def test_a_dangling_link_is_an_error(pattern):
    save("in/1.parquet", 1), Path("in/2.parquet").symlink_to("gone.parquet")
    with pytest.raises(InputError, match=r"in/2\.parquet: it is a link to gone\.parquet"):
        read(pattern)
    assert values_in("in/1*") == [1]


def test_an_unreadable_folder_is_an_error_if_it_could_hold_input(monkeypatch):
    save("in/a/1.parquet", 1), save("in/b/2.parquet", 2)
    scandir = os.scandir

    def refusing(path):  # Permissions do not stop root.
        if path == "in/b":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    for pattern in ("in", "in/*/*.parquet"):
        with pytest.raises(InputError, match="in/b: Permission denied"):
            read(pattern)
    assert values_in("in/a*/*.parquet") == [1]


def test_outputs_and_a_store_inside_the_input_do_not_poison_the_next_run():
    save("in/rows.parquet", 1, 8)
    for out in ("in", "in/results"):
        result = shardscore.run(TRAIN, "in", k=1, store="in/store")
        result.save(out, csv=True)
        assert result.report["rows"]["total"] == 2
    for pattern in ("in", "in/**/*.parquet"):
        found = read(pattern)
        assert len(found.rows) == 2
        assert "file predictions.parquet (written by shardscore)" in found.layout.left_out
    for named in ("in/predictions.parquet", "in/res*/predictions.parquet"):
        assert len(read(named, features=("row",)).rows) == 2


def test_files_named_like_outputs_are_read_where_shardscore_wrote_no_report():
    save("in/predictions.parquet", 1), Path("in/report.json").write_text("[]")
    assert values_in("in/*.parquet") == [1]


def commit(version, *actions):
    Path("delta/_delta_log").mkdir(parents=True, exist_ok=True)
    Path(f"delta/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_table_is_its_live_rows_or_is_refused():
    save("delta/old.parquet", 1), save("delta/new one.parquet", 2)
    commit(0, {"protocol": {"minReaderVersion": 1}}, {"add": {"path": "old.parquet"}})
    commit(1, {"remove": {"path": "old.parquet"}}, {"add": {"path": "new%20one.parquet"}})
    assert values_in("delta") == values_in("delta/*.parquet") == values_in(".") == [2]
    commit(2, {"protocol": {"minReaderVersion": 3}})
    with pytest.raises(InputError, match=r"delta is a Delta table.*read_delta"):
        read("delta")
    commit(2), os.remove(f"delta/_delta_log/{0:020}.json")
    with pytest.raises(InputError, match="delta is a Delta table"):
        read("delta")


@pytest.mark.parametrize(
    ("marker", "name"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_tables_with_deleted_rows_are_refused_by_name(marker, name):
    save("table/data/1.parquet", 1), save(f"table/{marker}")
    with pytest.raises(InputError, match=name):
        read("table")


def save_to_disk(folder, table):
    os.makedirs(folder)
    for name in ("data-00000-of-00001.arrow", "cache-1a2b.arrow"):
        with pa.ipc.new_stream(f"{folder}/{name}", table.schema) as writer:
            writer.write_table(table)
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_split": None}
    Path(folder, "state.json").write_text(json.dumps(state, indent=2))
    Path(folder, "dataset_info.json").write_text(json.dumps({"features": {}}, indent=2))


def test_hugging_face_folders_give_their_rows_and_the_split_of_the_role():
    save_to_disk("set/train", TRAIN), save_to_disk("set/test", TRAIN.take([1]))
    Path("set/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert values_in("set", role="train") == values_in("set/train") == [0, 9]
    assert values_in("set") == [9]
    Path("set/dataset_dict.json").write_text('{"splits": ["train", "validation"]}')
    with pytest.raises(InputError, match="as in set/validation"):
        read("set")
    os.remove("set/train/data-00000-of-00001.arrow")
    with pytest.raises(InputError, match="is missing from its data set"):
        read("set/train")


WRITERS = {
    "rows.csv": lambda path, x: np.savetxt(path, x, "%.1f", ",", header="a,b", comments=""),
    "rows.parquet": lambda path, x: pq.write_table(pa.table(list(x.T), ["a", "b"]), path),
    "rows.npy": np.save,
}
ROWS = np.random.default_rng(0).integers(10, 99, (600_000, 2)) + 0.5


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short_while_it_is_read_is_an_error(name, monkeypatch):
    monkeypatch.setattr("shardscore.storage.readers.formats.text.BLOCK_CHARACTERS", 2**18)
    WRITERS[name](name, ROWS)
    batches = open_source(name, None, Request("test")).batches()
    next(batches)
    os.truncate(name, os.path.getsize(name) * 3 // 4)
    with pytest.raises(InputError, match=f"{name} has changed"):
        list(batches)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_renamed_over_is_an_error_even_with_the_same_size_and_time(name):
    WRITERS[name](name, ROWS[:50]), WRITERS[name](f"new-{name}", ROWS[:50, ::-1])
    source = open_source(name, None, Request("test"))
    shutil.copystat(name, f"new-{name}"), os.replace(f"new-{name}", name)
    with pytest.raises(InputError, match=f"{name} has changed"):
        list(source.batches())


def test_versions_cover_every_file_and_the_labels():
    save("in/1.parquet", 1), save("in/2.parquet", 2), np.save("y.npy", [0, 1])
    source = open_source("in", "y.npy", Request("test"))
    assert [file.path for file in source.versions] == ["in/1.parquet", "in/2.parquet", "y.npy"]
    assert open_source("in", "y.npy", Request("test")).versions == source.versions
    os.utime("y.npy", (0, 0))
    assert open_source("in", "y.npy", Request("test")).versions != source.versions
    with pytest.raises(InputError, match=r"y\.npy has changed"):
        list(source.batches())


def test_a_name_that_is_not_utf_8_is_refused_unless_the_file_is_left_out():
    save("in/1.parquet", 1), Path(os.fsdecode(b"in/caf\xe9.md")).touch()
    assert shardscore.run(TRAIN, "in", k=1).report["rows"]["total"] == 1
    shutil.copy("in/1.parquet", os.fsdecode(b"in/caf\xe9.parquet"))
    with pytest.raises(InputError, match="is not UTF-8"):
        read("in")
