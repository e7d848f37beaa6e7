"""Roughly how many processor cycles each screen takes. The figures affect speed only."""

import math
from typing import NamedTuple

from shardscore.models.knn.exact import ScaledRows
from shardscore.models.knn.screens.microkernel import BYTES_A_CYCLE, FLOAT_SLOWNESS
from shardscore.models.knn.screens.planner import LEVEL_OVERHEAD, measuring_cycles
from shardscore.models.knn.screens.scan import MOST_SCREENED_FEATURES
from shardscore.models.knn.screens.sketch import MOST_BYTES, padded
from shardscore.models.knn.screens.tree import MOST_FEATURES

_MEMORY_BYTES_A_CYCLE = 8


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
    measuring, divisions = measuring_cycles(training), training.scaled + training.unit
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
