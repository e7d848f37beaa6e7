"""The two predictors that are built on a search: nearest rows alone, and a vote among them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute.resources import Resources
from shardscore.models.knn.search import Neighbours
from shardscore.models.knn.vote import VotingRules, vote
from shardscore.models.prediction import NO_DIRECTION, Prediction


def class_weights(labels: Array, classes: int, weighting: str | None) -> Array:
    """What a vote for each class counts for. Balanced, every class has the same weight in all."""
    if weighting is None:
        return np.ones(classes)
    sizes = np.bincount(labels, minlength=classes)
    return np.asarray(len(labels) / (classes * np.maximum(sizes, 1)))


@dataclass(frozen=True)
class NearestRows:
    find: Callable[[Array, Array], Neighbours]
    """From rows and their numbers, which tell their folds."""

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        found = self.find(features, row_numbers)
        columns = {"neighbours": found.rows, "distances": found.distances}
        return Prediction(None, columns, dict.fromkeys(found.directionless.tolist(), NO_DIRECTION))


@dataclass(frozen=True)
class KnnClassifier:
    nearest: NearestRows
    labels: Array
    """int32: each training row's class index."""
    class_weights: Array
    rules: VotingRules
    resources: Resources

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        found = self.nearest.predict(features, row_numbers)
        rows, distances = found.columns["neighbours"], found.columns["distances"]
        votes, winners = vote(
            self.labels, self.class_weights, rows, distances, self.rules, self.resources
        )
        k = self.rules.variants[0][0]
        columns = {f"prediction_{at}": winners[at] for at in range(1, len(winners))}
        columns |= {"neighbours": rows[:, :k], "distances": distances[:, :k]}
        columns["repeat"] = np.equal(distances[:, 0], 0)
        return Prediction(votes, columns, found.rejected)
