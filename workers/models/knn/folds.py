"""A search that leaves out each query's own fold, with one index over all the folds."""

import math

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.models.knn.search import Neighbours, NeighbourSearch

_MOST_FOUND = 2**22  # Neighbours that are held at once.


class FoldFilter:
    def __init__(self, fold_of_row: Array, training_folds: Array, k: int) -> None:
        """`fold_of_row` is by position in the input, and `training_folds` by place in the index."""
        self._fold_of_row, self._training_folds, self._k = fold_of_row, training_folds, k
        largest = int(np.bincount(training_folds).max())
        self._always_enough = k + largest
        share = largest / len(training_folds)
        likely = math.ceil((k + 2 * math.sqrt(k * share) + 0.5) / (1 - share))
        self.first_k = min(likely, self._always_enough)
        """So many of a query's nearest rows nearly always include k from other folds."""

    def find(self, search: NeighbourSearch, features: Array, row_numbers: Array) -> Neighbours:
        """The k nearest rows outside each query's fold. The few that fall short look further."""
        folds, k = self._fold_of_row[row_numbers], self._k
        rows, distances = np.zeros((len(features), k), np.int32), np.zeros((len(features), k))
        waiting, wanted, directionless = np.arange(len(features)), self.first_k, [np.empty(0, int)]
        while len(waiting):
            short = []
            for batch in np.array_split(waiting, -(-len(waiting) * wanted // _MOST_FOUND)):
                queries = features if len(batch) == len(features) else features[batch]
                found = search.find(queries, wanted)
                outside = self._training_folds[found.rows] != folds[batch, None]
                outside[found.directionless] = True
                counted = np.cumsum(outside, axis=1, dtype=np.int32)
                enough = counted[:, -1] >= k
                taken = outside & (counted <= k) & enough[:, None]
                rows[batch[enough]] = found.rows[taken].reshape(-1, k)
                distances[batch[enough]] = found.distances[taken].reshape(-1, k)
                directionless.append(batch[found.directionless])
                short.append(batch[~enough])
            waiting, wanted = np.concatenate(short), min(4 * wanted, self._always_enough)
        return Neighbours(rows, distances, np.concatenate(directionless))
