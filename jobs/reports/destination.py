"""The folder that `--out` names: checking it, and changing its files all at once."""

import importlib.util
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardscore.errors import InputError
from shardscore.jobs.job import NEIGHBOURS, PREDICTIONS, REJECTED, REPORT
from shardscore.jobs.spec import DATA_OPTIONS, flag

PAGE = "report.html"
OUTPUTS = (REPORT, PAGE, PREDICTIONS, NEIGHBOURS, REJECTED, "model.npz")
CSV_OUTPUTS = ("predictions.csv", "neighbours.csv")
_FILE_OPTIONS = ("model_from", "encoder")

Folder = str | os.PathLike[str]


def check_out(
    out: Folder | None,
    options: Mapping[str, Any],
    *,
    csv: bool = False,
    tensorboard: bool = False,
    names: Iterable[str] | None = None,
) -> None:
    """Refuse a folder that cannot be written, or in which an output would replace a job's input.

    `options` are the job's. Before it has run, `names` is None, for any file that it may write.
    """
    if out is None:
        if csv or tensorboard:
            raise InputError("--csv and --tensorboard need a folder to write in. Give --out.")
        return
    if "://" in os.fspath(out):
        raise InputError(
            "--out must be a local folder. The store keeps its own copy of the outputs."
        )
    if tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs its extra: pip install '.[tensorboard]'.")
    folder = Path(out).expanduser().absolute()
    nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out must be a local folder that you can write in, and {out} is not.")
    if names is None:
        names = OUTPUTS + CSV_OUTPUTS if csv else OUTPUTS
    paths = [folder / name for name in names]
    for path in filter(Path.is_dir, paths):
        raise InputError(f"{path} is a folder, where an output must go. Choose another --out.")
    for path, option in inputs_among(paths, options).items():
        raise InputError(
            f"`--out {out}` would overwrite {path}, which this job reads for {flag(option)}. "
            "Choose another --out, or move that file."
        )


def inputs_among(paths: Iterable[Path], options: Mapping[str, Any]) -> dict[Path, str]:
    """Those of the files that a job reads, under whatever name, each with its option."""
    existing = [path for path in paths if path.exists()]
    found = dict[Path, str]()
    for option in (*DATA_OPTIONS, *_FILE_OPTIONS) if existing else ():
        for file in _local_files(option, options.get(option)):
            found |= {path: option for path in existing if path.samefile(file)}
    return found


def _local_files(option: str, value: Any) -> list[str]:
    if not isinstance(value, str | os.PathLike) or "://" in os.fspath(value):
        return []
    if os.path.isfile(name := os.path.expanduser(value)):
        return [name]
    if option in _FILE_OPTIONS:
        return []
    from shardscore.storage.readers import Request
    from shardscore.storage.readers.listing import list_files

    role = "train" if option.startswith("train") else "test"
    try:
        return [file.name for file in list_files(name, Request(role)).files]
    except InputError:  # It names no files, or no longer does. Reading it will say so.
        return []


@contextmanager
def staged(out: Folder, renames: Mapping[str, str] = {}) -> Iterator[Path]:
    """A hidden folder to write in. Its files then all move to `out`, or after an error none does.

    `renames` are of files in `out`, and happen in the same change.
    """
    folder = Path(out).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".shardscore-", dir=folder) as hidden:
            new, old = Path(hidden, "new"), Path(hidden, "old")
            new.mkdir()
            yield new
            sources = {path.relative_to(new): path for path in new.rglob("*") if path.is_file()}
            sources |= {Path(after): folder / before for before, after in renames.items()}
            # report.json leaves first and arrives last, so that it never stands beside another
            # job's files, even if this process is killed outright.
            names = sorted(sources, key=lambda name: name == Path(REPORT))
            replaced = [name for name in reversed(names) if os.path.lexists(folder / name)]
            leaving = [(folder / name, old / name) for name in replaced]
            _move_all(leaving + [(sources[name], folder / name) for name in names])
    except OSError as error:
        raise InputError(
            f"Cannot write in {out}: {error.strerror or error}. Its files are as they were. Make "
            "room, or choose another --out."
        ) from None


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Rename each file, or on an error or Ctrl-C undo the renames so far."""
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
