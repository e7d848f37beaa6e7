"""Softmax regression as a scikit-learn estimator."""

import warnings
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from shardscore.array_type import Array
from shardscore.estimators.base import Estimator
from shardscore.models.decision import decide
from shardscore.models.prediction import Logits
from shardscore.models.softmax.lbfgs import Stopping
from shardscore.models.softmax.model import SoftmaxModel
from shardscore.models.softmax.recipe import Recipe
from shardscore.models.softmax.train import train

_SOLVERS = ("lbfgs", "newton-cg", "newton-cholesky", "sag", "saga")  # They share one optimum.


class _Predictor(NamedTuple):
    model: SoftmaxModel
    coefficients: tuple[bytes, bytes]
    """What it was made from, since users may set `coef_` and `intercept_` themselves."""


class LogisticRegression(ClassifierMixin, Estimator):  # type: ignore[misc]
    """L2-penalised, with the parameters and the C of `sklearn.linear_model.LogisticRegression`.

    A fit ends once its objective is shown to be within `10 * tol` of the optimum, as a share.
    """

    _predictor: _Predictor

    def __init__(
        self,
        penalty: str | None = "l2",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: str | dict[Any, float] | None = None,
        random_state: Any = None,
        solver: str = "lbfgs",
        max_iter: int = 100,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.verbose = verbose
        self.n_jobs = n_jobs

    def _check_parameters(self) -> None:
        if self.penalty != "deprecated":  # The default in scikit-learn 1.8 and later.
            self._require_one_of("penalty", "l2", None)
        self._require("C", isinstance(self.C, Real) and self.C > 0, "above 0")
        self._require("tol", isinstance(self.tol, Real) and self.tol >= 0, "0 or more")
        self._require_one_of("l1_ratio", 0, None)
        self._require_one_of("dual", False)
        self._require_one_of("fit_intercept", True)
        self._require_one_of("solver", *_SOLVERS)
        self._require_one_of("warm_start", False)
        self._require_count("max_iter", least=0)
        is_valid = isinstance(self.class_weight, dict) or self.class_weight in (None, "balanced")
        self._require("class_weight", is_valid, "None, 'balanced' or a dict")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._check_parameters()
        features, y = self._training_data(X, y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]!r}. It needs at least two.")
        weights = _sample_weights(sample_weight, len(y))
        if isinstance(self.class_weight, dict):
            weights = (
                weights * compute_class_weight(self.class_weight, classes=classes, y=y)[labels]
            )
        if (weights < 0).any() or not weights.any():
            raise ValueError("Sample and class weights must not be negative, or all zero.")
        # Two classes have opposite weights, half of scikit-learn's each, and so half the penalty.
        c = (self.C if self.penalty else np.inf) / (2 if len(classes) == 2 else 1)
        balanced = "balanced" if self.class_weight == "balanced" else None
        rows = np.flatnonzero(weights)
        coefficients, bias, fit_log = train(
            (features, labels),
            None,
            len(classes),
            Recipe(scaling="none", c=(c,), class_weight=balanced),
            self._resources(),
            rows,
            row_weights=weights[rows],
            stopping=Stopping(max(10 * self.tol, 1e-12), self.max_iter),
        )
        self.classes_ = classes
        self.n_iter_ = np.array([len(fit_log["iterations"]) - 1], np.int32)
        self.coef_ = coefficients.T.copy()
        self.intercept_ = bias - bias.mean()
        if len(classes) == 2:
            self.coef_ = np.diff(self.coef_, axis=0)
            self.intercept_ = np.diff(self.intercept_)
        self._load_predictor()
        if not fit_log["converged"]:
            warnings.warn(
                f"After {self.n_iter_[0]} iterations the fit is not known to be near the optimum. "
                "Scale the data, lower C, or raise max_iter.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def decision_function(self, X: Any) -> Array:
        """Each class's logit; with two classes, only the second's."""
        logits = self._logits(X)
        return logits[:, 1] if len(self.classes_) == 2 else logits

    def predict(self, X: Any) -> Array:
        winners = self._logits(X).argmax(axis=1)
        return np.asarray(self.classes_[winners])

    def predict_proba(self, X: Any) -> Array:
        logits = self._logits(X)
        unknown = np.full(len(logits), -1)
        decision = decide(
            Logits.of(logits), unknown, logits.shape[1], self._cores, probabilities=True
        )
        return decision.probabilities

    def predict_log_proba(self, X: Any) -> Array:
        return np.asarray(log_softmax(self._logits(X), axis=1))

    def _logits(self, X: Any) -> Array:
        features = self._queries(X)
        if not hasattr(self, "_predictor") or self._predictor.coefficients != self._coefficients():
            self._load_predictor()
        return self._predictor.model.all_logits(features)

    def _coefficients(self) -> tuple[bytes, bytes]:
        return self.coef_.tobytes(), self.intercept_.tobytes()

    def _make_predictor(self) -> _Predictor:
        weights = self.coef_.T.astype(np.float64)
        bias = self.intercept_.astype(np.float64)
        if len(bias) == 1:  # The first class's logit is 0.
            weights = np.hstack([np.zeros_like(weights), weights])
            bias = np.append(0, bias)
        model = SoftmaxModel(weights, bias, np.empty(0, np.uint64), self._cores)
        return _Predictor(model, self._coefficients())


def _sample_weights(given: Any, rows: int) -> Array:
    if given is None or np.isscalar(given):
        given = np.full(rows, 1 if given is None else given)
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {rows} rows.")
    return np.asarray(weights)
