"""A training set ready for exact search: a ladder of screens, cheapest first.

Each screen proves the answer for the queries that suit it and hands the rest down. The last one
gives up on none. A screen is built when the first query reaches it.
"""

from collections.abc import Callable
from functools import cache
from typing import Protocol

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.fingerprints import fingerprints
from shardscore.workers.models.knn.exact import Nearest, Space, points_of
from shardscore.workers.models.knn.screens.flat import FlatScreen
from shardscore.workers.models.knn.screens.frame import fit_frame
from shardscore.workers.models.knn.screens.planner import plan_sketch
from shardscore.workers.models.knn.screens.sketch import Sketch
from shardscore.workers.models.knn.screens.tree import MOST_FEATURES, TreeScreen

_FEW_ROWS = 256  # Up to here, the float screen's fixed costs are all that a query pays.


class Screen(Protocol):
    def search(self, queries: Space, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries, and return those left unproven."""


class Index:
    def __init__(self, space: Space, k: int, engine: str, resources: Resources) -> None:
        self._k, self._resources = k, resources
        count, features = space.data.shape
        chosen = np.random.default_rng(0).choice(
            count, min(count, max(64, min(2048, 2**18 // features))), replace=False
        )
        sample = points_of(space, chosen)
        frame = fit_frame(sample, space.squared)
        rows = _without_surplus_copies(space.data, chosen, k)
        room = min(resources.memory_bytes // 2, space.data.nbytes // 3 + 2**28)

        def accelerated() -> Screen:
            from shardscore.workers.models.knn.screens.accelerated import TensorFlowScreen

            return TensorFlowScreen(space, frame, rows, resources)

        def tree() -> Screen | None:
            fits = len(rows) * features * 9 <= room + 2**26
            if features > MOST_FEATURES or not fits:
                return None
            return TreeScreen(space, frame, rows, resources)

        def rounded() -> Screen | None:
            if sketch := plan_sketch(space, frame, rows, k, resources):
                return FlatScreen(
                    space, sketch, rows, resources, room_bytes=room, last_resort=False
                )
            return None

        def floats() -> Screen:
            sketch = Sketch.floats(frame)
            return FlatScreen(
                space, sketch, rows, resources, room_bytes=room // 3, last_resort=True
            )

        ladder: list[Callable[[], Screen | None]] = [floats]
        if engine == "tensorflow":
            ladder = [accelerated, floats]
        elif len(rows) > _FEW_ROWS:
            ladder = [tree, rounded, floats]
        self._ladder = [cache(build) for build in ladder]

    def search(self, queries: Space, chosen: Array) -> Nearest:
        """The k nearest training rows of each chosen query, by exact distance and then by row."""
        nearest = Nearest.empty(len(queries.data), self._k)
        with self._resources.serial_blas(), np.errstate(all="ignore"):
            for build in self._ladder:
                if len(chosen) and (screen := build()):
                    chosen = screen.search(queries, chosen, nearest)
        return nearest


def _without_surplus_copies(data: Array, sample: Array, k: int) -> Array:
    """All rows but those with k equal rows before them, which can never be among the k nearest."""
    count = len(data)
    rows = np.arange(count, dtype=np.int32)
    copies = np.unique(fingerprints(data[sample]), return_counts=True)[1]
    if (copies * (copies - 1)).sum() * count / len(sample) ** 2 <= max(2, k / 2):
        return rows
    step = max(1, 2**20 // data.shape[1])
    prints = fingerprints(data)
    order = np.argsort(prints, kind="stable")
    repeats = np.zeros(count, np.bool_)
    suspects = np.flatnonzero(np.diff(prints[order]) == 0) + 1
    for start in range(0, len(suspects), step):
        part = suspects[start : start + step]
        repeats[part] = (data[order[part]] == data[order[part - 1]]).all(axis=1)
    earlier_copies = rows - np.maximum.accumulate(np.where(repeats, 0, rows))
    return np.sort(order[earlier_copies < k]).astype(np.int32)
