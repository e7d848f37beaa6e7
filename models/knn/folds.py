"""Searches that leave out each query's own fold."""

import math
import threading
from collections.abc import Callable

import numpy as np

from shardscore.array_type import Array
from shardscore.models.knn.search import Neighbours, NeighbourSearch

_MOST_FOUND = 2**22  # Neighbours that are held at once.


class SearchesOutside:
    """For any fold, a search over a copy of the other folds' rows. Those that fit are kept."""

    def __init__(
        self,
        features: Array,
        training_folds: Array,
        new_search: Callable[[Array], NeighbourSearch],
        most_kept: int,
    ) -> None:
        self._features = features
        self._training_folds = training_folds
        self._new_search = new_search
        self._most_kept = most_kept
        self._kept: dict[int, tuple[NeighbourSearch, Array]] = {}
        self._lock = threading.Lock()  # So that there is only one copy besides those.

    def find(self, fold: int, queries: Array) -> Neighbours:
        with self._lock:
            if fold in self._kept:
                search, rest = self._kept[fold]
            else:
                rest = np.flatnonzero(self._training_folds != fold).astype(np.int32)
                search = self._new_search(self._features.take(rest, axis=0))
                if len(self._kept) < self._most_kept:
                    self._kept[fold] = search, rest
                    search.expected_queries = len(self._features) - len(rest)
            found = search.find(queries)
        return found._replace(rows=rest[found.rows])


class FoldFilter:
    """One search over all the rows serves every fold, if no scaling is fitted without the fold."""

    def __init__(
        self,
        fold_of_row: Array,
        training_folds: Array,
        k: int,
        outside: SearchesOutside | None = None,
    ) -> None:
        """`fold_of_row` is by position in the input, and `training_folds` by place in the index.

        Only folds of one row each need no search `outside` them.
        """
        self._fold_of_row = fold_of_row
        self._training_folds = training_folds
        self._k = k
        self._outside = outside
        self._sizes = np.bincount(training_folds, minlength=fold_of_row.max() + 1)
        largest = int(self._sizes.max())
        self._always_enough = k + largest
        share = largest / len(training_folds)
        likely = math.ceil((k + 2 * math.sqrt(k * share) + 0.5) / (1 - share))
        self.first_k = min(likely, self._always_enough)
        """So many of a query's nearest rows nearly always include k from other folds."""

    def find(self, search: NeighbourSearch, features: Array, row_numbers: Array) -> Neighbours:
        """The k nearest rows outside each query's fold. The few that fall short look further."""
        folds = self._fold_of_row[row_numbers]
        k = self._k
        rows = np.zeros((len(features), k), np.int32)
        distances = np.zeros((len(features), k))
        waiting = np.arange(len(features))
        wanted = self.first_k
        directionless = [np.empty(0, int)]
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
            waiting = np.concatenate(short)
            wanted = min(4 * wanted, self._always_enough)
            # Rows that lie together, as one site's do, would each look through their whole fold.
            stuck, counts = np.unique(folds[waiting], return_counts=True)
            work = counts * np.minimum(self._sizes[stuck], 4 * wanted)
            for fold in stuck[work > len(self._training_folds)].tolist():
                assert self._outside
                batch = waiting[folds[waiting] == fold]
                waiting = waiting[folds[waiting] != fold]
                rows[batch], distances[batch], _ = self._outside.find(fold, features[batch])
        return Neighbours(rows, distances, np.concatenate(directionless))
