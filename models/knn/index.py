"""The screens over one training set, and the choice among them.

A screen is built only when the queries so far and those expected pay for it, so a few queries
are simply scanned. Each screen proves the answer for the queries that suit it and leaves the
rest to the next cheapest. The scan leaves none.
"""

import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from shardscore.array_type import Array
from shardscore.models.compute.resources import Resources
from shardscore.models.fingerprints import fingerprints
from shardscore.models.knn import index_file
from shardscore.models.knn.exact import ScaledRows, compares_bytes
from shardscore.models.knn.index_file import IndexCache
from shardscore.models.knn.nearest import Nearest
from shardscore.models.knn.screens.cascade import Cascade, OrderedCascade, build_cascade
from shardscore.models.knn.screens.centring import Centring, fit_centring, sample_rows
from shardscore.models.knn.screens.microkernel import BYTES_A_CYCLE, FLOAT_SLOWNESS, LAYOUT
from shardscore.models.knn.screens.planner import (
    LEVEL_OVERHEAD,
    measuring_cycles,
    plain_sketch,
    plan_cascade,
)
from shardscore.models.knn.screens.scan import MOST_SCREENED_FEATURES, Scan
from shardscore.models.knn.screens.sketch import MOST_BYTES, Sketch, padded
from shardscore.models.knn.screens.tiles import pack
from shardscore.models.knn.screens.tree import MOST_FEATURES, TreeScreen, build_tree

_MEMORY_BYTES_A_CYCLE = 8
_KEPT_SCREENS: dict[str, Callable[..., "Screen"]] = {"tree": TreeScreen, "cascade": OrderedCascade}
_LOADING_SHARE = 0.03  # Of the cost of building.


class Cost(NamedTuple):
    building: float
    each_call: float
    each_query: float
    """A call takes the greater of `each_call` and its queries' sum, as reading overlaps them."""

    def searching(self, queries: int, calls: float = 1) -> float:
        return max(self.each_call * calls, self.each_query * queries)


def screen_costs(training: ScaledRows, k: int, *, compares_bytes: bool) -> dict[str, Cost]:
    """The screens that can serve a training set on the CPU."""
    rows, features = training.data.shape
    measuring = measuring_cycles(training)
    divisions = training.scaled + training.unit
    ranking = 16 * k * math.log2(k + 1)
    exact_pair = 16 + features * (0.08 if compares_bytes else 0.12 if features >= 32 else 0.25)
    exact_pair *= FLOAT_SLOWNESS
    costs = {
        "scan": Cost(
            0,
            training.data.size
            * max(0.5 * divisions, training.data.itemsize / _MEMORY_BYTES_A_CYCLE),
            rows * exact_pair + ranking * (1 + math.log(rows / k)),
        )
    }
    if features > MOST_SCREENED_FEATURES:
        return costs
    converting = rows * (60 + features * (0.5 + 0.6 * divisions))

    def tiled(row_bytes: int, building: float, share: float = 1.0) -> Cost:
        comparing = rows * (row_bytes + LEVEL_OVERHEAD) / BYTES_A_CYCLE * share
        finishing = 2000 + 4 * features + 2 * k * measuring + 2 * ranking
        reading = rows * (row_bytes + 16) / _MEMORY_BYTES_A_CYCLE * share
        return Cost(building, 5e5 + reading, comparing + finishing)

    costs["floats"] = tiled(4 * features, 2e6 + converting + rows * features * 3)
    if 16 < features <= MOST_BYTES:
        costs["bytes"] = tiled(padded(features), 2e6 + converting + rows * (60 + 1.5 * features))
    # How much the last two rule out is known only once they are built.
    projected = min(features, 256)
    planning = 2e7 + features * projected * 1000
    projecting = rows * (600 + features * (2 + projected / 40))
    costs["cascade"] = tiled(min(features, 1024), planning + 2 * converting + projecting, 0.3)
    if features <= MOST_FEATURES:
        descending = 300 + 12 * features**2 + 2 * k * measuring + ranking
        descending = min(descending, 0.8 * costs["cascade"].each_query)
        descending += 10 * features * max(0, k - 32)  # Many neighbours lie in many leaves.
        building = 1e6 + converting + rows * (250 + 6 * features)
        # The wider the rows, the likelier that a tree is built in vain.
        costs["tree"] = Cost(building * max(1, features / 16), 3e5, descending)
    return costs


class Screen(Protocol):
    def search(self, queries: ScaledRows, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries, and return those left unproven."""


class Index:
    def __init__(
        self,
        training: ScaledRows,
        k: int,
        first_screen: str | None,
        resources: Resources,
        files: IndexCache | None,
        answered: Counter[str],
    ) -> None:
        """Screens are planned for this k. `answered` counts the queries that each one proves."""
        self._training = training
        self._k = k
        self._first_screen = first_screen
        self._resources = resources
        self._files = files
        self._answered = answered
        self.screens: dict[str, Screen | None] = {"scan": Scan(training, resources)}
        """Those built so far. None stands for one that turned out not to fit."""
        self._cycles_spent = 0.0  # Since a screen was last built.

    def serves(self, k: int) -> bool:
        return k <= self._k or len(self._rows) == len(self._training.data)

    def search(self, queries: ScaledRows, chosen: Array, k: int, still_expected: int) -> Nearest:
        """The k nearest training rows of each chosen query, by exact distance and then by row."""
        nearest = Nearest.empty(len(queries.data), k)
        asked = len(chosen)
        in_bytes = compares_bytes(self._training, queries)
        untried = screen_costs(self._training, k, compares_bytes=in_bytes)
        name = self._first_screen
        # The cores are given back before the wait for an index file to be written.
        with ExitStack() as writing, ExitStack() as stack:
            while len(chosen):
                name = name or self._cheapest(untried, len(chosen), max(1, still_expected / asked))
                if name != "scan":
                    stack.enter_context(self._resources.serial_blas())
                    stack.enter_context(np.errstate(all="ignore"))
                    if name not in self.screens:
                        self.screens[name] = self._build(name, writing)
                        self._cycles_spent = 0.0
                cost = untried.pop(name, Cost(0, 0, 0))
                if screen := self.screens[name]:
                    self._cycles_spent += cost.searching(len(chosen))
                    left = screen.search(queries, chosen, nearest)
                    self._answered[name] += len(chosen) - len(left)
                    chosen = left
                    if name in ("cascade", "tensorflow"):
                        untried.pop("bytes", None)  # It tells apart no rows that these could not.
                name = None
        return nearest

    def _cheapest(self, costs: dict[str, Cost], queries: int, calls: float) -> str:
        def cycles(name: str) -> float:
            searching = costs[name].searching(round(queries * calls), calls)
            if name in self.screens:
                return searching
            building = costs[name].building
            if name in self._kept:
                building *= _LOADING_SHARE
            # What has been spent for want of a screen counts towards building it.
            saved_share = max(0.0, 1 - searching / without_building)
            return searching + max(0.0, building - self._cycles_spent * saved_share)

        built = [name for name in costs if self.screens.get(name)]
        without_building = min(costs[n].searching(round(queries * calls), calls) for n in built)
        return min(costs, key=cycles)

    @cached_property
    def _rows(self) -> Array:
        return without_surplus_copies(self._training.data, self._k)

    @cached_property
    def _centring(self) -> Centring:
        return fit_centring(self._training, self._rows)

    @cached_property
    def _kept(self) -> set[str]:
        """The screens that were in the host's cache when this was first asked."""
        files = self._files
        return {n for n in _KEPT_SCREENS if files and index_file.locate(files, self._file_name(n))}

    def _file_name(self, screen: str) -> str:
        training = self._training
        scaling = xxhash.xxh3_128_hexdigest(training.shift.tobytes() + training.scale.tobytes())
        metric = "cosine" if training.unit else "l2" if training.squared else "l1"
        shape = "x".join(map(str, training.data.shape))
        parts = screen, shape, metric, scaling, f"k{self._k}", LAYOUT, index_file.code_digest()
        return "-".join(parts)

    def _build(self, name: str, writing: ExitStack) -> Screen | None:
        training = self._training
        resources = self._resources
        if name == "tensorflow":
            from shardscore.models.knn.screens.accelerated import TensorFlowScreen

            return TensorFlowScreen(training, self._centring, self._rows, resources)
        if name in _KEPT_SCREENS:
            arrays = self._load_or_build(name, writing)
            if arrays and name == "cascade":
                self.screens.pop("bytes", None)
            return _KEPT_SCREENS[name](training, arrays, resources) if arrays else None
        sketch = Sketch.floats(self._centring, training.squared)
        if name == "bytes":
            sketch = plain_sketch(training, self._centring, self._rows)
        room = room_bytes(training.data.nbytes, resources) // (1 if sketch.rounded else 2)
        fits = len(self._rows) * (sketch.row_bytes + 16) <= room
        tiles = pack(training, sketch, self._rows, resources) if fits else None
        return Cascade(training, sketch, self._rows, tiles, resources, gives_up=sketch.rounded)

    def _load_or_build(self, name: str, writing: ExitStack) -> dict[str, Array] | None:
        training = self._training
        resources = self._resources
        files = self._files
        if files and (kept := index_file.load(files, self._file_name(name))):
            return kept
        room = room_bytes(training.data.nbytes, resources)
        arrays = None
        if name == "tree":
            if len(self._rows) * training.data.shape[1] * 9 <= room + 2**26:
                arrays = build_tree(training, self._centring, self._rows, resources)
        elif plan := plan_cascade(training, self._centring, self._rows, self._k, room, resources):
            arrays = build_cascade(training, plan.sketch, plan.axes, self._rows, resources)
        if files and arrays:
            # The file is written beside the search, which waits for it at the end.
            writer = writing.enter_context(ThreadPoolExecutor(1))
            writing.callback(
                writer.submit(index_file.keep, files, self._file_name(name), arrays).result
            )
        return arrays


def room_bytes(data_bytes: int, resources: Resources) -> int:
    """The memory that a screen may keep."""
    return int(min(resources.memory_bytes // 2, data_bytes // 3 + 2**28))


def without_surplus_copies(data: Array, k: int) -> Array:
    """All rows but those with k equal rows before them, which can never be among the k nearest.

    Where a sample shows few copies, it is not worth finding them, and all rows are kept.
    """
    count, features = data.shape
    rows = np.arange(count, dtype=np.int32)
    sample = sample_rows(rows, min(2048, max(16, 2**18 // features)))
    copies = np.unique(fingerprints(data[sample]), return_counts=True)[1]
    if (copies * (copies - 1)).sum() * count / len(sample) ** 2 <= max(2, k / 2):
        return rows
    prints = fingerprints(data)
    order = np.argsort(prints, kind="stable")
    repeats = np.zeros(count, np.bool_)
    suspects = np.flatnonzero(np.diff(prints[order]) == 0) + 1
    step = max(1, 2**20 // features)
    for start in range(0, len(suspects), step):
        part = suspects[start : start + step]
        repeats[part] = (data[order[part]] == data[order[part - 1]]).all(axis=1)
    earlier_copies = rows - np.maximum.accumulate(np.where(repeats, 0, rows))
    return np.sort(order[earlier_copies < k]).astype(np.int32)
