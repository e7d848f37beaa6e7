"""Which of a table's columns are the label, the ids, the slices and the features."""

import difflib
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import takewhile

import numpy as np
import pyarrow as pa

from shardscore.errors import InputError
from shardscore.storage.readers.columns import cells, images
from shardscore.storage.readers.columns.numbers import is_missing, mostly_numeric
from shardscore.storage.readers.formats.tables import Table
from shardscore.storage.readers.source import MOST_COLUMNS, Request, check_width
from shardscore.storage.schema import Layout

_INDEX_NAME = re.compile(r"__index_level_\d+__|unnamed: 0(\.\d+)?|id|index")
_COUNTED_ROWS = 20
# As in FER2013; too many to be one number in groups, a date or a telephone number.
_SPACED_VECTOR = re.compile(r"\s*([-+.\deE]+\s+){8}[-+.\d]")


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


class _Columns:
    def __init__(self, table: Table) -> None:
        self.table, self.names = table, table.sample.column_names
        if len(self.names) > MOST_COLUMNS:
            raise InputError(f"{table.name} has over {MOST_COLUMNS:,} columns. Use a list column.")
        self._exact = Counter(self.names)
        self._folded: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._folded[fold(name)].append(name)

    def find(self, name: str) -> str | None:
        matches = [name] * self._exact[name] or self._folded.get(fold(name), [])
        if len(matches) > 1:
            raise InputError(f"{self.table.name} has two columns named {name!r}. Rename one.")
        return matches[0] if matches else None

    def require(self, name: str, remedy: str) -> str:
        if (found := self.find(name)) is not None:
            return found
        shown = difflib.get_close_matches(name, self.names, 3) or self.names[:6]
        raise InputError(
            f"{self.table.name} has no column {name!r} (it has {', '.join(map(repr, shown))}"
            f"{', ...' if len(shown) < len(self.names) else ''}). {remedy}"
        )

    def sample(self, name: str) -> pa.Array:
        self.find(name)
        return cells.plain(self.table.sample[name])


def choose_roles(table: Table, request: Request) -> Layout:
    columns, like = _Columns(table), request.like
    label = _label(columns, request)

    def passed_through(names: Iterable[str], option: str) -> list[str]:
        if request.role == "test":
            return [
                columns.require(name, f"Check {option}, and that every file has it.")
                for name in names
            ]
        return [found for name in names if (found := columns.find(name)) is not None]

    ids, slices = passed_through(request.ids, "--id"), passed_through(request.slices, "--slice")
    named: list[str] | None = None
    if like and like.named and table.named and not _only_by_position(columns, like):
        named = [columns.require(name, "The training data has it.") for name, _ in like.features]
    elif request.features and (table.named or like is None):
        named = [columns.require(name, "Check --features.") for name in request.features]
    if label in (named or ()):
        raise InputError(f"Column {label!r} of {table.name} cannot be both label and feature.")
    taken = {label, *ids, *slices, *(named or ())}
    others = [name for name in columns.names if name not in taken]
    if like and named is None and len(others) == like.width and not table.named:
        named, others = others, []
    indexes = [name for name in others if _is_index(columns, name)]
    features, left_out, image_shape = [], list(table.left_out), None
    for position, name in enumerate(named or others):
        if name in indexes:
            continue
        if named is None and name in table.partitions:
            left_out.append(f"column {name!r} (a partition)")
            continue
        expected = (
            like.features[position][1] if like and len(like.features) == len(named or ()) else None
        )
        shape = _cell_shape(columns, name, expected)
        if shape is not None:
            features.append((name, math.prod(shape)))
            image_shape = shape if len(shape) > 1 else image_shape
        elif named is None:
            left_out.append(f"column {name!r} (not numbers)")
        else:
            raise InputError(f"Column {name!r} of {table.name} does not hold numbers or images.")
    if named is not None:
        left_out += [f"column {name!r} (not a feature)" for name in others if name not in indexes]
    if not features:
        raise InputError(
            f"{table.name} has no feature columns (ids: {', '.join(indexes) or 'none'}; left out: "
            f"{', '.join(left_out[:6]) or 'none'}). Name them with --features."
        )
    if request.ids:
        left_out += [f"column {name!r} (an index)" for name in indexes]
    layout = Layout(
        features=features,
        named=table.named,
        columns=columns.names,
        label=label,
        ids=ids if request.ids else indexes,
        slices=slices,
        image_shape=image_shape,
        left_out=left_out,
    )
    check_width(table.name, layout.width, like)
    return layout


def _only_by_position(columns: _Columns, like: Layout) -> bool:
    """Whether one side has its vector in one column and the other has a column for each value."""
    if any(columns.find(name) is not None for name, _ in like.features):
        return False
    if len(like.features) == 1:
        return len(columns.names) >= like.width > 8
    return any(cells.is_list(field.type) for field in columns.table.sample.schema)


def _label(columns: _Columns, request: Request) -> str | None:
    names, like, table = columns.names, request.like, columns.table
    if not table.named and like and len(names) == like.width:
        return None
    wanted = request.label or "label"
    if (found := columns.find(wanted)) is not None or request.separate_labels:
        return found
    if like and like.label in names and set(names) <= set(like.columns):
        return like.label
    if re.fullmatch(r"-?\d+", wanted) and -len(names) <= int(wanted) < len(names):
        labelled = like is None or len(names) in (len(like.columns), like.width + 1)
        return str(names[int(wanted)]) if labelled else None
    if not table.named:
        return _guess_label(columns)
    if request.role == "test":
        return None
    return columns.require(wanted, "Name the label column with --label.")


def _guess_label(columns: _Columns) -> str:
    """In a headerless file: the one column of words, or the one end of a picture that varies."""
    names: list[str] = columns.names
    guesses = [name for name in names if _cell_shape(columns, name, None) is None]
    if not guesses and len(names) > 64:
        for name in (names[0], names[-1]):
            counts = Counter(columns.sample(name).to_pylist())
            if all(map(str.isdigit, counts)) and max(counts.values()) < 0.9 * counts.total():
                guesses.append(name)
    if len(guesses) == 1 and not _is_index(columns, guesses[0]):
        return guesses[0]
    raise InputError(
        f"{columns.table.name} has no header, so the label column is not known. "
        "Give its position: --label 0 for the first column, --label -1 for the last."
    )


def _is_index(columns: _Columns, name: str) -> bool:
    if name in columns.table.index_columns or _INDEX_NAME.fullmatch(fold(name)):
        return True
    if name == columns.names[0] and not name.strip():
        return True
    if name in takewhile(lambda other: other.startswith("Unnamed: "), columns.names):
        return True  # The levels of a pandas index.
    sample = columns.sample(name)
    if len(sample) < _COUNTED_ROWS or not (cells.is_number(sample.type) or sample.type == "string"):
        return False
    try:
        first = float(sample[0].as_py())
        values = (float(cell.as_py()) for cell in sample)
        return first.is_integer() and all(v == first + at for at, v in enumerate(values))
    except (TypeError, ValueError):
        return False


def _cell_shape(columns: _Columns, name: str, expected: int | None) -> list[int] | None:
    """The shape of the numbers in one cell, or None if the column holds something else."""
    sample = columns.sample(name)
    if cells.is_scalar(sample.type):
        return [1] if sample.type != pa.null() or not expected else [expected]
    if (encoded := images.image_bytes(sample)) is not None:
        return images.usual_shape(encoded, f"Column {name!r} of {columns.table.name}")
    if sample.type == pa.string():
        first = [cell for cell in sample.slice(0, 24).to_pylist() if not is_missing(cell)]
        if not first or not (expected or mostly_numeric(first)):
            first = [cell for cell in sample.to_pylist() if not is_missing(cell)]
        if not (first or expected or columns.table.untyped):
            return None
        if not any(map(_is_vector, first[:24])):
            return [expected or 1] if expected or mostly_numeric(first) else None
        sample = cells.split_brackets(sample)
    if cells.is_spark_vector(sample.type):
        inner, _, lengths = cells.spark_parts(sample)
    elif cells.is_list(sample.type):
        inner, lengths = cells.flatten_lists(sample)
    else:
        return None
    numeric = inner.type == pa.string() and mostly_numeric(inner.slice(0, 64).to_pylist())
    if not numeric and not cells.is_scalar(inner.type):
        return None
    if expected and (expected in lengths or not lengths.any()):
        return [expected]
    if (lengths > 0).any():
        sizes, counts = np.unique(lengths[lengths > 0], return_counts=True)
        return [int(sizes[counts.argmax()])]
    if pa.types.is_floating(inner.type):
        raise InputError(
            f"Column {name!r} of {columns.table.name} is empty in its first {len(sample):,} rows, "
            "so its length is not known. Remove those rows, or choose columns with --features."
        )
    return None


def _is_vector(cell: str) -> bool:
    return cell.lstrip().startswith("[") or bool(_SPACED_VECTOR.match(cell))
