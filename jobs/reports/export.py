"""Putting outputs in a folder of the user's."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from shardscore.errors import InputError, ShardscoreError
from shardscore.jobs.job import PREDICTIONS, REJECTED, REPORT, Job
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.reports.page import history_page, report_page, stored_page
from shardscore.jobs.results.outputs import LIST_COLUMNS
from shardscore.storage.columns import single_chunk, texts, to_arrow, to_numpy
from shardscore.storage.store import Store

log = logging.getLogger(__name__)

_FORMULA = r"^(\s*[=@]|[\t\r]|\s*[-+])"
_NUMBER = r"^[-+]?[0-9]+\.?[0-9]*$"


@contextmanager
def writing_in(folder: str | os.PathLike[str]) -> Iterator[Path]:
    if "://" in os.fspath(folder):
        raise InputError(
            "--out must be a local folder. The store keeps its own copy of the outputs."
        )
    try:
        Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
        yield Path(folder).expanduser()
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: {error.strerror}. Choose another --out."
        ) from None


def export(
    job: Job, report: dict[str, Any], out: str | os.PathLike[str], *, csv: bool, tensorboard: bool
) -> Path:
    with writing_in(out) as folder:
        for name in (PREDICTIONS, REJECTED, REPORT):
            with suppress(shutil.SameFileError):
                shutil.copyfile(job.output(name), folder / name)
        (folder / "report.html").write_text(stored_page(job, report), "utf-8")
        further = kind_of(job.spec).exports(job)
        for name, write in further.items():
            with open(folder / name, "wb") as file:
                write(file)
        if csv:
            _write_csv(folder / PREDICTIONS, folder / "predictions.csv", report["classes"])
        for name, written in (("model.npz", "model.npz" in further), ("predictions.csv", csv)):
            if not written and (folder / name).exists():
                log.warning("%s is not from this job.", folder / name)
        if tensorboard:
            _write_tensorboard(report.get("training", {}), folder / "tensorboard" / job.id)
    return folder


def export_history(store: Store, name: str, rows: list[dict[str, Any]], out: str) -> Path:
    """Write history.html, and beside it the report of each run that is still stored."""
    linked = set()
    with writing_in(out) as folder:
        for job in (Job(store, row["job_id"]) for row in rows if row["state"] == "succeeded"):
            with suppress(ShardscoreError):
                if not (page := folder / f"{job.id}.html").exists():
                    page.write_text(report_page(job, job.report()), "utf-8")
                linked.add(job.id)
        (folder / "history.html").write_text(history_page(name, rows, linked), "utf-8")
    return folder / "history.html"


def _inert(column: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = pc.and_not(*(pc.match_substring_regex(column, form) for form in (_FORMULA, _NUMBER)))
    return pc.if_else(risky, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def _flat(table: pa.Table, classes: list[Any]) -> pa.Table:
    names, columns = [], []
    for name, column in zip(table.column_names, map(single_chunk, table.columns), strict=True):
        if name in LIST_COLUMNS:
            cells = to_numpy(column.flatten()).reshape(-1, column.type.list_size)
            suffixes = classes if name == "probabilities" else range(1, cells.shape[1] + 1)
            names += [f"{name}_{suffix}" for suffix in suffixes[: cells.shape[1]]]
            columns += [to_arrow(values) for values in cells.T]
            continue
        if pa.types.is_nested(column.type) or "binary" in str(column.type):
            column = texts([None if cell is None else str(cell) for cell in column.to_pylist()])
        names.append(name)
        columns.append(_inert(column) if column.type == pa.string() else column)
    return pa.table(columns, _inert(texts(names)).to_pylist())


def _write_csv(source: Path, target: Path, classes: list[Any]) -> None:
    with pq.ParquetFile(source) as reader, open(target, "wb") as file:
        for group in range(reader.num_row_groups):
            options = pa.csv.WriteOptions(include_header=group == 0)
            pa.csv.write_csv(_flat(reader.read_row_group(group), classes), file, options)


def _write_tensorboard(training: dict[str, Any], folder: Path) -> None:
    steps = training.get("epochs") or [
        {"objective": value} for value in training.get("iterations", ())
    ]
    if not steps:
        log.warning("Only a job that trained softmax has TensorBoard logs.")
        return
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise InputError("--tensorboard needs its extra: pip install '.[tensorboard]'.") from None
    shutil.rmtree(folder, ignore_errors=True)
    writer = Writer(str(folder))
    for step, figures in enumerate(steps, 1):
        for name in figures.keys() - {"epoch"}:
            writer.add_scalar(name, figures[name], step)
    writer.close()
