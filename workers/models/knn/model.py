"""The KNN classifier: a search, and a vote among the rows that it finds."""

from dataclasses import dataclass

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.knn.search import NeighbourSearch
from shardscore.workers.models.knn.vote import VotingRules, vote
from shardscore.workers.models.prediction import NO_DIRECTION, Prediction


def class_weights(labels: Array, classes: int, weighting: str | None) -> Array:
    """What a vote for each class counts for. Balanced, every class has the same weight in all."""
    if weighting is None:
        return np.ones(classes)
    return np.asarray(
        len(labels) / (classes * np.maximum(np.bincount(labels, minlength=classes), 1))
    )


@dataclass(frozen=True)
class KnnClassifier:
    search: NeighbourSearch
    labels: Array
    """int32: each training row's class index."""
    class_weights: Array
    """float64: what a vote for each class counts for."""
    rules: VotingRules
    resources: Resources

    def winners(self, features: Array) -> Array:
        """(variants, rows): each variant's class for each row, or -1 if it cannot be scored."""
        rows, distances, directionless = self.search.find(features)
        _, winners = vote(
            self.labels, self.class_weights, rows, distances, self.rules, self.resources
        )
        winners[:, directionless] = -1
        return winners

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        rows, distances, directionless = self.search.find(features)
        votes, winners = vote(
            self.labels, self.class_weights, rows, distances, self.rules, self.resources
        )
        k = self.rules.variants[0][0]
        columns = {f"prediction_{at}": winners[at] for at in range(1, len(winners))}
        columns |= {"neighbours": rows[:, :k], "distances": distances[:, :k]}
        columns["repeat"] = np.equal(distances[:, 0], 0)
        return Prediction(votes, columns, dict.fromkeys(directionless.tolist(), NO_DIRECTION))
