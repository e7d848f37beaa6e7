"""Which label is whose: by a key that both sides have, or else by an order that no key belies."""

import os
import shlex
from collections.abc import Iterator
from functools import cache
from itertools import product

import pyarrow as pa

from shardscore.errors import InputError
from shardscore.storage.columns import single_chunk
from shardscore.storage.readers.columns import cells
from shardscore.storage.readers.columns.images import holds_paths
from shardscore.storage.readers.columns.names import (
    ColumnNames,
    bare_name,
    is_named_as_id,
    is_unnamed,
)
from shardscore.storage.readers.formats.picture_folder import PATH
from shardscore.storage.schema import Join, Layout

_MOST_WITNESSES = 4


def possible_keys(layout: Layout) -> list[str]:
    """The ids, and then the other columns that are no feature. A picture's path counts."""
    features = () if layout.image_shape else dict(layout.features)
    spoken_for = {*features, layout.label, *layout.predictions}
    columns = [PATH] if is_picture_folder(layout) else layout.columns
    return [name for name in dict.fromkeys([*layout.ids, *columns]) if name not in spoken_for]


def choose_join(layout: Layout, labels: pa.Table, option: str | None, where: str) -> Join:
    """`labels` has the columns that stand beside the labels in their file."""
    if option == "order":
        return Join()
    if option:
        our_name, _, their_name = option.partition("=")
        ours = ColumnNames("The data", layout.columns).require(our_name, "Check --join.")
        alike = [name for name in labels.column_names if bare_name(name) == bare_name(ours)]
        theirs = ColumnNames(where, labels.column_names).require(
            their_name or next(iter(alike), ours), "Name both columns, as in --join OURS=THEIRS."
        )
        return Join((ours, theirs))

    pairs = list(product(possible_keys(layout), dict.fromkeys(labels.column_names)))
    unnamed = [pair for pair in pairs if all(map(is_unnamed, pair))]
    named = [pair for pair in pairs if not any(map(is_unnamed, pair))]
    shared = [(ours, theirs) for ours, theirs in named if bare_name(ours) == bare_name(theirs)]
    if is_picture_folder(layout):
        shared = sorted(named, key=lambda pair: not holds_paths(single_chunk(labels[pair[1]])))[:1]
    unique = cache(lambda name: is_unique(key_texts(labels[name])))
    if key := next((pair for pair in shared if unique(pair[1])), None):
        return Join(key)
    others = [pair for pair in named if is_named_as_id(pair[1]) or unique(pair[1])]
    return Join(witnesses=(shared or unnamed + others)[:_MOST_WITNESSES])


def is_picture_folder(layout: Layout) -> bool:
    return not layout.named and layout.columns[:1] == [PATH]


def key_texts(column: pa.Array | pa.ChunkedArray) -> list[str]:
    """A missing key is empty. A whole number is spelled alike in any type."""
    values = cells.plain(column).to_pylist()
    spelled = ("" if key is None or key != key else str(key).strip() for key in values)
    return [key.removeprefix("./").removesuffix(".0") for key in spelled]


def is_unique(keys: list[str]) -> bool:
    return len(set(keys) - {""}) == len(keys) - keys.count("") > 0


def spellings(key: str, *, of_pictures: bool) -> Iterator[str]:
    """A picture may be named by its path or its file name, with or without the suffix."""
    names = (key, os.path.basename(key)) if of_pictures else ()
    yield from (key, *(os.path.splitext(name)[0] for name in names), *names[1:])
    yield key.lstrip("0") or key[-1:]


def check_order(
    ours: list[str],
    theirs: list[str],
    pair: tuple[str, str],
    layout: Layout,
    every: set[str],
    where: str,
) -> None:
    """Raise if the keys of rows that are matched in order differ."""
    differing = [key for key, other in zip(ours, theirs, strict=False) if key != other]
    is_key = pair[0] in layout.ids and (is_named_as_id(pair[1]) or is_unnamed(pair[1]))
    is_key |= bare_name(pair[0]) == bare_name(pair[1])
    if not differing or not (is_key or 2 * sum(key in every for key in differing) > len(differing)):
        return
    option = shlex.quote(pair[0] if pair[0] == pair[1] else "=".join(pair))
    repeat = ", and some of those repeat" if pair[0] == pair[1] and not is_unnamed(pair[0]) else ""
    raise InputError(
        f"The rows' {pair[0]!r} does not follow the order of {pair[1]!r} in {where}{repeat}. Match "
        f"the labels by them with --join {option}, or row by row with --join order."
    )
