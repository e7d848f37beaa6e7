"""Which of a table's columns are the label, the ids, the slices and the features."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import takewhile

from shardscore.errors import InputError
from shardscore.storage.readers.columns import cells
from shardscore.storage.readers.columns.features import Features, choose_features, named_features
from shardscore.storage.readers.columns.names import ColumnNames, fold, is_named_as_id
from shardscore.storage.readers.columns.numbers import mostly_numeric
from shardscore.storage.readers.columns.table import Table
from shardscore.storage.readers.source import MOST_COLUMNS, Request, check_width
from shardscore.storage.schema import Layout

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|unnamed: 0(\.\d+)?")


def choose_roles(
    table: Table, request: Request, later: Callable[[], Iterator[Table]] | None
) -> tuple[Layout, Features]:
    """`later` opens the tables of the files that follow this one."""
    names, like = table.sample.column_names, request.like
    if len(names) > MOST_COLUMNS:
        raise InputError(f"{table.name} has over {MOST_COLUMNS:,} columns. Use a list column.")
    columns = ColumnNames(table.name, names)

    def look_up(option: str, given: tuple[str, ...], *, required: bool) -> list[str]:
        return columns.require_all(given, option) if required else columns.find_all(given)

    no_ids, is_test = request.ids == ("none",), request.role == "test"
    ids = [] if no_ids else look_up("--id", request.ids, required=is_test or bool(like))
    slices = look_up("--slice", request.slices, required=is_test or bool(like))
    ignored = look_up("--ignore", request.ignore, required=like is None)
    predictions = look_up("--prediction", request.predictions, required=True)
    stated_key = request.join and request.separate_labels and request.join.partition("=")[0]
    keys = columns.find_all([stated_key] if stated_key else [])
    claimed = {*ids, *slices, *ignored, *predictions, *keys}
    label = _label(table, columns, request, claimed)
    named = _given_features(table, columns, request)
    if label in (named or ()):
        raise InputError(f"Column {label!r} of {table.name} cannot be both label and feature.")
    if both := {label, *(named or ())}.intersection(ignored):
        raise InputError(f"Column {both.pop()!r} of {table.name} is needed. Drop it from --ignore.")
    taken = {label, *claimed, *(named or ())}
    others = [name for name in names if name not in taken]
    if like and named is None and not table.named and len(others) == like.width:
        named, others = others, []
    indexes = set(_stored_indexes(table))
    if not no_ids:
        indexes |= {name for name in others if is_named_as_id(name)}
        indexes |= set(columns.find_all(like.ids if like else ()))
    indexes -= set(columns.find_all(request.accept))
    candidates = [name for name in others if name not in indexes]
    if named is None:
        features = choose_features(table, request, candidates, label, later)
    else:
        features = named_features(table, request, named, candidates)
    found = [name for name in others if name in indexes or name in features.counters]
    left_out = [f"column {name!r} (ignored)" for name in ignored] + features.left_out
    if request.ids:
        left_out += [f"column {name!r} (an index)" for name in found]
    ids = ids if request.ids else found
    used = {label, *ids, *dict(features.widths)}
    spare = [name for name in names if name not in used and request.with_all_ids and not no_ids]
    layout = Layout(
        features=features.widths,
        named=table.named,
        columns=names,
        label=label,
        ids=ids,
        unused_ids=list(filter(is_named_as_id, spare)),
        slices=slices,
        predictions=predictions,
        image_shape=next(reversed(features.pictures.values()), None),
        left_out=table.left_out + left_out,
        text=features.text,
        decimal=table.numbers.decimal,
    )
    if not layout.features and not request.without_features:
        raise InputError(
            f"{table.name} has no feature columns (ids: {', '.join(layout.ids) or 'none'}; left "
            f"out: {', '.join(left_out[:6]) or 'none'}). Name them with --features."
        )
    if layout.features:
        check_width(table.name, layout.width, like)
    return layout, features


def _given_features(table: Table, columns: ColumnNames, request: Request) -> list[str] | None:
    """The features that the training set or --features names, unless names cannot be matched."""
    if request.without_features:
        return []
    like = request.like
    if like and (table.named or set(table.sample.column_names) <= set(like.columns)):
        wanted = [name for name, _ in like.features]
        found = columns.find_all(wanted) if like.columns else []
        by_name = like.named and table.named and (found or not _by_position(table, like))
        if by_name or len(found) == len(wanted):
            return [columns.require(name, "The training data has it.") for name in wanted]
    if request.features and (table.named or like is None):
        return [columns.require(name, "Check --features.") for name in request.features]
    return None


def _by_position(table: Table, like: Layout) -> bool:
    """Whether one side has its vector in one column and the other has a column for each value."""
    if len(like.features) == 1:
        return bool(table.sample.num_columns >= like.width > 8)
    return any(map(cells.is_list, table.sample.schema.types))


def _stored_indexes(table: Table) -> list[str]:
    """The columns that hold a pandas or R index."""
    names: list[str] = table.sample.column_names
    leading = takewhile(lambda name: name.startswith("Unnamed: ") or not name.strip(), names)
    return [
        *table.index_columns,
        *leading,
        *(n for n in names if _UNNAMED_INDEX.fullmatch(fold(n))),
    ]


def _label(table: Table, columns: ColumnNames, request: Request, taken: set[str]) -> str | None:
    names: list[str] = table.sample.column_names
    like, wanted = request.like, request.label or "label"
    if not table.named and like and len(names) in (like.width, len(like.features)):
        return None
    if (found := columns.find(wanted)) is not None or request.separate_labels:
        return None if request.separate_labels and found in taken else found
    if like and like.label in names and set(names) <= set(like.columns):
        return like.label
    if re.fullmatch(r"-?\d+", wanted) and -len(names) <= int(wanted) < len(names):
        labelled = like is None or len(names) in (len(like.columns), like.width + 1)
        return names[int(wanted)] if labelled else None
    optional = request.role == "test" or request.labels_optional
    if table.named or (request.label and not like):
        if optional and (like or not request.label):
            return None
        return columns.require(wanted, "Name the label column with --label.")
    free = [name for name in names if name not in taken and name not in request.features]
    if len(guesses := _likely_labels(table, free)) == 1 and len(names) > 1:
        return guesses[0]
    if optional and not like:
        return None
    raise InputError(
        f"{table.name} has no header, so the label column is not known. "
        "Give its position: --label 0 for the first column, --label -1 for the last."
    )


def _likely_labels(table: Table, names: list[str]) -> list[str]:
    """Without a header: the columns of words, or else the end of a picture that varies."""
    first_cells = {name: table.sample[name].drop_null()[:100].to_pylist() for name in names}
    worded = [name for name in names if not mostly_numeric(first_cells[name])]
    worded = [
        name for name in worded if not cells.vector_length(cells.plain(table.sample[name]), None)
    ]
    if worded or len(names) <= 64:
        return worded
    ends = {name: Counter(first_cells[name]) for name in (names[0], names[-1])}
    return [
        name
        for name, counts in ends.items()
        if all(map(str.isdigit, counts)) and max(counts.values(), default=0) < 0.9 * counts.total()
    ]
