"""The screen for wide data: queries meet tiles of training sketches, nearest tiles first.

Where sketches estimate distances well, a query's threshold follows its k-th least estimate and
rows are measured only at the end. That is a bet, not a proof: the few queries that end with fewer
than k rows inside their threshold are searched again without it. Otherwise thresholds come from
exact distances, which are measured after each stage of the tiles.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute.resources import Resources
from shardscore.models.knn.exact import ScaledRows, query_points
from shardscore.models.knn.nearest import Nearest
from shardscore.models.knn.screens.boxes import LeadingAxes, Placed, group_into_tiles, near_tiles
from shardscore.models.knn.screens.candidates import (
    GIVEN_UP,
    Candidates,
    make_batch,
    refine_candidates,
)
from shardscore.models.knn.screens.microkernel import QUERIES, TILE
from shardscore.models.knn.screens.sketch import Sketch, padded
from shardscore.models.knn.screens.tiles import Tiles, TileScan, Visits, pack

_BATCH_QUERIES = 1024
_BATCH_VALUES = 2**21  # A batch's points, and its candidates, each stay under this many.
_BLOCK_BYTES = 2**22  # Of sketches that are made, used and dropped.
_NEAREST_TURN = 2
_NEAR_TURN = 1
_OTHER_TURN = 0


class _Stage(NamedTuple):
    tiles: Tiles
    order: Array
    visits: Visits
    turn: int


class Cascade:
    """Tiles in the rows' own order, which cost little to make."""

    def __init__(
        self,
        training: ScaledRows,
        sketch: Sketch,
        rows: Array,
        tiles: Tiles | None,
        resources: Resources,
        *,
        gives_up: bool = True,
    ) -> None:
        """Without `tiles`, they are made anew for each batch of queries."""
        self._training = training
        self.sketch = sketch
        self._resources = resources
        self._rows = rows
        self._tiles = tiles
        self._gives_up = gives_up
        self.work = Counter[str]()
        """Counts for benchmarks. Threads may lose a few."""

    def search(self, queries: ScaledRows, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries, and return those that cost too much here."""
        limits = np.full(len(chosen), np.inf)
        self._pass(queries, chosen, nearest, limits, bet=self.sketch.estimates_distances)
        lost = np.flatnonzero((limits != GIVEN_UP) & (nearest.distances[chosen, -1] > limits))
        if len(lost):
            self.work["lost bets"] += len(lost)
            known = nearest.distances[chosen[lost], -1]
            self._pass(queries, chosen[lost], nearest, known, bet=False)
            limits[lost] = known
        return np.asarray(chosen[limits == GIVEN_UP])

    def _pass(
        self, queries: ScaledRows, chosen: Array, nearest: Nearest, limits: Array, *, bet: bool
    ) -> None:
        """Search within `limits`, which are lowered to the final thresholds."""
        k = nearest.rows.shape[1]
        sketch = self.sketch
        capacity = padded(3 * k + 600) | 16  # A power of two would alias in the cache.
        # An exact distance costs about as much as 32 rows of the float screen.
        budget = 400 + 8 * k + len(self._rows) // 32 if self._gives_up else len(self._rows)
        route = self._route(queries, chosen, k)
        shares_given_up: list[float] = []

        def search_batch(part: slice) -> None:
            places = route.order[part]
            if shares_given_up and min(shares_given_up) > 0.9:  # These queries suit another screen.
                limits[places] = GIVEN_UP
                return
            numbers = chosen[places]
            centred = sketch.centring.coordinates(queries, numbers, sketch.input_width)
            batch = make_batch(sketch, sketch.encode(*centred, queries=True), limits[places])
            points = query_points(self._training, queries, numbers)
            found = Candidates.empty(len(numbers), capacity)
            best = Nearest.empty(len(numbers), k)
            scan = TileScan(sketch, batch, found, k if bet else 0)
            for tiles, order, visits, turn in route.stages(places, bet):
                while len(order := scan.run(tiles, order, visits, turn)) or not bet or scan.is_full:
                    refine_candidates(self._training, points, batch, found, best, budget)
                    if not len(order):
                        break
                if batch.threshold.max() == GIVEN_UP:
                    break
            refine_candidates(self._training, points, batch, found, best, budget)
            nearest.put(numbers, best)
            limits[places] = batch.threshold
            shares_given_up.append(float(np.mean(batch.threshold == GIVEN_UP)))
            self.work["rows measured"] += int(batch.measured.sum())
            self.work.update(
                dict(zip(map(str, np.diff(sketch.offsets)), scan.met.tolist(), strict=True))
            )

        values = min(_BATCH_VALUES, self._resources.memory_bytes // (64 * self._resources.threads))
        most = _BATCH_QUERIES if self._tiles is not None else 4 * _BATCH_QUERIES
        most = max(QUERIES, min(most, values // max(capacity, sketch.input_width // 2)))
        least = QUERIES + 2**24 // (len(self._rows) * (sketch.row_bytes + 32))
        self._resources.map(
            search_batch, self._resources.batches(len(chosen), most, min(least, most))
        )

    def _route(self, queries: ScaledRows, chosen: Array, k: int) -> "_Route":
        return _Route(np.arange(len(chosen)), self._unordered_stages)

    def _unordered_stages(self, places: Array, bet: bool) -> Iterator[_Stage]:
        for tiles in self._blocks():
            count = len(tiles.codes)
            visits = Visits.all_at_once(count, len(places))
            # Steps by the golden ratio spread the early tiles evenly over sorted rows.
            order = np.argsort(np.arange(count) * 0.6180339887 % 1)
            for part in _growing_parts(order, bet):
                yield _Stage(tiles, part, visits, _OTHER_TURN)

    def _blocks(self) -> Iterator[Tiles]:
        if self._tiles is not None:
            yield self._tiles
            return
        size = padded(max(1, _BLOCK_BYTES // self.sketch.row_bytes), TILE)
        for first in range(0, len(self._rows), size):
            yield pack(self._training, self.sketch, self._rows[first : first + size], Resources())


class _Route(NamedTuple):
    order: Array
    """The queries' places, in the order in which they are batched."""
    stages: Callable[[Array, bool], Iterator[_Stage]]


def _growing_parts(order: Array, bet: bool, least: int = 1) -> list[Array]:
    """Parts that grow fourfold. Each one's exact distances tighten the screen for the next."""
    ends = [len(order)]
    while not bet and ends[0] >= 4 * least:
        ends.insert(0, ends[0] // 4)
    return [order[start:end] for start, end in pairwise([0, *ends])]


class OrderedCascade(Cascade):
    """Tiles of near rows. Queries are batched with their neighbours, and skip far tiles."""

    def __init__(
        self, training: ScaledRows, arrays: dict[str, Array], resources: Resources
    ) -> None:
        """`arrays` come from `build_cascade`."""
        sketch = Sketch.from_arrays(arrays)
        self._ordered = Tiles(*(arrays[name] for name in Tiles._fields))
        super().__init__(training, sketch, self._ordered.rows, self._ordered, resources)
        self._axes = LeadingAxes(sketch.centring, arrays["axes"], training.squared)
        self._centres = arrays["centres"]
        self._middles = self._ordered.boxes.mean(axis=1)

    def _route(self, queries: ScaledRows, chosen: Array, k: int) -> _Route:
        placed = self._axes.place(queries, chosen, self._resources)
        near = near_tiles(self._centres, len(self._middles), placed.values, self._resources)

        def stages(places: Array, bet: bool) -> Iterator[_Stage]:
            here = Placed(placed.values[places], placed.error[places])
            return self._ordered_stages(here, near[places], k, bet)

        return _Route(np.argsort(near[:, 0]), stages)

    def _ordered_stages(self, placed: Placed, near: Array, k: int, bet: bool) -> Iterator[_Stage]:
        tiles = self._ordered
        (count, axes) = placed.values.shape
        leading = np.zeros((axes, padded(count)), np.float32)
        leading[:, :count] = placed.values.T
        turns = np.zeros((len(tiles.codes), padded(count)), np.uint8)
        visits = Visits(turns, leading, placed.error, self._axes.stretch)
        early = {_NEAR_TURN: near[:, : 8 + k // 4], _NEAREST_TURN: near[:, : 1 + 2 * k // TILE]}
        for turn, chosen_tiles in early.items():
            turns[chosen_tiles, np.arange(count)[:, None]] = turn
        gaps = self._middles - placed.values.mean(axis=0)
        order = np.argsort(np.einsum("ij,ij->i", gaps, gaps))
        for turn in (_NEAREST_TURN, _NEAR_TURN):
            wanted = np.zeros(len(order), np.bool_)
            wanted[early[turn]] = True
            yield _Stage(tiles, order[wanted[order]], visits, turn)
        for part in _growing_parts(order, bet, least=64):
            yield _Stage(tiles, part, visits, _OTHER_TURN)


def build_cascade(
    training: ScaledRows, sketch: Sketch, axes: Array, rows: Array, resources: Resources
) -> dict[str, Array]:
    placed = LeadingAxes(sketch.centring, axes, training.squared).place(training, rows, resources)
    order, boxes, centres = group_into_tiles(placed, resources)
    tiles = pack(training, sketch, rows[order], resources)._replace(boxes=boxes)
    return sketch.arrays() | tiles._asdict() | {"axes": axes, "centres": centres}
