"""The screens over one training set, and the choice among them.

A screen is built only when the queries so far and those expected pay for it, so a few queries
are simply scanned. Each screen proves the answer for the queries that suit it and leaves the
rest to the next cheapest. The scan leaves none.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from typing import Protocol

import numpy as np
import xxhash

from shardscore.array_type import Array
from shardscore.models.compute.resources import Resources
from shardscore.models.knn import index_file
from shardscore.models.knn.copies import without_surplus_copies
from shardscore.models.knn.costs import Cost, screen_costs
from shardscore.models.knn.exact import ScaledRows, compares_bytes
from shardscore.models.knn.index_file import IndexCache
from shardscore.models.knn.nearest import Nearest
from shardscore.models.knn.screens.cascade import Cascade, OrderedCascade, build_cascade
from shardscore.models.knn.screens.centring import Centring, fit_centring
from shardscore.models.knn.screens.microkernel import LAYOUT
from shardscore.models.knn.screens.planner import plain_sketch, plan_cascade
from shardscore.models.knn.screens.scan import Scan
from shardscore.models.knn.screens.sketch import Sketch
from shardscore.models.knn.screens.tiles import pack
from shardscore.models.knn.screens.tree import TreeScreen, build_tree

_KEPT_SCREENS: dict[str, Callable[..., "Screen"]] = {"tree": TreeScreen, "cascade": OrderedCascade}
_LOADING_SHARE = 0.03  # Of the cost of building.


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
        self._training, self._k, self._first_screen = training, k, first_screen
        self._resources, self._files, self._answered = resources, files, answered
        self.screens: dict[str, Screen | None] = {"scan": Scan(training, resources)}
        """Those built so far. None stands for one that turned out not to fit."""
        self._cycles_spent = 0.0  # Since a screen was last built.

    def serves(self, k: int) -> bool:
        return k <= self._k or len(self._rows) == len(self._training.data)

    def search(self, queries: ScaledRows, chosen: Array, k: int, still_expected: int) -> Nearest:
        """The k nearest training rows of each chosen query, by exact distance and then by row."""
        nearest, asked = Nearest.empty(len(queries.data), k), len(chosen)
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
                        self.screens[name], self._cycles_spent = self._build(name, writing), 0.0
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
        training, resources = self._training, self._resources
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
        training, resources, files = self._training, self._resources, self._files
        if files and (kept := index_file.load(files, self._file_name(name))):
            return kept
        room, arrays = room_bytes(training.data.nbytes, resources), None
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
