"""Estimators that predict from a row's neighbours."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from shardscore.array_type import Array
from shardscore.estimators.neighbors import SearchEstimator
from shardscore.models.decision import decide
from shardscore.models.knn.model import VotingRules, vote
from shardscore.models.prediction import Logits, Votes


class _VotingEstimator(MultiOutputMixin, SearchEstimator):  # type: ignore[misc]
    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.metric = metric
        self.p = p
        self.metric_params = metric_params

    def _check_parameters(self) -> None:
        super()._check_parameters()
        is_valid = callable(self.weights) or self.weights in ("uniform", "distance", None)
        self._require("weights", is_valid, "'uniform', 'distance' or a function")

    def _shares(self, distances: Array) -> Array:
        """Each neighbour's share of its row's weight."""
        if callable(self.weights):
            weights = np.asarray(self.weights(distances), np.float64)
        elif self.weights == "distance":  # Rows at distance 0 count alone.
            least = distances[:, :1]
            weights = np.divide(least, distances, np.ones_like(distances), where=distances > least)
        else:
            weights = np.ones_like(distances)
        totals = weights.sum(axis=1, keepdims=True)
        if not (totals > 0).all():
            raise ValueError("The `weights` function gave all neighbours of a row no weight.")
        return np.asarray(weights / totals)


class KNeighborsClassifier(ClassifierMixin, _VotingEstimator):  # type: ignore[misc]
    """Exact KNN, with the parameters of `sklearn.neighbors.KNeighborsClassifier`.

    A tied vote goes to the class that comes first in `classes_`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        self._check_parameters()
        features, y = self._training_data(X, y, multi_output=True)
        self.outputs_2d_ = y.ndim == 2 and y.shape[1] > 1
        if not self.outputs_2d_:
            y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        coded = [np.unique(output, return_inverse=True) for output in y.reshape(len(y), -1).T]
        self._outputs = [(classes, labels.astype(np.int32)) for classes, labels in coded]
        self.classes_ = [classes for classes, _ in coded] if self.outputs_2d_ else coded[0][0]
        return self._keep(features)

    def predict(self, X: Any) -> Array:
        columns = [classes[winners] for classes, _, winners in self._votes(X)]
        return np.stack(columns, axis=1) if self.outputs_2d_ else columns[0]

    def predict_proba(self, X: Any) -> Any:
        shares = []
        for classes, votes, winners in self._votes(X):
            decision = decide(votes, winners, len(classes), self._cores, probabilities=True)
            shares.append(decision.probabilities)
        return shares if self.outputs_2d_ else shares[0]

    def _votes(self, X: Any) -> Iterator[tuple[Array, Votes | Logits, Array]]:
        """For each output: its classes, the rows' votes, and the places of the winning classes."""
        distances, rows = self._nearest(X)
        for classes, labels in self._outputs:
            if callable(self.weights):
                shares = np.zeros((len(rows), len(classes)))
                np.add.at(
                    shares, (np.arange(len(rows))[:, None], labels[rows]), self._shares(distances)
                )
                yield classes, Logits.of(shares, are_probabilities=True), shares.argmax(axis=1)
            else:
                rules = VotingRules([(rows.shape[1], self.weights or "uniform")])
                votes, winners = vote(
                    labels, np.ones(len(classes)), rows, distances, rules, self._cores
                )
                yield classes, votes, winners[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class KNeighborsRegressor(RegressorMixin, _VotingEstimator):  # type: ignore[misc]
    """Exact KNN, with the parameters of `sklearn.neighbors.KNeighborsRegressor`."""

    def fit(self, X: Any, y: Any) -> Self:
        self._check_parameters()
        features, y = self._training_data(X, y, multi_output=True, y_numeric=True)
        self._targets = np.asarray(y, np.float64)
        return self._keep(features)

    def predict(self, X: Any) -> Array:
        distances, rows = self._nearest(X)
        if self.weights in ("uniform", None):
            return np.asarray(self._targets[rows].mean(axis=1))
        return np.asarray(np.einsum("rk,rk...->r...", self._shares(distances), self._targets[rows]))
