"""scikit-learn estimators on the same predictors as jobs. They store nothing on disk."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "shardscore.estimators needs scikit-learn. Install the sklearn extra: "
        "pip install '.[sklearn]'",
        name="sklearn",
    )

from shardscore.estimators.logistic import LogisticRegression
from shardscore.estimators.neighbors import NearestNeighbors
from shardscore.estimators.voting import KNeighborsClassifier, KNeighborsRegressor

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "LogisticRegression", "NearestNeighbors"]
