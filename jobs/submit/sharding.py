"""Cutting a test set into shards, in one pass and bounded memory."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from shardscore.errors import InputError
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.manifest import Setup
from shardscore.jobs.shard import Piece, whole_batch
from shardscore.models.sampling import sample
from shardscore.storage.columns import texts
from shardscore.storage.readers import Batch, Source
from shardscore.storage.schema import Layout

_SHARD_BYTES, _SHARD_SECONDS, _SHARD_OUTPUTS = 2**24, 0.125, 2**20
MOST_SHARD_BYTES = 2 * _SHARD_BYTES
"""For later rows that are far longer than the first, from which shards are sized."""
_LEAST_ROWS, _MOST_ROWS = 16, 2**18


def most_shard_rows(setup: Setup, row_bytes: float) -> int:
    """Enough rows to dwarf a shard's fixed cost, and few enough to share out and to redo."""
    spec = setup.spec
    cost = kind_of(spec).row_cost(setup)
    outputs = cost.outputs + (len(setup.model.classes.values) if spec.probabilities else 0)
    rows = min(
        _MOST_ROWS,
        int(_SHARD_BYTES / max(1, row_bytes)),
        _SHARD_OUTPUTS // outputs,
        int(_SHARD_SECONDS / max(cost.seconds, 1e-9)),
    )
    return spec.shard_rows or 1 << (max(_LEAST_ROWS, rows).bit_length() - 1)


def shared_out(most: int, rows: int, workers: int) -> int:
    """Rows for a shard, so that each of several workers gets two shards of these rows."""
    return most if workers <= 1 else min(most, max(_LEAST_ROWS, -(-rows // (2 * workers))))


def as_scored(batch: Batch, setup: Setup, layout: Layout) -> Batch:
    """A batch as the job's model needs it."""
    names, classes = layout.label_names, setup.model.classes
    numbered = "int" in classes.type or not classes.values
    if names and numbered and batch.labels is not None and not all(map(str.isdecimal, names)):
        # The file names its classes, but the model knows them only by number.
        batch = replace(batch, labels=pc.index_in(batch.labels, value_set=texts(names)))
    return kind_of(setup.spec).model_input(batch, setup)


def chosen_rows(source: Source, setup: Setup) -> Iterator[Piece]:
    """Each batch's rows, or those of them that are in the sample."""
    spec, chosen, first, given = setup.spec, None, 0, 0
    if spec.test_rows:
        total = source.rows or sum(len(batch.features) for batch in source.batches())
        chosen = sample(total, spec.test_rows, spec.seed)
    for batch in (as_scored(read, setup, source.layout) for read in source.batches()):
        piece = whole_batch(batch, first)
        if chosen is not None:
            places = np.flatnonzero(chosen[first : first + len(batch.features)])
            piece = Piece(batch, places, first + places)
        first, given = first + len(batch.features), given + len(piece.row_numbers)
        if len(piece.row_numbers):
            yield piece
    if given == 0:
        raise InputError(f"There are no rows in {source.name}. Check that it is the right data.")


def grouped(
    pieces: Iterator[Piece], most: int, workers: int, known_rows: int | None, most_bytes: int | None
) -> Iterator[list[Piece]]:
    """The pieces of each shard. Only a shard that would pass `most_bytes` depends on the batches.

    For a fleet, an input of unknown length is read two full shards ahead. Shards then start small
    enough to share those rows out, and grow with the rows that have been read.
    """
    held, held_rows, given = deque[Piece](), 0, 0
    room = most_bytes or math.inf

    def held_bytes() -> float:
        return sum(len(piece.row_numbers) * piece.batch.row_bytes for piece in held)

    def read_up_to(rows: int) -> None:
        nonlocal held_rows
        while held_rows < rows and held_bytes() < room and (piece := next(pieces, None)):
            held.append(piece)
            held_rows += len(piece.row_numbers)

    if known_rows is None and workers > 1:
        read_up_to(2 * most)
        known_rows = min(held_rows, 2 * most)
    while True:
        read_up_to(size := shared_out(most, max(known_rows or 0, given), workers))
        if (wanted := min(size, held_rows)) == 0:
            return
        held_rows, given, shard = held_rows - wanted, given + wanted, []
        while wanted:
            piece = held.popleft()
            if (count := len(piece.row_numbers)) > wanted:
                held.appendleft(piece.cut(wanted, count))
            shard.append(piece.cut(0, wanted))
            wanted -= min(count, wanted)
        yield shard
